"""Parallel feature extraction into feature tables.

Workers run `hash_files` and `run_extraction_task` on chunks of files, and read nothing but the images.
`ExtractionScheduler` schedules those tasks and commits their results every few seconds.
"""

import logging
import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cbirfw.core.arrays import Array
from cbirfw.core.output import ProgressCallback
from cbirfw.errors import ImageError, InputError
from cbirfw.images import ImageDocument, open_image_stream
from cbirfw.images.renderer import RenderError, cancel_event, raise_if_cancelled
from cbirfw.index.storage.catalog import Catalog
from cbirfw.index.storage.listing import hash_file
from cbirfw.index.storage.metadata import MetadataRow, make_metadata_row
from cbirfw.index.storage.tables import FeatureTable, compute_presence_mask, make_ragged_array
from cbirfw.index.update.discovery import DirectoryWalk
from cbirfw.methods.extraction import (
    Extractor,
    ResizedImage,
    compute_probe_features,
    matches_probe_features,
    resize_for_extractors,
    run_extractors,
)
from cbirfw.parallel.workers import WorkerPool, get_thread_pool, open_process_pool, open_thread_pool

_PAGES_PER_BATCH = 32
_BLANK_PAGE = b"P5 1 1 255 \xff"
"""The placeholder for a corrupt page, so that later pages keep their numbers."""
_COMMIT_SECONDS, _COMMIT_BYTES = 3.0, 16 * 2**20
_MAX_CHUNK_FILES, _MAX_CHUNK_BYTES = 256, 16 * 2**20
_MIN_FILES_FOR_PROCESSES = 1500  # For fewer files, starting processes costs more than the GIL does.
_LARGE_IMAGE_THREADS = 12  # The decode budget admits no more, and each thread retains some memory.

type _MissingFeatures = tuple[tuple[int, ...], list[tuple[bytes, int]]]
"""Table IDs, and the (path, key) of each file that is missing from those tables."""


def hash_files(image_directory: bytes, paths: Sequence[bytes]) -> list[tuple[bytes, int | str]]:
    """Return each path with its key (content hash), or with an error message if it cannot be read."""
    results: list[tuple[bytes, int | str]] = []
    for path in paths:
        try:
            with open_image_stream(image_directory + b"/" + path) as file:
                results.append((path, hash_file(file)))
        except (OSError, MemoryError) as error:
            results.append((path, _format_read_error(error)))
    return results


class CancelEvent(threading.Event):
    """Cancels the tasks in this process. Another process unpickles a new event, which is never set."""

    def __reduce__(self) -> tuple[Any, ...]:
        return CancelEvent, ()


@dataclass(frozen=True)
class ExtractionTask:
    """A chunk of files, and the extractors to run on them."""

    image_directory: bytes
    files: list[tuple[bytes, int]]
    """Each path, and its key when it was hashed."""
    extractors: dict[int, Extractor]
    """By table ID."""
    defers_large_images: bool = False
    """Whether to return large images as `deferred_tasks`, for threads that share one memory budget."""
    cancel_event: CancelEvent = field(default_factory=CancelEvent)


@dataclass
class ExtractionResult:
    file_count: int
    keys: list[int] = field(default_factory=list)
    features: dict[int, Array] = field(default_factory=dict)
    """By table ID, with one row for each of `keys`."""
    metadata_rows: list[MetadataRow] = field(default_factory=list)
    page_counts: dict[int, int] = field(default_factory=dict)
    decode_errors: dict[int, str] = field(default_factory=dict)
    """Permanent errors, by key."""
    read_errors: dict[bytes, str] = field(default_factory=dict)
    """Transient errors, by path. The next update retries these files."""
    deferred_tasks: list[ExtractionTask] = field(default_factory=list)
    """One task for each deferred large image."""
    warnings: list[str] = field(default_factory=list)


class _DecodedPage(NamedTuple):
    """A page that is ready for `run_extractors`. Its `key` is `file_key` plus the zero-based page index."""

    file_key: int
    key: int
    resized: ResizedImage
    keypoints: dict[int, Array]


