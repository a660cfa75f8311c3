import csv
import io
import zipfile

import numpy as np
import pytest

from cbirfw import Hit, Index, InputError
from cbirfw.exports import (
    MAX_SHEET_IMAGES,
    format_hit_label,
    format_hits_csv,
    format_marks_csv,
    render_contact_sheet,
    write_originals,
)
from cbirfw.search import Mark
from tests.scenes import write_patch_images


@pytest.fixture
def small_index(image_directory):
    write_patch_images(image_directory / "sub", [3])
    return Index.build(write_patch_images(image_directory, range(3)), method="hsiao")


def parse_csv(text):
    return list(csv.reader(io.StringIO(text)))


def read_archive(index, names):
    write_originals(index, [Hit(name) for name in names], file := io.BytesIO())
    with zipfile.ZipFile(file) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def test_hits_csv_has_header_and_quotes_paths():
    assert parse_csv(format_hits_csv([Hit('a, "b".tif', 0.5, (0, 0.25, 1, 1), page=2)])) == [
        ["rank", "path", "page", "distance", "x0", "y0", "x1", "y1"],
        ["1", 'a, "b".tif', "2", "0.5", "0", "0.25", "1", "1"],
    ]


@pytest.mark.parametrize("name", ["=1+1.jpg", "+a.jpg", "-a.jpg", "@a.jpg", " =a.jpg"])
def test_csv_escapes_formula_prefixes(name):
    assert parse_csv(format_hits_csv([Hit(name)]))[1][1] == f"'{name}"
    assert parse_csv(format_marks_csv([Mark(path=name, grade=-1)]))[1] == [f"'{name}", "1", "-1.0"]


def test_hit_label_escapes_unprintable_characters():
    assert format_hit_label(Hit("a\n\udcff.tif", page=2)) == r"a\n\xff.tif (page 2)"


def test_archive_contains_each_file_once(small_index):
    expected = {name: (small_index.folder / name).read_bytes() for name in ("0.png", "sub/3.png")}
    assert read_archive(small_index, ["0.png", "sub/3.png", "0.png"]) == expected


def test_archive_lists_deleted_files_as_missing(small_index):
    (small_index.folder / "1.png").unlink()
    files = read_archive(small_index, ["0.png", "1.png"])
    assert list(files) == ["0.png", "MISSING.txt"]
    assert files["MISSING.txt"].startswith(b"1.png: ")


def test_archive_excludes_unindexed_files(small_index):
    for file in (outside := small_index.folder.parent / "private.txt", small_index.folder / "notes.txt"):
        file.write_text("private")
    files = read_archive(small_index, ["../private.txt", str(outside), "notes.txt"])
    assert list(files) == ["MISSING.txt"]
    assert files["MISSING.txt"].count(b"not in the index") == 3


def test_contact_sheet_outlines_hit_box(small_index):
    def count_outline_pixels(hit):
        return (np.asarray(render_contact_sheet(small_index, [hit])) == (255, 212, 0)).all(axis=-1).sum()

    assert count_outline_pixels(Hit("0.png")) == 0 < count_outline_pixels(Hit("0.png", box=(0, 0, 0.5, 0.5)))


def test_contact_sheet_has_cell_for_missing_file(small_index):
    (small_index.folder / "1.png").unlink()
    hits = [Hit("0.png"), Hit("1.png"), Hit("gone/" * 100)]
    one_row, two_rows = (render_contact_sheet(small_index, hits[:count], columns=2) for count in (2, 3))
    assert two_rows.width == one_row.width
    assert two_rows.height > 1.9 * one_row.height


def test_contact_sheet_rejects_too_many_hits(small_index):
    with pytest.raises(InputError, match="limited"):
        render_contact_sheet(small_index, [Hit("0.png")] * (MAX_SHEET_IMAGES + 1))
