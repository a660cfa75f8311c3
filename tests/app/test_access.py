"""Who gets in, and what they see."""

import json
import os
import re
import shutil
import socket
import sys
from argparse import ArgumentParser
from pathlib import Path

import pytest
from playwright.sync_api import expect

from cbirfw import Hit, InputError
from cbirfw.app import access, settings
from cbirfw.app.actions import do
from cbirfw.app.doing import asking, choosing, saving
from cbirfw.app.session import Session
from cbirfw.cli import app
from cbirfw.core.parts import hash_repr
from tests.app.browser import SCRIPT, cbirfw_app, free_port, relay, serving, status, streamlit_run
from tests.app.conftest import require
from tests.app.page import Page

NOBODY = 65534
LAX_CONFIG = "[server]\nenableCORS = false\nallowedHosts = ['*']\naddress = '127.0.0.2'\n"
# If Streamlit asked for this machine's address, this would note it, and ask nobody.
SPY = """
import pathlib, streamlit.net_util as net
net.get_external_ip = net.get_internal_ip = lambda: pathlib.Path(__file__).with_name("asked").touch()
"""


@pytest.fixture
def command(monkeypatch):
    """What `cbirfw app` would run. No server starts."""

    def run(*arguments):
        started = []
        monkeypatch.setattr(os, "execv", lambda _, words: started.extend(words))
        app.add_arguments(parser := ArgumentParser())
        app.run(parser.parse_args(list(map(str, arguments))))
        return started

    return run


def test_both_ways_of_starting_have_the_same_config():
    config = Path(".streamlit", "config.toml")
    assert (SCRIPT.parent / config).read_text() == (
        Path(settings.__file__).with_name("start") / config
    ).read_text()


def test_by_default_the_app_is_local_and_not_shared(command):
    words = command()
    assert "--server.address=127.0.0.1" in words and "--shared" not in words
    hosts = [word.partition("=")[2] for word in words if word.startswith("--server.allowedHosts")]
    assert hosts == list(settings.LOCAL_HOSTS)


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        ("localhost", "localhost"),
        ("Photos.example:8501", "photos.example"),
        ("https://photos.example/", "photos.example"),
        ("[2001:db8::1]:80", "2001:db8::1"),
        ("2001:db8::1", "2001:db8::1"),
    ],
)
def test_any_allowed_host_shares_the_server(command, typed, name):
    assert {f"--server.allowedHosts={name}", "--shared"} <= set(command("--allow-host", typed))


def test_bad_arguments_are_refused_before_the_server_starts(command, tmp_path):
    for arguments, message in {
        (tmp_path / "absent",): "not a folder",
        ("--index", tmp_path): "exactly one folder",
        ("--host=0.0.0.0",): "needs --allow-host",
        ("--allow-host=:80",): "needs the name",
    }.items():
        with pytest.raises(InputError, match=message):
            command(*arguments)


def test_visitors_reach_only_the_shared_folder_and_known_methods(page, small):
    private = page.desk.index.folder
    visitor = Page(small, token=page.session.token, is_owner=False, is_shared=True).search("0.png")
    assert list(visitor.options("Collection")) == [small.name]
    for action in [
        do(Session.open_path, str(private)),
        do(Session.choose_folder, hash_repr(private)),
        do(Session.update),
        do(saving.save, "mine"),
        do(choosing.adopt, "grid(2) | histogram"),
        do(asking.search_by, Hit(str(private / "bus" / "bus-01.jpg"))),
    ]:
        assert visitor.post(visitor.message(action, from_field=True))
    saved = {"format": 2, "method": "grid(2) | histogram", "images": [{"path": "0.png"}]}
    assert "only the presets" in visitor.upload("Reopen a search from a file", json.dumps(saved).encode())
    assert (visitor.desk.index.folder, str(visitor.desk.chosen), visitor.session.running) == (
        small,
        "hsiao",
        [],
    )


def test_visitors_are_not_shown_the_servers_paths(small):
    visitor = Page(small, is_owner=False, is_shared=True).search("0.png")
    visitor.use(f"Enlarge {visitor.hits[0].path}")
    assert f"{small.name}/{visitor.hits[0].path}" in visitor.says("dialog")
    seen = [json.dumps(visitor.frame), visitor.download("Results as CSV").decode()]
    shutil.rmtree(small)
    visitor.use("Browse")
    assert f"{small.name} is missing or empty" in visitor.says("warning")
    assert str(small.parent) not in "".join([*seen, json.dumps(visitor.frame)])


def test_a_stranger_cannot_start_a_download(index, monkeypatch):
    monkeypatch.setattr(access, "get_demo_path", lambda: index.folder)
    stranger = Page(is_owner=False)
    stranger.do(choosing.adopt, "smart")
    assert "Only the owner" in stranger.says("error")
    assert not stranger.session.running


@pytest.fixture(scope="module")
def place(tmp_path_factory):
    """A home and working directory whose Streamlit config would open the server up."""
    (config := (place := tmp_path_factory.mktemp("lax")) / ".streamlit").mkdir()
    (config / "config.toml").write_text(LAX_CONFIG)
    (place / "spy.py").write_text(SPY)
    return place


