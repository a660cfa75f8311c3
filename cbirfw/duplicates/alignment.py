"""Registration of two images, and classification of the area that only one of them covers.

A mapping leads from the first image's plane to the second's. In an image's plane, points are complex
numbers and the longer side has length 1.
"""

from contextlib import suppress
from typing import Literal, NamedTuple

import cv2
import numpy as np

from cbirfw.core.arrays import Array, Pixels
from cbirfw.core.boxes import FULL_BOX
from cbirfw.local.keypoints import AffineTransform, box_to_polygon, compute_polygon_area

_ECC_CRITERIA = cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 20, 1e-3
_BORDER_WIDTH = 3  # pixels along the edge of the overlap, which resampling mixes with the outside
_MARGIN_IMAGE_SIDE = 480
_SEAM_RADIUS = 6


class AlignedPair(NamedTuple):
    """The overlap of two images, on one grid that is no finer than either."""

    first: Array
    second: Array
    """(height, width, 3) float32 each."""
    mask: Array
    """(height, width): true where both have pixels."""
    grid: AffineTransform
    """From the grid's pixels to the first image's plane."""


class Margin(NamedTuple):
    """The part of an image outside the overlap."""

    kind: Literal["none", "continuation", "frame", "other_image"]
    area_fraction: float
    detail_fraction: float = 0
    """The fraction of the margin that has edges."""


def align_images(
    first: Pixels, second: Pixels, mapping: AffineTransform, max_side: int
) -> AlignedPair | None:
    """Resample the overlap with at most `max_side` pixels a side. Return None if it is negligible."""
    overlap = compute_overlap(first, second, mapping)
    if not len(overlap):
        return None
    width, height = np.ptp(overlap.real), np.ptp(overlap.imag)
    density = min(max(first.shape[:2]), max(second.shape[:2]) * mapping.scale, max_side / max(width, height))
    size = round(width * density), round(height * density)
    if min(size) < 8 * _BORDER_WIDTH:
        return None
    grid = AffineTransform(
        1 / density, 0, complex(overlap.real.min(), overlap.imag.min()) + (0.5 + 0.5j) / density
    )
    mask = _rasterise_polygon(grid.invert()(overlap), size[::-1])
    mask = cv2.erode(mask, make_kernel(2 * _BORDER_WIDTH + 1), borderValue=0)
    if mask.mean() < 0.2:
        return None
    return AlignedPair(_warp(first, grid, size), _warp(second, mapping.compose(grid), size), mask > 0, grid)


def refine_mapping(
    first: Pixels, second: Pixels, mapping: AffineTransform, max_side: int
) -> tuple[AffineTransform, float]:
    """Return the mapping refined by ECC (Evangelidis and Psarakis 2008), and the correlation of detail."""
    if pair := align_images(first, second, mapping, max_side):
        with suppress(cv2.error):  # raised if the images do not correlate
            correlation, warp = cv2.findTransformECC(
                _normalise_contrast(pair.first),
                _normalise_contrast(pair.second),
                np.eye(2, 3, dtype=np.float32),
                cv2.MOTION_AFFINE,
                _ECC_CRITERIA,
                pair.mask.view(np.uint8),
                3,
            )
            return mapping.compose(pair.grid).compose(AffineTransform.from_matrix(warp)).compose(
                pair.grid.invert()
            ), correlation
    return mapping, 0.0


def compute_overlap(first: Pixels, second: Pixels, mapping: AffineTransform) -> Array:
    """Return the corners of the overlap in the first image's plane."""
    first_outline, second_outline = get_outline(first), mapping.invert()(get_outline(second))
    area, corners = cv2.intersectConvexConvex(
        _to_points(1000 * first_outline), _to_points(1000 * second_outline)
    )
    return corners.reshape(-1, 2) @ np.array([1, 1j]) / 1000 if area > 0 else np.zeros(0, complex)


