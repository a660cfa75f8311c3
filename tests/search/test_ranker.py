"""`Search`, `Index.rank` and evaluation rank identically, by any plan and with any number of threads."""

import sys
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import numpy as np
import pytest

from cbirfw import Index, InputError, Matcher, User, evaluate
from cbirfw.matchers import Quadratic
from cbirfw.parallel.workers import WorkerPool
from cbirfw.scan import ScanPlan, ivfpq, planner
from tests.scenes import get_paths, write_patch_images

QUERY = "bus/bus-01.jpg"
MARKS = ["bus/bus-02.jpg", "bus/bus-05.jpg"], ["tree/tree-01.jpg", "tree/tree-02.jpg"]


class ChebyshevScorer(Quadratic):
    def __call__(self, features):
        return np.abs(features - self.point).max(axis=(1, 2))


@pytest.fixture
def maximum_norm_method():
    class MaximumNorm(Matcher):
        def fit(self, examples):
            return ChebyshevScorer(examples.space, examples.relevant.mean(), examples.space.prior)

    return "hsiao | maximum_norm"


@pytest.fixture
def segmented_index(demo_directory, tmp_path, small_thresholds):
    index = Index.build(demo_directory, tmp_path / "index")
    index.add("hsiao", "tian")
    assert len(list((index.path / "arrays").iterdir())) > 100
    return index


def test_rank_uses_overridden_quadratic_call(index, maximum_norm_method):
    values = index.features("hsiao").values
    expected = np.abs(values[:3, None] - values).max(axis=(2, 3))
    ranking = index.rank(range(3), method=maximum_norm_method)
    assert ranking.rows.tolist() == expected.argsort(kind="stable").tolist()
    assert ranking.distances.tolist() == np.sort(expected).tolist()


def test_evaluate_uses_overridden_quadratic_call(index, maximum_norm_method):
    report = evaluate(index.folder, ["hsiao", maximum_norm_method], path=index.path)
    assert report["hsiao"]["mAP"] != report[maximum_norm_method]["mAP"]


def test_overridden_quadratic_call_forces_brute_force_plan(index, maximum_norm_method, small_thresholds):
    search = index.search(QUERY, method=maximum_norm_method)
    assert search.plan(5) == ScanPlan.BRUTE_FORCE
    assert (
        search.ranking(5).rows.tolist()
        == index.rank(index.get_rows(QUERY), 5, maximum_norm_method).rows[0].tolist()
    )


@pytest.mark.parametrize("method", ["classic", "hsiao", "tian", "hsiao | rocchio"])
def test_batch_ranking_equals_single_searches(index, method):
    batch = index.rank([0, 50, 99], 15, method)
    for hit, rows, distances in zip(index.get_hits([0, 50, 99]), batch.rows, batch.distances, strict=True):
        single = index.search(hit, method=method).ranking(15)
        assert single.rows.tolist() == rows.tolist()
        assert single.distances == pytest.approx(distances, rel=1e-5, abs=1e-6)


def test_rank_remaps_rows_when_adding_method_indexes_new_files(image_directory):
    index = Index.build(write_patch_images(image_directory, range(1, 6)), method="hsiao")
    write_patch_images(image_directory, [0])
    assert get_paths(index.get_hits(index.rank([0, 4], 1, "tian").rows[:, 0])) == ["1.png", "5.png"]


def test_rank_rejects_row_whose_file_was_deleted(image_directory):
    index = Index.build(write_patch_images(image_directory, range(4)), method="hsiao")
    (image_directory / "0.png").unlink()
    with pytest.raises(InputError, match=r"'0\.png' has been modified or deleted"):
        index.rank([0], 1, "tian")


def test_every_plan_equals_brute_force(segmented_index, index):
    used_plans = set()
    for options in {}, {"box": (0.2, 0.2, 0.7, 0.8)}, {"within": ["b*", "t*"]}:
        for method in "classic", "hsiao", "tian", "hsiao | kernel":
            search, reference = (
                source.search(QUERY, method=method, **options) for source in (segmented_index, index)
            )
            for _ in range(2):
                used_plans.add(search.plan(4))
                assert search.top(4, unmarked=True) == reference.top(len(index), unmarked=True)[:4]
                search.mark(*MARKS)
                reference.mark(*MARKS)
    assert used_plans >= {ScanPlan.IVFPQ, ScanPlan.COMPILED, ScanPlan.TWO_STAGE}


def test_batch_and_exact_rankings_bypass_ivfpq(segmented_index, monkeypatch):
    monkeypatch.setattr(ivfpq, "scan_inverted_lists", None)
    rows = segmented_index.search(QUERY).ranking(4, exact=True).rows
    assert segmented_index.rank(segmented_index.get_rows(QUERY), 4).rows.tolist() == [rows.tolist()]
    evaluate(
        segmented_index.folder,
        "classic",
        path=segmented_index.path,
        queries=2,
        user=User(rounds=1, page_size=2),
        k=2,
    )


@pytest.mark.parametrize(
    ("method", "plan"), [("classic", ScanPlan.IVFPQ), ("hsiao | kernel", ScanPlan.TWO_STAGE)]
)
def test_results_are_independent_of_worker_count(segmented_index, monkeypatch, method, plan):
    """With so few candidates, the results depend on the first stage, so it must be deterministic."""
    monkeypatch.setattr(planner, "FIRST_STAGE_CANDIDATE_COUNT", 1)
    monkeypatch.setattr(ivfpq, "_is_often_flagged", lambda *_: False)
    monkeypatch.setattr(ivfpq, "_CANDIDATES_PER_RESULT", 2)
    results = set()
    for worker_count in 1, 2, 5, 16:
        workers = WorkerPool(worker_count=worker_count)
        monkeypatch.setattr("cbirfw.search.ranker.get_thread_pool", lambda workers=workers: workers)
        search = segmented_index.search(QUERY, method=method)
        search.mark(*MARKS)
        assert search.plan(3) == plan
        results.add(tuple(search.top(3)))
    assert len(results) == 1


@pytest.fixture
def frequent_thread_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


def test_concurrent_searches_of_one_index_equal_serial_searches(segmented_index, frequent_thread_switches):
    """Two threads run each query on a newly opened index, so that its caches are filled concurrently."""
    queries = 2 * [
        {},
        {"within": "b*"},
        {"within": "t*", "added": "2020.."},
        {"box": (0.2, 0.2, 0.7, 0.8)},
        {"box": (0.1, 0.3, 0.6, 0.9), "method": "tian"},
        {"method": "hsiao | kernel"},
    ]

    def run_search(index, options):
        search = index.search(QUERY, **options)
        hits = search.top(4)
        search.mark(*MARKS)
        return hits, search.page(), search.state.to_json()

    def run_after_barrier(options):
        barrier.wait(timeout=60)
        return run_search(shared_index, options)

    shared_index, barrier = Index.open(segmented_index.folder, segmented_index.path), Barrier(len(queries))
    with ThreadPoolExecutor(len(queries)) as executor:
        results = list(executor.map(run_after_barrier, queries))
    assert results == [run_search(segmented_index, options) for options in queries]
