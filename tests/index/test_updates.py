"""Incremental updates: change detection, retention, and stored methods."""

import os
import shutil
import time

import numpy as np
import pytest
from PIL import Image

from cbirfw import Descriptor, Index, InputError, Method, PartError
from cbirfw.exports import render_contact_sheet
from cbirfw.layouts import Whole
from tests.scenes import get_paths, make_patch_image, rank_all_images, write_patch_images


def get_array_bytes(index):
    return sum(file.stat().st_size for file in (index.path / "arrays").iterdir())


def get_report_counts(index):
    return index.report.indexed, index.report.added, index.report.removed, index.report.extracted_count


def test_rename_move_and_copy_extract_no_features(image_directory, tmp_path):
    write_patch_images(image_directory, range(5))
    assert get_report_counts(Index.build(image_directory, tmp_path / "index")) == (5, 5, 0, 5)
    assert get_report_counts(Index.build(image_directory, tmp_path / "index")) == (5, 0, 0, 0)
    (image_directory / "sub").mkdir()
    (image_directory / "0.png").rename(image_directory / "sub" / "moved.png")
    shutil.copy(image_directory / "1.png", image_directory / "copy.png")
    assert get_report_counts(Index.build(image_directory, tmp_path / "index")) == (6, 2, 1, 0)
    shutil.copytree(image_directory, tmp_path / "new drive")
    index = Index.build(tmp_path / "new drive", tmp_path / "index")
    assert get_report_counts(index) == (6, 0, 0, 0)
    assert get_paths(rank_all_images(index))[0] == "sub/moved.png"


def test_update_detects_edit_that_preserves_size_and_mtime(image_directory):
    Index.build(write_patch_images(image_directory, range(4), "bmp"))
    old_stat = (image_directory / "1.bmp").stat()
    time.sleep(0.02)
    make_patch_image(9, (48, 32)).save(image_directory / "1.bmp")
    os.utime(image_directory / "1.bmp", ns=(old_stat.st_atime_ns, old_stat.st_mtime_ns))
    assert get_paths(rank_all_images(index := Index.build(image_directory), 9))[0] == "1.bmp"
    assert get_report_counts(index) == (4, 0, 0, 1)


@pytest.mark.parametrize("trigger", ["prune", "wait"])
def test_prune_or_expiry_frees_space_of_deleted_files(image_directory, monkeypatch, trigger):
    index = Index.build(write_patch_images(image_directory, range(60)), method="tian")
    initial_bytes = get_array_bytes(index)
    index.thumbnail("59.png")
    for seed in range(3, 60):
        (image_directory / f"{seed}.png").unlink()
    assert len(rank_all_images(Index.build(image_directory))) == 3
    assert get_array_bytes(index) >= initial_bytes
    if trigger == "prune":
        Index.build(image_directory, prune=True)
    for days in (31, 32) if trigger == "wait" else ():
        with monkeypatch.context() as patch:
            patch.setattr(time, "time", lambda later=time.time() + days * 86400: later)  # noqa: B008
            Index.build(image_directory)
    assert get_array_bytes(index) < initial_bytes / 5
    assert not list(index.path.rglob("*.jpg"))
    assert get_paths(rank_all_images(Index.open(image_directory), 2))[0] == "2.png"


def test_search_and_contact_sheet_tolerate_deleted_file(image_directory):
    index = Index.build(write_patch_images(image_directory, range(4)))
    (image_directory / "1.png").unlink()
    search = index.search("1.png")
    search.mark("2.png", "3.png")
    assert len(search.top()) == 4 and render_contact_sheet(index, search.top()).width


@pytest.mark.parametrize("has_mount_point", [False, True])
def test_unmounted_image_directory_keeps_index_intact(image_directory, tmp_path, has_mount_point):
    index = Index.build(write_patch_images(image_directory, range(4)))
    expected, unverified = (
        rank_all_images(index),
        rank_all_images(index, method="classic | originals(depth=0)"),
    )
    image_directory.rename(tmp_path / "unmounted")
    if has_mount_point:
        image_directory.mkdir()
    with pytest.raises(InputError, match="is its drive mounted"):
        Index.build(image_directory)
    # A copy cannot be verified without its file.
    assert rank_all_images(Index.open(image_directory)) == unverified
    (tmp_path / "unmounted").replace(image_directory)
    index = Index.build(image_directory)
    assert get_report_counts(index) == (4, 0, 0, 0)
    assert rank_all_images(index) == expected


