"""The vectors of a view: memory-mapped segments, and the sketches that let an exact scan skip most rows."""

from collections import Counter
from collections.abc import Sequence
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from cbirfw.core.arrays import Array
from cbirfw.errors import StoreError
from cbirfw.index.storage.arrays import ArrayStore
from cbirfw.index.storage.ivfpq import InvertedLists, IVFPQQuantizer
from cbirfw.index.storage.manifest import SegmentRecord, ViewRecord

MIN_SKETCH_ROWS = 4096
"""A shorter segment has no sketch, because it is fast to scan directly."""
SKETCH_BLOCK_SIZE = 64
"""The number of similar vectors that a scan prunes or reads together."""
_WORKER_CACHE_SIZE = 8


class SegmentedVectors:
    """A view's vectors, in float32 or int8 segments of shape (regions, rows, dims) that are mapped lazily.

    Pickling sends only the array names; a worker maps the files itself.
    """

    def __init__(
        self,
        store: ArrayStore,
        segments: Sequence[SegmentRecord],
        row_shape: tuple[int, int],
        quantization_step: Array | Sequence[float] | None,
        quantizer_names: Sequence[str] = (),
    ) -> None:
        """`row_shape` is (regions, dims). `quantization_step` is (dims,) for int8, None for float32."""
        self.store, (self.region_count, self.dims) = store, row_shape
        self.all_regions = np.arange(self.region_count)[None]
        self.segment_sizes = np.array([segment.rows for segment in segments], np.int64)
        self.segment_starts = np.cumsum([0, *self.segment_sizes])
        """(segments + 1,): each segment's first row, and finally the row count."""
        self.quantization_step = (
            None if quantization_step is None else np.array(quantization_step, np.float32)
        )
        self.scanner_cache: dict[Any, Any] = {}
        """The IVF-PQ scanners of these vectors, which share their lifetime."""
        self._records, self._quantizer_names = tuple(segments), tuple(quantizer_names)
        self._dtype = np.dtype(np.float32 if quantization_step is None else np.int8)
        self._array_cache: dict[str, Array] = {}
        self._flat_segments: dict[int, tuple[Array, Array]] = {}

    @classmethod
    def from_record(
        cls, store: ArrayStore, record: ViewRecord, quantization_step: Array | None
    ) -> SegmentedVectors:
        row_shape = len(record.regions), sum(group.size for group in record.groups)
        return cls(store, record.segments, row_shape, quantization_step, record.coder)

    def __len__(self) -> int:
        return int(self.segment_starts[-1])

    def __reduce__(self) -> tuple[Any, ...]:
        step = None if self.quantization_step is None else tuple(self.quantization_step.tolist())
        row_shape = self.region_count, self.dims
        return _open_cached, (self.store.directory, self._records, row_shape, step, self._quantizer_names)

    @property
    def segment_indices(self) -> range:
        return range(len(self._records))

    @cached_property
    def quantizer(self) -> IVFPQQuantizer | None:
        names = self._quantizer_names
        return IVFPQQuantizer(*map(self.store.load_array, names)) if names else None

    def get_segment(self, segment: int) -> Array:
        """Return the (regions, rows, dims) array in its stored dtype, after verifying the whole file."""
        return self._get_array(self._records[segment].array)

    def get_sketch(self, segment: int) -> Sketch | None:
        names = self._records[segment].bunches
        return Sketch(*map(self._get_array, names)) if names else None

    def get_inverted_lists(self, segment: int) -> InvertedLists:
        """Return all inverted lists of `segment`, after verifying the whole files."""
        return InvertedLists(*map(self.store.load_array, self._records[segment].cells))

    def read_inverted_list(self, segment: int, list_id: int) -> Array:
        """Return the blocks of one inverted list of `segment`, verifying only that list's checksum."""
        blocks_name, extents_name = self._records[segment].cells
        lists = InvertedLists(self._get_array(blocks_name, verify=False), self._get_array(extents_name))
        if (blocks := lists.read_list(list_id)) is None:
            raise self.store.make_error(blocks_name)
        return blocks

    def take_rows(self, rows: Array) -> Array:
        """Return the (rows, regions, dims) float32 vectors of `rows`."""
        return self.take_regions(rows, self.all_regions)

    def take_regions(self, rows: Array, regions: Array) -> Array:
        """Return (rows, n, dims) float32 vectors. `regions` is (rows, n), or (1, n) for all rows alike."""
        return self._dequantize(self.take_encoded(rows, regions).astype(np.float32, copy=False))

    def take_encoded(self, rows: Array, regions: Array) -> Array:
        """Like `take_regions`, in the stored dtype. Only the returned vectors are read and verified."""
        if (rows[1:] < rows[:-1]).any():
            order = rows.argsort()
            sorted_values = self.take_encoded(rows[order], regions[order] if len(regions) > 1 else regions)
            return sorted_values.take(order.argsort(), axis=0)
        bounds = rows.searchsorted(self.segment_starts)
        counts = bounds[1:] - bounds[:-1]
        local_rows = rows - self.segment_starts[:-1].repeat(counts)
        indices = local_rows[:, None] + regions * self.segment_sizes.repeat(counts)[:, None]
        values = np.empty((*indices.shape, self.dims), self._dtype)
        checksums, bound_list = np.empty(indices.shape, np.uint32), bounds.tolist()
        for segment in counts.nonzero()[0].tolist():
            span = slice(bound_list[segment], bound_list[segment + 1])
            flat_values, flat_checksums = self._flat_segments.get(segment) or self._load_flat_segment(segment)
            flat_values.take(indices[span], 0, values[span], "clip")
            flat_checksums.take(indices[span], 0, checksums[span], "clip")
        if (is_corrupt := compute_vector_checksums(values) != checksums).any():
            corrupt_row = rows[is_corrupt.any(axis=1)][0]
            raise self._make_corruption_error(int(self.segment_starts.searchsorted(corrupt_row, "right")) - 1)
        return values

    def decode(self, chunk: Array) -> Array:
        """Convert a (regions, rows, dims) `chunk` of a segment to (rows, regions, dims) float32."""
        return self._dequantize(chunk.swapaxes(0, 1).astype(np.float32, order="C"))

    def _dequantize(self, values: Array) -> Array:
        """Scale float32 `values` in place."""
        if self.quantization_step is not None:
            values *= self.quantization_step
        return values

    def _load_flat_segment(self, segment: int) -> tuple[Array, Array]:
        """Map and cache the unverified (regions * rows, dims) vectors of `segment`, and their checksums."""
        record = self._records[segment]
        if record.sums:
            values, checksums = (self.store.load_array(n, verify=False) for n in (record.array, record.sums))
        else:  # An earlier release stored no checksums.
            checksums = compute_vector_checksums(values := self.get_segment(segment))
        expected_shape = self.region_count, record.rows, self.dims
        has_shape = values.shape == (*checksums.shape, self.dims) == expected_shape
        if not has_shape or values.dtype != self._dtype or checksums.dtype != np.uint32:
            raise self._make_corruption_error(segment)
        self._flat_segments[segment] = values.reshape(-1, self.dims), checksums.ravel()
        return self._flat_segments[segment]

    def _make_corruption_error(self, segment: int) -> StoreError:
        """The error names the checksum file if the vectors' file is intact."""
        record = self._records[segment]
        name = record.sums if record.sums and self.store.is_intact(record.array) else record.array
        return self.store.make_error(name)

    def _get_array(self, name: str, verify: bool = True) -> Array:
        if name not in self._array_cache:
            self._array_cache[name] = self.store.load_array(name, verify)
        return self._array_cache[name]


