"""The IVF-PQ quantizer, and the storage layout of its inverted lists.

Product quantization follows Jégou, Douze and Schmid (2011), "Product quantization for nearest neighbor
search", with the 4-bit codes of André, Kermarrec and Le Scouarnec (2017). Unlike in FAISS's default, the
codes encode vectors rather than residuals, and subvectors differ in length. The distance table accepts any
per-component weights, so relevance feedback and user weights need no re-encoding.
"""

from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from cbirfw.core.arrays import Array
from cbirfw.core.kmeans import find_nearest_centroids, fit_kmeans
from cbirfw.index.storage.listing import hash_bytes

MIN_IVFPQ_VECTORS = 2000
"""A view with fewer vectors has no codes, because a brute-force scan is as fast."""
PQ_CENTROID_COUNT = 16
FAST_SCAN_BLOCK_SIZE = 32
"""The number of vectors whose codes are interleaved for SIMD."""
PADDING_ID = -1
"""The id of the entries that pad the last block of an inverted list."""
_BLOCK_ID_BYTES = 4 * FAST_SCAN_BLOCK_SIZE
_SUBVECTORS_PER_SQRT_DIMS = 4
_MIN_MEAN_LIST_SIZE = 4096
_MIN_TRAINING_VECTORS_PER_LIST = 16
_PQ_TRAINING_SIZE = 2048
_KMEANS_ITERATIONS = 10


