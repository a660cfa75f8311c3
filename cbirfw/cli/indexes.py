"""List your indexes, delete one, or relink one to a directory that has moved."""

import json
import logging
import os
import shlex
import sys
from argparse import ArgumentParser, Namespace

from cbirfw import IndexSummary, delete_index, find_moved_index, list_indexes, relink_index
from cbirfw.cli.options import add_shared_arguments
from cbirfw.core.output import escape_unprintable, format_byte_count


def add_arguments(parser: ArgumentParser) -> None:
    add_shared_arguments(parser, "--json")
    parser.set_defaults(action=_print_indexes)
    actions = parser.add_subparsers(metavar="ACTION", help="default: list the indexes")
    delete = actions.add_parser("delete", help="delete an index; the images are not touched")
    delete.add_argument("directory", help="the image directory, or the index directory")
    delete.set_defaults(action=_run_delete)
    relink = actions.add_parser("relink", help="attach an index to a moved directory, keeping its features")
    relink.add_argument("old", help="the image directory's old path, or the index directory")
    relink.add_argument("new", help="its new path")
    relink.add_argument("--force", action="store_true", help="even if most of the images are missing")
    relink.set_defaults(action=_run_relink)


def run(options: Namespace) -> None:
    options.action(options)


def offer_relinking(options: Namespace) -> None:
    """If `options.directory` is a moved indexed one, prompt to relink, or without a TTY log the command."""
    if options.index is not None or not (moved_index := find_moved_index(options.directory)):
        return
    old_path = str(moved_index.folder or moved_index.path)
    message = (
        f"{options.directory} contains the {moved_index.images:,} images that were indexed as {old_path}"
    )
    if not (sys.stdin.isatty() and sys.stderr.isatty()):
        command = shlex.join(["cbirfw", "indexes", "relink", old_path, os.path.abspath(options.directory)])
        logging.getLogger("cbirfw").warning("%s; to use that index here: %s", message, command)
        return
    print(f"{escape_unprintable(message)}. Use that index here? [Y/n] ", end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().lower() in ("\n", "y\n", "yes\n"):
        relink_index(moved_index.path, options.directory)


def _print_indexes(options: Namespace) -> None:
    indexes = list_indexes()
    if options.json:
        print(json.dumps([index._asdict() for index in indexes], default=str))
    elif indexes:
        print("\n".join(map(_format_summary, indexes)))
    else:
        print("there is no index yet; `cbirfw index DIRECTORY` creates one", file=sys.stderr)


def _format_summary(index: IndexSummary) -> str:
    problem = f"  ({index.problem})" if index.problem else ""
    return escape_unprintable(
        f"{index.images:9,} images {format_byte_count(index.bytes):>9}  {index.folder or index.path}{problem}"
    )


def _run_delete(options: Namespace) -> None:
    print(escape_unprintable(f"deleted the index in {delete_index(options.directory)}"))


def _run_relink(options: Namespace) -> None:
    relink_index(options.old, options.new, force=options.force)
    print(escape_unprintable(f"the index now belongs to {options.new}"))
