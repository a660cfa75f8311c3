"""Count the results that `originals` promotes as copies, with every indexed image as a query.

python tests/benchmarks/false_copies.py DIRECTORY [--index DIRECTORY] [--queries N] [--list]

DIRECTORY has been indexed with `classic`, and has one subdirectory per class. If it holds no copies, every
promotion is false.
"""

import argparse
import time
from pathlib import Path, PurePosixPath

import numpy as np

from cbirfw import Index


def find_promoted_paths(index, query):
    """Return the paths whose distance the re-ranker lowered, and the CPU milliseconds of the search."""
    start = time.process_time()
    hits = index.search(query).top(30)
    milliseconds = 1000 * (time.process_time() - start)
    baseline_hits = index.search(query, method="classic | originals(depth=0)").top(30)
    baseline = {hit.path: hit.distance for hit in baseline_hits}
    promoted = [hit.path for hit in hits if hit.distance < baseline.get(hit.path, baseline_hits[-1].distance)]
    return promoted, milliseconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--index", type=Path)
    parser.add_argument("--queries", type=int, help="use a random sample of this size")
    parser.add_argument("--list", action="store_true", help="print each query and its promoted results")
    arguments = parser.parse_args()
    index = Index.open(arguments.directory, arguments.index)
    queries = index.get_hits(np.random.default_rng(0).permutation(len(index))[: arguments.queries])
    promoted_count = other_class_count = 0
    times = []
    for query in queries:
        promoted, milliseconds = find_promoted_paths(index, query)
        times.append(milliseconds)
        promoted_count += bool(promoted)
        other_class_count += any(
            PurePosixPath(p).parent != PurePosixPath(query.path).parent for p in promoted
        )
        if promoted and arguments.list:
            print(query.path, *promoted)
    print(f"queries: {len(times)}; with promotion: {promoted_count}; across classes: {other_class_count}")
    print(f"CPU time per search: median {np.median(times):.1f} ms, mean {np.mean(times):.1f} ms")


if __name__ == "__main__":
    main()
