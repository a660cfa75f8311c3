"""PNG. Pillow receives only the image chunks, so that a corrupt ancillary chunk cannot fail the decode."""

import io
import struct
import zlib
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, BinaryIO

from PIL import Image

from cbirfw.core.arrays import Array
from cbirfw.images.colour import Nclx
from cbirfw.images.isolation import PrivateImage
from cbirfw.images.limits import DECODE_BUDGET_BYTES
from cbirfw.images.readers.pillow import PillowReader
from cbirfw.images.resampling import DecodedImage

_IMAGE_CHUNKS = {b"IHDR", b"PLTE", b"IDAT", b"IEND", b"acTL", b"fcTL", b"fdAT"}
_TEXT_CHUNKS = {b"tEXt", b"zTXt", b"iTXt"}
_ORIENTATION_KEYWORDS = (b"Raw profile type exif\0", b"XML:com.adobe.xmp\0")
_MAX_METADATA_BYTES = 32 * 2**20


class PngReader(PillowReader):
    def __init__(self, file: BinaryIO) -> None:
        self.file = file
        self._spans = [range(8)]
        self._info: dict[Any, Any] = {}
        for chunk_type, span in self._iter_chunks():
            if chunk_type in _IMAGE_CHUNKS or (chunk_type == b"tRNS" and self._read_chunk_data(span)):
                if self._spans[-1].stop == span.start:
                    span = range(self._spans.pop().start, span.stop)
                self._spans.append(span)
            else:
                with suppress(zlib.error, IndexError, ValueError):
                    self._parse_metadata_chunk(chunk_type, span)
        super().__init__(file)
        bit_depth, colour_type = self.read_bytes(24, 2)
        self.has_high_bit_depth = bit_depth == 16 and colour_type != 0
        if self.nclx:  # cICP takes precedence over iCCP.
            self._info.pop("icc_profile", None)
            self.header_image.info.pop("icc_profile", None)

    def open_image(self) -> Image.Image:
        image = PrivateImage.open(self._open_image_chunks(), formats=["PNG"])
        image.info |= self._info
        return image

    def decode(self, page: int, factor: int) -> DecodedImage:
        if self.has_high_bit_depth and self.estimate_memory(page, factor) > DECODE_BUDGET_BYTES:
            # The high bytes take half the memory, and are enough if the samples use their full range.
            image = self.open_image()
            if max(image.resize((256, 256), Image.Resampling.NEAREST).convert("RGB").tobytes()) >= 64:
                return DecodedImage.from_pillow(image, self.nclx)
            del image
        return super().decode(page, factor)

    def decode_high_bit_depth(self) -> Array:
        import imagecodecs

        return imagecodecs.png_decode(self._open_image_chunks().read())

    def _open_image_chunks(self) -> BinaryIO:
        self.file.seek(0)
        return self.file if len(self._spans) == 1 else io.BufferedReader(_SplicedFile(self.file, self._spans))

    def _iter_chunks(self) -> Iterator[tuple[bytes, range]]:
        start, chunk_type = 8, b""
        while (
            chunk_type != b"IEND" and len(header := self.read_bytes(start, 8)) == 8 and header[4:].isalpha()
        ):
            length, chunk_type = struct.unpack(">I4s", header)
            yield chunk_type, range(start, start := start + 12 + length)

    def _read_chunk_data(self, chunk: range) -> bytes:
        """Return the data of the chunk at the byte range `chunk`; empty if its CRC does not match."""
        data = self.read_bytes(chunk.start + 4, min(len(chunk) - 4, _MAX_METADATA_BYTES))
        return data[4:-4] if zlib.crc32(data[:-4]) == int.from_bytes(data[-4:]) else b""

    def _parse_metadata_chunk(self, chunk_type: bytes, chunk: range) -> None:
        """Store colour, orientation and camera metadata under the keys of Pillow's `Image.info`."""
        if chunk_type == b"eXIf":
            self._info["exif"] = self._read_chunk_data(chunk)
        elif chunk_type == b"iCCP":
            self._info["icc_profile"] = _decompress(self._read_chunk_data(chunk).partition(b"\0")[2][1:])
        elif chunk_type == b"cICP":
            primaries, transfer = self._read_chunk_data(chunk)[:2]
            self.nclx = Nclx.from_code_points(primaries, transfer)
        elif chunk_type in _TEXT_CHUNKS and self.read_bytes(chunk.start + 8, 32).startswith(
            _ORIENTATION_KEYWORDS
        ):
            keyword, text = self._read_chunk_data(chunk).split(b"\0", 1)
            if chunk_type == b"zTXt":
                text = _decompress(text[1:])
            elif chunk_type == b"iTXt":
                is_compressed, text = text[0], text[2:].split(b"\0", 2)[2]
                text = _decompress(text) if is_compressed else text
            self._info[keyword.decode()] = text.decode("latin-1")


def _decompress(data: bytes) -> bytes:
    return zlib.decompressobj().decompress(data, _MAX_METADATA_BYTES)


class _SplicedFile(io.RawIOBase):
    """A read-only view of the concatenated byte ranges `spans` of `file`."""

    def __init__(self, file: BinaryIO, spans: list[range]) -> None:
        self._file, self._spans, self._position = file, spans, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, sum(map(len, self._spans)))[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        offset = self._position
        for span in self._spans:
            if offset < len(span):
                self._file.seek(span[offset])
                data = self._file.read(min(len(buffer), len(span) - offset))
                buffer[: len(data)] = data
                self._position += len(data)
                return len(data)
            offset -= len(span)
        return 0
