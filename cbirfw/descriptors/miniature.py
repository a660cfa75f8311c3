"""Greyscale descriptors for copy detection: a small thumbnail and a perceptual hash."""

from functools import cache
from typing import ClassVar

import numpy as np

from cbirfw.core.arrays import LUMA_WEIGHTS, Array, Pixels
from cbirfw.core.boxes import compute_cell_coverage
from cbirfw.descriptors.base import Descriptor

_BORDER_WIDTH = 0.1  # The fraction of the side in which the border's grey level is estimated.
_MIN_BORDER_FRACTION = 0.2  # The fraction of the margin's pixels that must have that level.
_MIN_RELATIVE_DENSITY = 0.9  # The content fraction of a row or column, relative to the densest ones.
_MIN_CONTENT_SIDE = 0.2  # A fraction of the image's side.

DCT_SIZE = 8
"""The number of DCT frequencies along each axis by which miniatures are compared."""
FREQUENCY_WEIGHTS = np.hypot(*np.indices((DCT_SIZE, DCT_SIZE), np.float32))
"""Whitening factors for the DCT coefficients, since the amplitude spectrum of photos falls as 1/f."""
EDGE_MARGIN = 1 / 24
"""The fraction of each side that a spectrum excludes, because scans often have a dark line there."""
NOISE_LEVEL = 2.0
"""The noise of each weighted coefficient, in grey levels. It prevents uniform images from matching."""
QUANTIZED_LUMA_WEIGHTS = np.rint(LUMA_WEIGHTS * 256).astype(np.float32) / 256
"""Rounded to 8 bits, so that float32 sums are exact and truncate to the same byte on every machine."""
_MINIATURE_SIDE, _CONTENT_SIDE = 32, 16
_TRIL_ROWS, _TRIL_COLUMNS = np.tril_indices(DCT_SIZE)


def detect_content_boxes(images: Array) -> Array:
    """Return the (n, 4) boxes inside any frame or letterbox of (n, side, side) uint8 grey `images`.

    The border's grey level is the mode near the edges. The content is the interval of rows, and then of
    columns, with the fewest pixels of that level, which excludes the text and icons of a screenshot.
    An image without a border gets the full box.
    """
    count, side = images.shape[:2]
    is_margin, width = np.ones((side, side), bool), round(_BORDER_WIDTH * side)
    is_margin[width:-width, width:-width] = False
    margins = images[:, is_margin].astype(np.int16)
    border_levels = np.array([np.bincount(margin).argmax() for margin in margins], np.int16)
    has_border = (np.abs(margins - border_levels[:, None]) <= 1).mean(axis=1) >= _MIN_BORDER_FRACTION
    boxes = np.tile([0.0, 0.0, 1.0, 1.0], (count, 1))
    for index in np.flatnonzero(has_border):
        is_content = np.abs(images[index] - border_levels[index]) > 1
        top, bottom = _find_densest_interval(is_content.mean(axis=1))
        left, right = _find_densest_interval(is_content[top:bottom].mean(axis=0))
        top, bottom = _find_densest_interval(is_content[:, left:right].mean(axis=1))
        corners = np.array([left, top, right, bottom])
        inset = (corners % side > 0) * np.array([1, 1, -1, -1])  # The outermost lines are partly border.
        boxes[index] = (corners + inset) / side
    return boxes


def _find_densest_interval(densities: Array) -> tuple[int, int]:
    """Return the start and end of the maximum subarray of `densities` minus a threshold (Kadane)."""
    side = len(densities)
    reference_density = np.sort(densities)[-round(_MIN_CONTENT_SIDE * side)]
    prefix_sums = np.concatenate([[0], np.cumsum(densities - _MIN_RELATIVE_DENSITY * reference_density)])
    end = int(np.argmax(prefix_sums - np.minimum.accumulate(prefix_sums)))
    start = int(np.argmin(prefix_sums[: end + 1]))
    if end - start < _MIN_CONTENT_SIDE * side:
        return 0, side
    return start, end


