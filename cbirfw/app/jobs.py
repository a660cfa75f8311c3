"""Long work, in a thread of its own so that no click, reload or closed tab stops it."""

import secrets
import threading
import time
from collections.abc import Callable
from pathlib import Path

from cbirfw.app.actions import explained
from cbirfw.core.output import ProgressCallback

_SECONDS_BEFORE_AN_ESTIMATE = 2


class _Cancelled(BaseException):
    """Not an Exception, which the library would report as a part's failure."""


class BackgroundJob:
    """`work` reports its progress and returns what to tell the user. Jobs that share a `turn` queue."""

    def __init__(
        self, title: str, folder: Path, work: Callable[[ProgressCallback], str], turn: threading.Lock
    ) -> None:
        self.name, self.title, self.folder = secrets.token_hex(8), title, folder
        self.stage, self.share = "Waiting for its turn", 0.0
        self.seconds_left: float | None = None
        """Of this stage."""
        self.outcome, self.has_failed, self.is_cancelled = "", False, False
        self.ended: float | None = None
        self._start = 0.0, 0
        self.thread = threading.Thread(target=self._run, args=(work, turn), daemon=True)
        self.thread.start()

    def cancel(self) -> None:
        """It stops when it next reports progress."""
        self.is_cancelled = True

    def _run(self, work: Callable[[ProgressCallback], str], turn: threading.Lock) -> None:
        try:
            while not turn.acquire(timeout=0.2):
                self._report(self.stage, 0, 1)
            try:
                self._report("Getting ready", 0, 1)
                self.outcome = work(self._report)
            finally:
                turn.release()
        except _Cancelled:
            self.outcome = f"Stopped: {self.title}. What is done so far is kept."
        except Exception as error:
            self.outcome, self.has_failed = explained(error), True
        finally:
            self.ended = time.monotonic()

    def _report(self, stage: str, done: int, total: int) -> None:
        if self.is_cancelled:
            raise _Cancelled
        now, share = time.monotonic(), done / max(total, 1)
        if stage != self.stage or share < self.share:
            self._start = now, done
        seconds, gained = now - self._start[0], done - self._start[1]
        is_steady = gained > 0 and seconds >= _SECONDS_BEFORE_AN_ESTIMATE
        self.seconds_left = (total - done) * seconds / gained if is_steady else None
        self.stage, self.share = stage, share
