"""Worker processes that ignore SIGINT and exit when their parent does."""

import multiprocessing
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection, wait

import loky

from cbirfw.parallel.runtime import tune_allocator

_SINGLE_THREAD_ENVIRONMENT = dict.fromkeys(
    ["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "OPENCV_FOR_THREADS_NUM"], "1"
)


def start_process_executor(process_count: int) -> loky.ProcessPoolExecutor:
    """Start the processes from a helper thread, so that KeyboardInterrupt cannot interrupt the start-up."""
    with ThreadPoolExecutor(1) as helper_thread:
        return helper_thread.submit(_create_executor, process_count).result()


def _create_executor(process_count: int) -> loky.ProcessPoolExecutor:
    parent_pipe, _ = _get_parent_pipe(os.getpid())
    executor = loky.ProcessPoolExecutor(
        process_count, env=_SINGLE_THREAD_ENVIRONMENT, initializer=_initialize_worker, initargs=(parent_pipe,)
    )
    if sys.platform != "win32":
        # A child inherits this thread's signal mask, which blocks SIGINT while it imports its modules.
        resource_tracker.ensure_running()  # This comes first because it unblocks the signals.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    executor.submit(int)  # The first task starts the processes.
    return executor


@cache
def _get_parent_pipe(pid: int) -> tuple[Connection, Connection]:
    """Return a pipe that is never written to. It reaches EOF when process `pid` exits, even if killed."""
    return multiprocessing.Pipe(duplex=False)


def _initialize_worker(parent_pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    tune_allocator()
    threading.Thread(target=_exit_with_parent, args=[parent_pipe], daemon=True).start()


def _exit_with_parent(parent_pipe: Connection) -> None:
    wait([parent_pipe])
    os._exit(1)
