"""Process-wide settings of native libraries: the BLAS thread count, and the memory allocator."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import numpy as np
from PIL import Image
from threadpoolctl import LibController, OpenBLASController, ThreadpoolController

_MMAP_THRESHOLD_BYTES = 30 * 2**20  # glibc's dynamic threshold stops at 32 MB.
_PILLOW_BLOCK_BYTES = 64 * 2**20

_lock, _active_count = threading.Lock(), 0
_saved_thread_counts: list[int] = []


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread, so that it does not oversubscribe the cores while a worker pool runs.

    The setting is process-wide, so it is reference-counted: the last context to exit restores it.
    """
    global _active_count
    with _lock:
        if not _active_count:
            _saved_thread_counts[:] = (library.get_num_threads() for library in _get_blas_libraries())
            _set_blas_thread_counts([1] * len(_saved_thread_counts))
        _active_count += 1
    try:
        yield
    finally:
        with _lock:
            _active_count -= 1
            if not _active_count:
                _set_blas_thread_counts(_saved_thread_counts)


def _set_blas_thread_counts(counts: list[int]) -> None:
    for library, count in zip(_get_blas_libraries(), counts, strict=True):
        library.set_num_threads(count)
    # Until this call, threadpoolctl silently ignores `set_num_threads` from every other thread.
    OpenBLASController.clear_controlling_thread()


@cache
def _get_blas_libraries() -> list[LibController]:
    """The controllers are used directly, because threadpoolctl's `limit` takes as long as a small scan."""
    return list(ThreadpoolController().select(user_api="blas").lib_controllers)


def tune_allocator() -> None:
    """Make glibc reuse freed arrays of up to 30 MB, and return freed images to the system.

    glibc raises its mmap threshold to the largest block that it has freed. Below the threshold, a temporary
    array is not faulted in again at each use, which can take longer than the work on it. Pillow's default
    blocks of 16 MB would then stay in each thread's arena, so they are made larger than the threshold.

    It is called only in cbirfw's own processes, never in a host program.
    """
    np.empty(_MMAP_THRESHOLD_BYTES, np.uint8)
    Image.core.set_block_size(_PILLOW_BLOCK_BYTES)  # type: ignore[attr-defined]
