"""Camera RAW, by LibRaw: the embedded preview or, failing that, the sensor data at half size."""

import math
import re
import struct
from contextlib import suppress
from datetime import UTC, datetime
from io import SEEK_END, BytesIO
from itertools import islice
from typing import Any, BinaryIO

import numpy as np
import rawpy
from PIL import Image
from PIL.ExifTags import Base as Tag

from cbirfw.errors import ImageError
from cbirfw.images.colour import SampleArray
from cbirfw.images.isolation import PrivateImage
from cbirfw.images.readers.base import ExifTagValues, ImageReader, extract_exif_tags
from cbirfw.images.readers.jpeg import JpegReader
from cbirfw.images.readers.pillow import PillowReader, PnmReader
from cbirfw.images.resampling import DecodedImage, Size, get_oriented_size

_ORIENTATIONS = {0: 1, 1: 2, 2: 4, 3: 3, 4: 5, 5: 8, 6: 6, 7: 7}  # LibRaw's `flip` -> EXIF orientation
_MIN_PREVIEW_SIDE = 256
_HEADER_BYTES = 2**18
# The prefixes of embedded TIFF blocks in CR3, in RAF and RW2, and in MRW.
_EMBEDDED_TAGS = re.compile(rb"(?s)(?:CMT[12]|Exif\0\0|\0TTW.{4})(?=II\*\0|MM\0\*)")
CRW_OR_X3F_SIGNATURE = re.compile(rb"(?s)II.{4}HEAPCCDR|FOVb")
_CIFF_MAKE_AND_MODEL, _CIFF_CAPTURE_TIME, _CIFF_HEAP_TYPES = 0x080A, 0x180E, (0x28, 0x30)
_MAX_CIFF_HEAPS = 64
_MIN_NEIGHBOUR_CORRELATION = 0.3  # That of arbitrary bytes is near 0.


class NotRawError(ImageError):
    """LibRaw does not recognise the file."""


