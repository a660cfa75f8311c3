"""Descriptors that run a pretrained network: vision transformers and SigLIP."""

import os
from collections.abc import Sequence
from functools import cache
from typing import ClassVar

import numpy as np
from pydantic import Field, field_validator

from cbirfw.core.arrays import Array, Pixels
from cbirfw.core.boxes import compute_area, compute_cell_weights, pool, to_pixel_boxes
from cbirfw.core.output import ProgressCallback
from cbirfw.descriptors.base import Descriptor
from cbirfw.errors import InputError
from cbirfw.images import resize_to_square
from cbirfw.networks import PretrainedModel, get_model_download_size, load_model
from cbirfw.parallel.runtime import limit_blas_threads
from cbirfw.transforms.scaling import l2_normalize

__all__ = ["Meaning", "Siglip", "Vit"]

VIT_INT8_SCALE = 12  # The int8 value of a component of RMS magnitude. Ten times that is not clipped.
NOISE_IMAGE_COUNT = 4
POSITION_FILTER_REGULARISER = 0.02  # A direction with this fraction of the positional variance is halved.
SIGLIP_INT8_SCALE = 180  # The norm of a stored vector. SigLIP's largest components are not clipped.


class PretrainedDescriptor(Descriptor):
    """A descriptor that holds only its model's name, so it is cheap to copy and compare."""

    name: ClassVar[str] = "_pretrained"  # The underscore excludes it from the registry.
    in_process: ClassVar[bool] = True
    tolerance: ClassVar[float] = 0.3
    """The relative error that `check` allows. 8 bits and float32 differ by up to 0.2, two models by 1.4."""

    model: str = Field(min_length=1)

    @field_validator("model", mode="before")
    @classmethod
    def _resolve_model_directory(cls, model: object) -> object:
        """Make a directory absolute, since an index may be opened from another working directory."""
        if not isinstance(model, str | os.PathLike):
            return model
        path = os.path.expanduser(model)
        return os.path.abspath(path) if os.path.isdir(path) else path

    def get_identity(self) -> str:
        return f"{super().get_identity()}@{self.network.checkpoint.identity}"

    def prepare(self, progress: ProgressCallback | None) -> None:
        load_model(self.model, progress).export_graphs(progress)

    def get_download_size(self) -> int:
        return get_model_download_size(self.model)

    def extract_features(self, images: Sequence[Pixels] | Pixels, boxes: Array) -> Array:
        """Unlike the base method, take no lock: networks are thread-safe, and each core runs one batch."""
        with limit_blas_threads():
            return self.cast_to_precision(self.compute_vectors(images, boxes))

    @property
    def network(self) -> PretrainedModel:
        return load_model(self.model)


class Vit(PretrainedDescriptor):
    """A vision transformer's patch tokens, average-pooled over each box, from one forward pass per image.

    The default model is DINOv2 (Oquab et al. 2024). The class token describes a whole image better than
    its patches do, so it is added with a weight that grows with the box's area.

    >>> method = Method.of(Whole(), Vit("facebook/dinov2-base", patches=16))
    """

    precision: ClassVar[str] = "int8"
    is_context_dependent: ClassVar[bool] = True

    model: str = Field(default="facebook/dinov2-small", min_length=1)
    """A model's name on the Hugging Face hub, or its directory."""
    patches: int = Field(default=12, ge=2, le=64)
    """The number of patches along each side. More resolve smaller objects, and take longer."""

    @property
    def input_size(self) -> int:  # type: ignore[override]
        if not (patch_size := self.network.patch_size):
            raise InputError(
                f"{self.model} is a {self.network.model_type} model, but {self.name} needs a vision "
                "transformer with one token for each patch, such as DINOv2 or ViT"
            )
        return self.patches * patch_size

    def describe(self, images: Pixels, boxes: Array) -> Array:
        class_tokens, patch_tokens = self._encode_tokens(images)
        # A box's centre has more weight than its periphery, which is often background.
        pooled = pool(patch_tokens, boxes) + pool(patch_tokens, get_central_boxes(boxes))
        patch_vectors = l2_normalize(pooled @ _fit_position_filter(self))
        vectors = l2_normalize(
            patch_vectors + compute_area(boxes)[..., None] ** 2 * l2_normalize(class_tokens)[:, None]
        )
        return np.asarray(vectors * VIT_INT8_SCALE * np.sqrt(vectors.shape[-1]), np.float32)

    def _encode_tokens(self, images: Pixels) -> tuple[Array, Array]:
        """Return (n, dims) class tokens, zero if absent, and (n, rows, columns, dims) patch tokens."""
        prefix_tokens, patches = self.network.encode_images(images)
        return prefix_tokens[:, :1].sum(axis=1), patches


