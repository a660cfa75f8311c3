"""Paging repeats no image and skips none, and `refine` hides exactly the images that were returned."""

import json
from copy import deepcopy
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule, run_state_machine_as_test

from cbirfw import PAGE_SIZE, Index, SearchState
from cbirfw.search.context import SearchContext
from tests.scenes import get_paths, make_patch_image, write_patch_images

QUERY = "bus/bus-01.jpg"


def get_seeds(hits):
    """Return the seeds that `write_patch_images` named the files by. They identify images across moves."""
    return [int(Path(hit.path).stem) for hit in hits]


def read_remaining_pages(search):
    hits = list(search.page())
    while search.has_next_page:
        search.turn()
        hits += search.page()
    return hits


def round_trip_json(state):
    return SearchState.from_json(state.to_json())


@pytest.fixture
def length_dependent_ranking(monkeypatch):
    """The worst case of approximate retrieval: rankings of different lengths are unrelated."""
    rank = SearchContext.get_ranking

    def rank_shuffled(context, state, k, *options):
        ranking = rank(context, state, len(context.snapshot.listing), *options)
        return ranking.take(np.random.default_rng(k).permutation(len(ranking.rows))[:k].tolist())

    monkeypatch.setattr(SearchContext, "get_ranking", rank_shuffled)


@pytest.fixture
def index_versions(image_directory):
    """Three versions of one index. Each update adds, deletes and moves images."""
    versions = [Index.build(write_patch_images(image_directory, range(66)), method="hsiao")]
    for first in 0, 20:
        for seed in range(first, first + 8):
            (image_directory / f"{seed}.png").unlink()
        (target := image_directory / f"moved-{first}").mkdir()
        for seed in range(first + 8, first + 20):
            (image_directory / f"{seed}.png").rename(target / f"{seed}.png")
        versions.append(Index.build(write_patch_images(image_directory, range(100 + first, 113 + first))))
    return versions


@dataclass
class PagingModel:
    page_index: int = 0
    pages: dict = field(default_factory=dict)
    returned: set = field(default_factory=set)
    hidden: set = field(default_factory=set)


class PagingMachine(RuleBasedStateMachine):
    def __init__(self, index_versions):
        super().__init__()
        self.index, *self.later_versions = index_versions
        self.search = self.index.search(make_patch_image(999, (48, 32)))
        self.model, self.undo_stack = PagingModel(), []

    def get_indexed_seeds(self):
        return set(get_seeds(self.index.images()))

    def push_undo_step(self, restarts_paging):
        self.undo_stack.append(deepcopy(self.model))
        if restarts_paging:
            self.model.page_index, self.model.pages = 0, {}

    @rule()
    def read_page(self):
        model, indexed, seeds = self.model, self.get_indexed_seeds(), get_seeds(self.search.page())
        recorded = [seed for seed in model.pages.get(model.page_index, []) if seed in indexed]
        added = seeds[len(recorded) :]
        assert seeds[: len(recorded)] == recorded and len(set(seeds)) == len(seeds) <= PAGE_SIZE
        assert model.hidden.union(*model.pages.values()).isdisjoint(added)
        if seeds:
            model.pages[model.page_index] = seeds
        model.returned.update(seeds)

    @rule(offset=st.sampled_from([1, 1, 1, -1, 2, 1000, -1000]), reads_page=st.booleans())
    def turn_pages(self, offset, reads_page):
        self.search.turn(offset)
        self.model.page_index = max(0, self.model.page_index + offset)
        if reads_page:
            self.read_page()

    @rule(row=st.integers(0, 60), is_relevant=st.booleans(), learn=st.booleans())
    def mark_image(self, row, is_relevant, learn):
        self.push_undo_step(restarts_paging=learn)
        self.search.mark(
            **{"relevant" if is_relevant else "irrelevant": self.index.get_hits([row])}, learn=learn
        )

    @rule()
    def change_filter(self):
        self.push_undo_step(restarts_paging=True)
        self.search.state = self.search.state.change_filters(("*.png",))

    @rule()
    def refine_search(self):
        self.push_undo_step(restarts_paging=True)
        self.search.refine()
        self.model.hidden |= self.model.returned
        ranked = self.index.get_hits(self.search.ranking(999).rows)
        assert set(get_seeds(ranked)) == self.get_indexed_seeds() - self.model.hidden

    @rule(k=st.sampled_from([3, 999]))
    def read_top(self, k):
        self.model.returned.update(get_seeds(self.search.top(k)[:PAGE_SIZE]))

    @precondition(lambda self: self.undo_stack)
    @rule()
    def undo_step(self):
        self.search.undo()
        self.model = self.undo_stack.pop()

    @rule(updates_index=st.booleans())
    def save_and_resume(self, updates_index):
        if updates_index and self.later_versions:
            self.index = self.later_versions.pop(0)
        self.search = self.index.resume(round_trip_json(self.search.state))

    def teardown(self):
        """Reading every page from the first must return each image that is not hidden once."""
        self.search.turn(-self.model.page_index)
        expected = sorted(self.get_indexed_seeds() - self.model.hidden)
        assert sorted(get_seeds(read_remaining_pages(self.search))) == expected


