"""The app in Chromium, on a real server."""

import csv
import json
import os
import subprocess
import sys
import zipfile

import pillow_heif
import pytest
from playwright.sync_api import expect

from cbirfw import Index
from tests.app.browser import cbirfw_app, relay, streamlit_run
from tests.networks.hub import MODEL, Hub
from tests.scenes import make_patch_image, write_patch_images

BOX = (0.2, 0.25, 0.7, 0.8)
ODD_NAMES = ["<img src=x onerror=window.ran=1>.png", "=1+1.png", "**bold** :red[a] $b$.png", "é 😀.png"]
PLUGIN = f"""
from cbirfw import Descriptor
from cbirfw.networks.hub import get_model_download_size, resolve_checkpoint

class Fetched(Descriptor):
    def get_download_size(self):
        return get_model_download_size({MODEL!r})

    def prepare(self, progress):
        resolve_checkpoint({MODEL!r}, progress)

    def vector(self, pixels):
        return pixels.mean(axis=(0, 1))
"""


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    with Hub(tmp_path_factory.mktemp("models")) as hub:
        yield hub


@pytest.fixture(scope="module")
def port(index, hub, tmp_path_factory):
    (plugin := tmp_path_factory.mktemp("plugin") / "fetched.py").write_text(PLUGIN)
    models = {"HF_ENDPOINT": hub.address, "HF_HUB_CACHE": str(hub.cache), "HF_HUB_OFFLINE": "0"}
    environment = os.environ | models | {"HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}
    with streamlit_run(index.folder, "--plugin", plugin, env=environment) as port:
        yield port


def rows(file):
    with open(file, encoding="utf-8-sig", newline="") as text:
        return list(csv.DictReader(text))


def expect_box(tab, picture):
    tab.settle()
    corners = *tab.point_on(picture, *BOX[:2]), *tab.point_on(picture, *BOX[2:])
    x, y, width, height = picture.locator(".box").bounding_box().values()
    assert (x, y, x + width, y + height) == pytest.approx(corners, abs=3)


def test_the_whole_journey(visit, port, index):
    tab = visit(port)
    tab.search_by(2)
    tab.drag(tab.query, *BOX)
    expect_box(tab, tab.query)
    first = tab.names()
    images = tab.results.locator("img")
    images.evaluate_all("images => images.forEach(image => image.isOriginal = true)")
    tab.mark(0)
    tab.mark(1)
    tab.mark(19, relevant=False)
    assert images.evaluate_all("images => images.map(image => image.isOriginal)") == [True] * 20
    tab.click("Refine")
    refined = tab.names()
    assert len(refined) == 20 and not set(first) & set(refined)

    tab.page.reload()
    expect(tab.chips).to_have_count(3)
    assert tab.names() == refined
    expect_box(tab, tab.query)

    tab.unfold("Export and reopen")
    assert [row["path"] for row in rows(tab.download("Results as CSV"))] == refined
    with zipfile.ZipFile(tab.download("Relevant as zip")) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    assert files == {name: (index.folder / name).read_bytes() for name in first[:2]}
    saved = tab.download("This search as a file")
    search = [sys.executable, "-m", "cbirfw", "search", index.folder, "--resume", saved, "--json", "-k", "60"]
    ranking = [hit["path"] for hit in json.loads(subprocess.check_output(search))]
    assert [path for path in ranking if path in refined] == refined

    copy = visit(tab.page.url)
    copy.results.first.locator(".like").click()
    expect(copy.chips).to_have_count(0)
    copy.unfold("Export and reopen")
    tab.mark(0)
    expect(tab.chips).to_have_count(4)
    copy.page.get_by_label("Reopen a search from a file").set_input_files(saved)
    expect(copy.chips).to_have_count(3)


def test_quick_actions_each_count_once(visit, port):
    tab = visit(port)
    tab.tiles.nth(2).locator(".frame").dblclick()
    tab.settle()
    start = tab.names()
    tab.drag(tab.query, *BOX)
    tab.results.locator(".no").evaluate_all("buttons => buttons.slice(0, 5).forEach(no => no.click())")
    expect_box(tab, tab.query)
    expect(tab.chips).to_have_count(5)

    tab.click("Refine")
    once = tab.names()
    tab.click("Undo")
    tab.button("Refine").dblclick(delay=150)
    tab.settle()
    assert tab.names() == once

    tab.chips.first.dblclick(delay=150)
    tab.settle()
    expect(tab.chips).to_have_count(4)
    tab.button("Undo").click(click_count=8)
    tab.settle()
    assert (tab.names(), tab.chips.count(), tab.query.locator(".box").count()) == (start, 0, 0)


def test_a_mark_waits_through_a_dropped_connection_and_a_reload(visit, port):
    with relay(port) as relayed:
        tab = visit(relayed)
        tab.search_by(0)
    tab.results.first.locator(".yes").click()
    expect(tab.page.get_by_text("Waiting for the server. 1 action is kept")).to_be_visible()
    assert tab.results.first.get_attribute("data-mark") is None
    with relay(port, port=relayed):
        expect(tab.results.first).to_have_attribute("data-mark", "yes")
    tab.results.nth(1).locator(".no").dispatch_event("click")
    with relay(port, port=relayed):
        tab.page.reload()
        expect(tab.chips).to_have_count(2)


def test_marks_outlast_a_restart(visit, index):
    with cbirfw_app(index.folder) as port:
        tab = visit(port)
        tab.search_by(0)
        tab.mark(0)
    first = tab.names()
    tab.results.nth(1).locator(".yes").dispatch_event("click")
    with cbirfw_app(index.folder, port=port):
        tab.settle()
        tab.mark(2, relevant=False)
        tab.click("Refine")
        expect(tab.page.get_by_text("2 relevant, 1 not")).to_be_visible()
        assert not set(first) & set(tab.names())


def test_on_a_phone_a_swipe_scrolls_until_a_box_is_asked_for(visit, port):
    tab = visit(port, "phone")
    tab.search_by(20)
    expect(tab.query).to_be_in_viewport()
    tab.swipe(tab.query, 0.5, 0.9, 0.55, 0.1)
    tab.page.wait_for_function("document.querySelector('.stMain').scrollTop > 0")
    tab.settle()
    assert not tab.query.locator(".box").count()
    tab.click("Draw a box")
    tab.swipe(tab.query, *BOX)
    expect(tab.button("Same place")).to_be_visible()
    expect_box(tab, tab.query)
    tab.click("Next")
    expect(tab.results.first).to_be_in_viewport()
    assert tab.page.get_by_test_id("stMain").evaluate("main => main.scrollWidth <= main.clientWidth")


def test_the_keyboard_alone(visit, port):
    def press(*keys):
        for key in keys:
            tab.page.keyboard.press(key)
        tab.settle()

    tab = visit(port)
    press("ArrowRight", "ArrowRight", "Enter")
    frames, first = tab.results.locator(".frame"), tab.names()
    expect(frames.first).to_be_focused()
    expect(tab.results.first).to_have_css("outline-style", "solid")
    press("y", "n", "Tab", "Enter")
    expect(tab.large).to_contain_text(first[3])
    press("ArrowRight")
    press("y")
    expect(tab.button("✓ Relevant")).to_have_attribute("aria-pressed", "true")
    press("Escape")
    expect(frames.nth(4)).to_be_focused()
    press("w", "r")
    expect(tab.page.get_by_text("2 relevant, 18 not")).to_be_visible()
    assert not set(first) & set(tab.names())
    expect(frames.first).to_be_focused()
    press("u", "/", "r", "u")
    assert tab.names() == first
    expect(tab.page.get_by_label("Words")).to_have_value("ru")


def test_an_error_shows_at_its_field_in_view_and_the_text_stays(visit, port, tmp_path):
    tab = visit(port, "phone")
    (broken := tmp_path / "notes.jpg").write_text("not an image")
    tab.page.get_by_label("Upload an image").set_input_files(broken)
    expect(tab.page.locator(".problem", has_text="notes.jpg")).to_be_in_viewport()
    tab.page.get_by_test_id("stExpandSidebarButton").click()
    tab.page.get_by_label("Researcher's panel").click()
    field = tab.type("Text form", "whole | histogramm")
    expect(tab.page.locator(".problem", has_text="did you mean 'histogram'")).to_be_in_viewport()
    tab.page.get_by_label("Weight of colour").press("ArrowLeft")
    tab.settle()
    expect(field).to_have_value("whole | histogramm")
    expect(tab.page.get_by_label("Weight of colour")).to_have_value("0.95")


def test_a_heic_upload_is_searched_and_a_result_takes_the_users_box(visit, port, tmp_path):
    pillow_heif.from_pillow(make_patch_image(0)).save(upload := tmp_path / "query.heic")
    tab = visit(port)
    tab.page.get_by_label("Upload an image").set_input_files(upload)
    tab.results.first.locator(".frame").click()
    expect(tab.large.locator(".bar").first).to_be_attached()
    tab.drag(picture := tab.large.locator(".drawable"), *BOX)
    expect_box(tab, picture)
    expect(tab.results.first).to_have_attribute("data-mark", "yes")


def test_names_stay_text_and_changed_files_are_shown_as_they_are(visit, port, image_directory):
    names = sorted([*ODD_NAMES, "the same long beginning of a name, and then 0001.png"])
    for seed, name in enumerate(names):
        make_patch_image(seed).save(image_directory / name)
    (image_directory / "<b>broken **file**.jpg").write_text("not an image")
    tab = visit(port)
    tab.type("Open a folder", Index.build(image_directory, method="hsiao").folder)
    expect(tab.tiles.locator(".name")).to_have_text(names)
    expect(tab.page.get_by_text("0001.png").first).to_be_in_viewport(ratio=0.99)
    tab.unfold("Skipped files")
    expect(tab.page.get_by_text("<b>broken **file**.jpg")).to_be_visible()

    image = tab.tiles.first.locator("img")
    before = image.get_attribute("src")
    make_patch_image(9).save(image_directory / names[0])
    tab.click("Look for changes")
    expect(image).not_to_have_attribute("src", before)
    tab.search_by(0)
    (image_directory / ODD_NAMES[0]).unlink()
    tab.results.filter(has_text="onerror").locator(".frame").click()
    expect(tab.large.get_by_text("The file has gone")).to_be_visible()
    assert tab.page.evaluate("window.ran") is None


def test_a_model_is_downloaded_only_on_request_and_a_failure_is_explained(visit, port, hub, image_directory):
    tab = visit(port)
    tab.type(
        "Open a folder", Index.build(write_patch_images(image_directory, range(5)), method="hsiao").folder
    )
    tab.search_by(0)
    tab.page.get_by_label("Researcher's panel").click()
    tab.type("Text form", "whole | fetched")
    expect(tab.page.get_by_text("That downloads 4.5 MB once")).to_be_in_viewport()
    assert not hub.get_weights_request_offsets()
    hub.fault = "gated"
    tab.click("Prepare it now")
    expect(tab.page.locator(".notice.error")).to_contain_text(MODEL)
    hub.fault = None
    tab.click("Prepare it now")
    tab.mark(0)
    tab.page.reload()
    expect(tab.page.locator(".choice[aria-pressed=true]")).to_have_text("1. whole | fetched | kernel")
    assert hub.get_weights_request_offsets()[-1] == 0
    expect(tab.chips).to_have_count(1)
