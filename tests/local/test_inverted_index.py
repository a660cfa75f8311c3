"""Local features in the index: incremental updates, corruption, and plug-ins."""

import numpy as np
import pytest

from cbirfw import Index, LocalFeatures, PartError, StoreError
from cbirfw.index.storage.catalog import open_catalog, read_manifest
from cbirfw.local import Sift
from cbirfw.local.keypoints import Keypoints, pack_keypoints, unpack_keypoints
from cbirfw.testing import find_violations
from tests.copies import make_photo

SIZE = (160, 120)


def add_images(image_directory, seeds):
    for seed in seeds:
        make_photo(seed, SIZE).save(image_directory / f"{seed}.png")
    return Index.build(image_directory, method="detail")


def find_original(index, seed):
    hit = index.search(make_photo(seed, SIZE).crop((20, 10, 120, 100))).top(1)[0]
    return hit.path if hit.verified else None


def read_postings(index):
    return read_manifest(index.path).views["sift"].postings


def test_update_adds_postings_only_for_new_images(image_directory):
    initial_segments = read_postings(add_images(image_directory, range(12)))
    for seed in range(12, 16):
        index = add_images(image_directory, [seed])
        assert index.report.extracted_count == 1
    assert read_postings(index)[:1] == initial_segments and len(read_postings(index)) <= 3
    assert [find_original(index, seed) for seed in (0, 12, 15)] == ["0.png", "12.png", "15.png"]


def test_prune_removes_deleted_images_and_reclaims_space(image_directory):
    old_index = add_images(image_directory, range(10))
    assert find_original(old_index, 0) == "0.png"
    size = sum(file.stat().st_size for file in old_index.path.glob("arrays/*"))
    for seed in range(5):
        (image_directory / f"{seed}.png").unlink()
    index = Index.build(image_directory, prune=True)
    assert [find_original(index, seed) for seed in (0, 9)] == [None, "9.png"]
    assert sum(file.stat().st_size for file in index.path.glob("arrays/*")) < size
    assert find_original(old_index, 1) == "1.png"


@pytest.mark.parametrize("array_kind", ["postings", "keypoints"])
def test_corrupt_local_features_are_detected_and_repaired(image_directory, array_kind):
    index = add_images(image_directory, range(3))
    with open_catalog(index.path) as catalog:
        shards = catalog.list_shards(catalog.get_manifest().views["sift"].tables[0].id)
    for name in (
        [read_postings(index)[0]["entries"]] if array_kind == "postings" else [shard[1] for shard in shards]
    ):
        data = (file := index.path / "arrays" / f"{name}.npy").read_bytes()
        file.write_bytes(data[:200] + bytes(len(data) - 200))
    with pytest.raises(StoreError, match="damaged"):
        find_original(Index.open(image_directory), 1)
    assert find_original(Index.build(image_directory, repair=True), 1) == "1.png"


@pytest.mark.parametrize("bits", [1, 2, 4, 8])
def test_pack_keypoints_round_trips_within_quantisation_error(bits):
    rng = np.random.default_rng(0)
    positions, frames = rng.random((9, 2)) @ [1, 1j], 0.01 * np.exp(1j * rng.uniform(-3, 3, 9))
    expected = Keypoints(positions, frames, rng.random((9, 13)), 1 + 0.5j)
    actual = unpack_keypoints(pack_keypoints(expected, bits))
    assert abs(actual.positions - positions).max() < 1e-4 and abs(actual.frames / frames - 1).max() < 0.03
    assert abs(actual.descriptors - expected.descriptors).max() <= 0.5 / (2**bits - 1) + 1e-6


def test_local_features_plugin_is_searchable_and_reextracted_after_code_change(image_directory):
    class CustomSift(Sift):
        pass

    add_images(image_directory, range(3))
    assert find_original(Index.build(image_directory, method="detail | custom_sift"), 2) == "2.png"
    assert Index.build(image_directory).report.extracted_count == 0
    CustomSift.detect = lambda self, pixels: [values[:20] for values in Sift.detect(self, pixels)]
    assert Index.build(image_directory).report.extracted_count == 3


def test_invalid_detect_output_raises_error_naming_the_plugin(image_directory):
    class WrongShape(LocalFeatures):
        def detect(self, pixels):
            return np.ones((3, 2)), np.ones((3, 8))

    make_photo(0, SIZE).save(image_directory / "0.png")
    with pytest.raises(PartError, match=r"wrong_shape.*\(n, 4\) points"):
        Index.build(image_directory, method="detail | wrong_shape")


def test_contract_check_detects_swapped_axes_and_wrong_mirroring():
    class Swapped(Sift):
        def detect(self, pixels):
            points, vectors = super().detect(pixels)
            return points[:, [1, 0, 2, 3]], vectors

    class Unmirrored(Sift):
        def mirrored(self, vectors):
            return vectors

    assert "follows the image" in find_violations(Swapped())
    assert find_violations(Unmirrored()).keys() == {"mirrored"}
