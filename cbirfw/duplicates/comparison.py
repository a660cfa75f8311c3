"""Whether two files show the same image, and how they differ.

This decides the groups, and is a heuristic. Redundancy depends only on the verdict's `derivation`.
"""

from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import cache
from typing import Literal, NamedTuple

import numpy as np

from cbirfw.core.arrays import Pixels
from cbirfw.core.boxes import FULL_BOX, Box
from cbirfw.duplicates.alignment import (
    AlignedPair,
    Margin,
    align_images,
    classify_margin,
    compute_overlap,
    get_outline,
    refine_mapping,
    to_grey,
)
from cbirfw.duplicates.changes import (
    Changes,
    Overlay,
    count_hues,
    detect_changes,
    find_overlay,
    has_hue_conflict,
    has_tone_change,
    is_document,
    is_flat_graphic,
)
from cbirfw.duplicates.derivation import Derivation, find_derivation, has_same_aspect_ratio
from cbirfw.duplicates.metadata import Capture, read_metadata
from cbirfw.images import ImageDocument, resize_to_square
from cbirfw.local.keypoints import AffineTransform, compute_polygon_area, polygon_to_box

_DECODED_SIDE, _ALIGNMENT_SIDE, _COARSE_SIDE, _FINE_SIDE = 1000, 256, 512, 1600
_MIN_SIMILAR_CORRELATION, _MIN_COPY_CORRELATION, _MIN_CLEAN_COPY_CORRELATION = 0.35, 0.6, 0.75
# A thumbnail or a small part must never be a group's best, so "tiny" and "fragment" add to the others.
_PENALTIES = {"fragment": 16, "tiny": 12, "cropped": 10, "framed": 8, "overlaid": 8, "blank": 8, "grey": 4}
_PENALTIES |= {"blurred": 1, "smaller": 1}


class Description(NamedTuple):
    """One image of a pair, relative to the other."""

    differences: tuple[str, ...] = ()
    penalty: int = 0
    """Of two copies, the one with the lower penalty is better."""
    box: Box = FULL_BOX
    """The overlap, in this image."""


class Verdict(NamedTuple):
    kind: Literal["copy", "similar", "different"]
    first: Description = Description()
    second: Description = Description()
    derivation: Derivation = Derivation()

    def reverse(self) -> Verdict:
        return Verdict(self.kind, self.second, self.first, self.derivation.reverse())


DIFFERENT, SIMILAR = Verdict("different"), Verdict("similar")


class _Image:
    def __init__(self, data: bytes) -> None:
        self.metadata, document = read_metadata(data), ImageDocument(data)
        self.longer_side = max(self.metadata.width, self.metadata.height)
        self.render: Callable[[int], Pixels] = cache(lambda side: np.asarray(document.decode_preview(side)))


class _Measurements(NamedTuple):
    """The properties of one image of a pair that `_describe` compares."""

    scale: float
    """The length in this image's pixels of some line that both images show."""
    margin: Margin = Margin("none", 0)
    box: Box = FULL_BOX
    blur: float = 0
    hue_count: int = 0
    overlay: Overlay | None = None


def compare_files(data: tuple[bytes, bytes], find_mapping: Callable[[], AffineTransform | None]) -> Verdict:
    """Compare two image files. Raise ImageError if one cannot be decoded.

    `find_mapping` returns an approximate mapping from the first image's plane to the second's.
    """
    first, second = map(_Image, data)
    if not (first.metadata.is_comparable and second.metadata.is_comparable):
        return DIFFERENT
    captures, derivation = (first.metadata.capture, second.metadata.capture), Derivation()
    if not _are_different_shots(*captures, allow_time_zones=True) and _have_same_thumbnail(first, second):
        derivation = find_derivation(data, (first.metadata, second.metadata))
    if derivation.is_verified:
        one, other = _Measurements(first.longer_side), _Measurements(second.longer_side)
        return Verdict("copy", _describe(one, other), _describe(other, one), derivation)
    if (mapping := find_mapping()) is None:
        return DIFFERENT
    verdict = _compare_images(first, second, mapping)
    # An unverified derivation rests on a sample of the image, so any visible edit overrules it.
    edits = {*verdict.first.differences, *verdict.second.differences} - {"smaller", "larger", "blurred"}
    return verdict if edits else verdict._replace(derivation=derivation)


