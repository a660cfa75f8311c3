"""Deletion of stored data: that of excluded files, corrupt arrays, and expired features.

A key whose file has left the listing is an orphan. The catalog's mapping "gone" holds the time at which each
was orphaned; its features expire `RETENTION_DAYS` later.

Erasure of excluded files has two steps, linked by the catalog value "erase" so that an interrupted update
resumes it: `schedule_erasure` expires the keys, and `delete_expired_data` deletes their data once the new
manifest is published.
"""

import logging
import os
import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from cbirfw.core.arrays import Array
from cbirfw.core.output import write_atomically
from cbirfw.core.paths import get_index_pointer_root, make_directory_key, validate_output_path
from cbirfw.errors import InputError
from cbirfw.images import open_image_stream
from cbirfw.index.storage.arrays import ArrayStore
from cbirfw.index.storage.catalog import Catalog
from cbirfw.index.storage.listing import Listing, find_sorted_indices, hash_file
from cbirfw.index.storage.location import get_default_index_directory
from cbirfw.index.storage.manifest import Manifest, ViewRecord
from cbirfw.index.storage.tables import FeatureTable
from cbirfw.index.storage.thumbnails import prune_thumbnails
from cbirfw.index.update.discovery import DirectoryWalk

RETENTION_DAYS = 30
"""How long the features of a missing file are kept, in case it is restored."""
_READERS_GRACE_SECONDS = 3600  # for readers on other machines, which cannot keep a deleted file open
_MTIME_LAG_SECONDS = 0.1  # File timestamps lag the system clock.


def merge_patterns(stored: Sequence[str], requested: Sequence[str] | None) -> list[str]:
    """Add `requested` to `stored`. An empty list or an empty pattern discards `stored`; None keeps it."""
    if "." in (requested or ()):
        raise InputError(
            "an exclusion names the whole image directory; "
            "give a sub-directory, a file or a pattern, or '' to clear the exclusions"
        )
    is_reset = requested is not None and (not requested or "" in requested)
    merged = dict.fromkeys([*([] if is_reset else stored), *(requested or ())])
    return [pattern for pattern in merged if pattern not in ("", ".")]  # 0.2.0 stored "" as "."


def write_index_pointer(image_directory: Path, index_directory: Path, logs_warning: bool) -> None:
    """Let `evaluate` find the exclusions of an index that is not at its default location."""
    pointer = (
        get_index_pointer_root() / make_directory_key(image_directory) / make_directory_key(index_directory)
    )
    if index_directory == get_default_index_directory(image_directory) or os.path.exists(pointer):
        return
    try:
        validate_output_path(image_directory, pointer, "set CBIRFW_HOME")
        pointer.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_atomically(pointer, os.fsencode(index_directory))
    except (OSError, InputError) as error:
        if logs_warning:
            logging.getLogger("cbirfw").warning(
                "evaluate will apply these exclusions only with --index %s: %s", index_directory, error
            )


def has_new_pattern(catalog: Catalog, patterns: Sequence[str]) -> bool:
    """Return whether no erasure has been scheduled yet for one of `patterns`."""
    return not set(patterns) <= set(catalog.get_value("erased_patterns", []))


def schedule_erasure(
    catalog: Catalog,
    root: Path,
    walk: DirectoryWalk,
    patterns: Sequence[str],
    removed_keys: Collection[int],
) -> bool:
    """Expire the unlisted keys that may belong to excluded files; return whether any key awaits erasure.

    The paths of unlisted keys are not stored, so a new pattern expires all of them: one may be an earlier
    version of an excluded file. Otherwise a key expires only if it is in `removed_keys` (it left the listing
    in this update) and its file was moved to an excluded path. An orphan time of 0 means expired.
    """
    is_new = has_new_pattern(catalog, patterns)
    keys = catalog.get_mapping("gone") if is_new else _find_moved_keys(catalog, root, walk, removed_keys)
    catalog.update_mapping("gone", dict.fromkeys(keys, 0.0))
    catalog.set_value("erased_patterns", patterns)
    if is_new or keys:
        catalog.set_value("erase", True)
    return bool(catalog.get_value("erase")) and 0.0 in catalog.get_mapping("gone").values()


def strip_view(record: ViewRecord, listing_keys: str) -> ViewRecord:
    """Return `record` without its vectors and fitted arrays, which can contain data of excluded images.

    Its empty identity matches no view, so the view is rebuilt from its tables.
    """
    return ViewRecord(
        identity="", tables=record.tables, listing=listing_keys, fitted_keys=listing_keys, fitted=[]
    )


