"""JPEG XL, PSD and SVG, and the RAW formats that are not TIFF."""

import base64
import gzip
import struct
from datetime import datetime
from io import BytesIO

import imagecodecs
import numpy as np
import pytest
import rawpy
from PIL import Image, ImageCms, ImageDraw

from cbirfw import Index
from cbirfw.errors import ImageError
from cbirfw.images import ImageDocument, ImageMetadata, has_decoding_changed
from cbirfw.images.files import parse_exif_metadata
from cbirfw.images.readers.raw import read_raw_tags
from tests.images.helpers import (
    assert_decodes_to,
    assert_directory_matches,
    compute_mean_error,
    encode_dng,
    encode_image,
)
from tests.scenes import make_patch_image

REFERENCE = make_patch_image(0)
RGB = np.asarray(REFERENCE)
TRANSPARENT = Image.merge("RGBA", [*REFERENCE.split(), make_patch_image(1).convert("L")])
FLATTENED = Image.alpha_composite(Image.new("RGBA", REFERENCE.size, "white"), TRANSPARENT).convert("RGB")
DISC = '<circle cx="96" cy="64" r="50" fill="red"/>'


def make_exif():
    (exif := Image.Exif()).update({271: "Acme", 272: "Snap 1"})
    exif.get_ifd(0x8769)[36867] = "2019:06:21 12:00:00"
    return exif.tobytes()[6:]


def make_psd(values, colour_mode=3, version=1, packbits=False, has_alpha=False, resources=(), palette=b""):
    planes = np.moveaxis(np.atleast_3d(values), 2, 0).astype(values.dtype.newbyteorder(">"))
    header = struct.pack(">4sH6xHIIHH", b"8BPS", version, *planes.shape, 8 * planes.itemsize, colour_mode)
    blocks = b"".join(
        struct.pack(">4sH2xI", b"8BIM", number, len(data)) + data + bytes(len(data) % 2)
        for number, data in resources
    )
    layers = (2).to_bytes(4 * version) + struct.pack(">h", -1) if has_alpha else b""
    rows = [row.tobytes() for plane in planes for row in plane]
    if packbits:
        rows = list(map(imagecodecs.packbits_encode, rows))
        rows = [len(row).to_bytes(2 * version) for row in rows] + rows
    sections = [len(palette).to_bytes(4), palette, len(blocks).to_bytes(4), blocks]
    return b"".join(
        [header, *sections, len(layers).to_bytes(4 * version), layers, packbits.to_bytes(2), *rows]
    )


def make_svg(body, prolog=""):
    namespaces = 'xmlns="http://www.w3.org/2000/svg" xmlns:xlink="http://www.w3.org/1999/xlink"'
    return f'{prolog}<svg {namespaces} viewBox="0 0 192 128">{body}</svg>'.encode()


def make_data_url(media_type, data):
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def test_jpeg_xl_and_psd_match_reference(image_directory):
    (image_directory / "lossy.JXL").write_bytes(imagecodecs.jpegxl_encode(RGB, distance=0.5))
    (image_directory / "a.psd").write_bytes(make_psd(RGB, packbits=True))
    (image_directory / "b.psb").write_bytes(make_psd(RGB, version=2, packbits=True))
    assert_directory_matches(image_directory, REFERENCE)


@pytest.mark.parametrize(
    ("values", "options", "expected"),
    [
        (RGB * np.uint16(257), {}, REFERENCE),
        (RGB * np.uint16(4), {"bitspersample": 10}, REFERENCE),
        (np.asarray(REFERENCE.convert("L")), {}, REFERENCE.convert("L")),
        (np.asarray(TRANSPARENT), {}, FLATTENED),
        (np.array([RGB, 255 - RGB]), {}, REFERENCE),
        (((RGB / 255) ** 2.2).astype(np.float32), {"transfer": 8}, REFERENCE),
    ],
    ids=["16-bit", "10-bit", "grey", "alpha", "animated", "linear-float"],
)
def test_jpeg_xl_sample_formats(values, options, expected):
    data = imagecodecs.jpegxl_encode(values, lossless=True, **options)
    assert_decodes_to(data, expected)
    assert ImageDocument(data).has_extra_content() == (values.ndim == 4)


def test_transcoded_jpeg_xl_keeps_orientation_date_and_camera():
    (exif := Image.Exif()).load(make_exif())
    exif[274] = 6
    data = imagecodecs.jpegxl_encode_jpeg(encode_image(REFERENCE, "JPEG", quality=95, exif=exif))
    assert_decodes_to(data, REFERENCE.rotate(-90, expand=True))
    assert ImageDocument(data).read_metadata() == ImageMetadata(
        datetime(2019, 6, 21, 12), "Acme Snap 1", 128, 192
    )


