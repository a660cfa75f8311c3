"""`Method`, the immutable configuration of a search, and its conversion from text, TOML and JSON."""

import json
import os
import tomllib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, ValidationError

from cbirfw.core.output import escape_unprintable
from cbirfw.core.parts import (
    RENAMED_PARAMETERS,
    Part,
    cache_by_identity,
    format_validation_error,
    get_registered_parts,
)
from cbirfw.errors import InputError
from cbirfw.layouts import Layout
from cbirfw.local import LocalFeatures, Sift
from cbirfw.matchers import Kernel, Matcher
from cbirfw.methods.presets import PRESETS
from cbirfw.methods.syntax import (
    MAX_TEXT_LENGTH,
    NameScope,
    apply_overrides,
    parse_parts,
    parse_preset_parts,
    qualify_shadowed_names,
    replace_names,
)
from cbirfw.methods.view import LocalFeatureView, View, make_part_order_error
from cbirfw.rerankers import Reranker, Verify

_PARSER_BY_SUFFIX = {".toml": tomllib.loads, ".json": json.loads}

type MethodLike = Method | str | os.PathLike[str]
"""A `Method`, a preset's name, a text form, or the path of a TOML or JSON method file."""
_Terms = Annotated[list[str], BeforeValidator(lambda terms: terms if isinstance(terms, list) else [terms])]


