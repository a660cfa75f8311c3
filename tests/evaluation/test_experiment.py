from contextlib import nullcontext

import loky
import numpy as np
import pytest

from cbirfw import Index, InputError, Method, System, User, evaluate
from cbirfw.descriptors import DCT
from cbirfw.evaluation import experiment
from cbirfw.evaluation.systems import find_system_name, name_systems
from cbirfw.images import ImageDocument
from cbirfw.matchers import Rocchio
from cbirfw.parallel.workers import WorkerPool
from tests.scenes import write_patch_images


@pytest.mark.parametrize(
    ("source", "system"),
    [
        (".", System("hsiao")),
        (".", System("tian")),
        (".", System("hsiao | rocchio", weights={"dc": 0})),
        (".", System("hsiao", match="same", region="center")),
        (".", System("hsiao", match="any")),
        ("boxes.csv", System("hsiao")),
        ("boxes.csv", System("tian", match="any")),
        ("boxes.csv", System("tian", use_box=False)),
    ],
    ids=str,
)
def test_evaluate_ranks_like_single_searches(demo_directory, source, system):
    report = evaluate(demo_directory / source, system, k=5, queries=6, depth=8)
    index, scores = report.index, report[system].scores
    options = {name: getattr(system, name) for name in ("method", "match", "weights", "region")}
    for (_, row, label, box), top_rows, precision in zip(
        report.cases, scores["top"], scores["P@5"], strict=True
    ):
        hits = index.search(index.paths[row], box=box if system.use_box else None, **options).top(9)
        expected_paths = [hit.path for hit in hits if hit.path != index.paths[row]][:8]
        assert [index.paths[row] for row in top_rows] == expected_paths
        assert precision == np.mean(
            [path.startswith(report.collection.labels[label]) for path in expected_paths[:5]]
        )


@pytest.mark.parametrize("method", ["hsiao", "tian"])
def test_rank_distances_equal_single_search_distances(report, method):
    batch = report.index.rank([7, 3], k=10, method=method)
    for query_row, rows, distances in zip([7, 3], batch.rows, batch.distances, strict=True):
        single = report.index.search(report.index.paths[query_row], method=method).ranking(10)
        assert rows.tolist() == single.rows.tolist()
        assert distances == pytest.approx(single.distances, rel=1e-4)
        assert distances[0] == 0


@pytest.mark.parametrize(("rows", "k"), [([], 1), ([120], 1), ([-1], 1), (3, 1), ([3], 0)])
def test_rank_rejects_invalid_rows_or_k(report, rows, k):
    with pytest.raises(InputError):
        report.index.rank(rows, k, "hsiao")


def test_count_query_includes_query_in_ranking(demo_directory, report):
    counted_scores = evaluate(demo_directory, "hsiao", k=11, count_query=True)["hsiao"].scores
    uncounted_scores, query_rows = report["hsiao"].scores, np.arange(120)
    assert (counted_scores["top"][:, 0] == query_rows).all()
    assert (uncounted_scores["top"] != query_rows[:, None]).all()
    assert 12 * counted_scores["R@11"] == pytest.approx(1 + 11 * uncounted_scores["R@10"])


def test_query_sample_is_determined_by_seed(demo_directory):
    first, repeated, other = (
        evaluate(demo_directory, "hsiao", queries=9, seed=seed).cases for seed in (1, 1, 2)
    )
    assert first == repeated != other
    assert len(first) == 9


def test_report_finds_system_by_name_text_or_method(demo_directory):
    colour = "whole | dct('yuv') | ssd"
    report = evaluate(demo_directory, {"grey": "hsiao", "colour": colour}, baseline=colour, queries=5)
    assert report.baseline == "colour"
    assert report["colour"] is report[colour] is report[Method.parse(colour)]
    assert {estimate.method for estimate in report.overall_estimates if estimate.p is not None} == {"grey"}
    with pytest.raises(InputError, match="not among the methods"):
        report["tian"]
    with pytest.raises(InputError, match="choose from P@20"):
        report["grey"]["P@10"]


