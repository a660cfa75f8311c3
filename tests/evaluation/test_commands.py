import json

import pytest

from cbirfw.cli import main
from tests.scenes import write_patch_images


@pytest.fixture
def run_cli(capsys):
    def run_main(*arguments):
        return main(list(map(str, arguments))), *capsys.readouterr()

    return run_main


def test_evaluate_command_prints_and_saves_report(run_cli, demo_directory, report, tmp_path):
    files = [tmp_path / name for name in ("r.csv", "r.trec")]
    exit_code, stdout, _ = run_cli(
        "evaluate", demo_directory, "--method", "hsiao", "tian", "-k", 10, "--depth", 3, "--out", *files
    )
    assert (exit_code, stdout) == (0, f"{report}\n")
    assert {file.name for file in tmp_path.iterdir()} == {"r.csv", "r.trec", "r-2.trec", "r.qrels"}
    assert len(files[1].read_text().splitlines()) == 120 * 3


def test_evaluate_command_records_options_in_json(run_cli, demo_directory):
    options = "--method tian --match any --box-area 0 1 --queries 3 --seed 5 --count-query --json"
    user_options = "--rounds 1 --page-size 4 --graded --positives-only --wrong 0.5"
    record = json.loads(
        run_cli("evaluate", demo_directory / "boxes.csv", *options.split(), *user_options.split())[1]
    )
    assert (record["seed"], record["count_query"], record["data"]["queries"]) == (5, True, 3)
    assert record["baseline"] == "tian (match=any)"
    assert record["user"] == {
        "rounds": 1,
        "page_size": 4,
        "graded": True,
        "positives_only": True,
        "wrong": 0.5,
    }


def test_evaluate_command_prints_rounds_with_feedback_flag(run_cli, demo_directory):
    _, stdout, _ = run_cli("evaluate", demo_directory, "--method", "hsiao", "--queries", 3, "--feedback")
    assert stdout.split()[:2] == ["method", "found/seen"]
    assert "hits in the top 20  round 0  round 1  round 2  round 3  round 4" in stdout


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--method hsaio", "did you mean"),
        ("--method hsiao --out report.xls", "suffix of 'report.xls' must be one of"),
        ("--method hsiao --wrong 2", "wrong"),
        ("--method hsiao -k 0", "at least 1"),
        ("--method hsiao --split test", "split does not apply to a directory of classes"),
    ],
)
def test_evaluate_command_reports_invalid_option_in_one_line(run_cli, demo_directory, options, message):
    exit_code, stdout, stderr = run_cli("evaluate", demo_directory, *options.split())
    assert (exit_code, stdout, stderr.count("\n")) == (1, "", 1)
    assert message in stderr


def test_papers_command_prints_every_experiment(run_cli, demo_directory):
    exit_code, stdout, _ = run_cli("papers", demo_directory, demo_directory / "boxes.csv", "--queries", 3)
    assert exit_code == 0
    assert [line[4:] for line in stdout.splitlines() if line.startswith("### ")] == [
        "Default against oracle weights",
        "Global against ROI",
        "Y against YUV",
        "Global, layout and unified",
        "Global, layout and unified, by class",
        "Grids from 2x2 to 5x5",
        "Global, layout and user ROI",
    ]
    rows = [line[2:].split(" | ") for line in stdout.splitlines() if "% |" in line]
    efficacy = {name: float(mean.rstrip("%")) for name, mean, *_ in rows}
    assert efficacy["oracle weights"] >= efficacy["default"] == efficacy["global"] == efficacy["Y"]
    assert efficacy["ROI anywhere, oracle region and weights"] == max(efficacy.values())


def test_papers_command_rejects_data_set_without_boxes(run_cli, demo_directory):
    exit_code, _, stderr = run_cli("papers", demo_directory, demo_directory)
    assert exit_code == 1
    assert "has no boxes" in stderr


def test_evaluate_command_applies_csv_options(run_cli, write_csv, image_directory):
    file = write_csv(
        "pic;kind;junk;split\n0.png;é;?;a\n1.png;é;?;a\n2.png;b;?;a\n9.png;b;;a\n3.png;b;;z".encode("utf-16")
    )
    options = "--column image=pic class=kind junk= --encoding utf-16 --split a --skip-bad-rows -k 1,2"
    distractor_directory = write_patch_images(image_directory.parent / "extra", [7, 8])
    _, stdout, _ = run_cli(
        "evaluate",
        file,
        "--method",
        "hsiao",
        *options.split(),
        "--distractors",
        distractor_directory,
        "--measures",
        "P@2",
        "R@1",
    )
    assert stdout.split()[:3] == ["method", "P@2", "R@1"]
    assert (
        "Database: 5 images, 2 unlabelled, 0 junk.\nTruth: CSV, split a, binary. Columns ignored: junk."
        in stdout
    )


def test_evaluate_command_prints_one_line_per_invalid_row(run_cli, write_csv):
    exit_code, _, stderr = run_cli(
        "evaluate", write_csv("image,class\n0.png,a\n" + "".join(f"{n}.png,a\n" for n in range(10, 40)))
    )
    assert (exit_code, stderr.count("there is no"), stderr.count("\n")) == (1, 30, 31)


@pytest.mark.parametrize("name", ["truth.csv", "link.csv", "boxes.csv", "method.json"])
def test_evaluate_command_does_not_overwrite_input_files(run_cli, write_csv, name):
    file, method = (
        write_csv("image,class\n0.png,a\n1.png,a\n2.png,b", "truth.csv"),
        write_csv('{"method": "hsiao"}', "method.json"),
    )
    write_csv("image,class", "boxes.csv")
    file.with_name("link.csv").hardlink_to(file)
    original_content = (target := file.with_name(name)).read_bytes()
    exit_code, stdout, stderr = run_cli("evaluate", file, "--method", method, "--out", target)
    assert (exit_code, stdout, target.read_bytes()) == (1, "", original_content)
    assert "must not replace" in stderr
