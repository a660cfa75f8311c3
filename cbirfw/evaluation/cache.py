"""The index that caches a data set's features between runs, and the exclusions that apply to it."""

import logging
import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

import xxhash

from cbirfw import Index, delete_index, find_image_files
from cbirfw.core.output import ProgressCallback, write_atomically
from cbirfw.core.parts import hash_repr
from cbirfw.core.paths import (
    CACHE_MARKER_FILE,
    PathLike,
    compile_exclusions,
    get_evaluation_cache_root,
    get_index_pointer_root,
    make_directory_key,
    resolve_path,
)
from cbirfw.errors import CbirError, InputError
from cbirfw.evaluation.dataset import Dataset
from cbirfw.methods import Method
from cbirfw.parallel.cluster import Scheduler

log = logging.getLogger("cbirfw")

_PROBE_PATH_COUNT = 20
"""The number of indexed paths that are probed to identify the image directory of an index."""


class Exclusions:
    """The exclusion patterns of each indexed collection that contains a file, and of the index at `path`."""

    def __init__(self, dataset: Dataset, path: PathLike | None = None) -> None:
        self._dataset_directory = resolve_path(dataset.folder)
        self._named_index = _open_index(_get_root(dataset), path) if path is not None else None
        self._get_predicates = cache(self._load_predicates)
        self._get_real_directory = cache(resolve_path)
        self.has_patterns = False
        """Whether any pattern applied to a path that `matches` has been given."""

    def matches(self, file: str) -> bool:
        """Return whether the absolute path `file`, or the file that it links to, is excluded."""
        path = Path(file)
        real_path = (
            resolve_path(path) if path.is_symlink() else self._get_real_directory(path.parent) / path.name
        )
        return any(
            is_excluded(variant)
            for variant in {path, real_path}
            for is_excluded in self._get_predicates(variant.parent)
        )

    def _load_predicates(self, directory: Path) -> list[Callable[[Path], bool]]:
        predicates = self._get_predicates(directory.parent) if directory != directory.parent else []
        indexes = _open_collection_indexes(directory)
        if (index := self._named_index) is not None and index.folder == directory and not _is_cache(index):
            indexes.append(index)
        if indexes and self._dataset_directory.is_relative_to(directory):
            # A data set in an excluded directory that has its own index is a separate collection.
            predicates = [is_excluded for is_excluded in predicates if not is_excluded(directory)]
        patterns = [pattern for index in indexes for pattern in index.exclude]
        self.has_patterns |= bool(patterns)
        return [*predicates, compile_exclusions(patterns, directory)] if patterns else predicates


def prepare_index(
    dataset: Dataset,
    methods: Sequence[Method],
    path: PathLike | None,
    scheduler: Scheduler | None,
    progress: ProgressCallback | None,
) -> tuple[Dataset, Index]:
    """Return `dataset` without its excluded images, and an index of its database with `methods`.

    An index at `path` that evaluation did not create only gains the methods: its own method, its `only` list
    and its exclusions stay unchanged.
    """
    root, exclusions = _get_root(dataset), Exclusions(dataset, path)
    default_path = _get_default_path(dataset, root)
    dataset, locations = _apply_exclusions(dataset, exclusions)
    if path is not None and (index := _open_index(root, path, scheduler)) is not None:
        # A cache of a whole directory also serves any subset of it, unless exclusions apply.
        if _is_cache(index) and (index.only or exclusions.has_patterns or not len(index)):
            root = index.folder
        elif _has_all_locations(index, locations):
            index.add(*methods, progress=progress)
            return dataset, index
        else:
            log.warning("the index in %s omits images of the data set; using %s instead", path, default_path)
            path = None
    only = [Path(os.path.relpath(location, root)).as_posix() for location in locations if locations != [root]]
    cache_path = default_path if path is None else resolve_path(path)
    index = Index.open(root, cache_path, scheduler=scheduler) if Index.exists(root, cache_path) else None
    if index is not None and exclusions.has_patterns:
        files = [str(root / name) for name in index.paths]
        # A missing file may have moved into an excluded directory. The update of the collection detects
        # that too, but reaches only the default caches.
        if any(map(exclusions.matches, files)) or (path is not None and not all(map(os.path.exists, files))):
            delete_index(cache_path)
            index = None
    if index is None or index.only != only or not len(index):
        default_method = methods[0] if index is None or path is None else None
        try:
            index = Index.build(
                root, cache_path, default_method, only=only, scheduler=scheduler, progress=progress
            )
        finally:
            with suppress(CbirError):  # An unfinished index is marked too, so that the next run completes it.
                write_atomically(cache_path / CACHE_MARKER_FILE, _hash_settings(Index.open(root, cache_path)))
    index.add(*methods, progress=progress)
    return dataset, index


