from datetime import datetime

import pytest
from PIL import Image

from cbirfw.images import ImageDocument, ImageMetadata, read_image_metadata
from tests.images.helpers import ImageFile, encode_image
from tests.scenes import make_patch_image


def make_exif(taken="2019:06:21 12:30:05", make="Canon", model="Canon EOS 40D"):
    exif = Image.Exif()
    exif.update({271: make, 272: model, 274: 6, 306: "2024:01:01 00:00:00"})
    exif.get_ifd(0x8769)[36867] = taken
    return exif.tobytes()


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "avif", "heic", "tif"])
def test_read_image_metadata_decodes_no_pixels(tmp_path, monkeypatch, suffix):
    make_patch_image(0).save(file := tmp_path / f"a.{suffix}", exif=make_exif())
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda image: pytest.fail("it was decoded"))
    assert read_image_metadata(file) == ImageMetadata(
        datetime(2019, 6, 21, 12, 30, 5), "Canon EOS 40D", 128, 192
    )


@pytest.mark.parametrize(
    ("tag_value", "expected_date"),
    [("0000:00:00 00:00:00", None), ("    :  :  ", None), ("2019-06-21", datetime(2019, 6, 21))],
)
def test_read_metadata_normalizes_malformed_date_and_camera(tag_value, expected_date):
    metadata = ImageDocument(
        encode_image(
            make_patch_image(0), "JPEG", exif=make_exif(tag_value, "Apple  ", "iPhone \x1b[2J\0junk")
        )
    ).read_metadata()
    assert metadata[:2] == (expected_date, "Apple iPhone")
