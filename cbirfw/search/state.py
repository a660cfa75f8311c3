"""The search state that the library, the app and saved searches share, its JSON form, and migrations.

The JSON form has the state's fields under their own names. Each undo step in `earlier`, newest first, has
only the fields in which it differs from its successor. A list there is {"keep": prefix length, "then": rest}.
"""

import base64
import json
from collections.abc import Callable, Iterable
from itertools import pairwise, takewhile
from typing import Any, Literal, Self

from pydantic import Field, ValidationError

from cbirfw.core.parts import format_validation_error
from cbirfw.core.paths import PathLike, resolve_path
from cbirfw.errors import InputError
from cbirfw.images import transcode_ppm_to_png, transcode_to_ppm
from cbirfw.index.storage.listing import hash_bytes
from cbirfw.methods import StoredMethodText
from cbirfw.methods.syntax import qualify_format_1_names
from cbirfw.search.alignment import Match
from cbirfw.search.filters import FilterConditions, ValidatedCamera, ValidatedDateRange
from cbirfw.search.marks import (
    EncodedImage,
    Fingerprint,
    FrozenModel,
    ImageId,
    Mark,
    QueryImage,
    ResultPage,
    ValidatedBox,
    format_key,
)

PAGE_SIZE = 20
"""The number of hits that `Search.page` returns."""
MAX_UNDO_STEPS = 200
QUERY_FIELDS = ("method", "images", "text", "vector", "box", "region", "mask", "match", "weights")
SAVED_SEARCH_FORMAT_VERSION = 3
_LIST_FIELDS = ("marks", "learnt", "seen", "pages", "returned")

type _Record = dict[str, Any]


