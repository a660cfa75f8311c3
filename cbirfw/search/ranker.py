"""The ranking pipeline of single searches and of batches: filter, retrieve, re-rank."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from cbirfw.core.arrays import Array, Pixels
from cbirfw.core.boxes import FULL_BOX, Box
from cbirfw.core.validation import Weights, validate_integer
from cbirfw.errors import InputError
from cbirfw.index.storage.listing import Listing
from cbirfw.index.storage.snapshot import Snapshot
from cbirfw.matchers import FeatureSpace, Quadratic, TrainingExamples
from cbirfw.methods import Method
from cbirfw.methods.method import get_candidate_view, get_reranker_view
from cbirfw.parallel.runtime import limit_blas_threads
from cbirfw.parallel.workers import WorkerPool, get_thread_pool
from cbirfw.rerankers import ImageBatch, Reranker, Shortlist, Verify
from cbirfw.scan import (
    Neighbors,
    ScanPlan,
    ScanRequest,
    SearchMode,
    choose_plan,
    find_best_placements,
    is_in,
    search_neighbors,
)
from cbirfw.search.alignment import RegionAlignment, ViewReader, map_whole_image
from cbirfw.search.feedback import FeedbackModel, select_placements
from cbirfw.search.filters import RowFilter
from cbirfw.search.marks import ExampleImage, QueryImage
from cbirfw.search.resolver import ExampleLoader, RowResolver
from cbirfw.search.results import Ranking
from cbirfw.search.tiles import match_tiles, merge_tile_results
from cbirfw.search.verification import VerificationResults

_CANDIDATES_PER_EXTRA_QUERY = 6
_PSEUDO_RELEVANT_COUNT = 8
_MISSING_IMAGE_LEVEL = 128


@dataclass(frozen=True)
class Ranker:
    """Runs the pipeline for the feedback models of one method and one alignment."""

    method: Method
    alignment: RegionAlignment
    example_loader: ExampleLoader
    cluster: WorkerPool | None
    mode: SearchMode = SearchMode.APPROXIMATE
    refined_boxes: set[tuple[int, Box]] = field(default_factory=set, repr=False, compare=False)
    """Every (row, box) that a re-ranker has returned, so that `Search.mark` can tell these from a user's."""

    def rank(self, models: Sequence[FeedbackModel], row_filter: RowFilter, k: int) -> list[Ranking]:
        """Return the top `k` results of each of `models`, which are retrieved in one scan."""
        with limit_blas_threads():
            results = self._retrieve_neighbors(self._build_request(models, row_filter, k))
            return [self._build_ranking(*pair, row_filter, k) for pair in zip(models, results, strict=True)]

    def get_plan(self, model: FeedbackModel, row_filter: RowFilter, k: int) -> ScanPlan:
        request = self._build_request([model], row_filter, k)
        return ScanPlan.INVERTED_FILE if self.method.verifier else choose_plan(request)

    def compute_boxes(self, model: FeedbackModel, rows: Array) -> Array:
        """Return the (rows, 4) matched boxes, refined by the re-rankers that localise."""
        localisers = [reranker for reranker in self.method.rerankers if reranker.can_localise]
        if not localisers or not rows.size:
            return self._apply_tile_boxes(model, rows, self._compute_placement_boxes(model, rows))
        if not model.verification:
            self._get_verification(model, RowFilter())
        if (new_rows := np.array([row for row in rows.tolist() if row not in model.cached_boxes])).size:
            boxes = self._compute_placement_boxes(model, new_rows)
            results = Neighbors(new_rows, self.compute_matcher_distances(model, new_rows))
            for reranker in localisers:
                shortlist = self._build_reranker_input(reranker, model).build_shortlist(results, boxes)
                boxes = reranker.compute_boxes(shortlist)
            boxes = self._apply_tile_boxes(model, new_rows, boxes)
            model.cached_boxes.update(zip(new_rows.tolist(), boxes, strict=True))
            self.refined_boxes.update(zip(new_rows.tolist(), map(tuple, boxes.tolist()), strict=True))
        return np.array([model.cached_boxes[row] for row in rows.tolist()])

    def compute_matcher_distances(self, model: FeedbackModel, rows: Array) -> Array:
        """Return the (rows,) distances before re-ranking."""
        alignment, vectors = self.alignment, self.alignment.reader.stored_view.vectors
        with self.method.matcher.wrap_errors():
            _, distances = find_best_placements(
                vectors, rows, model.scorer, alignment.slot_mapping.placements
            )
            if tiles := match_tiles(alignment, model.scorer, rows):
                distances[tiles.indices] = tiles.distances
        return distances

    def _build_request(self, models: Sequence[FeedbackModel], row_filter: RowFilter, k: int) -> ScanRequest:
        """Return a request for `k` rows, or for as many as an active re-ranker needs."""
        depths = [reranker.depth for model in models for reranker in self._get_active_rerankers(model)]
        return ScanRequest(
            self.alignment.reader.stored_view.vectors,
            [model.scorer for model in models],
            self.alignment.slot_mapping.placements,
            max([validate_integer(k, "k"), *depths]),
            row_filter.allowed_mask,
            row_filter.excluded_rows,
            self.mode,
        )

    def _retrieve_neighbors(self, request: ScanRequest) -> list[Neighbors]:
        with limit_blas_threads(), self.method.matcher.wrap_errors():
            results = search_neighbors(request, self.cluster or get_thread_pool())
            return merge_tile_results(self.alignment, request, results, get_thread_pool())

    def _get_active_rerankers(self, model: FeedbackModel) -> list[Reranker]:
        """Return the re-rankers that change distances for the examples of `model`."""
        boxes = [box for _, box, _ in model.example_images]
        return [
            r for r in self.method.rerankers if r.can_reorder and r.acts_on(boxes, model.query_image_count)
        ]

    def _build_ranking(
        self, model: FeedbackModel, results: Neighbors, row_filter: RowFilter, k: int
    ) -> Ranking:
        """Apply each active re-ranker to the retrieved `results`, and truncate them to `k`."""
        verification = self._get_verification(model, row_filter)
        for reranker in self._get_active_rerankers(model):
            if results.rows.size:
                results = self._apply_reranker(
                    self._build_reranker_input(reranker, model), results, row_filter
                )
        verified = verification.get_verified_mask(results.rows[:k]) if verification else None
        return Ranking(results.rows[:k], results.distances[:k], partial(self.compute_boxes, model), verified)

    def _get_verification(self, model: FeedbackModel, row_filter: RowFilter) -> VerificationResults | None:
        """Return the verification results, cached in `model`; None if the method does not verify."""
        if not self.method.verifier:
            return None
        if not (model.verification and model.verification.is_valid_for(row_filter.allowed_mask)):
            model.verification = VerificationResults(
                self.method,
                self.alignment.reader.snapshot,
                self.example_loader,
                model.example_images,
                model.query_image_count,
                row_filter.allowed_mask,
            )
            model.cached_boxes.clear()
        return model.verification

    def _build_reranker_input(self, reranker: Reranker, model: FeedbackModel) -> RerankerInput:
        if model.has_text_without_box and not model.pseudo_relevant_rows:
            request = replace(self._build_request([model], RowFilter(), 1), k=_PSEUDO_RELEVANT_COUNT)
            model.pseudo_relevant_rows.extend(self._retrieve_neighbors(request)[0].rows.tolist())
        return RerankerInput(reranker, self.alignment, self.example_loader, model)

    def _apply_reranker(self, inputs: RerankerInput, results: Neighbors, row_filter: RowFilter) -> Neighbors:
        """Re-score the first `depth` of `results` and the re-ranker's extra candidates."""
        reranker, model = inputs.reranker, inputs.feedback_model
        rows, distances = head = Neighbors(
            results.rows[: reranker.depth], results.distances[: reranker.depth]
        )
        candidates = set(self._find_extra_candidates(inputs, row_filter).tolist())
        if extra_rows := sorted(candidates.difference(rows.tolist(), row_filter.excluded_rows)):
            rows = np.concatenate([rows, extra_rows])
            distances = np.concatenate(
                [distances, self.compute_matcher_distances(model, np.array(extra_rows))]
            )
        boxes = self._compute_placement_boxes(model, rows)
        new_distances = reranker.compute_distances(inputs.build_shortlist(Neighbors(rows, distances), boxes))
        # An extra candidate whose distance is unchanged keeps the rank that the matcher gave it.
        is_reranked = (np.arange(len(rows)) < len(head.rows)) | (new_distances != distances)
        return _merge_head(
            Neighbors(rows[is_reranked], new_distances[is_reranked]), results, head.distances[-1]
        )

    def _find_extra_candidates(self, inputs: RerankerInput, row_filter: RowFilter) -> Array:
        """Return the rows that the re-ranker examines regardless of their rank.

        These are the keypoint index's candidates, or the nearest neighbours of each query vector from
        `Reranker.leads` in the re-ranker's candidate view.
        """
        reranker, verification = inputs.reranker, inputs.feedback_model.verification
        if isinstance(reranker, Verify) and verification:
            return verification.get_candidate_rows()
        with reranker.wrap_errors():
            extra_queries = np.asarray(reranker.leads(inputs.examples), np.float32)
        rows = [np.zeros(0, np.intp)]
        if len(extra_queries) and (view := get_candidate_view(reranker)):
            stored_view = self.alignment.reader.snapshot.get_view(view)
            groups, placements = stored_view.groups, np.arange(len(stored_view.regions))[None]
            space = FeatureSpace(groups, np.ones((placements.size, len(groups))), lambda: extra_queries)
            for query in extra_queries:
                request = ScanRequest(
                    stored_view.vectors,
                    [Quadratic(space, query, space.prior)],
                    placements,
                    _CANDIDATES_PER_EXTRA_QUERY,
                    row_filter.allowed_mask,
                    row_filter.excluded_rows,
                    SearchMode.EXACT if self.mode is SearchMode.EXACT else SearchMode.FAST,
                )
                rows.append(search_neighbors(request, self.cluster or get_thread_pool())[0].rows)
        return np.concatenate(rows)

    def _apply_tile_boxes(self, model: FeedbackModel, rows: Array, boxes: Array) -> Array:
        """Return `boxes`, with the tile's box for each row that matched by a tile."""
        with self.method.matcher.wrap_errors():
            if tiles := match_tiles(self.alignment, model.scorer, rows):
                boxes = boxes.copy()
                boxes[tiles.indices] = tiles.boxes
        return boxes

    def _compute_placement_boxes(self, model: FeedbackModel, rows: Array) -> Array:
        """Return the (rows, 4) box of the best placement in each of `rows`."""
        if not rows.size:
            return np.zeros((0, 4))
        placement_indices = select_placements(self.alignment, self.method.matcher, model.scorer, rows)
        return self.alignment.select_placement_boxes(rows, placement_indices)


