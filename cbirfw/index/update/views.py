"""Building a view from its feature tables, reusing what is still valid of its previous record.

`ViewBuilder` fits the transforms and the IVF-PQ quantizer, and splits the transformed rows into segments.
A segment is one array file of consecutive rows; an update rewrites only those whose rows have changed.
For local features, `InvertedIndexBuilder` fits a visual vocabulary and writes segments of postings.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from cbirfw.core.arrays import Array, Features
from cbirfw.core.output import ProgressCallback
from cbirfw.errors import InputError
from cbirfw.index.storage.arrays import ArrayStore, compute_checksum
from cbirfw.index.storage.ivfpq import MIN_IVFPQ_VECTORS, IVFPQQuantizer, compute_training_size
from cbirfw.index.storage.listing import Listing, find_sorted_indices
from cbirfw.index.storage.manifest import SegmentRecord, TransformProbe, ViewRecord
from cbirfw.index.storage.tables import TableReader, load_fitted, save_fitted
from cbirfw.index.storage.vectors import SegmentedVectors
from cbirfw.index.storage.views import (
    PROBE_IMAGE_COUNT,
    compute_fit_checksums,
    has_plugin_transform,
    matches_transform_probe,
    select_fit_keys,
)
from cbirfw.index.update.planner import ViewPlan
from cbirfw.index.update.segments import SegmentBuilder, SegmentTask
from cbirfw.local.inverted_index import Postings
from cbirfw.local.keypoints import count_packed_keypoints, unpack_keypoints
from cbirfw.local.vocabulary import Vocabulary
from cbirfw.parallel.workers import WorkerPool, get_thread_pool

_MAX_SEGMENT_BYTES, _MIN_SEGMENT_ROWS, _MAX_SEGMENT_ROWS = 32 * 2**20, 256, 2**16
_MAX_TRAINING_IMAGES, _MAX_TRAINING_KEYPOINTS = 1024, 65536
_MAX_SEGMENT_IMAGES, _IMAGES_PER_BATCH = 16384, 256
_MIN_SAMPLE_OVERLAP = 0.3  # The vocabulary is refitted if less of its training sample remains.
_MAX_DELETED_FRACTION = 0.2  # A segment of postings is rewritten if more of its images were deleted.


class _PostingsSegment(NamedTuple):
    array_names: dict[str, str]
    image_count: int


class InvertedIndexBuilder:
    """Builds a view of local features. An update computes postings only for the new images."""

    def __init__(self, store: ArrayStore, listing: Listing, plan: ViewPlan, reader: TableReader) -> None:
        self._store, self._listing, self._plan, self._reader = store, listing, plan, reader
        self._keys = np.unique(listing.keys)

    def build_view(self, previous: ViewRecord | None, progress: ProgressCallback) -> ViewRecord:
        """Return the new record, reusing the vocabulary and postings of `previous` while they are valid."""
        sample_keys = self._keys[:_MAX_TRAINING_IMAGES]
        if previous and self._can_reuse_fit(previous, sample_keys):
            fitted_keys, fitted = previous.fitted_keys, previous.fitted[0]
            segments = [
                segment for segment in map(self._compact_segment, previous.postings) if segment.image_count
            ]
        else:
            progress("Fitting to the collection", 0, 1)
            fitted_keys, fitted = self._store.save_array(sample_keys), self._fit_vocabulary(sample_keys)
            segments = []
            progress("Fitting to the collection", 1, 1)
        indexed_keys = [self._store.load_array(segment.array_names["keys"]) for segment in segments]
        new_keys = np.setdiff1d(self._keys, np.concatenate([self._keys[:0], *indexed_keys]))
        vocabulary = Vocabulary(**load_fitted(self._store, fitted))
        for start in range(0, len(new_keys), _MAX_SEGMENT_IMAGES):
            keys, batches = new_keys[start : start + _MAX_SEGMENT_IMAGES], []
            blocks = np.array_split(keys, -(-len(keys) // _IMAGES_PER_BATCH))
            for batch in get_thread_pool().map(partial(self._compute_postings, vocabulary), blocks):
                batches.append(batch)
                done_count = start + sum(len(postings.keys) for postings in batches)
                progress("Indexing local features", done_count, len(new_keys))
            # Merge trailing segments of similar size, so that many updates leave few segments.
            image_count = len(keys)
            while segments and segments[-1].image_count <= min(
                2 * image_count, _MAX_SEGMENT_IMAGES - image_count
            ):
                image_count += segments[-1].image_count
                batches.insert(0, self._load_postings(segments.pop().array_names))
            segments.append(self._merge_postings(batches))
        return ViewRecord(
            identity=self._plan.view.get_identity(),
            tables=self._plan.tables,
            listing=compute_checksum(self._listing.keys),
            fitted_keys=fitted_keys,
            fitted=[fitted],
            postings=[segment.array_names for segment in segments],
        )

    def _can_reuse_fit(self, previous: ViewRecord, sample_keys: Array) -> bool:
        """The sample is the smallest keys, so it changes as the collection grows, shrinks or is replaced."""
        fitted_keys = self._store.load_array(previous.fitted_keys)
        overlap = len(np.intersect1d(fitted_keys, sample_keys))
        return overlap >= _MIN_SAMPLE_OVERLAP * max(len(fitted_keys), len(sample_keys))

    def _fit_vocabulary(self, sample_keys: Array) -> dict[str, str]:
        rows = self._reader.read_features(sample_keys)
        counts = [count_packed_keypoints(row) for row in rows]
        stride = slice(None, None, sum(counts) // _MAX_TRAINING_KEYPOINTS + 1)
        vectors = np.concatenate([unpack_keypoints(row, stride).descriptors for row in rows])
        vocabulary = Vocabulary.fit(vectors, int(np.mean(counts) * len(self._keys)))
        return save_fitted(self._store, vocabulary._asdict())

    def _compute_postings(self, vocabulary: Vocabulary, keys: Array) -> Postings:
        return Postings.from_descriptors(
            vocabulary, keys, (unpack_keypoints(row).descriptors for row in self._reader.read_features(keys))
        )

    def _compact_segment(self, array_names: dict[str, str]) -> _PostingsSegment:
        keys = self._store.load_array(array_names["keys"])
        if np.isin(keys, self._keys, invert=True).mean() > _MAX_DELETED_FRACTION:
            return self._merge_postings([self._load_postings(array_names)])
        return _PostingsSegment(array_names, len(keys))

    def _load_postings(self, array_names: dict[str, str]) -> Postings:
        return Postings(**load_fitted(self._store, array_names))

    def _merge_postings(self, batches: Sequence[Postings]) -> _PostingsSegment:
        merged = Postings.from_segments(batches, self._keys)
        return _PostingsSegment(save_fitted(self._store, merged._asdict()), len(merged.keys))


class ViewBuilder:
    """Builds the view of `plan` for `listing`. `readers` has one reader for each of the plan's tables."""

    def __init__(
        self,
        store: ArrayStore,
        listing: Listing,
        plan: ViewPlan,
        readers: Sequence[TableReader],
        cluster: WorkerPool | None,
    ) -> None:
        self._store, self._listing, self._plan, self._readers = store, listing, plan, readers
        self._view, self._workers = plan.view, cluster or WorkerPool()
        self._groups = [table.groups for table in plan.tables]

    def build_view(self, previous: ViewRecord | None, progress: ProgressCallback) -> ViewRecord:
        """Return the new record, reusing the fit, quantizer and segments of `previous` while valid."""
        keys, sample_keys = self._listing.keys, self._listing.keys[self._listing.sample_rows]
        self._check_features_exist(keys)
        if previous and not _has_same_inputs(self._store, previous, self._plan):
            previous = None
        if self._plan.tables[0].is_ragged:
            index_builder = InvertedIndexBuilder(self._store, self._listing, self._plan, self._readers[0])
            return index_builder.build_view(previous, progress)
        quantizer_names: tuple[str, ...] = ()
        if previous and self._can_reuse_fit(previous, sample_keys):
            fitted_keys, fitted_names, quantizer_names = previous.fitted_keys, previous.fitted, previous.coder
        else:
            progress("Fitting to the collection", 0, 1)
            fitted_keys, fitted_names = self._store.save_array(sample_keys), self._fit_transforms(sample_keys)
            progress("Fitting to the collection", 1, 1)
        if previous and previous.fitted != fitted_names:
            previous = None
        fitted = [load_fitted(self._store, names) for names in fitted_names]
        builder = SegmentBuilder(self._view, self._groups, fitted)
        probe_keys = sample_keys[:PROBE_IMAGE_COUNT]
        probe_features = self._view.transform(self._read_features(probe_keys), fitted)
        quantizer_names = quantizer_names or self._train_quantizer(builder, sample_keys)
        row_bytes = probe_features.values[0].size * (4 if builder.quantization_step is None else 1)
        return ViewRecord(
            identity=self._view.get_identity(),
            tables=self._plan.tables,
            listing=compute_checksum(keys),
            fitted_keys=fitted_keys,
            fitted=fitted_names,
            regions=probe_features.regions,
            groups=probe_features.groups,
            segments=self._build_segments(builder, previous, quantizer_names, row_bytes, progress),
            coder=quantizer_names,
            probe=self._save_probe(probe_keys, probe_features) if has_plugin_transform(self._view) else None,
        )

    def _check_features_exist(self, keys: Array) -> None:
        """Check the imported tables. The others are complete, since a file that failed is not listed."""
        for extractor, table, reader in zip(
            self._plan.extractors, self._plan.tables, self._readers, strict=True
        ):
            if table.is_imported and (missing_rows := np.flatnonzero(~reader.has_keys(keys))).size:
                raise InputError(
                    f"{extractor.descriptor} has no features for {missing_rows.size} of the images, such as "
                    f"{self._listing.get_path(missing_rows[0])!r}; import the features of all images again"
                )

    def _can_reuse_fit(self, previous: ViewRecord, sample_keys: Array) -> bool:
        fitted_keys = self._store.load_array(previous.fitted_keys)
        overlap = len(np.intersect1d(fitted_keys, sample_keys, assume_unique=True))
        min_overlap = 1 - compute_refit_fraction(len(self._listing))
        return overlap >= min_overlap * max(len(fitted_keys), len(sample_keys))

    def _fit_transforms(self, sample_keys: Array) -> list[dict[str, str]]:
        if not self._view.transforms:
            return []
        features = self._read_features(select_fit_keys(self._view, sample_keys))
        return [save_fitted(self._store, state) for state in self._view.fit(features)]

    def _train_quantizer(self, builder: SegmentBuilder, sample_keys: Array) -> tuple[str, ...]:
        """Return the array names of a new IVF-PQ quantizer, or () if the view needs none.

        A float32 view never has one, and is always searched exactly.
        """
        region_count = 1 if self._view.joins_regions else len(self._view.layout.region_names())
        vector_count = len(self._listing) * region_count
        needs_codes = any(descriptor.needs_pq_codes for descriptor in self._view.descriptors)
        if builder.quantization_step is None or vector_count < MIN_IVFPQ_VECTORS or not needs_codes:
            return ()
        image_count = -(-compute_training_size(vector_count) // region_count)
        sample_keys = select_fit_keys(self._view, sample_keys)[:image_count]
        stored = builder.compute_vectors([reader.locate_keys(sample_keys) for reader in self._readers])
        quantizer = IVFPQQuantizer.train(
            stored.reshape(-1, stored.shape[-1]) * builder.quantization_step, vector_count
        )
        return tuple(map(self._store.save_array, quantizer.get_arrays()))

    def _save_probe(self, keys: Array, transformed: Features) -> TransformProbe:
        raw = self._read_features(keys)
        return TransformProbe(
            raw=self._store.save_array(raw.values),
            groups=raw.groups,
            transformed=self._store.save_array(transformed.values),
            fitting_code=compute_fit_checksums(self._view),
        )

    def _build_segments(
        self,
        builder: SegmentBuilder,
        previous: ViewRecord | None,
        quantizer_names: tuple[str, ...],
        row_bytes: int,
        progress: ProgressCallback,
    ) -> list[SegmentRecord]:
        """Return all segments, reusing the unchanged ones of `previous` and copying its other rows."""
        keys, store, previous_keys = self._listing.keys, self._store, self._listing.keys[:0]
        max_rows = min(max(_MAX_SEGMENT_BYTES // row_bytes, _MIN_SEGMENT_ROWS), _MAX_SEGMENT_ROWS)
        segment_keys = [keys[start:end] for start, end in pairwise(_iter_segment_boundaries(keys, max_rows))]
        checksums = list(map(compute_checksum, segment_keys))
        reuses_codes = previous is not None and previous.coder == quantizer_names
        reusable_segments = previous.segments if previous and reuses_codes else []
        records = {segment.keys: segment for segment in reusable_segments if segment.sums}
        if previous and store.is_intact(previous.listing):
            previous_vectors = SegmentedVectors.from_record(store, previous, builder.quantization_step)
            builder = replace(builder, previous_vectors=previous_vectors)
            previous_keys = store.load_array(previous.listing)
        if quantizer_names:
            quantizer = IVFPQQuantizer(*map(store.load_array, quantizer_names))
            builder = replace(builder, quantizer=quantizer, reuses_codes=reuses_codes)
        missing = {
            checksum: key_batch
            for checksum, key_batch in zip(checksums, segment_keys, strict=True)
            if checksum not in records
        }
        if missing:
            self._workers.check_path_visible(store.directory)
        tasks = self._iter_segment_tasks(missing.values(), previous_keys)
        total, done_count = sum(map(len, missing.values())), 0
        for checksum, arrays in zip(missing, self._workers.map(builder, tasks), strict=True):
            records[checksum] = arrays.write(store, checksum)
            progress("Preparing to search", done_count := done_count + records[checksum].rows, total)
        return [records[checksum] for checksum in checksums]

    def _iter_segment_tasks(
        self, segment_keys: Iterable[Array], previous_keys: Array
    ) -> Iterator[SegmentTask]:
        sorted_keys = previous_keys[order := previous_keys.argsort()]
        rows_by_rank = np.append(order, -1)
        for keys in segment_keys:
            rows = rows_by_rank[find_sorted_indices(sorted_keys, keys)]
            yield SegmentTask(rows, [reader.locate_keys(keys[rows < 0]) for reader in self._readers])

    def _read_features(self, keys: Array) -> Features:
        return self._view.concatenate_features(
            [reader.read_features(keys) for reader in self._readers], self._groups
        )


def compute_refit_fraction(image_count: int) -> float:
    """Return the fraction of the training sample that must change before the transforms are refitted.

    The cost of a refit is proportional to `image_count`, so the threshold grows with it: from 2 % up to
    10,000 images to 20 % from a million.
    """
    return float(np.clip(0.02 * (image_count / 10_000) ** 0.5, 0.02, 0.2))


def is_up_to_date(store: ArrayStore, record: ViewRecord, plan: ViewPlan, listing_keys: str) -> bool:
    """Return whether `ViewBuilder.build_view` would change nothing. Format 1 segments lack checksums."""
    is_complete = record.listing == listing_keys and all(segment.sums for segment in record.segments)
    return is_complete and _has_same_inputs(store, record, plan)


def _has_same_inputs(store: ArrayStore, record: ViewRecord, plan: ViewPlan) -> bool:
    """Return whether `record` was built from the tables of `plan`, by the current code of its transforms."""
    has_same_parts = (record.identity, record.tables) == (plan.view.get_identity(), plan.tables)
    return has_same_parts and matches_transform_probe(store, plan.view, record)


def _iter_segment_boundaries(keys: Array, max_rows: int) -> Iterator[int]:
    """Yield the row offsets of the segment boundaries, from 0 to `len(keys)`, by content-defined chunking.

    Each boundary is at the smallest key of a window. An inserted image then moves only the nearby
    boundaries, and all other segments can be reused.
    """
    yield (boundary := 0)
    while len(keys) - boundary > max_rows:
        boundary += max_rows // 4 + int(keys[boundary + max_rows // 4 : boundary + max_rows].argmin())
        yield boundary
    yield len(keys)
