"""Size limits on image files, and the memory budget that the decoding threads share."""

import ctypes
import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import numpy as np

from cbirfw.errors import ImageError

MAX_PIXELS = 500_000_000
MAX_PAGES = 2000
MAX_FILE_BYTES = 4 * 2**30
PIXEL_LIMIT_MESSAGE = f"larger than the limit of {MAX_PIXELS // 10**6} megapixels"
PAGE_LIMIT_MESSAGE = f"longer than the limit of {MAX_PAGES:,} pages"

DECODE_BUDGET_BYTES = 2 * 10**9
"""Shared by all threads of a process. A page that needs more is decoded exclusively."""
LARGE_PAGE_BYTES = 128 * 2**20
"""The decoding memory above which a page counts as large."""


class MemoryBudget:
    """A first-in, first-out semaphore that counts bytes."""

    def __init__(self, total_bytes: int) -> None:
        self._total_bytes = self._free_bytes = total_bytes
        self._queue_lock = threading.Lock()
        self._released = threading.Condition()

    def reserve(self, byte_count: int) -> AbstractContextManager[None]:
        """Block until `byte_count` is free, and hold it. Requests under 0.1 % of the total do not queue."""
        return (
            nullcontext()
            if byte_count < self._total_bytes // 1000
            else self._acquire(min(byte_count, self._total_bytes))
        )

    @contextmanager
    def _acquire(self, byte_count: int) -> Iterator[None]:
        with self._queue_lock, self._released:
            self._released.wait_for(lambda: self._free_bytes >= byte_count)
            self._free_bytes -= byte_count
        try:
            yield
        finally:
            with self._released:
                self._free_bytes += byte_count
                self._released.notify()


decode_budget = MemoryBudget(DECODE_BUDGET_BYTES)


def release_freed_memory() -> None:
    """Return free heap pages to the system. glibc keeps Pillow's freed blocks in each thread's arena."""
    if sys.platform == "linux" and (malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        malloc_trim(0)


def check_decoded_size(sample_bytes: int) -> None:
    """Raise ImageError if `sample_bytes` is too large. `MAX_PIXELS` bounds neither channels nor depth."""
    if sample_bytes > MAX_FILE_BYTES:
        raise ImageError(f"larger than the limit of {MAX_FILE_BYTES // 2**30} GiB a page when unpacked")


def is_memory_low() -> bool:
    """Return whether allocating `DECODE_BUDGET_BYTES` fails. The probe commits no pages."""
    try:
        np.empty(DECODE_BUDGET_BYTES, np.uint8)
    except MemoryError:
        return True
    return False
