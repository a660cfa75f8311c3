"""Slightly malformed files, and valid but unusual ones, decode to the reference image."""

import subprocess
import sys
import zlib
from io import BytesIO
from random import Random

import imagecodecs
import numpy as np
import pillow_heif
import pytest
import tifffile
from PIL import Image, ImageCms, ImageDraw

from cbirfw import Index
from cbirfw.errors import ImageError
from cbirfw.images import ImageDocument
from tests.images.helpers import (
    assert_decodes_to,
    compute_mean_error,
    encode_image,
    encode_tiff,
    make_png_chunk,
)
from tests.scenes import get_paths, make_patch_image, write_patch_images

REFERENCE = make_patch_image(0)
RGB, GREY = np.asarray(REFERENCE), np.asarray(REFERENCE.convert("L"))
VIDEO = b"\0\0\0\x18ftypmp42" + Random(0).randbytes(20000)
JPEG_OPTIONS = [
    {},
    {"progressive": True},
    {"restart_marker_rows": 1},
    {"progressive": True, "restart_marker_blocks": 3},
]


@pytest.mark.parametrize("options", JPEG_OPTIONS)
@pytest.mark.parametrize("trailer", [b"", VIDEO, b"\0" * 100, b"\xff\xd9" + VIDEO], ids=len)
def test_complete_jpeg_decodes_without_end_marker(options, trailer):
    jpeg = encode_image(REFERENCE, "JPEG", **options)
    assert_decodes_to(jpeg[:-2] + trailer, Image.open(BytesIO(jpeg)), tolerance=4)
    assert ImageDocument(jpeg[:-2] + trailer).decode_preview(999) == ImageDocument(jpeg).decode_preview(999)


@pytest.mark.parametrize("options", JPEG_OPTIONS)
@pytest.mark.parametrize("trailer", [b"", VIDEO], ids=len)
def test_truncated_jpeg_is_rejected(options, trailer):
    jpeg = encode_image(REFERENCE, "JPEG", quality=95, **options)
    between_scans, at_restart_marker = jpeg.rindex(b"\xff\xda"), jpeg.rfind(b"\xff\xd3")
    lengths = {len(jpeg) * percent // 100 for percent in (30, 60, 90, 98)}
    for length in lengths | {between_scans, at_restart_marker} - {-1}:
        with pytest.raises(ImageError):
            ImageDocument(jpeg[:length] + trailer).decode_square(32)


@pytest.mark.parametrize("offset", [33, -12], ids=["before-IDAT", "after-IDAT"])
@pytest.mark.parametrize(
    "chunk",
    [
        make_png_chunk(b"tEXt", b"Comment\0hello")[:-1] + b"?",
        make_png_chunk(b"iCCP", b"name\0\0" + zlib.compress(b"profile"))[:-1] + b"?",
        make_png_chunk(b"iCCP", b"name\0\0" + zlib.compress(bytes(3 * 2**20))),
        make_png_chunk(b"iCCP", b"name\0\7junk"),
        make_png_chunk(b"zTXt", b"History\0\0" + zlib.compress(bytes(3 * 2**20))),
        make_png_chunk(b"iTXt", b"XML:com.adobe.xmp\0\1\0\0\0" + zlib.compress(bytes(3 * 2**20))),
        make_png_chunk(b"pHYs", b"\0"),
        make_png_chunk(b"eXIf", b"junk"),
    ],
    ids=lambda chunk: chunk[4:8].decode(),
)
def test_png_ignores_corrupt_or_oversized_ancillary_chunk(offset, chunk):
    png = encode_image(REFERENCE, "PNG")
    assert (
        ImageDocument(png[:offset] + chunk + png[offset:]).decode_preview(999).tobytes()
        == REFERENCE.tobytes()
    )


def test_png_applies_large_profile_and_trailing_exif():
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"----").replace(b"gXYZ", b"rXYZ").replace(b"----", b"gXYZ")
    png = encode_image(
        Image.fromarray(RGB[::-1, ::-1, [1, 0, 2]]), "PNG", icc_profile=swapped + bytes(2 * 2**20)
    )
    (exif := Image.Exif())[0x0112] = 3
    assert_decodes_to(png[:-12] + make_png_chunk(b"eXIf", exif.tobytes()[6:]) + png[-12:], REFERENCE)


def encode_nclx_signal(primaries, transfer):
    """Return `REFERENCE` as a signal from 0 to 1, by the formulas of BT.2087, BT.2100 and BT.2408."""
    srgb = RGB / 255
    linear = np.where(srgb <= 0.04045, srgb / 12.92, ((srgb + 0.055) / 1.055) ** 2.4)
    to_bt2020 = [[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.088, 0.8956]]
    to_p3 = [[0.8225, 0.1775, 0], [0.0332, 0.9668, 0], [0.0171, 0.0724, 0.9105]]
    linear = linear @ np.transpose({9: to_bt2020, 12: to_p3}[primaries]) + 1e-9
    if transfer == 16:
        power = (linear * 203 / 10000) ** 0.1593017578125
        return ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375
    if transfer == 18:
        scene = linear * 0.203 * (linear * 0.203 @ [0.2627, 0.678, 0.0593])[..., None] ** (-0.2 / 1.2)
        high = 0.17883277 * np.log(np.maximum(12 * scene - 0.28466892, 1e-9)) + 0.55991073
        return np.where(scene <= 1 / 12, np.sqrt(3 * scene), high)
    return np.where(linear <= 0.0031308, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055)


