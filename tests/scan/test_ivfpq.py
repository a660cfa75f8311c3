"""The IVF-PQ plan against a brute-force sort, and the checksums of the data that it reads."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

from cbirfw import StoreError
from cbirfw.core.arrays import FeatureGroup
from cbirfw.index.storage.arrays import ArrayStore
from cbirfw.index.storage.ivfpq import IVFPQQuantizer
from cbirfw.index.storage.vectors import SegmentedVectors
from cbirfw.index.update.segments import SegmentArrays
from cbirfw.matchers import FeatureSpace, Kernel, Quadratic, TrainingExamples
from cbirfw.parallel.workers import WorkerPool, get_thread_pool
from cbirfw.scan import ScanPlan, ScanRequest, choose_plan, ivfpq, search_neighbors
from cbirfw.scan.ivfpq import ScanPartition, scan_inverted_lists
from tests.scan.test_planner import search_brute_force

ROW_COUNT, REGION_COUNT, DIMS, OUTLIER_COUNT = 30_000, 3, 40, 60
GROUPS, STEP = (FeatureGroup("a", 30), FeatureGroup("b", 10)), np.full(DIMS, 0.5, np.float32)
ONE_REGION, ANY_REGION = np.array([[1]]), np.arange(REGION_COUNT)[:, None]


def write_ivfpq_vectors(directory, values):
    """Store and return int8 `values`. The quantizer is trained on the last 1,000 rows only."""
    store = ArrayStore(directory)
    quantizer = IVFPQQuantizer.train(values[-1000:].reshape(-1, DIMS) * STEP, 10 * len(values))
    chunks = np.split(values, [len(values) // 7, len(values) // 2])
    segments = [
        SegmentArrays.from_vectors(chunk.swapaxes(0, 1), STEP, quantizer).write(store, "") for chunk in chunks
    ]
    return SegmentedVectors(
        store, segments, (REGION_COUNT, DIMS), STEP, tuple(map(store.save_array, quantizer.get_arrays()))
    )


@pytest.fixture(scope="module")
def values():
    """Vectors in 100 clusters. The first rows form a cluster that is absent from the training sample."""
    rng = np.random.default_rng(0)
    labels = np.append(np.zeros(OUTLIER_COUNT, int), rng.integers(1, 100, ROW_COUNT - OUTLIER_COUNT))
    values = rng.normal(0, 25, (100, REGION_COUNT, DIMS))[labels] + rng.normal(
        0, 15, (ROW_COUNT, REGION_COUNT, DIMS)
    )
    return values.clip(-127, 127).astype(np.int8)


@pytest.fixture(scope="module")
def vectors(tmp_path_factory, values):
    return write_ivfpq_vectors(tmp_path_factory.mktemp("codes"), values)


def make_feature_space(values, weights=(1, 1)):
    return FeatureSpace(GROUPS, np.array([weights], float), lambda: values[-1000:, [1]] * STEP)


def test_scan_inverted_lists_sums_table_entries_of_codes(vectors, values):
    table = np.random.default_rng(0).random((vectors.quantizer.code_count, 16), np.float32)
    candidates = scan_inverted_lists(
        vectors, np.array([0, 2]), table, 500, None, ScanPartition([2, 0], np.arange(9))
    )
    codes = vectors.quantizer.compute_codes(values[candidates.rows, candidates.regions] * STEP)
    assert set(candidates.regions) == {0, 2}
    assert candidates.distances == pytest.approx(table[np.arange(len(table)), codes].sum(axis=1), abs=0.03)


@pytest.mark.parametrize("placements", [ONE_REGION, ANY_REGION], ids=["one region", "any region"])
@pytest.mark.parametrize("case", ["default", "one feature", "marks", "filter", "outlier"])
def test_ivfpq_plan_has_recall_of_99_percent_and_exact_distances(vectors, values, placements, case):
    features, recalls = values * STEP, []
    space = make_feature_space(values, (0, 1) if case == "one feature" else (1, 1))
    allowed_mask = np.arange(ROW_COUNT) % 7 == 0 if case == "filter" else np.ones(ROW_COUNT, bool)
    for query in np.arange(5) + (0 if case == "outlier" else 1000):
        scorer, excluded_rows = Quadratic(space, features[query, [1]], space.prior), []
        if case == "marks":
            excluded_rows = scorer(features[:, [1]]).argsort()[:400:10].tolist()
            grades = np.where(features[excluded_rows, 1, 0] >= features[query, 1, 0], 1, -1)
            scorer = Kernel().fit(TrainingExamples(space, features[excluded_rows][:, [1]], grades))
        request = ScanRequest(
            vectors, [scorer], placements, 20, None if allowed_mask.all() else allowed_mask, excluded_rows
        )
        assert choose_plan(request) == ScanPlan.IVFPQ
        ((rows, distances),) = search_neighbors(request, get_thread_pool())
        expected = dict(
            zip(*search_brute_force(features, scorer, placements, ROW_COUNT, allowed_mask), strict=True)
        )
        assert distances.tolist() == [expected[row] for row in rows] == sorted(distances)
        recalls.append(np.isin([row for row in expected if row not in excluded_rows][:20], rows).mean())
    assert np.mean(recalls) >= 0.99


def test_ivfpq_result_for_small_k_is_prefix_of_result_for_larger_k(vectors, values):
    scorer = Quadratic(make_feature_space(values), values[500, [1]] * STEP, np.ones((1, 2)))
    short_rows, long_rows = (
        search_neighbors(ScanRequest(vectors, [scorer], ANY_REGION, k), WorkerPool())[0].rows
        for k in (21, 121)
    )
    assert short_rows.tolist() == long_rows[:21].tolist()


@pytest.mark.parametrize("duplicate_count", [700, ROW_COUNT - 1000])
def test_ivfpq_plan_breaks_ties_by_row_among_many_duplicates(tmp_path, values, monkeypatch, duplicate_count):
    monkeypatch.setattr(ivfpq, "_CODES_PER_THREAD", 1)
    values = values.copy()
    values[np.linspace(0, ROW_COUNT - 1001, duplicate_count).astype(int)] = values[0]
    scorer = Quadratic(make_feature_space(values), values[0, [1]] * STEP, np.ones((1, 2)))
    request = ScanRequest(write_ivfpq_vectors(tmp_path, values), [scorer], ONE_REGION, 20)
    expected_rows, _ = search_brute_force(values * STEP, scorer, ONE_REGION, 20, None)
    for worker_count in 1, 3:
        assert (
            search_neighbors(request, WorkerPool(worker_count=worker_count))[0].rows.tolist() == expected_rows
        )


@pytest.mark.parametrize("corruption", ["bit flip", "zeros", "swapped"])
def test_take_rows_raises_only_for_corrupt_row(tmp_path, values, corruption):
    vectors = write_ivfpq_vectors(tmp_path, values[:700])
    file = max(tmp_path.iterdir(), key=lambda file: file.stat().st_size)
    segment = np.load(file, mmap_mode="r+")
    flipped = segment[-1, -1] ^ np.eye(DIMS, dtype="i1")[7]
    segment[-1, -1] = {"bit flip": flipped, "zeros": 0, "swapped": segment[0, 0]}[corruption]
    segment.flush()
    assert (vectors.take_rows(np.array([698, 3, 698])) == values[[698, 3, 698]] * STEP).all()
    with pytest.raises(StoreError, match=f"{file.name} is damaged"):
        vectors.take_rows(np.array([699, 3]))


def test_scan_inverted_lists_raises_only_for_corrupt_list(tmp_path, values):
    vectors = write_ivfpq_vectors(tmp_path, values)
    table = np.random.default_rng(0).random((vectors.quantizer.code_count, 16), np.float32)
    blocks = np.load(file := tmp_path / f"{vectors._records[0].cells[0]}.npy", mmap_mode="r+")
    blocks[-1, -1] ^= 1
    blocks.flush()
    intact_list, corrupt_list = np.array([0]), np.array([len(vectors.quantizer.coarse_centroids) - 1])
    candidates = scan_inverted_lists(
        vectors, ANY_REGION[:, 0], table, 9, None, ScanPartition([0], intact_list)
    )
    assert set(candidates.list_ids) == {0}
    with pytest.raises(StoreError, match=f"{file.name} is damaged"):
        scan_inverted_lists(vectors, ANY_REGION[:, 0], table, 9, None, ScanPartition([0], corrupt_list))


@pytest.mark.parametrize(("is_noise", "scans_all"), [(False, False), (True, True)])
def test_ivfpq_plan_probes_all_lists_only_for_unclustered_data(
    tmp_path, values, monkeypatch, is_noise, scans_all
):
    if is_noise:
        values = np.random.default_rng(0).normal(0, 30, values.shape).clip(-127, 127).astype(np.int8)
    vectors, nprobes, recalls = write_ivfpq_vectors(tmp_path, values), [], []
    monkeypatch.setattr(
        ivfpq,
        "scan_inverted_lists",
        lambda *arguments: nprobes.append(len(arguments[-1].list_ids)) or scan_inverted_lists(*arguments),
    )
    for query in range(1000, 1010):
        scorer = Quadratic(make_feature_space(values), values[query, [1]] * STEP, np.ones((1, 2)))
        ((rows, _),) = search_neighbors(ScanRequest(vectors, [scorer], ANY_REGION, 20), WorkerPool())
        recalls.append(
            np.isin(search_brute_force(values * STEP, scorer, ANY_REGION, 20, None)[0], rows).mean()
        )
    assert np.mean(recalls) >= 0.99 and (max(nprobes) == len(vectors.quantizer.coarse_centroids)) == scans_all


def test_concurrent_ivfpq_searches_equal_sequential_results(tmp_path, values, vectors):
    def search_rows(vectors, query):
        scorer = Quadratic(make_feature_space(values), values[query, [1]] * STEP, np.ones((1, 2)))
        allowed_mask = np.arange(ROW_COUNT) % 3 == 0 if query % 2 else None
        (neighbors,) = search_neighbors(
            ScanRequest(vectors, [scorer], ANY_REGION, 20, allowed_mask), WorkerPool()
        )
        return neighbors.rows.tolist()

    with ThreadPoolExecutor(8) as pool:
        concurrent_results = list(
            pool.map(partial(search_rows, write_ivfpq_vectors(tmp_path, values)), range(100, 164))
        )
    assert concurrent_results == [search_rows(vectors, query) for query in range(100, 164)]
