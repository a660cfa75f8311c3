"""The `cbirfw` command. Results go to stdout; progress, warnings and errors to stderr.

Each module in `_COMMANDS` is a subcommand. It defines `add_arguments(parser)` and `run(options)`, and its
docstring is the help text.
"""

import argparse
import logging
import sys
from collections.abc import Sequence
from typing import NoReturn

import cbirfw
from cbirfw.cli import app, check, demo, duplicates, evaluate, index, indexes, info, papers, search
from cbirfw.cli.output import guard_streams
from cbirfw.core.output import escape_unprintable

_COMMANDS = (index, search, duplicates, info, indexes, app, evaluate, papers, check, demo)


class _ArgumentParser(argparse.ArgumentParser):
    """A parser that reports a usage error in one line."""

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {escape_unprintable(message)} (see {self.prog} --help)\n")


class _EscapingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return escape_unprintable(super().format(record))


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command in `arguments`, by default `sys.argv[1:]`, and return its exit status."""
    try:
        with guard_streams():
            _run_command(_build_parser().parse_args(arguments))
    except cbirfw.CbirError as error:
        return _report_error(str(error))
    except MemoryError:
        return _report_error("out of memory; finished work is kept")
    except BrokenPipeError:  # as in `cbirfw search ... | head`
        pass
    except OSError as error:  # as in `cbirfw search ... > /dev/full`
        return _report_error(
            ": ".join(str(part) for part in (error.filename, error.strerror or error) if part)
        )
    return 0


def _run_command(options: argparse.Namespace) -> None:
    """Load the plug-ins and run the selected command, with log messages sent to stderr."""
    handler, logger = logging.StreamHandler(), logging.getLogger("cbirfw")
    handler.setFormatter(_EscapingFormatter("cbirfw: %(message)s"))
    handler.setLevel(getattr(options, "quiet", None) or logging.INFO)
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        for file in getattr(options, "plugin", ()):
            cbirfw.load_plugin(file)
        options.run(options)
    finally:
        logger.removeHandler(handler)


def _report_error(message: str) -> int:
    print(f"cbirfw: {escape_unprintable(message)}", file=sys.stderr)
    return 1


def _build_parser() -> argparse.ArgumentParser:
    parser = _ArgumentParser(prog="cbirfw", description=cbirfw.__doc__)
    parser.add_argument("--version", action="version", version=f"cbirfw {cbirfw.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in _COMMANDS:
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.set_defaults(run=module.run)
        module.add_arguments(command)
    return parser
