"""The parser of the text form, `a + b(1, x='y') | c; d`. It is parsed as Python and never evaluated."""

import ast
import difflib
import re
from collections.abc import Mapping, Sequence
from enum import Enum, auto
from typing import NamedTuple

from cbirfw.core.parts import (
    BUILT_IN_NAMES_ADDED_IN_0_2,
    BUILT_IN_NAMESPACE,
    PLUGIN_NAMESPACE,
    UNQUALIFIED_BUILT_IN_NAMES,
    Part,
    get_plugin_names,
    get_registered_parts,
)
from cbirfw.core.plugins import load_entry_points
from cbirfw.errors import InputError
from cbirfw.methods.presets import PRESETS

MAX_TEXT_LENGTH = 2000
_SPACE_EQUIVALENTS = re.compile(r"[\r\n\N{NO-BREAK SPACE}]")  # Pasted text can contain these.
_STRING_OR_NAME = re.compile(r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|[\w.]+=?""")
_PRESET_KIND = "preset"
_FINAL_KINDS = ("matcher", "local features", "reranker")
_NEXT_KINDS: dict[tuple[str, str], tuple[str, ...]] = {
    ("start", ";"): ("layout", _PRESET_KIND),
    (_PRESET_KIND, "|"): _FINAL_KINDS,
    ("layout", "+"): ("layout",),
    ("layout", "|"): ("descriptor",),
    ("descriptor", "+"): ("descriptor",),
    ("descriptor", "|"): ("transform", *_FINAL_KINDS),
    ("descriptor", ";"): ("layout",),
    ("transform", "|"): ("transform", *_FINAL_KINDS),
    ("transform", ";"): ("layout",),
    ("matcher", "|"): ("local features", "reranker"),
    ("local features", "|"): ("reranker",),
    ("reranker", "|"): ("reranker",),
}
"""The grammar: the kinds that may follow a kind and an operator. It selects among parts of the same name."""


class NameScope(Enum):
    """What an unqualified name means."""

    TYPED = auto()
    """A plug-in if one fits the position, and otherwise a built-in."""
    STORED = auto()
    """The part that has this stored name."""
    BUILT_IN = auto()
    """A built-in, as in the definition of a preset."""


class _Term(NamedTuple):
    operator: str
    """The operator before it: "+", "|" or, at the start of a statement, ";"."""
    name: str
    call: ast.Call | None


class _Candidate(NamedTuple):
    kind: str
    part_class: type[Part] | None
    """None for a preset."""


class _Path(NamedTuple):
    """One interpretation of the first terms of a text."""

    cost: tuple[int, int, int]
    """Violations of the grammar, then built-ins, then minus the number of matchers and local features."""
    last_kind: str
    classes: tuple[type[Part] | None, ...]

    def extend(self, term: _Term, candidate: _Candidate, ends_method: bool) -> _Path:
        kind, part_class = candidate
        violation_count, built_in_count, completeness = self.cost
        violation_count += kind not in _NEXT_KINDS.get((self.last_kind, term.operator), ())
        violation_count += ends_method and kind == "layout"
        built_in_count += not part_class or part_class.is_built_in()
        completeness -= kind in ("matcher", "local features")
        return _Path((violation_count, built_in_count, completeness), kind, (*self.classes, part_class))


def parse_parts(text: str, scope: NameScope = NameScope.TYPED) -> list[Part]:
    """Return the parts that a method's `text` names, in order. A leading preset is expanded."""
    terms = _parse_terms(text)
    may_be_preset = not terms[0].call and terms[0].name.lower() in PRESETS
    candidates = [
        _find_candidates(term.name, scope, may_be_preset and not index) for index, term in enumerate(terms)
    ]
    parts = _create_parts(terms, candidates, requires_descriptor=True)
    if len(parts) == len(terms):
        return parts
    preset = terms[0].name
    if not re.fullmatch("(matcher)?(local features)?(reranker)*", "".join(part.kind for part in parts)):
        raise InputError(
            f"only a matcher may follow the preset {preset!r}, as in '{preset} | ssd', "
            "and then local features and re-rankers"
        )
    return apply_overrides(parse_preset_parts(preset.lower()), parts)


def parse_preset_parts(name: str) -> list[Part]:
    """Return the parts of the preset `name`. They are built-ins, whichever plug-ins are loaded."""
    return parse_parts(PRESETS[name], NameScope.BUILT_IN)


def parse_view_parts(stored_text: str) -> list[Part]:
    """Return the parts of a view from `str(view)`."""
    terms = _parse_terms(stored_text)
    candidates = [_find_candidates(term.name, NameScope.STORED) for term in terms]
    return _create_parts(terms, candidates, requires_descriptor=False)


def parse_parts_of_kind(stored_text: str, kind: str) -> list[Part]:
    """Return the parts from `str(part)`, where `kind` is `part.kind`. A union of layouts has several."""
    terms = _parse_terms(stored_text)
    candidates = [
        [candidate for candidate in _find_candidates(term.name, NameScope.STORED) if candidate.kind == kind]
        for term in terms
    ]
    return _create_parts(terms, candidates, requires_descriptor=False)


def replace_names(text: str, replacements: Mapping[str, str]) -> str:
    """Replace the names of parts in a generated text form or identity, but not strings or parameter names."""
    return _STRING_OR_NAME.sub(lambda match: replacements.get(match[0], match[0]), text)


def qualify_shadowed_names(stored_text: str) -> str:
    """Qualify the built-ins that a loaded plug-in shadows, so that the text means the same when typed."""
    shadowed_names = get_plugin_names() & UNQUALIFIED_BUILT_IN_NAMES
    replacements = {name: f"{BUILT_IN_NAMESPACE}.{name}" for name in shadowed_names}
    return replace_names(stored_text, replacements) if replacements else stored_text


def qualify_format_1_names(text: str) -> str:
    """Migrate a text form or an identity from release 0.1, where the names that 0.2 took meant plug-ins."""
    return replace_names(text, {name: f"{PLUGIN_NAMESPACE}.{name}" for name in BUILT_IN_NAMES_ADDED_IN_0_2})


def apply_overrides(parts: Sequence[Part], overrides: Sequence[Part]) -> list[Part]:
    """Return a preset's `parts` with `overrides`, which replace re-rankers by name and the rest by kind."""

    def get_role(part: Part) -> str:
        return part.get_qualified_name() if part.kind == "reranker" else part.kind

    replacements, existing_roles = {get_role(part): part for part in overrides}, set(map(get_role, parts))
    added = [part for part in overrides if get_role(part) not in existing_roles]
    return [replacements.get(get_role(part), part) for part in parts] + added


def _parse_terms(text: str) -> list[_Term]:
    if len(text) > MAX_TEXT_LENGTH:
        raise InputError(f"a method's text is limited to {MAX_TEXT_LENGTH} characters")
    try:
        statements = ast.parse(_SPACE_EQUIVALENTS.sub(" ", text).strip()).body
        first, *rest = (term for statement in statements for term in _collect_terms(statement, ";"))
    except SyntaxError, ValueError, RecursionError, MemoryError:
        raise InputError(
            f"cannot read the method {text!r}: give a preset ({', '.join(PRESETS)}), "
            "a .toml or .json file, or parts as in 'grid(3) | moments + wavelet | ssd'"
        ) from None
    return [first, *rest]


def _collect_terms(node: ast.AST, operator: str) -> list[_Term]:
    call = node if isinstance(node, ast.Call) else None
    match call.func if call else node:
        case ast.Expr(value):
            return _collect_terms(value, operator)
        case ast.BinOp(left, ast.Add() | ast.BitOr() as infix, right) if not call:
            symbol = "+" if isinstance(infix, ast.Add) else "|"
            return _collect_terms(left, operator) + _collect_terms(right, symbol)
        case ast.Name(name):
            return [_Term(operator, name, call)]
        case ast.Attribute(ast.Name(namespace), name) if namespace in (BUILT_IN_NAMESPACE, PLUGIN_NAMESPACE):
            return [_Term(operator, f"{namespace}.{name}", call)]
    raise SyntaxError


def _find_candidates(name: str, scope: NameScope, is_preset: bool = False) -> list[_Candidate]:
    """Return what `name` can mean, with one candidate for each kind. `is_preset` adds the preset."""
    classes = _find_classes(name, scope)
    # Installed plug-ins can be slow to import, so they are loaded only if they can change the result.
    if (scope is NameScope.TYPED and "." not in name) or (not classes and scope is not NameScope.BUILT_IN):
        load_entry_points()
        classes = _find_classes(name, scope)
    by_kind = {part.kind: part for part in sorted(classes, key=lambda part: not part.is_built_in())}
    if by_kind or is_preset:
        return [_Candidate(_PRESET_KIND, None)] * is_preset + list(map(_Candidate._make, by_kind.items()))
    if scope is NameScope.TYPED and name.lower() in PRESETS:
        raise InputError(f"the preset {name.lower()!r} is a whole method, so it can only come first")
    known_names = [*(part.name for part in get_registered_parts()), *PRESETS]
    similar = difflib.get_close_matches(name.lower(), known_names, n=1)
    hint = f"did you mean {similar[0]!r}?" if similar else f"the presets are {', '.join(PRESETS)}."
    if name.rpartition(".")[2] in known_names:
        hint = "the part of that name is in another namespace."
    raise InputError(f"unknown method or part {name!r}: {hint} If it is a plug-in, load it with --plugin")


def _find_classes(name: str, scope: NameScope) -> list[type[Part]]:
    """Return the registered classes that have `name` or, if there are none, `name` in lower case."""
    unqualified_name = name.rpartition(".")[2]
    classes = [part for part in get_registered_parts() if part.name == unqualified_name]
    if not classes and name != name.lower():
        return _find_classes(name.lower(), scope)
    if name != unqualified_name:
        return [part for part in classes if part.get_qualified_name() == name]
    if scope is NameScope.STORED:
        return [part for part in classes if part.get_stored_name() == name]
    return [part for part in classes if scope is NameScope.TYPED or part.is_built_in()]


def _create_parts(
    terms: Sequence[_Term], candidates: Sequence[Sequence[_Candidate]], requires_descriptor: bool
) -> list[Part]:
    """Select a candidate for each term by the Viterbi algorithm, and instantiate it. A preset has no part."""
    paths = [_Path((0, 0, 0), "start", ())]
    for index, (term, alternatives) in enumerate(zip(terms, candidates, strict=True)):
        ends_method = requires_descriptor and index == len(terms) - 1
        # The second best path to each candidate is kept to detect a tie.
        paths = [
            extended
            for candidate in alternatives
            for extended in _select_best_two([path.extend(term, candidate, ends_method) for path in paths])
        ]
    best, *others = _select_best_two(paths)
    # A path that violates the grammar gets a more specific error from the caller.
    if others and others[0].cost == best.cost and not best.cost[0]:
        differing = zip(terms, best.classes, others[0].classes, strict=True)
        names = ", ".join({term.name: None for term, first, second in differing if first is not second})
        raise InputError(f"the method is ambiguous: parts of several kinds are named {names}; rename one")
    return [_create_part(part, term.call) for part, term in zip(best.classes, terms, strict=True) if part]


def _select_best_two(paths: Sequence[_Path]) -> list[_Path]:
    return sorted(paths, key=lambda path: path.cost)[:2]


def _create_part(part_class: type[Part], call: ast.Call | None) -> Part:
    name = part_class.name
    if missing_methods := part_class.__abstractmethods__:
        raise InputError(f"{name} must define {', '.join(sorted(missing_methods))}")
    if not call:
        return part_class()
    new_names = part_class.get_renamed_parameters()
    keywords = {new_names.get(key := str(keyword.arg), key): keyword.value for keyword in call.keywords}
    try:
        values = [ast.literal_eval(value) for value in call.args]
        parameters = {key: ast.literal_eval(value) for key, value in keywords.items()}
    except ValueError, TypeError, OverflowError, RecursionError:
        raise InputError(f"{name}: parameters must be numbers, 'quoted text', True or False") from None
    if len(parameters) < len(call.keywords):
        raise InputError(f"{name}: a parameter is given twice")
    return part_class(*values, **parameters)
