import numpy as np
import pytest
from PIL import Image

from cbirfw.core.arrays import Array, FeatureGroup, Pixels, get_group_slices
from cbirfw.core.boxes import FULL_BOX
from cbirfw.descriptors import Classic, classic
from cbirfw.descriptors.classic import compute_feature_masks, compute_hue_masks
from cbirfw.layouts import Grid, Scene

CLASSIC = Classic()
GROUPS = [FeatureGroup(*group) for group in CLASSIC.groups().items()]
GROUP_SLICES = dict(zip(CLASSIC.groups(), get_group_slices(GROUPS), strict=True))


def make_noise_images(image_count: int) -> Pixels:
    return np.random.default_rng(0).integers(0, 256, (image_count, 64, 64, 3), np.uint8)


def describe_image(image: Array) -> Array:
    return CLASSIC.vector(np.broadcast_to(image, (64, 64, 3)).astype(np.uint8))


def test_region_histograms_equal_numpy_histogram2d() -> None:
    a, b = np.random.default_rng(0).integers(-20, 20, (2, 1, 64, 64), np.int16)
    joint_masks = classic.combine_masks(
        classic.compute_bin_masks(a, (-5, 0, 9)), classic.compute_signed_bin_masks(b, (3,))
    )
    histograms = classic.compute_region_histograms([joint_masks], np.array([[(0.25, 0.5, 1.0, 0.875)]]))
    region = np.s_[0, 32:56, 16:]
    counts, *_ = np.histogram2d(
        a[region].ravel(), b[region].ravel(), ([-99, -4, 1, 10, 99], [-99, -3, 4, 99])
    )
    assert histograms[0, 0] == pytest.approx(counts.ravel() / counts.sum())


def test_feature_masks_assign_each_pixel_to_one_bin() -> None:
    for feature, bins in compute_feature_masks(
        np.concatenate([make_noise_images(3), make_noise_images(3) // 64])
    ).items():
        assert (np.bitwise_count(bins).sum(axis=0) == 64).all(), feature


def test_hue_bins_are_centred_on_multiples_of_30_degrees() -> None:
    for hue_index in range(12):
        hue_bins = set()
        for hue_offset in (-12, 0, 12):
            colour = Image.new(
                "RGB", (64, 64), f"hsv({(30 * (hue_index + 1) + hue_offset) % 360}, 100%, 100%)"
            )
            red, green, blue = np.moveaxis(np.asarray(colour, np.int16)[None], -1, 0)
            hue_bins |= set(np.flatnonzero(compute_hue_masks(green - blue, red - green)[:, 0, 0]))
        assert hue_bins == {hue_index}


def test_classic_is_independent_of_batch_and_other_boxes() -> None:
    images, boxes = make_noise_images(5), (Scene() + Grid(n=3)).compute_boxes()
    batch_vectors = CLASSIC.describe(images, np.array([np.roll(boxes, i, axis=0) for i in range(5)]))
    for i, box in enumerate(boxes):
        assert np.array_equal(
            CLASSIC.describe(images[2:3], box[None, None])[0, 0], batch_vectors[2, (i + 2) % 12]
        )


@pytest.mark.parametrize("box", [FULL_BOX, (0.5, 0.5, 0.5001, 0.5001), (0.9999, 0.9999, 1, 1)])
@pytest.mark.parametrize("grey", [0, 128, 255])
def test_classic_of_uniform_image_fills_one_bin_per_group(box: tuple[float, ...], grey: int) -> None:
    vector = CLASSIC.extract_features(np.full((1, 64, 64, 3), grey, np.uint8), np.array([[box]]))[0, 0]
    assert [vector[columns].sum() for columns in GROUP_SLICES.values()] == [255] * len(GROUP_SLICES)


def test_classic_is_invariant_to_mirroring() -> None:
    assert np.array_equal(
        describe_image(make_noise_images(1)[0]), describe_image(make_noise_images(1)[0, :, ::-1])
    )


def test_classic_groups_separate_colour_from_texture() -> None:
    red, blue = describe_image(np.array([200, 30, 30])), describe_image(np.array([30, 30, 200]))
    assert not np.array_equal(red[GROUP_SLICES["colour"]], blue[GROUP_SLICES["colour"]])
    assert np.array_equal(red[GROUP_SLICES["texture"]], blue[GROUP_SLICES["texture"]])
    stripes = np.arange(64) // 4 % 2 * 200
    vertical, horizontal = describe_image(stripes[None, :, None]), describe_image(stripes[:, None, None])
    assert np.array_equal(vertical[GROUP_SLICES["colour"]], horizontal[GROUP_SLICES["colour"]])
    assert not np.array_equal(vertical[GROUP_SLICES["texture"]], horizontal[GROUP_SLICES["texture"]])
