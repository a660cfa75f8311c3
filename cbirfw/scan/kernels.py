"""The compiled exact scan: numba kernels that evaluate a quadratic form directly on the stored values.

The scan only selects candidates. Their final distances come from the scorer's own code.
"""

from collections.abc import Sequence

import numpy as np

from cbirfw.core.arrays import Array
from cbirfw.index.storage.vectors import SKETCH_BLOCK_SIZE
from cbirfw.matchers import Quadratic
from cbirfw.parallel.jit import jit_compile
from cbirfw.scan.topk import Neighbors, ScanRequest

ROUNDING_MARGIN = np.float32(1.001)
"""A factor on distance limits, far above the error from summing in another order."""
_CHUNK_ROWS = 512
_INITIAL_SCAN_ROWS = 4096
"""The number of rows that are scanned first, to obtain a distance limit for pruning the rest."""


def find_candidates(request: ScanRequest, form: Quadratic, segments: Sequence[int]) -> Neighbors:
    """Return an unsorted superset of the k nearest rows of `segments`, with distances up to rounding."""
    vectors, mask, k = request.vectors, request.allowed_mask, request.k
    order = np.argsort(-form.weights.sum(axis=1))  # The slots with the largest weights prune most rows.
    placements = np.ascontiguousarray(request.placements[:, order])
    query, weights = form.point[order], form.scales[order]
    if (step := vectors.quantization_step) is None:
        step = np.ones(query.shape[1], np.float32)
    axes = np.zeros((len(order), 0, 0), np.float32) if form.axes is None else form.axes[order]
    can_use_sketch = len(order) == 1 and form.axes is None
    sizes, first_segment = vectors.segment_sizes.tolist(), segments[0]
    row_ranges = [
        (first_segment, 0, min(_INITIAL_SCAN_ROWS, sizes[first_segment])),
        (first_segment, _INITIAL_SCAN_ROWS, sizes[first_segment]),
        *((segment, 0, sizes[segment]) for segment in segments[1:]),
    ]
    rows, distances, limit = np.zeros(0, np.int64), np.zeros(0, np.float32), np.float32(np.inf)
    for segment, start, end in row_ranges:
        offset = vectors.segment_starts[segment]
        if len(rows) >= k and can_use_sketch and (sketch := vectors.get_sketch(segment)):
            local_rows = range_search_sketch(*sketch, placements.ravel(), query[0], weights[0], limit)
            local_rows = local_rows[(local_rows >= start) & (local_rows < end)]
        else:
            local_rows = np.arange(start, end)
        if mask is not None:
            local_rows = local_rows[mask[offset + local_rows]]
        if not local_rows.size:
            continue
        local_distances = compute_bounded_distances(
            vectors.get_segment(segment), local_rows, placements, step, query, weights, axes, limit
        )
        is_within = local_distances <= limit
        rows = np.concatenate([rows, offset + local_rows[is_within]])
        distances = np.concatenate([distances, local_distances[is_within]])
        if len(rows) >= k:
            limit = np.partition(distances, k - 1)[k - 1] * ROUNDING_MARGIN
            is_within = distances <= limit
            rows, distances = rows[is_within], distances[is_within]
    return Neighbors(rows, distances)


@jit_compile
def range_search_sketch(
    codes: Array,
    row_order: Array,
    block_bounds: Array,
    origin_and_step: Array,
    regions: Array,
    query: Array,
    weights: Array,
    limit: np.float32,
) -> Array:
    """Return a superset of the rows that have one of `regions` within squared distance `limit` of `query`.

    The first four parameters are the fields of a `Sketch`; `query` and `weights` are (dims,). By the triangle
    inequality, quantization changes the root of a distance by at most the weighted norm of half a step. Most
    blocks are pruned by their bounding boxes alone.
    """
    slopes, targets, error = np.empty_like(query), np.empty_like(query), 0.0
    for d in range(len(query)):
        slopes[d] = np.sqrt(weights[d]) * origin_and_step[1, d]
        targets[d] = np.sqrt(weights[d]) * (query[d] - origin_and_step[0, d])
        error += (slopes[d] / 2) ** 2
    threshold = np.float32(((np.sqrt(limit) + np.sqrt(error)) * ROUNDING_MARGIN) ** 2)
    is_selected, sums = np.zeros(row_order[0].size, np.bool_), np.empty(SKETCH_BLOCK_SIZE, np.float32)
    rows, row_count = np.empty(len(is_selected), np.int64), 0
    for region in regions:
        for block in np.flatnonzero(
            _compute_lower_bounds(block_bounds[region], slopes, targets) <= threshold
        ):
            sums[:], match_count = 0, np.int32(0)
            for d in range(len(query)):
                slope, target = slopes[d], targets[d]
                for i in range(SKETCH_BLOCK_SIZE):
                    difference = np.float32(codes[region, block, d, i]) * slope - target
                    sums[i] += difference * difference
            for i in range(SKETCH_BLOCK_SIZE):  # This loop vectorises, and usually lets the next be skipped.
                match_count += np.int32(sums[i] <= threshold)
            for i in range(SKETCH_BLOCK_SIZE if match_count else 0):
                if sums[i] <= threshold and not is_selected[row_order[region, block, i]]:
                    rows[row_count] = row_order[region, block, i]
                    is_selected[rows[row_count]] = True
                    row_count += 1
    return rows[:row_count]


