"""Feature extraction for a batch of images. Extractors share resized images, boxes and descriptor calls."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from cbirfw.core.arrays import (
    DEFAULT_TOLERANCE,
    Array,
    FeatureGroup,
    Pixels,
    are_arrays_close,
    make_probe_image,
)
from cbirfw.descriptors import Descriptor
from cbirfw.errors import InputError, PartError
from cbirfw.layouts import Layout
from cbirfw.local import LocalFeatures

_PROBE_IMAGE_COUNT = 2
_LOCAL_PROBE_SIDE = 256


class Extractor(NamedTuple):
    """The source of a feature table: a descriptor on a layout's boxes or, with no descriptor, the boxes.

    The layout is never a union, so that views with a layout in common share its table.
    """

    layout: Layout
    descriptor: Descriptor | None
    local_features: LocalFeatures | None = None
    """If set, the table holds each image's local features instead, in rows of variable length."""

    def get_identities(self) -> tuple[str, str]:
        part = self.local_features or self.descriptor
        return self.layout.get_identity(), part.get_identity() if part else ""

    def get_feature_groups(self, dims: int) -> tuple[FeatureGroup, ...]:
        if self.local_features:
            return ()
        return (
            self.descriptor.get_feature_groups(dims) if self.descriptor else (FeatureGroup("corners", dims),)
        )

    @property
    def is_probed(self) -> bool:
        """Whether its output for the probe images is used to detect a change of its code."""
        if self.local_features:
            return not self.local_features.is_built_in()
        return not self.descriptor or self.descriptor.is_probed

    def are_outputs_close(self, stored: Array, current: Array) -> bool:
        """Return whether two outputs are equal within the rounding tolerance."""
        return are_arrays_close(
            stored, current, self.local_features.tolerance if self.local_features else DEFAULT_TOLERANCE
        )


class ResizedImage(NamedTuple):
    """One image in each size that an extractor needs."""

    name: str
    """Its name in error messages."""
    squares: Mapping[int, Pixels]
    """Stretched squares, by side."""
    previews: Mapping[int, Pixels]
    """Copies with the original aspect ratio, by maximum side."""

    def get_input(self, descriptor: Descriptor) -> Pixels:
        side = descriptor.preview_side
        return self.previews[side] if side else self.squares[descriptor.input_size]


def resize_for_extractors(
    name: str,
    decode_square: Callable[[int], Pixels],
    decode_preview: Callable[[int], Any],
    extractors: Iterable[Extractor],
) -> ResizedImage:
    """Call `decode_square(side)` and `decode_preview(max_side)` once for each size that is needed."""
    square_sides, preview_sides = set(), set()
    for layout, descriptor, _ in extractors:
        if not layout.fixed:
            with layout.wrap_errors():
                square_sides.add(layout.input_size)
        if descriptor:
            with descriptor.wrap_errors():
                if descriptor.preview_side:
                    preview_sides.add(descriptor.preview_side)
                else:
                    square_sides.add(descriptor.input_size)
    return ResizedImage(
        name,
        {side: decode_square(side) for side in square_sides},
        {side: np.asarray(decode_preview(side)) for side in preview_sides},
    )


def run_extractors(images: Sequence[ResizedImage], extractors: Sequence[Extractor]) -> list[Array]:
    """Return (n, regions, dims) for each extractor. A descriptor is called once, with all its boxes."""
    layouts = {extractor.layout.get_identity(): extractor.layout for extractor in extractors}
    boxes = {identity: compute_batch_boxes(layout, images) for identity, layout in layouts.items()}
    values = [boxes[extractor.layout.get_identity()] for extractor in extractors]
    indices_by_descriptor = defaultdict(list)
    for index, extractor in enumerate(extractors):
        if descriptor := extractor.descriptor:
            key = descriptor.get_identity(), id(descriptor.state) if descriptor.state else 0
            indices_by_descriptor[key].append(index)
        else:
            values[index] = values[index].astype(np.float32)
    for indices in indices_by_descriptor.values():
        descriptor, box_arrays = extractors[indices[0]].descriptor, [values[index] for index in indices]
        assert descriptor
        features = _extract_batch(descriptor, images, np.concatenate(box_arrays, axis=1))
        ends = np.cumsum([array.shape[1] for array in box_arrays])
        for index, split in zip(indices, np.split(features, ends[:-1], axis=1), strict=True):
            values[index] = split
    return values


def compute_batch_boxes(layout: Layout, images: Sequence[ResizedImage]) -> Array:
    """Return the (n, regions, 4) boxes of `images`."""
    default_boxes = layout.compute_boxes()
    if layout.fixed:
        return np.broadcast_to(default_boxes, (len(images), *default_boxes.shape))
    boxes = []
    for image in images:
        with layout.wrap_errors(image.name):
            boxes.append(layout.compute_boxes(image.squares[layout.input_size]))
            if len(boxes[-1]) != len(default_boxes):
                raise InputError("boxes must return the same number of boxes for every image")
    return np.array(boxes)


def _extract_batch(descriptor: Descriptor, images: Sequence[ResizedImage], boxes: Array) -> Array:
    batch = [image.get_input(descriptor) for image in images]
    try:
        with descriptor.wrap_errors(images[0].name if len(images) == 1 else f"the batch of {images[0].name}"):
            return descriptor.extract_features(batch, boxes)
    except PartError:
        for index in range(len(images)) if len(images) > 1 else ():  # Find the image that fails.
            _extract_batch(descriptor, images[index : index + 1], boxes[index : index + 1])
        raise


def _make_probe_preview(index: int, width: int) -> Pixels:
    return make_probe_image(index, width)[: math.ceil(width * 3 / 4)]


def compute_probe_features(extractors: Sequence[Extractor]) -> list[Array]:
    """Return each extractor's output for the probe images, which are synthetic and fixed."""
    images = [
        resize_for_extractors(
            "a test image", partial(make_probe_image, index), partial(_make_probe_preview, index), extractors
        )
        for index in range(_PROBE_IMAGE_COUNT)
    ]
    values = run_extractors(images, extractors)
    for index, extractor in enumerate(extractors):
        if extractor.local_features:
            with extractor.local_features.wrap_errors("a test image"):
                values[index] = extractor.local_features.compute_summary(
                    make_probe_image(0, _LOCAL_PROBE_SIDE).copy()
                )
    return values


def matches_probe_features(extractors: Sequence[Extractor], values: Sequence[Array]) -> bool:
    """Return whether the current code of `extractors` reproduces the stored probe `values`."""
    return all(
        map(Extractor.are_outputs_close, extractors, values, compute_probe_features(extractors), strict=True)
    )
