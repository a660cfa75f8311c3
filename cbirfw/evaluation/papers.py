"""The experiments of Hsiao et al. 2010 and Tian et al. 2000, on any labelled images."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import product

import numpy as np

from cbirfw import Match
from cbirfw.core.arrays import Array
from cbirfw.core.output import ProgressCallback
from cbirfw.core.paths import PathLike
from cbirfw.errors import InputError
from cbirfw.evaluation.dataset import Dataset
from cbirfw.evaluation.experiment import evaluate
from cbirfw.evaluation.metrics import JUNK, apply_holm_correction, compute_paired_p_value
from cbirfw.evaluation.report import Report
from cbirfw.evaluation.results import format_data_note, format_versions_note
from cbirfw.evaluation.simulation import User
from cbirfw.evaluation.systems import System
from cbirfw.evaluation.tables import Table, build_round_table, escape_markdown, format_markdown_table
from cbirfw.layouts import FIVE_REGIONS

# Scaling all weights changes no ranking, so the grid has only weight vectors whose maximum is 1.
_WEIGHT_GRID = [weights for weights in product((1.0, 0.5, 0.0), repeat=4) if max(weights) == 1]
_WORST_QUERY_COUNT = 10
type _EvaluateFunction = Callable[..., Report]


def reproduce_papers(
    classes: PathLike,
    boxes: PathLike,
    queries: int = 200,
    seed: int = 0,
    progress: ProgressCallback | None = None,
) -> str:
    """Run both papers' experiments on `queries` sampled queries, and return Markdown tables.

    `classes` is a data set of labelled images, and `boxes` one with boxes. As in both papers, the query
    image counts as a result.
    """
    class_dataset, box_dataset = Dataset.load(classes), Dataset.load(boxes)
    if not any(annotation.box for annotation in box_dataset.annotations or ()):
        raise InputError(
            f"{boxes} has no boxes; give a CSV file of boxes, or a COCO, PASCAL VOC or YOLO export"
        )
    run_evaluation = partial(evaluate, queries=queries, seed=seed, count_query=True, progress=progress)
    blocks = [
        *_run_hsiao_experiments(partial(run_evaluation, class_dataset, k=10)),
        *_run_tian_experiments(partial(run_evaluation, class_dataset, k=20, user=User(page_size=20))),
        *_run_tian_roi_experiment(partial(run_evaluation, box_dataset, k=15, user=User(page_size=15))),
    ]
    return "\n\n".join(blocks)


def _run_hsiao_experiments(run_evaluation: _EvaluateFunction) -> Iterator[str]:
    def score_regions(match: Match, weight_grid: list[tuple[float, ...]]) -> Array:
        """Return efficacy@10, of shape (regions, weight vectors, queries)."""
        systems = [System("hsiao", match, w, region) for region in FIVE_REGIONS for w in weight_grid]
        return _stack_efficacies(run_evaluation(systems)).reshape(len(FIVE_REGIONS), len(weight_grid), -1)

    report = run_evaluation([System("hsiao", weights=weights) for weights in _WEIGHT_GRID])
    yield _format_setup(report)
    global_scores = _stack_efficacies(report)
    default_scores, best_index = global_scores[0], int(global_scores.mean(axis=1).argmax())
    scores_by_weights = {
        "default": default_scores,
        f"best weights for all queries {_WEIGHT_GRID[best_index]}": global_scores[best_index],
        "oracle weights": global_scores.max(axis=0),
    }
    yield _format_section("Default against oracle weights", _build_comparison_table(scores_by_weights))

    any_region_scores = score_regions("any", _WEIGHT_GRID)
    same_region_scores = score_regions("same", _WEIGHT_GRID[:1])
    scores_by_region_mode = {
        "global": default_scores,
        "ROI in place, mean of the five": same_region_scores[:, 0].mean(axis=0),
        "ROI anywhere, mean of the five": any_region_scores[:, 0].mean(axis=0),
        "ROI in place, oracle region": same_region_scores[:, 0].max(axis=0),
        "ROI anywhere, oracle region": any_region_scores[:, 0].max(axis=0),
        "ROI anywhere, oracle region and weights": any_region_scores.max(axis=(0, 1)),
    }
    worst_queries = np.argsort(default_scores, kind="stable")[:_WORST_QUERY_COUNT]
    subsets = {f"the {len(worst_queries)} worst for global": worst_queries}
    yield _format_section("Global against ROI", _build_comparison_table(scores_by_region_mode, subsets))

    yuv_scores = _stack_efficacies(run_evaluation("whole | dct('yuv') | ssd"))[0]
    yield _format_section("Y against YUV", _build_comparison_table({"Y": default_scores, "YUV": yuv_scores}))


def _run_tian_experiments(run_evaluation: _EvaluateFunction) -> Iterator[str]:
    layouts = {"global": "whole", "layout": "grid(3)", "unified": "whole + grid(3)"}
    report = run_evaluation({name: _format_tian_method(layout) for name, layout in layouts.items()})
    yield _format_section("Global, layout and unified", _build_feedback_table(report))
    yield _format_section("Global, layout and unified, by class", _build_per_class_table(report))
    grids = {f"{n}x{n}": _format_tian_method(f"grid({n})") for n in range(2, 6)}
    yield _format_section("Grids from 2x2 to 5x5", _build_feedback_table(run_evaluation(grids)))


def _run_tian_roi_experiment(run_evaluation: _EvaluateFunction) -> Iterator[str]:
    systems = {
        "global": System(_format_tian_method("whole"), use_box=False),
        "layout 5x5": System(_format_tian_method("grid(5)"), use_box=False),
        "user ROI": System(_format_tian_method("grid(5)"), match="same"),
        "user ROI, sliding": System(_format_tian_method("grid(5)"), match="any"),
    }
    report = run_evaluation(systems)
    yield _format_section("Global, layout and user ROI", _build_feedback_table(report))
    yield _format_setup(report)


def _format_tian_method(layout: str) -> str:
    return f"{layout} | moments + wavelet | roi_overlap"


def _stack_efficacies(report: Report) -> Array:
    """Return efficacy@10, of shape (systems, queries)."""
    return np.array([result.scores["efficacy@10"] for result in report.results.values()])


def _stack_last_round(report: Report, score_name: str) -> Array:
    """Return `score_name` in the last feedback round, of shape (systems, queries)."""
    return np.array([result.scores[score_name][:, -1] for result in report.results.values()])


def _format_setup(report: Report) -> str:
    grades = report.collection.qrels.build_grade_matrix(report.cases, count_query=True)
    chance_note = f"By chance, {(grades[grades != JUNK] > 0).mean():.0%} of results are relevant."
    notes = [format_data_note(report.provenance), chance_note, format_versions_note(report.provenance)]
    return escape_markdown(" ".join(notes))


def _format_section(title: str, table: Table) -> str:
    return f"### {title}\n\n{format_markdown_table(table)}"


def _build_comparison_table(
    scores_by_name: Mapping[str, Array], subsets: Mapping[str, Array] | None = None
) -> Table:
    """Return each row's mean and p-value against the first row: over all queries, then over each subset."""
    table = [[""], *([name] for name in scores_by_name)]
    columns: dict[str, slice | Array] = {"efficacy@10": slice(None), **(subsets or {})}
    for title, selection in columns.items():
        values = np.array([scores[selection] for scores in scores_by_name.values()])
        table[0] += [title, "p"]
        for cells, mean, p in zip(table[1:], values.mean(axis=1), _format_p_values(values), strict=True):
            cells += [f"{mean:.1%}", p]
    return table


