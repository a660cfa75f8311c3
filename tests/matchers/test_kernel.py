import pickle

import numpy as np
import pytest

from cbirfw.core.arrays import FeatureGroup
from cbirfw.matchers import FeatureSpace, Kernel, Quadratic, Rocchio, TrainingExamples
from cbirfw.matchers.regression import KernelRidge, compute_loo_gradient
from cbirfw.testing import check

GROUPS = (FeatureGroup("colour", 8), FeatureGroup("texture", 8), FeatureGroup("edges", 8))


def make_clusters(slot_count=1, noise=1.5):
    """Return 600 vectors in 12 overlapping classes, and their labels."""
    random, labels = np.random.default_rng(0), np.arange(600) % 12
    values = random.normal(size=(12, slot_count, 24))[labels] + noise * random.normal(
        size=(600, slot_count, 24)
    )
    return values.astype(np.float32), labels


def make_examples(values, rows, grades, prior=None):
    prior = np.ones((values.shape[1], len(GROUPS))) if prior is None else np.array(prior, float)
    return TrainingExamples(
        FeatureSpace(GROUPS, prior, lambda: values), values[rows], np.array(grades, float)
    )


def mark_first_rows(values, labels, count=60, **options):
    return make_examples(values, np.arange(count), np.where(labels[:count] == 0, 1, -1), **options)


def count_retrieved(matcher, values, labels, select_examples=lambda examples: examples, error_rate=0.0):
    """Return the mean number of relevant images in five pages of 10, each marked before the next."""
    random, counts = np.random.default_rng(1), []
    for query in range(24):
        relevant, seen = labels == labels[query], [query]
        grades = np.where(relevant ^ (random.random(len(labels)) < error_rate), 1, -1)
        grades[query] = 1
        for _ in range(5):
            distances = matcher.fit(select_examples(make_examples(values, seen, grades[seen])))(values)
            distances[seen] = np.inf
            seen.extend(np.argsort(distances)[:10])
        counts.append(relevant[seen[1:]].sum())
    return np.mean(counts)


def drop_relevant_marks(examples):
    rows = np.r_[0, np.flatnonzero(examples.grades < 0)]
    return TrainingExamples(examples.space, examples.features[rows], examples.grades[rows])


def test_kernel_passes_check():
    check(Kernel())


def test_kernel_with_one_example_equals_weighted_ssd():
    values, _ = make_clusters()
    scorer = Kernel().fit(make_examples(values, [0], [1], prior=[[1, 2, 0]]))
    assert isinstance(scorer, Quadratic)
    assert scorer(values) == pytest.approx(
        np.square(values - values[0])[:, 0] @ np.repeat([1, 2, 0], 8), 1e-5
    )


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"select_examples": lambda examples: examples.relevant},
        {"select_examples": drop_relevant_marks},
        {"error_rate": 0.1},
    ],
    ids=["all marks", "positives alone", "negatives alone", "one in ten wrong"],
)
def test_kernel_retrieves_more_with_marks_than_without(options):
    data = make_clusters()
    assert (
        count_retrieved(Kernel(), *data, **options)
        > count_retrieved(Kernel(), *data, select_examples=lambda examples: examples.query) + 1
    )


@pytest.mark.parametrize(("slot_count", "noise"), [(1, 1.5), (4, 2.5)])
def test_kernel_retrieves_more_than_rocchio(slot_count, noise):
    data = make_clusters(slot_count, noise)
    assert count_retrieved(Kernel(), *data) > count_retrieved(Rocchio(), *data) + 1


def test_kernel_ranks_class_of_higher_grade_nearer():
    values, labels = make_clusters(noise=0.3)
    for better, worse, grades in [(1, 2, [1, 1, 0.4]), (2, 1, [1, 0.4, 1])]:
        distances = Kernel().fit(make_examples(values, [0, 1, 2], grades))(values)
        assert distances[labels == better].mean() < distances[labels == worse].mean()
        assert distances[labels == worse].mean() < distances[labels > 2].mean()


