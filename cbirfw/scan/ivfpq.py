"""Approximate search: FAISS's IVF-PQ fast scan selects candidates, and the scorer rescores them.

`nprobe` and the candidate count adapt to the query. If the best rows have poor PQ estimates, or come from the
farther of the probed lists, more neighbors probably lie outside the candidates, so the scan is repeated with
a larger value. A hard query therefore costs time rather than recall.

A scorer that is not quadratic gets one subquery for each of its `candidate_scorers`. Their candidates are
rescored together, and each subquery's limits grow according to the best rows that it selected.
"""

import math
import threading
import weakref
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple, cast

import numpy as np

from cbirfw.core.arrays import Array
from cbirfw.index.storage.ivfpq import PADDING_ID, PQ_CENTROID_COUNT, split_ids_and_codes
from cbirfw.index.storage.vectors import SegmentedVectors
from cbirfw.matchers import Quadratic, Scorer
from cbirfw.parallel.workers import WorkerPool, get_thread_pool
from cbirfw.scan.exact import compute_distances, rescore_rows
from cbirfw.scan.topk import Neighbors, ScanRequest, SearchMode, is_in, merge_top_k, pack_neighbors

MIN_SEARCH_DEPTH = 128
"""The result for a smaller k is a prefix of this one, so that the first pages of a search are consistent."""
_CANDIDATES_PER_RESULT = 2.5
_NPROBE_PER_SQRT_LISTS = 2
_MIN_VECTORS_PER_CANDIDATE = 6
"""With fewer, a brute-force scan is as fast."""
_WIDENING_FACTOR = 3
_FIRST_PAGE_SIZE = 20
_MAX_POOR_ESTIMATE_FRACTION, _MAX_FAR_LIST_FRACTION = 0.2, 0.05
_OUTLIER_DISTANCE_RATIO = 0.7
_CODES_PER_THREAD, _VALUES_PER_THREAD = 2**24, 2**19
"""Less work than this finishes before another thread has woken up."""


class Candidates(NamedTuple):
    """The (n,) results of a PQ scan. A vector is identified by its row and region."""

    rows: Array
    regions: Array
    """`PADDING_ID` for an entry that is not a vector."""
    list_ids: Array
    distances: Array
    """The PQ estimates."""


class ScanPartition(NamedTuple):
    """One worker's task: the inverted lists `list_ids` of `segments`."""

    segments: Sequence[int]
    list_ids: Array


class _SubqueryCandidates(NamedTuple):
    """The (n,) vectors that subqueries selected, with the flags that decide whether to widen them."""

    rows: Array
    regions: Array
    subquery_indices: Array
    has_poor_estimate: Array
    """Whether its PQ estimate is in the worse half of its subquery's candidates."""
    is_in_far_list: Array
    """Whether its list is in the farther half of the probed lists."""


class _Ranking(NamedTuple):
    """The nearest rescored candidates, one per row, sorted by distance."""

    distances: Array
    candidates: _SubqueryCandidates


def get_ivfpq_forms(request: ScanRequest, scorer: Scorer) -> Sequence[Quadratic]:
    """Return the quadratic forms to scan the codes with; none if IVF-PQ does not apply or saves no time."""
    if request.mode is SearchMode.EXACT or request.placements.shape[1] != 1 or not request.vectors.quantizer:
        return []
    if not _is_faster_than_brute_force(request, candidate_count := _get_initial_count(request, scorer)):
        return []
    forms = [scorer.quadratic_form] if scorer.quadratic_form else scorer.candidate_scorers
    is_faster = _is_faster_than_brute_force(request, len(forms) * candidate_count)
    return forms if is_faster and all(form.axes is None for form in forms) else []


