"""The catalog: the SQLite database that holds the files' hashes, the feature tables' shards and the manifest.

SQLite stores no checksums, so each commit also writes a zlib-compressed backup of the few essential rows to
the SQL table `spare`. Corruption of either shows as a mismatch, and a repair restores it from the other.
Each update also writes the backup to a separate file, in case SQLite cannot read the catalog at all.
"""

import json
import sqlite3
import zlib
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import ValidationError

from cbirfw.core.arrays import Array
from cbirfw.core.output import write_atomically
from cbirfw.errors import InputError, StoreError
from cbirfw.index.storage.manifest import Manifest, TableRecord
from cbirfw.index.storage.metadata import MetadataRow, TimestampedMetadataRow
from cbirfw.index.storage.migrations import MIGRATIONS

INDEX_FORMAT_VERSION = 2
CATALOG_FILE_NAME = "catalogue.sqlite"
BACKUP_FILE_NAME = "catalogue.spare"
BACKUP_QUERIES = {
    "notes": "SELECT * FROM notes WHERE name != 'skipped' ORDER BY rowid",
    "tables": "SELECT * FROM tables ORDER BY rowid",
    "shards": "SELECT * FROM shards ORDER BY rowid",
    "paged": "SELECT * FROM paged ORDER BY rowid",
}
_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS notes (name TEXT PRIMARY KEY, json TEXT);
CREATE TABLE IF NOT EXISTS files
    (path BLOB PRIMARY KEY, size INT, modified REAL, changed REAL, content INT) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS paged (content INTEGER PRIMARY KEY, pages INT);
CREATE TABLE IF NOT EXISTS broken (content INTEGER PRIMARY KEY, reason TEXT);
CREATE TABLE IF NOT EXISTS gone (key INTEGER PRIMARY KEY, since REAL);
CREATE TABLE IF NOT EXISTS facts
    (key INTEGER PRIMARY KEY, taken INT, camera TEXT, width INT, height INT, bytes INT, added INT);
CREATE TABLE IF NOT EXISTS tables (id INTEGER PRIMARY KEY, json TEXT);
CREATE TABLE IF NOT EXISTS shards (owner INT, keys TEXT, features TEXT, rows INT);
CREATE TABLE IF NOT EXISTS spare (id INTEGER PRIMARY KEY, rows BLOB);
PRAGMA user_version = {INDEX_FORMAT_VERSION};
COMMIT;
"""
"""These names are part of the stored format.

