"""A mark persists when its file is edited, and does not transfer to an unrelated image at the same path."""

import json
import shutil
from io import BytesIO

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageEnhance

from cbirfw import Index, SearchState
from cbirfw.search.resolver import compute_fingerprint, matches_fingerprint
from tests.app.page import Page
from tests.scenes import get_paths, make_patch_image, write_patch_images

MARKED_PATHS = ["1.jpg", "2.jpg", "3.jpg"]
FORMAT_3_FINGERPRINT = (  # of make_patch_image(0)
    "f3007d00b71c9effffde63bee79847f99820002120339efffdffff6d0820f3bf"
    "79ce04a0108000030fef38df7bee71fedfb894001400021d3ffcffffff1000c0"
)


def add_keyword(file):
    """Insert a comment segment, which leaves the pixels unchanged."""
    data = file.read_bytes()
    file.write_bytes(data[:2] + b"\xff\xfe\x00\x09holiday" + data[2:])


def save_at_quality_75(file):
    Image.open(file).copy().save(file, quality=75)


def halve_and_brighten(file):
    ImageEnhance.Brightness(Image.open(file).reduce(2)).enhance(1.1).save(file, quality=90)


def draw_letter(seed):
    """A page with a fixed letterhead and twelve lines of seeded words."""
    draw = ImageDraw.Draw(image := Image.new("RGB", (425, 550), "white"))
    draw.rectangle((0, 0, 425, 70), "navy")
    words = np.random.default_rng(seed).choice(
        ["we", "enclose", "the", "invoice", "for", "payment"], (12, 10)
    )
    draw.multiline_text((30, 110), "\n".join(map(" ".join, words)), "black")
    return image


@pytest.fixture
def photo_directory(image_directory, demo_directory):
    for seed, file in enumerate(sorted(demo_directory.glob("*/*-0[12].jpg"))):
        Image.open(file).save(image_directory / f"{seed}.jpg", quality=95)
    return image_directory


@pytest.fixture
def search(photo_directory):
    search = Index.build(photo_directory).search("0.jpg")
    search.mark(MARKED_PATHS[:2])
    search.mark(irrelevant=MARKED_PATHS[2])
    return search


@pytest.mark.parametrize("prune", [False, True])
@pytest.mark.parametrize("edit", [add_keyword, save_at_quality_75, halve_and_brighten])
def test_saved_marks_and_query_survive_an_edit(search, photo_directory, tmp_path, edit, prune):
    search.state = search.state.replace(hide=("query",))
    search.save(file := tmp_path / "saved.json")
    for name in "0.jpg", *MARKED_PATHS:
        edit(photo_directory / name)
    resumed = Index.build(photo_directory, prune=prune).resume(file)
    assert not resumed.missing and not {"0.jpg", *MARKED_PATHS} & set(
        get_paths(resumed.top(99, unmarked=True))
    )
    resumed.undo()
    assert get_paths(resumed.state.marks) == MARKED_PATHS[:2] and not resumed.missing


@pytest.mark.parametrize("edit", [add_keyword, save_at_quality_75])
def test_marks_survive_an_edit_and_a_prune_before_the_state_is_read(search, photo_directory, edit):
    for name in MARKED_PATHS:
        edit(photo_directory / name)
    assert not Index.build(photo_directory, prune=True).resume(search.state).missing


def test_marks_without_fingerprints_survive_a_resave_until_a_prune(search, photo_directory):
    state = search.state.replace(fingerprints=())
    for name in MARKED_PATHS:
        save_at_quality_75(photo_directory / name)
    assert not Index.build(photo_directory).resume(state).missing
    assert get_paths(Index.build(photo_directory, prune=True).resume(state).missing) == MARKED_PATHS


def test_marks_survive_a_slight_crop_until_a_prune(search, photo_directory):
    state = search.state
    for name in MARKED_PATHS:
        image = Image.open(photo_directory / name)
        image.crop((image.width // 50, 0, *image.size)).save(photo_directory / name, quality=95)
    assert not Index.build(photo_directory).resume(state).missing
    assert Index.build(photo_directory, prune=True).resume(state).missing


def test_marks_on_two_copies_survive_an_edit_of_one(photo_directory):
    shutil.copy(photo_directory / "1.jpg", photo_directory / "copy.jpg")
    search = Index.build(photo_directory, method="hsiao").search("0.jpg")
    search.mark(["1.jpg", "copy.jpg"])
    state = search.state
    add_keyword(photo_directory / "1.jpg")
    assert not Index.build(photo_directory, prune=True).resume(state).missing


@pytest.mark.parametrize("is_saved_first", [False, True])
def test_mark_does_not_transfer_to_different_letter_at_same_path(image_directory, is_saved_first):
    for seed in range(6):
        draw_letter(seed).save(image_directory / f"{seed}.png")
    search = Index.build(image_directory).search("0.png")
    search.mark("1.png")
    state = search.state if is_saved_first else None
    draw_letter(99).save(image_directory / "1.png")
    assert get_paths(Index.build(image_directory).resume(state or search.state).missing) == ["1.png"]


def test_app_tab_keeps_marks_of_an_earlier_query_through_an_edit_and_a_prune(photo_directory):
    page = Page(Index.build(photo_directory, method="hsiao").folder).search("0.jpg")
    marked_path = page.hits[0].path
    page.mark(0)
    page.search("5.jpg")
    save_at_quality_75(photo_directory / marked_path)
    Index.build(photo_directory, prune=True)
    (reloaded := page.reloaded()).use("Undo")
    assert get_paths(reloaded.desk.state.marks) == [marked_path] and not reloaded.desk.search().missing


def test_saved_search_holds_only_a_64_byte_hash_of_each_of_its_own_marks(image_directory):
    index = Index.build(write_patch_images(image_directory, range(4)), method="hsiao")
    search = index.search("0.png")
    search.mark("1.png")
    search.state = search.state.start_query(index.search("2.png").state)
    search.mark("3.png")
    saved = json.loads(search.state.to_json())
    (mark,), (fingerprint,) = saved["marks"], saved["fingerprints"]
    assert mark.keys() == {"path", "key", "grade"}
    assert fingerprint["key"] == mark["key"] and len(fingerprint["value"]) <= 128
    assert SearchState.from_json(json.dumps(saved)).fingerprints == search.state.fingerprints[1:]


@pytest.mark.parametrize("colours", [("white", "black"), ("red", "blue")])
def test_fingerprint_distinguishes_flat_colours(colours):
    first, second = (Image.new("RGB", (64, 64), colour) for colour in colours)
    assert matches_fingerprint(first, compute_fingerprint(first))
    assert not matches_fingerprint(second, compute_fingerprint(first))


def test_fingerprint_of_format_3_still_matches():
    make_patch_image(0).save(file := BytesIO(), "JPEG")
    assert matches_fingerprint(Image.open(file), int(FORMAT_3_FINGERPRINT, 16))
