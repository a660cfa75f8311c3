"""`Search`: queries, feedback and results."""

import shutil
from io import BytesIO
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from cbirfw import Index, SearchState
from tests.scenes import get_paths, make_patch_image, write_patch_images

QUERY = "boat/boat-02.jpg"
METHODS = ["classic", "hsiao", "tian"]


def sum_breakdown(breakdown):
    return sum(term for region in breakdown.values() for term in region.values())


def count_relevant_in_three_pages(index, query, learn, **options):
    search, label = index.search(query, **options), Path(query).parent
    hits = search.top(1 if learn else 25)[1:]
    search.mark(query)
    for _ in range(3 * learn):
        hits += (page := search.top(8, unmarked=True))
        relevant = [hit for hit in page if Path(hit.path).parent == label]
        search.mark(relevant, [hit for hit in page if hit not in relevant])
    return sum(Path(hit.path).parent == label for hit in hits)


@pytest.mark.parametrize("method", METHODS)
def test_search_accepts_every_image_type(index, method):
    file = index.folder / QUERY
    with Image.open(file) as image:
        inputs = [
            QUERY,
            file,
            str(file),
            file.read_bytes(),
            BytesIO(file.read_bytes()),
            image,
            np.asarray(image),
        ]
        for query in [
            *inputs,
            index.get_hits(index.get_rows(QUERY))[0],
            [file, file],
            f"./{QUERY}",
            inputs[4],
        ]:
            first, second = index.search(query, method=method).top(2)
            assert first.path == QUERY
            assert first.distance < second.distance / 3


def test_multiple_query_images_are_averaged(image_directory):
    for level in (0, 100, 200):
        Image.new("L", (8, 8), level).save(image_directory / f"{level}.png")
    (hit,) = Index.build(image_directory, method="hsiao").search(["0.png", "200.png"]).top(1)
    assert (hit.path, hit.distance) == ("100.png", pytest.approx(0, abs=1e-9))


@pytest.mark.parametrize("method", METHODS)
def test_ties_are_broken_by_path(image_directory, method):
    write_patch_images(image_directory, range(9))
    for name in ("b.png", "a.png", "c.png"):
        shutil.copy(image_directory / "5.png", image_directory / name)
    search = Index.build(image_directory, method=method).search(make_patch_image(5))
    for _ in range(2):
        assert get_paths(search.top(4)) == ["5.png", "a.png", "b.png", "c.png"]
        search.mark("b.png", "1.png")


@pytest.mark.parametrize("method", ["classic", "tian"])
def test_feedback_increases_relevant_result_count(index, method):
    queries = index.paths[::4]
    baseline, with_feedback = (
        sum(count_relevant_in_three_pages(index, q, learn, method=method) for q in queries)
        for learn in (0, 1)
    )
    assert with_feedback > baseline


def test_feedback_refines_user_weights(index):
    search = index.search(QUERY, method="hsiao", weights={"dc": 0, "vertical": 0.5})
    before = search.weights["whole"]
    baseline = index.search(QUERY, method="hsiao").weights["whole"]
    assert before["dc"] == 0
    assert before["vertical"] / before["diagonal"] == pytest.approx(
        0.5 * baseline["vertical"] / baseline["diagonal"]
    )
    search.mark(["boat/boat-03.jpg", "boat/boat-04.jpg"])
    after = search.weights["whole"]
    assert after.keys() == before.keys() and after != before and after["dc"] == 0
    assert search.top(1)[0].distance > 0, "feedback must move the query point"


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("box", [None, (0.2, 0.3, 0.7, 0.9)])
def test_marks_can_be_excluded_saved_and_removed(index, method, box, tmp_path):
    search = index.search(QUERY, box=box, method=method)
    before = search.top(10)
    search.mark({before[1]: 2, Path(before[2].path): 1}, irrelevant=index.folder / before[3].path)
    after = search.top(len(index))
    assert after[:10] != before
    assert (
        search.top(20, unmarked=True) == [hit for hit in after if hit.path not in get_paths(before[1:4])][:20]
    )
    assert sum_breakdown(search.weights) == pytest.approx(1)
    assert sum_breakdown(search.explain(after[5])) == pytest.approx(after[5].distance, rel=1e-4)
    search.save(tmp_path / "search.json")
    assert Index.open(index.folder).resume(tmp_path / "search.json").top(len(index)) == after
    search.unmark(before[1:4])
    assert search.top(10) == before


@pytest.mark.parametrize("box", [None, (0.2, 0.2, 0.7, 0.7)])
def test_results_are_independent_of_mark_order(index, box):
    marks = [("boat/boat-03.jpg", ()), ((), "bus/bus-01.jpg"), ("boat/boat-07.jpg", "tree/tree-01.jpg")]
    forwards, backwards = index.search(QUERY, box=box), index.search(QUERY, box=box)
    for first, last in zip(marks, marks[::-1], strict=True):
        forwards.mark(*first)
        backwards.mark(*last)
    assert forwards.top(30) == backwards.top(30)


def test_explain_attributes_distance_to_changed_region(image_directory):
    write_patch_images(image_directory, range(12), size=(96, 96))
    image = make_patch_image(0, (96, 96))
    image.paste(Image.new("RGB", (32, 32), "black"), (64, 0))
    image.save(image_directory / "changed.png")
    breakdown = Index.build(image_directory, method="tian").search("0.png").explain("changed.png")
    assert max(breakdown, key=lambda region: sum(breakdown[region].values())) == "r1c3/3"
    assert sum(breakdown["r3c1/3"].values()) == 0


@pytest.mark.parametrize(
    ("within", "count"), [("bus", 12), (["bus/", Path("tree")], 24), ("*-01.JPG", 10), ("b*", 36), (".", 120)]
)
def test_within_restricts_results(index, within, count):
    hits = index.search(QUERY, within=within).top(1000)
    assert len(hits) == count
    assert hits == [hit for hit in index.search(QUERY).top(1000) if hit.path in get_paths(hits)]


def test_saved_search_follows_renames_and_keeps_missing_marks(image_directory):
    search = Index.build(write_patch_images(image_directory, range(8))).search("0.png")
    search.mark("1.png", "2.png")
    saved = SearchState.from_json(search.state.to_json())
    (image_directory / "0.png").rename(image_directory / "query.png")
    (image_directory / "1.png").rename(image_directory / "relevant.png")
    (image_directory / "2.png").unlink()
    resumed = Index.build(image_directory).resume(saved)
    assert set(get_paths(resumed.top(2))) == {"query.png", "relevant.png"}
    assert get_paths(resumed.missing) == ["2.png"] and len(resumed.state.marks) == 2


def test_query_edited_since_indexing_uses_current_pixels(image_directory):
    index = Index.build(write_patch_images(image_directory, range(5)))
    shutil.copy(image_directory / "3.png", image_directory / "0.png")
    assert get_paths(index.search(image_directory / "0.png").top(1)) == ["3.png"]