`notes` is the key-value store of `Catalog.get_value`, and `facts` the images' metadata. `paged`, `broken` and
`gone` are described in `Catalog.get_mapping`. `tables` and `shards` list the feature tables and their arrays.
The column `content` is a file's hash, and `owner` a feature table's id.
"""
_HAS_METADATA = "bytes IS NOT NULL"
_ENVIRONMENT_ERROR_CODES = {
    *(sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_PERM, sqlite3.SQLITE_READONLY),
    *(sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_FULL, sqlite3.SQLITE_NOLFS),
}
"""Any other SQLite error is treated as corruption."""

BackupRows = dict[str, list[list[Any]]]
"""Rows by SQL table name."""
FileStat = tuple[int, float, float]
"""(size, mtime, ctime). An editor can preserve the size and the mtime, but not the ctime."""


class CorruptCatalogError(StoreError):
    """Its argument is the path of the catalog file."""

    def __str__(self) -> str:
        return f"the index file {self.args[0]} is damaged; run `cbirfw index DIRECTORY --repair`"


class Catalog:
    """An open catalog. Changes form one transaction until `commit` or `rollback`."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        self.rollback = database.rollback

    def commit(self) -> None:
        if self._database.in_transaction:
            write_backup_table(self._database)
        self._database.commit()

    def write_backup_file(self, index_directory: Path) -> None:
        with suppress(InputError):  # The update has succeeded, and an older backup is still usable.
            write_atomically(index_directory / BACKUP_FILE_NAME, _compress_backup(self._database))

    def vacuum(self) -> None:
        """Commit and rewrite the file, from which deleted rows could otherwise be recovered."""
        self.commit()
        self._database.execute("VACUUM")

    def get_value(self, name: str, default: Any = None) -> Any:
        row = self._database.execute("SELECT json FROM notes WHERE name = ?", [name]).fetchone()
        return json.loads(row[0]) if row else default

    def set_value(self, name: str, value: Any) -> None:
        self._database.execute("REPLACE INTO notes VALUES (?, ?)", [name, json.dumps(value)])

    def get_manifest(self) -> Manifest | None:
        fields = self.get_value("manifest")
        return Manifest.model_validate(fields) if fields else None

    def iter_files(self) -> Iterator[tuple[bytes, int, float, float, int]]:
        """Yield (path, size, mtime, ctime, content hash) for each file."""
        return self._database.execute("SELECT * FROM files")

    def add_files(self, files: Iterable[tuple[bytes, FileStat, int]]) -> None:
        rows = ((path, *stat, content_hash) for path, stat, content_hash in files)
        self._database.executemany("REPLACE INTO files VALUES (?, ?, ?, ?, ?)", rows)

    def remove_files(self, paths: Iterable[bytes]) -> None:
        self._database.executemany("DELETE FROM files WHERE path = ?", ([path] for path in paths))

    def get_mapping(self, name: str) -> dict[int, Any]:
        """Return the two-column SQL table `name` as a dict.

        "paged" holds page counts and "broken" decoding errors, by content hash; "gone" holds removal times,
        by key.
        """
        return dict(self._database.execute(f"SELECT * FROM {name}"))

    def update_mapping(self, name: str, mapping: dict[int, Any]) -> None:
        self._database.executemany(f"REPLACE INTO {name} VALUES (?, ?)", mapping.items())

    def replace_mapping(self, name: str, mapping: dict[int, Any]) -> None:
        self._database.execute(f"DELETE FROM {name}")
        self.update_mapping(name, mapping)

    def iter_metadata(self, keys: Array) -> Iterator[TimestampedMetadataRow]:
        """Yield the metadata of `keys`, omitting keys that have none."""
        return self._select_metadata("*", _HAS_METADATA, keys)

    def add_metadata(self, rows: Iterable[MetadataRow]) -> None:
        """Insert or replace `rows`, preserving each key's `added` time."""
        added = "(SELECT added FROM facts WHERE key = ?1)"
        self._database.executemany(f"REPLACE INTO facts VALUES (?1, ?2, ?3, ?4, ?5, ?6, {added})", rows)

    def remove_metadata(self, keys: Iterable[int]) -> None:
        self._database.executemany("DELETE FROM facts WHERE key = ?", ([key] for key in keys))

    def find_keys_with_metadata(self, keys: Array) -> Array:
        return self._select_keys(_HAS_METADATA, keys)

    def find_keys_without_added_time(self, keys: Array) -> Array:
        return self._select_keys("added IS NULL", keys)

    def set_added_times(self, times_and_keys: Iterable[tuple[int, int]]) -> None:
        self._database.executemany("UPDATE facts SET added = ? WHERE key = ?", times_and_keys)

    def _select_keys(self, condition: str, keys: Array) -> Array:
        return np.fromiter((key for (key,) in self._select_metadata("key", condition, keys)), np.int64)

    def _select_metadata(self, columns: str, condition: str, keys: Array) -> sqlite3.Cursor:
        query = f"SELECT {columns} FROM facts WHERE {condition} AND key IN (SELECT value FROM json_each(?))"
        return self._database.execute(query, [json.dumps(keys.tolist())])

    def list_tables(self) -> list[TableRecord]:
        """Return the records of the feature tables, newest first."""
        rows = self._database.execute("SELECT json FROM tables ORDER BY id DESC")
        return [TableRecord.model_validate(json.loads(text)) for (text,) in rows]

    def add_table(self, **fields: Any) -> TableRecord:
        """Insert and return a `TableRecord` with `fields` and a new id."""
        record = TableRecord(id=self.get_value("last_table", 0) + 1, **fields)
        self.set_value("last_table", record.id)
        row = record.id, json.dumps(record.model_dump())
        self._database.execute("INSERT INTO tables VALUES (?, ?)", row)
        return record

    def remove_table(self, table_id: int) -> None:
        self._database.execute("DELETE FROM tables WHERE id = ?", [table_id])
        self._database.execute("DELETE FROM shards WHERE owner = ?", [table_id])

    def list_shards(self, table_id: int) -> list[tuple[str, str, int]]:
        """Return (name of the keys array, name of the features array, row count) for each shard."""
        query = "SELECT keys, features, rows FROM shards WHERE owner = ? ORDER BY rowid"
        return self._database.execute(query, [table_id]).fetchall()

    def add_shard(self, table_id: int, keys_name: str, features_name: str, row_count: int) -> None:
        row = table_id, keys_name, features_name, row_count
        self._database.execute("INSERT INTO shards VALUES (?, ?, ?, ?)", row)

    def remove_shard(self, table_id: int, keys_name: str) -> None:
        self._database.execute("DELETE FROM shards WHERE owner = ? AND keys = ?", [table_id, keys_name])


