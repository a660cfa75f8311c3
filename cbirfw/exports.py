"""Export hits, marks and duplicate groups as CSV, JSON, a contact sheet or a zip archive."""

import json
import shutil
import textwrap
import zipfile
from collections.abc import Iterable, Sequence
from io import BytesIO
from itertools import count
from pathlib import Path
from typing import IO, Any

from PIL import Image, ImageDraw

from cbirfw import Copy, Hit, Index, Info, Mark
from cbirfw.core.boxes import FULL_BOX
from cbirfw.core.output import escape_unprintable, format_csv
from cbirfw.errors import InputError
from cbirfw.images.captions import draw_caption
from cbirfw.images.tiling import locate_on_thumbnail

MAX_SHEET_IMAGES = 1000
_CELL_SIDE, _LINE_HEIGHT, _GAP = 200, 15, 10  # pixels
_CELL_COLOUR = "#f0f1f3"
_COPY_FIELDS: tuple[str, ...] = ("path", "differences", "width", "height", "bytes", "taken", "modified")
_COPY_FIELDS += ("is_redundant", "keep_reason", "replacement")

DuplicateGroups = Sequence[Sequence[Copy]]


def format_hits_csv(
    hits: Sequence[Hit], first_rank: int = 1, infos: Sequence[Info] | None = None, folder: Path | None = None
) -> str:
    """Return CSV with a row for each hit, ranked from `first_rank`.

    `infos`, one for each hit, adds the metadata columns. `folder` adds a column with the image directory.
    """
    header = ["rank", "path", "page", "distance", "x0", "y0", "x1", "y1"]
    rows: list[list[object]] = [
        [rank, hit.path, hit.page, hit.distance, *hit.box] for rank, hit in enumerate(hits, first_rank)
    ]
    if infos is not None:
        header += Info._fields
        rows = [[*row, *info] for row, info in zip(rows, infos, strict=True)]
    return _format_table(header, rows, folder)


def format_marks_csv(marks: Sequence[Mark], folder: Path | None = None) -> str:
    """Return CSV with a row for each mark. `folder` adds a column with the image directory."""
    return _format_table(
        ["path", "page", "grade"], ([mark.path, mark.page, mark.grade] for mark in marks), folder
    )


def format_duplicates_csv(groups: DuplicateGroups, folder: Path | None = None) -> str:
    """Return CSV with a row for each file. A group's best copy is first, with empty `differences`."""
    rows = (
        [number, *(_get_copy_fields(copy) | {"differences": " ".join(copy.differences)}).values()]
        for number, group in enumerate(groups, 1)
        for copy in group
    )
    return _format_table(["group", *_COPY_FIELDS], rows, folder)


def _format_table(header: Sequence[str], rows: Iterable[Sequence[object]], folder: Path | None) -> str:
    if folder is None:
        return format_csv([header, *rows])
    return format_csv([[*header, "folder"], *([*row, str(folder)] for row in rows)])


def format_duplicates_json(groups: DuplicateGroups) -> str:
    """Return a JSON list of groups, each a list of files with the best copy first."""
    return json.dumps([[_get_copy_fields(copy) | {"box": copy.box} for copy in group] for group in groups])


def _get_copy_fields(copy: Copy) -> dict[str, Any]:
    dates = {
        "taken": copy.taken and copy.taken.isoformat(),
        "modified": copy.modified.isoformat(timespec="seconds"),
    }
    return {name: getattr(copy, name) for name in _COPY_FIELDS} | dates


def format_hit_label(hit: Hit) -> str:
    """Return the hit's path, with unprintable characters escaped, and its page number if above 1."""
    return escape_unprintable(hit.path) + (f" (page {hit.page})" if hit.page > 1 else "")


def render_contact_sheet(index: Index, hits: Sequence[Hit], columns: int = 5) -> Image.Image:
    """Return a grid of thumbnails, each with its path, rank, distance and an outline of `hit.box`."""
    cells = [(hit, [f"{rank}.  distance {hit.distance:.4g}"]) for rank, hit in enumerate(hits, 1)]
    return _render_sheet(index, [cells], columns, caption_line_count=1)


def render_duplicates_sheet(index: Index, groups: DuplicateGroups, columns: int = 5) -> Image.Image:
    """Return a grid in which each group starts a row. A caption has the size, differences and status."""

    def format_caption(number: int, copy: Copy) -> list[str]:
        size, differences, status = copy.caption
        return [f"{number}.  {size}", differences, *textwrap.wrap(status, 28, max_lines=2)]

    cell_groups = [
        [(copy, format_caption(number, copy)) for copy in group] for number, group in enumerate(groups, 1)
    ]
    columns = min(columns, max(map(len, groups), default=1))
    return _render_sheet(index, cell_groups, columns, caption_line_count=4)


