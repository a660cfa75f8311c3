"""A tab's work on one folder, with the searches that give its results. `doing` holds what changes it."""

from collections.abc import Callable
from typing import Any

from cbirfw import Breakdown, Hit, Index, InputError, Mark, Method, QueryImage, Search, SearchState
from cbirfw.app import methods
from cbirfw.app.access import Access
from cbirfw.app.collection import Collection
from cbirfw.app.jobs import BackgroundJob
from cbirfw.app.transfers import DOWNLOADS, Attachment, Inbox
from cbirfw.app.work import Work, hiding


class Desk:
    """`tell` shows a notice to the user."""

    def __init__(
        self, collection: Collection, work: Work, access: Access, inbox: Inbox, tell: Callable[[str], None]
    ) -> None:
        assert collection.index
        self.collection, self.index, self.work = collection, collection.index, work
        self.access, self.inbox, self.tell = access, inbox, tell
        self.enlarged: tuple[Hit, bool] | None = None
        """The image in the lightbox, and whether it is among the rival's results."""
        self.tray: tuple[Mark, ...] | None = None
        """While marks are being removed from the tray: those that it had, so that no chip moves."""
        self.draft: tuple[str, str, dict[str, Any]] | None = None
        """A part that the researcher is adding and that still lacks values: its stage, name and values."""
        self.downloads: list[Attachment] = []
        self._methods: dict[str, Method] = {}
        self._sizes: dict[str, int] = {}
        self._ready: dict[str, bool] = {}
        self._ended: list[BackgroundJob] = []
        self._explained: tuple[object, Breakdown] | None = None
        self._searches: dict[str, Search] = {}
        self._matches: tuple[SearchState, list[Hit]] | None = None
        self._features: dict[tuple[str, bool], list[str]] = {}

    def follow(self, index: Index, access: Access) -> None:
        """Go on with the index as it is now."""
        ended = [job for job in self.collection.jobs if job.ended]  # One may have downloaded a model.
        if index is not self.index or access != self.access or ended != self._ended:
            self._methods, self._sizes, self._ready, self._ended = {}, {}, {}, ended
            self._searches, self._matches, self._explained = {}, None, None
        self.index, self.access = index, access
        self.downloads = [download for download in self.downloads if download.token in DOWNLOADS]

    # Methods

    def method(self, text: str | None = None) -> Method:
        """By default the one that is searched with."""
        text = text or self.state.method
        if text not in self._methods:
            self.access.permit(self.index, method := Method.parse_stored(text))
            self._methods[text] = method
        return self._methods[text]

    @property
    def chosen(self) -> Method:
        """The method that the user last asked for, which may not be prepared yet."""
        return self.method(self.work.wanted)

    def title(self, text: str | None = None) -> str:
        """One's own methods are numbered, since a menu may cut their titles short."""
        method, own = self.method(text), self.work.own_methods
        number = f"{own.index(method.spelled_out()) + 1}. " if method.spelled_out() in own else ""
        return number + methods.title(method)

    def is_ready(self, text: str | None = None) -> bool:
        """Whether a search by it needs neither indexing nor a download."""
        if (text := text or self.state.method) not in self._ready:
            method = self.method(text)
            is_stored = {*self.index.views}.issuperset(map(str, method.views))
            # `has_method` comes last, since it would fetch a model that has been deleted.
            self._ready[text] = is_stored and not self._download_size(text) and self.index.has_method(method)
        return self._ready[text]

    def cost(self, text: str) -> str:
        """Of preparing it, in words."""
        return methods.cost(self.method(text), self._download_size(text), len(self.index))

    def _download_size(self, text: str) -> int:
        if text not in self._sizes:
            self._sizes[text] = methods.download_size(self.method(text))
        return self._sizes[text]

    @property
    def unprepared(self) -> list[str]:
        texts = dict.fromkeys([self.state.method, self.work.wanted, self.work.rival])
        return [text for text in texts if text and not self.is_ready(text)]

    def features(self, state: SearchState) -> list[str]:
        """The names that its weights may have. Any image will do to learn them."""
        if (key := (state.method, state.has_box)) not in self._features:
            method, match = self.method(state.method), "any" if state.has_box else None
            asked = SearchState.from_fields(method=method.spelled_out(), match=match)
            (first,) = self.index.images(0, 1)
            shares = self.index.resume(asked.copy_with(images=(QueryImage(path=first.path),))).weights
            self._features[key] = list(dict.fromkeys(name for region in shares.values() for name in region))
        return self._features[key]

    def weights(self, state: SearchState) -> dict[str, float]:
        """Those that were set by hand, by name."""
        if isinstance(state.weights, tuple):
            return dict(zip(self.features(state), state.weights, strict=False))
        return dict(state.weights or {})

    # Results

    @property
    def state(self) -> SearchState:
        return self.work.state

    def search(self) -> Search:
        if not self.state.has_query:
            raise InputError("choose an image to search by first")
        search = self._search_of(self.state)
        self.arrange(state=search.state)  # It now names renamed files by their new paths.
        return search

    def rival_search(self) -> Search | None:
        """The same question, with the same answer to where it may lie. None if the rival cannot take it."""
        if not self.work.rival or not self.is_ready(self.work.rival):
            return None
        rival, match = self.method(self.work.rival), self.search().match if self.state.has_box else None
        weights = self.state.weights if rival.views == self.method().views else None
        state = self.state.copy_with(method=self.work.rival, match=match, weights=weights)
        state = state if rival.supports_text else state.copy_with(**without_words(state))
        return self._search_of(state, "rival") if state.has_query else None

    def show_page(self, is_rival: bool = False) -> list[Hit]:
        """Return the current page for display, and record it in the tab's state."""
        if not (search := self.rival_search() if is_rival else self.search()):
            return []
        hits = search.page()
        if search.state.pages != self.state.pages:
            self.arrange(state=self.state.copy_with(pages=search.state.pages))
        return hits

    def matches(self) -> list[Hit]:
        """By the marks that have been learnt from, so that a new one moves nothing until Refine."""
        self.search()
        marks = self.state.active_marks
        state = self.state.copy_with(
            marks=marks, learnt=marks, waiting=False, hide=("gone",), pages=(), returned=(), earlier=()
        )
        if not self._matches or self._matches[0] != state:
            self._matches = state, self._search_of(state).matches()
        return self._matches[1]

    def explain(self, hit: Hit, is_rivals: bool) -> Breakdown:
        """The latest is kept, since it may take a ranking of the whole collection."""
        if not self._explained or self._explained[0] != hit:
            search = (is_rivals and self.rival_search()) or self.search()
            self._explained = hit, search.explain(hit)
        return self._explained[1]

    def mark_on(self, hit: Hit) -> Mark | None:
        marks = (mark for mark in self.state.marks if (mark.path, mark.page) == (hit.path, hit.page))
        return next(
            (mark for mark in marks if mark.has_key(self.index.keys[self.index.get_rows(hit)[0]])), None
        )

    def _search_of(self, state: SearchState, role: str = "own") -> Search:
        if not self.is_ready(state.method):
            raise InputError(f"{self.title(state.method)} must be prepared first")
        if (search := self._searches.get(role)) is None or search.state.method != state.method:
            search = self._searches[role] = self.index.resume(state)
        elif search.state is not state:
            search.state = state
        return search

    # Changes

    def arrange(self, **changes: Any) -> None:
        """Change the work without searching."""
        self.work = self.work.model_copy(update=changes)

    def change(self, state: SearchState, **changes: Any) -> None:
        """Show a new state's results. They are worked out at once, so that an error is the action's own."""
        self.arrange(**{"state": state, "screen": "results" if state.has_query else "collection"} | changes)
        if state.has_query and self.is_ready():
            self.search().page()  # The tab's state records it only in `show_page`.

    def ask(self, state: SearchState, **changes: Any) -> None:
        """As `change`, for another query or method. The weights that were set by hand go with it."""
        weights = self.work.idle_weights | self.weights(self.state)
        names = self.features(state) if weights and self.is_ready(state.method) else []
        fitting = {name: weights.pop(name) for name in names if name in weights}
        is_usable = fitting and any(fitting.get(name, 1) for name in names)
        self.change(state.copy_with(weights=fitting if is_usable else None), idle_weights=weights, **changes)

    def start(self, **query: Any) -> None:
        """A new search, with the same method and filters."""
        had_marks, fresh = bool(self.state.marks), SearchState.from_fields(method=self.state.method)
        state = self.state.start_query(fresh.replace(**query)).replace(hide=hiding("seen" in self.state.hide))
        self.ask(state, name="", adding=False)
        self.enlarged = None
        if had_marks:
            self.tell("This is a new search. Undo brings back the last one, with its marks.")


def without_words(state: SearchState) -> dict[str, Any]:
    """The changes that suit it to a method that cannot read. The first find stands in for words alone."""
    finds = tuple(QueryImage(path=m.path, page=m.page, key=m.key) for m in state.marks if m.relevant)
    return {"text": None, "images": state.images or finds[:1]} if state.text else {}
