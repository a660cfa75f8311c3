"""Change detection between two aligned images, after compensating for blur and tone, and its heuristics."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from cbirfw.core.arrays import Array
from cbirfw.duplicates.alignment import AlignedPair, blur, compute_local_range, make_kernel, to_grey

_BASE_SIGMA, _EXTRA_SIGMAS = 1.0, (0.45, 0.7, 0.95, 1.3, 1.8, 2.6, 3.6, 5)
_LUMA_NOISE, _CHROMA_NOISE = 12, 5  # levels
_MISALIGNMENT_TOLERANCE = 0.35  # fraction of the local contrast
_TEXTURE_SIGMA = 4


class Changes(NamedTuple):
    mask: Array
    """(height, width): true where the luma differs."""
    texture_agreement: float
    """The fraction of textured pixels away from any change whose texture is the same in both images."""
    matching_pixel_count: int
    first_edge_fraction: float
    """The fraction of the changes' edge energy that belongs to the first image."""
    extra_blur: float
    """The Gaussian sigma by which the second image is more blurred; negative if it is sharper."""

    @property
    def largest_area(self) -> int:
        """The pixel count of the largest change. Changes within 6 pixels of each other count as one."""
        labels = cv2.connectedComponents(cv2.dilate(self.mask.view(np.uint8), make_kernel(7)))[1]
        return int(np.bincount(labels[self.mask].astype(np.intp), minlength=1).max())


class Overlay(NamedTuple):
    """A caption, watermark or sticker."""

    image_index: int
    is_form_entry: bool
    """Whether it is small dark text, such as a name on a voucher."""


def detect_changes(pair: AlignedPair, strict: bool = False) -> Changes:
    """With `strict`, an edge may differ only twice as much as the 98th percentile of all edges."""
    extra_blur = _estimate_extra_blur(pair)
    first, second = _match_tones(
        blur(pair.first, np.hypot(_BASE_SIGMA, max(extra_blur, 0))),
        blur(pair.second, np.hypot(_BASE_SIGMA, min(extra_blur, 0))),
        pair.mask,
    )
    contrast = np.minimum(compute_local_range(first, 5), compute_local_range(second, 5))
    difference, tolerance = abs(first - second), _MISALIGNMENT_TOLERANCE
    if strict and (is_edge := (contrast > 2 * _LUMA_NOISE) & pair.mask).any():
        tolerance = min(2 * np.percentile(difference[is_edge] / contrast[is_edge], 98), tolerance)
    mask = (difference - _LUMA_NOISE > tolerance * contrast) & pair.mask
    near_change = cv2.dilate(mask.view(np.uint8), make_kernel(2 * _TEXTURE_SIGMA + 1)) > 0
    # Changed pixels are replaced first, or their halo would count against the surrounding texture.
    first_detail, second_detail = (
        image - blur(image, _TEXTURE_SIGMA)
        for image in (first, np.where(near_change | ~pair.mask, first, second))
    )
    energy = blur(first_detail**2 + second_detail**2, _TEXTURE_SIGMA)
    is_textured = (energy > 12.5) & pair.mask & ~near_change
    is_matching = blur((first_detail - second_detail) ** 2, _TEXTURE_SIGMA) < 0.25 * energy
    matching_count = int(is_matching[is_textured].sum())
    edge_energy = _compute_gradient(first - second)[near_change] ** 2
    first_energy = edge_energy[(_compute_gradient(first) > _compute_gradient(second))[near_change]].sum()
    agreement = matching_count / max(int(is_textured.sum()), 1)
    return Changes(mask, agreement, matching_count, first_energy / (edge_energy.sum() + 1e-6), extra_blur)


def _compute_gradient(image: Array) -> Array:
    return cv2.magnitude(cv2.Sobel(image, -1, 1, 0), cv2.Sobel(image, -1, 0, 1))


def _estimate_extra_blur(pair: AlignedPair) -> float:
    """Return the sigma that maximises the correlation of the two Laplacians, signed as `extra_blur` is."""

    def compute_detail(image: Array) -> Array:
        values = cv2.Laplacian(image, -1)[::2, ::2][pair.mask[::2, ::2]]
        roots = np.sign(values) * np.sqrt(abs(values))
        return np.asarray(roots / (np.linalg.norm(roots) + 1e-6))

    first, second = (blur(to_grey(image), _BASE_SIGMA) for image in pair[:2])
    first_detail, second_detail = compute_detail(first), compute_detail(second)
    trials = [(first_detail @ second_detail, 0.0)]
    for sign, image, target in (1, first, second_detail), (-1, second, first_detail):
        previous = trials[0][0]
        for sigma in _EXTRA_SIGMAS:
            if (correlation := compute_detail(blur(image, sigma)) @ target) <= previous:
                break
            trials.append((previous := correlation, sign * sigma))
    return max(trials)[1]


