"""The app shows the part of a very long image that matched, at a readable size."""

import base64
from io import BytesIO

import pytest
from PIL import Image

from cbirfw import Index
from tests.app.page import Page
from tests.images.helpers import compute_mean_error
from tests.index.test_tiles import SCREENFUL, SCREENSHOT
from tests.scenes import write_patch_images


@pytest.fixture
def page(image_directory):
    SCREENSHOT.save(write_patch_images(image_directory, range(8), size=(96, 192)) / "long.png")
    SCREENFUL.save(image_directory / "screenful.png")
    return Page(Index.build(image_directory, method="hsiao").folder).search("screenful.png")


def decode_picture(page, node):
    source = page.frame["sources"][node.all("img")[0].attributes["data-picture"]]
    return Image.open(BytesIO(base64.b64decode(source.partition(",")[2])))


def test_thumbnail_is_centred_on_the_matched_tile(page):
    _, top, _, bottom = page.hits[0].box
    centre = round((top + bottom) / 2 * SCREENSHOT.height)
    assert page.hits[0].path == "long.png" and centre > 900
    assert (
        compute_mean_error(
            decode_picture(page, page.tile(0)), SCREENSHOT.crop((0, centre - 120, 96, centre + 120))
        )
        < 8
    )


def test_lightbox_scrolls_a_long_image_at_full_width(page):
    page.use("Enlarge long.png")
    (scroller,) = page.root.all("scroller")
    assert decode_picture(page, scroller).size == SCREENSHOT.size
