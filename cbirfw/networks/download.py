"""Resumable download of one commit of a hub repository into the Hugging Face cache.

huggingface_hub's downloader discards partial files, so the transfer is implemented here.
"""

import hashlib
import json
import logging
import os
import time
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from fnmatch import fnmatch
from io import BufferedRandom
from pathlib import Path
from typing import Any

from filelock import FileLock
from huggingface_hub import constants, errors, hf_hub_url
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    build_hf_headers,
    hf_raise_for_status,
    http_backoff,
    http_stream_backoff,
)

from cbirfw.core.output import ProgressCallback, format_byte_count, write_atomically
from cbirfw.errors import CbirError, InputError
from cbirfw.networks.checkpoint import WEIGHTS_PATTERN, check_image_model_files, summarise_error

_FILE_PATTERNS = ("*.json", "*.model", WEIGHTS_PATTERN)
# The hub client's backoff ends when the response body starts. These are its limits, applied to the body.
_MAX_RETRIES, _MAX_BACKOFF_SECONDS = 5, 8


class SnapshotDownload:
    """The download of the files of `commit` (default: the latest) that `cache_directory` lacks."""

    def __init__(self, repository: str, commit: str | None, cache_directory: Path) -> None:
        self._repository, self._cache_directory, self._is_latest = repository, cache_directory, not commit
        with _wrap_download_errors(repository):
            url = f"{constants.ENDPOINT}/api/models/{repository}"
            self._commit = commit or str(next(_fetch_json_pages(url))["sha"])
            entries = [entry for page in _fetch_json_pages(f"{url}/tree/{self._commit}") for entry in page]
            files = [
                RepoFile(**entry)  # type: ignore[no-untyped-call]
                for entry in entries
                if entry["type"] == "file" and _is_model_file(entry["path"])
            ]
        self._snapshot = cache_directory / "snapshots" / Path(self._commit).name
        check_image_model_files(repository, [file.path for file in files])
        missing = [file for file in files if not (self._snapshot / file.path).exists()]
        self._files = sorted(missing, key=lambda file: file.size)
        self.total_bytes = sum(file.size for file in missing)

    def run(self, progress: ProgressCallback | None) -> Path:
        """Download, and return the snapshot directory. If `progress` raises, partial files are kept."""
        total_megabytes, reported_megabytes = _to_megabytes(self.total_bytes), -1
        if total_megabytes:
            notice = "Downloading %s (%s) from Hugging Face; this happens once"
            logging.getLogger("cbirfw").warning(notice, self._repository, format_byte_count(self.total_bytes))
        with closing(self._download_files()) as byte_counts:
            for megabytes in map(_to_megabytes, byte_counts):
                if progress and megabytes != reported_megabytes:
                    progress(
                        f"Downloading {self._repository} (MB)",
                        reported_megabytes := megabytes,
                        total_megabytes,
                    )
        return self._snapshot

    def _download_files(self) -> Generator[int]:
        """Download the missing files, yielding the cumulative byte count."""
        completed_bytes = 0
        yield completed_bytes
        with _wrap_download_errors(self._repository):
            for directory in (self._snapshot, self._cache_directory / "blobs"):
                directory.mkdir(parents=True, exist_ok=True)
            with FileLock(
                self._cache_directory.parent / ".locks" / self._cache_directory.name / "cbirfw.lock"
            ):
                for file in self._files:
                    if not (self._snapshot / file.path).exists():  # Another process may have downloaded it.
                        yield from (completed_bytes + size for size in self._download_file(file))
                    completed_bytes += file.size
            if self._is_latest:
                (self._cache_directory / "refs").mkdir(exist_ok=True)
                write_atomically(self._cache_directory / "refs/main", self._commit.encode())
        yield completed_bytes

    def _download_file(self, file: RepoFile) -> Iterator[int]:
        partial_path = self._cache_directory / "blobs" / f"{Path(file.blob_id).name}.cbirfw.incomplete"
        partial_path.touch()
        max_size, retry_count = partial_path.stat().st_size, 0
        while partial_path.stat().st_size < file.size:
            error = yield from self._resume_transfer(file, partial_path)
            if partial_path.stat().st_size > max_size:
                max_size, retry_count = partial_path.stat().st_size, 0
            elif retry_count < _MAX_RETRIES:
                time.sleep(min(2**retry_count, _MAX_BACKOFF_SECONDS))
                retry_count += 1
            else:
                raise error or OSError(f"the server does not send the rest of {file.path}")
        with partial_path.open("r+b") as stream:
            is_valid = partial_path.stat().st_size == file.size and _matches_checksum(stream, file)
            os.fsync(stream.fileno())
        if not is_valid:
            partial_path.unlink()
            raise OSError(f"{file.path} does not match its size or checksum; try again")
        os.replace(partial_path, self._snapshot / file.path)

    def _resume_transfer(self, file: RepoFile, partial_path: Path) -> Generator[int, None, Exception | None]:
        """Yield the size of `partial_path` as it grows. Return the error that ended the body, if any."""
        url = hf_hub_url(self._repository, file.path, revision=self._commit)
        range_header = {"Range": f"bytes={start}-"} if (start := partial_path.stat().st_size) else {}
        headers = build_hf_headers() | {"Accept-Encoding": "identity"} | range_header
        timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
        with http_stream_backoff("GET", url, headers=headers, timeout=timeout) as response:
            hf_raise_for_status(response)
            # A server without range support sends the whole file.
            with partial_path.open("ab" if response.status_code == 206 else "wb") as stream:
                try:
                    for block in response.iter_bytes():
                        stream.write(block)
                        yield stream.tell()
                except OSError:  # A failed write, such as to a full disk, is not retried.
                    raise
                except Exception as error:
                    return error
        return None


