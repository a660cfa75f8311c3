"""Planning of an update: which views to build, and which feature tables they use.

Probe features are an extractor's output for a few fixed synthetic images. A table stores them, and is reused
only if its extractor still reproduces them, which detects a change to the extractor's code.
"""

import logging
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np
import xxhash

from cbirfw.core.arrays import Array, Pixels, validate_fitted_state
from cbirfw.core.boxes import FULL_BOX
from cbirfw.core.output import ProgressCallback
from cbirfw.core.paths import resolve_path
from cbirfw.descriptors import Descriptor
from cbirfw.descriptors.base import crop_to_square
from cbirfw.errors import ImageError, InputError
from cbirfw.images import ImageDocument, read_image_bytes
from cbirfw.index.storage.arrays import ArrayStore
from cbirfw.index.storage.catalog import Catalog
from cbirfw.index.storage.manifest import Manifest, TableRecord
from cbirfw.index.storage.tables import load_fitted, matches_extractor, restore_extractors, save_fitted
from cbirfw.index.update.discovery import DirectoryWalk
from cbirfw.methods import Method, MethodLike, View, resolve_method
from cbirfw.methods.extraction import Extractor, compute_probe_features
from cbirfw.methods.syntax import parse_view_parts

FIT_SAMPLE_SIZE = 256


@dataclass(frozen=True)
class ViewPlan:
    """A view, its extractors (its layout and descriptor pairs), and the feature table of each."""

    view: View
    extractors: list[Extractor]
    tables: list[TableRecord]


@dataclass(frozen=True)
class TablePlanner:
    """Finds or creates the feature tables of views. `files` are the candidates for training samples."""

    catalog: Catalog
    store: ArrayStore
    image_directory: Path
    files: Collection[bytes]
    progress: ProgressCallback | None

    def plan_view(self, view: View) -> ViewPlan:
        view.prepare(self.progress)
        extractors, descriptor_count = view.extractors, len(view.descriptors) or 1
        by_descriptor = [
            self._select_tables(extractors[offset::descriptor_count]) for offset in range(descriptor_count)
        ]
        pairs = [pair for by_layout in zip(*by_descriptor, strict=True) for pair in by_layout]
        return ViewPlan(view, [extractor for extractor, _ in pairs], [table for _, table in pairs])

    def _select_tables(self, extractors: list[Extractor]) -> list[tuple[Extractor, TableRecord]]:
        """Return each of `extractors`, which share one descriptor, fitted if necessary, with its table."""
        descriptor, fitted, sample_size = extractors[0].descriptor, dict[str, str](), 0
        previous_tables = [
            table
            for table in self.catalog.list_tables()
            if table.descriptor == extractors[0].get_identities()[1]
        ]
        if descriptor and not descriptor.is_computed_from_pixels:
            return [(extractor, _find_imported_table(extractor, previous_tables)) for extractor in extractors]
        if descriptor and descriptor.needs_fit:
            fitted, sample_size = self._get_or_fit_state(descriptor, extractors, previous_tables)
            descriptor = descriptor.with_state(load_fitted(self.store, fitted))
            extractors = [extractor._replace(descriptor=descriptor) for extractor in extractors]
        # Computed lazily: a model need not be loaded if its tables exist.
        get_probe_features = cache(partial(compute_probe_features, extractors))
        return [
            (extractor, self._get_or_create_table(extractor, get_probe_features, index, fitted, sample_size))
            for index, extractor in enumerate(extractors)
        ]

    def _get_or_create_table(
        self,
        extractor: Extractor,
        get_probe_features: Callable[[], Sequence[Array]],
        index: int,
        fitted: dict[str, str],
        sample_size: int,
    ) -> TableRecord:
        """Return the table of `extractor`, whose probe features are `get_probe_features()[index]`."""
        for table in self.catalog.list_tables():
            has_same_fit = (table.fitted, bool(table.fitted_on)) == (fitted, bool(sample_size))
            if matches_extractor(table, extractor) and has_same_fit:
                if not extractor.is_probed:
                    return table
                values, stored = get_probe_features()[index], self.store.load_array(str(table.probe))
                groups = extractor.get_feature_groups(values.shape[-1])
                if table.groups == groups and extractor.are_outputs_close(stored, values):
                    return table
        layout, descriptor = extractor.get_identities()
        return self.catalog.add_table(
            layout=layout,
            descriptor=descriptor,
            groups=extractor.get_feature_groups(get_probe_features()[index].shape[-1]),
            probe=self.store.save_array(get_probe_features()[index]),
            fitted=fitted,
            fitted_on=sample_size,
        )

    def _get_or_fit_state(
        self, descriptor: Descriptor, extractors: list[Extractor], previous_tables: list[TableRecord]
    ) -> tuple[dict[str, str], int]:
        """Return the array names of the fitted state of `descriptor`, and the size of its training sample.

        A refit invalidates all features, so the last fit is reused until the sample size has doubled.
        """
        if previous_tables and self._get_sample_size() < 2 * previous_tables[0].fitted_on:
            newest = previous_tables[0]
            matches = [
                (extractor, table)
                for extractor in extractors
                for table in previous_tables
                if matches_extractor(table, extractor) and table.fitted == newest.fitted
            ]
            matched_extractors, matched_tables = [pair[0] for pair in matches], [pair[1] for pair in matches]
            if restore_extractors(self.store, matched_extractors, matched_tables) is not None:
                return newest.fitted, newest.fitted_on
        sample = self._load_sample(descriptor)
        with descriptor.wrap_errors():
            fitted = validate_fitted_state(descriptor.fit(sample))
        sample_size = FIT_SAMPLE_SIZE if descriptor.fit_on else self._get_sample_size()
        return save_fitted(self.store, fitted), sample_size

    def _get_sample_size(self) -> int:
        return max(1, min(len(self.files), FIT_SAMPLE_SIZE))

    def _load_sample(self, descriptor: Descriptor) -> Pixels:
        """Return up to `FIT_SAMPLE_SIZE` images, chosen by path hash: (n, size, size, 3)."""
        directory = resolve_path(descriptor.fit_on) if descriptor.fit_on else self.image_directory
        if not directory.is_dir():
            raise InputError(f"{descriptor.name} cannot be fitted on {directory}, which is not a directory")
        files = DirectoryWalk(directory).files if descriptor.fit_on else self.files
        images: list[Pixels] = []
        for path in sorted(files, key=xxhash.xxh3_64_intdigest):
            with suppress(OSError, ImageError):
                images.append(
                    _decode_input(ImageDocument(read_image_bytes(directory / os.fsdecode(path))), descriptor)
                )
            if len(images) == FIT_SAMPLE_SIZE:
                break
        if not images:
            raise InputError(f"there is no image in {directory} to fit {descriptor.name} on")
        return np.array(images)


