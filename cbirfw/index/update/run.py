"""The entry point of an index update, and its report.

The stages are: list the files (`discovery`), select feature tables (`planner`), extract missing features
(`extraction`), build the views (`views`), write `metadata` and `tiles`, and delete old data (`cleanup`).

A feature table caches one descriptor's raw output by key (content hash), which avoids decoding again.
A view is those features after the fitted transforms, with a row for each entry of the listing (the sorted
paths). The catalog is the SQLite database, and its manifest names all arrays that a search reads.

Features are committed as they are extracted, invisibly to readers, so an interrupted update loses little.
A final transaction replaces the manifest, which publishes all changes atomically.
"""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import filterfalse
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cbirfw.core.output import ProgressCallback
from cbirfw.errors import InputError, StoreError, WorkerError
from cbirfw.index.registry import delete_evaluation_caches
from cbirfw.index.storage.arrays import ArrayStore
from cbirfw.index.storage.catalog import Catalog
from cbirfw.index.storage.listing import Listing, find_indices
from cbirfw.index.storage.location import check_ownership, set_image_directory
from cbirfw.index.storage.manifest import ListingRecord, Manifest
from cbirfw.index.storage.metadata import MetadataColumns
from cbirfw.index.storage.tables import FeatureTable, compute_presence_mask
from cbirfw.index.storage.thumbnails import delete_all_thumbnails
from cbirfw.index.update.cleanup import (
    RETENTION_DAYS,
    delete_expired_data,
    drop_corrupt_arrays,
    has_new_pattern,
    merge_patterns,
    record_orphaned_keys,
    schedule_erasure,
    strip_view,
    write_index_pointer,
)
from cbirfw.index.update.discovery import UNSUPPORTED_PREFIX, DirectoryWalk, filter_ambiguous_files
from cbirfw.index.update.extraction import ExtractionScheduler
from cbirfw.index.update.metadata import write_metadata_columns
from cbirfw.index.update.planner import TablePlanner, ViewPlan, ViewSelection
from cbirfw.index.update.repair import DecoderUpgrade, repair_catalog
from cbirfw.index.update.tiles import TileIndexer
from cbirfw.index.update.views import ViewBuilder, is_up_to_date
from cbirfw.index.update.writer import open_for_writing
from cbirfw.methods import Method, MethodLike, presets
from cbirfw.methods.extraction import Extractor
from cbirfw.parallel.runtime import limit_blas_threads
from cbirfw.parallel.workers import WorkerPool

log = logging.getLogger("cbirfw")


class SkippedFile(NamedTuple):
    """A file or directory that an update could not index.

    >>> SkippedFile("clip.mov", "unsupported: video").is_unsupported
    True
    """

    path: str
    """The path relative to the image directory."""
    reason: str
    """The cause, as a message for the user."""

    @property
    def is_unsupported(self) -> bool:
        """Whether the file has a format that cbirfw does not read, such as video."""
        return self.reason.startswith(UNSUPPORTED_PREFIX)


@dataclass(frozen=True)
class UpdateReport:
    """The outcome of an update, available as `Index.report`.

    >>> print(UpdateReport(indexed=45, added=5, removed=0, extracted_count=5, skipped=[]))
    45 indexed (5 added, 0 removed), 0 skipped, 0 unsupported (such as video)
    """

    indexed: int
    """The number of files in the index after the update."""
    added: int
    """The number of new paths. A renamed file counts as both added and removed."""
    removed: int
    """The number of paths that left the index."""
    extracted_count: int
    """The number of images and pages whose features were extracted."""
    skipped: list[SkippedFile]
    """The files that could not be indexed, sorted by path."""

    def __str__(self) -> str:
        unsupported_count = sum(file.is_unsupported for file in self.skipped)
        return (
            f"{self.indexed:,} indexed ({self.added:,} added, {self.removed:,} removed), "
            f"{len(self.skipped) - unsupported_count:,} skipped, "
            f"{unsupported_count:,} unsupported (such as video)"
        )


@dataclass(frozen=True)
class UpdateRequest:
    """The arguments of an update. See `Index.build`; `add` lists further methods to store."""

    image_directory: Path
    index_directory: Path
    method: Method | None = None
    """The new default method of the index. None keeps the stored one."""
    add: Sequence[Method] = ()
    drop: Sequence[MethodLike] = ()
    exclude: Sequence[str] | None = None
    only: Sequence[str] | None = None
    prune: bool = False
    repair: bool = False
    cluster: WorkerPool | None = None
    progress: ProgressCallback | None = None


