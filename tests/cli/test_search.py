"""`cbirfw search`: queries, filters, marks and saved searches."""

import csv
import io
import json
import shutil
import sys
from dataclasses import asdict
from datetime import datetime

import numpy as np
import pytest
from PIL import Image

from cbirfw import Index, SearchState
from cbirfw.cli import main
from tests.scenes import get_paths, write_patch_images

QUERY = "bus/bus-01.jpg"


def to_json_records(index, hits):
    records = [asdict(hit) | index.info(hit)._asdict() for hit in hits]
    return json.loads(json.dumps(records, default=datetime.isoformat))


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("", {}),
        ("--box 0.1,0.2,0.6,0.9 --match same", {"box": (0.1, 0.2, 0.6, 0.9), "match": "same"}),
        ("--method hsiao --region center", {"method": "hsiao", "region": "center"}),
        ("--method hsiao --weights 0,1,0.5,1", {"method": "hsiao", "weights": (0, 1, 0.5, 1)}),
        ("--weights colour=0,top=2", {"weights": {"colour": 0, "top": 2}}),
        ("--within tree --within bus", {"within": ["tree", "bus"]}),
    ],
)
def test_search_results_match_python_api(run_command, index, flags, options):
    marks = ["--relevant", index.folder / "bus/bus-02.jpg", "--irrelevant", "tree/tree-01.jpg"]
    marks += ["--graded", "bus/bus-03.jpg", "0.5", "--unmarked"]
    stdout = run_command(
        "search", index.folder, "--image", index.folder / QUERY, "-k", 7, "--json", *marks, *flags.split()
    )
    search = index.search(QUERY, **options)
    search.mark({"bus/bus-02.jpg": 1, "bus/bus-03.jpg": 0.5}, "tree/tree-01.jpg")
    assert json.loads(stdout) == to_json_records(index, search.top(7, unmarked=True))


def test_mask_search_saves_resumes_and_writes_contact_sheet(run_command, index, tmp_path):
    Image.fromarray(np.eye(30, dtype=bool)).save(mask := tmp_path / "mask.png")
    query = ["--image", QUERY, "--mask", mask, "--method", "tian", "--relevant", "bus/bus-02.jpg"]
    outputs = ["--save", tmp_path / "search.json", "--sheet", tmp_path / "sheet.png"]
    expected = run_command("search", index.folder, *query, *outputs, "--csv")
    assert len(list(csv.DictReader(io.StringIO(expected)))) == 20
    assert run_command("search", index.folder, "--resume", tmp_path / "search.json", "--csv") == expected
    with Image.open(tmp_path / "sheet.png") as sheet:
        assert len(sheet.getcolors(10**6)) > 10_000


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "needs an image or a text"),
        ("--image nowhere.jpg", "No such file"),
        (f"--image {QUERY} --box 1,2,x", "comma-separated numbers"),
        (f"--image {QUERY} --box 0,0,2,2", "out of range"),
        (f"--image {QUERY} --weights colour=-1", "not negative"),
        (f"--image {QUERY} --relevant nowhere.jpg", "not in the index"),
        (f"--image {QUERY} --graded {QUERY} high", "a file and a number"),
        (f"--image {QUERY} --sheet sheet.gif", ".png, .jpg or .pdf"),
        (f"--image {QUERY} --plugin nowhere.py", "not a Python file"),
        (f"--image {QUERY} --save /", "cannot write /"),
        (f"--image {QUERY} --index=", "name of the index is empty"),
        (f"--image {QUERY} --index /{'x' * 300}", "too long"),
        (f"--image {QUERY} --box 0,0,9000,20 --pixels", "outside the image of"),
        (f"--image {QUERY} --taken june", "not a date"),
        (f"--image {QUERY} --json --paths", "mutually exclusive"),
        (f"--image {QUERY} --labels /x.csv", "marked as relevant"),
        ("--image - --text -", "only one --image or --text"),
        ("--resume nowhere.json", "cannot read the saved search"),
    ],
)
def test_invalid_search_argument_prints_one_line_error(index, capsys, flags, message):
    with pytest.raises(SystemExit) as exit_info:
        sys.exit(main(["search", str(index.folder), *flags.split()]))
    out, err = capsys.readouterr()
    assert exit_info.value.code and not out
    assert message in err and err.count("\n") == 1


@pytest.mark.parametrize("count_flags", [[], ["-k", 7], ["-k", 33], ["--unmarked"]])
def test_refine_hides_exactly_the_printed_results(run_search, index, tmp_path, count_flags):
    flags = [*count_flags, "--save", file := tmp_path / "saved.json"]
    printed = run_search(index.folder, "--image", QUERY, *flags)
    for _ in range(2):
        hits = run_search(index.folder, "--resume", file, "--refine", "--relevant", printed[-1], *flags)
        assert get_paths(SearchState.load(file).seen) == printed and not set(hits) & set(printed)
        printed += hits


