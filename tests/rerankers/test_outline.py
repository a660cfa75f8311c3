"""The `outline` re-ranker, on synthetic cell features."""

from itertools import combinations

import numpy as np
import pytest

from cbirfw.core.boxes import FULL_BOX, compute_cell_weights
from cbirfw.rerankers import ImageBatch, Outline, Shortlist
from cbirfw.rerankers.outline import BOX_GRID_SIZE, find_max_sum_boxes, min_max_scale

FOREGROUND, BACKGROUND = np.eye(2, dtype=np.float32)
OBJECT_BOXES = np.array([(0.125, 0.5, 0.625, 0.75), (0.5, 0, 1, 0.375), (0.25, 0.25, 0.5, 0.875)])
OUTLINE = Outline(8)


def make_batch(object_boxes, boxes=None):
    foreground = compute_cell_weights(np.array(object_boxes), OUTLINE.cells).reshape(len(object_boxes), -1, 1)
    boxes = np.tile(FULL_BOX, (len(object_boxes), 1)) if boxes is None else np.array(boxes)
    return ImageBatch(boxes, None, lambda: foreground * FOREGROUND + (1 - foreground) * BACKGROUND)


def compute_boxes(examples, grades, own=1, **options):
    return OUTLINE.compute_boxes(
        Shortlist(make_batch(OBJECT_BOXES), np.zeros(3), examples, np.array(grades), own, **options)
    )


def test_outline_localises_object_at_any_position():
    assert compute_boxes(
        make_batch(OBJECT_BOXES[:1], OBJECT_BOXES[:1]), [1.0], anywhere=True
    ) == pytest.approx(OBJECT_BOXES)


def test_outline_keeps_boxes_when_match_is_same():
    assert (compute_boxes(make_batch(OBJECT_BOXES[:1], OBJECT_BOXES[:1]), [1.0]) == FULL_BOX).all()


def test_outline_ignores_irrelevant_marks_and_marks_without_box():
    examples = make_batch(OBJECT_BOXES, [OBJECT_BOXES[0], (0, 0.5, 0.4, 1), FULL_BOX])
    assert compute_boxes(examples, [1.0, -1.0, 1.0], anywhere=True) == pytest.approx(OBJECT_BOXES)


def test_outline_localises_common_object_of_top_text_results():
    no_examples = ImageBatch(np.zeros((0, 4)), None, lambda: np.zeros((0, 64, 2)))
    assert compute_boxes(no_examples, [], 0, best_for_words=make_batch(OBJECT_BOXES[::-1])) == pytest.approx(
        OBJECT_BOXES
    )


def test_outline_uses_box_of_relevant_mark_for_whole_image_query():
    examples = make_batch(OBJECT_BOXES[:2], [FULL_BOX, OBJECT_BOXES[1]])
    assert compute_boxes(examples, [1.0, 1.0]) == pytest.approx(OBJECT_BOXES)
    assert (compute_boxes(examples, [1.0, -1.0]) == FULL_BOX).all()


def test_outline_ignores_box_of_mark_when_match_is_same():
    assert (compute_boxes(make_batch(OBJECT_BOXES[:2], OBJECT_BOXES[:2]), [1.0, 1.0]) == FULL_BOX).all()


def test_find_max_sum_boxes_equals_brute_force():
    maps, intervals = (
        np.random.default_rng(0).random((3, BOX_GRID_SIZE, BOX_GRID_SIZE)),
        list(combinations(range(BOX_GRID_SIZE + 1), 2)),
    )
    for scores, box in zip(min_max_scale(maps) - 0.5, find_max_sum_boxes(maps, 0.5), strict=True):
        x0, y0, x1, y1 = np.rint(box * BOX_GRID_SIZE).astype(int)
        best = max(
            scores[top:bottom, left:right].sum() for top, bottom in intervals for left, right in intervals
        )
        assert scores[y0:y1, x0:x1].sum() == pytest.approx(best)


def test_find_max_sum_boxes_returns_full_box_for_constant_map():
    assert (find_max_sum_boxes(np.zeros((130, 6, 6)), 0.5) == FULL_BOX).all()
