"""A `WorkerPool` on a Dask cluster, whose machines must mount the images and the index at the same paths."""

import os
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cbirfw.errors import InputError, WorkerError
from cbirfw.parallel.workers import WorkerPool

if TYPE_CHECKING:
    from distributed import Client

type Scheduler = str | Client
"""A Dask scheduler's address, such as "10.0.0.1:8786", or a connected `distributed.Client`."""
CONNECT_TIMEOUT_SECONDS = 10


@dataclass(frozen=True, kw_only=True)
class DaskWorkerPool(WorkerPool):
    client: Client
    worker_addresses: Sequence[str]
    """Each worker's address, repeated once per thread."""
    visible_paths: set[Path] = field(default_factory=set)

    def map[Item, Result](
        self, function: Callable[[Item], Result], items: Iterable[Item]
    ) -> Generator[Result]:
        from distributed import KilledWorker

        try:
            yield from super().map(function, items)
        except KilledWorker as error:
            raise WorkerError("several workers died on the same task, possibly for lack of memory") from error
        except CancelledError as error:
            raise WorkerError("the connection to the scheduler was lost; run again to resume") from error

    def map_low_latency[Item, Result](
        self, function: Callable[[Item], Result], items: Sequence[Item]
    ) -> list[Result]:
        """Send the nth item to the same worker on every call, so that each caches only its own partition."""
        addresses = cycle(self.worker_addresses)

        def submit_to_next_worker(*call: Any) -> Any:
            return self.client.submit(*call, pure=False, workers=next(addresses), allow_other_workers=True)

        return list(replace(self, submit=submit_to_next_worker).map(function, items))

    def check_path_visible(self, path: Path) -> None:
        if path not in self.visible_paths:
            for worker, exists in self.client.run(os.path.exists, str(path), on_error="ignore").items():
                if not exists:
                    raise WorkerError(f"the worker {worker} cannot access {path}; mount it at the same path")
            self.visible_paths.add(path)

    def check_same_code(self, check: Callable[[], bool]) -> None:
        for worker, result in self.client.run(check, on_error="return").items():
            if result is not True:
                problem = "computes different features" if result is False else f"fails with {result!r}"
                raise WorkerError(
                    f"the worker {worker} {problem}; install the client's versions and restart it"
                )


def connect_cluster(scheduler: Scheduler | None) -> DaskWorkerPool | None:
    """Return a pool of the scheduler's current workers, or None if `scheduler` is None."""
    if scheduler is None:
        return None
    try:
        from distributed import Client
    except ImportError:
        raise InputError('a scheduler needs Dask: in a clone of cbirfw, pip install ".[cluster]"') from None
    client: Any = scheduler
    try:
        if not isinstance(scheduler, Client):
            client = Client(scheduler, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)  # type: ignore[no-untyped-call]
    except (OSError, ValueError, TypeError) as error:
        raise WorkerError(f"cannot reach the scheduler {scheduler}: {' '.join(str(error).split())}") from None
    try:
        client.wait_for_workers(1, timeout=CONNECT_TIMEOUT_SECONDS)
    except TimeoutError:
        raise WorkerError(f"the scheduler {client.scheduler.address} has no workers") from None
    addresses = sorted(Counter(client.nthreads()).elements())
    # Not `get_executor`, whose futures block forever if a result cannot be fetched.
    return DaskWorkerPool(
        partial(client.submit, pure=False),
        len(addresses),
        is_remote=True,
        client=client,
        worker_addresses=addresses,
    )
