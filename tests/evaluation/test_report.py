import csv
import io
import json
import os
import re
from dataclasses import replace
from html.parser import HTMLParser
from urllib.parse import unquote_to_bytes

import numpy as np
import pytest

from cbirfw import InputError, Method, System, User, evaluate
from cbirfw.evaluation.results import SystemResult
from cbirfw.evaluation.tables import build_estimate_table, format_text_table
from tests.scenes import write_patch_images

SPECIAL_NAMES = [
    "<img src=x onerror=alert(1)>",
    "=1+1",
    'a|b "c" [d](e)',
    "50% & $x_{1} \\end",
    "new\nline\x1b[2J",
    "_a\u202eb$\\frac$",
]


class ParsedHtml(HTMLParser):
    def __init__(self, markup):
        super().__init__()
        self.elements, self.text = [], []
        self.feed(markup)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text.append(data)

    def find_all(self, expected_tag):
        return [attributes for tag, attributes in self.elements if tag == expected_tag]


def test_report_prints_as_text_table(report):
    header, hsiao, tian = str(report).splitlines()[:3]
    assert header.split() == ["method", "P@10", "R@10", "efficacy@10"]
    assert str(report).splitlines()[4].split() == ["method", "nDCG@10", "mAP", "MRR"]
    assert hsiao.split()[:2] == ["hsiao", f"{report['hsiao']['P@10']:.3f}"]
    assert tian.startswith("tian ")
    assert "demo: 120 images, 10 classes, 120 queries, the query left out." in str(report)
    assert "snowman" in report.to_text(per_class=True)


def test_asterisk_marks_significant_difference_from_baseline(demo_directory):
    methods = {
        "tian": "tian",
        "repeated": "tian",
        "diagonal only": System("hsiao", weights={"dc": 0, "vertical": 0, "horizontal": 0}),
    }
    rows = str(
        evaluate(demo_directory, methods, k=10, measures=["P@10", "R@10", "nDCG@10", "mAP"])
    ).splitlines()[1:4]
    assert [row.count("*") for row in rows] == [0, 0, 4]


def test_to_csv_contains_every_estimate(report):
    rows = list(csv.DictReader(io.StringIO(report.to_csv())))
    assert len(rows) == 2 * 7 * 11
    assert all(float(row["low"]) <= float(row["mean"]) + 1e-9 <= float(row["high"]) + 2e-9 for row in rows)
    overall, *classes = (row for row in rows if (row["method"], row["measure"]) == ("tian", "mAP"))
    assert (overall["class"], classes[0]["class"]) == ("", "balloon")
    assert float(overall["mean"]) == pytest.approx(np.mean([float(row["mean"]) for row in classes]))


def test_to_json_provenance_reproduces_experiment(demo_directory, report):
    record = json.loads(report.to_json())
    assert record["versions"].keys() >= {"cbirfw", "python", "numpy"}
    assert Method.parse(record["methods"]["tian"]["text"]) == Method.parse("tian")
    methods = {name: method["text"] for name, method in record["methods"].items()}
    repeated = json.loads(evaluate(demo_directory, methods, k=record["k"], seed=record["seed"]).to_json())
    assert (repeated["figures"], repeated["data"]) == (record["figures"], record["data"])
    assert len(record["results"]["tian"]["curve"]) == len(record["recall_levels"])


def test_to_markdown_and_to_latex_contain_means(report):
    mean = f"{report['tian']['P@10']:.3f}"
    assert report.to_markdown().splitlines()[3].startswith(f"| tian | {mean} [")
    best, other = sorted(["hsiao", "tian"], key=lambda name: -report[name]["mAP"])
    latex = report.to_latex(measures=["mAP", "P@10"])
    assert "method & mAP & P@10 \\\\" in latex
    assert f"\n{best} & \\textbf{{{report[best]['mAP']:.3f}}}" in latex
    assert f"\n{other} & {report[other]['mAP']:.3f}" in latex
    assert "paired t-test" in latex.partition("\\footnotesize")[2]
    assert not re.search(r"(?<!\\)%", latex)


def test_significance_marker_uses_holm_corrected_p_value(report):
    offsets = np.linspace(-1, 1, 120)
    shifts = {"base": None, "a": 0.115, "b": 0, "c": 0}
    scores = {name: 0 * offsets if shift is None else offsets + shift for name, shift in shifts.items()}
    results = {n: SystemResult(n, dict.fromkeys(report.protocol.measures, s), 0) for n, s in scores.items()}
    synthetic_report = replace(report, results=results, baseline="base")
    estimate = next(estimate for estimate in synthetic_report.overall_estimates if estimate.method == "a")
    assert estimate.p < 0.05 < estimate.p_holm == pytest.approx(3 * estimate.p)
    assert "*" not in format_text_table(build_estimate_table(synthetic_report.overall_estimates, ["mAP"]))


