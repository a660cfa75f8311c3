"""Relevance judgements (qrels) and queries, derived from a data set's annotations and its index.

`DatasetRows` maps the annotations to index rows. `LabelledCollection` groups them into one `Topic` per
label, and derives the queries. `Qrels` expands the topics into the grade matrix that the metrics take.
"""

import logging
import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from cbirfw import Index
from cbirfw.core.arrays import Array
from cbirfw.core.boxes import Box, compute_area
from cbirfw.core.paths import PathLike, get_unicode_variants, resolve_path
from cbirfw.errors import InputError
from cbirfw.evaluation.dataset import Dataset
from cbirfw.evaluation.formats import Annotation
from cbirfw.evaluation.metrics import JUNK

log = logging.getLogger("cbirfw")

_GRADE_AREA_THRESHOLDS = (0.05, 0.25)

type AnnotatedRow = tuple[Annotation, int | None]
"""An annotation and the row of its image. The row is None only for a query outside the index."""
type QuerySelection = int | Sequence[PathLike | tuple[PathLike, Box]] | None
"""The size of a random sample of queries, a list of paths or (path, box) pairs, or None for all queries."""


class EvaluationQuery(NamedTuple):
    """One query of an experiment."""

    image: str
    """The path in the index, or the absolute path if `row` is None."""
    row: int | None
    """None if the image is not in the index."""
    label: int
    """An index into `LabelledCollection.labels`."""
    box: Box | None = None

    @property
    def short_name(self) -> str:
        """`image`, reduced to its file name if it is absolute, so that reports expose no local paths."""
        return os.path.basename(self.image) if self.row is None else self.image


@dataclass
class Topic:
    """The relevance judgements that all queries with one label share."""

    grades: dict[int, float] = field(default_factory=dict)
    """By row: positive for a relevant image, otherwise 0 or JUNK."""
    boxes: dict[int, list[Box]] = field(default_factory=dict)
    """By row: the ground-truth boxes of the relevant images that have any."""

    def add_annotation(self, row: int, annotation: Annotation) -> None:
        """Merge `annotation` into the judgement of `row`. The highest grade wins, but JUNK overrides 0."""
        grade = 1.0 if annotation.grade is None else annotation.grade
        self.grades[row] = max(grade, self.grades.get(row, 0), key=lambda value: (value > 0, abs(value)))
        if annotation.box and grade > 0:
            self.boxes.setdefault(row, []).append(annotation.box)

    def compute_size_grade(self, row: int) -> int:
        """Return 1, 2 or 3, by the fraction of the image that the largest box of `row` covers."""
        return 1 + int(np.digitize(compute_area(np.array(self.boxes[row])).max(), _GRADE_AREA_THRESHOLDS))


@dataclass(frozen=True)
class Qrels:
    """The relevance judgements of a data set. They are pickled for the workers with each chunk of queries."""

    topics: dict[int, Topic]
    """By label index."""
    default_grades: Array
    """(rows,): JUNK for an image that is junk for all queries or outside the database, otherwise 0."""
    is_graded: bool
    """Whether the ground truth states relevance grades."""

    def select_queries(self, queries: Sequence[EvaluationQuery]) -> Qrels:
        """Return a copy with only the topics of `queries`."""
        topics = {query.label: self.topics[query.label] for query in queries}
        return Qrels(topics, self.default_grades, self.is_graded)

    def build_grade_matrix(self, queries: Sequence[EvaluationQuery], count_query: bool) -> Array:
        """Return the grades, of shape (queries, rows). Without `count_query`, a query's own row is JUNK."""
        grades_by_label = {label: self.default_grades.copy() for label in {query.label for query in queries}}
        for label, label_grades in grades_by_label.items():
            label_grades[list(self.topics[label].grades)] = list(self.topics[label].grades.values())
        grades = np.array([grades_by_label[query.label] for query in queries])
        for query, query_grades in zip(queries, grades, strict=True):
            if query.row is not None and not count_query:
                query_grades[query.row] = JUNK
            elif query.row is not None and query.row not in self.topics[query.label].grades:
                query_grades[query.row] = query_grades[query.row] or 1  # A query is relevant to itself.
        return grades


