"""Ranking metrics, vectorised over queries, and the statistics of their means.

A metric returns one value per query. The statistics skip NaN, which marks a query without a value.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
from scipy.special import stdtr

from cbirfw.core.arrays import Array
from cbirfw.parallel.runtime import limit_blas_threads

JUNK = -1.0
"""The grade of an image that is removed from a ranking before scoring, as in the Oxford protocol."""
PADDING_ROW = -1
"""Pads a truncated ranking that has too few non-junk rows."""
RECALL_LEVELS = np.linspace(0, 1, 11)
TRAPEZOID_MAP, TOP_4 = "mAP-trapezoid", "top-4"
_RESAMPLE_COUNT, _RESAMPLE_BATCH_SIZE = 1000, 100

type Metric = Callable[[JudgedRankings], Array]


@dataclass(frozen=True)
class JudgedRankings:
    """The ranks of the relevant hits of several rankings, as a sparse matrix in coordinate format.

    The arrays have shape (relevant hits,), and are sorted by query and then by rank. The metric methods
    return shape (queries,).
    """

    query_indices: Array
    ranks: Array
    """One-based, after the removal of junk."""
    gains: Array
    """The relevance grades."""
    query_count: int
    ideal: JudgedRankings | None = None
    """All relevant images, ranked by descending grade. None if this is the ideal ranking."""

    @classmethod
    def from_rankings(cls, rows: Array, grades: Array) -> JudgedRankings:
        """Judge the ranked `rows` (queries, ranks) by `grades` (queries, rows): positive, 0 or JUNK."""
        is_nonzero = grades != 0
        is_nonzero_by_rank = np.array(
            [mask.take(ranking) for mask, ranking in zip(is_nonzero, rows, strict=True)]
        )
        queries, positions = np.divmod(np.flatnonzero(is_nonzero_by_rank), rows.shape[1])
        gains = grades[queries, rows[queries, positions]]
        junk_counts = np.append(0, np.cumsum(gains == JUNK))
        ranks = positions + 1 - (junk_counts[1:] - junk_counts[np.searchsorted(queries, queries)])
        is_relevant = gains > 0
        ideal = cls._build_ideal(grades, np.flatnonzero(is_nonzero))
        return cls(queries[is_relevant], ranks[is_relevant], gains[is_relevant], len(rows), ideal)

    @classmethod
    def _build_ideal(cls, grades: Array, nonzero_indices: Array) -> JudgedRankings:
        """Return the ideal rankings. `nonzero_indices` index the flattened `grades`."""
        indices = nonzero_indices[grades.ravel()[nonzero_indices] > 0]
        queries, gains = indices // grades.shape[1], grades.ravel()[indices]
        return cls(queries, _enumerate_per_query(queries), gains[np.lexsort([-gains, queries])], len(grades))

    @cached_property
    def relevant_counts(self) -> Array:
        """The number of relevant images per query, including those that were not ranked."""
        return np.bincount((self.ideal or self).query_indices, minlength=self.query_count)

    def count_relevant_at(self, k: int) -> Array:
        return self._sum_per_query(self.ranks <= k)

    def compute_precision(self, k: int) -> Array:
        return self.count_relevant_at(k) / k

    def compute_recall(self, k: int) -> Array:
        return np.asarray(self.count_relevant_at(k) / self.relevant_counts)

    def compute_efficacy(self, k: int) -> Array:
        """Return recall if at most `k` images are relevant, else precision (Hsiao et al. 2010, Eq. 9)."""
        return np.asarray(self.count_relevant_at(k) / np.minimum(self.relevant_counts, k))

    def compute_ndcg(self, k: int) -> Array:
        """Return nDCG@k with linear gains, as in trec_eval."""
        return np.asarray(self._compute_dcg(k) / (self.ideal or self)._compute_dcg(k))

    def compute_reciprocal_rank(self) -> Array:
        return self._sum_per_query((self._cumulative_hits == 1) / self.ranks)

    def compute_average_precision(self) -> Array:
        return np.asarray(self._sum_per_query(self._cumulative_hits / self.ranks) / self.relevant_counts)

    def compute_trapezoid_average_precision(self) -> Array:
        """Return the AP of Oxford and Holidays: each hit adds the mean of the precision before and at it."""
        hits, ranks = self._cumulative_hits, self.ranks
        previous_precisions = np.where(ranks > 1, (hits - 1) / np.maximum(ranks - 1, 1), 1)
        sums = self._sum_per_query(previous_precisions + hits / ranks)
        return np.asarray(sums / (2 * self.relevant_counts))

    def compute_precision_recall_curve(self) -> Array:
        """Return the interpolated precision at each of RECALL_LEVELS, of shape (queries, 11)."""
        maxima = np.zeros((self.query_count, len(RECALL_LEVELS)))
        levels = 10 * self._cumulative_hits // self.relevant_counts[self.query_indices]
        flat_indices = self.query_indices * len(RECALL_LEVELS) + levels
        np.maximum.at(maxima.ravel(), flat_indices, self._cumulative_hits / self.ranks)
        return np.maximum.accumulate(maxima[:, ::-1], axis=1)[:, ::-1]

    @cached_property
    def _cumulative_hits(self) -> Array:
        """For each relevant hit, the number of relevant hits up to and including its rank."""
        return _enumerate_per_query(self.query_indices)

    def _compute_dcg(self, k: int) -> Array:
        in_top_k = self.ranks <= k
        discounted_gains = self.gains[in_top_k] / np.log2(1 + self.ranks[in_top_k])
        return np.bincount(self.query_indices[in_top_k], discounted_gains, self.query_count)

    def _sum_per_query(self, values: Array) -> Array:
        return np.bincount(self.query_indices, values, self.query_count)


def _enumerate_per_query(query_indices: Array) -> Array:
    """Return 1, 2, 3, ..., restarting at each new value of the sorted `query_indices`."""
    counts = np.bincount(query_indices)
    return np.asarray(np.arange(1, len(query_indices) + 1) - (counts.cumsum() - counts)[query_indices])


def build_metrics(cutoffs: Sequence[int], benchmark_measure: str | None) -> dict[str, Metric]:
    """Return the metrics by name, in the order of a report's columns. `benchmark_measure` comes first."""
    cutoff_metrics = {
        "P": JudgedRankings.compute_precision,
        "R": JudgedRankings.compute_recall,
        "efficacy": JudgedRankings.compute_efficacy,
        "nDCG": JudgedRankings.compute_ndcg,
    }
    benchmark_metrics: dict[str, Metric] = {
        TRAPEZOID_MAP: JudgedRankings.compute_trapezoid_average_precision,
        TOP_4: partial(JudgedRankings.count_relevant_at, k=4),
    }
    return {
        **({benchmark_measure: benchmark_metrics[benchmark_measure]} if benchmark_measure else {}),
        **{f"{name}@{k}": partial(metric, k=k) for name, metric in cutoff_metrics.items() for k in cutoffs},
        "mAP": JudgedRankings.compute_average_precision,
        "MRR": JudgedRankings.compute_reciprocal_rank,
        TRAPEZOID_MAP: JudgedRankings.compute_trapezoid_average_precision,
    }


