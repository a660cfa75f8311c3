"""Ten million imported vectors: ten regions for each of the million crops, and any region may match.

python tests/benchmarks/imported.py CROPS

million.py has indexed CROPS. The vectors are 128 components of `classic`'s, shuffled and with noise.
The method is dropped again at the end.
"""

import argparse
import resource
import time
from itertools import cycle
from pathlib import Path

import numpy as np
from million import K, measure_milliseconds, warm_up
from recall import compute_recall

from cbirfw import Index
from cbirfw.layouts import Grid, Whole

REGIONS, DIMS = 10, 128
METHOD = "whole + grid(3) | imported('many') | quantise | kernel"


def get_peak_gigabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def add_vectors(index):
    rng, base_vectors = np.random.default_rng(0), index.features("classic").values[:, 0, :DIMS]
    base_vectors = (base_vectors * (100 / np.abs(base_vectors).max())).astype(np.int8)
    vectors = np.stack(
        [
            rng.permutation(base_vectors) + rng.integers(-8, 9, base_vectors.shape, np.int8)
            for _ in range(REGIONS)
        ],
        1,
    )
    start = time.perf_counter()
    imported_method = index.add_features("many", index.paths, vectors, Whole() + Grid(3))
    index.add(METHOD)
    elapsed = time.perf_counter() - start
    print(f"{len(base_vectors) * REGIONS:,} vectors took {elapsed:.0f} s and {get_peak_gigabytes():.1f} GB")
    return imported_method, vectors[:2000, 0].copy()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("crops", type=Path)
    index = Index.open(parser.parse_args().crops)
    imported_method, vectors = add_vectors(index)
    queries = cycle(vectors)

    def start_search():
        return index.search(vector=next(queries), match="any", method=METHOD)

    print(f"a search takes {measure_milliseconds(warm_up(lambda: start_search().top(K)))[0]:.1f} ms")
    print(
        f"with recall {np.mean([compute_recall(start_search()) for _ in range(10)]):.3f} of the exact top 20"
    )
    Index.build(index.folder, drop=[imported_method, METHOD], prune=True)
