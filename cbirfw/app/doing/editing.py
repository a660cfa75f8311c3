"""The researcher's changes to a method's parts."""

import ast
from typing import Any, NamedTuple

from cbirfw import InputError, Method
from cbirfw.app.actions import action
from cbirfw.app.desk import Desk
from cbirfw.app.doing.choosing import use
from cbirfw.core.parts import Part
from cbirfw.core.plugins import get_parts_of_kind
from cbirfw.rerankers import Verify

_ONE_ONLY = ("matcher", "local features")
_OPTIONAL = ("transform", "reranker")


class Stage(NamedTuple):
    """A method's parts of one kind, in one of its sections."""

    section: str
    kind: str
    parts: list[Part]

    @property
    def name(self) -> str:
        return f"{self.section}: {self.kind}"

    @property
    def holds_one(self) -> bool:
        return self.kind in _ONE_ONLY


def stages(method: Method) -> list[Stage]:
    """In the order of the text form."""
    views = {"Whole-image view": method.view, "Box view": method.box_view}
    sections = [
        (name, view.parts, ("layout", "descriptor", "transform")) for name, view in views.items() if view
    ]
    ending = ("matcher", "local features", "reranker") if method.verifier else ("matcher", "reranker")
    return [
        Stage(section, kind, [part for part in parts if part.kind == kind])
        for section, parts, kinds in [*sections, ("Matching", method.ranking_parts, ending)]
        for kind in kinds
    ]


def required(kind: type[Part]) -> list[str]:
    return [name for name in kind.get_parameter_names() if kind.model_fields[name].is_required()]


@action("folder")
def add_part(desk: Desk, stage: str, name: str) -> None:
    """A part that needs values waits as a draft until it has them all."""
    _complete(desk, stage, name, {})


@action("folder")
def fill_in(desk: Desk, parameter: str, value: Any) -> None:
    if desk.draft:
        stage, name, values = desk.draft
        _complete(desk, stage, name, values | {parameter: _read(_kind(desk, stage, name), parameter, value)})


@action("folder")
def drop_draft(desk: Desk) -> None:
    desk.draft = None


@action("folder")
def remove_part(desk: Desk, stage_name: str, number: int, name: str) -> None:
    stage = _stage(desk, stage_name)
    _part(stage, number, name)
    if len(stage.parts) == 1 and stage.kind not in _OPTIONAL:
        raise InputError(f"a method needs a {stage.kind}: add the new one before you remove the last")
    _replace(desk, stage, stage.parts[:number] + stage.parts[number + 1 :])


@action("folder")
def tune(desk: Desk, stage_name: str, number: int, name: str, parameter: str, value: Any) -> None:
    stage = _stage(desk, stage_name)
    part = _part(stage, number, name)
    tuned = type(part)(**dict(part) | {parameter: _read(type(part), parameter, value)})
    _replace(desk, stage, [*stage.parts[:number], tuned, *stage.parts[number + 1 :]])


@action("folder")
def drop_box_view(desk: Desk) -> None:
    use(desk, desk.chosen.model_copy(update={"box_view": None}).spelled_out())


def _complete(desk: Desk, stage_name: str, name: str, values: dict[str, Any]) -> None:
    stage, kind = _stage(desk, stage_name), _kind(desk, stage_name, name)
    if values.keys() >= set(required(kind)):
        _replace(desk, stage, [*([] if stage.holds_one else stage.parts), kind(**values)])
        desk.draft = None
    else:
        desk.draft = stage_name, name, values


def _replace(desk: Desk, changed: Stage, new: list[Part]) -> None:
    parts = [part for stage in stages(desk.chosen) for part in (new if stage == changed else stage.parts)]
    if not any(isinstance(part, Verify) for part in parts):
        parts = [part for part in parts if part.kind != "local features"]
    use(desk, Method.of(*parts).spelled_out())


def _stage(desk: Desk, name: str) -> Stage:
    for stage in stages(desk.chosen):
        if stage.name == name:
            return stage
    raise InputError("the method has changed meanwhile")


def _part(stage: Stage, number: int, name: str) -> Part:
    if [part.name for part in stage.parts[number : number + 1]] != [name]:
        raise InputError("the method has changed meanwhile")
    return stage.parts[number]


def _kind(desk: Desk, stage: str, name: str) -> type[Part]:
    if not (kind := get_parts_of_kind(_stage(desk, stage).kind).get(name)):
        raise InputError(f"there is no part {name!r}")
    return kind


def _read(kind: type[Part], parameter: str, value: Any) -> Any:
    """A field's text as a value. Only a parameter that is plain text is taken as it stands."""
    schema = kind.model_json_schema()["properties"].get(parameter, {})
    if not isinstance(value, str) or schema.get("type") == "string":
        return value
    try:
        return ast.literal_eval(value.strip())
    except SyntaxError, ValueError, TypeError, RecursionError:
        form = (
            "a number" if schema.get("type") in ("integer", "number") else "as in Python, with text in quotes"
        )
        raise InputError(f"cannot read {value!r}: write {form}") from None
