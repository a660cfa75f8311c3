"""The descriptor of the `classic` preset: joint histograms that are invariant to horizontal mirroring.

An image is 8 x 8 cells of 8 x 8 pixels, so the pixels of a cell that fall in a bin are one 64-bit mask.
Arrays of masks have the shape (bins, images, cells). A joint histogram then costs an AND and a
population count for each mask, instead of a look-up and an increment for each pixel.
"""

from collections.abc import Iterable, Sequence
from functools import cache, reduce
from typing import ClassVar

import numpy as np

from cbirfw.core.arrays import Array, Pixels
from cbirfw.core.boxes import compute_cell_coverage, to_pixel_boxes
from cbirfw.descriptors.base import Descriptor

CELLS_PER_SIDE = 8
CELL_SIDE = 8
IMAGE_SIDE = CELLS_PER_SIDE * CELL_SIDE

Y_AXIS, X_AXIS = 1, 2
# The boundaries between hues, at 15, 45, ... 165 degrees so that no pure colour lies on one,
# as coefficients of green - blue and red - green.
HUE_BOUNDARIES = ((11, -4), (4, -11), (-4, -15), (-11, -15), (-15, -11), (-15, -4))


def compute_threshold_masks(values: Array, thresholds: Iterable[int]) -> Array:
    """Return a mask for each threshold, of the pixels of (n, 64, 64) `values` that exceed it."""
    cell_rows = values.view(f"V{CELL_SIDE * values.itemsize}").reshape(
        -1, CELLS_PER_SIDE, CELL_SIDE, CELLS_PER_SIDE
    )
    by_cell = cell_rows.swapaxes(2, 3).ravel().view(values.dtype)
    words = np.array([np.packbits(by_cell > threshold) for threshold in thresholds]).view(np.uint64)
    return words.reshape(len(words), len(values), CELLS_PER_SIDE * CELLS_PER_SIDE)


def to_bin_masks(threshold_masks: Array) -> Array:
    """Convert the masks of ascending thresholds to those of the bins below, between and above them."""
    return np.concatenate(
        [~threshold_masks[:1], threshold_masks[:-1] ^ threshold_masks[1:], threshold_masks[-1:]]
    )


def compute_bin_masks(values: Array, edges: Sequence[int]) -> Array:
    """Return the masks of (n, 64, 64) `values` for ascending bin `edges`. An edge is in the lower bin."""
    return to_bin_masks(compute_threshold_masks(values, edges))


def compute_signed_bin_masks(values: Array, edges: Sequence[int]) -> Array:
    """Return `compute_bin_masks` with `edges` mirrored about zero."""
    return compute_bin_masks(values, [*(-edge - 1 for edge in reversed(edges)), *edges])


def combine_masks(*masks: Array) -> Array:
    """Return the masks of the joint histogram: the Cartesian product of the arguments' bins."""
    return reduce(lambda a, b: (a[:, None] & b).reshape(-1, *b.shape[1:]), masks)


def compute_region_histograms(masks: Iterable[Array], boxes: Array) -> Array:
    """Return normalised (n, regions, bins) histograms for (n, regions, 4) `boxes`.

    A cell is weighted by the number of its pixels in the box. All sums are integers that float32
    represents exactly, so the result does not depend on the summation order.
    """
    counts = np.concatenate([np.bitwise_count(mask) for mask in masks], dtype=np.float32)
    corners = to_pixel_boxes(boxes, IMAGE_SIDE) / IMAGE_SIDE
    coverage = compute_cell_coverage(corners[..., :2], corners[..., 2:], CELLS_PER_SIDE)
    coverage = (coverage * IMAGE_SIDE).astype(np.float32)
    weights = (coverage[..., 1, :, None] * coverage[..., 0, None, :]).reshape(*boxes.shape[:2], -1)
    histograms: Array = weights @ counts.transpose(1, 2, 0)
    histograms /= weights.sum(axis=-1, keepdims=True) * CELL_SIDE**2
    return histograms


def compute_feature_masks(images: Pixels) -> dict[str, Array]:
    """Return the masks of each feature group for (n, 64, 64, 3) `images`."""
    red, green, blue = np.ascontiguousarray(np.moveaxis(images, -1, 0), np.int16)
    luma = (red + 2 * green + blue) >> 2
    red_green, yellow_blue = red - green, ((red + green) >> 1) - blue
    max_channel = np.maximum(np.maximum(red, green), blue)
    min_channel = np.minimum(np.minimum(red, green), blue)
    chroma = max_channel - min_channel
    hues = compute_hue_masks(green - blue, red_green)
    differences = [shift_plane(luma, offset, axis) - luma for axis in (Y_AXIS, X_AXIS) for offset in (-1, 1)]
    return {
        "colour": compute_colour_masks(hues, chroma, luma),
        "saturation": compute_saturation_masks(hues, chroma, max_channel),
        "texture": compute_texture_masks(*differences),
        "patterns": compute_lbp_masks(*differences),
        "edges": compute_edge_masks(luma, red_green, yellow_blue),
        "shading": compute_shading_masks(luma, red_green),
        "shadows": compute_dark_channel_masks(min_channel),
    }


