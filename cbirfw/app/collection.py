"""A folder's index and the jobs at work on it. All tabs share them."""

import posixpath
import threading
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from cbirfw import Copy, Index, IndexSummary, Method, UpdateReport, find_moved_index, relink_index
from cbirfw.app.jobs import BackgroundJob
from cbirfw.app.methods import READY_IN_DEMO
from cbirfw.core.output import ProgressCallback
from cbirfw.demo import ensure_demo_directory, get_demo_path

SKIPS_SHOWN, _FOLDERS_OFFERED, _ENDED_JOBS_KEPT = 200, 500, 10


class DuplicateQuery(NamedTuple):
    """Which duplicates."""

    within: tuple[str, ...]
    similar: bool


class Collection:
    def __init__(self, folder: Path, path: Path | None) -> None:
        self.folder, self._path = folder, path
        self.is_demo = folder == get_demo_path()
        self.is_checked = self.is_demo
        """Whether this server has compared the index with the folder."""
        self.index: Index | None = None
        self.jobs: list[BackgroundJob] = []
        self.duplicates: dict[DuplicateQuery, list[tuple[Copy, ...]]] = {}
        self._turn, self._refreshing = threading.Lock(), threading.Lock()
        self._skips: tuple[object, int, list[str]] = None, 0, []
        self._sub_folders: list[str] | None = None

    def refresh(self) -> None:
        """Take up whatever a job or another program has made of the index."""
        with self._refreshing:
            if not (old := self.index) or not old.is_current:
                exists = Index.exists(self.folder, self._path)
                self.index = new = Index.open(self.folder, self._path) if exists else None
                if not (old and new) or new.listing_id != old.listing_id:
                    self.duplicates, self._sub_folders = {}, None

    @property
    def is_busy(self) -> bool:
        return not all(job.ended for job in self.jobs)

    @cached_property
    def moved(self) -> IndexSummary | None:
        """The index that this folder had in another place, if it has none here."""
        return None if self._path or self.is_demo else find_moved_index(self.folder)

    def skipped(self) -> tuple[int, list[str]]:
        """How many files were passed over, and why the first were. There may be as many as images."""
        if self.index is None:
            return 0, []
        written = self.index.path.stat().st_mtime_ns  # An update may change nothing else that shows.
        if written != self._skips[0]:
            files = sorted(self.index.skipped, key=lambda file: file.is_unsupported)
            self._skips = written, len(files), [f"{path}: {reason}" for path, reason in files[:SKIPS_SHOWN]]
        return self._skips[1:]

    def sub_folders(self) -> list[str]:
        """The shallowest. Any other can be typed."""
        if self._sub_folders is None:
            folders: set[str] = set()
            layer = {path.rpartition("/")[0] for path in (self.index.paths if self.index else ())}
            while layer := layer - folders - {""}:
                folders |= layer
                layer = set(map(posixpath.dirname, layer))
            shallowest = sorted(folders, key=lambda folder: (folder.count("/"), folder))
            self._sub_folders = sorted(shallowest[:_FOLDERS_OFFERED])
        return self._sub_folders

    # Jobs. Each works on an Index of its own, so the one that is being searched never changes.

    def update(self, relink: bool = False) -> None:
        def work(progress: ProgressCallback) -> str:
            if self.is_demo:
                ensure_demo_directory()
            if relink and self.moved:
                relink_index(self.moved.path, self.folder)
            index = Index.build(self.folder, self._path, progress=progress)
            self.is_checked = True
            if self.is_demo:
                index.add(*READY_IN_DEMO, progress=progress)
            return _outcome(index.report, is_new) if index.report and not self.is_demo else ""

        is_new = not self.index
        self._start("Indexing" if is_new else "Looking for changes", work)

    def prepare(self, method: Method, title: str) -> None:
        def work(progress: ProgressCallback) -> str:
            for view in method.views:
                view.prepare(progress)
            Index.open(self.folder, self._path).add(method, progress=progress)
            self.is_checked = True
            return f"{title} is ready."

        self._start(f"Preparing {title}", work)

    def is_preparing(self, title: str) -> bool:
        return self._is_running(f"Preparing {title}")

    def find_duplicates(self, sought: DuplicateQuery) -> None:
        def work(progress: ProgressCallback) -> str:
            index = Index.open(self.folder, self._path)
            groups = index.duplicates(sought.within or None, similar=sought.similar, progress=progress)
            self.refresh()  # It may have brought the index up to date, which ends the older findings.
            self.duplicates[sought] = groups
            return f"Groups of duplicates: {len(groups):,}."

        self._start("Finding duplicates", work)

    def _is_running(self, title: str) -> bool:
        return any(job.title == title and not job.ended for job in self.jobs)

    def _start(self, title: str, work: Callable[[ProgressCallback], str]) -> None:
        with _LOCK:
            if not self._is_running(title):
                old = [job for job in self.jobs if job.ended][:-_ENDED_JOBS_KEPT]
                kept = [job for job in self.jobs if job not in old]
                self.jobs = [*kept, BackgroundJob(title, self.folder, work, self._turn)]


def _outcome(report: UpdateReport, is_new: bool) -> str:
    changes = "" if is_new else f" ({report.added:,} new, {report.removed:,} gone)"
    skips = f" Skipped: {len(report.skipped):,}; the sidebar says why." if report.skipped else ""
    return f"Files ready to search: {report.indexed:,}{changes}.{skips}"


_COLLECTIONS: dict[tuple[Path, Path | None], Collection] = {}
_LOCK = threading.Lock()


def collection_of(folder: Path, path: Path | None) -> Collection:
    return _COLLECTIONS.setdefault((folder, path), Collection(folder, path))


def all_jobs() -> Sequence[BackgroundJob]:
    return [job for collection in list(_COLLECTIONS.values()) for job in collection.jobs]
