"""Spatial verification with query expansion and relevance feedback.

`KeypointMatcher` looks one set of query keypoints up in the inverted index, and fits a transform per image.
`SpatialVerifier` sums the scores of several matchers: for the query, for relevant images, and for the best
results. An image id is an index into `InvertedIndex.keys`.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import batched, chain
from typing import NamedTuple

import numpy as np
from PIL import Image

from cbirfw.core.arrays import Array
from cbirfw.core.boxes import FULL_BOX, Box
from cbirfw.local.inverted_index import InvertedIndex
from cbirfw.local.keypoints import (
    REFLECTION,
    AffineTransform,
    Keypoints,
    LocalFeatures,
    box_to_polygon,
    compute_polygon_area,
    polygon_to_box,
    unpack_keypoints,
)
from cbirfw.parallel.workers import get_thread_pool

MIN_VERIFIED_SCORE = 8.0
"""The score from which one geometric match is rarely due to chance."""
MIN_CANDIDATE_SCORE = 2.0
"""The total score from which geometric matches rank an image better than colour and texture do."""
_CHANCE_SCORE, _MIN_SCORE_FRACTION = 2.0, 0.1  # A match adds its excess over chance, or this fraction.
_MIRRORED_WEIGHT = 0.8  # Objects are rarely mirrored, so such a match is more often due to chance.

_CROP_MARGIN = 0.2  # of the box's size, because a descriptor covers a keypoint's neighbourhood
_MIN_CROP_SIDE, _MAX_CROP_SIDE, _MAX_CROP_UPSCALE = 160, 640, 3
_POSTING_BUDGET, _MAX_QUERY_KEYPOINTS = 1_000_000, 600
_BATCH_SIZE = 5  # images per thread-pool task
_LOOKAHEAD, _MAX_DEPTH_FACTOR = 20, 10  # Verification continues this far past each verified rank.
_MIN_EXPANSION_SCORE, _EXPANSION_WEIGHT = 4.0, 0.5
_MAX_RELEVANT_QUERIES, _MAX_FEEDBACK_IMAGES, _IRRELEVANT_WEIGHT = 8, 40, 2


class QueryKeypoints(NamedTuple):
    """A region of an image, and the keypoints inside it."""

    keypoints: Keypoints
    polygon: Array

    @classmethod
    def from_keypoints(cls, keypoints: Keypoints, box: Box = FULL_BOX) -> QueryKeypoints:
        polygon = box_to_polygon(box, keypoints.extent)
        return cls(keypoints.select_in_polygon(polygon), polygon)

    @classmethod
    def from_crop(cls, image: Image.Image, box: Box, features: LocalFeatures) -> QueryKeypoints:
        """Extract `box` by itself, which gives it more keypoints than it has in the whole image."""
        corners = np.multiply(box, image.size * 2)
        margin = _CROP_MARGIN * np.sqrt(np.prod(corners[2:] - corners[:2])) + 1
        x0, y0, x1, y1 = np.rint(corners + margin * np.array([-1, -1, 1, 1])).clip(0, image.size * 2).tolist()
        crop_side, image_side = max(x1 - x0, y1 - y0), max(image.size)
        scale = min(np.clip(crop_side, _MIN_CROP_SIDE, _MAX_CROP_SIDE) / crop_side, _MAX_CROP_UPSCALE)
        size = max(1, round((x1 - x0) * scale)), max(1, round((y1 - y0) * scale))
        pixels = np.asarray(image.resize(size, box=(x0, y0, x1, y1)))
        keypoints = unpack_keypoints(features.extract_packed(pixels)).transform(
            crop_side / image_side, complex(x0, y0) / image_side, complex(*image.size) / image_side
        )
        return cls.from_keypoints(keypoints, box)


class GeometricMatch(NamedTuple):
    """The best fit of a query in one image, however low its score."""

    score: float
    """The sum of the inliers' weights. An inlier with an identical descriptor weighs 1.7."""
    transform: AffineTransform
    """From the query's image to this one."""
    inliers: Array
    """Indices of the query's keypoints."""


