"""The reuse of view segments and PQ codes by an incremental update."""

from dataclasses import replace
from typing import ClassVar

import numpy as np
import pytest

from cbirfw import Index, Transform
from cbirfw.index.storage.catalog import open_catalog, read_manifest
from cbirfw.index.storage.ivfpq import IVFPQQuantizer
from cbirfw.index.update import views
from tests.scenes import rank_all_images, write_patch_images

METHOD = "whole | dct | standardise | quantise | ssd"


def list_segments(index):
    return [segment for view in read_manifest(index.path).views.values() for segment in view.segments]


def test_update_transforms_only_new_images_and_rewrites_few_segments(
    image_directory, tmp_path, small_thresholds
):
    class BatchRecorder(Transform):
        batch_sizes: ClassVar[list[int]] = []

        def apply(self, features, fitted):
            self.batch_sizes.append(len(features.values))
            return features

    old_segments = list_segments(
        Index.build(
            write_patch_images(image_directory, range(100)), method="whole | dct | batch_recorder | ssd"
        )
    )
    BatchRecorder.batch_sizes.clear()
    index = Index.build(write_patch_images(image_directory, [555]))
    assert [size for size in BatchRecorder.batch_sizes if size != views.PROBE_IMAGE_COUNT] == [1]
    assert 0 < len(set(list_segments(index)) - set(old_segments)) <= 3 < len(old_segments) / 4
    assert rank_all_images(index) == rank_all_images(
        Index.build(image_directory, tmp_path / "fresh", "whole | dct | ssd")
    )


def test_update_trains_quantizer_when_view_reaches_minimum_size(
    image_directory, small_thresholds, monkeypatch
):
    monkeypatch.setattr(views, "compute_refit_fraction", lambda image_count: 1)
    assert not any(
        segment.cells
        for segment in list_segments(
            Index.build(write_patch_images(image_directory, range(19)), method=METHOD)
        )
    )
    index = Index.build(write_patch_images(image_directory, range(19, 60)))
    search = index.search("7.png")
    assert search.plan(2) == "codes" and search.top(2) == search.top(60)[:2]


def test_rewritten_segment_reuses_correct_pq_codes(image_directory, small_thresholds, monkeypatch):
    method, encoded_counts, compute_codes = (
        "five | dct | standardise | quantise | ssd",
        [],
        IVFPQQuantizer.compute_codes,
    )
    Index.build(write_patch_images(image_directory, range(100)), method=method)
    monkeypatch.setattr(
        IVFPQQuantizer,
        "compute_codes",
        lambda quantizer, vectors: encoded_counts.append(len(vectors)) or compute_codes(quantizer, vectors),
    )
    index = Index.build(write_patch_images(image_directory, [555]))
    assert encoded_counts == [5]
    vectors = index._snapshot.get_view(index.method.view).vectors
    for segment in vectors.segment_indices:
        decoded = vectors.get_segment(segment).reshape(-1, vectors.dims) * vectors.quantization_step
        list_ids, codes = vectors.get_inverted_lists(segment).to_assignments()
        assert (list_ids == vectors.quantizer.assign_lists(decoded)).all()
        assert (codes == compute_codes(vectors.quantizer, decoded)).all()


def test_refit_retrains_quantizer_even_if_vectors_are_unchanged(image_directory, small_thresholds, tmp_path):
    class Signs(Transform):
        def apply(self, features, fitted):
            return replace(features, values=np.where(features.values > 0, 1, -1).astype(np.float32))

    method = "whole | dct | signs | quantise"
    for image_count in 24, 60:
        updated = Index.build(write_patch_images(image_directory, range(image_count)), method=method)
    assert list_segments(updated) == list_segments(Index.build(image_directory, tmp_path / "fresh", method))


def test_index_without_codes_or_checksums_is_searchable_and_upgraded_by_update(
    image_directory, small_thresholds
):
    index = Index.build(write_patch_images(image_directory, range(60)), method=METHOD)
    expected, manifest = index.search("7.png").top(2), read_manifest(index.path)
    for view in manifest.views.values():
        view.coder = ()
        view.segments = [s.model_copy(update={"cells": (), "sums": None}) for s in view.segments]
    with open_catalog(index.path, writing=True) as catalog:
        catalog.set_value("manifest", manifest.model_dump())
        catalog.commit()
    for open_index, plan in (Index.open, "compiled"), (Index.build, "codes"):
        search = (index := open_index(image_directory)).search("7.png")
        assert (search.plan(2), search.top(2)) == (plan, expected)
    assert index.report.extracted_count == 0


def test_refit_fraction_increases_with_image_count():
    fractions = list(map(views.compute_refit_fraction, [100, 10**4, 10**6, 10**8]))
    assert fractions == pytest.approx([0.02, 0.02, 0.2, 0.2])
