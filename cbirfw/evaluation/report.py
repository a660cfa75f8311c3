"""`Report`: the public interface to an experiment's results, with its output formats and file export."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cbirfw.core.output import escape_unprintable, format_csv, write_atomically
from cbirfw.core.paths import PathLike, validate_output_path
from cbirfw.errors import InputError
from cbirfw.evaluation.dataset import Dataset
from cbirfw.evaluation.export import (
    CurveName,
    encode_figure,
    format_trec_qrels,
    format_trec_run,
    list_curves,
    plot_curve,
    render_html_report,
    render_notebook_report,
)
from cbirfw.evaluation.formats import DEFAULT_CSV_FILE_NAMES
from cbirfw.evaluation.metrics import RECALL_LEVELS
from cbirfw.evaluation.results import ExperimentResults, select_measures
from cbirfw.evaluation.systems import SystemLike
from cbirfw.evaluation.tables import (
    build_result_tables,
    escape_markdown,
    format_latex_tables,
    format_markdown_table,
    format_notes,
    format_text_table,
    split_columns,
)

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_CSV_HEADER = ["method", "class", "measure", "queries", "mean", "low", "high", "p", "p_holm"]
_MAX_LATEX_COLUMNS = 5
_FIGURE_SUFFIXES = (".pdf", ".svg", ".png")


class Report(ExperimentResults):
    """The result of `evaluate`. It prints as a table, and exports tables, plots and TREC files.

    >>> report["hsiao"]["P@20"]  # the mean
    >>> report["hsiao"].scores["P@20"]  # shape (queries,)
    >>> report.to_latex(measures=["P@20", "mAP"])
    """

    def __repr__(self) -> str:
        return self.to_text()

    def _repr_html_(self) -> str:
        return render_notebook_report(self)

    def to_text(self, per_class: bool = False, measures: Sequence[str] | None = None) -> str:
        """Return the tables and notes as plain text, as `print` shows them.

        Args:
            per_class: whether to append a table with a row for each class and system.
            measures: the columns. If given, the tables of feedback rounds are omitted.

        >>> print(report.to_text(per_class=True))
        """
        notes = "\n".join(map(escape_unprintable, format_notes(self)))
        return "\n\n".join([*map(format_text_table, build_result_tables(self, per_class, measures)), notes])

    def to_markdown(self, per_class: bool = False, measures: Sequence[str] | None = None) -> str:
        """Return the tables and notes as Markdown.

        Args:
            per_class: whether to append a table with a row for each class and system.
            measures: the columns. If given, the tables of feedback rounds are omitted.

        >>> report.to_markdown(measures=["mAP"])
        """
        tables = map(format_markdown_table, build_result_tables(self, per_class, measures))
        return "\n\n".join([*tables, " ".join(map(escape_markdown, format_notes(self)))]) + "\n"

    def to_latex(self, per_class: bool = False, measures: Sequence[str] | None = None) -> str:
        """Return LaTeX for `\\input` inside a `table` environment. Each column's best value is in bold.

        With the default measures, the columns are split over several tables that fit a page.

        Args:
            per_class: whether to append a table with a row for each class and system.
            measures: the columns. If given, the tables of feedback rounds are omitted.

        >>> report.to_latex(measures=["P@20", "mAP"])
        """
        tables = build_result_tables(self, per_class, measures)
        if not measures and self.columns == select_measures(self.protocol, None):
            tables = [part for table in tables for part in split_columns(table, _MAX_LATEX_COLUMNS)]
        return format_latex_tables(tables, format_notes(self))

    def to_csv(self) -> str:
        """Return CSV with a row for each system, class and measure. Rows over all queries have no class.

        >>> print(report.to_csv())
        """
        return format_csv([_CSV_HEADER, *self.overall_estimates, *self.per_class_estimates])

    def to_dataframe(self, per_query: bool = False) -> Any:
        """Return a pandas DataFrame with a column for each measure. It requires pandas.

        Args:
            per_query: give a row for each system and query, instead of a row of means for each system.

        >>> report.to_dataframe(per_query=True).groupby(["method", "class"])["mAP"].mean()
        """
        try:
            import pandas
        except ImportError:
            raise InputError("to_dataframe needs pandas: pip install pandas") from None
        measures = self.protocol.measures
        if not per_query:
            means = [[result[measure] for measure in measures] for result in self.results.values()]
            return pandas.DataFrame(means, pandas.Index(list(self.results), name="method"), measures)
        rows = [
            [name, query.image, query.box, self.collection.labels[query.label]]
            + [result.scores[measure][query_index] for measure in measures]
            for name, result in self.results.items()
            for query_index, query in enumerate(self.cases)
        ]
        return pandas.DataFrame(rows, columns=["method", "query", "box", "class", *measures])

    def to_json(self) -> str:
        """Return the provenance, the mean scores and curves, and all estimates as a JSON object.

        >>> json.loads(report.to_json())["results"]["hsiao"]["mAP"]
        """
        results = {}
        for name, result in self.results.items():
            means = {
                estimate.measure: estimate.mean
                for estimate in self.overall_estimates
                if estimate.method == name
            }
            series = {
                key: values.mean(axis=0).tolist()
                for key, values in result.scores.items()
                if key not in {*means, "top"}
            }
            results[name] = means | series | {"seconds": result.seconds}
        estimates = [estimate._asdict() for estimate in (*self.overall_estimates, *self.per_class_estimates)]
        measurements = {
            "results": results,
            "recall_levels": RECALL_LEVELS.round(1).tolist(),
            "figures": estimates,
        }
        return json.dumps(self.provenance | measurements, indent=1)

    def to_html(self) -> str:
        """Return a self-contained HTML page with the tables, the curves and the worst queries.

        >>> Path("report.html").write_text(report.to_html(), "utf-8")
        """
        return render_html_report(self)

    def to_trec(self, method: SystemLike | None = None) -> str:
        """Return a system's rankings, up to `evaluate`'s `depth`, in the TREC run format.

        Args:
            method: the system; by default the baseline.

        >>> ir_measures.read_trec_run(report.to_trec("hsiao"))
        """
        return format_trec_run(self, self.get_system_name(method or self.baseline))

    def to_qrels(self) -> str:
        """Return the relevance judgements for `to_trec` in the TREC qrels format.

        >>> ir_measures.read_trec_qrels(report.to_qrels())
        """
        return format_trec_qrels(self)

    def plot(self, curve: CurveName = "precision-recall") -> Figure:
        """Return a matplotlib figure with one line per system.

        Args:
            curve: "precision-recall" or, with a simulated user, "rounds".

        >>> report.plot("rounds").savefig("rounds.pdf")
        """
        return plot_curve(self, curve)

    def save(self, file: PathLike) -> None:
        """Write the report in the format that the suffix of `file` selects.

        `x.trec` is the baseline's run; `x.qrels`, and `x-2.trec` and so on for the other systems, are written
        too. A figure shows the precision-recall curve; with a user, `x.pdf` also writes `x-rounds.pdf`.

        Args:
            file: a path outside the image directories that ends in .csv, .json, .md, .tex, .html, .trec,
                .pdf, .svg or .png.

        >>> report.save("report.html")
        """
        dataset = self.collection.dataset
        contents = self._build_file_contents(validate_report_path(dataset, file))
        for target in contents:
            _validate_target(dataset, target)
        for target, content in contents.items():
            write_atomically(target, content)

    def _build_file_contents(self, path: Path) -> dict[Path, bytes]:
        if (suffix := path.suffix.lower()) in _FIGURE_SUFFIXES:
            first_curve, *other_curves = list_curves(self)
            curves = {path: first_curve} | {
                path.with_stem(f"{path.stem}-{curve}"): curve for curve in other_curves
            }
            return {file: encode_figure(self.plot(curve), suffix[1:]) for file, curve in curves.items()}
        texts = {path: _TEXT_FORMATTERS[suffix](self)}
        if suffix == ".trec":
            runs = enumerate((name for name in self.results if name != self.baseline), 2)
            texts |= {
                path.with_stem(f"{path.stem}-{run_number}"): self.to_trec(name) for run_number, name in runs
            }
            texts[path.with_suffix(".qrels")] = self.to_qrels()
        return {
            file: text.encode("utf-8-sig" if suffix == ".csv" else "utf-8") for file, text in texts.items()
        }


_TEXT_FORMATTERS: dict[str, Callable[[Report], str]] = {
    ".csv": Report.to_csv,
    ".json": Report.to_json,
    ".md": Report.to_markdown,
    ".tex": Report.to_latex,
    ".html": Report.to_html,
    ".trec": Report.to_trec,
}


def validate_report_path(dataset: Dataset, file: PathLike) -> Path:
    """Return the resolved `file` if a report can be saved there, so that a long run can fail early."""
    path, suffixes = _validate_target(dataset, file), [*_TEXT_FORMATTERS, *_FIGURE_SUFFIXES]
    if path.suffix.lower() not in suffixes:
        raise InputError(f"the suffix of {path.name!r} must be one of {' '.join(suffixes)}")
    if not path.parent.is_dir():
        raise InputError(f"cannot write {file}: there is no directory {path.parent}")
    return path


def _validate_target(dataset: Dataset, file: PathLike) -> Path:
    """Return the resolved `file`, unless it is in an image directory or would replace a ground truth."""
    path = validate_output_path(dataset.image_directories, file)
    # A file with a default name may be the ground truth of another data set.
    if path.exists() and (
        path.name.lower() in DEFAULT_CSV_FILE_NAMES or any(map(path.samefile, dataset.ground_truth.files))
    ):
        raise InputError(f"{file} is ground truth, which a report must not replace; choose another name")
    return path
