"""Plug-in loading. Only files that the user names and installed entry points are imported."""

import __future__

import importlib.util
import logging
import os
import sys
import traceback
from functools import cache
from pathlib import Path

import xxhash

from cbirfw.core.parts import Part, get_registered_parts
from cbirfw.errors import InputError

ENTRY_POINT_GROUP = "cbirfw.plugins"


def load_plugin(file: str | os.PathLike[str]) -> list[type[Part]]:
    """Execute a Python file and return the parts that it defines, which methods can then name.

    Args:
        file: the path of the `.py` file. Loading it again replaces its parts.

    >>> load_plugin("my_parts.py")
    """
    path = Path(file).expanduser().resolve()
    name = f"cbirfw_plugin_{xxhash.xxh3_64_hexdigest(os.fsencode(path))}"
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or not path.is_file():
        raise InputError(f"the plug-in {file} is not a Python file")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        # The loader is not used: its bytecode cache would miss a quick edit and create __pycache__.
        # The flag keeps annotations as strings: cloudpickle evaluates those of every function that it sends.
        code = compile(path.read_bytes(), str(path), "exec", __future__.annotations.compiler_flag)
        exec(code, vars(module))
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        line_numbers = [frame.lineno for frame in frames if frame.filename == str(path)]
        location = f"{file}, line {line_numbers[-1]}" if line_numbers else file
        message = " ".join(str(error).split())
        raise InputError(f"the plug-in {location} failed: {type(error).__name__}: {message}") from error
    finally:
        # Workers cannot import it. Classes whose module cannot be found are sent to them by value.
        sys.modules.pop(name, None)
    return [part for part in get_registered_parts() if part.__module__ == name]


@cache
def load_entry_points() -> None:
    """Import the entry points of installed plug-in packages."""
    from importlib.metadata import entry_points

    for entry in entry_points(group=ENTRY_POINT_GROUP):
        try:
            entry.load()
        except Exception as error:
            logging.getLogger("cbirfw").warning("the installed plug-in %s failed: %s", entry.name, error)


def get_parts_of_kind(kind: str) -> dict[str, type[Part]]:
    """Return the known parts of `kind`, such as "layout" or "matcher", by display name."""
    load_entry_points()
    parts = {part.get_display_name(): part for part in get_registered_parts() if part.kind == kind}
    return dict(sorted(parts.items()))
