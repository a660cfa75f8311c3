"""Data directories, resolution of user-supplied paths, and the path patterns of `exclude` and `within`."""

import fnmatch
import os
import re
import sys
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Set
from contextlib import suppress
from itertools import accumulate
from pathlib import Path

import platformdirs
import xxhash

from cbirfw.errors import InputError

type PathLike = str | os.PathLike[str]
"""A file system path."""
type PathPatterns = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
"""One or more subdirectories, files or wildcard patterns, relative to the image directory."""

CACHE_MARKER_FILE = "evaluation-cache"
"""In the directory of an index that `evaluate` created: a hash of the settings that it left."""


def get_data_directory() -> Path:
    """Return $CBIRFW_HOME if it is set, and otherwise the user's data directory for cbirfw."""
    return Path(os.environ.get("CBIRFW_HOME") or platformdirs.user_data_dir("cbirfw", appauthor=False))


def get_evaluation_cache_root() -> Path:
    """Return the parent directory of the indexes in which `evaluate` caches features by default."""
    return get_data_directory() / "evaluations"


def get_index_pointer_root() -> Path:
    """Return the directory of the files that point to indexes with exclusions outside the data directory.

    A pointer is named IMAGE_DIRECTORY_KEY/INDEX_DIRECTORY_KEY (see `make_directory_key`), and contains the
    index's path.
    """
    return get_data_directory() / "index-pointers"


def resolve_path(path: PathLike) -> Path:
    """Return the canonical form of `path`: absolute, with `~` and symbolic links resolved."""
    if not isinstance(path, str | os.PathLike) or "\0" in str(path):
        raise InputError(f"{path!r} is not a path")
    return _normalize_case(Path(os.path.realpath(os.path.expanduser(path))))


def _normalize_case(path: Path) -> Path:
    """Return `path` in its on-disk case. On macOS, `realpath` keeps the case of its argument."""
    if sys.platform == "darwin":
        import fcntl

        for directory in (path, *path.parents):
            with suppress(OSError):
                descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
                try:
                    stored = fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).partition(b"\0")[0]
                finally:
                    os.close(descriptor)
                return os.fsdecode(stored) / path.relative_to(directory)
    return path


def is_same_path(first: Path, second: Path) -> bool:
    return _get_file_identity(first) == _get_file_identity(second)


def _get_file_identity(path: Path) -> object:
    """Return (device, inode), which is invariant to case and mount point, or `path` if `stat` fails."""
    with suppress(OSError):
        file_stat = path.stat()
        return file_stat.st_dev, file_stat.st_ino
    return path


def iter_relative_paths(root: Path, file: PathLike) -> Iterator[str]:
    """Yield `file` relative to `root`, then its link target; omit either if it is outside `root`."""
    directory, name = os.path.split(os.path.expanduser(file))
    for path in (Path(os.path.normpath(resolve_path(directory) / name)), resolve_path(file)):
        if path.is_relative_to(root):
            yield path.relative_to(root).as_posix()


def get_parent_directories(root: Path, names: Iterable[str]) -> set[Path]:
    """Return the parent directories of the relative paths `names`. A directory maps to itself."""
    paths = (os.path.join(root, name) for name in names)
    return set(map(Path, {path if os.path.isdir(path) else os.path.dirname(path) for path in paths}))


def validate_output_path(
    image_directories: Path | Set[Path], path: PathLike, advice: str = "choose another path"
) -> Path:
    """Return the resolved `path`, or raise InputError with `advice` if it is inside an image directory."""
    target = resolve_path(path)
    directories = [image_directories] if isinstance(image_directories, Path) else image_directories
    protected = set(map(_get_file_identity, directories))
    if any(_get_file_identity(ancestor) in protected for ancestor in (target, *target.parents)):
        raise InputError(f"{path} is inside the image directory, where cbirfw never writes; {advice}")
    return target


def make_directory_key(directory: Path) -> str:
    """Return a file name that identifies `directory`: its base name and a hash of its path."""
    return f"{directory.name[:40]}-{xxhash.xxh3_64_hexdigest(os.fsencode(directory))}"


