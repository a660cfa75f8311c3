"""TIFF, by tifffile. Pillow decodes the JPEG, fax and YCbCr pages, which it supports better."""

import math
from contextlib import suppress
from itertools import count
from typing import Any, BinaryIO

import numpy as np
from PIL import Image
from tifffile import EXTRASAMPLE, PHOTOMETRIC, TiffFile, TiffPage

from cbirfw.core.arrays import Array
from cbirfw.errors import ImageError
from cbirfw.images.colour import SampleArray, SampleRange
from cbirfw.images.isolation import PrivateImage
from cbirfw.images.limits import MAX_PAGES, PAGE_LIMIT_MESSAGE, check_decoded_size
from cbirfw.images.readers.base import ExifTagValues, ImageReader, extract_exif_tags, has_rendering_changed
from cbirfw.images.resampling import DecodedImage, Size, get_oriented_size

_MODES: dict[int, str] = {
    PHOTOMETRIC.MINISWHITE: "L",
    PHOTOMETRIC.MINISBLACK: "L",
    PHOTOMETRIC.RGB: "RGB",
    PHOTOMETRIC.PALETTE: "P",
    PHOTOMETRIC.SEPARATED: "CMYK",
    PHOTOMETRIC.CIELAB: "LAB",
}
_FAX_AND_JPEG_COMPRESSIONS = {2, 3, 4, 6, 7}  # values of the tag Compression
_ORIENTATION_TAG, _ICC_PROFILE_TAG = 274, 34675
_BUFFER_BYTES = 16 * 2**20


