"""Export formats of a report: TREC runs and qrels, matplotlib curves, and self-contained HTML."""

import html
import json
import os
import textwrap
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from io import BytesIO
from itertools import cycle
from typing import TYPE_CHECKING, Literal
from urllib.parse import quote

import numpy as np

from cbirfw.core.arrays import Array
from cbirfw.core.boxes import FULL_BOX
from cbirfw.core.output import (
    QUERY_COLOUR,
    RELEVANT_COLOUR,
    encode_data_url,
    escape_html,
    escape_unprintable,
    render_gallery_html,
    render_thumbnail_html,
    wrap_notebook_html,
)
from cbirfw.errors import InputError
from cbirfw.evaluation.cache import Exclusions
from cbirfw.evaluation.metrics import PADDING_ROW, RECALL_LEVELS
from cbirfw.evaluation.results import ExperimentResults
from cbirfw.evaluation.tables import NumberCell, Table, build_result_tables, format_notes
from cbirfw.images import ImageDocument, encode_jpeg, read_image_bytes

if TYPE_CHECKING:
    from matplotlib.figure import Figure

type CurveName = Literal["precision-recall", "rounds"]
"""The plots of a report: interpolated precision by recall, or relevant images found by feedback round."""

_GRADE_SCALES = (1, 10, 100, 1000)
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#777777")  # Okabe-Ito palette
_MARKERS = "os^Dv"  # These distinguish the lines in greyscale.
_FIGURE_WIDTH, _FIGURE_HEIGHT, _LEGEND_LINE_HEIGHT = 4.8, 3.2, 0.2  # inches
_LEGEND_CHARACTERS = 60
_METADATA_WITHOUT_DATE = {"pdf": {"CreationDate": None}, "svg": {"Date": None}}
_WORST_QUERY_COUNT, _HITS_PER_QUERY = 5, 7
_QUERY_THUMBNAIL_SIZE = 256
_STYLESHEET = """
:root { color-scheme: light dark; font: 15px/1.5 system-ui, sans-serif }
body { max-width: 72rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: break-word }
h2 { margin-top: 2.5rem } p { margin: .3rem 0 } pre { white-space: pre-wrap } small { opacity: .75 }
table { border-collapse: collapse; margin: 1.5rem 0; display: block; overflow-x: auto }
th, td { text-align: left; vertical-align: top; padding: .35rem 1.4rem .35rem 0 }
tr { border-bottom: 1px solid #8884 } th { white-space: nowrap } td { min-width: 4rem }
"""


def format_trec_run(experiment: ExperimentResults, name: str) -> str:
    """Return the TREC run of the system `name`, without junk.

    The scores decrease strictly with the rank, so that trec_eval and ir_measures do not reorder ties.
    """
    document_ids, rankings = _list_document_ids(experiment), experiment[name].scores["top"]
    return "".join(
        f"q{query_id} Q0 {document_ids[row]} {rank} {len(rows) + 1 - rank} {quote(os.fsencode(name), '')}\n"
        for query_id, rows in enumerate((rows[rows != PADDING_ROW].tolist() for rows in rankings), 1)
        for rank, row in enumerate(rows, 1)
    )


def format_trec_qrels(experiment: ExperimentResults) -> str:
    """Return TREC qrels. The format requires integers, so fractional grades are scaled by a power of ten."""
    document_ids, topics, lines = _list_document_ids(experiment), experiment.collection.qrels.topics, []
    values = np.array(list({grade for topic in topics.values() for grade in topic.grades.values()}))
    scale = next(
        (s for s in _GRADE_SCALES if np.allclose(values * s, np.rint(values * s))), _GRADE_SCALES[-1]
    )
    for query_index, query in enumerate(experiment.cases):
        grades = experiment.get_grades(query_index)
        for row in sorted({*topics[query.label].grades, *np.flatnonzero(grades > 0).tolist()}):
            if (grade := grades[row]) >= 0:
                integer_grade = max(round(grade * scale), int(grade > 0))
                lines.append(f"q{query_index + 1} 0 {document_ids[row]} {integer_grade}\n")
    return "".join(lines)


