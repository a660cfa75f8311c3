"""Exclusive write access to an index, and the import of externally computed features."""

import logging
import os
import platform
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from cbirfw.core.arrays import FeatureGroup
from cbirfw.core.paths import PathLike, get_parent_directories, validate_output_path
from cbirfw.descriptors import Imported
from cbirfw.errors import InputError, StoreError
from cbirfw.index.storage.arrays import ArrayStore, open_array_store
from cbirfw.index.storage.catalog import CATALOG_FILE_NAME, Catalog, open_catalog, read_catalog_value
from cbirfw.index.storage.listing import find_indices
from cbirfw.index.storage.snapshot import Snapshot
from cbirfw.index.storage.tables import FeatureTable
from cbirfw.layouts import Layout
from cbirfw.methods import Method

LOCK_FILE_NAMES = "lock", "writer.txt"
_SHARD_BYTES = 32 * 2**20


@contextmanager
def open_for_writing(
    image_directory: Path, index_directory: Path, only: Sequence[str] | None = None
) -> Iterator[tuple[Catalog, ArrayStore]]:
    """Lock the index and yield its catalog and array store. `only=None` means the stored `only` list."""
    store = open_array_store(index_directory)
    if only is None and os.path.exists(index_directory / CATALOG_FILE_NAME):
        only = read_catalog_value(index_directory, "only", [])
    # The common parent of `only` may be the home directory, which also contains the data directory.
    protected_directories = get_parent_directories(image_directory, only) if only else image_directory
    for path in (index_directory, store.directory, index_directory / "thumbnails"):
        validate_output_path(protected_directories, path, "choose another index directory (--index DIR)")
    with lock_index(index_directory), open_catalog(index_directory, writing=True) as catalog:
        store.directory.mkdir(exist_ok=True)
        yield catalog, store


@contextmanager
def lock_index(directory: Path) -> Iterator[None]:
    """Hold the writer lock, waiting for any other writer. The OS releases the lock of a killed process."""
    from filelock import FileLock, Timeout  # It imports asyncio, which a search does not need.

    lock, holder_file = FileLock(directory / LOCK_FILE_NAMES[0]), directory / LOCK_FILE_NAMES[1]
    try:
        # An index reveals the content of the images, so it is private by default.
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=0.5)
        except Timeout:
            holder = "another process"
            with suppress(OSError):
                holder = holder_file.read_text() or holder
            logging.getLogger("cbirfw").warning("waiting for %s, which is updating %s", holder, directory)
            lock.acquire()
        try:
            holder_file.write_text(f"process {os.getpid()} on {platform.node()}")
            yield
        finally:
            lock.release()
    except OSError as error:
        raise StoreError(
            f"cannot write the index in {directory}: {error.strerror or error}; finished work is kept"
        ) from error


def import_features(
    snapshot: Snapshot, label: str, layout: Layout, paths: Sequence[PathLike], values: ArrayLike
) -> Method:
    """Store (len(paths), regions, dims) `values` as new tables, which supersede those of the same `label`.

    Return a method that searches them.
    """
    if not isinstance(layout, Layout) or isinstance(paths, str) or not isinstance(paths, Collection):
        raise InputError("paths must be a list of paths, and layout a Layout such as Grid(3)")
    vectors = np.asarray(values)
    vectors = vectors[:, None] if vectors.ndim == 2 else vectors
    descriptor, members = Imported(label=label), layout.get_members()
    if not all(member.fixed for member in members):
        raise InputError(f"features can be added only for a fixed layout, which {layout} is not")
    region_counts = [len(member.compute_boxes()) for member in members]
    expected_shape = path_count, region_count = len(paths), sum(region_counts)
    if vectors.dtype.kind not in "fiub" or vectors.shape[:-1] != expected_shape or not vectors.size:
        raise InputError(
            f"{path_count} paths and {region_count} region(s) need numbers of shape "
            f"({path_count}, {region_count}, dims), not {vectors.dtype} of shape {vectors.shape}"
        )
    keys = snapshot.listing.keys[_resolve_rows(snapshot, paths)]
    if (missing_rows := np.flatnonzero(find_indices(keys, snapshot.listing.keys) < 0)).size:
        example = snapshot.listing.get_path(missing_rows[0])
        raise InputError(
            f"every indexed image needs features, but {missing_rows.size} have none, such as {example!r}"
        )
    unique_indices = np.sort(np.unique(keys, return_index=True)[1])
    shards = np.array_split(unique_indices, 1 + len(unique_indices) * vectors[0].size * 4 // _SHARD_BYTES)
    vectors_by_member = np.split(vectors, np.cumsum(region_counts[:-1], dtype=int), axis=1)
    with open_for_writing(snapshot.image_directory, snapshot.index_directory) as (catalog, store):
        for member, member_vectors in zip(members, vectors_by_member, strict=True):
            record = catalog.add_table(
                layout=member.get_identity(),
                descriptor=descriptor.get_identity(),
                groups=[FeatureGroup(descriptor.label, vectors.shape[-1])],
            )
            for indices in shards:
                if not np.isfinite(features := member_vectors[indices].astype(np.float32)).all():
                    raise InputError(f"the features {descriptor.label!r} contain NaN or infinity")
                FeatureTable(catalog, store, record).append_shard(keys[indices], features)
        catalog.commit()
    return Method.of(layout, descriptor)


def _resolve_rows(snapshot: Snapshot, paths: Sequence[PathLike]) -> list[int]:
    """Return the listing row of each path. Repetitions of a path select its pages in order."""
    if tuple(paths) == snapshot.listing.paths:
        return list(range(len(paths)))
    seen: Counter[int] = Counter()
    rows = []
    for path in paths:
        pages = snapshot.get_rows(path)
        if seen[pages.start] == len(pages):
            raise InputError(f"{str(path)!r} is listed more than once")
        rows.append(pages[seen[pages.start]])
        seen[pages.start] += 1
    return rows
