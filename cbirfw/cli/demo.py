"""Write the synthetic demo collection into a new directory."""

from argparse import ArgumentParser, Namespace

from cbirfw import InputError
from cbirfw.core.output import escape_unprintable


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("directory", help="a new or empty directory")


def run(options: Namespace) -> None:
    from cbirfw.demo import make_demo

    try:
        print(escape_unprintable(str(make_demo(options.directory))))
    except OSError as error:
        raise InputError(f"cannot write {options.directory}: {error.strerror}") from None