def compute_hue_masks(green_blue: Array, red_green: Array) -> Array:
    """Return the masks of 12 hue sectors, each the difference of two adjacent half-planes."""
    half_planes = np.concatenate(
        [compute_threshold_masks(a * green_blue + b * red_green, [0]) for a, b in HUE_BOUNDARIES]
    )
    half_planes = np.concatenate([half_planes, ~half_planes])
    return np.asarray(half_planes & ~np.roll(half_planes, -1, axis=0))


def compute_colour_masks(hues: Array, chroma: Array, luma: Array) -> Array:
    """Return the masks of grey and 12 hues at two chroma levels, by luma (Swain and Ballard 1991)."""
    chroma_masks = compute_bin_masks(chroma, (10, 44))
    colour_masks = np.concatenate([chroma_masks[:1], combine_masks(chroma_masks[1:], hues)])
    return combine_masks(colour_masks, compute_bin_masks(luma, (40, 85, 135, 190)))


def compute_saturation_masks(hues: Array, chroma: Array, max_channel: Array) -> Array:
    """Return the masks of six hues by saturation, which does not depend on the illumination level."""
    brightness = max_channel + 8  # Near black, chroma is mostly noise.
    threshold_masks = np.concatenate(
        [compute_threshold_masks(25 * chroma - threshold * brightness, [0]) for threshold in (2, 5, 10, 16)]
    )
    return combine_masks(hues[::2] | hues[1::2], to_bin_masks(threshold_masks))


def compute_texture_masks(up: Array, down: Array, left: Array, right: Array) -> Array:
    """Return the masks of the vertical by the horizontal second derivative of luma."""
    return combine_masks(
        *(compute_signed_bin_masks(derivative, (4, 14, 40)) for derivative in (up + down, left + right))
    )


def compute_lbp_masks(*differences: Array) -> Array:
    """Return the masks of local binary patterns on four neighbours (Ojala et al. 1996)."""
    up, down, left, right = (compute_threshold_masks(difference, [2]) for difference in differences)
    return combine_masks(
        to_bin_masks(up), to_bin_masks(down), to_bin_masks(np.concatenate([left | right, left & right]))
    )


def compute_edge_masks(luma: Array, red_green: Array, yellow_blue: Array) -> Array:
    """Return the joint masks of the vertical gradients of luma and both opponent colour channels."""
    channels = ((luma, (4, 20)), (red_green, (3,)), (yellow_blue, (3,)))
    return combine_masks(
        *(compute_signed_bin_masks(shift_plane(plane, 2, Y_AXIS) - plane, edges) for plane, edges in channels)
    )


def compute_shading_masks(luma: Array, red_green: Array) -> Array:
    """Return the masks of luma, by whether red minus green rises or falls towards the brighter side."""
    luma_gradient, red_gradient = (
        shift_plane(plane, 1, X_AXIS) - shift_plane(plane, -1, X_AXIS) for plane in (luma, red_green)
    )
    luma_masks = compute_bin_masks(luma, (15, 40, 70, 105, 140, 180, 220))
    return combine_masks(compute_signed_bin_masks(red_gradient * np.sign(luma_gradient), (3,)), luma_masks)


def compute_dark_channel_masks(min_channel: Array) -> Array:
    """Return the masks of the dark channel, which depends on haze and exposure (He et al. 2009)."""
    return compute_bin_masks(min_channel, (0, 2, 5, 9, 14, 20, 28, 38, 50, 70))


def shift_plane(plane: Array, offset: int, axis: int) -> Array:
    """Return each pixel's neighbour at `offset` along `axis`, or the pixel itself if there is none."""
    shifted = plane.copy()
    head, tail = slice(None, -abs(offset)), slice(abs(offset), None)
    target, source = (head, tail) if offset > 0 else (tail, head)
    shifted.swapaxes(0, axis)[target] = plane.swapaxes(0, axis)[source]
    return shifted


class Classic(Descriptor):
    """Histograms of colour, saturation, texture, patterns, edges, shading and shadows. It needs no model.

    A value is the fourth root of a bin's frequency, scaled to 0-255, so that rare bins also affect the
    Euclidean distance (power normalisation: Perronnin et al. 2010).

    >>> Classic().vector(np.zeros((64, 64, 3), np.uint8)).shape
    (296,)
    """

    version: ClassVar[int] = 2
    input_size: ClassVar[int] = IMAGE_SIDE
    precision: ClassVar[str] = "uint8"

    def describe(self, images: Pixels, boxes: Array) -> Array:
        histograms = compute_region_histograms(compute_feature_masks(images).values(), boxes)
        return np.asarray(255 * np.sqrt(np.sqrt(histograms)))

    def groups(self) -> dict[str, int]:
        return dict(_get_group_sizes())


@cache
def _get_group_sizes() -> dict[str, int]:
    blank = np.zeros((1, IMAGE_SIDE, IMAGE_SIDE, 3), np.uint8)
    return {feature: len(masks) for feature, masks in compute_feature_masks(blank).items()}
