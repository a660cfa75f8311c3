"""Verification of a proposed copy on decoded pixels, at spatial frequencies that the miniatures lack.

The two images are registered by ECC maximisation (Evangelidis and Psarakis 2008) and compared after a
band-pass filter. Unrelated images with the same coarse layout are uncorrelated in that band. Documents can
share most of their detail and still differ, so they must also match locally, everywhere in their overlap.

A transform is a 3 x 3 affine matrix between unit squares, applied to the column vector (x, y, 1).
"""

from functools import cached_property
from typing import NamedTuple

import cv2
import numpy as np

from cbirfw.core.arrays import Array
from cbirfw.descriptors.miniature import EDGE_MARGIN, QUANTIZED_LUMA_WEIGHTS, Miniature, detect_content_boxes
from cbirfw.errors import ImageError
from cbirfw.rerankers.base import ImageBatch

_PHOTO_DECODE_SIDE, _DOCUMENT_DECODE_SIDE = 256, 768
_FINE_SIGMA, _COARSE_SIGMA, _WINDOW_SIGMA = 1, 2, 4  # in grid pixels
_ECC_CRITERIA = cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 15, 3e-3
_NOISE_VARIANCE = 0.05  # of the band, in squared grey levels; low, so that faint texture counts as evidence
# Grid side: minimum correlation. The last level decides; the others register, and reject early.
_PYRAMID = {32: 0.45, 64: 0.45, 128: 0.65}
_CENTRE_BOX = 0.25, 0.25, 0.75, 0.75  # relative to the region inside the query's borders

# A residual is 0 for identical detail, and about 1 for uncorrelated detail or detail in one image only.
_MAX_CENTRE_RESIDUAL, _MAX_LOCAL_RESIDUAL = 0.5, 0.4
_RESIDUAL_REGULARISER = 0.3  # for bands of unit variance; suppresses the noise of blank areas

_STROKE_KERNEL = np.ones((7, 7), np.uint8)  # A stroke is thinner than this, at `_PHOTO_DECODE_SIDE`.
_BACKGROUND_STRIDE, _BACKGROUND_KERNEL_SIZE = 8, 11  # The median's window is a third of the side.
_BLANK_TOLERANCE, _STROKE_CONTRAST = 4, 12  # in grey levels
_MIN_BLANK_FRACTION, _MIN_TEXT_FRACTION = 0.4, 0.5
_DOCUMENT_GRID_SIDE = 640  # Resolves the words of 10-point text on an A4 page.
_OVERLAP_MARGIN = 0.02  # of the grid side; the filters mix the overlap's boundary with what lies outside


class CopyHypothesis(NamedTuple):
    """How the query maps onto a result: it is trimmed, transposed and flipped, in that order."""

    window: Array
    """((y0, y1), (x0, x1)): the region of the result that matches the query without its `EDGE_MARGIN`."""
    flip_y: bool
    flip_x: bool
    transpose: bool
    trim_borders: bool


