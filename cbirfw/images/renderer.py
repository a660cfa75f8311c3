"""Rendering PDF and SVG in subprocesses, which are killed when they exceed a CPU time or memory limit.

The cost of these formats does not follow from any header, and their libraries cannot be interrupted.
`subprocess` is used because, unlike `multiprocessing`, it works in daemonic processes and does not import the
host program's `__main__`.
"""

import atexit
import errno
import itertools
import marshal
import os
import queue
import subprocess
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO

from cbirfw.errors import ImageError
from cbirfw.images import limits

CPU_LIMIT_SECONDS = 10
MEMORY_LIMIT_BYTES = 10**9
"""Both limits apply to one operation: opening a file, or rendering one page."""
_MAX_PROCESS_COUNT = 4
_MAX_IDLE_BYTES = 250 * 10**6
_POLL_SECONDS = 0.02
_TRANSIENT_EXIT_CODES = (0, 1, -2, -9, -15)  # a closed pipe, the wall timeout, SIGINT, SIGKILL, SIGTERM

cancel_event: ContextVar[threading.Event | None] = ContextVar("cancel_event", default=None)
"""When this event is set, operations in this context raise `CancelledError`."""
_document_ids = itertools.count()


class RenderError(ImageError):
    """A file made the renderer exceed a limit or crash. Its other pages are not tried."""


class RemoteDocument:
    """A file whose operations, the methods of `renderer_main.Document`, run in a subprocess."""

    def __init__(self, file: BinaryIO) -> None:
        self.file, self.id = file, next(_document_ids)
        self.size = file.seek(0, os.SEEK_END)

    def call(self, operation: str, *arguments: Any) -> Any:
        with _get_pool(os.getpid()).lease_process(self.id) as process:
            status, *values = process.call(self, operation, arguments)
        if status == "out of memory":
            raise MemoryError
        if status == "error":
            raise ImageError(*values)
        return values[0]


def raise_if_cancelled() -> None:
    if (event := cancel_event.get()) and event.is_set():
        raise CancelledError


class _RendererProcess:
    def __init__(self) -> None:
        self.document_id: int | None = None
        """The document that the subprocess has open."""
        self._popen: subprocess.Popen[bytes] | None = None
        self._process: Any = None
        self._messages: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._is_killed = False
        threading.Thread(target=self._run_subprocess, name="cbirfw-renderer", daemon=True).start()

    def call(self, document: RemoteDocument, operation: str, arguments: tuple[Any, ...]) -> Any:
        """Send one request, serve its reads, and return the final message."""
        import psutil

        try:
            # On Windows, `Popen.pid` can be that of a virtual environment's launcher.
            self._process = self._process or psutil.Process(self._receive()[1])
            cpu_deadline = self._get_cpu_seconds() + CPU_LIMIT_SECONDS
            self.document_id = document.id
            self._send((operation, document.id, document.size, arguments))
            while (message := self._receive(cpu_deadline))[0] == "read":
                document.file.seek(message[1])
                self._send(document.file.read(message[2]))
        except psutil.Error as error:
            raise OSError(errno.ECHILD, "the renderer process ended unexpectedly") from error
        return message

    def is_reusable(self) -> bool:
        """Memory that one document left behind must not count against the next."""
        import psutil

        with suppress(psutil.Error):
            return 0 < int(self._process.memory_info().rss) < _MAX_IDLE_BYTES
        return False

    def kill(self) -> None:
        self._is_killed = True
        if self._popen:
            self._popen.kill()
            self._popen.wait()

    def _run_subprocess(self) -> None:
        """Start the subprocess and queue its messages, then its exit code.

        Linux kills it when the thread that started it ends, so this thread lives as long as it does.
        """
        command = [sys.executable, "-P", str(Path(__file__).with_name("renderer_main.py"))]
        search_path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path if entry)
        environment, pipe = os.environ | {"PYTHONPATH": search_path}, subprocess.PIPE
        try:
            self._popen = popen = subprocess.Popen(
                command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, env=environment
            )
        except OSError as error:
            self._messages.put(OSError(error.errno, f"cannot start the renderer process: {error.strerror}"))
            return
        assert popen.stdout
        with suppress(EOFError, ValueError, OSError, MemoryError), popen:
            while not self._is_killed:
                self._messages.put(marshal.load(popen.stdout))
        code = popen.wait()
        if code in _TRANSIENT_EXIT_CODES or not self._process or limits.is_memory_low():
            self._messages.put(OSError(errno.ECHILD, f"the renderer process ended with exit code {code}"))
        else:
            self._messages.put(RenderError(f"cannot be decoded: the renderer crashed with exit code {code}"))

    def _send(self, message: Any) -> None:
        assert self._popen and self._popen.stdin
        with suppress(OSError, ValueError):  # If the subprocess has ended, `_receive` reports why.
            self._popen.stdin.write(marshal.dumps(message))
            self._popen.stdin.flush()

    def _receive(self, cpu_deadline: float | None = None) -> Any:
        while True:
            raise_if_cancelled()
            if cpu_deadline is not None:
                self._check_limits(cpu_deadline)
            with suppress(queue.Empty):
                if isinstance(message := self._messages.get(timeout=_POLL_SECONDS), Exception):
                    raise message
                return message

    def _check_limits(self, cpu_deadline: float) -> None:
        """CPU time is limited and not elapsed time, so that a busy machine does not cause a skip."""
        import psutil

        with suppress(psutil.Error):  # The exit code follows in `_messages`.
            if self._get_cpu_seconds() > cpu_deadline:
                raise RenderError(f"rendering exceeds the limit of {CPU_LIMIT_SECONDS} seconds a page")
            if self._process.memory_info().rss > MEMORY_LIMIT_BYTES:
                raise RenderError(f"rendering exceeds the limit of {MEMORY_LIMIT_BYTES / 1e9:g} GB of memory")

    def _get_cpu_seconds(self) -> float:
        times = self._process.cpu_times()
        return float(times.user + times.system)


class _RendererPool:
    """Starts subprocesses on demand, and keeps them for reuse until the program exits."""

    def __init__(self) -> None:
        self._slots = threading.Semaphore(min(_MAX_PROCESS_COUNT, os.process_cpu_count() or 1))
        self._lock = threading.Lock()
        self._idle: list[_RendererProcess] = []
        self._owner_pid = os.getpid()
        atexit.register(self._kill_idle)

    @contextmanager
    def lease_process(self, document_id: int) -> Iterator[_RendererProcess]:
        """Yield a subprocess, preferably one that has the document open. Any exception kills it."""
        while not self._slots.acquire(timeout=_POLL_SECONDS):
            raise_if_cancelled()
        process, is_reusable = None, False
        try:
            process = self._take_idle(document_id) or _RendererProcess()
            yield process
            is_reusable = process.is_reusable()
        finally:
            if process and is_reusable:
                with self._lock:
                    self._idle.append(process)
            elif process:
                process.kill()
            self._slots.release()

    def _take_idle(self, document_id: int) -> _RendererProcess | None:
        with self._lock:
            self._idle.sort(key=lambda process: process.document_id == document_id)
            while self._idle:
                if (process := self._idle.pop()).is_reusable():
                    return process
        return None

    def _kill_idle(self) -> None:
        while self._idle and os.getpid() == self._owner_pid:
            self._idle.pop().kill()


@cache
def _get_pool(pid: int) -> _RendererPool:
    """Return the pool of process `pid`. A forked child must not use its parent's pipes."""
    return _RendererPool()
