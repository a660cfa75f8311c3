"""Transforms that act on each feature group, and `apply_to_direction`."""

from dataclasses import replace

import numpy as np
import pytest

from cbirfw.core.arrays import FeatureGroup, Features
from cbirfw.errors import InputError
from cbirfw.testing import check
from cbirfw.transforms import Blend, Pca, Rename, Smooth, SmoothFeatures, Standardise, Whiten

GROUPS = (FeatureGroup("network", 4), FeatureGroup("colour", 3), FeatureGroup("layout", 2))
SCALES = np.repeat([1, 1000, 0.01], [group.size for group in GROUPS])
SAMPLE = Features(
    (np.random.default_rng(0).random((200, 5, 9)) * SCALES).astype("f4"), tuple("abcde"), GROUPS
)
BLEND = Blend({"network": 6, "colour": 3}, whitened=["colour"], literal=["layout"])


def compute_group_energies(features):
    return np.add.reduceat(np.square(features.values), [0, 4, 7], axis=-1)


def fit_transform(transform, features=SAMPLE):
    return transform.apply(features, transform.fit(features))


@pytest.mark.parametrize(
    "transform",
    [Blend(whitened=["first"], literal=["second"]), Rename({"first": "second"}), SmoothFeatures(1)],
    ids=str,
)
def test_group_transforms_pass_check(transform):
    check(transform)


def test_blend_gives_each_group_its_share():
    blended = compute_group_energies(fit_transform(BLEND))
    np.testing.assert_allclose(blended[..., :2] - [0.6, 0.3], 0, atol=1e-5)
    assert blended[..., 2].mean() == pytest.approx(0.1, abs=1e-4) and blended[..., 2].std() > 0.03


def test_smooth_features_preserves_group_norms_and_spared_groups():
    before = fit_transform(BLEND)
    after = fit_transform(SmoothFeatures(spared=["layout"]), before)
    np.testing.assert_allclose(compute_group_energies(after), compute_group_energies(before), atol=1e-5)
    assert np.array_equal(after.values[..., 7:], before.values[..., 7:])
    assert np.abs(after.values - before.values)[..., :7].mean() > 0.01


def test_rename_merges_only_adjacent_groups():
    assert fit_transform(Rename({"layout": "colour"})).groups == (
        FeatureGroup("network", 4),
        FeatureGroup("colour", 5),
    )
    with pytest.raises(InputError, match="must be adjacent"):
        fit_transform(Rename({"layout": "network"}))


@pytest.mark.parametrize(
    "transform",
    [Rename({"hue": "a"}), Blend({"hue": 1}), Blend(literal=["hue"]), SmoothFeatures(spared=["hue"])],
)
def test_group_transforms_reject_unknown_feature_name(transform):
    with pytest.raises(InputError, match="no feature 'hue', only network, colour, layout"):
        transform.fit(SAMPLE)


@pytest.mark.parametrize("transform", [Pca(6), Whiten(), Standardise()], ids=str)
def test_apply_to_direction_preserves_difference_of_two_vectors(transform):
    fitted, difference = transform.fit(SAMPLE), replace(SAMPLE, values=SAMPLE.values[1:2] - SAMPLE.values[:1])
    first, second = transform.apply(SAMPLE, fitted).values[:2]
    np.testing.assert_allclose(
        transform.apply_to_direction(difference, fitted).values[0], second - first, atol=1e-2
    )


@pytest.mark.parametrize("transform", [BLEND, Pca(6), Smooth(), SmoothFeatures()], ids=str)
def test_apply_to_direction_keeps_zero_groups_zero(transform):
    text_features = replace(SAMPLE, values=SAMPLE.values[:1] * (SCALES == 1))
    transformed = transform.apply_to_direction(text_features, transform.fit(SAMPLE))
    text_dims = transformed.groups[0].size
    assert transformed.values[..., :text_dims].all() and not transformed.values[..., text_dims:].any()
