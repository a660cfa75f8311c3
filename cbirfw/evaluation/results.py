"""The scores of an experiment, their means with confidence intervals and p-values, and its provenance."""

import platform
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from typing import Any, NamedTuple

import numpy as np

import cbirfw
from cbirfw import Index
from cbirfw.core.arrays import Array
from cbirfw.errors import InputError
from cbirfw.evaluation.metrics import (
    JUNK,
    TRAPEZOID_MAP,
    apply_holm_correction,
    compute_bootstrap_intervals,
    compute_nanmean,
    compute_paired_p_value,
)
from cbirfw.evaluation.qrels import EvaluationQuery, LabelledCollection
from cbirfw.evaluation.simulation import EvaluationProtocol
from cbirfw.evaluation.systems import System, SystemLike, find_system_name
from cbirfw.methods import resolve_method

type Provenance = dict[str, Any]
"""A JSON-serialisable record of how an experiment was run."""


@dataclass(frozen=True)
class SystemResult:
    """The per-query scores of one system.

    >>> report["hsiao"].scores["P@20"].std()
    """

    system: System
    """The evaluated system, with its method resolved."""
    scores: Mapping[str, Array]
    """By name. A measure has shape (queries,), "curve" (queries, 11), and "found by round" and "hits by
    round" (queries, rounds + 1). "top" holds the ranked rows: at most (queries, depth), padded with -1."""
    seconds: float
    """The wall-clock time of ranking and scoring, excluding feature extraction."""

    def __getitem__(self, measure: str) -> float | Array:
        """Return the mean over all queries that have a value.

        Args:
            measure: a key of `scores`, except "top". A series, such as "curve", gives an array of means.

        >>> report["hsiao"]["mAP"]
        """
        if measure not in (known_measures := [name for name in self.scores if name != "top"]):
            raise _make_measure_error(measure, known_measures)
        scores = self.scores[measure]
        return compute_nanmean(scores) if scores.ndim == 1 else np.asarray(scores.mean(axis=0))

    @property
    def measures(self) -> list[str]:
        """The names of the scores that are one scalar per query."""
        return [name for name, values in self.scores.items() if values.ndim == 1]


class MetricEstimate(NamedTuple):
    """The mean of one measure for one system, with its confidence interval and significance test.

    >>> [(e.method, e.low, e.high) for e in report.overall_estimates if e.measure == "mAP"]
    """

    method: str
    """The system's name in the report."""
    label: str | None
    """The class of the queries; None for all queries."""
    measure: str
    """The name of the measure, such as "P@20"."""
    queries: int
    """The number of queries that have a value."""
    mean: float | None
    """None, like `low` and `high`, if no query has a value."""
    low: float | None
    """The lower bound of the 95 % bootstrap interval."""
    high: float | None
    """The upper bound of the 95 % bootstrap interval."""
    p: float | None
    """The p-value of a paired t-test against the baseline; None for the baseline."""
    p_holm: float | None
    """`p` after Holm's correction for the number of systems that are tested on this measure."""