def search_ivfpq(
    request: ScanRequest, scorer: Scorer, forms: Sequence[Quadratic], workers: WorkerPool
) -> Neighbors | None:
    """Return the approximate k nearest rows, using the `forms` from `get_ivfpq_forms`.

    Return None if too many candidates are needed, as among thousands of copies of one image.
    """
    subqueries = [_Subquery(request, scorer, form, index) for index, form in enumerate(forms)]
    while _is_faster_than_brute_force(request, sum(subquery.candidate_count for subquery in subqueries)):
        candidates = _merge_candidates(
            request, [subquery.select_candidates(workers) for subquery in subqueries]
        )
        ranking = _rank_candidates(request, scorer.approximation or scorer, candidates)
        if ranking and request.mode is SearchMode.FAST:
            return _finalize_top_k(request, scorer, ranking)
        widened = [subquery.widen_if_needed(ranking) for subquery in subqueries]
        if ranking and not any(widened):
            return _finalize_top_k(request, scorer, ranking)
    return None


class _Subquery:
    """The PQ scan for one quadratic form. Its `nprobe` and `candidate_count` grow independently."""

    def __init__(self, request: ScanRequest, scorer: Scorer, form: Quadratic, index: int) -> None:
        vectors, query, weights = request.vectors, form.point[0], form.scales[0]
        quantizer = vectors.quantizer
        assert quantizer
        self._request, self._index = request, index
        self._distance_table = quantizer.compute_distance_table(query, weights)
        self._coarse_distances = quantizer.compute_coarse_distances(query, weights)
        self._sorted_list_ids = self._coarse_distances.argsort()
        # More lists are probed if few vectors are eligible, or if the weights are far from uniform.
        eligible_count = request.allowed_count * len(request.placements)
        list_count = len(quantizer.coarse_centroids) / (
            eligible_count / (len(vectors) * vectors.region_count)
        )
        nprobe = _NPROBE_PER_SQRT_LISTS * _get_oversampling(scorer) * math.sqrt(list_count)
        self._nprobe = math.ceil(nprobe / quantizer.compute_weight_uniformity(weights) ** 2)
        self.candidate_count = _get_initial_count(request, scorer)
        self._checks_outlier = scorer is form
        self._candidates: _SubqueryCandidates | None = None

    def select_candidates(self, workers: WorkerPool) -> _SubqueryCandidates:
        """Scan the codes. The result is cached until the subquery is widened."""
        if self._candidates is None:
            probed_ids = self._sorted_list_ids[: self._nprobe]
            rows, regions, list_ids, estimates = _scan_codes(
                self._request, self._distance_table, probed_ids, self.candidate_count, workers
            )
            middle = len(estimates) // 2
            median = np.partition(estimates, middle)[middle] if len(estimates) else 0
            middle_list_id = self._sorted_list_ids[min(self._nprobe // 2, len(self._sorted_list_ids) - 1)]
            is_in_far_list = self._coarse_distances[list_ids] >= self._coarse_distances[middle_list_id]
            indices = np.full(len(rows), self._index)
            self._candidates = _SubqueryCandidates(
                rows, regions, indices, estimates >= median, is_in_far_list
            )
        return self._candidates

    def widen_if_needed(self, ranking: _Ranking | None) -> bool:
        """Increase the limits that `ranking` shows to be too low, and return whether there were any."""
        has_more_lists = self._nprobe < len(self._sorted_list_ids)
        if ranking is None:
            needs_lists, needs_candidates = has_more_lists, not has_more_lists
        else:
            best = ranking.candidates
            is_own = best.subquery_indices == self._index
            needs_lists = has_more_lists and (
                (self._checks_outlier and self._is_outlier_query(ranking))
                or _is_often_flagged(best.is_in_far_list, is_own, _MAX_FAR_LIST_FRACTION)
            )
            needs_candidates = _is_often_flagged(best.has_poor_estimate, is_own, _MAX_POOR_ESTIMATE_FRACTION)
        if needs_lists:
            self._nprobe, self._checks_outlier, self._candidates = (
                self._nprobe * _WIDENING_FACTOR,
                False,
                None,
            )
        if needs_candidates:
            self.candidate_count, self._candidates = self.candidate_count * _WIDENING_FACTOR, None
        return needs_lists or needs_candidates

    def _is_outlier_query(self, ranking: _Ranking) -> bool:
        """An outlier's neighbors are hardly nearer than the coarse centroids, and may be in any list."""
        last_coarse_distance = self._coarse_distances[self._sorted_list_ids[: self._nprobe][-1]]
        return bool(ranking.distances[:_FIRST_PAGE_SIZE][-1] > _OUTLIER_DISTANCE_RATIO * last_coarse_distance)


def _is_often_flagged(flags: Array, is_own: Array, max_fraction: float) -> bool:
    """Return whether a subquery's own rows in a ranking, given by `is_own`, have `flags` too often.

    One on the first page is too many. So is more than `max_fraction` both of its own rows and of all.
    """
    own_flags = flags & is_own
    exceeds_fraction = flags.mean() > max_fraction and own_flags.sum() > max_fraction * is_own.sum()
    return bool(own_flags[:_FIRST_PAGE_SIZE].any() or exceeds_fraction)


def _get_search_depth(request: ScanRequest) -> int:
    return request.k if request.mode is SearchMode.FAST else max(request.k, MIN_SEARCH_DEPTH)


def _get_oversampling(scorer: Scorer) -> int:
    """A candidate scorer only approximates `scorer`, so the true neighbors rank lower under it."""
    return 1 if scorer.quadratic_form else 2


def _get_initial_count(request: ScanRequest, scorer: Scorer) -> int:
    """Return a subquery's initial candidate count. An image's overlapping regions often rank together."""
    count_per_result = _CANDIDATES_PER_RESULT * _get_oversampling(scorer)
    row_count = _get_search_depth(request) * count_per_result + len(request.excluded_rows)
    return round(row_count * math.cbrt(len(request.placements)))


def _is_faster_than_brute_force(request: ScanRequest, candidate_count: int) -> bool:
    return candidate_count * _MIN_VECTORS_PER_CANDIDATE <= request.allowed_count * len(request.placements)


def _scan_codes(
    request: ScanRequest, distance_table: Array, list_ids: Array, count: int, workers: WorkerPool
) -> Candidates:
    """Return up to `count` vectors of the lists, sorted by (row, region), whatever the number of workers."""
    vectors, regions = request.vectors, request.placements[:, 0]
    scan = partial(scan_inverted_lists, vectors, regions, distance_table, count, request.allowed_mask)
    results = workers.map_low_latency(scan, _partition_lists(request, list_ids, workers))
    rows, regions, _, estimates = candidates = Candidates(*map(np.concatenate, zip(*results, strict=True)))
    # A worker keeps an arbitrary subset of the vectors that tie for the last rank, so all those are dropped.
    is_kept = (estimates < np.partition(estimates, count - 1)[count - 1]) & (regions != PADDING_ID)
    (indices,) = is_kept.nonzero()
    indices = indices[(rows[indices] * vectors.region_count + regions[indices]).argsort()]
    if request.excluded_rows:
        indices = indices[~is_in(rows[indices], request.excluded_rows)]
    return Candidates(*(field[indices] for field in candidates))


def _partition_lists(request: ScanRequest, list_ids: Array, workers: WorkerPool) -> list[ScanPartition]:
    """Partition by segment for remote workers, so that each caches only its own; by list for threads."""
    if workers.is_remote:
        partitions = request.partition_segments(workers.worker_count)
        return [ScanPartition(segments, list_ids) for segments in partitions]
    vectors, quantizer = request.vectors, request.vectors.quantizer
    assert quantizer
    total_codes = len(vectors) * vectors.region_count * quantizer.code_count
    scanned_codes = total_codes * len(list_ids) // len(quantizer.coarse_centroids)
    task_count = min(workers.worker_count, len(list_ids), 1 + scanned_codes // _CODES_PER_THREAD)
    return [ScanPartition(vectors.segment_indices, list_ids[task::task_count]) for task in range(task_count)]


def _merge_candidates(request: ScanRequest, selections: Sequence[_SubqueryCandidates]) -> _SubqueryCandidates:
    """Return the union. A vector of several subqueries is attributed to the one with the fewest flags."""
    if len(selections) == 1:
        return selections[0]
    merged = _SubqueryCandidates(*map(np.concatenate, zip(*selections, strict=True)))
    order = np.lexsort([merged.is_in_far_list, merged.has_poor_estimate])
    vector_ids = merged.rows * request.vectors.region_count + merged.regions
    indices = order[np.unique(vector_ids[order], return_index=True)[1]]
    return _SubqueryCandidates(*(field[indices] for field in merged))


def _rank_candidates(
    request: ScanRequest, scorer: Scorer, candidates: _SubqueryCandidates
) -> _Ranking | None:
    """Rescore `candidates` on their stored vectors. Return None if they have too few distinct rows."""
    rows, depth = candidates.rows, _get_search_depth(request)
    if len(rows) < depth:
        return None

    def rescore_span(span: slice) -> Array:
        features = request.vectors.take_regions(rows[span], candidates.regions[span, None])
        return compute_distances(scorer, features)

    chunk_size = -(-len(rows) // (1 + len(rows) * request.vectors.dims // _VALUES_PER_THREAD))
    spans = [slice(start, start + chunk_size) for start in range(0, len(rows), chunk_size)]
    chunks = get_thread_pool().map_low_latency(rescore_span, spans)
    distances = np.concatenate(chunks).astype(np.float32, copy=False)
    order = pack_neighbors(distances, np.arange(len(rows))).argsort()
    if len(request.placements) > 1:  # Keep only each row's nearest region.
        order = order[np.sort(np.unique(rows[order], return_index=True)[1])]
    if len(indices := order[:depth]) < depth:
        return None
    return _Ranking(distances[indices], _SubqueryCandidates(*(field[indices] for field in candidates)))


def _finalize_top_k(request: ScanRequest, scorer: Scorer, ranking: _Ranking) -> Neighbors:
    """Return the k nearest rows with exact distances.

    `ranking` may have used `scorer.approximation`, or only some of each row's regions.
    """
    rows, distances = ranking.candidates.rows, ranking.distances
    if len(request.placements) == 1:
        if not scorer.approximation:
            return Neighbors(rows[: request.k], distances[: request.k])
        rows = rows[scorer.approximation.compute_top_k_mask(distances, request.k)]
    return merge_top_k([rescore_rows(request, scorer, np.sort(rows))], request.k)


def scan_inverted_lists(
    vectors: SegmentedVectors,
    regions: Array,
    distance_table: Array,
    count: int,
    allowed_mask: Array | None,
    partition: ScanPartition,
) -> Candidates:
    """Return the `count` vectors of `partition` with the smallest PQ estimates. Some may be padding.

    Only `regions` of the rows in `allowed_mask` are eligible. `distance_table` is (codes, 16).
    """
    if (segments := tuple(partition.segments)) not in vectors.scanner_cache:
        vectors.scanner_cache.setdefault(segments, _FaissScanner(vectors, segments))
    scanner: _FaissScanner = vectors.scanner_cache[segments]
    return scanner.scan_lists(partition.list_ids, regions, distance_table, count, allowed_mask)


class _FaissScanner:
    """An `IndexIVFPQFastScan` over some segments, into which each inverted list is copied on first use.

    Its PQ centroids are one-hot vectors. The inner product of a query with a code is then the sum of the
    query's components that the code selects, so any look-up table can be passed as the query.
    A vector's id is region * stride + row.
    """

    def __init__(self, vectors: SegmentedVectors, segments: Sequence[int]) -> None:
        import faiss

        assert vectors.quantizer
        list_count, code_count = len(vectors.quantizer.coarse_centroids), vectors.quantizer.code_count
        # `vectors` owns this scanner, and a reference cycle would delay freeing its memory after an update.
        self._vectors, self._segments = cast(SegmentedVectors, weakref.proxy(vectors)), list(segments)
        self._stride = -(-len(vectors) // 8) * 8  # Each region's bitmap starts on a byte boundary.
        dims = PQ_CENTROID_COUNT * code_count
        self._index = index = faiss.IndexIVFPQFastScan(
            faiss.IndexFlatIP(dims), dims, list_count, code_count, 4, faiss.METRIC_INNER_PRODUCT
        )
        one_hot = np.eye(PQ_CENTROID_COUNT, dtype=np.float32)
        faiss.copy_array_to_vector(np.tile(one_hot.ravel(), code_count), index.pq.centroids)
        index.is_trained, index.by_residual = True, False
        self._is_loaded, self._load_lock = np.zeros(list_count, bool), threading.Lock()
        # The extra last element is for `PADDING_ID`.
        self._list_id_by_vector = np.empty(vectors.region_count * self._stride + 1, np.uint16)

    def scan_lists(
        self, list_ids: Array, regions: Array, distance_table: Array, count: int, allowed_mask: Array | None
    ) -> Candidates:
        import faiss

        if not self._is_loaded[list_ids].all():
            with self._load_lock:
                for list_id in list_ids[~self._is_loaded[list_ids]].tolist():
                    self._load_list(list_id)
        selector = None
        if allowed_mask is not None or len(regions) != self._vectors.region_count:
            bitmap = np.zeros((self._vectors.region_count, self._stride // 8), np.uint8)
            bitmap[regions] = 255 if allowed_mask is None else np.packbits(allowed_mask, bitorder="little")
            selector = faiss.IDSelectorBitmap(bitmap.ravel())
        parameters = faiss.SearchParametersIVF(nprobe=len(list_ids), sel=selector)
        query, assignments = -distance_table, list_ids.astype(np.int64)
        coarse_scores = np.zeros(len(list_ids), np.float32)
        scores, ids, ptr = np.empty(count, np.float32), np.empty(count, np.int64), faiss.swig_ptr
        # The wrapper without "_c" takes no parameters, and setting them on the index is not thread-safe.
        self._index.search_preassigned_c(
            1,
            ptr(query),
            count,
            ptr(assignments),
            ptr(coarse_scores),
            ptr(scores),
            ptr(ids),
            False,
            parameters,
        )
        regions, rows = np.divmod(ids, self._stride)
        return Candidates(rows, regions, self._list_id_by_vector[ids], -scores)

    def _load_list(self, list_id: int) -> None:
        """Copy the list's codes from all segments into FAISS, converting segment-local ids to global ones."""
        import faiss

        vectors, segments = self._vectors, self._segments
        pairs = [split_ids_and_codes(vectors.read_inverted_list(segment, list_id)) for segment in segments]
        if (local_ids := np.concatenate([ids for ids, _ in pairs])).size:
            lists, block_bytes = self._index.invlists, pairs[0][1].shape[1]
            lists.resize(list_id, local_ids.size)
            code_buffer = faiss.rev_swig_ptr(lists.get_codes(list_id), len(local_ids) * block_bytes)
            np.concatenate([codes for _, codes in pairs], out=code_buffer.reshape(-1, block_bytes))
            block_segments = np.repeat(segments, [len(codes) for _, codes in pairs])[:, None]
            regions, rows = np.divmod(local_ids, vectors.segment_sizes[block_segments].astype(np.int32))
            ids = faiss.rev_swig_ptr(lists.get_ids(list_id), local_ids.size).reshape(local_ids.shape)
            np.add(regions * np.int64(self._stride), rows + vectors.segment_starts[block_segments], out=ids)
            ids[local_ids == PADDING_ID] = PADDING_ID
            self._list_id_by_vector[ids] = list_id
        self._is_loaded[list_id] = True