def _merge_head(head: Neighbors, results: Neighbors, previous_end: float) -> Neighbors:
    """Return the re-ranked `head`, sorted by distance, followed by the other rows of `results`.

    `previous_end` is the head's greatest distance before re-ranking. Any increase is added to the tail.
    """
    order, is_tail = np.lexsort([head.rows, head.distances]), ~is_in(results.rows, head.rows)
    end = head.distances.max()
    tail_distances = np.maximum(results.distances[is_tail] + max(0, end - previous_end), end)  # for rounding
    rows = np.append(head.rows[order], results.rows[is_tail])
    return Neighbors(rows, np.append(head.distances[order], tail_distances))


class RerankerInput:
    """Builds one re-ranker's shortlists for one feedback model. Pixels and features are loaded lazily."""

    def __init__(
        self, reranker: Reranker, alignment: RegionAlignment, loader: ExampleLoader, model: FeedbackModel
    ) -> None:
        self.reranker, self.feedback_model = reranker, model
        self._alignment, self._loader, self._reader = alignment, loader, alignment.reader
        if view := get_reranker_view(reranker):
            self._reader = replace(self._reader, stored_view=self._reader.snapshot.get_view(view))
        images = [image for image, _, _ in model.example_images]
        self.examples = ImageBatch(
            np.array([box for _, box, _ in model.example_images]).reshape(-1, 4),
            partial(_load_pixels, loader, images),
            partial(_load_features, loader, images, self._reader),
        )

    def build_shortlist(self, results: Neighbors, boxes: Array) -> Shortlist:
        model, pseudo_relevant = self.feedback_model, None
        if rows := model.pseudo_relevant_rows:
            pseudo_relevant = self._make_batch(np.array(rows), np.tile(FULL_BOX, (len(rows), 1)))
        verification = model.verification if isinstance(self.reranker, Verify) else None
        return Shortlist(
            results=self._make_batch(results.rows, boxes),
            distances=results.distances.copy(),
            examples=self.examples,
            grades=np.array([grade for _, _, grade in model.example_images]),
            own=model.query_image_count,
            verification_results=verification.get_matches(results.rows) if verification else (),
            anywhere=self._alignment.has_multiple_placements,
            best_for_words=pseudo_relevant,
        )

    def _make_batch(self, rows: Array, boxes: Array) -> ImageBatch:
        def load_pixels(side: int, indices: Sequence[int] | None = None) -> Pixels:
            images = [ExampleImage.from_row(self._reader.snapshot.listing, row) for row in rows.tolist()]
            return _load_pixels(self._loader, images, side, indices)

        return ImageBatch(boxes, load_pixels, partial(self._reader.take_rows, rows))


