"""The base class of descriptors, the preprocessing of their input, and the cache of their models."""

import gc
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import batched
from typing import Any, ClassVar, Self
from weakref import WeakValueDictionary

import numpy as np
from PIL import Image
from pydantic import PrivateAttr

from cbirfw.core.arrays import Array, FeatureGroup, FittedState, Pixels
from cbirfw.core.boxes import FULL_BOX, Box, to_pixel_boxes, transform_boxes
from cbirfw.core.output import ProgressCallback
from cbirfw.core.parts import Part
from cbirfw.errors import InputError
from cbirfw.images import MAX_PREVIEW_SIDE, resize_to_square

_PADDING_COLOUR = (128, 128, 128)
_BATCH_SIZE = 32
_PREVIEW_SCALE = 4  # A region of a quarter of the image's side is then cropped without upsampling.
_RECENT_MODEL_COUNT = 3

type _DescribeFunction = Callable[[Pixels, Array], Array]

_model_lock = threading.RLock()
_in_process_lock = threading.RLock()
"""Serializes `in_process` descriptors, whose models use all cores and need not be thread-safe."""
_model_entries: WeakValueDictionary[tuple[type, str], _ModelEntry] = WeakValueDictionary()
_retained_model_entries: list[_ModelEntry] = []
"""These outlive their descriptors, so that the next job with the same parameters loads nothing."""


def crop_to_square(image: Image.Image, box: Box, side: int, keeps_proportions: bool) -> tuple[Pixels, Box]:
    """Return `box` of `image` resized to (side, side, 3), and the box that it occupies in that square.

    With `keeps_proportions`, the crop is letterboxed with grey instead of stretched.
    """
    x0, y0, x1, y1 = np.multiply(box, image.size * 2).tolist()
    sides = np.array([x1 - x0, y1 - y0] if keeps_proportions else [1, 1])
    width, height = np.rint(sides * side / sides.max()).clip(1).astype(int).tolist()
    left, top = (side - width) // 2, (side - height) // 2
    square = Image.new("RGB", (side, side), _PADDING_COLOUR)
    square.paste(image.resize((width, height), Image.Resampling.BILINEAR, (x0, y0, x1, y1)), (left, top))
    return np.asarray(square), (left / side, top / side, (left + width) / side, (top + height) / side)


def iter_input_batches(
    images: Sequence[Pixels] | Pixels, boxes: Array, side: int, keeps_proportions: bool, crops_regions: bool
) -> Iterator[tuple[Pixels, Array]]:
    """Yield (n, side, side, 3) squares and (n, regions, 4) boxes, with a square for each image or region."""

    def iter_squares() -> Iterator[tuple[Pixels, Array]]:
        for image, regions in zip(map(Image.fromarray, images), boxes, strict=True):
            for crop_box in regions.tolist() if crops_regions else [FULL_BOX]:
                square, target = crop_to_square(image, crop_box, side, keeps_proportions)
                yield (
                    square,
                    np.array([target]) if crops_regions else transform_boxes(regions, FULL_BOX, target),
                )

    for batch in batched(iter_squares(), _BATCH_SIZE, strict=False):
        yield np.array([square for square, _ in batch]), np.array([regions for _, regions in batch])


