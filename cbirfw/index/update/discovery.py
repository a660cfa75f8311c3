"""Discovery of the image files in a directory tree. Paths are relative bytes with forward slashes.

`DirectoryWalk` selects files by name. `filter_ambiguous_files` then inspects those that a name cannot decide:
files with an unknown suffix, and RAW files that have a JPEG of the same name.
"""

import os
import re
import stat
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import xxhash

from cbirfw.core.output import ProgressCallback
from cbirfw.core.paths import compile_patterns, iter_path_prefixes
from cbirfw.errors import ImageError
from cbirfw.images import (
    READERS_VERSION,
    ImageDocument,
    has_image_signature,
    open_image_stream,
    read_raw_date,
)
from cbirfw.index.storage.catalog import Catalog, FileStat
from cbirfw.parallel.workers import get_thread_pool

UNSUPPORTED_PREFIX = "unsupported"
_IMAGE_SUFFIXES = frozenset(
    b"jpg jpeg jpe jfif jif pjpeg mpo png apng gif bmp dib webp tif tiff heic heif hif heics avif avifs "
    b"jp2 j2k jpf jpx pbm pgm ppm pnm pdf jxl psd psb svg svgz".split()
)
_RAW_SUFFIXES = frozenset(
    b"3fr arw cr2 cr3 crw dcr dng erf iiq kdc mef mos mrw nef nrw orf pef raf raw rw2 rwl sr2 srf "
    b"srw x3f".split()
)
_UNSUPPORTED_REASONS = {
    suffix: f"{UNSUPPORTED_PREFIX}: {kind}"
    for kind, suffixes in {
        "video": b"3gp avi flv m2ts m4v mkv mov mp4 mpeg mpg mts vob webm wmv",
        "image format": b"djvu eps exr hdr ico pcx tga xcf",
    }.items()
    for suffix in suffixes.split()
}
_SYSTEM_DIRECTORIES = frozenset(
    b"@eadir,$recycle.bin,#recycle,#snapshot,@recycle,recycler,__macosx,system volume information,"
    b"lost+found".split(b",")
)
# Where Apple Photos, iPhoto, Aperture, Lightroom and Capture One keep smaller copies of the originals.
_PREVIEW_DIRECTORY = re.compile(
    rb"\.photoslibrary/(?:scopes/[^/]+/)?(?:resources|private)\Z"
    rb"|\.(?:photos?|ap)library/(?:previews|thumbnails)\Z"
    rb"|\.lrdata\Z|/captureone/cache\Z",
    re.IGNORECASE,
)
# A suffix such as txt identifies a non-image file, but 2019, jpg_large and "jpg?w=800" do not.
_NON_IMAGE_SUFFIX = re.compile(rb"(?!jpe?g|png|webp)\d*[a-z][a-z\d]*|.*(?:~|_original)")
_DEVELOPED_SUFFIXES = (b"jpg", b"jpeg", b"heic", b"heif", b"hif")
_SAME_SHOT_SECONDS = 2
# As in PXL_20190621_101112000.RAW-01.MP.COVER.jpg and PXL_20190621_101112000.RAW-02.ORIGINAL.dng
_PIXEL_NAME_PARTS = re.compile(rb"(?:\.raw-\d\d(?:\.[a-z_]+)*|\.mp|\.night)+(?=\.\w+\Z)")


