"""The visual vocabulary, which quantises local descriptors to words and Hamming signatures."""

from typing import NamedTuple

import numpy as np

from cbirfw.core.arrays import Array
from cbirfw.core.kmeans import fit_kmeans

SIGNATURE_BITS = 64
_PCA_DIMS, _BACKGROUND_SIZE = 64, 1024
_KEYPOINTS_PER_WORD, _MAX_CENTROIDS = 32, 1024
_KMEANS_ITERATIONS, _SAMPLES_PER_CENTROID = 8, 64
_PROBED_CENTROIDS = 6  # per codebook
_BACKGROUND_RANK, _MIN_BACKGROUND_RATIO = 2, 0.1


class Vocabulary(NamedTuple):
    """An inverted multi-index (Babenko and Lempitsky 2012) with Hamming embedding (Jegou et al. 2008).

    A word is a pair of centroids, one for each half of a descriptor's principal components, so a million
    words cost two thousand distances. A signature binarises the residual. The field names are stored.
    """

    axes: Array
    """(dims, components) PCA projection, ordered so that its two halves have about the same variance."""
    centres: Array
    """(2, centroids, components / 2): the two codebooks."""
    planes: Array
    """(components, SIGNATURE_BITS) normals of the random hyperplanes of the signatures."""
    strangers: Array
    """(n, dims) float16 background sample of the collection's descriptors."""

    @classmethod
    def fit(cls, sample: Array, keypoint_count: int) -> Vocabulary:
        """Train on (n, dims) descriptors. The collection's `keypoint_count` sets the number of words."""
        rng = np.random.default_rng(0)
        centroid_count = int(np.clip(np.sqrt(keypoint_count / _KEYPOINTS_PER_WORD), 2, _MAX_CENTROIDS))
        # A tiny sample is padded with random vectors.
        padding = rng.random((max(_BACKGROUND_SIZE // 2 - len(sample), 0), sample.shape[1]), np.float32)
        sample_size = max(centroid_count * _SAMPLES_PER_CENTROID, 8192)
        sample = rng.permutation(np.concatenate([sample, padding]))[:sample_size]
        dims = min(_PCA_DIMS, sample.shape[1]) // 2 * 2
        eigenvectors = np.linalg.eigh(np.cov(sample.T))[1][:, ::-1][:, :dims]
        order = np.argsort((np.arange(dims) + 1) // 2 % 2, kind="stable")  # into halves: a b b a a b b a ...
        axes = eigenvectors[:, order].astype(np.float32)
        halves, seeds = np.hsplit(sample @ axes, 2), np.arange(centroid_count) % len(sample)
        codebooks = np.array([fit_kmeans(half, half[seeds], _KMEANS_ITERATIONS) for half in halves])
        planes = np.linalg.qr(rng.standard_normal((SIGNATURE_BITS, SIGNATURE_BITS)))[0][:dims]
        return cls(axes, codebooks, planes.astype(np.float32), sample[:_BACKGROUND_SIZE].astype(np.float16))

    @property
    def word_count(self) -> int:
        return int(self.centres.shape[1] ** 2)

    def assign_words(self, descriptors: Array) -> Array:
        """Return the (n,) nearest words of (n, dims) `descriptors`."""
        first, second = (distances.argmin(axis=1) for distances in self._compute_distances(descriptors))
        return np.asarray(first * self.centres.shape[1] + second)

    def find_nearest_words(self, descriptors: Array, count: int) -> Array:
        """Return each descriptor's approximately nearest words, (n, up to `count`), the nearest first."""
        k = min(_PROBED_CENTROIDS, count, self.centres.shape[1])
        distances = np.array(self._compute_distances(descriptors))
        nearest = np.argpartition(distances, k - 1)[..., :k]
        first, second = np.take_along_axis(distances, nearest, axis=-1)
        sums = (first[:, :, None] + second[:, None]).reshape(-1, k**2)
        words = (nearest[0, :, :, None] * self.centres.shape[1] + nearest[1, :, None]).reshape(sums.shape)
        return np.take_along_axis(words, sums.argsort()[:, :count], axis=1)

    def compute_signatures(self, descriptors: Array, words: Array) -> Array:
        """Return the (n,) uint64 signatures of the residuals of `descriptors` from their (n,) `words`."""
        first, second = np.divmod(words, self.centres.shape[1])
        residuals = descriptors @ self.axes - np.hstack([self.centres[0, first], self.centres[1, second]])
        return np.packbits(residuals @ self.planes > 0).view("<u8")

    def compute_background_distances(self, descriptors: Array) -> Array:
        """Return the (n,) squared distances to the third nearest background descriptor: the chance level."""
        distances = _compute_partial_distances(descriptors, self.strangers.astype(np.float32))
        distances += np.square(descriptors).sum(axis=1, keepdims=True)
        nearest = np.partition(distances, _BACKGROUND_RANK)[:, _BACKGROUND_RANK]
        # If the collection holds only copies of one image, the nearest background samples are true matches.
        return np.asarray(np.maximum(nearest, _MIN_BACKGROUND_RATIO * distances.mean(axis=1) + 1e-6))

    def _compute_distances(self, descriptors: Array) -> list[Array]:
        """Return the (n, centroids) partial distances for each codebook."""
        halves = np.hsplit(descriptors @ self.axes, 2)
        return list(map(_compute_partial_distances, halves, self.centres, strict=True))


def _compute_partial_distances(points: Array, centroids: Array) -> Array:
    """Return the (points, centroids) squared distances, minus each point's squared norm."""
    distances: Array = points @ (-2 * centroids.T)
    distances += np.square(centroids).sum(axis=1)
    return distances