@dataclass(frozen=True, repr=False)
class ExperimentResults:
    """The data of a `Report`, without its output formats."""

    index: Index
    """The index that was searched."""
    collection: LabelledCollection
    """The data set, its sorted class `labels` and its relevance judgements."""
    cases: Sequence[EvaluationQuery]
    """The queries, in the order of the scores, as named tuples (image, row, label, box)."""
    protocol: EvaluationProtocol
    """The settings that all systems share, such as the cutoffs, the seed and the simulated user."""
    results: Mapping[str, SystemResult]
    """The result of each system, by name."""
    baseline: str
    """The name of the system that the others are tested against."""
    columns: Sequence[str]
    """The measures that tables show by default."""

    def __getitem__(self, method: SystemLike) -> SystemResult:
        """Return the result of one system.

        Args:
            method: its name in the report, or the method or `System` in any form.

        >>> report["hsiao"]["mAP"]
        """
        return self.results[self.get_system_name(method)]

    def get_system_name(self, method: SystemLike) -> str:
        """Return the key of a system in `results`.

        Args:
            method: its name in the report, or the method or `System` in any form.

        >>> report.get_system_name(System("tian", match="any"))
        """
        return find_system_name(method, {name: result.system for name, result in self.results.items()})

    @cached_property
    def query_labels(self) -> Array:
        """The class of each query as an index into `collection.labels`, of shape (queries,)."""
        return np.array([query.label for query in self.cases])

    @cached_property
    def overall_estimates(self) -> list[MetricEstimate]:
        """An estimate over all queries for each system and measure."""
        return list(self._compute_estimates(None, np.ones(len(self.cases), bool)))

    @cached_property
    def per_class_estimates(self) -> list[MetricEstimate]:
        """An estimate for each class, system and measure."""
        return [
            estimate
            for label in np.unique(self.query_labels)
            for estimate in self._compute_estimates(self.collection.labels[label], self.query_labels == label)
        ]

    @cached_property
    def provenance(self) -> Provenance:
        """The data fingerprint, protocol, methods and library versions that reproduce the experiment."""
        return build_provenance(self)

    def get_grades(self, query_index: int) -> Array:
        """Return one query's relevance grades, of shape (rows,): positive if relevant, -1 if ignored, else 0.

        Args:
            query_index: an index into `cases`.

        >>> relevant_rows = np.flatnonzero(report.get_grades(0) > 0)
        """
        grades = self.collection.qrels.build_grade_matrix(
            [self.cases[query_index]], self.protocol.count_query
        )
        return np.asarray(grades[0])

    def _compute_estimates(self, label: str | None, query_mask: Array) -> Iterator[MetricEstimate]:
        """Yield an estimate for each system and measure, over the queries in `query_mask`."""
        measures, tested = self.protocol.measures, [name for name in self.results if name != self.baseline]
        scores = {
            (name, measure): result.scores[measure][query_mask]
            for name, result in self.results.items()
            for measure in measures
        }
        p_values: dict[tuple[str, str], tuple[float | None, float | None]] = {}
        for measure in measures if tested else ():
            baseline_scores = scores[self.baseline, measure]
            uncorrected = [compute_paired_p_value(scores[name, measure], baseline_scores) for name in tested]
            for name, p, p_holm in zip(tested, uncorrected, apply_holm_correction(uncorrected), strict=True):
                p_values[name, measure] = p, p_holm
        intervals = compute_bootstrap_intervals(np.array(list(scores.values())), self.protocol.seed).tolist()
        for ((name, measure), values), (low, high) in zip(scores.items(), intervals, strict=True):
            count = int(np.count_nonzero(~np.isnan(values)))
            mean, low, high = (compute_nanmean(values), low, high) if count else (None, None, None)
            yield MetricEstimate(
                name, label, measure, count, mean, low, high, *p_values.get((name, measure), (None, None))
            )


def select_measures(protocol: EvaluationProtocol, measures: Sequence[str] | None) -> list[str]:
    """Return the validated `measures`; by default all, with mAP-trapezoid only if the benchmark uses it."""
    known_measures = protocol.measures
    if not measures:
        return [
            name for name in known_measures if name != TRAPEZOID_MAP or name == protocol.benchmark_measure
        ]
    requested = [measures] if isinstance(measures, str) else list(measures)
    if unknown := [name for name in requested if name not in known_measures]:
        raise _make_measure_error(unknown[0], known_measures)
    return requested


def _make_measure_error(measure: str, known_measures: Sequence[str]) -> InputError:
    return InputError(f"there is no measure {measure!r}; choose from {', '.join(known_measures)}")


def build_provenance(experiment: ExperimentResults) -> Provenance:
    """Return a JSON-serialisable record of the data, the protocol, the methods and the library versions."""
    collection, protocol = experiment.collection, experiment.protocol
    return {
        "data": {
            "name": collection.dataset.name,
            "fingerprint": collection.compute_fingerprint(),
            "images": int(collection.database_mask.sum()),
            "skipped": collection.skipped_count,
            "classes": len(collection.labels),
            "queries": len(experiment.cases),
        },
        "protocol": _describe_protocol(experiment),
        "seed": protocol.seed,
        "k": list(protocol.cutoffs) if protocol.cutoffs[1:] else protocol.k,
        "count_query": protocol.count_query,
        "user": protocol.user and protocol.user.model_dump(),
        "baseline": experiment.baseline,
        "methods": {name: _describe_system(result.system) for name, result in experiment.results.items()},
        "versions": {
            "cbirfw": cbirfw.__version__,
            "python": platform.python_version(),
            **{package: version(package) for package in ("numpy", "pillow")},
        },
    }


