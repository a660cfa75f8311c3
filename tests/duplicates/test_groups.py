"""One directory holds copies of every kind, and different pictures that share much of their content."""

import shutil
from collections import defaultdict

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageChops, ImageDraw, ImageOps

from cbirfw import Index
from tests import copies, pages
from tests.copies import COPY_EDITS, make_photo

EXPECTED_DIFFERENCES = {
    "thumbnail": "smaller",
    "soft": "blurred",
    "grey": "grey",
    "sepia": "grey",
    "vignetted": "recoloured",
    "askew": "tilted",
    "framed": "framed",
    "posted": "framed",
    "titled": "overlaid",
    "watermarked": "overlaid",
    "stickered": "overlaid",
    "trimmed": "cropped",
    "quarter": "cropped",
    "several": "mirrored",
}


def set_capture_tags(image, time="10:00:00", **tags):
    tags["DateTimeOriginal"] = f"2020:05:01 {time}"
    exif = Image.Exif()
    exif.get_ifd(ExifTags.IFD.Exif).update({ExifTags.Base[name]: value for name, value in tags.items()})
    image.info["exif"] = exif.tobytes()
    return image


def draw_chat(seed, size=(400, 860)):
    rng, screen = np.random.default_rng(seed), Image.new("RGB", size, "white")
    draw = ImageDraw.Draw(screen)
    for number, top in enumerate(range(20, size[1] - 60, 70)):
        left, colour = [(16, "#e4e4ea"), (100, "#a0e4a0")][number % 2]
        draw.rounded_rectangle((left, top, left + 284, top + 56), 20, colour)
        draw.text((left + 14, top + 18), pages.make_random_text(rng, 3), "black", pages.load_font(16))
    return screen


def highlight(page):
    mask = Image.new("RGB", page.size, "white")
    mask.paste("yellow", (100, 280, 700, 316))
    return ImageChops.multiply(page, mask)


def draw_invoice(amount):
    page = pages.make_form(0)
    ImageDraw.Draw(page).text((580, 814), amount, "black", pages.load_font(24))
    return page


def draw_ticket(number):
    image = make_photo(43, (600, 300))
    ImageDraw.Draw(image).text((400, 250), number, "black", pages.load_font(20))
    return image


def draw_product(colour):
    sheet = Image.new("RGB", (400, 300), "white")
    sheet.paste(
        colour, (120, 70), pages.make_logo(3, 160).convert("L").point(lambda level: 255 * (level < 128))
    )
    return sheet


def generate_non_copies(rng):
    """Yield (what they share, images of which none is a copy of another)."""
    wide, seeds = make_photo(40, (900, 300)), iter(range(50, 90))
    yield "watermark", [copies.add_watermark(make_photo(next(seeds)), rng) for _ in range(3)]
    yield "frame", [copies.add_ornate_frame(make_photo(next(seeds)), rng) for _ in range(3)]
    yield (
        "caption",
        [
            copies.add_caption(make_photo(next(seeds)), np.random.default_rng(0), "SAME WORDS")
            for _ in range(3)
        ],
    )
    yield "app", [copies.make_screenshot(make_photo(next(seeds)), np.random.default_rng(0)) for _ in range(2)]
    letters = [pages.make_letter(seed, head=5) for seed in range(2)]
    yield "letterhead", [*letters, letters[0].crop((80, 30, 900, 240))]
    yield "form", [draw_invoice(""), draw_invoice("1,380.00"), draw_invoice("1,330.00"), pages.make_form(1)]
    yield (
        "ticket",
        [draw_ticket("No. 4038"), draw_ticket("No. 4088"), draw_ticket("No. 4030").resize((570, 285))],
    )
    yield "chain", [wide.crop((left, 0, left + 400, 300)) for left in range(0, 401, 80)]
    tiles = [make_photo(next(seeds)) for _ in range(2)]
    yield "collage", [*tiles, copies.make_collage(*tiles)]
    yield (
        "webcam",
        [make_photo(41), *(copies.add_occluder(make_photo(41), make_photo(seed), rng) for seed in (98, 99))],
    )
    yield (
        "tripod",
        [set_capture_tags(make_photo(42), "10:00:00"), set_capture_tags(make_photo(42), "10:00:01")],
    )
    yield "burst", [set_capture_tags(make_photo(44), SubsecTimeOriginal=digits) for digits in ("10", "50")]
    yield "bracket", [set_capture_tags(make_photo(45), ExposureBiasValue=stops) for stops in (0, 1)]
    yield "chat", [draw_chat(0), draw_chat(1)]
    yield "highlight", [pages.make_letter(7), highlight(pages.make_letter(7))]
    yield "colour", [draw_product("#c02020"), draw_product("#2060e0")]


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    directory, rng = tmp_path_factory.mktemp("duplicates"), np.random.default_rng(0)
    for seed, edit in enumerate(EXPECTED_DIFFERENCES):
        make_photo(seed).save(directory / f"{edit}-original.jpg", quality=92)
        COPY_EDITS[edit](make_photo(seed), rng).save(directory / f"{edit}-copy.jpg", quality=80)
    make_photo(30).save(directory / "many-original.jpg", quality=92)
    shutil.copy(directory / "many-original.jpg", directory / "many-original (1).jpg")
    for edit in "thumbnail", "titled", "half", "grey", "posted", "trimmed":
        COPY_EDITS[edit](make_photo(30), rng).save(directory / f"many-{edit}.jpg")
    shot = ImageOps.colorize(make_photo(31).convert("L"), "#102030", "#d0e0f0")
    shot.save(directory / "blue-original.jpg", quality=92)
    Image.blend(shot, make_photo(31), 0.4).resize((160, 120)).save(directory / "blue-small.jpg")
    pages.make_letter(9).save(directory / "page-original.png")
    pages.make_letter(9).resize((900, 1273)).save(directory / "page-copy.jpg", quality=70)
    (voucher := make_photo(32, (600, 300))).save(directory / "voucher-blank.jpg", quality=90)
    ImageDraw.Draw(voucher).text((200, 140), "Alice 120 EUR", "black", pages.load_font(24))
    voucher.save(directory / "voucher-filled.jpg", quality=90)
    for level in 1, 9:
        draw_chat(2, (400, 6000)).save(directory / f"long-{level}.png", compress_level=level)
    (gradient := Image.linear_gradient("L")).save(directory / "gradient-original.png")
    gradient.save(directory / "gradient-copy.jpg", quality=50)
    for name, images in generate_non_copies(rng):
        for number, image in enumerate(images):
            image.save(directory / f"{name}-{number}.jpg", quality=90, exif=image.info.get("exif", b""))
    return Index.build(directory)


