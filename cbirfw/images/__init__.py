"""Decoding of image files, in-memory images and arrays to upright 8-bit sRGB."""

from cbirfw.images.files import (
    MAX_PREVIEW_SIDE,
    ImageDocument,
    ImageMetadata,
    ImagePage,
    encode_jpeg,
    encode_ppm,
    has_decoding_changed,
    has_image_signature,
    open_image_stream,
    read_image_bytes,
    read_image_metadata,
    read_raw_date,
    resize_to_square,
    transcode_ppm_to_png,
    transcode_to_ppm,
)
from cbirfw.images.limits import MAX_FILE_BYTES, MAX_PAGES, MAX_PIXELS
from cbirfw.images.readers import VERSION as READERS_VERSION

__all__ = [
    "MAX_FILE_BYTES",
    "MAX_PAGES",
    "MAX_PIXELS",
    "MAX_PREVIEW_SIDE",
    "READERS_VERSION",
    "ImageDocument",
    "ImageMetadata",
    "ImagePage",
    "encode_jpeg",
    "encode_ppm",
    "has_decoding_changed",
    "has_image_signature",
    "open_image_stream",
    "read_image_bytes",
    "read_image_metadata",
    "read_raw_date",
    "resize_to_square",
    "transcode_ppm_to_png",
    "transcode_to_ppm",
]
