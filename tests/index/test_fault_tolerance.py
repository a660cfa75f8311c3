"""Index updates under SIGKILL, full disks, concurrent writers and file corruption."""

import errno
import itertools
import os
import random
import signal
import sqlite3
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import pytest

from cbirfw import Index, StoreError
from cbirfw.index.storage.catalog import INDEX_FORMAT_VERSION
from cbirfw.index.update import extraction
from tests.scenes import get_paths, rank_all_images, write_patch_images

UPDATE_PROGRAM = """
import sys
from cbirfw import Index
from cbirfw.index.update import extraction
extraction._COMMIT_SECONDS = 0
import filelock
print(flush=True)
Index.build(sys.argv[1], prune=True)
"""
FILE_SIZE_LIMIT_PROGRAM = """
import resource, signal, sys
from cbirfw.cli import main
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv[2]),) * 2)
sys.exit(main(["index", sys.argv[1]]))
"""


def rank_with_fresh_index(image_directory, index_directory):
    return rank_all_images(Index.build(image_directory, index_directory, "tian"))


def test_update_is_atomic_and_resumable_after_sigkill(image_directory, tmp_path, request):
    def start_update():
        process = subprocess.Popen(
            [sys.executable, "-c", UPDATE_PROGRAM, image_directory], stdout=subprocess.PIPE
        )
        with process.stdout:
            process.stdout.readline()
        return process

    def replace_images(first_seed):
        for file in sorted(image_directory.iterdir())[:50]:
            file.unlink()
        write_patch_images(image_directory, range(first_seed, first_seed + 50))

    Index.build(write_patch_images(image_directory, range(100)), method="tian")
    replace_images(100)
    process, start_time = start_update(), time.monotonic()
    assert process.wait() == 0
    duration, rng, kill_count, iteration = time.monotonic() - start_time, random.Random(0), 0, 2
    while kill_count < request.config.getoption("kills"):
        before, iteration = rank_all_images(Index.open(image_directory)), iteration + 1
        replace_images(50 * iteration)
        process = start_update()
        time.sleep(rng.uniform(0, duration))
        process.kill()
        kill_count += process.wait() == -signal.SIGKILL
        after = rank_with_fresh_index(image_directory, tmp_path / f"fresh{iteration}")
        assert rank_all_images(Index.open(image_directory)) in (before, after)
        assert rank_all_images(Index.build(image_directory)) == after


def test_update_resumes_after_keyboard_interrupt(image_directory, tmp_path):
    def raise_interrupt(stage, done, total):
        if stage == "Reading images" and done >= 30:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        Index.build(write_patch_images(image_directory, range(80)), method="tian", progress=raise_interrupt)
    with pytest.raises(StoreError, match="not finished"):
        Index.open(image_directory).search(image_directory / "0.png")
    index = Index.build(image_directory)
    assert index.report.extracted_count <= 50
    assert rank_all_images(index) == rank_with_fresh_index(image_directory, tmp_path / "fresh")


def test_update_is_atomic_when_disk_fills_at_any_write(image_directory, tmp_path, monkeypatch):
    Index.build(write_patch_images(image_directory, range(5)), method="tian")
    fsync, failure_count = os.fsync, 0
    for write_limit in range(100):
        before, remaining_writes = rank_all_images(Index.open(image_directory)), iter(range(write_limit))

        def fsync_until_full(descriptor, remaining_writes=remaining_writes):
            if next(remaining_writes, None) is None:
                raise OSError(errno.ENOSPC, "No space left on device")
            fsync(descriptor)

        write_patch_images(image_directory, [100 + write_limit])
        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", fsync_until_full)
            try:
                Index.build(image_directory)
                break
            except StoreError as error:
                failure_count += "No space left on device; finished work is kept" in str(error)
        assert rank_all_images(Index.open(image_directory)) == before
        assert rank_all_images(Index.build(image_directory)) == rank_with_fresh_index(
            image_directory, tmp_path / f"fresh{write_limit}"
        )
    assert failure_count == write_limit > 10