def group_by_prefix(groups):
    named = defaultdict(list)
    for group in groups:
        named[group[0].path.partition("-")[0]].append(group)
    return named


@pytest.fixture(scope="module")
def groups(index):
    return group_by_prefix(index.duplicates())


@pytest.mark.parametrize("edit", EXPECTED_DIFFERENCES)
def test_copy_follows_its_original_and_lists_its_differences(groups, edit):
    ((best, copy),) = groups[edit]
    assert (best.path, best.differences, copy.path) == (f"{edit}-original.jpg", (), f"{edit}-copy.jpg")
    assert EXPECTED_DIFFERENCES[edit] in copy.differences


def test_different_pictures_with_shared_content_are_not_grouped(groups):
    assert groups.keys() - EXPECTED_DIFFERENCES.keys() == {
        "many",
        "page",
        "blue",
        "voucher",
        "long",
        "gradient",
    }


def test_all_copies_of_one_photo_are_one_group(groups, index):
    ((best, twin, *others),) = groups["many"]
    assert (best.path, twin.path, twin.differences) == (
        "many-original.jpg",
        "many-original (1).jpg",
        ("identical",),
    )
    assert len(others) == 6
    assert (best.width, best.height, best.bytes) == (400, 300, (index.folder / best.path).stat().st_size)


def test_page_is_grouped_with_its_smaller_copy(groups):
    assert [(copy.path, copy.differences) for copy in groups["page"][0]] == [
        ("page-original.png", ()),
        ("page-copy.jpg", ("smaller",)),
    ]


def test_thumbnail_is_not_the_best_even_if_it_has_more_colours(groups):
    assert [copy.path for copy in groups["blue"][0]] == ["blue-original.jpg", "blue-small.jpg"]


def test_box_of_framed_copy_outlines_the_picture(groups):
    x0, y0, x1, y1 = (screen := groups["posted"][0][1]).box
    assert ((x1 - x0) * screen.width, (y1 - y0) * screen.height) == pytest.approx((450, 338), abs=3)


def test_filled_in_form_precedes_blank_form(groups):
    ((filled, blank),) = groups["voucher"]
    assert (filled.path, blank.differences, blank.is_redundant) == ("voucher-filled.jpg", ("blank",), False)


@pytest.mark.parametrize("prefix", ["long", "gradient"])
def test_copies_without_usable_keypoints_are_grouped(groups, prefix):
    ((_, copy),) = groups[prefix]
    assert copy.is_redundant


def test_identical_copies_of_a_shared_part_are_grouped(image_directory):
    letters = [pages.make_letter(seed, head=5) for seed in range(2)]
    for number, image in enumerate([*letters, *[letters[0].crop((80, 30, 900, 240))] * 2]):
        image.save(image_directory / f"{number}.jpg", quality=90)
    (group,) = Index.build(image_directory, method="detail").duplicates()
    assert [copy.path for copy in group] == ["2.jpg", "3.jpg"]


def test_captioned_copy_follows_a_more_finely_quantised_original(image_directory):
    (image := copies.recompress_jpeg(make_photo(0), 75)).save(image_directory / "original.jpg", quality=95)
    copies.add_caption(image, np.random.default_rng(0)).save(image_directory / "captioned.jpg", quality=75)
    ((best, copy),) = Index.build(image_directory, method="detail").duplicates()
    assert (best.path, copy.differences) == ("original.jpg", ("overlaid",))


def test_edited_copies_are_not_redundant(groups):
    assert not any(copy.is_redundant for edit in EXPECTED_DIFFERENCES for copy in groups[edit][0])


def test_similar_groups_different_shots_without_marking_them_redundant(index):
    prefixes = {"webcam", "tripod", "burst", "bracket"}
    similar = group_by_prefix(
        index.duplicates([f"{name}-*" for name in (*prefixes, "watermark")], similar=True)
    )
    assert similar.keys() == prefixes
    assert [copy.differences for copy in similar["webcam"][0]] == [(), ("similar",), ("similar",)]
    assert similar["tripod"][0][0].taken.year == 2020
    assert not any(copy.is_redundant for prefix in prefixes for copy in similar[prefix][0])


@pytest.mark.parametrize("offsets", [("+00:00", "+09:00"), ("", "")])
def test_one_photo_dated_in_two_time_zones_is_one_group(image_directory, offsets):
    for time, offset in zip(("10:00:00", "19:00:00"), offsets, strict=True):
        image = set_capture_tags(make_photo(0), time, OffsetTimeOriginal=offset)
        image.save(image_directory / f"{time[:2]}.jpg", exif=image.info["exif"])
    (group,) = Index.build(image_directory, method="detail").duplicates()
    assert [copy.is_redundant for copy in group] == [False, False]
