"""Indexing RAW files beside camera JPEGs.

python -m tests.benchmarks.raw DIRECTORY_OF_CAMERA_JPEGS [--images N]

Each RAW file is a DNG with uncompressed sensor data of the JPEG's size. Its preview is the JPEG itself, as
Canon and Nikon embed one; or 1,616 pixels wide, as Sony's is; or absent.
"""

import argparse
import shutil
import tempfile
import time
from itertools import cycle
from pathlib import Path
from statistics import median

from PIL import Image

from cbirfw import Index
from tests.benchmarks.timing import list_jpegs
from tests.images.helpers import encode_dng, encode_image

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("directory", type=Path)
parser.add_argument("--images", type=int, default=20)
parser.add_argument("--repeats", type=int, default=3)
args = parser.parse_args()


def encode_variants(path):
    photo, jpeg = Image.open(path), path.read_bytes()
    small_preview = encode_image(photo.resize((1616, 1616 * photo.height // photo.width)), "JPEG", quality=90)
    return {
        "camera.jpg": jpeg,
        "full preview.dng": encode_dng(photo, jpeg),
        "small preview.dng": encode_dng(photo, small_preview),
        "no preview.dng": encode_dng(photo),
    }


photos, times = [encode_variants(path) for path in list_jpegs(args.directory)[:5]], {}
for name in photos[0]:
    with tempfile.TemporaryDirectory() as temporary_directory:
        (image_directory := Path(temporary_directory, "images")).mkdir()
        for number, variants in zip(range(args.images), cycle(photos)):
            (image_directory / f"{number} {name}").write_bytes(variants[name] + str(number).encode())
        runs = []
        for _ in range(args.repeats):
            start = time.perf_counter(), time.process_time()
            assert len(Index.build(image_directory, Path(temporary_directory, "index"))) == args.images
            runs.append((time.perf_counter() - start[0], time.process_time() - start[1]))
            shutil.rmtree(Path(temporary_directory, "index"))
    times[name], cpu = (1000 * median(samples) / args.images for samples in zip(*runs, strict=True))
    print(
        f"{name:20}{times[name]:6.0f} ms an image ({cpu:.0f} of CPU){times['camera.jpg'] / times[name]:6.2f}x"
    )
