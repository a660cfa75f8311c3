"""Compatibility with the indexes, saved searches and app tabs of each release, as written by make.py."""

import json
import zipfile
from pathlib import Path

import pytest

from cbirfw import Index, SearchState, load_plugin
from cbirfw.app.keeping import Keeper
from cbirfw.index.storage.catalog import INDEX_FORMAT_VERSION
from tests.scenes import get_paths, write_patch_images

FIXTURE_DIRECTORY = Path(__file__).parent
ARCHIVES = sorted(FIXTURE_DIRECTORY.glob("*.zip"))
since_format_2 = pytest.mark.parametrize(
    "expected",
    [archive for archive in ARCHIVES if archive.stem != "ee88b49"],
    ids=lambda archive: archive.stem,
    indirect=True,
)


@pytest.fixture(params=ARCHIVES, ids=lambda archive: archive.stem)
def expected(request, tmp_path, monkeypatch):
    with zipfile.ZipFile(request.param) as archive:
        archive.extractall(tmp_path)
    monkeypatch.chdir(tmp_path)
    load_plugin(FIXTURE_DIRECTORY / "parts.py")
    return json.loads(Path("expected.json").read_text())


def read_index_files():
    return {file: file.read_bytes() for file in Path("index").rglob("*") if file.is_file()}


@pytest.mark.parametrize("open_index", [Index.open, Index.build])
def test_released_saved_search_keeps_its_ranking(expected, open_index):
    index = open_index("images", "index")
    assert [file.path for file in index.skipped] == ["broken.jpg"]
    for file, hits in expected["before marks"].items():
        search = index.resume(file)
        marks = {mark.path: mark.grade for mark in search.state.marks}
        assert marks == {"2.png": 1, "sub/copy.png": 0.5, "3.png": -1}
        # Format 2 records the directory's path, and the fixture is extracted to another.
        assert all("was made on another" in notice for notice in search.notices)
        search.unmark(marks)
        actual_hits = search.top(len(index))
        assert [(hit.path, hit.page) for hit in actual_hits] == [(hit["path"], hit["page"]) for hit in hits]
        for hit, expected_hit in zip(actual_hits, hits, strict=True):
            # The hit for the query image carries the query's box.
            query_box = search.state.box if hit.path == "0.png" else None
            assert hit.box == pytest.approx(query_box or expected_hit["box"])
            assert hit.distance == pytest.approx(expected_hit["distance"], rel=1e-3, abs=1e-5)
        assert not index.report or not index.report.extracted_count


def test_reading_released_index_modifies_no_file(expected):
    original_bytes = read_index_files()
    assert Index.open("images", "index").resume("search-0.json").top(3)
    assert read_index_files() == original_bytes


def test_update_of_released_index_extracts_only_new_images(expected):
    write_patch_images(Path("images"), [20])
    index = Index.build("images", "index")
    assert index.report.extracted_count == 1 and index.format == INDEX_FORMAT_VERSION
    *computed_methods, imported_method = expected["methods"]
    assert all(map(index.has_method, computed_methods)) and not index.has_method(imported_method)


def test_loading_released_search_strips_metadata_from_embedded_query(expected):
    assert b"An Author" in Path("outside.png").read_bytes()
    assert b"An Author" not in SearchState.load("search-10.json").images[0].pixels


def check_session(search, session):
    state = search.state
    assert [[mark.path, mark.grade, mark.drawn] for mark in state.marks] == session["marks"]
    assert get_paths(state.seen) == session["seen"] and not search.missing
    assert (state.page, state.waiting, state.taken) == (1, True, "2019..2021")
    assert get_paths(search.page()) == session["page"]


@since_format_2
@pytest.mark.parametrize("open_index", [Index.open, Index.build])
def test_saved_search_resumes_on_its_page(expected, open_index):
    index = open_index("album", "album-index")
    check_session(search := index.resume("session.json"), expected["session"])
    search.undo()
    assert get_paths(search.state.marks) == [path for path, *_ in expected["session"]["marks"][:-1]]
    assert all(mark.pixels for mark in index.resume("portable.json").state.marks)
    assert not index.report or not index.report.extracted_count


@since_format_2
def test_app_tab_opens_with_its_undo_history(expected, monkeypatch):
    monkeypatch.setenv("CBIRFW_HOME", str(Path("home").resolve()))
    work = Keeper().load(expected["session"]["token"]).works["album"]
    assert work.name == "vans" and len(work.state.earlier) == expected["session"]["undo steps"]
    check_session(Index.open("album", "album-index").resume(work.state), expected["session"])


@since_format_2
def test_presets_rank_as_released_without_an_update(expected):
    index = Index.open("album", "album-index")
    for method, paths in expected["session"]["top"].items():
        assert index.has_method(method)
        assert get_paths(index.search("01.jpg", method=method).top(10)) == paths
    assert index.count(camera="Camera 1") == 23 and "private.png" not in index.paths
