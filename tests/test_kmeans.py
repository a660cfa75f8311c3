"""k-means, compared with SciPy's implementation."""

import numpy as np
import pytest
from scipy.cluster.vq import kmeans2, vq

from cbirfw.core.kmeans import find_nearest_centroids, fit_kmeans

POINTS = np.random.default_rng(0).normal(size=(5000, 6))


@pytest.mark.parametrize("cluster_count", [1, 16, 300])
def test_fit_kmeans_and_nearest_centroids_equal_scipy(cluster_count):
    expected, _ = kmeans2(POINTS, POINTS[:cluster_count].copy(), iter=4, minit="matrix")
    assert fit_kmeans(POINTS, POINTS[:cluster_count], 4) == pytest.approx(expected)
    assert np.array_equal(find_nearest_centroids(POINTS, expected), vq(POINTS, expected)[0])


def test_fit_kmeans_keeps_centroid_of_empty_cluster():
    centroids = fit_kmeans(POINTS, np.array([[0.0] * 6, [100.0] * 6]), 2)
    assert centroids == pytest.approx(np.array([POINTS.mean(axis=0), [100] * 6]))