def classify_margin(image: Pixels, overlap: Array, is_camera_photo: bool) -> Margin:
    """Classify the area outside `overlap`, a polygon in this image's plane."""
    outline = get_outline(image)
    fraction = 1 - compute_polygon_area(overlap) / compute_polygon_area(outline)
    luma = to_grey(downscale(image, _MARGIN_IMAGE_SIDE)).astype(np.float32)
    corners = overlap * max(luma.shape) - (0.5 + 0.5j)
    outside = cv2.dilate(_rasterise_polygon(corners, luma.shape), make_kernel(7)) == 0
    if fraction < 0.03 or not outside.any():
        return Margin("none", fraction)
    contrast = compute_local_range(blur(luma, 0.8), 3)
    detail_fraction, tone = float((contrast[outside] > 10).mean()), np.median(luma[outside])
    # Uniform bars may have no seam, as black ones beside a dark photo. A clipped tone may be part of a scene.
    is_uniform = (abs(luma[outside] - tone) <= 4).mean() > 0.85
    if is_uniform and 4 < tone < 251 and not is_camera_photo:
        return Margin("frame", fraction, detail_fraction)
    if not _has_seam(luma, corners):
        return Margin("continuation", fraction, detail_fraction)
    # A textured area of 32 x 32 pixels is larger than an app's icon.
    has_photo = cv2.blur(((contrast > 3) & outside).astype(np.float32), (32, 32)).max() > 0.95
    is_plain = detail_fraction < 0.3 and (contrast[outside] > 1.5).mean() < 0.5 and not has_photo
    # A patterned frame surrounds the image. A tile of a collage is smaller, or off centre.
    is_inset = fraction < 0.7 and min(overlap.real.min(), overlap.imag.min()) > 0.01
    is_centred = is_inset and abs(overlap.mean() - outline.mean()) < 0.03
    return Margin("frame" if is_plain or is_centred else "other_image", fraction, detail_fraction)


def _has_seam(luma: Array, corners: Array) -> bool:
    """Return whether an edge follows most of the polygon, where that is not the image's border."""
    offsets, (height, width) = np.arange(-_SEAM_RADIUS, _SEAM_RADIUS + 1), luma.shape
    sides = [np.zeros((0, len(offsets) - 2))]
    for start, end in zip(corners, np.roll(corners, -1), strict=True):
        if (length := abs(end - start)) > 2:
            points = np.linspace(start, end, int(length))[:, None] + 1j * (end - start) / length * offsets
            x, y = points.real[:, _SEAM_RADIUS], points.imag[:, _SEAM_RADIUS]
            is_interior = (np.minimum(x, y) > 2) & (x < width - 3) & (y < height - 3)
            profiles = cv2.remap(luma, _to_points(points), None, cv2.INTER_LINEAR, None, cv2.BORDER_REPLICATE)
            sides.append(abs(profiles[:, 2:] - profiles[:, :-2])[is_interior])
    if not len(gradients := np.concatenate(sides)):
        return False
    beside = np.minimum(gradients[:, :3].max(axis=1), gradients[:, 8:].max(axis=1))
    return bool((gradients[:, 4:7].max(axis=1) > 2 * beside + 6).mean() > 0.55)


def get_outline(image: Pixels) -> Array:
    height, width = image.shape[:2]
    return box_to_polygon(FULL_BOX, complex(width, height) / max(height, width))


def downscale(image: Pixels, max_side: float) -> Pixels:
    height, width = image.shape[:2]
    factor = min(1, max_side / max(height, width))
    size = max(1, round(width * factor)), max(1, round(height * factor))
    return np.asarray(cv2.resize(image, size, interpolation=cv2.INTER_AREA), np.uint8)


def to_grey(image: Array) -> Array:
    return cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)


def blur(image: Array, sigma: float) -> Array:
    return cv2.GaussianBlur(image, (0, 0), sigma)


def make_kernel(side: int) -> Array:
    return np.ones((side, side), np.uint8)


def compute_local_range(image: Array, side: int) -> Array:
    return cv2.morphologyEx(image, cv2.MORPH_GRADIENT, make_kernel(side))


def _to_points(points: Array) -> Array:
    return np.stack([points.real, points.imag], axis=-1).astype(np.float32)


def _rasterise_polygon(corners: Array, shape: tuple[int, ...]) -> Array:
    return cv2.fillConvexPoly(np.zeros(shape, np.uint8), np.rint(_to_points(corners)).astype(np.int32), 1)


def _normalise_contrast(image: Array) -> Array:
    """Return band-pass luma of uniform contrast, so that neither lighting nor a caption dominates."""
    luma = blur(to_grey(image), 1)
    detail = luma - blur(luma, 4)
    return np.asarray(detail / np.sqrt(blur(detail**2, 4) + 4))


def _warp(image: Pixels, grid: AffineTransform, size: tuple[int, int]) -> Array:
    """Sample the image on a pixel grid, given the mapping from that grid to the image's plane."""
    height, width = image.shape[:2]
    small = downscale(image, 1.5 / grid.scale)
    scales = max(height, width) * np.array([[small.shape[1] / width], [small.shape[0] / height]])
    matrix, flags = grid.matrix * scales - [0, 0, 0.5], cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP
    warped = cv2.warpAffine(small, matrix, size, flags=flags, borderMode=cv2.BORDER_REPLICATE)
    return warped.astype(np.float32)
