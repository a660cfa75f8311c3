"""How often a mark stays on its file name after the file is edited, or replaced by a different picture.

python tests/benchmarks/edited_marks.py DIRECTORY [--method M] [--count N] [--unsaved]

Each trial marks copies of N images of DIRECTORY, changes the files and updates the index.
"""

import argparse
import logging
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image, ImageEnhance

from cbirfw import Hit, Index

Change = Callable[[Image.Image, Image.Image], Image.Image]
"""Returns a file's new picture, given its old one and its nearest neighbour that is not in the index."""


def crop_image(image: Image.Image, fraction: float) -> Image.Image:
    return image.crop((round(fraction * image.width), 0, *image.size))


CHANGES: dict[str, tuple[Change, int] | None] = {
    "keyword added": None,
    "saved at quality 75": (lambda image, _: image, 75),
    "halved": (lambda image, _: image.reduce(2), 85),
    "15 % brighter": (lambda image, _: ImageEnhance.Brightness(image).enhance(1.15), 85),
    "3 % cropped": (lambda image, _: crop_image(image, 0.03), 92),
    "replaced by a frame shifted by 3 %": (lambda image, _: crop_image(image, 0.03).resize(image.size), 92),
    "replaced by its nearest neighbour": (lambda _, neighbour: neighbour, 92),
}


def choose_pairs(source: Index, count: int) -> list[tuple[Hit, Hit]]:
    """Return `count` random images, each with its nearest neighbour among the rest."""
    rows = np.random.default_rng(0).permutation(len(source))[:count]
    pairs = []
    for row, neighbours in zip(rows, source.rank(rows, k=len(source)).rows, strict=True):
        neighbour = next(other for other in neighbours if source.keys[other] not in source.keys[rows])
        pairs.append(tuple(source.get_hits([row, neighbour])))
    return pairs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--method", default="classic")
    parser.add_argument("--count", type=int, default=50)
    parser.add_argument("--unsaved", action="store_true", help="change the files before the state is read")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    source = Index.build(arguments.directory)
    pairs = [[source.preview(hit) for hit in pair] for pair in choose_pairs(source, arguments.count)]
    print(f"marks kept, of {len(pairs)}: without a prune, with a prune")
    for name, change in CHANGES.items():
        with tempfile.TemporaryDirectory() as temporary:
            (images := Path(temporary, "images")).mkdir()
            for number, (image, _) in enumerate(pairs):
                image.save(images / f"{number}.jpg", quality=95)
            index = Index.build(images, Path(temporary, "index"), arguments.method)
            search = index.search(pairs[0][1])
            search.mark(index.paths)
            state = None if arguments.unsaved else search.state
            for number, pair in enumerate(pairs):
                if change:
                    change[0](*pair).save(images / f"{number}.jpg", quality=change[1])
                else:
                    pair[0].save(images / f"{number}.jpg", quality=95, comment="keyword")
            state = state or search.state
            kept_counts = [
                len(pairs) - len(Index.build(images, index.path, prune=prune).resume(state).missing)
                for prune in (False, True)
            ]
            print(f"{name:<44}", *kept_counts)


if __name__ == "__main__":
    main()
