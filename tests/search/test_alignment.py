"""Boxes, named regions, masks and match modes."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from cbirfw import Index
from cbirfw.layouts import FIVE_REGIONS
from tests.scenes import get_paths, make_patch_image, write_patch_images
from tests.strategies import boxes

QUERY = "bus/bus-01.jpg"
weight_tuples = st.tuples(*[st.floats(0.01, 1)] * 4)


def compute_distances(index, **options):
    hits = index.search(QUERY, **options).top(len(index))
    return np.array([hit.distance for hit in sorted(hits, key=lambda hit: hit.path)])


@given(boxes(), st.sampled_from(["hsiao", "tian", "classic"]))
def test_match_any_distance_is_at_most_match_same_distance(index, box, method):
    any_distances, same_distances = (
        compute_distances(index, box=box, match=m, method=method) for m in ("any", "same")
    )
    assert (any_distances <= same_distances * (1 + 1e-5)).all()


@given(boxes(), weight_tuples, weight_tuples)
def test_best_region_distance_is_monotone_in_weights(index, box, weights, increments):
    lower, higher = (
        compute_distances(index, box=box, weights=w, method="hsiao")
        for w in (weights, np.add(weights, increments))
    )
    assert (lower <= higher).all()


def test_full_image_roi_equals_unweighted_grid(index):
    expected = compute_distances(index, method="grid(3) | moments + wavelet | mahalanobis")
    assert compute_distances(index, box=(0, 0, 1, 1), method="tian") == pytest.approx(expected, rel=1e-5)


@given(st.lists(st.integers(0, 60), min_size=4, max_size=4, unique=True), st.sampled_from(["same", "any"]))
def test_rectangular_mask_equals_its_box(index, corners, match):
    (x0, x1), (y0, y1) = sorted(corners[:2]), sorted(corners[2:])
    mask = np.zeros((60, 60), bool)
    mask[y0:y1, x0:x1] = True
    by_box = compute_distances(index, box=np.divide([x0, y0, x1, y1], 60), match=match, method="tian")
    assert compute_distances(index, mask=mask, match=match, method="tian") == pytest.approx(by_box, rel=1e-3)


def test_mask_weights_only_covered_regions(index):
    assert list(index.search(QUERY, mask=np.eye(3), method="tian").weights) == ["r1c1/3", "r2c2/3", "r3c3/3"]


def test_default_match_mode_is_any_except_for_tian(index):
    for method, match in ("hsiao", "any"), ("classic", "any"), ("tian", "same"):
        options = {"box": (0.1, 0.1, 0.3, 0.3), "method": method}
        assert (compute_distances(index, **options) == compute_distances(index, match=match, **options)).all()


def test_named_region_equals_its_box(index):
    for name, box in FIVE_REGIONS.items():
        assert (
            compute_distances(index, region=name, method="hsiao")
            == compute_distances(index, box=box, method="hsiao")
        ).all()


@pytest.fixture
def patch_directory(image_directory):
    """Four images with the same patch, each in a different quadrant, and thirty images without it."""
    write_patch_images(image_directory, range(10, 40), size=(128, 128))
    for seed, (name, (x, y, _, _)) in enumerate(list(FIVE_REGIONS.items())[:4]):
        image = make_patch_image(seed, (128, 128))
        image.paste(
            make_patch_image(99, (64, 64)).point(lambda level, seed=seed: level + seed),
            (int(128 * x), int(128 * y)),
        )
        image.save(image_directory / f"{name}.png")
    return image_directory


@pytest.mark.parametrize("method", ["hsiao", "classic", "grid(4) | moments + wavelet | roi_overlap"])
def test_hit_and_mark_have_box_of_matched_region(patch_directory, method):
    search = Index.build(patch_directory, method=method).search(
        "upper_left.png", box=(0, 0, 0.5, 0.5), match="any"
    )
    expected = {f"{name}.png": box for name, box in FIVE_REGIONS.items() if name != "center"}
    assert {hit.path: hit.box for hit in search.top(4)} == expected
    search.mark(["lower_right.png", "upper_right.png"])
    assert {mark.path: mark.box for mark in search.state.marks}.items() <= expected.items()
    *patch_hits, other_hit = search.top(5)
    assert {hit.path: hit.box for hit in patch_hits} == expected
    assert patch_hits[-1].distance < other_hit.distance / 2


@pytest.mark.parametrize("method", ["hsiao", "classic"])
def test_box_query_accepts_unindexed_image(patch_directory, method):
    unindexed = Image.new("RGB", (500, 250), "grey")
    unindexed.paste(make_patch_image(99, (250, 125)), (125, 125))
    hits = Index.build(patch_directory, method=method).search(unindexed, box=(0.25, 0.5, 0.75, 1)).top(4)
    assert set(get_paths(hits)) == {"upper_left.png", "upper_right.png", "lower_left.png", "lower_right.png"}


@pytest.mark.parametrize("colour", ["white", "red", "black"])
def test_mask_accepts_alpha_channel_and_label_array(index, tmp_path, colour):
    rgba_mask, labels = Image.new("RGBA", (40, 40)), np.zeros((40, 40), np.uint8)
    rgba_mask.paste(colour, (10, 0, 30, 20))
    rgba_mask.save(tmp_path / "mask.png")
    labels[:20, 10:20], labels[:20, 20:30] = 1, 3
    for mask in (
        rgba_mask,
        np.asarray(rgba_mask),
        tmp_path / "mask.png",
        labels,
        labels / 3,
        Image.fromarray(labels),
    ):
        assert index.search(QUERY, mask=mask).regions == {"box": (0.25, 0, 0.75, 0.5)}
