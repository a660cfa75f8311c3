"""How many copies `Index.duplicates` finds among real photos, and how many false positives it has.

python -m tests.benchmarks.duplicates DIRECTORY WORK [--each 10]

Each edit in tests/copies.py is applied to `--each` photos. Each kind of hard negative is made as often.
"""

import argparse
import time
from collections import Counter
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from cbirfw import Index
from tests import copies
from tests.benchmarks.timing import list_jpegs


def generate_hard_negatives(photos, rng):
    """Yield (name, images), where the images look related but none is a copy of another."""
    fitted = [ImageOps.fit(next(photos), (480, 320)) for _ in range(4)]
    yield "watermark", [copies.add_watermark(fitted[0], rng)]
    yield "frame", [copies.add_ornate_frame(fitted[1], rng)]
    yield "caption", [copies.add_caption(fitted[2], np.random.default_rng(0), "THE SAME WORDS")]
    yield "app", [copies.make_screenshot(fitted[3], np.random.default_rng(0))]
    yield "collage", [*(tiles := [next(photos), next(photos)]), copies.make_collage(*tiles)]
    scene = next(photos)
    yield "webcam", [scene, *(copies.add_occluder(scene, next(photos), rng) for _ in "ab")]
    wide = next(photos)
    yield (
        "chain",
        [wide.crop((wide.width * n // 8, 0, wide.width * (n + 4) // 8, wide.height)) for n in range(5)],
    )


def write_collection(files, directory, copy_count):
    """Write files named `<edit>-<group number>[-original].jpg`."""
    rng = np.random.default_rng(0)
    photos = (Image.open(files[i]).convert("RGB") for i in rng.permutation(len(files)))
    directory.mkdir(parents=True)
    for number in range(copy_count):
        for name, edit in copies.COPY_EDITS.items():
            (photo := next(photos)).save(directory / f"{name}-{number}-original.jpg", quality=92)
            edit(photo, rng).save(directory / f"{name}-{number}.jpg", quality=85)
        for name, images in generate_hard_negatives(photos, rng):
            for i, image in enumerate(images):
                image.save(directory / f"{name}-{number}.{i}.jpg", quality=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--each", type=int, default=10)
    options = parser.parse_args()
    if not (directory := options.work / "images").exists():
        write_collection(list_jpegs(options.directory), directory, options.each)
    index = Index.build(directory, options.work / "index", "detail")
    (index.path / "duplicates.sqlite").unlink(missing_ok=True)
    start, groups = time.process_time(), index.duplicates()
    print(
        f"{(time.process_time() - start) / len(index) * 1000:.0f} ms of CPU for each of {len(index)} images"
    )
    found_counts, original_first_count = Counter(), 0
    for group in groups:
        if len({copy.path.removesuffix(".jpg").removesuffix("-original") for copy in group}) > 1:
            print("wrong:", *(f"{copy.path} {copy.differences}" for copy in group))
        else:
            found_counts[group[0].path.partition("-")[0]] += 1
            original_first_count += "original" in group[0].path
    expected_count = options.each * len(copies.COPY_EDITS)
    print(f"found {found_counts.total()} of {expected_count} copies; original first: {original_first_count}")
    print(
        "missed:",
        {
            name: options.each - found_counts[name]
            for name in copies.COPY_EDITS
            if found_counts[name] < options.each
        },
    )


if __name__ == "__main__":
    main()
