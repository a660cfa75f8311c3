"""HTML rendering of searches and hit lists for notebooks. Files are read only when an object is displayed."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, SupportsIndex

from cbirfw.core.output import (
    IRRELEVANT_COLOUR,
    QUERY_COLOUR,
    RELEVANT_COLOUR,
    escape_html,
    render_gallery_html,
    render_thumbnail_html,
    wrap_notebook_html,
)
from cbirfw.errors import InputError
from cbirfw.images import encode_jpeg
from cbirfw.images.tiling import locate_on_thumbnail
from cbirfw.index.storage.snapshot import Snapshot
from cbirfw.search.context import SearchContext
from cbirfw.search.results import Hit, resolve_image_rows
from cbirfw.search.state import PAGE_SIZE, SearchState

MAX_DISPLAYED_ITEMS = 100
_QUERY_PREVIEW_SIDE = 256


class Gallery[Item](list[Item]):
    """A list that a notebook displays as thumbnails. A slice is a Gallery too; a copy is a plain list."""

    def __init__(self, items: Iterable[Item], render: Callable[[Sequence[Item]], str]) -> None:
        super().__init__(items)
        self._render = render

    def __getitem__(self, index: SupportsIndex | slice) -> Any:
        if isinstance(index, slice):
            return Gallery(super().__getitem__(index), self._render)
        return super().__getitem__(index)

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)

    def _repr_html_(self) -> str | None:
        omitted_count = len(self) - MAX_DISPLAYED_ITEMS
        footer = [f"<p>and {omitted_count:,} more</p>"] if omitted_count > 0 else []
        return wrap_notebook_html([self._render(self[:MAX_DISPLAYED_ITEMS]), *footer]) if self else None


def make_gallery(snapshot: Snapshot, hits: Iterable[Hit]) -> list[Hit]:
    return Gallery(hits, partial(render_hits, snapshot))


def render_hits(
    snapshot: Snapshot, hits: Sequence[Hit], border_colours: Mapping[tuple[str, int], str] | None = None
) -> str:
    """Return HTML thumbnails of `hits` with their boxes. `border_colours` is keyed by (path, page)."""

    def render_hit(hit: Hit) -> str:
        jpeg, box = None, hit.box
        with suppress(InputError):
            jpeg = snapshot.get_thumbnail(row := resolve_image_rows(snapshot, hit)[0], box)
            box = locate_on_thumbnail(box, snapshot.get_info(row)[2:4])
        name = hit.path.rpartition("/")[2] + f", page {hit.page}" * (hit.page > 1)
        border_colour = (border_colours or {}).get((hit.path, hit.page), "transparent")
        return render_thumbnail_html(jpeg, hit.path, [name, *hit.caption], box, border_colour)

    return render_gallery_html(map(render_hit, hits))


def render_search(
    context: SearchContext, state: SearchState, hits: Sequence[Hit], notices: Sequence[str]
) -> str:
    """Return HTML for the query, a summary with `notices`, and the current page's `hits` with their marks."""
    marks, start = state.marks, state.page * PAGE_SIZE
    colours = {(m.path, m.page): RELEVANT_COLOUR if m.relevant else IRRELEVANT_COLOUR for m in marks}
    lines = [f"“{state.text}”"] if state.text else []
    lines += [f"Results {start + 1} to {start + len(hits)} by {context.method}." if hits else "No results."]
    if marks:
        relevant_count = sum(mark.relevant for mark in marks)
        lines += [f"Marked: {relevant_count} relevant (green), {len(marks) - relevant_count} not (red)."]
    query_html = render_gallery_html(_render_query_images(context, state))
    summary_html = f"<p>{escape_html(' '.join([*lines, *notices]))}</p>"
    return wrap_notebook_html([query_html, summary_html, render_hits(context.snapshot, hits, colours)])


def _render_query_images(context: SearchContext, state: SearchState) -> Iterator[str]:
    for image, box in zip(state.images, context.query.boxes, strict=True):
        page = context.example_loader.load_page(image)
        jpeg = encode_jpeg(page.decode_preview(_QUERY_PREVIEW_SIDE)) if page else None
        yield render_thumbnail_html(jpeg, image.path, ["query"], box, QUERY_COLOUR)
