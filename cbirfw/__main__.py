"""The entry point of the `cbirfw` command, with the process-wide settings that a library must not change."""

import os
import signal
import sys
import threading
from contextlib import suppress
from types import FrameType
from typing import NoReturn

INTERRUPTED_STATUS = 130
_UNWIND_TIMEOUT_SECONDS = 5


class _InterruptHandler:
    """Ends the process after SIGINT, with one line on stderr.

    KeyboardInterrupt lets an update commit its finished work. But it can be swallowed by a finaliser, or
    leave a lock of `concurrent.futures` held, on which the interpreter then waits at exit. So a timeout or
    a second SIGINT ends the process directly, which an index survives as it does `kill -9`.
    """

    def __init__(self) -> None:
        self.can_unwind = False
        """False during the start-up imports, which turn KeyboardInterrupt into other errors."""
        self.is_interrupted = False
        self._is_reported = False

    def __call__(self, signal_number: int, frame: FrameType | None) -> NoReturn:
        if self.is_interrupted or not self.can_unwind:
            self.exit_process()
        self.is_interrupted = True
        sys.unraisablehook = lambda unraisable: None
        timer = threading.Timer(_UNWIND_TIMEOUT_SECONDS, self.exit_process)
        timer.daemon = True
        timer.start()
        raise KeyboardInterrupt

    def report_interrupt(self) -> None:
        if not self._is_reported:
            self._is_reported = True
            show_cursor = b"\x1b[?25h" if os.isatty(2) else b""  # A progress bar hides it.
            with suppress(OSError):
                os.write(2, show_cursor + b"cbirfw: interrupted; finished work is kept\n")

    def exit_process(self) -> NoReturn:
        self.report_interrupt()
        os._exit(INTERRUPTED_STATUS)


def run_program() -> int:
    """Run the command in `sys.argv`; return its exit status."""
    handler = _InterruptHandler()
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:  # A shell's background job ignores SIGINT.
        signal.signal(signal.SIGINT, handler)
    from cbirfw.cli import main
    from cbirfw.parallel.runtime import tune_allocator

    tune_allocator()
    try:
        try:
            handler.can_unwind = True
            status = main()
        finally:
            handler.can_unwind = False
    except BaseException:
        if not handler.is_interrupted:
            raise
    if handler.is_interrupted:
        handler.report_interrupt()
        return INTERRUPTED_STATUS
    return status


if __name__ == "__main__":
    raise SystemExit(run_program())
