"""The app's server and a browser tab on it, for the tests and the benchmark."""

import http.client
import re
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

from playwright.sync_api import expect, sync_playwright

SCRIPT = Path(__file__).parents[2] / "apps" / "search.py"
PATIENCE = 90
"""Seconds. Only a failure waits so long."""
LAPTOP = {"viewport": {"width": 1366, "height": 768}}
PHONE = {"viewport": {"width": 390, "height": 844}, "has_touch": True, "is_mobile": True}
_BROWSERS = ("chromium", "chromium-browser", "google-chrome", "google-chrome-stable", "chrome")
_FLAGS = (
    "--disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync"
)


def find_chromium():
    return next(filter(None, map(shutil.which, _BROWSERS)), None)


@contextmanager
def chromium():
    expect.set_options(timeout=1000 * PATIENCE)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=find_chromium(), args=_FLAGS.split())


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def cbirfw_app(*arguments, port=None, **options):
    port = port or free_port()
    command = [sys.executable, "-m", "cbirfw", "app", "--no-browser", f"--port={port}", *arguments]
    return serving(port, command, **options)


def streamlit_run(*arguments, **options):
    flags = ["--server.headless=true", f"--server.port={(port := free_port())}"]
    return serving(
        port, [sys.executable, "-m", "streamlit", "run", *flags, SCRIPT, "--", *arguments], **options
    )


def relay(server_port, *account, port=None):
    port = port or free_port()
    return serving(port, [sys.executable, Path(__file__).with_name("relay.py"), port, server_port, *account])


def status(port, path, headers=None, method="GET", body=None):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE)
    try:
        connection.request(method, path, body, headers or {})
        return connection.getresponse().status
    finally:
        connection.close()


@contextmanager
def serving(port, command, **options):
    """Runs a command until the app answers on this port."""
    with subprocess.Popen(list(map(str, command)), **options) as server:
        try:
            deadline = time.monotonic() + PATIENCE
            while server.poll() is None and time.monotonic() < deadline:
                with suppress(OSError):
                    if status(port, "/_stcore/health") == 200:
                        break
                time.sleep(0.1)
            else:
                raise RuntimeError("the server did not start")
            yield port
        finally:
            server.terminate()
            with suppress(subprocess.TimeoutExpired):
                server.wait(10)
            server.kill()


class Tab:
    def __init__(self, context, url):
        self.page = context.new_page()
        self.page.set_default_timeout(1000 * PATIENCE)
        self.errors = []
        self.page.on("pageerror", lambda error: self.errors.append(error.message))
        self.page.goto(url)
        self.tiles = self.page.locator(".tile")
        self.results = self.page.locator(".tile:has(.actions)")
        self.chips = self.page.locator(".chip:enabled")
        self.query = self.page.locator(".query .drawable")
        self.large = self.page.locator("dialog")

    def settle(self):
        """Until every action has been acknowledged and drawn."""
        expect(self.page.locator(".cbirfw.main")).to_have_attribute("data-waiting", "0")

    def button(self, label):
        return self.page.get_by_role("button", name=label, exact=True).first

    def click(self, label):
        self.button(label).click()
        self.settle()

    def type(self, label, text):
        field = self.page.get_by_label(label, exact=True)
        field.fill(str(text))
        field.press("Enter")
        self.settle()
        return field

    def unfold(self, title):
        self.page.locator("summary", has_text=title).click()

    def names(self):
        return self.tiles.locator(".name").evaluate_all("names => names.map(name => name.title)")

    def search_by(self, number):
        self.tiles.nth(number).locator(".frame").click()
        self.settle()

    def mark(self, number, relevant=True):
        self.results.nth(number).locator(".yes" if relevant else ".no").click()
        self.settle()

    def point_on(self, picture, x, y):
        """The screen position of a point given in fractions of a picture."""
        picture.scroll_into_view_if_needed()
        expect(picture).to_have_attribute("style", re.compile("--ratio"))
        frame = picture.bounding_box()
        return frame["x"] + x * frame["width"], frame["y"] + y * frame["height"]

    def drag(self, picture, x0, y0, x1, y1):
        mouse = self.page.mouse
        mouse.move(*self.point_on(picture, x0, y0))
        mouse.down()
        mouse.move(*self.point_on(picture, x1, y1), steps=3)
        mouse.up()

    def swipe(self, picture, x0, y0, x1, y1):
        """`drag` with a finger."""
        screen = self.page.context.new_cdp_session(self.page)
        stops = [
            self.point_on(picture, *point) for point in [(x0, y0), ((x0 + x1) / 2, (y0 + y1) / 2), (x1, y1)]
        ]
        for kind, (x, y) in zip(["touchStart", "touchMove", "touchMove"], stops, strict=True):
            screen.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [{"x": x, "y": y}]})
        screen.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})

    def download(self, label):
        with self.page.expect_download() as started:
            self.button(label).click()
        return started.value.path()
