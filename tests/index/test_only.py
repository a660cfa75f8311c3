"""The `only` argument of `Index.build`."""

import pytest

from cbirfw import Index, InputError
from tests.scenes import write_patch_images


def test_only_restricts_updates_until_cleared(image_directory):
    write_patch_images(image_directory / "a", range(3))
    index = Index.build(
        image_directory, method="hsiao", only=["a/0.png", image_directory / "a/2.png", "a/gone.png"]
    )
    assert (index.paths, [file.path for file in index.skipped]) == (("a/0.png", "a/2.png"), ["a/gone.png"])
    index.add("tian")
    assert Index.build(image_directory).paths == index.paths
    write_patch_images(image_directory / "b", [3])
    assert Index.build(image_directory, only=["b", "a/1.png"]).paths == ("a/1.png", "b/3.png")
    assert len(full_index := Index.build(image_directory, only=[])) == 4
    assert not full_index.only


def test_only_allows_index_above_but_not_beside_listed_files(image_directory):
    write_patch_images(image_directory / "a", range(2))
    Index.build(image_directory, image_directory / "index", "hsiao", only=["a/0.png"]).add("tian")
    with pytest.raises(InputError, match="inside the image directory"):
        Index.build(image_directory, image_directory / "a/index", "hsiao", only=["a/0.png"])


def test_only_rejects_path_outside_image_directory(image_directory):
    write_patch_images(image_directory.parent, [0])
    with pytest.raises(InputError, match="is not in"):
        Index.build(image_directory, only=["../0.png"])
