"""Numba kernels: the scan of inverted lists, and the estimation of an affine transform from matches.

Each tentative match alone is a hypothesis of a similarity transform (Philbin et al. 2007). Those with the
most support are refined to affine transforms by guided matching (Hartley and Zisserman 2004).

In the estimation, `q` indexes the query's keypoints and `k` the image's. Inner loops pass only scalars and
single arrays to other kernels, because numba counts references to each array of a tuple.
"""

from typing import NamedTuple

import numpy as np

from cbirfw.core.arrays import Array
from cbirfw.parallel.jit import jit_compile

_MAX_MATCHES, _MAX_HYPOTHESES, _REFINED_HYPOTHESES, _REFINEMENT_ITERATIONS = 200, 50, 2, 2
_MAX_DISTANCE_RATIO = 1.3  # to the background distance; a match's weight falls to 0 there
# Relative to the frame, to the distance from the hypothesis's match, and to the query's size.
_FRAME_TOLERANCE, _HYPOTHESIS_TOLERANCE, _POSITION_TOLERANCE = 0.5, 0.3, 0.06
_FRAME_WEIGHT = 4.0  # of the keypoint frames in a fit, which regularise it towards a similarity transform
_MAX_SHEAR = 0.5  # |b| / |a|
_MIN_REFINED_WEIGHT = 1.5  # A transform with less inlier weight after one iteration gets no second.
_MIN_SUPPORT_RATIO = 0.5  # A hypothesis with less than this fraction of the best support is not refined.

AffineCoefficients = tuple[complex, complex, complex]
"""(a, b, c) of the transform z -> a z + b conj(z) + c."""
Correspondences = tuple[Array, Array, Array]
"""The query keypoint index, image keypoint index and weight of each match."""


class KeypointArrays(NamedTuple):
    """`Keypoints` as a tuple that numba accepts."""

    positions: Array
    frames: Array
    descriptors: Array


class QueryArrays(NamedTuple):
    """A query's keypoints in each of its variants: plain, mirrored, inverted, or both."""

    positions: Array
    """(variants, n) complex, like `frames`."""
    frames: Array
    descriptors: Array
    """(variants, n, dims)."""
    background_distances: Array
    """(n,), like `keypoint_weights`."""
    keypoint_weights: Array
    size: float
    """The square root of the query polygon's area."""


@jit_compile
def _count_bits(word: np.uint64) -> int:
    """Return the population count. LLVM compiles this idiom to one instruction."""
    word -= word >> np.uint64(1) & np.uint64(0x5555555555555555)
    word = (word & np.uint64(0x3333333333333333)) + (word >> np.uint64(2) & np.uint64(0x3333333333333333))
    word = (word + (word >> np.uint64(4))) & np.uint64(0x0F0F0F0F0F0F0F0F)
    return np.int64(word * np.uint64(0x0101010101010101) >> np.uint64(56)).item()


@jit_compile
def search_hamming_radius(
    signatures: Array, starts: Array, ends: Array, queries: Array, radius: int
) -> Array:
    """Compare each `queries[i]` with `signatures[starts[i] : ends[i]]`.

    Return (3, matches) of query index, signature index and Hamming distance, for distances up to `radius`.
    """
    matches, count = np.empty((int((ends - starts).sum()), 3), np.int32), 0
    for query in range(len(queries)):
        for posting in range(starts[query], ends[query]):
            distance = _count_bits(signatures[posting] ^ queries[query])
            # An unconditional store is faster than a branch.
            matches[count, 0], matches[count, 1], matches[count, 2] = query, posting, distance
            count += distance <= radius
    return matches[:count].T.copy()


@jit_compile
def _abs2(z: complex) -> float:
    return z.real**2 + z.imag**2


@jit_compile
def _compute_distance(query_descriptors: Array, q: int, descriptors: Array, k: int) -> float:
    """Return the squared Euclidean distance of two rows."""
    distance = np.float32(0)
    for d in range(query_descriptors.shape[1]):
        difference = query_descriptors[q, d] - descriptors[k, d]
        distance += difference * difference
    return float(distance)


@jit_compile
def _compute_weight(distance: float, background_distance: float, keypoint_weight: float) -> float:
    return keypoint_weight * max(_MAX_DISTANCE_RATIO - distance / background_distance, 0) ** 2


