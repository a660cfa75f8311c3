"""The evaluation of one system on a chunk of queries, with optional simulated relevance feedback.

`SystemEvaluator` is the job that threads, processes or Dask workers run.
"""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from cbirfw import ImageLike, Index, Search
from cbirfw.core.arrays import Array
from cbirfw.core.boxes import FULL_BOX, Box, compute_iou, to_pixel_boxes
from cbirfw.core.parts import format_validation_error
from cbirfw.errors import InputError
from cbirfw.evaluation.metrics import JUNK, PADDING_ROW, JudgedRankings, build_metrics
from cbirfw.evaluation.qrels import EvaluationQuery, Qrels, Topic
from cbirfw.evaluation.systems import System
from cbirfw.images import ImageDocument, read_image_bytes

IOU_THRESHOLD = 0.5
"""The minimum intersection over union of a correctly localised box, as in PASCAL VOC."""


class User(BaseModel):
    """A simulated user, who marks a page of unseen results by the ground truth in each feedback round.

    >>> evaluate("photos", "tian", user=User(rounds=2, page_size=5, wrong=0.1))
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    rounds: int = Field(default=4, ge=0, le=100)
    """The number of feedback rounds. The user sees `rounds + 1` pages."""
    page_size: int = Field(default=20, ge=1)
    """The number of unseen images on each page."""
    graded: bool = False
    """Mark with the data set's grades or, if it has none, with 1 to 3: by box area, or else at random."""
    positives_only: bool = False
    """Mark no image as irrelevant."""
    wrong: float = Field(default=0.0, ge=0, le=1)
    """The label noise: the probability that a mark is inverted."""

    def __init__(self, **parameters: Any) -> None:
        try:
            super().__init__(**parameters)
        except ValidationError as error:
            raise InputError(format_validation_error(error)) from None

    @property
    def image_budget(self) -> int:
        """The number of images on all pages."""
        return (self.rounds + 1) * self.page_size

    def __str__(self) -> str:
        descriptions = [
            f"{self.rounds + 1} pages of {self.page_size}",
            "graded marks" if self.graded else "binary marks",
            *(["positives only"] if self.positives_only else []),
            *([f"{100 * self.wrong:g} % of them wrong"] if self.wrong else []),
        ]
        return ", ".join(descriptions)

    def simulate_feedback(
        self, index: Index, search: Search, rows: Array, grades: Array, k: int, rng: np.random.Generator
    ) -> tuple[list[int], list[int]]:
        """Return, per page, the cumulative count of relevant images seen, and their count in the top `k`.

        `rows` is the ranking before feedback, and `grades` has shape (rows,). Junk is never shown. The
        top `k` is counted before the page is marked.

        :meta private:
        """
        is_seen, junk_count = np.zeros(len(grades), bool), int(np.count_nonzero(grades == JUNK))
        found_counts, hit_counts = [], []
        for round_index in range(self.rounds + 1):
            rows = rows[grades[rows] != JUNK]
            page = rows[~is_seen[rows]][: self.page_size]
            is_seen[page] = True
            found_counts.append(int(np.count_nonzero(grades[is_seen])))
            hit_counts.append(int(np.count_nonzero(grades[rows[:k]])))
            if round_index < self.rounds:
                self._mark_page(index, search, page, grades[page], rng)
                depth = max(k, int(is_seen.sum()) + self.page_size) + junk_count
                rows = search.ranking(depth, exact=True).rows
        return found_counts, hit_counts

    def _mark_page(
        self, index: Index, search: Search, page: Array, grades: Array, rng: np.random.Generator
    ) -> None:
        is_positive = (grades > 0) ^ (rng.random(len(page)) < self.wrong)
        marks = np.where(grades > 0, grades, 1) if self.graded else np.ones(len(page))
        relevant = dict(zip(index.get_hits(page[is_positive]), marks[is_positive].tolist(), strict=True))
        search.mark(relevant, () if self.positives_only else index.get_hits(page[~is_positive]))


