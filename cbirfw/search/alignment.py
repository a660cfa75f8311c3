"""Region alignment: which stored regions are compared with which parts of the query, for every matcher.

A *slot* is one vector of the query. A *placement* assigns a stored region to each slot. An image's distance
is the minimum over the placements. With 5 stored regions, for example:

- A query without a box has 5 slots and one placement: [[0, 1, 2, 3, 4]].
- A box with match="any" has one slot and 5 placements: [[0], [1], [2], [3], [4]].
- A box with match="same" has one slot and one placement, the region of highest IoU: [[3]].

With a matcher whose `roi` is "overlap", a box instead has a slot for each region that it overlaps.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from cbirfw.core.arrays import Array, FeatureGroup
from cbirfw.core.boxes import (
    FULL_BOX,
    Box,
    compute_area,
    compute_intersection_area,
    find_best_iou_index,
    pool,
)
from cbirfw.core.validation import Weights, validate_weights
from cbirfw.errors import InputError
from cbirfw.index.storage.snapshot import Snapshot
from cbirfw.index.storage.views import StoredView
from cbirfw.matchers import FeatureSpace

type Match = Literal["same", "any"]
"""Whether the query is compared at its own position ("same") or at every position in an image ("any")."""

_TOLERANCE = 1e-5
_SAMPLE_SIZE = 1024


@dataclass(frozen=True)
class SlotMapping:
    """The query's slots and their placements."""

    placements: Array
    """(placements, slots): the index of the stored region that is compared with each slot."""
    weights: Array
    """(slots,): the weight of each slot."""
    boxes: Array
    """(placements, 4): the box of each placement in a stored image."""
    same_position_index: int = 0
    """The index of the placement at the query's own position."""
    box: Box | None = None
    """The query box; None for a whole-image comparison."""
    is_single_region: bool = False
    """True if `box` is encoded as one region; False if it weights the regions that it overlaps."""

    @property
    def same_position_regions(self) -> Array:
        """(slots,): the region indices of the placement at the query's own position."""
        return np.asarray(self.placements[self.same_position_index])


def map_whole_image(region_count: int) -> SlotMapping:
    """Compare each region of the query with the same region of a stored image."""
    return SlotMapping(np.arange(region_count)[None], np.ones(region_count), np.array([FULL_BOX]))


def map_best_region(region_boxes: Array, box: Box, match: Match) -> SlotMapping:
    """Compare `box` with the region of highest IoU, or with every region (Hsiao et al., Eq. 5 and 6)."""
    nearest = find_best_iou_index(region_boxes, box)
    if match == "same":
        return SlotMapping(np.array([[nearest]]), np.ones(1), region_boxes[[nearest]], 0, box, True)
    return SlotMapping(np.arange(len(region_boxes))[:, None], np.ones(1), region_boxes, nearest, box, True)


def map_overlapping_regions(region_boxes: Array, box: Box, mask: Array | None, match: Match) -> SlotMapping:
    """Weight each region by the fraction of it that `box` or `mask` covers (Tian et al., Eq. 11).

    If `match` is "any", the slots are translated together to every position where the layout has regions
    in the same arrangement.
    """
    if mask is None:
        coverage = compute_intersection_area(region_boxes, np.array(box)) / compute_area(region_boxes)
    else:
        coverage = pool(mask[None, ..., None], region_boxes[None])[0, :, 0]
    is_global = (region_boxes == FULL_BOX).all(axis=1)
    if not is_global.all():
        coverage[is_global] = 0
    slots = np.flatnonzero(coverage > _TOLERANCE * coverage.max())
    if not slots.size:
        raise InputError("the box covers none of the layout's regions")
    if match == "same":
        return SlotMapping(slots[None], coverage[slots], np.array([box]), 0, box)
    placements, shifts = _find_translations(region_boxes, slots)
    same_position_index = int(np.abs(shifts).sum(axis=1).argmin())
    boxes = np.clip(np.array(box) + shifts, 0, 1)
    return SlotMapping(placements, coverage[slots], boxes, same_position_index, box)


def _find_translations(region_boxes: Array, slots: Array) -> tuple[Array, Array]:
    """Return the (placements, slots) regions that `slots` translate onto, and the (placements, 4) shifts."""
    placements, shifts = [], []
    for shift in np.tile(region_boxes[:, :2] - region_boxes[slots[0], :2], 2):
        if np.all(np.abs(region_boxes[slots] + shift - 0.5) < 0.5 + _TOLERANCE):
            errors = np.abs(region_boxes[slots, None] + shift - region_boxes).max(axis=-1)
            placement = errors.argmin(axis=1).tolist()
            if errors.min(axis=1).max() < _TOLERANCE and placement not in placements:
                placements.append(placement)
                shifts.append(shift)
    return np.array(placements), np.array(shifts)


