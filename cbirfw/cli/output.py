"""The commands' input and output: standard streams, progress bars, hit tables and output files."""

import filecmp
import io
import json
import os
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, replace
from datetime import datetime
from functools import cache
from io import BytesIO
from itertools import count
from pathlib import Path
from textwrap import shorten
from typing import TYPE_CHECKING

from PIL import Image

from cbirfw import Hit, Index, Info, InputError, Search
from cbirfw.core.boxes import FULL_BOX
from cbirfw.core.output import (
    ProgressCallback,
    escape_unprintable,
    format_byte_count,
    format_csv,
    write_atomically,
)
from cbirfw.core.paths import resolve_path
from cbirfw.exports import format_hit_label, format_hits_csv

if TYPE_CHECKING:
    import rich.progress

MAX_STDIN_BYTES = 500 * 10**6
_MAX_CAMERA_WIDTH = 30  # characters


@contextmanager
def guard_streams() -> Iterator[None]:
    """Reopen closed streams, and flush stdout on exit, so that a write error is raised here and only once."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:  # It was closed, as by `>&-`.
            setattr(sys, name, os.fdopen(os.open(os.devnull, os.O_RDWR), mode))
    if isinstance(sys.stdout, io.TextIOWrapper):  # Under cron, the encoding may be ASCII.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        yield
    finally:
        try:
            sys.stdout.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            raise


def write_stdout(data: bytes) -> None:
    """Write `data` in binary mode. In text mode, Windows would change the encoding and line endings."""
    sys.stdout.flush()
    sys.stdout.buffer.write(data)


def read_stdin() -> bytes:
    if sys.stdin.isatty() or not (data := sys.stdin.buffer.read(MAX_STDIN_BYTES + 1)):
        raise InputError("'-' reads from stdin, but stdin is empty or a terminal")
    if len(data) > MAX_STDIN_BYTES:
        raise InputError(
            f"stdin exceeds the limit of {MAX_STDIN_BYTES // 10**6} MB; pass a file name instead"
        )
    return data


@contextmanager
def show_progress(quiet: bool = False) -> Iterator[ProgressCallback | None]:
    """Yield a callback that draws a progress bar; None if `quiet` or if stderr is not a terminal."""
    with ExitStack() as stack:

        @cache
        def get_display() -> rich.progress.Progress:
            # Imported lazily: rich is slow to import, and most searches report no progress.
            from rich import console, progress

            columns = (*progress.Progress.get_default_columns(), progress.MofNCompleteColumn())
            display = progress.Progress(*columns, console=console.Console(stderr=True), transient=True)
            return stack.enter_context(display)

        def update_progress(stage: str, completed: int, total: int) -> None:
            display = get_display()
            if not display.tasks or display.tasks[0].description != stage:
                for task in display.task_ids:
                    display.remove_task(task)
                display.add_task(stage)
            display.update(display.task_ids[0], completed=completed, total=total)

        yield update_progress if sys.stderr.isatty() and not quiet else None


class HitPrinter:
    """Prints hits with their metadata, ranked from `first_rank`, with boxes in pixels or in fractions."""

    def __init__(self, index: Index, hits: Sequence[Hit], first_rank: int, in_pixels: bool) -> None:
        self._infos, self._first_rank = [index.info(hit) for hit in hits], first_rank
        self._hits = list(map(_convert_box_to_pixels, hits, self._infos, strict=True) if in_pixels else hits)
        coordinate_format = "{:.0f}" if in_pixels else "{:.2f}"
        self._box_labels = [
            ""
            if hit.box == FULL_BOX
            else "  at " + ",".join(map(coordinate_format.format, converted_hit.box))
            for hit, converted_hit in zip(hits, self._hits, strict=True)
        ]

    def print_table(self) -> None:
        """Print aligned columns, omitting empty ones. The path is last, since its length varies most."""
        columns = [
            [f"{info.taken:%Y-%m-%d}" if info.taken else "" for info in self._infos],
            [
                shorten(escape_unprintable(info.camera), _MAX_CAMERA_WIDTH, placeholder="...")
                for info in self._infos
            ],
            [f"{info.width}x{info.height}" for info in self._infos],
            [format_byte_count(info.bytes) for info in self._infos],
        ]
        widths = [max(map(len, column), default=0) for column in columns]
        for i, hit in enumerate(self._hits):
            cells = [f"{self._first_rank + i:3}", f"{hit.distance:<9.4g}"]
            cells += [column[i].ljust(width) for column, width in zip(columns, widths, strict=True) if width]
            print(*cells, format_hit_label(hit) + self._box_labels[i], sep="  ")

    def print_json(self) -> None:
        records = [asdict(hit) | info._asdict() for hit, info in zip(self._hits, self._infos, strict=True)]
        print(json.dumps(records, default=datetime.isoformat))

    def print_csv(self) -> None:
        write_stdout(format_hits_csv(self._hits, self._first_rank, self._infos).encode())


def list_hit_files(index: Index, hits: Sequence[Hit]) -> list[Path]:
    """Return the absolute paths of the hits' files, in order. A multi-page file occurs once."""
    return [index.folder / path for path in dict.fromkeys(hit.path for hit in hits)]


