"""The input of `Matcher.fit`: the training examples and their feature space."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from cbirfw.core.arrays import Array, FeatureGroup, get_group_slices


@dataclass(frozen=True)
class FeatureSpace:
    """The space in which vectors are compared, with statistics of the collection.

    A query has one vector for each of its slots: the regions that are compared at once, often only one. Each
    vector is a concatenation of feature groups, such as colour and texture, that have one weight each.

    >>> space = FeatureSpace((FeatureGroup("colour", 2),), np.ones((1, 1)), lambda: np.eye(2)[:, None])
    >>> space.variance.tolist()
    [[0.25, 0.25]]
    """

    groups: tuple[FeatureGroup, ...]
    """The feature groups of a slot's vector, in order."""
    prior: Array
    """(slots, groups) weights before any learning, from the query's box and the user's `weights`."""
    draw_sample: Callable[[], Array]
    """The function that loads `sample`. It is called on first use."""

    @cached_property
    def sample(self) -> Array:
        """(images, slots, dims) features of a sample of the collection."""
        return self.draw_sample()

    @cached_property
    def variance(self) -> Array:
        """(slots, dims) variances over `sample`. A variance at the level of rounding error is 0."""
        variance = self.sample.var(axis=0, dtype=np.float64)
        return np.where(variance > 1e-14 + 1e-12 * self.sample[0] ** 2, variance, 0)

    def compute_expected_distances(self, weights: Array) -> Array:
        """Return each (slot, group) term of the mean weighted squared distance between two images.

        Args:
            weights: a (slots, groups) array.

        >>> space = TrainingExamples.from_query(np.zeros(2), np.eye(2)).space
        >>> space.compute_expected_distances(space.prior).tolist()
        [[1.0]]
        """
        return np.asarray(2 * weights * self._group_variance)

    @cached_property
    def _group_variance(self) -> Array:
        return self.sum_by_group(self.variance)

    def with_prior(self, prior: Array) -> FeatureSpace:
        """Return a copy with another `prior`, which shares `sample` and `variance`.

        :meta private:
        """
        other = replace(self, prior=prior)
        vars(other).update(sample=self.sample, variance=self.variance)
        return other

    def __getstate__(self) -> dict[str, object]:
        """Omit the sample when a scorer is pickled for a worker."""
        return {key: value for key, value in vars(self).items() if key not in ("sample", "draw_sample")}

    @cached_property
    def group_slices(self) -> list[slice]:
        """The components of each group."""
        return get_group_slices(self.groups)

    @cached_property
    def _group_sizes(self) -> Array:
        return np.array([group.size for group in self.groups])

    def sum_by_group(self, components: Array) -> Array:
        """Return the (..., groups) sums over each group's components.

        Args:
            components: a (..., dims) array.

        >>> TrainingExamples.from_query(np.zeros(2), np.eye(2)).space.sum_by_group(np.array([1, 2])).tolist()
        [3]
        """
        return np.add.reduceat(components, [columns.start for columns in self.group_slices], axis=-1)

    def expand_to_components(self, weights: Array) -> Array:
        """Return a (..., dims) array that repeats each group's value for its components.

        Args:
            weights: a (..., groups) array.

        >>> space = TrainingExamples.from_query(np.zeros(2), np.eye(2)).space
        >>> space.expand_to_components(np.array([3])).tolist()
        [3, 3]
        """
        return weights.repeat(self._group_sizes, axis=-1)


@dataclass(frozen=True)
class TrainingExamples:
    """The features of the query images, then those of the marked images' matched regions.

    >>> examples = TrainingExamples.from_query(np.zeros(2), np.eye(2))
    >>> len(examples.relevant), len(examples.marked)
    (1, 0)
    """

    space: FeatureSpace
    """The feature space."""
    features: Array
    """An (examples, slots, dims) array."""
    grades: Array
    """(examples,) relevance: 1 for a query, in (0, 1] for a relevant mark, and -1 for an irrelevant one."""
    query_count: int = 1
    """The number of leading examples that belong to the query."""

    @classmethod
    def from_query(cls, query: Array, collection: Array) -> TrainingExamples:
        """Return the examples of a query without marks, with one slot and one group.

        Args:
            query: a (dims,) vector.
            collection: the (n, dims) vectors that it will be compared with.

        >>> TrainingExamples.from_query(np.zeros(2), np.eye(2)).features.shape
        (1, 1, 2)
        """
        space = FeatureSpace((FeatureGroup("all", len(query)),), np.ones((1, 1)), lambda: collection[:, None])
        return cls(space, query[None, None], np.ones(1))

    @property
    def relevant(self) -> TrainingExamples:
        """The examples with a positive grade, including the query."""
        return self if self.query_count == len(self) else self.select(self.grades > 0)

    @property
    def irrelevant(self) -> TrainingExamples:
        """The examples with a negative grade."""
        return self.select(self.grades < 0)

    @property
    def query(self) -> TrainingExamples:
        """The examples that belong to the query."""
        return self.select(np.arange(len(self)) < self.query_count)

    @property
    def marked(self) -> TrainingExamples:
        """The examples that do not belong to the query."""
        return self.select(np.arange(len(self)) >= self.query_count)

    def mean(self, values: Array | None = None) -> Array:
        """Return the mean over the examples, weighted by their absolute grades.

        Args:
            values: an (examples, ...) array; by default, `features`.

        >>> TrainingExamples.from_query(np.ones(2), np.eye(2)).mean().tolist()
        [[1.0, 1.0]]
        """
        values = self.features if values is None else values
        if len(self.grades) == 1:
            return np.asarray(values[0])
        return np.asarray(np.average(values, axis=0, weights=np.abs(self.grades)))

    def subsample(self, count: int) -> TrainingExamples:
        """Return an evenly spaced sample with equal quotas for query, relevant and irrelevant examples.

        Args:
            count: the maximum number of examples.

        >>> len(TrainingExamples.from_query(np.zeros(2), np.eye(2)).subsample(100))
        1
        """
        if len(self) <= count:
            return self
        is_marked, mask = np.arange(len(self)) >= self.query_count, np.zeros(len(self), bool)
        strata = [~is_marked, is_marked & (self.grades > 0), is_marked & (self.grades < 0)]
        for stratum_index, indices in enumerate(sorted(map(np.flatnonzero, strata), key=len)):
            quota = min(len(indices), (count - int(mask.sum())) // (len(strata) - stratum_index))
            mask[indices[np.linspace(0, len(indices) - 1, quota).round().astype(np.intp)]] = True
        return self.select(mask)

    def select(self, mask: Array) -> TrainingExamples:
        """Return a subset of the examples.

        Args:
            mask: an (examples,) boolean array.

        >>> len(TrainingExamples.from_query(np.zeros(2), np.eye(2)).select(np.array([False])))
        0
        """
        return TrainingExamples(
            self.space, self.features[mask], self.grades[mask], int(mask[: self.query_count].sum())
        )

    def __len__(self) -> int:
        return len(self.grades)
