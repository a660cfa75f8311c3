"""Search in the tiles (crops) of very long images, such as scrolling screenshots.

For a query without a box, such an image's distance is the minimum over the whole image and its tiles.
"""

from dataclasses import replace
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from cbirfw.core.arrays import Array
from cbirfw.core.boxes import Box
from cbirfw.index.storage.manifest import TilesRecord
from cbirfw.index.storage.vectors import SegmentedVectors
from cbirfw.index.storage.views import StoredView
from cbirfw.matchers import Scorer
from cbirfw.parallel.workers import WorkerPool
from cbirfw.scan import Neighbors, ScanRequest, find_best_placements, is_in, search_neighbors
from cbirfw.search.alignment import RegionAlignment

_MAX_PENALTY = 0.75  # in standard deviations of the sampled images' distances
_FULL_PENALTY_DISTANCE = 0.5  # as a fraction of their mean


class Tiles:
    """The tiles of a view's very long images, in order of their images' rows."""

    def __init__(self, record: TilesRecord, image_vectors: SegmentedVectors) -> None:
        store, shape = image_vectors.store, (image_vectors.region_count, image_vectors.dims)
        self.vectors = SegmentedVectors(store, [record.segment], shape, image_vectors.quantization_step)
        self.rows, self.boxes = store.load_array(record.rows), store.load_array(record.boxes)
        """Each tile's row in the listing, and its box on that image."""
        self.max_count_per_row = int(self.get_counts(self.rows).max())

    def get_counts(self, rows: Array) -> Array:
        """Return the number of tiles of each of `rows`."""
        return np.asarray(self.rows.searchsorted(rows, "right") - self.rows.searchsorted(rows))


class TileMatches(NamedTuple):
    """The rows of which a tile is nearer than the whole image."""

    indices: Array
    """(n,) indices into the `rows` argument of `match_tiles`."""
    distances: Array
    """(n,) distances of the nearest tiles, including the penalty."""
    boxes: Array
    """(n, 4) boxes of those tiles."""
    vectors: Array
    """(n, regions, dims) vectors of those tiles."""


_tiles_by_view: WeakKeyDictionary[StoredView, Tiles] = WeakKeyDictionary()


def get_tiles(alignment: RegionAlignment) -> Tiles | None:
    """Return the view's tiles; None if it has none, or if the query has a box."""
    view = alignment.reader.stored_view
    if not view.record.tiles or alignment.slot_mapping.box is not None:
        return None
    if view not in _tiles_by_view:
        _tiles_by_view[view] = Tiles(view.record.tiles, view.vectors)
    return _tiles_by_view[view]


def merge_tile_results(
    alignment: RegionAlignment, request: ScanRequest, results: list[Neighbors], workers: WorkerPool
) -> list[Neighbors]:
    """Return the `results` of `request` with tiles taken into account. No row appears twice."""
    if not (tiles := get_tiles(alignment)):
        return results
    mask = (
        np.ones(len(tiles.rows), bool) if request.allowed_mask is None else request.allowed_mask[tiles.rows]
    )
    if request.excluded_rows:
        mask &= ~is_in(tiles.rows, request.excluded_rows)
    if not mask.any():
        return results
    k = min(request.k * tiles.max_count_per_row, len(mask))
    tile_request = replace(
        request, vectors=tiles.vectors, k=k, allowed_mask=None if mask.all() else mask, excluded_rows=()
    )
    merged = []
    for scorer, whole, tiled in zip(
        request.scorers, results, search_neighbors(tile_request, workers), strict=True
    ):
        rows = np.concatenate([whole.rows, tiles.rows[tiled.rows]])
        distances = np.concatenate([whole.distances, _add_penalty(alignment, scorer, tiled.distances)])
        order = np.lexsort([rows, distances])
        best = order[np.sort(np.unique(rows[order], return_index=True)[1])[: request.k]]
        merged.append(Neighbors(rows[best], distances[best]))
    return merged


def find_tiled_rows(alignment: RegionAlignment, rows: Array) -> Array:
    """Return the indices of those of `rows` that have tiles."""
    tiles = get_tiles(alignment)
    return np.flatnonzero(tiles.get_counts(rows)) if tiles else np.zeros(0, np.intp)


def is_tile_box(alignment: RegionAlignment, row: int, box: Box | None) -> bool:
    tiles = get_tiles(alignment)
    return bool(tiles and box and (tiles.boxes[tiles.rows == row] == box).all(axis=1).any())


def match_tiles(alignment: RegionAlignment, scorer: Scorer, rows: Array) -> TileMatches | None:
    """Return the best tile of each of `rows` that has one nearer than its whole; None if none has."""
    if not (tiles := get_tiles(alignment)) or not (indices := find_tiled_rows(alignment, rows)).size:
        return None
    placements, nearest = alignment.slot_mapping.placements, []
    for row in rows[indices].tolist():
        candidates = np.arange(*tiles.rows.searchsorted([row, row + 1]))
        distances = find_best_placements(tiles.vectors, candidates, scorer, placements)[1]
        nearest.append((distances.min(), candidates[distances.argmin()]))
    distances, best = map(np.array, zip(*nearest, strict=True))
    distances = _add_penalty(alignment, scorer, distances)
    image_vectors = alignment.reader.stored_view.vectors
    is_nearer = distances < find_best_placements(image_vectors, rows[indices], scorer, placements)[1]
    if not (best := best[is_nearer]).size:
        return None
    return TileMatches(
        indices[is_nearer], distances[is_nearer], tiles.boxes[best], tiles.vectors.take_rows(best)
    )


def _add_penalty(alignment: RegionAlignment, scorer: Scorer, distances: Array) -> Array:
    """Return tile `distances` increased to offset the advantage of being the nearest of many tiles.

    The penalty falls quadratically towards distance 0, so a tile that matches the query gets almost none.
    """
    sample_distances = scorer(alignment.space.sample).astype(np.float64)
    if (threshold := _FULL_PENALTY_DISTANCE * float(sample_distances.mean())) <= 0:
        return distances
    ramp = np.square((distances / threshold).clip(0, 1))
    return np.asarray(distances + _MAX_PENALTY * float(sample_distances.std()) * ramp)


def take_matched_vectors(alignment: RegionAlignment, scorer: Scorer, rows: Array) -> Array:
    """Return (rows, regions, dims): each row's own vectors, or those of its tile in `match_tiles`."""
    vectors = alignment.reader.take_rows(rows)
    if matches := match_tiles(alignment, scorer, rows):
        vectors[matches.indices] = matches.vectors
    return vectors