@jit_compile
def _compute_lower_bounds(block_bounds: Array, slopes: Array, targets: Array) -> Array:
    """Return the (blocks,) squared distances from the query to the (dims, 2, blocks) bounding boxes."""
    lower_bounds = np.zeros(block_bounds.shape[2], np.float32)
    for d in range(len(slopes)):
        minima, maxima, slope, target = block_bounds[d, 0], block_bounds[d, 1], slopes[d], targets[d]
        for block in range(len(lower_bounds)):
            gap = max(
                np.float32(minima[block]) * slope - target,
                target - np.float32(maxima[block]) * slope,
                np.float32(0),
            )
            lower_bounds[block] += gap * gap
    return lower_bounds


@jit_compile
def compute_bounded_distances(
    values: Array,
    rows: Array,
    placements: Array,
    step: Array,
    query: Array,
    weights: Array,
    axes: Array,
    limit: np.float32,
) -> Array:
    """Return the distances of `rows` in the (regions, rows, dims) segment `values`, with early abandoning.

    `query` and `weights` are (slots, dims); `axes` is (slots, dims, dims), or empty for a diagonal form. No
    term is negative, so a row whose partial sum exceeds `limit` gets that partial sum as its distance.
    """
    distances, buffer = np.full(len(rows), np.inf, np.float32), np.empty(_CHUNK_ROWS, np.float32)
    for start in range(0, len(rows), _CHUNK_ROWS):
        chunk, minima = rows[start : start + _CHUNK_ROWS], distances[start : start + _CHUNK_ROWS]
        sums = buffer[: len(chunk)]
        for placement in placements:
            sums[:] = 0
            for slot, region in enumerate(placement):
                if axes.size:
                    _add_rotated_terms(
                        values[region], chunk, step, query[slot], weights[slot], axes[slot], limit, sums
                    )
                else:
                    _add_diagonal_terms(values[region], chunk, step, query[slot], weights[slot], limit, sums)
            for i in range(len(sums)):
                minima[i] = min(minima[i], sums[i])
    return distances


@jit_compile
def _add_diagonal_terms(
    values: Array, rows: Array, step: Array, query: Array, weights: Array, limit: np.float32, sums: Array
) -> None:
    """Add one slot's weighted squared distance to each of the (rows,) `sums` that is within `limit`."""
    for i, row in enumerate(rows):
        if sums[i] <= limit:
            total = np.float32(0)
            for d in range(len(query)):
                difference = np.float32(values[row, d]) * step[d] - query[d]
                total += weights[d] * difference * difference
            sums[i] += total


@jit_compile
def _add_rotated_terms(
    values: Array,
    rows: Array,
    step: Array,
    query: Array,
    weights: Array,
    axes: Array,
    limit: np.float32,
    sums: Array,
) -> None:
    """Like `_add_diagonal_terms`, after projecting the differences onto the columns of `axes`.

    The differences are component-major, so that the inner loops run over rows and vectorise.
    """
    active = np.flatnonzero(sums <= limit)
    differences = np.empty((len(query), len(active)), np.float32)
    for j, i in enumerate(active):
        for d in range(len(query)):
            differences[d, j] = np.float32(values[rows[i], d]) * step[d] - query[d]
    projections, totals = np.empty(len(active), np.float32), np.zeros(len(active), np.float32)
    for axis in range(len(query)):
        projections[:] = 0
        for d in range(len(query)):
            factor = axes[d, axis]
            if factor != 0:
                for j in range(len(active)):
                    projections[j] += factor * differences[d, j]
        for j in range(len(active)):
            totals[j] += weights[axis] * projections[j] * projections[j]
    for j, i in enumerate(active):
        sums[i] += totals[j]