def test_kernel_separates_relevant_clusters_from_irrelevant_one_between_them():
    values, labels = make_clusters(noise=0.1)
    values[labels == 2] = (values[labels == 0] + values[labels == 1]) / 2
    distances = Kernel().fit(make_examples(values, [0, 1, 2], [1, 1, -1]))(values)
    assert set(labels[np.argsort(distances)[:100]]) == {0, 1}


@pytest.mark.parametrize("has_only_positives", [False, True])
@pytest.mark.parametrize(("slot", "group"), [(0, 0), (1, 2)])
def test_kernel_increases_weight_of_discriminative_group_and_region(slot, group, has_only_positives):
    values, labels = np.random.default_rng(0).normal(size=(600, 2, 24)).astype(np.float32), np.arange(600) % 6
    values[labels == 0, slot, 8 * group : 8 * group + 8] = 1
    examples = mark_first_rows(values, labels)
    weights = Kernel().fit(examples.relevant if has_only_positives else examples).weights
    assert weights[slot, group] > 2 > 1 > np.sort(weights, axis=None)[-2]
    assert (Kernel(learning_rate=0).fit(examples).weights == 1).all()


def test_kernel_increases_weight_of_low_variance_group():
    values, labels = make_clusters(noise=0.5)
    values[..., :16] = 5 * np.random.default_rng(1).normal(size=(600, 1, 16))
    ((colour, texture, edges),) = Kernel().fit(mark_first_rows(values, labels)).weights
    assert edges > 2 * max(colour, texture)


def test_kernel_keeps_zero_weight_at_zero():
    values, labels = make_clusters()
    scorer = Kernel().fit(mark_first_rows(values, labels, prior=[[1, 0, 1]]))
    changed = values.copy()
    changed[..., 8:16] = 0
    assert scorer.weights[0, 1] == 0
    assert np.array_equal(scorer(values), scorer(changed))
    assert np.array_equal(scorer.candidate_scorers[0](values), scorer.candidate_scorers[0](changed))


@pytest.mark.parametrize(("scale", "shift"), [(1e-4, 0), (1e5, 0), (1, 100)])
def test_kernel_is_invariant_under_scaling_and_shifting(scale, shift):
    values, labels = make_clusters()
    transformed = values * scale + shift
    expected, actual = (Kernel().fit(mark_first_rows(features, labels)) for features in (values, transformed))
    assert actual(transformed) == pytest.approx(expected(values), abs=1e-3)
    assert actual.weights == pytest.approx(expected.weights, 1e-3)


def test_kernel_improves_out_of_distribution_query():
    """A text embedding is such a query."""
    values, labels = make_clusters()
    values[:, 0, -1] = 0
    text = values[:1] + 100 * (np.arange(24) == 23).astype(np.float32)
    space = make_examples(values, [0], [1]).space
    before = np.argsort(Kernel().fit(TrainingExamples(space, text, np.ones(1)))(values))
    seen, grades = before[:20], np.where(labels[before[:20]] == 0, 1.0, -1.0)
    distances = Kernel().fit(TrainingExamples(space, np.r_[text, values[seen]], np.r_[1, grades]))(values)
    distances[seen] = np.inf
    assert (labels[np.argsort(distances)[:20]] == 0).sum() > (labels[before[20:40]] == 0).sum()


@pytest.mark.parametrize("grades", [[1, 1, 1], [1, -1, -1], [1, 1, -1]])
@pytest.mark.parametrize("kind", ["one image", "flat", "one flat feature", "two images", "many"])
def test_kernel_distances_are_finite_for_degenerate_collections(kind, grades):
    many, _ = make_clusters()
    values = {
        "one image": many[:1],
        "flat": 0 * many,
        "one flat feature": many * (np.arange(24) >= 8),
        "two images": many[:2],
        "many": many,
    }[kind]
    scorer = Kernel().fit(make_examples(values, [0, 0, 0], grades))
    for result in (scorer(many), *(form(many) for form in scorer.candidate_scorers), scorer.weights):
        assert np.isfinite(result).all() and (result >= 0).all()


