"""Under the default method, a copy or a crop finds its original first."""

import numpy as np
import pytest
from PIL import Image, ImageOps

from cbirfw import Index, Method
from cbirfw.descriptors.miniature import Fingerprint, detect_content_boxes
from cbirfw.rerankers.originals import locate_crop
from tests.copies import COPY_EDITS
from tests.scenes import get_paths

BASELINE_METHOD = "classic | originals(depth=0)"


def make_noise_image(seed):
    """Return multi-scale noise. Every seed has about the same colour and texture statistics."""
    rng = np.random.default_rng(seed)
    layers = (Image.fromarray(rng.integers(0, 256, (n, n, 3), np.uint8)) for n in (4, 9, 20, 45))
    mean = np.mean([layer.resize((240, 180), Image.Resampling.BICUBIC) for layer in layers], axis=0)
    return Image.fromarray((2 * mean - 128).clip(0, 255).astype(np.uint8))


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    image_directory = tmp_path_factory.mktemp("originals")
    for seed in range(90):
        make_noise_image(seed).save(image_directory / f"{seed}.jpg")
    return Index.build(image_directory)


def search_copies(index, edit, method=None):
    rng = np.random.default_rng(0)
    copies = (COPY_EDITS[edit](make_noise_image(seed), rng) for seed in range(5))
    return [index.search(copy, method=method).top(1)[0].path for copy in copies]


@pytest.mark.parametrize("edit", ["grey", "sepia", "toned", "flipped", "framed", "posted"])
def test_originals_ranks_original_of_edited_copy_first(index, edit):
    assert search_copies(index, edit) == [f"{seed}.jpg" for seed in range(5)]


def test_baseline_method_misses_originals_of_grey_copies(index):
    assert search_copies(index, "grey", BASELINE_METHOD) != [f"{seed}.jpg" for seed in range(5)]


def test_originals_finds_crop_source_in_shortlist(index):
    """The matcher cannot discriminate these images, so a filter puts the original in the shortlist."""
    crop, patterns = make_noise_image(3).crop((70, 20, 180, 110)), ["?.jpg", "1?.jpg"]
    assert get_paths(index.search(crop, within=patterns).top(1)) == ["3.jpg"]


def test_originals_preserves_ranking_without_copy(index):
    for query in "7.jpg", make_noise_image(999), Image.new("RGB", (9, 9), "grey"), Image.linear_gradient("L"):
        assert index.search(query).top(90) == index.search(query, method=BASELINE_METHOD).top(90)


def test_originals_respects_filters_and_marks(index):
    grey = ImageOps.grayscale(make_noise_image(3))
    assert "3.jpg" not in get_paths(index.search(grey, within="1*").top(90))
    search = index.search(grey)
    search.mark(irrelevant=search.top(1))
    assert "3.jpg" not in get_paths(search.top(1) + search.top(89, unmarked=True))


def test_zero_depth_removes_originals_from_preset():
    method = Method.parse(BASELINE_METHOD)
    assert not method.rerankers and str(Method.parse(method.spelled_out())) == BASELINE_METHOD


def test_fingerprint_is_invariant_to_rotation_mirroring_and_contrast():
    grey = np.asarray(make_noise_image(0).convert("L").resize((16, 16)), np.float32)
    fingerprints = Fingerprint.hash_images(
        np.array([grey, grey.T, grey[::-1], np.rot90(grey), grey / 2 + 60])
    )
    assert np.corrcoef(fingerprints).min() > 0.999


def test_detect_content_boxes_trims_borders_only_where_present():
    photo, screen = (
        np.asarray(make_noise_image(0).convert("L").resize((64, 64))),
        np.full((64, 64), 255, np.uint8),
    )
    screen[20:44, 8:56], screen[50, 5:30] = photo[:24, :48] // 2, 0
    assert (detect_content_boxes(np.array([photo, screen])) * 64).tolist() == [
        [0, 0, 64, 64],
        [9, 21, 55, 43],
    ]


def test_originals_finds_low_contrast_original_of_enhanced_copy(image_directory):
    for seed in range(40):
        make_noise_image(seed).point(lambda level: 110 + level // 8).save(image_directory / f"{seed}.png")
    assert get_paths(Index.build(image_directory).search(make_noise_image(3).convert("L")).top(1)) == [
        "3.png"
    ]


def test_locate_crop_has_high_recall_and_no_false_positives():
    rng, grey = np.random.default_rng(0), [make_noise_image(seed).convert("L") for seed in range(40)]
    images = np.array([image.resize((32, 32), Image.Resampling.BOX) for image in grey], np.float32)
    sizes = rng.uniform(0.4, 0.9, (40, 1)) * (240, 180)
    corners = rng.uniform(0, (240, 180) - sizes)
    boxes = map(tuple, np.hstack([corners, corners + sizes]))
    crops = [
        image.resize((16, 16), Image.Resampling.BOX, box) for image, box in zip(grey, boxes, strict=True)
    ]
    is_match = np.array([locate_crop(images, np.array(crop, np.float32), 0.85)[0] >= 0.85 for crop in crops])
    assert is_match.trace() >= 32 and is_match.sum() == is_match.trace()


def test_locate_crop_similarity_is_independent_of_batch():
    images = np.array(
        [make_noise_image(seed).convert("L").resize((32, 32)) for seed in range(37)], np.float32
    )
    crop = images[5, 8:24, 4:20]
    individual = [locate_crop(image[None], crop, 0.1)[0][0] for image in images]
    assert locate_crop(images, crop, 0.1)[0].tolist() == individual and np.count_nonzero(individual) > 10