@contextmanager
def open_catalog(index_directory: Path, writing: bool = False) -> Iterator[Catalog]:
    """Open the catalog, and translate SQLite's errors into `StoreError`.

    An older format is migrated in place if `writing`, and otherwise in an in-memory copy.
    """
    path = index_directory / CATALOG_FILE_NAME
    try:
        # The default rollback journal is used because SQLite's WAL does not work on network drives.
        with closing(sqlite3.connect(path, timeout=120)) as database:
            version = _get_format_version(database)
            if version > INDEX_FORMAT_VERSION:
                raise StoreError(
                    f"the index in {index_directory} is from a newer release (format {version}; this release "
                    f"reads format {INDEX_FORMAT_VERSION}); upgrade cbirfw, or use another index directory"
                )
            if not matches_backup(database):
                raise CorruptCatalogError(path)
            if version in MIGRATIONS and not writing:
                with closing(_copy_to_memory(database)) as copy:
                    _migrate_catalog(copy, path)
                    yield Catalog(copy)
                return
            if version in MIGRATIONS:
                _migrate_catalog(database, path)
            if writing or not version:
                create_schema(database)
            try:
                yield Catalog(database)
            except (TypeError, LookupError) as error:  # A corrupt page can yield malformed rows.
                if database.execute("PRAGMA quick_check").fetchone() != ("ok",):
                    raise CorruptCatalogError(path) from error
                raise
    except sqlite3.DatabaseError as error:
        if getattr(error, "sqlite_errorcode", 0) & 0xFF in _ENVIRONMENT_ERROR_CODES:
            raise StoreError(f"cannot use the index in {index_directory}: {error}") from error
        raise CorruptCatalogError(path) from error
    except (ValidationError, json.JSONDecodeError, UnicodeDecodeError) as error:
        if isinstance(error, ValidationError) and error.title not in ("Manifest", "TableRecord"):
            raise
        raise CorruptCatalogError(path) from error


def create_schema(database: sqlite3.Connection) -> None:
    """Create the missing SQL tables. Migrations rely on this for new tables."""
    database.executescript(_SCHEMA)


def read_manifest(index_directory: Path) -> Manifest | None:
    """Return the manifest, or None if `index_directory` holds no index."""
    try:
        (index_directory / CATALOG_FILE_NAME).stat()
    except FileNotFoundError, NotADirectoryError:
        return None
    except OSError as error:
        raise StoreError(f"cannot read the index in {index_directory}: {error.strerror}") from None
    with open_catalog(index_directory) as catalog:
        return catalog.get_manifest()


