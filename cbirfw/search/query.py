"""Query validation and encoding: the region alignment, the query's vectors, and the vectors of any box."""

import math
from collections.abc import Iterable
from functools import cached_property

import numpy as np
from PIL import Image

from cbirfw.core.arrays import Array
from cbirfw.core.boxes import FULL_BOX, Box, find_best_iou_index, transform_boxes, validate_box
from cbirfw.errors import InputError
from cbirfw.images import ImageDocument, ImagePage, encode_ppm
from cbirfw.index.storage.views import StoredView
from cbirfw.layouts import FIVE_REGIONS
from cbirfw.methods import Method
from cbirfw.parallel.workers import get_thread_pool
from cbirfw.search.alignment import (
    Match,
    RegionAlignment,
    SlotMapping,
    ViewReader,
    map_best_region,
    map_overlapping_regions,
    map_whole_image,
)
from cbirfw.search.inputs import MASK_THRESHOLD, decode_mask, transform_query_vector
from cbirfw.search.marks import ExampleImage, Mark
from cbirfw.search.resolver import ExampleLoader, RowResolver
from cbirfw.search.state import SearchState
from cbirfw.transforms.scaling import l2_normalize

_CROP_SIDE = 336  # in pixels, along the page's longer axis; a 3:2 page then gives 224 along the shorter
_MAX_PAGE_SIDE = 2048
_MASK_FILL = (128, 128, 128)
_CROP_INTERIOR = (0.1, 0.1, 0.9, 0.9)
"""The part of a crop that is pooled. Stored regions, being parts of images, match it better than FULL_BOX."""
_CONTEXT_COSINES = (0.3, 0.7)
"""The cosines at which the context has weight 0 and 1: typical of a pasted photo, and of a natural scene."""


def validate_query(state: SearchState, method: Method) -> None:
    """Raise InputError if `method` cannot run the query of `state`. This needs no stored features."""
    roi_count = sum(roi is not None for roi in (state.box, state.region, state.mask))
    if roi_count > 1:
        raise InputError("give only one of box, region and mask")
    if state.text is not None and not state.text.strip():
        raise InputError("the query text is empty")
    if not state.has_query:
        raise InputError("a search needs an image or a text")
    view = method.get_search_views(state.has_box)[0]
    if state.vector and any(descriptor.is_computed_from_pixels for descriptor in view.descriptors):
        raise InputError(f"a query vector needs a method of imported features, which {method} is not")
    if roi_count and not state.images:
        raise InputError("a box, region or mask needs a query image")
    if state.text and not view.supports_text:
        unsupported = "text and a box at once" if method.supports_text else "text"
        raise InputError(f"the method {method} cannot search by {unsupported}; the method 'smart' can")
    if state.has_box and view.joins_regions:
        raise InputError(f"the method {method} joins its regions into one vector, so it needs a box view")


def resolve_match_mode(state: SearchState, method: Method) -> Match:
    """Return `state.match` or, if it is None, the default for the matcher's `roi`."""
    return state.match or ("any" if state.has_box and method.matcher.roi == "region" else "same")


