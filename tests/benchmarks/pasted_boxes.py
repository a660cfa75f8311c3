"""Precision at 5 for a photo that is pasted over 9 % of a photo of another class, and then selected.

python tests/benchmarks/pasted_boxes.py DIRECTORY [--method M] [--queries N] [--index PATH]
"""

import argparse
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from cbirfw import Index

BACKGROUND_SIZE, PASTED_SIZE = (800, 600), (240, 180)
RESULT_COUNT = 5


def get_class(path):
    return Path(path).parent


def create_queries(photo, background, rng):
    """Return the arguments of `Index.search` for each way to select `photo` on `background`."""
    left, top = rng.integers(np.subtract(BACKGROUND_SIZE, PASTED_SIZE)).tolist()
    right, bottom = left + PASTED_SIZE[0], top + PASTED_SIZE[1]
    box = tuple(np.divide((left, top, right, bottom), BACKGROUND_SIZE * 2))
    composite, mask = background.copy(), Image.new("L", BACKGROUND_SIZE)
    composite.paste(photo, (left, top))
    ImageDraw.Draw(mask).polygon([(left, bottom), (right, bottom), ((left + right) // 2, top)], fill=255)
    return {
        "crop alone": {"image": photo},
        "box": {"image": composite, "box": box},
        "triangular mask": {"image": Image.composite(composite, background, mask), "mask": mask},
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="one subdirectory of photos per class")
    parser.add_argument("--method", default="deep")
    parser.add_argument("--queries", type=int, default=100)
    parser.add_argument("--index", type=Path, help="an index to reuse; the default is a temporary one")
    arguments = parser.parse_args()
    rng, precisions = np.random.default_rng(0), defaultdict(list)
    with tempfile.TemporaryDirectory() as temporary_directory:
        index_path = arguments.index or Path(temporary_directory, "index")
        index = Index.build(arguments.directory, path=index_path, method=arguments.method)
        paths = list(index.paths)
        for source in rng.choice(paths, arguments.queries, replace=False):
            other = rng.choice([path for path in paths if get_class(path) != get_class(source)])
            photo, background = (
                Image.open(arguments.directory / path).convert("RGB").resize(size)
                for path, size in ((source, PASTED_SIZE), (other, BACKGROUND_SIZE))
            )
            for name, query in create_queries(photo, background, rng).items():
                hits = index.search(**query).top(RESULT_COUNT + 2)
                results = [hit.path for hit in hits if hit.path not in (source, other)][:RESULT_COUNT]
                precisions[name] += [get_class(path) == get_class(source) for path in results]
    for name, values in precisions.items():
        print(f"{name}: {np.mean(values):.3f}")


if __name__ == "__main__":
    main()