class DatasetRows:
    """The mapping from the annotations of `dataset` to the rows of `index`."""

    annotated_rows: list[AnnotatedRow]
    skipped_count: int
    """The number of the data set's files that could not be indexed."""

    def __init__(self, dataset: Dataset, index: Index) -> None:
        self._dataset, self._paths, self._root_prefix = dataset, index.paths, os.path.join(index.folder, "")
        if dataset.annotations is None:
            self.annotated_rows, self.skipped_count = self._label_by_directory(), len(index.skipped)
            return
        first_rows = {path: row for row, path in reversed(list(enumerate(self._paths)))}
        rows_by_file = {}
        for file in {annotation.image for annotation in dataset.annotations}:
            variants = get_unicode_variants(self._to_index_path(file))
            rows_by_file[file] = next((first_rows[path] for path in variants if path in first_rows), None)
        self.annotated_rows, skipped_files = [], set()
        for annotation in dataset.annotations:
            if (row := rows_by_file[annotation.image]) is not None or annotation.role == "query":
                self.annotated_rows.append((annotation, row))
            else:
                skipped_files.add(annotation.image)
        self.skipped_count = len(skipped_files)

    def compute_database_mask(self) -> Array:
        """Return (rows,) booleans: the annotated database images, and the distractors except queries."""
        paths = self._paths
        roles = [(annotation.role, row) for annotation, row in self.annotated_rows if row is not None]
        database_paths = {paths[row] for role, row in roles if role != "query"}
        query_paths = {paths[row] for role, row in roles if role == "query"}
        distractor_paths = {paths[row] for root in self._dataset.distractors for row in self._find_rows(root)}
        database_paths |= distractor_paths - query_paths
        return np.array([path in database_paths for path in paths], bool)

    def _label_by_directory(self) -> list[AnnotatedRow]:
        """Label each row with its top-level directory. Images in a distractor directory get no label."""
        root = resolve_path(self._dataset.folder)
        inner_directories = [path for path in self._dataset.distractors if root in path.parents]
        distractor_rows = {row for directory in inner_directories for row in self._find_rows(directory)}
        prefix_length, annotated_rows = len(self._to_index_path(os.path.join(root, ""))), list[AnnotatedRow]()
        for row in self._find_rows(root):
            name, separator, _ = self._paths[row][prefix_length:].partition("/")
            label = name if separator and row not in distractor_rows else ""
            annotated_rows.append((Annotation("", self._paths[row], label), row))
        return annotated_rows

    def _find_rows(self, directory: PathLike) -> list[int]:
        """Return the rows of the images under `directory` that are not excluded."""
        prefix = self._to_index_path(os.path.join(directory, ""))
        excluded = set(map(self._to_index_path, self._dataset.excluded_files))
        return [
            row for row, path in enumerate(self._paths) if path.startswith(prefix) and path not in excluded
        ]

    def _to_index_path(self, file: str) -> str:
        """Return the absolute path `file` in the form of `Index.paths`."""
        return file.removeprefix(self._root_prefix).replace(os.sep, "/")


