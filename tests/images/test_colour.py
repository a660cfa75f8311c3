"""Colour spaces, bit depths, transparency and orientations decode to the same sRGB pixels."""

import numpy as np
import pytest
from PIL import Image, ImageCms, ImageDraw

from cbirfw import Index
from cbirfw.images import ImageDocument, encode_ppm
from tests.images.helpers import assert_directory_matches, compute_mean_error
from tests.scenes import get_paths, make_patch_image, write_patch_images

Transpose = Image.Transpose
INVERSE_TRANSPOSES = {
    1: None,
    2: Transpose.FLIP_LEFT_RIGHT,
    3: Transpose.ROTATE_180,
    4: Transpose.FLIP_TOP_BOTTOM,
}
INVERSE_TRANSPOSES |= {
    5: Transpose.TRANSPOSE,
    6: Transpose.ROTATE_90,
    7: Transpose.TRANSVERSE,
    8: Transpose.ROTATE_270,
}
RAMP = np.add.outer(np.linspace(0, 0.3, 60), np.linspace(0, 0.7, 90))


@pytest.mark.parametrize("suffix", ["jpg", "webp", "avif", "heic", "png", "tif"])
def test_decode_applies_exif_orientation(image_directory, suffix):
    upright = make_patch_image(0)
    for orientation, transpose in INVERSE_TRANSPOSES.items():
        (exif := Image.Exif())[0x0112] = orientation
        stored = upright if transpose is None else upright.transpose(transpose)
        quality = {} if suffix == "tif" else {"quality": 95}
        stored.save(file := image_directory / f"turned{orientation}.{suffix}", exif=exif.tobytes(), **quality)
        assert ImageDocument(file.read_bytes()).get_size() == upright.size
    assert_directory_matches(image_directory, upright)


def test_high_bit_depth_grey_matches_8_bit(image_directory):
    for suffix in ("png", "tif", "pgm"):
        Image.fromarray(np.rint(RAMP * 65535).astype(np.uint16)).save(image_directory / f"sixteen.{suffix}")
    Image.fromarray(np.rint(RAMP * 65535).astype(">u2")).save(image_directory / "big-endian.tif")
    Image.fromarray(np.rint(RAMP * 4095).astype(np.uint16)).save(image_directory / "twelve.png")
    for name, values in {
        "unit": RAMP,
        "bytes": RAMP * 255,
        "signed": RAMP * 9e5 - 300,
        "hdr": RAMP * 7,
    }.items():
        Image.fromarray(values.astype(np.float32)).save(image_directory / f"{name}.tif")
    assert_directory_matches(image_directory, Image.fromarray(np.rint(RAMP * 255).astype(np.uint8)))


def test_low_range_samples_are_stretched(image_directory):
    Image.fromarray(np.rint(RAMP * 40).astype(np.uint16)).save(image_directory / "faint.tif")
    assert_directory_matches(
        image_directory, Image.fromarray(np.rint(np.rint(RAMP * 40) * 255 / 40).astype(np.uint8))
    )


def test_non_finite_samples_do_not_affect_range(image_directory):
    values = RAMP.astype(np.float32)
    values[0, :2] = np.nan, np.inf
    Image.fromarray(values).save(image_directory / "holes.tif")
    assert_directory_matches(image_directory, Image.fromarray(np.rint(RAMP * 255).astype(np.uint8)))


