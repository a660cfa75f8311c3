"""The base class of the format readers."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import suppress
from typing import BinaryIO

from PIL import ExifTags, Image
from PIL.ExifTags import Base as Tag

from cbirfw.images.colour import MAX_14_BIT_VALUE, WHITE_BACKGROUND, SampleArray
from cbirfw.images.resampling import DecodedImage, Size, get_oriented_size

ExifTagValues = Mapping[int, object]


class ImageReader(ABC):
    """A decoder for one format. The constructor parses the headers. Page indices start at 0."""

    page_count = 1

    def __init__(self, file: BinaryIO) -> None:
        self.file = file

    @abstractmethod
    def get_stored_size(self, page: int) -> Size:
        """Return the size that `decode` gives with `factor` 1, before the orientation is applied."""

    @abstractmethod
    def decode(self, page: int, factor: int) -> DecodedImage:
        """Decode `page`. A decoder that saves work by it reduces by `factor`; the others ignore it."""

    @abstractmethod
    def estimate_memory(self, page: int, factor: int) -> int:
        """Return the peak memory of `decode`, in bytes."""

    def get_orientation(self, page: int) -> int:
        """Return the EXIF orientation, from 1 to 8."""
        return 1

    def read_exif_tags(self, page: int) -> ExifTagValues:
        """Return the EXIF values by tag ID."""
        return {}

    def has_extra_content(self) -> bool:
        """Return whether the file holds more than a still image, so that no copy can replace it."""
        return self.page_count > 1

    def get_upright_size(self, page: int) -> Size:
        return get_oriented_size(self.get_stored_size(page), self.get_orientation(page))

    def differs_from_version_1(self) -> bool:
        """Return whether version 1 of the readers may have decoded the file to different pixels."""
        return True

    def read_bytes(self, start: int, count: int = -1) -> bytes:
        self.file.seek(start)
        return self.file.read(count)


def extract_exif_tags(exif: Image.Exif) -> ExifTagValues:
    """Return the camera and date tags of IFD0, and the Exif IFD. The GPS IFD is not parsed."""
    tags: dict[int, object] = {}
    with suppress(Exception):  # Corrupt metadata must not prevent decoding.
        tags |= {tag: exif.get(tag) for tag in (Tag.Make, Tag.Model)}
        tags |= {tag: exif.get(tag) for tag in (Tag.DateTimeOriginal, Tag.DateTimeDigitized)}
        tags |= exif.get_ifd(ExifTags.IFD.Exif)
    return {tag: value for tag, value in tags.items() if value}


def has_rendering_changed(decoded: DecodedImage) -> bool:
    """Return whether `decoded` uses the dark background or the 14-bit white level, which version 1 lacked."""
    pixels = decoded.pixels
    return (
        isinstance(pixels, SampleArray) and pixels.sample_range.white_level == MAX_14_BIT_VALUE
    ) or decoded.get_background() != WHITE_BACKGROUND
