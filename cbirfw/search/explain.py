"""Diagnostics of a search: distances decomposed by region and feature, and the texts of `Search.notices`."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from cbirfw.core.arrays import Array
from cbirfw.core.paths import is_missing_or_empty
from cbirfw.matchers import Quadratic
from cbirfw.search.alignment import RegionAlignment
from cbirfw.search.feedback import FeedbackModel
from cbirfw.search.filters import FilterResult
from cbirfw.search.marks import ImageId

type Breakdown = dict[str, dict[str, float]]
"""Values by region name, and then by feature name."""

RESIDUAL_REGION = "rest"
"""The region name for the terms of a distance that no feature accounts for."""
OUTDATED_PAGES_NOTICE = (
    "the index has changed: pages already shown keep their order, and new images follow them"
)


def compute_mean_contributions(alignment: RegionAlignment, model: FeedbackModel) -> Breakdown:
    """Return each region's and feature's fraction of the mean distance to the sample. They sum to 1."""
    sample = alignment.space.sample
    if (terms := model.scorer.compute_contributions(sample)) is None:
        terms = _make_centroid_scorer(model).compute_terms(sample)
    means = terms.mean(axis=0, dtype=np.float64)
    if not means.any():  # Every sampled image equals the query.
        means = model.scorer.weights
    return _make_breakdown(alignment, means / (means.sum() or 1))


def decompose_distance(
    alignment: RegionAlignment, model: FeedbackModel, features: Array, final_distance: float
) -> Breakdown:
    """Return terms for one image's (slots, dims) `features` that sum to its re-ranked `final_distance`.

    A non-additive scorer, such as the kernel, gives a positive distance even to the centroid of the relevant
    examples. The excess over that baseline is split like the weighted squared distance from the centroid.
    """
    scorer, batch = model.scorer, features[None]
    distance = float(scorer(batch)[0])
    if (terms := scorer.compute_contributions(batch)) is None:
        centroid_scorer = _make_centroid_scorer(model)
        terms = centroid_scorer.compute_terms(batch)
        excess = max(distance - float(scorer(centroid_scorer.point[None])[0]), 0)
        terms = terms * excess / (terms.sum() or 1)
    breakdown, baseline = _make_breakdown(alignment, terms[0]), distance - float(terms.sum(dtype=np.float64))
    for name, residual in ("baseline", baseline), ("re-ranking", final_distance - distance):
        if abs(residual) > 1e-5 * max(abs(distance), abs(final_distance)):
            breakdown.setdefault(RESIDUAL_REGION, {})[name] = residual
    return breakdown


def _make_centroid_scorer(model: FeedbackModel) -> Quadratic:
    return Quadratic(model.examples.space, model.examples.relevant.mean(), model.scorer.weights)


def _make_breakdown(alignment: RegionAlignment, values: Array) -> Breakdown:
    """Return (slots, groups) `values` by region and feature name."""
    breakdown: Breakdown = {}
    for slot, slot_values in zip(alignment.slot_names, values.tolist(), strict=True):
        for group, value in zip(alignment.space.groups, slot_values, strict=True):
            breakdown.setdefault(group.region or slot, {})[group.feature] = value
    return breakdown


def get_collection_notices(saved_id: str | None, current_id: str) -> list[str]:
    """Return a notice if the two values of `SearchState.collection` differ."""
    if saved_id in (None, current_id):
        return []
    saved_name, current_name = (str(value).rpartition("-")[0] for value in (saved_id, current_id))
    suffix = " at another path" if saved_name == current_name else ""
    return [f"this search was made on another directory, {saved_name!r}{suffix}"]


def get_missing_mark_notices(marks: Sequence[ImageId]) -> list[str]:
    if not marks:
        return []
    subject = f"the marked image {marks[0].path!r} is"
    if marks[1:]:
        subject = f"{len(marks)} marked images, such as {marks[0].path!r}, are"
    return [f"{subject} no longer in the index, and cannot be used as feedback"]


def get_missing_query_notices(images: Sequence[ImageId]) -> list[str]:
    return [f"the query image {image.path!r} is missing, so the search omits it" for image in images]


def get_filter_notices(filter_result: FilterResult) -> list[str]:
    notices = []
    if count := filter_result.undated_count:
        subject = "1 image has no date, and is" if count == 1 else f"{count:,} images have no date, and are"
        notices.append(f"{subject} left out")
    if filter_result.allowed_mask is not None and not filter_result.allowed_mask.any():
        notices.append("no image passes the filters")
    return notices


def get_deleted_file_notices(directory: Path, paths: Sequence[str]) -> list[str]:
    if is_missing_or_empty(directory):
        return [f"{directory} is missing or empty (is its drive mounted?); results are from the last update"]
    if not paths:
        return []
    subject = f"{len(paths):,} results, such as {paths[0]!r}, have" if paths[1:] else f"{paths[0]!r} has"
    return [f"{subject} been removed since the index was last updated"]
