"""Invariants of the matchers' distances."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.spatial.distance import cdist

from cbirfw.core.arrays import FeatureGroup
from cbirfw.matchers import SSD, FeatureSpace, Kernel, Mahalanobis, Rocchio, TrainingExamples

GROUPS, SLOTS, DIMS = (FeatureGroup("a", 2), FeatureGroup("b", 4)), 3, 6
MATCHERS = [SSD(), Mahalanobis(), Rocchio(), Kernel()]
weights = arrays(np.float64, (SLOTS, len(GROUPS)), elements=st.floats(0, 10))


def make_array_strategy(shape, limit=1000):
    """Return a strategy for float32 arrays of multiples of 1/8 up to `limit` / 8. Their sums are exact."""
    integers = arrays(np.int16, shape, elements=st.integers(-limit, limit), fill=st.nothing())
    return integers.map(lambda values: values.astype(np.float32) / 8)


def add_axis_points(rows):
    """Append one point on each axis and the origin, so that every block's covariance has full rank."""
    return np.concatenate([rows, 50 * np.eye(DIMS + 1, DIMS, dtype=np.float32)[:, None].repeat(SLOTS, 1)])


samples = make_array_strategy((6, SLOTS, DIMS))
full_rank_samples = samples.map(add_axis_points)


def assert_root_is_pseudometric(table):
    """Check identity, non-negativity, symmetry and the triangle inequality of (n, n) squared distances."""
    assert not table.diagonal().any()
    assert (table >= 0).all()
    assert table == pytest.approx(table.T, rel=1e-5)
    roots = np.sqrt(table)
    assert (roots[:, None] <= (roots[:, :, None] + roots) * (1 + 1e-5)).all()


def fit_matcher(matcher, sample, examples, grades=None, prior=None):
    space = FeatureSpace(GROUPS, np.ones((SLOTS, 2)) if prior is None else prior, lambda: sample)
    return matcher.fit(
        TrainingExamples(space, examples, np.ones(len(examples)) if grades is None else grades)
    )


@pytest.mark.parametrize("matcher", MATCHERS, ids=str)
@given(samples, weights)
def test_root_of_single_query_distance_is_pseudometric(matcher, sample, prior):
    prior = prior.round(3)  # Float32 would underflow.
    assert_root_is_pseudometric(
        np.array([fit_matcher(matcher, sample, row[None], prior=prior)(sample) for row in sample])
    )


@pytest.mark.parametrize("matcher", [SSD(), Mahalanobis(), Rocchio()], ids=str)
@given(samples, st.integers(2, 6))
def test_root_of_learnt_quadratic_form_is_pseudometric(matcher, sample, example_count):
    """The RBF score of `Kernel` with marks is no quadratic form, and has no such property."""
    scorer, table = fit_matcher(matcher, sample, sample[:example_count]), []
    for scorer.point in sample:
        table.append(scorer(sample))
    assert_root_is_pseudometric(np.array(table))


def test_squared_distance_violates_triangle_inequality():
    sample = np.arange(3, dtype=np.float32)[:, None, None] * np.ones((SLOTS, DIMS), np.float32)
    from_first, from_middle = (fit_matcher(SSD(), sample, sample[[row]])(sample) for row in (0, 1))
    assert from_first[2] == 2 * (from_first[1] + from_middle[2]) > 0


@given(samples, weights, weights, st.floats(0, 10))
def test_ssd_is_linear_in_the_weights(sample, a, b, factor):
    first, second, both = (
        fit_matcher(SSD(), sample, sample[:1], prior=w)(sample) for w in (a, b, a + factor * b)
    )
    assert both == pytest.approx(first + factor * second, rel=1e-4, abs=1e-6)


