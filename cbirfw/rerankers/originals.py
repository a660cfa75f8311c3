"""Copy and crop detection on the low-frequency DCT coefficients of greyscale miniatures.

A whole copy is found by correlation, in 8 orientations. A crop is located by a search over a coarse grid of
windows, and a few Gauss-Newton steps. Both use the crop's Jacobian: the derivatives of its coefficients with
respect to its four edges. Each image has its own matrix products, because BLAS's rounding would otherwise
depend on its position in the batch. `copy_verification` confirms the proposals on decoded pixels.
"""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from pydantic import Field

from cbirfw.core.arrays import Array
from cbirfw.core.boxes import FULL_BOX, Box
from cbirfw.core.parts import Part
from cbirfw.descriptors.miniature import (
    DCT_SIZE,
    EDGE_MARGIN,
    FREQUENCY_WEIGHTS,
    NOISE_LEVEL,
    Fingerprint,
    Miniature,
    compute_dct_basis,
    compute_spectrum,
)
from cbirfw.layouts import Whole
from cbirfw.rerankers.base import ImageBatch, Reranker, Shortlist
from cbirfw.transforms import Quantise

_COPY_DISTANCE_SCALE = 0.01  # times 1 - similarity, which is less than an unrelated image's distance
_MIN_PARTICIPATION_RATIO = 3  # A simpler query, such as a clear sky, matches a crop of almost any image.
_QUANTISATION_NOISE = 0.3  # per weighted coefficient, in grey levels
_SIGNS = np.array([[1], [-1]], np.float32) ** np.arange(DCT_SIZE, dtype=np.float32)
_FLIP_SIGNS = (_SIGNS[:, None, :, None] * _SIGNS[:, None]).reshape(4, 1, DCT_SIZE, DCT_SIZE)
# A variant of the query is a flat index into the four flags of `CopyHypothesis`, in their order.
_VARIANT_SHAPE = 2, 2, 2, 2
_CROP_VARIANT = 1  # `trim_borders` alone
_MAX_REJECTIONS = 5  # Bounds the files decoded per search where all miniatures match, as in scanned forms.

_WINDOW_SIDES, _RELATIVE_STRIDE, _MAX_ASPECT_RATIO = 0.77 ** np.arange(7), 0.45, 1.6
_COARSE_FREQUENCIES, _COARSE_RANK = 3, 12
_CHUNK_SIZE = 8  # images; larger temporaries are returned to the OS, and page-fault in every search
_MIN_COARSE_SIMILARITY = 0.8  # A window with less is not refined.
_STEP_FREQUENCIES = _COARSE_FREQUENCIES, 4, 6, 8  # Low frequencies converge from further away.
_MAX_REMAINING_GAINS = 0.6, 0.3, 0.1, 0  # in similarity, after each step
_DAMPING, _MAX_STEP, _MIN_CONTRAST = 0.003, 0.25, 0.6
_MIN_EDGES, _MAX_EDGES = np.array([(0, 0.1), (0.9, 1)], np.float32)
_DC_WEIGHT = 3  # of a difference in mean brightness

# These have one value per DCT coefficient, in row-major order.
_FREQUENCIES = np.indices((DCT_SIZE, DCT_SIZE)).max(axis=0).ravel()
_AC_WEIGHTS = FREQUENCY_WEIGHTS.ravel() ** 2
_WEIGHTS = np.where(_FREQUENCIES > 0, _AC_WEIGHTS, _DC_WEIGHT)
_STEP_WEIGHTS = np.array([[_WEIGHTS * (count > _FREQUENCIES)] for count in _STEP_FREQUENCIES])
_COARSE_INDICES = np.flatnonzero(_FREQUENCIES < _COARSE_FREQUENCIES)