def test_unmounted_subdirectory_keeps_its_features(image_directory, tmp_path, caplog):
    write_patch_images(write_patch_images(image_directory, [0]) / "drive", [1, 2])
    Index.build(image_directory)
    (image_directory / "drive").rename(tmp_path / "unmounted")
    (image_directory / "drive").mkdir()
    assert Index.build(image_directory).paths == ("0.png",)
    assert "'drive' no longer holds images" in caplog.text
    (tmp_path / "unmounted").replace(image_directory / "drive")
    assert get_report_counts(Index.build(image_directory)) == (3, 2, 0, 0)


def test_update_keeps_default_method_and_updates_all_stored_methods(image_directory):
    assert str(Index.build(write_patch_images(image_directory, range(3))).method) == "classic"
    assert str(Index.build(image_directory, method="hsiao").method) == "hsiao"
    rank_all_images(Index.open(image_directory), method="tian")
    index = Index.build(write_patch_images(image_directory, [3]))
    assert str(index.method) == "hsiao"
    assert all(index.has_method(method) for method in ("classic", "hsiao", "tian"))
    index.drop("tian")
    assert not index.has_method("tian") and index.has_method("classic")


def test_methods_share_feature_tables(image_directory):
    index = Index.build(write_patch_images(image_directory, range(3)), method="tian")
    index.add("grid(3) | wavelet | standardise | ssd")
    assert index.report.extracted_count == 0


def test_parameter_or_code_change_creates_new_table(image_directory):
    def define_descriptor(channel):
        class Tint(Descriptor):
            gain: float = 1

            def vector(self, pixels):
                return self.gain * pixels[..., channel].mean()

        return Tint

    Image.new("RGB", (8, 8), (10, 20, 30)).save(image_directory / "a.png")
    for channel, gain, expected in (0, 1, 10), (0, 2, 20), (2, 2, 60):
        method = Method.of(Whole(), define_descriptor(channel)(gain))
        assert Index.build(image_directory, method=method).features().values.ravel().tolist() == [expected]
    define_descriptor(1)
    assert Index.open(image_directory).features().values.ravel().tolist() == [40], "even without an update"


def test_fitted_method_ranks_like_fresh_index_after_updates(demo_directory, image_directory, tmp_path):
    files = np.random.default_rng(0).permutation(sorted(demo_directory.rglob("*.jpg")))
    for batch in np.split(files, [1, 30, 118]):  # The last is too small to cause a refit.
        for file in batch:
            shutil.copy(file, image_directory)
        updated = Index.build(image_directory)
    rankings = (
        index.rank(range(120), 20).rows
        for index in (updated, Index.build(image_directory, tmp_path / "fresh"))
    )
    assert np.mean([len(set(a) & set(b)) for a, b in zip(*rankings, strict=True)]) >= 19


def test_prune_of_empty_directory_frees_arrays(image_directory):
    initial_bytes = get_array_bytes(Index.build(write_patch_images(image_directory, range(9))))
    for file in image_directory.iterdir():
        file.unlink()
    assert get_array_bytes(Index.build(image_directory, prune=True)) < initial_bytes / 100
    assert len(rank_all_images(Index.build(write_patch_images(image_directory, range(2))))) == 2


def test_failing_method_does_not_block_later_updates(image_directory, caplog):
    class DividesByMax(Descriptor):
        def vector(self, pixels):
            return 1 / int(pixels.max())

    Index.build(write_patch_images(image_directory, range(3)), method="hsiao").add("whole | divides_by_max")
    Image.new("L", (8, 8)).save(image_directory / "black.png")
    assert len(Index.build(image_directory)) == 4 and "--drop" in caplog.text
    with pytest.raises(PartError, match=r"divides_by_max failed on 'black\.png': ZeroDivisionError"):
        Index.build(image_directory, method="whole | divides_by_max")
    index = Index.build(write_patch_images(image_directory, [7]))
    assert (str(index.method), len(rank_all_images(index))) == ("hsiao", 5)


def test_index_of_imported_features_accepts_new_images(image_directory):
    index = Index.build(write_patch_images(image_directory, range(3)), method="hsiao")
    Index.build(image_directory, method=index.add_features("own", index.paths, np.eye(3)))
    index = Index.build(write_patch_images(image_directory, [3]))
    index.add_features("own", index.paths, np.eye(4))
    assert get_paths(index.search("3.png").top(1)) == ["3.png"]