@pytest.fixture(scope="module")
def port(index, place):
    """Its demo is the tests' small one."""
    (home := place / "data").mkdir()
    (home / "synthetic-demo").symlink_to(index.folder)
    shutil.copytree(index.path, home / "indexes" / index.path.name)
    (private := place / "private").mkdir()
    shutil.copy(index.folder / "bus" / "bus-01.jpg", private / "secret.jpg")
    environment = os.environ | {"HOME": str(place), "CBIRFW_HOME": str(home)}
    with (
        open(place / "terminal.txt", "w") as terminal,
        streamlit_run(
            private, "--plugin", place / "spy.py", cwd=place, env=environment, stdout=terminal
        ) as port,
    ):
        yield port


def handshake(port, host, origin):
    """The status of a WebSocket request to the test's own server, from a page of this origin."""
    upgrade = {"Connection": "Upgrade", "Upgrade": "websocket", "Sec-WebSocket-Version": "13"}
    names = {"Host": host, "Origin": f"http://{origin}", "Sec-WebSocket-Key": "A" * 22 + "=="}
    return status(port, "/_stcore/stream", upgrade | names)


def test_only_the_apps_own_page_opens_a_session_whatever_the_config_says(port, place):
    own, foreign = f"localhost:{port}", f"photos.example:{port}"
    assert handshake(port, own, own) == 101
    refused = [(foreign, foreign), (own, foreign), (own, f"localhost:{port + 1}")]
    assert [handshake(port, *names) for names in refused] == [403] * 3
    assert not (place / "asked").exists()


def test_a_transfer_needs_its_token(port):
    assert [status(port, "/cbirfw-files/0", method=method) for method in ("GET", "PUT")] == [404, 404]


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_the_server_listens_on_loopback_only(port):
    tables = "".join(table.read_text() for table in Path("/proc/net").glob("tcp*"))
    listening = re.findall(rf"^ *\d+: (\w+):{port:04X} \S+ 0A ", tables, re.MULTILINE)  # 0A is LISTEN.
    assert listening == [f"{int.from_bytes(socket.inet_aton('127.0.0.1'), sys.byteorder):08X}"]


@pytest.mark.skipif(
    sys.platform == "win32" or os.getuid() != 0, reason="only root can act as another account"
)
def test_another_account_sees_the_demo_until_it_gives_the_key(visit, port, place):
    assert visit(port).names() == ["secret.jpg"]
    with relay(port, NOBODY) as relayed:
        tab = visit(relayed)
        expect(tab.page.get_by_text("You see only the demo")).to_be_visible()
        assert "private" not in tab.page.content() and "secret.jpg" not in tab.names()
        tab.type("Key", "a guess")
        expect(tab.page.get_by_text("That is not the key")).to_be_visible()
        tab.type("Key", re.search(r"key, it is: (\w+)", (place / "terminal.txt").read_text())[1])
        expect(tab.page.get_by_label("Open a folder")).to_be_visible()
        tab.page.reload()
        expect(tab.tiles.locator(".name")).to_have_text(["secret.jpg"])


def test_the_documented_proxy_serves_visitors_with_nginxs_default_host_header(visit, index, place, tmp_path):
    nginx = require(shutil.which("nginx", path=f"{os.environ['PATH']}{os.pathsep}/usr/sbin"), "nginx")
    manual = (SCRIPT.parents[1] / "docs" / "app.md").read_text()
    location, front = re.search(r"```nginx\n(.*?)```", manual, re.DOTALL)[1], free_port()
    with cbirfw_app(index.folder, f"--allow-host=localhost:{front}", "--plugin", place / "spy.py") as port:
        stores = "".join(
            f"{kind}_temp_path .;" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        )
        server = f"server {{ listen 127.0.0.1:{front}; {location.replace('8501', str(port))} }}"
        http = f"http {{ access_log off; {stores} {server} }}"
        config = f"daemon off; master_process off; pid pid; events {{}} {http}"
        (tmp_path / "nginx.conf").write_text(config)
        with serving(front, [nginx, "-p", tmp_path, "-c", "nginx.conf", "-e", "stderr"]):
            tab = visit(f"http://localhost:{front}")
            expect(tab.page.get_by_label("Open a folder")).to_have_count(0)
            tab.page.get_by_label("Upload an image").set_input_files(index.folder / "bus" / "bus-01.jpg")
            expect(tab.results).to_have_count(20)
            tab.unfold("Export and reopen")
            assert json.loads(tab.download("This search as a file").read_bytes())["images"]
            with open(huge := tmp_path / "huge.jpg", "wb") as file:
                file.truncate(51_000_000)
            tab.page.get_by_label("Upload an image").set_input_files(huge)
            expect(tab.page.get_by_text("larger than 50 MB")).to_be_visible()
            assert handshake(front, "localhost", "other.example") == 403
    assert not (place / "asked").exists()
