"""The main pane: the bar from which a search starts, and under it the screen that is chosen."""

from collections.abc import Sequence

from cbirfw.app import methods
from cbirfw.app.actions import do
from cbirfw.app.desk import Desk
from cbirfw.app.doing import asking, choosing, looking
from cbirfw.app.drawing import duplicates, grids, large, query, results, sidebar
from cbirfw.app.drawing.elements import (
    Child,
    Element,
    button,
    el,
    file_button,
    guarded,
    note,
    row,
    section,
    text_field,
    toggle,
)
from cbirfw.app.session import Session
from cbirfw.app.wording import counted
from cbirfw.core.paths import is_missing_or_empty

_DATES = "2019, or 2019-06..2019-08"


def pane(session: Session) -> Element:
    if not (desk := session.desk):
        return el(".stack", _locked(session), _not_indexed(session))
    screens = {"collection": _collection, "duplicates": duplicates.drawn}
    return el(
        ".stack",
        _locked(session),
        _start_bar(desk),
        guarded(screens.get(desk.work.screen, _workspace), desk),
        large.drawn(desk),
        key=session.names["folder"],
        data_drawing=desk.work.drawing,
    )


def _locked(session: Session) -> Child:
    if session.access.is_welcome:
        return None
    return note(
        "You see only the demo, because this browser is not run by the account that started the app. "
        "A browser outside WSL or a container never is. "
        "To open folders, give the key that is printed in the terminal.",
        sidebar.key_field(),
    )


def _not_indexed(session: Session) -> Element:
    collection = session.collection
    if session.problem:
        return note(session.problem, kind="error")
    if any(job in session.running for job in collection.jobs):
        return note(f"{collection.folder.name} is being indexed. It opens as soon as it can be searched.")
    if not collection.jobs and (moved := collection.moved):
        return note(
            f"These images have an index already, from when they were in {moved.folder or 'another place'}.",
            button("Use that index", do(Session.update, True), "primary"),
            button("Index them afresh", do(Session.update)),
        )
    last = collection.jobs[-1]
    if last.has_failed or last.is_cancelled:
        text = last.outcome
    else:
        text = "No image in this folder can be read. The sidebar lists the skipped files, and says why."
    again = button("Go on" if last.is_cancelled else "Try again", do(Session.update))
    return note(text, again, kind="info" if last.is_cancelled else "error")


def _start_bar(desk: Desk) -> Element:
    state, work = desk.state, desk.work
    is_searching = work.screen in ("results", "matches")
    words = (state.text if is_searching else None) or work.idle_words or ""
    example = "Add words to the picture" if is_searching and state.images else "Describe what you want"
    field = text_field("Words", words, do(asking.say), submit="Search", placeholder=example, data_keys="/")
    return el(
        ".start",
        button("Back to results", do(looking.show, "results")).when(state.has_query and not is_searching),
        button("Browse", do(looking.show, "collection")).when(work.screen != "collection"),
        file_button("Upload an image", do(asking.upload)),
        el(".words", field),
        _filters(desk),
    )


def _filters(desk: Desk) -> Element:
    within, taken, camera, added = desk.state.conditions
    summary = ", ".join(
        filter(None, [*within, taken and f"taken {taken}", camera, added and f"added {added}"])
    )
    values = desk.state.conditions._asdict() | {"within": ", ".join(within)}

    def field(name: str, label: str, example: str, suggestions: Sequence[str] = ()) -> Element:
        action = do(asking.limit, name)
        return text_field(label, values[name] or "", action, suggestions=suggestions, placeholder=example)

    return section(
        f"Filters: {summary}" if summary else "Filters",
        field("within", "Sub-folder or pattern", "trips, or IMG_1*", desk.collection.sub_folders()),
        field("taken", "Taken", _DATES),
        field("camera", "Camera", "Make or model", list(desk.index.cameras)),
        field("added", "Added to the index", _DATES),
        button("Show all", do(asking.lift_filters), disabled=not summary),
        key="filters",
    )


def _collection(desk: Desk) -> Element:
    work, hits = desk.work, looking.on_show(desk)
    aim = "to add it to the query" if work.adding else "to find others like it"
    return el(
        ".stack",
        _freshness(desk),
        _advice(desk),
        row(
            el("p", el("b", "Click an image"), f" {aim}, or upload one of your own."),
            toggle("Shuffle", work.shuffled, do(looking.switch, "shuffled")),
        ),
        grids.undated(desk),
        grids.collection(desk, hits) if hits else note("No image passes the filters."),
        row(*grids.pager(desk)),
        key="collection",
    )


def _freshness(desk: Desk) -> Child:
    if is_missing_or_empty(desk.index.folder):
        text = f"{desk.index.folder} is missing or empty (is its drive mounted?). This is what it last held."
        return note(text, kind="warning")
    if desk.collection.is_checked or desk.collection.is_busy or not desk.access.is_owner:
        return None
    text = "This is the folder as it was last indexed. New files are not found until you update it."
    return note(text, button("Update", do(Session.update)))


def _advice(desk: Desk) -> Child:
    best, work = methods.RECOMMENDED, desk.work
    if not (work.wants_advice and desk.access.is_owner) or work.wanted or desk.is_ready(best):
        return None
    title, cost = desk.title(best), desk.cost(best)
    return note(
        f"Recommended: {title}. It {methods.OFFERS[best].does.lower()}. "
        f"For {counted(len(desk.index), 'image')} it {cost}. You can search with {desk.title()} meanwhile.",
        button(f"Prepare {title}", do(choosing.adopt, best), "primary"),
        button("Not now", do(looking.switch, "wants_advice", False)),
    )


def _workspace(desk: Desk) -> Element:
    if not desk.is_ready():
        return note(f"The results appear once {desk.title()} is prepared.")
    found = results.drawn(desk)  # first, since ranking may add to the notices that the side shows
    return el(".workspace", el(".side", *query.side(desk)), found)