def _open_collection_indexes(directory: Path) -> list[Index]:
    """Return the default index of `directory`, and those with exclusions that are stored elsewhere."""
    pointers = (get_index_pointer_root() / make_directory_key(directory)).glob("*")
    indexes = [Index.open(directory)] if Index.exists(directory) else []
    for pointer in pointers:
        with suppress(InputError):  # The index now belongs to another directory.
            if Index.exists(directory, path := os.fsdecode(pointer.read_bytes())):
                indexes.append(Index.open(directory, path))
    return indexes


def _get_root(dataset: Dataset) -> Path:
    """Return the common ancestor of the data set's directory and its distractor directories."""
    return Path(os.path.commonpath([resolve_path(dataset.folder), *dataset.distractors]))


def _get_default_path(dataset: Dataset, root: Path) -> Path:
    """Return the directory of the default cache of `dataset`.

    It is separate from the collection's index, whose updates would slow down with each evaluated method.
    Each ground truth has its own cache, so that transforms fitted on one split never apply to another.
    """
    identity = ascii([dataset.ground_truth.files[:1], dataset.split, dataset.distractors])
    is_whole_directory = dataset.annotations is None and not dataset.distractors
    suffix = "" if is_whole_directory else f"-{xxhash.xxh32_hexdigest(identity.encode())}"
    return get_evaluation_cache_root() / (make_directory_key(root) + suffix)


def _apply_exclusions(dataset: Dataset, exclusions: Exclusions) -> tuple[Dataset, list[Path]]:
    """Return `dataset` without the excluded files, and the files and directories of its database."""
    excluded_files = set(filter(exclusions.matches, {a.image for a in dataset.annotations or ()}))
    locations = list[str]()
    for location in dataset.database_paths:
        files = [location]
        if os.path.isdir(location):
            files = [os.path.join(location, os.path.normpath(name)) for name in find_image_files(location)]
            excluded_files.update(filter(exclusions.matches, files))
        included_files = [file for file in files if file not in excluded_files]
        locations += [location] if included_files == files else included_files
    if not locations:
        raise InputError(
            f"all images of {dataset.folder} are excluded from an indexed collection that contains them; "
            f"to evaluate them, give that directory its own index with `cbirfw index {dataset.folder}`"
        )
    annotations = dataset.annotations and [a for a in dataset.annotations if a.image not in excluded_files]
    dataset = replace(dataset, annotations=annotations, excluded_files=frozenset(excluded_files))
    return dataset, list(map(Path, locations))


def _open_index(root: Path, path: PathLike, scheduler: Scheduler | None = None) -> Index | None:
    """Return the index at `path`, whose image directory is `root` or an ancestor; None if there is none."""
    if not Index.exists(root, path):
        return None
    for directory in root, *root.parents:
        with suppress(InputError):
            index = Index.open(directory, path, scheduler=scheduler)
            if any((directory / hit.path).exists() for hit in index.images(0, _PROBE_PATH_COUNT)):
                return index
    return Index.open(root, path, scheduler=scheduler)


def _has_all_locations(index: Index, locations: Iterable[Path]) -> bool:
    """Return whether the index's `only` list includes every image file at `locations`.

    An unfinished index covers only its whole directory, since it may not have recorded that list yet.
    """
    if not len(index):
        return list(locations) == [index.folder] and not index.only
    included = {index.folder / name for name in index.only or ["."]}

    def is_included(path: Path) -> bool:
        return not included.isdisjoint([path, *path.parents])

    return all(
        is_included(location)
        or (location.is_dir() and all(is_included(location / name) for name in find_image_files(location)))
        for location in locations
    )


def _is_cache(index: Index) -> bool:
    """Return whether evaluation created the index, and the user has not changed its settings since."""
    with suppress(OSError, InputError):
        return (index.path / CACHE_MARKER_FILE).read_bytes() == _hash_settings(index)
    return False


def _hash_settings(index: Index) -> bytes:
    settings = [index.method.get_stored_text(), index.only, index.exclude]
    return hash_repr(settings).encode()
