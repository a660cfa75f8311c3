"""Pages of tiles."""

from collections.abc import Sequence
from itertools import chain

from cbirfw import IRRELEVANT, Hit, Mark
from cbirfw.app.actions import do
from cbirfw.app.browsing import filters_of
from cbirfw.app.desk import Desk
from cbirfw.app.doing import asking, looking, marking
from cbirfw.app.drawing import pictures
from cbirfw.app.drawing.elements import Attribute, Child, Element, button, el, hint, text_field
from cbirfw.app.wording import counted
from cbirfw.core.boxes import FULL_BOX, Box
from cbirfw.core.parts import hash_repr
from cbirfw.exports import format_hit_label

STARS = 3
_VERDICTS = {1.0: ("✓", "Relevant", "yes"), IRRELEVANT: ("✕", "Not relevant", "no")}


def collection(desk: Desk, hits: Sequence[Hit]) -> Element:
    verb, action = ("Add", asking.add_picture) if desk.work.adding else ("Search by", asking.search_by)
    return grid(hits, *(tile(desk, hit, verb, do(action, hit), None) for hit in hits))


def results(desk: Desk, hits: Sequence[Hit], is_rivals: bool = False) -> Element:
    return grid(hits, *(_result(desk, hit, is_rivals) for hit in hits))


def grid(hits: Sequence[Hit], *tiles: Element) -> Element:
    """Other images make it another grid, which the browser brings into view."""
    return el(".grid", *tiles, key=hash_repr([(hit.path, hit.page) for hit in hits]))


def tile(
    desk: Desk,
    hit: Hit,
    verb: str,
    action: str,
    box: Box | None,
    *below: Child,
    beside: Child = None,
    **attributes: Attribute,
) -> Element:
    frame = pictures.draw_thumbnail(desk.index, hit, box or FULL_BOX)
    facts = pictures.date_and_camera(desk.index, hit)
    return el(
        ".tile",
        el("button.frame", frame, aria_label=f"{verb} {format_hit_label(hit)}", data_action=action),
        el(".caption", pictures.file_name(hit), beside),
        el(".facts", facts, title=facts) if facts else None,
        *below,
        data_image=hash_repr((hit.path, hit.page)),
        **attributes,
    )


def box_on(hit: Hit, mark: Mark | None) -> Box | None:
    return mark.box if mark and mark.drawn else hit.box


def verdict_buttons(hit: Hit, mark: Mark | None, is_short: bool) -> list[Element]:
    """✓ and ✕. A second press takes the mark away."""
    buttons = []
    for grade, (sign, name, kind) in _VERDICTS.items():
        is_pressed = mark is not None and mark.relevant == (grade > 0)
        action = do(marking.mark, hit, None if is_pressed else grade)
        text, name_of_sign = (sign, name) if is_short else (f"{sign} {name}", None)
        buttons.append(button(text, action, kind, name=name_of_sign, keys=kind[0], pressed=is_pressed))
    return buttons


def _result(desk: Desk, hit: Hit, is_rivals: bool) -> Element:
    mark, meaning = desk.mark_on(hit), "Start a new search by this"
    similar = button("Similar", do(asking.search_by, hit), "like", keys="s", title=meaning, data_once=True)
    rows = [[*verdict_buttons(hit, mark, is_short=True), similar]]
    if desk.work.graded:
        rows.append([_star(hit, count, mark) for count in range(1, STARS + 1)])
    for control in chain.from_iterable(rows):
        control.attributes["tabindex"] = "-1"  # Keys stand in for them, so that Tab goes by pictures.
    if hit.verified:
        nearness = el("span.verified", "match", title="Its geometry shows that it holds the query itself")
    else:
        nearness = el("span.distance", f"{hit.distance:.3g}", title="Distance: lower is nearer")
    verdict = ("yes" if mark.relevant else "no") if mark else None
    below, enlarge = (el(".actions", *row) for row in rows), do(looking.enlarge, hit, is_rivals)
    return tile(desk, hit, "Enlarge", enlarge, box_on(hit, mark), *below, beside=nearness, data_mark=verdict)


def _star(hit: Hit, count: int, mark: Mark | None) -> Element:
    action, name = do(marking.mark, hit, count / STARS), f"Grade {count} of {STARS}"
    is_lit = mark is not None and mark.grade * STARS > count - 0.5
    return button("★", action, "star", name=name, keys=str(count), pressed=is_lit)


def pager(desk: Desk) -> list[Element]:
    if desk.work.screen == "results":
        page, has_more = desk.state.page, desk.search().has_next_page
        where = [hint(f"Page {page + 1}")]
    else:
        page, count = looking.page_number(desk), max(looking.page_count(desk), 1)
        has_more = page + 1 < count
        where = [
            el(".page", text_field("Page", str(page + 1), do(looking.jump), inputmode="numeric")),
            hint(f"of {count:,}"),
        ]
    return [
        button("Previous", do(looking.turn, -1), keys="[", repeats=True, disabled=not page),
        button("Next", do(looking.turn, 1), keys="]", repeats=True, disabled=not has_more),
        *where,
    ]


def undated(desk: Desk) -> Child:
    """How many images a filter by date leaves out of the collection for having none."""
    if not desk.state.taken:
        return None
    filters = filters_of(desk.state)
    count = desk.index.count(**filters | {"taken": None}) - desk.index.count(**filters | {"taken": ".."})
    return hint(f"Left out for having no date: {counted(count, 'image')}.") if count else None
