"""Validation and parsing of user arguments: integers, file names, weights and date ranges."""

import calendar
import filecmp
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import date, datetime, time
from numbers import Integral
from pathlib import Path

from cbirfw.core.paths import PathLike
from cbirfw.errors import InputError

type Weights = Mapping[str, float] | Sequence[float]
"""Weights by feature or region name, or one weight for each feature in order."""

_DATE_PATTERN = re.compile(r"(\d{4})(?:[-/:](\d\d?)(?:[-/:](\d\d?))?)?")


def validate_integer(value: object, description: str, minimum: int | None = 1) -> int:
    """Return `value` as an int, or raise InputError that names it by `description`."""
    if not isinstance(value, Integral) or (minimum is not None and int(value) < minimum):
        bound = "" if minimum is None else f" of at least {minimum}"
        raise InputError(f"{description} must be a whole number{bound}, not {value!r}")
    return int(value)


def is_explicit_path(name: PathLike) -> bool:
    """Return whether `name` is absolute or begins with "./" or "../"."""
    return os.path.isabs(name) or os.fspath(name).replace(os.sep, "/").startswith(("./", "../"))


def check_unambiguous(name: PathLike, image_directory: Path) -> None:
    """Raise InputError if `name` is one file in the working directory and another in `image_directory`."""
    if is_explicit_path(name) or not os.path.isfile(name):
        return
    local_file, collection_file = os.path.abspath(name), os.fspath(image_directory / name)
    with suppress(OSError):
        if os.path.samefile(local_file, collection_file) or filecmp.cmp(local_file, collection_file, False):
            return
    raise InputError(
        f"{os.fspath(name)!r} is ambiguous: {local_file!r} in the working directory and "
        f"{collection_file!r} in the collection are different files; give the absolute path of one"
    )


def validate_weights(weights: Weights | None) -> dict[str, float] | tuple[float, ...] | None:
    """Return finite, non-negative `weights` as a dict or tuple of floats, or raise InputError."""
    if weights is None:
        return None
    try:
        numbers = tuple(map(float, weights.values() if isinstance(weights, Mapping) else weights))
    except TypeError, ValueError:
        numbers = ()
    if isinstance(weights, str | bytes) or not (numbers or (isinstance(weights, Mapping) and not weights)):
        raise InputError(f"weights are numbers, in a list or by name, not {weights!r}")
    if not all(0 <= number < 1e12 for number in numbers):
        raise InputError(f"weights must be finite and not negative: {weights!r}")
    return dict(zip(map(str, weights), numbers, strict=True)) if isinstance(weights, Mapping) else numbers


def parse_date_range(text: str) -> tuple[datetime, datetime]:
    """Return the inclusive bounds of `text`: 2019, 2019-06, 2019-06-21, or a range A..B, A.. or ..B."""
    start, separator, end = (part.strip() for part in text.partition(".."))
    first = _parse_period(start)[0] if start or not separator else date.min
    last = _parse_period(end if separator else start)[1] if end or not separator else date.max
    if first > last:
        raise InputError(f"the range {text!r} ends before it starts")
    return datetime.combine(first, time.min), datetime.combine(last, time.max)


def _parse_period(text: str) -> tuple[date, date]:
    """Return the first and last day of the year, month or day `text`."""
    if not (match := _DATE_PATTERN.fullmatch(text)):
        raise InputError(f"{text!r} is not a date; write 2019, 2019-06, 2019-06-21, or a range A..B of these")
    year, month, day = match.groups()
    try:
        first = date(int(year), int(month or 1), int(day or 1))
    except ValueError as error:
        raise InputError(f"{text!r} is not a date: {error}") from None
    last_month = int(month or 12)
    last_day = int(day or calendar.monthrange(first.year, last_month)[1])
    return first, date(first.year, last_month, last_day)
