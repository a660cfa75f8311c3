"""`weights` and `explain` decompose the distances of a search."""

import numpy as np
import pytest

from cbirfw import Matcher

QUERY = "bus/bus-01.jpg"


@pytest.fixture
def cosine_method():
    class Cosine(Matcher):
        def distances(self, query, features):
            norms = np.linalg.norm(features, axis=1) * np.linalg.norm(query)
            return 1 - features @ query / np.maximum(norms, 1e-9)

    return "hsiao | cosine"


def sum_breakdown(breakdown):
    return sum(sum(features.values()) for features in breakdown.values())


def test_weights_are_fractions_of_mean_distance(index):
    features = index.features("hsiao")
    squares = np.square(features.values - features.values[index.get_rows(QUERY)[0]]).sum(axis=(0, 1))
    sums = np.add.reduceat(squares, np.cumsum([0, *(group.size for group in features.groups[:-1])]))
    fractions = index.search(QUERY, method="hsiao").weights["whole"]
    assert list(fractions.values()) == pytest.approx(sums / sums.sum(), rel=1e-4) and fractions["dc"] > 0.4


@pytest.mark.parametrize("has_marks", [False, True])
@pytest.mark.parametrize("box", [None, (0.2, 0.2, 0.7, 0.8)])
@pytest.mark.parametrize("method", ["classic", "hsiao", "tian", "hsiao | rocchio", "hsiao | cosine"])
def test_explain_terms_sum_to_hit_distance(index, cosine_method, method, box, has_marks):
    search = index.search(QUERY, box=box, method=method)
    if has_marks:
        search.mark(["bus/bus-02.jpg", "bus/bus-03.jpg"], "tree/tree-01.jpg")
    assert sum_breakdown(search.weights) == pytest.approx(1)
    for hit in search.top(60)[1::9]:
        assert sum_breakdown(search.explain(hit)) == pytest.approx(hit.distance, rel=1e-4, abs=1e-6)


def test_custom_distance_is_continuous_in_weights(index, cosine_method):
    def compute_distances(weights):
        ranking = index.search(QUERY, method=cosine_method, weights=weights).ranking(len(index))
        return ranking.distances[ranking.rows.argsort()]

    unweighted = compute_distances(None)
    for weight in 0.999, 0.95, 1.05:
        assert (
            0 < np.abs(compute_distances({"vertical": weight}) - unweighted).max() <= 2.01 * abs(1 - weight)
        )
