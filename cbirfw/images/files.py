"""The interface for decoding, shared by indexing, queries and thumbnails.

`ImageDocument` gives a file's metadata and its pages as upright sRGB. The functions read files, and encode
in-memory images so that they can be decoded in the same way.
"""

import errno
import os
import re
import stat
from collections.abc import Iterator, Mapping
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from datetime import datetime
from io import BytesIO
from typing import BinaryIO, NamedTuple

import numpy as np
from PIL import Image
from PIL.ExifTags import Base as Tag

from cbirfw.core.arrays import Array, Pixels
from cbirfw.errors import ImageError
from cbirfw.images import limits
from cbirfw.images.colour import SampleArray
from cbirfw.images.isolation import PrivateImage, UnidentifiedImageError, suppress_decoder_logs
from cbirfw.images.limits import MAX_FILE_BYTES
from cbirfw.images.readers import SIGNATURE_BYTES, find_reader, open_reader
from cbirfw.images.resampling import DecodedImage, ReducedImage, Size, choose_reduction_factor, limit_size

# Not `DateTime`, which an editor sets when it saves the file.
_DATE_TAGS = (Tag.DateTimeOriginal, Tag.DateTimeDigitized)
_DATE_PATTERN = re.compile(r"\s*(\d{4})\D?(\d\d)\D?(\d\d)(?:\D?(\d\d)\D?(\d\d)\D?(\d\d)?)?")
_MAX_TAG_LENGTH = 64
_TYPICAL_TARGET_SIZE = (256, 256)
FilePath = str | bytes | os.PathLike[str]
_MAX_BUFFERED_BYTES = 8 * 2**20
MAX_PREVIEW_SIDE = 1000
"""The maximum side of a preview or a stored query image. A 12-megapixel JPEG reduces directly to it."""


class ImageMetadata(NamedTuple):
    """The metadata in a file's headers. The GPS position is never read."""

    taken: datetime | None
    """The capture time by the camera's clock, without a time zone; None if it is absent."""
    camera: str
    """The make and model, such as "Apple iPhone 4S"; empty if they are absent."""
    width: int
    height: int
    """Like `width`, in pixels and after the orientation is applied."""


def parse_exif_metadata(tags: Mapping[int, object], size: tuple[int, int]) -> ImageMetadata:
    """Return the metadata in `tags`, which maps EXIF tag IDs to values. Invalid values count as absent."""
    dates = (_parse_date(_clean_tag_text(tags.get(tag))) for tag in _DATE_TAGS)
    make, model = _clean_tag_text(tags.get(Tag.Make)), _clean_tag_text(tags.get(Tag.Model))
    camera = model if model.lower().startswith(make.lower()) else f"{make} {model}".strip()
    return ImageMetadata(next(filter(None, dates), None), camera, *size)


def _clean_tag_text(value: object) -> str:
    text = value.decode(errors="replace") if isinstance(value, bytes) else value
    if not isinstance(text, str):
        return ""
    words = text.partition("\0")[0][:_MAX_TAG_LENGTH].split()
    return " ".join(filter(str.isprintable, words))


def _parse_date(text: str) -> datetime | None:
    if match := _DATE_PATTERN.match(text):
        year, month, day, hour, minute, second = map(int, match.groups("0"))
        with suppress(ValueError):  # A camera whose clock was not set writes zeros.
            return datetime(year, month, day, hour, minute, second)
    return None


