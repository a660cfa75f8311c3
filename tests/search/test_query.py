"""The content of a box outweighs its context, however the box is given."""

from itertools import pairwise

import numpy as np
import pytest
from PIL import Image

from cbirfw import Descriptor, Index
from cbirfw.core.boxes import FULL_BOX, pool
from cbirfw.demo import make_demo
from cbirfw.descriptors import Vit
from tests.scenes import get_paths

COLOURS = {"red": (255, 128, 128), "green": (128, 255, 128), "blue": (128, 128, 255)}
SIDE, BOX = 120, (0.1, 0.6, 0.4, 0.9)
MASK_BOX = (0.1, 0.1, 0.9, 0.9)
CENTRE_CELL = (1 / 3, 1 / 3, 2 / 3, 2 / 3)


def paste_image(foreground, background, box):
    left, top, right, bottom = np.rint(np.multiply(box, background.size * 2)).astype(int).tolist()
    composite = background.copy()
    composite.paste(foreground.resize((right - left, bottom - top)), (left, top))
    return composite


def create_plain_image(colour):
    return Image.new("RGB", (SIDE, SIDE), COLOURS[colour])


def create_red_on_green(box):
    return paste_image(create_plain_image("red"), create_plain_image("green"), box)


def create_red_diagonal(box):
    """Return a green image with a red diagonal across `box`, and the mask of that diagonal."""
    diagonal = Image.fromarray(np.kron(np.eye(6, dtype=np.uint8) * 255, np.ones((20, 20), np.uint8)))
    mask = paste_image(diagonal, Image.new("L", (SIDE, SIDE)), box)
    return Image.composite(create_plain_image("red"), create_plain_image("green"), mask), mask


def rank_colours(search):
    return [
        path.removesuffix(".png") for path in get_paths(search.top(9)) if path.removesuffix(".png") in COLOURS
    ]


@pytest.fixture
def colour_index(image_directory):
    class ContextualColour(Descriptor):
        """A region's mean colour plus three times the image's. The three COLOURS are orthogonal."""

        is_context_dependent = Vit.is_context_dependent

        def describe(self, images, boxes):
            centred = images.astype(np.float32) - 128
            return pool(centred, boxes) + 3 * centred.mean(axis=(1, 2))[:, None]

    for colour in COLOURS:
        create_plain_image(colour).save(image_directory / f"{colour}.png")
    create_red_on_green(BOX).save(image_directory / "pasted.png")
    create_red_on_green(CENTRE_CELL).save(image_directory / "centred.png")
    method = "whole | contextual_colour | unit; grid(3) | contextual_colour | unit | rocchio"
    return Index.build(image_directory, method=method)


@pytest.mark.parametrize(
    "query",
    [
        {"image": "pasted.png", "box": BOX},
        {"image": "pasted.png", "box": BOX, "match": "same"},
        {"image": create_red_on_green(BOX), "box": BOX},
        {"image": [("pasted.png", BOX), ("centred.png", CENTRE_CELL)]},
        {"image": "centred.png", "box": CENTRE_CELL},
        {"image": "centred.png", "region": "r2c2/3"},
    ],
    ids=["box", "match same", "unindexed", "several images", "box equal to a stored region", "named region"],
)
def test_query_box_ranks_its_content_before_its_context(colour_index, query):
    assert rank_colours(colour_index.search(**query)) == ["red", "green", "blue"]


@pytest.mark.parametrize("bounding_box", [MASK_BOX, FULL_BOX])
def test_mask_excludes_the_rest_of_its_bounding_box(colour_index, bounding_box):
    image, mask = create_red_diagonal(bounding_box)
    assert rank_colours(colour_index.search(image, mask=mask))[0] == "red"
    assert rank_colours(colour_index.search(image, box=bounding_box))[0] == "green"


@pytest.mark.parametrize("query_box", [None, BOX])
def test_box_drawn_on_a_mark_ranks_its_content_before_its_context(colour_index, query_box):
    search = colour_index.search("blue.png", box=query_box)
    search.mark(("pasted.png", BOX))
    assert rank_colours(search)[-1] == "green"


@pytest.fixture
def masked_search(colour_index):
    """A search for the red diagonal of an indexed image. The rest of the mask's bounding box is green."""
    image, mask = create_red_diagonal(MASK_BOX)
    image.save(colour_index.folder / "diagonal.png")
    search = Index.build(colour_index.folder).search("diagonal.png", mask=mask)
    assert search.regions == {"box": MASK_BOX}
    return search


def get_colour_distances(search):
    distances = {hit.path: hit.distance for hit in search.top(9)}
    return [distances[f"{colour}.png"] for colour in COLOURS]


def test_drawn_box_equal_to_mask_bounding_box_is_encoded_without_mask(masked_search):
    masked_search.mark(("diagonal.png", np.add(MASK_BOX, [0, 0, -1e-9, 0])))
    expected = get_colour_distances(masked_search)
    for target in ("diagonal.png", MASK_BOX), "diagonal.png":
        masked_search.mark(target)
        assert get_colour_distances(masked_search) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("is_hit", [False, True])
def test_mark_without_box_on_masked_query_image_keeps_mask(masked_search, is_hit):
    expected = get_colour_distances(masked_search)
    hit = next(hit for hit in masked_search.top(9) if hit.path == "diagonal.png")
    masked_search.mark(hit if is_hit else hit.path)
    assert masked_search.state.marks[0].box == MASK_BOX
    assert get_colour_distances(masked_search) == pytest.approx(expected, abs=1e-4)


def test_deep_ranks_a_pasted_scene_before_its_background(tmp_path):
    index = Index.build(make_demo(tmp_path / "demo", per_class=1), method="deep")
    for scene_path, background_path in pairwise(list(index.paths)[:5]):
        background = Image.open(index.folder / background_path).resize((800, 600))
        composite = paste_image(Image.open(index.folder / scene_path), background, BOX)
        assert get_paths(index.search(composite, box=BOX).top(1)) == [scene_path]