def print_paths(files: Sequence[Path], end: str) -> None:
    """Print each path and `end`, as file-system bytes, or escaped if stdout is a terminal."""
    paths = list(map(_format_shell_path, files))
    if sys.stdout.isatty():
        print("".join(escape_unprintable(path) + end for path in paths), end="")
    elif invalid_paths := [path for path in paths if end in path]:
        raise InputError(f"the path {invalid_paths[0]!r} contains a line break; use -0")
    else:
        write_stdout(b"".join(os.fsencode(path + end) for path in paths))


def _format_shell_path(file: Path) -> str:
    """Return `file` relative to the working directory if it is below it, and otherwise absolute."""
    if not file.is_relative_to(working_directory := resolve_path(".")):
        return str(file)
    path = str(file.relative_to(working_directory))
    return os.path.join(".", path) if path.startswith("-") else path  # Avoid parsing as an option.


def _convert_box_to_pixels(hit: Hit, info: Info) -> Hit:
    x0, y0, x1, y1 = (
        round(fraction * side) for fraction, side in zip(hit.box, (info.width, info.height) * 2, strict=True)
    )
    return replace(hit, box=(x0, y0, x1, y1))


def write_contact_sheet(sheet: Image.Image, file: Path) -> None:
    if file.suffix.lower() not in (".png", ".jpg", ".jpeg", ".pdf"):
        raise InputError(f"a contact sheet is a .png, .jpg or .pdf file, not {file.name!r}")
    sheet.save(data := BytesIO(), Image.registered_extensions()[file.suffix.lower()])
    write_atomically(file, data.getvalue())


def write_labels(
    index: Index, search: Search, matches: Sequence[Hit] | None, class_name: str, file: Path
) -> None:
    """Write a CSV file that labels `matches` or, if that is None, the marks and the query images.

    Relevant images get `class_name`. Irrelevant ones need not be similar, so each gets a singleton class,
    which `evaluate` never uses as a query.
    """
    relevance_by_path = (
        _get_relevance_by_path(search) if matches is None else {hit.path: True for hit in matches}
    )
    numbers = count(1)
    rows = [
        [str(index.folder / path), class_name if relevant else f"not {class_name} ({next(numbers)})"]
        for path, relevant in sorted(relevance_by_path.items(), key=lambda item: not item[1])
        if (index.folder / path).exists()
    ]
    write_atomically(file, format_csv([["image", "class"], *rows]).encode())


def _get_relevance_by_path(search: Search) -> dict[str, bool]:
    """Return whether each marked path is relevant. A query image is, unless it is marked otherwise."""
    state, missing_marks = search.state, search.missing
    marks = [mark for mark in state.marks if mark not in missing_marks]
    if not any(mark.relevant for mark in marks):
        raise InputError("--labels needs an image that is marked as relevant")
    relevance_by_path = {image.path: True for image in state.images if not image.outside}
    relevance_by_path |= {mark.path: False for mark in marks}
    return relevance_by_path | {mark.path: True for mark in marks if mark.relevant}


def copy_files(files: Sequence[Path], directory: Path) -> int:
    """Copy `files` into `directory`, and return the number copied.

    Nothing is overwritten: an identical file is skipped, and a conflicting name gets a numeric suffix.
    """
    try:
        directory.mkdir(parents=True, exist_ok=True)
        return sum(_copy_without_overwriting(file, directory) for file in files)
    except OSError as error:
        file_name = error.filename or "a file"
        raise InputError(f"cannot copy to {directory}: {error.strerror}: {file_name}") from None


def _copy_without_overwriting(file: Path, directory: Path) -> bool:
    destination, numbers = directory / file.name, count(2)
    while not _create_exclusive(destination):
        if destination.is_file() and filecmp.cmp(file, destination, shallow=False):
            return False
        destination = directory / f"{file.stem}-{next(numbers)}{file.suffix}"
    try:
        shutil.copyfile(file, destination)
    except BaseException:
        destination.unlink()
        raise
    with suppress(OSError):  # Some file systems, such as FAT, have no permissions.
        shutil.copystat(file, destination)
    return True


def _create_exclusive(file: Path) -> bool:
    """Create an empty file with mode 0o600. Return False if the name exists, even as a dangling symlink."""
    try:
        file.touch(0o600, exist_ok=False)
    except FileExistsError:
        return False
    return True