class TiffReader(ImageReader):
    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file)
        file.seek(0)
        # Microscopy extensions are disabled, because they parse every page eagerly.
        self._tiff = TiffFile(file, name="file", is_lsm=False, is_ndpi=False, is_scanimage=False)
        self._images = self._list_images()
        self._pages = [
            page for page in self._images if not (page.is_reduced or page.is_mask)
        ] or self._images[:1]
        self.page_count = len(self._pages)
        self._pillow_image: Image.Image | None = None

    def select_first_preview(self) -> TiffReader | None:
        """Restrict this reader to the first IFD. Return it if that is a colour preview, else None."""
        self._pages, self.page_count = self._images[:1], 1
        is_colour = self._pages[0].photometric in (PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR)
        return self if is_colour and self._pages[0].is_reduced else None

    def get_stored_size(self, page: int) -> Size:
        ifd = self._pages[page]
        size = ifd.imagewidth, ifd.imagelength
        return get_oriented_size(size, _read_orientation(ifd)) if _needs_pillow(ifd) else size

    def get_orientation(self, page: int) -> int:
        # Pillow applies the orientation itself.
        return 1 if _needs_pillow(self._pages[page]) else _read_orientation(self._pages[page])

    def read_exif_tags(self, page: int) -> ExifTagValues:
        exif = PrivateImage.Exif()
        with suppress(Exception):
            self.file.seek(0)
            exif.bigtiff, exif.endian = self._tiff.is_bigtiff, self._tiff.byteorder
            exif.load_from_fp(self.file, self._pages[0].offset)
        return extract_exif_tags(exif)

    def estimate_memory(self, page: int, factor: int) -> int:
        ifd = self._pages[page]
        if _needs_pillow(ifd):
            return ifd.imagewidth * ifd.imagelength * (2 if ifd.samplesperpixel == 1 else 8)
        if ifd.photometric in (PHOTOMETRIC.PALETTE, PHOTOMETRIC.CIELAB):  # They are converted whole.
            return 4 * ifd.nbytes
        return ifd.nbytes + (0 if ifd.is_contiguous else 2 * ifd.nbytes // max(1, len(ifd.dataoffsets)))

    def decode(self, page: int, factor: int) -> DecodedImage:
        ifd = self._pages[page]
        if max(ifd.dataoffsets) >= self._tiff.filehandle.size or (
            not ifd.is_contiguous and len(ifd.dataoffsets) < math.prod(ifd.chunked)
        ):
            raise ImageError("cannot be decoded: the file is truncated")
        if _needs_pillow(ifd):
            return DecodedImage.from_pillow(self._open_with_pillow(self._images.index(ifd)))
        check_decoded_size(ifd.nbytes)
        planes = ifd.asarray(squeeze=False, maxworkers=1, buffersize=_BUFFER_BYTES)[:, 0]
        values = planes[0] if len(planes) == 1 else np.moveaxis(planes[..., 0], 0, 2)
        profile = ifd.tags.valueof(_ICC_PROFILE_TAG)
        return DecodedImage(_to_sample_array(ifd, values), profile if isinstance(profile, bytes) else None)

    def differs_from_version_1(self) -> bool:
        return any(image.is_mask for image in self._images) or any(
            map(self._has_page_changed, range(self.page_count))
        )

    def _has_page_changed(self, page: int) -> bool:
        ifd = self._pages[page]
        has_high_bit_depth = ifd.bitspersample > 8
        is_plain_grey = ifd.photometric == PHOTOMETRIC.MINISBLACK and ifd.samplesperpixel == 1
        if (
            self.get_orientation(page) != 1
            or (has_high_bit_depth and not is_plain_grey)
            or ifd.bitspersample > 16
        ):
            return True
        return (has_high_bit_depth or bool(ifd.extrasamples)) and has_rendering_changed(self.decode(page, 1))

    def _list_images(self) -> list[TiffPage]:
        """Return all IFDs, including previews and masks, up to the first corrupt one or a cycle."""
        images = {(first := self._tiff.pages.first).offset: first}
        for image_index in count(1):
            try:
                image = self._tiff.pages.get(image_index).aspage()
            except MemoryError:
                raise
            except Exception:
                break
            if image.offset in images:
                break
            if image_index > 3 * MAX_PAGES:
                raise ImageError(PAGE_LIMIT_MESSAGE)
            images[image.offset] = image
        return list(images.values())

    def _open_with_pillow(self, image_index: int) -> Image.Image:
        image = self._pillow_image or PrivateImage.open(self.file, formats=["TIFF"])
        # Cached, because reopening would traverse the IFD chain from its start for each page.
        self._pillow_image = image if self.page_count > 1 else None
        image.seek(image_index)
        return image


def _needs_pillow(page: TiffPage) -> bool:
    return page.photometric not in _MODES or (
        page.compression in _FAX_AND_JPEG_COMPRESSIONS and page.bitspersample <= 8
    )


def _read_orientation(page: TiffPage) -> int:
    orientation = page.tags.valueof(_ORIENTATION_TAG)
    return int(orientation) if isinstance(orientation, int) else 1


def _to_sample_array(page: TiffPage, values: Array) -> SampleArray:
    mode = _MODES[page.photometric]
    if mode == "P":
        colormap: Any = page.colormap
        return SampleArray(
            (colormap.T >> 8).astype(np.uint8)[values[..., 0].view(f"u{values.itemsize}")], "RGB"
        )
    if mode == "LAB":
        return SampleArray((values >> (page.bitspersample - 8)).astype(np.uint8), mode)
    if mode != "CMYK" and values.shape[2] > len(mode):
        extra_sample = page.extrasamples[0] if page.extrasamples else EXTRASAMPLE.UNASSALPHA
        mode += {EXTRASAMPLE.ASSOCALPHA: "a", EXTRASAMPLE.UNASSALPHA: "A"}.get(EXTRASAMPLE(extra_sample), "")
    # Low CMYK values mean a light image, not a lower bit depth.
    is_full_range = values.dtype.kind != "f" and (page.bitspersample < 8 or mode == "CMYK")
    sample_range = SampleRange(0, 2**page.bitspersample - 1) if is_full_range else None
    return SampleArray(values, mode, sample_range, negative=page.photometric == PHOTOMETRIC.MINISWHITE)
