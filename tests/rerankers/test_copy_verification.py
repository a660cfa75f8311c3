"""`originals` promotes a result only if the files' pixels confirm what the miniatures propose."""

import shutil

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageOps

from cbirfw import Index
from cbirfw.errors import ImageError
from cbirfw.images import ImagePage
from cbirfw.rerankers import originals
from cbirfw.rerankers.copy_verification import CopyVerifier
from tests import copies, pages

BASELINE_METHOD = "classic | originals(depth=0)"


def make_shared_layout(seed):
    """Return an image whose low frequencies are the same for every seed, and whose texture is not."""
    layers = (
        np.random.default_rng(99).normal(128, 45, (7, 7)),
        np.random.default_rng(seed).normal(0, 14, (48, 64)),
    )
    pixels = sum(
        np.asarray(Image.fromarray(layer.astype(np.float32)).resize((320, 240), Image.Resampling.BICUBIC))
        for layer in layers
    )
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).convert("RGB")


def make_dark_photo(seed):
    return copies.make_photo(seed).point(lambda level: level // 8)


def make_circular(seed):
    """Return a letter that differs from those of other seeds in the addressee alone."""
    page, addressee = pages.make_letter(0, head=1), pages.make_random_text(np.random.default_rng(seed), 2)
    ImageDraw.Draw(page).text((110, 220), f"Dear {addressee}", "black", pages.load_font(21))
    return page


def make_short_letter(seed):
    page = pages.make_letter(seed, head=1)
    page.paste("white", (0, 400, *page.size))
    page.paste("navy", (0, 1600, page.width, 1700))
    return page


def make_unevenly_lit_form(seed):
    illumination = np.linspace(0.6, 1, pages.A4[1], dtype=np.float32)[:, None, None]
    return Image.fromarray((np.asarray(pages.make_form(seed)) * illumination).astype(np.uint8))


LOOKALIKE_GENERATORS = {
    "shared layout": make_shared_layout,
    "shared frame": lambda seed: copies.add_ornate_frame(make_dark_photo(seed), None),
    "shared screenshot": lambda seed: copies.make_screenshot(make_dark_photo(seed), np.random.default_rng(1)),
    "short letter": make_short_letter,
    "circular": make_circular,
    "form": make_unevenly_lit_form,
    "inverted form": lambda seed: ImageOps.invert(pages.make_form(seed)),
}


def build_index(directory, generate_image, image_count=3):
    """Index the generated images as `N.jpg`, among 20 unrelated photos."""
    for seed in range(image_count):
        generate_image(seed).save(directory / f"{seed}.jpg", quality=90)
    for seed in range(100, 120):
        copies.make_photo(seed, (120, 90)).save(directory / f"other-{seed}.jpg")
    return Index.build(directory)


def get_promoted_paths(index, query):
    baseline = {hit.path: hit.distance for hit in index.search(query, method=BASELINE_METHOD).top(len(index))}
    return [hit.path for hit in index.search(query).top(len(index)) if hit.distance < baseline[hit.path]]


@pytest.fixture
def verdicts(monkeypatch):
    """The return value of each call of `CopyVerifier.is_copy`."""
    recorded, is_copy = [], CopyVerifier.is_copy

    def record_verdict(*arguments):
        recorded.append(is_copy(*arguments))
        return recorded[-1]

    monkeypatch.setattr(CopyVerifier, "is_copy", record_verdict)
    return recorded


@pytest.mark.parametrize("kind", LOOKALIKE_GENERATORS)
def test_originals_rejects_lookalikes_and_promotes_the_original(image_directory, verdicts, kind):
    index = build_index(image_directory, generate_image := LOOKALIKE_GENERATORS[kind])
    assert get_promoted_paths(index, "0.jpg") == []
    assert verdicts, "the miniatures proposed no copy, so nothing was verified"
    copy = copies.recompress_jpeg(ImageOps.scale(generate_image(1), 0.6).convert("L"), 70)
    assert get_promoted_paths(index, copy) == ["1.jpg"]


def test_batch_ranking_rejects_lookalikes(image_directory, verdicts):
    index = build_index(image_directory, make_shared_layout)
    ranking, baseline = index.rank(range(3)), index.rank(range(3), method=BASELINE_METHOD)
    assert verdicts == [False] * 6
    assert np.array_equal(ranking.rows, baseline.rows)
    assert np.array_equal(ranking.distances, baseline.distances)


@pytest.mark.parametrize("transposition", list(Image.Transpose))
def test_verifier_confirms_framed_copy_in_every_orientation(image_directory, transposition):
    index = build_index(image_directory, copies.make_photo)
    copy = ImageOps.expand(copies.make_photo(1).transpose(transposition), (20, 90, 60, 30), "white")
    assert get_promoted_paths(index, copy) == ["1.jpg"]


def test_verification_stops_after_max_rejections(image_directory, verdicts):
    build_index(image_directory, make_shared_layout, image_count=12).search("0.jpg").top(5)
    assert verdicts == [False] * originals._MAX_REJECTIONS


def test_search_without_proposal_decodes_no_file(image_directory, monkeypatch):
    index = build_index(image_directory, copies.make_photo)
    monkeypatch.setattr(ImagePage, "decode_square", lambda *_: pytest.fail("a file was decoded"))
    assert index.search("0.jpg").top(1)[0].path == "0.jpg"


def test_deleted_original_is_not_promoted(image_directory):
    index, copy = build_index(image_directory, copies.make_photo), copies.make_photo(1).convert("L")
    assert get_promoted_paths(index, copy) == ["1.jpg"]
    (image_directory / "1.jpg").unlink()
    assert get_promoted_paths(index, copy) == []


def test_decoding_error_during_verification_does_not_fail_the_search(image_directory, monkeypatch, verdicts):
    index, decode_pixels = build_index(image_directory, copies.make_photo), ImagePage.decode_square

    def fail_at_large_sides(page, side):
        if side > 64:
            raise ImageError("cannot be decoded")
        return decode_pixels(page, side)

    monkeypatch.setattr(ImagePage, "decode_square", fail_at_large_sides)
    assert get_promoted_paths(index, copies.make_photo(1).convert("L")) == []
    assert verdicts == [False]


def test_corel_mountain_is_no_copy_of_a_dinosaur(real_data, image_directory):
    for name in "mountains", "dinosaurs":
        shutil.copytree(real_data / "corel1k" / name, image_directory / name)
    index = Index.build(image_directory)
    assert get_promoted_paths(index, "mountains/865.jpg") == []
