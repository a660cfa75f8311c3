"""Which files can be deleted without loss."""

import os
import shutil
import struct
from io import BytesIO

import cv2
import imagecodecs
import numpy as np
import pillow_heif
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageCms, ImageDraw, ImageFilter, ImageOps, PngImagePlugin

from cbirfw import Index
from cbirfw.duplicates import groups as groups_module
from cbirfw.duplicates.derivation import Derivation, find_derivation
from cbirfw.duplicates.metadata import read_metadata
from tests import pages
from tests.copies import FAINT_EDITS, SMALL_EDITS, make_photo

SIZE = (240, 180)
VIDEO = b"\0\0\0\x18ftypmp42" + bytes(range(256))


def encode(image, format="JPEG", **options):
    if format == "HEIF":
        pillow_heif.from_pillow(image).save(file := BytesIO(), quality=60)
    else:
        image.save(file := BytesIO(), format, **options)
    return file.getvalue()


def decode(data):
    return Image.open(BytesIO(data)).convert("RGB")


def make_exif(**tags):
    exif = Image.Exif()
    exif.update({ExifTags.Base[name]: value for name, value in tags.items()})
    return exif.tobytes()


def write_files(directory, files):
    for name, data in files.items():
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_bytes(data)
    return Index.build(directory, method="detail")


def find_replacements(index, **options):
    groups = index.duplicates(**options)
    return {copy.path: copy.replacement for group in groups for copy in group if copy.is_redundant}


# Each function takes an image, and returns the bytes of an original and of a file that was made from it.


def derive(operation=lambda image: image, format="JPEG", **options):
    def make_pair(image):
        original = encode(image, quality=88)
        return original, encode(operation(decode(original)), format, **options)

    return make_pair


def append_bytes(suffix):
    return lambda image: (original := encode(image), original + suffix)


def make_rotated_pair(image):
    original = encode(image, quality=92, exif=make_exif(Orientation=6))
    return original, encode(ImageOps.exif_transpose(Image.open(BytesIO(original))), quality=70)


def make_rotated_thumbnail_pair(image):
    original = encode(image, quality=92, exif=(exif := make_exif(Orientation=6, Artist="A")))
    return original, encode(halve(decode(original)), exif=exif)


def make_alpha_pair(image, edit_alpha=False):
    image.putalpha(Image.radial_gradient("L").resize(image.size))
    copy = halve(image)
    if edit_alpha:
        copy.putpixel((30, 30), (*copy.getpixel((30, 30))[:3], 20))
    return encode(image, "PNG"), encode(copy, "PNG")


def make_16_bit_tiff(image):
    noise = np.random.default_rng(0).integers(0, 100, (*image.size[::-1], 3), np.uint16)
    tifffile.imwrite(file := BytesIO(), np.asarray(image, np.uint16) * 256 + noise, metadata=None)
    return file.getvalue()


def make_heif_pair(image):
    original = encode(image, "HEIF")
    return original, encode(pillow_heif.open_heif(original).to_pillow(), quality=92)


def make_two_image_heif_pair(image):
    (heif := pillow_heif.from_pillow(image)).add_from_pillow(ImageOps.mirror(image))
    heif.save(file := BytesIO())
    return file.getvalue(), encode(pillow_heif.open_heif(file.getvalue()).to_pillow(), "PNG")


def make_assigned_profile_pair(image):
    return tuple(encode(image, icc_profile=imagecodecs.cms_profile(name)) for name in ("adobergb", "srgb"))


def make_thumbnail_exif():
    """Return EXIF data whose first directory has only Orientation, and whose second has a thumbnail."""
    thumbnail = encode(make_photo(99, SIZE))
    first = struct.pack("<HHHIII", 1, 274, 3, 1, 1, 26)
    second = struct.pack("<HHHIIHHIII", 2, 513, 4, 1, 56, 514, 4, 1, len(thumbnail), 0)
    return b"Exif\0\0II*\0\x08\0\0\0" + first + second + thumbnail


def add_noise(image, sigma):
    noise = np.random.default_rng(0).normal(0, sigma, (image.height, image.width, 1))
    return Image.fromarray((np.asarray(image) + noise).round().clip(0, 255).astype(np.uint8))


def make_png_text():
    (info := PngImagePlugin.PngInfo()).add_text("Description", "Grandmother, 1962")
    return info