def test_to_dataframe_contains_means_or_per_query_scores(report):
    means, rows = report.to_dataframe(), report.to_dataframe(per_query=True)
    assert means.loc["tian", "mAP"] == report["tian"]["mAP"]
    assert rows.groupby("method")["MRR"].mean().to_dict() == pytest.approx(means["MRR"].to_dict())
    assert rows.iloc[0][["query", "class"]].tolist() == ["balloon/balloon-01.jpg", "balloon"]


def test_plot_draws_mean_curves_and_save_writes_them(demo_directory, report, tmp_path):
    (_, line) = report.plot().axes[0].lines
    assert line.get_ydata() == pytest.approx(report["tian"].scores["curve"].mean(axis=0))
    with pytest.raises(InputError, match="with a user"):
        report.plot("rounds")
    feedback_report = evaluate(demo_directory, "hsiao", queries=3, user=User(rounds=1, page_size=5))
    (line,) = feedback_report.plot("rounds").axes[0].lines
    assert line.get_xydata()[-1] == pytest.approx([10, 10 * feedback_report["hsiao"]["found/seen"]])
    for suffix, signature in {"pdf": b"%PDF", "svg": b"<?xml", "png": b"\x89PNG"}.items():
        feedback_report.save(tmp_path / f"r.{suffix}")
        assert all(
            (tmp_path / f"{stem}.{suffix}").read_bytes().startswith(signature) for stem in ("r", "r-rounds")
        )


def test_to_html_is_self_contained(demo_directory):
    report = evaluate(demo_directory / "boxes.csv", ["hsiao", "tian"], queries=6, user=User(rounds=1))
    page = ParsedHtml(report.to_html())
    media_types = [image["src"].partition(";")[0] for image in page.find_all("img")]
    assert media_types == 2 * ["data:image/svg+xml"] + 2 * 5 * 8 * ["data:image/jpeg"]
    assert not page.find_all("script") + page.find_all("link") + page.find_all("a")
    assert len(page.find_all("i")) == 2 * 5  # each query's box
    worst_query = report.cases[report["hsiao"].scores["mAP"].argmin()]
    assert page.find_all("img")[2]["alt"] == report.index.paths[worst_query.row]


def test_save_selects_format_by_suffix(report, tmp_path):
    formats = {"csv": report.to_csv, "json": report.to_json, "MD": report.to_markdown, "tex": report.to_latex}
    for suffix, export in (formats | {"html": report.to_html}).items():
        report.save(file := tmp_path / f"report.{suffix}")
        assert file.read_bytes().decode("utf-8-sig") == export()


def test_save_rejects_invalid_suffix_or_directory(demo_directory, report, tmp_path):
    messages_by_file = {
        tmp_path / "r.xls": "one of .csv",
        demo_directory / "r.csv": "inside",
        tmp_path / "a/r.csv": "no directory",
    }
    for file, message in messages_by_file.items():
        with pytest.raises(InputError, match=message):
            report.save(file)


@pytest.fixture(scope="module")
def special_name_report(tmp_path_factory):
    image_directory = tmp_path_factory.mktemp("special-names") / "<script>"
    for number, name in enumerate([*SPECIAL_NAMES, os.fsdecode(b"\xff")]):
        write_patch_images(image_directory / name, [2 * number, 2 * number + 1])
    return evaluate(image_directory, dict.fromkeys(SPECIAL_NAMES, "hsiao"))


def test_to_html_escapes_special_names(special_name_report):
    page = ParsedHtml(special_name_report.to_html())
    assert not page.find_all("script")
    assert all(image.keys() <= {"src", "alt", "title", "style"} for image in page.find_all("img"))
    assert {*SPECIAL_NAMES[:4], "\\xff"} <= set(page.text)


def test_table_formats_escape_special_names(special_name_report):
    assert "\x1b" not in special_name_report.to_text(per_class=True)
    cells = {cell for row in csv.reader(io.StringIO(special_name_report.to_csv())) for cell in row}
    assert "'=1+1" in cells
    assert "=1+1" not in cells
    markdown, latex = (
        special_name_report.to_markdown(per_class=True),
        special_name_report.to_latex(per_class=True),
    )
    assert r"| \<img src=x onerror=alert(1)\> |" in markdown
    assert r'| a\|b "c" [d\](e) |' in markdown
    assert r"50\% \& \$x\_\{1\} \textbackslash{}end &" in latex
    assert "\u202e" not in latex
    assert r"\textbackslash{}u202e" in latex


def test_special_names_round_trip_through_json_and_trec(special_name_report, tmp_path):
    for name in "r.json", "r.trec", "r.html", "r.csv", "r.md", "r.tex", "r.png":
        special_name_report.save(tmp_path / name)
    assert list(json.loads((tmp_path / "r.json").read_bytes())["methods"]) == SPECIAL_NAMES
    lines = [line.split() for line in (tmp_path / "r.trec").read_text().splitlines()]
    assert {len(line) for line in lines} == {6}
    assert {os.fsdecode(unquote_to_bytes(line[2])) for line in lines} == set(special_name_report.index.paths)
