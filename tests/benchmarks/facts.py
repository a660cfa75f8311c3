"""The cost of date and camera metadata in indexing, in a filtered search and in a no-op update.

python tests/benchmarks/facts.py PHOTOS... [--images 40000] [--method M] [--cpu]

Indexing is measured on up to 1,000 images of each directory of PHOTOS, as the fraction of CPU time spent
reading and storing metadata. The rest is measured on small crops of the first directory's photos, with dates.
"""

import argparse
import tempfile
import time
from functools import partial
from itertools import cycle
from pathlib import Path
from statistics import median
from unittest.mock import patch

import numpy as np
from make_crops import load_photos, sample_boxes
from PIL import Image
from timing import list_jpegs, stat_tree, time_interleaved

from cbirfw import Index
from cbirfw.images import ImageDocument
from cbirfw.index.storage.catalog import Catalog
from cbirfw.index.update import run

FILTERS = [
    {"taken": "2019-06..2019-08"},
    {"taken": "2015..2018"},
    {"taken": "2016.."},
    {"camera": "canon"},
    {"added": "2020.."},
]


def measure_metadata_fraction(directory, index_root):
    """Return an upper bound: decoding parses some of the same headers anyway, for the orientation."""
    cpu_seconds = []

    def wrap_with_timer(function):
        def call(*arguments):
            start, result = time.thread_time(), function(*arguments)
            cpu_seconds.append(time.thread_time() - start)
            return result

        return call

    files = list_jpegs(directory)[:1000]  # Few enough that no worker process starts.
    Index.build(directory, index_root / "warm", only=files[:2])
    with (
        patch.object(ImageDocument, "read_metadata", wrap_with_timer(ImageDocument.read_metadata)),
        patch.object(Catalog, "add_metadata", wrap_with_timer(Catalog.add_metadata)),
        patch.object(run, "write_metadata_columns", wrap_with_timer(run.write_metadata_columns)),
    ):
        start = time.process_time()
        Index.build(directory, index_root / "timed", only=files)
        return sum(cpu_seconds) / (time.process_time() - start)


def write_dated_crops(directory, source, count):
    rng, sources = np.random.default_rng(0), cycle(load_photos((source,)))
    for number, (photo, box) in enumerate(zip(sources, sample_boxes(rng, count), strict=False)):
        (exif := Image.Exif())[0x010F] = ["Canon", "Nikon", "Apple"][number % 3]
        exif.get_ifd(0x8769)[0x9003] = f"{rng.integers(2015, 2025)}:{rng.integers(1, 13):02}:15 12:00:00"
        (file := directory / str(number // 1000) / f"{number}.jpg").parent.mkdir(parents=True, exist_ok=True)
        photo.resize((48, 32), Image.Resampling.NEAREST, tuple(box * (photo.size * 2))).save(file, exif=exif)


def make_search_function(index, **filters):
    images = cycle(index.get_hits(range(0, len(index), len(index) // 15)))
    return lambda: index.search(next(images), **filters).top(20)


def time_cpu_interleaved(*functions, repeats):
    def time_cpu(function):
        start = time.process_time()
        function()
        return time.process_time() - start

    return [
        median(times) for times in zip(*[list(map(time_cpu, functions)) for _ in range(repeats)], strict=True)
    ]


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("photos", type=lambda name: Path(name).resolve(), nargs="+")
parser.add_argument("--images", type=int, default=40_000)
parser.add_argument("--method", default="classic", help="for the searches and the update")
parser.add_argument("--cpu", action="store_true", help="compare CPU times, for a machine that is busy")
args = parser.parse_args()
time_functions = time_cpu_interleaved if args.cpu else time_interleaved

with tempfile.TemporaryDirectory() as temporary_directory:
    for number, directory in enumerate(args.photos):
        fraction = measure_metadata_fraction(directory, Path(temporary_directory, str(number)))
        print(f"{directory.name}: metadata takes {fraction:.1%} of indexing")
    write_dated_crops(crops := Path(temporary_directory, "crops"), args.photos[0], args.images)
    build = partial(Index.build, crops, Path(temporary_directory, "index"), args.method)
    index = build()
    for _ in range(2):  # The second search of a process loads the compiled scan.
        make_search_function(index)()
    # Interleaving makes each search evaluate its filter, instead of reusing the cached one.
    unfiltered_seconds, *filtered = time_functions(
        *(make_search_function(index, **filters) for filters in [{}, *FILTERS]), repeats=15
    )
    print(f"{len(index):,} images, no filter: {1000 * unfiltered_seconds:.2f} ms")
    for filters, seconds in zip(FILTERS, filtered, strict=True):
        ratio = seconds / unfiltered_seconds
        print(f"{filters} leaves {index.count(**filters):,}: {1000 * seconds:.2f} ms, {ratio:.2f}x")
    walk_seconds, update = time_functions(partial(stat_tree, crops), build, repeats=5)
    print(f"nothing changed: {update:.2f} s, a bare walk {walk_seconds:.2f} s: {update / walk_seconds:.1f}x")
