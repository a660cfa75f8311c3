"""Exclusions accumulate, and erase all that is stored about the excluded files."""

import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest

from cbirfw import Index, InputError
from cbirfw.index.storage.catalog import open_catalog
from cbirfw.index.update import run
from tests.scenes import make_patch_image, rank_all_images, write_patch_images


def read_arrays(index):
    return [np.load(file) for file in (index.path / "arrays").glob("*.npy")]


def find_stored_keys(index, keys):
    """Return those of `keys` that occur in any array, in the catalog or as a thumbnail."""
    found = {int(file.stem, 16) for file in index.path.rglob("*.jpg")}
    found |= {
        key for array in read_arrays(index) if array.dtype == np.int64 for key in array.ravel().tolist()
    }
    with open_catalog(index.path) as catalog:
        found |= {
            *catalog.get_mapping("gone"),
            *catalog.find_keys_with_metadata(np.array(list(keys))).tolist(),
        }
    return found & set(keys)


def get_keys(index, prefix):
    return {int(key) for path, key in zip(index.paths, index.keys, strict=True) if path.startswith(prefix)}


@pytest.fixture
def built_index(image_directory):
    write_patch_images(write_patch_images(image_directory, range(6)) / "private", range(6, 9))
    index = Index.build(image_directory)
    for path in index.paths:
        index.thumbnail(path)
    return index


def test_exclusions_accumulate_until_reset(image_directory):
    write_patch_images(image_directory, range(4))
    Index.build(image_directory, method="hsiao", exclude="0.png")
    index = Index.build(image_directory, exclude=["1.png", "0.png"])
    assert (index.exclude, index.paths) == (["0.png", "1.png"], ("2.png", "3.png"))
    assert Index.build(image_directory).exclude == ["0.png", "1.png"]
    index = Index.build(image_directory, exclude=["", "1.png"])
    assert (index.exclude, index.paths) == (["1.png"], ("0.png", "2.png", "3.png"))
    assert Index.build(image_directory, exclude=[]).exclude == []


@pytest.mark.parametrize("pattern", [".", "./", "private/..", "{directory}", "{directory}/"])
def test_exclusion_of_the_image_directory_is_refused_and_clears_nothing(image_directory, pattern):
    write_patch_images(write_patch_images(image_directory, range(2)) / "private", [2])
    Index.build(image_directory, method="hsiao", exclude="private")
    with pytest.raises(InputError, match="names the whole image directory"):
        Index.build(image_directory, exclude=pattern.format(directory=image_directory))
    assert Index.build(image_directory).paths == ("0.png", "1.png")


def test_exclusion_erases_features_and_earlier_versions(built_index, image_directory):
    keys = get_keys(built_index, "private/")
    make_patch_image(50, (48, 32)).save(image_directory / "private/6.png")
    keys |= get_keys(Index.build(image_directory), "private/")
    assert len(find_stored_keys(built_index, keys)) == 4
    index = Index.build(image_directory, exclude="private")
    assert not find_stored_keys(index, keys) and index.report.extracted_count == 0


def test_exclusion_refits_transforms_that_sampled_the_file(image_directory, tmp_path):
    method = "whole | moments | unit | smooth | ssd"
    Index.build(write_patch_images(image_directory, range(120), size=(8, 8)), method=method)
    # One file is under 2 % of the sample, which alone causes no refit.
    index = Index.build(image_directory, exclude="7.png")
    assert not [array for array in read_arrays(index) if array.ndim == 2 and len(array) == 120]
    assert rank_all_images(index) == rank_all_images(
        Index.build(image_directory, tmp_path / "fresh", method, exclude="7.png")
    )


def test_exclusion_erases_a_view_that_cannot_be_updated(built_index, image_directory):
    vectors = np.arange(9)[:, None] + 1234.5
    built_index.add_features("mine", built_index.paths, vectors)
    write_patch_images(image_directory, [20])  # It has no imported vector.
    stored = np.concatenate(
        [array.ravel() for array in read_arrays(Index.build(image_directory, exclude="private"))]
    )
    assert np.isin(vectors.ravel(), stored).tolist() == [True] * 6 + [False] * 3


def test_move_to_excluded_directory_erases_only_that_file(built_index, image_directory):
    moved, deleted = get_keys(built_index, "0.png"), get_keys(built_index, "1.png")
    Index.build(image_directory, exclude="private")
    shutil.move(image_directory / "0.png", image_directory / "private/renamed.png")
    (image_directory / "1.png").unlink()
    assert find_stored_keys(Index.build(image_directory), moved | deleted) == deleted


def test_repeated_exclusion_keeps_the_grace_period(built_index, image_directory, tmp_path):
    Index.build(image_directory, exclude="private")
    shutil.move(image_directory / "1.png", tmp_path)
    Index.build(image_directory, exclude="private")
    shutil.move(tmp_path / "1.png", image_directory)
    assert Index.build(image_directory, exclude="private").report.extracted_count == 0


def test_interrupted_erasure_resumes_at_next_update(built_index, image_directory, monkeypatch):
    def raise_interrupt(*arguments):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(run, "delete_expired_data", raise_interrupt)
        Index.build(image_directory, exclude="private")
    assert not find_stored_keys(Index.build(image_directory), get_keys(built_index, "private/"))


def test_update_erases_excluded_files_in_index_of_earlier_release(tmp_path):
    with zipfile.ZipFile(Path(__file__).parents[1] / "releases/d97adbb.zip") as archive:
        archive.extractall(tmp_path)
    arguments = tmp_path / "album", tmp_path / "album-index"
    keys = get_keys(Index.open(*arguments), "01.jpg")
    with open_catalog(arguments[1], writing=True) as catalog:
        catalog.set_value("exclude", ["01.jpg", "private.png"])
        catalog.commit()
    assert not find_stored_keys(Index.build(*arguments), keys)


def test_exclusion_of_every_image_is_refused(built_index, image_directory):
    with pytest.raises(InputError, match="leave no images"):
        Index.build(image_directory, exclude="*.png")
    assert len(Index.build(image_directory)) == 9


def test_update_deletes_thumbnail_of_deleted_file(built_index, image_directory):
    (image_directory / "0.png").unlink()
    Index.build(image_directory)
    stems = {int(file.stem, 16) for file in built_index.path.rglob("*.jpg")}
    assert stems == get_keys(built_index, "") - get_keys(built_index, "0.png")
