"""What a control asks for, as a message that outlasts a dropped connection, a reload and a restart."""

import json
import logging
from collections.abc import Callable
from dataclasses import fields
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, ValidationError, validate_call

from cbirfw import CbirError, Hit, InputError

Scope = Literal["tab", "folder", "query"]
"""What an action is about. It is applied only if that is still what it was when the user acted."""


class Message(BaseModel):
    number: int
    action: str
    """What `do` gave for the control."""
    values: list[Any] = []
    """What the user typed, chose or drew, if anything."""
    made_in: dict[str, str] = {}
    """The names of the folder and of the query that were on show."""
    from_field: bool = False
    """Whether the control has a place of its own for an error."""


class Envelope(BaseModel):
    """All that the browser has to say. It repeats each message until a frame acknowledges it."""

    thread: str = ""
    """The series in which the messages are numbered."""
    messages: list[Message] = []
    held: list[str] = []
    """The pictures that it need not be sent again."""
    key: str = ""
    turn: int = 0


class Action(NamedTuple):
    scope: Scope
    call: Callable[..., None]
    arguments: list[Any]


_ACTIONS: dict[str, Action] = {}


def action[Function: Callable[..., None]](scope: Scope) -> Callable[[Function], Function]:
    """Let the browser call a function. Its first argument is the session for "tab", and else the desk."""

    def register(function: Function) -> Function:
        checked = validate_call(config=ConfigDict(arbitrary_types_allowed=True))(function)
        _ACTIONS[function.__qualname__] = Action(scope, checked, [])
        return function

    return register


def do(function: Callable[..., None], *arguments: object) -> str:
    """For a control: call this action with these arguments, and then with the control's value."""
    assert function.__qualname__ in _ACTIONS
    return json.dumps([function.__qualname__, *arguments], default=_fields)


def _fields(hit: Hit) -> dict[str, Any]:
    return {field.name: getattr(hit, field.name) for field in fields(Hit)}


def read(message: Message) -> Action:
    try:
        name, *arguments = json.loads(message.action)
        return _ACTIONS[name]._replace(arguments=[*arguments, *message.values])
    except ValueError, TypeError, KeyError:
        raise InputError("this page is from another version of the app; reload it") from None


def explained(error: Exception) -> str:
    """A failure as a sentence for the page. A fault's traceback goes to the terminal."""
    if isinstance(error, CbirError):
        return sentence(str(error))
    if isinstance(error, ValidationError):
        return "That value cannot be used here."
    logging.getLogger("cbirfw").error("unexpected error", exc_info=error)
    return f"Something went wrong ({type(error).__name__}). The terminal says more; your marks are kept."


def sentence(text: str) -> str:
    """One of the library's messages, with a capital and a full stop. A part's name keeps its case."""
    first = text.partition(" ")[0]
    return (text[0].upper() + text[1:] if first.isalpha() else text) + ("" if text[-1:] in ".?" else ".")