def _match_tones(first: Array, second: Array, mask: Array) -> tuple[Array, Array]:
    """Return two luma images, of which one is fitted to the other, in the direction that fits better."""
    indices = np.flatnonzero(mask)
    indices = indices[np.random.default_rng(0).integers(len(indices), size=4000)]
    first_fit, first_error = _fit_tones(first, to_grey(second), indices)
    second_fit, second_error = _fit_tones(second, to_grey(first), indices)
    return (first_fit, to_grey(second)) if first_error < second_error else (to_grey(first), second_fit)


def _fit_tones(image: Array, target: Array, indices: Array) -> tuple[Array, float]:
    """Fit `target` by a channel mix, a tone curve and a vignette. Return the fit and its relative error."""
    y, x = (np.linspace(-1, 1, side, dtype=np.float32) for side in target.shape)
    terms, radius = [np.ones_like(target), *cv2.split(image / 128 - 1)], x**2 + y[:, None] ** 2
    luma = _fit_robustly(terms, target, indices) / 128 - 1
    square = luma * luma
    fit = _fit_robustly(
        [*terms, square, square * luma, square * square, radius, radius * luma], target, indices
    )
    fit, expected = fit.clip(target.min(), target.max()), target.ravel()[indices]
    return fit, float(np.minimum(abs(fit.ravel()[indices] - expected), 20).mean() / (expected.std() + 1))


def _fit_robustly(terms: Sequence[Array], target: Array, indices: Array) -> Array:
    """Return the combination of `terms` that fits `target` at `indices`, by IRLS with Cauchy weights."""
    design, expected = np.array([term.ravel()[indices] for term in terms], float), target.ravel()[indices]
    weights = np.ones(len(indices))
    for _ in range(5):
        weighted = design * weights
        factors = np.linalg.solve(weighted @ design.T + 1e-3 * np.eye(len(terms)), weighted @ expected)
        residuals = abs(factors @ design - expected)
        weights = 1 / (1 + (residuals / (2 * np.median(residuals) + 2)) ** 2)
    return np.asarray(sum(factor * term for factor, term in zip(factors.tolist(), terms, strict=True)))


# Kinds of image


def is_document(pair: AlignedPair) -> bool:
    """Return whether it is mostly background, as a letter, form or screen is. Any mark on those matters."""
    flat_fraction = min((compute_local_range(to_grey(image), 3)[pair.mask] <= 2).mean() for image in pair[:2])
    is_screen = flat_fraction > 0.75 or (flat_fraction > 0.5 and is_flat_graphic(pair))
    return bool(is_screen) or _measure_dominant_tones(pair, 1) > 0.6


def is_flat_graphic(pair: AlignedPair) -> bool:
    """Return whether it has few tones, as a logo has, which looks the same in unrelated images."""
    return _measure_dominant_tones(pair, 3) > 0.7


def _measure_dominant_tones(pair: AlignedPair, tone_count: int) -> float:
    """Return the fraction of pixels within 6 levels of the commonest tones, in the image that has more."""
    fractions = []
    for image in pair[:2]:
        luma = blur(to_grey(image), 0.7)[pair.mask].clip(0, 255).astype(np.intp)
        histogram = np.bincount(luma, minlength=256)
        for _ in range(tone_count):
            mode = np.convolve(histogram, np.ones(13), "same").argmax()
            histogram[abs(np.arange(256) - mode) <= 6] = 0
        fractions.append(1 - histogram.sum() / len(luma))
    return float(max(fractions))


# Kinds of change