class SearchState(FrozenModel):
    """A search's query, marks, filters, pages and undo history. It is immutable: methods return new states.

    >>> state = search.state.change_query(box=(0.1, 0.1, 0.5, 0.5))
    >>> index.resume(state).top(20)
    >>> index.resume(state.undo_step()).top(20)
    """

    method: StoredMethodText
    """The method's text form."""
    collection: str | None = None
    """The name of the image directory that the search was made on, and a checksum of its path."""

    images: tuple[QueryImage, ...] = ()
    """The query images."""
    text: str | None = None
    """The query text."""
    vector: tuple[tuple[float, ...], ...] | None = Field(default=None, repr=False)
    """The query's imported features, as (1, dims) or (regions, dims)."""
    box: ValidatedBox | None = None
    """The query box, as (x0, y0, x1, y1) in fractions of the image."""
    region: str | None = None
    """The name of a region, instead of `box`."""
    mask: EncodedImage | None = Field(default=None, repr=False)
    """A PNG file that is white on the selected pixels, instead of `box`."""
    match: Match | None = None
    """The match mode; None for the method's default."""
    weights: dict[str, float] | tuple[float, ...] | None = None
    """The prior weights, by feature or region name, or for each feature in order."""

    marks: tuple[Mark, ...] = ()
    """All relevance judgements, including pending ones."""
    learnt: tuple[Mark, ...] = ()
    """The marks that the latest ranking was fitted to."""
    waiting: bool = False
    """True while rankings use `learnt`, and newer marks are pending until `Search.refine`."""
    fingerprints: tuple[Fingerprint, ...] = Field(default=(), repr=False)
    """The perceptual hashes of the marks, including those of the steps in `earlier`, which store none."""

    within: tuple[str, ...] = ()
    """The path filter: subdirectories, files or glob patterns."""
    taken: ValidatedDateRange = None
    """The filter on EXIF dates, such as "2019-06..2019-08"."""
    camera: ValidatedCamera = None
    """The filter on the camera's make and model."""
    added: ValidatedDateRange = None
    """The filter on the date on which an image entered the index."""
    seen: tuple[ImageId, ...] = ()
    """The images that were returned before the last refinement."""
    hide: tuple[Literal["query", "marked", "seen", "gone"], ...] = ("seen",)
    """The categories of images to exclude from the results. "gone" is those whose files no longer exist."""
    page: int = Field(default=0, ge=0)
    """The index of the current page, from 0."""
    pages: tuple[ResultPage, ...] = Field(default=(), repr=False)
    """The pages of the current ranking that have been returned."""
    returned: tuple[ImageId, ...] = Field(default=(), repr=False)
    """The other images returned since the last refinement, such as the pages of earlier rankings."""
    unrecorded_page_count: int = Field(default=0, ge=0, repr=False)
    """The number of pages that a saved search of format 2 had reached. They are recorded on resuming."""

    earlier: tuple[SearchState, ...] = Field(default=(), repr=False)
    """The undo history, oldest first."""

    @classmethod
    def from_fields(cls, **fields: Any) -> Self:
        """Construct a state, raising InputError instead of pydantic's error for an invalid value.

        Args:
            fields: the field values.

        >>> SearchState.from_fields(method="text", text="a red bus")
        """
        try:
            return cls(**fields)
        except ValidationError as error:
            raise InputError(format_validation_error(error)) from None

    @property
    def has_query(self) -> bool:
        """Whether the state has an image, a vector or a text."""
        return bool(self.images or self.vector) or self.text is not None

    @property
    def has_box(self) -> bool:
        """Whether the query is compared with regions: it has a box, region or mask, or `match` is "any"."""
        roi = self.box or self.mask or self.region not in (None, "whole")
        return bool(roi or self.match == "any" or any(image.box for image in self.images))

    @property
    def conditions(self) -> FilterConditions:
        """The four filters: `within`, `taken`, `camera` and `added`."""
        return FilterConditions(self.within, self.taken, self.camera, self.added)

    @property
    def subject_key(self) -> object:
        """Equal for states that search for the same images, image boxes, text and vector, by any method."""
        return [(image.key, image.box) for image in self.images], self.text, self.vector

    @property
    def query_key(self) -> object:
        """Equal for states with the same `QUERY_FIELDS`, whether or not the images embed their pixels."""
        images = [(image.identity, image.box) for image in self.images]
        return [images, *(getattr(self, name) for name in QUERY_FIELDS if name != "images")]

    @property
    def active_marks(self) -> tuple[Mark, ...]:
        """The marks that the next ranking is fitted to."""
        return self.learnt if self.waiting else self.marks

    def replace(self, **changes: Any) -> Self:
        """Return a validated copy, without an undo step. Pages of an outdated ranking are discarded.

        Args:
            changes: the new field values.

        >>> search.state = search.state.replace(hide=("query", "seen"))
        """
        state = self.from_fields(**dict(self) | changes)
        is_outdated = state.pages and state._get_ranking_inputs() != self._get_ranking_inputs()
        return state.discard_pages() if is_outdated else state

    def discard_pages(self) -> Self:
        """Return the state with its pages to be ranked again. Their images still count as returned.

        >>> search.state = search.state.discard_pages()
        """
        if not self.pages:
            return self
        hits = [hit for page in self.pages for hit in page.hits]
        images = [ImageId(path=hit.path, page=hit.page, key=hit.key) for hit in hits]
        return self.copy_with(pages=(), returned=tuple(dict.fromkeys([*self.returned, *images])))

    def refresh_first_page(self) -> Self:
        """Return the state without its pages if the first is current, so that new images can enter it.

        >>> index.resume(SearchState.load("buses.json").refresh_first_page())
        """
        return self if self.page else self.discard_pages()

    def replace_with_undo(self, **changes: Any) -> Self:
        """Return a copy as `replace` does, with an undo step.

        Args:
            changes: the new field values.

        >>> search.state = search.state.replace_with_undo(hide=("marked",))
        """
        step = self.copy_with(earlier=(), fingerprints=())
        return self.replace(**changes, earlier=(*self.earlier[1 - MAX_UNDO_STEPS :], step))

    def undo_step(self) -> SearchState:
        """Return the state before the last step, or this state if the undo history is empty.

        >>> search.state = search.state.undo_step()
        """
        if not self.earlier:
            return self
        fingerprints = self.select_fingerprints(self.earlier)
        return self.earlier[-1].copy_with(earlier=self.earlier[:-1], fingerprints=fingerprints)

    def select_fingerprints(self, steps: Iterable[SearchState]) -> tuple[Fingerprint, ...]:
        """Return the fingerprints that the marks of `steps` need.

        :meta private:
        """
        keys = {mark.key for step in steps for mark in (*step.marks, *step.learnt)}
        return tuple(fingerprint for fingerprint in self.fingerprints if fingerprint.key in keys)

    def change_query(self, **changes: Any) -> Self:
        """Return the state with another query or method. All marks apply, and no image counts as seen.

        Args:
            changes: the new field values.

        >>> search.state = search.state.change_query(match="any")
        """
        return self.apply_feedback(**{"seen": (), "returned": (), **changes})

    def start_query(self, other: SearchState) -> Self:
        """Return the state with a new query and no marks, keeping the filters and the undo history.

        Args:
            other: the state whose query and method are copied.

        >>> search.state = search.state.start_query(index.search("b.jpg").state)
        """
        return self.change_query(**{name: getattr(other, name) for name in QUERY_FIELDS}, marks=())

    def apply_feedback(self, **changes: Any) -> Self:
        """Return the state on the first page of a ranking that is fitted to all marks.

        Args:
            changes: other new field values.

        >>> search.state = search.state.apply_feedback()
        """
        learnt = changes.get("marks", self.marks)
        return self._restart_paging(**{"learnt": learnt, "waiting": False, **changes})

    def change_filters(self, within: tuple[str, ...] | None = None, **filters: str | None) -> Self:
        """Return the state with other filters, on the first page.

        Args:
            within: the new path filter. () clears it, and None keeps it.
            filters: new values of `taken`, `camera` or `added`. "" or None clears one.

        >>> state.change_filters(("inbox",), taken="2019-06..2019-08", camera="")
        """
        return self._restart_paging(within=self.within if within is None else within, **filters)

    def replace_marks(self, marks: tuple[Mark, ...], learn: bool) -> Self:
        """Return the state with other marks.

        Args:
            marks: all marks of the new state.
            learn: whether they apply at once. Otherwise the ranking is unchanged until `apply_feedback`.

        >>> search.state = search.state.replace_marks((), learn=True)
        """
        if learn:
            return self._restart_paging(marks=marks, waiting=False)
        return self.replace_with_undo(marks=marks, learnt=self.active_marks, waiting=True)

    def turn_page(self, offset: int) -> Self:
        """Return the state on another page, but not before the first.

        Args:
            offset: the number of pages to advance; negative to go back.

        >>> search.state = search.state.turn_page(-1)
        """
        return self.replace(page=max(0, self.page + offset))

    def to_json(self) -> str:
        """Return the text of a saved search. For privacy, it omits the undo steps of earlier queries.

        >>> text = search.state.to_json()
        """
        steps = [self, *takewhile(lambda step: step.subject_key == self.subject_key, reversed(self.earlier))]
        saved = self.copy_with(fingerprints=self.select_fingerprints(steps))
        fields = saved.model_dump(exclude_defaults=True, exclude={"earlier"})
        record = {"format": SAVED_SEARCH_FORMAT_VERSION} | fields
        if steps[1:]:
            record["earlier"] = [_compute_delta(older, newer) for newer, older in pairwise(steps)]
        return json.dumps(record, indent=1)  # Unlike pydantic, `json` can write a name that is not UTF-8.

    @classmethod
    def from_json(cls, text: str | bytes) -> SearchState:
        """Parse a saved search of the current or an earlier format.

        Args:
            text: the JSON that `to_json` returned.

        >>> SearchState.from_json(search.state.to_json())
        """
        return _parse_state(cls, text, "the saved search")

    @classmethod
    def load(cls, file: PathLike) -> SearchState:
        """Read a saved search of the current or an earlier format.

        Args:
            file: a file that `Search.save` or the app wrote.

        >>> SearchState.load("buses.json").marks
        """
        try:
            data = resolve_path(file).read_bytes()
        except OSError as error:
            raise InputError(f"cannot read the saved search {file}: {error.strerror}") from None
        return _parse_state(cls, data, f"the saved search {file}")

    def _restart_paging(self, **changes: Any) -> Self:
        """Return the state, with an undo step, on the first page of a new ranking."""
        paging = {"page": 0, "pages": (), "returned": self.discard_pages().returned}
        return self.replace_with_undo(**paging | changes, unrecorded_page_count=0)

    def _get_ranking_inputs(self) -> list[object]:
        """Return the values that recorded pages depend on. "gone" is applied each time a page is read."""
        return [self.query_key, self.active_marks, self.conditions, self.seen, set(self.hide) - {"gone"}]


