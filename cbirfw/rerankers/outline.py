"""Object localisation: a similarity map over a grid of patch embeddings, and its maximum-sum box."""

import numpy as np
from pydantic import Field

from cbirfw.core.arrays import Array
from cbirfw.core.boxes import FULL_BOX, compute_cell_weights
from cbirfw.core.parts import Part
from cbirfw.descriptors import Vit
from cbirfw.layouts import Grid
from cbirfw.rerankers.base import ImageBatch, Reranker, Shortlist
from cbirfw.transforms import Pca, Quantise, Unit
from cbirfw.transforms.scaling import l2_normalize

BOX_GRID_SIZE = 16  # Box coordinates are multiples of 1 / BOX_GRID_SIZE.
_BATCH_SIZE = 64  # maps
_PCA_DIMS = 64
_BACKGROUND_WEIGHT = 0.4  # of the cells outside an example's box, which count negatively


class Outline(Reranker):
    """Localises the query object in each hit, and leaves the ranking unchanged.

    The index stores a short embedding for each cell of a grid. A cell's score is its similarity to the cells
    inside the examples' boxes, minus a part of that to the cells outside. The box is the rectangle with the
    highest total. For a text query without a box, the object is what its top results have in common.

    >>> hit = index.search("van.jpg", box=(0.1, 0.2, 0.6, 0.9), method="smart | outline(level=0.6)").top(1)[0]
    """

    cells: int = Field(default=6, ge=2, le=16)
    """Grid cells per side. With the default model, each cell takes 448 bytes per image."""
    model: str = Field(default=Vit().model, min_length=1)
    """As for `vit`. If a view has the same model, they share one forward pass."""
    level: float = Field(default=0.52, gt=0, lt=1)
    """The threshold on an image's min-max scaled cell scores. A higher one gives tighter boxes."""

    def view_parts(self) -> list[Part]:
        return [Grid(n=self.cells), Vit(model=self.model), Pca(dims=_PCA_DIMS), Unit(), Quantise()]

    def boxes(self, shortlist: Shortlist) -> Array:
        examples, results = shortlist.examples, shortlist.results
        has_box, is_query = (examples.boxes != FULL_BOX).any(axis=1), np.arange(len(examples)) < shortlist.own
        if not shortlist.anywhere and has_box[is_query].any():  # match="same" fixes the results' boxes.
            return results.boxes
        # An example without a box locates the object only if it is the query and match is "any".
        grades = shortlist.grades.clip(0) * (has_box | (is_query & shortlist.anywhere))
        prototypes = (
            [self._find_common_prototype(shortlist.best_for_words)] if shortlist.best_for_words else []
        )
        if grades.any():
            foreground = compute_cell_weights(examples.boxes, self.cells)
            prototypes.append(_compute_prototype(examples.features, foreground, grades))
        return self._find_boxes(results.features, np.sum(prototypes, 0)) if prototypes else results.boxes

    def _find_common_prototype(self, ranked: ImageBatch) -> Array:
        """Return a (dims,) prototype of the cells that differ from each image's border, refined once."""
        is_border = np.pad(np.zeros((self.cells - 2,) * 2), 1, constant_values=1).ravel()
        features, weights = ranked.features, 1 / np.arange(1, len(ranked) + 1)
        saliency = min_max_scale(-np.vecdot(features, (is_border @ features)[:, None]))
        boxes = self._find_boxes(features, _compute_prototype(features, saliency, weights))
        return _compute_prototype(features, compute_cell_weights(boxes, self.cells), weights)

    def _find_boxes(self, features: Array, prototype: Array) -> Array:
        return find_max_sum_boxes(
            np.vecdot(features, prototype).reshape(-1, self.cells, self.cells), self.level
        )


def _compute_prototype(features: Array, foreground: Array, weights: Array) -> Array:
    """Return the (dims,) weighted mean of foreground minus background, over (n, cells, dims) `features`.

    `foreground` is the fraction of each cell that the object covers, and `weights` is (n,).
    """
    foreground = foreground.reshape(len(features), 1, -1)
    background = np.where(foreground < 0.999, 1 - foreground, 0)
    contrasts = l2_normalize(foreground @ features) - _BACKGROUND_WEIGHT * l2_normalize(background @ features)
    return np.asarray(np.average(contrasts[:, 0], axis=0, weights=weights), np.float32)


def find_max_sum_boxes(maps: Array, threshold: float) -> Array:
    """Return the (n, 4) boxes with the greatest sums in (n, side, side) `maps` (Lampert et al. 2008).

    Each map is min-max scaled, and `threshold` is subtracted. It is then interpolated bilinearly, so that a
    box may end within a cell. A constant map gives the whole image.
    """
    side = maps.shape[1]
    coordinates = ((np.arange(BOX_GRID_SIZE) + 0.5) * side / BOX_GRID_SIZE - 0.5).clip(0, side - 1)
    interpolation = np.maximum(1 - np.abs(coordinates[:, None] - np.arange(side)), 0).astype(np.float32)
    scores = interpolation @ (min_max_scale(maps) - threshold) @ interpolation.T
    batches = np.array_split(scores, 1 + len(maps) // _BATCH_SIZE)
    return np.asarray(np.concatenate(list(map(_find_max_subarrays, batches))) / BOX_GRID_SIZE)


def min_max_scale(maps: Array) -> Array:
    """Scale each of (n, ...) `maps` to [0, 1]. A constant map becomes all ones."""
    axes = tuple(range(1, maps.ndim))
    ranges = np.ptp(maps, axis=axes, keepdims=True)
    return np.asarray(1 - (maps.max(axis=axes, keepdims=True) - maps) / np.where(ranges > 0, ranges, 1))


def _find_max_subarrays(scores: Array) -> Array:
    """Return (n, 4) integer boxes. In each band of rows, the best one starts at a minimum of prefix sums."""
    integral = np.pad(scores.cumsum(axis=1).cumsum(axis=2), [(0, 0), (1, 0), (1, 0)])
    tops, bottoms = np.triu_indices(BOX_GRID_SIZE + 1, 1)
    prefix_sums = integral[:, bottoms] - integral[:, tops]
    sums = prefix_sums[..., 1:] - np.minimum.accumulate(prefix_sums[..., :-1], axis=-1)
    band, last_column = np.divmod(sums.reshape(len(scores), -1).argmax(axis=1), BOX_GRID_SIZE)
    can_start = np.arange(BOX_GRID_SIZE + 1) <= last_column[:, None]
    first_column = np.where(can_start, prefix_sums[np.arange(len(scores)), band], np.inf).argmin(axis=1)
    return np.stack([first_column, tops[band], last_column + 1, bottoms[band]], axis=1)
