"""How the time of a `detail` search, and of looking for duplicates, grows with the collection.

python -m tests.benchmarks.detail_scale PHOTOS WORK [--sizes 10000 100000]

Each collection has 100 real photos and an edited copy of each. The rest are synthetic: tiny files that
get 900 keypoints, each spliced from two of other real photos. The indexes are kept in WORK; building them
takes 45 KB and about 7 ms of CPU for each image.
"""

import argparse
import time
from functools import cache
from itertools import cycle
from pathlib import Path
from statistics import median

import numpy as np
from PIL import Image

from cbirfw import Index
from cbirfw.duplicates.groups import find_duplicate_groups
from cbirfw.local import Sift
from tests.benchmarks.timing import list_jpegs
from tests.copies import COPY_EDITS

PHOTO_COUNT, POOL_PHOTO_COUNT, QUERY_COUNT = 100, 200, 12
load_cached = cache(np.load)


class WithStandIns(Sift):
    pool: str = ""

    def detect(self, pixels):
        if pixels.shape[0] > 8:
            return super().detect(pixels)
        rng, pool = np.random.default_rng(pixels.ravel()[:16]), load_cached(self.pool)
        upper, lower = pool[rng.integers(len(pool), size=(2, self.keypoints))]
        points = rng.uniform([0, 0, 0.02, 0], [8, 8, 0.1, 6.28], (self.keypoints, 4))
        return points, np.hstack([upper[:, :64], lower[:, 64:]])


def write_collection(directory, photos, size):
    rng = np.random.default_rng(0)
    (photo_directory := directory / "real").mkdir(parents=True)
    for number, (file, edit) in enumerate(zip(photos, cycle(COPY_EDITS.values()))):
        (photo := Image.open(file).convert("RGB")).save(photo_directory / f"{number}.jpg", quality=92)
        edit(photo, rng).save(photo_directory / f"{number}-copy.jpg", quality=85)
    for number in range(size - 2 * len(photos)):
        (directory / f"{number}.ppm").write_bytes(b"P6 8 8 255\n" + rng.bytes(192))


def time_call(function):
    """Return the result of `function()`, and its CPU and wall-clock seconds."""
    start = np.array([time.process_time(), time.perf_counter()])
    return function(), np.array([time.process_time(), time.perf_counter()]) - start


def benchmark_index(index):
    def search_by_copy(number):
        return {hit.path for hit in index.search(f"real/{number}-copy.jpg").top(2)}

    search_by_copy(QUERY_COUNT)
    is_correct, times = zip(
        *(time_call(lambda n=n: f"real/{n}.jpg" in search_by_copy(n)) for n in range(QUERY_COUNT)),
        strict=True,
    )
    cpu, wall = map(median, np.transpose(times))
    accuracy = f"{sum(is_correct)} of {QUERY_COUNT} correct"
    print(f"{len(index):,}: search {cpu:.2f} s CPU, {wall:.2f} s wall; {accuracy}")
    (index.path / "duplicates.sqlite").unlink(missing_ok=True)
    rows = np.flatnonzero([path.startswith("real/") for path in index.paths])
    groups, elapsed = time_call(
        lambda: find_duplicate_groups(index._snapshot, index.method, rows, False, lambda *_: None)
    )
    cpu, wall = 1000 * elapsed / len(rows)
    print(f"  duplicates: {cpu:.0f} ms CPU, {wall:.0f} ms wall per image; {len(groups)}/{PHOTO_COUNT} groups")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--sizes", type=int, nargs="+", default=[10_000, 100_000])
    options = parser.parse_args()
    photos = list_jpegs(options.photos)
    options.work.mkdir(parents=True, exist_ok=True)
    if not (pool := options.work / "pool.npy").exists():
        others = (
            np.asarray(Image.open(file).convert("RGB"))
            for file in photos[PHOTO_COUNT : PHOTO_COUNT + POOL_PHOTO_COUNT]
        )
        np.save(pool, np.concatenate([Sift().detect(pixels)[1] for pixels in others]).astype(np.float32))
    for size in options.sizes:
        if not (directory := options.work / str(size)).exists():
            write_collection(directory, photos[:PHOTO_COUNT], size)
        benchmark_index(
            Index.build(directory, options.work / f"index-{size}", f"detail | {WithStandIns(pool=pool)}")
        )


if __name__ == "__main__":
    main()
