"""The location of an index, and the check that an index belongs to an image directory."""

from contextlib import suppress
from pathlib import Path

from cbirfw.core.paths import (
    PathLike,
    get_data_directory,
    is_missing_or_empty,
    is_same_path,
    make_directory_key,
    resolve_path,
)
from cbirfw.errors import InputError, StoreError
from cbirfw.images import open_image_stream
from cbirfw.index.storage.arrays import open_array_store
from cbirfw.index.storage.catalog import Catalog
from cbirfw.index.storage.listing import Listing, hash_file

PAIR_CACHE_FILE_NAME = "duplicates.sqlite"
"""The file in an index directory that caches the results of duplicate detection."""
_SAMPLE_FILE_COUNT = 9


def resolve_directories(image_directory: PathLike, index_directory: PathLike | None) -> tuple[Path, Path]:
    """Return both directories as absolute paths. `index_directory` None selects the default."""
    if any(isinstance(name, str) and not name for name in (image_directory, index_directory)):
        raise InputError(f"the name of the {'index' if image_directory else 'image directory'} is empty")
    image_directory = resolve_path(image_directory)
    if index_directory is None:
        return image_directory, get_default_index_directory(image_directory)
    return image_directory, resolve_path(index_directory)


def get_default_index_directory(image_directory: Path) -> Path:
    return resolve_path(get_index_root() / make_directory_key(image_directory))


def get_index_root() -> Path:
    """Return the parent of all default index directories."""
    return resolve_path(get_data_directory() / "indexes")


def get_image_directory(catalog: Catalog) -> Path | None:
    """Return the image directory of the last update, or None if that release did not record it."""
    return Path(name) if (name := catalog.get_value("folder")) else None


def set_image_directory(catalog: Catalog, image_directory: Path) -> None:
    catalog.set_value("folder", str(image_directory))


class FileSample:
    """The paths and content hashes of a few indexed files, which identify the image directory."""

    def __init__(self, catalog: Catalog, index_directory: Path) -> None:
        self.hashes_by_path: dict[str, int] = {}
        manifest = catalog.get_manifest()
        with suppress(StoreError):  # If the listing is corrupt, no directory matches.
            listing = Listing(open_array_store(index_directory), manifest.listing if manifest else None)
            for row in listing.sample_rows[:_SAMPLE_FILE_COUNT].tolist():
                content_hash = int(listing.keys[row]) - int(listing.page_numbers[row]) + 1
                self.hashes_by_path[listing.get_path(row)] = content_hash

    def matches_directory(self, image_directory: Path, min_fraction: float = 0.5) -> bool:
        """Return whether `image_directory` holds `min_fraction` of the files, with equal paths and hashes."""
        match_count = 0
        for path, content_hash in self.hashes_by_path.items():
            with suppress(OSError), open_image_stream(image_directory / path) as file:
                match_count += hash_file(file) == content_hash
            if match_count >= min_fraction * len(self.hashes_by_path):
                return True
        return False


def check_ownership(catalog: Catalog, image_directory: Path, index_directory: Path) -> None:
    """Raise InputError if the index belongs to another directory, unless its files have moved here."""
    owner = get_image_directory(catalog)
    if owner and is_same_path(owner, image_directory):
        return
    if not owner and index_directory == get_default_index_directory(image_directory):
        return
    if not ((manifest := catalog.get_manifest()) and manifest.listing):
        return
    sample = FileSample(catalog, index_directory)
    if owner:
        # While the old directory still holds the files, only a complete copy counts as a move.
        is_moved = sample.matches_directory(image_directory, 1 if sample.matches_directory(owner) else 0.5)
    else:
        is_unverifiable = not sample.hashes_by_path or is_missing_or_empty(image_directory)
        is_moved = is_unverifiable or sample.matches_directory(image_directory)
    if not is_moved:
        raise InputError(
            f"the index in {index_directory} belongs to {owner or 'another directory'}, whose images are "
            f"not in {image_directory}; use another index, or reassign this one with "
            "`cbirfw indexes relink INDEX DIRECTORY --force`"
        )