class LabelledCollection:
    """The qrels and queries of `dataset`, in rows of `index`. An unlabelled image is relevant to no query."""

    def __init__(self, dataset: Dataset, index: Index) -> None:
        self.dataset, self._index = dataset, index
        dataset_rows = DatasetRows(dataset, index)
        annotated_rows = dataset_rows.annotated_rows
        self.skipped_count = dataset_rows.skipped_count
        """The number of the data set's files that could not be indexed."""
        self.database_mask = dataset_rows.compute_database_mask()
        """(rows,) booleans. A user's own index may have rows outside the database."""
        self.labels = sorted({annotation.label for annotation, _ in annotated_rows} - {""})
        label_indices = {label: label_index for label_index, label in enumerate(self.labels)}
        topics = {label_index: Topic() for label_index in label_indices.values()}
        default_grades = np.where(self.database_mask, 0, JUNK).astype(np.float32)
        for annotation, row in annotated_rows:
            if row is not None and annotation.role != "query":
                if annotation.label:
                    topics[label_indices[annotation.label]].add_annotation(row, annotation)
                elif annotation.is_junk:
                    default_grades[row] = JUNK
        is_graded = any(annotation.grade not in (None, 0, JUNK) for annotation, _ in annotated_rows)
        self.qrels = Qrels(topics, default_grades, is_graded)
        self.has_explicit_queries = any(annotation.role != "both" for annotation, _ in annotated_rows)
        """Whether the ground truth distinguishes query images from database images."""
        self._validate_classes()
        queries = self._build_queries(annotated_rows, label_indices)
        self._queries = self._drop_queries_without_relevant_images(queries)
        self.omitted_query_count = len(queries) - len(self._queries)
        """The number of queries that were dropped because no other image is relevant to them."""

    def select_queries(self, selection: QuerySelection, seed: int) -> list[EvaluationQuery]:
        """Return the queries that `selection` denotes. `seed` determines a random sample."""
        if isinstance(selection, str) or not isinstance(selection, Integral | Iterable | None):
            raise InputError(f"queries must be an integer or a list of paths, not {selection!r}")
        queries = list(filter(self._is_within_box_area, self._queries))
        if isinstance(selection, int | np.integer):
            if selection < 1:
                raise InputError(f"the number of queries must be at least 1, not {selection}")
            sample = np.random.default_rng(seed).permutation(len(queries))[:selection]
            queries = [queries[query_index] for query_index in sorted(sample)]
        elif selection is not None:
            queries = [query for item in selection for query in self._find_queries(item)]
        if not queries:
            raise InputError("there is no query: a class needs two images, and a box an area within box_area")
        return queries

    def compute_fingerprint(self) -> str:
        """Return a hash of the images' content, the queries and the qrels. File names do not affect it."""
        keys = self._index.keys.tolist()
        query_texts = defaultdict(list)
        for image, row, label, box in self._queries:
            key = xxhash.xxh3_64_intdigest(Path(image).read_bytes()) if row is None else keys[row]
            query_texts[label].append(ascii((key, box)))
        topic_texts = [
            ascii([sorted(query_texts[label]), sorted((keys[row], g) for row, g in topic.grades.items())])
            for label, topic in self.qrels.topics.items()
        ]
        database_keys = np.sort(self._index.keys[self.qrels.default_grades == 0])
        return xxhash.xxh3_64_hexdigest(database_keys.tobytes() + "".join(sorted(topic_texts)).encode())

    def _validate_classes(self) -> None:
        """Reject a data set with no class, or with one class of all images: any ranking would be perfect."""
        sizes = [sum(grade > 0 for grade in topic.grades.values()) for topic in self.qrels.topics.values()]
        if len(sizes) < 2 and not self.has_explicit_queries and sum(sizes) in (0, self.database_mask.sum()):
            raise InputError(
                f"{self.dataset.folder} needs two or more classes, as sub-directories, in a CSV file, "
                "or in COCO, PASCAL VOC or YOLO annotations"
            )

    def _build_queries(
        self, annotated_rows: Sequence[AnnotatedRow], label_indices: dict[str, int]
    ) -> list[EvaluationQuery]:
        """Return the queries, sorted by row. With boxes but no explicit queries, only boxes are queries."""
        needs_box = not self.has_explicit_queries and any(annotation.box for annotation, _ in annotated_rows)
        queries = set()
        for (_, image, label, box, grade, role, _), row in annotated_rows:
            is_query = role != "database" and grade != JUNK and (grade != 0 or role == "query")
            if label and is_query and (box or not needs_box):
                path = image if row is None else self._index.paths[row]
                queries.add(EvaluationQuery(path, row, label_indices[label], box))
        return sorted(queries, key=lambda q: (q.row is None, q.row or 0, q.image, q.label, q.box or ()))

    def _drop_queries_without_relevant_images(self, queries: list[EvaluationQuery]) -> list[EvaluationQuery]:
        relevant_rows = {
            label: {row for row, grade in topic.grades.items() if grade > 0}
            for label, topic in self.qrels.topics.items()
        }
        if dropped := [query for query in queries if relevant_rows[query.label] <= {query.row}]:
            log.warning(
                "%d queries are omitted because no other image is relevant to them; the first has label %r",
                len(dropped),
                self.labels[dropped[0].label],
            )
        return [query for query in queries if not relevant_rows[query.label] <= {query.row}]

    def _is_within_box_area(self, query: EvaluationQuery) -> bool:
        """Return whether `query` passes `Dataset.box_area`, which applies only to implicit box queries."""
        if self.has_explicit_queries or not query.box:
            return True
        min_area, max_area = self.dataset.box_area
        return bool(min_area <= compute_area(np.array(query.box)) <= max_area)

    def _find_queries(self, item: PathLike | tuple[PathLike, Box]) -> list[EvaluationQuery]:
        """Return the queries of a path, or the one query of a (path, box) pair."""
        path, box = item if isinstance(item, tuple) else (item, None)
        files = {str(resolve_path(path)), str(resolve_path(self.dataset.folder / path))}
        if not (queries := [query for query in self._queries if query.row is None and query.image in files]):
            rows = self._index.get_rows(path)
            queries = [query for query in self._queries if query.row in rows]
        if box:
            queries = [query for query in queries if query.box and np.allclose(query.box, box, atol=1e-3)][:1]
        else:
            queries = list(filter(self._is_within_box_area, queries))
        if not queries:
            raise InputError(f"{item!r} is not a query of this data set")
        return queries