def halve(image):
    return ImageOps.scale(image, 0.5)


PLAIN_COPIES = {
    "identical": append_bytes(b""),
    "lower_quality": derive(quality=40),
    "progressive_444": derive(quality=70, progressive=True, subsampling=0),
    "odd_size_422": derive(lambda image: image.resize((179, 134)), subsampling=1),
    "downscaled": derive(halve),
    "downscaled_png": derive(halve, "PNG"),
    "png": derive(format="PNG"),
    "bmp": derive(format="BMP"),
    "tiff": derive(format="TIFF"),
    "webp": derive(format="WEBP", quality=70),
    "lossless_webp": derive(format="WEBP", lossless=True),
    "compressed_tiff": derive(format="TIFF", compression="tiff_lzw"),
    "upright": make_rotated_pair,
    "same_exif": make_rotated_thumbnail_pair,
    "alpha": make_alpha_pair,
    "stripped": lambda image: (encode(image, exif=make_exif(Artist="A")), encode(image)),
    "from_16_bits": lambda image: (make_16_bit_tiff(image), encode(image)),
    "from_heif": make_heif_pair,
    "from_two_image_heif": make_two_image_heif_pair,
    "from_motion_photo": lambda image: (encode(image) + VIDEO, encode(image)),
}
SECOND_FRAME = {"save_all": True, "append_images": [make_photo(99, SIZE)]}
LAB_PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("LAB")).tobytes()
COPIES_TO_KEEP = {
    "exif": derive(halve, exif=make_exif(ImageDescription="Grandmother")),
    "gps": derive(halve, exif=make_exif(GPSInfo={1: "N"})),
    "xmp": derive(halve, xmp=b"<x:xmpmeta>5 stars</x:xmpmeta>"),
    "comment": derive(halve, comment="Grandmother"),
    "dpi": derive(halve, dpi=(600, 600)),
    "profile": derive(halve, icc_profile=LAB_PROFILE),
    "png_text": derive(halve, "PNG", pnginfo=make_png_text()),
    "webp_xmp": derive(format="WEBP", xmp=b"<x:xmpmeta>5 stars</x:xmpmeta>"),
    "tiff_tag": derive(halve, "TIFF", artist="A"),
    "video": lambda image: (encode(image, "PNG"), encode(halve(image)) + VIDEO),
    "png_trailer": lambda image: (encode(image, "PNG"), encode(halve(image), "PNG") + b"PK archive"),
    "tiff_trailer": lambda image: (encode(image, "PNG"), encode(halve(image), "TIFF") + b"PK archive"),
    "thumbnail": derive(halve, exif=make_thumbnail_exif()),
    "assigned_profile": make_assigned_profile_pair,
    "palette_indices": lambda image: tuple(
        encode(image.quantize().convert(mode), "PNG") for mode in ("RGB", "P")
    ),
    "mpo": derive(halve, "MPO", **SECOND_FRAME),
    "16_bits": lambda image: (encode(image, "PNG"), make_16_bit_tiff(halve(image))),
    "alpha_edit": lambda image: make_alpha_pair(image, edit_alpha=True),
    "grey": derive(ImageOps.grayscale),
    "brighter": derive(lambda image: image.point(lambda level: level + 5)),
    "trimmed": derive(lambda image: image.crop((0, 0, 236, 177))),
    "enlarged": derive(lambda image: ImageOps.scale(image, 2), quality=90),
    "enlarged_png": derive(lambda image: ImageOps.scale(image, 1.5, Image.Resampling.LANCZOS), "PNG"),
    "enlarged_sibling": lambda image: (
        encode(image, quality=85),
        encode(ImageOps.scale(image, 2), quality=95),
    ),
    "palette": derive(format="GIF"),
}
OTHER_DERIVED_FILES = {
    "higher_quality": derive(quality=98),
    "sharpened": derive(lambda image: image.filter(ImageFilter.UnsharpMask(1, 20, 0)), quality=97),
}


@pytest.fixture(scope="module")
def groups_by_kind(tmp_path_factory):
    files = {}
    for seed, (kind, make_pair) in enumerate((PLAIN_COPIES | COPIES_TO_KEEP | OTHER_DERIVED_FILES).items()):
        # Formats are detected from the content. The original's name is the longer, which ranks last.
        files[f"{kind}/original.jpg"], files[f"{kind}/copy.jpg"] = make_pair(make_photo(seed, SIZE))
    index = write_files(tmp_path_factory.mktemp("redundancy"), files)
    return {group[0].path.partition("/")[0]: group for group in index.duplicates()}