class RawReader(ImageReader):
    def __init__(self, file: BinaryIO, is_dng: bool = False) -> None:
        super().__init__(file)
        with self._open_libraw() as raw:
            self._sensor_size = raw.sizes.width, raw.sizes.height
            self._orientation = _ORIENTATIONS.get(raw.sizes.flip, 1)
            previews = [_open_dng_preview(file) if is_dng else None, _extract_preview(raw)]
        min_side = min(_MIN_PREVIEW_SIDE, max(self._sensor_size) // 4)  # Excludes thumbnails.
        usable = [preview for preview in previews if preview and max(preview.get_stored_size(0)) >= min_side]
        self._preview = max(usable, key=_get_preview_priority, default=None)

    def has_spatial_correlation(self) -> bool:
        """Return whether neighbouring sensor values correlate, as in a photograph.

        LibRaw identifies a headerless file by its size alone, so it also accepts zeroed or corrupt files.
        """
        step = 2 * max(1, self._sensor_size[0] // 512)  # An even step samples one colour of a Bayer mosaic.
        with suppress(rawpy.LibRawError), self._open_libraw() as raw:
            values = np.atleast_3d(raw.raw_image_visible)[::step, ::step, 0].astype(np.float64)
            for axis in (0, 1):  # Centring removes zero-filled blocks and repeated rows.
                values -= values.mean(axis, keepdims=True)
            covariance = min(np.mean(values[1:] * values[:-1]), np.mean(values[:, 1:] * values[:, :-1]))
            return bool(covariance > _MIN_NEIGHBOUR_CORRELATION * max(values.var(), 1e-6))
        return False

    def has_extra_content(self) -> bool:
        return True  # the sensor's data

    def get_stored_size(self, page: int) -> Size:
        return (
            self._preview.get_stored_size(0)
            if self._preview
            else (self._sensor_size[0] // 2, self._sensor_size[1] // 2)
        )

    def get_upright_size(self, page: int) -> Size:
        return get_oriented_size(self._sensor_size, self._orientation)

    def get_orientation(self, page: int) -> int:
        if (
            self._preview
            and not isinstance(self._preview, PillowReader)
            and self._preview.get_orientation(0) == 1
        ):
            return 1  # The TIFF reader has applied the orientation of the DNG's first IFD.
        (width, height), (sensor_width, sensor_height) = self.get_stored_size(page), self._sensor_size
        is_already_rotated = self._orientation > 4 and (width - height) * (sensor_width - sensor_height) < 0
        return 1 if is_already_rotated else self._orientation

    def read_exif_tags(self, page: int) -> ExifTagValues:
        return read_raw_tags(self.file) or (self._preview.read_exif_tags(0) if self._preview else {})

    def estimate_memory(self, page: int, factor: int) -> int:
        return self._preview.estimate_memory(0, factor) if self._preview else 8 * math.prod(self._sensor_size)

    def decode(self, page: int, factor: int) -> DecodedImage:
        if self._preview:
            # The sensor data may be intact although the preview is corrupt.
            with suppress(OSError, ValueError):
                return self._preview.decode(0, factor)
            self._preview = None
        with self._open_libraw() as raw:
            values = raw.postprocess(half_size=True, use_camera_wb=True, user_flip=0, gamma=(2.4, 12.92))
        return DecodedImage(SampleArray.from_array(values))

    def _open_libraw(self) -> rawpy.RawPy:
        self.file.seek(0)
        try:
            return rawpy.imread(self.file)
        except rawpy.LibRawFileUnsupportedError, rawpy.LibRawIOError:
            raise NotRawError(
                "a RAW file that is damaged, or from a camera that LibRaw does not know"
            ) from None


def _get_preview_priority(preview: ImageReader) -> tuple[int, bool]:
    """Prefer the largest preview, and then a JPEG, which decodes fastest."""
    return math.prod(preview.get_stored_size(0)), isinstance(preview, JpegReader)


def _extract_preview(raw: rawpy.RawPy) -> ImageReader | None:
    with suppress(rawpy.LibRawError, OSError):
        if isinstance(data := raw.extract_thumb().data, bytes):
            return JpegReader(BytesIO(data))
        Image.fromarray(data.squeeze()).save(bitmap := BytesIO(), "PPM")
        return PnmReader(bitmap)
    return None


def _open_dng_preview(dng: BinaryIO) -> ImageReader | None:
    """Return a reader of the first IFD if it is a preview. LibRaw would return at most its first strip."""
    from cbirfw.images.readers.tiff import TiffReader

    with suppress(ValueError):
        return TiffReader(dng).select_first_preview()
    return None


def read_raw_tags(file: BinaryIO) -> ExifTagValues:
    """Return the EXIF values from the headers alone. rawpy does not expose the camera's name."""
    file.seek(0)
    header = file.read(_HEADER_BYTES)
    if CRW_OR_X3F_SIGNATURE.match(header):
        with suppress(struct.error, ValueError):
            return _read_x3f_tags(file) if header.startswith(b"FOVb") else _read_crw_tags(file)
    blocks: list[BinaryIO] = [BytesIO(header[match.end() :]) for match in _EMBEDDED_TAGS.finditer(header)]
    del blocks[4:]  # A valid file has at most four.
    if magic := {b"II": b"II*\0", b"MM": b"MM\0*"}.get(header[:2]):
        blocks.append(
            file if header.startswith(magic) else BytesIO(magic + header[4:])
        )  # ORF has its own magic.
    tags: dict[int, object] = {}
    for block in blocks:
        with suppress(Exception):
            block.seek(0)
            (exif := PrivateImage.Exif()).load_from_fp(block)
            tags |= extract_exif_tags(exif)
    return tags


def _read_crw_tags(file: BinaryIO) -> ExifTagValues:
    """Walk the nested heaps of Canon's CIFF. Each ends with the offset of its table of records."""
    tags: dict[int, object] = {}
    heaps = [(_unpack_at(file, 2, "<I")[0], file.seek(0, SEEK_END))]
    for start, end in islice(heaps, _MAX_CIFF_HEAPS):
        (record_count,) = _unpack_at(file, start + _unpack_at(file, end - 4, "<I")[0], "<H")
        for record_type, length, offset in struct.iter_unpack("<HII", file.read(10 * record_count)):
            if record_type >> 8 in _CIFF_HEAP_TYPES:
                heaps.append((start + offset, start + offset + length))
            elif record_type == _CIFF_MAKE_AND_MODEL:
                (names,) = _unpack_at(file, start + offset, f"{min(length, 128)}s")
                tags[Tag.Make], _, tags[Tag.Model] = names.partition(b"\0")
            elif record_type == _CIFF_CAPTURE_TIME:
                tags[Tag.DateTimeOriginal] = _format_timestamp(_unpack_at(file, start + offset, "<I")[0])
    return tags


def _read_x3f_tags(file: BinaryIO) -> ExifTagValues:
    """Read Sigma's property list. Later cameras have none, and put EXIF in the preview instead."""
    (directory_offset,) = _unpack_at(file, file.seek(0, SEEK_END) - 4, "<I")
    (section_count,) = _unpack_at(file, directory_offset, "<8xI")
    for offset, length, name in struct.iter_unpack("<II4s", file.read(12 * min(section_count, 256))):
        if name == b"PROP":
            count, body = _unpack_at(file, offset, f"<8xI12x{min(length, _HEADER_BYTES) - 24}s")
            text = body[8 * count :].decode("utf-16-le", "replace")
            strings = [
                text[start:].partition("\0")[0] for start in struct.unpack_from(f"<{2 * count}I", body)
            ]
            properties = dict(zip(strings[::2], strings[1::2], strict=True))
            return {
                Tag.Make: properties.get("CAMMANUF"),
                Tag.Model: properties.get("CAMMODEL"),
                Tag.DateTimeOriginal: _format_timestamp(int(properties.get("TIME", 0)) % 2**32),
            }
    return {}


def _unpack_at(file: BinaryIO, offset: int, struct_format: str) -> tuple[Any, ...]:
    file.seek(offset)
    return struct.unpack(struct_format, file.read(struct.calcsize(struct_format)))


def _format_timestamp(seconds: int) -> str:
    """Both formats count the camera's local time as if it were UTC. 0 means that the clock was not set."""
    return f"{datetime.fromtimestamp(seconds, UTC):%Y:%m:%d %H:%M:%S}" if seconds else ""