@dataclass(frozen=True)
class KeypointIndex:
    """A collection's local features."""

    local_features: LocalFeatures
    inverted_index: InvertedIndex
    read_keypoints: Callable[[int], Keypoints]
    """Takes an image id."""
    row_image_ids: Array
    """(rows,) image ids. Identical files share one."""
    is_live: Array
    """(images,): whether any row refers to the image. A deleted image may still have postings."""


class KeypointMatcher:
    """One query's tentative matches in a whole collection, and their verification."""

    def __init__(
        self, index: KeypointIndex, query: QueryKeypoints, posting_budget: int, include_inverted: bool = True
    ) -> None:
        """Read about `posting_budget` postings. With `include_inverted`, match the query's negative too."""
        from cbirfw.local.kernels import QueryArrays

        self.query, self._index = query, index
        keypoints, features, inverted_index = query.keypoints, index.local_features, index.inverted_index
        variants = [(AffineTransform(), keypoints.frames, keypoints.descriptors)]
        if (mirrored := features.mirrored(keypoints.descriptors)) is not None:
            variants.append((REFLECTION, keypoints.frames.conj(), mirrored))
        for transform, frames, descriptors in variants.copy() if include_inverted else ():
            if (inverted := features.inverted(descriptors)) is not None:
                variants.append((transform, -frames, inverted))
        self._variant_transforms, variant_frames, variant_descriptors = zip(*variants, strict=True)
        self._arrays = QueryArrays(
            np.array([transform(keypoints.positions) for transform in self._variant_transforms]),
            np.array(variant_frames),
            np.array(variant_descriptors, np.float32),
            inverted_index.vocabulary.compute_background_distances(keypoints.descriptors).astype(np.float64),
            np.ones(len(keypoints)),
            compute_polygon_area(query.polygon) ** 0.5,
        )
        matches = inverted_index.find_matches(np.concatenate(self._arrays.descriptors), posting_budget)
        order = np.argsort(matches.image_ids)
        self._image_ids, query_indices, self._keypoint_indices, self._votes = (
            array[order] for array in matches
        )
        self._variants, self._query_indices = np.divmod(query_indices, max(len(keypoints), 1))

    @property
    def keypoint_weights(self) -> Array:
        """The (n,) weights of the query's keypoints. They start at 1, and may be changed in place."""
        return self._arrays.keypoint_weights

    def rank_by_votes(self, count: int, is_allowed: Array) -> Array:
        """Return the ids of up to `count` images in the mask `is_allowed`, by their best variant's votes."""
        image_ids, inverse = np.unique(self._image_ids, return_inverse=True)
        variant_count = len(self._variant_transforms)
        votes = self._votes * self.keypoint_weights[self._query_indices]
        totals = np.bincount(inverse * variant_count + self._variants, votes, len(image_ids) * variant_count)
        # Ties are broken by content key, so that the ranking does not depend on the order of indexing.
        keys = self._index.inverted_index.keys[image_ids]
        image_ids = image_ids[np.lexsort((keys, -totals.reshape(-1, variant_count).max(axis=1).round(9)))]
        return np.asarray(image_ids[is_allowed[image_ids]][:count])

    def match_images(self, image_ids: Sequence[int]) -> list[GeometricMatch]:
        """Return `match_image` for each id, computed on the thread pool."""
        batches = batched(image_ids, _BATCH_SIZE, strict=False)
        results = get_thread_pool().map(lambda batch: list(map(self.match_image, batch)), batches)
        return list(chain.from_iterable(results))

    def match_image(self, image_id: int) -> GeometricMatch:
        """Fit an affine transform to one image's tentative matches. The score is 0 if it has none."""
        from cbirfw.local.kernels import KeypointArrays, estimate_affine_transform

        span = slice(*np.searchsorted(self._image_ids, [image_id, image_id + 1]))
        if span.start == span.stop or not len(keypoints := self._index.read_keypoints(image_id)):
            return GeometricMatch(0.0, AffineTransform(), self._query_indices[:0])
        columns = self._variants[span], self._query_indices[span], self._keypoint_indices[span]
        order = np.lexsort(columns[::-1])
        arrays = KeypointArrays(keypoints.positions, keypoints.frames, keypoints.descriptors)
        variant, coefficients, (inliers, _, weights) = estimate_affine_transform(
            self._arrays, arrays, *(column[order] for column in columns)
        )
        variant_transform = self._variant_transforms[variant]
        score = float(weights.sum()) * (_MIRRORED_WEIGHT if variant_transform == REFLECTION else 1)
        return GeometricMatch(score, AffineTransform(*coefficients).compose(variant_transform), inliers)

    def count_inliers(self, image_ids: Sequence[int]) -> Array:
        """Return, for each of the query's keypoints, the number of these images in which it is an inlier."""
        counts = np.zeros(len(self.keypoint_weights))
        for match in self.match_images(image_ids):
            counts[match.inliers] += 1
        return counts