@lru_cache(_WORKER_CACHE_SIZE)
def _open_cached(store_directory: Path, *arguments: Any) -> SegmentedVectors:
    """Unpickle vectors. A worker receives the same view with every search, and so reuses its scanners."""
    return SegmentedVectors(ArrayStore(store_directory), *arguments)


def compute_vector_checksums(vectors: Array) -> Array:
    """Return a uint32 multiply-shift hash (Dietzfelbinger 1996) of each vector along the last axis."""
    vectors = np.ascontiguousarray(vectors)
    words = vectors.view("<u4" if vectors.shape[-1] * vectors.itemsize % 4 == 0 else "u1")
    factors = _get_hash_factors(words.shape[-1] + 1)
    # The offset `factors[0]` gives a zero vector a non-zero checksum, so that zeroed files are detected.
    return np.asarray((np.einsum("...d,d", words, factors[1:]) + factors[0]) >> 32, np.uint32)


@cache
def _get_hash_factors(count: int) -> Array:
    """They are part of the stored format, so NumPy's generators, which may change, are not used."""
    return np.array([xxhash.xxh3_64_intdigest(b"%d" % index) for index in range(count)], np.uint64)


class Sketch(NamedTuple):
    """An 8-bit scalar quantization of a float32 segment, in blocks of similar vectors with bounding boxes.

    It gives lower bounds on distances, with which `range_search_sketch` prunes rows.
    """

    codes: Array
    """(regions, blocks, dims, 64) uint8, component-major so that a scan vectorises over a block."""
    row_order: Array
    """(regions, blocks, 64): the segment row of each code. The last block repeats a row as padding."""
    block_bounds: Array
    """(regions, dims, 2, blocks): the minimum and maximum code of each block."""
    origin_and_step: Array
    """(2, dims). A value is within half a step of origin + code * step."""

    @classmethod
    def from_vectors(cls, vectors: Array) -> Sketch:
        """Build the sketch of (regions, rows, dims) `vectors`, with at most 65,536 rows."""
        columns = vectors.mT.astype(np.float64, order="C")
        origin = columns.min(axis=(0, 2))
        step = (columns.max(axis=(0, 2)) - origin) / 255
        columns -= origin[:, None]
        columns /= np.where(step > 0, step, 1)[:, None]
        codes = np.rint(columns, out=columns).astype(np.uint8)
        order = np.array([_compute_spatial_order(region_codes, step) for region_codes in codes])
        order = np.pad(order, [(0, 0), (0, -order.shape[1] % SKETCH_BLOCK_SIZE)], "edge")
        sorted_codes = np.take_along_axis(codes, order[:, None], axis=2)
        blocks = sorted_codes.reshape(*codes.shape[:2], -1, SKETCH_BLOCK_SIZE)
        return cls(
            np.ascontiguousarray(blocks.swapaxes(1, 2)),
            order.astype(np.uint16).reshape(len(order), -1, SKETCH_BLOCK_SIZE),
            np.stack([blocks.min(axis=-1), blocks.max(axis=-1)], axis=2),
            np.array([origin, step]),
        )


def _compute_spatial_order(codes: Array, step: Array) -> Array:
    """Return a row permutation of (dims, rows) `codes` that puts similar rows in the same block.

    Sort-Tile-Recursive packing (Leutenegger, Lopez and Edgington 1997): the rows are split into slabs along
    the component with the largest standard deviation, each slab along the next, and so on down to blocks.
    """
    row_count = codes.shape[1]
    stds = codes[:, :: 1 + row_count // 1000].std(axis=1) * step
    split_counts = Counter[int]()
    for _ in range(((row_count - 1) // SKETCH_BLOCK_SIZE).bit_length()):
        stds[component := int(stds.argmax())] /= 2
        split_counts[component] += 1
    order, slab_size = np.arange(row_count), SKETCH_BLOCK_SIZE << split_counts.total()
    for component, split_count in split_counts.items():
        slab_ids = (np.arange(row_count) // slab_size).astype(np.uint16)
        order = order[np.lexsort([codes[component, order], slab_ids])]
        slab_size >>= split_count
    return order