class DirectoryWalk:
    """The image files under `root` that match no pattern of `exclude`, and the skipped files.

    Links are followed last, so a file that is also linked is listed once, under its real path.
    If `only` lists files and subdirectories, nothing else is visited.
    """

    def __init__(self, root: Path, exclude: Sequence[str] = (), only: Sequence[str] = ()) -> None:
        self.files: dict[bytes, FileStat] = {}
        """The size, mtime and ctime of each file."""
        self.skip_reasons: dict[bytes, str] = {}
        self.raw_paths: list[bytes] = []
        self.unknown_suffix_paths: list[bytes] = []
        """Like `raw_paths`, a subset of `files` that `filter_ambiguous_files` must inspect."""
        self.excluded_paths: list[bytes] = []
        """The files and directories that a pattern of `exclude` matched."""
        self.root = os.fsencode(root)
        self._matches_exclusion = compile_patterns(exclude) if exclude else None
        self._unmatched = {pattern: compile_patterns([pattern]) for pattern in exclude}
        self._prefix_by_real_path: dict[bytes, bytes] = {}
        self._link_targets: set[bytes] = set()
        self._pending_links: deque[bytes] = deque()
        for name in only or ["."]:
            self._visit_path(os.fsencode(name))
        while self._pending_links:
            self._follow_link(self._pending_links.popleft())

    @property
    def unmatched_patterns(self) -> list[str]:
        """The patterns of `exclude` that matched no path."""
        return list(self._unmatched)

    def _apply_exclusions(self, path: bytes) -> bool:
        """Return whether `path` is excluded, and record the match."""
        if not (self._matches_exclusion and self._matches_exclusion(name := os.fsdecode(path))):
            return False
        self.excluded_paths.append(path)
        self._unmatched = {
            pattern: matches for pattern, matches in self._unmatched.items() if not matches(name)
        }
        return True

    def _visit_path(self, path: bytes) -> None:
        if path == b".":
            self._walk_tree(self.root, b"")
            return
        prefixes = iter_path_prefixes(os.fsdecode(path).split("/"))
        if any(self._apply_exclusions(os.fsencode(prefix)) for prefix in prefixes):
            return
        if os.path.isdir(full_path := os.path.join(self.root, path)):
            self._walk_tree(full_path, path + b"/")
        else:
            self._classify_file(path, full_path)

    def _walk_tree(self, top: bytes, top_prefix: bytes) -> None:
        pending = [(top, top_prefix)]
        while pending:
            directory, prefix = pending.pop()
            if directory not in self._prefix_by_real_path:
                self._prefix_by_real_path[directory] = prefix
                try:
                    pending += self._scan_directory(directory, prefix)
                except OSError as error:
                    self.skip_reasons[prefix.rstrip(b"/") or b"."] = (
                        f"cannot read the directory: {error.strerror}"
                    )

    def _scan_directory(self, directory: bytes, prefix: bytes) -> Iterator[tuple[bytes, bytes]]:
        """Classify the files of `directory` and queue its links; yield (path, prefix) of subdirectories."""
        links = []
        with os.scandir(directory) as entries:
            for entry in entries:
                path = prefix + entry.name
                if (self._matches_exclusion and self._apply_exclusions(path)) or entry.name.startswith(b"."):
                    continue
                if entry.is_symlink():
                    links.append(path)
                elif not entry.is_dir():
                    self._classify_file(path, entry)
                elif entry.is_junction():
                    links.append(path)
                elif not _is_ignored_directory(entry.path):
                    yield entry.path, path + b"/"
        self._pending_links += sorted(links)

    def _follow_link(self, link: bytes) -> None:
        target = os.path.realpath(os.path.join(self.root, link))
        if self._is_excluded_target(target):
            return
        if os.path.isdir(target):
            # A link to an ancestor of the root is a cycle, and would add the root's siblings.
            if not self.root.startswith(os.path.join(target, b"")):
                self._walk_tree(target, link + b"/")
            return
        directory, name = os.path.split(target)
        is_listed = (
            directory in self._prefix_by_real_path
            and self._prefix_by_real_path[directory] + name in self.files
        )
        if not is_listed and target not in self._link_targets:
            self._classify_file(link, target)
            if link in self.files:
                self._link_targets.add(target)

    def _is_excluded_target(self, target: bytes) -> bool:
        if not self._matches_exclusion or not target.startswith(os.path.join(self.root, b"")):
            return False
        path = Path(os.fsdecode(os.path.relpath(target, self.root)))
        return any(map(self._matches_exclusion, iter_path_prefixes(path.parts)))

    def _classify_file(self, path: bytes, file: os.DirEntry[bytes] | bytes) -> None:
        suffix = path.rpartition(b".")[2].lower()
        if len(suffix) == len(path) or b"/" in suffix:
            suffix = b""
        if suffix in _IMAGE_SUFFIXES:
            self._add_file(path, file)
        elif suffix in _RAW_SUFFIXES:
            if self._add_file(path, file):
                self.raw_paths.append(path)
        elif suffix in _UNSUPPORTED_REASONS:
            self.skip_reasons[path] = _UNSUPPORTED_REASONS[suffix]
        elif not _NON_IMAGE_SUFFIX.fullmatch(suffix):
            if self._add_file(path, file):
                self.unknown_suffix_paths.append(path)
            # Without an image suffix, a dangling link or a pipe is not reported.
            self.skip_reasons.pop(path, None)

    def _add_file(self, path: bytes, file: os.DirEntry[bytes] | bytes) -> bool:
        """Add a regular file to `files`, unless a link already added it; return whether it was added."""
        try:
            file_stat = os.stat(file) if isinstance(file, bytes) else file.stat()
        except OSError as error:
            self.skip_reasons[path] = f"cannot be read: {error.strerror}"
            return False
        if not stat.S_ISREG(file_stat.st_mode):
            self.skip_reasons[path] = "not a regular file"
        elif not (self._link_targets and os.fspath(file) in self._link_targets):
            self.files[path] = (file_stat.st_size, file_stat.st_mtime, file_stat.st_ctime)
            return True
        return False


