"""HEIC and AVIF, which share a container."""

import re
from io import BytesIO
from typing import BinaryIO

import numpy as np
import pillow_heif
from PIL import Image

from cbirfw.core.arrays import Array
from cbirfw.images.colour import Nclx, SampleRange, iter_row_strips
from cbirfw.images.isolation import PrivateImage, UnidentifiedImageError
from cbirfw.images.readers.pillow import PillowReader
from cbirfw.images.resampling import DecodedImage

_AV1_BIT_DEPTHS = {0x40: 10, 0x60: 12}  # by the high_bitdepth and twelve_bit flags of the av1C box


class HeifReader(PillowReader):
    formats = ("AVIF",)
    bytes_per_pixel = 12

    def __init__(self, file: BinaryIO) -> None:
        header = file.read(2**16).partition(b"mdat")[0]
        # The brand is ambiguous: HEIC and AVIF both use `mif1`.
        self._av1_config = re.search(rb"(?s)av1C..(.)", header)
        self._is_avif = bool(self._av1_config) or header[8:11] == b"avi"
        try:
            super().__init__(file)
        except RuntimeError, ValueError, OSError:  # libavif rejects a file that has a corrupt EXIF block.
            if not self._av1_config or b"Exif" not in header:
                raise
            super().__init__(BytesIO(self.read_bytes(0).replace(b"Exif", b"junk", 1)))
        info = self.header_image.info
        if (box := re.search(rb"(?s)colrnclx\0(.)\0(.)", header)) and not info.get("icc_profile"):
            self.nclx = Nclx.from_code_points(ord(box[1]), ord(box[2]))
        self._bit_depth = (
            _AV1_BIT_DEPTHS.get(ord(self._av1_config[1]) & 0x60, 8)
            if self._av1_config
            else info.get("bit_depth", 8)
        )
        # The decoders' 8-bit conversion has a bias of half a level, which HDR transfer functions amplify.
        self.has_high_bit_depth = bool(self.nclx) and self._bit_depth > 8 and not self.is_animated

    def open_image(self) -> Image.Image:
        if self._is_avif:
            return super().open_image()
        self.file.seek(0)
        try:
            image: Image.Image = pillow_heif.HeifImageFile(self.file)  # type: ignore[no-untyped-call]
        except SyntaxError as error:
            raise UnidentifiedImageError from error
        return image

    def decode(self, page: int, factor: int) -> DecodedImage:
        if self._is_avif or self.has_high_bit_depth:
            return super().decode(page, factor)
        # `header_image.load` would obey the host program's `LOAD_TRUNCATED_IMAGES`.
        heif = pillow_heif.open_heif(self.read_bytes(0), remove_stride=False)
        data = heif.data  # Decoding can change `heif.size`.
        image = PrivateImage.new(heif.mode, heif.size, None)
        image.frombytes(data, "raw", heif.mode, heif.stride)
        return DecodedImage(image, self.header_image.info.get("icc_profile"), self.nclx)

    def decode_high_bit_depth(self) -> Array:
        import imagecodecs

        if self._av1_config:
            values = imagecodecs.avif_decode(self.read_bytes(0))
        else:
            values = np.asarray(pillow_heif.open_heif(self.read_bytes(0), False, hdr_to_16bit=False))
        sample_range = SampleRange(0, 2**self._bit_depth - 1)
        return np.concatenate(
            [sample_range.to_8_bits(values[rows]) for rows in iter_row_strips(*values.shape[1::-1])]
        )