@pytest.mark.parametrize(("primaries", "transfer"), [(12, 13), (9, 13), (9, 16), (9, 18), (12, 16)])
def test_wide_gamut_and_hdr_convert_to_srgb(primaries, transfer):
    signal = encode_nclx_signal(primaries, transfer)
    heif = pillow_heif.from_bytes("RGB;16", REFERENCE.size, np.rint(signal * 65535).astype("<u2").tobytes())
    nclx = {"color_primaries": primaries, "transfer_characteristics": transfer, "matrix_coefficients": 9}
    heif.save(file := BytesIO(), quality=95, chroma=444, save_nclx_profile=True, full_range_flag=1, **nclx)
    ten_bits = np.rint(signal * 1023).astype(np.uint16)
    avif = imagecodecs.avif_encode(
        ten_bits, 95, speed=10, bitspersample=10, primaries=primaries, transfer=transfer
    )
    png = imagecodecs.png_encode(np.rint(signal * 65535).astype(np.uint16))
    for data in (
        file.getvalue(),
        avif,
        png[:33] + make_png_chunk(b"cICP", bytes([primaries, transfer, 0, 1])) + png[33:],
    ):
        assert_decodes_to(bytes(data), REFERENCE, tolerance=2.5)


@pytest.mark.parametrize("bits", [10, 12, 14, 16])
@pytest.mark.parametrize("kind", ["grey", "rgb", "alpha of as many bits", "alpha of 16 bits"])
def test_white_level_is_inferred_in_16_bit_file(bits, kind):
    values = np.rint((GREY if kind == "grey" else RGB) / 255 * (2**bits - 1)).astype(np.uint16)
    if "alpha" in kind:
        values = np.dstack([values, np.full(GREY.shape, 65535 if "16" in kind else 2**bits - 1, np.uint16)])
    files = [imagecodecs.png_encode(values), imagecodecs.jpeg2k_encode(values, bitspersample=16)]
    files += [
        encode_tiff(values),
        encode_tiff(values, compression="lzw", predictor=True, byteorder=">", tile=(64, 64)),
    ]
    if kind == "rgb":
        files.append(encode_tiff(np.moveaxis(values, 2, 0), photometric="rgb", planarconfig="separate"))
        files.append(b"P6 192 128 65535\n" + values.astype(">u2").tobytes())
    for data in files:
        assert_decodes_to(bytes(data), REFERENCE.convert("L") if kind == "grey" else REFERENCE, tolerance=0.5)


