"""The base class of matchers."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, ClassVar, Literal

import numpy as np

from cbirfw.core.arrays import Array
from cbirfw.core.parts import Part
from cbirfw.errors import InputError
from cbirfw.matchers.examples import FeatureSpace, TrainingExamples
from cbirfw.matchers.scorer import Quadratic, Scorer


class Matcher(Part):
    """The base class of matchers. A subclass implements `distances`, or `fit` to learn from marks.

    >>> class Manhattan(Matcher):
    ...     def distances(self, query, features):
    ...         return np.abs(features - query).sum(axis=1)
    >>> method = Method.parse("grid(2) | histogram | manhattan")
    """

    kind: ClassVar[str] = "matcher"
    """The kind under which subclasses are registered."""

    roi: Literal["region", "overlap"] = "region"
    """What a box is compared with: one stored region, or all blocks under it, weighted by overlap."""

    @classmethod
    def __pydantic_init_subclass__(cls, **options: Any) -> None:
        fit_class = cls.get_defining_class("fit")
        if (
            cls.inherits_from_built_in("fit")
            and not cls.inherits_from_built_in("distances")
            and fit_class is not Matcher
            and not issubclass(fit_class, EuclideanMatcher)
        ):
            raise InputError(
                f"{cls.__name__} overrides distances, but {fit_class.__name__}.fit learns its own metric and "
                "never calls it; override fit too, or subclass Matcher, SSD or Rocchio"
            )
        super().__pydantic_init_subclass__(**options)

    def distances(self, query: Array, features: Array) -> Array:
        """Return (n,) distances for one region; lower is nearer.

        Args:
            query: the query's (dims,) vector.
            features: the (n, dims) vectors to compare it with.

        >>> SSD().distances(np.zeros(2), np.array([[3, 4]])).tolist()
        [25.0]
        """
        if type(self).fit is Matcher.fit:
            raise InputError(f"{self.name} must define distances(query, features) or fit(examples)")
        return self.fit(TrainingExamples.from_query(query, features))(features[:, None])

    def fit(self, examples: TrainingExamples) -> Scorer:
        """Return the scorer for a query and its marks.

        The default adds `distances` over the regions, measured from the mean of the relevant examples.

        Args:
            examples: the query's features, and those of the marked images.

        >>> scorer = SSD().fit(TrainingExamples.from_query(np.zeros(2), np.eye(2)))
        >>> scorer(np.float32([[[3, 4]]])).tolist()
        [25.0]
        """
        return _ChoquetScorer(self, examples.space, examples.relevant.mean(), examples.space.prior)

    def fit_scorer(self, examples: TrainingExamples) -> Scorer:
        """Return the validated result of `fit`.

        :meta private:
        """
        scorer = self.fit(examples)
        if (
            not isinstance(scorer, Scorer)
            or np.shape(getattr(scorer, "weights", 0)) != examples.space.prior.shape
        ):
            raise InputError("fit must return a Scorer with (slots, groups) weights, such as a Quadratic")
        return scorer


class EuclideanMatcher(Matcher):
    """A matcher whose `fit` learns a query point and weights for the squared Euclidean distance.

    A subclass that overrides `distances` gets the same point and weights with its own distance.
    """

    name: ClassVar[str] = "_euclidean_matcher"  # The underscore keeps it out of the registry.

    def distances(self, query: Array, features: Array) -> Array:
        return np.asarray(np.square(np.subtract(features, query, dtype=np.float32)).sum(axis=1))

    def create_scorer(self, space: FeatureSpace, point: Array, weights: Array) -> Scorer:
        """Return the scorer of `distances` from the (slots, dims) `point`, with (slots, groups) `weights`."""
        if type(self).distances is EuclideanMatcher.distances:
            return Quadratic(space, point, weights)
        return _ChoquetScorer(self, space, point, weights)


class _ChoquetScorer(Scorer):
    """A matcher's `distances` from a query point, weighted by the Choquet integral and summed over slots.

    A distance such as the cosine is not a sum over feature groups, so it cannot be weighted term by term.
    Instead, it is computed on all groups and multiplied by the smallest weight; then without the groups of
    that weight, and multiplied by the increment to the next weight; and so on. Equal weights give the plain
    distance, an additive distance gives the weighted sum, and the result is continuous in the weights.
    """

    def __init__(self, matcher: Matcher, space: FeatureSpace, point: Array, weights: Array) -> None:
        self.weights = weights
        self._matcher, self._space = matcher, space
        self._query = point.astype(np.float32)
        self._query.flags.writeable = False
        self._layers = [list(self._iter_layers(weights)) for weights in self.weights]

    def __call__(self, features: Array) -> Array:
        return np.asarray(self._compute_slot_distances(features).sum(axis=0))

    def compute_contributions(self, features: Array) -> Array:
        """Divide each slot's distance among its groups, in proportion to their own weighted distances."""
        group_distances = np.zeros((len(features), *self.weights.shape))
        with np.errstate(all="ignore"):
            for slot, group in np.argwhere(self.weights):
                group_distances[:, slot, group] = self._compute_distances(
                    features, slot, self._space.group_slices[group]
                )
        group_distances = np.abs(np.nan_to_num(group_distances, posinf=0, neginf=0)) * self.weights
        totals = group_distances.sum(axis=-1, keepdims=True)
        return np.asarray(
            self._compute_slot_distances(features).T[..., None]
            * group_distances
            / np.where(totals > 0, totals, 1)
        )

    def _iter_layers(self, weights: Array) -> Iterator[tuple[float, slice | Array]]:
        """Yield each increment between distinct (groups,) `weights`, and the components that reach it."""
        for previous_level, level in pairwise(np.unique([0, *weights])):
            is_included = self._space.expand_to_components(weights >= level)
            yield level - previous_level, slice(None) if is_included.all() else np.flatnonzero(is_included)

    def _compute_slot_distances(self, features: Array) -> Array:
        sums = np.zeros((len(self._layers), len(features)))
        for slot, layers in enumerate(self._layers):
            for increment, components in layers:
                sums[slot] += increment * self._compute_distances(features, slot, components)
        return sums

    def _compute_distances(self, features: Array, slot: int, components: slice | Array) -> Array:
        query, vectors = self._query[slot, components], features[:, slot][:, components]
        distances = np.asarray(self._matcher.distances(query, vectors))
        if distances.shape != (len(features),):
            raise InputError(f"{self._matcher.name}.distances must return (n,), not {distances.shape}")
        return distances
