"""The command as a process: SIGINT, and exhausted memory or disk space."""

import subprocess
import sys

import pytest

from cbirfw import Index
from tests.scenes import write_patch_images

PROGRAM = """
import os, signal, sys, threading, time
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with it ignored.
{}
import cbirfw.__main__
cbirfw.__main__._UNWIND_TIMEOUT_SECONDS = 0.2
sys.exit(cbirfw.__main__.run_program())
"""


INTERRUPTIONS = {
    "during imports": """
sys.addaudithook(lambda event, values: event == "import" and values[0] == "numpy" and signal.raise_signal(2))
""",
    "with a blocked thread": """
import cbirfw.cli.indexes
def run(options):
    threading.Thread(target=threading.Event().wait).start()
    signal.raise_signal(2)
cbirfw.cli.indexes.run = run
""",
    "converted to another error": """
import cbirfw.cli.indexes
def run(options):
    try:
        signal.raise_signal(2)
    except KeyboardInterrupt:
        raise ImportError("initialisation failed")
cbirfw.cli.indexes.run = run
""",
    "swallowed by a finaliser": """
import cbirfw.cli.indexes
class Finalised:
    def __del__(self):
        signal.raise_signal(2)
cbirfw.cli.indexes.run = lambda options: (Finalised() and None, time.sleep(600))
""",
}


def run_program(prelude, *arguments):
    command = [sys.executable, "-c", PROGRAM.format(prelude), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize("name", INTERRUPTIONS)
def test_interrupt_ends_the_process_with_one_line(name):
    result = run_program(INTERRUPTIONS[name], "indexes")
    assert (result.returncode, result.stderr) == (130, "cbirfw: interrupted; finished work is kept\n")


def test_repair_without_disk_space_reports_it_and_keeps_the_index(image_directory):
    index = Index.build(write_patch_images(image_directory, range(3)), method="hsiao")
    files = set(index.path.iterdir())
    limit = "import cbirfw.cli, resource; resource.setrlimit(resource.RLIMIT_FSIZE, (8192, 8192))"
    result = run_program(limit, "index", image_directory, "--repair")
    assert result.returncode == 1 and result.stderr.startswith("cbirfw: cannot repair the index")
    assert set(index.path.iterdir()) == files and len(Index.open(image_directory)) == 3


def test_memory_error_is_reported_in_one_line(run_command, image_directory, monkeypatch):
    monkeypatch.setattr(Index, "build", lambda *arguments, **options: bytearray(2**60))
    run_command("index", image_directory, status=1)
    assert run_command.stderr == "cbirfw: out of memory; finished work is kept\n"