def find_overlay(pair: AlignedPair, changes: Changes) -> Overlay | None:
    """Return the overlay that explains the changes: a line of text, a translucent mark or a flat patch.

    A person who enters the scene between two shots is none of those.
    """
    side = max(changes.mask.shape)
    solid = cv2.morphologyEx(changes.mask.view(np.uint8), cv2.MORPH_CLOSE, make_kernel(side // 100 * 2 + 1))
    if (area_fraction := solid.sum() / pair.mask.sum()) > 0.35:
        return None
    depth = cv2.distanceTransform(solid, cv2.DIST_L2, 3)
    is_elongated = depth.max() <= 0.07 * side and solid.sum() >= 16 * depth.max() ** 2
    interior = changes.mask & (depth >= np.median(depth[changes.mask]))
    flatness = [_measure_flatness(image[interior], 3) for image in pair[:2]]
    brightening = np.sign(to_grey(pair.second) - to_grey(pair.first))[changes.mask].mean()
    if abs(changes.first_edge_fraction - 0.5) >= 0.2:
        index, has_one_sign = int(changes.first_edge_fraction < 0.5), abs(brightening) > 0.9
        is_text = is_elongated and (has_one_sign or _measure_flatness(pair[:2][index][interior], 50) > 0.55)
        is_mark = is_text or (has_one_sign and _is_translucent(pair, interior))
        is_flat = flatness[index] > 0.55
    else:  # A patch may hide as many edges as it adds.
        index, is_mark, is_flat = int(np.argmax(flatness)), False, abs(flatness[0] - flatness[1]) > 0.7
    if not (is_mark or (is_flat and (is_elongated or area_fraction <= 0.1))):
        return None
    is_darker = (brightening if index else -brightening) < -0.5
    return Overlay(index, bool(is_darker and is_elongated and area_fraction < 0.03))


def _is_translucent(pair: AlignedPair, mask: Array) -> bool:
    first, second = (np.sign(cv2.Laplacian(blur(to_grey(image), 0.7), -1))[mask] for image in pair[:2])
    return bool((first * second).mean() > 0.3)


def _measure_flatness(colours: Array, tolerance: float) -> float:
    """Return the fraction of (n, 3) colours that are within `tolerance` of the two commonest."""
    remaining = colours
    for _ in range(2):
        if len(remaining):
            bins = (remaining // 8 @ [1024, 32, 1]).astype(np.intp)
            mode = np.median(remaining[bins == np.bincount(bins).argmax()], axis=0)
            # Chroma subsampling adds noise to saturated colours.
            remaining = remaining[abs(remaining - mode).max(axis=1) > tolerance + np.ptp(mode) / 12]
    return 1 - len(remaining) / len(colours)


def has_hue_conflict(pair: AlignedPair, changes: Changes) -> bool:
    """Return whether an object has a different hue, as two variants of a product have."""
    if sorted(count_hues(image, pair.mask) for image in pair[:2]) == [1, 2]:  # a sepia copy
        return False
    unchanged = pair.mask & (cv2.dilate(changes.mask.view(np.uint8), make_kernel(15)) == 0)
    if not unchanged[::4, ::4].any():
        return True
    first, second = (  # The median is removed because a filter may tint the whole image.
        chroma - complex(np.median(chroma.real), np.median(chroma.imag))
        for chroma in (_sample_chroma(image, unchanged) for image in pair[:2])
    )
    is_saturated = np.minimum(abs(first), abs(second)) > 5 * _CHROMA_NOISE
    return bool((is_saturated & (abs(np.angle(first * second.conj())) > np.pi / 3)).mean() > 0.01)


def count_hues(image: Array, mask: Array) -> int:
    """Return 0 for greyscale, 1 for a monochrome such as sepia, and 2 for more hues."""
    chroma, tones = _sample_chroma(image, mask), (_sample_pixels(to_grey(image), mask) // 8).astype(np.intp)
    if np.percentile(abs(chroma), 98) < _CHROMA_NOISE:
        return 0
    chroma = chroma * np.exp(-1j * np.angle(chroma.mean()))
    tone_means = np.bincount(tones, chroma.real) / np.maximum(np.bincount(tones), 1)
    hue_error, tone_error = np.percentile(np.abs([chroma.imag, chroma.real - tone_means[tones]]), 98, axis=1)
    tolerance = _CHROMA_NOISE + chroma.real.mean() / 8
    return 1 if hue_error < tolerance and tone_error < 2 * tolerance else 2


def has_tone_change(pair: AlignedPair) -> bool:
    first, second = (_sample_pixels(image, pair.mask) for image in pair[:2])
    return bool(np.median(abs(first - second).max(axis=1)) > 5)


def _sample_pixels(image: Array, mask: Array) -> Array:
    """Return a sixteenth of the masked pixels, blurred to remove compression noise."""
    return np.asarray(cv2.blur(image, (7, 7))[::4, ::4][mask[::4, ::4]])


def _sample_chroma(image: Array, mask: Array) -> Array:
    """Return complex numbers whose angle is the hue."""
    return np.asarray(_sample_pixels(image, mask) @ np.exp(2j * np.pi / 3 * np.arange(3)))
