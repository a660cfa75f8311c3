"""Searching through the public API for the top 100, beside FAISS on the same vectors. It prints Markdown.

python tests/benchmarks/million.py CROPS [--sizes 10000 100000 1000000]

CROPS comes from make_crops.py. The first run indexes it, and builds FAISS's indexes in CROPS.faiss.
"""

import argparse
import time
from functools import partial
from itertools import count, cycle
from pathlib import Path
from statistics import median

import numpy as np
from make_crops import list_collections
from peers import QUERY_COUNT, FaissBaselines, K
from recall import simulate_feedback
from timing import run_python, time_interleaved

from cbirfw import Index, Method

BOX, WEIGHTS = (0.2, 0.3, 0.7, 0.8), (0.3, 1, 0.5, 0.8)
WITHOUT_RERANKER = Method.parse("classic | originals(depth=0)")
WARM_UP_CALLS, ROUND_COUNT, CALLS_PER_ROUND = 1000, 7, 15


def prepare_index(directory):
    index = Index.open(directory) if Index.exists(directory) else Index.build(directory)
    if missing_methods := [method for method in ("classic", "hsiao") if not index.has_method(method)]:
        index.add(*missing_methods)
    return index


def sample_queries(index, count):
    """Return random hits, after reading their files into the page cache, so that disk I/O is not timed."""
    images = index.get_hits(np.random.default_rng(0).integers(len(index), size=count))
    for image in images:
        (index.folder / image.path).read_bytes()
    return images


def make_search_function(index, **options):
    images = cycle(sample_queries(index, QUERY_COUNT))
    return lambda: index.search(next(images), **options).top(K)


def make_feedback_function(index, method, pages):
    """Return a function that runs one feedback round. It changes a mark, since a search caches its model."""

    def run_round():
        search = next(searches)
        search.mark({search.state.marks[0].path: next(grades)})
        return search.top(K, unmarked=True)

    searches = cycle(
        [
            simulate_feedback(index, image, pages, method=method)
            for image in sample_queries(index, CALLS_PER_ROUND)
        ]
    )
    grades = count(1, -1e-6)
    return run_round


def warm_up(function):
    """Call `function` `WARM_UP_CALLS` times, and return it. Its later calls use new queries."""
    for _ in range(WARM_UP_CALLS):
        function()
    return function


def measure_milliseconds(*functions):
    """Return each function's median. Runs of calls are interleaved, so that load affects all equally."""
    times = [[] for _ in functions]
    for _ in range(ROUND_COUNT):
        for function, own_times in zip(functions, times, strict=True):
            time.sleep(0.05)  # OpenMP threads busy-wait after a call.
            for _ in range(CALLS_PER_ROUND):
                start = time.perf_counter()
                function()
                own_times.append(1e3 * (time.perf_counter() - start))
    return list(map(median, times))


def make_benchmarks(index):
    return {
        "`classic` without `originals`, whole image": make_search_function(index, method=WITHOUT_RERANKER),
        "`classic`, whole image": make_search_function(index, method="classic"),
        "`classic`, a round with 100 marks": make_feedback_function(index, "classic", 5),
        "`classic`, a box against 22 regions": make_search_function(index, method="classic", box=BOX),
        "`hsiao`, whole image": make_search_function(index, method="hsiao", weights=WEIGHTS),
        "`hsiao`, a box against any region": make_search_function(
            index, method="hsiao", box=BOX, weights=WEIGHTS
        ),
    }


def print_row(*cells):
    print(
        "|", " | ".join(f"{cell:.2f}" if isinstance(cell, float) else cell for cell in cells), "|", flush=True
    )


def print_header(*cells):
    print()
    print_row(*cells)
    print("|---" * len(cells) + "|")


def compare_sizes(indexes):
    print_header("Milliseconds", *(f"{len(index):,}" for index in indexes))
    searches = list(map(make_benchmarks, indexes))
    for name in searches[0]:
        print_row(name, *measure_milliseconds(*(warm_up(entry[name]) for entry in searches)))
    for method in "hsiao", "classic":
        options = "-k", K, "--method", method
        commands = (
            partial(run_python, "-m", "cbirfw", "search", index.folder, "--image", index.paths[7], *options)
            for index in indexes
        )
        print_row(
            f"`cbirfw search` as a process, `{method}`",
            *(1e3 * seconds for seconds in time_interleaved(*commands, repeats=3)),
        )
    return searches[-1]


def compare_with_faiss(index, searches, cache_directory):
    unreranked, whole, feedback_round, box, hsiao, hsiao_box = searches
    classic, paper = Method.parse("classic"), Method.parse("hsiao")
    print_header("Search", "Its time", "FAISS's index", "Its time", "Its recall", "Speed-up")

    def compare(baselines, names, label, faiss_index):
        *own_times, faiss_time = measure_milliseconds(
            *(searches[name] for name in names), baselines.make_search_function(faiss_index)
        )
        for name, own_time in zip(names, own_times, strict=True):
            call_count = 3 if name == feedback_round else 1
            print_row(
                name,
                own_time,
                label + ", three times" * (call_count > 1),
                call_count * faiss_time,
                f"{baselines.compute_recall(faiss_index):.3f}",
                call_count * faiss_time / own_time,
            )

    def prepare_baselines(view, names):
        baselines = FaissBaselines(index, view, cache_directory)
        for name in names:
            warm_up(searches[name])
        return baselines

    for view, names, codes in (
        (classic.view, [unreranked, whole, feedback_round], ["PQ96x4fs", "PQ48x4fs"]),
        (classic.box_view, [box], ["PQ16x4fs"]),
    ):
        baselines = prepare_baselines(view, names)
        compare(
            baselines,
            names,
            f"`{codes[0]},RFlat`, k_factor 2",
            baselines.add_refinement(baselines.load_compressed(codes[0]), 2),
        )
        for entry in codes:
            for label, faiss_index in baselines.tune_for_recall(entry):
                compare(baselines, names[:1], label, faiss_index)
        del baselines, faiss_index
    for view, name in (paper.view, hsiao), (paper.box_view, hsiao_box):
        compare(baselines := prepare_baselines(view, [name]), [name], "`Flat`", baselines.flat)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("crops", type=Path)
    parser.add_argument("--sizes", type=int, nargs="+", default=[10_000, 100_000, 1_000_000])
    args = parser.parse_args()
    indexes = [prepare_index(list_collections(args.crops)[len(str(size)) - 4]) for size in args.sizes]
    compare_with_faiss(indexes[-1], compare_sizes(indexes), args.crops.with_suffix(".faiss"))
