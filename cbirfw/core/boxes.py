"""Box geometry. An array of boxes has shape (..., 4), and functions of two such arrays broadcast."""

from collections.abc import Sequence

import numpy as np

from cbirfw.core.arrays import Array
from cbirfw.errors import InputError

type Box = tuple[float, float, float, float]
"""(x0, y0, x1, y1), in fractions of the width and height of the upright image."""
FULL_BOX: Box = (0.0, 0.0, 1.0, 1.0)
_MIN_BOX_SIDE = 2.0**-20


def validate_box(corners: Sequence[float] | Array) -> Box:
    """Return `corners` as a `Box`, or raise InputError if it is malformed, out of range or empty."""
    try:
        x0, y0, x1, y1 = map(float, () if isinstance(corners, str | bytes) else corners)
    except TypeError, ValueError:
        raise InputError(f"a box is four numbers x0, y0, x1, y1, not {corners!r}") from None
    box = (x0, y0, x1, y1)
    if not all(0 <= corner <= 1 for corner in box):
        raise InputError(f"the box {box} is out of range: give fractions of the image, from 0 to 1")
    if x0 >= x1 or y0 >= y1:
        raise InputError(f"the box {box} is empty: it needs x0 < x1 and y0 < y1")
    return box


def normalize_pixel_box(corners: Sequence[float], size: tuple[int, int]) -> Box:
    """Validate `corners` in pixels of an image of `size` (width, height); return them as fractions."""
    if len(corners) == 4 and not all(0 <= c <= side for c, side in zip(corners, size * 2, strict=True)):
        raise InputError(f"the box {tuple(corners)} is outside the image of {size[0]} x {size[1]} pixels")
    return validate_box(np.divide(corners, size * 2) if len(corners) == 4 else corners)


def are_valid_boxes(boxes: Array) -> bool:
    """Return whether every box is within the image and has a positive area."""
    return bool(np.all((boxes >= 0) & (boxes <= 1)) and np.all(compute_area(boxes) > 0))


def compute_area(boxes: Array) -> Array:
    return np.asarray(np.maximum(boxes[..., 2:] - boxes[..., :2], 0).prod(axis=-1))


def compute_intersection_area(a: Array, b: Array) -> Array:
    starts, ends = np.maximum(a[..., :2], b[..., :2]), np.minimum(a[..., 2:], b[..., 2:])
    return compute_area(np.concatenate([starts, ends], axis=-1))


def compute_iou(a: Array, b: Array) -> Array:
    """Return the intersection over union of `a` and `b`."""
    intersection = compute_intersection_area(a, b)
    return np.asarray(intersection / (compute_area(a) + compute_area(b) - intersection))


def find_best_iou_index(boxes: Array, box: Box) -> int:
    """Return the index of the one of (n, 4) `boxes` that has the largest IoU with `box`."""
    return int(compute_iou(boxes, np.array(box)).argmax()) if len(boxes) > 1 else 0


def transform_boxes(boxes: Array, source: Box, target: Box) -> Array:
    """Return (n, 4) `boxes` under the affine map from `source` to `target`, clipped to the image."""
    (start, end), (new_start, new_end) = np.reshape([source, target], (2, 2, 2))
    corners = (boxes.reshape(-1, 2, 2) - start) * (new_end - new_start) / (end - start) + new_start
    starts = corners[:, 0].clip(0, 1 - _MIN_BOX_SIDE)
    return np.hstack([starts, corners[:, 1].clip(starts + _MIN_BOX_SIDE, 1)])


def to_pixel_boxes(boxes: Array, size: int) -> Array:
    """Return `boxes` in integer pixels of a `size` x `size` image, each at least 1 pixel wide and high."""
    corners = np.rint(boxes * size).astype(np.intp)
    starts = np.minimum(corners[..., :2], size - 1)
    return np.concatenate([starts, np.maximum(corners[..., 2:], starts + 1)], axis=-1)


def compute_cell_coverage(starts: Array, ends: Array, cell_count: int) -> Array:
    """Return each interval's overlap with each equal cell of [0, 1]: shape (..., cell_count)."""
    edges = np.arange(cell_count + 1) / cell_count
    overlaps = np.minimum(ends[..., None], edges[1:]) - np.maximum(starts[..., None], edges[:-1])
    return np.asarray(np.maximum(overlaps, 0))


def compute_cell_weights(boxes: Array, grid_size: int) -> Array:
    """Return the fraction of each grid cell that each box covers: shape (..., grid_size, grid_size)."""
    y_weights, x_weights = (
        compute_cell_coverage(boxes[..., axis], boxes[..., axis + 2], grid_size) * grid_size
        for axis in (1, 0)
    )
    return np.asarray(y_weights[..., :, None] * x_weights[..., None, :])


def pool(maps: Array, boxes: Array) -> Array:
    """Average feature maps over boxes; return shape (n, regions, dims).

    Each cell is weighted by its overlap with the box, so a box may be smaller than a cell.

    Args:
        maps: feature maps of shape (n, height, width, dims).
        boxes: (x0, y0, x1, y1) in fractions of the map, of shape (n, regions, 4).

    >>> pool(np.arange(4.0).reshape(1, 2, 2, 1), np.array([[[0, 0, 1, 0.5]]]))
    array([[[0.5]]])
    """
    n, height, width, dims = maps.shape
    y_weights, x_weights = (
        (coverage / coverage.sum(axis=-1, keepdims=True)).astype(np.float32)
        for coverage in (
            compute_cell_coverage(boxes[..., 1], boxes[..., 3], height),
            compute_cell_coverage(boxes[..., 0], boxes[..., 2], width),
        )
    )
    row_means = (y_weights @ maps.reshape(n, height, width * dims)).reshape(n, -1, width, dims)
    return np.asarray((x_weights[:, :, None, :] @ row_means)[:, :, 0])
