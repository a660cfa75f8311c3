"""The persistent cache of verdicts, by which a later run examines only new images."""

import json
import logging
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from cbirfw.duplicates.comparison import Description, Verdict
from cbirfw.duplicates.derivation import Derivation
from cbirfw.images import READERS_VERSION

_RULES_VERSION = 4  # Increment it when a verdict may change.
_VERDICTS, _EXAMINED = (f"{name}_{_RULES_VERSION}_{READERS_VERSION}" for name in ("verdicts", "examined"))
_SCHEMA = f"""
CREATE TABLE IF NOT EXISTS {_EXAMINED} (key INTEGER PRIMARY KEY);
CREATE TABLE IF NOT EXISTS {_VERDICTS} (first INT, second INT, json TEXT, PRIMARY KEY (first, second));
"""
_TIMEOUT_SECONDS = 120


class PairCache:
    """Verdicts by the content keys of two files. It stores no paths, pixels or metadata.

    On a full or read-only disk nothing is persisted, and a damaged file is deleted.
    """

    def __init__(self, file: Path, listed_keys: Iterable[int]) -> None:
        self.verdicts: dict[tuple[int, int], Verdict] = {}
        """By pair, the smaller key first."""
        self.examined_keys: set[int] = set()
        """The images whose candidates have all been compared."""
        self._file, self._unsaved_pairs = file, list[tuple[int, int]]()
        with self._handle_errors(), self._open_transaction() as database:
            rows = database.execute(f"SELECT * FROM {_VERDICTS}")
            self.verdicts = {(first, second): _parse_verdict(text) for first, second, text in rows}
            examined_keys = {key for (key,) in database.execute(f"SELECT * FROM {_EXAMINED}")}
            self.examined_keys = examined_keys.intersection(listed_keys)
            # New images cannot find an absent one, so it must be examined again when it returns.
            absent_keys = examined_keys - self.examined_keys
            database.executemany(f"DELETE FROM {_EXAMINED} WHERE key = ?", ([key] for key in absent_keys))
            for (table,) in database.execute(
                "SELECT name FROM sqlite_master WHERE type = 'table'"
            ).fetchall():
                if table not in (_VERDICTS, _EXAMINED):
                    database.execute(f'DROP TABLE "{table}"')

    def get(self, first: int, second: int) -> Verdict | None:
        verdict = self.verdicts.get((min(first, second), max(first, second)))
        return verdict.reverse() if verdict and first > second else verdict

    def put(self, first: int, second: int, verdict: Verdict) -> None:
        """Add a verdict in memory. Worker threads may call this while `save` runs."""
        pair = min(first, second), max(first, second)
        self.verdicts[pair] = verdict.reverse() if first > second else verdict
        self._unsaved_pairs.append(pair)

    def save(self, examined_keys: Iterable[int] = ()) -> None:
        """Persist the new verdicts and mark `examined_keys`, in one transaction."""
        pairs = [self._unsaved_pairs.pop() for _ in range(len(self._unsaved_pairs))]
        self.examined_keys.update(keys := list(examined_keys))
        if keys or pairs:
            with self._handle_errors(), self._open_transaction() as database:
                rows = ((*pair, json.dumps(self.verdicts[pair])) for pair in pairs)
                database.executemany(f"REPLACE INTO {_VERDICTS} VALUES (?, ?, ?)", rows)
                database.executemany(f"REPLACE INTO {_EXAMINED} VALUES (?)", ([key] for key in keys))

    @contextmanager
    def _open_transaction(self) -> Iterator[sqlite3.Connection]:
        with closing(sqlite3.connect(self._file, timeout=_TIMEOUT_SECONDS)) as database, database:
            database.executescript(_SCHEMA)
            yield database

    @contextmanager
    def _handle_errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.OperationalError as error:
            logging.getLogger("cbirfw").warning("cannot cache the verdicts in %s: %s", self._file, error)
        except sqlite3.DatabaseError, ValueError, TypeError:
            with suppress(OSError):
                self._file.unlink()


def _parse_verdict(text: str) -> Verdict:
    kind, *sides, derivation = json.loads(text)
    first, second = (
        Description(tuple(differences), penalty, tuple(box)) for differences, penalty, box in sides
    )
    return Verdict(kind, first, second, Derivation(*derivation))
