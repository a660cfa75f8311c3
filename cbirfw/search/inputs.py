"""Parsing of query arguments: images, (image, box) pairs, masks and feature vectors."""

import os
from collections.abc import Iterable, Sequence
from io import IOBase
from numbers import Real
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from cbirfw.core.arrays import Array
from cbirfw.core.boxes import Box, validate_box
from cbirfw.core.validation import check_unambiguous
from cbirfw.errors import ImageError, InputError
from cbirfw.images import (
    MAX_PREVIEW_SIDE,
    ImageDocument,
    encode_ppm,
    read_image_bytes,
    transcode_ppm_to_png,
    transcode_to_ppm,
)
from cbirfw.index.storage.listing import hash_bytes
from cbirfw.index.storage.snapshot import Snapshot
from cbirfw.index.storage.views import StoredView
from cbirfw.search.marks import QueryImage, format_key
from cbirfw.search.results import Hit, resolve_image_rows

type ImageLike = str | os.PathLike[str] | bytes | IO[bytes] | Image.Image | Array | Hit
"""An image: a path, a file's bytes, a binary file, a PIL image, an array of pixels, or a hit."""
type BoxedImage = ImageLike | tuple[ImageLike, Sequence[float]]
"""An image, or a pair of an image and its own (x0, y0, x1, y1) box."""

MASK_THRESHOLD = 0.1  # as a fraction of a mask's maximum; lower values may be JPEG noise


def parse_boxed_items(value: object) -> list[tuple[Any, Box | None]]:
    """Return (item, box or None) for one item, one (item, box) pair, or an iterable of either."""
    is_array = isinstance(value, np.ndarray) and value.ndim < 4 and value.dtype.kind not in "OU"
    is_single = is_array or isinstance(value, str | bytes) or hasattr(value, "read") or _is_boxed_pair(value)
    items: list[Any] = list(value) if isinstance(value, Iterable) and not is_single else [value]
    return [(item[0], validate_box(item[1])) if _is_boxed_pair(item) else (item, None) for item in items]


def _is_boxed_pair(item: Any) -> bool:
    if not isinstance(item, tuple | list) or len(item) != 2:
        return False
    return isinstance(item[1], tuple | list | np.ndarray) and all(isinstance(x, Real) for x in item[1])


def parse_query_images(
    snapshot: Snapshot, images: BoxedImage | Iterable[BoxedImage] | None
) -> list[QueryImage]:
    pairs = [] if images is None else parse_boxed_items(images)
    return [_parse_query_image(snapshot, image, box) for image, box in pairs]


def _parse_query_image(snapshot: Snapshot, image: object, box: Box | None) -> QueryImage:
    """Return a reference to a row if `image` is indexed and unchanged, and otherwise embed its pixels."""
    listing, rows = snapshot.listing, range(0)
    if isinstance(image, Hit):
        return QueryImage.from_row(listing, resolve_image_rows(snapshot, image)[0], box=box)
    if isinstance(image, str | os.PathLike) and "\0" not in os.fspath(image):
        if rows := listing.find_file_rows(Path(image).as_posix()):
            check_unambiguous(image, snapshot.image_directory)
        if os.path.exists(image):
            rows = snapshot.find_file_rows(image)
        elif rows:
            return QueryImage.from_row(listing, rows[0], box=box)
    name, data = read_image(image)
    if rows and snapshot.is_unchanged(rows[0], data):
        return QueryImage.from_row(listing, rows[0], box=box)
    try:
        pixels = transcode_to_ppm(data)
    except ImageError as error:
        raise ImageError(f"{name!r}: {error}") from None
    key = format_key(hash_bytes(data))
    return QueryImage(path=os.path.basename(name), key=key, box=box, pixels=pixels, outside=True)


