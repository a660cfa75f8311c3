"""Compare the scan plans on the same requests: median CPU time, and recall of the exact top 20.

OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 python -m tests.benchmarks.scan_plans [--dims 256]

The vectors are synthetic clusters. A star marks the plan that `choose_plan` selects for the last request.
"""

import argparse
import tempfile
import time
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np

from cbirfw.core.arrays import FeatureGroup
from cbirfw.index.storage.arrays import ArrayStore
from cbirfw.index.storage.ivfpq import IVFPQQuantizer
from cbirfw.index.storage.vectors import SegmentedVectors
from cbirfw.index.update.segments import SegmentArrays
from cbirfw.matchers import FeatureSpace, Kernel, TrainingExamples
from cbirfw.parallel.workers import WorkerPool
from cbirfw.scan import ScanPlan, ScanRequest, choose_plan, exact, planner, search_neighbors

K, CLASS_COUNT, REQUEST_COUNT, BATCH_SIZE, SEGMENT_ROWS = 20, 100, 7, 200, 50_000


def write_vectors(directory, row_count, dims, is_quantised):
    """Return stored vectors with a decaying spectrum. Row i has the class i % `CLASS_COUNT`."""
    rng, store = np.random.default_rng(0), ArrayStore(directory)
    values = rng.standard_normal((row_count, dims), np.float32)
    values += rng.normal(0, 0.5, (CLASS_COUNT, dims)).astype("f4")[np.arange(row_count) % CLASS_COUNT]
    values *= 30 / np.sqrt(1 + np.arange(dims) / 8)
    step, quantizer, quantizer_arrays = None, None, ()
    if is_quantised:
        step, quantizer = np.ones(dims, np.float32), IVFPQQuantizer.train(values[:2048], row_count)
        values, quantizer_arrays = values.round().clip(-127, 127).astype(np.int8), quantizer.get_arrays()
    blocks = np.array_split(values[None], -(-row_count // SEGMENT_ROWS), axis=1)
    segments = [SegmentArrays.from_vectors(block, step, quantizer).write(store, "") for block in blocks]
    return SegmentedVectors(store, segments, (1, dims), step, tuple(map(store.save_array, quantizer_arrays)))


def create_request(vectors, queries, mark_count):
    """Return a request with one scorer for each query row, whose nearest `mark_count` rows are marked."""
    sample, scorers = vectors.take_rows(np.arange(1000)), []
    space = FeatureSpace((FeatureGroup("all", vectors.dims),), np.ones((1, 1)), lambda: sample)
    request = ScanRequest(vectors, (), np.zeros((1, 1), np.intp), K)
    for query in queries:
        rows = np.array([query])
        if mark_count:
            scorer = Kernel().fit(TrainingExamples(space, vectors.take_rows(rows), np.ones(1)))
            rows = run_plan(ScanPlan.BRUTE_FORCE, replace(request, scorers=[scorer], k=mark_count + 1))[
                0
            ].rows
        grades = np.where(rows % CLASS_COUNT == query % CLASS_COUNT, 1.0, -1.0)
        scorers.append(Kernel().fit(TrainingExamples(space, vectors.take_rows(rows), grades)))
    return replace(request, scorers=scorers, excluded_rows=rows.tolist() if mark_count else ())


def run_plan(plan, request):
    if plan not in planner._FLAT_PLANS:
        assert choose_plan(request) == plan
        return search_neighbors(request, WorkerPool())
    scan = planner._FLAT_PLANS[plan]
    return [
        planner._drop_excluded_rows(
            request, scan(planner._include_excluded_rows(request), scorer, WorkerPool())
        )
        for scorer in request.scorers
    ]


def compare_plans(vectors, candidates, mark_count=0, batch_size=1):
    """Print one line. The first of `candidates` is exact, and the plans are interleaved on each request."""
    times, recalls = defaultdict(list), defaultdict(list)
    for query in range(REQUEST_COUNT):
        request, results = create_request(vectors, query + np.arange(batch_size), mark_count), []
        for plan in candidates:
            run_plan(plan, request)  # Loads the pages and inverted lists that this request reads.
            start = time.process_time()
            results.append([nearest.rows for nearest in run_plan(plan, request)])
            times[plan].append(1000 * (time.process_time() - start))
            recalls[plan].append(np.mean(list(map(np.isin, results[0], results[-1], strict=True))))
    columns = [
        f"{plan}{'*' * (plan == choose_plan(request))} {np.median(times[plan]):.1f} ms"
        f" ({np.mean(recalls[plan]):.2f})"
        for plan in candidates
    ]
    print(f"{len(vectors):,} rows, {batch_size} queries, {mark_count} marks:", ", ".join(columns))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dims", type=int, default=256)
    dims = parser.parse_args().dims
    exact.load_kernels()
    for row_count in (2000, 7000, 10_000, 20_000, 100_000):
        with tempfile.TemporaryDirectory() as directory:
            vectors = write_vectors(Path(directory), row_count, dims, is_quantised=False)
            compare_plans(vectors, [ScanPlan.BRUTE_FORCE, ScanPlan.COMPILED])
            for mark_count in (20, 100):
                compare_plans(
                    vectors, [ScanPlan.BRUTE_FORCE, ScanPlan.SCREENED, ScanPlan.TWO_STAGE], mark_count
                )
            if row_count == 10_000:
                compare_plans(
                    vectors,
                    [ScanPlan.BRUTE_FORCE, ScanPlan.COMPILED, ScanPlan.MATRIX_PRODUCT],
                    batch_size=BATCH_SIZE,
                )
    with tempfile.TemporaryDirectory() as directory:
        vectors = write_vectors(Path(directory), 500_000, dims, is_quantised=True)
        print("quantised:")
        compare_plans(vectors, [ScanPlan.BRUTE_FORCE, ScanPlan.COMPILED, ScanPlan.IVFPQ])
        compare_plans(vectors, [ScanPlan.BRUTE_FORCE, ScanPlan.TWO_STAGE, ScanPlan.IVFPQ], mark_count=20)


if __name__ == "__main__":
    main()
