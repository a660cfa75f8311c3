"""Building the segments of a view: its transformed vectors, checksums, and sketch or inverted lists.

A float32 segment can have a `Sketch`, for exact scans; an int8 segment can have IVF-PQ `InvertedLists`.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from cbirfw.core.arrays import Array, FeatureGroup, FittedState
from cbirfw.errors import InputError
from cbirfw.index.storage.arrays import ArrayStore
from cbirfw.index.storage.ivfpq import InvertedLists, IVFPQQuantizer
from cbirfw.index.storage.manifest import SegmentRecord
from cbirfw.index.storage.tables import ShardLocations
from cbirfw.index.storage.vectors import MIN_SKETCH_ROWS, SegmentedVectors, Sketch, compute_vector_checksums
from cbirfw.methods import View
from cbirfw.parallel.workers import get_thread_pool

_TRANSFORM_BATCH_ROWS = 256
_ENCODE_BATCH_VECTORS = 4096
_MAX_UNPACK_RATIO = 8  # If under 1/8 of a previous segment's rows are needed, encoding them again is faster.


class EncodedRows(NamedTuple):
    """Row indices within a segment, with their (regions, rows) list IDs and (regions, rows, M) PQ codes."""

    rows: Array
    list_ids: Array
    codes: Array


class SegmentArrays(NamedTuple):
    """The arrays of one segment, in memory."""

    vectors: Array
    """(regions, rows, dims), so that a scan reads only the regions that it needs."""
    checksums: Array
    sketch: Sequence[Array]
    inverted_lists: Sequence[Array]

    @classmethod
    def from_vectors(
        cls,
        vectors: Array,
        step: Array | None,
        quantizer: IVFPQQuantizer | None,
        encoded_rows: Iterable[EncodedRows] = (),
    ) -> SegmentArrays:
        """Index (regions, rows, dims) `vectors`: int8 with scale `step`, or float32 if `step` is None.

        `encoded_rows` are reused instead of being encoded again.
        """
        is_sketched = step is None and vectors.shape[1] >= MIN_SKETCH_ROWS
        sketch = Sketch.from_vectors(vectors) if is_sketched else ()
        inverted_lists: Sequence[Array] = ()
        if quantizer is not None and step is not None:
            inverted_lists = _build_inverted_lists(vectors, step, quantizer, encoded_rows)
        return cls(vectors, compute_vector_checksums(vectors), sketch, inverted_lists)

    def write(self, store: ArrayStore, keys_checksum: str) -> SegmentRecord:
        return SegmentRecord(
            array=store.save_array(self.vectors),
            rows=self.vectors.shape[1],
            keys=keys_checksum,
            bunches=tuple(map(store.save_array, self.sketch)),
            cells=tuple(map(store.save_array, self.inverted_lists)),
            sums=store.save_array(self.checksums),
        )


class SegmentTask(NamedTuple):
    """The inputs of one segment."""

    previous_rows: Array
    """For each row, the row of the previous view to copy, or -1 if it is new."""
    feature_locations: Sequence[ShardLocations]
    """For each feature table, the locations of the new rows."""


@dataclass(frozen=True)
class SegmentBuilder:
    """Computes segments from tasks. It holds no open file, so it can be pickled for a cluster's workers."""

    view: View
    groups: Sequence[Sequence[FeatureGroup]]
    """The feature groups of each table."""
    fitted: Sequence[FittedState]
    previous_vectors: SegmentedVectors | None = None
    quantizer: IVFPQQuantizer | None = None
    reuses_codes: bool = False
    """Whether `previous_vectors` were encoded by `quantizer`."""

    @property
    def quantization_step(self) -> Array | None:
        return self.view.get_quantization_step(self.fitted)

    def __call__(self, task: SegmentTask) -> SegmentArrays:
        is_new, arrays = task.previous_rows < 0, []
        if (previous := self.previous_vectors) and not is_new.all():
            arrays.append(previous.take_encoded(task.previous_rows[~is_new], previous.all_regions))
        if is_new.any():
            arrays.append(self.compute_vectors(task.feature_locations))
        # The double argsort interleaves the copied and the new rows in listing order.
        rows = np.concatenate(arrays)[is_new.argsort(kind="stable").argsort()] if arrays[1:] else arrays[0]
        vectors = np.ascontiguousarray(rows.swapaxes(0, 1))
        return SegmentArrays.from_vectors(
            vectors, self.quantization_step, self.quantizer, self._iter_previous_codes(task.previous_rows)
        )

    def _iter_previous_codes(self, rows: Array) -> Iterator[EncodedRows]:
        """Yield the codes of the previous view's `rows`, by previous segment."""
        if not ((previous := self.previous_vectors) and self.reuses_codes):
            return
        for segment, (start, end) in enumerate(pairwise(previous.segment_starts.tolist())):
            (new_rows,) = ((rows >= start) & (rows < end)).nonzero()
            if len(new_rows) * _MAX_UNPACK_RATIO >= end - start:
                indices = np.arange(previous.region_count)[:, None] * (end - start) + rows[new_rows] - start
                list_ids, codes = previous.get_inverted_lists(segment).to_assignments()
                yield EncodedRows(new_rows, list_ids.take(indices, axis=0), codes.take(indices, axis=0))

    def compute_vectors(self, feature_locations: Sequence[ShardLocations]) -> Array:
        """Return the transformed (rows, regions, dims) vectors in their stored dtype: int8 or float32."""
        step = self.quantization_step

        def transform_batch(start: int) -> Array:
            values = [
                locations.read_features(slice(start, start + _TRANSFORM_BATCH_ROWS))
                for locations in feature_locations
            ]
            vectors = self.view.transform(
                self.view.concatenate_features(values, self.groups), self.fitted
            ).values
            if not np.isfinite(vectors).all():
                raise InputError(f"the transforms of {self.view} returned NaN or infinity")
            if step is None:
                return vectors.astype(np.float32)
            return np.asarray(np.rint(vectors / step).clip(-127, 127), np.int8)

        return np.concatenate(
            list(
                get_thread_pool().map(
                    transform_batch, range(0, len(feature_locations[0]), _TRANSFORM_BATCH_ROWS)
                )
            )
        )