def _parse_state(cls: type[SearchState], text: str | bytes, source_name: str) -> SearchState:
    """Migrate and validate the JSON in `text`. `source_name` is for error messages."""
    try:
        record = json.loads(text)
        if (version := record.pop("format")) > SAVED_SEARCH_FORMAT_VERSION:
            raise InputError(f"it is from a newer release (format {version}); upgrade cbirfw")
        for source_version in range(version, SAVED_SEARCH_FORMAT_VERSION):
            record = _MIGRATIONS[source_version](record)
        deltas = record.pop("earlier", [])
        steps = [cls.from_fields(**record)]
        for delta in deltas:
            steps.append(_apply_delta(steps[-1], delta))
        return steps[0].copy_with(earlier=tuple(steps[:0:-1]))
    except InputError as error:
        raise InputError(f"cannot read {source_name}: {error}") from None
    except ValueError, AttributeError, KeyError, TypeError, RecursionError:
        raise InputError(f"cannot read {source_name}: it is not valid saved-search JSON") from None


def _compute_delta(older: SearchState, newer: SearchState) -> _Record:
    """Return the JSON record from which `_apply_delta` restores `older`, given `newer`."""
    names = type(older).model_fields.keys() - {"earlier", "images", "fingerprints", *_LIST_FIELDS}
    record = older.model_dump(
        include={name for name in names if getattr(older, name) != getattr(newer, name)}
    )
    for name in _LIST_FIELDS:
        if (old := getattr(older, name)) != (new := getattr(newer, name)):
            prefix_length = min(len(old), len(new))
            if old[:prefix_length] != new[:prefix_length]:
                prefix_length = next(index for index in range(prefix_length) if old[index] != new[index])
            suffix = [item.model_dump(exclude_defaults=True) for item in old[prefix_length:]]
            record[name] = {"keep": prefix_length, "then": suffix}
    return record


