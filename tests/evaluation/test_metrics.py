import os

import ir_measures
import numpy as np
import pytest
from ir_measures import AP, RR, IPrec, P, R, nDCG
from scipy import stats

from cbirfw import System, evaluate
from cbirfw.core.boxes import compute_iou
from cbirfw.evaluation.metrics import (
    JUNK,
    RECALL_LEVELS,
    JudgedRankings,
    apply_holm_correction,
    compute_bootstrap_intervals,
    compute_nanmean,
    compute_paired_p_value,
)


def judge_identity_rankings(grades, depth=None):
    """Judge rankings of the rows 0 to `depth` - 1, in row order, by (queries, rows) `grades`."""
    grades = np.array(grades, float)
    return JudgedRankings.from_rankings(
        np.tile(np.arange(depth or grades.shape[1]), (len(grades), 1)), grades
    )


def compute_reference_scores(measure, qrels, run):
    """Return the value that ir_measures computes for each of the queries q1, q2 and so on."""
    values = {int(m.query_id[1:]): m.value for m in ir_measures.iter_calc([measure], qrels, run)}
    return [values[query] for query in sorted(values)]


@pytest.mark.parametrize("seed", range(3))
def test_metrics_agree_with_ir_measures(seed):
    rng = np.random.default_rng(seed)
    relevant = rng.random((30, 50)) < rng.uniform(0.02, 0.6, (30, 1))
    relevant[:, -1] = True  # This row is beyond the ranking's depth.
    grades = relevant * rng.integers(1, 4, relevant.shape)
    judged = judge_identity_rankings(grades, depth=40)
    qrels = {f"q{q}": {f"d{d}": int(row[d]) for d in np.flatnonzero(row)} for q, row in enumerate(grades)}
    run = {query: {f"d{d}": 100.0 - d for d in range(40)} for query in qrels}
    for k in 1, 10, 60:
        assert judged.compute_precision(k) == pytest.approx(compute_reference_scores(P @ k, qrels, run))
        assert judged.compute_recall(k) == pytest.approx(compute_reference_scores(R @ k, qrels, run))
        assert judged.compute_ndcg(k) == pytest.approx(compute_reference_scores(nDCG @ k, qrels, run))
    assert judged.compute_reciprocal_rank() == pytest.approx(compute_reference_scores(RR, qrels, run))
    assert judged.compute_average_precision() == pytest.approx(compute_reference_scores(AP, qrels, run))
    # trec_eval rounds the hit count of a recall level, so only levels with an integer count are compared.
    for level, precisions in zip(
        RECALL_LEVELS.round(1), judged.compute_precision_recall_curve().T, strict=True
    ):
        is_integral = round(10 * level) * judged.relevant_counts % 10 == 0
        assert precisions[is_integral] == pytest.approx(
            np.array(compute_reference_scores(IPrec @ float(level), qrels, run))[is_integral]
        )


@pytest.mark.parametrize("count_query", [False, True])
def test_trec_export_reproduces_scores_in_ir_measures(demo_directory, tmp_path, count_query):
    report = evaluate(demo_directory, ["hsiao", "tian"], k=10, depth=120, queries=30, count_query=count_query)
    report.save(tmp_path / "run.trec")
    qrels = list(ir_measures.read_trec_qrels(str(tmp_path / "run.qrels")))
    for method, file in ("hsiao", "run.trec"), ("tian", "run-2.trec"):
        run = list(ir_measures.read_trec_run(str(tmp_path / file)))
        for name, measure in ("P@10", P @ 10), ("R@10", R @ 10), ("mAP", AP):
            assert report[method].scores[name] == pytest.approx(compute_reference_scores(measure, qrels, run))


@pytest.mark.parametrize(
    ("hits", "expected_percentage"),
    [
        ([4, 7, 5, 5, 2, 6, 6, 6, 6], 58.02),
        ([7, 10, 9, 8, 6, 6, 8, 7, 6, 6, 6, 5, 9, 5, 3, 4, 2, 9], 64.44),
        ([8, 9, 9, 9, 10, 10, 10, 9, 9, 9, 6, 9, 10], 90.00),
    ],
    ids=["table 1", "table 2", "table 4"],
)
def test_efficacy_reproduces_percentages_of_hsiao_et_al(hits, expected_percentage):
    """Each image of a class was a query, and ten results were shown."""
    judged = judge_identity_rankings(
        [[1] * n + [0] * (10 - n) + [1] * (len(hits) - n) + [0] * n for n in hits]
    )
    assert round(100 * judged.compute_efficacy(10).mean(), 2) == expected_percentage


def test_judged_rankings_skip_junk():
    judged = judge_identity_rankings([[0, JUNK, 1, 0, 1], [JUNK, JUNK, 1, JUNK, 1]])
    assert judged.ranks.tolist() == [2, 4, 1, 2]
    assert judged.compute_average_precision().tolist() == [0.5, 1]


