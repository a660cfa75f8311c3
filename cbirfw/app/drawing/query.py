"""Beside the results: the query, which part of it counts, the marks, and what they have taught."""

from collections import defaultdict
from collections.abc import Mapping

from cbirfw import Hit, Mark, Search
from cbirfw.app import methods, wording
from cbirfw.app.actions import do, explained, sentence
from cbirfw.app.desk import Desk
from cbirfw.app.doing import asking, choosing, looking, marking
from cbirfw.app.drawing import pictures
from cbirfw.app.drawing.elements import (
    Child,
    Element,
    Illustration,
    button,
    el,
    hint,
    image,
    menu,
    note,
    row,
    toggle,
)
from cbirfw.app.drawing.grids import STARS
from cbirfw.core.boxes import FULL_BOX, Box
from cbirfw.core.parts import hash_repr
from cbirfw.exports import format_hit_label
from cbirfw.layouts import FIVE_REGIONS

_DRAWN = "Drawn box"
_MATCHES = {"any": "Anywhere", "same": "Same place"}
_MOST_LABELLED_CELLS = 50


def side(desk: Desk) -> list[Element]:
    try:
        search = desk.search()
        weights = search.weights
    except Exception as error:  # The results say it too, and offer Undo.
        return [el(".asked", hint(explained(error)))]
    learnt = el(".learnt.stack", *_marks(desk, search), _what_counts(pictures.by_feature(weights)))
    return [el(".asked.stack", *_asked(desk, search, pictures.by_region(weights))), learnt]


def heat(regions: Mapping[str, Box], by_region: Mapping[str, float]) -> dict[Box, float]:
    """Each box's share. Layouts may overlap, and then regions with the same box add up."""
    shares: dict[Box, float] = defaultdict(float)
    for name, share in by_region.items():
        shares[regions[name]] += share
    return dict(shares)


def _what_counts(shares: Mapping[str, float]) -> Child:
    meaning = "Each feature's share of the distance. Marks change them when you refine."
    return el(".stack", el("b", "What counts", title=meaning), pictures.bars(shares)).when(len(shares) > 1)


def _asked(desk: Desk, search: Search, by_region: Mapping[str, float]) -> list[Child]:
    state, work = search.state, desk.work
    shares = heat(search.regions, by_region)
    has_map, whole = bool(state.images) and len(shares) > 1, shares.pop(FULL_BOX, None)
    shows_map = has_map and (bool(state.active_marks) if work.heat_map is None else work.heat_map)
    rest = f" The image as a whole has the other {whole:.0%}." if whole else ""
    switch = toggle("Heat map", shows_map, do(looking.switch, "heat_map"), f"Redder parts count more.{rest}")
    maps = [shares if shows_map and not number else {} for number in range(len(state.images))]
    return [
        *(_picture(desk, search, number, cells) for number, cells in enumerate(maps)),
        el("p.said", f"“{state.text}”").when(state.text),
        *(_part(desk, search) if state.images else ()),
        row(switch.when(has_map), button("Add a picture", do(looking.show, "collection", True), "link")),
        *(note(sentence(notice), kind="warning") for notice in search.notices),
    ]


def _picture(desk: Desk, search: Search, number: int, shares: Mapping[Box, float]) -> Element:
    state = search.state
    asked = state.images[number]
    picture = Illustration(
        hash_repr((asked.key, asked.page, "query")), lambda: search.get_query_previews()[number]
    )
    box = asked.box or state.box or FIVE_REGIONS.get(state.region or "")
    holder = pictures.holder(picture, box, *_heat_map(shares), on_draw=do(asking.draw, asked.key))
    drop = button(
        "✕", do(asking.remove_picture, asked.key), "drop", name="Take this picture out of the query"
    )
    return el(".query", holder, drop.when(len(state.images) > 1 or state.text), key=picture.name)


def _heat_map(shares: Mapping[Box, float]) -> list[Element]:
    """The least share is clear, and shares that hardly differ stay faint."""
    least, greatest = min(shares.values(), default=0), max(shares.values(), default=0)
    spread = max(greatest - least, 0.4 * greatest) or 1
    return [
        el(
            "span.heat",
            el("span", f"{share:.0%}") if len(shares) < _MOST_LABELLED_CELLS else None,
            style=f"{pictures.placed(box)} background: rgb(255 60 0 / {0.55 * (share - least) / spread:.2f})",
        )
        for box, share in shares.items()
    ]


def finger_switch(desk: Desk) -> Element:
    """Shown only on a touch screen."""
    is_on = desk.work.drawing
    return button("Draw a box", do(looking.switch, "drawing", not is_on), "for-touch", pressed=is_on)


def _part(desk: Desk, search: Search) -> list[Child]:
    state = search.state
    is_drawn = state.box or state.mask or any(image.box for image in state.images)
    part = _DRAWN if is_drawn else state.region or ""
    parts = {name: wording.spoken(name or "whole image").capitalize() for name in ["", *FIVE_REGIONS]}
    places = (
        button(text, do(asking.place, match), pressed=match == search.match)
        for match, text in _MATCHES.items()
    )
    return [
        finger_switch(desk),
        menu("Drag a box, or pick a part", parts, part, do(asking.look_at)),
        el(".segments", *places).when(part),
        _better(desk) if part else None,
    ]


def _better(desk: Desk) -> Child:
    """Each is one click away, so its cost is said beforehand."""

    def offer(name: str) -> Element:
        cost = None if desk.is_ready(name) else f"It {desk.cost(name)}."
        return el(
            "button.choice",
            el("b", f"Use {desk.title(name)}: "),
            methods.OFFERS[name].does.partition(":")[0].lower(),
            el("span.does", cost),
            key=name,
            aria_label=f"Use {desk.title(name)}",
            data_action=do(choosing.adopt, name),
        )

    known = methods.OFFERS.get(str(desk.method()))
    if not (known and known.better_for_boxes and desk.access.is_welcome) or desk.work.wanted:
        return None
    return el(".better.stack", hint("These are better at boxes:"), *map(offer, known.better_for_boxes))


def _marks(desk: Desk, search: Search) -> list[Child]:
    marks, missing = set(search.state.marks), set(search.missing)
    relevant = sum(mark.relevant for mark in marks)
    counts = f"{relevant} relevant, {len(marks) - relevant} not" if marks else "none yet"
    chips = (_chip(desk, mark, mark in marks, mark in missing) for mark in reversed(marking.in_tray(desk)))
    return [el("p", el("b", "Marks "), counts), el(".tray", *chips)]


def _chip(desk: Desk, mark: Mark, is_kept: bool, is_missing: bool) -> Element:
    hit = Hit(mark.path, page=mark.page)
    name = f"Remove the mark of {format_hit_label(hit)}" + (
        ", which is no longer in the folder" if is_missing else ""
    )
    stars = "★" * round(STARS * mark.grade) if 0 < mark.grade < 1 else ""
    return el(
        "button.chip",
        None if is_missing else image(pictures.chip(desk.index, hit)),
        el("span.lost", "file gone"),
        el("span.sign", (stars or "✓") if mark.relevant else "✕"),
        key=hash_repr(mark.identity),
        title=name if is_kept else "Removed. Undo brings it back.",
        aria_label=name,
        disabled=not is_kept,
        data_mark="yes" if mark.relevant else "no",
        data_action=do(marking.remove, mark.identity),
    )