@jit_compile
def _is_similar_frame(frame: complex, reference: complex) -> bool:
    return _abs2(frame - reference) < _FRAME_TOLERANCE**2 * _abs2(reference)


@jit_compile
def _weigh_matches(query: QueryArrays, image: KeypointArrays, variants: Array, q: Array, k: Array) -> Array:
    """Return the (matches,) weights, from the descriptor distances."""
    query_descriptors, descriptors = (
        query.descriptors.reshape(-1, query.descriptors.shape[2]),
        image.descriptors,
    )
    background, keypoint_weights = query.background_distances, query.keypoint_weights
    weights = np.empty(len(q))
    for i in range(len(q)):
        distance = _compute_distance(
            query_descriptors, variants[i] * len(background) + q[i], descriptors, k[i]
        )
        weights[i] = _compute_weight(distance, background[q[i]], keypoint_weights[q[i]])
    return weights


@jit_compile
def _select_one_to_one(image: KeypointArrays, matches: Correspondences) -> Correspondences:
    """Select greedily by weight, at most one match per query keypoint and per image position."""
    q, k, weights = matches
    positions, frames, candidates = image.positions, image.frames, np.flatnonzero(weights > 0)
    kept, count = candidates[np.argsort(-weights[candidates])], 0
    for i in kept:
        position, squared_radius = positions[k[i]], _abs2(frames[k[i]]) / 4
        for j in range(count):
            if q[i] == q[kept[j]] or _abs2(position - positions[k[kept[j]]]) < squared_radius:
                break
        else:
            kept[count] = i
            count += 1
    return q[kept[:count]], k[kept[:count]], weights[kept[:count]]


@jit_compile
def _find_inliers(
    query: QueryArrays, image: KeypointArrays, variants: Array, matches: Correspondences
) -> Array:
    """Return the (hypotheses, matches) inlier mask. Hypothesis h is the similarity transform of match h."""
    q, k, _ = matches
    sources, targets, frames = np.empty(len(q), np.complex128), image.positions[k], image.frames[k]
    factors, query_positions, query_frames = np.empty_like(sources), query.positions, query.frames
    for i in range(len(q)):
        sources[i], factors[i] = (
            query_positions[variants[i], q[i]],
            frames[i] / query_frames[variants[i], q[i]],
        )
    is_inlier = np.zeros((min(len(q), _MAX_HYPOTHESES), len(q)), np.bool_)
    for h in range(len(is_inlier)):
        for i in range(len(q)):
            if variants[i] == variants[h] and _is_similar_frame(factors[h], factors[i]):
                offset = factors[h] * (sources[i] - sources[h])
                squared_radius = _HYPOTHESIS_TOLERANCE**2 * _abs2(offset) + _abs2(frames[i])
                is_inlier[h, i] = _abs2(targets[h] + offset - targets[i]) <= squared_radius
    return is_inlier


@jit_compile
def _compute_support(matches: Correspondences, is_inlier: Array) -> Array:
    """Return each hypothesis's total inlier weight, counting each keypoint once."""
    (q, k, weights), support = matches, np.zeros(len(is_inlier))
    query_counted_in, image_counted_in = np.full(q.max() + 1, -1), np.full(k.max() + 1, -1)
    for h in range(len(is_inlier)):
        for i in range(len(q)):
            if is_inlier[h, i] and query_counted_in[q[i]] != h and image_counted_in[k[i]] != h:
                query_counted_in[q[i]] = image_counted_in[k[i]] = h
                support[h] += weights[i]
    return support


