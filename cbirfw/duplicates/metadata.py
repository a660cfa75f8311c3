"""What an image file contains in addition to one frame of 8-bit pixels."""

import math
import re
import struct
from collections.abc import Generator, Iterator
from contextlib import suppress
from datetime import datetime, timedelta
from io import BytesIO
from typing import NamedTuple

import numpy as np
import pillow_heif
import tifffile
import xxhash
from PIL import Image, ImageCms
from PIL.ExifTags import IFD
from PIL.ExifTags import Base as Tag

from cbirfw.errors import ImageError
from cbirfw.images import ImageDocument
from cbirfw.images.files import wrap_decode_errors
from cbirfw.images.isolation import PrivateImage

_FULLY_PARSED_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP")
_8_BIT_MODES = ("1", "L", "LA", "P", "RGB", "RGBA")
_VIDEO = "an embedded video"
_DEFAULT_DPIS = (0, 1, 72, 96)
_STRUCTURAL_CHUNKS = frozenset(
    {b"IHDR", b"PLTE", b"IDAT", b"IEND", b"tRNS", b"pHYs", b"sRGB", b"iCCP", b"eXIf"}  # PNG
    | {b"VP8 ", b"VP8L", b"VP8X", b"ALPH", b"ICCP", b"EXIF"}  # WebP
)
# Tags that describe the encoding, which every encoder writes anew.
_STRUCTURAL_TAGS = frozenset(
    Tag[name]
    for name in [
        "ImageWidth",
        "ImageLength",
        "BitsPerSample",
        "Compression",
        "PhotometricInterpretation",
        "FillOrder",
        "StripOffsets",
        "Orientation",
        "SamplesPerPixel",
        "RowsPerStrip",
        "StripByteCounts",
        "XResolution",
        "YResolution",
        "PlanarConfiguration",
        "ResolutionUnit",
        "Software",
        "Predictor",
        "ColorMap",
        "TileWidth",
        "TileLength",
        "TileOffsets",
        "TileByteCounts",
        "ExtraSamples",
        "SampleFormat",
        "YCbCrSubSampling",
        "YCbCrPositioning",
        "InterColorProfile",
        "ExifOffset",
        "GPSInfo",
        "ExifVersion",
        "ComponentsConfiguration",
        "FlashPixVersion",
        "ColorSpace",
        "ExifImageWidth",
        "ExifImageHeight",
        "ExifInteroperabilityOffset",
    ]
)
_EXPOSURE_TAGS = (Tag.ExposureTime, Tag.ExposureBiasValue, Tag.FNumber, Tag.ISOSpeedRatings)
_JPEG_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd8\xff]")
_JPEG_PARSED_SEGMENTS = (b"JFIF\0", b"Adobe", b"ICC_PROFILE\0")


class Capture(NamedTuple):
    """When and how a photo was taken. A value is None if the file does not record it."""

    time: datetime | None = None
    subsecond: float | None = None
    utc_offset: timedelta | None = None
    exposure: tuple[float | None, ...] = (None,) * len(_EXPOSURE_TAGS)


class Metadata(NamedTuple):
    width: int
    height: int
    capture: Capture
    is_comparable: bool
    """False for RAW files, documents and animations, which their first frame does not represent."""
    format: str = ""
    """Pillow's name. Empty if Pillow cannot open the file."""
    mode: str = ""
    bit_depth: int = 8
    frame_count: int = 1
    is_lossless: bool = False
    is_fully_parsed: bool = False
    """Whether `items` covers all that the file contains in addition to its pixels."""
    items: frozenset[tuple[str, int]] = frozenset()
    """The kind and the hash of each tag, segment and chunk that does not describe the encoding."""

    @property
    def is_8_bit_rgb(self) -> bool:
        """Whether conversion to 8-bit RGBA preserves every sample."""
        return self.bit_depth <= 8 and self.mode in _8_BIT_MODES

    @property
    def has_extra_samples(self) -> bool:
        """Whether it has further frames, an embedded video or more than 8 bits per sample."""
        return self.frame_count > 1 or self.bit_depth > 8 or any(kind == _VIDEO for kind, _ in self.items)


def read_metadata(data: bytes) -> Metadata:
    """Parse a file's headers. Raise ImageError if it is not a supported image.

    If the metadata is damaged, the result has the values read so far, and `is_fully_parsed` is False.
    """
    document = ImageDocument(data)
    header = document.read_metadata()
    metadata = Metadata(header.width, header.height, Capture(header.taken), not document.has_extra_content())
    with suppress(ImageError), wrap_decode_errors():
        image = open_image(data)
        metadata = metadata._replace(
            format=image.format or "",
            mode=image.mode,
            bit_depth=_read_bit_depth(data, image),
            frame_count=getattr(image, "n_frames", 1),
            is_lossless=image.format in ("PNG", "TIFF", "BMP")
            or (image.format == "WEBP" and b"VP8 " not in data),
        )
        exif = PrivateImage.Image.getexif(image)  # A PNG's own method would decode the pixels.
        metadata = metadata._replace(capture=_read_capture(header.taken, exif))
        items = ((kind, xxhash.xxh3_64_intdigest(value)) for kind, value in _iterate_items(data, image, exif))
        has_hidden_samples = Tag.SubIFDs in exif or (
            image.format == "TIFF" and exif.get(Tag.SamplesPerPixel, 1) != len(image.getbands())
        )
        is_fully_parsed = image.format in _FULLY_PARSED_FORMATS and not has_hidden_samples
        metadata = metadata._replace(items=frozenset(items), is_fully_parsed=is_fully_parsed)
    return metadata