class Method(BaseModel):
    """The configuration of a search: views, a matcher and re-rankers. `str(method)` is its text form.

    >>> str(Method.parse("hsiao").view)
    'whole | dct'
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    view: View
    """The view for queries without a box."""
    box_view: View | None = None
    """The view for queries with a box; None means `view`."""
    matcher: Matcher = Kernel()
    """The matcher."""
    rerankers: tuple[Reranker, ...] = ()
    """The re-rankers, in the order of application."""
    local_features: LocalFeatures = Sift()
    """The local features for a re-ranker such as `verify`. Without that re-ranker they are not stored."""

    @classmethod
    def of(cls, *parts: Part) -> Method:
        """Return the method that consists of `parts`. The default matcher is `Kernel()`.

        Args:
            parts: in the order of the text form. A layout after a descriptor starts the box view.

        >>> str(Method.of(Grid(4), Histogram(), SSD()))
        'grid(n=4) | histogram | ssd'
        """
        for part in parts:
            if not isinstance(part, Part):
                raise InputError(f"a method is made of parts such as Grid(3) or SSD(), not {part!r}")
        _require_distinct_names(parts)
        local_parts = [part for part in parts if part.kind == LocalFeatures.kind]
        view_parts = [part for part in parts if part.kind != LocalFeatures.kind]
        trailing_parts = dict[str, list[Part]](reranker=[], matcher=[])
        for kind, parts_of_kind in trailing_parts.items():
            while view_parts and view_parts[-1].kind == kind:
                parts_of_kind.insert(0, view_parts.pop())
        kinds = [part.kind for part in view_parts]
        split = next((i for i in range(1, len(kinds)) if kinds[i] == "layout" != kinds[i - 1]), None)
        parts_by_view = [view_parts[:split], view_parts[split:]] if split else [view_parts]
        views = list(map(View.from_parts, parts_by_view))
        if trailing_parts["matcher"][1:] or not all(view.descriptors for view in views):
            raise make_part_order_error(parts)
        fields = dict(zip(("view", "box_view"), views, strict=False))
        matcher = next(iter(trailing_parts["matcher"]), Kernel())
        rerankers = [part for part in trailing_parts["reranker"] if isinstance(part, Reranker) and part.depth]
        local_features = local_parts[-1] if local_parts else Sift()
        ranking_fields = {"matcher": matcher, "rerankers": rerankers, "local_features": local_features}
        method = cls.model_validate(fields | ranking_fields)
        if local_parts[1:] or (local_parts and not method.verifier):
            raise InputError(
                "a method has one kind of local features, and verify after them: 'sift | verify'"
            )
        return method.check_serializable()

    @classmethod
    def parse(cls, text: str) -> Method:
        """Return the method that `text` describes. The text is never evaluated.

        Args:
            text: a preset's name or a text form.

        >>> Method.parse("grid(4) | histogram | ssd").matcher == SSD()
        True
        """
        if not isinstance(text, str):
            raise InputError(f"a method's text form is text, not {text!r}")
        return _get_preset(text) if text in PRESETS else cls.of(*parse_parts(text))

    @classmethod
    def parse_stored(cls, text: str) -> Method:
        """Parse text from an index or a saved search. Unlike in `parse`, no plug-in shadows a built-in.

        :meta private:
        """
        return _get_preset(text) if text in PRESETS else cls.of(*parse_parts(text, NameScope.STORED))

    @property
    def views(self) -> list[View]:
        """The distinct views that an index stores for this method."""
        return list(
            {str(view): view for has_box in (False, True) for view in self.get_search_views(has_box)}.values()
        )

    @cache_by_identity
    def get_search_views(self, has_box: bool) -> tuple[View, ...]:
        """Return the views that a search reads, the ranked one first. `has_box` is whether it has a box.

        :meta private:
        """
        ranked_view = (has_box and self.box_view) or self.view
        views = [ranked_view, ranked_view.coordinates_view if has_box else None, self.local_view]
        views += [
            get_view(reranker)
            for reranker in self.rerankers
            for get_view in (get_reranker_view, get_candidate_view)
        ]
        return tuple(filter(None, views))

    @property
    def verifier(self) -> Verify | None:
        """The re-ranker that does spatial verification with local features, or None."""
        return next((reranker for reranker in self.rerankers if isinstance(reranker, Verify)), None)

    @property
    def local_view(self) -> View | None:
        """The view of `local_features`; None without a `verifier`."""
        return LocalFeatureView(features=self.local_features) if self.verifier else None

    @property
    def supports_text(self) -> bool:
        """Whether it accepts text queries."""
        return self.view.supports_text

    @cache_by_identity
    def get_stored_text(self) -> str:
        """Return the text form for `parse_stored`. It is the same in every process, so it can be a key.

        :meta private:
        """
        views = f"{self.view}; {self.box_view}" if self.box_view else self.view
        return " | ".join(map(str, [views, *self.ranking_parts]))

    def spelled_out(self) -> str:
        """Return the text form with any preset expanded into its parts.

        >>> Method.parse("hsiao").spelled_out()
        'whole | dct; five | dct | best_region'
        """
        return qualify_shadowed_names(self.get_stored_text())

    def check_serializable(self) -> Method:
        """Return this method, or raise InputError if its stored text could not be parsed.

        :meta private:
        """
        if (length := len(self.spelled_out())) > MAX_TEXT_LENGTH:
            raise InputError(
                f"a method's text is limited to {MAX_TEXT_LENGTH} characters, "
                f"and this one has {length} with its parameters' names spelled out"
            )
        if any(map(_has_name_of_other_plugin, self.ranking_parts)):
            parse_parts(self.get_stored_text(), NameScope.STORED)  # It raises if the text is ambiguous.
        return self

    @property
    def ranking_parts(self) -> list[Part]:
        """The parts after the views: the matcher, any local features and the re-rankers."""
        return [self.matcher, *([self.local_features] if self.verifier else []), *self.rerankers]

    def __str__(self) -> str:
        abbreviations = []
        for name in PRESETS:
            preset = _get_preset(name)
            if (self.view, self.box_view) == (preset.view, preset.box_view):
                overrides = [part for part in self.ranking_parts if part not in preset.ranking_parts]
                reranker_classes = set(map(type, self.rerankers))
                disabled = [
                    type(reranker)(depth=0)
                    for reranker in preset.rerankers
                    if type(reranker) not in reranker_classes
                ]
                overridden = apply_overrides(preset.ranking_parts, overrides := [*overrides, *disabled])
                is_equal = [part for part in overridden if part not in disabled] == self.ranking_parts
                if is_equal and not any(map(_has_name_of_other_plugin, overrides)):
                    abbreviations.append(" | ".join([name, *(part.format_text() for part in overrides)]))
        if abbreviations:
            return min(abbreviations, key=len)
        parts = [*self.view.parts, *(self.box_view.parts if self.box_view else ()), *self.ranking_parts]
        display_names = {part.get_stored_name(): part.get_display_name() for part in parts}
        return replace_names(self.get_stored_text(), display_names)


def _has_name_of_other_plugin(part: Part) -> bool:
    """Return whether the position of `part` in the text is needed to tell it from a part of another kind."""
    return not part.is_built_in() and any(
        other.name == part.name and other.kind != part.kind and not other.is_built_in()
        for other in get_registered_parts()
    )


def _require_distinct_names(parts: Sequence[Part]) -> None:
    """Refuse two classes of one kind and stored name, whose features would share a table."""
    classes: dict[tuple[str, str], type[Part]] = {}
    for part in parts:
        for member in part.get_members() if isinstance(part, Layout) else (part,):
            if classes.setdefault((member.get_stored_name(), member.kind), type(member)) is not type(member):
                raise InputError(f"two different {member.kind} classes are named {member.name!r}; rename one")


@cache_by_identity
def get_reranker_view(reranker: Reranker) -> View | None:
    """Return the view of `reranker.view_parts()`, or None if it has none."""
    return View.from_parts(parts) if (parts := reranker.view_parts()) else None


@cache_by_identity
def get_candidate_view(reranker: Reranker) -> View | None:
    """Return the view in which `reranker` searches for extra candidates, or None if it has none."""
    return View.from_parts(parts) if (parts := reranker.lead_parts()) else None


@cache
def _get_preset(name: str) -> Method:
    return Method.of(*parse_preset_parts(name))


class _ViewFile(BaseModel):
    model_config = ConfigDict(extra="forbid")

    layout: _Terms = []
    descriptors: _Terms = []
    transforms: _Terms = []

    def format_view(self) -> str:
        return _join_terms(
            " | ", [_join_terms(" + ", self.layout), _join_terms(" + ", self.descriptors), *self.transforms]
        )


class _MethodFile(_ViewFile):
    method: str = ""
    box: _ViewFile = _ViewFile()
    matcher: str = ""
    local_features: str = ""
    rerankers: _Terms = []

    def format_method(self) -> str:
        views = _join_terms("; ", [self.format_view(), self.box.format_view()])
        return _join_terms(" | ", [self.method, views, self.matcher, self.local_features, *self.rerankers])


def _join_terms(operator: str, terms: Iterable[str]) -> str:
    return operator.join(term for term in terms if term.strip())


def _migrate_parameter_names(stored_text: str) -> str:
    """Return `stored_text` with current parameter names, so that it equals its method's `get_stored_text()`.

    A renamed parameter can be inherited by a plug-in, so the text is unchanged until its parts are loaded.
    """
    if any(f"{old_name}=" in stored_text for renamed in RENAMED_PARAMETERS.values() for old_name in renamed):
        with suppress(InputError):
            return Method.parse_stored(stored_text).get_stored_text()
    return stored_text


StoredMethodText = Annotated[str, AfterValidator(_migrate_parameter_names)]
"""The type of a pydantic field that holds a method's text in an index, a saved search or an app tab."""


