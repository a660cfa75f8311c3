"""Exact search in NumPy, and background loading of the compiled alternative in `kernels`.

The brute-force scan calls the scorer on cache-sized chunks, and is the reference for all other plans.
"""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from cbirfw.core.arrays import Array
from cbirfw.errors import InputError
from cbirfw.index.storage.vectors import SegmentedVectors
from cbirfw.matchers import Quadratic, Scorer
from cbirfw.scan.topk import Neighbors, ScanRequest, merge_top_k, pack_neighbors, select_top_k

# Chunk sizes, in vector components.
_SCAN_CHUNK_VALUES, _RESCORE_CHUNK_VALUES, _PRODUCT_CHUNK_VALUES = 2**17, 2**21, 2**22
_SPARSE_SCAN_RATIO = 8
"""If fewer than one row in this many is allowed, verifying each is faster than verifying the whole file."""
_KERNEL_LOAD_THRESHOLD_SECONDS = 0.1
"""A process that runs a single search never loads numba, which would delay its exit."""

_kernels_loaded, _loader_lock = threading.Event(), threading.Lock()
_fallback_seconds = 0.0


def compute_distances(scorer: Scorer, features: Array) -> Array:
    """Return the validated (n,) output of `scorer` for (n, slots, dims) `features`."""
    distances = np.asarray(scorer(features))
    if distances.shape != (len(features),):
        raise InputError(
            f"a scorer must give one distance for each image: expected shape {(len(features),)}, "
            f"not {distances.shape}"
        )
    if np.isnan(distances).any():
        raise InputError("the scorer gave NaN as a distance; check it for division by zero")
    return distances


def compute_placement_distances(scorer: Scorer, features: Array, placements: Array) -> Array:
    """Return (n, placements) distances for (n, regions, dims) `features`."""
    size = placements.size
    is_identity = size == features.shape[1] and (placements.ravel() == np.arange(size)).all()
    slot_features = features if is_identity else features[:, placements]
    distances = compute_distances(scorer, slot_features.reshape(-1, placements.shape[1], features.shape[-1]))
    return distances.reshape(-1, len(placements))


