"""Whether deleting a file loses nothing, judged by the files as they are now.

A file is redundant if a file that stays has the same bytes, or reproduces its pixels (see `derivation`) and
has all of its metadata. In both cases neither may be a link, and no companion file may lose its image.
"""

import filecmp
import hashlib
import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from itertools import islice
from pathlib import Path

from cbirfw.core.output import escape_unprintable
from cbirfw.duplicates.derivation import Derivation
from cbirfw.duplicates.metadata import Metadata, read_metadata
from cbirfw.errors import InputError
from cbirfw.index.storage.snapshot import Snapshot
from cbirfw.parallel.workers import get_thread_pool

_IMAGE_SUFFIX = re.compile(r"\.(jpe?g|jpe|jfif|png|gif|bmp|webp|tiff?|hei[cf]|avif|jxl)", re.IGNORECASE)
_TAKEOUT_STEM_LENGTH = 46  # Google Takeout truncates the names of its JSON files.
_MAX_PIXEL_COMPARISONS = 3  # per file


@dataclass(frozen=True)
class FileState:
    """An indexed file whose content is still as it was indexed."""

    path: str
    absolute_path: Path
    key: int
    digest: bytes
    """SHA-256. A key has 63 bits, and is not collision-resistant."""
    stat: os.stat_result
    metadata: Metadata
    companions: tuple[Path, ...]
    """Sidecars, Live Photo videos and RAW files of the same name."""
    is_link: bool
    """A symbolic link, a hard link, or a file under a linked directory."""
    is_link_target: bool

    def is_unchanged(self) -> bool:
        with suppress(OSError):
            return _get_version(self.absolute_path.stat()) == _get_version(self.stat)
        return False


def _get_inode(stat: os.stat_result) -> tuple[int, int]:
    return stat.st_dev, stat.st_ino


def _get_version(stat: os.stat_result) -> tuple[int, ...]:
    return *_get_inode(stat), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def read_unchanged_file(snapshot: Snapshot, row: int) -> bytes | None:
    """Return a row's file content, or None if the file has changed or is missing."""
    with suppress(InputError):
        if snapshot.is_unchanged(row, data := snapshot.read_file(row)):
            return data
    return None


def inspect_files(snapshot: Snapshot, rows: Sequence[int]) -> list[FileState]:
    """Read the files of `rows`, omitting those that have changed or are missing."""
    root = Path(os.path.realpath(snapshot.image_directory))
    link_targets = set(_iterate_link_targets(root)) if rows else set()
    list_companions = cache(_list_companions)
    metadata_by_key: dict[int, Metadata] = {}

    def inspect_file(row: int) -> FileState | None:
        path, key = snapshot.listing.get_path(row), int(snapshot.listing.keys[row])
        with suppress(OSError, InputError):
            stat = (file := root / path).stat()
            if data := read_unchanged_file(snapshot, row):
                metadata_by_key[key] = metadata = metadata_by_key.get(key) or read_metadata(data)
                same_stem_files = list_companions(file.parent).get(_get_stem(file.name), [])
                companions = tuple(other for other in same_stem_files if other.suffix != file.suffix)
                is_link = stat.st_nlink > 1 or Path(os.path.realpath(file)) != file
                digest, is_target = hashlib.sha256(data).digest(), _get_inode(stat) in link_targets
                return FileState(path, file, key, digest, stat, metadata, companions, is_link, is_target)
        return None

    files = list(filter(None, get_thread_pool().map(inspect_file, rows)))
    # A bind mount gives one file two paths without any link.
    path_counts = Counter(_get_inode(file.stat) for file in files if not file.is_link)
    return [replace(file, is_link=True) if path_counts[_get_inode(file.stat)] > 1 else file for file in files]


def _iterate_link_targets(root: Path) -> Iterator[tuple[int, int]]:
    """Yield the inodes that symbolic links under `root` point to. Such links are not in the index."""
    directories = [os.fspath(root)]
    while directories:
        with suppress(OSError), os.scandir(directories.pop()) as entries:
            for entry in entries:
                with suppress(OSError):
                    if entry.is_symlink():
                        yield _get_inode(os.stat(entry))
                    elif entry.is_dir() and not entry.is_junction():
                        directories.append(entry.path)


