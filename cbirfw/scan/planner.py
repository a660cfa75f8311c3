"""The query planner: it chooses a scan plan for a request, and runs it.

No plan's result depends on the number of workers.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from enum import StrEnum
from functools import partial

import numpy as np

from cbirfw.core.arrays import Array
from cbirfw.matchers import Scorer
from cbirfw.parallel.workers import WorkerPool
from cbirfw.scan.exact import (
    are_kernels_loaded,
    rescore_rows,
    scan_segments,
    search_by_matrix_product,
    time_fallback_scan,
)
from cbirfw.scan.ivfpq import get_ivfpq_forms, search_ivfpq
from cbirfw.scan.topk import Neighbors, ScanRequest, SearchMode, is_in, merge_top_k

FIRST_STAGE_CANDIDATE_COUNT = 4000
"""The minimum number of rows that each of a scorer's `candidate_scorers` selects."""
MIN_COMPILED_SCAN_VALUES = 2**19
"""For fewer vector components, NumPy is about as fast as the compiled scan."""
_MIN_ROWS_PER_RESULT = 20
"""With fewer, the compiled scan prunes too few rows to be faster than brute force."""
_MIN_ROWS_PER_CANDIDATE = 2
_MIN_SCREENED_ROWS = 1500


class ScanPlan(StrEnum):
    """The algorithm that retrieves the nearest rows. The returned distances are exact under every plan.

    >>> index.search("bus/bus-01.jpg").plan(20) == "codes"
    """

    BRUTE_FORCE = "plain"
    """The scorer computes the distance of every row. This is the reference for the other plans."""
    MATRIX_PRODUCT = "product"
    """Exact. One matrix product computes weighted squared distances for a batch of queries."""
    SCREENED = "screened"
    """Exact. The scorer's error-bounded approximation prunes most rows, and the scorer rescores the rest."""
    COMPILED = "compiled"
    """Exact. A compiled scan prunes most rows by lower bounds, and the scorer rescores the rest."""
    IVFPQ = "codes"
    """Approximate. An IVF-PQ index selects candidates, and the scorer rescores them."""
    TWO_STAGE = "two stages"
    """Approximate. Exact scans with the scorer's `candidate_scorers` select the rows that it rescores."""
    INVERTED_FILE = "inverted file"
    """An inverted index of local features selects candidates for verification. A scan ranks the rest."""


def choose_plan(request: ScanRequest) -> ScanPlan:
    """Return the plan that `search_neighbors` tries first for the first scorer."""
    if _can_use_matrix_product(request):
        return ScanPlan.MATRIX_PRODUCT
    scorer = request.scorers[0]
    return ScanPlan.IVFPQ if get_ivfpq_forms(request, scorer) else _choose_flat_plan(request, scorer)


def search_neighbors(request: ScanRequest, workers: WorkerPool) -> list[Neighbors]:
    """Return the k nearest rows for each of `request.scorers`, sorted by distance and then by row."""
    if _can_use_matrix_product(request):
        return [
            _drop_excluded_rows(request, neighbors)
            for neighbors in search_by_matrix_product(_include_excluded_rows(request))
        ]
    # The other scorers are dropped, so that they are not sent to remote workers.
    return [_search_one_scorer(replace(request, scorers=()), scorer, workers) for scorer in request.scorers]


def _can_use_matrix_product(request: ScanRequest) -> bool:
    forms = (scorer.quadratic_form for scorer in request.scorers)
    is_dense = len(request.placements) == 1 and request.allowed_mask is None
    return len(request.scorers) > 1 and is_dense and all(form and form.axes is None for form in forms)