def _find_moved_keys(catalog: Catalog, root: Path, walk: DirectoryWalk, keys: Collection[int]) -> set[int]:
    """Return those of `keys` whose content is at an excluded path. Only files of equal size are read."""
    if not (keys and walk.excluded_paths):
        return set()
    sizes = {size for *_, size, _added in catalog.iter_metadata(np.fromiter(keys, np.int64))}
    page_counts, moved = catalog.get_mapping("paged"), set[int]()
    excluded_files = DirectoryWalk(root, only=list(map(os.fsdecode, walk.excluded_paths))).files
    for path, (size, *_) in excluded_files.items():
        if size in sizes:
            with suppress(OSError), open_image_stream(root / os.fsdecode(path)) as file:
                file_key = hash_file(file)
                moved.update(range(file_key, file_key + page_counts.get(file_key, 1)))
    return moved.intersection(keys)


def drop_corrupt_arrays(catalog: Catalog, store: ArrayStore, manifest: Manifest, is_repair: bool) -> bool:
    """Remove references to corrupt arrays from `catalog` and `manifest`; return whether there were any.

    With `is_repair`, every array is verified and every view is invalidated, since older indexes have no
    checksum of their view records.
    """
    trusted_until = 0 if is_repair else catalog.get_value("checked", 0)  # when the last update ended
    names = {*manifest.list_array_names(), *_get_table_array_names(catalog, store)}
    corrupt = {name for name in names if not store.is_intact(name, trusted_until)}
    for table in catalog.list_tables() if corrupt else ():
        if not corrupt.isdisjoint(table.list_array_names()):
            catalog.remove_table(table.id)
        for keys, features, _ in catalog.list_shards(table.id):
            if corrupt & {keys, features}:
                catalog.remove_shard(table.id, keys)
    if manifest.listing and not corrupt.isdisjoint(manifest.listing.model_dump().values()):
        manifest.listing = None
    if manifest.facts and not corrupt.isdisjoint(manifest.facts.list_array_names()):
        manifest.facts = None
    for view in manifest.views.values():
        if is_repair or not corrupt.isdisjoint(view.list_array_names()):
            view.identity = ""  # This matches no view, which forces a rebuild.
    return bool(corrupt)


def record_orphaned_keys(catalog: Catalog, store: ArrayStore, listed_keys: Array) -> set[int]:
    """Record the stored keys that are not in `listed_keys`; return those that are newly orphaned."""
    orphan_times, now, sorted_keys = catalog.get_mapping("gone"), time.time(), np.sort(listed_keys)
    readers = [FeatureTable(catalog, store, table).open_reader() for table in catalog.list_tables()]
    orphans: set[int] = set()
    # Tables that were filled together share one key array, which is searched once.
    for keys in {id(reader.keys): reader.keys for reader in readers}.values():
        image_keys = keys[keys.searchsorted(0) :]  # Tile keys are negative.
        orphans.update(image_keys[find_sorted_indices(sorted_keys, image_keys) < 0].tolist())
    catalog.replace_mapping("gone", {key: orphan_times.get(key, now) for key in orphans})
    return orphans - orphan_times.keys()


def delete_expired_data(
    catalog: Catalog, store: ArrayStore, index_directory: Path, manifest: Manifest, prune: bool
) -> None:
    """Delete expired data. With `prune` or the value "erase", no replaced array or deleted row remains."""
    orphan_times = catalog.get_mapping("gone")
    expired = [
        key
        for key, orphan_time in orphan_times.items()
        if prune or orphan_time < time.time() - RETENTION_DAYS * 86400
    ]
    used_table_ids = {table.id for view in manifest.views.values() for table in view.tables}
    previous_arrays = _get_table_array_names(catalog, store)
    for table in catalog.list_tables():
        if prune and table.id not in used_table_ids:
            catalog.remove_table(table.id)
        else:
            FeatureTable(catalog, store, table).compact_shards(np.array(expired, np.int64))
    if expired:
        catalog.remove_metadata(expired)
        catalog.replace_mapping("gone", {key: orphan_times[key] for key in orphan_times.keys() - expired})
    catalog.set_value("checked", time.time() - _MTIME_LAG_SECONDS)
    catalog.commit()
    catalog.write_backup_file(index_directory)
    live_arrays = {*manifest.list_array_names(), *_get_table_array_names(catalog, store)}
    store.retire_arrays(previous_arrays - live_arrays)
    prune_thumbnails(index_directory, Listing(store, manifest.listing).keys)
    is_erasing = prune or catalog.get_value("erase")
    store.collect_garbage(live_arrays, 0 if is_erasing else _READERS_GRACE_SECONDS)
    if is_erasing:
        catalog.vacuum()
        catalog.set_value("erase", False)
        catalog.commit()


def _get_table_array_names(catalog: Catalog, store: ArrayStore) -> set[str]:
    return {
        name
        for table in catalog.list_tables()
        for name in FeatureTable(catalog, store, table).list_array_names()
    }
