"""Moving about: screens, pages and the lightbox."""

import math
from collections.abc import Sequence
from typing import Literal

from cbirfw import Copy, Hit
from cbirfw.app.actions import action
from cbirfw.app.browsing import BROWSE_SIZE, browsed, filters_of
from cbirfw.app.collection import DuplicateQuery
from cbirfw.app.desk import Desk

_MATCHES_ON_A_PAGE, _GROUPS_ON_A_PAGE = 40, 10
Switch = Literal["shuffled", "graded", "drawing", "heat_map", "researching", "similar_too", "wants_advice"]


@action("folder")
def switch(desk: Desk, name: Switch, on: bool) -> None:
    desk.arrange(**{str(name): on})


@action("folder")
def show(desk: Desk, screen: Literal["collection", "results", "duplicates"], adding: bool = False) -> None:
    if screen != "results" or desk.state.has_query:
        is_back = screen == "results" or (screen == "collection" and desk.work.screen == "results")
        page = desk.work.page if is_back and desk.work.screen in ("collection", "results") else 0
        desk.arrange(screen=screen, adding=adding, page=page)


@action("folder")
def turn(desk: Desk, pages: int) -> None:
    if desk.work.screen != "results":
        jump(desk, page_number(desk) + 1 + pages)
    elif pages < 0 or desk.search().has_next_page:
        desk.arrange(state=desk.state.turn_page(-1 if pages < 0 else 1))


@action("folder")
def jump(desk: Desk, number: int) -> None:
    """To a page counted from 1, in any screen but the results."""
    desk.arrange(page=max(min(number, page_count(desk)) - 1, 0))


@action("folder")
def enlarge(desk: Desk, hit: Hit, is_rivals: bool) -> None:
    desk.index.get_rows(hit)
    desk.enlarged = hit, is_rivals


@action("folder")
def step(desk: Desk, forward: bool) -> None:
    """To the next image in the lightbox, which may be on the next page."""
    if not desk.enlarged:
        return
    hit, is_rivals = desk.enlarged
    hits, by = on_show(desk, is_rivals), 1 if forward else -1
    places = [(one.path, one.page) for one in hits]
    place = places.index((hit.path, hit.page)) + by if (hit.path, hit.page) in places else 0
    if not 0 <= place < len(hits):
        turn(desk, by)
        hits, earlier = on_show(desk, is_rivals), hits
        place, hits = (0 if forward else -1), ([] if hits == earlier else hits)
    if hits:
        desk.enlarged = hits[place], is_rivals


@action("folder")
def close(desk: Desk) -> None:
    desk.enlarged = None


@action("folder")
def find_duplicates(desk: Desk) -> None:
    desk.access.require(desk.access.is_welcome)
    desk.collection.find_duplicates(_sought(desk))


def duplicates(desk: Desk) -> list[tuple[Copy, ...]] | None:
    """None until they have been looked for."""
    return desk.collection.duplicates.get(_sought(desk))


def groups_on_show(desk: Desk) -> Sequence[tuple[Copy, ...]]:
    return _page_of(desk, duplicates(desk) or [], _GROUPS_ON_A_PAGE)


def on_show(desk: Desk, is_rivals: bool = False) -> list[Hit]:
    match desk.work.screen:
        case "collection":
            return browsed(desk.index, desk.state, page_number(desk), desk.work.shuffled)
        case "matches":
            return list(_page_of(desk, desk.matches(), _MATCHES_ON_A_PAGE))
        case "duplicates":
            return [Hit(copy.path, page=copy.page) for group in groups_on_show(desk) for copy in group]
        case "results":
            return desk.show_page(is_rivals)


def page_count(desk: Desk) -> int:
    """Of any screen but the results."""
    if desk.work.screen == "matches":
        return math.ceil(len(desk.matches()) / _MATCHES_ON_A_PAGE)
    if desk.work.screen == "duplicates":
        return math.ceil(len(duplicates(desk) or ()) / _GROUPS_ON_A_PAGE)
    return math.ceil(desk.index.count(**filters_of(desk.state)) / BROWSE_SIZE)


def page_number(desk: Desk) -> int:
    """Counted from 0. An update may have left fewer pages than there were."""
    return max(min(desk.work.page, page_count(desk) - 1), 0)


def _page_of[Item](desk: Desk, items: Sequence[Item], size: int) -> Sequence[Item]:
    first = page_number(desk) * size
    return items[first : first + size]


def _sought(desk: Desk) -> DuplicateQuery:
    return DuplicateQuery(desk.state.within, desk.work.similar_too)
