"""Methods as the app offers them: by what they do, and with what they cost."""

from typing import NamedTuple

from loky import cpu_count

from cbirfw import Method
from cbirfw.app import wording
from cbirfw.core.output import format_byte_count


class Offer(NamedTuple):
    title: str
    does: str
    speed: float
    """Roughly how many photos one core indexes in a second."""
    better_for_boxes: tuple[str, ...] = ()


RECOMMENDED = "smart"
READY_IN_DEMO = ("classic", "hsiao", "tian")
MAIN_OFFERS = {
    "smart": Offer("Smart", "Understands objects and words", 4),
    "detail": Offer("Detail", "Finds this very thing: a logo, a crop, a copy", 10),
    "classic": Offer("Classic", "Compares colour and texture", 30, ("smart", "detail")),
    "hsiao": Offer("Hsiao 2010", "A paper's method: light and shade", 35),
    "tian": Offer("Tian 2000", "A paper's method: a grid of colours", 35),
}
OFFERS = MAIN_OFFERS | {
    "deep": Offer("Deep", "Objects, but not words; a small model", 12),
    "text": Offer("Text", "Words and whole pictures", 5),
}


def title(method: Method) -> str:
    """A preset's name, or how the method differs from the nearest preset; failing that, its text form."""
    text, own = str(method), _terms(method)
    if text in OFFERS:
        return OFFERS[text].title
    titles = [text]
    for name in OFFERS:
        usual = _terms(Method.parse(name))
        added = [term for role, term in own.items() if usual.get(role) != term]
        removed = [term for role, term in usual.items() if role not in own]
        changes = [
            f"{word} {', '.join(terms)}" for word, terms in (("with", added), ("without", removed)) if terms
        ]
        if changes:
            titles.append(f"{OFFERS[name].title} {'; '.join(changes)}")
    return min(titles, key=lambda title: (len(title), title))


def _terms(method: Method) -> dict[tuple[str, str, int], str]:
    """Each part's text, by its view, its name, and how many namesakes come before it."""
    terms = {}
    stages = (
        ("", [*method.view.parts, *method.ranking_parts]),
        (" for boxes", method.box_view.parts if method.box_view else ()),
    )
    for view, parts in stages:
        names = [part.name for part in parts]
        for number, part in enumerate(parts):
            terms[view, part.name, names[:number].count(part.name)] = f"{part}{view}"
    return terms


def download_size(method: Method) -> int:
    """In bytes. A model that several descriptors use is counted once."""
    descriptors = [descriptor for view in method.views for descriptor in view.descriptors]
    return sum({getattr(one, "model", one.name): one.get_download_size() for one in descriptors}.values())


def cost(method: Method, size: int, images: int) -> str:
    """Of preparing it, as in "downloads 900 MB once, and then takes about 12 minutes"."""
    offer = OFFERS.get(str(method))
    fetching = f"downloads {format_byte_count(size)} once" if size else "needs no download"
    if not offer:
        return fetching
    time = wording.duration(images / offer.speed / cpu_count())
    return f"{fetching}, and {'then ' if size else ''}takes {time}"
