"""Scorers: the distance functions that `Matcher.fit` returns."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from cbirfw.core.arrays import Array
from cbirfw.matchers.examples import FeatureSpace


class Scorer(ABC):
    """A fitted distance function. A subclass sets `weights` and implements `__call__`.

    It is called on batches, possibly in a worker process, so it must be pure and picklable.

    >>> class Chebyshev(Scorer):
    ...     def __init__(self, examples):
    ...         self.weights = examples.space.prior
    ...         self.point = examples.relevant.mean()
    ...         self.scales = examples.space.expand_to_components(self.weights)
    ...     def __call__(self, features):
    ...         return (self.scales * np.abs(features - self.point)).max(axis=(1, 2))
    >>> class ChebyshevMatcher(Matcher):
    ...     def fit(self, examples):
    ...         return Chebyshev(examples)
    >>> ChebyshevMatcher().distances(np.zeros(2), np.array([[3, 4], [1, 0]])).tolist()
    [4.0, 1.0]
    """

    weights: Array
    """The (slots, groups) weight of each feature group in each region."""
    candidate_scorer: Quadratic | None = None
    """A cheap surrogate that selects the candidates in a large collection."""
    approximation: ApproximateScorer | None = None
    """A faster computation of the same distances with bounded error, which prunes an exact scan."""

    @abstractmethod
    def __call__(self, features: Array) -> Array:
        """Return (n,) distances; lower is nearer.

        Args:
            features: an (n, slots, dims) array.

        >>> scorer = SSD().fit(TrainingExamples.from_query(np.zeros(2), np.eye(2)))
        >>> scorer(np.float32([[[3, 4]]])).tolist()
        [25.0]
        """

    @property
    def candidate_scorers(self) -> Sequence[Quadratic]:
        """The quadratic forms that select candidates: one for each cluster of the relevant examples.

        The default is `candidate_scorer` alone, or an empty sequence if that is None.
        """
        return [self.candidate_scorer] if self.candidate_scorer else []

    @property
    def quadratic_form(self) -> Quadratic | None:
        """The quadratic form that equals this scorer, or None. It enables the compiled and IVF-PQ scans."""
        return None

    def compute_contributions(self, features: Array) -> Array | None:
        """Return the (n, slots, groups) terms of the distances, or None if a distance is not such a sum.

        Args:
            features: an (n, slots, dims) array.

        >>> scorer = SSD().fit(TrainingExamples.from_query(np.zeros(2), np.eye(2)))
        >>> scorer.compute_contributions(np.float32([[[3, 4]]])).tolist()
        [[[25.0]]]
        """
        return None


class ApproximateScorer(Scorer):
    """A scorer that equals another one up to a bounded rounding error."""

    @abstractmethod
    def get_error_bound(self, distance: float) -> float:
        """Return the maximum absolute error of any distance up to `distance`."""

    def compute_top_k_mask(self, estimates: Array, k: int) -> Array:
        """Return which of the ascending `estimates` can belong to the `k` smallest exact distances."""
        kth_estimate = float(estimates[k - 1])
        return np.asarray(estimates <= kth_estimate + 2 * self.get_error_bound(kth_estimate))


class Quadratic(Scorer):
    """The sum over slots and components of weight x gain x ((x - point) @ axes)^2.

    Without `gains` and `axes`, this is the weighted sum of squared differences.

    >>> space = TrainingExamples.from_query(np.zeros(2), np.eye(2)).space
    >>> Quadratic(space, np.zeros((1, 2)), space.prior)(np.float32([[[3, 4]]])).tolist()
    [25.0]
    """

    def __init__(
        self,
        space: FeatureSpace,
        point: Array,
        weights: Array,
        gains: Array | None = None,
        axes: Array | None = None,
    ) -> None:
        """Create a quadratic form.

        Args:
            space: the feature space.
            point: the (slots, dims) centre.
            weights: a (slots, groups) array.
            gains: a (slots, dims) array of factors for the components.
            axes: a (slots, dims, dims) array that is block-diagonal by feature group.
        """
        self.point = point.astype(np.float32, copy=False)
        self.weights = weights
        self.axes = None if axes is None else axes.astype(np.float32)
        self._space = space
        self._gains = gains

    @cached_property
    def scales(self) -> Array:
        """The (slots, dims) product of weights and gains."""
        scales = self._space.expand_to_components(self.weights)
        return np.asarray(scales if self._gains is None else scales * self._gains, np.float32)

    def __call__(self, features: Array) -> Array:
        """Return (n,) distances; lower is nearer.

        Args:
            features: an (n, slots, dims) array.

        >>> space = TrainingExamples.from_query(np.zeros(2), np.eye(2)).space
        >>> Quadratic(space, np.ones((1, 2)), space.prior)(np.float32([[[3, 1]]])).tolist()
        [4.0]
        """
        # Unlike BLAS, einsum rounds every row alike, so that copies of an image tie.
        return np.asarray(np.einsum("nsd,sd->n", self._compute_squares(features), self.scales))

    @property
    def quadratic_form(self) -> Quadratic | None:
        """This scorer; or None if a subclass overrides `__call__`, so that no scan bypasses the override."""
        return self if type(self).__call__ is Quadratic.__call__ else None

    def compute_contributions(self, features: Array) -> Array | None:
        """Return `compute_terms(features)`, or None if a subclass overrides `__call__`.

        :meta private:
        """
        return self.compute_terms(features) if self.quadratic_form else None

    def compute_terms(self, features: Array) -> Array:
        """Return the (n, slots, groups) terms of the quadratic form.

        :meta private:
        """
        return self._space.sum_by_group(self._compute_squares(features) * self.scales)

    def _compute_squares(self, features: Array) -> Array:
        offsets = np.subtract(features, self.point, order="C")
        if self.axes is not None:
            projected = offsets.swapaxes(0, 1).astype(np.float64) @ self.axes
            offsets = projected.swapaxes(0, 1).astype(np.float32, order="C")
        return np.asarray(np.square(offsets, out=offsets))