def test_dark_8_bit_data_in_16_bit_file_is_not_stretched():
    assert_decodes_to(encode_tiff(RGB // 5 * np.uint16(257)), Image.fromarray(RGB // 5), tolerance=0.5)


@pytest.mark.parametrize("dtype", ["<f2", "<f4", ">f4", "<f8"])
def test_float_tiff_matches_reference(dtype):
    values = (RGB / 255).astype(dtype)
    assert_decodes_to(encode_tiff(values, photometric="rgb"), REFERENCE)
    assert_decodes_to(encode_tiff(values, photometric="rgb", compression="zlib", predictor=True), REFERENCE)
    assert_decodes_to(encode_tiff((GREY / 255).astype(dtype)), REFERENCE.convert("L"))


@pytest.mark.parametrize(("dtype", "white"), [("u1", 255), ("u2", 65535), ("u2", 4095), ("f4", 1)])
def test_tiff_miniswhite_and_grey_alpha_match_reference(dtype, white):
    values, alpha = (GREY / 255 * white).astype(dtype), np.full(GREY.shape, white, dtype)
    assert_decodes_to(encode_tiff(white - values, photometric="miniswhite"), REFERENCE.convert("L"))
    alpha[:, :64] = 0
    flattened = Image.fromarray(np.where(alpha, GREY, 255).astype(np.uint8))
    for kind, stored in (("unassalpha", values), ("assocalpha", values * (alpha > 0))):
        data = encode_tiff(np.dstack([stored, alpha]), photometric="minisblack", extrasamples=[kind])
        assert_decodes_to(data, flattened)


def test_tiff_masks_and_previews_are_not_pages():
    with tifffile.TiffWriter(file := BytesIO()) as writer:
        writer.write(RGB[::4, ::4], subfiletype=1)
        writer.write(RGB)
        writer.write(GREY > 0, subfiletype=4, photometric="mask")
    assert ImageDocument(file.getvalue()).page_count == 1
    assert_decodes_to(file.getvalue(), REFERENCE)


@pytest.mark.parametrize("corrupt_page", [1, 2, 3])
def test_corrupt_tiff_page_does_not_affect_other_pages(image_directory, caplog, corrupt_page):
    with tifffile.TiffWriter(scan := write_patch_images(image_directory, [0]) / "scan.tif") as writer:
        for page in (1, 2, 3):
            writer.write(np.asarray(make_patch_image(page)), compression="zlib")
    with tifffile.TiffFile(scan) as written, scan.open("r+b") as file:
        file.seek(written.pages[corrupt_page - 1].dataoffsets[0])
        file.write(bytes(100))
    index = Index.build(image_directory)
    for page in {1, 2, 3} - {corrupt_page}:
        (hit,) = index.search(make_patch_image(page)).top(1)
        assert (hit.path, hit.page) == ("scan.tif", page)
    assert f"page {corrupt_page} of 'scan.tif' is indexed as blank" in caplog.text


@pytest.mark.parametrize("colour", ["white", "#f4f4e0"])
def test_light_drawing_is_flattened_on_dark_background(image_directory, colour):
    for shape in ("ellipse", "rectangle"):
        drawing = Image.new("RGBA", (120, 90))
        getattr(ImageDraw.Draw(drawing), shape)((50, 10, 110, 70), fill=colour)
        for suffix in ("png", "gif", "tif"):
            drawing.save(image_directory / f"{shape}.{suffix}")
    index = Index.build(write_patch_images(image_directory, range(4)))
    *copies, other = index.search("ellipse.png").top(4)
    assert all(path.startswith("ellipse") for path in get_paths(copies)) and other.distance > 0.01
    assert np.asarray(Image.open(BytesIO(index.thumbnail("ellipse.png"))).convert("L")).std() > 50


def test_white_shape_with_dark_outline_is_flattened_on_white():
    drawing = Image.new("RGBA", (2000, 1500))
    ImageDraw.Draw(drawing).ellipse((500, 100, 1800, 1400), "white", "black", 2)
    preview = ImageDocument(encode_image(drawing, "PNG", compress_level=1)).decode_preview(100)
    assert preview.getpixel((0, 0)) == (255, 255, 255)


@pytest.mark.parametrize("image_format", ["GIF", "PNG", "WEBP", "AVIF"])
@pytest.mark.parametrize("initial_colour", ["black", "white"])
def test_fade_in_animation_decodes_highest_contrast_frame(image_format, initial_colour):
    opacities = (0, 0.1, 0.5, 1, 0.5)
    first, *others = (
        Image.blend(Image.new("RGB", REFERENCE.size, initial_colour), REFERENCE, opacity)
        for opacity in opacities
    )
    data = encode_image(first, image_format, save_all=True, append_images=others, quality=95, speed=10)
    (animation := Image.open(BytesIO(data))).seek(opacities.index(1))
    assert_decodes_to(data, animation.convert("RGB"), tolerance=0.5)


def test_mif1_avif_and_dib_match_reference():
    avif = encode_image(REFERENCE, "AVIF", quality=95)
    assert_decodes_to(avif[:8] + b"mif1" + avif[12:], REFERENCE, tolerance=3)
    assert_decodes_to(encode_image(REFERENCE, "DIB"), REFERENCE)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "AVIF", "HEIF"])
def test_decode_ignores_corrupt_exif(kind):
    (exif := Image.Exif())[271] = "A" * 60
    block = exif.tobytes()[6:]
    data = encode_image(REFERENCE, kind, exif=exif.tobytes(), quality=95).replace(
        block, Random(0).randbytes(len(block))
    )
    assert_decodes_to(data, REFERENCE)
    assert ImageDocument(data).read_metadata().camera == ""


def test_jpeg_comment_between_scans_does_not_end_image():
    before, marker, last_scan = encode_image(REFERENCE, "JPEG", progressive=True, quality=95).rpartition(
        b"\xff\xda"
    )
    assert_decodes_to(before + b"\xff\xfe\0\4hi" + marker + last_scan + VIDEO, REFERENCE)


@pytest.mark.parametrize("white", [4095, 65535])
def test_16_bit_png_over_memory_budget_matches_reference(monkeypatch, white):
    monkeypatch.setattr("cbirfw.images.readers.png.DECODE_BUDGET_BYTES", 1)
    assert_decodes_to(imagecodecs.png_encode(np.rint(RGB / 255 * white).astype(np.uint16)), REFERENCE)


def test_corrupt_metadata_prints_nothing(image_directory):
    junk = b"Exif\0\0II*\0\x08\0\0\0\xff\x7f" + Random(0).randbytes(60)
    for suffix in ("jpg", "png", "webp"):
        REFERENCE.save(image_directory / f"junk.{suffix}", exif=junk)
    (image_directory / "junk.tif").write_bytes(
        encode_tiff(RGB, extratags=[(34665 + 1, "I", 1, 2**31), (274, "H", 1, 99)])
    )
    code = f"import cbirfw; print(len(cbirfw.Index.build({str(image_directory)!r})))"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("4\n", "")
    assert (
        compute_mean_error(
            ImageDocument((image_directory / "junk.jpg").read_bytes()).decode_preview(999), REFERENCE
        )
        < 4
    )
