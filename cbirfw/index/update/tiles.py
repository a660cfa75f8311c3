"""Feature extraction for the tiles of very long images, whose vectors form an extra segment of a view.

A tile is a crop of an image such as a panorama or a scrolling screenshot (`images/tiling.py`).
Tiles are not rows of the listing. Their features share the view's tables, under keys from `make_tile_keys`.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import batched
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cbirfw.core.arrays import Array
from cbirfw.core.output import ProgressCallback
from cbirfw.errors import ImageError
from cbirfw.images import ImageDocument, ImagePage, open_image_stream
from cbirfw.images.tiling import compute_tile_boxes, is_long_image, render_tiles
from cbirfw.index.storage.arrays import ArrayStore, compute_checksum
from cbirfw.index.storage.catalog import Catalog
from cbirfw.index.storage.listing import Listing, hash_file, make_tile_keys
from cbirfw.index.storage.manifest import Manifest, TilesRecord, ViewRecord
from cbirfw.index.storage.metadata import MetadataColumns
from cbirfw.index.storage.tables import FeatureTable, compute_presence_mask, load_fitted
from cbirfw.index.storage.thumbnails import delete_thumbnails
from cbirfw.index.update.planner import ViewPlan
from cbirfw.index.update.segments import SegmentBuilder, SegmentTask
from cbirfw.methods.extraction import Extractor, resize_for_extractors, run_extractors
from cbirfw.parallel.runtime import limit_blas_threads
from cbirfw.parallel.workers import get_thread_pool

_TILES_PER_BATCH = 32
_IMAGES_PER_COMMIT = 16


class _LongImage(NamedTuple):
    row: int
    size: tuple[int, int]
    tile_boxes: Array
    tile_keys: Array


@dataclass(frozen=True)
class TileIndexer:
    catalog: Catalog
    store: ArrayStore
    image_directory: Path
    index_directory: Path
    manifest: Manifest
    """The manifest being written, which already has its new listing, metadata and views."""
    progress: ProgressCallback

    def update_view(self, plan: ViewPlan) -> None:
        """Add tiles to the view, if it is a method's view for queries without a box, and is not imported."""
        manifest, view_text = self.manifest, str(plan.view)
        record = manifest.views.get(view_text)
        is_whole_image_view = any(views[:1] == [view_text] for views in manifest.methods.values())
        has_imported_table = any(table.is_imported for table in plan.tables)
        if not (is_whole_image_view and record and record.segments) or has_imported_table:
            return
        if not manifest.listing or record.listing != manifest.listing.keys:
            return
        if (record.tiles and record.tiles.is_complete) or not (images := self._find_long_images()):
            return
        tables = [FeatureTable(self.catalog, self.store, table) for table in record.tables]
        self._extract_missing_tiles(images, plan.extractors, tables)
        record.tiles = self._build_tile_segment(images, plan, record, tables)

    def _find_long_images(self) -> list[_LongImage]:
        assert self.manifest.facts
        metadata, listing = MetadataColumns(self.store, self.manifest.facts), self._get_listing()
        images = []
        for row in np.flatnonzero(is_long_image(metadata.widths, metadata.heights)).tolist():
            boxes = compute_tile_boxes(size := (int(metadata.widths[row]), int(metadata.heights[row])))
            images.append(_LongImage(row, size, boxes, make_tile_keys(int(listing.keys[row]), len(boxes))))
        return images

    def _extract_missing_tiles(
        self, images: Sequence[_LongImage], extractors: Sequence[Extractor], tables: Sequence[FeatureTable]
    ) -> None:
        """Append missing tile features. An image's tiles are written together, so one key tests for all."""
        listing, readers = self._get_listing(), [table.open_reader() for table in tables]
        distinct = {int(image.tile_keys[0]): image for image in images}
        has_features = compute_presence_mask(readers, np.array(list(distinct))).all(axis=0).tolist()
        missing = [
            image for image, is_present in zip(distinct.values(), has_features, strict=True) if not is_present
        ]
        results = get_thread_pool().map(partial(self._extract_tile_features, listing, extractors), missing)
        done_count = 0
        for batch in batched(zip(missing, results, strict=True), _IMAGES_PER_COMMIT, strict=False):
            if extracted := [(image, features) for image, features in batch if features]:
                keys = np.concatenate([image.tile_keys for image, _ in extracted])
                for index, (table, reader) in enumerate(zip(tables, readers, strict=True)):
                    if (is_new := ~reader.has_keys(keys)).any():
                        values = np.concatenate([features[index] for _, features in extracted])
                        table.append_shard(keys[is_new], values[is_new])
                # An older index may have cached a thumbnail of the full length.
                delete_thumbnails(self.index_directory, (int(listing.keys[image.row]) for image, _ in batch))
                self.catalog.commit()
            self.progress("Tiling long images", done_count := done_count + len(batch), len(missing))

    def _extract_tile_features(
        self, listing: Listing, extractors: Sequence[Extractor], image: _LongImage
    ) -> list[Array]:
        """Return (tiles, regions, dims) for each extractor; [] if the file is unreadable or has changed."""
        path, page_number = listing.get_path(image.row), int(listing.page_numbers[image.row])
        batches = []
        try:
            with open_image_stream(os.path.join(self.image_directory, path)) as file:
                if hash_file(file) + page_number - 1 != listing.keys[image.row]:
                    return []
                tiles = render_tiles(ImagePage(ImageDocument(file), page_number, repr(path)), image.size)
                for batch in batched(tiles, _TILES_PER_BATCH, strict=False):
                    inputs = [
                        resize_for_extractors(tile.name, tile.decode_square, tile.decode_preview, extractors)
                        for tile in batch
                    ]
                    batches.append(run_extractors(inputs, extractors))
        except OSError, MemoryError, ImageError:
            return []
        return [np.concatenate(values) for values in zip(*batches, strict=True)]

    def _build_tile_segment(
        self,
        images: Sequence[_LongImage],
        plan: ViewPlan,
        record: ViewRecord,
        tables: Sequence[FeatureTable],
    ) -> TilesRecord | None:
        readers = [table.open_reader() for table in tables]
        keys = np.concatenate([image.tile_keys for image in images])
        rows = np.concatenate([np.full(len(image.tile_keys), image.row, np.int64) for image in images])
        boxes = np.concatenate([image.tile_boxes for image in images])
        if not (has_features := compute_presence_mask(readers, keys).all(axis=0)).any():
            return None
        keys, fitted = keys[has_features], [load_fitted(self.store, names) for names in record.fitted]
        builder = SegmentBuilder(plan.view, [table.groups for table in record.tables], fitted)
        with limit_blas_threads():
            arrays = builder(
                SegmentTask(np.full(len(keys), -1), [reader.locate_keys(keys) for reader in readers])
            )
        return TilesRecord(
            segment=arrays.write(self.store, compute_checksum(keys)),
            rows=self.store.save_array(rows[has_features]),
            boxes=self.store.save_array(boxes[has_features]),
            is_complete=bool(has_features.all()),
        )

    def _get_listing(self) -> Listing:
        return Listing(self.store, self.manifest.listing)
