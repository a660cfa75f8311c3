"""How many plain copies are redundant, and how many edited copies or originals wrongly are.

python -m tests.benchmarks.redundancy DIRECTORY WORK [--each 20]

Each kind of derived file is made from `--each` of the directory's JPEG photos, and `Index.duplicates` runs on
all of them. In the kinds that start with "sibling", both files are encoded from the same decoded pixels.
"""

import argparse
import shutil
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
from PIL import Image, ImageFilter, ImageOps

from cbirfw import Index
from tests.benchmarks.timing import list_jpegs
from tests.copies import SMALL_EDITS


def downscale(image, rng):
    return ImageOps.scale(image, rng.uniform(0.4, 0.9), int(rng.integers(1, 6)))


def enlarge(image, rng):
    return ImageOps.scale(image, rng.uniform(1.3, 2), Image.Resampling.LANCZOS)


def sharpen(image, rng):
    return image.filter(ImageFilter.UnsharpMask(1, 30, 0))


# Each kind's operations, suffix and JPEG or WebP quality range.
KINDS = {
    "plain resaved": ([], "jpg", (30, 70)),
    "plain downscaled": ([downscale], "jpg", (60, 95)),
    "plain downscaled png": ([downscale], "png", (0, 1)),
    "plain webp": ([], "webp", (50, 90)),
    "sibling resaved": ([], "jpg", (40, 80)),
    "sibling downscaled": ([downscale], "jpg", (60, 90)),
    "sibling enlarged": ([enlarge], "jpg", (80, 95)),
    "derived enlarged": ([enlarge], "jpg", (80, 95)),
    "derived quality 98": ([], "jpg", (98, 99)),
    "derived sharpened": ([sharpen], "jpg", (90, 98)),
    "derived gif": ([], "gif", (0, 1)),
    **{f"edit {name}": ([edit], "jpg", (60, 95)) for name, edit in SMALL_EDITS.items()},
    **{f"edit {name} downscaled": ([edit, downscale], "jpg", (60, 95)) for name, edit in SMALL_EDITS.items()},
}


def write_pairs(files, directory, pair_count):
    rng = np.random.default_rng(0)
    photos = iter(rng.permutation(files))
    for kind, (operations, suffix, qualities) in KINDS.items():
        (directory / kind).mkdir(parents=True)
        for number in range(pair_count):
            original = shutil.copyfile(next(photos), directory / kind / f"{number}-original.jpg")
            image = Image.open(original).convert("RGB")
            if kind.startswith("sibling"):
                (image := ImageOps.scale(image, 0.9)).save(original, quality=92)
            for operation in operations:
                image = operation(image, rng)
            image.save(directory / kind / f"{number}-copy.{suffix}", quality=int(rng.integers(*qualities)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--each", type=int, default=20)
    options = parser.parse_args()
    if not (directory := options.work / "images").exists():
        write_pairs(list_jpegs(options.directory), directory, options.each)
    index = Index.build(directory, options.work / "index", "detail")
    (index.path / "duplicates.sqlite").unlink(missing_ok=True)
    counts = defaultdict(Counter)
    for group in index.duplicates():
        counts[group[0].path.partition("/")[0]].update(grouped=1, original_first="original" in group[0].path)
        for copy in group:
            role = "original" if "original" in copy.path else "copy"
            counts[copy.path.partition("/")[0]][f"{role}_redundant"] += copy.is_redundant
    columns = "grouped", "original_first", "copy_redundant", "original_redundant"
    print(f"{f'of {options.each}':28}", *columns)
    for kind in KINDS:
        print(f"{kind:28}", *(f"{counts[kind][column]:{len(column)}}" for column in columns))


if __name__ == "__main__":
    main()
