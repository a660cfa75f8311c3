"""Stored views: their vectors, the encoding of queries into their space, and detection of stale ones.

A view is stale if the code of a plug-in transform has changed since its vectors were derived.
"""

import inspect
import sys
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from pathlib import Path
from types import CodeType
from typing import ClassVar

import numpy as np

from cbirfw.core.arrays import Array, Features, FittedState, Pixels, are_arrays_close, validate_fitted_state
from cbirfw.core.boxes import Box
from cbirfw.core.parts import hash_repr
from cbirfw.errors import PartError
from cbirfw.images import ImagePage
from cbirfw.index.storage.arrays import ArrayStore
from cbirfw.index.storage.catalog import open_catalog
from cbirfw.index.storage.listing import Listing
from cbirfw.index.storage.manifest import TransformProbe, ViewRecord
from cbirfw.index.storage.tables import FeatureTable, TableReader, compute_presence_mask, load_fitted
from cbirfw.index.storage.vectors import SegmentedVectors
from cbirfw.layouts import Layout
from cbirfw.local import LocalFeatures
from cbirfw.local.inverted_index import InvertedIndex, Postings
from cbirfw.local.keypoints import Keypoints, unpack_keypoints
from cbirfw.local.verification import KeypointIndex
from cbirfw.local.vocabulary import Vocabulary
from cbirfw.methods import View
from cbirfw.methods.extraction import Extractor, resize_for_extractors, run_extractors
from cbirfw.transforms import Transform

PROBE_IMAGE_COUNT = 8
_MAX_FIT_VECTORS = 16384
_TOLERANCE = 1e-3
_INTERPRETER_TAG = f"{sys.implementation.cache_tag}:"


class StoredView:
    """A view with its stored vectors and fitted state."""

    def __init__(
        self, store: ArrayStore, view: View, record: ViewRecord, extractors: Sequence[Extractor]
    ) -> None:
        """`extractors` are those of `view`, with their descriptors' fitted state."""
        self.view, self.record, self.regions, self.groups = view, record, record.regions, record.groups
        self._extractors = extractors
        self._states = [load_fitted(store, names) for names in record.fitted]
        self.vectors = SegmentedVectors.from_record(store, record, view.get_quantization_step(self._states))
        self._sample_vectors: Array | None = None
        self._keypoint_index: KeypointIndex | None = None

    def get_keypoint_index(self, index_directory: Path, listing: Listing) -> KeypointIndex:
        """Return the keypoints and inverted index of a view of local features. The result is cached."""
        if self._keypoint_index is None:
            store, features = self.vectors.store, self._extractors[0].local_features
            assert features
            with open_catalog(index_directory) as catalog:
                reader = FeatureTable(catalog, store, self.record.tables[0]).open_reader()
            self._keypoint_index = open_keypoint_index(store, features, self.record, reader, listing)
        return self._keypoint_index

    def get_sample_vectors(self, sample_rows: Array) -> Array:
        """Return the (rows, regions, dims) vectors of the listing's `sample_rows`. The result is cached."""
        if self._sample_vectors is None:
            self._sample_vectors = self.vectors.take_rows(sample_rows)
        return self._sample_vectors

    @cached_property
    def fixed_boxes(self) -> Array | None:
        """The layout's (regions, 4) boxes, or None if they depend on the image."""
        return None if self.view.coordinates_view else self.view.layout.compute_boxes()

    def encode_page(self, page: ImagePage, boxes: Array | None = None) -> Array:
        """Return the (regions, dims) vectors of `page`. (regions, 4) `boxes` replace the layout's."""
        view, extractors = self.view, self._extractors
        if boxes is not None:
            names = view.layout.region_names() if view.joins_regions else range(len(boxes))
            layout = _ExplicitLayout(regions=dict(zip(map(str, names), boxes.tolist(), strict=True)))
            view = view.model_copy(update={"layout": layout})
            extractors = [each._replace(layout=layout) for each in extractors[: len(view.descriptors)]]
        resized = resize_for_extractors(page.name, page.decode_square, page.decode_preview, extractors)
        return np.asarray(self.transform_features(run_extractors([resized], extractors), view)[0])

    def encode_text(self, text: str) -> Array:
        """Return (regions, dims): the embedding of `text` in every region. Non-text descriptors give 0."""
        table_groups, embeddings = [table.groups for table in self.record.tables], []
        for extractor, groups in zip(
            self._extractors[: len(self.view.descriptors)], table_groups, strict=False
        ):
            descriptor = extractor.descriptor
            assert descriptor
            with descriptor.wrap_errors("the text"):
                zeros = np.zeros(sum(group.size for group in groups))
                embedding = np.asarray(descriptor.embed_text(text)) if descriptor.supports_text else zeros
                embeddings.append(descriptor.cast_to_precision(embedding))
        region_counts = [len(layout.compute_boxes()) for layout in self.view.layout.get_members()]
        values = [np.tile(embedding, (1, count, 1)) for count in region_counts for embedding in embeddings]
        features = self.view.concatenate_features(values, table_groups)
        return np.asarray(self.view.transform_text(features, self._states).values[0], np.float32)

    def transform_features(self, values: Sequence[Array], view: View | None = None) -> Array:
        """Return (n, regions, dims) float32 vectors for `values`, the raw features of each extractor."""
        view = view or self.view
        features = view.concatenate_features(values, [table.groups for table in self.record.tables])
        return np.asarray(view.transform(features, self._states).values, np.float32)


