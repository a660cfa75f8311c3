"""Describe the index of a directory."""

import json
from argparse import ArgumentParser, Namespace

from cbirfw import InputError, Method
from cbirfw.cli.options import add_shared_arguments
from cbirfw.cli.scope import DirectoryScope
from cbirfw.core.output import escape_unprintable
from cbirfw.core.paths import get_directory_size


def add_arguments(parser: ArgumentParser) -> None:
    add_shared_arguments(parser, "directory", "--index", "--plugin", "--json")
    parser.add_argument("--skipped", action="store_true", help="list the skipped files, with the reasons")


def run(options: Namespace) -> None:
    index = DirectoryScope.from_options(options).index
    try:
        method = str(index.method)
    except InputError as error:
        method = f"not available: {error}"
    skipped = index.skipped
    summary = {
        "folder": str(index.folder),
        "index": str(index.path),
        "format": index.format,
        "images": len(index),
        "method": method,
        "bytes": get_directory_size(index.path),
    }
    if options.json:
        details = {"methods": index.methods, "views": index.views, "exclude": index.exclude}
        print(json.dumps(summary | details | {"skipped": [file._asdict() for file in skipped]}))
    elif options.skipped:
        for file in skipped:
            print(escape_unprintable(f"{file.path}: {file.reason}"))
    else:
        for name, value in [
            *summary.items(),
            ("skipped", len(skipped)),
            *(("exclude", pattern) for pattern in index.exclude),
            *(("kept", _abbreviate_method(text)) for text in index.methods),
            *(("view", view) for view in index.views),
        ]:
            value_text = f"{value:,}" if isinstance(value, int) else value
            print(escape_unprintable(f"{name:<8} {value_text}"))


def _abbreviate_method(text: str) -> str:
    """Return the shortest text form, such as a preset's name; `text` itself if a plug-in is not loaded."""
    try:
        return str(Method.parse_stored(text))
    except InputError:
        return text