def _build_inverted_lists(
    vectors: Array, step: Array, quantizer: IVFPQQuantizer, encoded_rows: Iterable[EncodedRows]
) -> InvertedLists:
    """Encode the rows of (regions, rows, dims) int8 `vectors` that are not in `encoded_rows`."""
    region_count, row_count, _ = vectors.shape
    list_ids = np.empty((region_count, row_count), np.uint16)
    codes = np.empty((region_count, row_count, quantizer.code_count), np.uint8)
    is_encoded = np.zeros(row_count, bool)

    def encode_rows(rows: Array) -> EncodedRows:
        points, shape = (vectors[:, rows] * step).reshape(-1, len(step)), (region_count, len(rows))
        batch_list_ids = quantizer.assign_lists(points).reshape(shape)
        return EncodedRows(rows, batch_list_ids, quantizer.compute_codes(points).reshape(*shape, -1))

    def store_codes(batches: Iterable[EncodedRows]) -> None:
        for rows, batch_list_ids, batch_codes in batches:
            list_ids[:, rows], codes[:, rows], is_encoded[rows] = batch_list_ids, batch_codes, True

    store_codes(encoded_rows)
    new_rows, batch_size = np.flatnonzero(~is_encoded), max(1, _ENCODE_BATCH_VECTORS // region_count)
    row_batches = (new_rows[start : start + batch_size] for start in range(0, len(new_rows), batch_size))
    store_codes(get_thread_pool().map(encode_rows, row_batches))
    return InvertedLists.from_assignments(
        list_ids.ravel(), codes.reshape(list_ids.size, -1), len(quantizer.coarse_centroids)
    )