def _render_sheet(
    index: Index,
    cell_groups: Sequence[Sequence[tuple[Hit, list[str]]]],
    columns: int,
    caption_line_count: int,
) -> Image.Image:
    """Return a grid in which each of `cell_groups` starts a row. A cell is a hit and its caption lines."""
    if sum(map(len, cell_groups)) > MAX_SHEET_IMAGES:
        raise InputError(f"a contact sheet is limited to {MAX_SHEET_IMAGES} images")
    rows = [
        cells[start : start + columns] for cells in cell_groups for start in range(0, len(cells), columns)
    ]
    width, height = _CELL_SIDE + _GAP, _CELL_SIDE + 4 + (1 + caption_line_count) * _LINE_HEIGHT + _GAP
    sheet = Image.new("RGB", (columns * width + _GAP, len(rows) * height + _GAP), "white")
    draw = ImageDraw.Draw(sheet)
    for top, row in zip(count(_GAP, height), rows):
        for left, (hit, lines) in zip(count(_GAP, width), row):
            draw.rectangle((left, top, left + _CELL_SIDE - 1, top + _CELL_SIDE - 1), _CELL_COLOUR)
            thumbnail = _render_thumbnail(index, hit)
            sheet.paste(
                thumbnail,
                (left + (_CELL_SIDE - thumbnail.width) // 2, top + (_CELL_SIDE - thumbnail.height) // 2),
            )
            for number, line in enumerate([format_hit_label(hit), *lines]):
                position = left, top + _CELL_SIDE + 3 + number * _LINE_HEIGHT
                is_highlighted = isinstance(hit, Copy) and hit.is_redundant and number == len(lines)
                colour = "#c62828" if is_highlighted else "#5f6670" if number else "black"
                draw_caption(draw, position, line, colour, _CELL_SIDE)
    return sheet


def write_originals(index: Index, images: Sequence[Hit | Mark], file: IO[bytes]) -> None:
    """Write a zip archive of the files to `file`. MISSING.txt lists unindexed and unreadable ones."""
    missing_lines, added_paths = [], set()
    with zipfile.ZipFile(file, "w") as archive:
        for image in images:
            try:
                if (path := _resolve_indexed_path(index, image)) not in added_paths:
                    added_paths.add(path)
                    _add_to_archive(archive, index.folder, path)
            except InputError:
                missing_lines.append(f"{escape_unprintable(image.path)}: not in the index\n")
            except OSError as error:
                missing_lines.append(f"{escape_unprintable(image.path)}: {error.strerror}\n")
        if missing_lines:
            archive.writestr("MISSING.txt", "".join(missing_lines))


def _resolve_indexed_path(index: Index, image: Hit | Mark) -> str:
    """Return the path as the index stores it. A saved search is untrusted, and can contain any path."""
    (row,) = index.get_rows(Hit(image.path, page=image.page))
    if isinstance(image, Mark) and not image.has_key(index.keys[row]):
        raise InputError(f"the content of {image.path!r} has changed since it was marked")
    return index.get_hits([row])[0].path


def _add_to_archive(archive: zipfile.ZipFile, directory: Path, path: str) -> None:
    name = escape_unprintable(path).replace("\\", "_")
    entry = zipfile.ZipInfo.from_file(directory / path, name, strict_timestamps=False)
    with (directory / path).open("rb") as source, archive.open(entry, "w") as destination:
        shutil.copyfileobj(source, destination)


def _render_thumbnail(index: Index, hit: Hit) -> Image.Image:
    try:
        thumbnail = Image.open(BytesIO(index.thumbnail(hit)))
    except InputError:
        return Image.new("RGB", (1, 1), _CELL_COLOUR)  # The file is missing: its cell has only a caption.
    thumbnail.thumbnail((_CELL_SIDE, _CELL_SIDE))
    if (box := locate_on_thumbnail(hit.box, index.info(hit)[2:4])) != FULL_BOX:
        corners = [corner * (side - 1) for corner, side in zip(box, thumbnail.size * 2, strict=True)]
        ImageDraw.Draw(thumbnail).rectangle(corners, outline="#ffd400", width=3)
    return thumbnail
