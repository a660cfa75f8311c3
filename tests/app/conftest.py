import os
from functools import cache

import pytest
from playwright.sync_api import expect

from cbirfw import Index
from cbirfw.app import collection
from tests.app.browser import LAPTOP, PHONE, Tab, chromium, find_chromium
from tests.app.page import Page
from tests.scenes import write_patch_images

DEVICES = {"laptop": LAPTOP, "phone": PHONE}


@pytest.fixture(autouse=True)
def fresh_server(monkeypatch, caplog):
    """No test sees another's jobs, and none may end in a fault that it has not asked for."""
    monkeypatch.setattr(collection, "_COLLECTIONS", {})
    yield
    for job in collection.all_jobs():
        job.cancel()
        job.thread.join()
    assert not [record for record in caplog.get_records("call") if record.exc_info]


@pytest.fixture
def page(index):
    return Page(index.folder).search("bus/bus-01.jpg")


@pytest.fixture
def small(image_directory):
    return Index.build(write_patch_images(image_directory, range(8)), method="hsiao").folder


def require(found, what):
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"this test needs {what}")
    return found


@pytest.fixture(scope="module")
def profile():
    """Gives a browser profile for a device. Tests share them, since a new one takes seconds to warm up."""
    require(find_chromium(), "Chromium or Chrome on the PATH")
    with chromium() as browser:
        yield cache(lambda device: browser.new_context(**DEVICES[device]))


@pytest.fixture
def visit(profile):
    tabs = []

    def visit(address, device="laptop"):
        url = address if isinstance(address, str) else f"http://127.0.0.1:{address}"
        tabs.append(tab := Tab(profile(device), url))
        expect(tab.tiles.first).to_be_visible()
        return tab

    yield visit
    for tab in tabs:
        tab.page.close()
    assert not [error for tab in tabs for error in tab.errors]