@pytest.mark.parametrize("file_size_limit", [1000, 70_000])
def test_update_reports_file_size_limit_and_keeps_index(image_directory, tmp_path, file_size_limit):
    before = rank_all_images(Index.build(write_patch_images(image_directory, range(5)), method="tian"))
    write_patch_images(image_directory, range(5, 120))
    result = subprocess.run(
        [sys.executable, "-B", "-c", FILE_SIZE_LIMIT_PROGRAM, image_directory, str(file_size_limit)],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 1
    assert result.stderr.startswith("cbirfw: cannot") and result.stderr.count("\n") == 1
    assert rank_all_images(Index.open(image_directory)) == before
    assert rank_all_images(Index.build(image_directory)) == rank_with_fresh_index(
        image_directory, tmp_path / "fresh"
    )


def test_second_writer_waits_for_lock_while_readers_see_old_snapshot(image_directory, monkeypatch):
    def pause_update(stage, done, total):
        if stage == "Preparing to search":
            paused.set()
            may_continue.wait(60)

    monkeypatch.setattr(extraction, "_COMMIT_SECONDS", 0)
    paused, may_continue = threading.Event(), threading.Event()
    before = rank_all_images(
        old_index := Index.build(write_patch_images(image_directory, range(5)), method="tian")
    )
    with ThreadPoolExecutor() as pool:
        first_writer = pool.submit(
            Index.build, write_patch_images(image_directory, range(5, 20)), progress=pause_update
        )
        assert paused.wait(60)
        command = [sys.executable, "-m", "cbirfw", "index", image_directory]
        second_writer = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        try:
            assert f"waiting for process {os.getpid()}" in second_writer.stderr.readline()
            assert rank_all_images(Index.open(image_directory)) == before
        finally:
            may_continue.set()
    assert second_writer.communicate()[0].startswith("20 indexed (0 added")
    assert len(first_writer.result()) == 20
    assert rank_all_images(old_index) == before and not old_index.is_current


def test_concurrent_reader_never_sees_partial_update(image_directory):
    def add_images():
        for first_seed in range(10, 100, 10):
            Index.build(write_patch_images(image_directory, range(first_seed, first_seed + 10)))

    Index.build(write_patch_images(image_directory, range(10)), method="hsiao")
    with ThreadPoolExecutor() as pool:
        writer = pool.submit(add_images)
        while not writer.done():
            paths = get_paths(rank_all_images(Index.open(image_directory), 3))
            assert paths[0] == "3.png" and len(paths) % 10 == 0
            assert set(paths) == {f"{seed}.png" for seed in range(len(paths))}
    writer.result()


def flip_last_bit(file):
    data = bytearray(file.read_bytes())
    data[-1] ^= 1
    file.write_bytes(data)


@pytest.mark.parametrize("corrupt_file", [os.unlink, flip_last_bit, lambda file: os.truncate(file, 40)])
def test_corrupt_array_never_changes_ranking_and_is_repaired(image_directory, corrupt_file):
    index = Index.build(
        write_patch_images(image_directory, range(6)), method="whole | dct | standardise | quantise | ssd"
    )
    expected, error_count = rank_all_images(index), 0
    for file in sorted((index.path / "arrays").iterdir()):
        with suppress(FileNotFoundError):
            corrupt_file(file)
        try:
            assert rank_all_images(Index.open(image_directory)) == expected
        except StoreError as error:
            error_count += "--repair" in str(error)
        assert rank_all_images(Index.build(image_directory, repair=True)) == expected
    assert error_count >= 8


def test_unreadable_catalog_is_reported_and_repaired_without_decoding(image_directory):
    index = Index.build(write_patch_images(image_directory, range(4)), method="hsiao", exclude="3.png")
    (index.path / "catalogue.sqlite").write_bytes(b"corrupt" * 999)
    with pytest.raises(StoreError, match=r"damaged.*--repair"):
        Index.open(image_directory)
    repaired = Index.build(image_directory, repair=True)
    assert rank_all_images(repaired) == rank_all_images(index) and repaired.report.extracted_count == 0


def test_bit_flip_in_catalog_is_detected_and_repaired_without_decoding(image_directory):
    method = "whole | dct | standardise | quantise | ssd"
    index = Index.build(
        write_patch_images(image_directory, range(6)), method=method, exclude="5.png", prune=True
    )
    file, expected = index.path / "catalogue.sqlite", rank_all_images(index)
    original = file.read_bytes()
    with closing(sqlite3.connect(file)) as database:
        texts = [
            *database.execute("SELECT CAST(json AS BLOB) FROM notes WHERE name IN ('manifest', 'exclude')"),
            *database.execute("SELECT CAST(json AS BLOB) FROM tables"),
            *database.execute("SELECT CAST(features AS BLOB) FROM shards"),
            *database.execute("SELECT rows FROM spare"),
        ]
    offsets = [original.index(b'"fitted": [{"') + 13]
    offsets += [original.index(text[:200]) + min(len(text), 200) // 2 for (text,) in texts]
    for offset, bit in zip(offsets, itertools.cycle([1, 128, 4]), strict=False):
        file.write_bytes(original[:offset] + bytes([original[offset] ^ bit]) + original[offset + 1 :])
        with pytest.raises(StoreError, match="--repair"):
            Index.build(image_directory)
        repaired = Index.build(image_directory, repair=True)
        assert rank_all_images(repaired) == expected and repaired.report.extracted_count == 0


def test_index_with_newer_format_is_rejected_and_unmodified(image_directory):
    catalog_file = Index.build(write_patch_images(image_directory, range(3))).path / "catalogue.sqlite"
    with closing(sqlite3.connect(catalog_file)) as database:
        assert database.execute("PRAGMA user_version").fetchone() == (INDEX_FORMAT_VERSION,)
        database.execute(f"PRAGMA user_version = {INDEX_FORMAT_VERSION + 1}")
    before = catalog_file.read_bytes()
    for open_index in (Index.open, Index.build):
        with pytest.raises(StoreError, match=r"newer release .* upgrade cbirfw"):
            open_index(image_directory)
    assert catalog_file.read_bytes() == before