def _are_different_shots(first: Capture, second: Capture, allow_time_zones: bool = False) -> bool:
    """With `allow_time_zones`, times without a UTC offset may differ as two time zones do."""
    values = zip((first.subsecond, *first.exposure), (second.subsecond, *second.exposure), strict=True)
    # The tolerance covers editors that round a rational or truncate the subseconds.
    if any(a is not None and b is not None and not np.isclose(a, b, rtol=0.02, atol=0) for a, b in values):
        return True
    if not (first.time and second.time) or not (difference := first.time - second.time):
        return False
    if first.utc_offset is not None and second.utc_offset is not None:
        return difference != first.utc_offset - second.utc_offset
    is_zone_difference = abs(difference) <= timedelta(hours=26) and not difference % timedelta(minutes=15)
    return not (allow_time_zones and is_zone_difference)


def _have_same_thumbnail(first: _Image, second: _Image) -> bool:
    """A cheap necessary condition for a derivation, which needs both files at full resolution."""
    if not has_same_aspect_ratio(first.metadata, second.metadata):
        return False
    one, other = (
        to_grey(resize_to_square(image.render(_DECODED_SIDE), 16)).astype(int) for image in (first, second)
    )
    return bool(abs(one - other).mean() < 8)


def _compare_images(first: _Image, second: _Image, mapping: AffineTransform) -> Verdict:
    pixels = first.render(_DECODED_SIDE), second.render(_DECODED_SIDE)
    if compute_polygon_area(mapping(get_outline(pixels[0]))) > 1.01 * compute_polygon_area(
        get_outline(pixels[1])
    ):
        return _compare_images(second, first, mapping.invert()).reverse()  # The inner image sets the grid.
    mapping, correlation = refine_mapping(*pixels, mapping, _ALIGNMENT_SIDE)
    if _MIN_SIMILAR_CORRELATION <= correlation < 0.95:  # From a poor start, one run may not converge.
        mapping, correlation = refine_mapping(*pixels, mapping, _ALIGNMENT_SIDE)
    if correlation < _MIN_SIMILAR_CORRELATION or not (pair := align_images(*pixels, mapping, _COARSE_SIDE)):
        return DIFFERENT

    overlaps = (overlap := compute_overlap(*pixels, mapping)), mapping(overlap)
    captures = first.metadata.capture, second.metadata.capture
    margins = [
        classify_margin(pixels[index], overlaps[index], bool(captures[index].time)) for index in range(2)
    ]
    is_mostly_shared = max(margin.area_fraction for margin in margins) < 0.5
    not_copy = SIMILAR if is_mostly_shared else DIFFERENT
    if correlation < _MIN_COPY_CORRELATION or _are_different_shots(*captures):
        return not_copy
    document = is_document(pair)
    if not _is_one_contained(margins, document):
        return not_copy

    changes, is_tone_changed = detect_changes(pair), has_tone_change(pair)
    is_explained, overlay = _explain_changes(pair, changes, document, is_tone_changed)
    if not is_explained or (correlation < _MIN_CLEAN_COPY_CORRELATION and not overlay):
        return not_copy
    # Two photos of one sign or logo match too, but with shear or in different lighting.
    if _is_sheared(mapping) or (is_tone_changed and not is_mostly_shared and is_flat_graphic(pair)):
        return not_copy
    scales = first.longer_side, second.longer_side * mapping.scale
    # Unedited files agree so closely that a changed digit is measurable even on a textured background.
    is_dithered = "P" in (first.metadata.mode, second.metadata.mode)
    is_degraded = is_dithered or abs(changes.extra_blur) > 0.5 or min(scales) < 0.7 * max(scales)
    is_unedited = not (is_tone_changed or overlay or is_degraded)
    if (document or is_unedited) and _has_fine_change(first, second, mapping, document):
        return not_copy

    one, other = (
        _Measurements(
            scales[index],
            margins[index],
            polygon_to_box(overlaps[index], get_outline(pixels[index])[2]),
            changes.extra_blur * index,
            count_hues(pair[:2][index], pair.mask),
            overlay if overlay and overlay.image_index == index else None,
        )
        for index in range(2)
    )
    return Verdict(
        "copy",
        _describe(one, other, mapping, is_tone_changed),
        _describe(other, one, mapping, is_tone_changed),
    )


