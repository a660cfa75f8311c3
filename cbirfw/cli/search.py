"""Search an indexed directory, or one of its subdirectories."""

import logging
import os
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from functools import partial
from pathlib import Path
from typing import Any

from cbirfw import PAGE_SIZE, Breakdown, Hit, Index, InputError, Search, SearchState
from cbirfw.cli.options import add_quiet_argument, add_shared_arguments
from cbirfw.cli.output import (
    HitPrinter,
    copy_files,
    list_hit_files,
    print_paths,
    read_stdin,
    show_progress,
    write_contact_sheet,
    write_labels,
)
from cbirfw.cli.scope import DirectoryScope
from cbirfw.core.boxes import Box, normalize_pixel_box
from cbirfw.core.paths import is_missing_or_empty, validate_output_path
from cbirfw.errors import ImageError
from cbirfw.exports import render_contact_sheet
from cbirfw.images import ImageDocument, read_image_bytes
from cbirfw.methods import resolve_method

logger = logging.getLogger("cbirfw")

_QUERY_OPTIONS = ("image", "text", "box", "region", "mask", "match", "weights")
_DATES_HELP = "2019, 2019-06, 2019-06-21, or a range such as 2019-06..2019-08 or 2020.."


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("directory", nargs="?", help="the image directory; default: the working directory")
    add_shared_arguments(parser, "--method", "--index", "--plugin", "--scheduler")
    add_quiet_argument(parser, logging.ERROR, "print only the results, and errors")
    _add_query_arguments(parser)
    group = parser.add_argument_group("results")
    add = group.add_argument
    add("-k", metavar="N", type=int, help="the number of results (default: 20)")
    add("--matches", action="store_true", help="print all images above a learnt relevance threshold")
    add("--unmarked", action="store_true", help="omit the marked images")
    add("--explain", action="store_true", help="print each feature's fraction of the distance to stderr")
    add("--json", action="store_true", help="print JSON")
    add("--csv", action="store_true", help="print CSV")
    add("--paths", action="store_true", help="print only paths, usable in the working directory")
    add("-0", dest="null", action="store_true", help="as --paths, NUL-terminated, for xargs -0")
    add = parser.add_argument_group("output files").add_argument
    add("--copy-to", metavar="DIR", help="copies of the results; no file is overwritten")
    add("--sheet", metavar="FILE", help="a contact sheet (.png, .jpg or .pdf)")
    add("--save", metavar="FILE", help="the search, with its marks")
    add("--portable", action="store_true", help="with --save: embed small copies of the marked images")
    add("--labels", metavar="FILE", help="the marks, or the --matches, as image,class rows")
    add("--class", dest="class_name", metavar="NAME", help="their class; default: the --labels file's stem")


def run(options: Namespace) -> None:
    if options.json + options.csv + (options.paths or options.null) > 1:
        raise InputError("--json, --csv and --paths are mutually exclusive")
    if options.matches and options.k is not None:
        raise InputError("--matches cannot be combined with -k: it determines the number of results")
    if options.portable and not options.save:
        raise InputError("--portable requires --save")
    options.directory = _get_directory(options)
    scope = DirectoryScope.from_options(options)
    if (options.paths or options.null or options.copy_to) and is_missing_or_empty(scope.index.folder):
        raise InputError(f"{scope.index.folder} is missing or empty (is its drive mounted?)")
    search = _start_search(scope, options)
    logged_notices = search.notices
    # Stored in the state, so that a resumed search also hides missing files.
    search.state = search.state.replace(hide=sorted({*search.state.hide, "gone"}))
    _apply_marks(scope, search, options)
    hits, first_rank = _get_results(search, options)
    for notice in search.notices:
        if notice not in logged_notices:
            logger.warning("%s", notice)
    _write_files(scope, search, hits, options)
    if options.explain:
        _print_weights(search.weights)
    if options.paths or options.null:
        print_paths(list_hit_files(scope.index, hits), "\0" if options.null else "\n")
    else:
        printer = HitPrinter(scope.index, hits, first_rank, options.pixels)
        (printer.print_json if options.json else printer.print_csv if options.csv else printer.print_table)()


