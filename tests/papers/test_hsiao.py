"""A naive reference implementation of the equations of Hsiao et al. 2010, compared with `hsiao`."""

from functools import cache
from itertools import product
from math import cos, pi, sqrt

import numpy as np
import pytest

from cbirfw import Index
from cbirfw.descriptors import DCT
from tests.scenes import make_patch_image, write_patch_images

IMAGE_SIZE, IMAGE_COUNT = 32, 6
REGION_ORIGINS = {
    "upper_left": (0, 0),
    "upper_right": (0, 16),
    "lower_left": (16, 0),
    "lower_right": (16, 16),
}
REGION_ORIGINS["center"] = (8, 8)
COEFFICIENT_GROUPS = {
    "dc": [(0, 0)],
    "vertical": [(0, v) for v in (1, 2, 3)],
    "horizontal": [(u, 0) for u in (1, 2, 3)],
    "diagonal": list(product((1, 2, 3), repeat=2)),
}


def convert_to_yuv(red, green, blue):
    """Eq. 1-3."""
    y = 0.299 * red + 0.587 * green + 0.114 * blue
    return y, 0.492 * (blue - y), 0.877 * (red - y)


@cache
def compute_coefficients(seed, region, channel=0):
    top, left, size = (0, 0, IMAGE_SIZE) if region == "whole" else (*REGION_ORIGINS[region], IMAGE_SIZE // 2)
    pixels = (np.asarray(make_patch_image(seed, (IMAGE_SIZE, IMAGE_SIZE))) / 255).tolist()
    block = {}
    for u, v in product(range(4), repeat=2):
        total = sum(
            convert_to_yuv(*pixels[top + i][left + j])[channel]
            * cos((2 * i + 1) * u * pi / (2 * size))
            * cos((2 * j + 1) * v * pi / (2 * size))
            for i, j in product(range(size), repeat=2)
        )
        block[u, v] = sqrt((2 if u else 1) / size) * sqrt((2 if v else 1) / size) * total / sqrt(size * size)
    return block


def compute_distance(query, other, weights):
    """Eq. 4 and 5."""
    return sum(
        weights[g] * sum((query[c] - other[c]) ** 2 for c in positions)
        for g, positions in COEFFICIENT_GROUPS.items()
    )


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    return Index.build(
        write_patch_images(
            tmp_path_factory.mktemp("hsiao"), range(IMAGE_COUNT), size=(IMAGE_SIZE, IMAGE_SIZE)
        ),
        method="hsiao",
    )


@pytest.mark.parametrize("values", [(1, 1, 1, 1), (0, 1, 0.5, 1), (1, 0, 0, 0)])
@pytest.mark.parametrize(
    ("region", "match"), [("whole", "same"), *product(["center", "upper_right"], ["same", "any"])]
)
def test_hsiao_distances_equal_reference_implementation(index, values, region, match):
    weights, query = dict(zip(COEFFICIENT_GROUPS, values, strict=True)), compute_coefficients(0, region)
    hits = index.search("0.png", region=region, match=match, weights=values).top(IMAGE_COUNT)
    assert len(hits) == IMAGE_COUNT
    for hit in hits:
        candidates = REGION_ORIGINS if match == "any" else [region]  # Eq. 6
        seed = int(hit.path.removesuffix(".png"))
        expected, best_region = min(
            (compute_distance(query, compute_coefficients(seed, r), weights), r) for r in candidates
        )
        assert hit.distance == pytest.approx(expected, rel=1e-3, abs=1e-8)
        if region != "whole":
            assert hit.box[:2] == (
                REGION_ORIGINS[best_region][1] / IMAGE_SIZE,
                REGION_ORIGINS[best_region][0] / IMAGE_SIZE,
            )


def test_yuv_dct_equals_reference_implementation():
    expected = [
        compute_coefficients(0, "whole", c)[position]
        for positions in COEFFICIENT_GROUPS.values()
        for position in positions
        for c in range(3)
    ]
    assert DCT("yuv").vector(np.asarray(make_patch_image(0, (IMAGE_SIZE, IMAGE_SIZE)))) == pytest.approx(
        expected, abs=1e-5
    )


def test_hsiao_stores_96_features_per_image(index):
    assert sum(index.features(view + " | ssd").values[0].size for view in index.views) == 96
