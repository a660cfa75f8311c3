"""The base class of the Pillow-based readers, and BMP, GIF, WebP, PNM and JPEG 2000."""

import math
import re
from contextlib import suppress
from functools import cached_property
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image, ImageStat

from cbirfw.core.arrays import Array
from cbirfw.images.colour import Nclx, SampleArray
from cbirfw.images.isolation import PrivateImage
from cbirfw.images.limits import LARGE_PAGE_BYTES, check_decoded_size
from cbirfw.images.readers.base import ExifTagValues, ImageReader, extract_exif_tags, has_rendering_changed
from cbirfw.images.resampling import DecodedImage, Size

_MIN_CONTRAST = 2  # standard deviation, in levels
_MAX_SCANNED_FRAMES, _MAX_SCANNED_PIXELS = 150, 300_000_000


class PillowReader(ImageReader):
    """A single-page reader. `_select_frame` chooses the frame of an animation."""

    # An allowlist, so that no file reaches a plugin that runs an external program, as EPS does.
    formats: tuple[str, ...] = ("BMP", "DIB", "GIF")
    bytes_per_pixel = 4
    nclx: Nclx | None = None
    has_high_bit_depth = False
    """Whether to use `decode_high_bit_depth`, because Pillow would keep only each sample's high byte."""

    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file)
        self.header_image = self.open_image()
        self.stored_size = self.header_image.size
        self._is_header_unused = True

    def open_image(self) -> Image.Image:
        return PrivateImage.open(self.file, formats=self.formats)

    def get_unloaded_image(self, factor: int) -> Image.Image:
        """Return `header_image` on the first call, since opening a small file costs as much as decoding it.

        A large page is always reopened, so that the reader does not keep its pixels alive.
        """
        is_unused, self._is_header_unused = self._is_header_unused, False
        return (
            self.header_image
            if is_unused and self.estimate_memory(0, factor) <= LARGE_PAGE_BYTES
            else self.open_image()
        )

    def decode_high_bit_depth(self) -> Array:
        raise NotImplementedError

    def get_stored_size(self, page: int) -> Size:
        return self.stored_size

    def has_extra_content(self) -> bool:
        return self.is_animated

    def estimate_memory(self, page: int, factor: int) -> int:
        copy_count = 4 if self.is_animated else 2 if self.has_high_bit_depth else 1
        return math.prod(self.stored_size) * self.bytes_per_pixel * copy_count

    def get_orientation(self, page: int) -> int:
        with suppress(Exception):
            return int(self._exif.get(ExifTags.Base.Orientation, 1))
        return 1

    def read_exif_tags(self, page: int) -> ExifTagValues:
        return extract_exif_tags(self._exif)

    def decode(self, page: int, factor: int) -> DecodedImage:
        if self.has_high_bit_depth:
            check_decoded_size(self.estimate_memory(page, factor) // 2)
            return DecodedImage(
                SampleArray.from_array(self.decode_high_bit_depth()),
                self.header_image.info.get("icc_profile"),
                self.nclx,
            )
        image = self.get_unloaded_image(factor)
        if self.is_animated:
            image.seek(_select_frame(image))
        return DecodedImage.from_pillow(image, self.nclx)

    def differs_from_version_1(self) -> bool:
        if self.nclx or self.has_high_bit_depth or (self.is_animated and _select_frame(self.open_image())):
            return True
        may_differ = self.header_image.has_transparency_data or self.header_image.mode.startswith(("I", "F"))
        return may_differ and has_rendering_changed(self.decode(0, 1))

    @cached_property
    def is_animated(self) -> bool:
        with suppress(Exception):  # A corrupt second frame must not prevent decoding the first.
            return self.header_image.format not in ("MPO", "HEIF") and getattr(
                self.header_image, "is_animated", False
            )
        return False

    @cached_property
    def _exif(self) -> Image.Exif:
        with suppress(Exception):
            # The PNG plugin's override would decode the pixels.
            return PrivateImage.Image.getexif(self.header_image)
        return PrivateImage.Exif()


class WebpReader(PillowReader):
    formats = ("WEBP",)
    bytes_per_pixel = 16


class PnmReader(PillowReader):
    formats = ("PPM",)

    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file)
        self._data_offset = file.tell()
        self.has_high_bit_depth = bool(
            re.fullmatch(rb"(?s)P6.*\s65535\s", self.read_bytes(0, self._data_offset))
        )

    def decode_high_bit_depth(self) -> Array:
        width, height = self.header_image.size
        data = self.read_bytes(self._data_offset, 6 * width * height)
        return np.frombuffer(data, ">u2").reshape(height, width, 3)


class Jpeg2000Reader(PillowReader):
    formats = ("JPEG2000",)
    bytes_per_pixel = 24

    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file)
        sixteen_bit = re.search(rb"(?s)\xff\x4f\xff\x51.{38}\x0f", self.read_bytes(0, 2**16))
        self.has_high_bit_depth = bool(sixteen_bit) and self.header_image.mode in ("LA", "RGB", "RGBA")

    def decode_high_bit_depth(self) -> Array:
        import imagecodecs

        return imagecodecs.jpeg2k_decode(self.read_bytes(0))


def _select_frame(animation: Image.Image) -> int:
    """Return 0, unless that frame is uniform; then the first frame with nearly the maximum contrast."""
    contrasts = [_compute_contrast(animation)]
    if contrasts[0] < _MIN_CONTRAST:
        frame_limit = min(_MAX_SCANNED_FRAMES, _MAX_SCANNED_PIXELS // math.prod(animation.size))
        with suppress(EOFError, OSError):
            for frame in range(1, frame_limit):
                animation.seek(frame)
                contrasts.append(_compute_contrast(animation))
    return next(frame for frame, contrast in enumerate(contrasts) if contrast >= 0.97 * max(contrasts))


def _compute_contrast(frame: Image.Image) -> float:
    sample = frame.resize((128, 128), Image.Resampling.NEAREST).convert("RGBA").convert("RGBa")
    return max(ImageStat.Stat(sample.histogram()).stddev)