class _ExplicitLayout(Layout):
    """The same named boxes for every image."""

    fixed: ClassVar[bool] = True

    regions: dict[str, Box]

    def boxes(self, image: Pixels) -> list[Box]:
        return list(self.regions.values())

    def region_names(self) -> list[str]:
        return list(self.regions)


def open_keypoint_index(
    store: ArrayStore, features: LocalFeatures, record: ViewRecord, reader: TableReader, listing: Listing
) -> KeypointIndex:
    """Open the inverted index in `record`, and map the rows of `listing` to its image ids."""
    reader.pin_shards()
    segments = [Postings(**load_fitted(store, names)) for names in record.postings]
    inverted_index = InvertedIndex(Vocabulary(**load_fitted(store, record.fitted[0])), segments)
    keys, dims = inverted_index.keys, len(inverted_index.vocabulary.axes)
    order = np.argsort(keys)
    image_ids = order[np.searchsorted(keys, listing.keys, sorter=order)]
    is_listed = np.bincount(image_ids, minlength=len(keys)) > 0

    def read_keypoints(image_id: int) -> Keypoints:
        """The result is empty if the image has been deleted and pruned since the index was opened."""
        if reader.has_keys(key := keys[image_id : image_id + 1])[0]:
            return unpack_keypoints(reader.read_features(key)[0])
        return Keypoints(np.zeros(0, complex), np.zeros(0, complex), np.zeros((0, dims), np.float32), 1 + 1j)

    return KeypointIndex(features, inverted_index, read_keypoints, image_ids, is_listed)


def has_plugin_transform(view: View) -> bool:
    """Only plug-in transforms are checked for code changes; a built-in declares one by its `version`."""
    return not all(transform.is_built_in() for transform in view.transforms)


def compute_fit_checksums(view: View) -> list[str]:
    """Return a checksum of the bytecode of each plug-in transform's `fit`; "" if it inherits a built-in's.

    Bytecode differs between versions of Python, so a checksum starts with the interpreter's tag.
    """
    return [
        ""
        if transform.inherits_from_built_in("fit")
        else _INTERPRETER_TAG + _hash_code(inspect.unwrap(type(transform).fit).__code__)
        for transform in view.transforms
        if not transform.is_built_in()
    ]


def _hash_code(code: CodeType) -> str:
    """Return a checksum of `code` that is independent of comments, line numbers and the hash seed."""

    def serialize_constant(constant: object) -> object:
        if isinstance(constant, CodeType):
            return _hash_code(constant)
        return sorted(map(ascii, constant)) if isinstance(constant, frozenset) else constant

    contents = code.co_code, code.co_names, list(map(serialize_constant, code.co_consts))
    return hash_repr(contents)


