"""Output for users: atomic file writes, escaped text and CSV, progress callbacks, and HTML thumbnails.

The HTML is self-contained, for reports and notebooks.
"""

import base64
import csv
import html
import io
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from cbirfw.core.boxes import FULL_BOX, Box
from cbirfw.errors import InputError

type ProgressCallback = Callable[[str, int, int], None]
"""Called with the name of a stage, its completed count and its total count."""

QUERY_COLOUR, RELEVANT_COLOUR, IRRELEVANT_COLOUR = "#0072b2", "#009e73", "#d55e00"
"""The border colours of thumbnails."""
_IMAGE_STYLE = "display:block;height:96px;max-width:none;margin:0"
_OUTLINE_STYLE = "position:absolute;outline:2px solid #ffd400"
_CAPTION_STYLE = (
    "width:0;min-width:100%;overflow:hidden;text-overflow:ellipsis;white-space:nowrap;font-size:11px"
)
# Control characters, line separators, and the bidirectional marks that display "gpj.exe" as "exe.jpg".
_UNPRINTABLE = re.compile(r"[\0-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069]")


def write_atomically(path: Path, data: bytes) -> None:
    """Replace `path` atomically, keeping its permissions. A failed write leaves the old content."""
    temporary = path.parent / f".partial-{uuid.uuid4().hex}"
    try:
        if path.exists() and not path.is_file():  # a pipe or a device, which must not be replaced
            path.write_bytes(data)
            return
        # Mode 0o600 until the old file's mode is copied, so that no other user can open it meanwhile.
        temporary.touch(0o600 if path.exists() else 0o666)
        temporary.write_bytes(data)
        if path.exists():
            shutil.copymode(path, temporary)
        os.replace(temporary, path)
    except OSError as error:
        with suppress(OSError):
            temporary.unlink()
        raise InputError(f"cannot write {path}: {error.strerror}") from None


def escape_unprintable(name: str) -> str:
    """Return `name` with control characters, bidirectional marks and non-UTF-8 bytes backslash-escaped."""
    text = name.encode(errors="surrogateescape").decode(errors="backslashreplace")
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def format_csv(rows: Iterable[Sequence[object]]) -> str:
    """Return `rows` as CSV. Text that a spreadsheet would run as a formula is prefixed with an apostrophe."""

    def escape_cell(value: object) -> object:
        if not isinstance(value, str):
            return value
        text = escape_unprintable(value)
        return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text

    csv.writer(file := io.StringIO(), quoting=csv.QUOTE_NONNUMERIC).writerows(
        map(escape_cell, row) for row in rows
    )
    return file.getvalue()


def format_byte_count(byte_count: int) -> str:
    """Return `byte_count` in decimal units, as in "410 kB" or "3.1 MB". Only 0 bytes gives "0 kB"."""
    if byte_count >= 1e9:
        return f"{byte_count / 1e9:,.1f} GB"
    if byte_count >= 1e6:
        return f"{byte_count / 1e6:.{int(byte_count < 1e7)}f} MB"
    return f"{max(byte_count / 1e3, min(byte_count, 1)):.0f} kB"


def escape_html(text: str) -> str:
    """Return `text` with HTML special characters and unprintable characters escaped."""
    return html.escape(escape_unprintable(text))


def encode_data_url(content: bytes, image_format: str) -> str:
    return f"data:image/{image_format};base64,{base64.b64encode(content).decode()}"


def render_thumbnail_html(
    jpeg: bytes | None,
    name: str,
    caption_lines: Iterable[str],
    box: Box = FULL_BOX,
    border_colour: str = "transparent",
) -> str:
    """Return a `<figure>` with `box` outlined and a `border_colour` border. Without `jpeg`, show `name`."""
    source = f' src="{encode_data_url(jpeg, "jpeg")}"' if jpeg else ""
    image = f'<img{source} alt="{escape_html(name)}" title="{escape_html(name)}" style="{_IMAGE_STYLE}">'
    inset = f"{box[1]:.1%} {1 - box[2]:.1%} {1 - box[3]:.1%} {box[0]:.1%}"
    outline = "" if box == FULL_BOX else f'<i style="{_OUTLINE_STYLE};inset:{inset}"></i>'
    bordered_image = f'<div style="position:relative;border:3px solid {border_colour}">{image}{outline}</div>'
    caption = "".join(f'<div style="{_CAPTION_STYLE}">{escape_html(line)}</div>' for line in caption_lines)
    return f'<figure style="margin:0">{bordered_image}<figcaption>{caption}</figcaption></figure>'


def render_gallery_html(thumbnails: Iterable[str]) -> str:
    """Return the HTML fragments `thumbnails` in a wrapping row."""
    return f'<div style="display:flex;flex-wrap:wrap;gap:6px;margin:6px 0 12px">{"".join(thumbnails)}</div>'


def wrap_notebook_html(markup: Iterable[str]) -> str:
    """Return `markup` in an element that MathJax ignores, so that `$` in file names stays text."""
    return f'<div class="cbirfw tex2jax_ignore mathjax_ignore">{"".join(markup)}</div>'
