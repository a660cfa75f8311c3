"""The boxes of marks, and the resolution of marks after the index is updated."""

import shutil

import numpy as np
import pytest
from PIL import Image

from cbirfw import Hit, Index, InputError, SearchState
from cbirfw.matchers import kernel
from tests.scenes import get_paths, make_patch_image, write_patch_images

QUERY, BOX = "bus/bus-01.jpg", (0.1, 0.1, 0.9, 0.8)
DRAWN_BOX = (0.13, 0.21, 0.58, 0.77)


def get_marked_paths(search):
    return sorted(mark.path for mark in search.state.marks)


@pytest.fixture
def search(image_directory):
    search = Index.build(write_patch_images(image_directory, range(30))).search("0.png")
    search.mark(["1.png", "2.png"], "3.png")
    return search


def resume_after_update(search, image_directory):
    return Index.build(image_directory).resume(SearchState.from_json(search.state.to_json()))


def test_mark_by_path_after_resume_uses_returned_box(index):
    search = index.search(QUERY, box=BOX)
    search.mark(["bus/bus-02.jpg", "bus/bus-03.jpg"], "tree/tree-01.jpg")
    returned_hits = search.top(40, unmarked=True)
    resumed = index.resume(SearchState.from_json(search.state.to_json()))
    resumed.mark(get_paths(returned_hits))
    assert [mark.box for mark in resumed.state.marks[3:]] == [hit.box for hit in returned_hits]


def test_mark_keeps_box_of_hit_with_zero_distance(index):
    search = index.search(QUERY, box=BOX)
    search.mark([Hit("bus/bus-02.jpg", box=(0.5, 0.5, 1, 1)), Hit("bus/bus-03.jpg", box=DRAWN_BOX)])
    assert [mark.box for mark in search.state.marks] == [(0.5, 0.5, 1, 1), DRAWN_BOX]


@pytest.mark.parametrize("box", [None, BOX])
def test_drawn_box_is_encoded_like_query_box(index, box):
    """Under `ssd` with no learnt weights, a relevant mark counts exactly like a second query image."""
    method, pair = "whole + five | histogram | ssd(power=0)", ("bus/bus-02.jpg", DRAWN_BOX)
    marked = index.search(QUERY, box=box, method=method)
    unmarked = marked.top(9)
    marked.mark(pair)
    snapped = index.search(QUERY, box=box, method=method)
    snapped.mark(pair[0])
    assert unmarked != marked.top(9) != snapped.top(9)
    if box:
        assert marked.top(9) == index.search([(QUERY, box), pair], method=method).top(9)
    assert index.resume(SearchState.from_json(marked.state.to_json())).top(9) == marked.top(9)


def test_mark_does_not_transfer_to_different_image_at_same_path(search, image_directory, caplog):
    make_patch_image(99, (48, 32)).save(image_directory / "1.png")
    resumed = resume_after_update(search, image_directory)
    assert get_paths(resumed.missing) == ["1.png"] and "1.png" in get_paths(resumed.top(30, unmarked=True))
    assert "'1.png' is no longer in the index" in resumed.notices[0] and resumed.notices[0] in caplog.text
    search.unmark("1.png")
    assert resumed.top(30) == resume_after_update(search, image_directory).top(30)


def test_mark_survives_lossless_reencoding(search, image_directory):
    Image.open(image_directory / "1.png").copy().save(image_directory / "1.png", compress_level=0)
    resumed = resume_after_update(search, image_directory)
    assert not resumed.missing and "1.png" not in get_paths(resumed.top(30, unmarked=True))


def test_marks_on_identical_files_follow_directory_rename(image_directory):
    write_patch_images(image_directory, range(5))
    shutil.copy(
        write_patch_images(image_directory / "old", [9]) / "9.png", image_directory / "old" / "copy.png"
    )
    search = Index.build(image_directory).search("0.png")
    search.mark("old/9.png", "old/copy.png")
    (image_directory / "old").rename(image_directory / "new")
    marks = resume_after_update(search, image_directory).state.marks
    assert {mark.path: mark.relevant for mark in marks} == {"new/9.png": True, "new/copy.png": False}


def test_undo_after_rename_resolves_current_paths(search, image_directory):
    search.mark("4.png")
    (image_directory / "1.png").rename(image_directory / "renamed.png")
    (resumed := resume_after_update(search, image_directory)).undo()
    assert get_marked_paths(resumed) == ["2.png", "3.png", "renamed.png"] and not resumed.missing


def test_renamed_query_and_seen_images_stay_hidden(search, image_directory):
    search.state = search.state.replace(hide=("query", "seen"))
    seen = get_paths(search.page())
    search.refine()
    unseen = get_paths(search.page())
    for name in "0.png", seen[-1]:
        (image_directory / name).rename(image_directory / f"renamed-{name}")
    assert get_paths(resume_after_update(search, image_directory).page()) == unseen


@pytest.mark.parametrize("prune", [False, True])
@pytest.mark.parametrize("box", [None, DRAWN_BOX])
def test_saved_search_survives_deletion_of_query_image(image_directory, tmp_path, box, prune):
    search = Index.build(write_patch_images(image_directory, range(9)), method="hsiao").search(
        "0.png", box=box
    )
    expected = [path for path in get_paths(search.top(4)) if path != "0.png"][:3]
    (image_directory / "0.png").unlink()
    search.save(tmp_path / "saved.json")
    assert (
        get_paths(Index.build(image_directory, prune=prune).resume(tmp_path / "saved.json").top(3))
        == expected
    )


def test_relevant_marks_replace_missing_query_without_pixels(image_directory):
    search = Index.build(write_patch_images(image_directory, range(9)), method="hsiao").search("0.png")
    unmarked = search.state.copy_with(images=(search.state.images[0].copy_with(pixels=None),))
    search.mark("5.png")
    (image_directory / "0.png").unlink()
    index = Index.build(image_directory, prune=True)
    resumed = index.resume(search.state.copy_with(images=unmarked.images))
    assert get_paths(resumed.top(1)) == ["5.png"] and "'0.png' is missing" in resumed.notices[0]
    with pytest.raises(InputError, match=r"'0\.png' is missing, and there is no relevant mark"):
        index.resume(unmarked).top(1)


def test_low_variance_marks_still_change_weights(image_directory):
    write_patch_images(image_directory, range(1, 20))
    for brightness in range(5):
        pixels = np.asarray(make_patch_image(0, (48, 32))) * 0.9 + 2 * brightness
        Image.fromarray(pixels.astype(np.uint8)).save(image_directory / f"0-{brightness}.png")
    index = Index.build(image_directory, method="hsiao")
    learnt, fixed = (index.search("0-0.png", method=method) for method in ("hsiao", "hsiao | ssd(power=0)"))
    for search in learnt, fixed:
        search.mark([f"0-{brightness}.png" for brightness in range(1, 5)])
    assert learnt.weights["whole"]["dc"] < 0.9 * fixed.weights["whole"]["dc"]


def test_training_set_is_capped_and_keeps_minority_class(index, monkeypatch):
    sizes, regression = set(), kernel.KernelRidge
    monkeypatch.setattr(kernel, "MAX_TRAINING_EXAMPLES", 60)
    monkeypatch.setattr(kernel, "KernelRidge", lambda *args: sizes.add(len(args[0])) or regression(*args))
    buses = [path for path in index.paths if path.startswith("bus")]
    search = index.search(QUERY)
    search.mark(buses, [path for path in index.paths if path not in buses])
    assert sorted(get_paths(search.top(12))) == buses and sizes == {60}
