"""Database-side augmentation: transforms that average a vector with its nearest neighbours."""

from dataclasses import replace

import numpy as np
from pydantic import Field, PositiveInt

from cbirfw.core.arrays import Features, FittedState, get_group_slices
from cbirfw.transforms.base import (
    MAX_TRAINING_VECTORS,
    Transform,
    check_feature_names,
    select_training_vectors,
)
from cbirfw.transforms.scaling import l2_normalize

MIN_SAMPLES_PER_NEIGHBOUR = 20
BATCH_SIZE = 256

MAX_REGIONS_PER_IMAGE = 3


class Smooth(Transform):
    """Move each unit vector towards its nearest neighbours in the fitted sample.

    This is database-side augmentation (Arandjelovic and Zisserman 2012), against a sample so that
    its cost is linear. The weights fall to zero at the last neighbour, so the output is continuous.

    >>> method = Method.parse("whole | classic | unit | smooth(10, share=0.3) | unit")
    """

    neighbours: PositiveInt = 20
    """The number of neighbours to average. A small collection uses fewer, to exclude unrelated images."""
    share: float = Field(default=0.45, ge=0, lt=1)
    """The weight of the neighbours' mean in the output."""

    def fit(self, sample: Features) -> FittedState:
        return {"anchors": select_training_vectors(sample.values)}

    def apply(self, features: Features, fitted: FittedState) -> Features:
        anchors = fitted["anchors"]
        neighbour_count = min(self.neighbours, len(anchors) // MIN_SAMPLES_PER_NEIGHBOUR)
        if not neighbour_count:
            return features
        rows = features.values.reshape(-1, anchors.shape[1]).copy()
        for start in range(0, len(rows), BATCH_SIZE):
            batch = rows[start : start + BATCH_SIZE]
            similarities = batch @ anchors.T
            nearest = np.argpartition(similarities, -neighbour_count - 1)[:, -neighbour_count - 1 :]
            top_similarities = np.take_along_axis(similarities, nearest, axis=1)
            # The constant makes the weights uniform if all similarities are equal.
            weights = np.sqrt(top_similarities - top_similarities.min(axis=1, keepdims=True)) + 1e-6
            weights /= weights.sum(axis=1, keepdims=True)
            batch += self.share * ((weights[:, None] @ anchors[nearest])[:, 0] - batch)
        return replace(features, values=rows.reshape(features.values.shape))

    def apply_to_direction(self, features: Features, fitted: FittedState) -> Features:
        if self.inherits_from_built_in("apply"):
            return features
        # Whatever else the subclass's `apply` does to images must be done to directions too.
        return Transform.apply_to_direction(self.model_copy(update={"share": 0}), features, fitted)


class SmoothFeatures(Smooth):
    """As `smooth`, but each feature group keeps its norm, and therefore its fraction of the distance.

    At most three regions of an image serve as neighbours, so that the sample covers many images.

    >>> method = Method.parse("whole | classic | blend | smooth_features(6, spared=['colour'])")
    """

    spared: tuple[str, ...] = ()
    """Feature groups that are not changed."""

    def fit(self, sample: Features) -> FittedState:
        check_feature_names(self.spared, sample)
        image_count, region_count, dims = sample.values.shape
        shuffled = np.random.default_rng(0).random((image_count, region_count)).argsort(axis=1)
        selected = sample.values[np.arange(image_count)[:, None], shuffled[:, :MAX_REGIONS_PER_IMAGE]]
        return {"anchors": selected.reshape(-1, dims)[:MAX_TRAINING_VECTORS].astype(np.float16)}

    def apply(self, features: Features, fitted: FittedState) -> Features:
        anchors = fitted["anchors"].astype(np.float32)
        smoothed, values = super().apply(features, {"anchors": anchors}).values, features.values.copy()
        for group, columns in zip(features.groups, get_group_slices(features.groups), strict=True):
            if group.feature not in self.spared:
                norms = np.linalg.norm(values[..., columns], axis=-1, keepdims=True)
                values[..., columns] = l2_normalize(smoothed[..., columns]) * norms
        return replace(features, values=values)