class EncodedQuery:
    """The query of `state`, encoded in the view of `reader`."""

    def __init__(
        self,
        state: SearchState,
        method: Method,
        reader: ViewReader,
        resolver: RowResolver,
        loader: ExampleLoader,
    ) -> None:
        self._state, self._reader, self._resolver, self._loader = state, reader, resolver, loader
        self._stored_view = reader.stored_view
        self._cached_vectors: dict[tuple[str, Box], Array | None] = {}
        self._masked_vectors: dict[tuple[str, Box | None], Array | None] = {}
        mask, roi_box = decode_mask(state.mask) if state.mask else (None, self._resolve_roi_box())
        mapping = self._map_slots(method, next((i.box for i in state.images[:1] if i.box), roi_box), mask)
        self.alignment = RegionAlignment(reader, mapping, self._get_slot_names(mapping), state.weights)
        self.boxes: list[Box] = [image.box or roi_box or FULL_BOX for image in state.images]
        """The query box on each of `state.images`."""
        self.missing_images: list[ExampleImage] = []
        """The query images for which neither pixels nor vectors are available."""
        self.vectors: list[Array] = []
        """(slots, dims) for each available image and for `state.vector`, with any text mixed into each."""
        for image, box in zip(state.images, self.boxes, strict=True):
            if mask is None or image.box:
                vectors = self.encode_box(image, box)
            else:
                vectors = self._compute_vectors(image, box, mask)
                if box != FULL_BOX:
                    self._masked_vectors[image.key, box] = vectors
            if vectors is None:
                self.missing_images.append(image)
            else:
                self.vectors.append(vectors)
        if state.vector:
            self.vectors += [
                transform_query_vector(self._stored_view, state.vector)[mapping.same_position_regions]
            ]
        self.is_text_only = bool(state.text) and not self.vectors
        if state.text:
            text_vectors = self._stored_view.encode_text(state.text)[mapping.same_position_regions]
            self.vectors = [self._mix_text(v, text_vectors) for v in self.vectors] or [text_vectors]

    @property
    def text_notices(self) -> list[str]:
        """The descriptors' warnings about the query text, such as truncation."""
        text, descriptors = self._state.text, self._stored_view.view.descriptors
        return [notice for d in descriptors if text and (notice := d.get_text_warning(text))]

    @cached_property
    def region_boxes(self) -> Array:
        """(regions, 4): the layout's boxes on the first query image."""
        if (fixed_boxes := self._stored_view.fixed_boxes) is not None:
            return fixed_boxes
        layout, images = self._stored_view.view.layout, self._state.images
        if page := images and self._loader.load_page(images[0]):
            members = layout.get_members()
            return np.concatenate([m.compute_boxes(page.decode_square(m.input_size)) for m in members])
        return layout.compute_boxes()

    def encode_box(self, image: ExampleImage, box: Box) -> Array | None:
        """Return the (slots, dims) vectors of `box` on `image`, unmasked; None if the image is missing."""
        if not image.key:
            return self._compute_vectors(image, box)
        if (image.key, box) not in self._cached_vectors:
            self._cached_vectors[image.key, box] = self._compute_vectors(image, box)
        return self._cached_vectors[image.key, box]

    def get_masked_vectors(self, mark: Mark) -> Array | None:
        """Return (slots, dims) vectors under the mask if `mark` is its bounding box on a query image."""
        return self._masked_vectors.get((mark.key, mark.box))

    def get_user_boxes(self, marks: Iterable[Mark]) -> dict[int, Box]:
        """Return the user's boxes by row. One drawn on a mark overrides one on a query image."""
        images = zip(self._state.images, self.boxes, strict=True)
        pairs: list[tuple[ExampleImage, Box]] = [
            *((image, box) for image, box in images if box != FULL_BOX and not image.outside),
            *((mark, mark.box) for mark in marks if mark.drawn and mark.box),
        ]
        return {row: box for image, box in pairs if (row := self._resolver.find_row(image)) is not None}

    def _mix_text(self, image_vectors: Array, text_vectors: Array) -> Array:
        """Return the sum of two (slots, dims) arrays, with the norm of `image_vectors`.

        A text embedding is almost equidistant from all images, so it is first scaled until its dot products
        with the sample have the same standard deviation as those of the image.
        """
        sample = self.alignment.space.sample
        image_std, text_std = (np.tensordot(sample, v).std() for v in (image_vectors, text_vectors))
        mixed = image_vectors + text_vectors * (image_std / text_std if text_std else 1)
        return np.asarray(mixed * np.linalg.norm(image_vectors) / (np.linalg.norm(mixed) or 1))

    def _compute_vectors(self, image: ExampleImage, box: Box, mask: Array | None = None) -> Array | None:
        """Return the (slots, dims) vectors of `box` on `image`, in the first way that applies.

        1. If a descriptor `is_context_dependent`: by `encode_crop`. Only this uses `mask`.
        2. If `box` equals a stored region, or the pixels are unavailable: those of the nearest stored region.
        3. By running the view on the whole image, with `box` instead of the layout's regions.
        """
        alignment, mapping = self.alignment, self.alignment.slot_mapping
        is_partial = box != FULL_BOX or mask is not None
        if is_partial and self._uses_crops and (page := self._loader.load_page(image)):
            regions = None if mapping.is_single_region else self._compute_slot_boxes(FULL_BOX)
            return encode_crop(self._stored_view, page, box, mask, regions)
        row = self._resolver.find_row_by_content(image)
        boxes, are_boxes_known = mapping.boxes, not alignment.has_per_image_boxes
        if row is not None and not are_boxes_known:
            boxes, are_boxes_known = alignment.get_placement_boxes(np.array([row]))[0], True
        nearest = find_best_iou_index(boxes, box)
        is_stored = are_boxes_known and math.dist(boxes[nearest], box) <= 2e-6
        if not is_stored and (page := self._loader.load_page(image)):
            return self._stored_view.encode_page(page, self._compute_slot_boxes(box))
        vectors = self._loader.load_vectors(image, self._reader)
        return None if vectors is None else vectors[mapping.placements[nearest]]

    @property
    def _uses_crops(self) -> bool:
        """Whether boxes are cropped. With roi="overlap" they are not, as the slots extend beyond the box."""
        mapping, descriptors = self.alignment.slot_mapping, self._stored_view.view.descriptors
        are_slots_inside = mapping.is_single_region or mapping.box is None
        return are_slots_inside and any(descriptor.is_context_dependent for descriptor in descriptors)

    def _compute_slot_boxes(self, box: Box) -> Array:
        """Return the (slots, 4) boxes of the slots after the query box is mapped onto `box`."""
        mapping = self.alignment.slot_mapping
        if mapping.is_single_region:
            return np.array([box])
        regions = slice(None) if self._stored_view.view.joins_regions else mapping.same_position_regions
        return transform_boxes(self.region_boxes[regions], self.alignment.query_box, box)

    def _map_slots(self, method: Method, box: Box | None, mask: Array | None) -> SlotMapping:
        state, match = self._state, resolve_match_mode(self._state, method)
        if not state.has_box:
            return map_whole_image(len(self._stored_view.regions))
        if method.matcher.roi == "overlap" and box and state.region != "whole":
            return map_overlapping_regions(self.region_boxes, box, mask, match)
        return map_best_region(self.region_boxes, box or FULL_BOX, match)

    def _get_slot_names(self, mapping: SlotMapping) -> list[str]:
        if mapping.is_single_region:
            return [self._state.region or ("whole" if mapping.box == FULL_BOX else "box")]
        return [self._stored_view.regions[region] for region in mapping.same_position_regions]

    def _resolve_roi_box(self) -> Box | None:
        """Return the box that `state.region` names, or else `state.box`."""
        if not (name := self._state.region):
            return self._state.box
        layout_names = self._stored_view.view.layout.region_names()
        layout_boxes = dict(zip(layout_names, map(validate_box, self.region_boxes), strict=True))
        boxes = {"whole": FULL_BOX} | FIVE_REGIONS | layout_boxes
        if name not in boxes:
            raise InputError(f"there is no region {name!r}; choose from {', '.join(boxes)}")
        return boxes[name]


