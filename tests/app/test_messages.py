"""Each action is applied once, in order, and against what was on show when it was made."""

import os

import pytest

from cbirfw import Hit, Search
from cbirfw.app.actions import Envelope, do
from cbirfw.app.doing import asking, choosing, marking
from cbirfw.app.keeping import Keeper
from tests.app.page import Page
from tests.scenes import get_paths

BOX = [0.2, 0.2, 0.7, 0.8]


def test_a_box_and_a_quick_mark_both_count(page):
    marked = page.hits[0].path
    page.post(page.drawing(BOX), page.press("Relevant", within=page.tile(0)))
    assert (list(page.desk.state.box), get_paths(page.desk.state.marks)) == (BOX, [marked])


def test_a_second_refine_of_the_same_page_skips_nothing(page):
    page.mark(0)
    twin = page.reloaded()
    twin.use("Refine")
    page.post(page.press("Refine"), page.press("Refine"))
    assert page.desk.state.to_json() == twin.desk.state.to_json()


def test_refine_straight_after_a_box_hides_nothing_unseen(page):
    page.post(page.drawing(BOX), page.press("Relevant", within=page.tile(0)), page.press("Refine"))
    assert (page.desk.state.seen, len(page.desk.state.active_marks)) == ((), 1)


def test_a_second_similar_and_four_undos_visit_only_real_states(page):
    first = page.desk.state
    page.post(page.drawing(BOX))
    page.mark(0)
    page.use("Refine")
    page.post(*(page.press("Similar", within=page.tile(0)) for _ in range(2)))
    page.post(*(page.press("Undo") for _ in range(4)))
    assert page.desk.state == first
    assert not page.says("error")


def test_a_repeated_message_is_applied_once_even_after_a_restart(page):
    turn = page.press("Next")
    page.post(turn)
    page.post(turn)
    restarted = page.reloaded()
    restarted.post(turn, page.press("Relevant", within=page.tile(0)))
    assert (restarted.desk.state.page, len(restarted.desk.state.marks)) == (1, 1)


def test_a_mark_never_passes_to_another_search_folder_or_tab(page, small):
    page.post(page.press("Similar", within=page.tile(0)), page.press("Relevant", within=page.tile(1)))
    assert not page.desk.state.marks
    assert "search before this one" in page.says("error")
    page.session.receive(Envelope(thread="other", messages=[page.press("Next")]), page.access)
    assert page.desk.state.page == 0
    page.post(page.press("Open a folder", str(small)), page.press("Similar", within=page.tile(0)))
    assert not page.desk.state.has_query


def test_undo_takes_back_each_step_after_a_reload(page):
    steps = [
        lambda: page.mark(0),
        lambda: page.use("Refine"),
        lambda: page.use("Drag a box, or pick a part", "center"),
        lambda: page.use("Tian 2000"),
        lambda: page.use("Sub-folder or pattern", "b*"),
        lambda: page.post(page.drawing(BOX)),
        lambda: page.use("Similar", within=page.tile(0)),
    ]
    earlier = []
    for step in steps:
        earlier.append((page.desk.state.to_json(), page.hits))
        step()
    assert "Undo brings back" in page.says("notice")
    reloaded = page.reloaded()
    for expected in reversed(earlier):
        reloaded.use("Undo")
        assert (reloaded.desk.state.to_json(), reloaded.hits) == expected


@pytest.mark.parametrize(
    "action",
    [
        do(asking.draw, "", [0.5, 0.5, 0.5, 0.9]),
        do(asking.draw, "", "a box"),
        do(asking.look_at, "nowhere"),
        do(asking.weigh, "flavour", 1),
        do(asking.limit, "within", "../elsewhere"),
        do(asking.limit, "taken", "last summer"),
        do(asking.upload, "never sent.png"),
        do(choosing.use, "whole | nonsense"),
        do(marking.mark, Hit("../elsewhere.jpg"), 1),
        '["Desk.arrange"]',
        "not JSON",
    ],
)
def test_a_mistake_is_explained_and_changes_nothing(page, action):
    before = page.desk.work, page.hits
    assert page.post(page.message(action, from_field=True))
    assert (page.desk.work, page.hits) == before


def test_a_fault_is_one_line_on_the_page(page, monkeypatch, caplog):
    def fail(*_):
        raise RuntimeError("the details")

    monkeypatch.setattr(Search, "page", fail)
    page.use("Refine")
    assert "Something went wrong" in page.says("error")
    assert "the details" not in page.says()
    assert "the details" in caplog.text
    caplog.clear()


def test_a_tab_keeps_its_upload_and_each_folders_work(page, small, index):
    page.upload("Upload an image", (small / "0.png").read_bytes(), "not utf-8 \udcff.png")
    page.mark(0)
    hits = page.hits
    page.use("Open a folder", str(small))
    reloaded = page.reloaded()
    assert reloaded.desk.index.folder == small
    reloaded.use("Collection", reloaded.options("Collection")[index.folder.name])
    assert (reloaded.hits, len(reloaded.desk.state.marks)) == (hits, 1)


def test_a_token_is_never_a_path_and_damaged_or_old_work_gives_a_fresh_start(small, tmp_path, monkeypatch):
    token = Page(small).search("0.png").session.token
    assert Keeper().load(token).works
    assert not Keeper().load(f"../tabs/{token}").works
    monkeypatch.setenv("CBIRFW_HOME", str(tmp_path))
    keeper, file = Keeper(), tmp_path / "tabs" / f"{token}.json"
    file.write_text('{"works": ')
    assert not keeper.load(token).works
    os.utime(file, (0, 0))
    Keeper()
    assert not file.exists()
