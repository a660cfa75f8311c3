"""Indexing beside `imagehash.phash` or OpenCV's SIFT, on the same files and cores.

python tests/benchmarks/indexing.py DIRECTORY --images N [--method M...] [--peer sift]

Files are copied until there are N. Each gets a unique suffix, since identical files are extracted once.
Each run is a new process, timed from after its imports; both sides pay for starting their workers.
"""

import argparse
import shutil
import tempfile
from itertools import cycle
from pathlib import Path
from statistics import median

from timing import list_jpegs, run_python

PHASH_SCRIPT = """
import multiprocessing, pathlib, sys, time
import imagehash, scipy.fftpack
from PIL import Image
def phash(path):
    return imagehash.phash(Image.open(path))
start = time.perf_counter()
with multiprocessing.get_context("fork").Pool() as pool:
    pool.map(phash, sorted(pathlib.Path(sys.argv[1]).iterdir()))
print(time.perf_counter() - start)
"""
SIFT_SCRIPT = """
import multiprocessing, pathlib, sys, time
import cv2, numpy
from PIL import Image
def sift(path):
    cv2.setNumThreads(1)
    image = Image.open(path)
    image.draft("L", (640, 640))
    image = image.convert("L")
    image.thumbnail((640, 640))
    return cv2.SIFT_create().detectAndCompute(numpy.asarray(image), None)[1]
start = time.perf_counter()
with multiprocessing.get_context("fork").Pool() as pool:
    pool.map(sift, sorted(pathlib.Path(sys.argv[1]).iterdir()))
print(time.perf_counter() - start)
"""
BASELINE_SCRIPTS = {"phash": PHASH_SCRIPT, "sift": SIFT_SCRIPT}
CBIRFW_SCRIPT = """
import sys, time
from cbirfw import Index
start = time.perf_counter()
Index.build(*sys.argv[1:])
print(time.perf_counter() - start)
"""

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("directory", type=Path)
parser.add_argument("--images", type=int, required=True)
parser.add_argument("--method", nargs="+", default=["hsiao", "tian", "classic"])
parser.add_argument("--peer", choices=BASELINE_SCRIPTS, default="phash")
parser.add_argument("--repeats", type=int, default=3)
args = parser.parse_args()

with tempfile.TemporaryDirectory() as temporary_directory:
    (image_directory := Path(temporary_directory, "images")).mkdir()
    for number, path in zip(range(args.images), cycle(list_jpegs(args.directory))):
        (image_directory / f"{number}.jpg").write_bytes(path.read_bytes() + str(number).encode())
    times = {name: [] for name in [args.peer, *args.method]}
    sizes = {}
    for _ in range(args.repeats):
        times[args.peer].append(float(run_python("-c", BASELINE_SCRIPTS[args.peer], image_directory)))
        for method in args.method:
            times[method].append(
                float(
                    run_python(
                        "-c", CBIRFW_SCRIPT, image_directory, Path(temporary_directory, "index"), method
                    )
                )
            )
            sizes[method] = sum(file.stat().st_size for file in Path(temporary_directory, "index").rglob("*"))
            shutil.rmtree(Path(temporary_directory, "index"))
for name, samples in times.items():
    ratio = median(times[args.peer]) / median(samples)
    size = f"{sizes[name] / args.images / 1000:7.1f} KB an image" if name in sizes else ""
    print(f"{name:10}{args.images / median(samples):8.0f} images a second{ratio:7.2f}x{size}")
