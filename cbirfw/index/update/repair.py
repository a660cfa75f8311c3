"""Repair of a corrupt catalog, and invalidation of features after the image decoders have changed."""

import json
import logging
import os
import sqlite3
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from cbirfw.core.output import ProgressCallback
from cbirfw.errors import ImageError, StoreError
from cbirfw.images import READERS_VERSION, has_decoding_changed
from cbirfw.index.storage.arrays import ArrayStore
from cbirfw.index.storage.catalog import (
    BACKUP_QUERIES,
    CATALOG_FILE_NAME,
    BackupRows,
    Catalog,
    CorruptCatalogError,
    create_schema,
    open_catalog,
    read_backup_file,
    read_backup_table,
    write_backup_table,
)
from cbirfw.index.storage.listing import Listing
from cbirfw.index.storage.manifest import Manifest, TableRecord
from cbirfw.index.storage.tables import FeatureTable
from cbirfw.index.storage.thumbnails import delete_thumbnails
from cbirfw.index.update.writer import lock_index
from cbirfw.parallel.workers import get_thread_pool

# Rows that have no backup. A wrong value in them only causes a file to be reread, or shifts a timestamp.
_OPTIONAL_QUERIES = {
    "files": "SELECT * FROM files",
    "gone": "SELECT * FROM gone WHERE typeof(since) = 'real'",
    "facts": "SELECT key, NULL, NULL, NULL, NULL, NULL, added FROM facts WHERE added BETWEEN 0 AND 1e11",
}
_NEW_FILE_NAME = f"{CATALOG_FILE_NAME}.new"
_READ_ERRORS = (sqlite3.DatabaseError, UnicodeDecodeError, MemoryError)


def repair_catalog(directory: Path) -> None:
    """Replace the catalog in `directory` with a new file that holds its valid rows.

    Metadata and decode errors are dropped; the update that follows recomputes them.
    """
    if os.path.exists(directory / CATALOG_FILE_NAME):
        with lock_index(directory):
            try:
                _rebuild_catalog(directory)
            except sqlite3.DatabaseError as error:
                raise StoreError(f"cannot repair the index in {directory}: {error}") from error
            finally:
                (directory / _NEW_FILE_NAME).unlink(missing_ok=True)


def _rebuild_catalog(directory: Path) -> None:
    file, new_file = directory / CATALOG_FILE_NAME, directory / _NEW_FILE_NAME
    _migrate_catalog(directory)
    new_file.unlink(missing_ok=True)
    with (
        closing(sqlite3.connect(file, timeout=120)) as old_database,
        closing(sqlite3.connect(new_file)) as new_database,
    ):
        create_schema(new_database)
        backup_rows = (
            read_backup_table(old_database)
            or read_backup_file(directory)
            or _read_intact_rows(old_database, BACKUP_QUERIES)
        )
        for name, rows in (backup_rows | _read_intact_rows(old_database, _OPTIONAL_QUERIES)).items():
            for row in rows:
                if _is_valid_row(name, row):
                    with suppress(sqlite3.IntegrityError):
                        new_database.execute(f"REPLACE INTO {name} VALUES ({', '.join('?' * len(row))})", row)
        if not new_database.execute("SELECT * FROM notes WHERE name = 'exclude'").fetchone():
            logging.getLogger("cbirfw").warning("the index's method and exclusions are lost; set them again")
        write_backup_table(new_database)
        new_database.commit()
    os.replace(new_file, file)


def _migrate_catalog(directory: Path) -> None:
    """Migrate an older format, which has no backup table. Drop its manifest if that prevents opening it."""
    try:
        with open_catalog(directory, writing=True):
            pass
    except CorruptCatalogError:
        with suppress(*_READ_ERRORS), closing(sqlite3.connect(directory / CATALOG_FILE_NAME)) as database:
            if not read_backup_table(database):
                database.execute("DELETE FROM notes WHERE name = 'manifest'")
                database.commit()
        with suppress(CorruptCatalogError), open_catalog(directory, writing=True):
            pass


def _read_intact_rows(database: sqlite3.Connection, queries: dict[str, str]) -> BackupRows:
    """Return the rows of each query, up to the first row that cannot be read."""
    rows: BackupRows = {name: [] for name in queries}
    for name, query in queries.items():
        with suppress(*_READ_ERRORS):
            rows[name].extend(database.execute(query))
    return rows


def _is_valid_row(table: str, row: Sequence[Any]) -> bool:
    try:
        if table == "tables":
            TableRecord.model_validate(json.loads(row[1]))
        elif table == "notes":
            value = json.loads(row[1])
            if row[0] == "manifest":
                Manifest.model_validate(value)
    except ValueError, TypeError:
        return False
    return table != "files" or list(map(type, row)) == [bytes, int, float, float, int]


class DecoderUpgrade:
    """Invalidates the features of the files that the current `READERS_VERSION` decodes differently.

    The new version is committed only with the new manifest, so an interrupted update repeats the work.
    """

    def __init__(self, catalog: Catalog, store: ArrayStore, manifest: Manifest) -> None:
        self._catalog, self._store, self._manifest = catalog, store, manifest
        self._old_keys: set[int] = set()
        self._old_version = catalog.get_value("readers", 1)
        if not catalog.list_tables():
            self.record_version()
        elif self._old_version != READERS_VERSION:
            for keys in (
                Listing(store, manifest.listing).keys,
                *(table.open_reader().keys for table in self._get_extracted_tables()),
            ):
                self._old_keys.update(keys.tolist())
            catalog.replace_mapping("broken", {})
            catalog.set_value("unpublished", True)

    def invalidate_stale_features(
        self,
        image_directory: Path,
        index_directory: Path,
        keys_by_path: Mapping[bytes, int],
        progress: ProgressCallback,
    ) -> bool:
        """Delete the features and thumbnails of the affected files; return whether there were any."""
        paths = {file_key: path for path, file_key in keys_by_path.items() if file_key in self._old_keys}
        changes = get_thread_pool().map(
            partial(_needs_reextraction, image_directory, self._old_version), paths.values()
        )
        stale_keys = set()
        for done_count, (file_key, has_changed) in enumerate(zip(paths, changes, strict=True), 1):
            if has_changed:
                stale_keys.add(file_key)
            progress("Checking for decoder changes", done_count, len(paths))
        if not stale_keys:
            return False
        page_counts = self._catalog.get_mapping("paged")
        keys = [
            key for file_key in stale_keys for key in range(file_key, file_key + page_counts.pop(file_key, 1))
        ]
        self._catalog.replace_mapping("paged", page_counts)
        for table in self._get_extracted_tables():
            table.compact_shards(np.array(keys, np.int64))
        delete_thumbnails(index_directory, keys)
        for view in self._manifest.views.values():
            view.identity = ""  # This matches no view, which forces a rebuild.
        return True

    def record_version(self) -> None:
        self._catalog.set_value("readers", READERS_VERSION)

    def _get_extracted_tables(self) -> list[FeatureTable]:
        """Return all tables except those of imported features, which no decoder affects."""
        return [
            FeatureTable(self._catalog, self._store, table)
            for table in self._catalog.list_tables()
            if not table.is_imported
        ]


def _needs_reextraction(image_directory: Path, old_version: int, path: bytes) -> bool:
    try:
        return has_decoding_changed(image_directory / os.fsdecode(path), old_version)
    except ImageError:
        return False  # The file is corrupt or exceeds a new limit, so its stored features are kept.
    except OSError, MemoryError:
        return True