@pytest.mark.parametrize("packbits", [False, True])
@pytest.mark.parametrize(
    ("values", "options", "expected"),
    [
        (RGB * np.uint16(257), {}, REFERENCE),
        (((RGB / 255) ** 2.2).astype(np.float32), {}, REFERENCE),
        (np.asarray(REFERENCE.convert("L")), {"colour_mode": 1}, REFERENCE.convert("L")),
        (255 - np.asarray(REFERENCE.convert("CMYK")), {"colour_mode": 4}, REFERENCE),
        (np.asarray(TRANSPARENT), {}, REFERENCE),
        (np.dstack([FLATTENED, TRANSPARENT.getchannel("A")]), {"has_alpha": True}, FLATTENED),
    ],
    ids=["16-bit", "32-bit", "grey", "cmyk", "saved-selection", "transparency"],
)
def test_psd_sample_formats(values, options, expected, packbits):
    assert_decodes_to(make_psd(values, packbits=packbits, **options), expected, tolerance=2.5)


def test_psd_palette_and_lab():
    indexed = REFERENCE.quantize()
    palette = np.reshape(indexed.getpalette(), (256, 3)).T.astype(np.uint8).tobytes()
    assert_decodes_to(make_psd(np.asarray(indexed), colour_mode=2, palette=palette), indexed.convert("RGB"))
    profiles = map(ImageCms.createProfile, ["sRGB", "LAB"])
    lab = np.dstack(ImageCms.profileToProfile(REFERENCE, *profiles, outputMode="LAB").split())
    assert_decodes_to(make_psd(lab, colour_mode=9), REFERENCE, tolerance=3)


def test_psd_has_date_and_camera():
    data = make_psd(RGB, resources=[(1005, b"odd"), (1058, make_exif())])
    assert ImageDocument(data).read_metadata() == ImageMetadata(
        datetime(2019, 6, 21, 12), "Acme Snap 1", *REFERENCE.size
    )


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (make_psd(RGB, resources=[(1057, b"\0\0\0\1\0")]), "Maximize Compatibility"),
        (make_psd(RGB)[:-999], "truncated"),
        (make_psd(RGB, packbits=True)[:-999], "cannot be decoded"),
        (make_psd(RGB, colour_mode=7), "colour mode 7"),
        (imagecodecs.jpegxl_encode(RGB)[:999], "cannot be decoded"),
        (make_svg(DISC)[:-3], "not a well-formed SVG"),
        (b"<!DOCTYPE html><html><body>Not found</body></html>", "not an image"),
    ],
    ids=["no-composite", "short-psd", "short-packbits", "multichannel", "short-jxl", "short-svg", "html"],
)
def test_unreadable_file_reports_cause(data, reason):
    with pytest.raises(ImageError, match=reason):
        ImageDocument(data).decode_square(16)


@pytest.mark.parametrize(
    "data",
    [
        make_svg(DISC),
        gzip.compress(make_svg(DISC)),
        make_svg(DISC, "\ufeff<?xml version='1.0'?>\n<!--" + " a long comment" * 20 + "-->"),
        make_svg(DISC).decode().encode("utf-16"),
        make_svg(DISC.replace("red", "&ink;"), '<!DOCTYPE svg [<!ENTITY ink "red">]>'),
        make_svg(f'<defs><g id="disc">{DISC}</g></defs><use xlink:href="#disc"/>'),
        make_svg("<style>circle {fill: red}</style>" + DISC.replace("red", "blue")),
        f'<svg width="192" height="128">{DISC}</svg>'.encode(),
    ],
    ids=["plain", "gzip", "prolog", "utf-16", "entity", "use", "css", "no-namespace"],
)
def test_svg_matches_reference(data):
    ImageDraw.Draw(expected := Image.new("RGB", REFERENCE.size, "white")).circle((96, 64), 49.5, "red")
    assert compute_mean_error(ImageDocument(data).decode_preview(192), expected) < 3


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("whitespace", ["\n", "\r\n  "])
def test_svg_ignores_whitespace_between_bom_and_declaration(encoding, whitespace):
    data = make_svg(DISC, f"\ufeff{whitespace}<?xml version='1.0'?>").decode().encode(encoding)
    assert ImageDocument(data).decode_preview(192) == ImageDocument(make_svg(DISC)).decode_preview(192)


def test_svg_draws_embedded_image():
    url = make_data_url("image/png", encode_image(REFERENCE, "PNG"))
    data = make_svg(f'<image width="192" height="128" href="{url}"/>')
    assert compute_mean_error(ImageDocument(data).decode_preview(192), REFERENCE) < 2


def test_svg_loads_no_other_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    REFERENCE.save(path := tmp_path / "other.png")
    nested = make_data_url("image/svg+xml", make_svg(f'<image width="192" height="128" href="{path}"/>'))
    for target in path, path.name, path.as_uri(), nested:
        data = make_svg(
            f'<filter id="f"><feImage href="{target}"/></filter><rect width="9" height="9" filter="url(#f)"/>'
            f'<image width="192" height="128" href="{target}"/>'
            f'<image width="192" height="128" xlink:href="{target}"/>'
        )
        assert ImageDocument(data).decode_square(32).min() == 255


