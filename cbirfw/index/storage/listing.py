"""The listing, which maps rows to paths and keys, and operations on keys.

A listing has one row per page of each file, sorted by path. A row's key is its file's content hash plus its
zero-based page index, so copies of a file share their keys. Keys of tiles are negative.
"""

import hashlib
import os
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import BinaryIO

import numpy as np
import xxhash
from numpy.typing import ArrayLike

from cbirfw.core.arrays import Array
from cbirfw.core.paths import compile_patterns, get_unicode_variants, has_wildcard
from cbirfw.errors import InputError
from cbirfw.index.storage.arrays import ArrayStore
from cbirfw.index.storage.manifest import ListingRecord

LISTING_SAMPLE_SIZE = 4096
_PATH_CACHE_SIZE = 20_000
_TILE_NUMBER_SHIFT = 55
_IMAGE_KEY_MASK = (1 << _TILE_NUMBER_SHIFT) - 1


class Listing:
    """The rows of a snapshot. The arrays are memory-mapped, and paths are decoded on demand."""

    def __init__(self, store: ArrayStore, record: ListingRecord | None) -> None:
        """`record` None gives an empty listing."""

        def load_field(field: str, default: Array) -> Array:
            return store.load_array(getattr(record, field)) if record else default

        empty = np.zeros(0, np.int64)
        self._path_buffer = load_field("names", np.zeros(0, np.uint8)).data
        self._path_offsets = load_field("starts", np.zeros(1, np.int64))
        self.page_numbers = load_field("pages", empty)
        """(rows,), starting at 1."""
        self.keys = load_field("keys", empty)
        """(rows,) int64."""
        self.sample_rows = load_field("sample", empty)
        """The rows with the smallest distinct keys: a sample that depends on file content alone."""
        self._rows_by_path: dict[str, range] = {}

    @staticmethod
    def write(
        store: ArrayStore, hashes_by_path: Mapping[bytes, int], page_counts: Mapping[int, int]
    ) -> ListingRecord:
        """Save a listing. `page_counts` is keyed by content hash; a file that it omits has one page."""
        paths = sorted(hashes_by_path)
        hashes = np.fromiter(map(hashes_by_path.__getitem__, paths), np.int64, len(paths))
        row_counts = np.ones(len(paths), np.int64)
        if page_counts:
            indices = find_indices(np.array(list(page_counts)), hashes)
            row_counts = np.append(list(page_counts.values()), 1)[indices]
        file_indices = np.arange(len(paths)).repeat(row_counts)
        page_indices = np.arange(len(file_indices)) - (row_counts.cumsum() - row_counts)[file_indices]
        keys = hashes[file_indices] + page_indices
        path_buffer = np.frombuffer(b"\0".join([*np.array(paths, object)[file_indices], b""]), np.uint8)
        sample_rows = np.unique(keys, return_index=True)[1][:LISTING_SAMPLE_SIZE]
        return ListingRecord(
            names=store.save_array(path_buffer),
            starts=store.save_array(np.append(0, np.flatnonzero(path_buffer == 0) + 1).astype(np.int64)),
            keys=store.save_array(keys),
            pages=store.save_array((page_indices + 1).astype(np.int32)),
            sample=store.save_array(sample_rows.astype(np.int64)),
        )

    def __len__(self) -> int:
        return len(self.keys)

    @cached_property
    def paths(self) -> tuple[str, ...]:
        """Each row's path, relative to the image directory."""
        return tuple(_decode_paths(bytes(self._path_buffer)))

    @property
    def encoded_paths(self) -> list[bytes]:
        """`paths` in the file system's encoding."""
        return bytes(self._path_buffer).split(b"\0")[:-1]

    def get_path(self, row: int) -> str:
        return os.fsdecode(self._get_encoded_path(row))

    def get_paths(self, rows: Array) -> list[str]:
        if len(rows) * 20 > len(self):  # Decoding all paths at once is faster.
            return [self.paths[row] for row in rows.tolist()]
        offsets = self._path_offsets
        slices = map(slice, offsets[rows].tolist(), offsets[rows + 1].tolist(), strict=True)
        return _decode_paths(b"".join(map(self._path_buffer.__getitem__, slices)))

    def find_file_rows(self, path: str) -> range:
        """Return the rows of the pages of the file at the relative `path`; empty if it is not listed."""
        if (rows := self._rows_by_path.get(path)) is None:
            rows = self._search_file_rows(path)
            if len(self._rows_by_path) < _PATH_CACHE_SIZE:
                self._rows_by_path[path] = rows
        return rows

    def find_directory_rows(self, directory: str) -> range:
        """Return the rows of all files under the relative `directory`."""
        prefix = os.fsencode(directory)
        return range(self._bisect_left(prefix + b"/"), self._bisect_left(prefix + b"0"))  # "0" follows "/".

    def validate_rows(self, rows: ArrayLike, at_least: int = 0) -> Array:
        """Return a user's `rows` as an array. Raise InputError unless they are `at_least` valid rows."""
        array = np.asarray(rows)
        is_list = array.ndim == 1 and len(array) >= at_least and (array.dtype.kind in "iu" or not array.size)
        if not is_list or not np.all((array >= 0) & (array < len(self))):
            raise InputError(f"expected a list of {'one or more ' * at_least}rows from 0 to {len(self) - 1}")
        return array.astype(np.intp)

    def select(self, within: Sequence[str]) -> Array:
        """Return the (rows,) mask of the rows that match any directory, file or glob pattern in `within`."""
        return np.asarray(np.logical_or.reduce([self._compute_pattern_mask(pattern) for pattern in within]))

    def _compute_pattern_mask(self, pattern: str) -> Array:
        mask = np.full(len(self), pattern == ".")
        mask[self.find_file_rows(pattern)] = True
        for rows in map(self.find_directory_rows, get_unicode_variants(pattern)):
            mask[rows.start : rows.stop] = True
        if not mask.any() and has_wildcard(pattern):
            mask[:] = list(map(compile_patterns([pattern, f"{pattern}/*"]), self.paths))
        if not mask.any():
            raise InputError(f"no indexed image is within {pattern!r}")
        return mask

    def _search_file_rows(self, path: str) -> range:
        for encoded_path in map(os.fsencode, get_unicode_variants(path)):
            start = self._bisect_left(encoded_path)
            if start < len(self) and self._get_encoded_path(start) == encoded_path:
                first_pages = (row for row in range(start + 1, len(self)) if self.page_numbers[row] == 1)
                return range(start, next(first_pages, len(self)))
        return range(0)

    def _bisect_left(self, encoded_path: bytes) -> int:
        return bisect_left(range(len(self)), encoded_path, key=self._get_encoded_path)

    def _get_encoded_path(self, row: int) -> bytes:
        return self._path_buffer[
            self._path_offsets.item(row) : self._path_offsets.item(row + 1) - 1
        ].tobytes()


