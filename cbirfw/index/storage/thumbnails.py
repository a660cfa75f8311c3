"""The thumbnail cache. Files are in the index directory by key, so a slow drive is read only once."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np

from cbirfw.core.arrays import Array
from cbirfw.core.output import write_atomically
from cbirfw.core.paths import validate_output_path
from cbirfw.errors import InputError

THUMBNAIL_SIZE = 320


def read_thumbnail(index_directory: Path, key: int) -> bytes | None:
    """Return the cached JPEG of `key`, or None if it is missing or incomplete."""
    with suppress(OSError):
        jpeg = _get_thumbnail_path(index_directory, key).read_bytes()
        if jpeg.startswith(b"\xff\xd8") and jpeg.endswith(b"\xff\xd9"):  # A crash can truncate it.
            return jpeg
    return None


def write_thumbnail(index_directory: Path, key: int, jpeg: bytes, image_directory: Path) -> None:
    """Cache `jpeg`, unless the disk is full or read-only, or the path is inside `image_directory`."""
    with suppress(OSError, InputError):
        path = validate_output_path(image_directory, _get_thumbnail_path(index_directory, key))
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, jpeg)


def delete_thumbnails(index_directory: Path, keys: Iterable[int]) -> None:
    for key in keys:
        _get_thumbnail_path(index_directory, key).unlink(missing_ok=True)


def delete_all_thumbnails(index_directory: Path) -> None:
    prune_thumbnails(index_directory, np.zeros(0, np.int64))


def prune_thumbnails(index_directory: Path, keys: Array) -> None:
    """Delete the thumbnail of every key that is not in `keys`."""
    files = index_directory.glob(f"thumbnails/??/[0-7]{'[0-9a-f]' * 15}.jpg")
    if (cached_keys := np.fromiter((int(file.stem, 16) for file in files), np.int64)).size:
        delete_thumbnails(index_directory, cached_keys[np.isin(cached_keys, keys, invert=True)].tolist())


def _get_thumbnail_path(index_directory: Path, key: int) -> Path:
    return index_directory / "thumbnails" / f"{key % 256:02x}" / f"{key:016x}.jpg"
