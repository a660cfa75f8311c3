"""`evaluate` with every image as a query, against a built `hsiao` index, beside plain NumPy.

python tests/benchmarks/evaluation.py DIRECTORY

NumPy only ranks. `evaluate` also looks for changed files, and makes the table of measures and intervals.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from cbirfw import Index, evaluate
from cbirfw.core.arrays import Array

MAX_TIME_RATIO = 2.0


def rank_with_numpy(vectors: Array) -> Array:
    """Rank by one matrix product and an argsort. The query's norm does not affect the order."""
    distances = (-2 * vectors) @ vectors.T
    distances += np.square(vectors).sum(axis=1)
    return np.argsort(distances, axis=1)


def time_call(function: Callable[[], object]) -> tuple[float, float]:
    """Return the wall-clock seconds of `function()`, and the CPU seconds of all threads."""
    wall, cpu = time.perf_counter(), time.process_time()
    function()
    return time.perf_counter() - wall, time.process_time() - cpu


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", type=Path, help="with a subdirectory for each class")
    parser.add_argument("--index", type=Path, help="the index directory; default: a temporary one")
    parser.add_argument("--repeats", type=int, default=7)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        index = Index.build(args.directory, args.index or Path(temporary_directory, "index"), "hsiao")
        vectors = index.features().values.reshape(len(index), -1)
        functions = {
            "plain NumPy": lambda: rank_with_numpy(vectors),
            "evaluate": lambda: evaluate(args.directory, "hsiao", path=index.path).to_text(),
        }
        # Interleaved, so that machine load affects both equally.
        times = np.median(
            [[time_call(function) for function in functions.values()] for _ in range(args.repeats)], axis=0
        )
    print(f"{len(index):,} queries, median of {args.repeats}\n{'':12}{'wall':>10}{'CPU':>12}")
    for name, (wall, cpu) in zip(functions, times, strict=True):
        print(f"{name:12}{wall:8.3f} s{cpu:10.3f} s")
    wall, cpu = times[1] / times[0]
    print(f"{'ratio':12}{wall:8.2f} x{cpu:10.2f} x   (wall-clock target: at most {MAX_TIME_RATIO:g} x)")


if __name__ == "__main__":
    main()