def scan_segments(request: ScanRequest, scorer: Scorer, segments: Sequence[int]) -> Array:
    """Return the k nearest allowed rows of `segments` by brute force, packed and unsorted."""
    vectors, placements, mask = request.vectors, request.placements, request.allowed_mask
    regions, local_placements = np.unique(placements, return_inverse=True)
    local_placements, top_k = local_placements.reshape(placements.shape), np.zeros(0, np.int64)
    chunk_size = max(1, _SCAN_CHUNK_VALUES // (placements.size * vectors.dims))
    for segment in segments:
        start, end = vectors.segment_starts[segment : segment + 2]
        rows = np.arange(start, end) if mask is None else start + np.flatnonzero(mask[start:end])
        if not rows.size:
            continue
        distances = np.empty(len(rows), np.float32)
        for offset in range(0, len(rows), chunk_size):
            span = slice(offset, offset + chunk_size)
            if len(rows) * _SPARSE_SCAN_RATIO < end - start:
                features = vectors.take_regions(rows[span], regions[None])
            else:
                chunk = vectors.get_segment(segment)[:, span if mask is None else rows[span] - start]
                features = vectors.decode(chunk if len(regions) == len(chunk) else chunk[regions])
            distances[span] = compute_placement_distances(scorer, features, local_placements).min(axis=1)
        top_k = select_top_k(np.concatenate([top_k, pack_neighbors(distances, rows)]), request.k)
    return top_k


def find_best_placements(
    vectors: SegmentedVectors, rows: Array, scorer: Scorer, placements: Array
) -> tuple[Array, Array]:
    """Return the (rows,) index of each row's nearest placement, and the (rows,) distances."""
    chunk_size = max(1, _RESCORE_CHUNK_VALUES // (vectors.region_count * vectors.dims * placements.shape[1]))
    chunks = (
        vectors.take_rows(rows[start : start + chunk_size]) for start in range(0, len(rows), chunk_size)
    )
    distances = np.concatenate([compute_placement_distances(scorer, chunk, placements) for chunk in chunks])
    return distances.argmin(axis=1), distances.min(axis=1)


def rescore_rows(request: ScanRequest, scorer: Scorer, rows: Array) -> Array:
    """Return the k nearest of `rows` by exact distance, packed and unsorted."""
    if not rows.size:
        return np.zeros(0, np.int64)
    _, distances = find_best_placements(request.vectors, rows, scorer, request.placements)
    return select_top_k(pack_neighbors(distances, rows), request.k)


def search_by_matrix_product(request: ScanRequest) -> list[Neighbors]:
    """Search for a batch of diagonal quadratic scorers with one placement and no mask.

    The distances may differ from those of `scan_segments` in the seventh digit.
    """
    forms = [form for scorer in request.scorers if (form := scorer.quadratic_form)]
    return list(map(Neighbors, *merge_top_k(_iter_product_chunks(request, forms), request.k), strict=True))


def _iter_product_chunks(request: ScanRequest, forms: Sequence[Quadratic]) -> Iterator[Array]:
    """Yield the packed (forms, k) nearest rows of each chunk.

    w (x - q)^2 = w x^2 - 2 w q x + w q^2, in float64 because the terms nearly cancel for near neighbors.
    """
    queries = np.array([form.point.ravel() for form in forms], np.float64)
    weights = np.array([form.scales.ravel() for form in forms], np.float64)
    has_shared_weights = (weights == weights[0]).all()
    query_norms = (weights * queries * queries).sum(axis=1, keepdims=True)
    square_coefficients = np.ones_like(query_norms) if has_shared_weights else weights
    coefficients = np.hstack([square_coefficients, -2 * weights * queries, query_norms])
    chunk_size, vectors = max(1, _PRODUCT_CHUNK_VALUES // max(coefficients.shape)), request.vectors
    for segment in vectors.segment_indices:
        values, start = vectors.get_segment(segment), vectors.segment_starts[segment]
        for offset in range(0, values.shape[1], chunk_size):
            x = vectors.decode(values[request.placements[0], offset : offset + chunk_size])
            x = x.reshape(len(x), -1).astype(np.float64)
            squares = (x * x) @ weights[:1].T if has_shared_weights else x * x
            distances = (coefficients @ np.hstack([squares, x, np.ones((len(x), 1))]).T).astype(np.float32)
            distances[distances < (1e-13 * query_norms).astype(np.float32)] = 0  # Remove the rounding error.
            yield select_top_k(pack_neighbors(distances, start + offset + np.arange(len(x))), request.k)


def are_kernels_loaded() -> bool:
    return _kernels_loaded.is_set()


@contextmanager
def time_fallback_scan() -> Iterator[None]:
    """Time a brute-force scan that substitutes for the compiled one.

    Once the total reaches the threshold, the next call starts `load_kernels` in a thread. No search waits for
    it, because importing numba takes half a second, and compiling longer.
    """
    global _fallback_seconds
    if _fallback_seconds >= _KERNEL_LOAD_THRESHOLD_SECONDS and _loader_lock.acquire(blocking=False):
        # The lock is never released, so only one thread is ever started.
        threading.Thread(target=load_kernels, name="cbirfw-compiler", daemon=False).start()
    start_time = time.perf_counter()
    yield
    _fallback_seconds += time.perf_counter() - start_time


def load_kernels() -> None:
    """Compile the kernels, or load them from numba's cache, by calling each signature with no rows."""
    from cbirfw.scan.kernels import compute_bounded_distances, range_search_sketch

    def make_read_only(ndim: int, dtype: type) -> Array:
        array: Array = np.zeros((2,) * ndim, dtype)
        array.flags.writeable = False  # As for mapped files; numba compiles a separate signature for it.
        return array

    empty, floats, limit = np.zeros(0, np.int64), np.zeros((1, 2), np.float32), np.float32(0)
    placements, axes = np.zeros((1, 1), np.int64), np.zeros((1, 0, 0), np.float32)
    for dtype in np.int8, np.float32:
        values = make_read_only(3, dtype)
        compute_bounded_distances(values, empty, placements, floats[0], floats, floats, axes, limit)
    sketch = map(make_read_only, (4, 3, 4, 2), (np.uint8, np.uint16, np.uint8, np.float64), strict=True)
    codes, row_order, block_bounds, origin_and_step = sketch
    range_search_sketch(codes, row_order, block_bounds, origin_and_step, empty, floats[0], floats[0], limit)
    _kernels_loaded.set()
