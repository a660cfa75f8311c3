"""How often a long image is found by one screenful, and how often it appears in unrelated searches.

    python -m tests.benchmarks.long_images PHOTO_DIRECTORY OTHER_PHOTO_DIRECTORY WORK_DIRECTORY

Long images are composed from the first directory's photos. The collection also holds 400 photos of the second
directory, and single screens in the styles of the long images.
"""

import shutil
import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from cbirfw import Index
from tests.pages import load_font, make_random_text

# The style, the long image's size and a screenful's size
KINDS = {
    "feed": ("feed", (720, 14000), (720, 1280)),
    "chat": ("chat", (720, 14000), (720, 1560)),
    "desktop": ("feed", (1440, 10000), (1440, 900)),
    "strip": ("strip", (9000, 500), (750, 500)),
}
IMAGES_PER_KIND, QUERIES_PER_IMAGE, SCREENS_PER_KIND = 5, 8, 15


def compose_image(style, size, photos, rng):
    image = Image.new("RGB", size, "white")
    draw, offset, (width, height) = ImageDraw.Draw(image), 0, size
    while offset < max(size):
        if style == "chat":
            line_count, left = rng.integers(1, 6), rng.choice([20, 200])
            box = left, offset, left + 500, offset + 36 * line_count + 20
            draw.rounded_rectangle(box, 16, "#dcf8c6" if left > 20 else "#e8e8e8")
        else:
            photo = Image.open(photos[rng.integers(len(photos))])
            if style == "strip":
                image.paste(
                    photo := photo.resize((photo.width * height // photo.height, height)), (offset, 0)
                )
                offset += photo.width
                continue
            image.paste(
                photo := photo.resize((680, photo.height * 680 // photo.width)), (width // 2 - 340, offset)
            )
            line_count, left, offset = rng.integers(2, 9), width // 2 - 340, offset + photo.height
        for line in range(line_count):
            draw.text(
                (left + 12, offset + 10 + 36 * line), make_random_text(rng, 9)[:34], "black", load_font(26)
            )
        offset += 36 * line_count + 40
    return image


def main(photo_directory, other_directory, work_directory):
    rng, collection = np.random.default_rng(0), work_directory / "images"
    photos, others = (sorted(directory.rglob("*.jp*g")) for directory in (photo_directory, other_directory))
    collection.mkdir(parents=True, exist_ok=True)
    for number, index in enumerate(rng.permutation(len(others))[:400]):
        shutil.copyfile(others[index], collection / f"photo-{number}.jpg")
    queries = []
    for kind, (style, size, screen_size) in KINDS.items():
        for number in range(SCREENS_PER_KIND):
            compose_image(style, screen_size, photos, rng).save(collection / f"screen-{kind}-{number}.jpg")
        for number in range(IMAGES_PER_KIND):
            (image := compose_image(style, size, photos, rng)).save(
                collection / (path := f"long-{kind}-{number}.jpg")
            )
            for _ in range(QUERIES_PER_IMAGE):
                corner = rng.integers(np.subtract(size, screen_size) + 1)
                queries.append((kind, path, image.crop(np.append(corner, corner + screen_size).tolist())))
    index, ranks = Index.build(collection, work_directory / "index"), {kind: [] for kind in KINDS}
    for kind, path, query in queries:
        ranks[kind].append([hit.path for hit in index.search(query).top(len(index))].index(path) + 1)
    for kind, values in ranks.items():
        print(
            f"{kind}: first {np.mean(np.equal(values, 1)):.2f}, top 5 {np.mean(np.less_equal(values, 5)):.2f}"
        )
    hits = [hit for number in range(100) for hit in index.search(f"photo-{number}.jpg").top(20)]
    print(f"long images among a photo's top 20: {np.mean([hit.path.startswith('long') for hit in hits]):.3f}")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
