"""Compare methods on labelled images."""

import logging
from argparse import ArgumentParser, ArgumentTypeError, BooleanOptionalAction, Namespace
from typing import TYPE_CHECKING, Any

from cbirfw.cli.options import METHOD_HELP, add_shared_arguments
from cbirfw.cli.output import show_progress
from cbirfw.core.output import escape_unprintable
from cbirfw.core.paths import resolve_path
from cbirfw.errors import InputError
from cbirfw.methods.presets import DEFAULT_PRESET

if TYPE_CHECKING:
    from cbirfw import Dataset

_DATASET_HELP = (
    "class subdirectories, a CSV file, a COCO, VOC or YOLO export, or Oxford, Paris, Holidays or UKBench"
)
_BOX_AREA_HELP = "the range of query box areas, as fractions of the image (default: 0.02 0.25)"
_OUT_HELP = "save as .csv .json .md .tex .html .trec, or the curves as .pdf .svg .png"
_MULTIPLE_VALUES: dict[str, Any] = {"nargs": "+", "action": "extend"}


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("dataset", help=_DATASET_HELP)
    add("--method", **_MULTIPLE_VALUES, help=f"each {METHOD_HELP}; the first is the baseline")
    add("-k", type=_parse_cutoffs, default=[20], help="the rank cut-offs, as in 10 or 1,5,10 (default: 20)")
    add("--measures", metavar="NAME", **_MULTIPLE_VALUES, help="the columns of the tables, as in mAP P@20")
    add("--queries", metavar="N", type=int, help="a random sample of the queries; default: all")
    add("--count-query", action=BooleanOptionalAction, help="count the query image as a result")
    add("--crop-query", action=BooleanOptionalAction, help="crop each query image to its box")
    add("--match", choices=["same", "any"], help="match a box at the same position, or at any")
    add("--seed", type=int, default=0, help="for the sample, the simulated user and the intervals")
    add("--per-class", action="store_true", help="also print the measures of each class")
    add("--out", metavar="FILE", **_MULTIPLE_VALUES, help=_OUT_HELP)
    add("--depth", metavar="N", type=int, default=100, help="results for each query in .trec (default: 100)")
    add(
        "--duplicates",
        action="store_true",
        help="score `cbirfw duplicates` instead; a class is an image's copies",
    )
    add_shared_arguments(parser, "--index", "--plugin", "--scheduler", "--json")
    add = parser.add_argument_group("reading the data set").add_argument
    add("--images", metavar="DIRECTORY", help="the base directory of the listed paths")
    add(
        "--distractors",
        metavar="DIRECTORY",
        **_MULTIPLE_VALUES,
        help="extra images, which are never relevant",
    )
    add("--format", metavar="NAME", help="classes, coco, voc or yolo; by default it is detected")
    add("--split", metavar="NAME", help="use only this split, such as test")
    add(
        "--column",
        metavar="ROLE=NAME",
        type=_parse_column_mapping,
        **_MULTIPLE_VALUES,
        help="as in class=species; junk= ignores one",
    )
    add("--encoding", default="utf-8", help="of the text files, such as cp1252 or utf-16")
    add("--one-based", action="store_true", help="box coordinates are 1-based and inclusive, as in VOC")
    add("--box-area", metavar=("MIN", "MAX"), type=float, nargs=2, help=_BOX_AREA_HELP)
    add("--skip-bad-rows", action="store_true", help="skip invalid rows with a warning")
    add = parser.add_argument_group("simulated relevance feedback, enabled by any of these").add_argument
    add("--feedback", action="store_true", help="use the default settings")
    add("--rounds", metavar="N", type=int, help="the number of feedback rounds (default: 4)")
    add("--page-size", metavar="N", type=int, help="images judged in each round (default: 20)")
    add("--graded", action="store_true", default=None, help="grade the relevant images")
    add("--positives-only", action="store_true", default=None, help="never mark an image irrelevant")
    add("--wrong", metavar="FRACTION", type=float, help="the fraction of marks that are wrong")


def run(options: Namespace) -> None:
    (_score_duplicates if options.duplicates else _compare_methods)(options)


def _score_duplicates(options: Namespace) -> None:
    from cbirfw.evaluation import evaluate_duplicates

    for name in ("method", "queries", "measures", "feedback", "out"):
        if getattr(options, name):
            raise InputError(f"--{name} does not apply to --duplicates")
    with show_progress() as progress:
        report = evaluate_duplicates(_load_dataset(options), path=options.index, progress=progress)
    print(report.to_json() if options.json else report)


def _compare_methods(options: Namespace) -> None:
    from cbirfw.evaluation import System, User, evaluate
    from cbirfw.evaluation.report import validate_report_path

    user_parameters = {
        name: value for name in User.model_fields if (value := getattr(options, name)) is not None
    }
    dataset, methods = _load_dataset(options), options.method or [DEFAULT_PRESET]
    files = [validate_report_path(dataset, file) for file in options.out or ()]
    if conflicts := set(files).intersection(map(resolve_path, methods)):
        raise InputError(f"{conflicts.pop()} is a method file, which --out must not replace")
    with show_progress() as progress:
        report = evaluate(
            dataset,
            [System(method, options.match) for method in methods],
            k=options.k,
            measures=options.measures,
            queries=options.queries,
            count_query=options.count_query,
            crop_query=options.crop_query,
            user=User(**user_parameters) if user_parameters or options.feedback else None,
            seed=options.seed,
            depth=options.depth,
            path=options.index,
            scheduler=options.scheduler,
            progress=progress,
        )
    print(report.to_json() if options.json else report.to_text(options.per_class))
    for file in files:
        report.save(file)


def _load_dataset(options: Namespace) -> Dataset:
    from cbirfw.evaluation.dataset import DEFAULT_BOX_AREA_RANGE, Dataset
    from cbirfw.evaluation.formats import InvalidRowsError

    try:
        return Dataset.load(
            options.dataset,
            options.box_area or DEFAULT_BOX_AREA_RANGE,
            images=options.images,
            distractors=options.distractors or (),
            split=options.split,
            columns=dict(options.column or ()),
            encoding=options.encoding,
            one_based=options.one_based,
            skip_bad_rows=options.skip_bad_rows,
            format=options.format,
        )
    except InvalidRowsError as error:
        for problem in error.problems:
            logging.getLogger("cbirfw").error("%s", escape_unprintable(problem))
        raise InputError(error.advice) from None


def _parse_cutoffs(text: str) -> list[int]:
    try:
        return list(map(int, text.split(",")))
    except ValueError:
        raise ArgumentTypeError(f"expected integers, as in 10 or 1,5,10, not {text!r}") from None


def _parse_column_mapping(text: str) -> tuple[str, str | None]:
    role, equals, name = text.partition("=")
    if not equals:
        raise ArgumentTypeError(f"expected ROLE=NAME, as in class=species, not {text!r}")
    return role, name or None
