"""Assertions that compare decoded files with a reference image, and writers of test files."""

import struct
import sys
import zlib
from io import BytesIO

import numpy as np
import pillow_heif
import tifffile
from PIL import Image

from cbirfw import Index
from cbirfw.images import ImageDocument
from cbirfw.images.isolation import PRIVATE_PACKAGE
from tests.scenes import get_paths, write_patch_images

pillow_heif.register_heif_opener()  # for writing test files
ImageFile = sys.modules[f"{PRIVATE_PACKAGE}.ImageFile"]  # the copy that cbirfw decodes with


def compute_mean_error(a, b):
    assert a.size == b.size
    return np.abs(np.asarray(a.convert("RGB"), float) - np.asarray(b.convert("RGB"))).mean()


def assert_directory_matches(image_directory, reference, tolerance=3):
    """Assert that every file decodes to `reference`, and ranks far ahead of unrelated images."""
    names = {file.name for file in image_directory.iterdir()}
    reference.save(image_directory / "reference.png")
    index = Index.build(write_patch_images(image_directory, range(1, 9), size=(192, 128)))
    assert not index.skipped
    for method, box in ("classic", None), ("hsiao", None), ("hsiao", (0.5, 0, 1, 0.5)):
        *matches, nearest_other = index.search("reference.png", box=box, method=method).top(len(names) + 2)
        assert set(get_paths(matches)) == {*names, "reference.png"}
        assert matches[-1].distance < nearest_other.distance / (3 if method == "classic" else 30)
        assert {hit.box for hit in matches} == {box or (0, 0, 1, 1)}
    for name in names:
        assert (
            compute_mean_error(ImageDocument(index.thumbnail(name)).decode_preview(999), reference)
            < tolerance + 1
        ), name
        assert compute_mean_error(index.preview(name), reference) < tolerance, name


def assert_decodes_to(data, reference, tolerance=2):
    """Assert a mean absolute error under `tolerance`, at several sizes requested in mixed order."""
    document, reference_document = ImageDocument(data), ImageDocument(encode_image(reference, "PNG"))
    for side in (16, 224, 64, 16):
        assert (
            np.abs(document.decode_square(side) - reference_document.decode_square(side).astype(float)).mean()
            < tolerance
        )
    assert (
        compute_mean_error(document.decode_preview(999), reference_document.decode_preview(999)) < tolerance
    )


def encode_image(image, image_format, **options):
    image.save(file := BytesIO(), image_format, **options)
    return file.getvalue()


def encode_tiff(values, **options):
    tifffile.imwrite(file := BytesIO(), values, **options)
    return file.getvalue()


def make_png_chunk(chunk_type, data):
    return struct.pack(">I", len(data)) + chunk_type + data + struct.pack(">I", zlib.crc32(chunk_type + data))


def encode_dng(sensor, preview=None, orientation=1, taken="2019:06:21 12:00:00", **preview_options):
    """Return a DNG file with the image `sensor` as its Bayer data, and `preview` as its first IFD."""
    linear = (np.asarray(sensor) / 255) ** 2.2 * 4095
    mosaic = linear[..., 1].astype(np.uint16)
    mosaic[::2, ::2], mosaic[1::2, 1::2] = linear[::2, ::2, 0], linear[1::2, 1::2, 2]
    from_xyz = [32406, -15372, -4986, -9689, 18758, 415, 557, -2040, 10570]
    camera_tags = [
        (271, "s", 0, "Acme"),
        (272, "s", 0, "Snap 1"),
        (274, "H", 1, orientation),
        (36867, "s", 0, taken),
        (50706, "B", 4, (1, 4, 0, 0)),
        (50721, "2i", 9, [part for value in from_xyz for part in (value, 10000)]),
        (50728, "2I", 3, [1] * 6),
    ]
    bayer_tags = [(33421, "H", 2, (2, 2)), (33422, "B", 4, (0, 1, 1, 2)), (50717, "H", 1, 4095)]
    with tifffile.TiffWriter(file := BytesIO()) as writer:
        if isinstance(preview, Image.Image):
            preview = np.asarray(preview)
            writer.write(
                preview, **preview_options, subfiletype=1, subifds=1, extratags=camera_tags, metadata=None
            )
        elif preview:  # a JPEG file
            width, height = Image.open(BytesIO(preview)).size
            options = {
                "shape": (height, width, 3),
                "dtype": "u1",
                "compression": "jpeg",
                "rowsperstrip": height,
            }
            writer.write(
                iter([preview]), **options, subfiletype=1, subifds=1, extratags=camera_tags, metadata=None
            )
        writer.write(
            mosaic, photometric="cfa", extratags=bayer_tags + camera_tags * (preview is None), metadata=None
        )
    return file.getvalue()
