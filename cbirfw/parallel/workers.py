"""Worker pools: one `map` interface over the calling thread, threads, processes or a Dask cluster."""

import multiprocessing
import os
import pickle
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import Any

from cbirfw.errors import WorkerError
from cbirfw.parallel.runtime import limit_blas_threads

_thread_state = threading.local()


@dataclass(frozen=True)
class WorkerPool:
    """Runs tasks through `submit`, as of an `Executor`; if that is None, in the calling thread."""

    submit: Callable[..., Future[Any]] | None = None
    worker_count: int = 1
    is_remote: bool = False

    def map[Item, Result](
        self, function: Callable[[Item], Result], items: Iterable[Item]
    ) -> Generator[Result]:
        """Yield the results in order. At most about 3 tasks per worker are pending, which bounds memory."""
        if self.submit is None:
            yield from map(function, items)
            return
        pending: deque[Future[Result]] = deque()
        try:
            for item in items:
                pending.append(self.submit(_run_as_worker, function, item))
                if len(pending) > 3 * self.worker_count:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        except BrokenExecutor as error:
            raise WorkerError(
                "a worker process died, possibly for lack of memory; run again to resume"
            ) from error
        finally:
            for future in pending:
                future.cancel()

    def map_low_latency[Item, Result](
        self, function: Callable[[Item], Result], items: Sequence[Item]
    ) -> list[Result]:
        """Like `map`, for a few short tasks. The calling thread runs the first, and any not yet started."""
        if self.submit is None:
            return list(map(function, items))
        futures = [self.submit(_run_as_worker, function, item) for item in items[1:]]
        results = list(map(function, items[:1]))
        for future, item in zip(futures, items[1:], strict=True):
            results.append(function(item) if future.cancel() else future.result())
        return results

    def check_path_visible(self, path: Path) -> None:
        """Raise WorkerError unless every worker can access `path`. Local workers always can."""

    def check_same_code(self, check: Callable[[], bool]) -> None:
        """Raise WorkerError unless `check` returns True on every worker. Local pools skip it."""


def get_thread_pool() -> WorkerPool:
    """Return the shared thread pool; inside a worker, a serial pool, because all cores are already busy."""
    is_worker = getattr(_thread_state, "is_worker", False)
    return WorkerPool() if is_worker else _get_shared_pool(os.getpid())


@contextmanager
def open_thread_pool(max_workers: int) -> Iterator[WorkerPool]:
    """Open a private thread pool, for tasks that need too much memory to run on every core."""
    with ThreadPoolExecutor(count := min(max_workers, _get_cpu_count()), "cbirfw") as pool:
        yield WorkerPool(pool.submit, count)


@contextmanager
def open_process_pool(check: Callable[[], bool]) -> Iterator[WorkerPool]:
    """Open a pool of one local thread and a process for each other core.

    The processes receive tasks only after `check` has returned True in one of them. They are loky processes,
    which need no `__main__` guard and can receive classes defined in a notebook.
    """
    from cbirfw.parallel.processes import start_process_executor

    if _get_cpu_count() == 1 or multiprocessing.current_process().daemon:  # A daemon cannot have children.
        yield get_thread_pool()
        return
    process_count = _get_cpu_count() - 1
    processes = start_process_executor(process_count)
    check_future, thread = processes.submit(check), ThreadPoolExecutor(1, "cbirfw")
    pending: dict[Executor, list[Future[Any]]] = {processes: [], thread: []}

    def submit_to_least_loaded(*call: Any) -> Future[Any]:
        for futures in pending.values():
            futures[:] = [future for future in futures if not future.done()]
        has_passed = check_future.done() and not check_future.exception() and check_future.result()
        has_capacity = len(pending[processes]) <= process_count * len(pending[thread])
        executor = processes if has_passed and has_capacity else thread
        pending[executor].append(executor.submit(*call))
        return pending[executor][-1]

    try:
        with limit_blas_threads(), thread:
            yield WorkerPool(submit_to_least_loaded, process_count + 1)
    except BaseException:
        # An interrupted `submit` leaves a task that never runs, for which loky would wait at exit.
        processes.shutdown(wait=False, kill_workers=True)
        raise
    processes.shutdown(wait=False)


def _run_as_worker[Result](function: Callable[[Any], Result], item: Any) -> Result:
    _thread_state.is_worker = True
    return function(item)


@cache
def _get_shared_pool(pid: int) -> WorkerPool:
    """The cache is keyed by `pid` because threads do not survive a fork."""
    return WorkerPool(ThreadPoolExecutor(_get_cpu_count(), "cbirfw").submit, _get_cpu_count())


def _get_cpu_count() -> int:
    """Return the number of cores available to this process, respecting container limits."""
    import loky

    return int(loky.cpu_count())


class WorkerCachedJob[Item, Result]:
    """Wraps `job` so that it is pickled once and unpickled once per worker, and keeps its state there."""

    def __init__(self, job: Callable[[Item], Result]) -> None:
        self._job = job

    def __call__(self, item: Item) -> Result:
        return self._job(item)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle_cached, (self._pickled_job,)

    @cached_property
    def _pickled_job(self) -> bytes:
        import cloudpickle

        return bytes(cloudpickle.dumps(self._job))


@lru_cache(maxsize=1)
def _unpickle_cached(pickled_job: bytes) -> Any:
    return pickle.loads(pickled_job)
