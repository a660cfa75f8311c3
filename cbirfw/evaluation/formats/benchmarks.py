"""Readers for the instance-retrieval benchmarks, in the directory layouts that their authors published."""

import re
from collections.abc import Iterator
from pathlib import Path

from cbirfw.errors import InputError
from cbirfw.evaluation.formats.ground_truth import (
    Annotation,
    GroundTruth,
    ReadOptions,
    parse_number,
    read_text,
    to_corners,
)
from cbirfw.evaluation.metrics import JUNK, TOP_4, TRAPEZOID_MAP

_UNSUPPORTED_OPTIONS = ("split", "columns", "one_based")
_OXFORD_GRADES = {"junk": JUNK, "ok": None, "good": None}
"""Good and ok images are equally relevant."""


def read_oxford(directory: Path, options: ReadOptions) -> GroundTruth | None:
    """Read Oxford5k or Paris6k (Philbin et al. 2007, 2008): four text files per query. None if absent."""
    files = sorted([*directory.glob("*_query.txt"), *directory.glob("*/*_query.txt")])
    if not files:
        return None
    if len(query_directories := sorted({str(file.parent) for file in files})) > 1:
        raise InputError(
            f"both {query_directories[0]} and {query_directories[1]} contain query files; "
            "give one of them, and the image directory with --images"
        )
    options.reject_options("Oxford and Paris", *_UNSUPPORTED_OPTIONS)
    base = options.images or directory
    images = {file.stem: str(file) for file in sorted(base.rglob("[!.]*.jpg"))}
    if not images:
        raise InputError(f"there is no .jpg file in {base}; give the image directory with --images")
    ground_truth = GroundTruth(
        "Oxford/Paris",
        files.copy(),
        [base],
        directory.name,
        measure=TRAPEZOID_MAP,
        counts_query=True,
        crops_query=True,
    )
    ground_truth.annotations += [Annotation(name, file, role="database") for name, file in images.items()]
    for file in files:
        label = file.name.removesuffix("_query.txt")
        fields = read_text(file, options.encoding).split()
        with ground_truth.collect_errors(file.name):
            if len(fields) != 5:
                raise InputError("expected an image name and four coordinates")
            name = fields[0].removeprefix("oxc1_")  # Only Oxford's query files have this prefix.
            box = to_corners([parse_number("corner", word) for word in fields[1:]])
            ground_truth.annotations.append(
                Annotation(file.name, images.get(name, name), label, box, role="query")
            )
        for list_name, grade in _OXFORD_GRADES.items():
            ground_truth.files.append(list_file := file.with_name(f"{label}_{list_name}.txt"))
            for name in read_text(list_file, options.encoding).split():
                ground_truth.annotations.append(
                    Annotation(list_file.name, images.get(name, name), label, None, grade, "database")
                )
    return ground_truth


def read_holidays(directory: Path, options: ReadOptions) -> GroundTruth | None:
    """Read INRIA Holidays (Jégou et al. 2008): 123401.jpg and so on are relevant to the query 123400.jpg."""
    files = _find_numbered_files(directory, r"1\d{5}\.jpg")
    if not any(file.stem.endswith("00") for file in files):
        return None
    options.reject_options("INRIA Holidays", "images", *_UNSUPPORTED_OPTIONS)
    ground_truth = GroundTruth("INRIA Holidays", [], [directory], directory.name, measure=TRAPEZOID_MAP)
    for file in files:
        annotation = Annotation(file.name, str(file), file.stem[:4], role="database")
        ground_truth.annotations += (
            [annotation, annotation._replace(role="query")] if file.stem.endswith("00") else [annotation]
        )
    return ground_truth


def read_ukbench(directory: Path, options: ReadOptions) -> GroundTruth | None:
    """Read UKBench (Nistér and Stewénius 2006): each four consecutive images show one object."""
    if not (files := _find_numbered_files(directory, r"ukbench\d{5}\.jpg")):
        return None
    options.reject_options("UKBench", "images", *_UNSUPPORTED_OPTIONS)
    annotations = [Annotation(file.name, str(file), f"{int(file.stem[-5:]) // 4:04}") for file in files]
    return GroundTruth(
        "UKBench", [], [directory], directory.name, annotations, measure=TOP_4, counts_query=True
    )


def _find_numbered_files(directory: Path, pattern: str) -> list[Path]:
    """Return the JPEG files if all match `pattern` and share one directory, which rules out classes."""
    files: list[Path] = []
    for file in _glob_jpeg_files(directory):
        if not re.fullmatch(pattern, file.name) or (files and file.parent != files[0].parent):
            return []
        files.append(file)
    return sorted(files)


def _glob_jpeg_files(directory: Path) -> Iterator[Path]:
    yield from directory.glob("[!.]*.jpg")
    # UKBench ships thumbnails of its images beside the directory `full`.
    yield from directory.glob("full/[!.]*.jpg" if (directory / "full").is_dir() else "[!.]*/[!.]*.jpg")
