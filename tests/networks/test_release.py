"""An index that version 0.1 built with torch. make_release.py wrote it."""

import shutil
from pathlib import Path

import pytest
from PIL import Image

from cbirfw import Index
from tests.models import LOWER_RIGHT, UPPER_LEFT, draw_shapes


@pytest.fixture
def directories(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("release.zip"), tmp_path)
    return tmp_path / "images", tmp_path / "index"


def test_released_features_are_reused_and_match_new_queries(directories):
    index = Index.build(*directories)
    assert (index.report.indexed, index.report.extracted_count) == (2, 0)
    for name, shape, text in [
        ("disc.png", ("ellipse", "red"), "a red circle"),
        ("square.png", ("rectangle", "blue"), "a blue square"),
    ]:
        query = draw_shapes(200, (*shape, UPPER_LEFT))
        searches = index.search(query), index.search(query, box=UPPER_LEFT), index.search(text=text)
        assert {str(search.top(1)[0].path) for search in searches} == {name}


def test_released_index_extracts_only_new_image(directories):
    Image.fromarray(draw_shapes(200, ("ellipse", "green", UPPER_LEFT))).save(directories[0] / "new.png")
    index = Index.build(*directories)
    assert index.report.extracted_count == 1
    assert str(index.search(text="a green circle").top(1)[0].path) == "new.png"


def test_current_deep_preset_reuses_released_features(directories):
    assert len(Index.open(*directories).methods) == 2
    index = Index.build(*directories, "deep")
    assert index.report.extracted_count == 0
    (hit,) = index.search(draw_shapes(200, ("ellipse", "red", UPPER_LEFT)), box=UPPER_LEFT).top(1)
    assert hit.path == "disc.png" and hit.box == pytest.approx(LOWER_RIGHT, abs=1 / 6)
