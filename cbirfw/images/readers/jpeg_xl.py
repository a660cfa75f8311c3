"""JPEG XL, by libjxl."""

import math
from collections.abc import Iterator
from contextlib import suppress
from typing import BinaryIO

import imagecodecs
import numpy as np

from cbirfw.images.colour import Nclx, SampleArray, SampleRange
from cbirfw.images.isolation import PrivateImage
from cbirfw.images.limits import check_decoded_size
from cbirfw.images.readers.base import ExifTagValues, ImageReader, extract_exif_tags
from cbirfw.images.resampling import DecodedImage, Size

_WORKING_BYTES_PER_SAMPLE = 4
_MAX_EXIF_BYTES = 2**20


class JpegXlReader(ImageReader):
    """libjxl applies the orientation. Of an animation, the first frame is read."""

    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file)
        self._info = imagecodecs.jpegxl_info(self.read_bytes(0), planar=False)
        self._shape = self._info["shape"][self._info["frames"] > 1 :]

    def get_stored_size(self, page: int) -> Size:
        return self._shape[1], self._shape[0]

    def has_extra_content(self) -> bool:
        return bool(self._info["frames"] > 1)

    def estimate_memory(self, page: int, factor: int) -> int:
        return int(math.prod(self._shape) * (self._info["dtype"].itemsize + _WORKING_BYTES_PER_SAMPLE))

    def read_exif_tags(self, page: int) -> ExifTagValues:
        exif = PrivateImage.Exif()
        with suppress(Exception):  # Corrupt metadata must not prevent decoding.
            box = next(self._read_exif_boxes())
            exif.load(box[4 + int.from_bytes(box[:4]) :])
        return extract_exif_tags(exif)

    def decode(self, page: int, factor: int) -> DecodedImage:
        info = self._info
        check_decoded_size(math.prod(self._shape) * info["dtype"].itemsize)
        values = np.atleast_3d(imagecodecs.jpegxl_decode(self.read_bytes(0), index=0, planar=False))
        mode = "L" if info["colorspace"] == imagecodecs.JPEGXL.COLOR_SPACE.GRAY else "RGB"
        if info["extrachannels"][:1] == (imagecodecs.JPEGXL.CHANNEL.ALPHA,):
            mode += "A"
        # libjxl's enumerations use the code points of H.273.
        nclx = Nclx.from_code_points(info["primaries"], info["transfer"])
        sample_range = None
        if values.dtype.kind == "f":  # Lossy coding overshoots the nominal range.
            sample_range = SampleRange(0, 1)
        elif nclx or info["bitspersample"] < 16:
            sample_range = SampleRange(0, 2 ** info["bitspersample"] - 1)
        is_srgb = info["transfer"] == imagecodecs.JPEGXL.TRANSFER_FUNCTION.SRGB and info["primaries"] == 1
        return DecodedImage(
            SampleArray(values, mode, sample_range), None if nclx or is_srgb else info["iccprofile"], nclx
        )

    def _read_exif_boxes(self) -> Iterator[bytes]:
        offset = 0
        while self._info["usecontainer"] and len(header := self.read_bytes(offset, 16)) == 16:
            length, box_type = int.from_bytes(header[:4]), header[4:8]
            body_length = min(length - 8 if length > 8 else _MAX_EXIF_BYTES, _MAX_EXIF_BYTES)
            if box_type == b"Exif":
                yield self.read_bytes(offset + 8, body_length)
            elif header[4:12] == b"brobExif":
                compressed = self.read_bytes(offset + 8, body_length)[4:]
                yield bytes(imagecodecs.brotli_decode(compressed, out=_MAX_EXIF_BYTES))
            if not length:  # The box extends to the end of the file.
                return
            offset += max(8, int.from_bytes(header[8:]) if length == 1 else length)