@pytest.mark.parametrize("flags", [["--within", "tree"], ["--method", "hsiao"]])
def test_refine_with_another_filter_or_method_hides_the_printed_page(run_search, index, tmp_path, flags):
    printed = run_search(index.folder, "--image", QUERY, "--save", file := tmp_path / "saved.json")
    run_search(index.folder, "--resume", file, "--refine", *flags, "--save", file)
    assert get_paths(SearchState.load(file).seen) == printed


def test_undo_of_refine_prints_the_earlier_page(run_search, index, tmp_path):
    first = run_search(index.folder, "--image", QUERY, "--save", file := tmp_path / "saved.json")
    second = run_search(index.folder, "--resume", file, "--refine", "--save", file)
    assert run_search(index.folder, "--resume", file, "--undo") == first
    assert run_search(index.folder, "--resume", file, "--undo", "--refine") == second


def test_resume_after_an_update_prints_new_images_and_refine_does_not_hide_them(
    run_search, image_directory, tmp_path
):
    Index.build(write_patch_images(image_directory, range(30)), method="hsiao")
    printed = run_search(image_directory, "--image", "0.png", "--save", file := tmp_path / "saved.json")
    shutil.copy(image_directory / "0.png", image_directory / "new.png")
    index = Index.build(image_directory)
    assert run_search(image_directory, "--resume", file)[:2] == ["0.png", "new.png"]
    assert set(run_search(image_directory, "--resume", file, "--refine")) == set(index.paths) - set(printed)


@pytest.mark.parametrize("flags", [[], ["--unmarked"], ["--within", "bus"]])
def test_labels_with_matches_writes_the_printed_matches(run_search, index, tmp_path, flags):
    marks = ["--relevant", "bus/bus-02.jpg", "bus/bus-03.jpg", "--irrelevant", "tree/tree-01.jpg"]
    file = tmp_path / "buses.csv"
    matches = run_search(index.folder, "--image", QUERY, *marks, "--matches", "--labels", file, *flags)
    _, *rows = csv.reader(file.read_text().splitlines())
    assert set(matches) - {QUERY, *marks}
    assert rows == [[str(index.folder / path), "buses"] for path in matches]


def test_search_prints_and_filters_by_metadata(run_command, dated_directory, tmp_path):
    search_arguments = ["search", dated_directory, "--image", "trip/june.jpg"]
    lines = run_command(
        *search_arguments, "--taken", "2019-06..2019-08", "--save", tmp_path / "s.json"
    ).splitlines()
    assert " ".join(lines[0].split()) == "1 0 2019-06-01 Canon EOS 40D 32x48 1 kB trip/june.jpg"
    assert len(lines) == 2 and run_command.stderr == "cbirfw: 1 image has no date, and is left out\n"
    resume_arguments = ["search", dated_directory, "--resume", tmp_path / "s.json"]
    (hit,) = json.loads(run_command(*resume_arguments, "--camera", "iphone", "--added", "2020..", "--json"))
    assert (hit["taken"], hit["camera"], hit["width"]) == ("2019-08-31T23:59:59", "Apple iPhone 4S", 48)
    (row,) = csv.DictReader(io.StringIO(run_command(*resume_arguments, "--taken", "2019-09", "--csv", "-q")))
    assert (row["path"], row["taken"], run_command.stderr) == ("september.jpg", "2019-09-01 00:00:00", "")
    assert (
        run_command(*search_arguments, "--camera", "leica") == "" and "no image passes" in run_command.stderr
    )


def test_relevant_accepts_multiple_files_before_directory_argument(run_command, index):
    query, files = ["--image", QUERY, "--json"], ["bus/bus-02.jpg", "bus/bus-03.jpg"]
    expected = run_command("search", index.folder, *query, "--relevant", files[0], "--relevant", files[1])
    assert run_command("search", index.folder, *query, "--relevant", *files) == expected
    assert run_command("search", *query, "--relevant", *files, index.folder) == expected


def test_pixels_flag_converts_input_and_output_boxes(run_command, index):
    width, height = index.info(QUERY)[2:4]
    search_arguments, pixel_box = (
        ["search", index.folder, "--image", QUERY, "--json"],
        f"0,0,{width / 2},{height / 4}",
    )
    mark_arguments = ["--relevant-box", "bus/bus-01.jpg"]
    fractions = json.loads(
        run_command(*search_arguments, "--box", "0,0,0.5,0.25", *mark_arguments, "0,0,0.5,0.25")
    )
    pixels = json.loads(
        run_command(*search_arguments, "--pixels", "--box", pixel_box, *mark_arguments, pixel_box)
    )
    for hit in fractions:
        hit["box"] = [
            round(fraction * side)
            for fraction, side in zip(hit["box"], [hit["width"], hit["height"]] * 2, strict=True)
        ]
    assert pixels == fractions


def test_search_omits_deleted_file_with_warning(run_command, dated_directory):
    (dated_directory / "trip/june.jpg").unlink()
    assert (
        len(run_command("search", dated_directory, "--image", "trip/june.jpg", "-k", 3, "--paths").split())
        == 3
    )
    assert run_command.stderr == "cbirfw: 'trip/june.jpg' has been removed since the index was last updated\n"