def _list_document_ids(experiment: ExperimentResults) -> list[str]:
    return [
        quote(os.fsencode(hit.path)) + f"#{hit.page}" * (hit.page > 1) for hit in experiment.index.images()
    ]


def list_curves(experiment: ExperimentResults) -> list[CurveName]:
    return ["precision-recall", "rounds"] if experiment.protocol.user else ["precision-recall"]


def plot_curve(experiment: ExperimentResults, curve: CurveName) -> Figure:
    """Return a figure with one line per system. It does not use pyplot's global state."""
    if curve not in list_curves(experiment):
        raise InputError(f"curve must be 'precision-recall' or, with a user, 'rounds', not {curve!r}")
    if curve == "rounds" and (user := experiment.protocol.user):
        seen_counts = np.arange(user.rounds + 2) * user.page_size
        figure = _plot_means(experiment, "found by round", seen_counts, partial(np.append, 0))
        figure.axes[0].set(xlabel="images seen", ylabel="relevant images found", ylim=(0, None))
    else:
        figure = _plot_means(experiment, "curve", RECALL_LEVELS, lambda precisions: precisions)
        figure.axes[0].set(xlabel="recall", ylabel="precision", ylim=(0, 1))
    return figure


def encode_figure(figure: Figure, format: str) -> bytes:
    """Return `figure` as PDF, SVG or PNG bytes. The output is deterministic."""
    import matplotlib

    # Embed TrueType fonts: publishers reject matplotlib's default Type 3 fonts.
    with matplotlib.rc_context({"pdf.fonttype": 42, "svg.hashsalt": "cbirfw"}):
        figure.savefig(file := BytesIO(), format=format, dpi=200, metadata=_METADATA_WITHOUT_DATE.get(format))
    return file.getvalue()


