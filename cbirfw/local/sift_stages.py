"""The stages of SIFT: scale space, extrema, keypoint selection, orientations and gradient histograms.

This module imports OpenCV, so `Sift.detect` imports it on first use. Positions are complex numbers x + iy.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import cv2
import numpy as np

from cbirfw.core.arrays import Array, Pixels

LAYERS_PER_OCTAVE = 3
BASE_SIGMA = 1.1
"""The blur of an octave's first layer, in that octave's pixels."""
_MIN_OCTAVE_SIDE, _BORDER_WIDTH = 16, 3
_MIN_CONTRAST = 0.5  # in grey levels of 255
_MAX_CURVATURE_RATIO = 12  # Lowe's edge threshold
_DILATION_KERNEL = np.ones((3, 3), np.uint8)

_SELECTION_GRID_SIDE, _RADIUS_EXPONENT, _CELL_RANK_EXPONENT = 16, 0.7, 0.4
_SALIENCY_MAP_SIDE, _SALIENCY_SIGMA = 384, 4.0
_REFERENCE_COUNT, _MIN_SALIENT_DEVIATION, _MAX_SALIENCY = 1000, 1.2, 6
_MIN_SPREADS = np.array([[3], [3], [0.1]])  # red - green, blue - green, diagonal gradient

SPATIAL_BINS, ORIENTATION_BINS = 4, 8
_ANGLE_PATCH_SIDE, _ANGLE_BINS, _MIN_PEAK_RATIO = 11, 36, 0.8  # for orientation assignment
_PATCH_SIDE, _RADII_PER_CELL = 18, 2.6  # for descriptors


def iter_octaves(grey: Array, initial_sigma: float) -> Iterator[list[Array]]:
    """Yield the Gaussian layers of each octave of a float32 image whose own blur is `initial_sigma`."""
    sigmas = BASE_SIGMA * 2 ** (np.arange(LAYERS_PER_OCTAVE + 3) / LAYERS_PER_OCTAVE)
    base = _blur_image(grey, np.sqrt(BASE_SIGMA**2 - initial_sigma**2))
    while min(base.shape) >= _MIN_OCTAVE_SIDE:
        layers = [base]
        for previous_sigma, sigma in pairwise(sigmas):
            layers.append(_blur_image(layers[-1], np.sqrt(sigma**2 - previous_sigma**2)))
        yield layers
        base = np.ascontiguousarray(layers[LAYERS_PER_OCTAVE][::2, ::2])


def _blur_image(image: Array, sigma: float) -> Array:
    kernel_size = 2 * round(2.7 * sigma) + 1
    return cv2.GaussianBlur(image, (kernel_size, kernel_size), sigma)


def find_dog_extrema(layers: list[Array]) -> Array:
    """Return one octave's difference-of-Gaussians extrema: (n, 4) of subpixel x, y, layer, and contrast."""
    height, width = layers[0].shape
    responses = np.empty((len(layers) - 1, height, width), np.float32)
    for response, (lower, upper) in zip(responses, pairwise(layers), strict=True):
        cv2.absdiff(upper, lower, response)
    layer_peaks = []
    for layer in range(1, LAYERS_PER_OCTAVE + 1):
        plane = responses[layer]
        peaks = np.flatnonzero((plane >= cv2.dilate(plane, _DILATION_KERNEL)) & (plane > _MIN_CONTRAST))
        y, x = np.divmod(peaks, width)
        is_inside = (np.minimum(x, y) >= _BORDER_WIDTH) & (x < width - _BORDER_WIDTH)
        layer_peaks.append(peaks[is_inside & (y < height - _BORDER_WIDTH)] + layer * plane.size)
    peaks, values = np.concatenate(layer_peaks), responses.ravel()
    strides = np.array([1, width, height * width])
    peaks = peaks[values[peaks] >= np.maximum(values[peaks - strides[2]], values[peaks + strides[2]])]
    cubes = values[np.tensordot(strides, np.mgrid[-1:2, -1:2, -1:2], 1)[..., None] + peaks]
    offsets, is_valid = _refine_extrema(cubes)
    positions = np.array(np.unravel_index(peaks, responses.shape)[::-1]) + offsets
    return np.column_stack([*positions, values[peaks]])[is_valid]