class CopyVerifier:
    """Verifies hypotheses about the first image of `examples`, which is decoded once per resolution."""

    def __init__(self, examples: ImageBatch, results: ImageBatch) -> None:
        self._examples, self._results = examples, results

    def is_copy(self, index: int, hypothesis: CopyHypothesis) -> bool:
        """Return whether the pixels of the result at `index` confirm `hypothesis`.

        An image whose file is unavailable or cannot be decoded confirms nothing.
        """
        try:
            return self._compare_pixels(index, hypothesis)
        except ImageError:
            return False

    def _compare_pixels(self, index: int, hypothesis: CopyHypothesis) -> bool:
        to_query, to_result = self._get_initial_transforms(hypothesis)
        query, result = self._photo_query, _decode_grey(self._results, index, _PHOTO_DECODE_SIDE)
        for side, min_correlation in _PYRAMID.items():
            to_result, correlation = _register_images(query, result, to_query, to_result, side)
            if correlation < min_correlation:
                return False

        # Different photos can share a frame or a screenshot's interface, which alone may correlate enough.
        query_to_result = to_result @ np.linalg.inv(to_query)
        to_centre = self._inner_transform @ _make_box_transform(*_CENTRE_BOX)
        side = round(max(_PYRAMID) * np.sqrt(np.linalg.det(to_centre) / np.linalg.det(to_query)))
        residual = _compute_mean_residual(query, result, to_centre, query_to_result @ to_centre, side)
        if residual > _MAX_CENTRE_RESIDUAL:
            return False

        # A trimmed query may be only a letterhead, so documents are compared on their whole overlap.
        to_query = _find_overlap(query_to_result)
        to_result = query_to_result @ to_query
        if not all(_is_document(*pair) for pair in ((query, to_query), (result, to_result))):
            return True
        query, result = self._document_query, _decode_grey(self._results, index, _DOCUMENT_DECODE_SIDE)
        to_result, _ = _register_images(query, result, to_query, to_result, _DOCUMENT_GRID_SIDE // 2)
        return _compute_max_residual(query, result, to_query, to_result) <= _MAX_LOCAL_RESIDUAL

    def _get_initial_transforms(self, hypothesis: CopyHypothesis) -> tuple[Array, Array]:
        """Return the transforms from the comparison grid to the query and to the result."""
        flip_x, flip_y = hypothesis.flip_x, hypothesis.flip_y
        (y0, y1), (x0, x1) = hypothesis.window
        axes = [1, 0, 2] if hypothesis.transpose else [0, 1, 2]
        orientation = _make_box_transform(flip_x, flip_y, not flip_x, not flip_y)[:, axes]
        without_margin = _make_box_transform(EDGE_MARGIN, EDGE_MARGIN, 1 - EDGE_MARGIN, 1 - EDGE_MARGIN)
        to_result = _make_box_transform(x0, y0, x1, y1) @ np.linalg.solve(without_margin, orientation)
        return self._inner_transform if hypothesis.trim_borders else np.eye(3), to_result

    @cached_property
    def _inner_transform(self) -> Array:
        """From the unit square to the region inside the query's borders, as `Miniature` detects them."""
        grey = self._examples.pixels(Miniature.input_size, [0]) @ QUANTIZED_LUMA_WEIGHTS
        return _make_box_transform(*detect_content_boxes(grey.astype(np.uint8))[0])

    @cached_property
    def _photo_query(self) -> Array:
        return _decode_grey(self._examples, 0, _PHOTO_DECODE_SIDE)

    @cached_property
    def _document_query(self) -> Array:
        return _decode_grey(self._examples, 0, _DOCUMENT_DECODE_SIDE)


def _decode_grey(images: ImageBatch, index: int, side: int) -> Array:
    return np.asarray(cv2.cvtColor(images.pixels(side, [index])[0], cv2.COLOR_RGB2GRAY))


def _make_box_transform(x0: float, y0: float, x1: float, y1: float) -> Array:
    """Return the transform that maps (0, 0) to (x0, y0) and (1, 1) to (x1, y1)."""
    return np.array([[x1 - x0, 0, x0], [0, y1 - y0, y0], [0, 0, 1]], np.float64)


def _make_pixel_transform(width: int, height: int) -> Array:
    """Return the transform from the unit square to OpenCV's coordinates, whose integers are pixel centres."""
    return _make_box_transform(-0.5, -0.5, width - 0.5, height - 0.5)


def _find_overlap(query_to_result: Array) -> Array:
    """Return the transform from the unit square to the result's bounding box, clipped to the query."""
    corners = np.linalg.solve(query_to_result, [[0, 1, 0, 1], [0, 0, 1, 1], [1, 1, 1, 1]])[:2].clip(0, 1)
    return _make_box_transform(*corners.min(axis=1), *corners.max(axis=1))


def _resample_image(image: Array, transform: Array, side: int, border: int = cv2.BORDER_REPLICATE) -> Array:
    """Return `image` on a float32 (side, side) grid. `transform` maps the grid into `image`."""
    # `warpAffine` does not filter, so the image is first reduced to at most 1.5 pixels per grid pixel.
    extents = np.linalg.norm(transform[:2, :2], axis=1).clip(1 / side)
    width, height = np.rint(1.5 * side / extents).clip(1, len(image)).astype(int).tolist()
    reduced = cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA).astype(np.float32)
    matrix = (
        _make_pixel_transform(width, height) @ transform @ np.linalg.inv(_make_pixel_transform(side, side))
    )
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(reduced, matrix[:2], (side, side), flags=flags, borderMode=border)


