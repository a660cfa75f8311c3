import csv
import zipfile
from io import BytesIO

import numpy as np
import pytest

from cbirfw import PAGE_SIZE, Dataset, Descriptor, Hit, Index
from cbirfw.app.doing import choosing
from cbirfw.search.ranker import Ranker
from tests.app.page import Page
from tests.scenes import get_paths, write_dated_images, write_patch_images

QUERY, BOX = "bus/bus-01.jpg", [0.2, 0.2, 0.7, 0.8]
FILTER = "Sub-folder or pattern"


def table(data):
    return list(csv.DictReader(data.decode("utf-8-sig").splitlines()))


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("within", ["", "b*", QUERY])
def test_browsing_shows_every_image_once(index, shuffled, within):
    page = Page(index.folder)
    page.use(FILTER, within)
    page.use("Shuffle", shuffled)
    seen = page.hits
    while "disabled" not in page.root.controls("Next")[0].attributes:
        page.use("Next")
        seen += page.hits
    assert sorted(get_paths(seen)) == get_paths(index.images(within=within or None))


def test_a_mark_does_not_search(page, monkeypatch):
    before = page.hits
    monkeypatch.setattr(Ranker, "rank", lambda *_: pytest.fail("searched again"))
    page.mark(0)
    page.mark(1, relevant=False)
    page.mark(0)
    assert page.hits == before
    assert [(mark.path, mark.grade) for mark in page.desk.state.marks] == [(before[1].path, -1)]


def test_refining_learns_and_brings_unseen_images(page, index):
    first = page.hits
    page.use("Grade with stars", True)
    page.use("Grade 2 of 3", within=page.tile(0))
    page.use("The rest are wrong")
    page.use("Refine")
    search = index.search(Hit(QUERY))
    search.mark({first[0]: 2 / 3}, first[1:])
    ranking = [path for path in get_paths(search.top(len(index))) if path != QUERY]
    assert get_paths(page.hits) == [path for path in ranking if path not in get_paths(first)][:PAGE_SIZE]
    page.use("Include images seen before", True)
    assert get_paths(page.hits) == ranking[:PAGE_SIZE]


@pytest.mark.parametrize("method", ["classic", "hsiao", "tian"])
def test_the_app_and_the_library_rank_alike(page, index, method):
    page.do(choosing.use, method)
    page.post(page.drawing(BOX))
    search, shown = index.search(QUERY, box=BOX, method=method), {QUERY}
    for _ in range(3):
        hits = [hit for hit in search.top(len(index)) if hit.path not in shown][:PAGE_SIZE]
        assert page.hits == hits
        buses = [hit for hit in hits[:8] if hit.path.startswith("bus")]
        for number in range(8):
            page.mark(number, hits[number] in buses)
        page.use("Refine")
        search.mark(buses, [hit for hit in hits[:8] if hit not in buses])
        shown |= set(get_paths(hits))