def _refine_extrema(cubes: Array) -> tuple[Array, Array]:
    """Fit quadratics to (3, 3, 3, n) neighbourhoods. Return (3, n) offsets, and a mask of non-edge maxima."""
    centre, plane = cubes[1, 1, 1], cubes[:, :, 1]
    lines = np.array([cubes[:, 1, 1], cubes[1, :, 1], cubes[1, 1, :]])
    (dx, dy, ds), (xx, yy, ss) = (lines[:, 2] - lines[:, 0]) / 2, lines[:, 0] + lines[:, 2] - 2 * centre
    xy = (plane[2, 2] + plane[0, 0] - plane[0, 2] - plane[2, 0]) / 4
    determinant = xx * yy - xy**2
    is_blob = _MAX_CURVATURE_RATIO * (xx + yy) ** 2 < (_MAX_CURVATURE_RATIO + 1) ** 2 * determinant
    determinant[~is_blob] = 1
    offsets = [(xy * dy - yy * dx) / determinant, (xy * dx - xx * dy) / determinant, ds / (1e-6 - ss)]
    return np.clip(offsets, -1, 1), is_blob & (centre >= cubes.max(axis=(0, 1, 2)) * 0.98)


def rank_keypoints(pixels: Pixels, positions: Array, radii: Array, contrast: Array) -> Array:
    """Return the (n,) keypoint indices, best first. `positions` are in units of the image's longer side.

    The score rises with contrast; with radius, since large keypoints survive downscaling; and with saliency,
    so that a page's text does not displace its stamp. It falls with the keypoint's rank in its grid cell.
    """
    scores = contrast * radii**_RADIUS_EXPONENT
    scores *= _compute_saliency(pixels, positions, np.argsort(-scores)[:_REFERENCE_COUNT])
    x, y = ((values * _SELECTION_GRID_SIDE).astype(np.intp) for values in (positions.real, positions.imag))
    cells = x * _SELECTION_GRID_SIDE + y
    order = np.lexsort((-scores, cells))
    ranks = np.arange(len(order)) - np.searchsorted(cells[order], cells[order])
    return np.asarray(order[np.argsort(-scores[order] / (1 + ranks) ** _CELL_RANK_EXPONENT, kind="stable")])


def _compute_saliency(pixels: Pixels, positions: Array, reference_indices: Array) -> Array:
    """Return (n,) factors from 1 up: how far local colour or diagonal gradients deviate from the reference.

    In a photo the reference keypoints vary so much that nearly all factors are 1.
    """
    scale = _SALIENCY_MAP_SIDE / max(pixels.shape[:2])
    size = [max(1, round(side * scale)) for side in pixels.shape[1::-1]]
    red, green, blue = cv2.split(cv2.resize(cv2.blur(pixels, (3, 3)), size).astype(np.float32))
    intensity = cv2.GaussianBlur(red + green + blue, (0, 0), 1) / 24
    diagonal = np.minimum(abs(cv2.Sobel(intensity, -1, 1, 0)), abs(cv2.Sobel(intensity, -1, 0, 1)))
    x, y = ((values * _SALIENCY_MAP_SIDE).astype(np.intp) for values in (positions.real, positions.imag))
    index, channels = (
        (y.clip(max=size[1] - 1), x.clip(max=size[0] - 1)),
        (red - green, blue - green, diagonal),
    )
    features = np.array([cv2.GaussianBlur(channel, (0, 0), _SALIENCY_SIGMA)[index] for channel in channels])
    offsets = features - np.median(features[:, reference_indices], axis=1, keepdims=True)
    spreads = np.percentile(abs(offsets[:, reference_indices]), 90, axis=1, keepdims=True) + _MIN_SPREADS
    offsets[-1] = np.maximum(offsets[-1], 0)  # A blank region is atypical too, but cannot be matched.
    deviations = abs(offsets / spreads).max(axis=0)
    return np.asarray(np.square(deviations / _MIN_SALIENT_DEVIATION).clip(1, _MAX_SALIENCY))


