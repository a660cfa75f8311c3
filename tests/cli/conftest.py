import json

import pytest

from cbirfw import Index
from cbirfw.cli import main
from tests.scenes import write_dated_images


@pytest.fixture
def run_command(capsys):
    """Return a function that runs a command, asserts its exit status and returns its stdout.

    The last command's stderr is in `run_command.stderr`.
    """

    def run(*arguments, status=0):
        assert main(list(map(str, arguments))) == status
        stdout, run.stderr = capsys.readouterr()
        return stdout

    return run


@pytest.fixture
def run_search(run_command):
    """Return a function that runs `cbirfw search` and returns the paths of its hits."""
    return lambda *arguments: [hit["path"] for hit in json.loads(run_command("search", *arguments, "--json"))]


@pytest.fixture
def dated_directory(image_directory):
    return Index.build(write_dated_images(image_directory), method="hsiao").folder