def compute_prior_weights(
    weights: Weights | None, slot_names: Sequence[str], groups: Sequence[FeatureGroup], slot_weights: Array
) -> Array:
    """Return (slots, groups) weights before feedback: `slot_weights` times the user's `weights`."""
    if weights is None:
        return slot_weights[:, None].repeat(len(groups), axis=1).astype(np.float64)
    features = list(dict.fromkeys(group.feature for group in groups))
    regions = list(dict.fromkeys(group.region or slot for slot in slot_names for group in groups))
    weights = validate_weights(weights)
    if isinstance(weights, tuple):
        if len(weights) != len(features):
            raise InputError(f"expected {len(features)} weights ({', '.join(features)}), not {len(weights)}")
        weights = dict(zip(features, weights, strict=True))
    by_name = weights or {}
    if unknown := by_name.keys() - {*features, *regions}:
        choices = ", ".join(features + regions)
        raise InputError(f"weights has the unknown name {min(unknown)!r}; choose from {choices}")
    user_weights = [
        [by_name.get(group.feature, 1.0) * by_name.get(group.region or slot, 1.0) for group in groups]
        for slot in slot_names
    ]
    if not np.any(user_weights):
        raise InputError("all weights are zero, so all distances would be equal")
    return np.asarray(slot_weights[:, None] * user_weights)


@dataclass(frozen=True)
class ViewReader:
    """Random access to the rows of a stored view."""

    snapshot: Snapshot
    stored_view: StoredView

    def take_rows(self, rows: Array) -> Array:
        """Return the (rows, regions, dims) vectors of `rows`."""
        return self.stored_view.vectors.take_rows(rows)

    @property
    def sample_rows(self) -> Array:
        """A fixed pseudo-random sample of the listing's rows."""
        return self.snapshot.listing.sample_rows[:_SAMPLE_SIZE]

    def get_sample_vectors(self) -> Array:
        """Return the (rows, regions, dims) vectors of `sample_rows`."""
        return self.stored_view.get_sample_vectors(self.sample_rows)

    def get_region_boxes(self, rows: Array) -> Array:
        """Return the (rows, regions, 4) region boxes of a layout that depends on the image content."""
        assert self.stored_view.view.coordinates_view
        boxes = self.snapshot.get_view(self.stored_view.view.coordinates_view).vectors.take_rows(rows)
        return np.asarray(boxes.astype(np.float64).round(6))


class RegionAlignment:
    """A view, a slot mapping and prior weights. Marks and filters do not affect it; a batch shares one."""

    def __init__(
        self,
        reader: ViewReader,
        slot_mapping: SlotMapping,
        slot_names: Sequence[str],
        weights: Weights | None,
    ) -> None:
        self.reader, self.slot_mapping, self.slot_names = reader, slot_mapping, slot_names
        groups, regions = reader.stored_view.groups, slot_mapping.same_position_regions
        prior = compute_prior_weights(weights, slot_names, groups, slot_mapping.weights)
        self.space = FeatureSpace(groups, prior, lambda: reader.get_sample_vectors()[:, regions])

    @property
    def has_multiple_placements(self) -> bool:
        return len(self.slot_mapping.placements) > 1

    @property
    def query_box(self) -> Box:
        return self.slot_mapping.box or FULL_BOX

    @property
    def has_per_image_boxes(self) -> bool:
        """Whether the placements' boxes differ between images, as under a content-dependent layout."""
        return self.slot_mapping.is_single_region and self.reader.stored_view.fixed_boxes is None

    def get_placement_boxes(self, rows: Array) -> Array:
        """Return the (rows, placements, 4) boxes of all placements in each of `rows`."""
        if self.has_per_image_boxes:
            return self.reader.get_region_boxes(rows)[:, self.slot_mapping.placements[:, 0]]
        return np.broadcast_to(self.slot_mapping.boxes, (len(rows), *self.slot_mapping.boxes.shape))

    def select_placement_boxes(self, rows: Array, placement_indices: Array) -> Array:
        """Return (rows, 4) boxes, given one placement index for each of `rows`."""
        if self.has_per_image_boxes:
            return np.asarray(self.get_placement_boxes(rows)[np.arange(len(rows)), placement_indices])
        return np.asarray(self.slot_mapping.boxes[placement_indices])