def _get_directory(options: Namespace) -> str:
    """Return the directory argument. After --relevant or --irrelevant, argparse puts it in that list."""
    if options.directory is not None:
        return str(options.directory)
    for files in (options.relevant, options.irrelevant):
        for directory in filter(os.path.isdir, files):
            files.remove(directory)
            return str(directory)
    return "."


def _get_results(search: Search, options: Namespace) -> tuple[list[Hit], int]:
    """Return the hits to print, and the 1-based rank of the first."""
    if options.unmarked:
        search.state = search.state.replace(hide=sorted({*search.state.hide, "marked"}))
    if options.matches:
        return search.matches(options.unmarked), 1
    if options.k is None and not options.unmarked:
        return search.page(), search.state.page * PAGE_SIZE + 1
    hits = search.top(PAGE_SIZE if options.k is None else options.k, options.unmarked)
    if options.save:
        search.record_returned(hits)
    return hits, 1


def _write_files(scope: DirectoryScope, search: Search, hits: list[Hit], options: Namespace) -> None:
    index = scope.index
    if options.save:
        search.save(options.save, portable=options.portable)
    if options.labels:
        class_name = options.class_name or Path(options.labels).stem
        labels_path = validate_output_path(index.folder, options.labels)
        write_labels(index, search, hits if options.matches else None, class_name, labels_path)
    if options.sheet:
        sheet = render_contact_sheet(index, hits)
        write_contact_sheet(sheet, validate_output_path(index.folder, options.sheet))
    if options.copy_to:
        files = list_hit_files(index, hits)
        copied_count = copy_files(files, validate_output_path(index.folder, options.copy_to))
        skipped_count = len(files) - copied_count
        logger.info("copied to %s: %d new, %d already present", options.copy_to, copied_count, skipped_count)


def _print_weights(weights: Breakdown) -> None:
    for region, features in weights.items():
        line = "  ".join(f"{feature} {fraction:.1%}" for feature, fraction in features.items())
        print(f"{region:<12}{line}", file=sys.stderr)


def _add_query_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("the query").add_argument
    add("--image", metavar="FILE", action="append", help="a query image, or - for stdin; may be repeated")
    add("--text", help="a text query, or - for stdin")
    add("--box", metavar="X0,Y0,X1,Y1", type=_parse_numbers, help="the query region, in fractions")
    add("--pixels", action="store_true", help="all boxes, given and printed, are in pixels instead")
    add("--region", help="a named region, such as center or upper_left")
    add("--mask", metavar="FILE", help="a region of any shape: an image that is white inside it")
    add("--match", choices=["same", "any"], help="match the region at the same position, or at any")
    add("--weights", type=_parse_weights, help="by feature or region: 1,0,1,1 or dc=0,vertical=2")
    add("--resume", metavar="FILE", help="continue a saved search instead")
    add = parser.add_argument_group("filters", "With --resume, each replaces the saved one.").add_argument
    add("--within", metavar="PATTERN", action="append", help="only this subdirectory or pattern")
    add("--taken", metavar="DATES", help=_DATES_HELP)
    add("--camera", metavar="NAME", help="its full name, or a part of its make or model")
    add("--added", metavar="DATES", help="the date of first indexing")
    add = parser.add_argument_group("marks").add_argument
    add("--relevant", metavar="FILE", nargs="+", action="extend", default=[])
    add("--irrelevant", metavar="FILE", nargs="+", action="extend", default=[])
    pair_options: dict[str, Any] = {"nargs": 2, "action": "append", "default": []}
    add("--graded", metavar=("FILE", "GRADE"), help="relevant, with a grade", **pair_options)
    add("--relevant-box", metavar=("FILE", "X0,Y0,X1,Y1"), help="relevant, with a box", **pair_options)
    add("--refine", action="store_true", help="with --resume: apply feedback, and omit the pages seen")
    add("--undo", action="store_true", help="with --resume: first undo its last step")


