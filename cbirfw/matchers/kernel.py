"""Relevance feedback by kernel ridge regression, with learnt weights for feature groups and regions."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
from pydantic import Field

from cbirfw.core.arrays import Array
from cbirfw.matchers.base import Matcher
from cbirfw.matchers.examples import FeatureSpace, TrainingExamples
from cbirfw.matchers.regression import (
    Float32KernelScorer,
    KernelRidge,
    compute_loo_gradient,
    compute_loo_log_likelihood,
)
from cbirfw.matchers.scorer import Quadratic, Scorer

MAX_TRAINING_EXAMPLES = 2000
"""Larger training sets are subsampled: memory is quadratic in their size, and time is cubic."""
_STEP_COUNT, _STEP_SIZE, _MAX_STEP = 3, 2.0, 0.5  # Gradient ascent on the log weights.
_MAX_GRADIENT_EXAMPLES = 300  # The cost of a gradient is cubic in this.
_MAX_INNER_PRODUCTS = 2**23  # Example pairs x groups. With hundreds of groups, this is the tighter limit.
_LINE_SEARCH_STEPS = np.geomspace(1, 0.02, 24)  # Fractions of the step to a tangent form's minimum.
_MIN_CLUSTER_SIMILARITY = 0.2  # At the default `gamma`, unrelated images have exp(-2) = 0.14.
_MAX_CLUSTERS = 32  # Each cluster costs one scan.

_SWING_FRACTION = 0.95  # The fraction of the weight that a single-feature model moves to its feature.
_SWING_GAMMA_FACTOR = 3  # That model's factor on `gamma`.
_MAX_SELECTION_EXAMPLES = 150
_SELECTION_RIDGE = 0.3  # It is high, so that no model is selected for fitting a few outliers.


class Kernel(Matcher):
    """Kernel ridge regression on the marks, with a learnt weight for each feature group and region.

    The prior relevance of an image is linear in its distance from the query. An RBF regression fits the
    residuals: to each example's grade, or to 0 if it is irrelevant. The bandwidth is relative to the
    collection's variance, so the features' overall scale does not matter. The weights take a few gradient
    steps on the leave-one-out likelihood.

    With one example, the distance is the weighted sum of squared differences.

    >>> method = Method.parse("classic | kernel(ridge=0.5)")
    """

    gamma: float = Field(default=2.0, gt=0, le=100)
    """The RBF kernel coefficient: the kernel is exp(-gamma) at the mean distance between images."""
    ridge: float = Field(default=0.1, ge=1e-3, le=100)
    """The regularisation strength; raise it if many marks may be wrong."""
    learning_rate: float = Field(default=1.0, ge=0, le=10)
    """The relative size of the gradient steps on feature and region weights; 0 keeps the weights fixed."""
    query_weight: float = Field(default=0.02, gt=0, le=10)
    """The prior relevance that an image gains by being one standard deviation nearer to the query."""

    def fit(self, examples: TrainingExamples) -> Scorer:
        space, examples = examples.space, examples.subsample(MAX_TRAINING_EXAMPLES)
        ssd = Quadratic(space, examples.query.mean(), space.prior)
        if len(examples) == 1 or not space.compute_expected_distances(space.prior).any():
            return ssd
        # Standardised, because a text is almost equally far from every image.
        sample_distances = ssd(space.sample).astype(np.float64)
        query_scale = self.query_weight / (sample_distances.std() or sample_distances.mean())
        prior_relevance = np.minimum(query_scale * (sample_distances.mean() - ssd(examples.features)), 1)
        targets = np.maximum(examples.grades, 0) - prior_relevance
        origin = examples.relevant.mean().astype(np.float64)
        metric = _KernelMetric(space, origin, self._learn_weights(examples, origin, targets), self.gamma)
        regression = KernelRidge(metric(examples.features), targets, self.ridge)
        query_scorer = Quadratic(space, ssd.point, query_scale * space.prior)
        return _KernelScorer(examples, query_scorer, metric, regression)

    def _learn_weights(self, examples: TrainingExamples, origin: Array, targets: Array) -> Array:
        """Return (slots, groups) weights by gradient ascent in log space, at a constant mean distance."""
        space, weights = examples.space, examples.space.prior
        if not self.learning_rate or np.count_nonzero(space.compute_expected_distances(weights)) == 1:
            return weights
        total = space.compute_expected_distances(weights).sum()
        limit = min(_MAX_GRADIENT_EXAMPLES, math.isqrt(_MAX_INNER_PRODUCTS // np.count_nonzero(weights)))
        indices = np.linspace(0, len(targets) - 1, min(len(targets), limit)).round().astype(np.intp)
        is_active, gradient = weights > 0, 0 * weights
        products = compute_group_products(space, examples.features[indices] - origin, is_active)
        for _ in range(_STEP_COUNT):
            factors = weights[is_active] * (self.gamma / total)
            gradient[is_active] = compute_loo_gradient(products, factors, targets[indices], self.ridge)
            # Divided by each group's fraction of the distance, so that a small group can grow as fast as any.
            fractions = space.compute_expected_distances(weights) / total
            projected = gradient - gradient.sum() * fractions
            relative_gradient = np.divide(projected, fractions, out=0 * fractions, where=fractions > 0)
            steps = self.learning_rate * _STEP_SIZE * relative_gradient
            steps /= np.count_nonzero(fractions) * np.sqrt(len(indices))
            weights = weights * np.exp(steps.clip(-_MAX_STEP, _MAX_STEP))
            weights *= total / space.compute_expected_distances(weights).sum()
        return weights


def compute_group_products(space: FeatureSpace, features: Array, is_active: Array) -> Array:
    """Return (groups, n, n) Gram matrices of (n, slots, dims) `features`, for each active slot and group."""
    groups = np.argwhere(is_active).tolist()
    # In float32, one outlier would cause catastrophic cancellation.
    products = np.empty((len(groups), len(features), len(features)))
    for group_products, (slot, group) in zip(products, groups, strict=True):
        points = features[:, slot, space.group_slices[group]]
        np.matmul(points, points.T, out=group_products)
    return products


def _cluster_examples(similarities: Array) -> Array:
    """Return a cluster label for each example, given their (n, n) kernel matrix.

    Farthest-first traversal (Gonzalez 1985) from the medoid: the example least similar to all seeds becomes
    a seed, until each has `_MIN_CLUSTER_SIMILARITY` to one or there are `_MAX_CLUSTERS` seeds.
    """
    seeds = [int(similarities.sum(axis=1).argmax())]
    while len(seeds) < _MAX_CLUSTERS:
        nearest = similarities[seeds].max(axis=0)
        if nearest.min() >= _MIN_CLUSTER_SIMILARITY:
            break
        seeds.append(int(nearest.argmin()))
    return np.asarray(similarities[seeds].argmax(axis=0))


class _KernelMetric:
    """The map from (n, slots, dims) features to the regression's (n, slots x dims) input points."""

    def __init__(self, space: FeatureSpace, origin: Array, weights: Array, gamma: float) -> None:
        self.origin, self.weights = origin, weights
        self.distance_scale = gamma / space.compute_expected_distances(weights).sum()
        self.scales = np.sqrt(space.expand_to_components(self.distance_scale * weights))

    def __call__(self, features: Array) -> Array:
        points = features.astype(np.float64)
        points -= self.origin
        points *= self.scales
        return np.asarray(points.reshape(len(points), self.scales.size))


