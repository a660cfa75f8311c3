"""Tiles and thumbnail crops of very long images, such as scrolling screenshots."""

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike

from cbirfw.core.arrays import Array
from cbirfw.core.boxes import FULL_BOX, Box, transform_boxes, validate_box
from cbirfw.images.files import ImageDocument, ImagePage, encode_jpeg, encode_ppm
from cbirfw.images.resampling import Size

MAX_TILE_COUNT = 256
_MAX_UNTILED_ASPECT_RATIO = 4
_MIN_SHORT_SIDE = 64  # in pixels; a narrower image is a rule or a gradient, not a series of views
_TILE_LENGTHS = (2.0, 0.75)  # in short sides: a phone's screen, and a desktop's
_STRIDE = 1 / 3  # of a tile's length
_RENDERED_SHORT_SIDE = 512
_THUMBNAIL_ASPECT_RATIO = 2.5


def is_long_image(width: ArrayLike, height: ArrayLike) -> Array:
    """Return, elementwise, whether an image of this size is tiled."""
    short_side, long_side = np.minimum(width, height), np.maximum(width, height)
    return np.asarray((short_side >= _MIN_SHORT_SIDE) & (long_side > _MAX_UNTILED_ASPECT_RATIO * short_side))


def compute_tile_boxes(size: Size) -> Array:
    """Return the (tiles, 4) overlapping boxes of a long image. Each spans the short side."""
    boxes = []
    for relative_length in _TILE_LENGTHS:
        length = relative_length * min(size) / max(size)
        count = min(math.ceil((1 - length) / (_STRIDE * length)) + 1, MAX_TILE_COUNT // len(_TILE_LENGTHS))
        boxes += [_make_span_box(size, start, length) for start in np.linspace(0, 1 - length, count).tolist()]
    return np.array(boxes)


def render_tiles(page: ImagePage, size: Size) -> Iterator[ImagePage]:
    """Yield each of `compute_tile_boxes(size)` as a page of its own."""
    image = page.decode_preview(_RENDERED_SHORT_SIDE * max(size) // min(size))
    for box in compute_tile_boxes(size):
        yield ImagePage(ImageDocument(encode_ppm(image.crop(_scale_box(box, image.size)))), 1, page.name)


def render_thumbnail(page: ImagePage, max_side: int, box: Box = FULL_BOX) -> bytes:
    """Return a JPEG of the page or, if it is long, of the part around `box`; for `FULL_BOX`, of its start."""
    size = page.document.read_metadata(page.page_number)[2:]
    if not is_long_image(*size):
        return page.to_jpeg(max_side)
    image = page.decode_preview(round(max_side / _THUMBNAIL_ASPECT_RATIO * max(size) / min(size)))
    left, top, right, bottom = _scale_box(_get_thumbnail_box(size, box), image.size)
    return encode_jpeg(image.crop((left, top, min(right, left + max_side), min(bottom, top + max_side))))


def locate_on_thumbnail(box: Box, size: Size) -> Box:
    """Return where `box` lies on the thumbnail that `render_thumbnail` gives for it."""
    if not is_long_image(*size):
        return box
    return validate_box(transform_boxes(np.array([box]), _get_thumbnail_box(size, box), FULL_BOX)[0])


def _get_thumbnail_box(size: Size, box: Box) -> Box:
    """Return a span that is centred on `box`, or starts with it if `box` is the longer."""
    length = _THUMBNAIL_ASPECT_RATIO * min(size) / max(size)
    start, end = box[size[1] > size[0] :: 2]
    return _make_span_box(size, max(min(start, (start + end - length) / 2, 1 - length), 0), length)


def _scale_box(box: ArrayLike, size: Size) -> tuple[int, int, int, int]:
    return tuple(np.rint(np.multiply(box, size * 2)).astype(int).tolist())


def _make_span_box(size: Size, start: float, length: float) -> Box:
    end = min(start + length, 1.0)
    return (start, 0.0, end, 1.0) if size[0] > size[1] else (0.0, start, 1.0, end)
