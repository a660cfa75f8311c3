"""Decoding neither changes nor depends on the host program's settings."""

import logging
import subprocess
import sys
import threading
import warnings
from random import Random

import numpy as np
import pytest
from PIL import Image, ImageFile

from cbirfw.errors import ImageError
from cbirfw.images import ImageDocument
from cbirfw.images.isolation import PRIVATE_PACKAGE, suppress_decoder_logs
from tests.images.helpers import assert_decodes_to, encode_image
from tests.scenes import make_patch_image

IMAGE = make_patch_image(0)
FORMATS = ["JPEG", "PNG", "WEBP", "AVIF", "HEIF", "GIF", "BMP", "PPM", "JPEG2000", "TIFF", "PDF"]
HOST_PROGRAM = """
import logging, sys, threading, warnings
import numpy, pillow_heif
from PIL import Image, ImageFile
Image.init()

def get_settings():
    return repr([
        Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES, Image.ID, Image.SAVE, Image.EXTENSION,
        Image.core.get_block_size(), pillow_heif.options.THUMBNAILS, warnings.showwarning,
        [entry for entry in warnings.filters if "PIL" in repr(entry) or entry[2] in (UserWarning, Warning)],
        [logging.getLogger(name).handlers for name in ("", "tifffile", "imagecodecs")],
    ])

def record_settings():
    while not finished.wait(0.002):
        observed.add(get_settings())

observed, finished = {get_settings()}, threading.Event()
threading.Thread(target=record_settings, daemon=True).start()
import cbirfw
index = cbirfw.Index.build(sys.argv[1])
finished.set()
print(len(index), len(observed | {get_settings()}), logging.getLogger("tifffile").filters)
"""


def test_import_and_indexing_change_no_host_setting(image_directory):
    for name in FORMATS:
        (image_directory / name).with_suffix(".jpg").write_bytes(encode_image(IMAGE, name))
    result = subprocess.run(
        [sys.executable, "-c", HOST_PROGRAM, image_directory], capture_output=True, text=True
    )
    assert (result.stdout, result.stderr) == (f"{len(FORMATS)} 1 []\n", "")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", FORMATS)
def test_decoding_ignores_host_pixel_limit(monkeypatch, name):
    data = encode_image(make_patch_image(0, (1024, 768)), name)
    expected = ImageDocument(data).decode_square(32)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    assert np.array_equal(ImageDocument(data).decode_square(32), expected)
    assert type(ImageDocument(data).decode_preview(64)) is Image.Image


def test_decoding_ignores_host_load_truncated_images(monkeypatch):
    data = encode_image(IMAGE, "PNG")
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    with pytest.raises(ImageError, match="truncated"):
        ImageDocument(data[: len(data) // 2]).decode_square(32)


@pytest.mark.filterwarnings("error")
def test_corrupt_exif_warns_in_host_pillow_only():
    exif = b"Exif\0\0II*\0\x08\0\0\0\xff\x7f" + Random(0).randbytes(60)
    assert_decodes_to(encode_image(IMAGE, "WEBP", exif=exif, lossless=True), IMAGE)
    with pytest.warns(UserWarning):
        Image.Exif().load(exif)


def test_private_plugins_in_use_cannot_warn():
    sys.modules[f"{PRIVATE_PACKAGE}.Image"].init()
    for name in ["Jpeg", "Mpo", "Png", "WebP", "Avif", "Gif", "Bmp", "Ppm", "Jpeg2K", "Tiff"]:
        assert vars(sys.modules[f"{PRIVATE_PACKAGE}.{name}ImagePlugin"]).get("warnings") is not warnings


def test_suppress_decoder_logs_keeps_records_of_other_threads(caplog):
    logger = logging.getLogger("tifffile")
    with suppress_decoder_logs():
        logger.warning("from cbirfw")
        (thread := threading.Thread(target=logger.warning, args=["from the host"])).start()
        thread.join()
    assert caplog.messages == ["from the host"]
