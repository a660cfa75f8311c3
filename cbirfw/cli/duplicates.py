"""List the copies in a directory, and which are redundant. No file is ever deleted or moved."""

import logging
from argparse import ArgumentParser, Namespace
from itertools import accumulate

from cbirfw import Copy, Index, InputError, indexed_folder
from cbirfw.cli.indexes import offer_relinking
from cbirfw.cli.options import add_shared_arguments
from cbirfw.cli.output import print_paths, show_progress, write_contact_sheet, write_stdout
from cbirfw.cli.scope import DirectoryScope
from cbirfw.core.output import format_byte_count
from cbirfw.core.paths import resolve_path, validate_output_path
from cbirfw.exports import (
    MAX_SHEET_IMAGES,
    DuplicateGroups,
    format_duplicates_csv,
    format_duplicates_json,
    format_hit_label,
    render_duplicates_sheet,
)

logger = logging.getLogger("cbirfw")


def add_arguments(parser: ArgumentParser) -> None:
    add_shared_arguments(parser, "directory", "--index", "--plugin", "--scheduler")
    add = parser.add_argument
    add("--within", metavar="PATTERN", action="append", help="only this subdirectory or pattern")
    add("--sheet", metavar="FILE", help="also write a contact sheet (.png, .jpg or .pdf)")
    add("-0", dest="null", action="store_true", help="with --redundant, end each path with NUL, for xargs -0")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--similar", action="store_true", help="also group bursts and similar images that are not copies")
    add("--identical", action="store_true", help="group only byte-identical files, which is fast")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--redundant", action="store_true", help="print only the paths that can be deleted without loss")
    add("--json", action="store_true", help="print JSON")
    add("--csv", action="store_true", help="print CSV")


def run(options: Namespace) -> None:
    if options.null and not options.redundant:
        raise InputError("-0 requires --redundant")
    offer_relinking(options)
    directory = indexed_folder(options.directory, options.index)
    sheet_path = options.sheet and validate_output_path(directory, options.sheet)
    is_text = not (options.redundant or options.json or options.csv)
    with show_progress() as progress:
        index = Index.build(directory, options.index, progress=progress, scheduler=options.scheduler)
    within = DirectoryScope(index, resolve_path(options.directory)).resolve_patterns(options.within)
    groups = identical_groups = index.duplicates(within, identical=True)
    if is_text:
        _print_groups(identical_groups)
    if not options.identical:
        if identical_groups:
            logger.info("identical files: %s; now comparing the pixels", _format_summary(identical_groups))
        with show_progress() as progress:
            groups = index.duplicates(within, similar=options.similar, progress=progress)
        if is_text:
            printed = set(identical_groups)
            _print_groups([group for group in groups if group not in printed], bool(printed))
    if options.redundant:
        files = [index.folder / copy.path for group in groups for copy in group if copy.is_redundant]
        print_paths(files, "\0" if options.null else "\n")
    elif options.json:
        print(format_duplicates_json(groups))
    elif options.csv:
        write_stdout(format_duplicates_csv(groups).encode())
    else:
        logger.info("%s", _format_summary(groups))
    if sheet_path:
        group_count = sum(count <= MAX_SHEET_IMAGES for count in accumulate(map(len, groups)))
        if group_count < len(groups):
            logger.warning("the contact sheet is limited to the first %d groups", group_count)
        write_contact_sheet(render_duplicates_sheet(index, groups[:group_count]), sheet_path)


def _format_summary(groups: DuplicateGroups) -> str:
    sizes = [copy.bytes for group in groups for copy in group if copy.is_redundant]
    return f"groups: {len(groups)}; redundant files: {len(sizes)} ({format_byte_count(sum(sizes))})"


def _print_groups(groups: DuplicateGroups, is_continuation: bool = False) -> None:
    """Print the groups with an empty line between them, and before them if `is_continuation`."""
    for number, group in enumerate(groups, is_continuation):
        print("\n" * bool(number) + "\n".join(map(_format_copy, group)), flush=True)


def _format_copy(copy: Copy) -> str:
    size, day = f"{copy.width}x{copy.height}", (copy.taken or copy.modified).date()
    date = f"{'taken' if copy.taken else 'saved'} {day}"
    note = f"({', '.join(copy.differences)})  {copy.status}" if copy.differences else "(best)"
    return f"{size:>11} {format_byte_count(copy.bytes):>9}  {date}  {format_hit_label(copy)}  {note}"
