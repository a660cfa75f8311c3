"""How often a crop, saved as a JPEG of its own, ranks its source first.

python tests/benchmarks/crops.py DIRECTORY [--method M]
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from make_crops import sample_boxes
from PIL import Image
from timing import list_jpegs

from cbirfw import Index

SIDE_FRACTIONS = (0.35, 0.7)  # the range of a crop's size, as fractions of its source's width and height


def crop_randomly(source: Path, rng: np.random.Generator) -> Image.Image:
    with Image.open(source) as image:
        x0, y0, x1, y1 = sample_boxes(rng, 1, SIDE_FRACTIONS)[0] * (image.size * 2)
        return image.convert("RGB").crop((x0, y0, x1, y1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="a directory of JPEGs")
    parser.add_argument("--method", default="classic")
    arguments = parser.parse_args()
    sources = list_jpegs(arguments.directory)
    rng, correct_count = np.random.default_rng(0), 0
    with tempfile.TemporaryDirectory() as temporary_directory:
        index = Index.build(
            arguments.directory, path=Path(temporary_directory, "index"), method=arguments.method
        )
        for number, source in enumerate(sources):
            crop_randomly(source, rng).save(crop := Path(temporary_directory, f"{number}.jpg"))
            (top_hit,) = index.search(crop, match="any").top(1)
            correct_count += arguments.directory / top_hit.path == source
    accuracy = correct_count / len(sources)
    print(f"{correct_count} of {len(sources)} crops ({accuracy:.1%}) rank their source first")


if __name__ == "__main__":
    main()