def _is_ignored_directory(directory: bytes) -> bool:
    path = directory.replace(os.sep.encode(), b"/")
    return path.rpartition(b"/")[2].lower() in _SYSTEM_DIRECTORIES or bool(_PREVIEW_DIRECTORY.search(path))


class _ContentCheck(NamedTuple):
    should_keep: Callable[..., bool]
    paths: tuple[bytes, ...]
    """The arguments of `should_keep`. The first is the file to keep or remove."""


def filter_ambiguous_files(walk: DirectoryWalk, catalog: Catalog, progress: ProgressCallback) -> None:
    """Remove non-images, and RAW files that duplicate a JPEG, from `walk.files`.

    Each result is cached in `catalog` until the files that it depends on change.
    """
    checks = {_make_cache_key(walk, check): check for check in _iter_content_checks(walk)}
    cached: dict[str, bool] = catalog.get_value("sifted", {})  # whether to keep the file, by cache key
    results = {key: cached[key] for key in checks.keys() & cached.keys()}
    pending_keys = [key for key in checks if key not in results]
    try:
        new_results = get_thread_pool().map(
            lambda key: _run_content_check(walk.root, checks[key]), pending_keys
        )
        for done_count, (key, result) in enumerate(zip(pending_keys, new_results, strict=True), 1):
            if result is not None:
                results[key] = result
            progress("Inspecting files", done_count, len(pending_keys))
    finally:
        if results != cached:
            catalog.set_value("sifted", results)
            catalog.commit()
    for key, check in checks.items():
        if not results.get(key, True):
            walk.files.pop(check.paths[0], None)


def _iter_content_checks(walk: DirectoryWalk) -> Iterator[_ContentCheck]:
    yield from (_ContentCheck(has_image_signature, (path,)) for path in walk.unknown_suffix_paths)
    paths_by_name = {_normalize_name(path): path for path in walk.files} if walk.raw_paths else {}
    for raw_path in walk.raw_paths:
        stem = _normalize_name(raw_path).rpartition(b".")[0]
        if developed_path := next(
            filter(None, (paths_by_name.get(stem + b"." + suffix) for suffix in _DEVELOPED_SUFFIXES)), None
        ):
            yield _ContentCheck(_is_raw_file_needed, (raw_path, developed_path))


def _normalize_name(path: bytes) -> bytes:
    """Return `path` in lower case, without the parts in which the two files of a Pixel's shot differ."""
    return _PIXEL_NAME_PARTS.sub(b"", path.lower())


def _make_cache_key(walk: DirectoryWalk, check: _ContentCheck) -> str:
    file_stats = [(path, walk.files[path]) for path in check.paths]
    return xxhash.xxh3_64_hexdigest(repr(file_stats).encode(), seed=READERS_VERSION)


def _run_content_check(root: bytes, check: _ContentCheck) -> bool | None:
    """Return None on a transient error. The file is then kept, and extraction reports a repeated error."""
    try:
        return check.should_keep(*(os.path.join(root, path) for path in check.paths))
    except OSError, MemoryError:
        return None


def _is_raw_file_needed(raw_path: bytes, developed_path: bytes) -> bool:
    """Return whether the JPEG is corrupt or is a different shot, since cameras reuse file numbers."""
    try:
        with open_image_stream(developed_path) as file:
            document = ImageDocument(file)
            taken = document.read_metadata().taken
            document.decode_square(1)
    except ImageError:
        return True
    raw_taken = read_raw_date(raw_path)
    return bool(taken and raw_taken and abs((taken - raw_taken).total_seconds()) > _SAME_SHOT_SECONDS)
