"""Marks, and what is made of them."""

from cbirfw import Hit, InputError, Mark
from cbirfw.app.actions import action
from cbirfw.app.desk import Desk
from cbirfw.app.work import hiding
from cbirfw.core.boxes import Box


@action("query")
def mark(desk: Desk, hit: Hit, grade: float | None) -> None:
    """Above 0 for relevant, -1 for irrelevant, None for no mark. Nothing is searched."""
    search, old = desk.search(), desk.mark_on(hit)
    if grade == (old and old.grade):
        return
    if grade is None:
        search.unmark(hit, learn=False)
    elif grade > 0:
        search.mark({hit: grade}, learn=False)
    else:
        search.mark(irrelevant=[hit], learn=False)
    desk.arrange(state=search.state)


@action("query")
def mark_part(desk: Desk, hit: Hit, box: Box) -> None:
    """What the user has drawn a box round is relevant."""
    search, old = desk.search(), desk.mark_on(hit)
    search.mark({(hit, box): old.grade if old and old.relevant else 1.0}, learn=False)
    desk.arrange(state=search.state, drawing=False)


@action("query")
def reject_rest(desk: Desk, on_show: list[Hit]) -> None:
    search = desk.search()
    search.mark(irrelevant=[hit for hit in on_show if not desk.mark_on(hit)], learn=False)
    desk.arrange(state=search.state)


@action("query")
def remove(desk: Desk, identity: tuple[str, int, str]) -> None:
    """From the tray, where a mark may have outlasted its picture."""
    search = desk.search()
    if marks := [mark for mark in desk.state.marks if mark.identity == identity]:
        tray = in_tray(desk)
        search.unmark(marks, learn=False)
        desk.arrange(state=search.state)
        desk.tray = tray


def in_tray(desk: Desk) -> tuple[Mark, ...]:
    """The marks, and any that have just been removed there."""
    marks = desk.state.marks
    is_current = desk.tray and desk.state.waiting and set(marks) < set(desk.tray)
    return desk.tray if desk.tray and is_current else marks


@action("query")
def refine(desk: Desk, on_show: list[Hit]) -> None:
    """Only images that the user had before them count as seen, so a second click skips none."""
    search, desk.tray, screen = desk.search(), None, desk.work.screen
    if screen == "results" and _places(search.page()) == _places(on_show):
        search.refine()
        desk.change(search.state)
    elif desk.state.waiting:
        # The frame with the current page may not have reached the browser.
        pages = tuple(
            page for page in desk.state.pages if screen != "results" or page.index != desk.state.page
        )
        desk.change(desk.state.copy_with(pages=pages).apply_feedback(), screen=screen, page=0)


@action("query")
def show_matches(desk: Desk) -> None:
    if not any(mark.relevant for mark in desk.state.marks):
        raise InputError("mark at least one image as relevant first")
    desk.change(desk.state.apply_feedback() if desk.state.waiting else desk.state, screen="matches", page=0)


@action("folder")
def include_seen(desk: Desk, included: bool) -> None:
    desk.arrange(state=desk.state.replace(hide=hiding(not included), page=0))


@action("folder")
def undo(desk: Desk) -> None:
    if not desk.state.earlier:
        return
    before, state, desk.tray = desk.state, desk.state.undo_step(), None
    desk.method(state.method)
    is_same_ranking = state.active_marks == before.active_marks and state.images == before.images
    screen = "matches" if desk.work.screen == "matches" and is_same_ranking else "results"
    desk.arrange(state=state, screen=screen if state.has_query else "collection", wanted=None, adding=False)
    if state.text:
        desk.arrange(idle_words=None)


def _places(hits: list[Hit]) -> list[tuple[str, int]]:
    return [(hit.path, hit.page) for hit in hits]
