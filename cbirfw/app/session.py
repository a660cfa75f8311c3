"""One browser tab: it applies each message once and in order, and keeps the work on disk."""

import os
import time
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

from cbirfw import InputError
from cbirfw.app.access import Access
from cbirfw.app.actions import Envelope, Message, action, explained, read
from cbirfw.app.collection import Collection, all_jobs, collection_of
from cbirfw.app.desk import Desk
from cbirfw.app.doing import choosing
from cbirfw.app.jobs import BackgroundJob
from cbirfw.app.keeping import Keeper, remember_folder
from cbirfw.app.transfers import Inbox
from cbirfw.app.work import Work
from cbirfw.core.parts import hash_repr
from cbirfw.core.paths import resolve_path
from cbirfw.methods.presets import DEFAULT_PRESET

NOTICE_SECONDS = 12


@dataclass
class Notice:
    text: str
    is_error: bool = False
    stays: bool = False
    """Until it is dismissed, since the user may be away when a job fails."""
    made: float = field(default_factory=time.monotonic)


class Session:
    """`token` is that of the address, and names the work to start from."""

    def __init__(self, access: Access, token: str) -> None:
        self.access, self.inbox = access, Inbox()
        self._keeper = Keeper()
        self.token, self.tab = self._keeper.token, self._keeper.load(token)
        self.desk: Desk | None = None
        """None until the folder on show has images in its index."""
        self.problem: str | None = None
        """Why its index cannot be opened."""
        self.notices: list[Notice] = []
        self.refusals: dict[int, str] = {}
        """By a message's number: why its field's value was not taken."""
        self.running: list[BackgroundJob] = []
        self.last_sent: dict[str, str | None] = {}
        """The pictures in the last frame. Streamlit drops a frame if another envelope overtakes it."""
        self._told = {job.name for job in all_jobs() if job.ended}

    @property
    def collection(self) -> Collection:
        folder = Path(self.tab.folder) if self.tab.folder else None
        if not folder or not self.access.may_open(folder):
            folder = self.access.folders[0]
        return collection_of(folder, self.access.settings.index_of(folder))

    @property
    def names(self) -> dict[str, str]:
        """Of the folder and the query on show, for the scopes of actions."""
        folder, state = self.collection.folder, self.desk and self.desk.state
        subject = state and (state.images[0].key if state.images else state.text)
        return {"folder": hash_repr(folder), "query": hash_repr((folder, subject))}

    def receive(self, envelope: Envelope, access: Access) -> None:
        self.access, self.inbox.limit = access, access.upload_limit
        self._catch_up()
        messages = envelope.messages if envelope.thread == self.tab.thread else []
        for message in messages:
            if message.number > self.tab.handled:
                self.tab.handled = message.number
                self._apply(message)
        self.refusals = {m.number: self.refusals[m.number] for m in messages if m.number in self.refusals}
        self._catch_up()

    def keep(self) -> None:
        self._put_down()
        try:
            self._keeper.save(self.tab)
        except InputError as error:
            self.tell(f"{explained(error)} A reload would lose the latest changes.", is_error=True)

    def tell(self, text: str, is_error: bool = False, stays: bool = False) -> None:
        others = (notice for notice in self.notices if notice.text != text)
        self.notices = [*others, Notice(text, is_error, stays)]

    # Actions

    @action("tab")
    def choose_folder(self, name: str) -> None:
        if not (folder := next((one for one in self.folders if hash_repr(one) == name), None)):
            raise InputError("that folder is no longer offered")
        self._open(folder)

    @action("tab")
    def open_path(self, typed: str) -> None:
        self.access.require(self.access.is_owner)
        if not (folder := _as_path(typed)).is_dir():
            raise InputError(
                f"{folder} is a file, not a folder" if folder.exists() else f"{folder} does not exist"
            )
        self._open(folder)

    @action("tab")
    def update(self, relink: bool = False) -> None:
        self.access.require(self.access.is_owner or not (self.desk or relink))
        self.collection.update(relink)

    @action("tab")
    def cancel(self, name: str) -> None:
        self.access.require(self.access.is_welcome)
        for job in self.running:
            if job.name == name:
                job.cancel()

    @action("tab")
    def dismiss(self, text: str) -> None:
        self.notices = [notice for notice in self.notices if hash_repr(notice.text) != text]

    @action("tab")
    def unlock(self, key: str) -> None:
        """The browser sends the key with every envelope from now on, so a right one has had its effect."""
        if not self.access.is_owner:
            raise InputError("that is not the key")

    @property
    def folders(self) -> list[Path]:
        """Those to choose from."""
        return list(dict.fromkeys([*self.access.folders, self.collection.folder]))

    def _open(self, folder: Path) -> None:
        self.tab.folder = str(folder)
        self.collection.refresh()
        if not self.collection.index and not self.collection.moved:
            self.collection.update()

    def _apply(self, message: Message) -> None:
        desk = self.desk
        before, folder = desk and desk.work, self.tab.folder
        try:
            scope, call, arguments = read(message)
            if scope == "tab":
                call(self, *arguments)
            elif not desk or message.made_in.get("folder") != self.names["folder"]:
                raise InputError("that was meant for the folder that was open before, so it was not done")
            elif message.made_in.get(scope) != self.names[scope]:
                raise InputError("that was meant for the search before this one; Undo goes back there")
            else:
                call(desk, *arguments)
        except Exception as error:
            self.tab.folder = folder
            if desk and before:
                desk.work = before
            if message.from_field:
                self.refusals[message.number] = explained(error)
            else:
                self.tell(explained(error), is_error=True)
        if self.tab.folder != folder:
            self._catch_up()

    def _catch_up(self) -> None:
        """With the jobs, and then with the index, so that a job is never told of before its work shows."""
        jobs = [job for job in all_jobs() if self.access.may_open(job.folder)]
        self.running = [job for job in jobs if not job.ended]
        self.notices = [n for n in self.notices if n.stays or time.monotonic() < n.made + NOTICE_SECONDS]
        ended = [job for job in jobs if job not in self.running and job.name not in self._told]
        try:
            self.problem = None
            self._take_up(self.collection)
        except Exception as error:
            self._put_down()
            self.desk, self.problem = None, explained(error)
        self._told.update(job.name for job in ended)
        for job in ended:
            if job.outcome and (self.desk or job.folder != self.collection.folder):  # Or the page says it.
                self.tell(job.outcome, job.has_failed, stays=job.has_failed)

    def _take_up(self, collection: Collection) -> None:
        collection.refresh()
        if self.desk and (self.desk.collection is not collection or not collection.index):
            self._put_down()
            self.desk = None
        if not collection.index:
            if not collection.jobs and not (self.access.is_owner and collection.moved):
                collection.update()
                self.running += collection.jobs
            return
        self.desk = desk = self.desk or self._new_desk(collection)
        desk.follow(collection.index, self.access)
        if (wanted := desk.work.wanted) and desk.is_ready(wanted):
            before = desk.work.model_copy(update={"wanted": None})
            try:
                choosing.use(desk, wanted)
            except InputError as error:
                desk.work = before
                self.tell(explained(error), is_error=True)

    def _new_desk(self, collection: Collection) -> Desk:
        kept = self.tab.works.get(str(collection.folder))
        work = kept or Work.new(collection.folder, DEFAULT_PRESET, collection.is_demo)
        desk = Desk(collection, work, self.access, self.inbox, self.tell)
        if not kept:
            desk.arrange(
                state=work.state.copy_with(method=desk.method(choosing.best_ready(desk)).spelled_out())
            )
        choosing.offer_stored_methods(desk)
        choosing.forget_unknown_methods(desk)
        if self.access.is_welcome:
            self.tab.folder = work.folder
        if self.access.is_owner and not collection.is_demo:
            remember_folder(collection.folder)
        return desk

    def _put_down(self) -> None:
        if self.desk:
            self.tab.works[self.desk.work.folder] = self.desk.work


def _as_path(typed: str) -> Path:
    """As a file manager copies it: perhaps in quotes, or as a file:// address."""
    text = typed.strip()
    if len(text) > 1 and text[0] == text[-1] and text[0] in "\"'" and not os.path.isdir(text):
        text = text[1:-1]
    if not text:
        raise InputError("paste the path of a folder of images")
    return resolve_path(url2pathname(urlsplit(text).path) if text.lower().startswith("file://") else text)