def _fetch_json_pages(url: str | None) -> Iterator[Any]:
    """Yield each page of a hub API response. `HfApi` has no method with both a timeout and backoff."""
    timeout = min(constants.HF_HUB_ETAG_TIMEOUT, constants.HF_HUB_DOWNLOAD_TIMEOUT)
    while url:
        response = http_backoff("GET", url, headers=build_hf_headers(), timeout=timeout)
        hf_raise_for_status(response)
        yield response.json()
        url = response.links.get("next", {}).get("url")


def _matches_checksum(stream: BufferedRandom, file: RepoFile) -> bool:
    """Compare `stream` with the SHA-256 of an LFS file, or with the Git object ID of any other."""
    if file.lfs:
        return hashlib.file_digest(stream, "sha256").hexdigest() == file.lfs.sha256
    git_object = b"blob %d\0%b" % (file.size, stream.read())
    return hashlib.sha1(git_object, usedforsecurity=False).hexdigest() == file.blob_id


def _is_model_file(name: str) -> bool:
    return Path(name).name == name and any(fnmatch(name, pattern) for pattern in _FILE_PATTERNS)


def _to_megabytes(size: int) -> int:
    return -(-size // 10**6)


@contextmanager
def _wrap_download_errors(repository: str) -> Iterator[None]:
    try:
        yield
    except CbirError:
        raise
    except Exception as error:  # The HTTP client's exception types vary by huggingface_hub version.
        raise InputError(f"cannot download {repository}: {_describe_error(error, repository)}") from error


def _describe_error(error: Exception, repository: str) -> str:
    if isinstance(error, errors.GatedRepoError):
        return f"it is gated; accept its terms at {constants.ENDPOINT}/{repository}, then run `hf auth login`"
    if isinstance(error, errors.RevisionNotFoundError):
        return "the hub has no such commit of it"
    if isinstance(error, json.JSONDecodeError):
        return (
            f"{constants.ENDPOINT} did not answer with JSON; a proxy or a login page may be intercepting it"
        )
    if not isinstance(error, errors.HfHubHTTPError):
        return summarise_error(error)
    status, host = error.response.status_code, error.response.url.host
    # The hub answers 401 for a repository that does not exist, as it does for an invalid token.
    if status == 404 or (status == 401 and "Invalid credentials" not in (error.server_message or "")):
        return "there is no such directory or public model; check the spelling, or run `hf auth login`"
    explanation = {
        401: "the token may be invalid; run `hf auth login`, or correct HF_TOKEN",
        403: "a firewall or proxy may block this host, or the token may lack permission",
        429: "its rate limit was reached; try again later, or run `hf auth login`",
    }.get(status)
    return (
        f"{host} refused the request (HTTP {status}); {explanation}"
        if explanation
        else summarise_error(error)
    )
