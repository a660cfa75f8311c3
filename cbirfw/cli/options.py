"""Arguments that several commands share."""

from argparse import ArgumentParser
from typing import Any

from cbirfw.methods.presets import PRESETS

METHOD_HELP = f"a preset ({', '.join(PRESETS)}), a text form, or a TOML or JSON file"

_SHARED_ARGUMENTS: dict[str, dict[str, Any]] = {
    "directory": {"help": "the image directory"},
    "--method": {"help": f"{METHOD_HELP}; default: the index's method"},
    "--index": {"metavar": "DIR", "help": "the index directory; default: in your data directory"},
    "--plugin": {
        "metavar": "FILE",
        "action": "append",
        "default": [],
        "help": "a Python file that defines parts",
    },
    "--scheduler": {"metavar": "ADDRESS", "help": "run on this Dask cluster"},
    "--json": {"action": "store_true", "help": "print JSON"},
}


def add_quiet_argument(parser: ArgumentParser, level: int, help_text: str) -> None:
    """Add --quiet, which sets `options.quiet` to `level`, the minimum log level to print."""
    parser.add_argument("-q", "--quiet", action="store_const", const=level, help=help_text)


def add_shared_arguments(parser: ArgumentParser, *names: str) -> None:
    for name in names:
        parser.add_argument(name, **_SHARED_ARGUMENTS[name])