def run_extraction_task(task: ExtractionTask) -> ExtractionResult:
    """Extract the features of `task.files`. Pages are decoded in batches, which bounds the memory."""
    result, extractors = ExtractionResult(len(task.files)), list(task.extractors.values())
    completed_keys: set[int] = set()
    pages = chain.from_iterable(
        _iter_decoded_pages(task, path, file_key, result, completed_keys) for path, file_key in task.files
    )
    file_keys, keys, batches_by_table = [], [], defaultdict[int, list[Array]](list)
    while batch := _read_batch(pages, task.cancel_event):
        file_keys += [page.file_key for page in batch]
        keys += [page.key for page in batch]
        features = dict(
            zip(task.extractors, run_extractors([page.resized for page in batch], extractors), strict=True)
        )
        features |= {
            table_id: make_ragged_array([page.keypoints[table_id] for page in batch])
            for table_id in batch[0].keypoints
        }
        for table_id, values in features.items():
            batches_by_table[table_id].append(values)
    if rows := [row for row, file_key in enumerate(file_keys) if file_key in completed_keys]:
        result.keys = [keys[row] for row in rows]
        result.features = {
            table_id: np.concatenate(batches)[rows] for table_id, batches in batches_by_table.items()
        }
    return result


def _read_batch(pages: Iterator[_DecodedPage], event: CancelEvent) -> list[_DecodedPage]:
    with cancel_event.set(event):
        return list(islice(pages, _PAGES_PER_BATCH))


def _iter_decoded_pages(
    task: ExtractionTask, path: bytes, file_key: int, result: ExtractionResult, completed_keys: set[int]
) -> Iterator[_DecodedPage]:
    """Yield the pages of a file; then add its key to `completed_keys`, or record the error in `result`."""
    name, page_errors = repr(os.fsdecode(path)), dict[int, ImageError]()
    metadata_rows = []
    try:
        with open_image_stream(task.image_directory + b"/" + path) as file:
            if hash_file(file) != file_key:
                raise OSError(0, "it changed while it was being indexed")
            size, document = file.seek(0, os.SEEK_END), ImageDocument(file)
            if task.defers_large_images and document.is_large():
                result.deferred_tasks.append(
                    replace(task, files=[(path, file_key)], defers_large_images=False)
                )
                return
            for page in range(1, document.page_count + 1):
                raise_if_cancelled()
                try:
                    metadata_rows.append(
                        make_metadata_row(file_key + page - 1, document.read_metadata(page), size)
                    )
                    decoded = _decode_page(document, page, name, task.extractors)
                except RenderError:
                    raise
                except ImageError as error:
                    page_errors[page] = error
                    if len(page_errors) == document.page_count:
                        raise page_errors[1] from None
                    decoded = _decode_page(ImageDocument(_BLANK_PAGE), 1, name, task.extractors)
                yield _DecodedPage(file_key, file_key + page - 1, *decoded)
    except ImageError as error:
        result.decode_errors[file_key] = str(error)
    except (OSError, MemoryError) as error:
        result.read_errors[path] = _format_read_error(error)
    else:
        completed_keys.add(file_key)
        result.metadata_rows += metadata_rows
        if document.page_count > 1:
            result.page_counts[file_key] = document.page_count
        result.warnings += [
            f"page {page} of {name} is indexed as blank: {error}" for page, error in page_errors.items()
        ][:3]


def _decode_page(
    document: ImageDocument, page: int, name: str, extractors: Mapping[int, Extractor]
) -> tuple[ResizedImage, dict[int, Array]]:
    """Return the resized inputs of the descriptors, and the packed keypoints by table ID.

    Keypoints are extracted here, since a batch of images at their input size would take too much memory.
    """
    square, preview = partial(document.decode_square, page=page), partial(document.decode_preview, page=page)
    resized, keypoints = resize_for_extractors(name, square, preview, extractors.values()), {}
    for table_id, extractor in extractors.items():
        if local_features := extractor.local_features:
            pixels = np.array(document.decode_preview(local_features.input_size, page))
            with local_features.wrap_errors(name):
                keypoints[table_id] = local_features.extract_packed(pixels)
    return resized, keypoints


def _format_read_error(error: OSError | MemoryError) -> str:
    return f"cannot be read: {error.strerror if isinstance(error, OSError) else 'out of memory'}"