def resolve_method(method: MethodLike) -> Method:
    """Return `method` as a `Method`, parsing its text or reading its file."""
    if isinstance(method, Method):
        return method.check_serializable()
    if not isinstance(method, str | os.PathLike):
        raise InputError(f"a method is a preset's name, a text form, a file or a Method, not {method!r}")
    file = Path(os.path.expanduser(method))
    is_method_file = file.suffix.lower() in _PARSER_BY_SUFFIX
    return _read_method_file(file) if is_method_file else Method.parse(os.fspath(method))


def to_method_list(methods: MethodLike | Iterable[MethodLike]) -> list[MethodLike]:
    """Return one or more `methods` as a list, unparsed, since one may name a plug-in that is not loaded."""
    is_one = isinstance(methods, str | Method) or not isinstance(methods, Iterable)
    return [methods] if is_one else list(methods)  # type: ignore[list-item, arg-type]


def _read_method_file(file: Path) -> Method:
    try:
        fields = _PARSER_BY_SUFFIX[file.suffix.lower()](file.read_text("utf-8-sig"))
        if not isinstance(fields, dict) or not fields:
            raise InputError(f"it needs some of the keys {', '.join(_MethodFile.model_fields)}")
        return Method.parse(_MethodFile.model_validate(fields).format_method())
    except OSError as error:
        problem = str(error.strerror)
    except UnicodeDecodeError:
        problem = "it is not UTF-8 text; save it as UTF-8"
    except ValidationError as error:
        problem = format_validation_error(error)
    except (ValueError, RecursionError) as error:
        problem = str(error)
    raise InputError(f"cannot read the method file {str(file)!r}: {escape_unprintable(problem)}")