def _build_feedback_table(report: Report) -> Table:
    header, *rows = build_round_table(report, "hits by round", f"hits in the top {report.protocol.k}")
    found_counts = _stack_last_round(report, "found by round")
    hit_p_values = _format_p_values(_stack_last_round(report, "hits by round"))
    columns = zip(rows, hit_p_values, found_counts.mean(axis=1), _format_p_values(found_counts), strict=True)
    rows = [[*row, hit_p, f"{found_mean:.1f}", found_p] for row, hit_p, found_mean, found_p in columns]
    return [[*header, "p", "found", "p"], *rows]


def _build_per_class_table(report: Report) -> Table:
    table, found_counts = [["found", "queries", *report.results]], _stack_last_round(report, "found by round")
    for label in np.unique(report.query_labels):
        class_counts = found_counts[:, report.query_labels == label]
        means = [f"{mean:.1f}" for mean in class_counts.mean(axis=1)]
        table.append([report.collection.labels[label], str(class_counts.shape[1]), *means])
    return table


def _format_p_values(scores: Array) -> list[str]:
    """Return the Holm-corrected p-value of each row of (systems, queries) `scores` against the first row."""
    p_values = apply_holm_correction([compute_paired_p_value(row, scores[0]) for row in scores[1:]])
    return ["", *("under 0.001" if p < 0.001 else f"{p:.3f}" for p in p_values)]
