"""Writing the metadata columns of a listing. Metadata that extraction did not record is read here."""

import os
from collections.abc import Sequence
from datetime import datetime
from functools import partial
from itertools import groupby
from pathlib import Path

import numpy as np

from cbirfw.core.output import ProgressCallback
from cbirfw.errors import ImageError
from cbirfw.images import ImageDocument, ImageMetadata
from cbirfw.index.storage.arrays import ArrayStore
from cbirfw.index.storage.catalog import Catalog
from cbirfw.index.storage.listing import Listing, find_indices
from cbirfw.index.storage.manifest import MetadataRecord
from cbirfw.index.storage.metadata import MetadataColumns, MetadataRow, make_metadata_row, to_timestamp
from cbirfw.index.update.discovery import DirectoryWalk
from cbirfw.parallel.workers import get_thread_pool

_PAGES_PER_CHUNK = 256
type _PageToRead = tuple[int, bytes, int, int]
"""The key, path, page number and file size of a page."""


def write_metadata_columns(
    catalog: Catalog,
    store: ArrayStore,
    image_directory: Path,
    walk: DirectoryWalk,
    previous_listing: Listing,
    previous_columns: MetadataColumns | None,
    listing: Listing,
    progress: ProgressCallback,
) -> MetadataRecord:
    """Write the columns of `listing`. `previous_columns`, which belong to `previous_listing`, are reused."""

    def get_path(row: int) -> bytes:
        return os.fsencode(listing.get_path(row))

    previous_rows = find_indices(previous_listing.keys, listing.keys)
    reusable_rows = previous_rows if previous_columns else np.full(len(listing), -1)
    (new_rows,) = (reusable_rows < 0).nonzero()
    keys, first_indices = np.unique(listing.keys[new_rows], return_index=True)
    rows = new_rows[first_indices]
    pages = [
        (int(listing.keys[row]), get_path(row), int(listing.page_numbers[row]), walk.files[get_path(row)][0])
        for row in np.sort(rows[find_indices(catalog.find_keys_with_metadata(keys), keys) < 0]).tolist()
    ]
    _read_headers(catalog, os.fsencode(image_directory), pages, progress)
    # Older indexes lack the time at which an image was added. The file's ctime is the best estimate.
    lacks_time = find_indices(catalog.find_keys_without_added_time(keys), keys) >= 0
    was_listed, now = lacks_time & (previous_rows[rows] >= 0), to_timestamp(datetime.now())
    ctimes = (datetime.fromtimestamp(walk.files[get_path(row)][2]) for row in rows[was_listed].tolist())
    catalog.set_added_times(zip(map(to_timestamp, ctimes), keys[was_listed].tolist(), strict=True))
    catalog.set_added_times((now, key) for key in keys[lacks_time & ~was_listed].tolist())
    return MetadataColumns.write(
        store, listing.keys, catalog.iter_metadata(keys), previous_columns, reusable_rows
    )


def _read_headers(
    catalog: Catalog, image_directory: bytes, pages: Sequence[_PageToRead], progress: ProgressCallback
) -> None:
    chunks = [pages[start : start + _PAGES_PER_CHUNK] for start in range(0, len(pages), _PAGES_PER_CHUNK)]
    for chunk_count, metadata_rows in enumerate(
        get_thread_pool().map(partial(_read_metadata_rows, image_directory), chunks), 1
    ):
        catalog.add_metadata(metadata_rows)
        if chunk_count % 16 == 0 or chunk_count == len(chunks):
            catalog.commit()
        progress("Reading dates", min(chunk_count * _PAGES_PER_CHUNK, len(pages)), len(pages))


def _read_metadata_rows(image_directory: bytes, pages: Sequence[_PageToRead]) -> list[MetadataRow]:
    metadata_rows = []
    for path, group in groupby(pages, key=lambda page: page[1]):  # Open each file once for all of its pages.
        file_pages = list(group)
        try:
            with open(image_directory + b"/" + path, "rb") as file:
                document = ImageDocument(file)
                metadata_rows += [
                    make_metadata_row(key, document.read_metadata(page), size)
                    for key, _, page, size in file_pages
                ]
        except ImageError:
            metadata_rows += [
                make_metadata_row(key, ImageMetadata(None, "", 0, 0), size) for key, _, _, size in file_pages
            ]
        except OSError, MemoryError:
            pass  # The next update retries the file.
    return metadata_rows
