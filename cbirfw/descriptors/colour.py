"""Colour descriptors: an HSV histogram, colour moments and a colour layout."""

from typing import ClassVar

import numpy as np
from pydantic import Field

from cbirfw.core.arrays import Array, Pixels
from cbirfw.core.boxes import pool
from cbirfw.descriptors.base import Descriptor

LAYOUT_GRID_SIZE = 8  # Cells along each side of a region.
LAYOUT_DCT_SIZE = 3  # Frequencies along each axis.


def rgb_to_hsv(images: Pixels) -> tuple[Array, Array, Array]:
    """Return hue (in turns), saturation and value in [0, 1] for (..., 3) `images`. The hue of grey is 0."""
    red, green, blue = np.moveaxis(images, -1, 0).astype(np.float32, order="C")
    value = np.maximum(np.maximum(red, green), blue)
    chroma = value - np.minimum(np.minimum(red, green), blue)
    sixths = np.where(
        value == red,
        green - blue,
        np.where(value == green, blue - red + 2 * chroma, red - green + 4 * chroma),
    )
    hue = sixths / (6 * np.maximum(chroma, 1))
    return hue + (hue < 0), chroma / np.maximum(value, 1), value / 255


class Histogram(Descriptor):
    """The normalised HSV histogram of a region.

    >>> Histogram(hues=12).vector(np.zeros((64, 64, 3), np.uint8)).shape
    (108,)
    """

    input_size: ClassVar[int] = 64

    hues: int = Field(default=8, ge=1, le=64)
    """The number of hue bins. The first is centred on red."""
    saturations: int = Field(default=3, ge=1, le=16)
    """The number of saturation bins."""
    values: int = Field(default=3, ge=1, le=16)
    """The number of value (brightness) bins."""

    def vector(self, pixels: Pixels) -> Array:
        hue, saturation, value = rgb_to_hsv(pixels)
        bins = np.ravel_multi_index(
            np.array([hue * self.hues + 0.5, saturation * self.saturations, value * self.values], np.intp),
            (self.hues, self.saturations, self.values),
            mode=("wrap", "clip", "clip"),
        )
        return np.bincount(bins.ravel(), minlength=self.hues * self.saturations * self.values) / hue.size


class Moments(Descriptor):
    """HSV colour moments: the mean and the standard deviation of three channels.

    Hue is circular, so the channels are S cos H, S sin H and V. Reds on both sides of H = 0 are then
    close, and the hue of grey has no effect.

    >>> Moments().vector(np.full((64, 64, 3), (255, 0, 0), np.uint8)).tolist()
    [1.0, 0.0, 1.0, 0.0, 0.0, 0.0]
    """

    input_size: ClassVar[int] = 64

    def groups(self) -> dict[str, int]:
        return {"colour": 6}

    def describe(self, images: Pixels, boxes: Array) -> Array:
        hue, saturation, value = rgb_to_hsv(images)
        angle = 2 * np.pi * hue
        return pool_mean_and_std([saturation * np.cos(angle), saturation * np.sin(angle), value], boxes)


def pool_mean_and_std(planes: list[Array], boxes: Array) -> Array:
    """Return (n, regions, 2 x planes): each box's means, then deviations, of (n, height, width) `planes`."""
    maps = np.stack(planes, axis=-1, dtype=np.float64)  # In float32 a flat region's deviation is noise.
    weight_sums = pool(np.ones_like(maps[..., :1]), boxes)
    means = pool(maps, boxes) / weight_sums
    variances = pool(maps * maps, boxes) / weight_sums - means * means
    return np.concatenate([means, np.sqrt(np.maximum(variances, 0))], axis=-1)


class ColourLayout(Descriptor):
    """The coarse spatial distribution of colour: the 3 x 3 lowest DCT coefficients of red, green and blue.

    It follows MPEG-7's colour layout descriptor (Kasutani and Yamada 2001), but stays in RGB, and
    attenuates the higher frequencies where MPEG-7 quantises them more coarsely.

    >>> ColourLayout().groups()
    {'layout': 27}
    """

    input_size: ClassVar[int] = 64
    precision: ClassVar[str] = "float16"

    def groups(self) -> dict[str, int]:
        return {"layout": 3 * LAYOUT_DCT_SIZE**2}

    def describe(self, images: Pixels, boxes: Array) -> Array:
        starts = np.stack(np.meshgrid(*[range(LAYOUT_GRID_SIZE)] * 2), axis=-1).reshape(-1, 2)
        corners = np.stack([starts, starts + 1], axis=1) / LAYOUT_GRID_SIZE
        cells = boxes[..., None, None, :2] + corners * (boxes[..., 2:] - boxes[..., :2])[..., None, None, :]
        colours = pool(images / np.float32(255) - 0.5, cells.reshape(len(images), -1, 4))
        coefficients = _compute_layout_basis() @ colours.reshape(*boxes.shape[:2], LAYOUT_GRID_SIZE**2, 3)
        return np.asarray(coefficients.reshape(*boxes.shape[:2], -1))


def _compute_layout_basis() -> Array:
    """Return (coefficients, cells) rows of the 2-D DCT, each divided by its squared frequency."""
    frequencies = np.arange(LAYOUT_DCT_SIZE)
    basis = np.cos(np.pi * frequencies[:, None] * (np.arange(LAYOUT_GRID_SIZE) + 0.5) / LAYOUT_GRID_SIZE)
    basis /= np.linalg.norm(basis, axis=1, keepdims=True)
    divisors = np.add.outer(frequencies**2, frequencies**2).clip(1).reshape(-1, 1)
    return np.asarray(np.kron(basis, basis) / divisors)