class ImageDocument:
    """An image file, given as bytes or as an open binary file. Page numbers start at 1."""

    def __init__(self, source: bytes | BinaryIO) -> None:
        with wrap_decode_errors():
            self._reader = open_reader(BytesIO(source) if isinstance(source, bytes) else source)
        self.page_count = self._reader.page_count
        if not 1 <= self.page_count <= limits.MAX_PAGES:
            raise ImageError(limits.PAGE_LIMIT_MESSAGE if self.page_count else "it has no pages")
        # Caches of the most recent page, which is often requested at several sizes.
        self._decoded: dict[int, DecodedImage] = {}
        self._reduced: dict[tuple[int, int], ReducedImage] = {}

    def get_size(self) -> Size:
        """Return the first page's upright width and height."""
        with wrap_decode_errors():
            return self._reader.get_upright_size(0)

    def read_metadata(self, page: int = 1) -> ImageMetadata:
        """Return the metadata of `page`, without decoding pixels."""
        with wrap_decode_errors():
            return parse_exif_metadata(
                self._reader.read_exif_tags(self._get_page_index(page)),
                self._reader.get_upright_size(page - 1),
            )

    def has_extra_content(self) -> bool:
        """Return whether the file holds more than a still image: pages, frames, layers or sensor data."""
        return self._reader.has_extra_content()

    def is_large(self) -> bool:
        """Return whether decoding any page needs more than `LARGE_PAGE_BYTES` of memory."""
        for index in range(self.page_count):
            with suppress(ImageError), wrap_decode_errors():
                factor = choose_reduction_factor(self._reader.get_stored_size(index), _TYPICAL_TARGET_SIZE)
                if self._reader.estimate_memory(index, factor) > limits.LARGE_PAGE_BYTES:
                    return True
        return False

    def differs_from_version_1(self) -> bool:
        """Return whether version 1 of the readers may have decoded this file to different pixels."""
        with wrap_decode_errors(), limits.decode_budget.reserve(self._reader.estimate_memory(0, 8)):
            return self._reader.differs_from_version_1()

    def decode_square(self, side: int, page: int = 1) -> Pixels:
        """Return `page` resized to (side, side, 3), regardless of its aspect ratio."""
        with wrap_decode_errors():
            return np.asarray(self._render(self._get_page_index(page), (side, side)))

    def decode_preview(self, max_side: int, page: int = 1) -> Image.Image:
        """Return `page` at its own aspect ratio, with no side over `max_side`."""
        with wrap_decode_errors():
            index = self._get_page_index(page)
            return self._render(index, limit_size(self._reader.get_stored_size(index), max_side))

    def read_alpha(self, max_side: int) -> Array | None:
        """Return the first page's upright alpha channel, with no side over `max_side`; None if absent."""
        with wrap_decode_errors():
            size = limit_size(self._reader.get_stored_size(0), max_side)
            reduced = self._get_reduced(0, size)
            if not reduced.image.has_transparency_data:
                return None
            alpha = ReducedImage(reduced.image.getchannel("A"), reduced.extent)
            return np.asarray(alpha.render(size, self._reader.get_orientation(0)))[..., 0]

    def _get_page_index(self, page: int) -> int:
        if not 1 <= page <= self.page_count:
            raise ImageError(f"there is no page {page}: the file has {self.page_count}")
        return page - 1

    def _render(self, index: int, size: Size) -> Image.Image:
        return self._get_reduced(index, size).render(size, self._reader.get_orientation(index))

    def _get_reduced(self, index: int, size: Size) -> ReducedImage:
        width, height = self._reader.get_stored_size(index)
        if width * height > limits.MAX_PIXELS:
            raise ImageError(limits.PIXEL_LIMIT_MESSAGE)
        key = index, choose_reduction_factor((width, height), size)
        if key not in self._reduced:
            self._reduced = {key: self._decode_reduced(*key)}
        return self._reduced[key]

    def _decode_reduced(self, index: int, factor: int) -> ReducedImage:
        if index in self._decoded:
            return self._decoded[index].reduce(factor)
        self._decoded = {}
        with limits.decode_budget.reserve(memory_bytes := self._reader.estimate_memory(index, factor)):
            decoded = self._reader.decode(index, factor)
            if memory_bytes <= limits.LARGE_PAGE_BYTES and not decoded.extent:
                self._decoded = {index: decoded}
            reduced = decoded.reduce(factor)
            del decoded  # Free it before the reservation is released.
            if memory_bytes > limits.LARGE_PAGE_BYTES:
                limits.release_freed_memory()
        return reduced


class ImagePage(NamedTuple):
    """One page of an `ImageDocument`: the unit that is indexed."""

    document: ImageDocument
    page_number: int
    name: str
    """The prefix of error messages."""

    def decode_square(self, side: int) -> Pixels:
        with self._prefix_errors():
            return self.document.decode_square(side, self.page_number)

    def decode_preview(self, max_side: int) -> Image.Image:
        with self._prefix_errors():
            return self.document.decode_preview(max_side, self.page_number)

    def to_jpeg(self, max_side: int) -> bytes:
        return encode_jpeg(self.decode_preview(max_side))

    @contextmanager
    def _prefix_errors(self) -> Iterator[None]:
        try:
            yield
        except ImageError as error:
            raise ImageError(f"{self.name}: {error}") from None


def encode_jpeg(image: Image.Image) -> bytes:
    image.save(file := BytesIO(), "JPEG", quality=85)
    return file.getvalue()


@contextmanager
def wrap_decode_errors() -> Iterator[None]:
    """Convert decoder exceptions to ImageError, which is permanent for the file's content.

    Transient failures are raised as OSError or MemoryError, so that the file is retried.
    """
    try:
        with suppress_decoder_logs():
            yield
    except ImageError, MemoryError, CancelledError:
        raise
    except PrivateImage.DecompressionBombError:
        raise ImageError(limits.PIXEL_LIMIT_MESSAGE) from None
    except Exception as error:
        # Decoders raise arbitrary exceptions, and the same ones for corrupt data and failed allocations.
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise
        reason = "its header is damaged" if isinstance(error, UnidentifiedImageError) else str(error)
        reason = " ".join(reason.split()) or type(error).__name__
        if "memory" in reason.lower() or limits.is_memory_low():
            raise MemoryError(reason) from error
        raise ImageError(f"cannot be decoded: {reason}") from error


