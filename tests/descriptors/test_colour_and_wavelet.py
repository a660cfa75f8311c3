"""Colour and wavelet descriptors, and invariants of all descriptors that need no model."""

import colorsys
from io import BytesIO

import numpy as np
import pytest
from hypothesis import given

from cbirfw.core.boxes import FULL_BOX
from cbirfw.descriptors import DCT, Classic, Histogram, Moments, Wavelet
from cbirfw.descriptors.colour import rgb_to_hsv
from cbirfw.images import ImageDocument
from tests.scenes import make_patch_image
from tests.strategies import boxes, images, randoms

DESCRIPTORS = [DCT(), DCT("yuv"), Moments(), Histogram(), Wavelet(), Classic()]


def describe_region(descriptor, image, box=FULL_BOX):
    return descriptor.describe(image[None], np.array([[box]]))[0, 0]


def make_uniform_image(colour):
    return np.full((64, 64, 3), colour, np.uint8)


@given(randoms)
def test_rgb_to_hsv_equals_colorsys(random):
    colours = random.choice([0, 1, 17, 128, 200, 255], (50, 3)).astype(np.uint8)
    expected = [colorsys.rgb_to_hsv(*colour) for colour in colours / 255]
    assert np.transpose(rgb_to_hsv(colours)) == pytest.approx(np.array(expected), abs=1e-6)


def test_moments_and_histogram_treat_hue_as_circular():
    reds = make_uniform_image((255, 0, 8))
    reds[32:] = 255, 8, 0
    assert describe_region(Moments(), reds) == pytest.approx(
        describe_region(Moments(), make_uniform_image((255, 0, 0))), abs=0.04
    )
    assert describe_region(Histogram(), reds).max() == 1


@given(images(), boxes())
def test_histogram_sums_to_one(image, box):
    assert describe_region(Histogram(), image, box).sum() == pytest.approx(1)


def test_wavelet_bands_separate_orientation_and_scale():
    stripes = make_uniform_image(0)
    stripes[:, np.arange(64) // 2 % 2 == 0] = 255
    assert np.flatnonzero(describe_region(Wavelet(), stripes) > 1e-4).tolist() == [6]
    assert np.flatnonzero(describe_region(Wavelet(), stripes.swapaxes(0, 1)) > 1e-4).tolist() == [7]


@pytest.mark.parametrize("descriptor", DESCRIPTORS, ids=str)
@given(images(), images())
def test_region_vector_ignores_distant_pixels(descriptor, image, other):
    changed = np.hstack([image[:, :48], other[:, 48:]])
    box = (0, 0.25, 0.5, 0.75)
    assert describe_region(descriptor, changed, box) == pytest.approx(
        describe_region(descriptor, image, box), abs=1e-5
    )


@pytest.mark.parametrize("descriptor", DESCRIPTORS, ids=str)
@pytest.mark.parametrize("box", [FULL_BOX, (0.1, 0.3, 0.7, 0.9)])
def test_region_vector_is_robust_to_file_resolution(descriptor, box):
    def describe_jpeg(seed, size):
        make_patch_image(seed, size).save(file := BytesIO(), "JPEG", quality=98, subsampling=0)
        return describe_region(
            descriptor, ImageDocument(file.getvalue()).decode_square(descriptor.input_size), box
        )

    large = describe_jpeg(0, (2400, 1600))
    nearest_other = min(np.square(large - describe_jpeg(seed, (2400, 1600))).sum() for seed in (1, 2, 3))
    assert np.square(large - describe_jpeg(0, (240, 160))).sum() < nearest_other / 10
