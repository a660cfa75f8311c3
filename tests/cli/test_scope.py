"""Resolution of a command's directory, file names and patterns."""

import json
import shutil

import pytest

from cbirfw import Index, SearchState
from tests.scenes import write_dated_images, write_patch_images


def test_marked_file_resolves_against_working_directory(run_command, image_directory, monkeypatch):
    monkeypatch.chdir(write_patch_images(write_patch_images(image_directory, [0, 1]) / "sub", [1]))
    run_command("index", image_directory)
    hits = json.loads(
        run_command(
            "search", image_directory, "--image", "1.png", "--relevant", "1.png", "--unmarked", "--json"
        )
    )
    assert {hit["path"] for hit in hits} == {"0.png", "1.png"}


@pytest.mark.parametrize(
    "flags", ["--image 1.png", "--relevant 1.png", "--irrelevant 1.png", "--graded 1.png 0.5"]
)
def test_ambiguous_file_name_is_an_error_that_names_both_files(
    run_command, image_directory, tmp_path, monkeypatch, flags
):
    Index.build(write_patch_images(image_directory, range(3)), method="hsiao")
    monkeypatch.chdir(tmp_path)
    shutil.copy(image_directory / "2.png", "1.png")
    run_command("search", image_directory, "--image", "0.png", *flags.split(), status=1)
    assert (
        str(tmp_path / "1.png") in run_command.stderr and str(image_directory / "1.png") in run_command.stderr
    )


def test_file_name_in_the_searched_subdirectory_is_not_ambiguous(
    run_search, image_directory, tmp_path, monkeypatch
):
    shutil.copy(write_patch_images(image_directory / "sub", [5, 6]) / "6.png", image_directory / "sub/1.png")
    Index.build(write_patch_images(image_directory, range(3)), method="hsiao")
    monkeypatch.chdir(image_directory / "sub")
    for directory, name in (".", "1.png"), ("..", "./1.png"):
        hits = run_search(directory, "--image", name, "--relevant", name, "--save", tmp_path / "saved.json")
        assert hits[0] == SearchState.load(tmp_path / "saved.json").marks[0].path == "sub/1.png"


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (".", ["1.png", "2.png", "deep/13.png"]),
        ("", ["1.png", "2.png", "deep/13.png"]),
        (".. --within .", ["1.png", "2.png", "deep/13.png"]),
        (". --within deep", ["deep/13.png"]),
        (". --within 1*", ["1.png", "deep/13.png"]),
    ],
)
def test_subdirectory_search_uses_parent_index(
    run_command, image_directory, monkeypatch, arguments, expected
):
    write_patch_images(
        write_patch_images(write_patch_images(image_directory, [0, 10]) / "a [1]", [1, 2]) / "deep", [13]
    )
    write_patch_images(image_directory / "deep", [4])
    run_command("index", image_directory, "--method", "hsiao")
    monkeypatch.chdir(image_directory / "a [1]")
    assert (
        sorted(run_command("search", *arguments.split(), "--image", "1.png", "--paths").split()) == expected
    )


def test_subdirectory_search_accepts_explicit_index_path(run_command, image_directory, tmp_path):
    run_command(
        "index", write_dated_images(image_directory), "--index", tmp_path / "index", "--method", "hsiao"
    )
    stdout = run_command(
        "search", image_directory / "trip", "--index", tmp_path / "index", "--image", "june.jpg", "--paths"
    )
    assert stdout.split() == [f"{image_directory}/trip/june.jpg", f"{image_directory}/trip/august.jpg"]