def encode_crop(
    stored_view: StoredView, page: ImagePage, box: Box, mask: Array | None, regions: Array | None
) -> Array:
    """Return the vectors of `box` on `page`: (1, dims), or one for each of `regions`, in fractions of `box`.

    Through attention, a transformer's patch tokens also encode the rest of the image, and for a small box
    that context outweighs the content. The crop is therefore encoded as an image of its own.

    Each result is the crop's vector plus the in-context vector, whose weight rises with the cosine between
    the two. Stored regions include their context, so a context that agrees with the crop improves retrieval.
    An unrelated one gets a weight near 0, and none outweighs the crop.
    """
    if regions is None:
        crop_boxes, page_boxes = np.array([_CROP_INTERIOR]), np.array([box])
    else:
        crop_boxes, page_boxes = regions, transform_boxes(regions, FULL_BOX, box)
    inputs = (_crop_page(page, box, mask), crop_boxes), (page, page_boxes)
    cropped, in_context = get_thread_pool().map(lambda arguments: stored_view.encode_page(*arguments), inputs)
    cosines = (l2_normalize(cropped) * l2_normalize(in_context)).sum(axis=-1, keepdims=True)
    context_weights = np.interp(cosines, _CONTEXT_COSINES, (0, 1)).astype(np.float32)
    directions = l2_normalize(l2_normalize(cropped) + context_weights * l2_normalize(in_context))
    return np.asarray(directions * np.linalg.norm(cropped, axis=-1, keepdims=True))


def _crop_page(page: ImagePage, box: Box, mask: Array | None) -> ImagePage:
    """Return `box` as a page. `mask` spans the whole of `page`; pixels outside it become grey."""
    start, end = np.reshape(box, (2, 2))
    image = page.decode_preview(int(min(_CROP_SIDE / min(end - start), _MAX_PAGE_SIDE)))
    if mask is not None:
        is_inside = Image.fromarray(mask >= MASK_THRESHOLD).resize(image.size, Image.Resampling.NEAREST)
        image = Image.composite(image, Image.new("RGB", image.size, _MASK_FILL), is_inside)
    (left, top), (right, bottom) = np.floor(start * image.size), np.ceil(end * image.size)
    return ImagePage(ImageDocument(encode_ppm(image.crop((left, top, right, bottom)))), 1, page.name)