@dataclass(frozen=True)
class EvaluationProtocol:
    """The settings that all systems of an experiment share. `evaluate` documents them."""

    cutoffs: tuple[int, ...]
    count_query: bool
    depth: int
    user: User | None
    seed: int
    benchmark_measure: str | None
    """The official measure, if the data set is a published benchmark."""
    has_ground_truth_boxes: bool
    """Whether database images have boxes, against which localisation is scored."""
    crop_query: bool
    """Whether a query with a box is cropped to it, and then searched as a whole image."""

    @property
    def k(self) -> int:
        """The first cutoff, at which "hits by round" is counted."""
        return self.cutoffs[0]

    @property
    def measures(self) -> list[str]:
        """The names of the scores that are one scalar per query."""
        feedback_measures = ["found/seen", "without marks"] if self.user else []
        return [*feedback_measures, *build_metrics(self.cutoffs, self.benchmark_measure), *self.box_measures]

    @property
    def box_measures(self) -> dict[str, int]:
        """The cutoff of each localisation measure, by name."""
        return {f"on-object@{k}": k for k in self.cutoffs if self.has_ground_truth_boxes}


@dataclass(frozen=True)
class SystemEvaluator:
    """A picklable job that ranks the whole index for a chunk of queries, and scores the rankings."""

    index: Index
    system: System
    protocol: EvaluationProtocol

    def __call__(self, chunk: tuple[Sequence[EvaluationQuery], Qrels]) -> dict[str, Array]:
        """Return the chunk's part of `SystemResult.scores`: arrays whose first axis is the queries."""
        (queries, qrels), protocol = chunk, self.protocol
        grades = qrels.build_grade_matrix(queries, protocol.count_query)
        rankings, query_scores = np.empty(grades.shape, np.int32), []
        if is_ranked_in_batch := self.can_rank_in_batch(queries):
            query_rows = [query.row for query in queries if query.row is not None]
            batch = self.index.rank(query_rows, method=self.system.method, weights=self.system.weights)
            rankings = batch.rows
        for query, rows, query_grades in zip(queries, rankings, grades, strict=True):
            search: Search | None = None
            find_boxes: Callable[[Array], Array] = _make_full_boxes
            if not is_ranked_in_batch:
                ranking = (search := self._start_search(query)).ranking(len(self.index))
                rows[:], find_boxes = ranking.rows, ranking.find_boxes
            query_scores.append(self._score_boxes(qrels.topics[query.label], rows, query_grades, find_boxes))
            if user := protocol.user:
                search = search or self._start_search(query)
                query_scores[-1] |= self._score_feedback(user, query, qrels, search, rows, query_grades)
        judged = JudgedRankings.from_rankings(rankings, grades)
        scores = {name: np.array([values[name] for values in query_scores]) for name in query_scores[0]}
        for name, metric in build_metrics(protocol.cutoffs, protocol.benchmark_measure).items():
            scores[name] = metric(judged)
        if user := protocol.user:
            seen_counts = np.minimum(user.image_budget, (grades != JUNK).sum(axis=1))
            scores["found/seen"] = scores["found by round"][:, -1] / seen_counts
            scores["without marks"] = judged.count_relevant_at(user.image_budget) / seen_counts
        scores["curve"] = judged.compute_precision_recall_curve()
        scores["top"] = _truncate_rankings(rankings, grades, protocol.depth)
        return {name: scores[name] for name in protocol.measures} | scores

    def is_batched(self, queries: Sequence[EvaluationQuery]) -> bool:
        """Return whether no query needs its own `Search`, either for ranking or for feedback."""
        return not self.protocol.user and self.can_rank_in_batch(queries)

    def can_rank_in_batch(self, queries: Sequence[EvaluationQuery]) -> bool:
        """Return whether `Index.rank` applies, which requires whole, indexed query images."""
        system = self.system
        if system.region or system.match == "any":
            return False
        return not any(query.row is None or (system.use_box and query.box) for query in queries)

    def _start_search(self, query: EvaluationQuery) -> Search:
        system = self.system
        image: ImageLike = Path(query.image) if query.row is None else self.index.get_hits([query.row])[0]
        box = query.box if system.use_box and not system.region else None
        if box and self.protocol.crop_query:
            image, box = _crop_image(self.index.folder / query.image, box), None
        return self.index.search(
            image,
            box=box,
            region=system.region,
            match=system.match,
            weights=system.weights,
            method=system.method,
        )

    def _score_boxes(
        self, topic: Topic, rows: Array, grades: Array, find_boxes: Callable[[Array], Array]
    ) -> dict[str, object]:
        """Return, per cutoff, the fraction of relevant hits that are localised correctly; NaN without any."""
        if not (cutoffs := self.protocol.box_measures):
            return {}
        top_rows = rows[grades[rows] != JUNK][: max(cutoffs.values())]
        ranks = np.flatnonzero([row in topic.boxes for row in top_rows.tolist()])
        hits = zip(top_rows[ranks].tolist(), find_boxes(top_rows[ranks]), strict=True)
        ious = np.array([compute_iou(np.array(topic.boxes[row]), box).max() for row, box in hits])
        return {
            name: (ious[ranks < k] >= IOU_THRESHOLD).mean() if any(ranks < k) else np.nan
            for name, k in cutoffs.items()
        }

    def _score_feedback(
        self, user: User, query: EvaluationQuery, qrels: Qrels, search: Search, rows: Array, grades: Array
    ) -> dict[str, object]:
        # A seed per query gives every system the same label noise, regardless of the chunking.
        query_id = xxhash.xxh32_intdigest(os.fsencode(query.short_name)) if query.row is None else query.row
        rng = np.random.default_rng([self.protocol.seed, query_id, query.label])
        if user.graded and not qrels.is_graded:
            grades = _synthesize_grades(grades, qrels.topics[query.label], rng)
        found_counts, hit_counts = user.simulate_feedback(
            self.index, search, rows, grades, self.protocol.k, rng
        )
        return {"found by round": found_counts, "hits by round": hit_counts}


