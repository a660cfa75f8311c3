"""Standard streams, progress bars, output files, and their platform differences."""

import csv
import fcntl
import io
import json
import os
import pty
import subprocess
import sys
from contextlib import suppress

import pytest

from cbirfw import Index, InputError
from cbirfw.cli import main, output
from cbirfw.core.output import escape_unprintable
from cbirfw.core.paths import resolve_path, validate_output_path
from tests.scenes import write_patch_images

QUERY = "bus/bus-01.jpg"


def test_unencodable_path_is_escaped_on_stdout(run_command, image_directory):
    (write_patch_images(image_directory, [0]) / "0.png").rename(image_directory / "日.png")
    run_command("index", image_directory, "--method", "hsiao")
    command = [sys.executable, "-m", "cbirfw", "search", image_directory, "--image", "日.png"]
    stdout = subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert stdout.split()[-1] == rb"\u65e5.png"


def test_progress_bar_is_drawn_on_terminal(image_directory):
    controller, terminal = pty.openpty()
    write_patch_images(image_directory, range(3))
    command = [sys.executable, "-m", "cbirfw", "index", image_directory, "--json"]
    process = subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=terminal, env=os.environ | {"TERM": "xterm"}
    )
    os.close(terminal)
    terminal_output = b""
    with open(controller, "rb", buffering=0) as stream, suppress(OSError):  # Linux raises EIO at EOF.
        while chunk := stream.read(4096):
            terminal_output += chunk
    assert b"Reading images" in terminal_output
    assert json.loads(process.communicate()[0])["indexed"] == 3


@pytest.mark.parametrize("option", ["--image", "--text"])
def test_stdin_over_the_limit_is_refused_unread(run_command, index, monkeypatch, option):
    monkeypatch.setattr(output, "MAX_STDIN_BYTES", 10**6)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(data := io.BytesIO(bytes(3 * 10**6))))
    run_command("search", index.folder, option, "-", status=1)
    assert "limit of 1 MB" in run_command.stderr and data.tell() == 10**6 + 1


def test_search_reads_stdin_and_prints_paths_as_raw_bytes(run_command, image_directory, tmp_path):
    names = [b"-rf.png", b"line\nbreak.png", b"caf\xe9 \xe7\x8c\xab.png"]
    for seed, name in enumerate(names):
        (write_patch_images(image_directory, [seed]) / f"{seed}.png").rename(
            image_directory / os.fsdecode(name)
        )
    Index.build(image_directory, method="hsiao")
    command = [sys.executable, "-m", "cbirfw", "search", image_directory, "--image", "-", "--paths", "-0"]
    stdout = subprocess.check_output(
        command, input=(image_directory / "-rf.png").read_bytes(), cwd=image_directory
    )
    assert stdout.startswith(b"./-rf.png\0") and set(stdout.split(b"\0")[1:]) == {*names[1:], b""}
    assert (
        run_command("search", image_directory, "--image", image_directory / "-rf.png", "--paths", "-k", 1)
        == f"{image_directory}/-rf.png\n"
    )
    run_command("search", image_directory, "--image", image_directory / "-rf.png", "--paths", status=1)
    assert "use -0" in run_command.stderr


def test_copy_to_never_overwrites(run_command, image_directory, tmp_path):
    (write_patch_images(write_patch_images(image_directory, [0, 1]) / "sub", [2]) / "2.png").rename(
        image_directory / "sub/0.png"
    )
    (output_directory := tmp_path / "out").mkdir()
    (output_directory / "0.png").write_text("mine")
    (output_directory / "1.png").symlink_to(tmp_path / "nowhere")
    run_command("index", image_directory, "--method", "hsiao")
    for expected_message in ("3 new, 0 already present", "0 new, 3 already present"):
        run_command("search", image_directory, "--image", "0.png", "--copy-to", output_directory)
        assert expected_message in run_command.stderr
        assert sorted(os.listdir(output_directory)) == ["0-2.png", "0-3.png", "0.png", "1-2.png", "1.png"]
    assert (output_directory / "0.png").read_text() == "mine" and not (tmp_path / "nowhere").exists()
    assert (output_directory / "0-3.png").read_bytes() == (image_directory / "sub/0.png").read_bytes()
    run_command("search", image_directory, "--image", "0.png", "--copy-to", image_directory / "out", status=1)
    assert "inside the image directory" in run_command.stderr


