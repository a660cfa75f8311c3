"""Re-ranking by spatial verification. `cbirfw.local.verification` computes the scores."""

import numpy as np
from pydantic import Field

from cbirfw.core.arrays import Array
from cbirfw.local.verification import MIN_CANDIDATE_SCORE
from cbirfw.rerankers.base import Reranker, Shortlist


class Verify(Reranker):
    """Ranks first the images whose keypoints match the query's under one transform (Philbin et al. 2007).

    It examines the top `depth` results, and as many candidates from the inverted index. A verified image's
    distance is under 1, and that of a weaker match is under 2. The others follow in their previous order.

    >>> hits = index.search("stamp.png", method="classic | verify(depth=300)").top(10)
    """

    expansions: int = Field(default=5, ge=0, le=50)
    """The number of top results whose matched regions become further queries (query expansion)."""

    def distances(self, shortlist: Shortlist) -> Array:
        scores = np.array([result.total_score for result in shortlist.verification_results])
        is_verified = np.array([result.is_verified for result in shortlist.verification_results])
        match_distances: Array = np.where(is_verified, 0, 1) + 1 / (1 + scores)
        # A matcher's distances may be negative. This maps them monotonically to positive values.
        positive = np.maximum(shortlist.distances, 0) + 1 / (1 - np.minimum(shortlist.distances, 0))
        return np.asarray(np.where(scores >= MIN_CANDIDATE_SCORE, match_distances, 2 + positive))

    def boxes(self, shortlist: Shortlist) -> Array:
        pairs = zip(shortlist.verification_results, shortlist.results.boxes, strict=True)
        return np.array(
            [result.box if result.total_score >= MIN_CANDIDATE_SCORE else box for result, box in pairs]
        )