def _crop_image(file: Path, box: Box) -> Array:
    """Return the pixels of `box` at full resolution, with its corners rounded to whole pixels."""
    document = ImageDocument(read_image_bytes(file))
    pixels = np.asarray(document.decode_preview(max(document.get_size())))
    height, width = pixels.shape[:2]
    left, _, right, _ = to_pixel_boxes(np.array(box), width)
    _, top, _, bottom = to_pixel_boxes(np.array(box), height)
    return pixels[top:bottom, left:right]


def _make_full_boxes(rows: Array) -> Array:
    return np.tile(FULL_BOX, (len(rows), 1))


def _synthesize_grades(grades: Array, topic: Topic, rng: np.random.Generator) -> Array:
    """Replace the positive `grades` with 1 to 3: by box area if `topic` has boxes, otherwise at random."""
    if topic.boxes:
        synthetic_grades = np.ones(len(grades))
        synthetic_grades[list(topic.boxes)] = list(map(topic.compute_size_grade, topic.boxes))
    else:
        synthetic_grades = rng.integers(1, 4, len(grades)).astype(float)
    return np.where(grades > 0, synthetic_grades, grades)


def _truncate_rankings(rankings: Array, grades: Array, depth: int) -> Array:
    """Return the first `depth` non-junk rows of each ranking, padded with PADDING_ROW: (queries, depth)."""
    max_junk_count = max(np.count_nonzero(query_grades == JUNK) for query_grades in grades)
    top_rows = rankings[:, : depth + max_junk_count]
    is_junk = np.take_along_axis(grades, top_rows, axis=1) == JUNK
    order = np.argsort(is_junk, axis=1, kind="stable")[:, :depth]
    return np.take_along_axis(np.where(is_junk, PADDING_ROW, top_rows), order, axis=1)
