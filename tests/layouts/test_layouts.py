from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cbirfw import InputError
from cbirfw.core.boxes import compute_area, compute_intersection_area, to_pixel_boxes
from cbirfw.layouts import Five, Grid, Whole


def count_covering_boxes(layout, side):
    counts = np.zeros((side, side), int)
    for x0, y0, x1, y1 in to_pixel_boxes(layout.compute_boxes(), side):
        counts[y0:y1, x0:x1] += 1
    return counts


@given(st.integers(1, 32), st.integers(32, 200))
def test_grid_without_overlap_partitions_image(n, side):
    assert (count_covering_boxes(Grid(n), side) == 1).all()
    assert compute_area(Grid(n).compute_boxes()) == pytest.approx(1 / n**2)


@given(st.integers(1, 32), st.floats(0, 0.9), st.integers(32, 200))
def test_layouts_cover_every_pixel(n, overlap, side):
    for layout in (Grid(n, overlap), Five(), Whole(), Whole() + Grid(n)):
        assert count_covering_boxes(layout, side).min() >= 1


@given(st.integers(2, 8), st.floats(0, 0.9))
def test_adjacent_grid_blocks_overlap_by_given_fraction(n, overlap):
    first, second = Grid(n, overlap).compute_boxes()[:2]
    assert compute_intersection_area(first, second) / compute_area(first) == pytest.approx(overlap, abs=1e-9)


def test_five_has_four_quadrants_and_equal_sized_centre():
    *quarters, center = Five().compute_boxes()
    assert compute_area(Five().compute_boxes()) == pytest.approx(0.25)
    assert not any(compute_intersection_area(a, b) for a, b in combinations(quarters, 2))
    assert center.tolist() == [0.25, 0.25, 0.75, 0.75]


def test_union_preserves_box_order_and_has_unique_region_names():
    union = Whole() + Grid(2) + Grid(2, 0.5)
    assert union.compute_boxes().tolist() == [
        box for part in union.get_members() for box in part.compute_boxes().tolist()
    ]
    assert len(set(union.region_names())) == 9


@pytest.mark.parametrize(("n", "limit"), [(0, "1"), (33, "32"), (10**9, "32")])
def test_grid_rejects_size_out_of_range(n, limit):
    with pytest.raises(InputError, match=f"grid: n: .* {limit}$"):
        Grid(n)