def test_labels_writes_marks_as_evaluation_ground_truth(run_command, index, tmp_path):
    marks = ["--relevant", "bus/bus-02.jpg", "bus/bus-03.jpg"]
    marks += ["--irrelevant", "tree/tree-01.jpg", "tree/tree-02.jpg"]
    run_command("search", index.folder, "--image", QUERY, *marks, "--labels", file := tmp_path / "buses.csv")
    classes = [row["class"] for row in csv.DictReader(io.StringIO(file.read_text()))]
    assert classes == ["buses"] * 3 + ["not buses (1)", "not buses (2)"]
    assert "3 queries" in run_command(
        "evaluate", file, "--method", "hsiao", "-k", 2, "--index", tmp_path / "index"
    )


@pytest.mark.parametrize(
    ("shell_suffix", "status", "message"),
    [
        ("> /dev/full", 1, "cbirfw: No space left on device\n"),
        ("--help > /dev/full", 1, "cbirfw: No space left on device\n"),
        ("--csv >&-", 0, ""),
        ("--region nowhere 2>&-", 1, ""),
    ],
)
def test_full_or_closed_stream_gives_no_traceback(index, shell_suffix, status, message):
    shell_command = f'"$0" -m cbirfw search "$1" --image bus/bus-01.jpg {shell_suffix}'
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    result = subprocess.run(
        ["sh", "-c", shell_command, sys.executable, index.folder], capture_output=True, env=environment
    )
    assert (result.returncode, result.stdout, result.stderr.decode()) == (status, b"", message)


def test_csv_bypasses_windows_encoding_and_newline_translation(image_directory, monkeypatch):
    (write_patch_images(image_directory, [0]) / "0.png").rename(image_directory / "猫é.png")
    Index.build(image_directory, method="hsiao")
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(data := io.BytesIO(), "cp1252", newline="\r\n"))
    assert main(["search", str(image_directory), "--image", "猫é.png", "--csv"]) == 0
    assert "猫é.png".encode() in data.getvalue()
    assert data.getvalue().count(b"\r") == data.getvalue().count(b"\r\n") == 2


def test_escape_unprintable_escapes_bidi_override():
    assert escape_unprintable("é\u202egpj.exe\n\udcff") == r"é\u202egpj.exe\n\xff"


def test_app_passes_path_with_space_as_one_argument_on_windows(tmp_path, monkeypatch):
    (directory := tmp_path / "my photos").mkdir()
    command = []
    monkeypatch.setattr(subprocess, "call", lambda arguments: command.extend(arguments) or 7)
    monkeypatch.setenv("CBIRFW_HOME", str(tmp_path))
    monkeypatch.setattr(sys, "platform", "win32")
    with pytest.raises(SystemExit, match="7"):
        main(["app", str(directory)])
    assert str(directory) in command


def test_resolve_path_returns_stored_case_on_macos(tmp_path, monkeypatch):
    (lowercase_path := tmp_path / "pictures").mkdir()
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(fcntl, "F_GETPATH", 50, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", lambda *_: bytes(tmp_path / "Pictures").ljust(1024, b"\0"))
    assert resolve_path(lowercase_path / "new/sheet.png") == tmp_path / "Pictures/new/sheet.png"


def test_validate_output_path_rejects_image_directory_given_by_symlink(image_directory, tmp_path):
    (alias := tmp_path / "IMAGES").symlink_to(image_directory)
    with pytest.raises(InputError, match="inside the image directory"):
        validate_output_path(alias, image_directory / "sheet.png")