class Descriptor(Part):
    """The base class of descriptors. A subclass implements `vector` or, to process batches, `describe`.

    >>> class MeanColour(Descriptor):
    ...     def vector(self, pixels):
    ...         return pixels.mean(axis=(0, 1))
    >>> method = Method.parse("grid(2) | mean_colour | ssd")
    """

    # A slot, unlike a field or a private attribute, is neither compared nor sent to worker processes.
    __slots__ = ("_model_entry",)

    kind: ClassVar[str] = "descriptor"
    """The kind under which subclasses are registered."""
    input_size: ClassVar[int] = 128
    """The side, in pixels, of the square that every image is resized to. It may be a property."""
    keeps_proportions: ClassVar[bool] = False
    """True letterboxes an image into that square with grey, instead of stretching it."""
    crops_regions: ClassVar[bool] = False
    """True gives each region a square of its own, cropped from a higher-resolution preview."""
    precision: ClassVar[str] = "float32"
    """The NumPy dtype of stored values. For an integer dtype they are rounded and clipped."""
    in_process: ClassVar[bool] = False
    """True extracts in the calling process, for a model that is slow to load and uses all cores."""
    is_computed_from_pixels: ClassVar[bool] = True
    """False if its features are computed elsewhere and added to the index."""
    is_context_dependent: ClassVar[bool] = False
    """True if a region's vector depends on the rest of the image. A user's box is then also cropped."""
    needs_pq_codes: ClassVar[bool] = True
    """False skips the IVF-PQ index, for a view that only a re-ranker reads. Its search is then exact."""

    fit_on: str | None = None
    """For a descriptor with `fit`: a directory of training images, instead of the indexed collection."""

    _state: FittedState = PrivateAttr(default_factory=dict)

    def vector(self, pixels: Pixels) -> Array:
        """Return the (dims,) vector of one region. `dims` must be the same for every region.

        Args:
            pixels: the region, as (height, width, 3) uint8.

        >>> Moments().vector(np.zeros((20, 30, 3), np.uint8)).shape
        (6,)
        """
        if type(self).describe is Descriptor.describe:
            raise InputError(f"{self.name} must define vector(pixels) or describe(images, boxes)")
        image = pixels if self.preview_side else resize_to_square(pixels, self.input_size)
        return np.asarray(self._run_describe(self.describe, [image], np.array([[FULL_BOX]]))[0, 0])

    def describe(self, images: Pixels, boxes: Array) -> Array:
        """Return (n, regions, dims) vectors for a batch. The default calls `vector` for each region.

        An image's vectors must not depend on the rest of the batch, nor a box's on the other boxes.

        Args:
            images: (n, input_size, input_size, 3) uint8 pixels.
            boxes: (n, regions, 4) fractions. With `crops_regions`, each image is one region.

        >>> Moments().describe(np.zeros((2, 64, 64, 3), np.uint8), np.array([[FULL_BOX]] * 2)).shape
        (2, 1, 6)
        """
        vectors = [
            [np.ravel(self.vector(image[y0:y1, x0:x1])) for x0, y0, x1, y1 in corners]
            for image, corners in zip(images, to_pixel_boxes(boxes, images.shape[1]), strict=True)
        ]
        if len({len(vector) for regions in vectors for vector in regions}) > 1:
            raise InputError(f"{self.name}.vector must return the same length for every region")
        return np.array(vectors)

    def groups(self) -> Mapping[str, int] | None:
        """Return the name and length of each feature group: consecutive components that have one weight.

        None, the default, means a single group with the descriptor's name.

        >>> DCT().groups()
        {'dc': 1, 'vertical': 3, 'horizontal': 3, 'diagonal': 9}
        """
        return None

    def load(self) -> Any:
        """Return a resource that is too large or slow to be a parameter, such as a model. See `loaded`.

        >>> class Projection(Descriptor):
        ...     def load(self):
        ...         return np.eye(3)
        >>> Projection().loaded is Projection().loaded
        True
        """
        raise InputError(f"{self.name} must define load() to use self.loaded")

    @property
    def loaded(self) -> Any:
        """The result of `load`, which is called once per process and set of parameters."""
        with _model_lock:
            entry = self._attach_model_entry()
            if not entry.is_loaded:
                _evict_unused_models()
                entry.model, entry.is_loaded = self.load(), True
        return entry.model

    def _attach_model_entry(self) -> _ModelEntry:
        """Return the entry that equal descriptors share, and keep it alive for as long as this one is."""
        with _model_lock:
            entry = _model_entries.setdefault((type(self), self.get_identity()), _ModelEntry())
        object.__setattr__(self, "_model_entry", entry)
        return entry

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_"):
            raise InputError(
                f"self.{name} cannot be set, because {self.name} is immutable and holds only its parameters; "
                "return a model from load(), and use it as self.loaded"
            )
        super().__setattr__(name, value)

    def prepare(self, progress: ProgressCallback | None) -> None:
        """Download what the descriptor needs, such as a model. It is called before every update and search.

        Args:
            progress: the callback that receives the download's progress, or None.

        >>> Moments().prepare(None)
        """

    def get_download_size(self) -> int:
        """Return the number of bytes that `prepare` would download.

        >>> Moments().get_download_size()
        0
        """
        return 0

    def fit(self, sample: Pixels) -> FittedState:
        """Return named arrays, such as a codebook, that the index stores and provides as `state`.

        Args:
            sample: (n, input_size, input_size, 3) uint8 training images.

        >>> class Centred(Descriptor):
        ...     def fit(self, sample):
        ...         return {"mean": sample.mean(axis=(0, 1, 2))}
        ...     def vector(self, pixels):
        ...         return pixels.mean(axis=(0, 1)) - self.state["mean"]
        """
        return {}

    @property
    def state(self) -> FittedState:
        """The result of `fit`."""
        return self._state

    @property
    def needs_fit(self) -> bool:
        """Whether the class overrides `fit`."""
        return type(self).fit is not Descriptor.fit

    @property
    def is_probed(self) -> bool:
        """Whether probe images detect edits to its code. Overriding `get_identity` replaces that check.

        :meta private:
        """
        return self.is_computed_from_pixels and type(self).get_identity is Descriptor.get_identity

    def with_state(self, fitted: FittedState) -> Self:
        """Return a copy whose `state` is `fitted`.

        :meta private:
        """
        copy = self.model_copy()
        copy._state = fitted
        if type(self).load is not Descriptor.load:
            self._attach_model_entry()  # A model that the copy loads then outlives the copy.
        return copy

    def embed_text(self, text: str) -> Array:
        """Return the (dims,) direction in feature space of the images that `text` describes.

        Args:
            text: the query.

        >>> Siglip().embed_text("a red bus").shape  # doctest: +SKIP
        (768,)
        """
        raise InputError(f"{self.name} cannot search by text; the method 'smart' can")

    def get_text_warning(self, text: str) -> str | None:
        """Return a warning about how `text` is encoded, such as its truncation, or None.

        Args:
            text: the query.

        >>> Siglip().get_text_warning("a red bus")  # doctest: +SKIP
        """
        return None

    @property
    def supports_text(self) -> bool:
        """Whether the class overrides `embed_text`."""
        return type(self).embed_text is not Descriptor.embed_text

    def get_feature_groups(self, dims: int) -> tuple[FeatureGroup, ...]:
        """Return `groups()`, validated against the vector length `dims`.

        :meta private:
        """
        with self.wrap_errors():
            sizes = self.groups() or {self.name: dims}
            if sum(sizes.values()) != dims or min(sizes.values()) < 1:
                raise InputError(f"groups() must have lengths that add up to {dims}, the vector's length")
        return tuple(FeatureGroup(feature, size) for feature, size in sizes.items())

    @property
    def preview_side(self) -> int | None:
        """The longer side of the unstretched preview that its input is made from; None if it needs none.

        :meta private:
        """
        if self.crops_regions:
            return max(self.input_size, min(_PREVIEW_SCALE * self.input_size, MAX_PREVIEW_SIDE))
        return self.input_size if self.keeps_proportions else None

    def compute_vectors(self, images: Sequence[Pixels] | Pixels, boxes: Array) -> Array:
        """Return validated (n, regions, dims) vectors. `images` are previews if it has a `preview_side`.

        :meta private:
        """
        # A built-in's `describe` never calls `vector`, so it would ignore a subclass that overrides it.
        if self.overrides_without("vector", "describe") and self.inherits_from_built_in("describe"):
            return self._run_describe(partial(Descriptor.describe, self), images, boxes)
        return self._run_describe(self.describe, images, boxes)

    def _run_describe(
        self, describe: _DescribeFunction, images: Sequence[Pixels] | Pixels, boxes: Array
    ) -> Array:
        if not self.preview_side:
            return self._describe_batch(describe, np.asarray(images), boxes)
        batches = iter_input_batches(
            images, boxes, self.input_size, self.keeps_proportions, self.crops_regions
        )
        values = [self._describe_batch(describe, *batch) for batch in batches]
        return np.concatenate(values).reshape(*boxes.shape[:2], -1)

    def _describe_batch(self, describe: _DescribeFunction, images: Pixels, boxes: Array) -> Array:
        values = np.asarray(describe(images, boxes))
        if values.ndim != 3 or values.shape[:2] != boxes.shape[:2] or not values.size:
            raise InputError(f"{self.name}.describe must return (images, regions, dims), not {values.shape}")
        return values

    def extract_features(self, images: Sequence[Pixels] | Pixels, boxes: Array) -> Array:
        """Return `compute_vectors(images, boxes)` in the dtype `precision`.

        :meta private:
        """
        with _in_process_lock if self.in_process else nullcontext():
            return self.cast_to_precision(self.compute_vectors(images, boxes))

    def cast_to_precision(self, values: Array) -> Array:
        """Return `values` in the dtype `precision`. NaN is rejected first, since an integer cast hides it.

        :meta private:
        """
        if not np.isfinite(values).all():
            raise InputError("it gave NaN or infinity; guard its divisions")
        if np.issubdtype(self.precision, np.integer):
            limits = np.iinfo(self.precision)
            return np.asarray(np.rint(values).clip(limits.min, limits.max), self.precision)
        if values.dtype != self.precision and np.abs(values).max() > np.finfo(self.precision).max:
            raise InputError(f"it gave values that are too large for {self.precision}")
        return values.astype(self.precision, copy=False)


@dataclass(eq=False)
class _ModelEntry:
    """The result of `Descriptor.load` for one class and one choice of parameters."""

    model: Any = None
    is_loaded: bool = False


def _evict_unused_models() -> None:
    """Before a load, free the models that no descriptor refers to, except the most recently loaded."""
    if len(_retained_model_entries) > _RECENT_MODEL_COUNT:
        del _retained_model_entries[:-_RECENT_MODEL_COUNT]
        gc.collect()  # A model can be in a reference cycle with its descriptor.
    _retained_model_entries[:] = _model_entries.values()


class Imported(Descriptor):
    """Precomputed features that were passed to `Index.add_features`.

    >>> method = Method.parse("whole | imported('resnet') | standardise")
    """

    is_computed_from_pixels: ClassVar[bool] = False

    label: str = "imported"
    """The name under which the features were added."""

    def describe(self, images: Pixels, boxes: Array) -> Array:
        raise InputError(
            f"the features {self.label!r} were computed elsewhere, so the query must be an image of the "
            "collection, whole or one of its stored regions; or give its features as vector="
        )
