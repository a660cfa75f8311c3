"""Transforms that scale components: normalisation, standardisation, balancing and scalar quantisation."""

from dataclasses import replace

import numpy as np
from pydantic import Field, PositiveFloat

from cbirfw.core.arrays import Array, Features, FittedState, get_group_slices
from cbirfw.errors import InputError
from cbirfw.transforms.base import Transform, centre_sample

MIN_RELATIVE_VARIANCE = 0.01  # A fraction of the squared norm of a group's mean.
_RANGE_FACTOR = 1.5  # The quantiser's range exceeds the sample's, for images outside the sample.


def l2_normalize(vectors: Array) -> Array:
    """Return `vectors` scaled to unit L2 norm along the last axis. A zero vector stays zero."""
    norms = np.sqrt(np.vecdot(vectors, vectors))[..., None]
    return np.asarray(vectors / np.where(norms > 0, norms, 1))


class Unit(Transform):
    """L2-normalise each region's vector, so that the squared distance is 2 - 2 cos(angle).

    >>> method = Method.parse("whole | histogram | unit | ssd")
    """

    def apply(self, features: Features, fitted: FittedState) -> Features:
        return replace(features, values=l2_normalize(features.values))


class Standardise(Transform):
    """Give each component mean 0 and variance 1 over all regions, so that their units do not matter.

    >>> method = Method.parse("whole | moments + wavelet | standardise")
    """

    def fit(self, sample: Features) -> FittedState:
        deviation = sample.values.std(axis=(0, 1), dtype=np.float64)
        return {
            "mean": sample.values.mean(axis=(0, 1), dtype=np.float64).astype(np.float32),
            "deviation": np.where(deviation > 1e-7, deviation, 1).astype(np.float32),
        }

    def apply(self, features: Features, fitted: FittedState) -> Features:
        return replace(features, values=(features.values - fitted["mean"]) / fitted["deviation"])


class Balance(Transform):
    """Scale the feature groups so that each contributes equally to the mean distance.

    >>> method = Method.parse("whole | moments + wavelet | balance({'colour': 2})")
    """

    shares: dict[str, PositiveFloat] = Field(default_factory=dict)
    """The relative contribution of each named feature group or region. The default is 1."""

    def __hash__(self) -> int:
        return hash(frozenset(self.shares.items()))

    def fit(self, sample: Features) -> FittedState:
        names = dict.fromkeys(
            name for group in sample.groups for name in (group.feature, group.region) if name
        )
        if unknown_names := self.shares.keys() - names.keys():
            raise InputError(
                f"there is no {min(unknown_names)!r} to balance, only {', '.join(names)} "
                "(a region needs join)"
            )
        centre, centred = centre_sample(sample.values)
        variances = np.square(centred).mean(axis=0)
        scale = np.empty_like(variances)
        for group, columns in zip(sample.groups, get_group_slices(sample.groups), strict=True):
            weight = self.shares.get(group.feature, 1) * self.shares.get(group.region or "", 1)
            # The floor prevents amplifying a near-constant group, such as saturation in grey images.
            variance = max(variances[columns].sum(), MIN_RELATIVE_VARIANCE * np.square(centre[columns]).sum())
            scale[columns] = np.sqrt(weight / (variance or 1))
        return {"scale": scale}

    def apply(self, features: Features, fitted: FittedState) -> Features:
        return replace(features, values=features.values * fitted["scale"])


class Quantise(Transform):
    """Scalar quantisation of each component to 255 levels. A view that ends in it is stored as int8.

    >>> method = Method.parse("whole | classic | pca(64) | unit | quantise")
    """

    def fit(self, sample: Features) -> FittedState:
        max_magnitude = np.abs(sample.values).max(axis=(0, 1))
        max_magnitude = np.maximum(max_magnitude, max_magnitude.max() / 100 or 1)
        return {"step": (max_magnitude * _RANGE_FACTOR / 127).astype(np.float32)}

    def apply(self, features: Features, fitted: FittedState) -> Features:
        return replace(features, values=np.rint(features.values / fitted["step"]) * fitted["step"])

    def get_quantization_step(self, fitted: FittedState) -> Array:
        return fitted["step"]
