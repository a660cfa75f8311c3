"""Relevance feedback: the training examples of a query and its marks, and the scorer fitted to them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import batched

import numpy as np

from cbirfw.core.arrays import Array
from cbirfw.core.boxes import FULL_BOX, Box, find_best_iou_index
from cbirfw.errors import InputError
from cbirfw.matchers import FeatureSpace, Matcher, Scorer, TrainingExamples
from cbirfw.parallel.runtime import limit_blas_threads
from cbirfw.scan import find_best_placements
from cbirfw.search.alignment import RegionAlignment
from cbirfw.search.marks import IRRELEVANT, ExampleImage, Mark
from cbirfw.search.query import EncodedQuery
from cbirfw.search.resolver import RowResolver
from cbirfw.search.state import SearchState
from cbirfw.search.tiles import find_tiled_rows, take_matched_vectors
from cbirfw.search.verification import VerificationResults

_MARK_BATCH_SIZE = 1024
_NON_TEXT_FEATURE_WEIGHT = 0.15  # as a fraction of the feature's prior weight


@dataclass
class FeedbackModel:
    """A scorer, its training examples, and the values that `Ranker` caches for it."""

    examples: TrainingExamples
    scorer: Scorer
    example_images: Sequence[tuple[ExampleImage, Box, float]]
    """(image, box, grade) for each example that is an image: the query images, then the marks."""
    query_image_count: int
    has_text_without_box: bool = False
    """True for a text query without a box. A re-ranker then gets `pseudo_relevant_rows` as examples of it."""
    cached_boxes: dict[int, Array] = field(default_factory=dict)
    """The boxes that re-rankers have computed, by row."""
    pseudo_relevant_rows: list[int] = field(default_factory=list)
    """The top unfiltered results, once a re-ranker has needed them."""
    verification: VerificationResults | None = None
    """The results for the latest filter, once a method with local features has ranked with this model."""


def fit_scorer(matcher: Matcher, examples: TrainingExamples) -> Scorer:
    with limit_blas_threads(), matcher.wrap_errors():  # Multithreaded BLAS is slower on small matrices.
        return matcher.fit_scorer(examples)


def select_placements(alignment: RegionAlignment, matcher: Matcher, scorer: Scorer, rows: Array) -> Array:
    """Return the (rows,) index of the placement with the lowest distance in each of `rows`."""
    if not alignment.has_multiple_placements:
        return np.zeros(len(rows), np.intp)
    vectors = alignment.reader.stored_view.vectors
    with matcher.wrap_errors():
        return find_best_placements(vectors, rows, scorer, alignment.slot_mapping.placements)[0]


@dataclass(frozen=True)
class FeedbackLearner:
    """Fits feedback models for one query."""

    state: SearchState
    query: EncodedQuery
    matcher: Matcher
    resolver: RowResolver

    def fit_feedback_model(self, marks: Sequence[Mark]) -> FeedbackModel:
        """Fit to the query and `marks`, in any order. An unindexed mark is used only if it embeds pixels."""
        query = self.query
        marks = [mark for mark in marks if mark.pixels or self.resolver.find_row(mark) is not None]
        marks.sort(key=self._get_sort_key)
        raw_grades = np.array([mark.grade for mark in marks])
        grades = np.where(raw_grades > 0, raw_grades / raw_grades.max(initial=1), IRRELEVANT)
        has_relevant = bool((grades > 0).any())
        query_vectors, mark_vectors = query.vectors, self._encode_marks(marks)
        if not query_vectors:  # The centroid of the relevant marks replaces a missing query.
            if not has_relevant:
                path = query.missing_images[0].path
                raise InputError(f"the query image {path!r} is missing, and there is no relevant mark")
            query_vectors = [mark_vectors[grades > 0].mean(axis=0)]
        examples = TrainingExamples(
            self._build_text_space(has_relevant) if query.is_text_only else query.alignment.space,
            np.concatenate([query_vectors, mark_vectors]),
            np.concatenate([np.ones(len(query_vectors)), grades]),
            len(query_vectors),
        )
        query_images = [
            (image, box, 1.0)
            for image, box in zip(self.state.images, query.boxes, strict=True)
            if image not in query.missing_images
        ]
        marked = [(m, m.box or FULL_BOX, grade) for m, grade in zip(marks, grades.tolist(), strict=True)]
        has_text_without_box = bool(self.state.text) and all(box == FULL_BOX for box in query.boxes)
        scorer = fit_scorer(self.matcher, examples)
        return FeedbackModel(
            examples, scorer, [*query_images, *marked], len(query_images), has_text_without_box
        )

    def _build_text_space(self, has_relevant: bool) -> FeatureSpace:
        """Return the feature space of a text-only query, down-weighting groups where its vector is zero.

        They have weight 0, or `_NON_TEXT_FEATURE_WEIGHT` once there is a relevant mark. At full weight, the
        appearance of a few marked images would dominate the text.
        """
        space = self.query.alignment.space
        is_text_group = space.sum_by_group(np.abs(self.query.vectors[0])) > 0
        prior = space.prior * np.where(is_text_group, 1, _NON_TEXT_FEATURE_WEIGHT if has_relevant else 0)
        return space.with_prior(prior) if prior.any() else space

    def _get_sort_key(self, mark: Mark) -> tuple[int, str]:
        return -1 if (row := self.resolver.find_row(mark)) is None else row, mark.key

    def _encode_marks(self, marks: Sequence[Mark]) -> Array:
        """Return (marks, slots, dims) vectors: stored ones, but from pixels if `drawn` or not indexed."""
        query, alignment = self.query, self.query.alignment
        stored_view, slot_count = (
            alignment.reader.stored_view,
            len(alignment.slot_mapping.same_position_regions),
        )
        default_box = FULL_BOX if alignment.has_multiple_placements else alignment.query_box
        vectors = np.empty((len(marks), slot_count, stored_view.vectors.dims), np.float32)
        stored_marks = []
        for index, mark in enumerate(marks):
            row = self.resolver.find_row(mark)
            if not mark.drawn and (masked := query.get_masked_vectors(mark)) is not None:
                vectors[index] = masked
            elif row is None or (mark.drawn and stored_view.view.is_computed_from_pixels):
                vectors[index] = query.encode_box(mark, mark.box or default_box)
            else:
                stored_marks.append((index, row, mark.box))
        for batch in batched(stored_marks, _MARK_BATCH_SIZE, strict=False):
            indices, rows, boxes = zip(*batch, strict=True)
            vectors[list(indices)] = self._take_stored_vectors(np.array(rows), boxes)
        return vectors

    def _take_stored_vectors(self, rows: Array, boxes: Sequence[Box | None]) -> Array:
        """Return (rows, slots, dims) vectors at `boxes`. For a None box, use the query's best placement."""
        alignment, placements = self.query.alignment, np.zeros(len(rows), np.intp)
        if find_tiled_rows(alignment, rows).size and self.query.vectors:
            with self.matcher.wrap_errors():
                return take_matched_vectors(alignment, self.fit_feedback_model(()).scorer, rows)
        if alignment.has_multiple_placements:
            pairs = zip(alignment.get_placement_boxes(rows), boxes, strict=True)
            placements = np.array([find_best_iou_index(options, box) if box else 0 for options, box in pairs])
            if (has_no_box := np.array([box is None for box in boxes])).any() and self.query.vectors:
                scorer = self.fit_feedback_model(()).scorer
                placements[has_no_box] = select_placements(alignment, self.matcher, scorer, rows[has_no_box])
        regions = alignment.slot_mapping.placements[placements]
        return np.asarray(alignment.reader.take_rows(rows)[np.arange(len(rows))[:, None], regions])
