"""`Index`, the entry point for building, opening and searching an index.

`Index.build` continues in `index/update/run.py`, and `Index.search` in `search/`.

A *method* (`methods/method.py`) is the configuration of a search. Its *views* are pipelines from an image to
one vector for each region; the index stores each view's output, as an (images, regions, dims) array.
"""

import logging
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from cbirfw.core.arrays import Array, FeatureGroup
from cbirfw.core.boxes import FULL_BOX, validate_box
from cbirfw.core.output import ProgressCallback
from cbirfw.core.paths import (
    PathLike,
    PathPatterns,
    make_directory_key,
    normalize_patterns,
    normalize_relative_paths,
)
from cbirfw.core.validation import Weights, validate_integer, validate_weights
from cbirfw.duplicates.copies import Copy
from cbirfw.errors import InputError, StoreError
from cbirfw.index.storage.catalog import open_catalog, read_catalog_value, read_format_version, read_manifest
from cbirfw.index.storage.location import PAIR_CACHE_FILE_NAME, check_ownership, resolve_directories
from cbirfw.index.storage.metadata import Info
from cbirfw.index.storage.snapshot import Snapshot
from cbirfw.index.update.run import SkippedFile, UpdateReport, UpdateRequest, update_index
from cbirfw.index.update.writer import import_features
from cbirfw.layouts import Layout, Whole
from cbirfw.methods import Method, MethodLike, presets, resolve_method, to_method_list
from cbirfw.methods.syntax import qualify_shadowed_names
from cbirfw.parallel.cluster import Scheduler, connect_cluster
from cbirfw.parallel.workers import WorkerPool
from cbirfw.search import Hit, ImageLike, Match, Ranking, Search, SearchState
from cbirfw.search.context import SearchContext
from cbirfw.search.display import MAX_DISPLAYED_ITEMS, Gallery, make_gallery, render_hits
from cbirfw.search.explain import get_collection_notices
from cbirfw.search.filters import DateRangeLike, FilterConditions, find_allowed_rows, parse_conditions
from cbirfw.search.inputs import BoxedImage, encode_mask, parse_query_images, parse_query_vector
from cbirfw.search.query import validate_query
from cbirfw.search.ranker import rank_rows, remap_rows
from cbirfw.search.results import HitOrPath, make_hits, resolve_image_rows

logger = logging.getLogger("cbirfw")


class NamedFeatures(NamedTuple):
    """The feature vectors of every image, with labels for each axis. `Index.features` returns it.

    >>> features = index.features()
    >>> features.values[features.paths.index("bus/bus-01.jpg")]
    """

    paths: tuple[str, ...]
    """The path of each row."""
    values: Array
    """A float32 array of shape (len(paths), regions, dims)."""
    regions: tuple[str, ...]
    """The name of each region."""
    groups: tuple[FeatureGroup, ...]
    """The name and size of each consecutive slice of the last axis."""


