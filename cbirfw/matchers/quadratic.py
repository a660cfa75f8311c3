"""Matchers that fit a quadratic form: query point movement, re-weighting and the Mahalanobis distance."""

from itertools import product
from typing import Literal

import numpy as np
from pydantic import Field

from cbirfw.core.arrays import Array
from cbirfw.matchers.base import EuclideanMatcher, Matcher
from cbirfw.matchers.examples import TrainingExamples
from cbirfw.matchers.scorer import Quadratic, Scorer

_MAX_RELATIVE_FLOOR = 2 / 3  # A fraction of the largest variance ratio.
_MIN_FLOOR = 1e-9


def compute_inverse_variance_weights(
    relevant_variance: Array, collection_variance: Array, power: float, floor: float
) -> Array:
    """Return (slots, groups) weights (relevant_variance / collection_variance)^-power, with a mean of 1.

    These are Eq. 4 and 5 of Tian et al. (2000). The ratio is clipped below at `floor`, so that near
    duplicates cannot give one group all the weight. That floor is kept below the largest ratio, or marks
    with a low variance in every group would not change the weights. A constant group gets the weight 0.
    """
    has_variance = collection_variance > 0
    if not has_variance.any():
        return np.ones_like(collection_variance)
    ratios = has_variance * relevant_variance / np.where(has_variance, collection_variance, 1)
    min_ratio = np.clip(_MAX_RELATIVE_FLOOR * ratios.max(), _MIN_FLOOR, floor)
    weights = has_variance * np.maximum(ratios, min_ratio) ** -power
    return np.asarray(weights / weights.mean())


class SSD(EuclideanMatcher):
    """The weighted sum of squared differences (Hsiao et al. 2010, Eq. 4 and 5).

    The paper sets the weights manually. Here relevant marks also move the query to their mean, and
    multiply each group's weight by a power of their inverse variance in that group.

    >>> SSD().distances(np.zeros(2), np.array([[3, 4]])).tolist()
    [25.0]
    """

    power: float = Field(default=1.0, ge=0, le=4)
    """The exponent of the inverse variance; 0 only moves the query."""
    floor: float = Field(default=0.2, gt=0, le=1)
    """The lower limit of the relevant examples' variance, as a fraction of the collection's."""

    def fit(self, examples: TrainingExamples) -> Scorer:
        space, relevant = examples.space, examples.relevant
        point, weights = relevant.mean(), space.prior
        if len(relevant) > 1 and self.power:
            relevant_variance = space.sum_by_group(relevant.mean(np.square(relevant.features - point)))
            weights = weights * compute_inverse_variance_weights(
                relevant_variance, space.sum_by_group(space.variance), self.power, self.floor
            )
        return self.create_scorer(space, point, weights)


class BestRegion(SSD):
    """SSD between the query's region and each image's nearest region (Hsiao et al. 2010, Eq. 6).

    >>> method = Method.parse("five | dct | best_region")
    """


class Rocchio(EuclideanMatcher):
    """The baseline: move the query towards the relevant marks and away from the others (Rocchio, 1971).

    The textbook sum q + beta x relevant - gamma x irrelevant is divided by the sum of its coefficients,
    because the distance here is SSD, not the cosine.

    >>> method = Method.parse("classic | rocchio(beta=1, gamma=0.25)")
    """

    beta: float = Field(default=0.75, ge=0, le=100)
    """The coefficient of the relevant marks' mean."""
    gamma: float = Field(default=0.15, ge=0, lt=1)
    """The coefficient of the irrelevant marks' mean."""

    def fit(self, examples: TrainingExamples) -> Scorer:
        marks = examples.marked
        terms = [(1.0, examples.query), (self.beta, marks.relevant), (-self.gamma, marks.irrelevant)]
        terms = [(weight, subset) for weight, subset in terms if len(subset)]
        point = np.average([subset.mean() for _, subset in terms], 0, [weight for weight, _ in terms])
        return self.create_scorer(examples.space, point, examples.space.prior)


class Mahalanobis(Matcher):
    """A Mahalanobis distance and a weight for each block and feature (Tian et al. 2000, Eq. 1-5).

    Components are standardised over the collection. It departs from the paper in two ways. Few examples
    give a singular covariance, so it is shrunk towards the identity. The mean distance of points under
    their own covariance is a constant, so each metric is scaled to determinant 1.

    >>> method = Method.parse("grid(3) | moments + wavelet | mahalanobis(shrinkage=0.8)")
    """

    shrinkage: float = Field(default=0.5, gt=0, le=1)
    """The weight of the scaled identity in the shrunk covariance."""
    power: float = Field(default=0.5, ge=0, le=4)
    """The exponent p of the weights W ~ d^-p, where d is the relevant examples' mean distance."""
    floor: float = Field(default=0.05, gt=0, le=1)
    """The lower limit of d, as a fraction of the collection's variance."""

    def fit(self, examples: TrainingExamples) -> Quadratic:
        space, relevant = examples.space, examples.relevant
        point, has_variance = relevant.mean(), space.variance > 0
        gains = has_variance / np.where(has_variance, space.variance, 1)
        relevant_variance, axes = np.zeros(space.prior.shape), None
        if len(relevant) > 1:
            offsets = (relevant.features - point) * np.sqrt(gains)
            axes = np.zeros((*point.shape, point.shape[1]))
            for slot, (group, columns) in product(range(len(point)), enumerate(space.group_slices)):
                if (indices := columns.start + np.flatnonzero(has_variance[slot, columns])).size:
                    standardised = offsets[:, slot, indices]
                    whitening = self._fit_whitening(standardised, relevant.grades)
                    relevant_variance[slot, group] = relevant.mean(
                        np.square(standardised @ whitening).sum(axis=1)
                    )
                    axes[slot][np.ix_(indices, indices)] = np.sqrt(gains[slot, indices, None]) * whitening
        learnt_weights = compute_inverse_variance_weights(
            relevant_variance, space.sum_by_group(has_variance.astype(float)), self.power, self.floor
        )
        weights = (
            space.prior * learnt_weights / learnt_weights.size
        )  # W sums to 1 before the ROI scales it (Eq. 11).
        return Quadratic(space, point, weights, gains if axes is None else None, axes)

    def _fit_whitening(self, offsets: Array, grades: Array) -> Array:
        """Return A, such that A A^T is the inverse of the shrunk covariance, scaled to determinant 1."""
        variances, eigenvectors = np.linalg.eigh((offsets.T * grades) @ offsets / grades.sum())
        target = max(variances.mean(), self.floor)
        variances = (1 - self.shrinkage) * np.maximum(variances, 0) + self.shrinkage * target
        return np.asarray(eigenvectors * np.sqrt(np.exp(np.log(variances).mean()) / variances))


class RoiOverlap(Mahalanobis):
    """Mahalanobis, with each block weighted by its overlap with the ROI (Tian et al. 2000, Eq. 10 and 11).

    >>> RoiOverlap().roi
    'overlap'
    """

    roi: Literal["region", "overlap"] = "overlap"
