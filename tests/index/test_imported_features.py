"""Exporting features, importing them, and searching by vector."""

import shutil

import numpy as np
import pytest

from cbirfw import Index, InputError, evaluate
from cbirfw.layouts import Five, Whole
from tests.scenes import get_paths, make_patch_image, write_patch_images


@pytest.fixture
def small_index(image_directory):
    return Index.build(write_patch_images(image_directory, range(6)), method="hsiao")


def make_line_features(count=6):
    """Return (count, 1) features in which image n has the value n^2."""
    return np.square(np.arange(count, dtype=float))[:, None]


def test_exported_features_have_paths_regions_and_groups(small_index):
    table = small_index.features("five | dct")
    assert table.paths == small_index.paths
    assert (table.values.shape, table.values.dtype) == ((6, 5, 16), np.float32)
    assert table.regions[-1] == "center"
    assert [group.feature for group in table.groups] == ["dc", "vertical", "horizontal", "diagonal"]


def test_reimported_features_give_the_same_ranking(small_index):
    table = small_index.features()
    method = small_index.add_features("copy", table.paths[::-1], table.values[::-1])
    actual, expected = (
        Index.open(small_index.folder).search("2.png", method=method).top(),
        small_index.search("2.png").top(),
    )
    assert get_paths(actual) == get_paths(expected)
    assert [hit.distance for hit in actual] == pytest.approx([hit.distance for hit in expected])


def test_add_features_accepts_absolute_paths_and_nested_lists(small_index):
    method = small_index.add_features(
        "line", [small_index.folder / path for path in small_index.paths], make_line_features().tolist()
    )
    assert get_paths(small_index.search("3.png", method=method).top(3)) == ["3.png", "2.png", "4.png"]


def test_add_features_replaces_features_with_the_same_label(small_index):
    small_index.add_features("line", small_index.paths, make_line_features())
    method = small_index.add_features("line", small_index.paths, make_line_features()[::-1])
    assert small_index.features(method).values.ravel().tolist() == [25, 16, 9, 4, 1, 0]


def test_imported_features_combine_with_descriptors_and_transforms(small_index):
    small_index.add_features("line", small_index.paths, make_line_features())
    table = small_index.features("whole | imported('line') + dct | standardise")
    assert table.values.shape == (6, 1, 17)
    assert table.values[:, 0, 0].std() == pytest.approx(1, rel=0.1)


def test_imported_regions_are_searchable_by_name(small_index):
    vectors = np.random.default_rng(0).random((6, 6, 4), np.float32)
    vectors[4, 1] = vectors[0, 5]
    method = small_index.add_features("regions", small_index.paths, vectors, Whole() + Five())
    assert np.array_equal(small_index.features(method).values, vectors)
    hit = small_index.search("0.png", region="center", method=method).top(2)[1]
    assert (hit.path, hit.distance, hit.box) == ("4.png", 0, (0, 0, 0.5, 0.5))


def test_add_features_assigns_rows_to_duplicate_files_and_pages(image_directory):
    shutil.copy(write_patch_images(image_directory, [0]) / "0.png", image_directory / "copy.png")
    make_patch_image(1).save(
        image_directory / "pages.tif", save_all=True, append_images=[make_patch_image(2)]
    )
    index = Index.build(image_directory, method="hsiao")
    method = index.add_features("own", ["pages.tif", "copy.png", "pages.tif"], [[1], [2], [3]])
    assert index.features(method).values.ravel().tolist() == [2, 2, 1, 3]


def test_evaluate_uses_imported_features_of_given_index(demo_directory, tmp_path):
    index = Index.build(demo_directory, tmp_path / "index", "hsiao")
    classes = np.unique([path.split("/")[0] for path in index.paths], return_inverse=True)[1]
    method = index.add_features("truth", index.paths, np.eye(10)[classes])
    assert evaluate(demo_directory, method, path=index.path)[method]["mAP"] == 1
    with pytest.raises(InputError, match="give the path of the index that has it"):
        evaluate(demo_directory, method, path=tmp_path / "other")


@pytest.mark.parametrize(
    ("names", "vectors", "message"),
    [
        ("012345", make_line_features(5), r"shape \(6, 1, dims\)"),
        ("012345", np.arange(6), "shape"),
        ("012345", make_line_features().astype(str), "need numbers"),
        ("012345", make_line_features() + np.nan, "NaN"),
        ("01234", make_line_features(5), r"1 have none, such as '5\.png'"),
        ("012344", make_line_features(), "more than once"),
        ("012349", make_line_features(), r"'9\.png' is not in the index"),
    ],
)
def test_add_features_rejects_invalid_input_and_keeps_old_features(small_index, names, vectors, message):
    method = small_index.add_features("line", small_index.paths, make_line_features())
    with pytest.raises(InputError, match=message):
        small_index.add_features("line", [f"{name}.png" for name in names], vectors)
    small_index.add(method)
    assert np.array_equal(small_index.features(method).values[:, 0], make_line_features())


def test_imported_method_rejects_external_query_image(small_index):
    method = small_index.add_features("line", small_index.paths, make_line_features())
    with pytest.raises(InputError, match="must be an image of the collection"):
        small_index.search(make_patch_image(99), method=method)


def test_image_without_imported_features_blocks_only_that_method(small_index):
    method = small_index.add_features("line", small_index.paths, make_line_features())
    index = Index.build(write_patch_images(small_index.folder, [6]))
    assert index.search("6.png").top(1)[0].path == "6.png"
    with pytest.raises(InputError, match=r"no features for 1 of the images, such as '6\.png'"):
        index.search("0.png", method=method)
    index.add_features("line", index.paths, make_line_features(7))
    assert index.search("0.png", method=method).top(7)[-1].path == "6.png"


@pytest.mark.parametrize("steps", ["ssd", "standardise | pca(3) | kernel"])
@pytest.mark.parametrize("layout", [Whole(), Whole() + Five()], ids=str)
def test_query_vector_ranks_like_image_with_that_vector(image_directory, tmp_path, layout, steps):
    index = Index.build(write_patch_images(image_directory, range(8)), method="hsiao")
    vectors = np.random.default_rng(0).random((8, len(layout.compute_boxes()), 5)).squeeze()
    index.add_features("mine", index.paths, vectors, layout)
    method = f"{layout} | imported('mine') | {steps}"
    by_vector, by_image = index.search(vector=vectors[3], method=method), index.search("3.png", method=method)
    for search in by_vector, by_image:
        search.mark("5.png", "1.png")
    by_vector.save(tmp_path / "saved.json")
    for hits in by_vector.top(8), index.resume(tmp_path / "saved.json").top(8):
        assert [(hit.path, pytest.approx(hit.distance, abs=1e-4)) for hit in hits] == [
            (hit.path, hit.distance) for hit in by_image.top(8)
        ]


@pytest.mark.parametrize(
    ("vector", "method", "message"),
    [
        ([1, 2], "whole | imported", r"shape \(3,\), not \(2,\)"),
        ([1, 2, np.nan], "whole | imported", "finite numbers"),
        ("words", "whole | imported", "finite numbers"),
        ([1, 2, 3], "hsiao", "a method of imported features"),
    ],
)
def test_search_rejects_invalid_query_vector(image_directory, vector, method, message):
    index = Index.build(write_patch_images(image_directory, range(3)), method="hsiao")
    index.add_features("imported", index.paths, np.eye(3))
    with pytest.raises(InputError, match=message):
        index.search(vector=vector, method=method)
