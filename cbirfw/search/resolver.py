"""Resolution of a search's image references after files have been renamed, edited, replaced or deleted.

`RowResolver` maps references to rows, `ExampleLoader` loads their pixels and vectors, and `EditDetector`
recognises an image whose file has been re-encoded or lightly edited, by its fingerprint.

A fingerprint is a SimHash (Charikar 2002) of an image's gradients: the signs of 512 fixed pseudo-random
projections. The fraction of bits in which two differ estimates the angle between the gradients.
Saved searches store fingerprints, so a change to their computation needs a new saved-search format.
"""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cache
from io import BytesIO
from itertools import product, takewhile
from operator import eq

import numpy as np
from PIL import Image

from cbirfw.core.arrays import Array
from cbirfw.errors import InputError
from cbirfw.images import ImageDocument, ImagePage, transcode_ppm_to_png
from cbirfw.images.tiling import render_thumbnail
from cbirfw.index.storage.listing import Listing
from cbirfw.index.storage.snapshot import Snapshot
from cbirfw.index.storage.thumbnails import THUMBNAIL_SIZE, read_thumbnail
from cbirfw.methods import View
from cbirfw.parallel.workers import get_thread_pool
from cbirfw.search.alignment import ViewReader
from cbirfw.search.marks import FINGERPRINT_BITS, ExampleImage, Fingerprint, ImageId, format_key
from cbirfw.search.state import SearchState

_LUMA_SIDE, _CHROMA_SIDE = 96, 16  # JPEG keeps little of the fine detail of chroma.
_SATURATION = 12  # In levels per pixel. Stronger edges count no more, so that a letterhead does not dominate.
_LEVEL_WEIGHT = 0.02  # Of the pixel values themselves, which distinguish images that have no gradients.
_NOISE_QUALITY = 30
_EDIT_TOLERANCE_BITS, _MAX_TOLERANCE_BITS = 20, 160  # Unrelated images differ in about 256.
# Without a fingerprint, the squared distance between the old and the new vectors must be under both of
# these fractions: of the distance to the nearest other image of the sample, and of the median distance.
_NEAREST_FRACTION, _MEDIAN_FRACTION = 0.1, 0.02

type _Identity = tuple[str, int, str]
"""(path, page number, content key), as in `ImageId.identity`."""


