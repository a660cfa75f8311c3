"""What a run reuses from earlier runs, and how its work grows."""

import shutil
import sqlite3
from contextlib import closing

import numpy as np
import pytest

from cbirfw import Index, delete_index
from cbirfw.duplicates import candidates
from tests.copies import add_caption, make_photo

PAIR = [["a.jpg", "small.jpg"]]


@pytest.fixture
def directory(image_directory):
    make_photo(0).save(image_directory / "a.jpg", quality=92)
    make_photo(0).resize((200, 150)).save(image_directory / "small.jpg")
    make_photo(1).crop((200, 100, 330, 200)).save(image_directory / "part.jpg")
    return image_directory


def record_calls(monkeypatch, owner, name):
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: calls.append(arguments) or function(*arguments))
    return calls


def find_paths(directory, **options):
    index = Index.build(directory, method="detail", **options)
    return sorted([copy.path for copy in group] for group in index.duplicates())


def test_later_run_examines_only_new_images(directory, monkeypatch):
    assert find_paths(directory) == PAIR
    (directory / "a.jpg").rename(directory / "renamed.jpg")
    make_photo(1).save(directory / "whole.jpg")
    searches = record_calls(monkeypatch, candidates.PairVerifier, "_iterate_candidates")
    assert find_paths(directory) == [["renamed.jpg", "small.jpg"], ["whole.jpg", "part.jpg"]]
    assert len(searches) == 1


def test_pair_is_found_when_absent_member_returns(directory, tmp_path):
    (directory / "small.jpg").rename(tmp_path / "small.jpg")
    assert find_paths(directory) == []
    (directory / "a.jpg").rename(tmp_path / "a.jpg")
    (tmp_path / "small.jpg").rename(directory / "small.jpg")
    assert find_paths(directory) == []
    (tmp_path / "a.jpg").rename(directory / "a.jpg")
    assert find_paths(directory) == PAIR


def test_pair_is_found_when_listed_but_missing_member_returns(directory, tmp_path):
    index = Index.build(directory, method="detail")
    (directory / "a.jpg").rename(tmp_path / "a.jpg")
    assert index.duplicates() == []
    (tmp_path / "a.jpg").rename(directory / "a.jpg")
    assert find_paths(directory) == PAIR


def test_repair_clears_the_cache(directory, monkeypatch):
    find_paths(directory)
    comparisons = record_calls(monkeypatch, candidates, "compare_files")
    assert find_paths(directory) == PAIR and not comparisons
    assert find_paths(directory, repair=True) == PAIR and comparisons


def test_tables_of_earlier_rules_are_dropped(directory):
    index = Index.build(directory, method="detail")
    with closing(sqlite3.connect(index.path / "duplicates.sqlite", autocommit=True)) as database:
        database.execute("CREATE TABLE examined_1 (key INTEGER PRIMARY KEY)")
        database.executemany("INSERT INTO examined_1 VALUES (?)", index.keys[:, None].tolist())
        assert find_paths(directory) == PAIR
        assert not database.execute("SELECT * FROM sqlite_master WHERE name = 'examined_1'").fetchall()


def test_damaged_cache_is_rebuilt_and_deleted_with_the_index(directory):
    (Index.build(directory, method="detail").path / "duplicates.sqlite").write_bytes(b"no database" * 100)
    assert find_paths(directory) == PAIR
    assert not delete_index(directory).exists()


def test_identical_groups_need_no_local_features(directory):
    shutil.copy(directory / "part.jpg", directory / "twin.jpg")
    ((_, twin),) = (index := Index.build(directory, method="hsiao")).duplicates(identical=True)
    assert (twin.path, twin.replacement) == ("twin.jpg", "part.jpg")
    assert not index.has_method("detail")


@pytest.mark.parametrize("is_captioned", [False, True])
def test_work_per_near_copy_is_bounded(image_directory, monkeypatch, is_captioned):
    file_count, rng, image = 30, np.random.default_rng(0), make_photo(0, (200, 150))
    for number in range(file_count):
        (add_caption(image, rng) if is_captioned else image).save(
            image_directory / f"{number}.jpg", quality=95 - number
        )
    comparisons = record_calls(monkeypatch, candidates, "compare_files")
    verifications = record_calls(monkeypatch, candidates.KeypointMatcher, "match_image")
    groups = find_paths(image_directory)
    assert is_captioned or list(map(len, groups)) == [file_count]
    assert len(comparisons) <= (8 if is_captioned else 2) * file_count
    assert len(verifications) <= 16 * file_count