@jit_compile
def _fit_affine(
    query: QueryArrays, variant: int, image: KeypointArrays, matches: Correspondences
) -> AffineCoefficients:
    """Return the weighted least-squares transform of the matches' positions and frames."""
    q, k, weights = matches
    source_mean, target_mean, total = 0j, 0j, weights.sum()
    for i, weight in enumerate(weights):
        source_mean += query.positions[variant, q[i]] * weight / total
        target_mean += image.positions[k[i]] * weight / total
    variance, pseudo_variance, covariance, pseudo_covariance = 0.0, 0j, 0j, 0j
    for i, weight in enumerate(weights):
        u, v = query.positions[variant, q[i]] - source_mean, image.positions[k[i]] - target_mean
        frame = query.frames[variant, q[i]]
        variance += weight * (_abs2(u) + _FRAME_WEIGHT * _abs2(frame))
        covariance += weight * (v * u.conjugate() + _FRAME_WEIGHT * image.frames[k[i]] * frame.conjugate())
        pseudo_variance += weight * u * u
        pseudo_covariance += weight * v * u
    determinant = variance**2 - _abs2(pseudo_variance)
    a = (covariance * variance - pseudo_covariance * pseudo_variance.conjugate()) / determinant
    b = (pseudo_covariance * variance - covariance * pseudo_variance) / determinant
    return a, b, target_mean - a * source_mean - b * source_mean.conjugate()


@jit_compile
def _find_guided_matches(
    query: QueryArrays, variant: int, image: KeypointArrays, x_order: Array, transform: AffineCoefficients
) -> Correspondences:
    """Return each query keypoint's best match near its transformed position. `x_order` sorts the image's."""
    query_positions, query_frames = query.positions[variant], query.frames[variant]
    query_descriptors, descriptors = query.descriptors[variant], image.descriptors
    background, keypoint_weights = query.background_distances, query.keypoint_weights
    positions, frames, (a, b, c) = image.positions[x_order], image.frames[x_order], transform
    xs, squared_tolerance = positions.real.copy(), _abs2(a * _POSITION_TOLERANCE * query.size)
    k, weights = np.zeros(len(background), np.int64), np.zeros(len(background))
    for q in range(len(background)):
        position = a * query_positions[q] + b * query_positions[q].conjugate() + c
        frame = a * query_frames[q] + b * query_frames[q].conjugate()
        squared_radius = squared_tolerance + _abs2(frame)
        radius = np.sqrt(squared_radius)
        for i in range(np.searchsorted(xs, position.real - radius), len(xs)):
            if xs[i] > position.real + radius:
                break
            if _abs2(position - positions[i]) <= squared_radius and _is_similar_frame(frame, frames[i]):
                distance = _compute_distance(query_descriptors, q, descriptors, x_order[i])
                weight = _compute_weight(distance, background[q], keypoint_weights[q])
                if weight > weights[q]:
                    k[q], weights[q] = x_order[i], weight
    return _select_one_to_one(image, (np.arange(len(background)), k, weights))


@jit_compile
def estimate_affine_transform(
    query: QueryArrays, image: KeypointArrays, variants: Array, q: Array, k: Array
) -> tuple[int, AffineCoefficients, Correspondences]:
    """Return the best query variant, its transform into `image`, and the inliers, which may be empty.

    Tentative match i pairs keypoint `q[i]` of query variant `variants[i]` with image keypoint `k[i]`.
    """
    weights = _weigh_matches(query, image, variants, q, k)
    order = np.flatnonzero(weights > 0)
    order = order[np.argsort(-weights[order])][:_MAX_MATCHES]
    variants, q, k, weights = variants[order], q[order], k[order], weights[order]
    best = 0, (1 + 0j, 0j, 0j), (q[:0].copy(), k[:0].copy(), weights[:0].copy())
    if not len(order):
        return best
    is_inlier = _find_inliers(query, image, variants, (q, k, weights))
    support, x_order = _compute_support((q, k, weights), is_inlier), np.argsort(image.positions.real)
    min_support = _MIN_SUPPORT_RATIO * support.max()
    for _ in range(_REFINED_HYPOTHESES):
        h = support.argmax()
        if support[h] < min_support:
            break
        indices = np.flatnonzero(is_inlier[h])
        transform, inliers = best[1], _select_one_to_one(image, (q[indices], k[indices], weights[indices]))
        for iteration in range(_REFINEMENT_ITERATIONS):
            if inliers[2].sum() > iteration * _MIN_REFINED_WEIGHT:
                transform = _fit_affine(query, variants[h], image, inliers)
                inliers = _find_guided_matches(query, variants[h], image, x_order, transform)
        if inliers[2].sum() > best[2][2].sum() and abs(transform[1]) < _MAX_SHEAR * abs(transform[0]):
            best = variants[h], transform, inliers
        support[indices[indices < len(support)]] = 0  # These hypotheses would give the same transform.
    return best
