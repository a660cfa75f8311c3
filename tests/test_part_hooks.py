"""A subclass of a built-in that overrides a documented hook is called or refused, and never ignored."""

from dataclasses import replace

import numpy as np
import pytest

from cbirfw import Descriptor, Index, InputError, Layout, Matcher, Method
from cbirfw.core.arrays import FeatureGroup, Features
from cbirfw.core.plugins import get_parts_of_kind
from cbirfw.descriptors import DCT, Classic, ColourLayout, Fingerprint, Histogram, Miniature, Moments, Wavelet
from cbirfw.layouts import Five, Grid, Scene, Whole
from cbirfw.matchers import SSD, BestRegion, FeatureSpace, Kernel, Quadratic, Rocchio, TrainingExamples
from cbirfw.testing import check, find_violations
from cbirfw.transforms import Blend, Smooth, SmoothFeatures
from tests.scenes import write_patch_images

EUCLIDEAN_MATCHERS = [SSD, BestRegion, Rocchio]
OTHER_MATCHERS = [
    matcher
    for matcher in get_parts_of_kind("matcher").values()
    if matcher.is_built_in() and matcher not in EUCLIDEAN_MATCHERS
]


class ManhattanMixin:
    def distances(self, query, features):
        return np.abs(features - query).sum(axis=1)


@pytest.fixture
def patch_directory(image_directory):
    return write_patch_images(image_directory, range(8))


@pytest.mark.parametrize("base", EUCLIDEAN_MATCHERS)
def test_search_and_rank_call_overridden_distances(patch_directory, base, small_thresholds):
    class Custom(ManhattanMixin, base):
        pass

    check(Custom())
    index = Index.build(patch_directory, method="whole | moments | quantise | custom")
    vectors = index.features().values[:, 0]
    expected = np.sort(np.abs(vectors - vectors[3]).sum(axis=1))[:4]
    assert [hit.distance for hit in index.search("3.png").top(4)] == pytest.approx(expected, rel=1e-5)
    assert index.rank([3], k=4).distances[0] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("base", EUCLIDEAN_MATCHERS)
def test_overridden_distances_gets_learnt_point_and_weights(base):
    class Doubled(base):
        def fit(self, examples):
            return super().fit(examples)

        def distances(self, query, features):
            return 2 * super().distances(query, features)

    sample = np.random.default_rng(0).normal(size=(30, 2, 5)).astype(np.float32)
    space = FeatureSpace(
        (FeatureGroup("a", 2), FeatureGroup("b", 3)), np.array([[1, 2], [0, 0.5]]), lambda: sample
    )
    examples = TrainingExamples(space, sample[:4], np.array([1, 1, -1, 0.5]))
    built_in = base().fit_scorer(examples)
    assert built_in.quadratic_form
    assert Doubled().fit_scorer(examples)(sample) == pytest.approx(2 * built_in(sample), rel=1e-5)


@pytest.mark.parametrize("base", OTHER_MATCHERS)
def test_overriding_distances_of_metric_learner_is_refused(base):
    with pytest.raises(InputError, match=r"Custom overrides distances, but \w+\.fit .* never calls it"):

        class Custom(ManhattanMixin, base):
            pass

    assert "custom" not in get_parts_of_kind("matcher")


def test_metric_learner_accepts_distances_together_with_fit():
    class FitMixin:
        fit = Matcher.fit

    class Custom(ManhattanMixin, FitMixin, Kernel):
        pass

    check(Custom())


@pytest.mark.parametrize(
    "base", [DCT, Classic, ColourLayout, Fingerprint, Histogram, Miniature, Moments, Wavelet]
)
def test_index_calls_overridden_vector(patch_directory, base):
    class Halved(base):
        def vector(self, pixels):
            return super().vector(pixels) / 2

    index = Index.build(patch_directory, method=Method.of(Whole(), base()))
    expected = index.features().values / 2
    actual = index.features("whole | halved").values
    rounding = 1 if np.issubdtype(base.precision, np.integer) else 1e-3
    assert actual == pytest.approx(expected, abs=rounding) and np.abs(expected).max() > 10 * rounding
    assert "hooks called" not in find_violations(Halved())


@pytest.mark.parametrize("base", [Whole, Five, Grid, Scene])
def test_index_calls_overridden_boxes_for_each_image(patch_directory, base):
    class Custom(base):
        def boxes(self, image):
            return np.multiply(super().boxes(image), 0.5 + image[0, 0, 0] / 512)

    class Fixed(base):
        fixed = True

        def boxes(self, image):
            return super().boxes(image)[::-1]

    class Reference(Layout):
        def boxes(self, image):
            return Custom().boxes(image)

    check(Custom())
    index = Index.build(patch_directory, method="reference | moments")
    assert np.array_equal(index.features("custom | moments").values, index.features().values)
    assert Fixed.fixed and base.fixed


@pytest.mark.parametrize("base", [Blend, Smooth, SmoothFeatures])
def test_overridden_apply_also_transforms_directions(base):
    class Reversed(base):
        def apply(self, features, fitted):
            return replace(features, values=super().apply(features, fitted).values[..., ::-1] + 1)

    values = np.random.default_rng(0).normal(size=(60, 1, 4)).astype(np.float32)
    features = Features(values, ("whole",), (FeatureGroup("all", 4),))
    fitted = base().fit(features)
    expected = base().apply_to_direction(features, fitted).values[..., ::-1]
    assert Reversed().apply_to_direction(features, fitted).values == pytest.approx(expected, abs=1e-5)


def test_check_reports_hook_that_plugin_base_class_ignores():
    class Learner(Matcher):
        def fit(self, examples):
            return Quadratic(examples.space, examples.relevant.mean(), examples.space.prior)

    class IgnoredDistances(ManhattanMixin, Learner):
        pass

    class Batched(Descriptor):
        def describe(self, patch_directory, boxes):
            return boxes

    class IgnoredVector(Batched):
        def vector(self, pixels):
            return pixels.mean(axis=(0, 1))

    for part in IgnoredDistances(), IgnoredVector():
        assert list(find_violations(part)) == ["hooks called"]
