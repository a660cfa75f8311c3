"""Feature tables: each extractor's untransformed features by key, which depend on file content alone.

A table is a list of shards. A shard is an array of keys and an array of their (rows, regions, dims) features.
Local features are ragged: each row is a byte string with its own checksum, so that a search can verify one
row without reading the rest of the shard.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np
import xxhash

from cbirfw.core.arrays import Array, FittedState
from cbirfw.errors import PartError
from cbirfw.index.storage.arrays import ArrayStore
from cbirfw.index.storage.catalog import Catalog
from cbirfw.index.storage.listing import find_sorted_indices, match_image_keys
from cbirfw.index.storage.manifest import TableRecord
from cbirfw.methods.extraction import Extractor, matches_probe_features

_RAGGED_HEADER_DTYPE = np.dtype([("start", "<u8"), ("end", "<u8"), ("checksum", "<u8")])
_SMALL_SHARD_ROWS, _SMALL_RAGGED_SHARD_ROWS = 256, 16
_MAX_SMALL_SHARD_COUNT = 32
_MERGED_SHARD_BYTES = 32 * 2**20

# An update opens each table many times, and tables that were filled together have the same key arrays.
_sorted_key_cache: WeakKeyDictionary[ArrayStore, dict[tuple[str, ...], tuple[Array, Array]]]
_sorted_key_cache = WeakKeyDictionary()


class FeatureTable:
    """One feature table in an open catalog."""

    def __init__(self, catalog: Catalog, store: ArrayStore, record: TableRecord) -> None:
        self.record = record
        self._catalog = catalog
        self._store = store

    def append_shard(self, keys: Array, features: Array) -> None:
        keys_name = self._store.save_array(keys)
        features_name = self._store.save_array(
            pack_ragged_rows(features) if self.record.is_ragged else features
        )
        self._catalog.add_shard(self.record.id, keys_name, features_name, len(keys))

    def list_array_names(self) -> list[str]:
        shards = self._catalog.list_shards(self.record.id)
        return [*self.record.list_array_names(), *(name for shard in shards for name in shard[:2])]

    def open_reader(self) -> TableReader:
        return TableReader(self._store, self._catalog.list_shards(self.record.id), self.record.is_ragged)

    def compact_shards(self, expired_keys: Array) -> None:
        """Delete the rows of `expired_keys` and of their tiles, and merge small shards if there are many."""
        shards, is_ragged = self._catalog.list_shards(self.record.id), self.record.is_ragged
        min_row_count = _SMALL_RAGGED_SHARD_ROWS if is_ragged else _SMALL_SHARD_ROWS
        should_merge = sum(row_count < min_row_count for *_, row_count in shards) > _MAX_SMALL_SHARD_COUNT
        buffer: list[tuple[Array, Array]] = []
        buffered_bytes = 0
        for keys_name, features_name, row_count in shards if should_merge or expired_keys.size else ():
            keys = self._store.load_array(keys_name)
            is_live = ~match_image_keys(keys, expired_keys)
            if (should_merge and row_count < min_row_count) or not is_live.all():
                features = _read_shard_rows(self._store, features_name, np.flatnonzero(is_live), is_ragged)
                buffer.append((keys[is_live], features))
                buffered_bytes += sum(row.nbytes for row in features)
                self._catalog.remove_shard(self.record.id, keys_name)
            if buffered_bytes > _MERGED_SHARD_BYTES:
                self._flush_buffer(buffer)
                buffered_bytes = 0
        self._flush_buffer(buffer)

    def _flush_buffer(self, buffer: list[tuple[Array, Array]]) -> None:
        """Append the (keys, features) pairs in `buffer` as one shard, and clear `buffer`."""
        if any(len(keys) for keys, _ in buffer):
            self.append_shard(*map(np.concatenate, zip(*buffer, strict=True)))
        buffer.clear()


class TableReader:
    """Thread-safe read access to the shards that a table had when the reader was opened."""

    def __init__(self, store: ArrayStore, shards: Sequence[tuple[str, str, int]], is_ragged: bool) -> None:
        self._store, self._shards, self._is_ragged = store, shards, is_ragged
        self._shard_starts = np.cumsum([0, *(row_count for *_, row_count in shards)])
        cache, names = _sorted_key_cache.setdefault(store, {}), tuple(keys_name for keys_name, *_ in shards)
        if names not in cache:
            key_arrays = [np.array(store.load_array(name)) for name in names]
            keys = np.concatenate([np.zeros(0, np.int64), *key_arrays])
            cache[names] = keys[order := keys.argsort()], order
        self.keys, self._key_positions = cache[names]
        """The sorted keys, and the index of each in the concatenated shards."""

    def pin_shards(self) -> None:
        """Keep the features readable even if an update deletes their shards."""
        self._store.pin_arrays(features_name for _, features_name, _ in self._shards)

    def has_keys(self, keys: Array) -> Array:
        """Return the mask of the `keys` that are in the table."""
        return np.asarray(find_sorted_indices(self.keys, keys) >= 0)

    def read_features(self, keys: Array) -> Array:
        """Return the (keys, regions, dims) or ragged features of `keys`, which must be in the table."""
        return self.locate_keys(keys).read_features()

    def locate_keys(self, keys: Array) -> ShardLocations:
        positions = self._key_positions[find_sorted_indices(self.keys, keys)]
        shard_indices = np.searchsorted(self._shard_starts, positions, side="right") - 1
        names = {index: self._shards[index][1] for index in np.unique(shard_indices).tolist()}
        rows = positions - self._shard_starts[shard_indices]
        return ShardLocations(self._store, names, shard_indices, rows, self._is_ragged)


@dataclass(frozen=True)
class ShardLocations:
    """The locations of some keys in a table, from which a remote worker can read their features."""

    store: ArrayStore
    shard_names: dict[int, str]
    """The names of the features arrays, by shard index."""
    shard_indices: Array
    """(keys,): the index of each key's shard."""
    rows: Array
    """(keys,): each key's row in its shard."""
    is_ragged: bool

    def __len__(self) -> int:
        return len(self.rows)

    def read_features(self, key_slice: slice = slice(None)) -> Array:
        """Return the features of the keys in `key_slice`, in their order."""
        shard_indices, rows = self.shard_indices[key_slice], self.rows[key_slice]
        chunks = [
            _read_shard_rows(
                self.store, self.shard_names[index], rows[shard_indices == index], self.is_ragged
            )
            for index in np.unique(shard_indices).tolist()
        ]
        if len(chunks) == 1:
            return np.asarray(chunks[0])
        return np.concatenate(chunks)[np.argsort(np.argsort(shard_indices, kind="stable"))]