def test_kernel_distance_is_independent_of_batch_and_pickling():
    values, labels = make_clusters()
    scorer = Kernel().fit(mark_first_rows(values, labels))
    assert np.array_equal(scorer(values), [scorer(row[None])[0] for row in values])
    assert np.array_equal(scorer(values), pickle.loads(pickle.dumps(scorer))(values))


@pytest.mark.parametrize(
    "select_examples", [lambda examples: examples, lambda examples: examples.relevant, drop_relevant_marks]
)
def test_kernel_candidates_contain_top_10(select_examples):
    values, labels = make_clusters()
    scorer, unmarked = Kernel().fit(select_examples(mark_first_rows(values, labels, 120))), values[120:]
    assert set(np.argsort(scorer(unmarked))[:10]) <= set(
        np.argsort(scorer.candidate_scorers[0](unmarked))[:50]
    )


def test_kernel_fits_1200_marks():
    values, labels = make_clusters(noise=0.8)
    rows = np.arange(1200) % 400
    scorer = Kernel().fit(make_examples(values, rows, np.where(labels[rows] == 0, 1, -1)))
    assert (labels[400:][np.argsort(scorer(values[400:]))[:10]] == 0).all()


def test_loo_gradient_matches_finite_differences():
    random = np.random.default_rng(0)
    points, targets = random.normal(size=(12, 3)) / 2, random.random(12)

    def compute_loss(log_weights):
        scaled = points * np.exp(log_weights / 2)
        fits = [KernelRidge(np.delete(scaled, i, 0), np.delete(targets, i), 0.1) for i in range(12)]
        residuals = [fit(scaled[i : i + 1])[0] - targets[i] for i, fit in enumerate(fits)]
        return 6 * np.log(np.mean(np.square(residuals)) + 0.02)

    expected_gradient = [(compute_loss(-step) - compute_loss(step)) / 0.02 for step in 0.01 * np.eye(3)]
    products = points.T[:, None] * points.T[..., None]
    assert compute_loo_gradient(products, np.ones(3), targets, 0.1) == pytest.approx(
        expected_gradient, abs=1e-3
    )


@pytest.mark.parametrize(
    "options",
    [{}, {"box": (0.2, 0.2, 0.8, 0.8)}, {"method": "tian | kernel"}],
    ids=["whole", "box", "several regions"],
)
def test_kernel_search_ranks_relevant_marks_before_irrelevant(index, demo_directory, options):
    search = index.search(demo_directory / index.paths[0], **options)
    hits = search.top(20)
    search.mark(relevant=hits[10:13], irrelevant=hits[3:6])
    order = [hit.path for hit in search.top(len(index))]
    relevant, irrelevant = ([order.index(hit.path) for hit in subset] for subset in (hits[10:13], hits[3:6]))
    assert np.mean(relevant) < np.mean(irrelevant)


@pytest.mark.parametrize(("ridge", "outliers"), [(0.001, 0), (0.1, 6)])
def test_kernel_weights_are_independent_of_example_order(ridge, outliers):
    """The order of the marks changes nothing but the rounding."""
    values, labels = make_clusters(slot_count=2, noise=0.5)
    values[:, :, 3:] *= 0.01
    values[280 : 280 + outliers] += 1000 * np.random.default_rng(0).normal(size=24).astype(np.float32)
    space, rows = make_examples(values[300:], [0], [1]).space, np.arange(290)
    grades = np.where((labels < 3) & (np.arange(600) < 280), 1, -1)
    forward, backward = (
        Kernel(ridge=ridge).fit(TrainingExamples(space, values[order], grades[order])).weights
        for order in (rows, np.append(0, rows[:0:-1]))
    )
    assert forward == pytest.approx(backward, rel=1e-5)