def _describe_protocol(experiment: ExperimentResults) -> Provenance:
    collection, queries, dataset = experiment.collection, experiment.cases, experiment.collection.dataset
    qrels, in_database, ground_truth = collection.qrels, collection.database_mask, dataset.ground_truth
    judgements = [pair for topic in qrels.topics.values() for pair in topic.grades.items()]
    junk_rows = set(np.flatnonzero(in_database & (qrels.default_grades == JUNK)).tolist())
    box_count = sum(bool(query.box) for query in queries)
    return {
        "format": ground_truth.format,
        "split": dataset.split,
        "splits_used": ground_truth.splits,
        "measure": ground_truth.measure,
        "box_queries": box_count,
        "crop_query": experiment.protocol.crop_query and box_count > 0,
        "excluded": len(dataset.excluded_files),
        "box_area": list(dataset.box_area) if box_count and not collection.has_explicit_queries else None,
        "one_based": ground_truth.one_based,
        "queries_apart": sum(query.row is None or not in_database[query.row] for query in queries),
        "queries_without_answer": collection.omitted_query_count,
        "unlabelled": int(in_database.sum()) - len(junk_rows.union(row for row, _ in judgements)),
        "junk": len(junk_rows.union(row for row, grade in judgements if grade == JUNK)),
        "graded": qrels.is_graded,
        "also_indexed": int((~in_database).sum()),
        "ignored_columns": ground_truth.ignored_columns,
        "skipped_rows": len(ground_truth.problems),
    }


def _describe_system(system: System) -> Provenance:
    method = resolve_method(system.method)
    descriptors = [descriptor for view in method.views for descriptor in view.descriptors]
    return {
        "text": method.spelled_out(),
        "options": system.get_options(),
        "identities": [*(view.get_identity() for view in method.views), method.matcher.get_identity()],
        "fitted_on": {d.name: d.fit_on or "this collection" for d in descriptors if d.needs_fit},
    }


def format_data_note(provenance: Provenance) -> str:
    data = provenance["data"]
    skipped = f" ({data['skipped']:,} files skipped)" if data["skipped"] else ""
    return (
        f"{data['name']}: {data['images']:,} images{skipped}, {data['classes']} classes, "
        f"{data['queries']:,} queries, the query {'counted' if provenance['count_query'] else 'left out'}."
    )


def format_protocol_notes(provenance: Provenance) -> list[str]:
    """Return the sentences that describe the queries, the database, the ground truth and all omissions."""
    data, protocol = provenance["data"], provenance["protocol"]
    box_count, external_count = protocol["box_queries"], protocol["queries_apart"]
    counts_by_type = {"boxes": box_count, "whole images": data["queries"] - box_count}
    query_text = " and ".join(f"{count:,} {name}" for name, count in counts_by_type.items() if count)
    origins = {0: "all from the database", data["queries"]: "all apart from the database"}
    origin = origins.get(external_count, f"{external_count:,} of them apart from the database")
    box_area = protocol["box_area"]
    area_text = " Each box covers {:.0%} to {:.0%} of its image.".format(*box_area) if box_area else ""
    splits = [protocol["split"]] if protocol["split"] else protocol["splits_used"]
    split_text = f", split {' + '.join(splits)}" if splits else ""
    has_pixel_boxes = box_count and protocol["format"] != "YOLO"
    pixel_base_text = f", pixels counted from {int(protocol['one_based'])}" if has_pixel_boxes else ""
    grading = "graded" if protocol["graded"] else "binary"
    optional_notes = {
        "measure": "The benchmark's own measure is {}.",
        "crop_query": "Each query image was cropped to its box.",
        "excluded": "{:,} images were omitted because their collection excludes them.",
        "queries_without_answer": "{:,} queries with no relevant image were left out.",
        "skipped_rows": "{:,} bad rows were skipped.",
        "also_indexed": "The index has {:,} more images, which count in fitting but in no score.",
    }
    return [
        f"Queries: {query_text}, {origin}.{area_text}",
        f"Database: {data['images']:,} images, {protocol['unlabelled']:,} unlabelled, "
        f"{protocol['junk']:,} junk.",
        f"Truth: {protocol['format']}{split_text}, {grading}{pixel_base_text}. "
        f"Columns ignored: {', '.join(protocol['ignored_columns']) or 'none'}.",
        *(template.format(protocol[key]) for key, template in optional_notes.items() if protocol[key]),
    ]


def format_versions_note(provenance: Provenance) -> str:
    versions = ", ".join(map(" ".join, provenance["versions"].items()))
    return f"Data {provenance['data']['fingerprint']}, seed {provenance['seed']}, {versions}."
