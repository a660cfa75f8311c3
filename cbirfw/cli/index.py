"""Create or update the index of a directory."""

import json
import logging
import sys
from argparse import ArgumentParser, Namespace

from cbirfw import Index
from cbirfw.cli.indexes import offer_relinking
from cbirfw.cli.options import add_quiet_argument, add_shared_arguments
from cbirfw.cli.output import show_progress
from cbirfw.core.output import escape_unprintable

_MAX_LISTED_FAILURES = 10


def add_arguments(parser: ArgumentParser) -> None:
    add_shared_arguments(parser, "directory", "--method", "--index", "--plugin", "--scheduler", "--json")
    add_quiet_argument(parser, logging.WARNING, "print only warnings and errors, as for cron")
    add = parser.add_argument
    add("--exclude", metavar="PATTERN", action="append", help="add a stored exclusion pattern; '' clears")
    add("--drop", metavar="METHOD", action="append", default=[], help="remove a non-default method")
    add("--prune", action="store_true", help="free the disk space of deleted files and dropped methods")
    add("--repair", action="store_true", help="verify every checksum, and retry the skipped files")


def run(options: Namespace) -> None:
    offer_relinking(options)
    with show_progress(bool(options.quiet)) as progress:
        report = Index.build(
            options.directory,
            options.index,
            options.method,
            exclude=options.exclude,
            drop=options.drop,
            prune=options.prune,
            repair=options.repair,
            progress=progress,
            scheduler=options.scheduler,
        ).report
    assert report
    if options.json:
        counts = {"indexed": report.indexed, "added": report.added, "removed": report.removed}
        print(json.dumps(counts | {"skipped": [file._asdict() for file in report.skipped]}))
        return
    if options.quiet:
        return
    failures = [file for file in report.skipped if not file.is_unsupported]
    for file in failures[:_MAX_LISTED_FAILURES]:
        print(escape_unprintable(f"skipped {file.path}: {file.reason}"), file=sys.stderr)
    if unlisted := failures[_MAX_LISTED_FAILURES:]:
        print(f"and {len(unlisted):,} more: see `cbirfw info DIRECTORY --skipped`", file=sys.stderr)
    print(report)
