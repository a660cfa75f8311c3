"""A snapshot: read access to one state of an index, unaffected by concurrent updates."""

import operator
import os
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from cbirfw.core.arrays import Array
from cbirfw.core.boxes import FULL_BOX, Box
from cbirfw.core.paths import PathLike, iter_relative_paths
from cbirfw.core.validation import check_unambiguous, is_explicit_path
from cbirfw.errors import ImageError, InputError, StoreError
from cbirfw.images import ImageDocument, ImagePage, read_image_bytes, read_image_metadata
from cbirfw.images.tiling import is_long_image, render_thumbnail
from cbirfw.index.storage.arrays import open_array_store
from cbirfw.index.storage.catalog import open_catalog, read_manifest
from cbirfw.index.storage.listing import Listing, hash_bytes
from cbirfw.index.storage.manifest import Manifest
from cbirfw.index.storage.metadata import Info, MetadataColumns
from cbirfw.index.storage.tables import FeatureTable, restore_extractors
from cbirfw.index.storage.thumbnails import THUMBNAIL_SIZE, read_thumbnail, write_thumbnail
from cbirfw.index.storage.views import StoredView, has_current_transforms
from cbirfw.methods import View


class Snapshot:
    """The listing, metadata and views of one manifest. Its arrays stay mapped, even if they are deleted."""

    def __init__(self, image_directory: Path, index_directory: Path, manifest: Manifest) -> None:
        """If an update has already deleted arrays of `manifest`, the latest manifest is used instead."""
        self._store = open_array_store(index_directory)
        while not self._store.pin_arrays(manifest.list_array_names()):
            if (latest := read_manifest(index_directory)) is None or latest == manifest:
                break
            manifest = latest
        self.image_directory, self.index_directory, self.manifest = image_directory, index_directory, manifest
        self.listing = Listing(self._store, manifest.listing)
        self._view_cache: list[tuple[View, StoredView | None]] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return Snapshot, (self.image_directory, self.index_directory, self.manifest)

    def require_images(self) -> None:
        """Raise StoreError if the index is unfinished or empty."""
        if not self.manifest.listing:
            raise StoreError(
                f"the index of {self.image_directory} is not finished; `cbirfw index DIRECTORY` resumes it"
            )
        if not len(self.listing):
            raise StoreError(f"the index of {self.image_directory} holds no images")

    def find_view(self, view: View) -> StoredView | None:
        """Return the stored `view`; None if it is absent, or was derived from another listing or code."""
        for compare in operator.is_, operator.eq:  # Equality compares every part, which is slow.
            for cached_view, stored_view in self._view_cache:
                if compare(cached_view, view):
                    return stored_view
        record, listing, stored_view = self.manifest.views.get(str(view)), self.manifest.listing, None
        if record and listing and (record.identity, record.listing) == (view.get_identity(), listing.keys):
            extractors = restore_extractors(self._store, view.extractors, record.tables)
            if extractors and has_current_transforms(self._store, view, record):
                stored_view = StoredView(self._store, view, record, extractors)
        self._view_cache.append((view, stored_view))
        return stored_view

    def get_view(self, view: View) -> StoredView:
        """Return the result of `find_view`, or raise InputError if that is None."""
        if stored_view := self.find_view(view):
            return stored_view
        if str(view) not in self.manifest.views:
            raise InputError(f"this index has no view {view}; Index.resume adds the views of a saved search")
        raise InputError(
            f"view {view} is not deterministic: its probe features differ from the stored ones; "
            "check its parts with cbirfw.testing"
        )

    def has_views(self, views: Iterable[View]) -> bool:
        return all(self.find_view(view) for view in views)

    def load_orphaned_vectors(self, stored_view: StoredView, key: int) -> Array | None:
        """Return the (regions, dims) vectors of a `key` that is no longer listed; None if it was pruned."""
        keys, tables = np.array([key]), stored_view.record.tables
        # A concurrent prune can delete the shards.
        with suppress(StoreError), open_catalog(self.index_directory) as catalog:
            readers = [FeatureTable(catalog, self._store, table).open_reader() for table in tables]
            if all(reader.has_keys(keys)[0] for reader in readers):
                features = [reader.read_features(keys) for reader in readers]
                return np.asarray(stored_view.transform_features(features)[0])
        return None

    @cached_property
    def metadata(self) -> MetadataColumns:
        if not self.manifest.facts:
            raise InputError("this index has no dates or cameras yet; `cbirfw index DIRECTORY` adds them")
        return MetadataColumns(self._store, self.manifest.facts)

    def get_info(self, row: int) -> Info:
        """Return the metadata of `row`. If an earlier release's index has none, it is read from the file."""
        if self.manifest.facts:
            return self.metadata.get_info(row)
        path = self.image_directory / self.listing.get_path(row)
        with suppress(OSError, ImageError):
            metadata = read_image_metadata(path, int(self.listing.page_numbers[row]))
            return Info(*metadata, path.stat().st_size, None)
        return Info(None, "", 0, 0, 0, None)

    def find_file_rows(self, path: PathLike) -> range:
        """Return the rows of `path` (absolute, or relative to the working directory); empty if unlisted."""
        matches = map(self.listing.find_file_rows, iter_relative_paths(self.image_directory, path))
        return next(filter(None, matches), range(0))

    def get_rows(self, path: PathLike) -> range:
        """Return the rows of `path`, tried relative to the image directory and then by `find_file_rows`."""
        if not isinstance(path, str | os.PathLike) or "\0" in os.fspath(path):
            raise InputError(f"an image of the collection must be a hit or a path, not {path!r}")
        if rows := self.listing.find_file_rows(Path(path).as_posix()) or self.find_file_rows(path):
            return rows
        raise InputError(f"{os.fspath(path)!r} is not in the index of {self.image_directory}")

    def resolve_rows(self, path: PathLike) -> range:
        """Like `get_rows`, but "./name" prefers the working directory, and an ambiguous path is an error."""
        rows = self.get_rows(path)
        if is_explicit_path(path):
            return self.get_rows(os.path.abspath(path)) if os.path.isfile(path) else rows
        if self.listing.find_file_rows(Path(path).as_posix()):
            check_unambiguous(path, self.image_directory)
        return rows

    def read_file(self, row: int) -> bytes:
        """Return the current content of the file of `row`, which may have changed since it was indexed."""
        try:
            return read_image_bytes(os.path.join(self.image_directory, path := self.listing.get_path(row)))
        except OSError as error:
            raise InputError(f"cannot read {path!r} in {self.image_directory}: {error.strerror}") from None

    def is_unchanged(self, row: int, data: bytes) -> bool:
        """Return whether `data` is the file content from which `row` was indexed."""
        return bool(hash_bytes(data) + int(self.listing.page_numbers[row]) - 1 == self.listing.keys[row])

    def open_page(self, row: int, data: bytes | None = None) -> ImagePage:
        """Return the image of `row`. `data` is the content of its file, if that has been read already."""
        document = ImageDocument(self.read_file(row) if data is None else data)
        return ImagePage(document, int(self.listing.page_numbers[row]), repr(self.listing.get_path(row)))

    def get_thumbnail(self, row: int, box: Box = FULL_BOX) -> bytes:
        """Return a JPEG thumbnail of `row`. For a very long image, it shows the part at `box`."""
        if box != FULL_BOX and is_long_image(*self.get_info(row)[2:4]):
            return render_thumbnail(self.open_page(row), THUMBNAIL_SIZE, box)
        key = int(self.listing.keys[row])
        if not (jpeg := read_thumbnail(self.index_directory, key)):
            jpeg = render_thumbnail(self.open_page(row, data := self.read_file(row)), THUMBNAIL_SIZE)
            if self.is_unchanged(row, data):
                write_thumbnail(self.index_directory, key, jpeg, self.image_directory)
        return jpeg