@given(
    full_rank_samples,
    st.integers(1, 9),
    arrays(np.int8, (SLOTS, DIMS), elements=st.integers(-20, 20).filter(bool)),
    make_array_strategy((SLOTS, DIMS)),
)
def test_mahalanobis_is_invariant_under_scaling_and_shifting_components(sample, example_count, scales, shift):
    expected, actual = (
        fit_matcher(Mahalanobis(), values, values[:example_count])(values)
        for values in (sample, sample * scales + shift)
    )
    assert actual == pytest.approx(expected, rel=1e-3, abs=1e-5)


@given(full_rank_samples, make_array_strategy((2, DIMS, DIMS), limit=8))
def test_unshrunk_mahalanobis_is_invariant_under_linear_maps_up_to_a_factor(sample, entries):
    """Shrinkage towards the identity depends on the axes, and scaling to determinant 1 gives the factor."""
    lower, upper = np.tril(entries[0], -1) + np.eye(DIMS), np.triu(entries[1], 1) + np.eye(DIMS)
    points = sample[:, 0].astype(np.float64)
    precision = np.linalg.inv(np.cov(points.T))
    expected = cdist(points.mean(axis=0, keepdims=True), points, "mahalanobis", VI=precision)[0] ** 2
    for values in points[:, None], (points @ lower @ upper)[:, None]:  # The LU product is invertible.
        space = FeatureSpace((FeatureGroup("all", DIMS),), np.ones((1, 1)), values.copy)
        examples = TrainingExamples(space, values, np.ones(len(values)))
        actual = Mahalanobis(shrinkage=1e-12).fit(examples)(values)
        assert actual / actual.sum() == pytest.approx(expected / expected.sum(), abs=1e-4)


@given(full_rank_samples)
def test_mahalanobis_with_one_example_is_standardised_ssd(sample):
    standard = sample / sample.std(axis=0)
    expected = np.square(standard - standard[0]).sum(axis=(1, 2)) / (SLOTS * len(GROUPS))
    assert fit_matcher(Mahalanobis(), sample, sample[:1])(sample) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("matcher", MATCHERS, ids=str)
@given(samples, samples, st.lists(st.sampled_from([1, 0.3, -1]), max_size=6), st.booleans(), st.booleans())
def test_distances_are_finite_for_duplicate_or_zero_examples(
    matcher, sample, others, grades, has_zero_examples, has_zero_collection
):
    sample = sample * (not has_zero_collection)
    examples = sample[[0] * (1 + len(grades))] * (not has_zero_examples)
    scorer = fit_matcher(matcher, sample, examples, np.array([1, *grades]))
    distances = scorer(others)
    assert np.isfinite(distances).all() and (distances >= 0).all()
    assert np.isfinite(scorer.weights).all() and scorer.weights.any()


@pytest.mark.parametrize("matcher", [SSD(), Mahalanobis(), Rocchio()], ids=str)
@given(samples, st.integers(1, 6))
def test_contributions_sum_to_distance(matcher, sample, count):
    scorer = fit_matcher(matcher, sample, sample[:count])
    assert scorer.compute_contributions(sample).sum(axis=(1, 2)) == pytest.approx(scorer(sample), rel=1e-4)


@pytest.mark.parametrize("matcher", [SSD(), Mahalanobis()], ids=str)
@given(full_rank_samples)
def test_constant_region_gets_zero_weight(matcher, sample):
    sample[:, 0] = 0.7
    learnt_weights = fit_matcher(matcher, sample, sample[:4]).weights
    assert not learnt_weights[0].any() and learnt_weights[1:].all()


def test_rocchio_moves_query_towards_relevant_and_away_from_irrelevant():
    examples = np.array([0, 4, 8, -10], np.float32)[:, None, None] * np.ones((SLOTS, DIMS), np.float32)
    scorer = fit_matcher(Rocchio(beta=0.5, gamma=0.25), examples, examples, np.array([1, 1, 1, -1]))
    assert scorer.point == pytest.approx((0 + 0.5 * 6 + 0.25 * 10) / 1.25)
