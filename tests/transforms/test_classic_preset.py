"""The classic preset's transforms, together, on collections of any size."""

from pathlib import Path

import pytest
from PIL import Image

from cbirfw import Index
from tests.scenes import make_patch_image


def build_index(images: list[Image.Image], directory: Path) -> Index:
    (image_directory := directory / "images").mkdir()
    for image_index, image in enumerate(images):
        image.save(image_directory / f"{image_index}.png")
    return Index.build(image_directory, path=directory / "index", method="classic")


@pytest.mark.parametrize("image_count", [1, 2, 5, 50])
def test_classic_ranks_copy_much_nearer_than_other_images(image_count: int, tmp_path: Path) -> None:
    index = build_index([make_patch_image(seed) for seed in range(image_count)], tmp_path)
    make_patch_image(0).save(tmp_path / "copy.jpg", quality=95)
    copy, *others = index.search(tmp_path / "copy.jpg").top(image_count)
    unrelated_hits = index.search(make_patch_image(image_count)).top(1)
    assert str(copy.path) == "0.png"
    assert all(hit.distance > 2 * copy.distance for hit in [*others, *unrelated_hits])


def test_classic_ranks_uniform_image_first_for_itself(tmp_path: Path) -> None:
    images = [Image.new("RGB", (80, 60), colour) for colour in ("black", "white", "gray", "red", "blue")]
    index = build_index(images, tmp_path)
    for image_index, image in enumerate(images):
        for box in (None, (0.4, 0.4, 0.6, 0.6)):
            first, second = index.search(image, box=box).top(2)
            assert str(first.path) == f"{image_index}.png" and first.distance < second.distance


def test_classic_finds_source_and_box_of_crop(tmp_path: Path) -> None:
    index = build_index([make_patch_image(seed) for seed in range(20)], tmp_path)
    (hit,) = index.search(make_patch_image(7).crop((98, 60, 190, 126)), match="any").top(1)
    assert str(hit.path) == "7.png"
    assert hit.box == pytest.approx((0.5, 0.5, 1, 1))
