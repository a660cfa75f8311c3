"""Every output says which files are redundant, and why the others should be kept."""

import csv
import json
import shutil

import pytest
from PIL import Image, ImageOps

from cbirfw import Index
from cbirfw.cli import main
from tests.copies import make_photo


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("outputs")
    make_photo(0).save(directory / "a.jpg", quality=92)
    shutil.copy(directory / "a.jpg", directory / "b b.jpg")
    Image.open(directory / "a.jpg").resize((300, 225)).save(directory / "=small.jpg")
    ImageOps.grayscale(make_photo(0)).save(directory / "grey.jpg")
    Index.build(directory, method="detail")
    return directory


@pytest.fixture
def run_command(directory, capsys):
    def run(*options):
        before = {file: file.read_bytes() for file in directory.iterdir()}
        assert main(["duplicates", str(directory), *options]) == 0
        assert before == {file: file.read_bytes() for file in directory.iterdir()}
        return capsys.readouterr()

    return run


def test_text_lists_identical_files_first_and_counts_only_redundant_files(run_command):
    output = run_command()
    identical, complete = (block.splitlines() for block in output.out.split("\n\n"))
    assert identical == complete[:2]
    assert [line.split("  ")[-1] for line in complete] == [
        "(best)",
        "redundant",
        "redundant",
        "keep: its pixels differ",
    ]
    assert "redundant files: 2" in output.err.splitlines()[-1]


def test_identical_groups_are_printed_before_pictures_are_compared(directory, capsys, monkeypatch):
    printed = []
    monkeypatch.setattr(
        "cbirfw.duplicates.groups.find_duplicate_groups",
        lambda *_: printed.append(capsys.readouterr().out) or [],
    )
    main(["duplicates", str(directory)])
    assert "b b.jpg  (identical)  redundant" in printed[0]


def test_json_and_csv_have_status_fields(run_command):
    (members,) = json.loads(run_command("--json").out)
    assert [
        (row["path"], row["is_redundant"], row["keep_reason"], row["replacement"]) for row in members
    ] == [
        ("a.jpg", False, "best of its group", None),
        ("b b.jpg", True, None, "a.jpg"),
        ("=small.jpg", True, None, "a.jpg"),
        ("grey.jpg", False, "its pixels differ", None),
    ]
    rows = list(csv.DictReader(run_command("--csv").out.splitlines()))
    assert [(row["group"], row["path"], row["is_redundant"], row["keep_reason"]) for row in rows[2:]] == [
        ("1", "'=small.jpg", "True", ""),
        ("1", "grey.jpg", "False", "its pixels differ"),
    ]


def test_redundant_prints_only_usable_paths(run_command, directory, monkeypatch):
    assert run_command("--redundant", "-0").out == f"{directory / 'b b.jpg'}\0{directory / '=small.jpg'}\0"
    monkeypatch.chdir(directory)
    assert run_command("--redundant", "--identical").out == "b b.jpg\n"


def test_contact_sheet_labels_each_status(run_command, tmp_path, monkeypatch):
    lines = []
    monkeypatch.setattr("cbirfw.exports.draw_caption", lambda draw, position, text, *_: lines.append(text))
    run_command("--sheet", str(tmp_path / "sheet.png"))
    assert lines[3::4] == ["keep: best of its group", "redundant", "redundant", "keep: its pixels differ"]
    assert Image.open(tmp_path / "sheet.png").height > 200


def test_notebook_shows_each_status(directory):
    html = Index.open(directory).duplicates()._repr_html_()
    assert html.count(">redundant<") == 2 and ">keep: its pixels differ<" in html


def test_invalid_options_are_refused(directory):
    assert main(["duplicates", str(directory), "-0"]) == 1
    assert main(["duplicates", str(directory), "--sheet", str(directory / "sheet.png")]) == 1