def is_missing_or_empty(directory: Path) -> bool:
    """Return whether `directory` is missing or empty, as it is when its drive is unmounted."""
    with suppress(OSError), os.scandir(directory) as entries:
        return next(entries, None) is None
    return True


def get_directory_size(directory: Path) -> int:
    """Return the total size in bytes of the files under `directory`."""
    size = 0
    for file in directory.rglob("*"):
        with suppress(OSError):  # Another process may be deleting it.
            size += file.stat().st_size if file.is_file() else 0
    return size


def normalize_patterns(patterns: PathPatterns, root: Path) -> tuple[str, ...]:
    """Return `patterns` relative to `root` and with forward slashes. "" stays empty."""
    pattern_list = (
        list(patterns) if isinstance(patterns, Iterable) and not isinstance(patterns, str) else [patterns]
    )
    if not all(isinstance(pattern, str | os.PathLike) for pattern in pattern_list):
        raise InputError(f"a subdirectory or pattern must be a string or a path, not {patterns!r}")
    return tuple(
        os.fspath(pattern) and _make_pattern_relative(os.path.normpath(pattern), root).replace(os.sep, "/")
        for pattern in pattern_list
    )


def normalize_filter_patterns(within: PathPatterns | None, root: Path) -> tuple[str, ...]:
    """Normalize the patterns of a search filter. None gives (), for no filter; empty input is an error."""
    if within is None:
        return ()
    if (isinstance(within, str) and not within) or not (patterns := normalize_patterns(within, root)):
        raise InputError("within names no subdirectory, file or pattern; omit it to search all images")
    return tuple(pattern or "." for pattern in patterns)


def normalize_relative_paths(files: PathPatterns, root: Path) -> tuple[str, ...]:
    """Return `files` relative to `root`, or raise InputError if one is outside it."""
    names = tuple(name or "." for name in normalize_patterns(files, root))
    if outside_paths := [
        name for name in names if os.path.isabs(name) or name.split("/")[0] == ".." or "\0" in name
    ]:
        raise InputError(f"{outside_paths[0]!r} is not in {root}")
    return names


def _make_pattern_relative(pattern: str, root: Path) -> str:
    """Make `pattern` relative to `root` if it is a shell-completed path: absolute, or from the cwd."""
    path = os.path.expanduser(pattern)
    if "\0" in path or (not os.path.isabs(path) and os.path.lexists(root / path)):
        return pattern
    is_shell_path = os.path.isabs(path) or os.path.lexists(path) or not resolve_path(".").is_relative_to(root)
    return (is_shell_path and next(iter_relative_paths(root, path), None)) or pattern


def get_unicode_variants(name: str) -> list[str]:
    """Return `name` and its NFC and NFD forms: accents are typed composed, but macOS decomposes them."""
    return list(dict.fromkeys([name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name)]))


def has_wildcard(pattern: str) -> bool:
    return any(character in pattern for character in "*?[")


def compile_patterns(patterns: Iterable[str]) -> Callable[[str], bool]:
    """Return a case-insensitive predicate: whether a relative path or its base name matches a pattern.

    A pattern matches both literally and as a wildcard.
    """
    patterns = [
        variant for pattern in patterns for variant in (pattern, re.sub(r"(^|/)\*\*/", r"\1", pattern))
    ]
    variants = [variant for pattern in patterns for variant in get_unicode_variants(pattern)]
    alternatives = [*(re.escape(variant) + r"\Z" for variant in variants), *map(fnmatch.translate, variants)]
    match = re.compile("|".join(alternatives) or "(?!)", re.IGNORECASE).match
    return lambda path: bool(match(path) or match(path, path.rfind("/") + 1))


def iter_path_prefixes(parts: Iterable[str]) -> Iterator[str]:
    """Yield "a", "a/b" and "a/b/c" for the components of the relative path "a/b/c"."""
    return accumulate(parts, "{}/{}".format)


def compile_exclusions(patterns: Iterable[str], root: Path) -> Callable[[Path], bool]:
    """Return a predicate: whether a path under `root`, or a parent of it below `root`, matches a pattern."""
    matches = compile_patterns(patterns)

    def is_excluded(path: Path) -> bool:
        return any(map(matches, iter_path_prefixes(path.relative_to(root).parts)))

    return is_excluded