@pytest.mark.parametrize("kind", PLAIN_COPIES)
def test_plain_copy_is_redundant(groups_by_kind, kind):
    best, copy = groups_by_kind[kind]
    assert (best.is_redundant, copy.replacement, copy.keep_reason) == (False, best.path, None)
    assert kind == "identical" or best.path == f"{kind}/original.jpg"


@pytest.mark.parametrize("kind", COPIES_TO_KEEP)
def test_copy_with_content_of_its_own_is_not_redundant(groups_by_kind, kind):
    assert [bool(copy.keep_reason) and not copy.is_redundant for copy in groups_by_kind[kind]] == [True, True]


@pytest.mark.parametrize(
    "kind", ["enlarged", "enlarged_png", "enlarged_sibling", "palette", *OTHER_DERIVED_FILES]
)
def test_original_precedes_larger_derived_file(groups_by_kind, kind):
    assert groups_by_kind[kind][0].path == f"{kind}/original.jpg"


CONVERSIONS = {
    "nearest": lambda image: encode(ImageOps.scale(image, 1.5, Image.Resampling.NEAREST), "PNG"),
    "opencv_nearest": lambda image: encode(
        Image.fromarray(cv2.resize(np.asarray(image), None, fx=2.5, fy=2.5, interpolation=cv2.INTER_NEAREST)),
        "PNG",
    ),
    "enlarged_noisy": lambda image: encode(add_noise(ImageOps.scale(image, 2), 4), quality=95),
    "noisy": lambda image: encode(add_noise(image, 1), "PNG"),
    "webp": lambda image: encode(image, "WEBP", quality=95),
    "avif": lambda image: encode(image, "AVIF", quality=90, speed=10),
}


@pytest.mark.parametrize("kind", CONVERSIONS)
@pytest.mark.parametrize("options", [{"quality": 75}, {"quality": 96}, {"format": "PNG"}], ids=str)
def test_find_derivation_does_not_verify_original_from_its_conversion(kind, options):
    for image in make_photo(0, SIZE), pages.make_letter(0).crop((80, 240, 320, 416)):
        data = (original := encode(image, **options)), CONVERSIONS[kind](decode(original))
        assert find_derivation(data, tuple(map(read_metadata, data))) != Derivation(1, is_verified=True)


@pytest.mark.parametrize("edit", FAINT_EDITS)
@pytest.mark.parametrize(("scale", "quality"), [(1, 75), (0.8, 75), (0.6, 90)])
def test_find_derivation_verifies_plain_copy_and_not_faintly_edited_copy(request, edit, scale, quality):
    if (edit, scale) == ("blur", 0.8):
        request.applymarker(pytest.mark.xfail(reason="it passes for a softer resampler", strict=True))
    image = decode(original := encode(make_photo(3), quality=92))
    for source, expected in (image, True), (FAINT_EDITS[edit](image, np.random.default_rng(0)), False):
        data = original, encode(ImageOps.scale(source, scale), quality=quality)
        assert find_derivation(data, tuple(map(read_metadata, data))).is_verified == expected


@pytest.mark.parametrize("format", ["TIFF", "GIF", "PDF", "PNG", "WEBP"])
def test_files_with_several_pages_or_frames_are_grouped_only_if_identical(image_directory, format):
    first, second = (
        encode(make_photo(5, SIZE), format, save_all=True, append_images=[make_photo(seed, SIZE)])
        for seed in (3, 4)
    )
    suffix = format.lower()
    index = write_files(image_directory, {f"x.{suffix}": first, f"y.{suffix}": second, f"z.{suffix}": second})
    assert [[copy.path for copy in group] for group in index.duplicates()] == [[f"y.{suffix}", f"z.{suffix}"]]