class ExtractionScheduler:
    """Hashes new and changed files, and extracts features for the keys that `tables` lack."""

    def __init__(
        self,
        catalog: Catalog,
        image_directory: Path,
        walk: DirectoryWalk,
        keys_by_path: dict[bytes, int],
        tables: Sequence[tuple[Extractor, FeatureTable]],
    ) -> None:
        """`keys_by_path` holds the keys of the unchanged files; the other files are added to it."""
        self.extracted_count = 0
        self._catalog, self._walk, self._keys_by_path = catalog, walk, keys_by_path
        self._image_directory = os.fsencode(image_directory)
        self._extractors = {table.record.id: extractor for extractor, table in tables}
        self._tables = {table.record.id: table for _, table in tables}
        self._readers = {table_id: table.open_reader() for table_id, table in self._tables.items()}
        self._handled_keys = set(catalog.get_mapping("broken"))  # undecodable, or already scheduled
        self._pending_paths: list[bytes] = []
        self._pending_results: list[ExtractionResult] = []
        self._deferred_tasks: list[ExtractionTask] = []
        self._cancel_event = CancelEvent()
        self._done_count = 0
        self._files_per_chunk = _MAX_CHUNK_FILES

    def extract_missing(self, cluster: WorkerPool | None, progress: ProgressCallback) -> None:
        """Fill the tables, on `cluster` if given, and otherwise in local threads or processes."""
        unhashed_paths = sorted(self._walk.files.keys() - self._keys_by_path.keys())
        known_missing = list(self._find_missing_features(self._keys_by_path))
        total = len(unhashed_paths) + sum(len(files) for _, files in known_missing)
        if not total:
            return
        needs_threads = any(
            descriptor and descriptor.in_process for _, descriptor, _ in self._extractors.values()
        )
        has_local_features = any(extractor.local_features for extractor in self._extractors.values())
        has_many_files = total >= _MIN_FILES_FOR_PROCESSES // (8 if has_local_features else 1)
        max_chunk_files = 32 if needs_threads or has_local_features else _MAX_CHUNK_FILES

        def report_progress() -> None:
            progress("Reading images", self._done_count, total)

        with self._open_workers(cluster, has_many_files and not needs_threads) as workers:
            self._files_per_chunk = max(1, min(max_chunk_files, total // (4 * workers.worker_count)))
            hashes = workers.map(
                partial(hash_files, self._image_directory), self._iter_chunks(unhashed_paths)
            )
            missing = chain(known_missing, chain.from_iterable(map(self._record_hashes, hashes)))
            tasks = self._iter_tasks(missing, defers_large_images=not cluster)
            self._collect_results(workers.map(run_extraction_task, tasks), report_progress)
        if self._deferred_tasks:
            with open_thread_pool(_LARGE_IMAGE_THREADS) as workers:
                self._collect_results(workers.map(run_extraction_task, self._deferred_tasks), report_progress)
        progress("Reading images", total, total)

    def _open_workers(
        self, cluster: WorkerPool | None, uses_processes: bool
    ) -> AbstractContextManager[WorkerPool]:
        if not (cluster or uses_processes):
            return nullcontext(get_thread_pool())
        # Another process may import another version of a descriptor, whose features must not be mixed in.
        extractors = list(self._extractors.values())
        check_code = partial(matches_probe_features, extractors, compute_probe_features(extractors))
        if not cluster:
            return open_process_pool(check_code)
        cluster.check_same_code(check_code)
        return nullcontext(cluster)

    def _collect_results(
        self, results: Generator[ExtractionResult], report_progress: Callable[[], None]
    ) -> None:
        report_progress()
        commit_time = time.monotonic()
        try:
            for result in results:
                self._pending_results.append(result)
                self._deferred_tasks += result.deferred_tasks
                self._done_count += result.file_count - len(result.deferred_tasks)
                for warning in result.warnings:
                    logging.getLogger("cbirfw").warning("%s", warning)
                byte_count = sum(
                    values.nbytes for pending in self._pending_results for values in pending.features.values()
                )
                if byte_count > _COMMIT_BYTES or time.monotonic() > commit_time + _COMMIT_SECONDS:
                    self._commit_results()
                    commit_time = time.monotonic()
                report_progress()
        except BaseException:
            self._cancel_event.set()  # Running tasks and their renderers would otherwise delay the exit.
            raise
        finally:
            results.close()
            self._commit_results()  # After Ctrl-C too, so that finished work is kept.

    def _record_hashes(self, hashes: list[tuple[bytes, int | str]]) -> list[_MissingFeatures]:
        readable = {path: file_key for path, file_key in hashes if isinstance(file_key, int)}
        self._walk.skip_reasons.update((path, reason) for path, reason in hashes if isinstance(reason, str))
        self._keys_by_path.update(readable)
        self._pending_paths += readable
        missing = list(self._find_missing_features(readable))
        self._done_count += len(hashes) - sum(len(files) for _, files in missing)
        # An empty task still triggers progress reports and commits when files were only renamed.
        return missing or [((), [])]

    def _find_missing_features(self, files: dict[bytes, int]) -> Iterator[_MissingFeatures]:
        """Yield one file for each unscheduled key that a table lacks, grouped by the tables that lack it."""
        paths, keys = list(files), np.fromiter(files.values(), np.int64, len(files))
        is_present = compute_presence_mask(list(self._readers.values()), keys)
        groups = defaultdict(list)
        for index in np.flatnonzero(~is_present.all(axis=0)).tolist():
            if (file_key := files[paths[index]]) not in self._handled_keys:
                self._handled_keys.add(file_key)
                groups[is_present[:, index].tobytes()].append((paths[index], file_key))
        for presence, group in groups.items():
            presence_by_table = zip(self._readers, presence, strict=True)
            yield tuple(table_id for table_id, has_key in presence_by_table if not has_key), sorted(group)

    def _iter_tasks(
        self, missing: Iterable[_MissingFeatures], defers_large_images: bool
    ) -> Iterator[ExtractionTask]:
        for table_ids, files in missing:
            for chunk in self._iter_chunks(files):
                extractors = {table_id: self._extractors[table_id] for table_id in table_ids}
                yield ExtractionTask(
                    self._image_directory, chunk, extractors, defers_large_images, self._cancel_event
                )

    def _iter_chunks[File: (bytes, tuple[bytes, int])](self, files: Sequence[File]) -> Iterator[list[File]]:
        """Yield chunks small enough that a hashed file is still in the page cache when it is decoded."""
        chunk: list[File] = []
        size = 0
        for file in files:
            if len(chunk) >= self._files_per_chunk or size >= _MAX_CHUNK_BYTES:
                yield chunk
                chunk, size = [], 0
            chunk.append(file)
            size += self._walk.files[file if isinstance(file, bytes) else file[0]][0]
        yield chunk

    def _commit_results(self) -> None:
        results, hashed_paths, self._pending_results, self._pending_paths = (
            self._pending_results,
            self._pending_paths,
            [],
            [],
        )
        try:
            self._write_results(results, hashed_paths)
        except BaseException:
            self._catalog.rollback()
            raise
        self._catalog.commit()

    def _write_results(self, results: list[ExtractionResult], hashed_paths: list[bytes]) -> None:
        self._catalog.add_files(
            (path, self._walk.files[path], self._keys_by_path[path]) for path in hashed_paths
        )
        for result in results:
            self._catalog.add_metadata(result.metadata_rows)
            self._catalog.update_mapping("paged", result.page_counts)
            self._catalog.update_mapping("broken", result.decode_errors)
            self._catalog.remove_files(result.read_errors)
            self._walk.skip_reasons.update(result.read_errors)
            self.extracted_count += len(result.keys)
        for table_id, table in self._tables.items():
            if table_results := [result for result in results if table_id in result.features]:
                keys = np.array([key for result in table_results for key in result.keys], np.int64)
                table.append_shard(
                    keys,
                    self._concatenate_features(
                        table_id, [result.features[table_id] for result in table_results]
                    ),
                )

    def _concatenate_features(self, table_id: int, arrays: list[Array]) -> Array:
        dims = sum(group.size for group in self._tables[table_id].record.groups)
        if dims and any(array.shape[-1] != dims for array in arrays):
            raise InputError(
                f"{self._extractors[table_id].descriptor} must return {dims} values for every image"
            )
        return np.concatenate(arrays)
