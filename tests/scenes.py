"""Small deterministic test images, and helpers to rank them."""

import numpy as np
from PIL import Image


def make_patch_image(seed, size=(192, 128)):
    """Return an asymmetric image of smooth colour patches, distinct for each `seed`."""
    patches = np.random.default_rng(seed).integers(0, 256, (4, 6, 3), np.uint8)
    return Image.fromarray(patches).resize(size, Image.Resampling.BICUBIC)


def write_patch_images(image_directory, seeds, suffix="png", size=(48, 32)):
    """Write `<seed>.<suffix>` for each seed."""
    image_directory.mkdir(parents=True, exist_ok=True)
    for seed in seeds:
        make_patch_image(seed, size).save(image_directory / f"{seed}.{suffix}")
    return image_directory


def write_dated_images(image_directory):
    """Write three JPEGs with an EXIF date and camera, the first rotated by 90 degrees, and a plain PNG."""
    (image_directory / "trip").mkdir(parents=True)
    photos = {
        "trip/june.jpg": ("2019:06:01 00:00:00", "Canon", "Canon EOS 40D", 6),
        "trip/august.jpg": ("2019:08:31 23:59:59", "Apple", "iPhone 4S", 1),
        "september.jpg": ("2019:09:01 00:00:00", "Canon", "Canon EOS 40D", 1),
    }
    for seed, (name, (taken, *tags)) in enumerate(photos.items(), 1):
        (exif := Image.Exif()).update(dict(zip((0x010F, 0x0110, 0x0112), tags, strict=True)))
        exif.get_ifd(0x8769)[0x9003] = taken
        make_patch_image(seed, (48, 32)).save(image_directory / name, exif=exif)
    make_patch_image(0, (48, 32)).save(image_directory / "plain.png")
    return image_directory


def get_paths(hits):
    return [hit.path for hit in hits]


def rank_all_images(index, seed=0, **options):
    """Return all hits for the query `make_patch_image(seed)`."""
    return index.search(make_patch_image(seed), **options).top(len(index))