class Index:
    """The feature vectors and metadata of the images in a directory. Create one with `build` or `open`.

    An instance reads one snapshot of the stored index, which has a row for each image, sorted by path.
    Each page of a multi-page file is an image.

    >>> index = Index.build("photos")
    >>> index.search("photos/bus/bus-01.jpg").top(20)
    """

    def __init__(
        self, snapshot: Snapshot, cluster: WorkerPool | None = None, method: Method | None = None
    ) -> None:
        """Wrap `snapshot`. `cluster` is a Dask pool; `method` is the default method, if already parsed.

        :meta private:
        """
        self.cluster = cluster
        self.report: UpdateReport | None = None
        """The report of the last update made through this object, if any."""
        self._snapshot, self._method = snapshot, method

    @classmethod
    def build(
        cls,
        folder: PathLike,
        path: PathLike | None = None,
        method: MethodLike | None = None,
        *,
        exclude: PathPatterns | None = None,
        only: PathPatterns | None = None,
        drop: MethodLike | Iterable[MethodLike] = (),
        prune: bool = False,
        repair: bool = False,
        progress: ProgressCallback | None = None,
        scheduler: Scheduler | None = None,
    ) -> Index:
        """Create or update the index of an image directory, and return it.

        Args:
            folder: the image directory.
            path: the index directory; by default, one in the user's data directory.
            method: the default `Method`, which sets the features and the distance; or its text form, or a
                preset name. It is stored; a new index uses `classic`.
            exclude: names, paths or glob patterns to omit, in addition to the stored ones. All stored data of
                the excluded files is erased. [] clears the stored patterns, and a "" entry clears the
                earlier ones.
            only: the files and subdirectories to index, instead of all. They are stored; [] clears them.
            drop: other methods to remove from the index.
            prune: free the disk space of deleted files and dropped methods immediately.
            repair: verify every checksum, retry the skipped files, and clear the cache of `duplicates`.
            progress: a callback, called as `progress(stage_name, completed, total)`.
            scheduler: a Dask client, or its scheduler's address, to run the work on.

        >>> Index.build("photos", method="hsiao", exclude=["drafts", "*.gif"])
        """
        resolved_method = None if method is None else resolve_method(method)
        folder, index_directory = resolve_directories(folder, path)
        request = UpdateRequest(
            folder,
            index_directory,
            method=resolved_method,
            drop=to_method_list(drop),
            exclude=None if exclude is None else normalize_patterns(exclude, folder),
            only=None if only is None else normalize_relative_paths(only, folder),
            prune=prune,
            repair=repair,
            cluster=connect_cluster(scheduler),
            progress=progress,
        )
        manifest, report = update_index(request)
        if repair:
            (index_directory / PAIR_CACHE_FILE_NAME).unlink(missing_ok=True)
        index = cls(Snapshot(folder, index_directory, manifest), request.cluster, resolved_method)
        index.report = report
        return index

    @classmethod
    def open(
        cls, folder: PathLike, path: PathLike | None = None, *, scheduler: Scheduler | None = None
    ) -> Index:
        """Open an existing index without updating it. Raise `StoreError` if there is none.

        Args:
            folder: the image directory.
            path: the index directory, as in `build`.
            scheduler: a Dask client or scheduler address, as in `build`.

        >>> index = Index.open("photos")
        """
        folder, index_directory = resolve_directories(folder, path)
        if (manifest := read_manifest(index_directory)) is None:
            problem = f"has no index in {index_directory}" if os.path.isdir(folder) else "is not a directory"
            raise StoreError(f"{folder} {problem}; `cbirfw index DIRECTORY` creates one")
        with open_catalog(index_directory) as catalog:
            check_ownership(catalog, folder, index_directory)
        return cls(Snapshot(folder, index_directory, manifest), connect_cluster(scheduler))

    @staticmethod
    def exists(folder: PathLike, path: PathLike | None = None) -> bool:
        """Return whether `open` would find an index.

        Args:
            folder: the image directory.
            path: the index directory, as in `build`.

        >>> Index.exists("photos")
        True
        """
        return read_manifest(resolve_directories(folder, path)[1]) is not None

    def __reduce__(self) -> tuple[Any, ...]:
        return Index, (self._snapshot, None, self._method)

    def __len__(self) -> int:
        """Return the number of rows. Each page of a multi-page file has one."""
        return len(self._snapshot.listing)

    def __repr__(self) -> str:
        return f"<Index of {len(self):,} images in {self.folder}>"

    @property
    def folder(self) -> Path:
        """The absolute path of the image directory."""
        return self._snapshot.image_directory

    @property
    def path(self) -> Path:
        """The absolute path of the index directory."""
        return self._snapshot.index_directory

    @property
    def format(self) -> int:
        """The version of the storage format. An update migrates an older one."""
        return read_format_version(self.path)

    @property
    def method(self) -> Method:
        """The default method: the last one that was passed to `build`."""
        self._method = self._method or Method.parse_stored(self._snapshot.manifest.method)
        return self._method

    @property
    def methods(self) -> list[str]:
        """The text forms of all stored methods."""
        return list(map(qualify_shadowed_names, self._snapshot.manifest.methods))

    @property
    def views(self) -> list[str]:
        """The text forms of the stored views: the feature pipelines whose output those methods search."""
        return list(self._snapshot.manifest.views)

    @property
    def paths(self) -> tuple[str, ...]:
        """The path of each row, relative to `folder`. A multi-page file has a row for each page."""
        return self._snapshot.listing.paths

    @property
    def keys(self) -> Array:
        """The content hash of each row, of shape (len(index),). Byte-identical files have equal keys."""
        return self._snapshot.listing.keys

    @property
    def skipped(self) -> list[SkippedFile]:
        """The files that the last update skipped, each with the reason."""
        return [SkippedFile(*file) for file in read_catalog_value(self.path, "skipped", [])]

    @property
    def only(self) -> list[str]:
        """The `only` paths that were passed to `build`; empty if the whole directory is indexed."""
        return list(read_catalog_value(self.path, "only", []))

    @property
    def exclude(self) -> list[str]:
        """The accumulated `exclude` patterns that were passed to `build`, oldest first."""
        patterns = read_catalog_value(self.path, "exclude", [])
        return [pattern for pattern in patterns if pattern != "."]  # 0.2.0 stored "" as "."

    @property
    def is_current(self) -> bool:
        """False once an update through another object or process has superseded this snapshot."""
        return read_manifest(self.path) == self._snapshot.manifest

    @property
    def listing_id(self) -> tuple[Path, str]:
        """An identifier that two snapshots of an index share exactly if their paths and keys are equal."""
        return self.path, str(self._snapshot.manifest.listing)

    @property
    def cameras(self) -> dict[str, int]:
        """The number of images by camera name, in descending order of that number."""
        return dict(self._snapshot.metadata.camera_counts) if self._snapshot.manifest.facts else {}

    def count(
        self,
        within: PathPatterns | None = None,
        *,
        taken: DateRangeLike | None = None,
        camera: str | None = None,
        added: DateRangeLike | None = None,
    ) -> int:
        """Return the number of images that pass the filters.

        Args:
            within: the path filter, as in `search`.
            taken: the capture-date filter, as in `search`.
            camera: the camera filter, as in `search`.
            added: the indexing-date filter, as in `search`.

        >>> undated_count = index.count() - index.count(taken="..")
        """
        return len(self._find_allowed_rows(within, taken, camera, added))

    def images(
        self,
        start: int = 0,
        stop: int | None = None,
        within: PathPatterns | None = None,
        *,
        taken: DateRangeLike | None = None,
        camera: str | None = None,
        added: DateRangeLike | None = None,
    ) -> list[Hit]:
        """Return the slice [start:stop] of the images that pass the filters, sorted by path.

        Args:
            start: the index of the first image to return.
            stop: the index after the last one; by default, there is no limit.
            within: the path filter, as in `search`.
            taken: the capture-date filter, as in `search`.
            camera: the camera filter, as in `search`.
            added: the indexing-date filter, as in `search`.

        >>> index.images(0, 20, within="trips")
        """
        stop = None if stop is None else validate_integer(stop, "stop", 0)
        rows = self._find_allowed_rows(within, taken, camera, added)
        return self.get_hits(rows[validate_integer(start, "start", 0) : stop])

    def info(self, image: HitOrPath) -> Info:
        """Return an image's metadata: `taken`, `camera`, `width`, `height`, `bytes` and `added`.

        Args:
            image: a hit, or the path of an indexed file.

        >>> index.info(hit).taken
        """
        return self._snapshot.get_info(self.get_rows(image)[0])

    def get_rows(self, image: HitOrPath) -> range:
        """Return the row of a hit, or the rows of all pages of a file. Raise `InputError` if not indexed.

        Args:
            image: a hit, or the path of an indexed file.

        >>> row = index.get_rows("bus/bus-01.jpg")[0]
        """
        return resolve_image_rows(self._snapshot, image)

    def get_hits(self, rows: ArrayLike) -> list[Hit]:
        """Return a `Hit` for each row.

        Args:
            rows: row indices, of shape (n,).

        >>> index.get_hits(index.rank([0], k=10).rows[0])
        """
        return make_gallery(self._snapshot, make_hits(self._snapshot.listing, rows))

    def search(
        self,
        image: BoxedImage | Iterable[BoxedImage] | None = None,
        *,
        text: str | None = None,
        vector: ArrayLike | None = None,
        box: Sequence[float] | None = None,
        region: str | None = None,
        mask: ImageLike | None = None,
        match: Match | None = None,
        weights: Weights | None = None,
        within: PathPatterns | None = None,
        taken: DateRangeLike | None = None,
        camera: str | None = None,
        added: DateRangeLike | None = None,
        method: MethodLike | None = None,
        progress: ProgressCallback | None = None,
    ) -> Search:
        """Start and return a search by one or more images, a text, or both.

        Args:
            image: a path, encoded bytes, a PIL image, an array or a hit; an (image, box) pair; or a list.
            text: a description of the images to find.
            vector: the query's features, for a method from `add_features`: (dims,) or (regions, dims).
            box: the query region, as (x0, y0, x1, y1) in fractions of the image's width and height.
            region: the query region by name, such as "center".
            mask: a query region of any shape, as an image or array that is white or non-zero inside it.
            match: whether the region must match at the "same" position in a result, or at "any". The
                default depends on the method's matcher; `Search.match` is the value in effect.
            weights: the initial weight of each feature group or region, by name or in order.
            within: restrict the results to these subdirectories, files or glob patterns.
            taken: restrict them to a capture date, such as "2019" or "2019-06-21", or to a range, such as
                "2019-06..2019-08", of which either end is optional. Undated images are excluded, and
                `Search.notices` counts them.
            camera: restrict them to a camera, by its name in `cameras` or by words of its make or model.
            added: like `taken`, for the date on which an image was first indexed.
            method: overrides the default method. If it is not stored, it is added, which updates the index.
            progress: the callback for that update, as in `build`.

        >>> index.search("van.jpg", box=(0.1, 0.2, 0.6, 0.9), within="trips", taken="2019-06..")
        >>> index.search([("a.jpg", (0, 0, 0.5, 0.5)), ("b.jpg", (0.4, 0.2, 0.9, 0.8))])
        """
        resolved_method = self._resolve_method(method)
        if text is not None and method is None and not resolved_method.supports_text:
            resolved_method = Method.parse(presets.TEXT_PRESET)
        state = SearchState.from_fields(
            method=resolved_method.spelled_out(),
            images=parse_query_images(self._snapshot, image),
            text=text,
            vector=None if vector is None else parse_query_vector(vector),
            box=None if box is None else validate_box(box),
            region=region,
            mask=None if mask is None else encode_mask(mask),
            match=match,
            weights=validate_weights(weights),
            **parse_conditions(self.folder, within, taken, camera, added),
        )
        return _log_notices(self._start_search(state, resolved_method, progress))

    def resume(
        self,
        saved: SearchState | PathLike,
        progress: ProgressCallback | None = None,
        *,
        within: PathPatterns | None = None,
        taken: DateRangeLike | None = None,
        camera: str | None = None,
        added: DateRangeLike | None = None,
    ) -> Search:
        """Restore and return a saved search, logging each of its `notices` as a warning.

        A filter that is passed replaces the saved one; "" clears `taken`, `camera` or `added`.

        Args:
            saved: a search's `state`, or the path of a file that `Search.save` wrote.
            progress: the callback for an update, as in `search`.
            within: the path filter, as in `search`.
            taken: the capture-date filter, as in `search`.
            camera: the camera filter, as in `search`.
            added: the indexing-date filter, as in `search`.

        >>> index.resume("vans.json", within="inbox").top(20)
        """
        state = saved if isinstance(saved, SearchState) else SearchState.load(saved)
        if conditions := parse_conditions(self.folder, within, taken, camera, added):
            state = state.change_filters(**conditions)
        collection_notices = get_collection_notices(state.collection, make_directory_key(self.folder))
        for notice in collection_notices:  # Logged first: it may explain why the search fails to start.
            logger.warning("%s", notice)
        search = self._start_search(state, Method.parse_stored(state.method), progress)
        return _log_notices(search, len(collection_notices))

    def rank(
        self,
        rows: ArrayLike,
        k: int | None = None,
        method: MethodLike | None = None,
        weights: Weights | None = None,
    ) -> Ranking:
        """Search by a batch of indexed images, which is faster than one `search` for each.

        The returned `rows` and `distances` have shape (len(rows), k). If the method has to be added, the
        returned rows refer to the updated index.

        Args:
            rows: the row indices of the query images, of shape (n,). Each query is a whole image.
            k: the number of results for each query; by default, `len(index)`.
            method: overrides the default method, as in `search`.
            weights: the feature-group or region weights, as in `search`.

        >>> index.rank(range(100), k=10).rows
        """
        resolved_method, listing = self._resolve_method(method), self._snapshot.listing
        query_rows = listing.validate_rows(rows, at_least=1)
        k = None if k is None else validate_integer(k, "k")
        self._ensure_method(resolved_method, has_box=False)
        query_rows = remap_rows(listing, query_rows, self._snapshot.listing)
        return rank_rows(self._snapshot, resolved_method, query_rows, k or len(self), weights)

    def duplicates(
        self,
        within: PathPatterns | None = None,
        *,
        similar: bool = False,
        identical: bool = False,
        progress: ProgressCallback | None = None,
    ) -> list[tuple[Copy, ...]]:
        """Return the groups of exact and edited copies, each with its best copy first. No file is modified.

        Only a member whose `is_redundant` is true can be deleted without loss. The groups are sorted by the
        total size of their redundant members, descending. The first call adds the method `detail` to the
        index; later calls compare only new images.

        Args:
            within: the path filter, as in `search`.
            similar: also group bursts and other similar images that are not copies of each other.
            identical: group only byte-identical files. This is fast, and does not add `detail`.
            progress: a callback, as in `build`.

        >>> [copy.path for group in index.duplicates() for copy in group if copy.is_redundant]
        """
        from cbirfw.duplicates.groups import find_duplicate_groups, find_identical_groups

        if identical and similar:
            raise InputError("identical=True cannot be combined with similar=True")
        if identical:
            self._snapshot.require_images()
        else:
            self._ensure_method(method := Method.parse_stored("detail"), False, progress)
        snapshot, rows = (
            self._snapshot,
            np.asarray(self._find_allowed_rows(within, None, None, None), np.intp),
        )
        if identical:
            groups = find_identical_groups(snapshot, rows)
        else:
            groups = find_duplicate_groups(snapshot, method, rows, similar, progress or (lambda *stage: None))

        def render_groups(displayed_groups: Sequence[tuple[Copy, ...]]) -> str:
            return "".join(render_hits(snapshot, group[:MAX_DISPLAYED_ITEMS]) for group in displayed_groups)

        return Gallery(groups, render_groups)

    def has_method(self, method: MethodLike) -> bool:
        """Return whether all views of a method are stored, so that no search with it needs an update.

        Args:
            method: a preset name, a text form or a `Method`.

        >>> index.has_method("hsiao")
        """
        return self._snapshot.has_views(resolve_method(method).views)

    def add(self, *methods: MethodLike, progress: ProgressCallback | None = None) -> None:
        """Update the index, and store the views of further methods. Later updates maintain them.

        Args:
            methods: preset names, text forms or `Method` objects.
            progress: a callback, as in `build`.

        >>> index.add("hsiao", "tian")
        """
        self._update(add=[resolve_method(method) for method in methods], progress=progress)

    def drop(self, method: MethodLike) -> None:
        """Remove a method, and the views that only it reads. `build(prune=True)` frees their disk space.

        Args:
            method: a stored method other than the default one.

        >>> index.drop("tian")
        """
        self._update(drop=[method])

    def features(self, method: MethodLike | None = None) -> NamedFeatures:
        """Return the feature vectors of every image in a method's whole-image view.

        Args:
            method: overrides the default method, as in `search`.

        >>> image_count, region_count, dims = index.features("hsiao").values.shape
        """
        self._ensure_method(resolved_method := self._resolve_method(method), has_box=False)
        stored_view = self._snapshot.get_view(resolved_method.view)
        values = stored_view.vectors.take_rows(np.arange(len(self)))
        return NamedFeatures(self.paths, values, stored_view.regions, stored_view.groups)

    def add_features(
        self, label: str, paths: Sequence[PathLike], vectors: ArrayLike, layout: Layout | None = None
    ) -> Method:
        """Store externally computed feature vectors, and return a method that searches them.

        Args:
            label: a name for the vectors. Other methods can refer to them as `imported('label')`.
            paths: the path of every indexed image, in the order of `vectors`.
            vectors: of shape (len(paths), dims), or (len(paths), regions, dims) with a `layout`.
            layout: the fixed layout that defines the regions; by default, `Whole()`.

        >>> index.search("a.jpg", method=index.add_features("mine", index.paths, vectors))
        """
        self.add(method := import_features(self._snapshot, label, layout or Whole(), paths, vectors))
        return method

    def preview(self, image: HitOrPath, longest: int = 1280) -> Image.Image:
        """Decode an image and return it upright, in sRGB.

        Args:
            image: a hit, or the path of an indexed file.
            longest: the maximum length of the longer side, in pixels.

        >>> index.preview("bus/bus-01.jpg", 640).save("preview.png")
        """
        page = self._snapshot.open_page(self.get_rows(image)[0])
        return page.decode_preview(validate_integer(longest, "longest"))

    def thumbnail(self, image: HitOrPath) -> bytes:
        """Return a cached JPEG thumbnail. That of a very long image shows the part at `hit.box`.

        Args:
            image: a hit, or the path of an indexed file.

        >>> Path("thumbnail.jpg").write_bytes(index.thumbnail(hit))
        """
        box = image.box if isinstance(image, Hit) else FULL_BOX
        return self._snapshot.get_thumbnail(self.get_rows(image)[0], box)

    def _find_allowed_rows(self, *filters: Any) -> range | Array:
        """Return the rows that pass `filters`: within, taken, camera and added, in that order."""
        return find_allowed_rows(self._snapshot, FilterConditions(**parse_conditions(self.folder, *filters)))

    def _resolve_method(self, method: MethodLike | None) -> Method:
        return self.method if method is None else resolve_method(method)

    def _start_search(self, state: SearchState, method: Method, progress: ProgressCallback | None) -> Search:
        validate_query(state, method)
        self._ensure_method(method, state.has_box, progress)
        if self.cluster:
            self.cluster.check_path_visible(self.path / "arrays")
        return Search(SearchContext(self._snapshot, method, state, self.cluster), state)

    def _ensure_method(self, method: Method, has_box: bool, progress: ProgressCallback | None = None) -> None:
        """Add `method` unless the views that a query with or without a box reads are already stored."""
        if self.cluster and not self.is_current:
            # Workers open arrays by file name, and another update may have deleted this snapshot's.
            self._snapshot = Index.open(self.folder, self.path)._snapshot
        self._snapshot.require_images()
        for view in (views := method.get_search_views(has_box)):
            view.prepare(progress)
        if not self._snapshot.has_views(views):
            logger.info("adding %s to the index of %s", method, self.folder)
            self.add(method, progress=progress)

    def _update(self, **changes: Any) -> None:
        request = UpdateRequest(self.folder, self.path, cluster=self.cluster, **changes)
        manifest, self.report = update_index(request)
        if manifest.method != self._snapshot.manifest.method:
            self._method = None
        self._snapshot = Snapshot(self.folder, self.path, manifest)


def _log_notices(search: Search, logged_count: int = 0) -> Search:
    """Log the notices of `search` after the first `logged_count` as warnings, and return `search`."""
    for notice in search.notices[logged_count:]:
        logger.warning("%s", notice)
    return search
