"""JPEG, reduced in the DCT domain while it is decoded. A missing end-of-image (EOI) marker is repaired."""

import re
import zlib
from functools import cached_property
from io import SEEK_END, BytesIO
from random import Random
from typing import BinaryIO

from PIL import Image

from cbirfw.errors import ImageError
from cbirfw.images.isolation import PrivateImage
from cbirfw.images.readers.pillow import PillowReader
from cbirfw.images.resampling import DecodedImage

_END_OF_IMAGE = b"\xff\xd9"
_START_OF_SCAN = 0xDA
_TABLE_MARKERS = b"\xc4\xcc\xdb\xdd"  # DHT, DAC, DQT and DRI, which can occur between scans
_NEXT_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")
# A decoder with blocks left to decode consumes this as scan data, whichever restart marker it expects.
_NOISE = b"".join(Random(n).randbytes(64).replace(b"\xff", b"") + bytes([0xFF, 0xD0 + n]) for n in range(8))


class JpegReader(PillowReader):
    formats = ("JPEG",)

    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file)
        self._is_progressive = "progressive" in self.header_image.info

    def estimate_memory(self, page: int, factor: int) -> int:
        pixel_count = self.stored_size[0] * self.stored_size[1]
        if not self._is_progressive:
            return 4 * pixel_count // factor**2
        return 16 * pixel_count if self._unterminated_scan else 6 * pixel_count + 4 * pixel_count // factor**2

    def decode(self, page: int, factor: int) -> DecodedImage:
        image = (
            _open_jpeg(self._repaired_data) if self._unterminated_scan else self.get_unloaded_image(factor)
        )
        _load_reduced(image, factor)
        width, height = self.stored_size
        return DecodedImage(image, image.info.get("icc_profile"), extent=(width / factor, height / factor))

    def differs_from_version_1(self) -> bool:
        return False

    @cached_property
    def _unterminated_scan(self) -> tuple[int, bool] | None:
        """None if there is an EOI marker; else (end offset of the last scan, whether all scans exist)."""
        file_size = self.file.seek(0, SEEK_END)
        if self.read_bytes(max(0, file_size - 1024)).rstrip(b"\0").endswith(_END_OF_IMAGE):
            return None
        data, position = self.read_bytes(0), 2
        completed: set[tuple[int, int]] = set()  # (component, coefficient) pairs at full precision
        scan, coefficient_count = slice(0, 0), 64 * len(self.header_image.getbands())
        while marker := _NEXT_MARKER.search(data, position):
            marker_code, start = marker[0][1], marker.end() + 2
            if marker_code == _END_OF_IMAGE[1]:
                return None
            if (
                len(completed) >= coefficient_count
                and marker_code != _START_OF_SCAN
                and marker_code not in _TABLE_MARKERS
            ):
                break
            position = marker.end() + int.from_bytes(data[marker.end() : start])
            if marker_code == _START_OF_SCAN:
                completed |= self._get_completed_coefficients(data[start:position])
                next_marker = _NEXT_MARKER.search(data, position)
                scan = slice(position, next_marker.start() if next_marker else file_size)
                if (video_offset := data.find(b"ftyp", scan.start, scan.stop)) > 0 and not any(
                    data[video_offset - 4 : video_offset - 1]
                ):
                    scan = slice(position, video_offset - 4)
                    break
        return scan.stop, len(completed) >= coefficient_count

    def _get_completed_coefficients(self, scan_header: bytes) -> set[tuple[int, int]]:
        first, last, bits = scan_header[-3:].rjust(3) if self._is_progressive else (0, 63, 0)
        coefficients = range(0) if bits & 15 else range(first, last + 1)
        return {(component, coefficient) for component in scan_header[1:-3:2] for coefficient in coefficients}

    @cached_property
    def _repaired_data(self) -> bytes:
        """The file with an EOI marker. The last scan is complete if appended noise changes no pixel."""
        assert self._unterminated_scan
        stop, has_every_scan = self._unterminated_scan
        data, factor = self.read_bytes(0, stop), 1 if self._is_progressive else 8
        if not has_every_scan or _compute_pixel_checksum(
            data + _END_OF_IMAGE, factor
        ) != _compute_pixel_checksum(data + _NOISE + _END_OF_IMAGE, factor):
            raise ImageError("cannot be decoded: the file is truncated")
        return data + _END_OF_IMAGE


def _open_jpeg(data: bytes) -> Image.Image:
    return PrivateImage.open(BytesIO(data), formats=["JPEG"])


def _load_reduced(image: Image.Image, factor: int) -> None:
    image.draft(None, (max(1, image.width // factor), max(1, image.height // factor)))
    image.load()


def _compute_pixel_checksum(data: bytes, factor: int) -> int:
    _load_reduced(image := _open_jpeg(data), factor)
    return zlib.crc32(image.tobytes())