def _list_companions(directory: Path) -> dict[str, list[Path]]:
    """Return the files that are not ordinary images, by stem."""
    companions = defaultdict(list)
    with os.scandir(directory) as entries:
        for entry in entries:
            if not _IMAGE_SUFFIX.fullmatch(os.path.splitext(entry.name)[1]) and not entry.is_dir():
                companions[_get_stem(entry.name)].append(Path(entry))
    return companions


def _get_stem(name: str) -> str:
    """Return the name up to its first dot.

    Google Takeout's `a.jpg(1).json` belongs to `a(1).jpg`, and iCloud's `a_HEVC.MOV` to `a.heic`.
    """
    name = unicodedata.normalize("NFC", name).casefold()
    name = re.sub(r"^([^.]*)\..*(\(\d+\))\.json$", r"\1\2", name)
    return name.partition(".")[0].removesuffix("_hevc")[:_TAKEOUT_STEM_LENGTH]


def find_replacements(
    files: Sequence[FileState], get_derivation: Callable[[int, int], Derivation]
) -> list[FileState | str]:
    """Return, for each file of a group, the file that makes it redundant, or else the reason to keep it.

    `files` is in order of preference. Only an earlier file that is kept can be a replacement, so deleting all
    redundant files at once is safe. `get_derivation` takes the keys of a kept file and of a later one.
    """
    results: list[FileState | str] = []
    kept_by_digest: dict[bytes, list[FileState]] = {}
    for file in files:
        # The most recently kept files rank next to this one, so they are the likeliest to have its edits.
        recent = islice(reversed(kept_by_digest.values()), _MAX_PIXEL_COMPARISONS - 1)
        sources = [same[0] for same in (*islice(kept_by_digest.values(), 1), *recent)]
        results.append(
            result := _find_replacement(file, kept_by_digest.get(file.digest, sources), get_derivation)
        )
        if isinstance(result, str) and not file.is_link:
            kept_by_digest.setdefault(file.digest, []).append(file)
    if isinstance(results[0], str) and not files[0].is_link:
        results[0] = "best of its group"
    return results


def _find_replacement(
    file: FileState, kept_files: Sequence[FileState], get_derivation: Callable[[int, int], Derivation]
) -> FileState | str:
    if file.is_link:
        return "is a link"
    if file.is_link_target:
        return "is the target of a link"
    reasons = []
    for kept in kept_files:
        reason = _check_companions(file, kept)
        if not reason and file.digest != kept.digest:
            reason = _check_metadata(file, kept) or _check_pixels(file, kept, get_derivation)
        if not reason:
            return kept
        reasons.append(reason)
    return reasons[0] if reasons else "the better files are links"


def _check_companions(file: FileState, kept: FileState) -> str | None:
    """A companion that both files share may belong to either, so `kept` needs a separate, equal one."""
    separate = set(kept.companions) - set(file.companions)
    for companion in file.companions:
        with suppress(OSError):
            if any(filecmp.cmp(companion, other, shallow=False) for other in separate):
                continue
        return f"has a {escape_unprintable(companion.suffix) or 'companion'} file"
    return None


def _check_metadata(file: FileState, kept: FileState) -> str | None:
    metadata = file.metadata
    if metadata.frame_count > 1:
        return "has several frames"
    if metadata.bit_depth > 8:
        return f"has {metadata.bit_depth} bits per sample"
    if missing_kinds := sorted({kind for kind, _ in metadata.items - kept.metadata.items}, key=str.lower):
        return f"has {missing_kinds[0]} of its own"
    if not (metadata.is_fully_parsed and metadata.is_8_bit_rgb):
        return "has data that cannot be checked"
    return None


def _check_pixels(
    file: FileState, kept: FileState, get_derivation: Callable[[int, int], Derivation]
) -> str | None:
    if file.metadata.width > kept.metadata.width or file.metadata.height > kept.metadata.height:
        return "has more pixels"
    derivation = get_derivation(kept.key, file.key)
    if derivation.is_verified and derivation.original != 1:
        return None
    return "its pixels differ" if derivation.original is None else "may be the original"
