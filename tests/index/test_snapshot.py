"""The resources and isolation of an `Index` that stays open during updates."""

import gc
import os
import pickle
import resource
from pathlib import Path

import pytest

from cbirfw import Index
from tests.scenes import rank_all_images, write_patch_images


@pytest.fixture
def macos_descriptor_limit():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, hard))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def test_open_indexes_hold_no_file_descriptors(image_directory, macos_descriptor_limit):
    rank_all_images(Index.build(write_patch_images(image_directory, range(3))))
    initial_count, indexes = len(os.listdir("/dev/fd")), []
    for seed in range(3, 11):
        indexes.append(index := Index.build(write_patch_images(image_directory, [seed])))
        rank_all_images(index, box=(0, 0, 0.5, 0.5))
    assert len(os.listdir("/dev/fd")) <= initial_count


def test_index_files_are_unmapped_after_last_reference_is_dropped(image_directory):
    index = Index.build(write_patch_images(image_directory, range(3)), method="hsiao")
    directory, keys, expected_keys = str(index.path), index.keys, index.keys.tolist()
    del index
    gc.collect()
    assert keys.tolist() == expected_keys
    del keys
    assert directory not in Path("/proc/self/maps").read_text()


def test_open_index_stays_searchable_after_prune_deletes_its_files(image_directory):
    expected = rank_all_images(
        Index.build(write_patch_images(image_directory, range(6))), box=(0, 0, 0.5, 0.5)
    )
    old_index = Index.open(image_directory)
    pickled = pickle.dumps(old_index)
    (image_directory / "5.png").unlink()
    latest = Index.build(write_patch_images(image_directory, range(6, 9)), prune=True)
    assert rank_all_images(old_index, box=(0, 0, 0.5, 0.5)) == expected
    assert rank_all_images(pickle.loads(pickled)) == rank_all_images(latest)