class Originals(Reranker):
    """Ranks first the images that the query is a copy or a crop of. Greyscale miniatures propose them.

    Recoloured, mirrored and rotated copies, and those inside a frame or a screenshot, are retrieved from the
    whole collection by their fingerprints. A crop is located only in the top `depth` results. It applies
    only to a search by one whole image, without relevance feedback.

    Each proposal is verified on the two files' pixels, in order of similarity, until five have been
    rejected. A result that is not verified keeps its distance.

    >>> hits = index.search("crop.jpg", method="classic | originals(depth=200)").top(5)
    """

    depth: int = Field(default=30, ge=0, le=1000)
    likeness: float = Field(default=0.85, gt=0, le=1)
    """The minimum correlation of two miniatures for a copy to be proposed."""

    def view_parts(self) -> Sequence[Part]:
        return Whole(), Miniature(), Quantise()

    def lead_parts(self) -> Sequence[Part]:
        return Whole(), Fingerprint(), Quantise()

    def acts_on(self, boxes: Sequence[Box], own: int) -> bool:
        return own == 1 and list(boxes) == [FULL_BOX]

    def leads(self, examples: ImageBatch) -> Array:
        (whole,), (inner,) = Miniature.split_images(examples.features[0])
        rows = whole[::2] + whole[1::2]
        halved = (rows[:, ::2] + rows[:, 1::2]) / 4
        has_borders = np.abs(halved - inner).sum() > inner.size
        return Fingerprint.hash_images(np.array([[halved], [inner]] if has_borders else [[halved]]))

    def distances(self, shortlist: Shortlist) -> Array:
        (whole,), (inner,) = Miniature.split_images(shortlist.examples.features[0])
        spectra = np.array([compute_spectrum(whole), compute_spectrum(inner)])
        if _compute_participation_ratio(spectra[1]) < _MIN_PARTICIPATION_RATIO:
            return shortlist.distances
        images, _ = Miniature.split_images(shortlist.results.features[:, 0])
        similarities, variants = _match_whole_images(compute_spectrum(images), spectra)
        windows = np.tile([EDGE_MARGIN, 1 - EDGE_MARGIN], (len(images), 2, 1))
        if (unmatched := similarities < self.likeness).any():
            similarities[unmatched], windows[unmatched] = locate_crop(images[unmatched], inner, self.likeness)
            variants[unmatched] = _CROP_VARIANT
        distances, copy_distances = shortlist.distances.copy(), _COPY_DISTANCE_SCALE * (1 - similarities)
        (proposed,) = ((similarities >= self.likeness) & (copy_distances < distances)).nonzero()
        if not proposed.size:
            return distances
        from cbirfw.rerankers.copy_verification import CopyHypothesis, CopyVerifier  # It imports OpenCV.

        verifier, rejection_count = CopyVerifier(shortlist.examples, shortlist.results), 0
        for index in proposed[copy_distances[proposed].argsort(kind="stable")].tolist():
            flags = map(bool, np.unravel_index(variants[index], _VARIANT_SHAPE))
            if verifier.is_copy(index, CopyHypothesis(windows[index], *flags)):
                distances[index] = copy_distances[index]
            elif (rejection_count := rejection_count + 1) == _MAX_REJECTIONS:
                break
        return distances


def _compute_participation_ratio(spectrum: Array) -> float:
    """Return the effective number of coefficients: about 1 for a gradient, and 15 for a typical photo."""
    energies = np.square(spectrum.ravel(), dtype=np.float64)
    return float(energies.sum() ** 2 / (energies @ energies or 1))


def _match_whole_images(spectra: Array, queries: Array) -> tuple[Array, Array]:
    """Return each spectrum's highest correlation with a variant of `queries`, and that variant's index.

    A low-contrast query must match nothing, but a low-contrast image may be the original of an enhanced copy,
    so the two are normalised with different noise levels.
    """
    variants = _normalise_spectra(np.concatenate([queries, queries.mT]) * _FLIP_SIGNS, NOISE_LEVEL)
    correlations = (_normalise_spectra(spectra, _QUANTISATION_NOISE)[:, None] @ variants.T)[:, 0]
    return correlations.max(axis=1), correlations.argmax(axis=1)


def _normalise_spectra(spectra: Array, noise: float) -> Array:
    """Return flattened spectra of unit norm, or less where the coefficients are not well above `noise`."""
    rows = spectra.reshape(-1, DCT_SIZE**2)
    return np.asarray(rows / np.sqrt(np.vecdot(rows, rows) + (noise * DCT_SIZE) ** 2)[:, None])