def compute_fingerprint(image: Image.Image) -> int:
    """Return the FINGERPRINT_BITS-bit perceptual hash of an RGB image."""
    resized = image.resize((_LUMA_SIDE, _LUMA_SIDE), Image.Resampling.BILINEAR)
    luma, *chroma = resized.convert("YCbCr").split()
    parts = [_LEVEL_WEIGHT * (np.asarray(resized) / 127.5 - 1)]
    for channel in luma, *(channel.reduce(_LUMA_SIDE // _CHROMA_SIDE) for channel in chroma):
        parts += [np.tanh(np.diff(np.asarray(channel, float), axis=axis) / _SATURATION) for axis in (0, 1)]
    values = np.concatenate(parts, axis=None)
    # After random sign flips, each Fourier coefficient is a pair of dense random projections.
    coefficients = np.fft.rfft(values * _generate_signs(values.size))[1 : FINGERPRINT_BITS // 2 + 1]
    return int.from_bytes(np.packbits([coefficients.real > 0, coefficients.imag > 0]).tobytes())


def matches_fingerprint(image: Image.Image, fingerprint: int) -> bool:
    """Return whether `image` is an edit of the image that `fingerprint` was computed from.

    The tolerance grows with the number of bits that strong JPEG compression of `image` flips: many for a
    small or dark photo, and few for a document, whose near-duplicates are much closer.
    """
    image.save(compressed := BytesIO(), "JPEG", quality=_NOISE_QUALITY)
    image_hash = compute_fingerprint(image)
    noise_bits = (image_hash ^ compute_fingerprint(Image.open(compressed))).bit_count()
    return (image_hash ^ fingerprint).bit_count() <= min(
        _EDIT_TOLERANCE_BITS + noise_bits, _MAX_TOLERANCE_BITS
    )


@cache
def _generate_signs(count: int) -> Array:
    """Use SHAKE, whose output is standardised; NumPy's generators may change between releases."""
    return np.where(np.frombuffer(hashlib.shake_128(b"cbirfw").digest(count), np.int8) < 0, -1, 1)


class EditDetector:
    """Decides whether a row of a snapshot is an edited version of a referenced image."""

    def __init__(self, snapshot: Snapshot, views: Iterable[View]) -> None:
        self._snapshot = snapshot
        self._readers = [ViewReader(snapshot, snapshot.get_view(view)) for view in views if view.descriptors]
        self._fingerprints: dict[int, Fingerprint | None] = {}
        self._cached_comparisons: dict[tuple[str, int], bool] = {}

    def compute_fingerprints(self, rows: list[int]) -> list[Fingerprint]:
        """Return the fingerprints of those `rows` whose pixels are available."""
        new_rows = [row for row in rows if row not in self._fingerprints]
        self._fingerprints.update(
            zip(new_rows, get_thread_pool().map(self._compute_row_fingerprint, new_rows), strict=True)
        )
        return list(filter(None, map(self._fingerprints.get, rows)))

    def is_edit(self, image: ImageId, fingerprint: Fingerprint | None, row: int) -> bool:
        """Return whether `row` is an edit of `image`, whose content key is no longer in the listing."""
        if (image.key, row) not in self._cached_comparisons:
            self._cached_comparisons[image.key, row] = self._compare_images(image, fingerprint, row)
        return self._cached_comparisons[image.key, row]

    def _compare_images(self, image: ImageId, fingerprint: Fingerprint | None, row: int) -> bool:
        """Compare by `fingerprint`, else by `image`'s copy of its pixels, else by stored vectors."""
        value = int(fingerprint.value, 16) if fingerprint else None
        if value is None and isinstance(image, ExampleImage) and image.pixels:
            page = ImagePage(ImageDocument(image.pixels), 1, repr(image.path))
            value = compute_fingerprint(_create_thumbnail(page))
        if value is not None and (thumbnail := self._load_thumbnail(row)):
            if matches_fingerprint(thumbnail, value):
                return True
            # A crop changes the fingerprint, so the vectors decide for an image that has become smaller.
            if not fingerprint or self._count_pixels(row) >= fingerprint.pixel_count:
                return False
        return any(_matches_orphaned_vectors(reader, int(image.key, 16), row) for reader in self._readers)

    def _compute_row_fingerprint(self, row: int) -> Fingerprint | None:
        if not (thumbnail := self._load_thumbnail(row)):
            return None
        key, value = format_key(self._snapshot.listing.keys[row]), compute_fingerprint(thumbnail)
        return Fingerprint(key=key, value=f"{value:x}", pixel_count=self._count_pixels(row))

    def _count_pixels(self, row: int) -> int:
        info = self._snapshot.get_info(row)
        return info.width * info.height

    def _load_thumbnail(self, row: int) -> Image.Image | None:
        """Return None if the row's file is unreadable, or has been replaced by another image."""
        snapshot = self._snapshot
        with suppress(InputError):
            if jpeg := read_thumbnail(snapshot.index_directory, int(snapshot.listing.keys[row])):
                return ImageDocument(jpeg).decode_preview(THUMBNAIL_SIZE)
            page = snapshot.open_page(row, data := snapshot.read_file(row))
            if snapshot.is_unchanged(row, data) or any(
                _are_near(reader, reader.stored_view.encode_page(page), row)
                for reader in self._readers
                if reader.stored_view.view.is_computed_from_pixels
            ):
                return _create_thumbnail(page)
        return None


def _create_thumbnail(page: ImagePage) -> Image.Image:
    """Return the pixels that the thumbnail cache would hold for `page`."""
    return Image.open(BytesIO(render_thumbnail(page, THUMBNAIL_SIZE)))


def _matches_orphaned_vectors(reader: ViewReader, key: int, row: int) -> bool:
    """Return whether the tables still hold vectors for `key`, and these are near the vectors of `row`."""
    vectors = reader.snapshot.load_orphaned_vectors(reader.stored_view, key)
    return vectors is not None and _are_near(reader, vectors, row)


def _are_near(reader: ViewReader, vectors: Array, row: int) -> bool:
    """Return whether (regions, dims) `vectors` are much nearer to `row` than to any other sampled image."""

    def compute_distances(others: Array) -> Array:
        return np.asarray(np.square(others - vectors).sum(axis=(1, 2)))

    keys = reader.snapshot.listing.keys
    distances = compute_distances(reader.get_sample_vectors()[keys[reader.sample_rows] != keys[row]])
    limit = 0
    if distances.size:
        limit = min(_NEAREST_FRACTION * distances.min(), _MEDIAN_FRACTION * np.median(distances))
    return bool(compute_distances(reader.take_rows(np.array([row])))[0] <= limit)


class RowResolver:
    """Maps image references to the rows of a listing, and caches the results."""

    def __init__(self, listing: Listing) -> None:
        self._listing = listing
        self._rows_by_identity: dict[_Identity, int | None] = {}
        self._rows_by_key: dict[str, int | None] = {}

    def find_row(self, image: ImageId) -> int | None:
        """Return the row with the path and content key of `image`, or None. See also `resolve_state`."""
        if (identity := image.identity) not in self._rows_by_identity:
            row = self._find_row_by_path(identity)
            is_same = row is not None and image.has_key(self._listing.keys[row])
            self._rows_by_identity[identity] = row if is_same else None
        return self._rows_by_identity[identity]

    def find_rows(self, images: Iterable[ImageId]) -> list[int]:
        """Return the rows of `images`, omitting unindexed ones."""
        return [row for row in map(self.find_row, images) if row is not None]

    def cache_row[Reference: ImageId](self, image: Reference, row: int) -> Reference:
        """Cache `row` for an `image` that was created from it, and return `image`."""
        self._rows_by_identity[image.identity] = row
        return image

    def find_row_by_content(self, image: ImageId) -> int | None:
        """Return the row of `image`, else any row with its content key, else None."""
        if (row := self.find_row(image)) is not None or not image.key:
            return row
        if image.key not in self._rows_by_key:
            rows = np.flatnonzero(self._listing.keys == int(image.key, 16))
            self._rows_by_key[image.key] = next(map(int, rows), None)
        return self._rows_by_key[image.key]

    def resolve_state(self, state: SearchState, edit_detector: EditDetector) -> SearchState:
        """Return `state` with each image's current path and key. Unresolved references are unchanged."""
        fingerprints = {fingerprint.key: fingerprint for fingerprint in state.fingerprints}

        def is_edit(image: ImageId, row: int) -> bool:
            return edit_detector.is_edit(image, fingerprints.get(image.key), row)

        changes: dict[str, object] = {}
        field_groups: dict[tuple[str, ...], Sequence[ImageId]] = {
            ("images",): [image for image in state.images if not image.outside],
            ("marks", "learnt"): state.marks + state.learnt,
        }
        for names, images in field_groups.items():
            if moves := self._find_moves(images, is_edit):
                changes |= {name: self._apply_moves(getattr(state, name), moves) for name in names}
        hits = [hit for page in state.pages for hit in page.hits]
        if moves := self._find_moves([*hits, *state.returned, *state.seen], is_edit):
            changes |= {name: self._apply_moves(getattr(state, name), moves) for name in ("seen", "returned")}
            changes["pages"] = tuple(
                page.copy_with(hits=self._apply_moves(page.hits, moves)) for page in state.pages
            )
        return state.copy_with(**changes) if changes else state

    def _apply_moves[Reference: ImageId](
        self, images: Sequence[Reference], moves: dict[_Identity, int]
    ) -> tuple[Reference, ...]:
        return tuple(
            image.copy_with(**dict(ImageId.from_row(self._listing, moves[image.identity])))
            if image.identity in moves
            else image
            for image in images
        )

    def _find_moves(
        self, images: Sequence[ImageId], is_edit: Callable[[ImageId, int], bool]
    ) -> dict[_Identity, int]:
        """Return a distinct row for each outdated reference: by content key, else by an edit at its path."""
        unresolved_by_key: dict[int, list[_Identity]] = defaultdict(list)
        moves: dict[_Identity, int] = {}
        for identity, row in {image.identity: self.find_row(image) for image in images}.items():
            if row is None and identity[2]:
                unresolved_by_key[int(identity[2], 16)].append(identity)
            elif row is not None and not identity[2]:  # A reference without a key gets that of its row.
                moves[identity] = row
        if not unresolved_by_key:
            return moves
        listing, rows_by_key, assigned_rows = self._listing, defaultdict(list), set(self.find_rows(images))
        for row in np.flatnonzero(np.isin(listing.keys, list(unresolved_by_key))).tolist():
            rows_by_key[int(listing.keys[row])].append(row)

        def assign_row(identity: _Identity, row: int) -> None:
            if identity not in moves and row not in assigned_rows:
                moves[identity] = row
                assigned_rows.add(row)

        for key, rows in rows_by_key.items():
            pairs = list(product(unresolved_by_key[key], rows))
            pairs.sort(key=lambda pair: _compute_path_distance(pair[0][0], listing.get_path(pair[1])))
            for identity, row in pairs:
                assign_row(identity, row)
        for image in images:
            if self.find_row(image) is None and image.identity not in moves:
                row_at_path = self._find_row_by_path(image.identity)
                if row_at_path is not None and is_edit(image, row_at_path):
                    assign_row(image.identity, row_at_path)
        return moves

    def _find_row_by_path(self, identity: _Identity) -> int | None:
        path, page, _ = identity
        return next(iter(self._listing.find_file_rows(path)[page - 1 : page]), None)


def _compute_path_distance(old_path: str, new_path: str) -> tuple[int, int]:
    """Return a sort key for identical files: a move keeps a path's suffix, and a rename keeps its prefix."""
    suffix_length = _count_common_prefix(old_path.split("/")[::-1], new_path.split("/")[::-1])
    return -suffix_length, -_count_common_prefix(old_path, new_path)


def _count_common_prefix(first: Sequence[str], second: Sequence[str]) -> int:
    return sum(takewhile(bool, map(eq, first, second, strict=False)))


class ExampleLoader:
    """Loads the pixels and vectors of query images and marked images, with fallbacks for deleted files."""

    def __init__(self, snapshot: Snapshot, resolver: RowResolver) -> None:
        self._snapshot, self._resolver = snapshot, resolver
        self._preloaded_files: dict[int, bytes] = {}
        self._cached_page: tuple[ExampleImage, ImagePage | None] | None = None

    def preload_files(self, images: tuple[ExampleImage, ...]) -> None:
        """Read the files of `images` now, so that a search can embed them after they are deleted."""
        for row in self._resolver.find_rows(image for image in images if not image.pixels):
            with suppress(InputError):
                self._preloaded_files[row] = self._preloaded_files.get(row) or self._snapshot.read_file(row)

    def find_row(self, image: ExampleImage) -> int | None:
        """Return a row with the content key of `image`, or None."""
        return self._resolver.find_row_by_content(image)

    def load_page(self, image: ExampleImage) -> ImagePage | None:
        """Return the unchanged file, else the embedded pixels, else the cached thumbnail, else None."""
        if not self._cached_page or self._cached_page[0] != image:  # Views share one decoding.
            self._cached_page = image, self._open_page(image)
        return self._cached_page[1]

    def _open_page(self, image: ExampleImage) -> ImagePage | None:
        if (row := self._resolver.find_row_by_content(image)) is not None:
            with suppress(InputError):
                data = self._preloaded_files.get(row) or self._snapshot.read_file(row)
                if self._snapshot.is_unchanged(row, data):
                    return self._snapshot.open_page(row, data)
        directory = self._snapshot.index_directory
        fallback = image.pixels or (image.key and read_thumbnail(directory, int(image.key, 16)))
        return ImagePage(ImageDocument(fallback), 1, repr(image.path)) if fallback else None

    def load_vectors(self, image: ExampleImage, reader: ViewReader) -> Array | None:
        """Return (regions, dims) vectors from the view, else the feature tables, else the pixels; or None."""
        if (row := self.find_row(image)) is not None:
            return np.asarray(reader.take_rows(np.array([row]))[0])
        if image.key and not image.outside:
            vectors = self._snapshot.load_orphaned_vectors(reader.stored_view, int(image.key, 16))
            if vectors is not None:
                return vectors
        page = self.load_page(image)
        return reader.stored_view.encode_page(page) if page else None

    def attach_pixels[Example: ExampleImage](self, image: Example, max_side: int) -> Example:
        """Return `image` with compressed `pixels`. Those loaded from a file are limited to `max_side`."""
        if image.pixels:
            pixels: bytes | None = transcode_ppm_to_png(image.pixels)
        else:
            pixels = page.to_jpeg(max_side) if (page := self.load_page(image)) else None
        return image if pixels is image.pixels else image.copy_with(pixels=pixels)
