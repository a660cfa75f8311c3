"""The milliseconds of each common operation, in a running program and as a command.

python tests/benchmarks/tour.py DIRECTORY [--index DIR] [--method M] [--text WORDS]

The directory has been indexed. A first call is timed apart, since it loads what the later ones reuse.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from timing import run_python, time_call, time_interleaved

from cbirfw import Index

BOX, REPEATS = (0.2, 0.3, 0.7, 0.8), 5


def generate_api_actions(index, method, text, temporary_directory):
    images = iter(index.get_hits(np.random.default_rng(5).integers(len(index), size=200)))

    def search(**options):
        return index.search(next(images), method=method, **options)

    def search_and_mark():
        hits = (started := search()).top(20)
        started.mark(hits[:8], hits[8:])
        return started

    yield "whole image", lambda: search().top(20)
    yield "outside image", lambda: index.search(index.preview(next(images)), method=method).top(20)
    yield "box", lambda: search(box=BOX).top(20)
    yield "box in place", lambda: search(box=BOX, match="same").top(20)
    yield "added since 2020", lambda: search(added="2020..").top(20)
    yield "pattern", lambda: search(within="*1*").top(20)
    yield "search, 20 marks, search", lambda: search_and_mark().top(20)
    yield "the same with matches", lambda: search_and_mark().matches()
    yield "search and explain", lambda: (started := search()).explain(started.top(20)[5])
    yield (
        "save and resume",
        lambda: (
            search_and_mark().save(temporary_directory / "s.json"),
            index.resume(temporary_directory / "s.json").top(20),
        ),
    )
    if text:
        yield "words", lambda: index.search(text=text, method=method).top(20)
        yield "words and box", lambda: search(text=text, box=BOX).top(20)


def generate_commands(index, method, text, temporary_directory):
    location, (query, relevant, irrelevant) = [index.folder, "--index", index.path], index.get_hits([7, 8, 9])
    search = ["search", *location, *(["--method", method] if method else [])]
    by_image = [*search, "--image", index.folder / query.path]
    yield "--version", ["--version"]
    yield "info", ["info", *location]
    yield "whole image", by_image
    yield "box", [*by_image, "--box", ",".join(map(str, BOX))]
    yield "marks", [*by_image, "--relevant", relevant.path, "--irrelevant", irrelevant.path]
    yield "contact sheet", [*by_image, "--sheet", temporary_directory / "sheet.png"]
    if text:
        yield "words", [*search, "--text", text]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--index", type=Path)
    parser.add_argument("--method")
    parser.add_argument("--text")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        context = Index.open(args.directory, args.index), args.method, args.text, Path(temporary_directory)
        for name, action in generate_api_actions(*context):
            cold_seconds, (warm_seconds,) = time_call(action), time_interleaved(action, repeats=REPEATS)
            print(f"{name:28}{1e3 * warm_seconds:8.1f}, at first {1e3 * cold_seconds:6.0f}", flush=True)
        for name, arguments in generate_commands(*context):
            (elapsed,) = time_interleaved(partial(run_python, "-m", "cbirfw", *arguments), repeats=3)
            print(f"cbirfw: {name:20}{1e3 * elapsed:8.0f}", flush=True)
