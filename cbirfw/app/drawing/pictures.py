"""Pictures of the collection, with boxes on them and names under them."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from io import BytesIO

from PIL import Image

from cbirfw import Breakdown, Hit, Index
from cbirfw.app import wording
from cbirfw.app.drawing.elements import Child, Element, Illustration, el, image
from cbirfw.core.boxes import FULL_BOX, Box
from cbirfw.core.parts import hash_repr
from cbirfw.exports import format_hit_label
from cbirfw.images.tiling import is_long_image, locate_on_thumbnail

_CHIP_SIDE, _NAME_END = 128, 9
_SCROLLED_SHORT_SIDE, _MAX_SCROLLED_LENGTH = 512, 16_384  # in pixels


def draw_thumbnail(index: Index, hit: Hit, box: Box) -> Element:
    """Return the thumbnail with `box` outlined. That of a very long image shows the part around `box`."""
    size = index.info(hit)[2:4]
    name = _name(index, hit, f"thumbnail at {box}" if is_long_image(*size) else "thumbnail")
    thumbnail = Illustration(name, partial(index.thumbnail, replace(hit, box=box)))
    return holder(thumbnail, locate_on_thumbnail(box, size))


def draw_preview(index: Index, hit: Hit, box: Box | None = None, on_draw: str | None = None) -> Element:
    """Return the lightbox's image. A very long one scrolls, since it would be too narrow to read."""
    name, size = _name(index, hit, "preview"), index.info(hit)[2:4]
    if not is_long_image(*size):
        return holder(Illustration(name, partial(index.preview, hit)), box, on_draw=on_draw)
    longest = min(_SCROLLED_SHORT_SIDE * max(size) // min(size), _MAX_SCROLLED_LENGTH)
    preview = Illustration(name, partial(index.preview, hit, longest))
    return el(".scroller", holder(preview, box, on_draw=on_draw), key=name)


def chip(index: Index, hit: Hit) -> Illustration:
    def draw() -> Image.Image:
        small = Image.open(BytesIO(index.thumbnail(replace(hit, box=FULL_BOX))))
        small.thumbnail((_CHIP_SIDE, _CHIP_SIDE))
        return small

    return Illustration(_name(index, hit, "chip"), draw)


def _name(index: Index, hit: Hit, size: str) -> str:
    return hash_repr((int(index.keys[index.get_rows(hit)[0]]), hit.page, size))


def holder(picture: Illustration, box: Box | None, *overlays: Child, on_draw: str | None = None) -> Element:
    """With `on_draw`, an action, the user can drag a box on it."""
    return el(
        "span.holder.drawable" if on_draw else "span.holder",
        image(picture),
        el("span.gone", "The file has gone"),
        *overlays,
        el("span.box", style=placed(box)) if box and box != FULL_BOX else None,
        el("span.draft") if on_draw else None,
        data_draws=on_draw,
    )


def placed(box: Box) -> str:
    x0, y0, x1, y1 = box
    return f"left: {x0:.2%}; top: {y0:.2%}; width: {x1 - x0:.2%}; height: {y1 - y0:.2%};"


def file_name(hit: Hit) -> Element:
    """A long one is cut in the middle, since a series differs at the end."""
    name = format_hit_label(hit).rpartition("/")[2]
    return el(
        "span.name", el("span", name[:-_NAME_END]), el("span", name[-_NAME_END:]), title=format_hit_label(hit)
    )


def date_and_camera(index: Index, hit: Hit) -> str:
    info = index.info(hit)
    return " · ".join(filter(None, [f"{info.taken:%Y-%m-%d}" if info.taken else "", info.camera]))


def bars(shares: Mapping[str, float]) -> Element:
    greatest = max(shares.values()) or 1
    cells = (
        (
            el("span", wording.spoken(name)),
            el("span.bar", style=f"width: {share / greatest:.0%}"),
            el("span.share", f"{share:.0%}"),
        )
        for name, share in shares.items()
    )
    return el(".bars", *(cell for line in cells for cell in line))


def by_feature(shares: Breakdown) -> dict[str, float]:
    features = dict.fromkeys(feature for region in shares.values() for feature in region)
    return {feature: sum(region.get(feature, 0) for region in shares.values()) for feature in features}


def by_region(shares: Breakdown) -> dict[str, float]:
    return {region: sum(features.values()) for region, features in shares.items()}
