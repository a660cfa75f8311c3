"""Photoshop's PSD and PSB, by the composite image that follows the layers.

Pillow's plugin reads neither 16-bit files nor PSB, and takes a saved selection for transparency.
"""

import struct
from contextlib import suppress
from io import SEEK_CUR
from typing import BinaryIO

import imagecodecs
import numpy as np

from cbirfw.core.arrays import Array
from cbirfw.errors import ImageError
from cbirfw.images.colour import Nclx, SampleArray, SampleRange
from cbirfw.images.isolation import PrivateImage
from cbirfw.images.limits import check_decoded_size
from cbirfw.images.readers.base import ExifTagValues, ImageReader, extract_exif_tags
from cbirfw.images.resampling import DecodedImage, Size

_MODES = {0: "1", 1: "L", 2: "P", 3: "RGB", 4: "CMYK", 8: "L", 9: "LAB"}  # 8 is duotone
_DTYPES = {1: "u1", 8: "u1", 16: ">u2", 32: ">f4"}
_ICC_PROFILE, _VERSION_INFO, _EXIF = 1039, 1057, 1058  # image resource IDs
_UNCOMPRESSED, _PACKBITS = 0, 1
_LINEAR_SRGB = Nclx(primaries=1, transfer=8)


class PsdReader(ImageReader):
    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file)
        version, self._channel_count, self._height, self._width, self._depth, colour_mode = struct.unpack(
            ">4xH6xHIIHH", file.read(26)
        )
        if colour_mode not in _MODES or self._depth not in _DTYPES:
            raise ImageError(f"PSD colour mode {colour_mode} at {self._depth} bits is not supported")
        self._mode, self._is_psb = _MODES[colour_mode], version == 2
        self._palette = file.read(self._read_integer(4))
        self._resources = self._read_resources()
        length_bytes = 8 if self._is_psb else 4
        self._composite_offset = self._read_integer(length_bytes) + file.tell()
        has_layers = file.tell() < self._composite_offset and self._read_integer(length_bytes) > 0
        # A negative layer count declares the first extra channel to be the composite's transparency.
        self._has_alpha = has_layers and self._read_integer(2) >= 2**15 and self._mode in ("L", "RGB")
        self._plane_count = PrivateImage.getmodebands(self._mode) + self._has_alpha
        self._row_bytes = (self._width * self._depth + 7) // 8

    def get_stored_size(self, page: int) -> Size:
        return self._width, self._height

    def has_extra_content(self) -> bool:
        return True  # layers

    def estimate_memory(self, page: int, factor: int) -> int:
        return int(3 * self._plane_count * self._height * max(self._row_bytes, self._width))

    def read_exif_tags(self, page: int) -> ExifTagValues:
        exif = PrivateImage.Exif()
        with suppress(Exception):
            exif.load(self._resources[_EXIF])
        return extract_exif_tags(exif)

    def decode(self, page: int, factor: int) -> DecodedImage:
        if self._resources.get(_VERSION_INFO, b"")[4:5] == b"\0":
            raise ImageError("the PSD has no composite image: it was saved without 'Maximize Compatibility'")
        planes, mode = self._read_planes(), self._mode
        white = 1 if self._depth in (1, 32) else 2**self._depth - 1
        if mode == "1":
            planes, mode = 1 - np.unpackbits(planes, axis=2, count=self._width), "L"
        elif mode == "P":
            planes, mode = np.frombuffer(self._palette, np.uint8).reshape(3, 256)[:, planes[0]], "RGB"
        elif mode == "LAB":  # Pillow's raw mode has signed a and b.
            planes[1:] ^= (white + 1) // 2
        elif self._has_alpha:  # The composite is matted on white. Without the matte it is premultiplied.
            for plane in planes[:-1]:
                plane -= np.minimum(plane, white - planes[-1])
            mode += "a"
        samples = SampleArray(np.moveaxis(planes, 0, 2), mode, SampleRange(0, white), negative=mode == "CMYK")
        if self._depth == 32:
            return DecodedImage(samples, nclx=_LINEAR_SRGB)
        return DecodedImage(samples, self._resources.get(_ICC_PROFILE))

    def _read_planes(self) -> Array:
        """Return the composite as (planes, height, samples in a row)."""
        row_count = self._plane_count * self._height
        check_decoded_size(byte_count := row_count * self._row_bytes)
        self.file.seek(self._composite_offset)
        if (compression := self._read_integer(2)) not in (_UNCOMPRESSED, _PACKBITS):
            raise ImageError(f"PSD compression method {compression} is not supported")
        data = np.empty(byte_count, np.uint8)
        if compression == _PACKBITS:
            dtype = np.dtype(">u4" if self._is_psb else ">u2")
            table = self.file.read(self._channel_count * self._height * dtype.itemsize)
            packed = self.file.read(int(np.frombuffer(table, dtype, row_count).sum()))
            read_count = len(imagecodecs.packbits_decode(packed, out=data))
        else:
            read_count = self.file.readinto(data)  # type: ignore[attr-defined]
        if read_count < byte_count:
            raise ImageError("cannot be decoded: the file is truncated")
        return data.view(_DTYPES[self._depth]).reshape(self._plane_count, self._height, -1)

    def _read_resources(self) -> dict[int, bytes]:
        resources, end = {}, self._read_integer(4) + self.file.tell()
        while self.file.tell() < end:
            resource_id, name_length = struct.unpack(">4xHB", self.file.read(7))
            self.file.seek(name_length | 1, SEEK_CUR)  # The name and the data are padded to even lengths.
            length = self._read_integer(4)
            next_offset = self.file.tell() + length + length % 2
            if resource_id in (_ICC_PROFILE, _VERSION_INFO, _EXIF):
                resources[resource_id] = self.file.read(length)
            self.file.seek(next_offset)
        self.file.seek(end)
        return resources

    def _read_integer(self, byte_count: int) -> int:
        return int.from_bytes(self.file.read(byte_count))