class _KernelScorer(Scorer):
    """The upper bound on relevance minus its prediction, plus a small multiple of the query distance."""

    def __init__(
        self,
        examples: TrainingExamples,
        query_scorer: Quadratic,
        metric: _KernelMetric,
        regression: KernelRidge,
    ) -> None:
        self.weights = metric.weights
        self._query_scorer, self._metric, self._regression = query_scorer, metric, regression
        self._examples = examples
        self.approximation = Float32KernelScorer(regression, metric.origin, metric.scales, query_scorer)

    def __call__(self, features: Array) -> Array:
        deficit = self._regression.max_prediction - self._regression(self._metric(features))
        return np.asarray(np.maximum(deficit, 0) + self._query_scorer(features))

    @cached_property
    def candidate_scorers(self) -> Sequence[Quadratic]:
        """The tangent form for all relevant examples, then one for each cluster if there are several.

        The score has a local minimum near each cluster, and may have another between them.
        """
        regression, (relevant,) = self._regression, (self._examples.grades > 0).nonzero()
        features = self._examples.features[relevant]
        similarities = regression.compute_kernel(regression.training_points[relevant])
        labels = _cluster_examples(similarities[:, relevant])
        masks = [labels >= 0, *(labels == label for label in np.unique(labels) if labels.any())]
        return [self._fit_tangent_form(features[mask], similarities[mask]) for mask in masks]

    def _fit_tangent_form(self, features: Array, similarities: Array) -> Quadratic:
        """Return the quadratic approximation of the score around the mean of some relevant examples.

        `features` is (n, slots, dims), and `similarities` holds their (n, examples) kernel values. Near them,
        each example's RBF term is approximately quadratic, and the sum of those terms is one quadratic form.
        """
        examples, query_scorer, metric = self._examples, self._query_scorer, self._metric
        space = examples.space
        centre = features.mean(axis=0)
        coefficients = self._regression.dual_coefficients * similarities.mean(axis=0)
        kernel_weights = metric.distance_scale * metric.weights
        weighted_offset = np.tensordot(coefficients, examples.features - centre, 1)
        descent_direction = space.expand_to_components(kernel_weights) * weighted_offset
        descent_direction += query_scorer.scales * (query_scorer.point - centre)
        weights = max(coefficients.sum(), 0) * kernel_weights + query_scorer.weights
        curvature = space.expand_to_components(weights)
        newton_step = descent_direction / np.where(curvature > 0, curvature, 1)
        # If the examples are close together, the form's minimum overshoots the score's, so do a line search.
        trial_points = centre + np.multiply.outer(_LINE_SEARCH_STEPS, newton_step)
        return Quadratic(space, trial_points[self(trial_points.astype(np.float32)).argmin()], weights)