@pytest.mark.parametrize("scale", [1, 0.8, 0.5])
@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_page_with_one_changed_digit_is_not_redundant(image_directory, scale, format):
    def draw_page(amount):
        page = pages.make_letter(0).crop((80, 240, 560, 560))
        page.paste("white", (0, 0, 480, 40))
        ImageDraw.Draw(page).text((30, 12), amount, "black", pages.load_font(16))
        return page

    files = {"original.png": encode(draw_page("1,380.00"), "PNG")}
    for name, amount in ("plain.jpg", "1,380.00"), ("edited.jpg", "1,330.00"):
        files[name] = encode(ImageOps.scale(draw_page(amount), scale), format)
    ((redundant, replacement),) = find_replacements(write_files(image_directory, files), similar=True).items()
    assert {redundant, replacement} == {"plain.jpg", "original.png"}
    assert redundant == "plain.jpg" or files[redundant] == files[replacement]


DATA = encode(make_photo(0, SIZE), quality=90)
SMALL_DATA = encode(halve(decode(DATA)))


@pytest.mark.parametrize(
    ("image_name", "companion_name"),
    [
        ("IMG_1.JPG", "IMG_1.MOV"),
        ("IMG_1.JPG", "IMG_1_HEVC.MOV"),
        ("IMG_1.JPG", "img_1.xmp"),
        ("IMG_1.JPG", "IMG_1.JPG.supplemental-metadata.json"),
        ("IMG_1.JPG", "IMG_1.CR2"),
        ("IMG(1).jpg", "IMG.jpg(1).json"),
        ("PXL_1.RAW-01.COVER.jpg", "PXL_1.RAW-02.ORIGINAL.dng"),
    ],
)
def test_file_with_companion_is_best_and_never_redundant(image_directory, image_name, companion_name):
    files = {"a.jpg": DATA, f"phone/{image_name}": DATA, f"small/{image_name}": SMALL_DATA}
    files |= {f"phone/{companion_name}": b"one", f"small/{companion_name}": b"two"}
    assert find_replacements(write_files(image_directory, files)) == {"a.jpg": f"phone/{image_name}"}


def test_file_with_companion_is_redundant_only_if_replacement_has_a_separate_equal_one(image_directory):
    files = {"a/1.jpg": DATA, "a/1.jpeg": DATA, "a/1.xmp": b"same", "b/1.jpg": DATA, "b/1.xmp": b"same"}
    assert find_replacements(write_files(image_directory, files)) == {"b/1.jpg": "a/1.jpg"}


def test_replacement_is_never_redundant_itself(image_directory):
    second = encode(decode(DATA), quality=40)
    files = {
        "1.jpg": DATA,
        "2.jpg": second,
        "2 copy.jpg": second,
        "3.jpg": encode(halve(decode(second)), "PNG"),
    }
    assert find_replacements(write_files(image_directory, files)) == {"2.jpg": "1.jpg", "2 copy.jpg": "1.jpg"}


@pytest.mark.parametrize("extra_format", ["BMP", "PNG"])
def test_original_is_best_although_a_second_generation_copy_is_larger(image_directory, extra_format):
    second = encode(decode(DATA), quality=70)
    files = {"1.jpg": DATA, "2.jpg": second, "3.jpg": encode(decode(second), quality=98)}
    files["4.jpg"] = encode(decode(second), extra_format)
    ((best, *others),) = write_files(image_directory, files).duplicates()
    assert best.path == "1.jpg"
    assert {copy.path: copy.replacement for copy in others}["2.jpg"] == "1.jpg"


def test_plain_copy_of_edited_copy_is_redundant(image_directory):
    crop = encode(decode(DATA).crop((20, 20, 220, 170)), quality=90)
    files = {"a.jpg": DATA, "crop.jpg": crop, "small crop.jpg": encode(ImageOps.scale(decode(crop), 0.7))}
    assert find_replacements(write_files(image_directory, files)) == {"small crop.jpg": "crop.jpg"}


def test_replacement_is_within_the_filter(image_directory):
    index = write_files(
        image_directory, {"a.jpg": DATA, "b/1.jpg": DATA, "b/2.jpg": SMALL_DATA, "c/1.jpg": DATA}
    )
    assert len(find_replacements(index)) == 3
    assert find_replacements(index, within="b") == {"b/2.jpg": "b/1.jpg"}
    assert find_replacements(index, within="c") == {}