def test_refining_to_the_end_says_so(page, index):
    for _ in range(len(index) // PAGE_SIZE):
        page.use("Refine")
    assert "no more images" in page.says("note")


def test_marks_survive_paging_a_box_and_a_change_of_method(page):
    page.mark(0)
    marks = page.desk.state.marks
    page.use("Next")
    page.post(page.drawing(BOX))
    for title, method in {"Hsiao 2010": "hsiao", "Tian 2000": "tian", "Classic": "classic"}.items():
        page.use(title)
        assert (str(page.desk.search().method), page.desk.state.marks) == (method, marks)


def test_a_region_is_looked_for_in_its_place_and_choosing_that_again_forgets_nothing(page):
    page.use("Hsiao 2010")
    page.use("Drag a box, or pick a part", "upper_left")
    page.use("Same place")
    assert {hit.box for hit in page.hits} == {(0, 0, 0.5, 0.5)}
    page.use("Refine")
    state = page.desk.state
    page.use("Same place")
    assert page.desk.state == state


def test_a_drawn_box_is_named_in_the_menu_but_cannot_be_chosen_there(page):
    page.post(page.drawing(BOX))
    assert [option.text for option in page.root.all("option") if "disabled" in option.attributes] == [
        "Drawn box"
    ]


def test_the_tray_has_the_newest_first_and_no_chip_moves_when_one_is_removed(page):
    for number, relevant in enumerate([True, True, False]):
        page.mark(number, relevant)
    names = [f"Remove the mark of {hit.path}" for hit in page.hits[2::-1]]
    page.post(page.press(names[0]), page.press(names[0]))
    chips = page.root.all("chip")
    assert [chip.attributes["aria-label"] for chip in chips] == names
    assert ["disabled" in chip.attributes for chip in chips] == [True, False, False]
    assert len(page.desk.state.marks) == 2


def test_the_large_view_steps_across_pages_and_takes_a_box(page, index):
    last = page.hits[-1]
    page.use(f"Enlarge {last.path}")
    assert str(index.folder / last.path) in page.says("dialog")
    assert "320 x 240" in page.says("dialog")
    page.use("Next", within=page.root.all("dialog")[0])
    assert (page.desk.state.page, page.desk.enlarged[0]) == (1, page.hits[0])
    page.post(page.drawing(BOX, -1))
    assert page.root.controls("✓ Relevant")[0].attributes["aria-pressed"] == "true"
    page.use("✕ Not relevant")
    (mark,) = page.desk.state.marks
    assert (mark.path, list(mark.box), mark.drawn, mark.relevant) == (page.hits[0].path, BOX, True, False)


@pytest.mark.parametrize("form", ["boat", "boat/", "./boat", "{}/boat", "boat-*"])
def test_the_filter_takes_a_sub_folder_however_it_is_typed(page, index, form):
    assert not page.use(FILTER, form.format(index.folder))
    assert {hit.path.split("/")[0] for hit in page.hits} == {"boat"}


def test_filters_by_date_and_camera_and_the_facts_under_each_hit(image_directory):
    page = Page(Index.build(write_dated_images(image_directory), method="hsiao").folder)
    page.use("Taken", "2019-06..2019-08")
    assert get_paths(page.hits) == ["trip/august.jpg", "trip/june.jpg"]
    assert "no date: 1 image" in page.says()
    assert "1 image has no date" in page.search("plain.png").says("warning")
    page.use("Camera", "canon")
    assert get_paths(page.hits) == ["trip/june.jpg"]
    assert "2019-06-01 · Canon EOS 40D" in page.tile(0).text
    page.use("Added to the index", "..1999")
    assert not page.hits
    page.use("Show all")
    assert len(page.hits) == 3


def test_a_named_search_is_found_again_and_undo_leads_back(page, index):
    page.mark(0)
    page.use("Name this search", "../red buses")
    other = Page(index.folder).search("boat/boat-01.jpg")
    other.mark(1)
    assert "Another search is called" in other.use("Name this search", "../red buses")
    before = other.desk.state
    other.use("../red buses")
    assert (other.hits, other.desk.state.marks) == (page.hits, page.desk.state.marks)
    assert "Undo brings back" in other.says("notice")
    other.use("Undo")
    assert other.desk.state == before
    other.use("Delete “../red buses”")
    assert not other.root.controls("../red buses")


@pytest.mark.parametrize("data", [b"", b"{", b"[]", b"\xff\xd8\xff"])
def test_a_file_that_is_no_search_is_refused_in_plain_words(page, data):
    assert "it is not valid saved-search JSON" in page.upload("Reopen a search from a file", data)


def test_all_matches_are_the_librarys_and_export_as_files_and_labels(page, index, tmp_path):
    for number, hit in enumerate(page.hits):
        page.mark(number, hit.path.startswith("bus"))
    page.use("All matches")
    expected = get_paths(index.resume(page.desk.state.replace(hide=())).matches())
    assert get_paths(page.hits) == expected
    assert zipfile.ZipFile(BytesIO(page.download("Export files"))).namelist() == expected
    page.mark(1, relevant=False)
    assert get_paths(page.hits) == expected
    (labels := tmp_path / "labels.csv").write_bytes(page.download("Export labels"))
    images = [row["image"] for row in table(labels.read_bytes())]
    assert images == [str(index.folder / hit.path) for hit in page.hits]
    assert expected[1] not in get_paths(page.hits)
    assert Dataset.load(labels)


def test_tables_say_where_their_paths_start_and_that_marks_ignore_the_filter(page, index):
    page.mark(0)
    page.use(FILTER, "boat")
    assert {row["folder"] for row in table(page.download("Results as CSV"))} == {str(index.folder)}
    (row,) = table(page.download("Relevant as CSV"))
    assert (index.folder / row["path"]).exists() and row["folder"] == str(index.folder)
    assert "outside the filters" in page.says("notice")


def test_an_export_follows_a_rename_and_a_deleted_files_mark_can_be_removed(small):
    page = Page(small).search("0.png")
    for name in ("1.png", "2.png"):
        page.mark(get_paths(page.hits).index(name))
    (small / "1.png").rename(small / "renamed.png")
    (small / "2.png").unlink()
    Index.build(small)
    assert zipfile.ZipFile(BytesIO(page.download("Relevant as zip"))).namelist() == [
        "renamed.png",
        "MISSING.txt",
    ]
    assert "no longer in the folder: 1 image" in page.says("notice")
    assert [len(chip.all("img")) for chip in page.root.all("chip")] == [0, 1]
    page.use("Remove the mark of 2.png, which is no longer in the folder")
    assert get_paths(page.desk.state.marks) == ["renamed.png"]


@pytest.fixture
def reading(image_directory):
    """A page whose method reads words."""

    class Wordy(Descriptor):
        def vector(self, pixels):
            return pixels.mean(axis=(0, 1))

        def embed_text(self, text):
            return np.array([255.0, 0, 0])

    Index.build(write_patch_images(image_directory, range(8)), method="whole + five | wordy").add("hsiao")
    page = Page(image_directory)
    page.use("Words", "red")
    return page


def test_words_pictures_and_boxes_join_in_one_query(reading):
    for path in ("0.png", "1.png"):
        reading.use("Add a picture")
        reading.use(f"Add {path}")
        reading.post(reading.drawing(BOX, -1))
    reading.use("Words", "very red")
    pairs = [(Hit("0.png"), BOX), (Hit("1.png"), BOX)]
    expected = reading.desk.index.search(pairs, text="very red").top(8)
    assert reading.hits == [hit for hit in expected if hit.path not in ("0.png", "1.png")]
    reading.use("Take this picture out of the query")
    reading.use("Take this picture out of the query")
    assert (reading.desk.state.text, len(reading.hits)) == ("very red", 8)


def test_words_wait_for_a_method_that_can_read_them(reading):
    hits = reading.hits
    reading.use("Hsiao 2010")
    assert "choose a picture" in reading.says("notice")
    assert (reading.desk.work.screen, reading.value("Words")) == ("collection", "red")
    reading.use("Researcher's panel", True)
    reading.use("Text form", "whole + five | wordy")
    assert reading.hits == hits
    reading.mark(0)
    reading.use("Hsiao 2010")
    assert get_paths(reading.desk.state.images) == [hits[0].path]


def test_words_can_be_compared_with_a_method_that_cannot_read(reading):
    reading.use("Researcher's panel", True)
    reading.use("Compare with", reading.options("Compare with")["Hsiao 2010"])
    assert "cannot read words" in reading.says("compared")
    reading.mark(0)
    assert len(reading.root.all("grid")) == 2
    reading.use("Refine")
    assert reading.desk.state.active_marks and not reading.says("error")


def test_words_under_classic_offer_smart_and_are_kept(page):
    page.use("Words", "a red bus")
    assert "Words need a method that can read. To search with Smart" in page.says()
    assert (page.value("Words"), len(page.hits), page.session.running) == ("a red bus", PAGE_SIZE, [])
