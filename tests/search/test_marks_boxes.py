"""A box that the user drew is returned and kept, and a computed box never becomes one."""

import csv
import io
from dataclasses import replace

import numpy as np
import pytest

from cbirfw import Reranker, SearchState
from cbirfw.exports import format_hits_csv

QUERY, QUERY_BOX = "bus/bus-01.jpg", (0.1, 0.1, 0.9, 0.8)
MARKED_PATH, DRAWN_BOX = "bus/bus-02.jpg", (0.13, 0.21, 0.58, 0.77)


def get_hit(hits, path):
    return next(hit for hit in hits if hit.path == path)


def get_mark(search, path):
    return get_hit(search.state.marks, path)


@pytest.mark.parametrize("learn", [True, False])
@pytest.mark.parametrize("query_box", [None, QUERY_BOX])
def test_every_result_list_returns_the_drawn_box(index, query_box, learn):
    search = index.search(QUERY, box=query_box)
    path = search.page()[1].path
    search.mark((path, DRAWN_BOX), learn=learn)
    resumed = index.resume(SearchState.from_json(search.state.to_json()))
    for hits in search.top(20), search.page(), search.get_returned_hits(), search.matches(), resumed.page():
        assert [hit.path for hit in hits if hit.box == DRAWN_BOX] == [path]
    ranking = search.ranking(20)
    assert ranking.boxes[ranking.rows == index.get_rows(path)[0]].tolist() == [list(DRAWN_BOX)]


def test_csv_export_contains_the_drawn_box(index):
    search = index.search(QUERY, box=QUERY_BOX)
    search.mark((MARKED_PATH, DRAWN_BOX))
    rows = {row["path"]: row for row in csv.DictReader(io.StringIO(format_hits_csv(search.matches())))}
    assert tuple(float(rows[MARKED_PATH][name]) for name in ("x0", "y0", "x1", "y1")) == DRAWN_BOX


def test_query_image_has_the_query_box_until_another_is_drawn(index):
    search = index.search(QUERY, box=QUERY_BOX)
    assert get_hit(search.top(20), QUERY).box == QUERY_BOX
    search.mark((QUERY, DRAWN_BOX))
    assert get_hit(search.top(20), QUERY).box == DRAWN_BOX


@pytest.mark.parametrize("learn", [True, False])
def test_unmark_restores_the_computed_box(index, learn):
    search = index.search(QUERY, box=QUERY_BOX)
    expected = search.page()
    search.mark((expected[1], DRAWN_BOX), learn=learn)
    search.page()
    search.unmark(expected[1], learn=learn)
    assert search.page() == expected


def test_later_mark_keeps_the_drawn_box_unless_it_has_a_new_one(index):
    search = index.search(QUERY, box=QUERY_BOX)
    earlier_hit = get_hit(search.top(len(index)), MARKED_PATH)
    search.mark((MARKED_PATH, DRAWN_BOX))
    for image in MARKED_PATH, earlier_hit, get_hit(search.top(len(index)), MARKED_PATH):
        search.mark({image: 0.5})
        mark = get_mark(search, MARKED_PATH)
        assert (mark.box, mark.drawn, mark.grade) == (DRAWN_BOX, True, 0.5)
    search.mark(replace(earlier_hit, box=QUERY_BOX))
    assert get_mark(search, MARKED_PATH).box == QUERY_BOX


@pytest.mark.parametrize("query_box", [None, QUERY_BOX])
def test_refined_box_from_an_earlier_ranking_does_not_count_as_drawn(index, query_box):
    class MarkDependentOutline(Reranker):
        def boxes(self, shortlist):
            return np.tile([0.01 * len(shortlist.examples), 0.1, 0.7, 0.7], (len(shortlist.results), 1))

    search = index.search(QUERY, box=query_box, method="hsiao | mark_dependent_outline")
    hits = [hit for hit in search.top(4) if hit.path != QUERY]
    search.mark(hits[1])
    assert get_hit(search.top(len(index)), hits[2].path).box != hits[2].box
    search.mark(hits[2])
    assert not get_mark(search, hits[2].path).drawn
