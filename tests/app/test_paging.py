"""Refine in the app hides exactly the results that were displayed."""

import shutil

from cbirfw import Index
from tests.app.page import Page
from tests.scenes import get_paths, write_patch_images


def test_refine_hides_displayed_pages_after_a_reload_but_not_one_turned_past(page):
    displayed = get_paths(page.hits)
    page.post(page.press("Next"), page.press("Next"))
    displayed += get_paths(page.hits)
    (reloaded := page.reloaded()).use("Refine")
    assert get_paths(reloaded.desk.state.seen) == displayed


def test_refine_hides_the_page_displayed_before_a_filter_change(page):
    displayed = get_paths(page.hits)
    page.use("Sub-folder or pattern", "tree")
    displayed += get_paths(page.hits)
    page.use("Refine")
    assert set(get_paths(page.desk.state.seen)) == set(displayed)


def test_refine_hides_every_displayed_page_of_the_rival(page):
    page.use("Researcher's panel", True)
    page.use("Compare with", page.options("Compare with")["Hsiao 2010"])
    own, rival = get_paths(page.hits), get_paths(page.desk.rival_search().page())
    page.use("Next")
    own, rival = own + get_paths(page.hits), rival + get_paths(page.desk.rival_search().page())
    page.use("Previous")
    (reloaded := page.reloaded()).use("Refine")
    assert len(set(own)) == len(set(rival)) == 40 and own != rival
    assert set(get_paths(reloaded.desk.state.seen)) == {*own, *rival}


def test_undo_of_refine_restores_the_displayed_page(page):
    page.use("Next")
    expected = page.hits
    page.mark(0)
    page.use("Refine")
    page.use("Undo")
    assert page.hits == expected


def test_update_keeps_the_displayed_page_and_reopening_ranks_it_again(image_directory):
    page = Page(Index.build(write_patch_images(image_directory, range(30)), method="hsiao").folder).search(
        "0.png"
    )
    expected = page.hits
    page.use("Name this search", "kept")
    shutil.copy(image_directory / "0.png", image_directory / "new.png")
    page.use("Look for changes")
    assert page.after_jobs().hits == expected and "The index has changed" in page.says()
    page.use("kept")
    assert page.hits[0].path == "new.png"
