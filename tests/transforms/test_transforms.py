"""The effect of each basic transform, and their behaviour on degenerate samples."""

import numpy as np
import pytest

from cbirfw.core.arrays import Array, FeatureGroup, Features, get_group_slices
from cbirfw.transforms import Balance, Join, Pca, Smooth, Transform, Unit, Whiten

GROUPS = (FeatureGroup("colour", 6), FeatureGroup("texture", 4))


def make_features(values: Array) -> Features:
    return Features(values.astype(np.float32), ("top", "bottom")[: values.shape[1]], GROUPS)


def draw_normal(image_count: int, region_count: int = 1) -> Array:
    return np.random.default_rng(0).standard_normal((image_count, region_count, 10))


def fit_transform(transform: Transform, sample: Features) -> Features:
    return transform.apply(sample, transform.fit(sample))


@pytest.mark.parametrize("transform", [Balance(), Join(), Pca(dims=4), Smooth(), Unit(), Whiten()], ids=str)
@pytest.mark.parametrize(
    "values", [draw_normal(1), draw_normal(2, 2), draw_normal(50), np.zeros((50, 2, 10))], ids=np.shape
)
def test_transform_output_is_finite_and_independent_of_batch(transform: Transform, values: Array) -> None:
    state, others = transform.fit(make_features(values)), draw_normal(7, values.shape[1]) + 1
    batch_output = transform.apply(make_features(others), state)
    assert batch_output.values.dtype == np.float32 and np.isfinite(batch_output.values).all()
    assert batch_output.values.shape[1:] == (
        len(batch_output.regions),
        sum(group.size for group in batch_output.groups),
    )
    assert transform.apply(make_features(others[3:4]), state).values == pytest.approx(
        batch_output.values[3:4], abs=1e-4
    )


def test_join_creates_group_for_each_region_and_feature() -> None:
    joined = fit_transform(Join(), sample := make_features(draw_normal(3, 2)))
    assert joined.groups[2] == FeatureGroup("colour", 6, "bottom")
    assert np.array_equal(joined.values[:, 0, get_group_slices(joined.groups)[2]], sample.values[:, 1, :6])


def test_balance_gives_each_group_its_share() -> None:
    joined = fit_transform(Join(), make_features(draw_normal(500, 2) * np.arange(1, 11)))
    balanced = fit_transform(Balance(shares={"top": 2, "texture": 3}), joined)
    variances = [
        balanced.values[:, 0, columns].var(axis=0).sum() for columns in get_group_slices(balanced.groups)
    ]
    assert variances == pytest.approx([2, 6, 1, 3], rel=0.01)


def test_balance_does_not_amplify_near_constant_group() -> None:
    values = draw_normal(500) * ([1] * 6 + [1e-4] * 4) + 1
    assert fit_transform(Balance(), make_features(values)).values[..., 6:].std() < 0.01


def test_pca_allocates_components_by_variance_without_mixing_groups() -> None:
    sample = make_features(draw_normal(500) * ([9] * 6 + [1] * 4))
    state = Pca(dims=5).fit(sample)
    reduced = Pca(dims=5).apply(sample, state)
    assert reduced.groups == (FeatureGroup("colour", 4), FeatureGroup("texture", 1))
    retextured = Pca(dims=5).apply(make_features(sample.values + ([0] * 6 + [1] * 4)), state)
    assert np.array_equal(retextured.values[..., :4], reduced.values[..., :4])


def test_pca_fitted_on_one_image_distinguishes_other_images() -> None:
    state = Pca(dims=4).fit(make_features(np.eye(10)[:1, None]))
    reduced = Pca(dims=4).apply(make_features(np.eye(10)[:, None]), state).values[:, 0]
    assert len(np.unique(reduced.round(2), axis=0)) == 10


def test_whiten_at_full_strength_decorrelates() -> None:
    values = draw_normal(8000)
    values[..., 1] += values[..., 0]
    assert np.corrcoef(
        fit_transform(Whiten(strength=1), make_features(values)).values[:, 0].T
    ) == pytest.approx(np.eye(10), abs=0.02)


def test_whiten_within_images_emphasises_component_shared_by_regions() -> None:
    values = draw_normal(2000, 2)
    values[:, 1, 0] = values[:, 0, 0]
    deviations = fit_transform(Whiten(within_images=True), make_features(values)).values.std(axis=(0, 1))
    assert deviations[0] > 2 * deviations[1:].max()


def test_unit_normalises_vectors() -> None:
    assert np.linalg.norm(
        fit_transform(Unit(), make_features(draw_normal(5, 2))).values, axis=-1
    ) == pytest.approx(1)


def test_smooth_reduces_cluster_variance() -> None:
    clusters = fit_transform(
        Unit(), make_features(np.repeat(5 * np.eye(10)[:4, None], 100, axis=0) + draw_normal(400))
    )
    before, after = (
        features.values[:100].var(axis=0).sum() for features in (clusters, fit_transform(Smooth(), clusters))
    )
    assert after < 0.8 * before


def test_smooth_does_not_change_tiny_collection() -> None:
    sample = fit_transform(Unit(), make_features(draw_normal(5)))
    assert np.array_equal(fit_transform(Smooth(), sample).values, sample.values)
