"""Choosing a method, and preparing the index for it."""

from contextlib import suppress
from typing import Any

from cbirfw import InputError, Method, SearchState
from cbirfw.app.actions import action, sentence
from cbirfw.app.desk import Desk, without_words
from cbirfw.app.methods import OFFERS, RECOMMENDED
from cbirfw.methods.presets import DEFAULT_PRESET


@action("folder")
def use(desk: Desk, text: str) -> None:
    """At once if it is ready. Otherwise the search goes on as it is until it has been prepared."""
    if not text.strip():
        raise InputError("a method cannot be empty")
    method = desk.method(text).spelled_out()
    if str(desk.method(text)) not in OFFERS:
        desk.arrange(own_methods=tuple(dict.fromkeys([*desk.work.own_methods, method])))
    desk.arrange(wanted=None if desk.is_ready(method) else method)
    if not desk.work.wanted and method != desk.state.method:
        _switch(desk, method)


@action("folder")
def use_typed_method(desk: Desk, text: str) -> None:
    """Call `use` for text that the user typed, in which a plug-in shadows a built-in of its name."""
    use(desk, Method.parse(text).spelled_out() if text.strip() else text)


@action("folder")
def compare(desk: Desk, text: str) -> None:
    """With "", to nothing."""
    desk.arrange(rival=desk.method(text).spelled_out() if text else None)


@action("folder")
def prepare(desk: Desk, text: str) -> None:
    desk.access.require(desk.access.is_welcome)
    if not desk.is_ready(text):
        desk.collection.prepare(desk.method(text), desk.title(text))


@action("folder")
def adopt(desk: Desk, text: str) -> None:
    """Use it, and prepare it without asking again."""
    use(desk, text)
    prepare(desk, text)


@action("folder")
def give_up(desk: Desk, text: str) -> None:
    """A method that is not prepared."""
    work = desk.work
    desk.arrange(wanted=None if work.wanted == text else work.wanted)
    desk.arrange(rival=None if work.rival == text else work.rival)
    if desk.state.method == text:
        use(desk, best_ready(desk))


def best_ready(desk: Desk) -> str:
    """The index's own method, unless that is only the default and the recommended one has been prepared."""
    with suppress(InputError):  # It may need a plug-in that is not loaded.
        own = str(desk.index.method)
        return RECOMMENDED if own == DEFAULT_PRESET and desk.is_ready(RECOMMENDED) else own
    return DEFAULT_PRESET


def offer_stored_methods(desk: Desk) -> None:
    """The index may hold methods of the user's own that this tab has not met."""
    presets = {desk.method(name).spelled_out() for name in OFFERS}
    stored = [text for text in desk.index.methods if text not in presets]
    desk.arrange(own_methods=tuple(dict.fromkeys([*desk.work.own_methods, *stored])))


def forget_unknown_methods(desk: Desk) -> None:
    """Kept work may name a plug-in that is not loaded now. Its marks go on under another method."""
    work, problems = desk.work, {}
    steps = (*work.state.earlier, work.state)
    for text in {work.wanted, work.rival, *work.own_methods, *(step.method for step in steps)}:
        try:
            desk.method(text) if text else None
        except InputError as error:
            problems[text] = sentence(str(error))
    if not problems:
        return
    stand_in = desk.method(best_ready(desk))

    def usable(step: SearchState) -> SearchState:
        if step.method not in problems:
            return step
        words = {} if stand_in.supports_text else without_words(step)
        return step.copy_with(method=stand_in.spelled_out(), weights=None, **words)

    state = usable(work.state).copy_with(earlier=tuple(map(usable, work.state.earlier)))
    desk.arrange(
        state=state,
        screen=work.screen if state.has_query else "collection",
        idle_words=work.idle_words if state.text else work.state.text or work.idle_words,
        own_methods=tuple(text for text in work.own_methods if text not in problems),
        **{name: None for name in ("wanted", "rival") if getattr(work, name) in problems},
    )
    if work.state.method in problems:
        desk.tell(f"{problems[work.state.method]} The search goes on with {desk.title()}.")


def _switch(desk: Desk, method: str) -> None:
    state, work, reads = desk.state, desk.work, desk.method(method).supports_text
    words = work.idle_words or state.text
    desk.arrange(idle_words=None if reads else words)
    if reads and work.idle_words and work.screen == "collection" and state.has_query:
        desk.start(method=method, text=words)  # They were typed away from the last search.
        return
    changes: dict[str, Any] = {"text": words} if reads else without_words(state)
    asked = state.change_query(method=method, **changes)
    stays = asked.text == state.text and work.screen != "matches"
    desk.ask(asked, **{"screen": work.screen} if stays else {})
    if state.text and not reads:
        instead = "it searches by a picture alone" if asked.images else "choose a picture"
        desk.tell(f"{desk.title()} cannot read words, so {instead}. They are kept for a method that can.")
