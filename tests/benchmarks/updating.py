"""How indexing grows from 10,000 to 100,000 images; and, in CROPS's own index, what small updates cost.

python tests/benchmarks/updating.py CROPS [--method M]

CROPS comes from make_crops.py. Memory is the peak of the indexing process; its workers hold one chunk each.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from make_crops import CROP_SIZE, list_collections
from PIL import Image
from timing import run_python, stat_tree, time_call, time_interleaved

from cbirfw import Index

BUILD_SCRIPT = """
import resource, sys, time
from cbirfw import Index
start = time.perf_counter()
images = len(Index.build(*sys.argv[1:]))
print(images, time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("crops", type=Path)
parser.add_argument("--method", default="classic")
args = parser.parse_args()

with tempfile.TemporaryDirectory() as temporary_directory:
    peaks = {}
    for directory in list_collections(args.crops)[1:3]:
        image_count, elapsed, peak = map(
            float,
            run_python(
                "-c", BUILD_SCRIPT, directory, Path(temporary_directory, directory.name), args.method
            ).split(),
        )
        peaks[image_count] = peak
        microseconds = 1e6 * elapsed / image_count
        print(f"{image_count:9,.0f} images: {microseconds:.0f} µs each, peak {peak / 1024:.0f} MB")
    small_count, large_count = peaks
    growth = (peaks[large_count] - peaks[small_count]) / (large_count - small_count)
    print(f"memory grows by {growth:.2f} KB an image")


def time_insertion(directory, files):
    """Return the seconds of an update that adds `files`, which are created and then deleted again."""
    try:
        for file in files:
            Image.fromarray(np.random.default_rng().integers(0, 256, (4, 6, 3), np.uint8)).resize(
                CROP_SIZE
            ).save(file)
        return time_call(partial(Index.build, directory))
    finally:
        for file in files:
            file.unlink(missing_ok=True)
        Index.build(directory)


for directory in list_collections(args.crops)[2:]:
    image_count, batches = len(Index.build(directory)), sorted(directory.glob("batch*"))
    walk_seconds, no_op_seconds = time_interleaved(
        partial(stat_tree, directory), partial(Index.build, directory), repeats=3
    )
    clustered_seconds = time_insertion(directory, [batches[40] / f"new{n}.jpg" for n in range(100)])
    scattered_seconds = time_insertion(
        directory, [batches[n * len(batches) // 100] / f"new{n}.jpg" for n in range(100)]
    )
    print(
        f"{image_count:9,} images: a walk {walk_seconds:.2f} s, nothing new {no_op_seconds:.2f} s,", end=" "
    )
    print(f"100 new in one directory {clustered_seconds:.2f} s, or scattered {scattered_seconds:.2f} s")