def read_image(image: object) -> tuple[str, bytes]:
    """Return a name and the bytes of an image file, for any `ImageLike` other than a hit."""
    if isinstance(image, Image.Image | np.ndarray):
        return "image", encode_ppm(image)
    if isinstance(image, bytes):
        name, data = "image", image
    elif hasattr(image, "read"):
        if isinstance(image, IOBase) and image.seekable():
            image.seek(0)
        name, data = str(getattr(image, "name", "image")), image.read()
    elif isinstance(image, str | os.PathLike):
        try:
            name, data = os.fspath(image), read_image_bytes(os.path.expanduser(image))
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", error)
            raise InputError(f"cannot read {os.fspath(image)!r}: {reason}") from None
    else:
        raise InputError(f"image must be a file, a PIL image, an array or a hit, not {type(image).__name__}")
    try:
        ImageDocument(data)
    except ImageError as error:
        raise ImageError(f"{name!r}: {error}") from None
    return name, data


def encode_mask(mask: ImageLike) -> bytes:
    """Return `mask` as a PNG file in which the selected pixels, opaque or non-zero in `mask`, are white."""
    return transcode_ppm_to_png(_convert_mask_to_ppm(mask))


def decode_mask(data: bytes) -> tuple[Array, Box]:
    """Return the (height, width) coverage of each pixel, from 0 to 1, and the mask's bounding box."""
    coverage = np.asarray(ImageDocument(data).decode_preview(1024).convert("L"), np.float32)
    if not coverage.any():
        raise InputError("the mask is empty: no pixel of it is set")
    coverage /= coverage.max()
    rows, columns = (np.flatnonzero((coverage >= MASK_THRESHOLD).any(axis=axis)) for axis in (1, 0))
    height, width = coverage.shape
    box = columns[0] / width, rows[0] / height, (columns[-1] + 1) / width, (rows[-1] + 1) / height
    return coverage, box


def _convert_mask_to_ppm(mask: ImageLike) -> bytes:
    if isinstance(mask, list | np.ndarray):
        values = np.asarray(mask)
        if values.shape[2:] == (4,):
            values = values[..., 3] if values[..., 3].min() < values[..., 3].max() else values[..., :3]
        return encode_ppm((values if values.dtype.kind == "f" else values != 0).astype(np.float32))
    data = read_image(mask)[1]
    if isinstance(mask, Image.Image):
        alpha = np.asarray(mask.convert("RGBA"))[..., 3] if mask.has_transparency_data else None
    else:
        alpha = ImageDocument(data).read_alpha(MAX_PREVIEW_SIDE)
    if alpha is not None and np.ptp(alpha):
        return encode_ppm(alpha)
    return transcode_to_ppm(data)


def parse_query_vector(vector: ArrayLike) -> list[list[float]]:
    """Validate a (dims,) or (regions, dims) `vector`, and return it as a list of rows."""
    try:
        values = np.atleast_2d(np.asarray(vector, np.float32))
    except TypeError, ValueError:
        values = np.empty(0, np.float32)
    if values.ndim != 2 or not values.size or not np.isfinite(values).all():
        raise InputError("vector must contain finite numbers, and have the shape (dims,) or (regions, dims)")
    return list(values.tolist())


def transform_query_vector(stored_view: StoredView, vector: ArrayLike) -> Array:
    """Return `vector` as (regions, dims) after the view's transforms. One row is broadcast to all regions."""
    values, view = np.asarray(vector, np.float32), stored_view.view
    region_counts = [len(layout.compute_boxes()) for layout in view.layout.get_members()]
    tables = stored_view.record.tables[: len(view.descriptors)]
    table_dims = [sum(group.size for group in table.groups) for table in tables]
    shape = sum(region_counts), sum(table_dims)
    if values.shape not in ((1, shape[1]), shape):
        expected = f"({shape[1]},)" + f" or {shape}" * (shape[0] > 1)
        raise InputError(f"{view} needs a query vector of shape {expected}, not {values.squeeze().shape}")
    region_splits, dim_splits = (np.cumsum(sizes[:-1], dtype=int) for sizes in (region_counts, table_dims))
    by_layout = np.split(np.broadcast_to(values, shape)[None], region_splits, axis=1)
    by_table = [part for layout_values in by_layout for part in np.split(layout_values, dim_splits, axis=2)]
    return np.asarray(stored_view.transform_features(by_table)[0])