class Swing(Kernel):
    """`kernel` with Bayesian model averaging, so that one feature group can get nearly all the weight.

    The models are the prior weights and, for each feature, weights that are concentrated on it. They are
    averaged by their leave-one-out likelihoods, and `kernel` starts from the result. A weight of 0 stays 0.

    >>> method = Method.parse("whole | classic | balance | swing(readiness=0.05)")
    """

    ridge: float = Field(default=0.05, ge=1e-3, le=100)
    """The regularisation strength; raise it if many marks may be wrong."""
    learning_rate: float = Field(default=0.0, ge=0, le=10)
    """As for `kernel`. It is 0 by default because gradient steps add noise when there are few features."""
    readiness: float = Field(default=0.01, ge=0, lt=1)
    """The prior probability that one feature alone determines relevance; 0 keeps the given weights."""

    def fit(self, examples: TrainingExamples) -> Scorer:
        space = examples.space
        if len(examples) == 1 or not self.readiness or len(priors := _split_prior_by_feature(space)) < 2:
            return super().fit(examples)
        expected_distances = np.array([space.compute_expected_distances(weights).sum() for weights in priors])
        prior_fractions = expected_distances / expected_distances.sum()
        subset = examples.subsample(_MAX_SELECTION_EXAMPLES)
        fractions = self._average_models(subset, priors / expected_distances[:, None, None], prior_fractions)
        weights = np.tensordot(fractions / fractions.sum() / prior_fractions, priors, 1)
        matcher = self.model_copy(update={"gamma": self.gamma * fractions.sum()})
        return Kernel.fit(matcher, replace(examples, space=space.with_prior(weights)))

    def _average_models(self, examples: TrainingExamples, priors: Array, prior_fractions: Array) -> Array:
        """Return each feature's posterior mean fraction of the distance. A sum above 1 increases `gamma`."""
        concentrated = prior_fractions + _SWING_FRACTION * (np.eye(len(priors)) - prior_fractions)
        models = np.vstack([prior_fractions, _SWING_GAMMA_FACTOR * concentrated])
        space, points = examples.space, examples.features.astype(np.float64)
        products = [
            np.tensordot(prior[prior > 0], compute_group_products(space, points, prior > 0), 1)
            for prior in priors
        ]
        log_posterior = compute_loo_log_likelihood(
            np.array(products), self.gamma * models, examples.grades.clip(0), _SELECTION_RIDGE
        )
        log_posterior[1:] += np.log(self.readiness / (1 - self.readiness) / len(prior_fractions))
        return np.asarray(np.average(models, axis=0, weights=np.exp(log_posterior - log_posterior.max())))


def _split_prior_by_feature(space: FeatureSpace) -> Array:
    """Return (features, slots, groups): `space.prior` masked to each feature that has any variance."""
    names = np.array([group.feature for group in space.groups])
    feature_priors = [space.prior * (names == name) for name in dict.fromkeys(names)]
    return np.array([prior for prior in feature_priors if space.compute_expected_distances(prior).any()])
