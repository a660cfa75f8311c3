"""Searches that have names, and those that come back from a file."""

from pathlib import Path
from urllib.parse import quote, unquote

from cbirfw import InputError, SearchState
from cbirfw.app.actions import action
from cbirfw.app.desk import Desk
from cbirfw.app.keeping import private_directory
from cbirfw.app.work import hiding
from cbirfw.core.output import write_atomically
from cbirfw.core.paths import make_directory_key

_LONGEST_FILE_NAME = 240


def names(desk: Desk) -> list[str]:
    """Of this folder's searches."""
    return sorted((unquote(file.stem) for file in _shelf(desk).glob("*.json")), key=str.casefold)


@action("query")
def save(desk: Desk, typed: str) -> None:
    if not (name := typed.strip()):
        raise InputError("type a name for this search")
    file = _file(desk, name)
    if file.exists() and name != desk.work.name:
        raise InputError(f"another search is called “{name}”; choose another name, or delete that one")
    file.parent.mkdir(exist_ok=True)
    write_atomically(file, desk.search().state.to_json().encode())
    desk.arrange(name=name)
    desk.tell(f"Saved as “{name}”.")


@action("folder")
def recall(desk: Desk, name: str) -> None:
    _reopen(desk, SearchState.load(_file(desk, name)), name)


@action("folder")
def delete(desk: Desk, name: str) -> None:
    _file(desk, name).unlink(missing_ok=True)


@action("folder")
def reopen(desk: Desk, file_name: str) -> None:
    _reopen(desk, SearchState.from_json(desk.inbox.take(file_name).read()), "")


def _reopen(desk: Desk, saved: SearchState, name: str) -> None:
    """One Undo leads back to the search that was on show."""
    desk.method(saved.method)
    had_marks, earlier = bool(desk.state.marks), desk.state.replace_with_undo().earlier
    fingerprints = tuple(dict.fromkeys([*desk.state.fingerprints, *saved.fingerprints]))
    state = saved.refresh_first_page().replace(
        earlier=earlier, fingerprints=fingerprints, hide=hiding("seen" in saved.hide)
    )
    desk.change(state, name=name, wanted=None, idle_words=None, adding=False)
    if had_marks:
        desk.tell("The saved search is open. Undo brings back the last one, with its marks.")


def _shelf(desk: Desk) -> Path:
    """Only the owner has one, since visitors would see each other's queries there."""
    desk.access.require(desk.access.is_owner)
    return private_directory("searches") / make_directory_key(desk.index.folder)


def _file(desk: Desk, name: str) -> Path:
    if len(stem := quote(name, safe=" ", errors="replace").replace(".", "%2E")) > _LONGEST_FILE_NAME:
        raise InputError("that name is too long")
    return _shelf(desk) / f"{stem}.json"
