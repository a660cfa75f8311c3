"""The search context: one query encoded for one snapshot, with caches of its feedback models and ranking."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial

from cbirfw.core.paths import make_directory_key
from cbirfw.index.storage.snapshot import Snapshot
from cbirfw.methods import Method
from cbirfw.parallel.workers import WorkerPool
from cbirfw.scan import SearchMode
from cbirfw.search.alignment import ViewReader
from cbirfw.search.feedback import FeedbackLearner, FeedbackModel
from cbirfw.search.filters import DeletedFileFilter, RowFilter, apply_conditions
from cbirfw.search.marks import Mark, ReturnedHit
from cbirfw.search.query import EncodedQuery, validate_query
from cbirfw.search.ranker import Ranker
from cbirfw.search.resolver import EditDetector, ExampleLoader, RowResolver
from cbirfw.search.results import Ranking
from cbirfw.search.state import SearchState


class SearchContext:
    """Ranks a snapshot for the query of `state`, under any marks and filters. It is not thread-safe."""

    def __init__(
        self, snapshot: Snapshot, method: Method, state: SearchState, cluster: WorkerPool | None
    ) -> None:
        validate_query(state, method)
        self.snapshot, self.method, self._cluster = snapshot, method, cluster
        views = method.get_search_views(state.has_box)
        reader = ViewReader(snapshot, snapshot.get_view(views[0]))
        self.resolver = RowResolver(snapshot.listing)
        self.example_loader = ExampleLoader(snapshot, self.resolver)
        self._edit_detector = EditDetector(snapshot, views)
        self._query_state = state = self.resolve_state(state)
        self.example_loader.preload_files(state.images)
        self.query = EncodedQuery(state, method, reader, self.resolver, self.example_loader)
        self._learner = FeedbackLearner(state, self.query, method.matcher, self.resolver)
        self.ranker = Ranker(method, self.query.alignment, self.example_loader, cluster)
        self.deleted_file_filter = DeletedFileFilter(snapshot)
        self._cached_models: list[tuple[tuple[Mark, ...], FeedbackModel]] = []
        self._cached_ranking: tuple[FeedbackModel, object, Ranking] | None = None

    def bind_state(self, state: SearchState) -> SearchContext:
        """Return this context if `state` has the same query, and otherwise a new one."""
        if state.query_key == self._query_state.query_key:
            return self
        is_same_method = state.method == self._query_state.method
        method = self.method if is_same_method else Method.parse_stored(state.method)
        return SearchContext(self.snapshot, method, state, self._cluster)

    def resolve_state(self, state: SearchState) -> SearchState:
        """Return `state` with the paths and content keys that its images have in this snapshot."""
        if state.collection != self.collection_id:
            # The pages of a moved directory are still valid; those of another collection are not.
            state = state.discard_pages() if self.has_outdated_pages(state) else state
            state = state.copy_with(collection=self.collection_id)
        return self.resolver.resolve_state(state, self._edit_detector)

    def add_fingerprints(self, state: SearchState) -> SearchState:
        """Return `state` with a fingerprint for each mark whose pixels are available."""
        known_keys = {fingerprint.key for fingerprint in state.fingerprints}
        rows = {
            mark.key: row
            for mark in state.marks
            if mark.key not in known_keys and (row := self.resolver.find_row(mark)) is not None
        }
        added = self._edit_detector.compute_fingerprints(list(rows.values()))
        return state.copy_with(fingerprints=(*state.fingerprints, *added)) if added else state

    def has_outdated_pages(self, state: SearchState) -> bool:
        """Return whether a page was recorded when the index listed other images."""
        return any(page.listing != self.listing_id for page in state.pages)

    @property
    def listing_id(self) -> str:
        assert self.snapshot.manifest.listing
        return self.snapshot.manifest.listing.keys

    @cached_property
    def collection_id(self) -> str:
        return make_directory_key(self.snapshot.image_directory)

    def get_feedback_model(self, marks: tuple[Mark, ...]) -> FeedbackModel:
        """Return the model for `marks`. An LRU cache holds two, as `Search.mark` needs the previous one."""
        model = next((model for key, model in self._cached_models if key == marks), None)
        if model is None:
            model = self._learner.fit_feedback_model(marks)
        others = [entry for entry in self._cached_models if entry[1] is not model]
        self._cached_models = [*others[-1:], (marks, model)]
        return model

    def get_excluded_rows(self, state: SearchState, unmarked: bool) -> set[int]:
        """Return the rows that `state.hide` selects and, if `unmarked`, those of all marks."""
        query_images = [image for image in state.images if not image.outside]
        categories = {"query": query_images, "marked": state.active_marks, "seen": state.seen}
        images = [image for name in state.hide for image in categories.get(name, ())]
        return set(self.resolver.find_rows([*images, *(state.marks if unmarked else ())]))

    def build_filter(self, state: SearchState, unmarked: bool = False) -> RowFilter:
        excluded_rows = self.get_excluded_rows(state, unmarked)
        return RowFilter.from_conditions(self.snapshot, state.conditions, excluded_rows)

    def select_available(self, state: SearchState, hits: Sequence[ReturnedHit]) -> list[ReturnedHit]:
        """Return the recorded `hits` that are still indexed and still pass the filters of `state`."""
        allowed_mask = apply_conditions(self.snapshot, state.conditions).allowed_mask
        return [
            hit
            for hit in hits
            if (row := self.resolver.find_row(hit)) is not None
            and (allowed_mask is None or allowed_mask[row])
            and not ("gone" in state.hide and self.deleted_file_filter.is_deleted(hit.path))
        ]

    def get_ranking(self, state: SearchState, k: int, unmarked: bool = False, exact: bool = False) -> Ranking:
        """Return the top `k` results under the marks and filters of `state`; see `Search.ranking`."""
        rank = partial(self._rank_indexed_rows, state, unmarked, exact)
        return self.deleted_file_filter.select_existing(rank, k) if "gone" in state.hide else rank(k)

    def _rank_indexed_rows(self, state: SearchState, unmarked: bool, exact: bool, k: int) -> Ranking:
        """Rank without checking that files exist. The app repeats requests, so the last one is cached."""
        model, cached = self.get_feedback_model(state.active_marks), self._cached_ranking
        key = state.conditions, self.get_excluded_rows(state, unmarked), exact, k
        if cached and cached[0] is model and cached[1] == key:
            return cached[2]
        ranker = replace(self.ranker, mode=SearchMode.EXACT) if exact else self.ranker
        (ranking,) = ranker.rank([model], self.build_filter(state, unmarked), k)
        self._cached_ranking = model, key, ranking
        return ranking
