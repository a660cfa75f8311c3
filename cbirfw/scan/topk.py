"""Scan requests, and top-k selection.

A (distance, row) pair is packed into one int64 that sorts by distance and then by row. Rows are in path
order, so ties are broken by path.
"""

import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import NamedTuple

import numpy as np

from cbirfw.core.arrays import Array
from cbirfw.index.storage.vectors import SegmentedVectors
from cbirfw.matchers import Scorer

_ROW_HALF, _DISTANCE_HALF = (0, 1) if sys.byteorder == "little" else (1, 0)


class SearchMode(Enum):
    """The required recall. The returned distances are exact in every mode."""

    EXACT = auto()
    APPROXIMATE = auto()
    """Recall@20 of about 0.99."""
    FAST = auto()
    """Only rows that are much nearer than the rest need to be found."""


@dataclass(frozen=True)
class ScanRequest:
    """A request for the `k` nearest allowed rows under each scorer.

    A query has one or more slots (query regions). A placement assigns a stored region to each slot, and a
    row's distance is the minimum over all placements.
    """

    vectors: SegmentedVectors
    scorers: Sequence[Scorer]
    placements: Array
    """(placements, slots) region indices."""
    k: int
    allowed_mask: Array | None = None
    """(rows,) booleans; None allows all rows."""
    excluded_rows: Sequence[int] = ()
    """A few more rows to omit. Dropping them from the result is faster than scanning with a mask."""
    mode: SearchMode = SearchMode.APPROXIMATE

    @cached_property
    def allowed_count(self) -> int:
        return len(self.vectors) if self.allowed_mask is None else int(np.count_nonzero(self.allowed_mask))

    def partition_segments(self, worker_count: int) -> list[list[int]]:
        """Split the segment indices into at most `worker_count` lists with similar row counts."""
        sizes = self.vectors.segment_sizes.tolist()
        partitions: list[list[int]] = [[] for _ in range(min(worker_count, len(sizes)))]
        row_counts = [0] * len(partitions)
        for segment in sorted(self.vectors.segment_indices, key=sizes.__getitem__, reverse=True):
            smallest = row_counts.index(min(row_counts))
            partitions[smallest].append(segment)
            row_counts[smallest] += sizes[segment]
        return partitions


class Neighbors(NamedTuple):
    """Rows of the index and their distances, as arrays of equal shape."""

    rows: Array
    distances: Array


def pack_neighbors(distances: Array, rows: Array) -> Array:
    """Return int64 values, in the shape of `distances`, that sort by (distance, row)."""
    halves = np.empty((*distances.shape, 2), np.int32)
    halves[..., _ROW_HALF] = rows
    bits = (distances.astype(np.float32, copy=False) + 0).view(np.int32)  # Adding 0 turns -0.0 into 0.0.
    halves[..., _DISTANCE_HALF] = _flip_negative_bits(bits)
    return halves.view(np.int64)[..., 0]


def unpack_neighbors(packed: Array) -> Neighbors:
    halves = np.ascontiguousarray(packed)[..., None].view(np.int32)
    return Neighbors(
        halves[..., _ROW_HALF], _flip_negative_bits(halves[..., _DISTANCE_HALF]).view(np.float32)
    )


def select_top_k(packed: Array, k: int) -> Array:
    """Return the `k` smallest values along the last axis, unsorted."""
    return packed if packed.shape[-1] <= k else np.partition(packed, k - 1)[..., :k].copy()


def merge_top_k(packed_arrays: Iterable[Array], k: int) -> Neighbors:
    """Return the `k` nearest neighbors in all `packed_arrays`, sorted along the last axis."""
    packed = select_top_k(np.concatenate(list(packed_arrays), axis=-1), k)
    packed.sort()
    return unpack_neighbors(packed)


def is_in(rows: Array, test_rows: Sequence[int] | Array) -> Array:
    """Return `np.isin(rows, test_rows)`, much faster for short arrays. `test_rows` must not be empty."""
    sorted_rows = np.sort(test_rows)
    return np.asarray(sorted_rows.take(sorted_rows.searchsorted(rows), mode="clip") == rows)


def _flip_negative_bits(bits: Array) -> Array:
    """Make float32 bit patterns sort as int32 in the floats' order. The function is its own inverse."""
    return bits ^ (bits >> 31 & 0x7FFFFFFF) if bits.size and bits.min() < 0 else bits
