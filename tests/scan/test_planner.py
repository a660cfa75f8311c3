"""The scan plans that do not use IVF-PQ, against a brute-force sort."""

import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cbirfw import Matcher
from cbirfw.core.arrays import FeatureGroup
from cbirfw.index.storage.arrays import ArrayStore
from cbirfw.index.storage.vectors import SegmentedVectors
from cbirfw.index.update.segments import SegmentArrays
from cbirfw.matchers import SSD, FeatureSpace, Kernel, Mahalanobis, Rocchio, TrainingExamples
from cbirfw.parallel.workers import WorkerPool, get_thread_pool
from cbirfw.scan import ScanPlan, ScanRequest, choose_plan, exact, planner, search_neighbors
from cbirfw.scan.topk import merge_top_k, pack_neighbors
from tests.strategies import randoms

GROUPS, REGION_COUNT, DIMS = (FeatureGroup("a", 3), FeatureGroup("b", 5)), 4, 8
PLACEMENTS = [[[0, 1, 2, 3]], [[0], [1], [2], [3]], [[2]], [[0, 1], [2, 3], [3, 1]]]


class Cityblock(Matcher):
    def distances(self, query, features):
        return np.abs(features - query).sum(axis=1)


@pytest.fixture(scope="module", autouse=True)
def lower_size_thresholds():
    with pytest.MonkeyPatch.context() as patch:
        exact.load_kernels()
        patch.setattr(planner, "MIN_COMPILED_SCAN_VALUES", 0)
        patch.setattr("cbirfw.index.update.segments.MIN_SKETCH_ROWS", 100)
        patch.setattr("cbirfw.scan.kernels._INITIAL_SCAN_ROWS", 60)
        yield


def write_random_vectors(directory, rng, row_count, is_quantized):
    """Store and return clustered vectors with many exact duplicates, in segments of unequal length."""
    values = rng.normal(0, 30, (30, REGION_COUNT, DIMS))[rng.integers(30, size=row_count)]
    values = (values + rng.normal(0, 12, values.shape))[rng.integers(row_count, size=row_count)]
    if not is_quantized:  # An offset or an outlier reduces the precision of the sketch.
        values = values * rng.choice([1e-3, 1]) + rng.choice([0, 100])
        values[rng.integers(row_count), 0, :2] = rng.choice([0, 127])
    values = values.clip(-127, 127).astype(np.int8 if is_quantized else np.float32)
    store, boundaries = ArrayStore(Path(directory)), np.sort(rng.choice(row_count - 1, 3, replace=False)) + 1
    step = rng.uniform(0.1, 1, DIMS).astype(np.float32) if is_quantized else None
    segments = [
        SegmentArrays.from_vectors(chunk.swapaxes(0, 1), step, None).write(store, "")
        for chunk in np.split(values, boundaries)
    ]
    return SegmentedVectors(store, segments, (REGION_COUNT, DIMS), step)


def search_brute_force(features, scorer, placements, k, allowed_mask):
    """Return the k nearest rows and their distances, as lists."""
    distances = np.min([scorer(features[:, placement]) for placement in placements], axis=0)
    distances = distances.astype(np.float32)
    rows = np.argsort(distances, kind="stable")
    rows = (rows if allowed_mask is None else rows[allowed_mask[rows]])[:k]
    return rows.tolist(), distances[rows].tolist()


