import pickle

import numpy as np
import pytest

from cbirfw.core.arrays import FeatureGroup
from cbirfw.matchers import FeatureSpace, Kernel, Swing, TrainingExamples
from cbirfw.testing import check

GROUPS = (FeatureGroup("subject", 24), FeatureGroup("colour", 3))
RANDOM = np.random.default_rng(0)
SUBJECTS, COLOURS = np.arange(900) % 15, RANDOM.integers(15, size=900)
VALUES = np.hstack(
    [
        RANDOM.normal(size=(15, 24))[SUBJECTS] + 1.1 * RANDOM.normal(size=(900, 24)),
        0.3 * (RANDOM.normal(size=(15, 3))[COLOURS] + 0.2 * RANDOM.normal(size=(900, 3))),
    ],
    dtype=np.float32,
)[:, None]
"""Subject and colour are independent, and colour contributes about 1 % of the distance."""


def fit_matcher(matcher, rows, labels, prior=(1.0, 1.0)):
    space = FeatureSpace(GROUPS, np.array([prior]), lambda: VALUES)
    return matcher.fit(
        TrainingExamples(space, VALUES[rows], np.where(labels[rows] == labels[rows[0]], 1.0, -1.0))
    )


def count_retrieved(matcher, labels):
    """Return the mean number of relevant images in four pages of 15, each marked before the next."""
    counts = []
    for query in range(20):
        seen = [query]
        for _ in range(4):
            distances = fit_matcher(matcher, seen, labels)(VALUES)
            distances[seen] = np.inf
            seen.extend(np.argsort(distances)[:15])
        counts.append(np.sum(labels[seen[1:]] == labels[query]))
    return np.mean(counts)


def test_swing_passes_check():
    check(Swing())


def test_swing_retrieves_more_than_kernel_by_low_variance_feature():
    assert count_retrieved(Swing(), COLOURS) > 1.5 * count_retrieved(Kernel(), COLOURS)


def test_swing_retrieves_as_much_as_kernel_by_dominant_feature():
    assert count_retrieved(Swing(), SUBJECTS) > 0.98 * count_retrieved(Kernel(), SUBJECTS)


def test_swing_selects_feature_from_relevant_marks_alone():
    for labels, expected_group in ((SUBJECTS, 0), (COLOURS, 1)):
        weights = fit_matcher(Swing(), np.flatnonzero(labels == 0)[:10], labels).weights
        assert (
            FeatureSpace(GROUPS, weights, lambda: VALUES).compute_expected_distances(weights).argmax()
            == expected_group
        )


def test_swing_respects_zero_weight_and_zero_readiness():
    rows = np.arange(120)
    assert fit_matcher(Swing(), rows, COLOURS, prior=(1.0, 0.0)).weights[0, 1] == 0
    assert fit_matcher(Swing(readiness=0), rows, COLOURS).weights == pytest.approx(np.ones((1, 2)))


def test_swing_scorer_survives_pickling():
    scorer = fit_matcher(Swing(), np.arange(120), COLOURS)
    assert np.array_equal(pickle.loads(pickle.dumps(scorer))(VALUES), scorer(VALUES))
