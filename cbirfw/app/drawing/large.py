"""The lightbox of one image."""

from cbirfw import Breakdown, Hit, InputError
from cbirfw.app.actions import do, explained
from cbirfw.app.desk import Desk
from cbirfw.app.doing import asking, looking, marking
from cbirfw.app.drawing import grids, pictures, query
from cbirfw.app.drawing.elements import Child, Element, button, el, hint, note, row, terms
from cbirfw.core.output import format_byte_count
from cbirfw.core.parts import hash_repr

_REGIONS_SHOWN = 10


def drawn(desk: Desk) -> Child:
    if not desk.enlarged:
        return None
    hit, is_rivals = desk.enlarged
    try:
        is_result = desk.work.screen in ("results", "matches")
        content = _result(desk, hit, is_rivals) if is_result else _plain(desk, hit)
    except InputError as error:
        content = [note(explained(error), kind="error")]
    steps = row(
        button("Previous", do(looking.step, False), keys="ArrowLeft", repeats=True),
        button("Next", do(looking.step, True), keys="ArrowRight", repeats=True),
        button("Close", do(looking.close), "close", keys="Escape", autofocus=True),
    )
    return el(
        "dialog",
        steps,
        el(".large", *content),
        aria_label="A closer look",
        data_image=hash_repr((hit.path, hit.page)),
    )


def _plain(desk: Desk, hit: Hit) -> list[Element]:
    return [pictures.draw_preview(desk.index, hit), el(".stack", _facts(desk, hit))]


def _result(desk: Desk, hit: Hit, is_rivals: bool) -> list[Element]:
    mark = desk.mark_on(hit)
    box, on_draw = grids.box_on(hit, mark), do(marking.mark_part, hit)
    picture = pictures.draw_preview(desk.index, hit, box, on_draw)
    panel = el(
        ".stack",
        row(*grids.verdict_buttons(hit, mark, is_short=False), query.finger_switch(desk)),
        hint("Drag a box round the part that you want, and the image is marked as relevant for that."),
        _facts(desk, hit, Distance=f"{hit.distance:.4g}"),
        row(
            button("Similar", do(asking.search_by, hit), keys="s"),
            button("Add to the query", do(asking.add_picture, hit)),
        ),
        *_differences(desk.explain(hit, is_rivals)),
    )
    return [picture, panel]


def _facts(desk: Desk, hit: Hit, **more: str) -> Element:
    info = desk.index.info(hit)
    facts = {
        "Path": str(desk.access.shown(desk.index.folder) / hit.path),
        "Page": str(hit.page) if hit.page > 1 else "",
        "Taken": f"{info.taken:%Y-%m-%d %H:%M}" if info.taken else "no date",
        "Camera": info.camera,
        "Size": f"{info.width} x {info.height}, {format_byte_count(info.bytes)}",
        "Added": f"{info.added:%Y-%m-%d}" if info.added else "",
    }
    return terms(facts | more)


def _differences(explanation: Breakdown) -> list[Element]:
    kept = {region: own for region, own in explanation.items() if region != "rest"}
    total = sum(pictures.by_region(kept).values()) or 1
    shares = {region: {name: term / total for name, term in own.items()} for region, own in kept.items()}
    parts = [el("b", "Where it differs, by feature"), pictures.bars(pictures.by_feature(shares))]
    if len(shares) > 1:
        ranked = sorted(pictures.by_region(shares).items(), key=lambda region: -region[1])
        parts += [el("b", "By region"), pictures.bars(dict(ranked[:_REGIONS_SHOWN]))]
    return parts
