"""Pages of results. A page is recorded in the state when it is first returned, and then read from there.

A ranking's first results can depend on its length, and an update changes them. Slices of successive
rankings would therefore overlap or leave gaps.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from cbirfw.core.arrays import Array
from cbirfw.search.context import SearchContext
from cbirfw.search.marks import ResultPage, ReturnedHit
from cbirfw.search.results import Hit, Ranking
from cbirfw.search.state import PAGE_SIZE, SearchState


class Paginator:
    """The pages of one state. Methods that record pages return a new state."""

    def __init__(self, context: SearchContext, state: SearchState) -> None:
        self._context, self._state = context, state
        self._recorded: dict[int, list[ReturnedHit]] = defaultdict(list)
        for page in state.pages:
            if page.method == state.method:
                self._recorded[page.index] += page.hits

    def get_hits(self, page_indices: Sequence[int] | None = None) -> list[Hit]:
        """Return the recorded hits of these pages, by default of all, omitting those no longer available."""
        page_indices = sorted(self._recorded) if page_indices is None else page_indices
        recorded = [hit for index in page_indices for hit in self._recorded.get(index, ())]
        hits = self._context.select_available(self._state, recorded)
        user_boxes = self._context.query.get_user_boxes(self._state.marks)
        return [
            Hit(hit.path, hit.distance, user_boxes.get(row, hit.box), hit.page, hit.verified)
            for hit, row in zip(hits, self._context.resolver.find_rows(hits), strict=True)
        ]

    def record_current_page(self) -> SearchState:
        """Fill the current page up to PAGE_SIZE with the best results that no recorded page contains."""
        if self._missing_hit_count <= 0:
            return self._state
        ranking, indices = self._rank_unreturned()
        return self._record_pages(
            {self._state.page: ranking.take(indices[: self._missing_hit_count].tolist())}
        )

    def record_migrated_pages(self) -> SearchState:
        """Rank the pages that a saved search of format 2 counted but did not record."""
        state = self._state
        rankings = {}
        if state.learnt == state.active_marks:  # Otherwise no page of the current ranking was returned.
            ranking = self._get_ranking(state.unrecorded_page_count * PAGE_SIZE + 1)
            indices = list(range(len(ranking.rows)))[: state.unrecorded_page_count * PAGE_SIZE]
            for index, start in enumerate(indices[::PAGE_SIZE]):
                rankings[index] = ranking.take(indices[start : start + PAGE_SIZE])
        return self._record_pages(rankings).copy_with(unrecorded_page_count=0)

    def has_next_page(self) -> bool:
        if self.get_hits([index for index in self._recorded if index > self._state.page]):
            return True
        return len(self._rank_unreturned()[1]) > max(self._missing_hit_count, 0)

    @cached_property
    def _missing_hit_count(self) -> int:
        return PAGE_SIZE - len(self.get_hits([self._state.page]))

    def _rank_unreturned(self) -> tuple[Ranking, Array]:
        """Return a ranking, and the indices in it of the results for the current page and later ones.

        Each earlier page that was skipped without being returned reserves PAGE_SIZE results.
        """
        recorded, page_index = self._recorded, self._state.page
        reserved_count = PAGE_SIZE * (page_index - sum(index < page_index for index in recorded))
        rows = {index: self._context.resolver.find_rows(hits) for index, hits in recorded.items()}
        rows.setdefault(page_index, [])
        # The length is the same before and after the page is recorded, so the cached ranking serves both.
        ranking = self._get_ranking(
            reserved_count + sum(max(len(page), PAGE_SIZE) for page in rows.values()) + 1
        )
        is_returned = np.isin(ranking.rows, [row for page in rows.values() for row in page])
        return ranking, np.flatnonzero(~is_returned)[min(reserved_count, len(is_returned)) :]

    def _get_ranking(self, result_count: int) -> Ranking:
        return self._context.get_ranking(self._state, min(result_count, len(self._context.snapshot.listing)))

    def _record_pages(self, rankings: dict[int, Ranking]) -> SearchState:
        context, state, pages = self._context, self._state, []
        listing = context.snapshot.listing
        for index, ranking in rankings.items():
            hits = []
            for row, hit in zip(ranking.rows.tolist(), ranking.to_hits(listing), strict=True):
                fields = {"distance": hit.distance, "box": hit.box, "verified": hit.verified}
                hits.append(context.resolver.cache_row(ReturnedHit.from_row(listing, row, **fields), row))
            if hits:
                pages.append(
                    ResultPage(index=index, method=state.method, listing=context.listing_id, hits=tuple(hits))
                )
        return state.copy_with(pages=(*state.pages, *pages), learnt=state.active_marks) if pages else state