def read_catalog_value(index_directory: Path, name: str, default: Any) -> Any:
    with open_catalog(index_directory) as catalog:
        return catalog.get_value(name, default)


def read_format_version(index_directory: Path) -> int:
    """Return the format version on disk, which only a writer migrates."""
    with closing(sqlite3.connect(index_directory / CATALOG_FILE_NAME)) as database:
        return _get_format_version(database)


def _get_format_version(database: sqlite3.Connection) -> int:
    return int(database.execute("PRAGMA user_version").fetchone()[0])


def _copy_to_memory(database: sqlite3.Connection) -> sqlite3.Connection:
    """Return an in-memory copy without the rows of `files`, which only a writer needs.

    `Connection.backup` cannot omit a table, so its time would grow with the collection on every open.
    """
    copy = sqlite3.connect(":memory:")
    database.execute("BEGIN")  # A writer must not migrate the database during the copy.
    copy.execute(f"PRAGMA user_version = {_get_format_version(database)}")
    for name, statement in database.execute("SELECT name, sql FROM sqlite_master WHERE type = 'table'"):
        copy.execute(statement)
        for row in database.execute(f'SELECT * FROM "{name}"') if name != "files" else ():
            copy.execute(f'INSERT INTO "{name}" VALUES ({", ".join("?" * len(row))})', row)
    database.rollback()
    copy.commit()
    return copy


def _migrate_catalog(database: sqlite3.Connection, path: Path) -> None:
    database.execute("BEGIN IMMEDIATE")
    for version in range(_get_format_version(database), INDEX_FORMAT_VERSION):
        try:
            MIGRATIONS[version](database)
        except (KeyError, TypeError, AttributeError) as error:
            raise CorruptCatalogError(path) from error
    database.execute(f"PRAGMA user_version = {INDEX_FORMAT_VERSION}")
    database.commit()


def write_backup_table(database: sqlite3.Connection) -> None:
    database.execute("REPLACE INTO spare VALUES (1, ?)", [_compress_backup(database)])


def read_backup_table(database: sqlite3.Connection) -> BackupRows | None:
    """Return the rows in the backup table, or None if it is missing or corrupt."""
    with suppress(sqlite3.DatabaseError, zlib.error, TypeError, ValueError):
        return dict(json.loads(_decompress_backup(database)))
    return None


def read_backup_file(index_directory: Path) -> BackupRows | None:
    """Return the rows in the backup file, or None if it is missing or corrupt."""
    with suppress(OSError, zlib.error, ValueError):
        return dict(json.loads(zlib.decompress((index_directory / BACKUP_FILE_NAME).read_bytes())))
    return None


def matches_backup(database: sqlite3.Connection) -> bool:
    """Return whether the backup table equals the live rows, or does not exist yet, as after a migration."""
    database.execute("BEGIN")  # A writer must not commit between the two reads.
    try:
        has_table = database.execute("SELECT * FROM sqlite_master WHERE name = 'spare'").fetchone()
        has_backup = has_table and database.execute("SELECT id FROM spare").fetchone()
        return not has_backup or _decompress_backup(database) == _serialize_backup_rows(database)
    except zlib.error, TypeError:
        return False
    finally:
        database.rollback()


def _compress_backup(database: sqlite3.Connection) -> bytes:
    return zlib.compress(_serialize_backup_rows(database), 1)


def _decompress_backup(database: sqlite3.Connection) -> bytes:
    return zlib.decompress(database.execute("SELECT rows FROM spare").fetchone()[0])


def _serialize_backup_rows(database: sqlite3.Connection) -> bytes:
    rows = {name: database.execute(query).fetchall() for name, query in BACKUP_QUERIES.items()}
    return json.dumps(rows).encode()
