"""A search's results, or all that it matches."""

from cbirfw import Hit
from cbirfw.app.actions import do, explained
from cbirfw.app.desk import Desk
from cbirfw.app.doing import exporting, looking, marking
from cbirfw.app.drawing import grids
from cbirfw.app.drawing.elements import Child, Element, button, el, hint, note, row, section, terms, toggle
from cbirfw.app.wording import counted

_KEYS = {
    "Arrows": "move among the pictures",
    "Y, N": "mark as relevant or not, and move on",
    "Enter": "see it large",
    "S": "search by it",
    "W": "mark the rest of the page as wrong",
    "R": "refine",
    "U": "undo",
    "[, ]": "turn the page",
    "/": "type words",
}


def drawn(desk: Desk) -> Element:
    undo = button("Undo", do(marking.undo), keys="u", repeats=True, disabled=not desk.state.earlier)
    try:
        hits = looking.on_show(desk)
        body = _matches(desk, hits) if desk.work.screen == "matches" else _results(desk, hits)
    except Exception as error:
        return el(
            ".found.stack", el(".row.tools", undo, _other_view(desk)), note(explained(error), kind="error")
        )
    refine = button("Refine", do(marking.refine, hits), "primary", keys="r", data_once=True)
    meaning = "Mark every unmarked image on this page with ✕"
    rest = button("The rest are wrong", do(marking.reject_rest, hits), keys="w", title=meaning)
    return el(
        ".found.stack",
        el(".row.tools", refine, rest, undo, _other_view(desk), _options(desk)),
        *body,
        row(refine, rest, *grids.pager(desk)),
    )


def _results(desk: Desk, hits: list[Hit]) -> list[Child]:
    if not desk.work.rival:
        return [_grid(desk, hits, is_rivals=False)]
    if desk.rival_search():
        theirs = _grid(desk, looking.on_show(desk, is_rivals=True), is_rivals=True)
    elif desk.is_ready(desk.work.rival):
        theirs = note("This method cannot read words. Mark an image as relevant, and it searches by that.")
    else:
        theirs = note("Its results appear once it is prepared.")
    columns = (desk.title(), _grid(desk, hits, is_rivals=False)), (desk.title(desk.work.rival), theirs)
    return [el(".compared", *(part for title, grid in columns for part in (el("b", title), grid)))]


def _grid(desk: Desk, hits: list[Hit], is_rivals: bool) -> Element:
    if hits:
        return grids.results(desk, hits, is_rivals)
    return note("There are no more images here. Lift a filter or, under Options, include those seen before.")


def _matches(desk: Desk, hits: list[Hit]) -> list[Child]:
    count = counted(len(desk.matches()), "image")
    exports = row(
        el("p", el("b", f"Your marks match {count}."), " Mark any that are wrong, and refine."),
        button("Export files", do(exporting.export_files, "matches")),
        button(
            "Export labels",
            do(exporting.export_labels),
            title="An image,class table that cbirfw evaluate reads",
        ),
        button("Export CSV", do(exporting.export_table, "matches")),
    )
    return [exports, grids.results(desk, hits)]


def _other_view(desk: Desk) -> Element:
    if desk.work.screen == "matches":
        return button("Back to results", do(looking.show, "results"))
    return button(
        "All matches", do(marking.show_matches), title="Every image that your marks say is relevant"
    )


def _options(desk: Desk) -> Element:
    return section(
        "Options and keys",
        toggle("Grade with stars", desk.work.graded, do(looking.switch, "graded")),
        toggle("Include images seen before", "seen" not in desk.state.hide, do(marking.include_seen)),
        terms(_KEYS),
        hint("With stars, 1, 2 and 3 give a grade."),
    )
