"""Array types that parts exchange, and the probe images that detect changes to a descriptor's code."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cbirfw.errors import InputError

type Array = NDArray[Any]
"""A NumPy array of any dtype and shape."""
type Pixels = NDArray[np.uint8]
"""Upright sRGB values: (height, width, 3), or (n, height, width, 3) for a batch."""
type FittedState = Mapping[str, Array]
"""The result of fitting a descriptor or a transform, as arrays by name."""

LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114])
"""The weights of red, green and blue in luma (ITU-R BT.601)."""
DEFAULT_TOLERANCE = 1e-4
"""The largest relative difference between two outputs that counts as rounding error."""


def validate_fitted_state(fitted: FittedState) -> FittedState:
    """Return `fitted`, or raise InputError if it is not a mapping of arrays that an index can store."""
    if not hasattr(fitted, "items") or any(np.asarray(array).dtype == object for array in fitted.values()):
        raise InputError("fit must return a dict of NumPy arrays")
    return fitted


class FeatureGroup(NamedTuple):
    """`size` consecutive components of a vector that belong to one `feature` and share one weight.

    `region` is set only if a transform has concatenated several regions into one vector.
    """

    feature: str
    size: int
    region: str | None = None


def get_group_slices(groups: Sequence[FeatureGroup]) -> list[slice]:
    """Return the slice of the vector that each of `groups` occupies."""
    ends = accumulate(group.size for group in groups)
    return [slice(end - group.size, end) for group, end in zip(groups, ends, strict=True)]


@dataclass(frozen=True)
class Features:
    """`values` of shape (images, regions, dims). `regions` names axis 1, and `groups` partitions axis 2."""

    values: Array
    regions: tuple[str, ...]
    groups: tuple[FeatureGroup, ...]


@lru_cache(maxsize=8)
def make_probe_image(index: int, side: int) -> Pixels:
    """Return synthetic test image `index`: read-only, (side, side, 3).

    It uses only integer arithmetic, so it is identical on every machine.
    """
    y, x, channel = np.ogrid[:side, :side, 1:4]
    u, v = x * 256 // side, y * 256 // side
    blocks = ((u // 37 + 3 * index) * (v // 53 + 5) * channel * 7919 + u // 74 * 101) % 256
    ramps = (u * channel + v * (4 - channel)) // 4
    stripes = (u + index * v) // (5 + 6 * index) % 2 * 40
    noise = (x * 7349 + y * 9151 + channel) ** 2 % 65521 % 32
    is_in_disc = (u - 90 - 70 * index) ** 2 + (v - 110) ** 2 < 70**2
    background = np.where(is_in_disc ^ (index % 2 == 0), blocks, ramps)
    image = (background * 23 // 32 + stripes + noise).astype(np.uint8)
    image.flags.writeable = False
    return np.asarray(image)


def are_arrays_close(a: Array, b: Array, tolerance: float) -> bool:
    """Return whether `a` and `b` have equal shape and dtype, and a relative L2 error within `tolerance`."""
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    a, b = a.astype(np.float64), b.astype(np.float64)
    return bool(np.linalg.norm(a - b) <= tolerance * np.linalg.norm(a))
