"""The indexes in the user's data directory: listing, finding, relinking and deleting them."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from cbirfw.core.paths import (
    CACHE_MARKER_FILE,
    PathLike,
    compile_exclusions,
    get_directory_size,
    get_evaluation_cache_root,
    get_index_pointer_root,
    is_missing_or_empty,
    make_directory_key,
    resolve_path,
)
from cbirfw.errors import InputError, StoreError
from cbirfw.images import has_image_signature
from cbirfw.index.storage.arrays import open_array_store
from cbirfw.index.storage.catalog import (
    BACKUP_FILE_NAME,
    CATALOG_FILE_NAME,
    open_catalog,
    read_catalog_value,
    read_manifest,
)
from cbirfw.index.storage.listing import Listing
from cbirfw.index.storage.location import (
    PAIR_CACHE_FILE_NAME,
    FileSample,
    get_default_index_directory,
    get_image_directory,
    get_index_root,
    resolve_directories,
    set_image_directory,
)
from cbirfw.index.storage.thumbnails import delete_all_thumbnails
from cbirfw.index.update.discovery import DirectoryWalk
from cbirfw.index.update.writer import LOCK_FILE_NAMES, lock_index, open_for_writing


class IndexSummary(NamedTuple):
    """The location, size and status of an index.

    >>> sum(summary.bytes for summary in list_indexes())
    """

    folder: Path | None
    """The image directory. None if the index is corrupt, or its release did not record the directory."""
    path: Path
    """The index directory."""
    images: int
    """The number of indexed images. Each page of a file counts as one."""
    bytes: int
    """The size of the index on disk."""
    problem: str | None
    """The reason why the index is unusable, or None."""


def list_indexes() -> list[IndexSummary]:
    """Return the indexes in the user's data directory. An index with an explicit `path` is not listed.

    >>> [summary.folder for summary in list_indexes() if summary.problem]
    """
    return list(map(_summarize_index, _list_index_directories()))


def _summarize_index(index_directory: Path) -> IndexSummary:
    image_directory, image_count, problem = None, 0, None
    try:
        with open_catalog(index_directory) as catalog:
            image_directory, manifest = get_image_directory(catalog), catalog.get_manifest()
        image_count = len(Listing(open_array_store(index_directory), manifest.listing if manifest else None))
        if image_directory and is_missing_or_empty(image_directory):
            problem = "its image directory is missing or empty"
        elif not (manifest and manifest.listing):
            problem = "it is not finished"
    except StoreError as error:
        problem = str(error)
    size = get_directory_size(index_directory)
    return IndexSummary(image_directory, index_directory, image_count, size, problem)


def indexed_folder(folder: PathLike, path: PathLike | None = None) -> Path:
    """Return `folder` if it has an index, else its nearest ancestor that has one, else `folder`.

    Args:
        folder: an image directory, or a subdirectory of one.
        path: if given, only the index in this directory is considered.

    >>> Index.open(indexed_folder("photos/bus"))
    """
    image_directory, index_directory = resolve_directories(folder, path)
    if path is None and not _is_index(index_directory):
        return next(filter(_has_unrestricted_index, image_directory.parents), image_directory)
    if path is not None and _is_index(index_directory):
        with open_catalog(index_directory) as catalog:
            if (owner := get_image_directory(catalog)) and image_directory.is_relative_to(owner):
                return owner
    return image_directory


def find_moved_index(folder: PathLike) -> IndexSummary | None:
    """Return an index whose images have moved from their recorded directory to `folder`, or None.

    Args:
        folder: an image directory. If it has its own index, the result is None.

    >>> if moved := find_moved_index("archive"):
    ...     relink_index(moved.path, "archive")
    """
    image_directory, default_directory = resolve_directories(folder, None)
    for index_directory in () if _is_index(default_directory) else _list_index_directories():
        with suppress(StoreError), open_catalog(index_directory) as catalog:
            owner, sample = get_image_directory(catalog), FileSample(catalog, index_directory)
            if sample.matches_directory(image_directory) and not (owner and sample.matches_directory(owner)):
                break
    else:
        return None
    return _summarize_index(index_directory)


def relink_index(old: PathLike, new: PathLike, *, force: bool = False) -> Path:
    """Reassign an index to its moved image directory, without recomputing features.

    Args:
        old: the previous image directory, or the index directory.
        new: the current image directory.
        force: relink even if most of the images are not at their indexed paths in `new`.

    Returns:
        The index directory. A default index directory is renamed to the default of `new`.

    >>> relink_index("photos", "archive/photos")
    """
    index_directory = _find_index_directory(old)
    image_directory, default_directory = resolve_directories(new, None)
    target = default_directory if index_directory.parent == get_index_root() else index_directory
    if not image_directory.is_dir():
        raise InputError(f"{image_directory} is not a directory")
    target_exists = target != index_directory and _is_index(target)
    if target_exists and (manifest := read_manifest(target)) and manifest.listing:
        raise InputError(
            f"{image_directory} already has an index; delete it with `cbirfw indexes delete DIRECTORY`"
        )
    with open_for_writing(image_directory, index_directory) as (catalog, _):
        if not (force or FileSample(catalog, index_directory).matches_directory(image_directory)):
            raise InputError(f"{image_directory} does not contain the indexed images; --force relinks anyway")
        set_image_directory(catalog, image_directory)
        catalog.commit()
    if target_exists:  # An interrupted first update left it unfinished.
        delete_index(target)
    try:
        return index_directory.rename(target)
    except OSError as error:
        raise StoreError(f"cannot move the index to {target}: {error.strerror}") from None


def delete_index(index: PathLike) -> Path:
    """Delete an index, and return its index directory. Only files that cbirfw wrote are deleted.

    Args:
        index: the image directory or the index directory.

    >>> delete_index("photos")
    """
    store = open_array_store(directory := _find_index_directory(index))
    with lock_index(directory):
        delete_all_thumbnails(directory)
        if store.directory.is_dir():
            store.collect_garbage((), grace=0)
        # The catalog is deleted last, so that an interrupted deletion can be repeated.
        catalog_files = [CATALOG_FILE_NAME + suffix for suffix in (".new", "-journal", "")]
        for name in CACHE_MARKER_FILE, PAIR_CACHE_FILE_NAME, BACKUP_FILE_NAME, *catalog_files:
            (directory / name).unlink(missing_ok=True)
    for name in LOCK_FILE_NAMES:
        (directory / name).unlink(missing_ok=True)
    for pointer_directory in get_index_pointer_root().glob("*/"):
        with suppress(OSError):
            (pointer_directory / make_directory_key(directory)).unlink()
            pointer_directory.rmdir()
    for path in (*directory.glob("thumbnails/??"), directory / "thumbnails", store.directory, directory):
        with suppress(OSError):  # A directory that holds other files is kept.
            path.rmdir()
    return directory


def delete_evaluation_caches(image_directory: Path, patterns: Sequence[str], index_directory: Path) -> None:
    """Delete each evaluation cache that may hold data of a file that `patterns` exclude in `image_directory`.

    `index_directory` is the index whose lock the caller holds. It is never deleted.
    """
    for catalog_file in get_evaluation_cache_root().glob(f"*/{CATALOG_FILE_NAME}"):
        cache_directory = resolve_path(catalog_file.parent)
        if cache_directory == index_directory:
            continue
        if _may_hold_excluded_files(cache_directory, image_directory, patterns):
            delete_index(cache_directory)


def _may_hold_excluded_files(cache_directory: Path, image_directory: Path, patterns: Sequence[str]) -> bool:
    """A missing or removed file counts as excluded, since it may have moved into an excluded directory."""
    try:
        with open_catalog(cache_directory) as catalog:
            root, has_removed_files = get_image_directory(catalog), bool(catalog.get_mapping("gone"))
            names = {os.fsdecode(path) for path, *_ in catalog.iter_files()}
            names.update(catalog.get_value("only", []))
    except StoreError:
        return True
    if root is None:
        return True
    if has_removed_files and (root.is_relative_to(image_directory) or image_directory.is_relative_to(root)):
        return True
    is_excluded = compile_exclusions(patterns, image_directory)
    paths = (path for name in names for path in {root / name, resolve_path(root / name)})
    return any(
        is_excluded(path) or not os.path.exists(path)
        for path in paths
        if path.is_relative_to(image_directory)
    )


def find_image_files(directory: PathLike) -> list[str]:
    """Return the sorted relative paths of the image files under `directory`, without indexing them.

    Hidden files and thumbnail directories are omitted, as in `Index.build`. No exclusion is applied.

    Args:
        directory: the directory to search recursively.

    >>> find_image_files("photos")[:3]
    """
    walk = DirectoryWalk(root := resolve_path(directory))
    for path in walk.unknown_suffix_paths:
        with suppress(OSError):
            if not has_image_signature(root / os.fsdecode(path)):
                del walk.files[path]
    return sorted(map(os.fsdecode, walk.files))


def _list_index_directories() -> list[Path]:
    return sorted(file.parent for file in get_index_root().glob(f"*/{CATALOG_FILE_NAME}"))


def _is_index(directory: Path) -> bool:
    return os.path.exists(directory / CATALOG_FILE_NAME)


def _has_unrestricted_index(image_directory: Path) -> bool:
    """Return whether `image_directory` has a default index that is not limited to a list of files."""
    index_directory = get_default_index_directory(image_directory)
    return _is_index(index_directory) and not read_catalog_value(index_directory, "only", [])


def _find_index_directory(index: PathLike) -> Path:
    """Return the default index directory of `index` if that holds an index, else `index` if it is one."""
    for directory in reversed(resolve_directories(index, None)):
        if _is_index(directory):
            return directory
    raise InputError(
        f"{resolve_path(index)} has no index and is not an index directory; see `cbirfw indexes`"
    )