def open_image(data: bytes) -> Image.Image:
    with suppress(OSError):
        return PrivateImage.open(BytesIO(data), formats=[*_FULLY_PARSED_FORMATS, "GIF", "AVIF"])
    return pillow_heif.HeifImageFile(BytesIO(data))  # type: ignore[no-untyped-call]


def _read_capture(time: datetime | None, exif: Image.Exif) -> Capture:
    tags = exif.get_ifd(IFD.Exif)
    digits = re.match(r"\s*(\d+)", str(tags.get(Tag.SubsecTimeOriginal)))
    offset = None
    with suppress(ValueError):
        offset = datetime.strptime(str(tags.get(Tag.OffsetTimeOriginal)).strip("\0 "), "%z").utcoffset()
    exposure: list[float | None] = []
    for tag in _EXPOSURE_TAGS:
        try:
            exposure.append(value if math.isfinite(value := float(tags[tag])) else None)
        except KeyError, TypeError, ValueError, ZeroDivisionError:
            exposure.append(None)
    return Capture(time, float(f"0.{digits[1]}") if digits else None, offset, tuple(exposure))


def _read_bit_depth(data: bytes, image: Image.Image) -> int:
    """Pillow's mode does not tell it: a 16-bit colour file opens as 8-bit RGB."""
    if image.format == "TIFF":
        return int(np.max(image.getexif().get(Tag.BitsPerSample, 1)))
    return data[24] if image.format == "PNG" else int(image.info.get("bit_depth", 8))


def _iterate_items(data: bytes, image: Image.Image, exif: Image.Exif) -> Iterator[tuple[str, bytes]]:
    """Yield (kind, value). Unknown segments and chunks are included, so that none is overlooked."""
    for kind, tags in (
        ("EXIF tags", exif),
        ("EXIF tags", exif.get_ifd(IFD.Exif)),
        ("a GPS position", exif.get_ifd(IFD.GPSInfo)),
    ):
        yield from ((kind, repr(item).encode()) for item in tags.items() if item[0] not in _STRUCTURAL_TAGS)
    if (raw_exif := image.info.get("exif")) and not exif and len(raw_exif) > 32:  # unparsable, not empty
        yield "EXIF tags", raw_exif
    if raw_exif and (length := (thumbnail_tags := exif.get_ifd(IFD.IFD1)).get(Tag.JpegIFByteCount)):
        offset = thumbnail_tags.get(Tag.JpegIFOffset, 0)
        yield "a thumbnail", raw_exif.removeprefix(b"Exif\0\0")[offset : offset + length]
    if image.palette:  # The indices may be data, such as the class labels of a segmentation mask.
        yield "a palette", image.palette.getdata()[1]
    if (dpi := round(float(image.info.get("dpi", (0,))[0]))) not in _DEFAULT_DPIS:
        yield "a print resolution", str(dpi).encode()
    if profile := image.info.get("icc_profile"):
        description = ImageCms.getProfileDescription(ImageCms.getOpenProfile(BytesIO(profile)))
        if not re.match(r"sRGB( IEC61966-2\.1| built-in)?\s*$", description):
            yield "a colour profile", profile
    end = len(data)
    match image.format:
        case "JPEG" | "MPO":
            end = yield from _iterate_jpeg_segments(data)
        case "PNG":
            end = yield from _iterate_png_chunks(data)
        case "WEBP":
            end = yield from _iterate_riff_chunks(data)
        case "TIFF":
            end = _find_tiff_end(data)
        case "BMP":
            end = int.from_bytes(data[2:6], "little")
    if trailer := data[end:].rstrip(b"\0"):
        yield _VIDEO if b"ftyp" in trailer else "appended data", trailer


def _find_tiff_end(data: bytes) -> int:
    """Return the offset after the first page's directory, tag values and pixels."""
    with tifffile.TiffFile(BytesIO(data)) as file:
        page, layout = file.pages.first, file.tiff
        return max(
            *(tag.offset + layout.tagsize + layout.offsetsize for tag in page.tags),
            *(tag.valueoffset + tag.valuebytecount for tag in page.tags),
            *map(sum, zip(page.dataoffsets, page.databytecounts, strict=True)),
        )


type _ItemParser = Generator[tuple[str, bytes], None, int]
"""Yields the items of a container, and returns the offset at which the container ends."""


def _iterate_jpeg_segments(data: bytes) -> _ItemParser:
    offset, has_exif = 2, False
    while (marker := _JPEG_MARKER.search(data, offset)) and marker[0] != b"\xff\xd9":
        offset = marker.end() + int.from_bytes(data[marker.end() : marker.end() + 2])
        code, body = marker[0][1], data[marker.end() + 2 : offset]
        if code == 0xE1 and body.startswith(b"Exif\0") and not has_exif:
            has_exif = True
        elif code == 0xFE or (code >> 4 == 0xE and not body.startswith(_JPEG_PARSED_SEGMENTS)):
            yield "metadata", body
    return marker.end() if marker else offset


def _iterate_png_chunks(data: bytes) -> _ItemParser:
    offset, name, is_after_pixels = 8, b"", False
    while name != b"IEND":
        length, name = struct.unpack_from(">I4s", data, offset)
        is_after_pixels |= name == b"IDAT"  # Pillow has parsed only the chunks before the pixels.
        if name not in _STRUCTURAL_CHUNKS or (is_after_pixels and name not in (b"IDAT", b"IEND")):
            yield "metadata", data[offset + 4 : offset + 8 + length]
        offset += 12 + length
    return offset


def _iterate_riff_chunks(data: bytes) -> _ItemParser:
    offset, end = 12, 8 + int.from_bytes(data[4:8], "little")
    while offset < end:
        name, length = struct.unpack_from("<4sI", data, offset)
        if name not in _STRUCTURAL_CHUNKS:
            yield "metadata", data[offset : offset + 8 + length]
        offset += 8 + length + length % 2
    return offset