def _blur_image(image: Array, sigma: float) -> Array:
    return cv2.GaussianBlur(image, (0, 0), sigma)


def _extract_band(image: Array, transform: Array, side: int) -> Array:
    """Return the difference of Gaussians of `image` on a (side, side) grid."""
    resampled = _resample_image(image, transform, side)
    return np.asarray(_blur_image(resampled, _FINE_SIGMA) - _blur_image(resampled, _COARSE_SIGMA))


def _extract_normalised_band(image: Array, transform: Array, side: int) -> Array:
    """Return the band at unit local contrast, so that neither a horizon nor a bold caption dominates."""
    band = _extract_band(image, transform, side)
    return np.asarray(band / np.sqrt(_blur_image(band**2, _WINDOW_SIGMA) + _NOISE_VARIANCE))


def _register_images(
    query: Array, result: Array, to_query: Array, to_result: Array, side: int
) -> tuple[Array, float]:
    """Return `to_result` refined on a (side, side) grid, and the correlation of the two bands."""
    fixed = _extract_normalised_band(query, to_query, side)
    moving = _extract_normalised_band(result, to_result, side)
    identity = np.eye(2, 3, dtype=np.float32)
    try:
        correlation, warp = cv2.findTransformECC(
            fixed, moving, identity, cv2.MOTION_AFFINE, _ECC_CRITERIA, np.ones((side, side), np.uint8), 1
        )
    except cv2.error:  # ECC does not converge on uncorrelated or uniform images.
        return to_result, 0.0
    to_pixels = _make_pixel_transform(side, side)
    return to_result @ np.linalg.solve(to_pixels, np.vstack([warp, [0, 0, 1]]) @ to_pixels), correlation


def _compute_mean_residual(
    query: Array, result: Array, to_query: Array, to_result: Array, side: int
) -> float:
    """Return the squared difference of the two normalised bands, relative to their energy."""
    first = _extract_normalised_band(query, to_query, side)
    second = _extract_normalised_band(result, to_result, side)
    return float(np.mean((first - second) ** 2) / (np.mean(first**2 + second**2) + _RESIDUAL_REGULARISER))


def _is_document(image: Array, transform: Array) -> bool:
    """Return whether the region is largely blank, and most of its thin strokes lie on that background.

    The background may be unevenly lit, and lighter or darker than the strokes. An object photographed on a
    plain background is not a document: its fine detail lies inside the object.
    """
    region = _resample_image(image, transform, _PHOTO_DECODE_SIDE).astype(np.uint8)
    for polarity in region, ~region:
        without_strokes = cv2.morphologyEx(polarity, cv2.MORPH_CLOSE, _STROKE_KERNEL)
        subsampled = without_strokes[::_BACKGROUND_STRIDE, ::_BACKGROUND_STRIDE]
        background = cv2.resize(cv2.medianBlur(subsampled, _BACKGROUND_KERNEL_SIZE), region.shape)
        is_blank = cv2.absdiff(polarity, background) <= _BLANK_TOLERANCE
        is_stroke = without_strokes - polarity > _STROKE_CONTRAST
        is_text = is_stroke & (cv2.absdiff(without_strokes, background) <= _STROKE_CONTRAST)
        if is_blank.mean() >= _MIN_BLANK_FRACTION and is_text.sum() > _MIN_TEXT_FRACTION * is_stroke.sum():
            return True
    return False


def _compute_max_residual(query: Array, result: Array, to_query: Array, to_result: Array) -> float:
    """Return the largest local squared difference of the two bands, relative to their local energy."""
    side = _DOCUMENT_GRID_SIDE
    is_inside = _resample_image(np.ones_like(result), to_result, side, cv2.BORDER_CONSTANT) > 0.5
    kernel = np.ones((2 * round(_OVERLAP_MARGIN * side) + 1,) * 2, np.uint8)
    mask = cv2.erode(is_inside.view(np.uint8), kernel, borderValue=(0,)).astype(np.float32)
    bands = _extract_band(query, to_query, side) * mask, _extract_band(result, to_result, side) * mask
    first, second = (band / (band.std() or 1) for band in bands)
    energy = _blur_image(first**2 + second**2, _WINDOW_SIGMA) + _RESIDUAL_REGULARISER
    return float((_blur_image((first - second) ** 2, _WINDOW_SIGMA) / energy).max())