def _decode_paths(buffer: bytes) -> list[str]:
    """Decode concatenated, NUL-terminated paths."""
    return os.fsdecode(buffer).split("\0")[:-1]


def hash_bytes(data: bytes | memoryview) -> int:
    """Return the XXH3 hash of `data` in 63 bits, so that it fits a signed integer in SQLite or NumPy."""
    return xxhash.xxh3_64_intdigest(data) >> 1


def hash_file(file: BinaryIO) -> int:
    """Return `hash_bytes` of the content of `file`, without loading it into memory."""
    return int.from_bytes(hashlib.file_digest(file, xxhash.xxh3_64).digest()) >> 1  # type: ignore[call-overload]


def find_sorted_indices(sorted_keys: Array, keys: Array) -> Array:
    """Return the index of each of `keys` in `sorted_keys`, or -1 if it is absent.

    `keys` are searched in sorted order for cache locality, which is many times faster than `np.isin`.
    """
    indices, order = np.full(len(keys), -1), keys.argsort()
    if sorted_keys.size:
        positions = sorted_keys.searchsorted(queries := keys[order]).clip(max=len(sorted_keys) - 1)
        indices[order] = np.where(sorted_keys[positions] == queries, positions, -1)
    return indices


def find_indices(known_keys: Array, keys: Array) -> Array:
    """Return the index of each of `keys` in the unsorted `known_keys`, or -1 if it is absent."""
    order = known_keys.argsort()
    return np.asarray(np.append(order, -1)[find_sorted_indices(known_keys[order], keys)])


def make_tile_keys(image_key: int, tile_count: int) -> Array:
    """Return keys for up to 256 tiles: the sign bit, the tile's number, and the low bits of `image_key`."""
    tile_bits = np.arange(-256, tile_count - 256, dtype=np.int64) << _TILE_NUMBER_SHIFT
    return tile_bits | image_key & _IMAGE_KEY_MASK


def match_image_keys(keys: Array, image_keys: Array) -> Array:
    """Return the mask of the `keys` that are in `image_keys`, or are keys of those images' tiles."""
    matches, is_tile = np.isin(keys, image_keys), keys < 0
    matches[is_tile] = np.isin(keys[is_tile] & _IMAGE_KEY_MASK, image_keys & _IMAGE_KEY_MASK)
    return matches
