"""`cbirfw indexes`, and the association of an index with its image directory."""

import io
import json
import shutil
import sys
import zipfile
from pathlib import Path

import pytest

from cbirfw import Index, InputError, find_moved_index
from tests.scenes import rank_all_images, write_patch_images


@pytest.fixture(autouse=True)
def isolate_data_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("CBIRFW_HOME", str(tmp_path / "home"))


@pytest.fixture
def small_index(image_directory):
    return Index.build(write_patch_images(image_directory, range(4)), method="hsiao")


def test_indexes_lists_and_deletes_without_touching_other_files(
    run_command, small_index, image_directory, tmp_path
):
    small_index.thumbnail("0.png")
    other_index = Index.build(write_patch_images(tmp_path / "other", [9]), method="hsiao")
    (other_index.path / "catalogue.sqlite").write_text("damaged" * 999)
    (other_index.path / "notes.txt").write_text("mine")
    listed, damaged = json.loads(run_command("indexes", "--json"))
    assert (listed["folder"], listed["images"], listed["problem"]) == (str(image_directory), 4, None)
    assert "--repair" in damaged["problem"] and str(image_directory) in run_command("indexes")
    run_command("indexes", "delete", image_directory)
    run_command("indexes", "delete", other_index.path)
    assert list((tmp_path / "home/indexes").rglob("*")) == [other_index.path, other_index.path / "notes.txt"]
    run_command("indexes", "delete", image_directory, status=1)
    assert len(list(image_directory.iterdir())) == 4 and run_command("indexes") == ""


def test_relink_of_moved_directory_extracts_nothing(run_command, small_index, image_directory, tmp_path):
    expected, new_directory = rank_all_images(small_index), shutil.copytree(image_directory, tmp_path / "new")
    assert find_moved_index(new_directory) is None
    shutil.rmtree(image_directory)
    assert "missing" in run_command("indexes")
    run_command("search", new_directory, "--image", "0.png", status=1)
    assert f"cbirfw indexes relink {image_directory} {new_directory}" in run_command.stderr
    run_command(
        "indexes", "relink", image_directory, write_patch_images(tmp_path / "wrong", range(4, 8)), status=1
    )
    run_command("indexes", "relink", image_directory, new_directory)
    assert (
        rank_all_images(Index.open(new_directory)) == expected
        and Index.build(new_directory).report.extracted_count == 0
    )
    assert not Index.exists(image_directory)


@pytest.mark.parametrize(("answer", "added"), [("\n", 0), ("n\n", 4), ("", 4)])
def test_index_prompts_to_relink_on_terminal(run_command, small_index, tmp_path, monkeypatch, answer, added):
    monkeypatch.setattr(sys, "stdin", io.StringIO(answer))
    for stream in (sys.stdin, sys.stderr):
        monkeypatch.setattr(stream, "isatty", lambda: True)
    report = run_command(
        "index", small_index.folder.rename(tmp_path / "new"), "--method", "hsiao", "--json", "-q"
    )
    assert json.loads(report)["added"] == added and "[Y/n]" in run_command.stderr


def test_index_of_another_directory_is_rejected(run_command, small_index, image_directory, tmp_path):
    other_directory = write_patch_images(tmp_path / "other", range(4), size=(40, 40))
    for command in (
        ["search", "--image", "0.png"],
        ["search", "--image", "0.png", "--method", "tian"],
        ["index"],
    ):
        run_command(command[0], other_directory, "--index", small_index.path, *command[1:], status=1)
        assert f"belongs to {image_directory}" in run_command.stderr
    (shutil.copytree(image_directory, partial_copy := tmp_path / "partly") / "0.png").unlink()
    with pytest.raises(InputError, match="belongs to"):
        Index.build(partial_copy, small_index.path)
    assert small_index.is_current
    shutil.rmtree(image_directory)
    assert Index.build(partial_copy, small_index.path).report.extracted_count == 0


def test_released_index_identifies_its_directory_by_content(run_command, image_directory, tmp_path):
    zipfile.ZipFile(Path(__file__).parents[1] / "releases/ee88b49.zip").extractall(
        release_directory := tmp_path / "old"
    )
    with pytest.raises(InputError, match="another directory"):
        Index.open(write_patch_images(image_directory, range(20, 24)), release_directory / "index")
    run_command("indexes", "relink", release_directory / "index", image_directory, "--force")
    assert Index.open(image_directory, release_directory / "index").folder == image_directory
