"""Groups of duplicates, side by side."""

from cbirfw import Copy, Hit
from cbirfw.app import wording
from cbirfw.app.actions import do
from cbirfw.app.desk import Desk
from cbirfw.app.doing import exporting, looking
from cbirfw.app.drawing import grids
from cbirfw.app.drawing.elements import Element, button, el, hint, note, row, toggle
from cbirfw.core.output import format_byte_count
from cbirfw.core.parts import hash_repr

_METHOD = "detail"
"""What `Index.duplicates` adds to the index."""


def drawn(desk: Desk) -> Element:
    similar = toggle("Also bursts and look-alikes", desk.work.similar_too, do(looking.switch, "similar_too"))
    state, groups = desk.state, looking.duplicates(desk)
    unused = hint("Only the filter by sub-folder or pattern applies here.").when(any(state.conditions[1:]))
    if groups is None:
        cost = "" if desk.is_ready(_METHOD) else f" Analysing the images {desk.cost(_METHOD)}."
        find = button("Find duplicates", do(looking.find_duplicates), "primary")
        text = "This lists exact and edited copies, the best of each first. Nothing is deleted or moved."
        return el(".stack", row(similar), unused, note(text + cost, find), key="duplicates")
    sizes = [copy.bytes for group in groups for copy in group if copy.is_redundant]
    redundant = f"{wording.counted(len(sizes), 'redundant file')} ({format_byte_count(sum(sizes))})"
    summary = f"{wording.counted(len(groups), 'group')}, with {redundant}. Keep all other files."
    on_show = looking.groups_on_show(desk)
    return el(
        ".stack",
        row(
            similar,
            el("b", summary if groups else "No duplicates were found."),
            button("Export CSV", do(exporting.export_duplicates), disabled=not groups),
        ),
        unused,
        el(
            ".grid.groups",
            *(el(".group", *(_tile(desk, copy) for copy in group)) for group in on_show),
            key=hash_repr([group[0].path for group in on_show]),
        ),
        row(*grids.pager(desk)) if groups else None,
        key="duplicates",
    )


def _tile(desk: Desk, copy: Copy) -> Element:
    hit = Hit(copy.path, page=copy.page)
    about = el(
        ".about",
        el("b", ", ".join(copy.differences)) if copy.differences else el("b.best", "best copy"),
        el("p", copy.status),
        el("p", f"{copy.width} x {copy.height}, {format_byte_count(copy.bytes)}"),
        el("p", f"modified {copy.modified:%Y-%m-%d}"),
        el("p", f"in {folder}") if (folder := copy.path.rpartition("/")[0]) else None,
    )
    return grids.tile(desk, hit, "Enlarge", do(looking.enlarge, hit, False), copy.box, about)