def test_precision_recall_curve_is_interpolated():
    judged = judge_identity_rankings([[1, 0, 0, 1, 1, 0, 1]], depth=6)
    assert judged.compute_precision_recall_curve()[0] == pytest.approx(
        [1, 1, 1, 0.6, 0.6, 0.6, 0.6, 0.6, 0, 0, 0]
    )


@pytest.mark.parametrize("scale", [1, 0.25])
def test_trec_export_keeps_grades_and_omits_junk(demo_directory, report, tmp_path, scale):
    rng, paths = np.random.default_rng(0), report.index.paths[:30]
    grades = [0, "junk", *(scale * grade for grade in (1, 2, 3))]
    rows = [
        f"{demo_directory / q},{demo_directory / p},{grades[rng.integers(5)]}"
        for q in paths[:4]
        for p in paths[2:]
    ]
    (file := tmp_path / "truth.csv").write_text("\n".join(["query,image,relevance", *rows]))
    graded_report = evaluate(file, "hsiao", k=[3, 10])
    qrels = list(ir_measures.read_trec_qrels(graded_report.to_qrels()))
    run = list(ir_measures.read_trec_run(graded_report.to_trec()))
    assert len({qrel.relevance for qrel in qrels}) == 4
    for name, measure in {
        "nDCG@3": nDCG @ 3,
        "nDCG@10": nDCG @ 10,
        "P@3": P @ 3,
        "MRR": RR,
        "mAP": AP,
    }.items():
        assert graded_report["hsiao"].scores[name] == pytest.approx(
            compute_reference_scores(measure, qrels, run)
        )


def test_on_object_is_fraction_of_relevant_hits_above_iou_threshold(demo_directory):
    report = evaluate(
        demo_directory / "boxes.csv", ["classic", System("classic", use_box=False)], k=[2, 10], queries=12
    )
    boxes_by_path = {
        os.path.relpath(e.image, demo_directory): np.array(e.box)
        for e in report.collection.dataset.annotations
    }
    expected_fractions = []
    for query in report.cases:
        hits = [
            hit
            for hit in report.index.search(query.image, box=query.box, method="classic").top(11)
            if hit.path != query.image
        ]
        relevant_hits = [hit for hit in hits[:10] if hit.path.split("/")[0] == query.image.split("/")[0]]
        is_localized = [
            compute_iou(np.array(hit.box), boxes_by_path[hit.path]) >= 0.5 for hit in relevant_hits
        ]
        expected_fractions.append(np.mean(is_localized) if is_localized else np.nan)
    np.testing.assert_allclose(report["classic"].scores["on-object@10"], expected_fractions)
    assert report["classic"]["on-object@10"] > report[System("classic", use_box=False)]["on-object@10"] == 0


def compute_interval(values, seed):
    return tuple(compute_bootstrap_intervals(values[None], seed)[0])


def test_bootstrap_interval_approximates_normal_interval_and_is_seeded():
    values = np.random.default_rng(0).normal(0.5, 0.1, 400)
    expected = stats.norm.interval(0.95, values.mean(), stats.sem(values))
    assert compute_interval(values, seed=1) == pytest.approx(expected, abs=0.001)
    assert (
        compute_interval(values, seed=1)
        == compute_interval(values, seed=1)
        != compute_interval(values, seed=2)
    )


def test_paired_p_value_agrees_with_scipy():
    baseline, noise = np.random.default_rng(0).random((2, 40))
    values = baseline + 0.1 * (noise - 0.45)
    assert compute_paired_p_value(values, baseline) == pytest.approx(stats.ttest_rel(values, baseline).pvalue)


def test_statistics_are_finite_for_zero_variance():
    assert compute_interval(np.array([0.25]), seed=0) == (0.25, 0.25)
    assert (
        compute_paired_p_value(np.ones(5), np.ones(5)) == compute_paired_p_value(np.ones(1), np.zeros(1)) == 1
    )
    assert compute_paired_p_value(np.ones(5), np.zeros(5)) == 0


def test_holm_correction_is_monotonic_and_capped():
    assert apply_holm_correction([0.01, 0.04, 0.03, 0.005]) == pytest.approx([0.03, 0.06, 0.06, 0.02])
    assert apply_holm_correction([0.7, 0.6]) == [1, 1]


def test_statistics_skip_nan_values():
    values = np.array([0.5, np.nan, 0.5, np.nan, 0.5])
    assert (
        compute_nanmean(values),
        compute_interval(values, seed=0),
        compute_paired_p_value(values, np.zeros(5)),
    ) == (0.5, (0.5, 0.5), 0)
    assert np.isnan([compute_nanmean(values[1:2]), *compute_interval(values[1:2], seed=0)]).all()
