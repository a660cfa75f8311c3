"""Making and changing the query."""

from typing import Literal

from cbirfw import Hit, ImageLike, InputError, Match, QueryImage, SearchState
from cbirfw.app.actions import action
from cbirfw.app.browsing import filters_of
from cbirfw.app.desk import Desk
from cbirfw.app.doing.choosing import use
from cbirfw.app.methods import OFFERS, RECOMMENDED
from cbirfw.core.boxes import Box, validate_box
from cbirfw.core.paths import normalize_filter_patterns

Filter = Literal["within", "taken", "camera", "added"]


@action("folder")
def search_by(desk: Desk, hit: Hit) -> None:
    image = _as_query(desk, hit)
    is_repeated = [one.identity for one in desk.state.images] == [image.identity]
    if is_repeated and not (desk.state.marks or desk.state.has_box or desk.state.text):
        desk.arrange(screen="results", adding=False)
    else:
        desk.start(images=(image,))


@action("folder")
def add_picture(desk: Desk, hit: Hit) -> None:
    _add(desk, _as_query(desk, hit))


@action("folder")
def upload(desk: Desk, name: str) -> None:
    image = _as_query(desk, desk.inbox.take(name))
    if desk.work.adding:
        _add(desk, image)
    else:
        desk.start(images=(image,))


@action("query")
def remove_picture(desk: Desk, key: str) -> None:
    images = tuple(image for image in desk.state.images if image.key != key)
    areas = {} if images else {"box": None, "region": None, "mask": None, "match": None}
    if len(images) < len(desk.state.images):
        desk.ask(desk.state.change_query(images=images, **areas))


@action("folder")
def say(desk: Desk, words: str) -> None:
    """Words join the pictures of the query on show. Elsewhere they start a new search."""
    text, has_pictures = words.strip() or None, bool(desk.state.images) and desk.work.screen != "collection"
    desk.arrange(idle_words=None if desk.method().supports_text else text)
    if desk.work.idle_words:
        readers = (name for name in OFFERS if desk.method(name).supports_text and desk.is_ready(name))
        use(desk, next(readers, RECOMMENDED))
    elif has_pictures and text != desk.state.text:
        desk.ask(desk.state.change_query(text=text))
    elif text and text != desk.state.text:
        desk.start(text=text)
    elif text:
        desk.arrange(screen="results")


@action("query")
def draw(desk: Desk, key: str, box: Box) -> None:
    """On the query's picture of this content."""
    state, drawn = desk.state, validate_box(box)
    if len(state.images) == 1:
        images, shared = [state.images[0].copy_with(box=None)], drawn
    else:
        images, shared = (
            [one.copy_with(box=drawn) if one.key == key else one for one in _with_own_boxes(state)],
            None,
        )
    desk.ask(state.change_query(images=images, box=shared, region=None, mask=None), drawing=False)


@action("query")
def look_at(desk: Desk, region: str) -> None:
    """A named part of the query's pictures, or with "" all of them."""
    images, match = (
        [image.copy_with(box=None) for image in desk.state.images],
        desk.state.match if region else None,
    )
    desk.ask(desk.state.change_query(images=images, box=None, region=region or None, mask=None, match=match))


@action("query")
def place(desk: Desk, match: Match) -> None:
    if desk.state.has_box and match != desk.search().match:
        desk.ask(desk.state.change_query(match=match))


@action("folder")
def weigh(desk: Desk, feature: str, weight: float) -> None:
    weights = desk.weights(desk.state) | {feature: weight}
    if not any(weights.get(name, 1) for name in desk.features(desk.state)):
        raise InputError("at least one weight must be above zero")
    desk.change(desk.state.change_query(weights=weights))


@action("folder")
def limit(desk: Desk, name: Filter, text: str) -> None:
    """Set one filter, or with "" lift it."""
    if name == "within":
        state = desk.state.change_filters(normalize_filter_patterns(text.strip() or None, desk.index.folder))
    else:
        state = desk.state.change_filters(None, **{str(name): text})
    if state.conditions != desk.state.conditions:
        desk.index.count(**filters_of(state))
        desk.change(state, screen=desk.work.screen, page=0)


@action("folder")
def lift_filters(desk: Desk) -> None:
    desk.change(
        desk.state.change_filters((), taken=None, camera=None, added=None), screen=desk.work.screen, page=0
    )


def _as_query(desk: Desk, image: ImageLike) -> QueryImage:
    if not desk.is_ready():
        raise InputError(f"{desk.title()} must be prepared first")
    return desk.index.search(image, method=desk.method()).state.images[0]


def _add(desk: Desk, image: QueryImage) -> None:
    others = [one for one in _with_own_boxes(desk.state) if one.key != image.key]
    desk.ask(desk.state.change_query(images=(*others, image), box=None, mask=None), adding=False)
    desk.enlarged = None


def _with_own_boxes(state: SearchState) -> list[QueryImage]:
    return [image.copy_with(box=image.box or state.box) for image in state.images]
