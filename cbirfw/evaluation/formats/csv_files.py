"""The reader for CSV ground truth: classes, boxes, or per-query relevance judgements.

It finds the header and the delimiter, assigns a role such as "image" or "class" to each column, and
converts each row to annotations.
"""

import csv
import io
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Literal

from cbirfw.core.boxes import Box
from cbirfw.errors import InputError
from cbirfw.evaluation.formats.ground_truth import (
    Annotation,
    GroundTruth,
    ReadOptions,
    normalize_label,
    parse_boolean,
    parse_number,
    read_text,
    to_corners,
)
from cbirfw.evaluation.metrics import JUNK

_DELIMITERS = ",;\t|"
_MAX_TITLE_LINES = 100
XYXY_COLUMNS, XYWH_COLUMNS = ("xmin", "ymin", "xmax", "ymax"), ("x", "y", "width", "height")
_NAMES_BY_ROLE = {
    "image": ["image", "file", "filename", "path", "imagename", "imagepath", "filepath"],
    "class": ["class", "label", "category", "classname"],
    "query": ["query", "queryimage", "querypath"],
    "relevance": ["relevance", "grade", "relevant"],
    "split": ["split"],
    "junk": ["junk", "difficult", "iscrowd", "ignore"],
}
_ROLE_BY_NAME = {name: role for role, names in _NAMES_BY_ROLE.items() for name in names}
_BOX_COLUMN_SETS = [
    (XYXY_COLUMNS, XYXY_COLUMNS),
    (("x0", "y0", "x1", "y1"), XYXY_COLUMNS),
    (("x1", "y1", "x2", "y2"), XYXY_COLUMNS),
    (("left", "top", "right", "bottom"), XYXY_COLUMNS),
    (("x", "y", "w", "h"), XYWH_COLUMNS),
    (XYWH_COLUMNS, XYWH_COLUMNS),
    (("left", "top", "width", "height"), XYWH_COLUMNS),
    (("xmin", "ymin", "width", "height"), XYWH_COLUMNS),
]
"""The accepted names of the four box columns, and their roles. The first complete set is used."""
_IMAGE_ROLE_BY_SPLIT: dict[str, Literal["query", "database"]] = {
    **dict.fromkeys(["query", "queries", "probe"], "query"),
    **dict.fromkeys(["database", "db", "gallery", "index"], "database"),
}

type _Cells = Mapping[str, str]
"""The cells of one row, by column role."""
type _Record = tuple[str, dict[str, str]]
"""The location of a row, and its cells."""


def read_csv_annotations(file: Path, options: ReadOptions) -> GroundTruth:
    """Read `file`. Invalid rows are recorded in the result's `problems`."""
    ground_truth = GroundTruth(
        "CSV", [file], [file.parent, file.parent / "images"], one_based=options.one_based
    )
    records = list(_read_records(ground_truth, options))
    if not (records or ground_truth.problems):
        raise InputError(f"{file} has no rows below its header")
    if options.split is not None:
        records = _select_split(file, records, options.split)
    elif records and "split" in records[0][1] and not any(_get_image_role(cells) for _, cells in records):
        raise InputError(
            f"{file} has the splits {_format_splits(records)}, but not query and database; "
            "evaluate on one with --split NAME, or on all with --column split="
        )
    judgements: dict[tuple[str, str], Annotation] = {}
    queries: dict[str, Annotation] = {}
    for location, cells in records:
        with ground_truth.collect_errors(location):
            box = _parse_box(cells, options.one_based)
            if "query" in cells:
                query, annotation = _parse_judgement_row(location, cells, box)
                previous = judgements.setdefault((annotation.label, annotation.image), annotation)
                if previous.grade != annotation.grade:
                    raise InputError(f"{previous.location} gives this query and image another relevance")
                queries.setdefault(query.label, query)
            else:
                ground_truth.annotations.append(_parse_class_row(location, cells, box))
    annotations = [*queries.values(), *judgements.values(), *_merge_label_variants(ground_truth.annotations)]
    ground_truth.annotations = annotations if queries else annotations + _find_global_junk(annotations)
    return ground_truth