def _start_search(scope: DirectoryScope, options: Namespace) -> Search:
    filters = {name: getattr(options, name) for name in ("taken", "camera", "added")}
    filters["within"] = scope.resolve_patterns(options.within)
    if options.resume:
        start = partial(scope.index.resume, _load_state(options))
    else:
        start = partial(scope.index.search, **_parse_query(scope, options), method=options.method)
    with show_progress(bool(options.quiet)) as progress:
        return start(**filters, progress=progress)


def _apply_marks(scope: DirectoryScope, search: Search, options: Namespace) -> None:
    grades = dict.fromkeys(options.relevant, 1.0) | _parse_grades(options.graded)
    relevant: dict[Any, float] = {scope.resolve_file(file): grade for file, grade in grades.items()}
    for file, text in options.relevant_box:
        try:
            box = tuple(_parse_numbers(text))
        except ArgumentTypeError as error:
            raise InputError(f"--relevant-box takes a file and a box: {error}") from None
        path = scope.resolve_file(file)
        if options.pixels:
            box = normalize_pixel_box(box, _get_indexed_size(scope.index, path))
        relevant[path, box] = 1.0
    search.mark(relevant, list(map(scope.resolve_file, options.irrelevant)), learn=not options.refine)
    if options.refine:
        search.refine()


def _load_state(options: Namespace) -> SearchState:
    """Return the state in the --resume file, after applying --undo and --method."""
    if query_flags := [name for name in _QUERY_OPTIONS if getattr(options, name) is not None]:
        raise InputError(f"--resume cannot be combined with --{query_flags[0]}: the query is saved")
    state = SearchState.load(options.resume)
    if options.undo:
        state = state.undo_step()
    if not options.method:
        return state.refresh_first_page()
    # `change_query` clears the seen pages, which --refine must hide.
    change_method = state.apply_feedback if options.refine else state.change_query
    return change_method(method=resolve_method(options.method).spelled_out())


def _parse_query(scope: DirectoryScope, options: Namespace) -> dict[str, Any]:
    """Return the query as keyword arguments of `Index.search`."""
    query = {name: getattr(options, name) for name in _QUERY_OPTIONS}
    if [*(options.image or ()), options.text].count("-") > 1:
        raise InputError("only one --image or --text can read from stdin")
    if options.text == "-":
        query["text"] = read_stdin().decode("utf-8-sig", errors="replace").strip()
    images = [read_stdin() if name == "-" else scope.resolve_file(name) for name in options.image or ()]
    query["image"] = images or None
    if options.box and options.pixels and images:
        boxes: list[Box] = [
            normalize_pixel_box(options.box, _get_image_size(scope.index, image)) for image in images
        ]
        query |= (
            {"image": list(zip(images, boxes, strict=True)), "box": None} if boxes[1:] else {"box": boxes[0]}
        )
    elif options.box and max(options.box) > 1:
        raise InputError("the box is out of range: give fractions of the image, from 0 to 1, or add --pixels")
    return query


def _get_image_size(index: Index, image: str | bytes) -> tuple[int, int]:
    """Return (width, height) from the image's data, or from the index if the file cannot be read."""
    try:
        return ImageDocument(image if isinstance(image, bytes) else read_image_bytes(image)).get_size()
    except ImageError as error:
        raise ImageError(f"{image if isinstance(image, str) else 'stdin'}: {error}") from None
    except OSError:
        return _get_indexed_size(index, str(image))


def _get_indexed_size(index: Index, path: str) -> tuple[int, int]:
    info = index.info(path)
    return info.width, info.height


def _parse_grades(pairs: list[list[str]]) -> dict[str, float]:
    try:
        return {file: float(grade) for file, grade in pairs}
    except ValueError as error:
        raise InputError(f"--graded takes a file and a number: {error}") from None


def _parse_numbers(text: str) -> list[float]:
    try:
        return [float(number) for number in text.strip("()[] ").split(",")]
    except ValueError:
        raise ArgumentTypeError(f"expected comma-separated numbers, not {text!r}") from None


def _parse_weights(text: str) -> list[float] | dict[str, float]:
    if "=" not in text:
        return _parse_numbers(text)
    pairs = [pair.rpartition("=") for pair in text.split(",")]
    return {name.strip(): _parse_numbers(weight)[0] for name, _, weight in pairs}