def compute_presence_mask(readers: Sequence[TableReader], keys: Array) -> Array:
    """Return the (readers, keys) mask of present keys. Readers with the same keys share one look-up."""
    distinct_readers = {id(reader.keys): reader for reader in readers}
    masks = {keys_id: reader.has_keys(keys) for keys_id, reader in distinct_readers.items()}
    return np.array([masks[id(reader.keys)] for reader in readers], bool).reshape(len(readers), len(keys))


def _read_shard_rows(store: ArrayStore, features_name: str, rows: Array, is_ragged: bool) -> Array:
    if not is_ragged:
        return np.asarray(store.load_array(features_name)[rows])
    if (features := unpack_ragged_rows(store.load_array(features_name, verify=False), rows)) is None:
        raise store.make_error(features_name)
    return features


def make_ragged_array(rows: Sequence[Array]) -> Array:
    """Return `rows` as an (n,) object array, which can be concatenated and indexed like other features."""
    return np.fromiter(rows, object, len(rows))


def pack_ragged_rows(rows: Array) -> Array:
    """Return one uint8 array: a (start, end, checksum) header for each row, followed by the rows."""
    headers, lengths = np.empty(len(rows), _RAGGED_HEADER_DTYPE), np.array([len(row) for row in rows])
    headers["end"] = headers.nbytes + lengths.cumsum()
    headers["start"] = headers["end"] - lengths.astype(np.uint64)
    headers["checksum"] = [xxhash.xxh3_64_intdigest(row.data) for row in rows]
    return np.concatenate([headers.view(np.uint8), *rows])


def unpack_ragged_rows(packed: Array, indices: Array) -> Array | None:
    """Return copies of the rows at `indices` in a result of `pack_ragged_rows`; None if one is corrupt."""
    rows, header_size = [], _RAGGED_HEADER_DTYPE.itemsize
    for index in indices.tolist():
        start, end, checksum = (
            packed[index * header_size :][:header_size].view(_RAGGED_HEADER_DTYPE)[0].item()
        )
        rows.append(packed[start:end].copy())
        if xxhash.xxh3_64_intdigest(rows[-1].data) != checksum:
            return None
    return make_ragged_array(rows)


def load_fitted(store: ArrayStore, array_names: dict[str, str]) -> FittedState:
    return {key: store.load_array(name) for key, name in array_names.items()}


def save_fitted(store: ArrayStore, state: FittedState) -> dict[str, str]:
    """Save the arrays of `state`, and return their names under the same keys."""
    return {key: store.save_array(np.asarray(values)) for key, values in state.items()}


def matches_extractor(record: TableRecord, extractor: Extractor) -> bool:
    """Return whether `record` has the layout and descriptor identities of `extractor`."""
    return (record.layout, record.descriptor) == extractor.get_identities()


def restore_extractors(
    store: ArrayStore, extractors: Sequence[Extractor], records: Sequence[TableRecord]
) -> list[Extractor] | None:
    """Return `extractors` with their fitted state; None if one differs from its table's identity or probe."""
    restored, probed, probe_features = [], [], []
    for extractor, record in zip(extractors, records, strict=True):
        descriptor = extractor.descriptor
        needs_fit = bool(descriptor and descriptor.needs_fit)
        if not matches_extractor(record, extractor) or needs_fit != bool(record.fitted_on):
            return None
        if descriptor and record.fitted:
            extractor = extractor._replace(
                descriptor=descriptor.with_state(load_fitted(store, record.fitted))
            )
        restored.append(extractor)
        if record.probe and extractor.is_probed:
            probed.append(extractor)
            probe_features.append(store.load_array(record.probe))
    try:
        return restored if matches_probe_features(probed, probe_features) else None
    except PartError:
        if any(record.fitted for record in records):
            return None  # Edited code may be incompatible with the state that the old code fitted.
        raise
