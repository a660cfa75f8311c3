"""Run the contract checks on every part in a plug-in file."""

import inspect
from argparse import ArgumentParser, Namespace

from cbirfw import InputError, load_plugin
from cbirfw.core.parts import Part


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("file", help="a Python file that defines parts")


def run(options: Namespace) -> None:
    parts = [part for part in load_plugin(options.file) if not _is_abstract_base(part)]
    if not parts:
        raise InputError(
            f"{options.file} defines no subclass of Layout, Descriptor, Transform, Matcher, "
            "LocalFeatures or Reranker"
        )
    names = [part.name for part in parts]
    violations = {
        part.name if names.count(part.name) == 1 else f"{part.name} ({part.kind})": _check_part_class(part)
        for part in parts
    }
    for name, messages in violations.items():
        print("\n  ".join([f"{name}:", *messages]) if messages else f"{name}: ok")
    if failed_names := [name for name, messages in violations.items() if messages]:
        raise InputError(f"the contract checks failed for {', '.join(failed_names)}")


def _is_abstract_base(part: type[Part]) -> bool:
    return inspect.isabstract(part) and bool(part.__subclasses__())


def _check_part_class(part_class: type[Part]) -> list[str]:
    from cbirfw.testing import find_violations

    try:
        instance = part_class()
    except (InputError, TypeError) as error:
        return [f"runs: implement the abstract method, and give a default for each parameter ({error})"]
    return list(find_violations(instance).values())
