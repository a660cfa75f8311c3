"""A content-addressed store of immutable, memory-mapped NumPy arrays.

An array's name is the checksum of its dtype, shape and bytes, so corruption is always detectable.
The mappings hold no file descriptor, because macOS limits a process to 256 by default.
"""

import io
import mmap
import os
import re
import sys
import time
from collections.abc import Collection, Iterable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

import numpy as np
import xxhash

from cbirfw.core.arrays import Array
from cbirfw.errors import StoreError

_NPY_PREFIX_BYTES = 10  # The last two hold the length of the header that follows.
_STORE_FILE_PATTERN = re.compile(r"([0-9a-f]{32})\.npy|partial-\w+")


class ArrayStore:
    """A directory of `<checksum>.npy` files."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._pinned_files: dict[str, Array] = {}
        self._deleted_arrays: dict[str, Array] = {}
        """The pinned arrays whose files have been deleted, once verified and parsed."""

    def __reduce__(self) -> tuple[Any, ...]:
        return ArrayStore, (self.directory,)

    def save_array(self, array: Array) -> str:
        """Write `array` atomically and durably, and return its name."""
        array = np.asarray(array, order="C")
        name = compute_checksum(array)
        if self.is_intact(name):
            return name
        with NamedTemporaryFile(dir=self.directory, prefix="partial-", delete=False) as file:
            try:
                np.lib.format.write_array_header_1_0(file, np.lib.format.header_data_from_array_1_0(array))
                file.write(_get_buffer(array))  # The error of `np.save` would not report a full disk.
                file.flush()
                os.fsync(file.fileno())
            except BaseException:
                with suppress(OSError):
                    os.unlink(file.name)
                raise
        os.chmod(file.name, self.directory.stat().st_mode & 0o666)
        os.replace(file.name, self._get_path(name))
        return name

    def pin_arrays(self, names: Iterable[str]) -> bool:
        """Keep `names` readable even if an update deletes their files. Return whether all were mapped."""
        names = set(names)
        for name in names:
            with suppress(OSError):  # `load_array` reports the error if the array is ever needed.
                self._pinned_files[name] = map_file(self._get_path(name))
        return self._pinned_files.keys() >= names

    def load_array(self, name: str, verify: bool = True) -> Array:
        """Return the read-only mapped array. With `verify`, its checksum is compared once per process."""
        path = self._get_path(name)
        try:
            if not verify or _is_file_intact(path):
                return parse_npy(map_file(path))
        except FileNotFoundError:
            if name not in self._deleted_arrays:
                if name not in self._pinned_files or not _has_checksum(self._pinned_files[name], name):
                    raise self.make_error(name, "is missing") from None
                self._deleted_arrays[name] = parse_npy(self._pinned_files[name])
            return self._deleted_arrays[name]
        except ValueError:
            pass
        except OSError as error:
            raise StoreError(f"cannot read {path}: {error.strerror}") from None
        raise self.make_error(name)

    def make_error(self, name: str, problem: str = "is damaged") -> StoreError:
        return StoreError(
            f"the index file {self._get_path(name)} {problem}; run `cbirfw index DIRECTORY --repair`"
        )

    def is_intact(self, name: str, trusted_until: float = 0) -> bool:
        """Return whether the file exists and matches its checksum.

        The checksum is not computed for a file that is unchanged since the timestamp `trusted_until`.
        """
        try:
            return _is_file_intact(self._get_path(name), trusted_until)
        except FileNotFoundError:
            return False

    def retire_arrays(self, names: Iterable[str]) -> None:
        """Start the grace period of `names`, during which running searches can still read them."""
        for name in names:
            with suppress(FileNotFoundError):
                os.utime(self._get_path(name))

    def collect_garbage(self, keep: Collection[str], grace: float) -> None:
        """Delete the arrays that are not in `keep` and were retired more than `grace` seconds ago."""
        for entry in os.scandir(self.directory):
            match = _STORE_FILE_PATTERN.fullmatch(entry.name)
            if match and match[1] not in keep and (not grace or entry.stat().st_mtime < time.time() - grace):
                with suppress(PermissionError):  # Windows cannot delete a mapped file.
                    os.unlink(entry)

    def _get_path(self, name: str) -> Path:
        return self.directory / f"{name}.npy"


def open_array_store(index_directory: Path) -> ArrayStore:
    return ArrayStore(index_directory / "arrays")


def map_file(path: Path) -> Array:
    """Return the bytes of the file as a read-only uint8 array, which stays valid if the file is deleted."""
    with open(path, "rb", buffering=0) as file:
        if not (size := os.fstat(file.fileno()).st_size):
            return np.zeros(0, np.uint8)
        if sys.platform == "win32":  # Windows has no `trackfd`, but allows millions of handles.
            mapping = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ)
        else:
            mapping = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ, trackfd=False)
        return np.frombuffer(mapping, np.uint8)


def parse_npy(file_bytes: Array) -> Array:
    """Return the array in the bytes of a .npy file, without copying. Raise ValueError if they are invalid."""
    try:
        header_length = int.from_bytes(file_bytes[:_NPY_PREFIX_BYTES][-2:].tobytes(), "little")
        data_offset = _NPY_PREFIX_BYTES + header_length
        shape, dtype = _parse_npy_header(file_bytes[:data_offset].tobytes())
        return file_bytes[data_offset:].view(dtype).reshape(shape)
    except Exception as error:  # A corrupt header can fail in the tokenizer, the parser or NumPy.
        raise ValueError("not a valid .npy file") from error


@lru_cache(4096)
def _parse_npy_header(header: bytes) -> tuple[tuple[int, ...], np.dtype[Any]]:
    np.lib.format.read_magic(file := io.BytesIO(header))
    shape, _, dtype = np.lib.format.read_array_header_1_0(file)
    return shape, dtype


def compute_checksum(array: Array) -> str:
    """Return the hexadecimal XXH3-128 of the dtype, shape and bytes of `array`."""
    digest = xxhash.xxh3_128(f"{array.dtype.str}{array.shape}".encode())
    digest.update(_get_buffer(array))
    return digest.hexdigest()


def _get_buffer(array: Array) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def _is_file_intact(path: Path, trusted_until: float = 0) -> bool:
    stat = path.stat()
    change_time = max(stat.st_mtime, stat.st_ctime)  # On Windows, st_ctime is the creation time.
    return change_time <= trusted_until or _verify_file(path, stat.st_size, change_time)


@lru_cache(maxsize=100_000)
def _verify_file(path: Path, size: int, change_time: float) -> bool:
    """`size` and `change_time` are only cache keys: they invalidate the result when the file changes."""
    return _has_checksum(map_file(path), path.stem)


def _has_checksum(file_bytes: Array, checksum: str) -> bool:
    try:
        return compute_checksum(parse_npy(file_bytes)) == checksum
    except ValueError:
        return False
