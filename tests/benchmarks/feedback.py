"""Relevant images found in five pages of 20, each marked before the next, for several feedback algorithms.

python tests/benchmarks/feedback.py DIRECTORY [--method M] [--queries N] [--index DIR]

DIRECTORY has a subdirectory for each class. All algorithms use the method's stored whole-image vectors.
SVC's parameters are the best of a grid, on other queries than those that are reported.
"""

import argparse
import tempfile
from collections.abc import Callable
from itertools import product
from pathlib import Path

import numpy as np
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.svm import SVC

from cbirfw import Index
from cbirfw.core.arrays import Array
from cbirfw.matchers import FeatureSpace, Kernel, Matcher, Rocchio, TrainingExamples

PAGE_SIZE, PAGE_COUNT = 20, 5
SAMPLE_SIZE, TUNING_QUERY_COUNT = 1024, 50
PENALTIES, GAMMA_SCALES = (0.3, 1, 3, 30), (0.5, 1, 2, 4)

Learner = Callable[[TrainingExamples, Array], Array]
"""Given the examples and (n, slots, dims) features, returns (n,) distances."""


def score_without_feedback(examples: TrainingExamples, features: Array) -> Array:
    return Kernel().fit(examples.query)(features)


def make_matcher_learner(matcher: Matcher) -> Learner:
    return lambda examples, features: matcher.fit(examples)(features)


def score_with_positives_only(examples: TrainingExamples, features: Array) -> Array:
    return Kernel().fit(examples.relevant)(features)


def score_by_average_vector(examples: TrainingExamples, features: Array) -> Array:
    """Qdrant's rule: search at twice the mean of the relevant, less the mean of the irrelevant."""
    point = examples.relevant.mean()
    if len(examples.irrelevant):
        point = 2 * point - examples.irrelevant.mean()
    return np.square(features - point.astype(np.float32)).sum(axis=(1, 2))


def make_svc_learner(penalty: float, gamma_scale: float) -> Learner:
    def learn(examples: TrainingExamples, features: Array) -> Array:
        if not len(examples.irrelevant):
            return score_by_average_vector(examples, features)
        gamma = float(gamma_scale / (2 * examples.space.variance.sum()))
        marked, rows = (values.reshape(len(values), -1) for values in (examples.features, features))
        model = SVC(C=penalty, gamma=gamma).fit(marked, examples.grades)
        # This is `decision_function` but for a constant, and many times quicker.
        return -rbf_kernel(rows, marked[model.support_], gamma) @ model.dual_coef_[0]

    return learn


class Collection:
    def __init__(self, index: Index) -> None:
        table = index.features()
        self.features, self.labels = table.values, np.array([Path(path).parts[0] for path in table.paths])
        self.shuffled = np.random.default_rng(0).permutation(len(index))
        prior = np.ones((len(table.regions), len(table.groups)))
        self.space = FeatureSpace(table.groups, prior, lambda: table.values[self.shuffled[-SAMPLE_SIZE:]])

    def count_found(self, learn: Learner, queries: Array, error_rate: float = 0) -> Array:
        """Return each query's number of relevant images seen, when marks are flipped with `error_rate`."""
        rng, counts = np.random.default_rng(0), []
        for query in queries:
            relevant = self.labels == self.labels[query]
            grades = np.where(relevant ^ (rng.random(len(relevant)) < error_rate), 1.0, -1.0)
            grades[query], seen = 1, [query]
            for _ in range(PAGE_COUNT):
                distances = learn(
                    TrainingExamples(self.space, self.features[seen], grades[seen]), self.features
                )
                distances[seen] = np.inf
                seen.extend(np.argsort(distances)[:PAGE_SIZE])
            counts.append(relevant[seen[1:]].sum())
        return np.array(counts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--method", default="classic")
    parser.add_argument("--queries", type=int, default=150)
    parser.add_argument("--index", type=Path, help="the index directory; default: a temporary one")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        collection = Collection(
            Index.build(args.directory, args.index or Path(temporary_directory, "index"), args.method)
        )
    if len(collection.labels) <= TUNING_QUERY_COUNT + PAGE_SIZE * PAGE_COUNT:
        parser.error(f"the directory needs more than {TUNING_QUERY_COUNT + PAGE_SIZE * PAGE_COUNT} images")
    tuning_queries, queries = np.split(
        collection.shuffled[: TUNING_QUERY_COUNT + args.queries], [TUNING_QUERY_COUNT]
    )
    penalty, gamma_scale = max(
        product(PENALTIES, GAMMA_SCALES),
        key=lambda pair: collection.count_found(make_svc_learner(*pair), tuning_queries).mean(),
    )
    baseline_counts = collection.count_found(make_matcher_learner(Kernel()), queries)
    print(f"{f'{len(queries)} queries':36}{'found':>6}   against kernel (± standard error)")
    print(f"{'kernel':36}{baseline_counts.mean():6.1f}")
    for name, learn, error_rate in [
        ("kernel, weights not learnt", make_matcher_learner(Kernel(learning_rate=0)), 0),
        ("kernel, positives only", score_with_positives_only, 0),
        ("kernel, 10 % of marks wrong", make_matcher_learner(Kernel()), 0.1),
        (f"SVC, C={penalty}, gamma={gamma_scale}/spread", make_svc_learner(penalty, gamma_scale), 0),
        ("average vector", score_by_average_vector, 0),
        ("Rocchio", make_matcher_learner(Rocchio()), 0),
        ("no marks", score_without_feedback, 0),
    ]:
        counts = collection.count_found(learn, queries, error_rate)
        differences = counts - baseline_counts
        standard_error = differences.std() / np.sqrt(len(differences))
        print(f"{name:36}{counts.mean():6.1f}{differences.mean():+8.1f} ± {standard_error:.1f}")


if __name__ == "__main__":
    main()
