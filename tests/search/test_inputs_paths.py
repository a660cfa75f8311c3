"""A relative path may name a file in the collection or in the working directory."""

import shutil

import pytest

from cbirfw import Hit, Index, InputError
from tests.scenes import get_paths, make_patch_image, write_patch_images

CALLS = {
    "search": lambda index, image: index.search(image),
    "mark": lambda index, image: index.search("0.png").mark(image),
    "unmark": lambda index, image: index.search("0.png").unmark(image),
    "explain": lambda index, image: index.search("0.png").explain(image),
    "info": Index.info,
    "preview": Index.preview,
}


@pytest.fixture
def small_index(image_directory):
    make_patch_image(7, (48, 32)).save(write_patch_images(image_directory / "sub", [8]) / "1.png")
    return Index.build(write_patch_images(image_directory, range(3)), method="hsiao")


@pytest.mark.parametrize("is_inside_collection", [False, True])
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_ambiguous_path_is_rejected_but_hit_is_accepted(
    small_index, image_directory, tmp_path, monkeypatch, call, is_inside_collection
):
    shutil.copy(image_directory / "sub/1.png", tmp_path)
    monkeypatch.chdir(working_directory := image_directory / "sub" if is_inside_collection else tmp_path)
    with pytest.raises(InputError, match="ambiguous") as raised:
        call(small_index, "1.png")
    assert all(
        str(directory / "1.png") in str(raised.value) for directory in (working_directory, image_directory)
    )
    call(small_index, Hit("1.png"))


def test_explicit_path_selects_its_own_file(small_index, image_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(image_directory / "sub")
    for path, expected in (
        ("./1.png", "sub/1.png"),
        ("../1.png", "1.png"),
        (image_directory / "1.png", "1.png"),
    ):
        search = small_index.search(path)
        search.mark(path)
        assert get_paths(search.state.images) == get_paths(search.state.marks) == [expected]
    monkeypatch.chdir(tmp_path)
    shutil.copy(image_directory / "2.png", "1.png")
    assert get_paths(small_index.search("./1.png").top(1)) == ["2.png"]
    with pytest.raises(InputError, match="is not in the index"):
        small_index.info("./1.png")


def test_identical_file_in_the_working_directory_is_not_ambiguous(
    small_index, image_directory, tmp_path, monkeypatch
):
    shutil.copy(image_directory / "1.png", tmp_path)
    for working_directory in tmp_path, image_directory:
        monkeypatch.chdir(working_directory)
        assert get_paths(small_index.search("1.png").top(1)) == ["1.png"]
        assert get_paths(small_index.get_hits(small_index.get_rows("1.png"))) == ["1.png"]