def _plot_means(
    experiment: ExperimentResults, score_name: str, x_values: Array, to_y_values: Callable[[Array], Array]
) -> Figure:
    """Plot `to_y_values` of each system's mean series `score_name` against `x_values`."""
    from matplotlib.figure import Figure

    names = [textwrap.fill(escape_unprintable(name), _LEGEND_CHARACTERS) for name in experiment.results]
    column_count = max(1, min(4, _LEGEND_CHARACTERS // (8 + max(map(len, names)))))
    legend_line_count = sum(1 + name.count("\n") for name in names) / column_count
    figure = Figure(
        (_FIGURE_WIDTH, _FIGURE_HEIGHT + _LEGEND_LINE_HEIGHT * legend_line_count), layout="constrained"
    )
    axes = figure.add_subplot(xlim=(0, x_values[-1]))
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    for result, colour, marker in zip(experiment.results.values(), cycle(_COLOURS), cycle(_MARKERS)):
        y_values = to_y_values(result.scores[score_name].mean(axis=0))
        axes.plot(x_values, y_values, color=colour, marker=marker, markersize=4, clip_on=False)
    legend = figure.legend(
        axes.lines, names, loc="outside lower center", ncols=column_count, frameon=False, fontsize="small"
    )
    for text in legend.get_texts():
        text.set_parse_math(False)  # A $ in a name must not start mathtext.
    return figure


def render_html_report(experiment: ExperimentResults) -> str:
    """Return an HTML page that needs no other file, script or server."""
    title = escape_html(f"Retrieval on {experiment.collection.dataset.name}")
    *tables, per_class_table = map(_render_table, build_result_tables(experiment, per_class=True))
    lines = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width">',
        f"<title>{title}</title><style>{_STYLESHEET}</style>",
        f"<h1>{title}</h1>",
        *tables,
        _render_notes(experiment),
        f"<h2>Curves</h2>{_render_curves(experiment)}",
        "<h2>Worst queries</h2>",
        "<p><small>The query is framed in blue, and relevant results in green.</small></p>",
        *(line for name in experiment.results for line in _render_worst_queries(experiment, name)),
        f"<h2>By class</h2>{per_class_table}",
        f"<h2>Record</h2><pre>{html.escape(json.dumps(experiment.provenance, indent=2))}</pre></html>",
    ]
    return "\n".join(lines)


def render_notebook_report(experiment: ExperimentResults) -> str:
    tables = map(_render_table, build_result_tables(experiment, per_class=False))
    return wrap_notebook_html([*tables, _render_notes(experiment), _render_curves(experiment)])


def _render_table(table: Table) -> str:
    def render_cell(value: str | NumberCell) -> str:
        if not isinstance(value, NumberCell):
            return f"<td>{escape_html(value)}</td>"
        digits = f"<b>{value.text}</b>" if value.is_best else value.text
        interval = value.interval and f"<br><small>{value.interval}</small>"
        return f'<td style="white-space:nowrap">{digits}{value.significance_marker}{interval}</td>'

    header = "".join(f"<th>{escape_html(str(name))}</th>" for name in table[0])
    rows = [header, *("".join(map(render_cell, row)) for row in table[1:])]
    return f"<table>{''.join(f'<tr>{row}</tr>' for row in rows)}</table>"


def _render_notes(experiment: ExperimentResults) -> str:
    return f"<p><small>{'<br>'.join(map(escape_html, format_notes(experiment)))}</small></p>"


def _render_curves(experiment: ExperimentResults) -> str:
    def render_image(curve: CurveName) -> str:
        source = encode_data_url(encode_figure(plot_curve(experiment, curve), "svg"), "svg+xml")
        return f'<img src="{source}" alt="{curve}" style="max-width:100%">'

    return render_gallery_html(map(render_image, list_curves(experiment)))


def _render_worst_queries(experiment: ExperimentResults, name: str) -> Iterator[str]:
    """Yield HTML for the queries with the lowest average precision, each with its top hits."""
    scores, collection = experiment[name].scores, experiment.collection
    labels, topics = collection.labels, collection.qrels.topics
    load_thumbnail = partial(
        _load_thumbnail, experiment, Exclusions(collection.dataset, experiment.index.path)
    )
    yield f"<h3>{escape_html(name)}</h3>"
    for query_index in np.argsort(scores["mAP"], kind="stable")[:_WORST_QUERY_COUNT].tolist():
        query, grades = experiment.cases[query_index], experiment.get_grades(query_index)
        jpeg, box = load_thumbnail(query.row, query.image), query.box or FULL_BOX
        tiles = [render_thumbnail_html(jpeg, query.short_name, [labels[query.label]], box, QUERY_COLOUR)]
        top_rows = scores["top"][query_index, :_HITS_PER_QUERY]
        for row in top_rows[top_rows != PADDING_ROW].tolist():
            path, colour = experiment.index.paths[row], RELEVANT_COLOUR if grades[row] > 0 else "transparent"
            caption = ", ".join(labels[i] for i, topic in topics.items() if topic.grades.get(row, 0) > 0)
            tiles.append(render_thumbnail_html(load_thumbnail(row, path), path, [caption], FULL_BOX, colour))
        yield f"<p>{escape_html(query.short_name)}: average precision {scores['mAP'][query_index]:.3f}</p>"
        yield render_gallery_html(tiles)


def _load_thumbnail(
    experiment: ExperimentResults, exclusions: Exclusions, row: int | None, file: str
) -> bytes | None:
    """Return None if the file has been deleted or excluded since the experiment."""
    if exclusions.matches(str(experiment.index.folder / file)):
        return None
    with suppress(InputError, OSError):
        if row is None:
            return encode_jpeg(ImageDocument(read_image_bytes(file)).decode_preview(_QUERY_THUMBNAIL_SIZE))
        return experiment.index.thumbnail(experiment.index.get_hits([row])[0])
    return None