def _choose_flat_plan(request: ScanRequest, scorer: Scorer) -> ScanPlan:
    """Return the best plan that does not use the IVF-PQ index."""
    row_count, min_row_count = request.allowed_count, request.k * _MIN_ROWS_PER_RESULT
    if scorer.quadratic_form:
        is_large = row_count * request.placements.size * request.vectors.dims >= MIN_COMPILED_SCAN_VALUES
        return ScanPlan.COMPILED if is_large and row_count >= min_row_count else ScanPlan.BRUTE_FORCE
    max_stage_count = (row_count - 1) // (_get_first_stage_k(request) * _MIN_ROWS_PER_CANDIDATE)
    # `max_stage_count` is tested first because `candidate_scorers` is computed lazily.
    can_use_stages = request.mode is not SearchMode.EXACT and max_stage_count
    if can_use_stages and 0 < len(scorer.candidate_scorers) <= max_stage_count:
        return ScanPlan.TWO_STAGE
    is_large = row_count >= max(_MIN_SCREENED_ROWS, min_row_count // 2)
    return ScanPlan.SCREENED if is_large and scorer.approximation else ScanPlan.BRUTE_FORCE


def _search_one_scorer(request: ScanRequest, scorer: Scorer, workers: WorkerPool) -> Neighbors:
    forms = get_ivfpq_forms(request, scorer)
    if forms and (neighbors := search_ivfpq(request, scorer, forms, workers)):
        return neighbors
    search = _FLAT_PLANS[_choose_flat_plan(request, scorer)]
    return _drop_excluded_rows(request, search(_include_excluded_rows(request), scorer, workers))


def _include_excluded_rows(request: ScanRequest) -> ScanRequest:
    """Return `request` without `excluded_rows`, and with `k` increased by their number."""
    return replace(request, k=request.k + len(request.excluded_rows), excluded_rows=())


def _drop_excluded_rows(request: ScanRequest, neighbors: Neighbors) -> Neighbors:
    """Return the first k `neighbors` that are not in `request.excluded_rows`."""
    if not request.excluded_rows:
        return neighbors
    is_kept = ~is_in(neighbors.rows, request.excluded_rows)
    return Neighbors(neighbors.rows[is_kept][: request.k], neighbors.distances[is_kept][: request.k])


def _scan_in_parallel(
    scan: Callable[[ScanRequest, Scorer, Sequence[int]], Array],
    request: ScanRequest,
    scorer: Scorer,
    workers: WorkerPool,
) -> Neighbors:
    partitions = request.partition_segments(workers.worker_count)
    return merge_top_k(workers.map_low_latency(partial(scan, request, scorer), partitions), request.k)


def _search_screened(request: ScanRequest, scorer: Scorer, workers: WorkerPool) -> Neighbors:
    assert scorer.approximation
    screening = replace(request, k=2 * request.k + 32)
    rows, estimates = _scan_in_parallel(scan_segments, screening, scorer.approximation, workers)
    is_candidate = scorer.approximation.compute_top_k_mask(estimates, request.k)
    if is_candidate.all():  # All are within the error bound of the kth, so further rows may be too.
        return _scan_in_parallel(scan_segments, request, scorer, workers)
    return merge_top_k([rescore_rows(request, scorer, np.sort(rows[is_candidate]))], request.k)


def _scan_compiled(request: ScanRequest, scorer: Scorer, segments: Sequence[int]) -> Array:
    """Return the result of `scan_segments`, which is also the fallback until the kernels are loaded."""
    if not are_kernels_loaded():
        with time_fallback_scan():
            return scan_segments(request, scorer, segments)
    from cbirfw.scan.kernels import find_candidates

    assert scorer.quadratic_form
    candidates = find_candidates(request, scorer.quadratic_form, segments)
    return rescore_rows(request, scorer, np.sort(candidates.rows))


def _get_first_stage_k(request: ScanRequest) -> int:
    return max(FIRST_STAGE_CANDIDATE_COUNT, 5 * request.k)


def _search_two_stage(request: ScanRequest, scorer: Scorer, workers: WorkerPool) -> Neighbors:
    first_stage = replace(request, mode=SearchMode.EXACT, k=_get_first_stage_k(request))
    is_candidate = np.zeros(len(request.vectors), bool)
    for form in scorer.candidate_scorers:
        is_candidate[_search_one_scorer(first_stage, form, workers).rows] = True
    second_stage = replace(request, mode=SearchMode.EXACT, allowed_mask=is_candidate)
    return _search_one_scorer(second_stage, scorer, workers)


_FLAT_PLANS: dict[ScanPlan, Callable[[ScanRequest, Scorer, WorkerPool], Neighbors]] = {
    ScanPlan.BRUTE_FORCE: partial(_scan_in_parallel, scan_segments),
    ScanPlan.SCREENED: _search_screened,
    ScanPlan.COMPILED: partial(_scan_in_parallel, _scan_compiled),
    ScanPlan.TWO_STAGE: _search_two_stage,
}
"""The implementation of each plan that `_choose_flat_plan` can return."""
