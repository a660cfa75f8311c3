"""The researcher's panel: the weights, a second method, and every part and parameter of the method."""

from itertools import groupby
from typing import Any

from cbirfw import Descriptor
from cbirfw.app import methods
from cbirfw.app.actions import do
from cbirfw.app.desk import Desk
from cbirfw.app.doing import asking, choosing, editing
from cbirfw.app.doing.editing import Stage
from cbirfw.app.drawing import pictures
from cbirfw.app.drawing.elements import (
    Child,
    Element,
    button,
    el,
    guarded,
    hint,
    menu,
    row,
    section,
    slider,
    text_field,
    toggle,
)
from cbirfw.core.parts import Part
from cbirfw.core.plugins import get_parts_of_kind

_KINDS = {"reranker": "re-ranker"}


def panel(desk: Desk) -> list[Child]:
    method, rival = desk.chosen, desk.work.rival
    known = [
        desk.method(text).spelled_out()
        for text in (*methods.OFFERS, *desk.work.own_methods, *filter(None, [rival]))
    ]
    rivals = {"": "Nothing"} | {text: desk.title(text) for text in known}
    sections = groupby(editing.stages(method), lambda stage: stage.section)
    return [
        guarded(_sliders, desk) if desk.is_ready() else None,
        menu("Compare with", rivals, rival or "", do(choosing.compare)),
        *(section(title, *(_stage(desk, stage) for stage in stages)) for title, stages in sections),
        button("Use one view for boxes too", do(editing.drop_box_view)) if method.box_view else None,
        text_field(
            "Text form",
            method.spelled_out(),
            do(choosing.use_typed_method),
            tag="textarea",
            spellcheck="false",
        ),
    ]


def _sliders(desk: Desk) -> Element:
    """Under `hsiao`, these are the paper's four."""
    features, weights = desk.features(desk.state), desk.weights(desk.state)
    shares = pictures.by_feature(desk.search().weights) if desk.state.has_query else {}
    source = "with the marks" if desk.state.active_marks else "of the distance"

    def line(name: str) -> Element:
        share = f"{shares[name]:.0%} {source}" if name in shares else ""
        weight = weights.get(name, 1.0)
        return slider(f"Weight of {name}", weight, do(asking.weigh, name), hint(share))

    return el(".weights", *map(line, features if len(features) > 1 else ()))


def _stage(desk: Desk, stage: Stage) -> Element:
    kind, add = _KINDS.get(stage.kind, stage.kind), do(editing.add_part, stage.name)
    known = {name: name for name in get_parts_of_kind(stage.kind)}
    if stage.holds_one:
        picker = menu(kind.capitalize(), known, stage.parts[0].get_display_name(), add)
    else:
        picker = menu(f"Add a {kind}", {"": "…"} | known, "", add)
    parts = (_part(stage, number, part) for number, part in enumerate(stage.parts))
    return el(".stage.stack", picker, _draft(desk, stage), *parts, key=stage.name)


def _part(stage: Stage, number: int, part: Part) -> Element:
    values, has_fit = part.model_dump(mode="json"), isinstance(part, Descriptor) and part.needs_fit
    controls = (
        _control(type(part), name, values[name], do(editing.tune, stage.name, number, part.name, name))
        for name in part.get_parameter_names()
        if name != "fit_on" or has_fit
    )
    remove = button(
        "✕", do(editing.remove_part, stage.name, number, part.name), "link", name=f"Remove {part.name}"
    )
    return el(
        ".part.stack", None if stage.holds_one else row(el("b", part.name), remove), *controls, key=part.name
    )


def _draft(desk: Desk, stage: Stage) -> Child:
    if not desk.draft or desk.draft[0] != stage.name:
        return None
    _, name, values = desk.draft
    kind = get_parts_of_kind(stage.kind)[name]
    controls = (
        _control(kind, field, values.get(field, ""), do(editing.fill_in, field))
        for field in editing.required(kind)
    )
    heading = row(
        el("b", f"{name} needs:"), button("✕", do(editing.drop_draft), "link", name=f"Do not add {name}")
    )
    return el(".part.stack", heading, *controls, key="draft")


def _control(kind: type[Part], name: str, value: Any, action: str) -> Element:
    """A `value` of "" is one that has yet to be given."""
    schema, label = kind.model_json_schema()["properties"][name], f"{kind.name}: {name}".replace("_", " ")
    is_text, meaning = schema.get("type") == "string", schema.get("description")
    written = str if is_text or value == "" else repr
    if schema.get("type") == "boolean" and value != "":
        return toggle(label, value, action, meaning)
    if options := schema.get("enum", [False, True] if schema.get("type") == "boolean" else None):
        return menu(
            label, {written(option): str(option) for option in [value, *options]}, written(value), action
        )
    return text_field(label, written(value), action, title=meaning)
