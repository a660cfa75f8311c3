"""The systems that an experiment compares, and their names in a report.

In a parameter sweep, every name shows the swept parameters, even where they have their default values.
"""

import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from itertools import pairwise

from cbirfw import Match
from cbirfw.core.parts import Part
from cbirfw.core.validation import Weights, validate_weights
from cbirfw.errors import InputError
from cbirfw.methods import Method, MethodLike, resolve_method
from cbirfw.methods.presets import PRESETS

type SystemLike = MethodLike | System
"""A `System`, or a method with the default search options."""
type SystemsLike = SystemLike | Iterable[SystemLike] | Mapping[str, SystemLike]
"""One system, an iterable of systems, or a mapping from report names to systems."""


@dataclass(frozen=True)
class System:
    """A method together with the options that `evaluate` passes to `Index.search`.

    >>> evaluate("boxes.csv", [System("tian", match="any"), System("tian", use_box=False)])
    """

    method: MethodLike
    """A `Method`, or its preset name, text form or file."""
    match: Match | None = None
    """Whether a box or region is matched at the "same" position or at "any" position."""
    weights: Weights | None = None
    """The weights of the feature groups."""
    region: str | None = None
    """The name of the layout region to search by. It overrides the query's box."""
    use_box: bool = True
    """If False, search by the whole image even if the query has a box."""

    def get_options(self, required_names: Collection[str] = ()) -> dict[str, object]:
        """Return the search options that differ from their defaults or are in `required_names`.

        :meta private:
        """
        values = vars(self) | {"weights": validate_weights(self.weights)}
        return {
            field.name: values[field.name]
            for field in fields(self)
            if field.name != "method"
            and (values[field.name] != field.default or field.name in required_names)
        }

    def __str__(self) -> str:
        return _append_options(str(self.method), self.get_options())


def name_systems(systems: SystemsLike | Part) -> dict[str, System]:
    """Return the resolved systems by name: the key in a mapping, otherwise the text form."""
    if isinstance(systems, Part):
        raise InputError(f"{systems} is only a {systems.kind}; use Method.of to combine parts into a method")
    if isinstance(systems, Mapping):
        named_systems = {str(name): _resolve_system(system) for name, system in systems.items()}
    else:
        items = [systems] if isinstance(systems, str | os.PathLike | Method | System) else systems
        named_systems = _name_by_text_form(list(map(_resolve_system, items)))
    if not named_systems:
        raise InputError("methods is empty, so there is no method to evaluate")
    return named_systems


def find_system_name(system: SystemLike, systems: Mapping[str, System]) -> str:
    """Return the key in `systems` of `system`, which is a key, a text form or any equal system."""
    if isinstance(system, str) and system in systems:
        return system
    if isinstance(system, str) and (names := [name for name in systems if str(systems[name]) == system]):
        return names[0]
    with suppress(ValueError):
        return list(systems)[list(systems.values()).index(_resolve_system(system))]
    raise InputError(f"{str(system)!r} is not among the methods compared: {list(systems)}")


def _resolve_system(system: SystemLike) -> System:
    system = system if isinstance(system, System) else System(system)
    return replace(system, method=resolve_method(system.method))


def _name_by_text_form(systems: Sequence[System]) -> dict[str, System]:
    """Name each system. Methods with equal part types form a sweep, as do the systems of one method."""
    methods = [resolve_method(system.method) for system in systems]
    part_types = [tuple(map(type, _list_parts(method))) for method in methods]
    sweeps, named_systems = defaultdict(list), {}
    for types, method in zip(part_types, methods, strict=True):
        sweeps[types].append(method)
    for system, types, method in zip(systems, part_types, methods, strict=True):
        swept_options = {name for other in systems if other.method == method for name in other.get_options()}
        name = _append_options(_format_method(method, sweeps[types]), system.get_options(swept_options))
        named_systems[name] = system
    return named_systems


def _list_parts(method: Method) -> list[Part]:
    return [*method.view.parts, *(method.box_view.parts if method.box_view else ()), *method.ranking_parts]


def _format_method(method: Method, sweep: Sequence[Method]) -> str:
    """Return a text form of `method` that shows each parameter that varies within `sweep`."""
    parts = _list_parts(method)
    swept_parameters = [
        [
            name
            for name in part.get_parameter_names()
            if any(getattr(variant, name) != getattr(part, name) for variant in variants)
        ]
        for part, variants in zip(parts, zip(*map(_list_parts, sweep), strict=True), strict=True)
    ]
    # Presets keep their names, even if two of them have equal part types.
    if not any(swept_parameters) or all(str(other) in PRESETS for other in sweep):
        return str(method)
    texts = list(map(Part.format_text, parts, swept_parameters, strict=True))
    view_part_count = len(parts) - len(method.ranking_parts)
    if (preset := str(method).partition(" | ")[0]) in PRESETS and not any(swept_parameters[:view_part_count]):
        preset_parts = Method.parse(preset).ranking_parts
        indices = range(view_part_count, len(parts))
        overrides = [texts[i] for i in indices if swept_parameters[i] or parts[i] not in preset_parts]
        return " | ".join([preset, *overrides])
    return texts[0] + "".join(
        _get_separator(*pair) + text for pair, text in zip(pairwise(parts), texts[1:], strict=True)
    )


def _get_separator(left: Part, right: Part) -> str:
    """Return the operator between two adjacent parts in a method's text form."""
    if right.kind == left.kind and right.kind in ("layout", "descriptor"):
        return " + "
    return "; " if right.kind == "layout" else " | "


def _append_options(method_text: str, options: Mapping[str, object]) -> str:
    text = ", ".join(f"{name}={'default' if value is None else value}" for name, value in options.items())
    return f"{method_text} ({text})" if text else method_text