def select_fit_keys(view: View, sample_keys: Array) -> Array:
    """Return the prefix of `sample_keys` on which the transforms of `view` are fitted."""
    return sample_keys[: max(1, _MAX_FIT_VECTORS // len(view.layout.region_names()))]


def matches_transform_probe(store: ArrayStore, view: View, record: ViewRecord) -> bool:
    """Return whether each plug-in transform has the recorded `fit` checksum and `apply` output."""
    if not has_plugin_transform(view):
        return True
    if not record.probe or record.probe.fitting_code != compute_fit_checksums(view):
        return False
    return _reproduces_output(store, view, record, *_load_probe(store, view, record.probe))


def has_current_transforms(store: ArrayStore, view: View, record: ViewRecord) -> bool:
    """Return whether the current code of the transforms would give the stored vectors.

    If an earlier release or another version of Python wrote `record`, its checksums cannot be compared, so
    the transforms are fitted again in memory. An update replaces such a record.
    """
    if not has_plugin_transform(view) or (record.probe and _has_comparable_checksums(record.probe)):
        return matches_transform_probe(store, view, record)
    with open_catalog(store.directory.parent) as catalog:
        readers = [FeatureTable(catalog, store, table).open_reader() for table in record.tables]

    def read_features(keys: Array) -> Features:
        groups = [table.groups for table in record.tables]
        return view.concatenate_features([reader.read_features(keys) for reader in readers], groups)

    if record.probe:
        raw, expected = _load_probe(store, view, record.probe)
    else:  # Release 0.1 stored no probe, so the first rows serve as one.
        raw = read_features(store.load_array(record.listing)[:PROBE_IMAGE_COUNT])
        step = view.get_quantization_step([load_fitted(store, names) for names in record.fitted])
        expected = SegmentedVectors.from_record(store, record, step).take_rows(np.arange(len(raw.values)))
    if not _reproduces_output(store, view, record, raw, expected):
        return False
    fit_keys = select_fit_keys(view, store.load_array(record.fitted_keys))
    if not compute_presence_mask(readers, fit_keys).all():
        return True  # Part of the sample was pruned, so `fit` cannot be verified until the next update.
    return _reproduces_fit(store, view, record, partial(read_features, fit_keys))


def _has_comparable_checksums(probe: TransformProbe) -> bool:
    return all(not checksum or checksum.startswith(_INTERPRETER_TAG) for checksum in probe.fitting_code)


def _load_probe(store: ArrayStore, view: View, probe: TransformProbe) -> tuple[Features, Array]:
    raw = Features(np.array(store.load_array(probe.raw)), tuple(view.layout.region_names()), probe.groups)
    return raw, store.load_array(probe.transformed)


def _reproduces_output(
    store: ArrayStore, view: View, record: ViewRecord, raw: Features, expected: Array
) -> bool:
    states = [load_fitted(store, names) for names in record.fitted]
    try:
        actual = view.transform(raw, states).values.astype(expected.dtype)
        return are_arrays_close(expected, actual, _TOLERANCE)
    except PartError:  # Edited code may be incompatible with the state that the old code fitted.
        return False


def _reproduces_fit(
    store: ArrayStore, view: View, record: ViewRecord, read_sample: Callable[[], Features]
) -> bool:
    """Return False if a plug-in's `fit` deterministically gives other arrays than `record.fitted`."""
    states = [load_fitted(store, names) for names in record.fitted]
    try:
        for index, transform in enumerate(view.transforms):
            has_no_fit = transform.get_defining_class("fit") is Transform and not states[index]
            if transform.is_built_in() or has_no_fit:
                continue
            preceding = view.model_copy(update={"transforms": view.transforms[:index]})
            sample = preceding.transform(read_sample(), states[:index])
            with transform.wrap_errors():
                refitted = validate_fitted_state(transform.fit(sample))
                is_different = not _are_states_close(states[index], refitted)
                if is_different and _are_states_close(refitted, validate_fitted_state(transform.fit(sample))):
                    return False
    except PartError:
        return False
    return True


def _are_states_close(first: FittedState, second: FittedState) -> bool:
    return first.keys() == second.keys() and all(
        are_arrays_close(np.asarray(first[name]), np.asarray(second[name]), _TOLERANCE) for name in first
    )
