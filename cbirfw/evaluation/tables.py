"""The tables and notes of a report, and their plain-text, Markdown and LaTeX forms."""

import math
import re
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from cbirfw.core.output import escape_unprintable
from cbirfw.evaluation.results import (
    ExperimentResults,
    MetricEstimate,
    format_data_note,
    format_protocol_notes,
    format_versions_note,
    select_measures,
)
from cbirfw.evaluation.simulation import IOU_THRESHOLD

SIGNIFICANCE_LEVEL = 0.05
_MAX_TEXT_INTERVAL_COLUMNS = 4
_LATEX_ESCAPES = str.maketrans(
    {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "|": r"\textbar{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "[": "{[}",
        "]": "{]}",
        "*": "{*}",
        **{character: "\\" + character for character in "&%$#_{}"},
    }
)


class NumberCell(NamedTuple):
    """A table cell with a formatted mean and, optionally, its significance marker and interval."""

    text: str
    is_best: bool
    """Whether this is the column's maximum after rounding."""
    significance_marker: str = ""
    interval: str = ""

    def __str__(self) -> str:
        return f"{self.text}{self.significance_marker} {self.interval}".rstrip()


type Table = Sequence[Sequence[str | NumberCell]]
"""Rows of cells. The first row is the header."""


def build_estimate_table(estimates: Sequence[MetricEstimate], measures: Sequence[str]) -> Table:
    """Return a table with a row for each class and system, and a column for each of `measures`."""
    has_class_column = estimates[0].label is not None
    table: list[list[str | NumberCell]] = [[*["class"] * has_class_column, "method", *measures]]
    for label, group in groupby(estimates, lambda estimate: estimate.label):
        estimates_by_key = {(estimate.method, estimate.measure): estimate for estimate in group}
        methods = list(dict.fromkeys(method for method, _ in estimates_by_key))
        columns = [
            _build_estimate_cells([estimates_by_key[method, measure] for method in methods])
            for measure in measures
        ]
        table += [[*[str(label)] * has_class_column, *row] for row in zip(methods, *columns, strict=True)]
    return table


def build_round_table(experiment: ExperimentResults, score_name: str, title: str) -> Table:
    """Return a table of the mean of `score_name`, with a row per system and a column per feedback round."""
    means = [result.scores[score_name].mean(axis=0) for result in experiment.results.values()]
    columns = [_build_number_cells(column, digits=1) for column in zip(*means, strict=True)]
    header = [title, *(f"round {round_index}" for round_index in range(len(columns)))]
    return [header, *zip(experiment.results, *columns, strict=True)]


def build_result_tables(
    experiment: ExperimentResults, per_class: bool, measures: Sequence[str] | None = None
) -> list[Table]:
    """Return the overall table, the feedback tables unless `measures` is given, and the per-class table."""
    columns = select_measures(experiment.protocol, measures or experiment.columns)
    tables = [build_estimate_table(experiment.overall_estimates, columns)]
    if experiment.protocol.user and not measures:
        tables.append(build_round_table(experiment, "found by round", "found so far"))
        tables.append(
            build_round_table(experiment, "hits by round", f"hits in the top {experiment.protocol.k}")
        )
    return [*tables, build_estimate_table(experiment.per_class_estimates, columns)] if per_class else tables


def format_notes(experiment: ExperimentResults) -> list[str]:
    """Return the lines below the tables, which describe the data, the protocol and the statistics."""
    provenance = experiment.provenance
    lines = [
        format_data_note(provenance),
        *format_protocol_notes(provenance),
        "In brackets: the 95 % bootstrap interval.",
    ]
    if len(experiment.results) > 1:
        correction = ", with Holm's correction in each column" if len(experiment.results) > 2 else ""
        lines[-1] += (
            f" *: p < {SIGNIFICANCE_LEVEL} in a paired t-test against {experiment.baseline}{correction}."
        )
    if experiment.protocol.has_ground_truth_boxes:
        lines.append(
            f"on-object: of the relevant hits, the share whose box has an IoU of {IOU_THRESHOLD} or more."
        )
    if experiment.protocol.user:
        lines.append(f"Simulated user: {experiment.protocol.user}.")
    for name, method in provenance["methods"].items():
        lines += [
            f"In {name}, {part} was fitted on {training_data}."
            for part, training_data in method["fitted_on"].items()
        ]
    return [*lines, format_versions_note(provenance)]


def split_columns(table: Table, max_columns: int) -> list[Table]:
    """Split `table` into tables of at most `max_columns` numeric columns, repeating the name columns."""
    name_count = sum(not isinstance(cell, NumberCell) for cell in table[1])
    blocks = np.array_split(
        range(name_count, len(table[0])), math.ceil((len(table[0]) - name_count) / max_columns)
    )
    return [[[*row[:name_count], *row[block[0] : block[-1] + 1]] for row in table] for block in blocks]


def format_text_table(table: Table) -> str:
    has_intervals = any(isinstance(cell, NumberCell) and cell.interval for cell in table[1])
    blocks = []
    for block in split_columns(table, _MAX_TEXT_INTERVAL_COLUMNS) if has_intervals else [table]:
        rows = [[escape_unprintable(str(cell)) for cell in row] for row in block]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        blocks.append("\n".join("  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in rows))
    return "\n\n".join(blocks)


def escape_markdown(text: str) -> str:
    return re.sub(r"[\\`*_<>|&$~]|\](?=\()|:(?=[/a-z])", r"\\\g<0>", escape_unprintable(text))


def format_markdown_table(table: Table) -> str:
    header, *rows = [[escape_markdown(str(cell)) for cell in row] for row in table]
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def _build_number_cells(means: Sequence[float | None], digits: int) -> list[NumberCell]:
    best = max((round(mean, digits) for mean in means if mean is not None), default=None)
    return [
        NumberCell("-", False)
        if mean is None
        else NumberCell(f"{mean:.{digits}f}", len(means) > 1 and round(mean, digits) == best)
        for mean in means
    ]


def _build_estimate_cells(estimates: Sequence[MetricEstimate]) -> list[NumberCell]:
    cells = _build_number_cells([estimate.mean for estimate in estimates], digits=3)
    for index, estimate in enumerate(estimates):
        is_significant = estimate.p_holm is not None and estimate.p_holm < SIGNIFICANCE_LEVEL
        interval = f"[{estimate.low:.3f}, {estimate.high:.3f}]" if estimate.queries else ""
        cells[index] = cells[index]._replace(significance_marker="*" * is_significant, interval=interval)
    return cells


def format_latex_tables(tables: Sequence[Table], notes: Sequence[str]) -> str:
    """Return `tables` as `tabular` environments, followed by `notes`. No LaTeX package is required."""
    legend = "\n".join(map(_escape_latex, notes))
    return "\n\\par\\medskip\n".join([*map(_format_tabular, tables), f"{{\\footnotesize {legend}\\par}}\n"])


def _escape_latex(text: str) -> str:
    return escape_unprintable(text).translate(_LATEX_ESCAPES)


def _format_tabular(table: Table) -> str:
    """Return a `tabular` environment. Intervals get their own row, so that the table fits a page."""
    header, *rows = table
    lines = []
    for row in rows:
        lines.append(_format_latex_row(list(map(_format_latex_cell, row))))
        if any(intervals := [cell.interval if isinstance(cell, NumberCell) else "" for cell in row]):
            lines[-1] += "[-0.7ex]"
            lines.append(
                _format_latex_row([text and rf"{{\tiny {_escape_latex(text)}}}" for text in intervals])
            )
    alignment = "".join("c" if isinstance(cell, NumberCell) else "l" for cell in rows[0])
    opening_lines = [
        rf"\begin{{tabular}}{{{alignment}}}",
        r"\hline",
        _format_latex_row([_escape_latex(str(cell)) for cell in header]),
    ]
    return "\n".join([*opening_lines, r"\hline", *lines, r"\hline", r"\end{tabular}"])


def _format_latex_row(cells: Sequence[str]) -> str:
    return " & ".join(cells) + r" \\"


def _format_latex_cell(cell: str | NumberCell) -> str:
    if isinstance(cell, str):
        return _escape_latex(cell)
    digits = rf"\textbf{{{cell.text}}}" if cell.is_best else cell.text
    return digits + (r"\rlap{*}" if cell.significance_marker else "")