def test_svg_expands_no_external_entity(tmp_path):
    (path := tmp_path / "disc.xml").write_text(DISC)
    with pytest.raises(ImageError, match="well-formed"):
        ImageDocument(make_svg("&disc;", f'<!DOCTYPE svg [<!ENTITY disc SYSTEM "{path.as_uri()}">]>'))


@pytest.mark.parametrize(
    ("jpeg_part", "raw_part"),
    [
        (".RAW-01.COVER", ".RAW-02.ORIGINAL"),
        (".RAW-01.MP.COVER", ".RAW-02.ORIGINAL"),
        (".NIGHT.RAW-01.COVER", ".NIGHT.RAW-02.ORIGINAL"),
        (".MP", ""),
    ],
)
def test_pixel_raw_and_jpeg_are_one_result(image_directory, jpeg_part, raw_part):
    REFERENCE.save(image_directory / (jpeg := f"PXL_20190621_101112000{jpeg_part}.jpg"))
    paired, other = f"PXL_20190621_101112000{raw_part}.dng", f"PXL_20190621_101112999{raw_part}.dng"
    for name in paired, other:
        (image_directory / name).write_bytes(encode_dng(make_patch_image(0, (768, 512))))
    assert Index.build(image_directory, method="hsiao").paths == (jpeg, other)


def test_headerless_kodak_raw_is_indexed(image_directory):
    sensor = np.asarray(make_patch_image(0, (640, 480)).convert("L"))
    (image_directory / "kodak.raw").write_bytes(sensor.tobytes())
    (image_directory / "other.raw").write_bytes(sensor.tobytes()[:-1])
    index = Index.build(image_directory, method="hsiao")
    assert (index.paths, index.skipped) == (
        ("kodak.raw",),
        [("other.raw", "not an image in a supported format")],
    )
    preview = index.preview("kodak.raw").convert("L").resize((640, 480))
    assert np.corrcoef(np.ravel(preview), sensor.ravel())[0, 1] > 0.9


@pytest.mark.parametrize("file_size", [307_200, 786_432, 1_581_060])
def test_corrupt_file_of_headerless_raw_size_is_skipped(image_directory, file_size):
    noise = np.random.default_rng(0).bytes(file_size)
    patterns = {
        "zeros": b"\0",
        "erased": b"\xff",
        "noise": noise,
        "half-zeroed": bytes(file_size // 2) + noise,
        "counter": bytes(range(256)),
        "text": b"not an image\n",
    }
    for name, pattern in patterns.items():
        data = (pattern * (file_size // len(pattern) + 1))[:file_size]
        rawpy.imread(BytesIO(data)).close()  # LibRaw accepts it.
        (image_directory / f"{name}.jpg").write_bytes(data)
    skipped = Index.build(image_directory, method="hsiao").skipped
    assert dict(skipped) == {f"{name}.jpg": "not an image in a supported format" for name in patterns}


def make_ciff_heap(*records):
    body, table = b"", struct.pack("<H", len(records))
    for record_type, data in records:
        table += struct.pack("<HII", record_type, len(data), len(body))
        body += data
    return body + table + struct.pack("<I", len(body))


def make_crw(seconds):
    camera = make_ciff_heap((0x080A, b"Canon\0Canon EOS 10D\0\0\0"))
    properties = make_ciff_heap((0x2807, camera), (0x180E, struct.pack("<III", seconds, 0, 0)))
    return b"II\x1a\0\0\0HEAPCCDR" + bytes(12) + make_ciff_heap((0x2005, bytes(99)), (0x300A, properties))


def make_x3f(seconds):
    strings = [text + "\0" for text in ["CAMMANUF", "SIGMA", "CAMMODEL", "SIGMA DP2", "TIME", str(seconds)]]
    offsets = np.cumsum([0, *map(len, strings[:-1])]).astype("<u4").tobytes()
    section = struct.pack("<4s4xI12x", b"SECp", 3) + offsets + "".join(strings).encode("utf-16-le")
    directory = struct.pack("<4s4xIII4sI", b"SECd", 1, 40, len(section), b"PROP", 40 + len(section))
    return b"FOVb" + bytes(36) + section + directory


@pytest.mark.parametrize(("make_file", "camera"), [(make_crw, "Canon EOS 10D"), (make_x3f, "SIGMA DP2")])
def test_crw_and_x3f_have_date_and_camera(tmp_path, make_file, camera):
    def read_date_and_camera(data):
        return parse_exif_metadata(read_raw_tags(BytesIO(data)), (0, 0))[:2]

    data = make_file(1561118400)
    assert read_date_and_camera(data) == (datetime(2019, 6, 21, 12), camera)
    assert read_date_and_camera(make_file(0)) == (None, camera)
    assert read_date_and_camera(data[:-9]) == (None, "")
    (path := tmp_path / "photo").write_bytes(data)
    assert has_decoding_changed(path, readers_version=2)
