"""The data model that all ground-truth readers produce, and their shared parsers for text values."""

import math
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from cbirfw.core.boxes import Box
from cbirfw.errors import InputError
from cbirfw.evaluation.metrics import JUNK

_MAX_REPORTED_PROBLEMS = 20
_TRUE_TEXTS, _FALSE_TEXTS = ("1", "true", "yes", "y", "x", "junk"), ("", "0", "false", "no", "n")


class Annotation(NamedTuple):
    """A label, box or relevance judgement of one image."""

    location: str
    """The file and line, for error messages."""
    image: str
    label: str = ""
    """The class or, with per-query judgements, the query's name. Empty for an unlabelled image."""
    box: Box | None = None
    """In zero-based pixels as read; in fractions of the upright image within a `Dataset`."""
    grade: float | None = None
    """The stated relevance: non-negative, or JUNK. JUNK without a label applies to all queries."""
    role: Literal["query", "database", "both"] = "both"
    size: tuple[float, float] | None = None
    """The width and height of the image at annotation time, if the file states them."""

    @property
    def is_junk(self) -> bool:
        return self.grade == JUNK


class InvalidRowsError(InputError):
    """The ground truth has invalid rows. `problems` lists all of them; the message may be truncated."""

    def __init__(self, problems: Sequence[str]) -> None:
        self.problems = list(problems)
        self.advice = f"fix the {len(problems):,} bad row(s), or skip them with --skip-bad-rows"
        ellipsis = ["..."] if problems[_MAX_REPORTED_PROBLEMS:] else []
        super().__init__("; ".join([*problems[:_MAX_REPORTED_PROBLEMS], *ellipsis, self.advice]))


@dataclass(frozen=True)
class ReadOptions:
    """The options of `Dataset.load` that the readers need."""

    images: Path | None = None
    split: str | None = None
    columns: Mapping[str, str | None] = field(default_factory=dict)
    encoding: str = "utf-8"
    one_based: bool = False
    format: str | None = None

    def __post_init__(self) -> None:
        try:
            b" ".decode(self.encoding, "ignore")
        except LookupError:
            raise InputError(f"there is no text encoding {self.encoding!r}") from None

    def reject_options(self, format: str, *options: str) -> None:
        """Raise `InputError` if one of `options` is set, since `format` would silently ignore it."""
        if set_options := [option for option in options if getattr(self, option)]:
            raise InputError(f"{set_options[0]} does not apply to {format}")


@dataclass
class GroundTruth:
    """The parsed annotation files. The image names are unresolved until `locate_images` has run."""

    format: str
    files: list[Path]
    """The files that were read."""
    base_directories: list[Path]
    """The directories that the image names may be relative to, in search order."""
    name: str = ""
    annotations: list[Annotation] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    """An error message for each invalid row."""
    ignored_columns: list[str] = field(default_factory=list)
    one_based: bool = False
    measure: str | None = None
    """The official measure of a benchmark."""
    counts_query: bool = False
    """Whether the benchmark counts the query image as a result."""
    crops_query: bool = False
    """Whether the benchmark crops the query image to its box."""
    has_normalized_boxes: bool = False
    """Whether the boxes are in fractions of the image instead of pixels."""
    splits: list[str] = field(default_factory=list)
    """The names of the split directories that the annotations come from."""

    @contextmanager
    def collect_errors(self, location: str) -> Iterator[None]:
        """Append an `InputError` to `problems` and suppress it, so that all invalid rows are reported."""
        try:
            yield
        except InputError as error:
            self.problems.append(f"{location}: {error}")


def read_text(file: Path, encoding: str) -> str:
    try:
        return file.read_text(encoding).removeprefix("\ufeff")
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}") from None
    except UnicodeError:
        advice = "save it as UTF-8, or name its encoding, as in --encoding cp1252 or utf-16"
        raise InputError(f"{file} is not {encoding.upper()} text; {advice}") from None


def normalize_label(label: str) -> str:
    """Return `label` in Unicode NFC, with each run of whitespace replaced by one space."""
    return unicodedata.normalize("NFC", " ".join(label.split()))


def parse_number(field_name: str, text: str) -> float:
    """Parse a finite number with a decimal point or a decimal comma. Errors mention `field_name`."""
    if re.fullmatch(r"[1-9]\d?,\d{3}", text):
        raise InputError(f"the {field_name} {text!r} is ambiguous; remove any thousands separator")
    try:
        if math.isfinite(value := float(text.replace(",", "."))):
            return value
    except ValueError:
        pass
    raise InputError(f"the {field_name} {text!r} is not a number")


def parse_boolean(field_name: str, text: str) -> bool:
    """Parse a flag as spreadsheets and annotation tools write it. An empty `text` is False."""
    with suppress(ValueError):
        text = f"{float(text):g}"
    if text.lower() not in _TRUE_TEXTS + _FALSE_TEXTS:
        raise InputError(f"{field_name} must be 1 or 0, not {text!r}")
    return text.lower() in _TRUE_TEXTS


def to_corners(values: Sequence[float], has_size: bool = False, one_based: bool = False) -> Box:
    """Return zero-based corners from (xmin, ymin, xmax, ymax) or, if `has_size`, (x, y, width, height).

    With `one_based`, as in PASCAL VOC, (xmax, ymax) is the last pixel inside the box.
    """
    x, y, third, fourth = values
    x, y = x - one_based, y - one_based
    return (x, y, x + third, y + fourth) if has_size else (x, y, third, fourth)