def _parse_rows(file: Path, text: str, overrides: Mapping[str, str | None]) -> list[tuple[int, list[str]]]:
    """Return (line number, cells) for the header and for each non-blank row below it."""
    lines = io.StringIO(text).readlines()
    for header_index, line in enumerate(lines[:_MAX_TITLE_LINES]):
        for delimiter in _DELIMITERS:
            truncated_line = line[: csv.field_size_limit()]
            cells = next(csv.reader([truncated_line], delimiter=delimiter, skipinitialspace=True), [])
            if _is_header(cells, overrides):
                return list(_iterate_rows(file, lines[header_index:], header_index, delimiter))
    raise InputError(
        f"{file} has no header such as image,class or query,image,relevance; "
        "if its columns have other names, give them as in --column image=NAME class=NAME"
    )


def _iterate_rows(
    file: Path, lines: list[str], header_index: int, delimiter: str
) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line_number, delimiter_count = header_index + 1, lines[0].count(delimiter)
    try:
        for row in reader:
            # Two stray quotes would parse as one valid cell that spans all rows between them.
            if any(line.count(delimiter) >= delimiter_count for cell in row for line in cell.split("\n")[1:]):
                raise csv.Error("the cell spans the following rows")
            if any(cells := [cell.strip() for cell in row]):
                yield line_number, cells
            line_number = header_index + reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{file}, line {line_number}: a quote is not closed where its cell ends ({error})"
        ) from None


def _validate_overrides(overrides: Mapping[str, str | None]) -> None:
    known_roles = [*_NAMES_BY_ROLE, *XYXY_COLUMNS, *XYWH_COLUMNS]
    if unknown := [role for role in overrides if role not in known_roles]:
        raise InputError(f"there is no column role {unknown[0]!r}; choose from {', '.join(known_roles)}")


def _is_header(cells: Sequence[str], overrides: Mapping[str, str | None]) -> bool:
    roles = set(map(_ROLE_BY_NAME.get, _apply_overrides(cells, overrides)))
    return "image" in roles and bool(roles & {"class", "query"})


def _resolve_roles(header: Sequence[str], overrides: Mapping[str, str | None]) -> list[str]:
    """Return each column's role, or "" if it is ignored. `overrides` is `Dataset.load`'s `columns`."""
    header_names = set(map(_normalize_name, header))
    if missing := [name for name in overrides.values() if name and _normalize_name(name) not in header_names]:
        raise InputError(f"it has no column {missing[0]!r}")
    names = _apply_overrides(header, overrides)
    known_roles = _ROLE_BY_NAME | _resolve_box_columns(set(names))
    roles = [known_roles.get(name, "") for name in names]
    if "query" in roles:  # Per-query judgements make the class and split columns redundant.
        roles = ["" if role in ("class", "split") else role for role in roles]
        if "relevance" not in [*roles, *overrides] and any(
            name and not role for name, role in zip(names, roles, strict=True)
        ):
            raise InputError(
                "name the relevance with --column relevance=NAME, or relevance= if every row is relevant"
            )
    if duplicates := [role for role in roles if role and roles.count(role) > 1]:
        raise InputError(
            f"it has two columns for the {duplicates[0]}; choose one with --column {duplicates[0]}=NAME"
        )
    return roles


def _normalize_name(cell: str) -> str:
    return re.sub(r"[\W_]", "", cell.lower())


def _apply_overrides(header: Sequence[str], overrides: Mapping[str, str | None]) -> list[str]:
    """Return the normalised column names. An override is renamed to its role, and other aliases to ""."""
    renamed = {_normalize_name(name): role for role, name in overrides.items() if name}
    keys = map(_normalize_name, header)
    return [renamed.get(key) or ("" if _ROLE_BY_NAME.get(key, key) in overrides else key) for key in keys]


def _resolve_box_columns(names: set[str]) -> dict[str, str]:
    """Return the role of each of the four box columns among `names`, or {} if there is no box."""
    box_names, roles = max(_BOX_COLUMN_SETS, key=lambda box: len(names & set(box[0])))
    if not (missing := [name for name in box_names if name not in names]):
        return dict(zip(box_names, roles, strict=True))
    # Two matching names may be unrelated to a box, such as the image's width and height.
    if len(missing) == 1 or names & set(XYXY_COLUMNS):
        raise InputError(f"it has no column {missing[0]}")
    return {}