def test_cmyk_ycbcr_and_icc_profiles_convert_to_srgb(image_directory):
    image, srgb = make_patch_image(0), ImageCms.createProfile("sRGB")
    image.convert("CMYK").save(image_directory / "cmyk.jpg", quality=95)
    image.convert("CMYK").save(image_directory / "cmyk.tif")
    image.convert("YCbCr").save(image_directory / "ycbcr.tif", compression="jpeg", quality=95)
    image.save(image_directory / "damaged-profile.jpg", quality=95, icc_profile=b"no profile")
    # Swap the red and green primaries in the profile, and the same channels in the pixels.
    profile = ImageCms.ImageCmsProfile(srgb).tobytes()
    swapped = profile.replace(b"rXYZ", b"----").replace(b"gXYZ", b"rXYZ").replace(b"----", b"gXYZ")
    for suffix in ("jpg", "png", "webp", "heic"):
        stored = Image.fromarray(np.asarray(image)[..., [1, 0, 2]])
        stored.save(image_directory / f"profile.{suffix}", quality=95, icc_profile=swapped)
    assert_directory_matches(image_directory, image)


def test_lab_converts_to_srgb(image_directory):
    profiles = map(ImageCms.createProfile, ["sRGB", "LAB"])
    ImageCms.profileToProfile(make_patch_image(0), *profiles, outputMode="LAB").save(
        image_directory / "lab.tif"
    )
    index = Index.build(write_patch_images(image_directory, range(1, 9), size=(192, 128)))
    assert compute_mean_error(index.preview("lab.tif"), make_patch_image(0)) < 2
    assert get_paths(index.search(make_patch_image(0)).top(1)) == ["lab.tif"]


@pytest.mark.parametrize("shape", ["ellipse", "rectangle"])
def test_dark_drawing_is_flattened_on_white(image_directory, shape):
    alpha = Image.new("L", (120, 90))
    getattr(ImageDraw.Draw(alpha), shape)((50, 10, 110, 70), fill=255)
    drawing = Image.new("RGBA", alpha.size, "black")
    drawing.putalpha(alpha)
    drawing.save(image_directory / "rgba.png")
    drawing.convert("LA").save(image_directory / "grey.png")
    palette = alpha.point(lambda level: level // 255)
    palette.putpalette([0, 0, 0, 0, 0, 0])
    for suffix in ("png", "gif"):
        palette.save(image_directory / f"palette.{suffix}", transparency=0, optimize=False)
    assert_directory_matches(image_directory, alpha.point(lambda level: 255 - level))


def test_all_formats_and_suffixes_match_reference(image_directory):
    image, second = make_patch_image(0), {"save_all": True, "append_images": [make_patch_image(50)]}
    for name in ("a.JPG", "b.jpeg", "c.jfif", "d.HEIC", "e.jp2", "f.bmp", "g.ppm", "h.TIFF"):
        image.save(image_directory / name, **{} if "TIF" in name else {"quality": 95})
    image.save(image_directory / "really-png.jpg", "PNG")
    image.save(image_directory / "progressive.jpg", progressive=True, quality=95)
    for name in ("stereo.mpo", "animated.png", "animated.webp"):
        image.save(image_directory / name, quality=95, **second)
    assert_directory_matches(image_directory, image)


def test_animated_gif_decodes_first_frame(image_directory):
    first, second = (make_patch_image(seed).convert("L") for seed in (0, 50))
    for frame in (first, second):  # An explicit palette, since Pillow's quantization varies by version.
        frame.putpalette([value for level in range(256) for value in (level, 255 - level, level // 2)])
    first.save(image_directory / "animated.gif", save_all=True, append_images=[second])
    assert_directory_matches(image_directory, first.convert("RGB"))


def test_group4_tiff_matches_reference(image_directory):
    page = make_patch_image(0).convert("L").point(lambda level: 255 * (level > 128))
    page.convert("1").save(image_directory / "fax.tif", compression="group4")
    assert_directory_matches(image_directory, page)


@pytest.mark.parametrize("outlier", [70, -9999])
def test_outlier_sample_does_not_affect_range(outlier):
    values = RAMP.astype(np.float32)
    values[5, 5] = outlier
    assert (
        compute_mean_error(
            ImageDocument(encode_ppm(values)).decode_preview(999),
            ImageDocument(encode_ppm(RAMP)).decode_preview(999),
        )
        < 3
    )
