"""Geometric verification of a snapshot's rows against the example images, through the keypoint index."""

from collections.abc import Sequence

import numpy as np

from cbirfw.core.arrays import Array
from cbirfw.core.boxes import FULL_BOX, Box
from cbirfw.index.storage.snapshot import Snapshot
from cbirfw.local.verification import QueryKeypoints, SpatialVerifier, VerificationQuery, VerificationResult
from cbirfw.methods import Method
from cbirfw.parallel.runtime import limit_blas_threads
from cbirfw.search.marks import ExampleImage, Mark
from cbirfw.search.resolver import ExampleLoader

_MIN_STORED_KEYPOINTS = 200  # With fewer, a query image's keypoints are extracted again from its pixels.
_CROP_SCALE = 2  # A box is cropped at this multiple of the indexed resolution.


class VerificationResults:
    """The verification results for one feedback model and one filter.

    `examples` and `query_image_count` are those of the `FeedbackModel`, and `allowed_mask` is the filter's.
    """

    def __init__(
        self,
        method: Method,
        snapshot: Snapshot,
        loader: ExampleLoader,
        examples: Sequence[tuple[ExampleImage, Box, float]],
        query_image_count: int,
        allowed_mask: Array | None,
    ) -> None:
        reranker = method.verifier
        assert reranker and method.local_view
        self._allowed_mask, self._loader = allowed_mask, loader
        stored_view = snapshot.get_view(method.local_view)
        self._index = index = stored_view.get_keypoint_index(snapshot.index_directory, snapshot.listing)
        image_mask = index.is_live
        if allowed_mask is not None:
            image_mask = np.bincount(index.row_image_ids[allowed_mask], minlength=len(image_mask)) > 0
        with index.local_features.wrap_errors():
            query = self._build_query(examples, query_image_count)
        with limit_blas_threads(), reranker.wrap_errors():
            self._verifier = SpatialVerifier(index, query, image_mask, reranker.depth, reranker.expansions)

    def is_valid_for(self, allowed_mask: Array | None) -> bool:
        """Return whether the results were computed under the filter `allowed_mask`."""
        if allowed_mask is None or self._allowed_mask is None:
            return allowed_mask is self._allowed_mask
        return np.array_equal(allowed_mask, self._allowed_mask)

    def get_candidate_rows(self) -> Array:
        """Return the allowed rows that the keypoint index retrieved."""
        rows = np.flatnonzero(np.isin(self._index.row_image_ids, self._verifier.candidate_ids))
        return rows if self._allowed_mask is None else rows[self._allowed_mask[rows]]

    def get_matches(self, rows: Array) -> list[VerificationResult]:
        return self._verifier.verify_images(self._index.row_image_ids[rows].tolist())

    def get_verified_mask(self, rows: Array) -> Array:
        return np.isin(self._index.row_image_ids[rows], self._verifier.verified_ids)

    def _build_query(
        self, examples: Sequence[tuple[ExampleImage, Box, float]], query_image_count: int
    ) -> VerificationQuery:
        """Query images, and relevant marks that are drawn or unindexed, give keypoints; others give ids."""
        keypoint_sets, source_ids, relevant_ids, irrelevant_ids = [], [], [], []
        for index, (example, box, grade) in enumerate(examples):
            row = self._loader.find_row(example)
            image_ids = [] if row is None else [int(self._index.row_image_ids[row])]
            if grade < 0:
                irrelevant_ids += image_ids
            elif index < query_image_count or (isinstance(example, Mark) and example.drawn) or not image_ids:
                keypoint_sets += self._load_keypoints(example, box, image_ids)
                source_ids += image_ids
            else:
                relevant_ids += image_ids
        return VerificationQuery(keypoint_sets, source_ids, relevant_ids, irrelevant_ids)

    def _load_keypoints(self, example: ExampleImage, box: Box, image_ids: list[int]) -> list[QueryKeypoints]:
        """Return zero or one keypoint sets: stored ones if they suffice or the pixels are unavailable."""
        stored = [QueryKeypoints.from_keypoints(self._index.read_keypoints(i), box) for i in image_ids]
        if stored and box == FULL_BOX and len(stored[0].keypoints) >= _MIN_STORED_KEYPOINTS:
            return stored
        if page := self._loader.load_page(example):
            features = self._index.local_features
            image = page.decode_preview(_CROP_SCALE * features.input_size)
            return [QueryKeypoints.from_crop(image, box, features)]
        return stored
