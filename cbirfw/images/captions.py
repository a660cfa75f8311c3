"""Drawing of captions, with per-character fallback to the system's fonts."""

import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from itertools import groupby
from pathlib import Path

from PIL import ImageDraw, ImageFont

_FONT_SIZE = 12
_Font = ImageFont.FreeTypeFont


def draw_caption(
    draw: ImageDraw.ImageDraw, position: tuple[int, int], text: str, colour: str, max_width: int
) -> None:
    """Draw one line of `text` with its top left corner at `position`.

    Text wider than `max_width` pixels is truncated on the left. A character that no font has is escaped.
    """
    text = unicodedata.normalize("NFC", text)[-max_width:]
    text = "".join(character if _find_font(character) else ascii(character)[1:-1] for character in text)
    while sum(font.getlength(run) for font, run in _split_font_runs(text)) > max_width:
        text = "…" + text[2:]
    left: float = position[0]
    for font, run in _split_font_runs(text):
        draw.text((left, position[1] + _FONT_SIZE), run, colour, font, anchor="ls")
        left += font.getlength(run)


def _split_font_runs(text: str) -> Iterator[tuple[_Font, str]]:
    return ((font, "".join(characters)) for font, characters in groupby(text, _find_font) if font)


@cache
def _find_font(character: str) -> _Font | None:
    from matplotlib.ft2font import FT2Font

    for path in _iter_font_paths():
        with suppress(OSError, RuntimeError):  # a corrupt font, or a bitmap font without `_FONT_SIZE`
            if FT2Font(path).get_char_index(ord(character)):
                return _load_font(path)
    return None


@cache
def _load_font(path: str) -> _Font:
    return ImageFont.truetype(path, _FONT_SIZE)


def _iter_font_paths() -> Iterator[str]:
    """Yield Matplotlib's DejaVu Sans (Latin, Greek, Cyrillic), then lazily the system's fonts."""
    import matplotlib

    yield str(Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"))
    yield from _list_system_fonts()


@cache
def _list_system_fonts() -> list[str]:
    from matplotlib.font_manager import findSystemFonts

    # LastResort maps every character to a placeholder glyph.
    paths = [path for path in findSystemFonts() if "LastResort" not in path]
    return sorted(paths, key=lambda path: ("Regular" not in path, "Sans" not in path, path))
