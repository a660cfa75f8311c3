"""k-means, for PQ codebooks, inverted lists and visual words.

FAISS's is about as fast, but an update would then load FAISS's OpenMP runtime beside that of Torch.
"""

import numpy as np

from cbirfw.core.arrays import Array

_CHUNK_ROWS = 4096  # bounds the size of the distance matrix
_MAX_SHORT_AXIS = 16


def fit_kmeans(points: Array, initial_centroids: Array, iterations: int) -> Array:
    """Return (k, dims) centroids of (n, dims) `points` by Lloyd's algorithm. Empty clusters do not move."""
    centroids, chunks = initial_centroids.copy(), np.array_split(points, len(points) // _CHUNK_ROWS + 1)
    columns = np.ascontiguousarray(points.T, np.float64)
    for _ in range(iterations):
        labels = np.concatenate([find_nearest_centroids(chunk, centroids) for chunk in chunks], dtype=np.intp)
        sizes = np.bincount(labels, minlength=len(centroids))[:, None]
        sums = np.transpose([np.bincount(labels, column, len(centroids)) for column in columns])
        np.divide(sums, sizes, out=centroids, where=sizes > 0)
    return centroids


def find_nearest_centroids(points: Array, centroids: Array) -> Array:
    """Return the index of the nearest of (k, dims) `centroids` for each of (n, dims) `points`."""
    half_norms = np.vecdot(centroids, centroids) / 2
    if len(centroids) > _MAX_SHORT_AXIS:
        scores = points @ centroids.T
        scores -= half_norms
        return np.asarray(scores.argmax(axis=1))
    # `argmax` is slow along a short axis, so a few centroids are compared as whole rows.
    scores = centroids @ points.T
    scores -= half_norms[:, None]
    is_best = (scores == scores.max(axis=0)).view(np.uint8)
    return np.asarray((is_best * np.arange(len(centroids), dtype=np.uint8)[:, None]).max(axis=0))
