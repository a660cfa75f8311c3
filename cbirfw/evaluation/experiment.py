"""The entry point `evaluate`, and the distribution of its queries over threads, processes or a cluster."""

import time
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import numpy as np

from cbirfw.core.arrays import Array
from cbirfw.core.output import ProgressCallback
from cbirfw.core.paths import PathLike
from cbirfw.core.validation import validate_integer
from cbirfw.errors import InputError
from cbirfw.evaluation.cache import prepare_index
from cbirfw.evaluation.dataset import Dataset
from cbirfw.evaluation.qrels import EvaluationQuery, LabelledCollection, Qrels, QuerySelection
from cbirfw.evaluation.report import Report
from cbirfw.evaluation.results import SystemResult, select_measures
from cbirfw.evaluation.simulation import EvaluationProtocol, SystemEvaluator, User
from cbirfw.evaluation.systems import SystemLike, SystemsLike, find_system_name, name_systems
from cbirfw.methods import resolve_method
from cbirfw.methods.presets import DEFAULT_PRESET
from cbirfw.parallel.cluster import Scheduler
from cbirfw.parallel.runtime import limit_blas_threads
from cbirfw.parallel.workers import WorkerCachedJob, WorkerPool, get_thread_pool, open_process_pool

_MAX_DISTANCES_PER_BATCH = 2**19
_MIN_BATCH_COUNT = 16
_SEARCHES_PER_CHUNK = 8
_MIN_SEARCHES_FOR_PROCESSES = 400  # Fewer searches finish before a worker process has started.


def evaluate(
    dataset: Dataset | PathLike,
    methods: SystemsLike = DEFAULT_PRESET,
    *,
    baseline: SystemLike | None = None,
    k: int | Iterable[int] = 20,
    measures: Sequence[str] | None = None,
    queries: QuerySelection = None,
    count_query: bool | None = None,
    crop_query: bool | None = None,
    user: User | None = None,
    seed: int = 0,
    depth: int = 100,
    path: PathLike | None = None,
    scheduler: Scheduler | None = None,
    progress: ProgressCallback | None = None,
) -> Report:
    """Run each method on the same queries, and return a `Report` that tests each against a baseline.

    Args:
        dataset: a `Dataset`, or a path for `Dataset.load`.
        methods: a method or a `System`, a list of them, or a dict of them by name.
        baseline: the system that the others are tested against; by default the first.
        k: one or several rank cutoffs.
        measures: the default columns of the report's tables. All measures are computed regardless.
        queries: a sample size, or a list of paths or (path, box) pairs; by default all queries.
        count_query: whether the query image counts as a result; by default only if a benchmark counts it.
        crop_query: whether the query image is cropped to its box; by default only if a benchmark crops it.
        user: a simulated user, who adds rounds of relevance feedback.
        seed: the random seed of the query sample, the user and the bootstrap intervals.
        depth: the number of results per query that are kept for export. Measures use the full ranking.
        path: the directory of the index that caches the features; by default in the user's data directory.
        scheduler: a Dask client, or the address of a Dask scheduler.
        progress: a callback that receives a stage's name, its completed count and its total.

    >>> print(evaluate("photos", ["hsiao", "classic"], k=[1, 10], user=User()))
    """
    systems = name_systems(methods)
    baseline = next(iter(systems)) if baseline is None else find_system_name(baseline, systems)
    k_values = k if isinstance(k, Iterable) else [k]
    if not (cutoffs := tuple(dict.fromkeys(validate_integer(value, "k") for value in k_values))):
        raise InputError("k must contain at least one cutoff")
    depth, seed = validate_integer(depth, "depth"), validate_integer(seed, "seed", 0)
    dataset = dataset if isinstance(dataset, Dataset) else Dataset.load(dataset)
    protocol = EvaluationProtocol(
        cutoffs=cutoffs,
        count_query=dataset.ground_truth.counts_query if count_query is None else count_query,
        depth=depth,
        user=user,
        seed=seed,
        benchmark_measure=dataset.ground_truth.measure,
        has_ground_truth_boxes=any(a.box and a.role != "query" for a in dataset.annotations or ()),
        crop_query=dataset.ground_truth.crops_query if crop_query is None else crop_query,
    )
    columns = select_measures(protocol, measures)
    resolved_methods = [resolve_method(system.method) for system in systems.values()]
    dataset, index = prepare_index(dataset, resolved_methods, path, scheduler, progress)
    collection, results = LabelledCollection(dataset, index), {}
    selected_queries = collection.select_queries(queries, seed)
    evaluators = {name: SystemEvaluator(index, system, protocol) for name, system in systems.items()}
    with limit_blas_threads(), _open_search_pool(list(evaluators.values()), selected_queries) as search_pool:
        for name, evaluator in evaluators.items():
            start_time = time.perf_counter()
            scores = _score_system(evaluator, selected_queries, collection.qrels, search_pool, progress)
            results[name] = SystemResult(evaluator.system, scores, time.perf_counter() - start_time)
    return Report(index, collection, selected_queries, protocol, results, baseline, columns)


def _open_search_pool(
    evaluators: Sequence[SystemEvaluator], queries: Sequence[EvaluationQuery]
) -> AbstractContextManager[WorkerPool]:
    """Return the pool for unbatched searches. They mostly hold the GIL, so processes are preferred."""
    unbatched = [evaluator for evaluator in evaluators if not evaluator.is_batched(queries)]
    page_count = 1 + (user.rounds if (user := evaluators[0].protocol.user) else 0)
    search_count = len(unbatched) * len(queries) * page_count
    if evaluators[0].index.cluster or search_count < _MIN_SEARCHES_FOR_PROCESSES:
        return nullcontext(WorkerPool())
    views = [view for evaluator in unbatched for view in resolve_method(evaluator.system.method).views]
    if any(descriptor.in_process for view in views for descriptor in view.descriptors):
        return nullcontext(get_thread_pool())
    return open_process_pool(partial(_has_all_methods, unbatched))


def _has_all_methods(evaluators: Sequence[SystemEvaluator]) -> bool:
    """Check in a worker process that the evaluators unpickle, and that their features are available."""
    return all(evaluator.index.has_method(evaluator.system.method) for evaluator in evaluators)


def _score_system(
    evaluator: SystemEvaluator,
    queries: Sequence[EvaluationQuery],
    qrels: Qrels,
    search_pool: WorkerPool,
    progress: ProgressCallback | None,
) -> dict[str, Array]:
    """Map `evaluator` over chunks of `queries`, and return the concatenated scores."""
    pool, chunk_size, cluster = search_pool, _SEARCHES_PER_CHUNK, evaluator.index.cluster
    if evaluator.is_batched(queries):
        # The batch size can change the last digit of a distance, so it must not depend on the worker count.
        batch_size = min(_MAX_DISTANCES_PER_BATCH // len(evaluator.index), len(queries) // _MIN_BATCH_COUNT)
        pool, chunk_size = get_thread_pool(), max(chunk_size, batch_size)
    chunks = (queries[start : start + chunk_size] for start in range(0, len(queries), chunk_size))
    chunk_scores, job = [], evaluator if cluster else WorkerCachedJob(evaluator)
    for scores in (cluster or pool).map(job, ((chunk, qrels.select_queries(chunk)) for chunk in chunks)):
        chunk_scores.append(scores)
        if progress:
            progress("Running queries", min(len(chunk_scores) * chunk_size, len(queries)), len(queries))
    return {name: np.concatenate([scores[name] for scores in chunk_scores]) for name in chunk_scores[0]}