@pytest.mark.parametrize("matcher", [SSD(), Mahalanobis(), Rocchio(), Cityblock()], ids=str)
@pytest.mark.parametrize("is_compiled", [False, True])
@given(randoms, st.sampled_from(PLACEMENTS), st.integers(1, 40), st.integers(1, 5), *[st.booleans()] * 3)
def test_compiled_and_fallback_scans_equal_brute_force(
    matcher, is_compiled, rng, placements, k, example_count, is_quantized, is_filtered, is_threaded
):
    with tempfile.TemporaryDirectory() as directory:
        vectors, placements = write_random_vectors(directory, rng, 2500, is_quantized), np.array(placements)
        features = vectors.take_rows(np.arange(len(vectors)))
        slot_features = features[:, placements[0]]
        prior = rng.choice([0, 0.3, 1], (placements.shape[1], 2)) + np.eye(placements.shape[1], 2)
        scorer = matcher.fit(
            TrainingExamples(
                FeatureSpace(GROUPS, prior, lambda: slot_features),
                slot_features[:example_count],
                np.ones(example_count),
            )
        )
        allowed_mask = rng.random(len(vectors)) < 0.5 if is_filtered else None
        request = ScanRequest(vectors, [scorer], placements, k, allowed_mask)
        assert choose_plan(request) == (ScanPlan.COMPILED if scorer.quadratic_form else ScanPlan.BRUTE_FORCE)
        with mock.patch.object(planner, "are_kernels_loaded", lambda: is_compiled):
            ((rows, distances),) = search_neighbors(
                request, get_thread_pool() if is_threaded else WorkerPool()
            )
        assert (rows.tolist(), distances.tolist()) == search_brute_force(
            features, scorer, placements, k, allowed_mask
        )


@pytest.mark.parametrize("placements", PLACEMENTS[:2])
def test_two_stage_plan_has_recall_of_99_percent_for_kernel(tmp_path, monkeypatch, placements):
    monkeypatch.setattr(planner, "FIRST_STAGE_CANDIDATE_COUNT", 1000)
    rng, placements, recalls = np.random.default_rng(0), np.array(placements), []
    vectors = write_random_vectors(tmp_path, rng, 20_000, is_quantized=True)
    features = vectors.take_rows(np.arange(len(vectors)))
    slot_features = features[:, placements[0]]
    space = FeatureSpace(GROUPS, np.ones((placements.shape[1], 2)), lambda: slot_features[:1000])
    for query in range(10):
        marked_rows = np.square(slot_features - slot_features[query]).sum(axis=(1, 2)).argsort()[:400:10]
        grades = np.where(slot_features[marked_rows, 0, 0] >= slot_features[query, 0, 0], 1, -1)
        scorer = Kernel().fit(TrainingExamples(space, slot_features[marked_rows], grades))
        request = ScanRequest(vectors, [scorer], placements, 20)
        assert choose_plan(request) == ScanPlan.TWO_STAGE
        ((rows, _),) = search_neighbors(request, get_thread_pool())
        recalls.append(np.isin(rows, search_brute_force(features, scorer, placements, 20, None)[0]).mean())
    assert np.mean(recalls) >= 0.99


@given(st.lists(st.floats(width=32, allow_nan=False), min_size=1), st.integers(1, 9))
def test_merge_top_k_sorts_by_distance_then_row(values, k):
    packed = pack_neighbors(np.array(values, np.float32), np.arange(len(values)))
    rows, distances = merge_top_k([packed[1::2], packed[::2]], k)
    assert list(zip(distances, rows, strict=True)) == sorted((v, row) for row, v in enumerate(values))[:k]


@given(randoms, st.booleans(), st.sampled_from(PLACEMENTS), st.sampled_from([1, 20, 100]), st.booleans())
def test_screened_plan_equals_brute_force(rng, is_quantized, placements, k, is_filtered):
    with tempfile.TemporaryDirectory() as directory:
        vectors, placements = write_random_vectors(directory, rng, 2000, is_quantized), np.array(placements)
        features = vectors.take_rows(np.arange(len(vectors)))
        slot_features = features[:, placements[0]]
        space = FeatureSpace(GROUPS, np.ones((placements.shape[1], 2)), lambda: slot_features[:500])
        scorer = Kernel().fit(
            TrainingExamples(space, slot_features[:40], np.append(1, rng.choice([1, -1], 39)))
        )
        allowed_mask = rng.random(len(vectors)) < 0.9 if is_filtered else None
        request = ScanRequest(vectors, [scorer], placements, k, allowed_mask)
        assert choose_plan(request) == ScanPlan.SCREENED
        ((rows, distances),) = search_neighbors(request, get_thread_pool())
        assert (rows.tolist(), distances.tolist()) == search_brute_force(
            features, scorer, placements, k, allowed_mask
        )
        errors = np.abs(scorer.approximation(slot_features) - scorer(slot_features))
        assert (
            errors <= np.array(list(map(scorer.approximation.get_error_bound, scorer(slot_features)))) / 2
        ).all()