@cache
def _fit_position_filter(vit: Vit) -> Array:
    """Return a (dims, dims) matrix that attenuates the directions that encode a patch's position.

    An object should match itself at any position. In noise images, only position distinguishes
    patches (compare Yang et al. 2024, "Denoising vision transformers").
    """
    side = vit.input_size
    noise = np.random.default_rng(0).integers(0, 256, (NOISE_IMAGE_COUNT, side, side, 3), dtype=np.uint8)
    by_position = vit._encode_tokens(noise)[1].mean(axis=0).reshape(vit.patches**2, -1)
    covariance = np.cov(by_position, rowvar=False)
    relative = covariance / (POSITION_FILTER_REGULARISER * covariance.trace())
    return np.linalg.inv(np.eye(len(relative)) + relative).astype(np.float32)


def get_central_boxes(boxes: Array) -> Array:
    """Return (..., 4) boxes with the centres of `boxes` and half their width and height."""
    return np.asarray(0.75 * boxes + 0.25 * np.roll(boxes, 2, axis=-1))


class Siglip(PretrainedDescriptor):
    """Unit-norm SigLIP embeddings, in a joint space of images and texts (Zhai et al. 2023).

    Each box is cropped and encoded as an image, so each costs a forward pass.

    >>> Siglip().supports_text
    True
    """

    precision: ClassVar[str] = "float16"

    model: str = Field(default="google/siglip-base-patch16-224", min_length=1)
    """A SigLIP model's name on the Hugging Face hub, or its directory."""

    @property
    def input_size(self) -> int:  # type: ignore[override]
        return self.network.get_siglip_configs()[0].image_size

    def describe(self, images: Pixels, boxes: Array) -> Array:
        side = self.input_size
        crops = [
            resize_to_square(image[y0:y1, x0:x1], side)
            for image, corners in zip(images, to_pixel_boxes(boxes, side), strict=True)
            for x0, y0, x1, y1 in corners
        ]
        patches = self.network.encode_images(np.stack(crops)).patch_tokens
        vectors = self.network.pool_regions(patches, np.ones((len(crops), 1, *patches.shape[1:3])))
        return l2_normalize(vectors).reshape(*boxes.shape[:2], -1)

    def embed_text(self, text: str) -> Array:
        return l2_normalize(self.network.encode_text(text))

    def get_text_warning(self, text: str) -> str | None:
        return self.network.get_truncation_warning(text)


class Meaning(Siglip):
    """SigLIP embeddings of all regions of an image from one forward pass.

    The model's attention-pooling head runs once for each box, masked to the patches that the box covers.
    For the whole image, the result is the model's ordinary embedding.

    >>> method = Method.of(Grid(4), Meaning())
    """

    precision: ClassVar[str] = "int8"
    is_context_dependent: ClassVar[bool] = True

    def describe(self, images: Pixels, boxes: Array) -> Array:
        patches = self.network.encode_images(images).patch_tokens
        weights = compute_cell_weights(boxes, patches.shape[1])
        return l2_normalize(self.network.pool_regions(patches, weights)) * SIGLIP_INT8_SCALE

    def embed_text(self, text: str) -> Array:
        return super().embed_text(text) * SIGLIP_INT8_SCALE
