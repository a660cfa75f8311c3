"""Resampling, shared by all formats: `DecodedImage` -> `ReducedImage` -> upright sRGB of a target size."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from PIL import Image

from cbirfw.images.colour import (
    WHITE_BACKGROUND,
    Nclx,
    SampleArray,
    SampleRange,
    choose_background,
    convert_to_resizable_mode,
    iter_row_strips,
    to_srgb,
)
from cbirfw.images.isolation import to_public_image

Size = tuple[int, int]
_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_MAX_REDUCED_SIDE = 32768
_BACKGROUND_SAMPLE_ROWS = 64


def choose_reduction_factor(stored_size: Size, target_size: Size) -> int:
    """Return the largest of 1, 2, 4 and 8 by which `stored_size` can be reduced and cover `target_size`.

    These are the JPEG decoder's factors. All formats use them, so that their sharpness is equal.
    """
    max_factor = min(stored_size[0] // target_size[0], stored_size[1] // target_size[1])
    return next((factor for factor in (8, 4, 2) if factor <= max_factor), 1)


def limit_size(size: Size, max_side: int) -> Size:
    """Return `size` scaled down, if necessary, so that neither side exceeds `max_side`."""
    scale = min(1, max_side / max(size))
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def get_oriented_size(size: Size, orientation: int) -> Size:
    return (size[1], size[0]) if 5 <= orientation <= 8 else size


class ReducedImage(NamedTuple):
    """A page downsampled by integer factors, in a mode that can be interpolated."""

    image: Image.Image
    extent: tuple[float, float]
    """The page's width and height in pixels of `image`, whose last row and column may be partial."""
    icc_profile: bytes | None = None
    background: str = WHITE_BACKGROUND

    def render(self, size: Size, orientation: int = 1) -> Image.Image:
        """Resize to `size`, convert to sRGB, and then apply the EXIF `orientation`."""
        resized = self.image.resize(size, Image.Resampling.BILINEAR, (0, 0, *self.extent), reducing_gap=3)
        resized = to_srgb(resized, self.icc_profile, self.background)
        resized.info = {}
        return (
            resized.transpose(_TRANSPOSE_BY_ORIENTATION[orientation])
            if orientation in _TRANSPOSE_BY_ORIENTATION
            else resized
        )


@dataclass(frozen=True)
class DecodedImage:
    """A reader's output: a page in its stored colour space, bit depth and orientation."""

    pixels: Image.Image | SampleArray
    icc_profile: bytes | None = None
    nclx: Nclx | None = None
    extent: tuple[float, float] | None = None
    """As in `ReducedImage`, if the decoder has already applied the reduction factor; else None."""

    @classmethod
    def from_pillow(cls, image: Image.Image, nclx: Nclx | None = None) -> DecodedImage:
        image.load()
        profile = image.info.get("icc_profile")
        return cls(_to_grey_samples(image) if image.mode.startswith(("I", "F")) else image, profile, nclx)

    def reduce(self, factor: int) -> ReducedImage:
        """Return the page box-filtered by `factor`, or by more along a side that would stay very long."""
        width, height = self.pixels.size
        if self.extent:
            return ReducedImage(self._convert_rows(slice(0, height)), self.extent, self.icc_profile)
        x_factor, y_factor = (max(factor, math.ceil(side / _MAX_REDUCED_SIDE)) for side in (width, height))
        image = self._reduce_in_strips(x_factor, y_factor)
        if self.nclx:
            image = self.nclx.to_srgb(image)
        return ReducedImage(
            image, (width / x_factor, height / y_factor), self.icc_profile, self.get_background()
        )

    def get_background(self) -> str:
        if not self.pixels.has_transparency_data:
            return WHITE_BACKGROUND
        width, height = self.pixels.size
        step = math.ceil(height / _BACKGROUND_SAMPLE_ROWS)
        if isinstance(self.pixels, SampleArray):
            rows = self.pixels.convert_rows(slice(step // 2, None, step))
        else:
            rows = self.pixels.resize((width, height // step), Image.Resampling.NEAREST)
        return choose_background(convert_to_resizable_mode(rows))

    def _reduce_in_strips(self, x_factor: int, y_factor: int) -> Image.Image:
        """Convert and reduce strip by strip, which avoids several full-size copies."""
        width, height = self.pixels.size
        first_strip, *other_strips = iter_row_strips(width, height, y_factor)
        top = self._convert_rows(first_strip).reduce((x_factor, y_factor))
        if not other_strips:
            return top
        reduced = Image.new(top.mode, (top.width, math.ceil(height / y_factor)))
        reduced.paste(top)
        for rows in other_strips:
            reduced.paste(self._convert_rows(rows).reduce((x_factor, y_factor)), (0, rows.start // y_factor))
        return reduced

    def _convert_rows(self, rows: slice) -> Image.Image:
        pixels = self.pixels
        if isinstance(pixels, SampleArray):
            return convert_to_resizable_mode(pixels.convert_rows(rows))
        is_whole = rows == slice(0, pixels.height)
        strip = pixels if is_whole else pixels.crop((0, rows.start, pixels.width, rows.stop))
        return to_public_image(convert_to_resizable_mode(strip))


def _to_grey_samples(image: Image.Image) -> SampleArray:
    values = np.empty((image.height, image.width, 1), np.asarray(image.crop((0, 0, 1, 1))).dtype)
    for rows in iter_row_strips(*image.size):
        values[rows, :, 0] = image.crop((0, rows.start, image.width, rows.stop))
    sample_range = SampleRange.from_values(values)
    if "transparency" in image.info:
        values[values == image.info["transparency"]] = sample_range.white_level
    return SampleArray(values, "L", sample_range)