class IVFPQQuantizer:
    """Assigns each vector to the inverted list of its nearest coarse centroid, and computes its PQ codes."""

    def __init__(self, subvector_starts: Array, centroids: Array, coarse_centroids: Array) -> None:
        self.subvector_starts = subvector_starts
        """(subvectors,): the index of each subvector's first component."""
        self.centroids = centroids
        """(16, dims): the codebooks of all subvectors, concatenated along the last axis."""
        self.coarse_centroids = coarse_centroids
        """(lists, dims)."""
        self.code_count = len(subvector_starts) + len(subvector_starts) % 2
        """The number of codes per vector: one per subvector, padded to an even number."""

    @classmethod
    def train(cls, sample: Array, vector_count: int) -> IVFPQQuantizer:
        """Train on an (n, dims) `sample` of a view with `vector_count` vectors.

        Each subvector gets an equal sum of standard deviations, so it is shorter where components vary more.
        """
        stds = sample.std(axis=0, dtype=np.float64)
        subvector_count = 2 * round(_SUBVECTORS_PER_SQRT_DIMS * len(stds) ** 0.5 / 2)
        boundaries = stds.sum() * np.arange(subvector_count) / subvector_count
        starts = np.searchsorted(stds.cumsum() - stds / 2, boundaries)
        starts = np.unique(starts[starts < len(stds)])
        pq_sample = np.asfortranarray(sample[:: max(1, len(sample) // _PQ_TRAINING_SIZE)])
        subvectors = np.split(pq_sample, starts[1:], axis=1)
        centroids = np.hstack([_fit_centroids(subvector, PQ_CENTROID_COUNT) for subvector in subvectors])
        list_count = min(vector_count // _MIN_MEAN_LIST_SIZE, len(sample) // _MIN_TRAINING_VECTORS_PER_LIST)
        return cls(starts, centroids, _fit_centroids(sample, max(1, list_count)))

    def get_arrays(self) -> tuple[Array, Array, Array]:
        """Return the constructor's arguments."""
        return self.subvector_starts, self.centroids, self.coarse_centroids

    def compute_codes(self, vectors: Array) -> Array:
        """Return (n, code_count) uint8 codes for (n, dims) `vectors`."""
        codes = np.zeros((self.code_count, len(vectors)), np.uint8)
        for subvector, (start, end) in enumerate(pairwise([*self.subvector_starts, None])):
            codes[subvector] = find_nearest_centroids(vectors[:, start:end], self.centroids[:, start:end])
        return codes.T

    def assign_lists(self, vectors: Array) -> Array:
        """Return (n,) uint16 list ids for (n, dims) `vectors`."""
        return find_nearest_centroids(vectors, self.coarse_centroids).astype(np.uint16)

    def compute_distance_table(self, query: Array, weights: Array) -> Array:
        """Return the (code_count, 16) look-up table of weighted squared distances for a (dims,) `query`."""
        table = np.zeros((self.code_count, PQ_CENTROID_COUNT), np.float32)
        squares = weights * np.square(self.centroids - query)
        table[: len(self.subvector_starts)] = np.add.reduceat(squares, self.subvector_starts, axis=1).T
        return table

    def compute_coarse_distances(self, query: Array, weights: Array) -> Array:
        """Return the (lists,) weighted squared distances from `query` to the coarse centroids."""
        weighted_query = weights * query
        cross_terms = self.coarse_centroids @ (2 * weighted_query)
        return np.asarray(self._squared_coarse_centroids @ weights - cross_terms + weighted_query @ query)

    def compute_weight_uniformity(self, weights: Array) -> float:
        """Return 1 for equal `weights`, as in training; 1/4 if they select a quarter of the variance."""
        mean, mean_square = (float(self._variance_fractions @ w) for w in (weights, weights * weights))
        return mean**2 / mean_square if mean_square else 1

    @cached_property
    def _variance_fractions(self) -> Array:
        variances = self.centroids.var(axis=0, dtype=np.float64)
        return np.asarray(variances / (variances.sum() or 1))

    @cached_property
    def _squared_coarse_centroids(self) -> Array:
        return np.square(self.coarse_centroids)


def compute_training_size(vector_count: int) -> int:
    """Return the sample size that `IVFPQQuantizer.train` needs for `vector_count` vectors."""
    return max(_PQ_TRAINING_SIZE, vector_count // _MIN_MEAN_LIST_SIZE * _MIN_TRAINING_VECTORS_PER_LIST)


def _fit_centroids(points: Array, count: int) -> Array:
    """Return (count, dims) k-means centroids, initialised at quantiles of the first component."""
    quantiles = np.arange(1, 2 * count, 2) * len(points) // (2 * count)
    return fit_kmeans(points, points[points[:, 0].argsort(kind="stable")[quantiles]], _KMEANS_ITERATIONS)


class InvertedLists(NamedTuple):
    """The PQ codes of one segment, grouped by inverted list. A vector's id is its index in the segment."""

    blocks: Array
    """(blocks, bytes), in list order. A block is 32 int32 ids followed by those vectors' packed codes."""
    list_extents: Array
    """(lists, 3): each list's start block, end block (exclusive) and checksum."""

    @classmethod
    def from_assignments(cls, list_ids: Array, codes: Array, list_count: int) -> InvertedLists:
        """Build the lists from (n,) `list_ids` and (n, code_count) `codes`."""
        sizes, order = np.bincount(list_ids, minlength=list_count), list_ids.argsort(kind="stable")
        block_counts = -(-sizes // FAST_SCAN_BLOCK_SIZE)
        ends = block_counts.cumsum()
        starts = ends - block_counts
        padding_offsets = starts * FAST_SCAN_BLOCK_SIZE - (sizes.cumsum() - sizes)
        ids = np.full(ends[-1] * FAST_SCAN_BLOCK_SIZE, PADDING_ID, "<i4")
        ids[np.arange(len(order)) + padding_offsets.repeat(sizes)] = order
        # A padding entry has all-zero codes. A scan may return it, and then drops it by its id.
        padded_codes = np.concatenate([codes, np.zeros_like(codes[:1])]).take(ids, axis=0)
        blocks = np.hstack([ids.view(np.uint8).reshape(-1, _BLOCK_ID_BYTES), _pack_codes(padded_codes)])
        spans = zip(starts.tolist(), ends.tolist(), strict=True)
        extents = [(start, end, hash_bytes(blocks[start:end].ravel().data)) for start, end in spans]
        return cls(blocks, np.array(extents, np.int64))

    def to_assignments(self) -> tuple[Array, Array]:
        """Return the (list_ids, codes) that `from_assignments` was given."""
        ids, packed_codes = split_ids_and_codes(self.blocks)
        (positions,) = (ids.ravel() != PADDING_ID).nonzero()
        order = np.empty_like(positions)
        order[ids.ravel()[positions]] = positions
        block_counts = self.list_extents[:, 1] - self.list_extents[:, 0]
        block_list_ids = np.arange(len(block_counts), dtype=np.uint16).repeat(block_counts)
        return block_list_ids[order // FAST_SCAN_BLOCK_SIZE], _unpack_codes(packed_codes).take(order, axis=0)

    def read_list(self, list_id: int) -> Array | None:
        """Return the blocks of one list, or None if they are corrupt."""
        start, end, checksum = self.list_extents[list_id].tolist()
        if self.blocks.ndim != 2 or self.blocks.dtype != np.uint8:
            return None
        blocks = self.blocks[start:end]
        return blocks if hash_bytes(blocks.ravel().data) == checksum else None


def split_ids_and_codes(blocks: Array) -> tuple[Array, Array]:
    """Return the (blocks, 32) ids, and the (blocks, bytes) codes in FAISS's fast-scan layout."""
    return blocks[:, :_BLOCK_ID_BYTES].view("<i4"), blocks[:, _BLOCK_ID_BYTES:]


def _pack_codes(codes: Array) -> Array:
    """Interleave (n, code_count) `codes` into (blocks, bytes), two per byte."""
    blocks = codes.reshape(-1, 2, 2, 8, codes.shape[1])
    pairs = blocks[:, 0] | blocks[:, 1] << 4
    return np.asarray(pairs.transpose(0, 3, 2, 1).reshape(len(blocks), -1))


def _unpack_codes(blocks: Array) -> Array:
    """The inverse of `_pack_codes`."""
    pairs = np.ascontiguousarray(blocks.reshape(len(blocks), -1, 8, 2).transpose(0, 3, 2, 1))
    return np.stack([pairs & 15, pairs >> 4], axis=1).reshape(len(blocks) * FAST_SCAN_BLOCK_SIZE, -1)