def update_index(request: UpdateRequest) -> tuple[Manifest, UpdateReport]:
    """Create or update an index under the writer lock; return its new manifest and a report."""
    try:
        os.scandir(request.image_directory).close()
    except FileNotFoundError:
        raise InputError(
            f"{request.image_directory} does not exist "
            "(is its drive mounted? if it has moved, index the new path)"
        ) from None
    except OSError as error:
        raise InputError(f"cannot read the directory {request.image_directory}: {error.strerror}") from None
    if request.repair:
        repair_catalog(request.index_directory)
    directories = request.image_directory, request.index_directory
    with open_for_writing(*directories, request.only) as (catalog, store):
        check_ownership(catalog, *directories)
        previous_method = catalog.get_value("method", presets.DEFAULT_PRESET)
        try:
            return _Update(request, catalog, store).run()
        except StoreError, WorkerError, OSError:
            raise  # The method is not the cause, so the next update resumes with it.
        except Exception:
            # Restore the default method, so that later updates do not fail on the new one.
            catalog.rollback()
            catalog.set_value("method", previous_method)
            catalog.commit()
            raise


class _Update:
    """One update of a locked index. The constructor lists the files.

    `keys_by_path` maps each indexed path to its key (content hash), and the stages modify it in place.
    The catalog value "unpublished" is true while the catalog has changes that the manifest lacks.
    """

    def __init__(self, request: UpdateRequest, catalog: Catalog, store: ArrayStore) -> None:
        self._request, self._catalog, self._store = request, catalog, store
        self._progress = request.progress or (lambda stage, done, total: None)
        manifest = catalog.get_manifest()
        if manifest and manifest.listing and request.add:
            # Do not parse the default method: it may need a plug-in that is not loaded.
            self._method_text, default_methods = None, list[Method]()
        else:
            method = request.method or Method.parse_stored(
                catalog.get_value("method", presets.DEFAULT_PRESET)
            )
            self._method_text, default_methods = method.get_stored_text(), [method]
        self._manifest = manifest or Manifest(method=str(self._method_text))
        self._selection = ViewSelection(
            self._manifest, [*default_methods, *request.add], is_explicit=bool(request.method or request.add)
        )
        self._exclude = merge_patterns(catalog.get_value("exclude", []), request.exclude)
        self._only = catalog.get_value("only", []) if request.only is None else request.only
        self._progress("Finding files", 0, 1)
        self._walk = DirectoryWalk(request.image_directory, self._exclude, self._only)
        self._progress("Finding files", 1, 1)
        filter_ambiguous_files(self._walk, catalog, self._progress)

    def run(self) -> tuple[Manifest, UpdateReport]:
        """Run all stages; return the published manifest and the report."""
        request, catalog, store, manifest = self._request, self._catalog, self._store, self._manifest
        directories = request.image_directory, request.index_directory
        self._check_images_exist()
        self._warn_unmatched_patterns()
        previous_arrays = set(manifest.list_array_names())
        self._begin_update()
        has_corrupt_arrays = drop_corrupt_arrays(catalog, store, manifest, request.repair)
        upgrade = DecoderUpgrade(catalog, store, manifest)
        keys_by_path = self._find_unchanged_files()
        has_new_files = len(keys_by_path) < len(self._walk.files)
        has_new_exclusion = has_new_pattern(catalog, self._exclude)
        if has_corrupt_arrays or request.repair or has_new_exclusion or has_new_files:
            catalog.set_value("unpublished", True)
        catalog.commit()

        planner = TablePlanner(catalog, store, request.image_directory, self._walk.files, request.progress)
        plans = self._selection.plan_views(planner, files_changed=catalog.get_value("unpublished"))
        if self._method_text:
            catalog.set_value("method", self._method_text)
        catalog.set_value("exclude", self._exclude)
        catalog.set_value("only", self._only)
        catalog.commit()
        if self._exclude:
            write_index_pointer(*directories, logs_warning=has_new_exclusion)

        counts, previous_listing = (0, 0, 0), manifest.listing  # added, removed, extracted
        if catalog.get_value("unpublished") or not all(map(self._is_view_current, plans)):
            plans, extracted_count = self._extract_with_fallback(plans, keys_by_path)
            if upgrade.invalidate_stale_features(*directories, keys_by_path, self._progress):
                plans, reextracted_count = self._extract_with_fallback(plans, keys_by_path)
                extracted_count += reextracted_count
                manifest.facts = None  # The metadata columns are rewritten too.
            self._skip_files_without_features(plans, keys_by_path)
            counts = *self._update_listing_and_views(plans, keys_by_path), extracted_count
        else:
            self._skip_undecodable_files(keys_by_path)
        self._update_metadata(previous_listing)
        manifest.method = self._method_text or manifest.method
        self._selection.record_methods()
        self._update_tiles(plans)
        skipped = [
            SkippedFile(os.fsdecode(path), reason) for path, reason in sorted(self._walk.skip_reasons.items())
        ]
        catalog.set_value("skipped", skipped)
        catalog.set_value("manifest", manifest.model_dump())
        catalog.set_value("unpublished", False)
        upgrade.record_version()
        store.retire_arrays(previous_arrays - set(manifest.list_array_names()))
        catalog.commit()  # Readers see the update from here on.

        if catalog.get_value("erase"):  # Set by `schedule_erasure`.
            delete_evaluation_caches(request.image_directory, self._exclude, request.index_directory)
        delete_expired_data(catalog, store, request.index_directory, manifest, request.prune)
        return manifest, UpdateReport(len(keys_by_path), *counts, skipped)

    def _check_images_exist(self) -> None:
        """Raise InputError if no image was found (unless pruning), or if the cluster cannot read them."""
        image_directory, skipped = self._request.image_directory, self._walk.skip_reasons
        if self._walk.files:
            if self._request.cluster:
                self._request.cluster.check_path_visible(
                    image_directory / os.fsdecode(next(iter(self._walk.files)))
                )
        elif not self._manifest.listing:
            example = next((f" ({os.fsdecode(path)!r}: {reason})" for path, reason in skipped.items()), "")
            raise InputError(f"there are no images in {image_directory}{example}")
        elif self._request.exclude and self._walk.excluded_paths and not self._request.prune:
            raise InputError(
                f"the exclusions {self._exclude} leave no images in {image_directory}, "
                "so they were not applied; use --prune to empty the index"
            )
        elif not self._request.prune:
            raise InputError(
                f"there are no images in {image_directory} now (is its drive mounted?), "
                "so the index was not changed; if they were deleted, use --prune"
            )

    def _warn_unmatched_patterns(self) -> None:
        """Warn only about this request's patterns: a stored one would warn at every update."""
        for pattern in self._walk.unmatched_patterns:
            if pattern in (self._request.exclude or ()):
                log.warning("the exclusion %r matches nothing in %s", pattern, self._request.image_directory)

    def _begin_update(self) -> None:
        """Commit a manifest, so that a new index opens after a failure; apply `repair` and `drop`."""
        set_image_directory(self._catalog, self._request.image_directory)
        self._catalog.set_value("manifest", self._manifest.model_dump())
        self._catalog.commit()
        if self._request.repair:
            self._catalog.replace_mapping("broken", {})  # Clear the decode errors, to retry those files.
            delete_all_thumbnails(self._request.index_directory)
        for method in self._request.drop:
            self._selection.drop_method(method)

    def _find_unchanged_files(self) -> dict[bytes, int]:
        """Return the keys of the files whose size, mtime and ctime are unchanged; delete other records."""
        files, keys_by_path, stale_paths = self._walk.files, {}, []
        for path, size, mtime, ctime, key in self._catalog.iter_files():
            if files.get(path) == (size, mtime, ctime):
                keys_by_path[path] = key
            else:
                stale_paths.append(path)
        if stale_paths:
            self._catalog.remove_files(stale_paths)
            self._catalog.set_value("unpublished", True)
        return keys_by_path

    def _is_view_current(self, plan: ViewPlan) -> bool:
        record, listing = self._manifest.views.get(str(plan.view)), self._manifest.listing
        if not record or not listing:
            return False
        return is_up_to_date(self._store, record, plan, listing.keys)

    def _get_extracted_tables(self, plans: list[ViewPlan]) -> list[tuple[Extractor, FeatureTable]]:
        """Return the distinct tables of `plans` with their extractors, omitting imported tables."""
        pairs = {
            table.id: (extractor, table)
            for plan in plans
            for extractor, table in zip(plan.extractors, plan.tables, strict=True)
        }
        return [
            (extractor, FeatureTable(self._catalog, self._store, table))
            for extractor, table in pairs.values()
            if not table.is_imported
        ]

    def _extract_with_fallback(
        self, plans: list[ViewPlan], keys_by_path: dict[bytes, int]
    ) -> tuple[list[ViewPlan], int]:
        """Return the plans whose tables are now complete, and the number of images extracted.

        If extraction raises InputError, it is retried without the optional views of `ViewSelection`.
        """
        required = list(filter(self._selection.is_required, plans))
        try:
            return plans, self._extract_features(plans, keys_by_path)
        except InputError as error:
            if len(required) == len(plans):
                raise
            extracted_count = self._extract_features(required, keys_by_path)
            log.warning("the other methods are kept, but were not updated (--drop removes one): %s", error)
            return required, extracted_count

    def _extract_features(self, plans: list[ViewPlan], keys_by_path: dict[bytes, int]) -> int:
        scheduler = ExtractionScheduler(
            self._catalog,
            self._request.image_directory,
            self._walk,
            keys_by_path,
            self._get_extracted_tables(plans),
        )
        scheduler.extract_missing(self._request.cluster, self._progress)
        return scheduler.extracted_count

    def _skip_undecodable_files(self, keys_by_path: dict[bytes, int]) -> None:
        if decode_errors := self._catalog.get_mapping("broken"):
            for path in [path for path, key in keys_by_path.items() if key in decode_errors]:
                self._walk.skip_reasons[path] = decode_errors[keys_by_path.pop(path)]

    def _skip_files_without_features(self, plans: list[ViewPlan], keys_by_path: dict[bytes, int]) -> None:
        """Move the files that lack features from `keys_by_path` to the skipped files.

        Only one file per key is read. If that read failed, the next update retries all of its copies.
        """
        self._skip_undecodable_files(keys_by_path)
        paths, keys = list(keys_by_path), np.fromiter(keys_by_path.values(), np.int64, len(keys_by_path))
        has_features = compute_presence_mask(
            [table.open_reader() for _, table in self._get_extracted_tables(plans)], keys
        ).all(axis=0)
        missing_paths = [paths[index] for index in np.flatnonzero(~has_features)]
        self._catalog.remove_files(missing_paths)
        for path in missing_paths:
            self._walk.skip_reasons.setdefault(
                path, "an identical file could not be read; the next update retries it"
            )
            del keys_by_path[path]

    def _update_metadata(self, previous_listing: ListingRecord | None) -> None:
        """Write the metadata columns, reusing the rows of `previous_listing` if they are complete."""
        manifest, request, store = self._manifest, self._request, self._store
        record = manifest.facts if previous_listing and not request.repair else None
        if record and record.is_complete and manifest.listing == previous_listing:
            return
        columns = MetadataColumns(store, record) if record and record.is_complete else None
        old, new = Listing(store, previous_listing), Listing(store, manifest.listing)
        manifest.facts = write_metadata_columns(
            self._catalog, store, request.image_directory, self._walk, old, columns, new, self._progress
        )

    def _update_tiles(self, plans: list[ViewPlan]) -> None:
        self._catalog.commit()  # An open transaction could lock readers out.
        directories = self._request.image_directory, self._request.index_directory
        indexer = TileIndexer(self._catalog, self._store, *directories, self._manifest, self._progress)
        for plan in plans:
            with self._selection.suppress_if_optional(str(plan.view)):
                indexer.update_view(plan)

    def _update_listing_and_views(
        self, plans: list[ViewPlan], keys_by_path: dict[bytes, int]
    ) -> tuple[int, int]:
        """Put the new listing and views in the manifest; return the counts of added and removed paths."""
        manifest, catalog, store = self._manifest, self._catalog, self._store
        catalog.commit()  # An open transaction could lock readers out while the views are built.
        previous_listing = Listing(store, manifest.listing)
        manifest.listing = Listing.write(store, keys_by_path, catalog.get_mapping("paged"))
        listing = Listing(store, manifest.listing)
        removed_keys = record_orphaned_keys(catalog, store, listing.keys)
        if schedule_erasure(catalog, self._request.image_directory, self._walk, self._exclude, removed_keys):
            for view_text, record in manifest.views.items():
                manifest.views[view_text] = strip_view(record, manifest.listing.keys)
        catalog.commit()
        for plan in plans if keys_by_path else ():
            with self._selection.suppress_if_optional(view_text := str(plan.view)):
                readers = [FeatureTable(catalog, store, table).open_reader() for table in plan.tables]
                builder = ViewBuilder(store, listing, plan, readers, self._request.cluster)
                with limit_blas_threads():
                    manifest.views[view_text] = builder.build_view(
                        manifest.views.get(view_text), self._progress
                    )
        if not keys_by_path and self._request.prune:
            manifest.views.clear()
            manifest.methods.clear()
        removed_paths = set(
            map(os.fsdecode, filterfalse(keys_by_path.__contains__, previous_listing.encoded_paths))
        )
        if not self._request.prune and self._request.exclude is None and not self._only:
            _warn_emptied_directories(previous_listing, listing, removed_paths)
        kept_count = int((previous_listing.page_numbers == 1).sum()) - len(removed_paths)
        return len(keys_by_path) - kept_count, len(removed_paths)


def _warn_emptied_directories(previous: Listing, current: Listing, removed_paths: set[str]) -> None:
    """Warn if a subdirectory lost all of its images and they did not move: a drive may be unmounted."""
    if not removed_paths:
        return
    orphaned_paths = [
        path
        for path in previous.get_paths(np.flatnonzero(find_indices(current.keys, previous.keys) < 0))
        if path in removed_paths
    ]
    directories = {os.path.dirname(path) for path in orphaned_paths} - {""}
    if emptied := sorted(
        directory for directory in directories if not current.find_directory_rows(directory)
    ):
        log.warning(
            "%r%s no longer holds images (is a drive not mounted?); their features are kept for %d days",
            emptied[0],
            f", like {len(emptied) - 1} more directories," if emptied[1:] else "",
            RETENTION_DAYS,
        )
