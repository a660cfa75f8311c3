"""Timing and file helpers that the benchmarks share."""

import os
import subprocess
import sys
import time
from statistics import median


def list_jpegs(*directories):
    paths = (path for directory in directories for path in directory.rglob("*"))
    return sorted(path for path in paths if path.suffix.lower() in {".jpg", ".jpeg"})


def stat_tree(directory):
    for entry in os.scandir(directory):
        stat_tree(entry.path) if entry.is_dir() else entry.stat()


def time_call(function):
    """Return the wall-clock seconds of `function()`."""
    time.sleep(0.03)  # OpenMP and BLAS threads busy-wait after the previous call, which would slow this one.
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def time_interleaved(*functions, repeats=5):
    """Return each function's median seconds. Calls are interleaved, so that load affects all equally."""
    rounds = [[time_call(function) for function in functions] for _ in range(repeats)]
    return [median(times) for times in zip(*rounds, strict=True)]


def run_python(*arguments):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