def _apply_delta(newer: SearchState, delta: _Record) -> SearchState:
    lists = {
        name: (*getattr(newer, name)[: delta[name]["keep"]], *delta[name]["then"])
        for name in delta.keys() & _LIST_FIELDS
    }
    return newer.from_fields(**dict(newer) | delta | lists | {"fingerprints": ()})


def _migrate_format_1(record: _Record) -> _Record:
    """Format 1 embedded external query files with their metadata, and had no pages."""

    def strip_metadata(file: str) -> bytes:
        return transcode_ppm_to_png(transcode_to_ppm(base64.b64decode(file)))

    if "method" in record:  # If it is missing, validation reports that.
        record["method"] = qualify_format_1_names(record["method"])
    images = record.pop("examples", [])
    for image in images:
        if "data" in image:
            key = format_key(hash_bytes(base64.b64decode(image["data"])))
            image |= {"key": key, "pixels": strip_metadata(image.pop("data")), "outside": True}
    mask = {"mask": strip_metadata(record["mask"])} if "mask" in record else {}
    return record | mask | {"images": images, "learnt": record.get("marks", [])}


def _migrate_format_2(record: _Record) -> _Record:
    """Format 2 stored the index of the furthest page reached, instead of the pages."""
    record.setdefault("furthest_page", 0)
    for step in record, *record.get("earlier", ()):
        if "furthest_page" in step:
            step["unrecorded_page_count"] = step.pop("furthest_page") + 1
    return record


_MIGRATIONS: dict[int, Callable[[_Record], _Record]] = {1: _migrate_format_1, 2: _migrate_format_2}
"""The migrations by source format version."""
