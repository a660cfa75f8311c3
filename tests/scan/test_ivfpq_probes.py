"""Multi-probe approximate search, for relevant examples that form several clusters."""

import numpy as np
import pytest

from cbirfw.matchers import FeatureSpace, Kernel, Swing, TrainingExamples
from cbirfw.parallel.workers import WorkerPool
from cbirfw.scan import ScanPlan, ScanRequest, SearchMode, choose_plan, planner, search_neighbors
from tests.scan.test_ivfpq import ANY_REGION, DIMS, GROUPS, ONE_REGION, REGION_COUNT, write_ivfpq_vectors

ROW_COUNT, CLASS_COUNT = 30_000, 100
LABELS = np.arange(ROW_COUNT) % CLASS_COUNT


@pytest.fixture(scope="module")
def vectors(tmp_path_factory):
    rng = np.random.default_rng(0)
    centres = rng.normal(0, 25, (CLASS_COUNT, REGION_COUNT, DIMS))
    values = centres[LABELS] + rng.normal(0, 12, (ROW_COUNT, REGION_COUNT, DIMS))
    return write_ivfpq_vectors(tmp_path_factory.mktemp("clusters"), values.clip(-127, 127).astype(np.int8))


def fit_scorer(vectors, matcher, classes, marks_per_class):
    """Return a scorer and its example rows. With `marks_per_class` 0, each class has one query image."""
    rows = (classes + CLASS_COUNT * np.arange(max(marks_per_class, 1))[:, None]).ravel()
    sample = vectors.take_rows(np.arange(1000))[:, [1]]
    space = FeatureSpace(GROUPS, np.ones((1, 2)), lambda: sample)
    query_count = 1 if marks_per_class else len(rows)
    examples = TrainingExamples(space, vectors.take_rows(rows)[:, [1]], np.ones(len(rows)), query_count)
    return matcher.fit(examples), rows.tolist()


def measure_recalls(vectors, matcher, placements, class_count, marks_per_class, expected_plan):
    """Return the recall@20 of the approximate mode for each of six searches."""
    recalls = []
    for classes in np.arange(6 * class_count).reshape(6, class_count):
        scorer, marked_rows = fit_scorer(vectors, matcher, classes, marks_per_class)
        requests = [
            ScanRequest(vectors, [scorer], placements, 20, None, marked_rows, mode)
            for mode in (SearchMode.APPROXIMATE, SearchMode.EXACT)
        ]
        assert choose_plan(requests[0]) == expected_plan
        (approximate,), (exact,) = (search_neighbors(request, WorkerPool()) for request in requests)
        assert len(set(approximate.rows)) == 20
        recalls.append(np.isin(exact.rows, approximate.rows).mean())
    return recalls


@pytest.mark.parametrize("matcher", [Kernel(), Swing()], ids=str)
@pytest.mark.parametrize("placements", [ONE_REGION, ANY_REGION], ids=["whole image", "box"])
@pytest.mark.parametrize(("class_count", "marks_per_class"), [(2, 10), (4, 5), (3, 0)])
def test_ivfpq_plan_keeps_top_20_for_several_clusters(
    vectors, matcher, placements, class_count, marks_per_class
):
    recalls = measure_recalls(vectors, matcher, placements, class_count, marks_per_class, ScanPlan.IVFPQ)
    assert np.mean(recalls) >= 0.99


def test_two_stage_plan_keeps_top_20_for_several_clusters(vectors, monkeypatch):
    monkeypatch.setattr(planner, "get_ivfpq_forms", lambda *_: [])
    monkeypatch.setattr(planner, "FIRST_STAGE_CANDIDATE_COUNT", 500)
    assert min(measure_recalls(vectors, Kernel(), ONE_REGION, 4, 5, ScanPlan.TWO_STAGE)) == 1


def test_exact_plan_is_chosen_when_probes_would_cost_more(vectors):
    scorer, _ = fit_scorer(vectors, Kernel(learning_rate=0), np.arange(30), 2)
    assert choose_plan(ScanRequest(vectors, [scorer], ONE_REGION, 20)) == ScanPlan.SCREENED


@pytest.mark.parametrize(("class_count", "expected_count"), [(1, 1), (2, 3)])
def test_kernel_adds_first_stages_only_for_several_clusters(vectors, class_count, expected_count):
    scorer, _ = fit_scorer(vectors, Kernel(), np.arange(class_count), 20)
    assert len(scorer.candidate_scorers) == expected_count
