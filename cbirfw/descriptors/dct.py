"""The DCT descriptor of Hsiao et al. (2010)."""

from typing import ClassVar, Literal

import numpy as np

from cbirfw.core.arrays import LUMA_WEIGHTS, Array, Pixels
from cbirfw.core.boxes import to_pixel_boxes
from cbirfw.descriptors.base import Descriptor

RGB_TO_YUV = np.array([LUMA_WEIGHTS, 0.492 * ([0, 0, 1] - LUMA_WEIGHTS), 0.877 * ([1, 0, 0] - LUMA_WEIGHTS)])

_BLOCK_INDICES = np.arange(16).reshape(4, 4)
_GROUP_INDICES = {
    "dc": _BLOCK_INDICES[:1, 0],
    "vertical": _BLOCK_INDICES[0, 1:],
    "horizontal": _BLOCK_INDICES[1:, 0],
    "diagonal": _BLOCK_INDICES[1:, 1:].ravel(),
}
_COEFFICIENT_ORDER = np.concatenate(list(_GROUP_INDICES.values()))


class DCT(Descriptor):
    """The 4x4 lowest frequencies of a region's orthonormal DCT-II (Hsiao et al. 2010, Eq. 1-3, Fig. 1).

    Unlike the paper's, the coefficients are divided by sqrt(height x width), so that they do not depend
    on resolution: DC is the mean, from 0 to 1. The channels are interleaved.

    >>> DCT("yuv").vector(np.zeros((32, 32, 3), np.uint8)).shape
    (48,)
    """

    input_size: ClassVar[int] = 32

    channels: Literal["y", "yuv"] = "y"
    """Luma alone, as in the paper, or luma and chroma."""

    def groups(self) -> dict[str, int]:
        return {name: len(indices) * len(self.channels) for name, indices in _GROUP_INDICES.items()}

    def describe(self, images: Pixels, boxes: Array) -> Array:
        image_count, side = images.shape[:2]
        colour_matrix = (RGB_TO_YUV[: len(self.channels)] / 255).astype(np.float32)
        planes = colour_matrix @ images.reshape(image_count, -1, 3).astype(np.float32).mT
        has_shared_boxes = (boxes == boxes[0]).all()
        x0, y0, x1, y1 = np.moveaxis(to_pixel_boxes(boxes[:1] if has_shared_boxes else boxes, side), -1, 0)
        row_basis, column_basis = _compute_basis(y0, y1, side), _compute_basis(x0, x1, side)
        blocks = row_basis @ planes.reshape(image_count, 1, -1, side, side) @ column_basis.mT
        coefficients = blocks.reshape(*blocks.shape[:3], 16)[..., _COEFFICIENT_ORDER]
        return np.asarray(coefficients.mT.reshape(*boxes.shape[:2], -1))


def _compute_basis(starts: Array, ends: Array, side: int) -> Array:
    """Return (n, regions, 1, 4, side): the first four basis functions on each interval, zero outside it."""
    starts, ends = starts[..., None, None, None], ends[..., None, None, None]
    lengths, frequency, position = ends - starts, np.arange(4)[:, None], np.arange(side)
    cosines = np.cos(np.pi * frequency * (position - starts + 0.5) / lengths)
    is_supported = (position >= starts) & (position < ends) & (frequency < lengths)
    return np.asarray(cosines * is_supported * np.where(frequency, np.sqrt(2), 1) / lengths, np.float32)
