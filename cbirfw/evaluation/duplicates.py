"""The pairwise precision and recall of `Index.duplicates` against a data set's classes."""

import json
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import combinations, compress

from cbirfw.core.output import ProgressCallback, escape_unprintable
from cbirfw.core.paths import PathLike
from cbirfw.errors import InputError
from cbirfw.evaluation.cache import prepare_index
from cbirfw.evaluation.dataset import Dataset
from cbirfw.evaluation.qrels import DatasetRows
from cbirfw.methods import Method

type PathPair = tuple[str, str]
"""The paths of two indexed images, in sorted order."""


@dataclass(frozen=True)
class DuplicateReport:
    """The result of `evaluate_duplicates`. A predicted pair is two images of one duplicate group.

    >>> report = evaluate_duplicates("copies.csv")
    >>> report.precision, report.recall
    """

    images: int
    """The number of database images, excluding junk."""
    right: list[PathPair]
    """The true positives: predicted pairs that share a class."""
    wrong: list[PathPair]
    """The false positives: predicted pairs that share no class."""
    missed: list[PathPair]
    """The false negatives: pairs that share a class but no group."""
    ignored_columns: list[str]
    """The CSV columns that were not read."""

    @property
    def precision(self) -> float | None:
        """The fraction of the predicted pairs that are true; None if no pair was predicted."""
        return (
            len(self.right) / predicted_count
            if (predicted_count := len(self.right) + len(self.wrong))
            else None
        )

    @property
    def recall(self) -> float:
        """The fraction of the true pairs that were predicted."""
        return len(self.right) / (len(self.right) + len(self.missed))

    def __repr__(self) -> str:
        precision = "-" if self.precision is None else f"{self.precision:.3f}"
        return (
            f"Duplicates among {self.images:,} images: precision {precision}, recall {self.recall:.3f}.\n"
            f"Pairs: {len(self.right):,} right, {len(self.wrong):,} wrong, {len(self.missed):,} missed. "
            f"Columns ignored: {escape_unprintable(', '.join(self.ignored_columns)) or 'none'}."
        )

    def to_json(self) -> str:
        """Return the precision, the recall and all attributes as a JSON object.

        >>> json.loads(report.to_json())["missed"]
        """
        return json.dumps({"precision": self.precision, "recall": self.recall} | vars(self), indent=1)


def evaluate_duplicates(
    dataset: Dataset | PathLike,
    *,
    similar: bool = False,
    path: PathLike | None = None,
    progress: ProgressCallback | None = None,
) -> DuplicateReport:
    """Return the precision and recall of `Index.duplicates`, counted in pairs of images.

    Args:
        dataset: a `Dataset` or its path. Each class is the copies of one image. An unlabelled image has
            no copies, and junk is ignored.
        similar: passed to `Index.duplicates`.
        path: the directory of the index that caches the features; by default in the user's data directory.
        progress: a callback that receives a stage's name, its completed count and its total.

    >>> evaluate_duplicates("copies.csv").missed
    """
    dataset = dataset if isinstance(dataset, Dataset) else Dataset.load(dataset)
    dataset, index = prepare_index(dataset, [Method.parse("detail")], path, None, progress)
    dataset_rows, paths_by_label = DatasetRows(dataset, index), defaultdict(set)
    database_paths = set(compress(index.paths, dataset_rows.compute_database_mask()))
    for annotation, row in dataset_rows.annotated_rows:
        if row is not None and annotation.is_junk:
            database_paths.discard(index.paths[row])
        elif row is not None and annotation.label and annotation.grade != 0:
            paths_by_label[annotation.label].add(index.paths[row])

    def collect_pairs(groups: Iterable[Iterable[str]]) -> set[PathPair]:
        return {pair for group in groups for pair in combinations(sorted(database_paths & set(group)), 2)}

    if not (expected := collect_pairs(paths_by_label.values())):
        raise InputError(f"{dataset.name} has no duplicates to find: no class has two images")
    groups = index.duplicates(similar=similar, progress=progress)
    predicted = collect_pairs((copy.path for copy in group) for group in groups)
    right, wrong, missed = map(sorted, (predicted & expected, predicted - expected, expected - predicted))
    return DuplicateReport(len(database_paths), right, wrong, missed, dataset.ground_truth.ignored_columns)