def compute_nanmean(values: Array) -> float:
    """Return `np.nanmean(values)`, without a warning if all values are NaN."""
    valid_values = values[~np.isnan(values)]
    return float(valid_values.mean()) if valid_values.size else np.nan


@limit_blas_threads()  # The matrix products are too small to benefit from threads.
def compute_bootstrap_intervals(values: Array, seed: int) -> Array:
    """Return the 95 % percentile bootstrap intervals (series, 2) of the means of (series, queries) values."""
    rng, query_count = np.random.default_rng(seed), values.shape[1]
    is_valid, means = ~np.isnan(values), []
    offsets = query_count * np.arange(_RESAMPLE_BATCH_SIZE)[:, None]
    for _ in range(_RESAMPLE_COUNT // _RESAMPLE_BATCH_SIZE):
        samples = rng.integers(query_count, size=(_RESAMPLE_BATCH_SIZE, query_count)) + offsets
        # (queries, resamples): how often each resample draws each query.
        counts = np.bincount(samples.ravel(), minlength=samples.size).reshape(samples.shape).T.astype(float)
        with np.errstate(invalid="ignore"):
            means.append((np.nan_to_num(values) @ counts) / (is_valid.astype(float) @ counts))
    intervals = np.full((len(values), 2), np.nan)
    for interval, resampled_means in zip(intervals, np.hstack(means), strict=True):
        if (valid_means := resampled_means[~np.isnan(resampled_means)]).size:
            interval[:] = np.percentile(valid_means, [2.5, 97.5])
    return intervals


def compute_paired_p_value(values: Array, baseline: Array) -> float:
    """Return the two-sided p-value of a paired t-test; 1 for equal samples or fewer than two pairs."""
    differences = (values - baseline)[~np.isnan(values - baseline)]
    if len(differences) < 2 or not differences.any():
        return 1.0
    if not (standard_error := differences.std(ddof=1) / np.sqrt(len(differences))):
        return 0.0
    return float(2 * stdtr(len(differences) - 1, -abs(differences.mean()) / standard_error))


def apply_holm_correction(p_values: Sequence[float]) -> list[float]:
    """Return Holm's step-down adjusted p-values, in the order of `p_values`."""
    order = np.argsort(p_values, kind="stable")
    adjusted = np.empty(len(order))
    adjusted[order] = np.maximum.accumulate(np.take(p_values, order) * np.arange(len(order), 0, -1))
    return [min(float(p), 1.0) for p in adjusted]
