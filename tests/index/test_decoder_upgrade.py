"""After a decoder change, features are extracted again only for the files that decode differently."""

import numpy as np
import pytest
from PIL import Image, ImageDraw

from cbirfw import Index
from cbirfw.errors import ImageError
from cbirfw.images import resampling
from cbirfw.images.readers.pillow import WebpReader
from cbirfw.index.update import repair
from tests.images.helpers import encode_tiff
from tests.scenes import make_patch_image, rank_all_images, write_patch_images


@pytest.fixture
def old_index(image_directory, monkeypatch):
    """An index built by decoders that rendered a white drawing as blank and could not decode WebP."""

    def raise_decode_error(*arguments):
        raise ImageError("cannot be decoded")

    for seed, suffix in enumerate(["jpg", "png", "tif", "gif", "webp"]):
        write_patch_images(image_directory, [seed], suffix)
    (image_directory / "deep.tif").write_bytes(
        encode_tiff(np.asarray(make_patch_image(9).convert("L")) * np.uint16(256))
    )
    for colour in ("white", "black"):
        ImageDraw.Draw(drawing := Image.new("RGBA", (60, 40))).ellipse((5, 5, 40, 35), colour)
        drawing.save(image_directory / f"{colour}.png")
    with monkeypatch.context() as patch:
        patch.setattr(repair, "READERS_VERSION", 1)
        patch.setattr(resampling, "choose_background", lambda rows: "white")
        patch.setattr(WebpReader, "decode", raise_decode_error)
        index = Index.build(image_directory, method="hsiao")
        index.thumbnail("white.png")
    return index


def assert_equals_fresh_index(index, tmp_path):
    fresh = Index.build(index.folder, tmp_path / "fresh", method="hsiao")
    assert rank_all_images(index) == rank_all_images(fresh)
    assert index.thumbnail("white.png") == fresh.thumbnail("white.png")


def test_decoder_upgrade_reextracts_only_changed_and_skipped_files(old_index, image_directory, tmp_path):
    index = Index.build(image_directory)
    assert (index.report.extracted_count, index.report.added, index.skipped) == (2, 1, [])
    assert_equals_fresh_index(index, tmp_path)
    stages = []
    index = Index.build(image_directory, progress=lambda stage, *counts: stages.append(stage))
    assert not index.report.extracted_count
    assert set(stages) == {"Finding files"}


def test_interrupted_decoder_upgrade_leaves_no_stale_features(old_index, image_directory, tmp_path):
    stages = []

    def interrupt_reextraction(stage, done, total):
        stages.append(stage)
        if stage == "Reading images" and "Checking for decoder changes" in stages:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        Index.build(image_directory, progress=interrupt_reextraction)
    assert rank_all_images(Index.open(image_directory)) == rank_all_images(old_index)
    assert_equals_fresh_index(Index.build(image_directory), tmp_path)