@pytest.mark.parametrize("kind", ["hard", "symbolic", "directory"])
def test_link_is_neither_redundant_nor_a_replacement(image_directory, tmp_path, kind):
    (outside := tmp_path / "outside").mkdir()
    (outside / "a.jpg").write_bytes(DATA)
    if kind == "directory":
        (image_directory / "a").symlink_to(outside)
    else:
        (os.link if kind == "hard" else os.symlink)(outside / "a.jpg", image_directory / "a.jpg")
    index = write_files(image_directory, {"small.jpg": SMALL_DATA})
    assert [copy.keep_reason for copy in index.duplicates()[0]] == ["is a link", "the better files are links"]
    index = write_files(image_directory, {"real.jpg": DATA, "real copy.jpg": DATA})
    assert find_replacements(index) == {"real copy.jpg": "real.jpg", "small.jpg": "real.jpg"}


@pytest.mark.parametrize("make_link", [os.link, os.symlink])
def test_copy_that_becomes_a_link_after_indexing_is_not_redundant(image_directory, make_link):
    index = write_files(image_directory, {"a.jpg": DATA, "b.jpg": DATA})
    assert find_replacements(index) == {"b.jpg": "a.jpg"}
    (image_directory / "a.jpg").unlink()
    make_link(image_directory / "b.jpg", image_directory / "a.jpg")
    assert find_replacements(index) == {}


@pytest.mark.parametrize("directory_name", ["album", ".album"])
def test_target_of_a_link_is_not_redundant(image_directory, directory_name):
    (image_directory / directory_name).mkdir()
    (image_directory / directory_name / "link.jpg").symlink_to("../small.jpg")
    assert find_replacements(write_files(image_directory, {"a.jpg": DATA, "small.jpg": SMALL_DATA})) == {}


@pytest.mark.parametrize("changed_name", ["a.jpg", "small.jpg"])
def test_file_that_changed_since_indexing_is_in_no_group(image_directory, changed_name):
    index = write_files(image_directory, {"a.jpg": DATA, "small.jpg": SMALL_DATA})
    assert find_replacements(index) == {"small.jpg": "a.jpg"}
    make_photo(2, SIZE).save(image_directory / changed_name)
    assert index.duplicates() == []


def test_file_deleted_during_the_run_is_no_replacement(image_directory, monkeypatch):
    index, inspect_files = (
        write_files(image_directory, {"a.jpg": DATA, "b.jpg": DATA}),
        groups_module.inspect_files,
    )
    monkeypatch.setattr(
        groups_module,
        "inspect_files",
        lambda *given: (inspect_files(*given), (image_directory / "a.jpg").unlink())[0],
    )
    assert find_replacements(index) == {}


COPY_RECIPES = st.tuples(
    st.sampled_from([None, None, *SMALL_EDITS]),
    st.sampled_from([1, 0.8, 0.5]),
    st.sampled_from(["JPEG", "JPEG", "PNG"]),
    st.integers(60, 87),
)


@settings(max_examples=12)
@given(seed=st.integers(0, 1000), recipes=st.lists(COPY_RECIPES, min_size=1, max_size=5))
def test_deleting_all_redundant_files_keeps_originals_and_edits(tmp_path_factory, seed, recipes):
    originals = [encode(make_photo(seed + offset, SIZE), quality=90) for offset in range(2)]
    files = {"0.jpg": originals[0], "0 backup.jpg": originals[0], "1.jpg": originals[1]}
    expected, rng = set(originals), np.random.default_rng(seed)
    for number, (edit, scale, format, quality) in enumerate(recipes):
        image = decode(originals[number % 2])
        image = ImageOps.scale(SMALL_EDITS[edit](image, rng) if edit else image, scale)
        files[f"copy {number}.jpg"] = data = encode(image, format, quality=quality)
        if edit:
            expected.add(data)
    index = write_files(directory := tmp_path_factory.mktemp("property"), files)
    for path in (replacements := find_replacements(index, similar=True)):
        (directory / path).unlink()
    assert replacements and expected <= {file.read_bytes() for file in directory.iterdir()}
    assert all((directory / path).exists() for path in replacements.values())


def test_real_cases(real_data, image_directory):
    for name in "different", "keep", "same":
        shutil.copytree(real_data / "cases" / name, image_directory / name)
    groups = Index.build(image_directory, method="detail").duplicates()
    assert [group[0].path.partition("/")[0] for group in groups].count("same") == 2
    for best, *others in groups:
        assert best.path.startswith("same/") or "-keep" in best.path or "phone-backup" in best.path
        assert not any("-keep" in copy.path for copy in others)
