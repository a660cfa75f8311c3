from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from io import BytesIO

import numpy as np
import pytest
from PIL import Image

from cbirfw import Index
from cbirfw.images import ImageDocument, ImageMetadata
from cbirfw.images.readers.raw import read_raw_tags
from tests.images.helpers import assert_decodes_to, compute_mean_error, encode_dng, encode_image, encode_tiff
from tests.scenes import get_paths, make_patch_image, write_patch_images

SENSOR, PREVIEW = make_patch_image(0, (768, 512)), make_patch_image(1, (384, 256))
ROTATION_DEGREES = {1: 0, 3: 180, 6: -90, 8: 90}


def make_dated_exif(taken):
    (exif := Image.Exif()).get_ifd(0x8769)[36867] = taken
    return exif


def make_pdf(*pages):
    return encode_image(pages[0], "PDF", save_all=True, append_images=pages[1:], quality=95)


@pytest.mark.parametrize("orientation", ROTATION_DEGREES)
@pytest.mark.parametrize(
    "preview", [PREVIEW, encode_image(PREVIEW, "JPEG", quality=95)], ids=["bitmap", "JPEG"]
)
def test_raw_decodes_upright_preview(preview, orientation):
    data = encode_dng(SENSOR, preview, orientation)
    assert_decodes_to(data, PREVIEW.rotate(ROTATION_DEGREES[orientation], expand=True))
    size = SENSOR.rotate(ROTATION_DEGREES[orientation], expand=True).size
    assert ImageDocument(data).read_metadata() == ImageMetadata(
        datetime(2019, 6, 21, 12), "Acme Snap 1", *size
    )


@pytest.mark.parametrize("orientation", [1, 3, 6])
@pytest.mark.parametrize("compression", [None, "jpeg", "zlib"])
@pytest.mark.parametrize("layout", [{"rowsperstrip": 208}, {"tile": (128, 128)}], ids=["strips", "tiles"])
def test_dng_preview_in_strips_or_tiles_is_decoded(layout, compression, orientation):
    data = encode_dng(SENSOR, PREVIEW, orientation, compression=compression, **layout)
    assert_decodes_to(data, PREVIEW.rotate(ROTATION_DEGREES[orientation], expand=True), tolerance=3)


def test_upright_raw_preview_is_not_rotated_again():
    upright = PREVIEW.rotate(-90, expand=True)
    assert_decodes_to(encode_dng(SENSOR, upright, orientation=6), upright)


@pytest.mark.parametrize(
    "preview",
    [None, make_patch_image(1, (96, 64)), encode_image(PREVIEW, "JPEG")[:2000]],
    ids=["none", "tiny", "damaged"],
)
def test_raw_without_usable_preview_decodes_sensor_data(preview):
    document = ImageDocument(encode_dng(SENSOR, preview, orientation=6))
    assert compute_mean_error(document.decode_preview(192), make_patch_image(0).rotate(-90, expand=True)) < 8


def test_read_raw_tags_finds_camera_in_non_tiff_formats():
    (camera := Image.Exif())[271] = "Acme"
    block = camera.tobytes()[6:]
    for data in (
        b"\0\0\0\x18ftypcrx ....CMT1" + block,
        b"FUJIFILM\xff\xd8..Exif\0\0" + block,
        b"MMOR" + block[4:],
    ):
        assert read_raw_tags(BytesIO(data)) == {271: "Acme"}


def test_tiff_with_camera_tags_is_not_read_as_raw():
    data = encode_tiff(
        np.asarray(PREVIEW) * np.uint16(257), extratags=[(271, "s", 0, "NIKON"), (272, "s", 0, "D70")]
    )
    assert_decodes_to(data, PREVIEW)
    assert ImageDocument(data).read_metadata().camera == "NIKON D70"


def test_raw_and_jpeg_pair_is_one_result(image_directory):
    for seed, name in enumerate(["alone", "pair", "undated", "other-shot", "cut"]):
        (image_directory / f"{name}.DNG").write_bytes(
            encode_dng(SENSOR, make_patch_image(seed, PREVIEW.size))
        )
    make_patch_image(1).save(image_directory / "pair.jpg", exif=make_dated_exif("2019:06:21 12:00:00"))
    make_patch_image(2).save(image_directory / "UNDATED.JPG")
    make_patch_image(9).save(image_directory / "other-shot.jpg", exif=make_dated_exif("2021:01:01 09:00:00"))
    (image_directory / "cut.jpg").write_bytes(encode_image(make_patch_image(4), "JPEG")[:2000])
    (image_directory / "junk.nef").write_bytes(b"FUJIFILM" + bytes(5000))
    index = Index.build(image_directory)
    assert set(index.paths) == {
        "alone.DNG",
        "pair.jpg",
        "UNDATED.JPG",
        "other-shot.DNG",
        "other-shot.jpg",
        "cut.DNG",
    }
    assert dict(index.skipped).keys() == {"cut.jpg", "junk.nef"}
    assert get_paths(index.search(image_directory / "pair.DNG").top(1)) == ["pair.jpg"]
    (image_directory / "pair.jpg").unlink()
    assert get_paths(Index.build(image_directory).search(make_patch_image(1)).top(1)) == ["pair.DNG"]


def test_every_pdf_page_is_searchable(image_directory):
    pages = [make_patch_image(10), make_patch_image(11, (100, 150)), make_patch_image(12)]
    (write_patch_images(image_directory, range(4)) / "scan.PDF").write_bytes(make_pdf(*pages))
    index = Index.build(image_directory)
    assert (len(index), index.skipped) == (7, [])
    for page_number, page in enumerate(pages, 1):
        (hit,) = index.search(page).top(1)
        assert (hit.path, hit.page) == ("scan.PDF", page_number)
        assert compute_mean_error(index.preview(hit).resize(page.size), page) < 3


def test_encrypted_or_corrupt_pdf_is_skipped_with_reason(image_directory):
    encryption = b"/Encrypt <</Filter/Standard/V 1/R 2/P -4/O <%s>/U <%s>>> /Root" % (b"ab" * 32, b"cd" * 32)
    (write_patch_images(image_directory, [0]) / "locked.pdf").write_bytes(
        make_pdf(PREVIEW).replace(b"/Root", encryption)
    )
    (image_directory / "stump.pdf").write_bytes(make_pdf(PREVIEW)[:40])
    reasons = dict(Index.build(image_directory).skipped)
    assert "password" in reasons["locked.pdf"] and "cannot be decoded" in reasons["stump.pdf"]


def test_concurrent_pdf_decoding_matches_sequential():
    files = [make_pdf(make_patch_image(seed)) for seed in range(4)]
    expected = [ImageDocument(data).decode_square(16) for data in files]
    with ThreadPoolExecutor(8) as pool:
        assert np.array_equal(
            list(pool.map(lambda data: ImageDocument(data).decode_square(16), files * 8)), expected * 8
        )
