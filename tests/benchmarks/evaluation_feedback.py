"""`cbirfw evaluate --feedback` as a whole process, beside the same command in another checkout.

python tests/benchmarks/evaluation_feedback.py DIRECTORY OTHER_CHECKOUT

Each has its index built first. The times are those of the command, start-up included.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def run_evaluation(checkout, index, args, queries):
    """Return the wall-clock seconds of the command, and the method's scores."""
    options = ["--method", args.method, "--feedback", "--queries", queries, "--index", index, "--json"]
    command = [sys.executable, "-m", "cbirfw", "evaluate", args.directory.resolve(), *options]
    start, environment = time.perf_counter(), os.environ | {"PYTHONPATH": str(checkout)}
    output = subprocess.check_output(list(map(str, command)), cwd=checkout, env=environment)
    return time.perf_counter() - start, json.loads(output)["results"][args.method]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", type=Path, help="with a subdirectory for each class")
    parser.add_argument("other", type=Path)
    parser.add_argument("--method", default="classic")
    parser.add_argument("--queries", type=int, default=500)
    args, seconds = parser.parse_args(), []
    for name, checkout in {
        "other": args.other.resolve(),
        "this": Path(__file__).resolve().parents[2],
    }.items():
        with tempfile.TemporaryDirectory() as index:
            run_evaluation(checkout, index, args, queries=1)
            elapsed, scores = run_evaluation(checkout, index, args, args.queries)
        seconds.append(elapsed)
        print(
            f"{name:6}{elapsed:6.1f} s",
            *(f"  {key} {scores[key]:.5f}" for key in ("found/seen", "P@20", "mAP")),
        )
    print(f"{seconds[0] / seconds[1]:.2f} times as fast")


if __name__ == "__main__":
    main()
