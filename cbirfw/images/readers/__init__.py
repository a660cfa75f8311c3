"""One reader for each format, selected by the file's signature. Heavy decoders are imported lazily."""

import re
from collections.abc import Callable
from contextlib import suppress
from io import SEEK_END
from typing import BinaryIO

from PIL import ExifTags

from cbirfw.errors import ImageError
from cbirfw.images.isolation import PrivateImage
from cbirfw.images.readers.base import ImageReader
from cbirfw.images.readers.heif import HeifReader
from cbirfw.images.readers.jpeg import JpegReader
from cbirfw.images.readers.pillow import Jpeg2000Reader, PillowReader, PnmReader, WebpReader
from cbirfw.images.readers.png import PngReader
from cbirfw.images.readers.vector import PdfReader, SvgReader

VERSION = 3
"""Increment it when any file decodes differently, and identify those in `files.has_decoding_changed`."""
SIGNATURE_BYTES = 64
_XML_OR_GZIP = re.compile(rb"(?:\xef\xbb\xbf|\xff\xfe|\xfe\xff)?[\s\0]*<[?!\w\0]|\x1f\x8b\x08")
_HEADERLESS_RAW_BYTES = range(2**15, 2**27)  # LibRaw identifies such a file by its exact size.
_SENSOR_PHOTOMETRICS = (32803, 34892)  # the photometric interpretations CFA and LinearRaw


def _open_jpeg_xl(file: BinaryIO) -> ImageReader:
    from cbirfw.images.readers.jpeg_xl import JpegXlReader

    return JpegXlReader(file)


def _open_psd(file: BinaryIO) -> ImageReader:
    from cbirfw.images.readers.psd import PsdReader

    return PsdReader(file)


def _open_raw(file: BinaryIO, is_dng: bool = False) -> ImageReader:
    from cbirfw.images.readers.raw import RawReader

    return RawReader(file, is_dng)


def _open_tiff_or_raw(file: BinaryIO) -> ImageReader:
    """Most RAW formats are TIFF containers, with the sensor data in the first IFD or a sub-IFD."""
    tag, exif = ExifTags.Base, PrivateImage.Exif()
    with suppress(Exception):
        exif.load_from_fp(file)
    has_sensor_data = (
        tag.DNGVersion in exif or exif.get(tag.PhotometricInterpretation) in _SENSOR_PHOTOMETRICS
    )
    if has_sensor_data or (tag.Make in exif and tag.SubIFDs in exif):
        from cbirfw.images.readers.raw import NotRawError

        with suppress(NotRawError):
            return _open_raw(file, is_dng=tag.DNGVersion in exif)
    from cbirfw.images.readers.tiff import TiffReader

    return TiffReader(file)


_OPENERS: dict[bytes, Callable[[BinaryIO], ImageReader]] = {
    rb"\xff\xd8\xff": JpegReader,
    rb"\x89PNG\r\n\x1a\n": PngReader,
    rb"RIFF....WEBP": WebpReader,
    rb"....ftyp(?:avi[fs]|he[iv][cxms]|m[is]f1)": HeifReader,
    # CR2, IIQ, CR3; then CRW, RAF, ORF, RW2, MRW, X3F
    rb"II\*\0....(?:CR\x02|IIII)|....ftypcrx ": _open_raw,
    rb"II.{4}HEAPCCDR|FUJIFILM|IIR[OS]|MMOR|IIU\0|\0MRM|FOVb": _open_raw,
    rb"II[*+]\0|MM\0[*+]": _open_tiff_or_raw,
    rb"GIF8[79]a|BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\0\0\0": PillowReader,
    rb"[\x28\x34\x38\x40\x6c\x7c]\0\0\0.{8}\x01\0|\x0c\0\0\0.{4}\x01\0": PillowReader,  # DIB
    rb"P[1-6f]\s+[\d#]": PnmReader,
    rb"\xff\x4f\xff\x51|\0\0\0\x0cjP  ": Jpeg2000Reader,
    rb"\xff\x0a|\0\0\0\x0cJXL ": _open_jpeg_xl,
    rb"8BPS\0[\x01\x02]": _open_psd,
    rb".*%PDF-\d": PdfReader,
    rb"(?:\xef\xbb\xbf)?\s*(?:<\?xml[^>]*>\s*)?<(?:!DOCTYPE )?svg\b": SvgReader,
}
_SIGNATURES = {re.compile(signature, re.DOTALL): opener for signature, opener in _OPENERS.items()}


def find_reader(header: bytes) -> Callable[[BinaryIO], ImageReader] | None:
    """Return the opener for a file whose first `SIGNATURE_BYTES` are `header`; None if there is none."""
    return next((opener for signature, opener in _SIGNATURES.items() if signature.match(header)), None)


def open_reader(file: BinaryIO) -> ImageReader:
    file.seek(0)
    if not (header := file.read(SIGNATURE_BYTES)):
        raise ImageError("the file is empty")
    file.seek(0)
    return (find_reader(header) or _open_without_signature)(file)


def _open_without_signature(file: BinaryIO) -> ImageReader:
    """Try the formats that `SIGNATURE_BYTES` cannot identify: RAW files that have no header, and SVG."""
    header = file.read(SIGNATURE_BYTES)
    if file.seek(0, SEEK_END) in _HEADERLESS_RAW_BYTES:
        from cbirfw.images.readers.raw import NotRawError, RawReader

        with suppress(NotRawError):
            if (reader := RawReader(file)).has_spatial_correlation():
                return reader
    if _XML_OR_GZIP.match(header):
        return SvgReader(file)
    raise ImageError("not an image in a supported format")
