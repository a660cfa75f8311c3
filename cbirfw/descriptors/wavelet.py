"""A texture descriptor from the Haar wavelet transform."""

from typing import ClassVar

import numpy as np
from pydantic import Field

from cbirfw.core.arrays import LUMA_WEIGHTS, Array, Pixels
from cbirfw.descriptors.base import Descriptor
from cbirfw.descriptors.colour import pool_mean_and_std


class Wavelet(Descriptor):
    """Wavelet texture: the mean and standard deviation of each Haar detail band's magnitude.

    For each level, finest first: three means (vertical, horizontal, diagonal), then three deviations.
    The whole image is transformed once, and each box pools the coefficients that it covers.

    >>> Wavelet(levels=2).groups()
    {'texture': 12}
    """

    input_size: ClassVar[int] = 64

    levels: int = Field(default=3, ge=1, le=5)
    """The number of decomposition levels. Each halves the resolution."""

    def groups(self) -> dict[str, int]:
        return {"texture": 6 * self.levels}

    def describe(self, images: Pixels, boxes: Array) -> Array:
        luma = images.astype(np.float32) @ (LUMA_WEIGHTS / 255).astype(np.float32)
        moments = []
        for _ in range(self.levels):
            a, b, c, d = (luma[:, y::2, x::2] / 4 for y in (0, 1) for x in (0, 1))
            details = [(a - b) + (c - d), (a + b) - (c + d), (a - b) - (c - d)]
            moments.append(pool_mean_and_std([np.abs(band) for band in details], boxes))
            luma = a + b + c + d
        return np.concatenate(moments, axis=-1)
