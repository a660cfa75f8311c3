"""Invariants of the DCT descriptor, at the size at which images are indexed and on all channels."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.fft import dctn, idctn

from cbirfw.core.arrays import FeatureGroup, get_group_slices
from cbirfw.core.boxes import FULL_BOX, to_pixel_boxes
from cbirfw.descriptors import DCT
from tests.strategies import boxes, images

SIDE = DCT.input_size
# The flat index in the 4 x 4 block of each coefficient: DC, vertical, horizontal, diagonal.
BLOCK_INDICES = np.array([0, 1, 2, 3, 4, 8, 12, 5, 6, 7, 9, 10, 11, 13, 14, 15])
parametrize_channels = pytest.mark.parametrize("channels", ["y", "yuv"])


def describe_region(image, box=FULL_BOX, descriptor=None):
    return (descriptor or DCT()).describe(image[None], np.array([[box]]))[0, 0]


def compute_block(image, box, channels):
    """Return the descriptor's coefficients as (4, 4, channels), by vertical and horizontal frequency."""
    return (
        describe_region(image, box, DCT(channels)).reshape(16, -1)[BLOCK_INDICES.argsort()].reshape(4, 4, -1)
    )


def crop_planes(image, box, channels):
    """Return the (height, width, channels) Y, U and V values of the pixels in `box`."""
    x0, y0, x1, y1 = to_pixel_boxes(np.array(box), len(image))
    red, green, blue = np.moveaxis(image[y0:y1, x0:x1] / 255, -1, 0)
    luma = 0.299 * red + 0.587 * green + 0.114 * blue
    return np.dstack([luma, 0.492 * (blue - luma), 0.877 * (red - luma)][: len(channels)])


def compute_group_energies(vector):
    groups = [FeatureGroup(*pair) for pair in DCT().groups().items()]
    return {
        group.feature: np.square(vector[columns]).sum()
        for group, columns in zip(groups, get_group_slices(groups), strict=True)
    }


@parametrize_channels
@given(images(SIDE), st.just(FULL_BOX) | boxes())
def test_dct_equals_low_frequencies_of_scipy_transform(channels, image, box):
    planes = crop_planes(image, box, channels)
    spectrum = dctn(planes, axes=(0, 1), norm="ortho") / np.sqrt(planes[..., 0].size)
    expected = np.pad(spectrum, [(0, 4), (0, 4), (0, 0)])[:4, :4]
    assert compute_block(image, box, channels) == pytest.approx(expected, abs=1e-5)


@parametrize_channels
@given(images(SIDE), st.just(FULL_BOX) | boxes())
def test_dct_energy_plus_residual_energy_equals_region_energy(channels, image, box):
    """Parseval's identity for a truncated transform, in each channel."""
    planes, block = crop_planes(image, box, channels), compute_block(image, box, channels)
    reconstruction = idctn(block, s=planes.shape[:2], axes=(0, 1), norm="ortho")
    residual = planes - reconstruction * np.sqrt(planes[..., 0].size)
    energy = np.square(block).sum(axis=(0, 1)) + np.square(residual).mean(axis=(0, 1))
    assert energy == pytest.approx(np.square(planes).mean(axis=(0, 1)), rel=1e-5, abs=1e-8)


@parametrize_channels
@given(
    images(SIDE),
    arrays(np.intp, 2, elements=st.integers(0, SIDE - 4)),
    arrays(np.intp, 2, elements=st.integers(1, 4)),
)
def test_dct_preserves_energy_of_regions_up_to_4_by_4(channels, image, corner, size):
    box = tuple(np.append(corner, corner + size) / SIDE)
    energy = np.square(compute_block(image, box, channels)).sum(axis=(0, 1))
    expected = np.square(crop_planes(image, box, channels)).mean(axis=(0, 1))
    assert energy == pytest.approx(expected, rel=1e-5, abs=1e-8)


@given(images(SIDE))
def test_dct_of_mirrored_image_negates_odd_horizontal_frequencies(image):
    expected = compute_block(image, FULL_BOX, "yuv") * np.array([1, -1, 1, -1])[:, None]
    assert compute_block(image[:, ::-1], FULL_BOX, "yuv") == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("width", [21, 32])
def test_dct_energy_of_stripes_is_in_matching_group(width):
    wave = np.arange(64) // width % 2 * 2 - 1
    wave = wave - wave.mean()
    patterns = {"vertical": np.outer(np.ones(64), wave), "horizontal": np.outer(wave, np.ones(64))}
    for name, pattern in (patterns | {"diagonal": np.outer(wave, wave)}).items():
        energy = compute_group_energies(describe_region(np.dstack([128 + 60 * pattern] * 3).astype(np.uint8)))
        others = [value for group, value in energy.items() if group not in ("dc", name)]
        assert energy[name] > 0.01 > 100 * max(others)


def test_dct_dc_equals_mean_of_each_yuv_channel():
    red = np.full((64, 64, 3), (255, 0, 0), np.uint8)
    vector = describe_region(red, descriptor=DCT("yuv"))
    assert vector[:3] == pytest.approx([0.299, 0.492 * -0.299, 0.877 * 0.701], abs=1e-5)
    assert vector[3:] == pytest.approx(0, abs=1e-5)
