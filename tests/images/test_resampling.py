"""Images of extreme sizes and page counts."""

import struct
from io import BytesIO

import numpy as np
import pytest
from PIL import Image

from cbirfw import Index
from cbirfw.images import MAX_FILE_BYTES, ImageDocument
from tests.images.helpers import ImageFile
from tests.scenes import get_paths, make_patch_image, write_patch_images


def test_every_tiff_page_is_searchable(image_directory):
    pages = [make_patch_image(seed, size) for seed, size in [(10, (90, 60)), (11, (40, 70)), (12, (64, 64))]]
    pages[0].save(
        write_patch_images(image_directory, range(4)) / "scan.tif", save_all=True, append_images=pages[1:]
    )
    index = Index.build(image_directory)
    assert (len(index), index.report.indexed) == (7, 5)
    for page_number, page in enumerate(pages, 1):
        (hit,) = index.search(page).top(1)
        assert (hit.path, hit.page, index.preview(hit).size) == ("scan.tif", page_number, page.size)
        assert index.search(hit).top(1)[0].page == page_number


@pytest.mark.parametrize("method", ["classic", "hsiao", "tian", "grid(32) | moments | ssd"])
def test_tiny_uniform_and_long_images_are_searchable(image_directory, method):
    for seed, size in enumerate([(1, 1), (10, 1), (2, 2), (1, 3000), (20000, 300)]):
        make_patch_image(seed, size).save(image_directory / f"{seed}.jpg")
    Image.new("RGB", (50, 50)).save(image_directory / "black.png")
    index = Index.build(image_directory, method=method)
    assert len(index) == 6 and np.isfinite(index.features().values).all()
    for path in index.paths:
        assert get_paths(index.search(path).top(1)) == [path]
        assert np.isfinite(
            [hit.distance for hit in index.search(path, box=(0.5, 0.5, 0.501, 0.6)).top()]
        ).all()
        assert min(Image.open(BytesIO(index.thumbnail(path))).size) >= 1


@pytest.mark.filterwarnings("error")
def test_200_megapixel_jpeg_is_indexed_without_warning(image_directory):
    make_patch_image(0).convert("L").resize((16320, 12240), Image.Resampling.NEAREST).save(
        write_patch_images(image_directory, [1]) / "big.jpg"
    )
    assert get_paths(Index.build(image_directory, method="hsiao").search(make_patch_image(0)).top(1)) == [
        "big.jpg"
    ]


@pytest.mark.parametrize("side", [23000, 65000])
def test_image_over_pixel_limit_is_not_decoded(image_directory, monkeypatch, recwarn, side):
    make_patch_image(0).save(file := BytesIO(), "JPEG")
    size = file.getvalue().index(b"\xff\xc0") + 5
    file.getbuffer()[size : size + 4] = struct.pack(">HH", side, side)
    (image_directory / "huge.jpg").write_bytes(file.getvalue())
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda image: pytest.fail("it was decoded"))
    assert Index.build(image_directory).skipped == [("huge.jpg", "larger than the limit of 500 megapixels")]


def test_file_over_size_limit_is_skipped(image_directory):
    with open(write_patch_images(image_directory, [0]) / "huge.tif", "wb") as sparse:
        sparse.truncate(MAX_FILE_BYTES + 1)
    assert "limit of 4 GiB" in dict(Index.build(image_directory).skipped)["huge.tif"]


def test_jpeg_decodes_at_reduced_size(monkeypatch):
    make_patch_image(0, (2048, 1024)).save(file := BytesIO(), "JPEG")
    decoded, load = [], ImageFile.ImageFile.load
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda image: decoded.append(image.size) or load(image))
    document = ImageDocument(file.getvalue())
    assert [document.decode_square(side).shape for side in (64, 400)] == [(64, 64, 3), (400, 400, 3)]
    assert list(dict.fromkeys(decoded)) == [(256, 128), (1024, 512)]


def test_real_files_of_every_format_are_indexed(real_data):
    index = Index.build(real_data / "formats")
    assert not [file for file in index.skipped if not file.is_unsupported]
    assert np.isfinite(index.features().values).all()
