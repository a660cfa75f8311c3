import unicodedata
from pathlib import Path

import matplotlib
import pytest
from PIL import Image, ImageDraw

from cbirfw.images import captions


def render_caption(text, max_width=200):
    captions.draw_caption(
        ImageDraw.Draw(image := Image.new("L", (300, 20))), (0, 0), text, "white", max_width
    )
    return image


@pytest.fixture
def system_fonts(monkeypatch):
    monkeypatch.setattr(captions, "_list_system_fonts", lambda: fonts)
    captions._find_font.cache_clear()
    yield (fonts := [])
    captions._find_font.cache_clear()


def test_caption_draws_latin_greek_and_cyrillic_without_system_fonts(system_fonts):
    characters = "eéöłλΩжЯ"
    assert len({render_caption(character).tobytes() for character in characters}) == len(characters)
    assert all(render_caption(character).getbbox()[2] < 16 for character in characters), (
        "no character is escaped"
    )
    assert render_caption(unicodedata.normalize("NFD", "café")) == render_caption("café")


def test_caption_uses_system_font_or_escapes_character(system_fonts):
    assert render_caption("猫") == render_caption(r"\u732b")
    system_fonts += [__file__, str(Path(matplotlib.get_data_path(), "fonts/ttf/STIXGeneral.ttf"))]
    assert 0 < render_caption("の").getbbox()[2] < 16


def test_long_caption_is_truncated_on_left():
    assert render_caption("parent/" * 50 + "a.jpg", 100).getbbox()[2] <= 100
    assert render_caption("parent/" * 50 + "a.jpg", 100) != render_caption("parent/" * 50 + "b.jpg", 100)