def locate_crop(images: Array, crop: Array, min_similarity: float) -> tuple[Array, Array]:
    """Return the (n,) similarities of `crop` to its best windows in `images`, and those (n, 2, 2) windows.

    A window is ((y0, y1), (x0, x1)) in [0, 1], and corresponds to `crop` without its `EDGE_MARGIN`. Fitting
    stops early for an image that cannot reach `min_similarity`, so its similarity is then a lower bound.
    Cropping preserves brightness and contrast, so the measure is a concordance correlation (Lin 1989).
    """
    basis = _build_basis_with_derivatives(crop.shape[-1])
    blocks = (basis @ crop @ basis.T).reshape(3, DCT_SIZE, 3, DCT_SIZE)
    target, jacobian = blocks[0, :, 0].ravel(), blocks[[1, 2, 0, 0], :, [0, 0, 1, 2]].reshape(4, -1)
    best_windows, residuals, coarse = _search_grid(
        images, target[_COARSE_INDICES], jacobian[:, _COARSE_INDICES]
    )
    best_similarities, active = (
        np.zeros(len(images), np.float32),
        np.flatnonzero(coarse >= _MIN_COARSE_SIMILARITY),
    )
    windows, residuals = best_windows[active], residuals[active]
    first_matrix, *later_matrices = _compute_step_matrices(target, jacobian)
    copy_error, unrelated_error = _estimate_errors(target, _AC_WEIGHTS)
    step_matrices = first_matrix[_COARSE_INDICES], *later_matrices
    for step_matrix, remaining_gain in zip(step_matrices, _MAX_REMAINING_GAINS, strict=True):
        if not active.size:
            break
        windows = _update_windows(windows, (residuals[:, None] @ step_matrix)[:, 0])
        bases = compute_dct_basis(windows[..., 0], windows[..., 1], DCT_SIZE, images.shape[-1])
        residuals = (bases[:, 0] @ images[active] @ bases[:, 1].mT).reshape(len(active), -1) - target
        similarities = 1 - (np.vecdot(np.square(residuals), _WEIGHTS) + copy_error) / unrelated_error
        is_better = similarities > best_similarities[active]
        best_similarities[active[is_better]] = similarities[is_better]
        best_windows[active[is_better]] = windows[is_better]
        (kept,) = (similarities >= min_similarity - remaining_gain).nonzero()
        active, windows, residuals = active[kept], windows[kept], residuals[kept]
    return best_similarities, best_windows


def _estimate_errors(target: Array, weights: Array) -> tuple[float, float]:
    """Return the expected squared errors of a true copy of `target`, and of an unrelated image."""
    copy_error = NOISE_LEVEL**2 * len(target)
    return copy_error, 2 * float(np.square(target) @ weights) + copy_error


def _compute_step_matrices(target: Array, jacobian: Array) -> Array:
    """Return (steps, coefficients, 5) damped Gauss-Newton matrices, from residuals to parameter offsets.

    Four parameters are the edges, relative to the window's size. The fifth is a change of contrast, which
    would otherwise be mistaken for a displacement.
    """
    jacobian = np.vstack([jacobian, target * (_FREQUENCIES > 0)])
    weighted = jacobian * _STEP_WEIGHTS
    normal = weighted @ jacobian.T
    diagonals = normal.reshape(len(normal), -1)[:, :: len(jacobian) + 1]
    diagonals += _DAMPING * diagonals.sum(axis=1, keepdims=True) + 1
    return np.asarray((np.linalg.inv(normal) @ weighted).mT)


def _update_windows(windows: Array, offsets: Array) -> Array:
    """Return (n, 2, 2) `windows` corrected by (n, 5) parameter `offsets`, within the image."""
    steps = offsets[:, :4] / np.maximum(1 + offsets[:, 4:], _MIN_CONTRAST)
    steps = np.minimum(np.maximum(steps, -_MAX_STEP), _MAX_STEP).reshape(windows.shape)
    updated = windows - steps * (windows[..., 1:] - windows[..., :1])
    return np.asarray(np.minimum(np.maximum(updated, _MIN_EDGES), _MAX_EDGES))


