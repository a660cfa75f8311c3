"""Write a million small JPEGs, each a random crop of a photo.

python tests/benchmarks/make_crops.py CROPS PHOTOS...

The collections nest: CROPS holds CROPS/100000, which holds 10000, which holds 1000.
"""

import argparse
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path

import numpy as np
from PIL import Image
from timing import list_jpegs

SIZES, BATCH_SIZE, CROP_SIZE = (100_000, 10_000, 1000), 1000, (96, 64)


def list_collections(crops):
    """Return each collection's directory, smallest first."""
    return [crops.joinpath(*map(str, SIZES[:depth])) for depth in range(len(SIZES), -1, -1)]


def sample_boxes(rng, count, sides=(0.3, 0.9)):
    size = rng.uniform(*sides, (count, 2))
    start = rng.uniform(0, 1 - size)
    return np.hstack([start, start + size])


@cache
def load_photos(directories):
    images = [Image.open(path).convert("RGB") for path in list_jpegs(*directories)]
    return [image.reduce(max(1, max(image.size) // 192)) for image in images]


def write_batch(crops, directories, first_number):
    rng, sources = np.random.default_rng(first_number), load_photos(directories)
    directory = crops.joinpath(
        *(str(size) for size in SIZES if first_number < size), f"batch{first_number // BATCH_SIZE}"
    )
    directory.mkdir(parents=True, exist_ok=True)
    for number, box in enumerate(sample_boxes(rng, BATCH_SIZE), first_number):
        photo = sources[rng.integers(len(sources))]
        photo.resize(CROP_SIZE, Image.Resampling.BILINEAR, tuple(box * (photo.size * 2))).save(
            directory / f"{number}.jpg"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("crops", type=Path)
    parser.add_argument("photos", type=Path, nargs="+")
    parser.add_argument("--images", type=int, default=1_000_000)
    args = parser.parse_args()
    with ProcessPoolExecutor() as pool:
        list(
            pool.map(partial(write_batch, args.crops, tuple(args.photos)), range(0, args.images, BATCH_SIZE))
        )