def _decode_input(document: ImageDocument, descriptor: Descriptor) -> Pixels:
    """Return the whole image as `descriptor.describe` receives it: (size, size, 3)."""
    if side := descriptor.preview_side:
        return crop_to_square(
            document.decode_preview(side), FULL_BOX, descriptor.input_size, descriptor.keeps_proportions
        )[0]
    return document.decode_square(descriptor.input_size)


def _find_imported_table(extractor: Extractor, tables: list[TableRecord]) -> TableRecord:
    for table in tables:
        if matches_extractor(table, extractor):
            return table
    raise InputError(
        f"this index has no {extractor.descriptor} for the layout {extractor.layout}; "
        "add it with Index.add_features, or give the path of the index that has it"
    )


class ViewSelection:
    """The views to update: those of `methods` are required, and all other stored views are optional.

    An optional view that fails, for example because its plug-in is not loaded, does not stop the update.
    """

    def __init__(self, manifest: Manifest, methods: Sequence[Method], is_explicit: bool) -> None:
        """`is_explicit` is False if the caller gave no method, so that `methods` is the stored default."""
        self._stored_views, self._stored_methods = manifest.views, manifest.methods
        self._is_explicit = is_explicit
        self._requested_methods = {
            method.get_stored_text(): list(map(str, method.views)) for method in methods
        }
        self._required_views = {str(view): view for method in methods for view in method.views}

    def drop_method(self, method: MethodLike) -> None:
        """Remove `method` and the views that no other method uses. `method` may also be a view's text."""
        stored = self._stored_methods
        if isinstance(method, str) and method in self._stored_views:
            views, unused_views = [method], {method}
            names = [name for name in stored if method in stored[name]]
        else:
            resolved = resolve_method(method)
            views, text = list(map(str, resolved.views)), resolved.get_stored_text()
            names = [text] if text in stored else [name for name in stored if stored[name] == views]
            unused_views = set(views).difference(*(stored[name] for name in stored if name not in names))
        optional_views = (self._stored_views.keys() & views) - self._required_views.keys()
        if not optional_views and self._requested_methods.keys() >= set(names):
            is_default = self._required_views.keys() >= set(views)
            problem = "is the index's default method" if is_default else "is not stored"
            raise InputError(f"{method} {problem}, so it cannot be dropped")
        for name in names:
            del stored[name]
        for view_text in unused_views - self._required_views.keys():
            self._stored_views.pop(view_text, None)

    def record_methods(self) -> None:
        """Record the requested methods and their views in the manifest."""
        self._stored_methods.update(self._requested_methods)

    def plan_views(self, planner: TablePlanner, files_changed: bool) -> list[ViewPlan]:
        """Plan the required views. Optional ones, which may load a model, only if `files_changed`."""
        plans = [planner.plan_view(view) for view in self._required_views.values()]
        optional_views = self._stored_views.keys() - self._required_views.keys()
        for view_text in sorted(optional_views) if files_changed else ():
            with self.suppress_if_optional(view_text):
                plans.append(planner.plan_view(View.from_parts(parse_view_parts(view_text))))
        return plans

    def is_required(self, plan: ViewPlan) -> bool:
        return str(plan.view) in self._required_views

    @contextmanager
    def suppress_if_optional(self, view_text: str) -> Iterator[None]:
        """Log an InputError as a warning if the view is optional."""
        try:
            yield
        except InputError as error:
            view = self._required_views.get(view_text)
            # Features of new images can be imported only after an update has listed those images.
            if view and (self._is_explicit or view.is_computed_from_pixels):
                raise
            logging.getLogger("cbirfw").warning("%r is kept, but was not updated: %s", view_text, error)