def assign_orientations(
    pyramid: Sequence[Array], levels: Array, positions: Array, radii: Array
) -> tuple[Array, Array]:
    """Return the keypoint index and the angle of each dominant gradient orientation.

    Keypoint i lies in `pyramid[levels[i]]`, and may have several orientations.
    """
    magnitudes, angles = _sample_gradients(pyramid, levels, positions, radii * 0.75 + 0j, _ANGLE_PATCH_SIDE)
    window = _make_gaussian_window(_ANGLE_PATCH_SIDE, 2.2)
    bins = np.rint(angles * (_ANGLE_BINS / (2 * np.pi))).astype(np.intp) % _ANGLE_BINS
    bins += np.arange(len(bins))[:, None] * _ANGLE_BINS
    weights = magnitudes * np.outer(window, window).ravel()
    votes = np.bincount(bins.ravel(), weights.ravel(), len(bins) * _ANGLE_BINS).reshape(len(bins), -1)
    for _ in range(3):
        votes = np.roll(votes, 1, axis=1) + 2 * votes + np.roll(votes, -1, axis=1)
    left, right = np.roll(votes, 1, axis=1), np.roll(votes, -1, axis=1)
    is_dominant = votes >= _MIN_PEAK_RATIO * votes.max(axis=1, keepdims=True)
    peaks = np.nonzero((votes > left) & (votes >= right) & is_dominant)
    offsets = (left - right)[peaks] / (2 * (left + right - 2 * votes)[peaks])
    return peaks[0], (peaks[1] + offsets) * (2 * np.pi / _ANGLE_BINS)


def compute_gradient_histograms(
    pyramid: Sequence[Array], levels: Array, positions: Array, frames: Array
) -> Array:
    """Return (n, 128) L1-normalised histograms, ordered by cell row, cell column and orientation."""
    step = _RADII_PER_CELL * (SPATIAL_BINS + 0.5) / _PATCH_SIDE
    magnitudes, angles = _sample_gradients(pyramid, levels, positions, frames * step, _PATCH_SIDE)
    angles *= ORIENTATION_BINS / (2 * np.pi)
    lower_bins = angles.astype(np.int32)
    upper_weights = magnitudes * (angles - lower_bins.astype(np.float32))
    binned = np.zeros((magnitudes.size, ORIENTATION_BINS), np.float32)
    starts = np.arange(0, binned.size, ORIENTATION_BINS, dtype=np.int32).reshape(lower_bins.shape)
    binned.ravel()[starts + (lower_bins & ORIENTATION_BINS - 1)] = magnitudes - upper_weights
    binned.ravel()[starts + (lower_bins + 1 & ORIENTATION_BINS - 1)] = upper_weights
    cell_side = _RADII_PER_CELL / step
    linear_weights = 1 - abs(_make_offsets(_PATCH_SIDE) / cell_side - _make_offsets(SPATIAL_BINS)[:, None])
    window = _make_gaussian_window(_PATCH_SIDE, cell_side * SPATIAL_BINS / 2)
    pooling = (np.maximum(linear_weights, 0) * window).astype(np.float32)
    rows = pooling @ binned.reshape(-1, _PATCH_SIDE, _PATCH_SIDE * ORIENTATION_BINS)
    sums = (pooling @ rows.reshape(-1, _PATCH_SIDE, ORIENTATION_BINS)).reshape(len(positions), -1)
    sums = np.minimum(sums, 0.2 * np.linalg.norm(sums, axis=1, keepdims=True))  # so that no edge dominates
    return np.asarray(sums / (sums.sum(axis=1, keepdims=True) + 1e-9))


def _sample_gradients(
    pyramid: Sequence[Array], levels: Array, positions: Array, steps: Array, side: int
) -> Sequence[Array]:
    """Return (n, side x side) magnitudes and angles, on grids that the complex `steps` scale and rotate."""
    offsets = _make_offsets(side + 2)
    grid = (offsets + 1j * offsets[:, None]).ravel().astype(np.complex64)
    patches = np.empty((len(positions), grid.size), np.float32)
    for level in np.unique(levels):
        mask = levels == level
        points = positions[mask, None].astype(np.complex64) + steps[mask, None].astype(np.complex64) * grid
        coordinates = points.view(np.float32).reshape(*points.shape, 2)
        patches[mask] = cv2.remap(
            pyramid[level], coordinates, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE
        )
    squares = patches.reshape(-1, side + 2, side + 2)
    dx, dy = squares[:, 1:-1, 2:] - squares[:, 1:-1, :-2], squares[:, 2:, 1:-1] - squares[:, :-2, 1:-1]
    return cv2.cartToPolar(dx.reshape(len(positions), -1), dy.reshape(len(positions), -1))


def _make_offsets(count: int) -> Array:
    """Return `count` coordinates at unit spacing, centred on 0."""
    return np.arange(count) - (count - 1) / 2


def _make_gaussian_window(size: int, sigma: float) -> Array:
    return np.asarray(np.exp(-0.5 * (_make_offsets(size) / sigma) ** 2))
