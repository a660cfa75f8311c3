"""A saved search restores its state, and contains no image metadata and no earlier query."""

import base64
import json
import stat

import pytest
from PIL import Image

from cbirfw import Index, SearchState
from cbirfw.app.keeping import Keeper, Tab
from cbirfw.app.work import Work
from cbirfw.cli import main
from tests.scenes import get_paths, make_patch_image, write_patch_images

QUERY, BOX = "bus/bus-01.jpg", (0.2, 0.2, 0.7, 0.8)
SECRET = b"A Private Author"


@pytest.fixture(params=[None, BOX])
def search(index, request):
    """After three refinements, on the second page, with one pending mark."""
    search = index.search(QUERY, box=request.param)
    for _ in range(3):
        page = search.page()
        search.mark(page[:2], page[-2:], learn=False)
        search.refine()
    search.turn()
    search.mark(search.page()[7], learn=False)
    return search


@pytest.fixture(params=["jpg", "png", "webp", "tif"])
def tagged_file(tmp_path, request):
    (exif := Image.Exif())[0x013B] = SECRET.decode()
    make_patch_image(0).save(
        file := tmp_path / f"query.{request.param}", exif=exif, xmp=SECRET, comment=SECRET
    )
    assert SECRET in file.read_bytes()
    return file


def test_resume_restores_current_page(index, search, tmp_path, capsys):
    search.save(file := tmp_path / "saved.json")
    resumed = index.resume(file)
    assert resumed.page() == search.page() and resumed.state.to_json() == file.read_text()
    assert main(["search", str(index.folder), "--resume", str(file), "--json"]) == 0
    assert [hit["path"] for hit in json.loads(capsys.readouterr().out)] == get_paths(search.page())


def test_resumed_search_refines_and_undoes_like_original(index, search):
    resumed = index.resume(SearchState.from_json(search.state.to_json()))
    for action in "refine", *["undo"] * 8:
        for instance in search, resumed:
            getattr(instance, action)()
        assert resumed.page() == search.page()
    assert not resumed.state.marks


def test_saved_undo_history_omits_earlier_queries(index):
    state = index.search("tree/tree-01.jpg").state.start_query(index.search(QUERY).state)
    assert state.undo_step().images[0].path == "tree/tree-01.jpg" and "tree-01" not in state.to_json()


def test_resume_on_another_collection_gives_notice(index, image_directory, caplog):
    state = index.search(make_patch_image(0)).state
    assert not index.resume(state).notices
    notices = Index.build(write_patch_images(image_directory, range(3))).resume(state).notices
    assert notices == ["this search was made on another directory, 'demo'"] and notices[0] in caplog.text
    assert str(index.folder.parent) not in state.to_json()


def test_unindexed_query_is_embedded_without_metadata(index, tagged_file):
    search = index.search(tagged_file, mask=tagged_file)
    saved = json.loads(search.state.to_json())
    assert SECRET not in base64.b64decode(saved["images"][0]["pixels"]) + base64.b64decode(saved["mask"])
    assert index.resume(SearchState.from_json(json.dumps(saved))).top(20) == search.top(20)


def test_indexed_query_is_embedded_without_metadata(image_directory, tagged_file):
    tagged_file.rename(image_directory / tagged_file.name)
    search = Index.build(image_directory).search(image_directory / tagged_file.name)
    assert not search.state.images[0].outside and SECRET not in search.state.images[0].pixels


def test_app_tab_files_omit_query_metadata(index, tagged_file, session_home):
    work = Work(folder=str(index.folder), state=index.search(tagged_file).state)
    Keeper().save(Tab(works={work.folder: work}))
    assert not any(SECRET in file.read_bytes() for file in (session_home / "tabs").iterdir())


def test_save_preserves_mode_of_existing_file(index, tmp_path):
    (file := tmp_path / "saved.json").touch(0o600)
    index.search(QUERY).save(file)
    assert stat.S_IMODE(file.stat().st_mode) == 0o600 and index.resume(file).state.images
