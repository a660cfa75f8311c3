"""PDF by PDFium and SVG by resvg, both in a subprocess. Neither runs a script or follows a link."""

import math
from io import BytesIO
from typing import BinaryIO

from cbirfw.errors import ImageError
from cbirfw.images.isolation import PrivateImage
from cbirfw.images.limits import MAX_PAGES
from cbirfw.images.readers.base import ImageReader
from cbirfw.images.readers.png import PngReader
from cbirfw.images.renderer import RemoteDocument
from cbirfw.images.resampling import DecodedImage, Size

_DPI = 150
_MIN_LONG_SIDE, _MAX_LONG_SIDE = 1000, 4000  # in pixels


class PdfReader(ImageReader):
    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file)
        self._document = RemoteDocument(file)
        self._sizes_in_points = self._document.call("get_pdf_page_sizes", MAX_PAGES + 1)
        self.page_count = len(self._sizes_in_points)

    def has_extra_content(self) -> bool:
        return True  # text and vector graphics

    def get_stored_size(self, page: int) -> Size:
        if not (points := self._sizes_in_points[page]):
            raise ImageError("cannot be decoded: the page is damaged")
        long_side = min(max(max(points) * _DPI / 72, _MIN_LONG_SIDE), _MAX_LONG_SIDE)
        width, height = (math.ceil(side / max(points) * long_side) for side in points)
        return width, height

    def estimate_memory(self, page: int, factor: int) -> int:
        return 7 * math.prod(self.get_stored_size(page))

    def decode(self, page: int, factor: int) -> DecodedImage:
        # At under half size, PDFium draws thin lines too thick.
        long_side = max(self.get_stored_size(page)) / min(factor, 2)
        size, data = self._document.call("render_pdf_page", page, long_side, max(1, factor // 2))
        return DecodedImage(PrivateImage.frombytes("RGB", size, data), extent=size)


class SvgReader(PngReader):
    """The size of an SVG can depend on its content, so it is rendered once, when it is opened."""

    def __init__(self, file: BinaryIO) -> None:
        super().__init__(BytesIO(RemoteDocument(file).call("render_svg", _MIN_LONG_SIDE)))

    def has_extra_content(self) -> bool:
        return True