class VerificationResult(NamedTuple):
    """The geometric matches in one image, over all queries."""

    total_score: float = 0.0
    """The weighted sum of the matches' scores above chance."""
    best_score: float = 0.0
    box: Box = FULL_BOX
    """The query's region under the transform of the best match."""

    @property
    def is_verified(self) -> bool:
        return self.best_score >= MIN_VERIFIED_SCORE


@dataclass(frozen=True)
class VerificationQuery:
    """A search's query regions and relevance feedback."""

    queries: Sequence[QueryKeypoints]
    """The query's own regions, and the boxes that the user has drawn on marks."""
    query_image_ids: Sequence[int] = ()
    """The indexed images that contain `queries`."""
    relevant_ids: Sequence[int] = ()
    irrelevant_ids: Sequence[int] = ()


@dataclass
class _Subquery:
    matcher: KeypointMatcher
    max_score: float
    """For an expanded query, the score of the match that it came from, which it cannot exceed."""
    weight: float
    examined_ids: set[int] = field(default_factory=set)


class SpatialVerifier:
    def __init__(
        self, index: KeypointIndex, query: VerificationQuery, is_allowed: Array, depth: int, expansions: int
    ) -> None:
        """Verify each query region in the `depth` images with the most votes, in the mask `is_allowed`.

        The matched regions of up to `expansions` best results are then queries too (Chum et al. 2007).
        """
        self._index = replace(index, read_keypoints=cache(index.read_keypoints))
        self._query, self._is_allowed, self._depth = query, is_allowed, depth
        self._results: dict[int, VerificationResult] = {}
        self._polygons: dict[int, Array] = {}
        self._direct_subqueries = [self._run_subquery(region) for region in query.queries]
        self.verify_images(query.relevant_ids)
        # The relevant images that match least add the most new keypoints.
        relevant_ids = sorted(query.relevant_ids, key=lambda image_id: self._get_result(image_id).total_score)
        for image_id in relevant_ids[:_MAX_RELEVANT_QUERIES]:
            if self._get_result(image_id).total_score >= MIN_CANDIDATE_SCORE:
                self._run_subquery(self._get_matched_region(image_id))
            else:
                self._run_subquery(QueryKeypoints.from_keypoints(self._index.read_keypoints(image_id)))
        self._expand_query(expansions)
        self.verify_images(list(self._results))
        self.candidate_ids = np.array(
            [i for i, result in self._results.items() if result.total_score >= MIN_CANDIDATE_SCORE], int
        )
        """The images whose total score reaches `MIN_CANDIDATE_SCORE`."""

    @property
    def verified_ids(self) -> list[int]:
        """The verified images among those examined so far."""
        return [image_id for image_id, result in self._results.items() if result.is_verified]

    def verify_images(self, image_ids: Iterable[int]) -> list[VerificationResult]:
        """Return the results for any images, matching them with the query's own regions if necessary."""
        image_ids = list(image_ids)
        for subquery in self._direct_subqueries:
            self._score_images(subquery, image_ids)
        return list(map(self._get_result, image_ids))

    def _get_result(self, image_id: int) -> VerificationResult:
        return self._results.get(image_id, VerificationResult())

    def _get_matched_region(self, image_id: int) -> QueryKeypoints:
        polygon = self._polygons[image_id]
        return QueryKeypoints(self._index.read_keypoints(image_id).select_in_polygon(polygon), polygon)

    def _expand_query(self, count: int) -> None:
        used_ids = {*self._query.query_image_ids, *self._query.relevant_ids}
        for _ in range(count):
            total_scores = {
                image_id: result.total_score
                for image_id, result in self._results.items()
                if image_id not in used_ids and result.best_score >= _MIN_EXPANSION_SCORE
            }
            if not total_scores:
                return
            used_ids.add(best_id := max(total_scores, key=total_scores.__getitem__))
            max_score = self._results[best_id].best_score
            self._run_subquery(self._get_matched_region(best_id), max_score, _EXPANSION_WEIGHT)

    def _run_subquery(
        self, region: QueryKeypoints, max_score: float = np.inf, weight: float = 1
    ) -> _Subquery:
        """Score the images with the most votes for `region`, down-weighting its irrelevant keypoints."""
        region = region._replace(keypoints=region.keypoints[:_MAX_QUERY_KEYPOINTS])
        matcher = KeypointMatcher(self._index, region, _POSTING_BUDGET)
        if irrelevant_ids := self._query.irrelevant_ids[:_MAX_FEEDBACK_IMAGES]:
            positive = 1 + matcher.count_inliers(self._query.relevant_ids[:_MAX_FEEDBACK_IMAGES])
            negative = _IRRELEVANT_WEIGHT * matcher.count_inliers(irrelevant_ids)
            matcher.keypoint_weights[:] = positive / (positive + negative)
        subquery = _Subquery(matcher, max_score, weight)
        ranked_ids = matcher.rank_by_votes(_MAX_DEPTH_FACTOR * self._depth, self._is_allowed)
        start, stop = 0, max(self._depth, _LOOKAHEAD)
        while image_ids := ranked_ids[start:stop].tolist():
            for rank, score in enumerate(self._score_images(subquery, image_ids), start + 1):
                if score >= MIN_VERIFIED_SCORE:
                    stop = max(stop, rank + _LOOKAHEAD)
            start += len(image_ids)
        return subquery

    def _score_images(self, subquery: _Subquery, image_ids: Sequence[int]) -> list[float]:
        """Record and return the images' scores. They are 0 for irrelevant and already examined images."""
        new_ids = [
            image_id
            for image_id in dict.fromkeys(image_ids)
            if image_id not in subquery.examined_ids and image_id not in self._query.irrelevant_ids
        ]
        subquery.examined_ids.update(new_ids)
        matches = zip(new_ids, subquery.matcher.match_images(new_ids), strict=True)
        scores = {image_id: self._record_match(subquery, image_id, match) for image_id, match in matches}
        return [scores.get(image_id, 0) for image_id in image_ids]

    def _record_match(self, subquery: _Subquery, image_id: int, match: GeometricMatch) -> float:
        """Add `match` to the image's result, and return its score, capped at `subquery.max_score`."""
        if score := min(match.score, subquery.max_score):
            total_score, best_score, box = self._get_result(image_id)
            total_score += subquery.weight * max(score - _CHANCE_SCORE, score * _MIN_SCORE_FRACTION)
            if subquery.weight * score > best_score:
                best_score = subquery.weight * score
                self._polygons[image_id] = polygon = match.transform(subquery.matcher.query.polygon)
                box = polygon_to_box(polygon, self._index.read_keypoints(image_id).extent)
            self._results[image_id] = VerificationResult(total_score, best_score, box)
        return score
