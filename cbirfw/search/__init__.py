"""Searching: the search state, and the filter, retrieve and re-rank pipeline that turns it into results.

`Search.top` passes the `state` to a `context`, which encodes the `query` once, fits a scorer to the query and
the `marks` (relevance judgements) in `feedback`, and calls the `ranker`, which calls `cbirfw.scan`.
`Search.mark` only replaces the state; the next ranking fits a new scorer.

A page is either one image of a multi-page file (`ImagePage`, `Hit.page`) or 20 results (`paging`).
"""

from cbirfw.search.alignment import Match
from cbirfw.search.explain import Breakdown
from cbirfw.search.inputs import ImageLike
from cbirfw.search.marks import IRRELEVANT, ImageId, Mark, QueryImage
from cbirfw.search.results import Hit, Ranking
from cbirfw.search.search import Search
from cbirfw.search.state import PAGE_SIZE, SearchState

__all__ = [
    "IRRELEVANT",
    "PAGE_SIZE",
    "Breakdown",
    "Hit",
    "ImageId",
    "ImageLike",
    "Mark",
    "Match",
    "QueryImage",
    "Ranking",
    "Search",
    "SearchState",
]
