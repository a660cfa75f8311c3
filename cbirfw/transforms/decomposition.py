"""Transforms from the eigendecomposition of the covariance: PCA and whitening."""

from dataclasses import replace

import numpy as np
from pydantic import Field, PositiveInt

from cbirfw.core.arrays import Features, FittedState, get_group_slices
from cbirfw.transforms.base import MIN_TRAINING_IMAGES, Transform, centre_sample, compute_principal_axes

SHRINKAGE_IMAGE_COUNT = 50


class Pca(Transform):
    """Centre each feature group and project it onto its principal components (Hotelling 1933).

    Groups are not mixed, so each can still be weighted and explained. Components are allocated to them
    by variance, and each group keeps at least one.

    >>> method = Method.parse("whole | classic | pca(64)")
    """

    dims: PositiveInt = 256
    """The total number of components to keep, over all groups."""

    def fit(self, sample: Features) -> FittedState:
        centre, centred = centre_sample(sample.values)
        variances, axes = zip(
            *(compute_principal_axes(centred[:, columns]) for columns in get_group_slices(sample.groups)),
            strict=True,
        )
        priorities = np.concatenate([[np.inf, *spectrum[1:]] for spectrum in variances])
        group_indices = np.repeat(range(len(axes)), [group.size for group in sample.groups])
        sizes = np.bincount(
            group_indices[np.argsort(-priorities, kind="stable")[: max(self.dims, len(axes))]]
        )
        bases = {f"basis{i}": axes[i][:, :size].astype(np.float32) for i, size in enumerate(sizes)}
        return {"centre": centre, **bases}

    def apply(self, features: Features, fitted: FittedState) -> Features:
        image_count, region_count, dims = features.values.shape
        rows = features.values.reshape(-1, dims)
        projections, groups = [], []
        for i, columns in enumerate(get_group_slices(features.groups)):
            basis = fitted[f"basis{i}"]
            projections.append(rows[:, columns] @ basis - fitted["centre"][columns] @ basis)
            groups.append(features.groups[i]._replace(size=basis.shape[1]))
        return replace(
            features,
            values=np.hstack(projections).reshape(image_count, region_count, -1),
            groups=tuple(groups),
        )


class Whiten(Transform):
    """Centre and partially decorrelate the components, by ZCA whitening (Bell and Sejnowski 1997).

    Of all whitening transforms, ZCA changes each component least (Kessy et al. 2018), so the feature
    groups keep their meaning.

    >>> method = Method.parse("whole | classic | whiten(strength=0.5) | unit")
    """

    strength: float = Field(default=0.5, ge=0, le=1)
    """0 only centres; 1 gives every direction the same variance."""
    within_images: bool = False
    """True whitens the covariance between the regions of an image, which emphasises what they have in common.

    This is within-class covariance normalisation (Hatch et al. 2006), with each image as a class.
    """

    def fit(self, sample: Features) -> FittedState:
        centre, centred = centre_sample(sample.values)
        if self.within_images:
            by_image = centred.reshape(-1, *sample.values.shape[1:])
            centred = (by_image - by_image.mean(axis=1, keepdims=True)).reshape(centred.shape)
        variances, axes = compute_principal_axes(centred)
        # The covariance of a small sample is unreliable, so it is shrunk towards the identity.
        relative = variances / (variances.mean() or 1) + SHRINKAGE_IMAGE_COUNT / len(sample.values)
        strength = self.strength * min(1, len(sample.values) / MIN_TRAINING_IMAGES)
        matrix = (axes * relative ** (-strength / 2)) @ axes.T
        return {"centre": centre, "matrix": matrix.astype(np.float32)}

    def apply(self, features: Features, fitted: FittedState) -> Features:
        centred = features.values.reshape(-1, features.values.shape[2]) - fitted["centre"]
        return replace(features, values=(centred @ fitted["matrix"]).reshape(features.values.shape))