class Miniature(Descriptor):
    """A region as 32 x 32 grey pixels, and its part inside the image's borders as 16 x 16.

    >>> Miniature().groups()
    {'miniature': 1024, 'inside_borders': 256}
    """

    input_size: ClassVar[int] = 2 * _MINIATURE_SIDE
    precision: ClassVar[str] = "uint8"
    needs_pq_codes: ClassVar[bool] = False

    def groups(self) -> dict[str, int]:
        return {"miniature": _MINIATURE_SIDE**2, "inside_borders": _CONTENT_SIDE**2}

    def describe(self, images: Pixels, boxes: Array) -> Array:
        grey = images @ QUANTIZED_LUMA_WEIGHTS
        content = detect_content_boxes(grey.astype(np.uint8))[:, None]
        clipped_boxes = boxes.clip(content[..., [0, 1, 0, 1]], content[..., [2, 3, 2, 3]])
        squares = (
            _resize_regions(grey, boxes, _MINIATURE_SIDE),
            _resize_regions(grey, clipped_boxes, _CONTENT_SIDE),
        )
        return np.concatenate([square.reshape(*boxes.shape[:2], -1) for square in squares], axis=-1)

    @staticmethod
    def split_images(vectors: Array) -> tuple[Array, Array]:
        """Return the (n, 32, 32) and (n, 16, 16) images in (n, dims) `vectors`."""
        miniatures = vectors[:, : _MINIATURE_SIDE**2].reshape(-1, _MINIATURE_SIDE, _MINIATURE_SIDE)
        return miniatures, vectors[:, _MINIATURE_SIDE**2 :].reshape(-1, _CONTENT_SIDE, _CONTENT_SIDE)


class Fingerprint(Descriptor):
    """A perceptual hash of 63 values, robust to recolouring, rescaling, mirroring and 90-degree rotation.

    >>> Fingerprint().vector(np.zeros((64, 64, 3), np.uint8)).shape
    (63,)
    """

    input_size: ClassVar[int] = 2 * _MINIATURE_SIDE
    precision: ClassVar[str] = "int8"

    def describe(self, images: Pixels, boxes: Array) -> Array:
        return self.hash_images(_resize_regions(images @ QUANTIZED_LUMA_WEIGHTS, boxes, _CONTENT_SIDE))

    @staticmethod
    def hash_images(squares: Array) -> Array:
        """Return (..., 63) hashes of (..., side, side) grey images."""
        # Mirroring changes only the coefficients' signs, and a 90-degree rotation also transposes them.
        magnitudes = np.sqrt(np.abs(compute_spectrum(squares)))
        lower, upper = magnitudes[..., _TRIL_ROWS, _TRIL_COLUMNS], magnitudes[..., _TRIL_COLUMNS, _TRIL_ROWS]
        halves = (lower + upper)[..., 1:], np.abs(lower - upper)[..., _TRIL_ROWS != _TRIL_COLUMNS]
        centred = np.concatenate([half - half.mean(axis=-1, keepdims=True) for half in halves], axis=-1)
        return np.asarray(200 * centred / (np.sqrt(np.vecdot(centred, centred))[..., None] + 1))


def compute_dct_basis(starts: Array, ends: Array, count: int, side: int) -> Array:
    """Return (..., count, side): the first DCT-II cosines on intervals of [0, 1], integrated per pixel."""
    edges, frequencies, amplitudes = _get_dct_constants(count, side)
    positions = (edges - starts[..., None]) / (ends - starts)[..., None]
    clipped = np.minimum(np.maximum(positions, 0, dtype=np.float32), 1)
    # With the frequencies along the first axis, NumPy's inner loops are long.
    integrals = np.sin(frequencies * clipped.ravel()) * amplitudes
    integrals[0] = clipped.ravel()
    integrals = integrals.reshape(count, -1, side + 1).swapaxes(0, 1)
    return np.asarray((integrals[..., 1:] - integrals[..., :-1]).reshape(*starts.shape, count, side))


@cache
def _get_dct_constants(count: int, side: int) -> tuple[Array, Array, Array]:
    """Return the (side + 1,) pixel edges, and the cosines' (count, 1) frequencies and integral amplitudes."""
    frequencies = np.pi * np.arange(count, dtype=np.float32)[:, None]
    return np.arange(side + 1, dtype=np.float32) / side, frequencies, 2**0.5 / np.maximum(frequencies, 1)


def compute_spectrum(squares: Array) -> Array:
    """Return the (..., 8, 8) lowest DCT coefficients of square images, weighted. DC becomes 0."""
    basis = _get_spectrum_basis(squares.shape[-1])
    return np.asarray(basis @ squares @ basis.T * FREQUENCY_WEIGHTS)


@cache
def _get_spectrum_basis(side: int) -> Array:
    return compute_dct_basis(np.array(EDGE_MARGIN), np.array(1 - EDGE_MARGIN), DCT_SIZE, side)


def _resize_regions(grey: Array, boxes: Array, side: int) -> Array:
    """Return (n, regions, side, side): each box of each (height, width) image, resized by area averaging."""
    boxes = boxes[:1] if (boxes == boxes[0]).all() else boxes
    edges = np.linspace(boxes[..., :2], boxes[..., 2:], side + 1, axis=-1)
    coverage = compute_cell_coverage(edges[..., :-1], edges[..., 1:], grey.shape[1]).astype(np.float32)
    coverage /= np.maximum(coverage.sum(axis=-1, keepdims=True), 1e-9)
    return np.asarray(coverage[:, :, 1] @ grey[:, None] @ coverage[:, :, 0].mT)
