"""Decoding without reading or changing the host program's settings.

Pillow keeps its pixel limit, its registry of openers and `LOAD_TRUNCATED_IMAGES` in module globals, and
`warnings.catch_warnings` affects all threads. Files are therefore opened by a second import of Pillow's
Python modules under a private package name. It has its own globals, and shares the C extension with `PIL`.
"""

import importlib
import importlib.util
import logging
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType, SimpleNamespace
from typing import TYPE_CHECKING

import PIL.Image

from cbirfw.images.limits import MAX_PIXELS

PRIVATE_PACKAGE = "_cbirfw_pillow"
_MODULES_THAT_WARN = ("Image", "JpegImagePlugin", "PngImagePlugin", "TiffImagePlugin")
_DECODER_LOGGERS = [logging.getLogger(name) for name in ("tifffile", "imagecodecs")]
_filters_lock = threading.Lock()


def _import_private_pillow() -> ModuleType:
    """Return the private counterpart of `PIL.Image`, with cbirfw's pixel limit and without warnings."""
    spec = importlib.util.spec_from_file_location(PRIVATE_PACKAGE, PIL.__file__)
    assert spec and spec.loader
    sys.modules[PRIVATE_PACKAGE] = package = importlib.util.module_from_spec(spec)
    sys.modules[f"{PRIVATE_PACKAGE}._imaging"] = sys.modules["PIL._imaging"]
    spec.loader.exec_module(package)
    for name in _MODULES_THAT_WARN:
        module = importlib.import_module(f"{PRIVATE_PACKAGE}.{name}")
        vars(module)["warnings"] = SimpleNamespace(warn=lambda *args, **kwargs: None)
    package.Image.MAX_IMAGE_PIXELS = MAX_PIXELS
    return sys.modules[f"{PRIVATE_PACKAGE}.Image"]


if TYPE_CHECKING:
    from PIL import Image as PrivateImage
    from PIL import UnidentifiedImageError
else:
    PrivateImage = _import_private_pillow()
    UnidentifiedImageError = PrivateImage.UnidentifiedImageError

__all__ = [
    "PRIVATE_PACKAGE",
    "PrivateImage",
    "UnidentifiedImageError",
    "suppress_decoder_logs",
    "to_public_image",
]


def to_public_image(image: PIL.Image.Image) -> PIL.Image.Image:
    """Wrap the pixel buffer of an image without a palette in a `PIL.Image.Image`. Nothing is copied."""
    return image if isinstance(image, PIL.Image.Image) else PIL.Image.Image()._new(image.im)


@contextmanager
def suppress_decoder_logs() -> Iterator[None]:
    """Drop the records that tifffile and imagecodecs log in this thread. They name no file."""
    thread_id = threading.get_ident()

    def is_from_other_thread(record: logging.LogRecord) -> bool:
        return threading.get_ident() != thread_id

    # `filters` is replaced, not mutated, because another thread may be iterating over it.
    try:
        with _filters_lock:
            for logger in _DECODER_LOGGERS:
                logger.filters = [*logger.filters, is_from_other_thread]
        yield
    finally:
        with _filters_lock:
            for logger in _DECODER_LOGGERS:
                logger.filters = [other for other in logger.filters if other is not is_from_other_thread]
