"""Filters: the rows that a ranking may contain, by path, date and camera, and by whether the file exists."""

import os
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Annotated, Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from pydantic import BeforeValidator

from cbirfw.core.arrays import Array
from cbirfw.core.paths import PathPatterns, is_missing_or_empty, normalize_filter_patterns
from cbirfw.core.validation import parse_date_range
from cbirfw.errors import InputError
from cbirfw.index.storage.metadata import to_timestamp
from cbirfw.index.storage.snapshot import Snapshot
from cbirfw.search.results import Ranking

type DateRangeLike = str | int | date
"""A date or an inclusive range as text, such as "2019-06" or "2019-06..2019-08"; a year; or a day."""

_MAX_EXCLUDED_ROW_COUNT = (
    500  # Above this number, excluded rows are passed to the scan as a mask instead of a list.
)


def _validate_date_range(value: object) -> str | None:
    if value is None or not (text := str(value).strip()):
        return None
    parse_date_range(text)
    return text


def _validate_camera(value: object) -> str | None:
    if not isinstance(value, str | None):
        raise InputError(f"camera must be a string from the make or model, such as 'canon', not {value!r}")
    return (value or "").strip() or None


ValidatedDateRange = Annotated[str | None, BeforeValidator(_validate_date_range)]
ValidatedCamera = Annotated[str | None, BeforeValidator(_validate_camera)]


class FilterConditions(NamedTuple):
    """The filters that every result must pass. `SearchState` has fields of the same names.

    >>> index.search("a.jpg", taken=2019).state.conditions.taken
    '2019'
    """

    within: tuple[str, ...] = ()
    """Subdirectories, files or glob patterns; empty for the whole collection."""
    taken: str | None = None
    """The range of EXIF dates."""
    camera: str | None = None
    """A camera's name, or words of its make or model."""
    added: str | None = None
    """The range of dates on which images entered the index."""


class FilterResult(NamedTuple):
    """The rows that pass some `FilterConditions`."""

    allowed_mask: Array | None
    """(rows,) booleans; None allows all rows."""
    undated_count: int = 0
    """The number of rows that are excluded only because they have no date."""


# One entry for each snapshot, since consecutive searches usually have the same conditions.
_cached_results: WeakKeyDictionary[Snapshot, tuple[FilterConditions, FilterResult]] = WeakKeyDictionary()


def parse_conditions(
    image_directory: Path,
    within: PathPatterns | None,
    taken: DateRangeLike | None,
    camera: str | None,
    added: DateRangeLike | None,
) -> dict[str, Any]:
    """Validate the filter arguments, and return those that are not None by `FilterConditions` field name."""
    values = (
        normalize_filter_patterns(within, image_directory),
        _validate_date_range(taken),
        _validate_camera(camera),
        _validate_date_range(added),
    )
    entries = zip(FilterConditions._fields, (within, taken, camera, added), values, strict=True)
    return {name: value for name, argument, value in entries if argument is not None}


def apply_conditions(snapshot: Snapshot, conditions: FilterConditions) -> FilterResult:
    if not any(conditions):
        return FilterResult(None)
    cached = _cached_results.get(snapshot)
    if not cached or cached[0] != conditions:
        cached = _cached_results[snapshot] = conditions, _evaluate_conditions(snapshot, conditions)
    return cached[1]


def find_allowed_rows(snapshot: Snapshot, conditions: FilterConditions) -> range | Array:
    mask = apply_conditions(snapshot, conditions).allowed_mask
    return range(len(snapshot.listing)) if mask is None else np.flatnonzero(mask)


def _evaluate_conditions(snapshot: Snapshot, conditions: FilterConditions) -> FilterResult:
    listing, (within, taken, camera, added), undated_count = snapshot.listing, conditions, 0
    mask = listing.select(within) if within else np.ones(len(listing), bool)
    if camera:
        mask &= snapshot.metadata.compute_camera_mask(camera)
    if added:
        mask &= _compute_date_mask(added, snapshot.metadata.added_times)
    if taken:
        undated_count = int(np.count_nonzero(mask & snapshot.metadata.is_undated))
        mask &= _compute_date_mask(taken, snapshot.metadata.taken_times)
    return FilterResult(None if mask.all() else mask, undated_count)


def _compute_date_mask(date_range: str, timestamps: Array) -> Array:
    first, last = map(to_timestamp, parse_date_range(date_range))
    return np.asarray((timestamps >= first) & (timestamps <= last))


@dataclass(frozen=True)
class RowFilter:
    """The values for the `ScanRequest` fields of the same names."""

    allowed_mask: Array | None = None
    excluded_rows: Sequence[int] = ()

    @classmethod
    def from_conditions(
        cls, snapshot: Snapshot, conditions: FilterConditions, excluded_rows: Collection[int]
    ) -> RowFilter:
        mask = apply_conditions(snapshot, conditions).allowed_mask
        if len(excluded_rows) <= _MAX_EXCLUDED_ROW_COUNT:
            return cls(mask, list(excluded_rows))
        mask = np.ones(len(snapshot.listing), bool) if mask is None else mask.copy()
        mask[list(excluded_rows)] = False
        return cls(mask)


class DeletedFileFilter:
    """Omits results whose files have been deleted since the last update.

    If the whole image directory is missing or empty, nothing is omitted: searching the index of an unmounted
    drive is how a user finds which drive has an image.
    """

    def __init__(self, snapshot: Snapshot) -> None:
        self._listing, self._directory = snapshot.listing, snapshot.image_directory
        self.deleted_paths: list[str] = []
        """The paths that the latest `select_existing` omitted."""

    def is_deleted(self, path: str) -> bool:
        """Return whether `select_existing` would omit `path`."""
        return not os.path.exists(self._directory / path) and not is_missing_or_empty(self._directory)

    def select_existing(self, rank: Callable[[int], Ranking], k: int) -> Ranking:
        """Return the first `k` results of `rank(depth)` whose files exist, without checking later ones."""
        self.deleted_paths = []
        if is_missing_or_empty(self._directory):
            return rank(k)
        prefix, depth = os.path.join(self._directory, ""), k
        while True:
            ranking, existing_indices, deleted_paths = rank(depth), list[int](), []
            for index, row in enumerate(ranking.rows.tolist()):
                if len(existing_indices) == k:
                    break
                if os.path.exists(prefix + (path := self._listing.get_path(row))):
                    existing_indices.append(index)
                else:
                    deleted_paths.append(path)
            if len(existing_indices) == k or len(ranking.rows) < depth:
                self.deleted_paths = list(dict.fromkeys(deleted_paths))
                return ranking.take(existing_indices) if deleted_paths else ranking
            depth *= 4