def test_paging_matches_the_model_for_any_history(index_versions, length_dependent_ranking):
    run_state_machine_as_test(
        lambda: PagingMachine(index_versions), settings=settings(stateful_step_count=20)
    )


def test_pages_are_consecutive_slices_of_a_stable_ranking(index):
    search = index.search(QUERY, method="hsiao")
    expected = search.top(len(index))
    search.turn(2)
    assert search.page() == expected[40:60] == search.get_returned_hits()
    search.turn(-2)
    assert read_remaining_pages(search) == expected == search.get_returned_hits()


def test_refine_hides_the_page_returned_before_a_learnt_mark(index):
    search = index.search(QUERY)
    page = search.page()
    search.mark(page[-2:], page[1:4])
    search.refine()
    assert get_paths(search.state.seen) == get_paths(page)


@pytest.mark.parametrize("learn", [False, True])
def test_refine_hides_the_first_20_hits_of_top(index, learn):
    search = index.search(QUERY)
    hits = search.top(30)
    search.mark(hits[1:3], hits[5], learn=learn)
    search.refine()
    assert set(index.paths) - set(get_paths(search.top(len(index)))) == set(get_paths(hits[:PAGE_SIZE]))


def test_refine_does_not_hide_skipped_pages(index):
    search = index.search(QUERY)
    search.turn(10**30)
    assert not search.has_next_page and not search.page()
    search.turn(-(10**30))
    assert search.has_next_page
    search.refine()
    assert not search.state.seen


@pytest.mark.parametrize("changes", [{"within": ("tree",)}, {"box": (0, 0, 0.5, 0.5)}, {"hide": ("query",)}])
def test_replace_discards_pages_of_another_ranking(index, changes):
    search = index.search(QUERY)
    search.page()
    search.state = search.state.replace(**changes)
    assert search.page() == search.top(PAGE_SIZE)


def test_new_images_follow_the_recorded_page_with_a_notice(image_directory):
    search = Index.build(write_patch_images(image_directory, range(25)), method="hsiao").search(
        make_patch_image(99, (48, 32))
    )
    first_page = search.page()
    resumed = Index.build(write_patch_images(image_directory, [99])).resume(search.state)
    assert resumed.page() == first_page and "the index has changed" in resumed.notices[0]
    resumed.turn()
    assert resumed.page()[0].path == "99.png"


def test_recorded_page_omits_deleted_files_and_is_refilled(image_directory):
    search = Index.build(write_patch_images(image_directory, range(25)), method="hsiao").search("0.png")
    search.state = search.state.replace(hide=("gone",))
    expected = search.top(PAGE_SIZE + 1)
    (image_directory / search.page()[3].path).unlink()
    assert search.page() == expected[:3] + expected[4:]


def test_recorded_page_omits_files_moved_out_of_the_filter(image_directory):
    search = Index.build(write_patch_images(image_directory / "in", range(3)).parent, method="hsiao").search(
        "in/0.png", within="in"
    )
    search.page()
    (image_directory / "in/1.png").rename(image_directory / "1.png")
    assert get_paths(Index.build(image_directory).resume(search.state).page()) == ["in/0.png", "in/2.png"]


def test_pages_of_another_collection_are_discarded(image_directory, tmp_path):
    search = Index.build(write_patch_images(image_directory, range(5)), method="hsiao").search(
        make_patch_image(7, (48, 32))
    )
    search.page()
    resumed = Index.build(write_patch_images(tmp_path / "other", range(3, 9)), method="hsiao").resume(
        search.state
    )
    assert resumed.page() == resumed.top(PAGE_SIZE)


def test_portable_file_lists_no_returned_image(index, tmp_path):
    search = index.search(QUERY)
    page = search.page()
    search.mark(page[1])
    search.page()
    search.save(file := tmp_path / "portable.json", portable=True)
    assert [path for path in index.paths if path in file.read_text()] == sorted([QUERY, page[1].path])


def test_format_2_migration_records_the_pages_reached_in_every_step(index):
    search = index.search(QUERY, method="hsiao")
    expected = search.top(60)
    earlier = [{"page": 0, "furthest_page": 0}]
    record = json.loads(search.state.to_json()) | {"format": 2, "page": 1, "furthest_page": 2}
    resumed = index.resume(SearchState.from_json(json.dumps(record | {"earlier": earlier})))
    assert resumed.page() == expected[20:40] and json.loads(resumed.state.to_json())["format"] == 3
    resumed.refine()
    assert get_paths(resumed.state.seen) == get_paths(expected)
    resumed.state = round_trip_json(resumed.state).undo_step().undo_step()
    assert list(chain.from_iterable(get_paths(page.hits) for page in resumed.state.pages)) == get_paths(
        expected[:20]
    )


def test_format_2_migration_records_no_page_of_marks_that_were_never_ranked(index):
    search = index.search(QUERY)
    search.mark("bus/bus-02.jpg")
    record = json.loads(search.state.to_json())
    saved = {name: record[name] for name in ("method", "images", "marks")} | {"format": 2}
    (resumed := index.resume(SearchState.from_json(json.dumps(saved)))).refine()
    assert not resumed.state.seen
