"""What pages are made of. Text is always set as text, never as HTML, so no name needs escaping."""

import base64
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

from PIL import Image

from cbirfw import CbirError
from cbirfw.app.actions import explained
from cbirfw.core.output import escape_unprintable
from cbirfw.images import encode_jpeg


class Illustration(NamedTuple):
    name: str
    """It differs whenever the pixels do. The browser is sent each picture once."""
    draw: Callable[[], Image.Image | bytes]

    def source(self) -> str | None:
        """None if its file has gone."""
        try:
            drawn = self.draw()
        except CbirError:
            return None
        jpeg = drawn if isinstance(drawn, bytes) else encode_jpeg(drawn)
        return f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}"


@dataclass
class Element:
    tag: str
    attributes: dict[str, str]
    children: list[Element | str]
    picture: Illustration | None = None

    def when(self, condition: object) -> Element | None:
        return self if condition else None

    def walk(self) -> Iterator[Element]:
        yield self
        for child in self.children:
            if isinstance(child, Element):
                yield from child.walk()

    def data(self, censored: Callable[[str], str]) -> list[Any]:
        attributes = {name: censored(value) for name, value in self.attributes.items()}
        children = [censored(one) if isinstance(one, str) else one.data(censored) for one in self.children]
        return [self.tag, attributes, children]


Child = Element | str | None
Attribute = str | float | None


def el(selector: str, /, *children: Child, **attributes: Attribute) -> Element:
    """As in `el("p.hint", "Some text", aria_live="polite")`. None and False leave a thing out.

    An element keeps its place in the browser, with its focus and typed text, while its `key` is the same.
    """
    tag, *classes = selector.split(".")
    named = {"class": " ".join(filter(None, classes)) or None} | attributes
    given = {
        name.replace("_", "-"): value
        for name, value in named.items()
        if value is not None and value is not False
    }
    return Element(
        tag or "div",
        {name: "" if value is True else escape_unprintable(str(value)) for name, value in given.items()},
        [escape_unprintable(child) if isinstance(child, str) else child for child in children if child],
    )


def row(*children: Child) -> Element:
    return el(".row", *children)


def hint(text: str) -> Element:
    return el("p.hint", text)


def note(text: str, *controls: Child, kind: str = "info") -> Element:
    """`kind` is "info", "warning" or "error"."""
    return el(f".note.{kind}", el("p", text), *controls, role="alert" if kind == "error" else "status")


def section(title: str, *children: Child, key: str | None = None, is_open: bool = False) -> Element:
    """It folds. After it first appears, the user decides whether it is open."""
    return el("details", el("summary", title), el(".stack", *children), key=key or title, open=is_open)


def terms(meanings: Mapping[str, str]) -> Element:
    """A list in two columns. A term with no meaning is left out."""
    lines = ((el("dt", term), el("dd", meaning)) for term, meaning in meanings.items() if meaning)
    return el("dl", *chain.from_iterable(lines))


def guarded[Subject](draw: Callable[[Subject], Element], subject: Subject) -> Element:
    """A part of the page or, in its place, why it cannot be shown."""
    try:
        return draw(subject)
    except Exception as error:
        return note(explained(error), kind="error")


def image(picture: Illustration) -> Element:
    element = el("img", alt="", draggable="false", data_picture=picture.name, key=picture.name)
    element.picture = picture
    return element


def button(
    label: str,
    action: str,
    kind: str = "",
    *,
    name: str | None = None,
    keys: str | None = None,
    pressed: bool | None = None,
    repeats: bool = False,
    **attributes: Attribute,
) -> Element:
    """`name` says what a sign means, and `keys` press it.

    Unless it `repeats`, a double click is one click. With `data_once`, so are any two quick presses.
    """
    return el(
        f"button.{kind}",
        label,
        **{"key": name or label, "title": name, "aria_label": name} | attributes,
        aria_pressed=None if pressed is None else str(pressed).lower(),
        data_action=action,
        data_keys=keys,
        data_repeats=repeats,
    )


def text_field(
    label: str,
    value: str,
    action: str,
    *,
    suggestions: Sequence[str] = (),
    submit: str | None = None,
    tag: str = "input",
    **attributes: Attribute,
) -> Element:
    """It is sent on Enter, and on leaving it or, if it has a `submit` button, on pressing that."""
    menu = f"cbirfw-{label}".replace(" ", "-") if suggestions else None
    return _field(
        label,
        el(tag, **_control(label, value, action), data_waits=bool(submit), list=menu, **attributes),
        el("button.submit", submit, type="button") if submit else None,
        el("datalist", *(el("option", value=text) for text in suggestions), id=menu) if menu else None,
    )


def menu(label: str, options: Mapping[str, str], value: str, action: str) -> Element:
    """`options` maps values to what is shown for them. Any other `value` is shown, but cannot be chosen."""
    shown = dict(options) | {value: options.get(value, value)}
    choices = (
        el("option", text, value=one, key=one, disabled=one not in options) for one, text in shown.items()
    )
    return _field(label, el("select", *choices, **_control(label, value, action)))


def slider(label: str, value: float, action: str, caption: Child) -> Element:
    control = el("input", type="range", min=0, max=max(1, value), step=0.05, **_control(label, value, action))
    return _field(label, control, el("span.share", f"{value:.2f}"), caption)


def toggle(label: str, on: bool, action: str, title: str | None = None) -> Element:
    control = el("input", type="checkbox", **_control(label, "on" if on else "", action))
    return el(".field.toggle", el("label", control, label, title=title), _problem(), key=label)


def file_button(label: str, action: str, accept: str | None = None) -> Element:
    control = el("input", type="file", accept=accept, aria_label=label, data_action=action)
    return el(".field", el("label.upload", label, control), _problem(), key=label)


def _field(label: str, *controls: Child) -> Element:
    return el(".field", el("span.label", label), el(".line", *controls), _problem(), key=label)


def _control(label: str, value: str | float, action: str) -> dict[str, Attribute]:
    return {"aria_label": label, "data_value": value, "data_action": action}


def _problem() -> Element:
    """Where the browser puts the reason if the field's value is refused."""
    return el("p.problem", role="alert")