def test_system_result_returns_mean_per_point_of_series(demo_directory):
    result = evaluate(demo_directory, "hsiao", queries=5, user=User(rounds=2, page_size=4))["hsiao"]
    for name, point_count in {"found by round": 3, "hits by round": 3, "curve": 11}.items():
        expected = [np.mean(result.scores[name][:, point]) for point in range(point_count)]
        assert result[name].tolist() == pytest.approx(expected)
    with pytest.raises(InputError, match="no measure 'top'"):
        result["top"]


def test_evaluate_caches_features_outside_collection_index(image_directory, monkeypatch):
    write_patch_images(image_directory / "a", range(3))
    write_patch_images(image_directory / "b", range(3, 6))
    first = evaluate(image_directory, ["hsiao", "tian"])
    decoded_documents, decode_square = [], ImageDocument.decode_square
    monkeypatch.setattr(
        ImageDocument,
        "decode_square",
        lambda *args, **kwargs: decoded_documents.append(args[0]) or decode_square(*args, **kwargs),
    )

    assert evaluate(image_directory, ["hsiao", "tian"]).overall_estimates == first.overall_estimates
    evaluate(image_directory, "whole | dct + moments | standardise | rocchio")
    assert not decoded_documents
    write_patch_images(image_directory / "b", [6])
    assert len(evaluate(image_directory, "hsiao").cases) == 7
    assert len(set(decoded_documents)) == 1
    assert not Index.exists(image_directory)


def test_evaluate_reports_progress_up_to_last_query(demo_directory):
    progress_calls = []
    evaluate(demo_directory, "hsiao", progress=lambda *arguments: progress_calls.append(arguments))
    assert progress_calls[-1] == ("Running queries", 120, 120)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"methods": []}, "no method"),
        ({"methods": DCT()}, "only a descriptor"),
        ({"baseline": "tian"}, "not among the methods"),
        ({"k": 0}, "at least 1"),
        ({"k": []}, "at least one cutoff"),
        ({"measures": ["P@7"]}, "choose from P@20"),
        ({"queries": 0}, "at least 1"),
        ({"queries": "bus/bus-01.jpg"}, "a list of paths"),
        ({"queries": ["absent.jpg"]}, "not in the index"),
        ({"queries": [("bus/bus-01.jpg", (0, 0, 1, 1))]}, "not a query"),
    ],
)
def test_evaluate_rejects_invalid_argument(demo_directory, options, message):
    with pytest.raises(InputError, match=message):
        evaluate(demo_directory, **{"methods": "hsiao"} | options)


@pytest.mark.parametrize(
    ("methods", "names"),
    [
        ([f"grid({n}) | dct | ssd" for n in (2, 3)], ["grid(n=2) | dct | ssd", "grid(n=3) | dct | ssd"]),
        (
            ["tian | rocchio", "tian | rocchio(beta=0)", "hsiao"],
            [f"tian | rocchio(beta={Rocchio().beta})", "tian | rocchio(beta=0.0)", "hsiao"],
        ),
        (["tian", System("tian", use_box=False)], ["tian (use_box=True)", "tian (use_box=False)"]),
        (["hsiao", "tian", "classic", "deep", "detail"], ["hsiao", "tian", "classic", "deep", "detail"]),
    ],
)
def test_name_systems_shows_swept_parameters(methods, names):
    systems = name_systems(methods)
    assert list(systems) == names
    assert [find_system_name(method, systems) for method in methods] == names


def test_name_of_swept_preset_parses_to_same_method():
    sweep = [Method.parse("tian").spelled_out().replace("grid", f"grid({n})") for n in (3, 4)]
    systems = name_systems(sweep)
    assert all("grid(n=" in name and Method.parse(name) == system.method for name, system in systems.items())


def test_worker_processes_give_same_scores(demo_directory, monkeypatch):
    options = {"queries": 24, "user": User(rounds=1, wrong=0.2, graded=True)}
    in_process_scores = evaluate(demo_directory / "boxes.csv", "tian", **options)["tian"].scores
    with loky.ProcessPoolExecutor(1) as pool:
        monkeypatch.setattr(experiment, "_MIN_SEARCHES_FOR_PROCESSES", 0)
        monkeypatch.setattr(
            experiment, "open_process_pool", lambda probe: nullcontext(WorkerPool(pool.submit))
        )
        worker_scores = evaluate(demo_directory / "boxes.csv", "tian", **options)["tian"].scores
    np.testing.assert_equal(worker_scores, in_process_scores)
