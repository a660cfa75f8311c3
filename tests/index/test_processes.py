"""Feature extraction in worker processes."""

import importlib
import multiprocessing
import signal
import subprocess
import sys
import threading
from textwrap import dedent

import loky
import pytest
from PIL import Image

from cbirfw import Descriptor, Index
from cbirfw.index.update import extraction
from cbirfw.parallel.workers import get_thread_pool, open_process_pool
from tests.scenes import write_patch_images

SLOW_DESCRIPTOR_SOURCE = """
import time
from cbirfw import Descriptor

class Constant(Descriptor):
    def vector(self, pixels):
        time.sleep(0.02)
        return {}
"""


@pytest.fixture(autouse=True)
def force_worker_processes(monkeypatch):
    monkeypatch.setattr(extraction, "_MIN_FILES_FOR_PROCESSES", 1)
    monkeypatch.setattr(extraction, "_MAX_CHUNK_FILES", 2)


@pytest.mark.parametrize("launcher", ["script", "notebook"])
def test_worker_processes_run_local_descriptor_without_main_guard(image_directory, tmp_path, launcher):
    code = dedent(f"""
        import multiprocessing, os, pathlib, time
        from cbirfw import Descriptor, Index
        from cbirfw.index.update import extraction

        class Process(Descriptor):
            def vector(self, pixels):
                if os.getpid() != PARENT_PID:
                    MARKER_FILE.touch()
                elif pixels.std() < 1 and not MARKER_FILE.exists():
                    time.sleep(0.2)  # Leave some of the work to the processes.
                return pixels.mean()

        multiprocessing.set_start_method("spawn")
        extraction._MIN_FILES_FOR_PROCESSES, extraction._MAX_CHUNK_FILES = 1, 2
        PARENT_PID = os.getpid()
        MARKER_FILE = pathlib.Path({str(tmp_path / "marker")!r})
        index = Index.build({str(image_directory)!r}, method="whole | process")
        print(index.features().values.ravel().tolist())
    """)
    for level in range(200):
        Image.new("L", (8, 8), level).save(image_directory / f"{level:03}.png")
    (script := tmp_path / "script.py").write_text(code)
    command = [sys.executable, *([script] if launcher == "script" else ["-c", code])]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (result.stdout, result.stderr) == (f"{[float(level) for level in range(200)]}\n", "")
    assert (tmp_path / "marker").exists()


def test_worker_that_imports_different_code_gets_no_tasks(image_directory, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "constant.py").write_text(SLOW_DESCRIPTOR_SOURCE.format(1))
    importlib.import_module("constant")
    (tmp_path / "constant.py").write_text(SLOW_DESCRIPTOR_SOURCE.format(222))
    index = Index.build(write_patch_images(image_directory, range(120)), method="whole | constant")
    assert (index.features().values == 1).all()


def test_unpicklable_descriptor_runs_in_parent_process(image_directory):
    lock = threading.Lock()

    class Locked(Descriptor):
        def vector(self, pixels):
            with lock:
                return pixels.mean()

    assert len(Index.build(write_patch_images(image_directory, range(20)), method="whole | locked")) == 20


def test_build_works_in_daemon_process(image_directory, monkeypatch):
    monkeypatch.setitem(multiprocessing.current_process()._config, "daemon", True)
    assert len(Index.build(write_patch_images(image_directory, range(20)), method="hsiao")) == 20


BLOCKING_SCRIPT = """
import os, signal, sys, time
from cbirfw.parallel.processes import start_process_executor

signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with it ignored.
pool = start_process_executor(1)
try:
    if sys.argv[1] == "interrupt":
        time.sleep(0.1)  # The worker is still importing.
        os.killpg(0, signal.SIGINT)
        time.sleep(60)
    pool.submit(time.sleep, 600)
    time.sleep(1)
    os.kill(os.getpid(), signal.SIGKILL)
except KeyboardInterrupt:
    print(pool.submit(int, "7").result())
"""


def run_in_new_session(mode):
    """Run `BLOCKING_SCRIPT`. This returns only when every process has closed stdout."""
    command = [sys.executable, "-c", BLOCKING_SCRIPT, mode]
    return subprocess.run(command, capture_output=True, text=True, timeout=60, start_new_session=True)


def test_busy_worker_exits_when_parent_is_killed():
    assert run_in_new_session("kill").returncode == -signal.SIGKILL


def test_sigint_does_not_reach_starting_worker():
    result = run_in_new_session("interrupt")
    assert (result.stdout, result.stderr) == ("7\n", "")


def test_process_pool_respects_cgroup_cpu_quota(monkeypatch):
    monkeypatch.setattr(loky.backend.context, "_cpu_count_cgroup", lambda count: 1)
    with open_process_pool(bool) as workers:
        assert workers is get_thread_pool()
