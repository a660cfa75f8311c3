"""What the app keeps on disk, so that a reload or a restart loses nothing."""

import json
import os
import re
import secrets
import time
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import groupby
from pathlib import Path
from typing import Any

import xxhash

from cbirfw import InputError, SearchState
from cbirfw.app.work import Work
from cbirfw.core.output import write_atomically
from cbirfw.core.paths import get_data_directory

KEPT_DAYS = 30
_RECENT_FOLDERS = 10


@dataclass
class Tab:
    thread: str = field(default_factory=lambda: secrets.token_hex(8))
    """Names the series in which the browser numbers its messages."""
    handled: int = 0
    """The number of the last message whose effect is in `works`."""
    folder: str | None = None
    works: dict[str, Work] = field(default_factory=dict)


class Keeper:
    """One session's file.

    A session starts from a copy of the tab that its address names, and writes only to a file of its own.
    So a duplicated tab goes its own way.
    """

    def __init__(self) -> None:
        self.token = secrets.token_hex(16)
        self._directory = private_directory("tabs")
        self._saved: Tab | None = None
        for entry in os.scandir(self._directory):
            with suppress(OSError):
                if entry.stat().st_mtime < time.time() - KEPT_DAYS * 86400:
                    os.unlink(entry)

    def load(self, token: str) -> Tab:
        """A new one if there is none of that name."""
        if re.fullmatch("[0-9a-f]{32}", token):
            with suppress(OSError, ValueError, KeyError, TypeError):
                record = json.loads((self._directory / f"{token}.json").read_bytes())
                works = [Work(**work | {"state": self._read(work["state"])}) for work in record["works"]]
                return Tab(**record | {"works": {work.folder: work for work in works}})
        return Tab()

    def save(self, tab: Tab) -> None:
        if tab != self._saved:
            works = [
                work.model_dump(exclude={"state"}) | {"state": self._record(work.state)}
                for work in tab.works.values()
            ]
            record = json.dumps(vars(tab) | {"works": works})
            write_atomically(self._directory / f"{self.token}.json", record.encode())
            self._saved = replace(tab, works=dict(tab.works))

    def _record(self, state: SearchState) -> list[dict[str, Any]]:
        """A saved search for each query that undo can reach, since one holds only its own steps.

        The queries' pixels have files of their own, being too large to write at every click.
        """
        records = []
        for _, steps in groupby([*state.earlier, state], lambda step: step.subject_key):
            *earlier, last = steps
            bare = tuple(image.copy_with(pixels=None) for image in last.images)
            files = [image.pixels and self._file_of(image.pixels) for image in last.images]
            search = last.copy_with(images=bare, earlier=tuple(earlier), fingerprints=state.fingerprints)
            records.append({"search": search.to_json(), "pixels": files})
        return records

    def _read(self, records: list[dict[str, Any]]) -> SearchState:
        steps: list[SearchState] = []
        searches = [SearchState.from_json(record["search"]) for record in records]
        for record, last in zip(records, searches, strict=True):
            pairs = zip(last.images, record["pixels"], strict=True)
            images = tuple(
                image.copy_with(pixels=file and (self._directory / file).read_bytes())
                for image, file in pairs
            )
            steps += [
                step.copy_with(images=images, earlier=(), fingerprints=()) for step in (*last.earlier, last)
            ]
        fingerprints = dict.fromkeys(
            fingerprint for search in searches for fingerprint in search.fingerprints
        )
        return steps[-1].copy_with(earlier=tuple(steps[:-1]), fingerprints=tuple(fingerprints))

    def _file_of(self, pixels: bytes) -> str:
        file = self._directory / f"pixels-{xxhash.xxh3_128_hexdigest(pixels)}"
        if not file.exists():
            write_atomically(file, pixels)
        os.utime(file)
        return file.name


def recent_folders() -> list[Path]:
    with suppress(OSError, ValueError):
        return [Path(folder) for folder in json.loads((get_data_directory() / "recent.json").read_bytes())]
    return []


def remember_folder(folder: Path) -> None:
    folders = list(dict.fromkeys([folder, *recent_folders()]))[:_RECENT_FOLDERS]
    with suppress(InputError):
        write_atomically(get_data_directory() / "recent.json", json.dumps(list(map(str, folders))).encode())


def private_directory(name: str) -> Path:
    """In the data directory. Only its owner can read it."""
    directory = get_data_directory() / name
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    return directory