def _read_records(ground_truth: GroundTruth, options: ReadOptions) -> Iterator[_Record]:
    """Yield the data rows, and record ignored columns and overlong rows in `ground_truth`."""
    (file,) = ground_truth.files
    _validate_overrides(options.columns)
    (_, header), *rows = _parse_rows(file, read_text(file, options.encoding), options.columns)
    try:
        roles = _resolve_roles(header, options.columns)
    except InputError as error:
        raise InputError(f"{file}: {error}") from None
    ground_truth.ignored_columns = [
        name for name, role in zip(header, roles, strict=True) if name and not role
    ]
    for line_number, row in rows:
        location = f"{file.name}, line {line_number}"
        if any(row[len(header) :]):
            ground_truth.problems.append(
                f"{location}: more cells than the header; quote a cell that contains the delimiter"
            )
        elif row != header:
            padded_cells = zip(roles, [*row, *[""] * len(header)], strict=False)
            yield location, {role: cell for role, cell in padded_cells if role}


def _format_splits(records: list[_Record]) -> str:
    return ", ".join(list(dict.fromkeys(repr(cells["split"]) for _, cells in records))[:10])


def _select_split(file: Path, records: list[_Record], split: str) -> list[_Record]:
    """Return the records of `split` without their split cell, so that each is both query and database."""
    if not all("split" in cells for _, cells in records):
        raise InputError(f"{file} has no column split")
    if not any(cells["split"].lower() == split.lower() for _, cells in records):
        raise InputError(f"{file} has no split {split!r}; choose from {_format_splits(records)}")
    return [(location, cells) for location, cells in records if cells.pop("split").lower() == split.lower()]


def _get_image_role(cells: _Cells) -> Literal["query", "database", "both"] | None:
    return _IMAGE_ROLE_BY_SPLIT.get(cells["split"].lower()) if "split" in cells else "both"


def _parse_class_row(location: str, cells: _Cells, box: Box | None) -> Annotation:
    if not (image_role := _get_image_role(cells)):
        raise InputError(f"the split {cells['split']!r} is neither query nor database")
    label = normalize_label(cells["class"])
    if image_role == "query" and not label:
        raise InputError("a query needs a class")
    image = _require_cell(cells, "image")
    grade = _parse_grade(cells, is_required=bool(label) and image_role != "query")
    return Annotation(location, image, label, box, grade, image_role)


def _parse_judgement_row(location: str, cells: _Cells, box: Box | None) -> tuple[Annotation, Annotation]:
    """Return the query, to which `box` belongs, and the relevance judgement of one image for it."""
    query, image = (os.path.normpath(_require_cell(cells, role)) for role in ("query", "image"))
    name = query + (f" ({', '.join(f'{corner:g}' for corner in box)})" if box else "")
    judgement = Annotation(
        location, image, name, grade=_parse_grade(cells, is_required=True), role="database"
    )
    return Annotation(location, query, name, box, role="query"), judgement


def _require_cell(cells: _Cells, role: str) -> str:
    if not cells[role]:
        raise InputError(f"the {role} is empty")
    return cells[role]


def _parse_grade(cells: _Cells, is_required: bool) -> float | None:
    if parse_boolean("junk", cells.get("junk", "")) or cells.get("relevance", "").lower() == "junk":
        return JUNK
    if "relevance" not in cells or not (is_required or cells["relevance"]):
        return None
    if (grade := parse_number("relevance", _require_cell(cells, "relevance"))) < 0:
        raise InputError(f"relevance must be a non-negative number or 'junk', not {cells['relevance']!r}")
    return grade


def _parse_box(cells: _Cells, one_based: bool) -> Box | None:
    names = XYWH_COLUMNS if "width" in cells else XYXY_COLUMNS
    if not any(cells.get(name) for name in names):
        return None
    return to_corners(
        [parse_number(name, _require_cell(cells, name)) for name in names], "width" in cells, one_based
    )


def _merge_label_variants(annotations: list[Annotation]) -> list[Annotation]:
    """Replace variants such as "cat", "Cat." and a full-width "cat" with the most frequent spelling."""

    def get_label_key(label: str) -> str:
        return unicodedata.normalize("NFKC", label).casefold().rstrip(".\0") or label

    rarest_first = reversed(Counter(a.label for a in annotations).most_common())
    canonical_labels = {get_label_key(label): label for label, _ in rarest_first}
    return [a._replace(label=canonical_labels[get_label_key(a.label)]) for a in annotations]


def _find_global_junk(annotations: list[Annotation]) -> list[Annotation]:
    """Return an unlabelled JUNK annotation for each image whose rows are all junk and have no box."""
    non_junk_images = {a.image for a in annotations if a.box or not a.is_junk}
    return [a._replace(label="") for a in annotations if a.label and a.image not in non_junk_images]
