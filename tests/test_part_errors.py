"""An error in a part or a method is reported, and the message names its source."""

from dataclasses import replace

import numpy as np
import pytest

from cbirfw import Descriptor, Index, InputError, Layout, Matcher, Method, PartError, Transform
from cbirfw.testing import find_violations
from tests.scenes import make_patch_image, rank_all_images, write_patch_images


@pytest.fixture
def images(image_directory):
    return write_patch_images(image_directory, range(8))


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_integer_descriptor_rejects_non_finite_value(images, value):
    class Counts(Descriptor):
        precision = "uint8"

        def vector(self, pixels):
            return [1.0, value]

    assert find_violations(Counts())
    with pytest.raises(PartError, match="descriptor counts failed"):
        Index.build(images, method="whole | counts")


def test_transform_edit_rebuilds_view_without_extraction(images):
    def define_transform(factor):
        class Scaled(Transform):
            def apply(self, features, fitted):
                return replace(features, values=features.values * factor)

    define_transform(1)
    before = Index.build(images, method="whole | moments | scaled").features().values
    define_transform(2)
    assert not Index.open(images).has_method("whole | moments | scaled")
    index = Index.build(images)
    assert (index.features().values == 2 * before).all() and not index.report.extracted_count


def test_balance_rejects_unknown_feature_name(images):
    with pytest.raises(InputError, match="no 'typo' to balance"):
        Index.build(images, method="whole | moments + wavelet | balance({'typo': 9})")


@pytest.mark.parametrize("drop", ["hsiao", ["hsiao"]])
def test_drop_keeps_views_of_other_methods(images, drop):
    Index.build(images, method="tian").add("hsiao", other := "five | dct | ssd")
    index = Index.build(images, drop=drop)
    assert index.has_method(other) and not index.has_method("hsiao")


def test_build_rejects_overlong_method_and_keeps_index(images):
    index = Index.build(images, method="hsiao")
    with pytest.raises(InputError, match="limited to 2000 characters"):
        Index.build(images, method="whole | moments" + " | whiten(0.3,True)" * 80)
    assert rank_all_images(Index.build(images)) == rank_all_images(index)


def test_descriptor_error_names_part_image_and_cause(images):
    class FailsOnGrey(Descriptor):
        def vector(self, pixels):
            if (pixels == 77).all():
                open("/nowhere/codebook.npy").close()
            return pixels.mean(axis=(0, 1))

    make_patch_image(0).point(lambda _: 77).save(images / "grey.png")
    with pytest.raises(
        PartError, match=r"descriptor fails_on_grey failed on .*grey\.png.*codebook\.npy"
    ) as raised:
        Index.build(images, method="whole | fails_on_grey")
    assert "index" not in str(raised.value)


@pytest.mark.parametrize(
    "method",
    [
        "broken_layout | moments",
        "whole | broken_fit",
        "whole | moments | broken_step",
        "hsiao | broken_matcher",
    ],
)
@pytest.mark.parametrize("error", [OSError(2, "No such file", "mine.npy"), KeyError("mine.npy")], ids=repr)
def test_part_error_names_part_and_cause_for_every_hook(images, method, error):
    def raise_error(*arguments):
        raise error

    type("BrokenLayout", (Layout,), {"boxes": raise_error, "__module__": __name__})
    type("BrokenFit", (Descriptor,), {"fit": raise_error, "vector": raise_error, "__module__": __name__})
    type("BrokenStep", (Transform,), {"apply": raise_error, "__module__": __name__})
    type("BrokenMatcher", (Matcher,), {"distances": raise_error, "__module__": __name__})
    with pytest.raises(PartError, match=r"broken_\w+ failed.*mine\.npy"):
        Index.build(images, method=Method.parse(method)).search("0.png").top(1)