def _is_one_contained(margins: Sequence[Margin], document: bool) -> bool:
    """Return whether one of the two images shows all of the other's content."""
    for margin in margins:
        if margin.kind == "other_image" or margin.area_fraction > (0.9 if margin.kind == "frame" else 0.975):
            return False
    if document:  # Any text outside the overlap is content, even on a plain background.
        kinds = [margin.kind for margin in margins if margin.area_fraction * margin.detail_fraction > 0.001]
        if kinds not in ([], ["continuation"]):
            return False
    return not all(margin.kind == "continuation" and margin.area_fraction > 0.08 for margin in margins)


def _explain_changes(
    pair: AlignedPair, changes: Changes, document: bool, is_tone_changed: bool
) -> tuple[bool, Overlay | None]:
    """Return whether artefacts or an overlay explain the changes, and the overlay."""
    if (
        changes.texture_agreement < 0.93
        or changes.matching_pixel_count < 400
        or has_hue_conflict(pair, changes)
    ):
        return False, None
    # Compression and sharpening leave small artefacts, and a colour filter larger ones where it clips.
    is_sparse = changes.mask.mean() < 0.01
    if is_sparse and changes.largest_area <= (240 if is_tone_changed and not document else 60):
        return True, None
    if document or not (overlay := find_overlay(pair, changes)):
        return False, None
    return True, None if is_sparse and is_tone_changed else overlay


def _is_sheared(mapping: AffineTransform) -> bool:
    x_axis, y_axis = mapping.a + mapping.b, 1j * (mapping.a - mapping.b)
    return abs((x_axis * y_axis.conjugate()).real) > 0.03 * abs(x_axis * y_axis)


def _has_fine_change(first: _Image, second: _Image, mapping: AffineTransform, document: bool) -> bool:
    """Return whether a strict comparison finds a digit, or on a document a dot or a highlight."""
    pixels = first.render(_FINE_SIDE), second.render(_FINE_SIDE)
    mapping = refine_mapping(*pixels, mapping, _FINE_SIDE // 2)[0]
    if not (pair := align_images(*pixels, mapping, _FINE_SIDE)):
        return True
    if document:  # The tone fit must not use a channel mix to cancel a highlight.
        one, other = (np.dstack([to_grey(image)] * 3) for image in pair[:2])
        pair = pair._replace(first=one, second=other)
    return detect_changes(pair, strict=True).largest_area > (3 if document else 15)


def _describe(
    own: _Measurements,
    other: _Measurements,
    mapping: AffineTransform | None = None,
    is_tone_changed: bool = False,
) -> Description:
    shows_as_much = (
        own.margin.kind == "continuation" and own.margin.area_fraction >= other.margin.area_fraction
    )
    is_cropped = other.margin.kind == "continuation" and not shows_as_much
    # A photo with few colours can measure as monochrome, so its tones must differ too.
    is_grey = own.hue_count < other.hue_count and (is_tone_changed or other.hue_count - own.hue_count > 1)
    differences = {
        "cropped": is_cropped,
        "framed": own.margin.kind == "frame",
        "smaller": own.scale < 0.97 * other.scale,
        "larger": other.scale < 0.97 * own.scale,
        **(_describe_mapping(mapping) if mapping else {}),
        "grey": is_grey,
        "recoloured": is_tone_changed and not is_grey,
        "blurred": own.blur - other.blur > 1,
        "overlaid": own.overlay and not own.overlay.is_form_entry,
        "blank": other.overlay and other.overlay.is_form_entry,
    }
    severe = {
        "tiny": own.scale < other.scale / 2,
        "fragment": is_cropped and other.margin.area_fraction > 0.5,
    }
    return Description(
        tuple(name for name, applies in differences.items() if applies),
        sum(_PENALTIES.get(name, 0) for name, applies in (differences | severe).items() if applies),
        FULL_BOX if own.margin.kind == "none" else own.box,
    )


def _describe_mapping(mapping: AffineTransform) -> dict[str, bool]:
    is_mirrored = abs(mapping.b) > abs(mapping.a)
    similarity, distortion = (mapping.b, mapping.a) if is_mirrored else (mapping.a, mapping.b)
    degrees = abs(float(np.degrees(np.angle(similarity))))
    quarter_turns = round(degrees / 90)
    return {
        "mirrored": is_mirrored,
        "turned": quarter_turns == 1 if is_mirrored else quarter_turns > 0,
        "tilted": abs(degrees - 90 * quarter_turns) > 0.5,
        "stretched": abs(distortion) > 0.01 * abs(similarity),
    }