def read_image_bytes(path: FilePath) -> bytes:
    """Return the content of `path`. Raise OSError unless it is a regular file within `MAX_FILE_BYTES`."""
    _check_file_size(path)
    return _read_unbuffered(path)


def open_image_stream(path: FilePath) -> BinaryIO:
    """Open `path`, with the checks of `read_image_bytes`. A small file is buffered, which is faster."""
    return (
        open(path, "rb") if _check_file_size(path) > _MAX_BUFFERED_BYTES else BytesIO(_read_unbuffered(path))
    )


def read_image_metadata(path: FilePath, page: int = 1) -> ImageMetadata:
    """Return the metadata of `page` of the file at `path`, without decoding pixels."""
    with open(path, "rb") as file:
        return ImageDocument(file).read_metadata(page)


def read_raw_date(path: FilePath) -> datetime | None:
    """Return a RAW file's capture time from its headers. `read_image_metadata` would read the whole file."""
    from cbirfw.images.readers.raw import read_raw_tags

    with open(path, "rb") as file:
        return parse_exif_metadata(read_raw_tags(file), (0, 0)).taken


def has_image_signature(path: FilePath) -> bool:
    with open(path, "rb", buffering=0) as file:
        return find_reader(file.read(SIGNATURE_BYTES)) is not None


def has_decoding_changed(path: FilePath, readers_version: int) -> bool:
    """Return whether a file's pixels or metadata may differ from those that `readers_version` gave."""
    from cbirfw.images.readers.raw import CRW_OR_X3F_SIGNATURE

    with open(path, "rb") as file:
        if readers_version == 1:
            return ImageDocument(file).differs_from_version_1()
        return CRW_OR_X3F_SIGNATURE.match(file.read(SIGNATURE_BYTES)) is not None


def _check_file_size(path: FilePath) -> int:
    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):
        raise OSError(0, "not a regular file")
    if status.st_size > MAX_FILE_BYTES:
        raise OSError(0, f"larger than the limit of {MAX_FILE_BYTES // 2**30} GiB a file")
    return status.st_size


def _read_unbuffered(path: FilePath) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return file.readall()


def encode_ppm(image: Image.Image | Array) -> bytes:
    """Return `image` as a PPM file: upright sRGB within `MAX_PREVIEW_SIDE`, without metadata."""
    with wrap_decode_errors():
        decoded = (
            DecodedImage(_to_sample_array(image))
            if isinstance(image, np.ndarray)
            else DecodedImage.from_pillow(image)
        )
        size = limit_size(decoded.pixels.size, MAX_PREVIEW_SIDE)
        upright = decoded.reduce(choose_reduction_factor(decoded.pixels.size, size)).render(
            size, _read_orientation(image)
        )
    upright.save(file := BytesIO(), "PPM")
    return file.getvalue()


def transcode_to_ppm(data: bytes) -> bytes:
    """Return the first page of the image file `data` in the format of `encode_ppm`."""
    return encode_ppm(ImageDocument(data).decode_preview(MAX_PREVIEW_SIDE))


def transcode_ppm_to_png(encoded: bytes) -> bytes:
    """Compress the output of `encode_ppm` losslessly. Return any other format unchanged."""
    if not encoded.startswith(b"P6"):
        return encoded
    PrivateImage.open(BytesIO(encoded)).save(file := BytesIO(), "PNG", compress_level=1)
    return file.getvalue()


def resize_to_square(pixels: Pixels, side: int) -> Pixels:
    """Resize (height, width, 3) `pixels` to (side, side, 3) with the filter used for decoded files."""
    image, size = Image.fromarray(pixels), (side, side)
    return np.asarray(DecodedImage(image).reduce(choose_reduction_factor(image.size, size)).render(size))


def _read_orientation(image: Image.Image | Array) -> int:
    with suppress(Exception):  # Corrupt metadata must not prevent decoding.
        if isinstance(image, Image.Image):
            return int(image.getexif().get(Tag.Orientation, 1))
    return 1


def _to_sample_array(values: Array) -> SampleArray:
    if not values.size or not (values.ndim == 2 or (values.ndim == 3 and values.shape[2] in (1, 3, 4))):
        raise ImageError(f"an image array is (height, width) or (height, width, 3 or 4), not {values.shape}")
    return SampleArray.from_array(values)
