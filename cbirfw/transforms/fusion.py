"""Transforms that combine regions or feature groups: concatenation, renaming and weighted fusion."""

from dataclasses import replace
from itertools import groupby
from typing import ClassVar

import numpy as np
from pydantic import Field, PositiveFloat

from cbirfw.core.arrays import Array, Features, FittedState, get_group_slices
from cbirfw.errors import InputError
from cbirfw.transforms.base import Transform, centre_sample, check_feature_names
from cbirfw.transforms.decomposition import Whiten
from cbirfw.transforms.scaling import Balance, l2_normalize


class Join(Transform):
    """Concatenate all regions into one vector, with a group for each pair of region and feature.

    >>> method = Method.parse("grid(2) | moments | join | pca(8)")
    """

    joins_regions: ClassVar[bool] = True

    def apply(self, features: Features, fitted: FittedState) -> Features:
        groups = tuple(
            group._replace(region=group.region or region)
            for region in features.regions
            for group in features.groups
        )
        return Features(features.values.reshape(len(features.values), 1, -1), ("whole",), groups)


class Rename(Transform):
    """Rename feature groups. Adjacent groups that get the same name are merged.

    >>> method = Method.of(Whole(), Moments(), Wavelet(), Rename({"texture": "detail"}))
    """

    names: dict[str, str] = Field(default_factory=dict)
    """A mapping from old names to new names."""

    def __hash__(self) -> int:
        return hash(frozenset(self.names.items()))

    def fit(self, sample: Features) -> FittedState:
        check_feature_names(self.names, sample)
        return {}

    def apply(self, features: Features, fitted: FittedState) -> Features:
        renamed = [
            group._replace(feature=self.names.get(group.feature, group.feature)) for group in features.groups
        ]
        runs = [list(run) for _, run in groupby(renamed, key=lambda group: (group.feature, group.region))]
        if len(runs) != len({(group.feature, group.region) for group in renamed}):
            raise InputError("features that get the same name must be adjacent in the vector")
        groups = tuple(run[0]._replace(size=sum(group.size for group in run)) for run in runs)
        return replace(features, groups=groups)


class Favour(Transform):
    """Centre and normalise, so that the first feature group has a fixed fraction of the squared norm.

    The other groups are balanced and whitened, which suits histograms. The first is not whitened,
    since a network's directions of highest variance are those that separate object classes.

    >>> method = Method.parse("whole | vit + classic | favour(0.7)")
    """

    share: float = Field(default=0.7, gt=0, lt=1)
    """The first group's fraction of the squared norm."""

    def fit(self, sample: Features) -> FittedState:
        first, others = self._split_first_group(sample)
        balance = Balance().fit(others)
        whitening = Whiten().fit(Balance().apply(others, balance))
        return {"first_centre": centre_sample(first)[0], **balance, **whitening}

    def apply(self, features: Features, fitted: FittedState) -> Features:
        first, others = self._split_first_group(features)
        whitened = Whiten().apply(Balance().apply(others, fitted), fitted)
        blocks = [
            l2_normalize(first - fitted["first_centre"]) * self.share**0.5,
            l2_normalize(whitened.values) * (1 - self.share) ** 0.5,
        ]
        return replace(features, values=np.concatenate(blocks, axis=-1))

    def _split_first_group(self, features: Features) -> tuple[Array, Features]:
        if len(features.groups) < 2:
            raise InputError(f"{self.name} needs several features, not {features.groups[0].feature} alone")
        first, others = np.split(features.values, [features.groups[0].size], axis=-1)
        return first, replace(features, values=others, groups=features.groups[1:])


class Blend(Transform):
    """Centre and L2-normalise each feature group, and give it a fixed fraction of the distance.

    >>> blend = Blend({"meaning": 3, "colour": 1}, whitened=("colour",))
    """

    shares: dict[str, PositiveFloat] = Field(default_factory=dict)
    """The relative weight of each feature group. The default is 1."""
    whitened: tuple[str, ...] = ()
    """Groups that are whitened first. That suits histograms, but not a network's embeddings."""
    literal: tuple[str, ...] = ()
    """Groups that are not normalised, since their norm is informative. Their weight holds on average."""

    def __hash__(self) -> int:
        return hash((frozenset(self.shares.items()), self.whitened, self.literal))

    def fit(self, sample: Features) -> FittedState:
        check_feature_names([*self.shares, *self.whitened, *self.literal], sample)
        centre, centred = centre_sample(sample.values)
        weights = np.array([self.shares.get(group.feature, 1) for group in sample.groups])
        scales, matrices = np.sqrt(weights / weights.sum(), dtype=np.float32), {}
        for index, columns in enumerate(get_group_slices(sample.groups)):
            group, values = sample.groups[index], centred[:, columns]
            if group.feature in self.whitened:
                group_sample = Features(sample.values[..., columns], sample.regions, (group,))
                matrices[f"matrix{index}"] = matrix = Whiten().fit(group_sample)["matrix"]
                values = values @ matrix
            if group.feature in self.literal:
                scales[index] /= np.sqrt(np.vecdot(values, values).mean()) or 1
        return {"centre": centre, "scales": scales, **matrices}

    def apply(self, features: Features, fitted: FittedState) -> Features:
        centred = features.values - fitted["centre"]
        blocks: list[Array] = []
        for index, columns in enumerate(get_group_slices(features.groups)):
            group, values = features.groups[index], centred[..., columns]
            if group.feature in self.whitened:
                values = values @ fitted[f"matrix{index}"]
            if group.feature not in self.literal:
                values = l2_normalize(values)
            blocks.append(values * fitted["scales"][index])
        return replace(features, values=np.concatenate(blocks, axis=-1))

    def apply_to_direction(self, features: Features, fitted: FittedState) -> Features:
        return super().apply_to_direction(features, {**fitted, "centre": np.zeros_like(fitted["centre"])})