def _search_grid(images: Array, target: Array, jacobian: Array) -> tuple[Array, Array, Array]:
    """Return each image's best grid window (n, 2, 2), its residuals (n, coefficients) and similarity (n,).

    The true window lies between those of the grid, so residuals that a small displacement explains are
    down-weighted (the tangent distance of Simard et al. 1993).
    """
    grid = _build_window_grid(images.shape[-1])
    copy_error, unrelated_error = _estimate_errors(target, _AC_WEIGHTS[_COARSE_INDICES])
    covariance = np.diag(1 / _WEIGHTS[_COARSE_INDICES]) + jacobian.T @ jacobian * (2 / unrelated_error)
    whitening = np.linalg.cholesky(np.linalg.inv(covariance)).T

    def match_chunk(chunk: Array) -> tuple[Array, Array, Array]:
        columns = grid.x_basis @ (grid.row_projection @ chunk).mT
        residuals = (columns[:, None] @ grid.y_basis).reshape(len(chunk), len(target), -1)
        residuals -= target[:, None]
        whitened = whitening @ residuals
        errors = np.einsum("nwx,nwx->nx", whitened, whitened)
        errors += grid.penalties
        rows, best = np.arange(len(chunk)), errors.argmin(axis=1)
        similarities = 1 - (errors[rows, best] + copy_error) / unrelated_error
        return grid.windows[best], residuals[rows, :, best], similarities

    chunks = (images[start : start + _CHUNK_SIZE] for start in range(0, len(images), _CHUNK_SIZE))
    windows, residuals, similarities = map(np.concatenate, zip(*map(match_chunk, chunks), strict=True))
    return windows, residuals, similarities


class _WindowGrid(NamedTuple):
    """The Cartesian product of a set of intervals with itself, and the DCT bases of those intervals."""

    windows: Array
    """(intervals x intervals, 2, 2)."""
    penalties: Array
    """Infinite for a window that exceeds `_MAX_ASPECT_RATIO`, and otherwise 0."""
    x_basis: Array
    """(frequencies x intervals, side)."""
    row_projection: Array
    """(rank, side): onto the low-rank subspace that the bases approximately span."""
    y_basis: Array
    """(frequencies, rank, intervals), for projected rows."""


@cache
def _build_window_grid(side: int) -> _WindowGrid:
    intervals = np.array(
        [
            (start, start + size)
            for size in _WINDOW_SIDES
            for start in np.linspace(0, 1 - size, int(np.ceil((1 - size) / size / _RELATIVE_STRIDE)) + 1)
        ],
        np.float32,
    )
    windows = np.array([(y_interval, x_interval) for x_interval in intervals for y_interval in intervals])
    sizes = np.diff(windows)[..., 0]
    penalties = np.where(sizes.max(axis=1) < _MAX_ASPECT_RATIO * sizes.min(axis=1), 0, np.inf).astype("f4")
    basis = compute_dct_basis(intervals[:, 0], intervals[:, 1], _COARSE_FREQUENCIES, side).swapaxes(0, 1)
    projection = np.linalg.svd(x_basis := basis.reshape(-1, side))[2][:_COARSE_RANK]
    return _WindowGrid(windows, penalties, x_basis, projection, projection @ basis.mT)


@cache
def _build_basis_with_derivatives(side: int) -> Array:
    """Return (3 x DCT_SIZE, side): the DCT basis, and its central differences by interval start and end."""
    perturbations = EDGE_MARGIN * np.array([(0, 0), (1, 0), (-1, 0), (0, 1), (0, -1)])
    starts, ends = np.add((EDGE_MARGIN, 1 - EDGE_MARGIN), perturbations).T
    basis, start_plus, start_minus, end_plus, end_minus = compute_dct_basis(starts, ends, DCT_SIZE, side)
    delta = 2 * EDGE_MARGIN / (1 - 2 * EDGE_MARGIN)
    return np.vstack([basis, (start_plus - start_minus) / delta, (end_plus - end_minus) / delta])