def _load_pixels(
    loader: ExampleLoader, images: Sequence[ExampleImage], side: int, indices: Sequence[int] | None = None
) -> Pixels:
    """Return (n, side, side, 3) pixels of `images`, or of those at `indices`. A missing image is grey."""
    if indices is not None:
        images = [images[index] for index in indices]
    pixels = np.full((len(images), side, side, 3), _MISSING_IMAGE_LEVEL, np.uint8)
    for index, image in enumerate(images):
        if page := loader.load_page(image):
            pixels[index] = page.decode_square(side)
    return pixels


def _load_features(loader: ExampleLoader, images: Sequence[ExampleImage], reader: ViewReader) -> Array:
    """Return (images, regions, dims) vectors. Those of a missing image are zero."""
    stored_view = reader.stored_view
    features = np.zeros((len(images), len(stored_view.regions), stored_view.vectors.dims), np.float32)
    for index, image in enumerate(images):
        if (vectors := loader.load_vectors(image, reader)) is not None:
            features[index] = vectors
    return features


def rank_rows(snapshot: Snapshot, method: Method, rows: Array, k: int, weights: Weights | None) -> Ranking:
    """Return the exact (rows, k) ranking for a batch that has each of `rows` as a whole-image query."""
    listing, reader = snapshot.listing, ViewReader(snapshot, snapshot.get_view(method.view))
    region_names = reader.stored_view.regions
    alignment = RegionAlignment(reader, map_whole_image(len(region_names)), region_names, weights)
    models, grades = [], np.ones(1)
    with method.matcher.wrap_errors():
        for row, features in zip(rows.tolist(), reader.take_rows(rows), strict=True):
            examples = TrainingExamples(alignment.space, features[None], grades)
            images = [(QueryImage.from_row(listing, row), FULL_BOX, 1.0)] if method.rerankers else []
            models.append(FeedbackModel(examples, method.matcher.fit_scorer(examples), images, 1))
    loader = ExampleLoader(snapshot, RowResolver(listing))
    ranker = Ranker(method, alignment, loader, cluster=None, mode=SearchMode.EXACT)
    rankings = ranker.rank(models, RowFilter(), k)
    return Ranking(
        np.array([ranking.rows for ranking in rankings]),
        np.array([ranking.distances for ranking in rankings]),
        lambda _: np.array([ranking.boxes for ranking in rankings]),
        None if rankings[0].verified is None else np.array([ranking.verified for ranking in rankings]),
    )


def remap_rows(old_listing: Listing, rows: Array, new_listing: Listing) -> Array:
    """Return the rows of `new_listing` that have the content of `rows` in `old_listing`."""
    if new_listing is old_listing:
        return rows
    resolver, new_rows = RowResolver(new_listing), []
    for image in (QueryImage.from_row(old_listing, row) for row in rows.tolist()):
        if (new_row := resolver.find_row_by_content(image)) is None:
            raise InputError(f"{image.path!r} has been modified or deleted since the index was opened")
        new_rows.append(new_row)
    return np.array(new_rows)
