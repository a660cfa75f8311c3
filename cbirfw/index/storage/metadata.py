"""Per-image metadata (date, camera, sizes and time of adding), stored as columns by row."""

import re
import unicodedata
from bisect import bisect_left
from collections.abc import Iterable
from datetime import datetime, timedelta
from functools import cached_property
from typing import NamedTuple

import numpy as np

from cbirfw.core.arrays import Array
from cbirfw.images import ImageMetadata
from cbirfw.index.storage.arrays import ArrayStore
from cbirfw.index.storage.listing import find_indices
from cbirfw.index.storage.manifest import MetadataRecord

_EPOCH, _SECOND = datetime(1970, 1, 1), timedelta(seconds=1)
_MISSING_TIMESTAMP = -(2**62)
_MISSING_METADATA = _MISSING_TIMESTAMP, 0, 0, 0, 0, _MISSING_TIMESTAMP
_OUTSIDE_NUMBER = r"(?!(?<=\d)\d)"

MetadataRow = tuple[int, int | None, str, int, int, int]
"""(key, taken, camera, width, height, bytes). Times are results of `to_timestamp`."""
TimestampedMetadataRow = tuple[int, int | None, str, int, int, int, int | None]
"""A `MetadataRow` followed by `added`."""


class Info(NamedTuple):
    """The metadata of an image. Its GPS position is never read.

    >>> info = index.info("bus/bus-01.jpg")
    >>> info.width, info.height, info.taken
    """

    taken: datetime | None
    """The capture time by the camera's clock, or None if the file has none."""
    camera: str
    """The camera's make and model; empty if the file has none."""
    width: int
    """The width in pixels, after the EXIF orientation is applied."""
    height: int
    """The height in pixels, after the EXIF orientation is applied."""
    bytes: int
    """The file size."""
    added: datetime | None
    """The local time at which the image was first indexed. Renaming or copying its file preserves it."""


def to_timestamp(time: datetime) -> int:
    """Return the seconds from 1970 to the naive `time`, so that a date is the same in every time zone."""
    return (time - _EPOCH) // _SECOND


def make_metadata_row(key: int, metadata: ImageMetadata, file_size: int) -> MetadataRow:
    taken = to_timestamp(metadata.taken) if metadata.taken else None
    return key, taken, metadata.camera, metadata.width, metadata.height, file_size


class MetadataColumns:
    """One memory-mapped column per field of `Info`, in listing order, so that filters are vectorised."""

    def __init__(self, store: ArrayStore, record: MetadataRecord) -> None:
        self._columns = store.load_array(record.columns)
        self.taken_times, self._camera_ids, self.widths, self.heights, _, self.added_times = self._columns
        self._camera_names = store.load_array(record.cameras).tobytes().decode().split("\0")

    @staticmethod
    def write(
        store: ArrayStore,
        keys: Array,
        metadata_rows: Iterable[TimestampedMetadataRow],
        previous: MetadataColumns | None,
        previous_rows: Array,
    ) -> MetadataRecord:
        """Save the columns for the listing's `keys`.

        `previous_rows` gives each key's row in `previous`, or -1 if it is to be read from `metadata_rows`.
        """
        cameras = {name: index for index, name in enumerate(previous._camera_names if previous else [""])}
        encoded_rows = (
            (
                key,
                _encode_timestamp(taken),
                cameras.setdefault(camera, len(cameras)),
                *sizes,
                _encode_timestamp(added),
            )
            for key, taken, camera, *sizes, added in metadata_rows
        )
        new_rows, is_new = np.fromiter(encoded_rows, np.dtype((np.int64, 7))), previous_rows < 0
        indices = find_indices(new_rows[:, 0], keys[is_new])
        columns = np.empty((len(_MISSING_METADATA), len(keys)), np.int64)
        if previous and not is_new.all():
            previous._columns.take(previous_rows, 1, columns, "clip")
        columns[:, is_new] = np.vstack([new_rows[:, 1:], _MISSING_METADATA])[indices].T
        names, columns[1] = _drop_unused_cameras(list(cameras), columns[1])
        return MetadataRecord(
            columns=store.save_array(columns),
            cameras=store.save_array(np.frombuffer("\0".join(names).encode(), np.uint8)),
            is_complete=bool((indices >= 0).all()),
        )

    def get_info(self, row: int) -> Info:
        taken, camera, width, height, size, added = self._columns[:, row].tolist()
        return Info(_decode_time(taken), self._camera_names[camera], width, height, size, _decode_time(added))

    @cached_property
    def is_undated(self) -> Array:
        """The (rows,) mask of the images without a capture time."""
        return np.asarray(self.taken_times == _MISSING_TIMESTAMP)

    @cached_property
    def camera_counts(self) -> dict[str, int]:
        """The number of rows per camera name, in descending order."""
        counts = zip(self._camera_names, np.bincount(self._camera_ids).tolist(), strict=False)
        return {name: count for name, count in sorted(counts, key=lambda pair: -pair[1]) if name and count}

    def compute_camera_mask(self, camera: str) -> Array:
        """Return the mask of the rows whose camera `_match_cameras` selects."""
        return np.asarray(np.array(_match_cameras(camera, self._camera_names)).take(self._camera_ids))


def _match_cameras(query: str, names: list[str]) -> list[bool]:
    """Select the camera whose full name is `query` or, if there is none, those that contain all its words.

    Case is ignored, except that a single word such as "canon" is a full name only in its exact spelling.
    """
    words = _fold_case(query).split()
    if query in names:
        return [name == query for name in names]
    if len(words) > 1 and any(is_equal := [_fold_case(name).split() == words for name in names]):
        return is_equal
    # A word never begins or ends inside a number: "X-T3" is not in "X-T30", nor "5D" in "45D".
    patterns = [re.compile(_OUTSIDE_NUMBER + re.escape(word) + _OUTSIDE_NUMBER) for word in words]
    return [all(pattern.search(_fold_case(name)) for pattern in patterns) for name in names]


def _drop_unused_cameras(names: list[str], camera_ids: Array) -> tuple[list[str], Array]:
    """Return the sorted `names` that `camera_ids` refer to, and `camera_ids` as indices into those."""
    used_names = sorted({"", *(names[index] for index in np.flatnonzero(np.bincount(camera_ids)))})
    return used_names, np.array([bisect_left(used_names, name) for name in names])[camera_ids]


def _fold_case(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()


def _encode_timestamp(timestamp: int | None) -> int:
    return _MISSING_TIMESTAMP if timestamp is None else timestamp


def _decode_time(timestamp: int) -> datetime | None:
    return None if timestamp == _MISSING_TIMESTAMP else _EPOCH + timestamp * _SECOND
