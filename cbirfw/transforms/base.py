"""The base class of transforms, and sample statistics that remain usable for a single image."""

from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import replace
from typing import ClassVar

import numpy as np

from cbirfw.core.arrays import Array, Features, FittedState
from cbirfw.core.parts import Part
from cbirfw.errors import InputError

MAX_TRAINING_VECTORS = 8192
MIN_TRAINING_IMAGES = 100


class Transform(Part):
    """The base class of transforms. A subclass implements `apply` and, if it has state, `fit`.

    `Features.values` is a float32 array of shape (images, regions, dims).

    >>> class SignedRoot(Transform):
    ...     def apply(self, features, fitted):
    ...         return replace(features, values=np.sign(features.values) * np.abs(features.values) ** 0.5)
    >>> method = Method.parse("whole | histogram | signed_root | ssd")
    """

    kind: ClassVar[str] = "transform"
    """The kind under which subclasses are registered."""
    joins_regions: ClassVar[bool] = False
    """True if the output is one vector for all regions.

    Any other transform must treat all regions alike, since it is also applied to a query box.
    """

    def fit(self, sample: Features) -> FittedState:
        """Return named arrays, which the index stores and passes to `apply`.

        Args:
            sample: the features of one or more images of the collection.

        >>> sample = Features(np.float32([[[1]], [[3]]]), ("whole",), (FeatureGroup("all", 1),))
        >>> Standardise().fit(sample)["mean"].tolist()
        [2.0]
        """
        return {}

    @abstractmethod
    def apply(self, features: Features, fitted: FittedState) -> Features:
        """Return the transformed features. An image's output must not depend on the other images.

        Args:
            features: the input, which must not be modified.
            fitted: the result of `fit`.

        >>> features = Features(np.float32([[[0, 4]]]), ("whole",), (FeatureGroup("all", 2),))
        >>> Unit().apply(features, {}).values.tolist()
        [[[0.0, 1.0]]]
        """

    def apply_to_direction(self, features: Features, fitted: FittedState) -> Features:
        """Return transformed directions, such as text embeddings, which lie outside the images' distribution.

        They must be rotated and scaled, but not translated. The default is apply(x) - apply(0).

        Args:
            features: the directions.
            fitted: the result of `fit`.

        >>> features = Features(np.float32([[[1]], [[3]]]), ("whole",), (FeatureGroup("all", 1),))
        >>> Standardise().apply_to_direction(features, Standardise().fit(features)).values.ravel().tolist()
        [1.0, 3.0]
        """
        transformed, zero = self.apply(features, fitted), replace(features, values=0 * features.values)
        return replace(transformed, values=transformed.values - self.apply(zero, fitted).values)

    def get_quantization_step(self, fitted: FittedState) -> Array | None:
        """Return (dims,) steps if the outputs are integer multiples of them from -127 to 127, or else None.

        A view that ends in such a transform is stored as int8.

        Args:
            fitted: the result of `fit`.

        >>> Unit().get_quantization_step({}) is None
        True
        """
        return None


def check_feature_names(names: Iterable[str], sample: Features) -> None:
    """Raise InputError if one of `names` is not a feature group of `sample`."""
    known_names = dict.fromkeys(group.feature for group in sample.groups)
    if unknown_names := set(names) - known_names.keys():
        raise InputError(f"there is no feature {min(unknown_names)!r}, only {', '.join(known_names)}")


def select_training_vectors(values: Array) -> Array:
    """Flatten (images, regions, dims) `values` to at most `MAX_TRAINING_VECTORS` rows, of whole images."""
    image_count = max(MAX_TRAINING_VECTORS // values.shape[1], 1)
    return values[:image_count].reshape(-1, values.shape[2])


def centre_sample(values: Array) -> tuple[Array, Array]:
    """Return the (dims,) centre of (images, regions, dims) `values`, and the centred training vectors.

    The mean of a small sample is shrunk towards the origin. Otherwise a sample of one image and its copies
    would be centred to almost zero, and normalisation would amplify their differences.
    """
    rows = select_training_vectors(values)
    centre = rows.sum(axis=0) / (max(len(rows) // values.shape[1] + 1, MIN_TRAINING_IMAGES) * values.shape[1])
    return centre, rows - centre


def compute_principal_axes(centred: Array) -> tuple[Array, Array]:
    """Return the (dims,) descending eigenvalues and (dims, dims) column eigenvectors of the covariance."""
    row_count, dims = centred.shape
    covariance = (centred.T @ centred).astype(np.float64) / row_count
    # The basis of the null space is arbitrary. A small perturbation selects dense vectors, which still
    # distinguish later images; without it they would be a few coordinate axes.
    noise = np.random.default_rng(0).standard_normal((dims, dims))
    variances, axes = np.linalg.eigh(covariance + (noise + noise.T) * 1e-6 * (covariance.trace() / dims or 1))
    return np.maximum(variances[::-1], 0), axes[:, ::-1]
