"""Contract checks for parts, like scikit-learn's `check_estimator`.

Call `check(MyDescriptor())` in a test, or run `cbirfw check FILE`. A `PartHarness` adapts each kind of
part to a function from a batch of inputs to outputs, so that the same checks apply to all kinds.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from scipy.spatial.distance import cdist

from cbirfw.core.arrays import (
    DEFAULT_TOLERANCE,
    Array,
    FeatureGroup,
    Features,
    Pixels,
    are_arrays_close,
    make_probe_image,
)
from cbirfw.core.parts import Part
from cbirfw.descriptors import Descriptor, Moments
from cbirfw.descriptors.pretrained import PretrainedDescriptor
from cbirfw.errors import InputError
from cbirfw.images import resize_to_square
from cbirfw.layouts import Five, Layout
from cbirfw.local import LocalFeatures
from cbirfw.local.keypoints import unpack_keypoints
from cbirfw.local.verification import VerificationResult
from cbirfw.matchers import FeatureSpace, Matcher, Scorer, TrainingExamples
from cbirfw.methods import View
from cbirfw.methods.extraction import resize_for_extractors, run_extractors
from cbirfw.methods.method import get_reranker_view
from cbirfw.methods.syntax import parse_parts_of_kind
from cbirfw.rerankers import ImageBatch, Reranker, Shortlist
from cbirfw.transforms import Transform

__all__ = ["ContractError", "check", "find_violations"]

_MAX_IMAGE_SIDE = 128
_GROUPS = (FeatureGroup("first", 5), FeatureGroup("second", 3))
_BOXES = np.array([(0, 0, 1, 1), (0.1, 0.25, 0.7, 0.6), (0.5, 0.5, 1, 1)])
_TINY_BOXES = np.array([(0, 0, 0.001, 0.001), (0, 0.5, 1, 0.501), (0.999, 0.999, 1, 1)])
_REPEATABILITY_SIDE = 256
_CROP_LEFT, _CROP_TOP, _CROP_WIDTH, _CROP_HEIGHT = 48, 16, 192, 160
_MAX_POSITION_ERROR = 3  # pixels
_MIN_REPEATABILITY = 0.25  # the fraction of keypoints that must be within that error
_HOOKS_AND_CALLERS = {"descriptor": ("vector", "describe"), "matcher": ("distances", "fit")}

NamedChecks = dict[str, tuple[Callable[[], bool], str]]
"""By check name, a predicate that is true if the check passes, and the advice for a failure."""


class ContractError(AssertionError):
    """A part violates the contract. The message says what to fix."""


def check(part: Part) -> None:
    """Raise `ContractError` unless a part passes every check.

    Args:
        part: an instance of a layout, descriptor, local features, transform, matcher or re-ranker.

    >>> check(Grid(3))
    """
    if violations := find_violations(part):
        raise ContractError(f"{part.name} breaks the contract:\n" + "\n".join(violations.values()))


@np.errstate(all="ignore")
def find_violations(part: Part) -> dict[str, str]:
    """Return a message that says what to fix for each failed check, by check name.

    Args:
        part: an instance of a layout, descriptor, local features, transform, matcher or re-ranker.

    >>> find_violations(Grid(3))
    {}
    """
    if not isinstance(part, Part):
        raise InputError(f"expected a part instance, such as Grid(3), not {part!r}")
    try:
        harness = HARNESS_FACTORIES[part.kind](part)
        harness.run(harness.typical_inputs[:1].copy())
    except Exception as error:
        return {"runs": f"runs: typical input raised {error!r}"}
    violations = {}
    common_checks = {
        name: (partial(predicate, harness), advice) for name, (predicate, advice) in _CHECKS.items()
    }
    for name, (predicate, advice) in (common_checks | harness.extra_checks).items():
        try:
            if not predicate():
                violations[name] = f"{name}: {advice}"
        except Exception as error:
            violations[name] = f"{name}: {advice} (it raised {error!r})"
    return violations


@dataclass(frozen=True)
class PartHarness:
    """A part as a function, `run`, from a batch of inputs to one output for each, with test inputs."""

    part: Part
    run: Callable[[Array], Sequence[Array] | Array]
    typical_inputs: Array
    edge_case_inputs: Array
    run_edge_cases: Callable[[Array], Sequence[Array] | Array]
    tolerance: float = DEFAULT_TOLERANCE
    extra_checks: NamedChecks = field(default_factory=dict)
    """The checks that apply only to this kind of part."""

    def compute_outputs(self, selection: slice = slice(None)) -> list[Array]:
        """Return the outputs for a copy of `typical_inputs[selection]`, run as one batch."""
        return [np.asarray(output) for output in self.run(self.typical_inputs[selection].copy())]


def _make_test_images(side: int) -> tuple[Array, Array]:
    """Return typical and edge-case uint8 images, each of shape (4, side, side, 3)."""
    flat_images = [np.full((side, side, 3), colour, np.uint8) for colour in (0, 255, (200, 30, 30))]
    tiny = resize_to_square(make_probe_image(0, side)[:1, :10], side)
    return np.array([make_probe_image(number, side) for number in range(4)]), np.array([*flat_images, tiny])


def _make_test_vectors() -> tuple[Array, Array]:
    """Return typical vectors of shape (24, 2, 8), and edge cases of shape (4, 2, 8)."""
    typical = np.random.default_rng(0).random((24, 2, 8), np.float32)
    return typical, np.array([0 * typical[0], 0 * typical[0] + 1, typical[0], typical[0]])


def _make_layout_harness(layout: Layout) -> PartHarness:
    def run(images: Array) -> list[Array]:
        return [layout.compute_boxes(image) for image in images]

    typical, edge_cases = _make_test_images(layout.input_size)
    if len(set(layout.region_names())) != len(layout.compute_boxes()):
        raise ValueError("region_names() must return one distinct name for each box")
    if layout.fixed and not all(np.array_equal(boxes, layout.compute_boxes()) for boxes in run(typical)):
        raise ValueError("fixed is True, but the boxes depend on the image")
    return PartHarness(layout, run, typical, edge_cases, run)


def _make_descriptor_harness(descriptor: Descriptor) -> PartHarness:
    typical, edge_cases = _make_test_images(descriptor.input_size)
    fitted = descriptor
    if descriptor.needs_fit:
        sample = np.array([make_probe_image(number, descriptor.input_size) for number in range(32)])
        fitted = descriptor.with_state(descriptor.fit(sample))

    def run(images: Array, boxes: Array = _BOXES) -> Array:
        values = fitted.compute_vectors(images, np.tile(boxes, (len(images), 1, 1)))
        fitted.get_feature_groups(values.shape[-1])
        # Non-finite values are returned uncast, for the "finite" check to report.
        return fitted.cast_to_precision(values) if np.isfinite(values).all() else values

    def run_edge_cases(images: Array) -> list[Array]:
        return [*run(images), *run(typical[:1].copy(), _TINY_BOXES)]

    tolerance = descriptor.tolerance if isinstance(descriptor, PretrainedDescriptor) else DEFAULT_TOLERANCE
    return PartHarness(descriptor, run, typical, edge_cases, run_edge_cases, tolerance)


def _make_local_features_harness(features: LocalFeatures) -> PartHarness:
    """Return a harness whose output is an image's summary vector, since keypoint counts vary."""

    def run(images: Sequence[Array] | Array) -> list[Array]:
        return [features.compute_summary(image) for image in images]

    def run_edge_cases(flat_images: Array) -> list[Array]:
        return run([*flat_images, typical[0, :1, :1].copy(), typical[0, :3].copy(), typical[0, :, :3].copy()])

    typical, edge_cases = _make_test_images(min(features.input_size, _MAX_IMAGE_SIDE))
    return PartHarness(
        features, run, typical, edge_cases, run_edge_cases, extra_checks=_make_repeatability_checks(features)
    )


def _make_repeatability_checks(features: LocalFeatures) -> NamedChecks:
    """Return the checks that keypoints are detected again after cropping, mirroring and inverting."""
    noise = np.random.default_rng(0).integers(0, 256, (24, 24, 1), np.uint8).repeat(3, axis=2)
    image = resize_to_square(noise.repeat(4, axis=0).repeat(4, axis=1), _REPEATABILITY_SIDE)
    crop = image[_CROP_TOP : _CROP_TOP + _CROP_HEIGHT, _CROP_LEFT : _CROP_LEFT + _CROP_WIDTH]
    is_repeatable = partial(_is_repeatable, features, image)
    return {
        "follows the image": (
            lambda: is_repeatable(
                crop, lambda xy: xy + complex(_CROP_LEFT, _CROP_TOP), lambda vectors: vectors
            ),
            "a crop's keypoints differ from the full image's; return x, y in pixels from the top left",
        ),
        "mirrored": (
            lambda: is_repeatable(
                image[:, ::-1], lambda xy: _REPEATABILITY_SIDE - xy.conj(), features.mirrored
            ),
            "mirrored(vectors) differs from the mirrored image's descriptors; fix or remove it",
        ),
        "inverted": (
            lambda: is_repeatable(255 - image, lambda xy: xy, features.inverted),
            "inverted(vectors) differs from the inverted image's descriptors; fix or remove it",
        ),
    }


def _is_repeatable(
    features: LocalFeatures,
    image: Pixels,
    transformed_image: Pixels,
    restore_positions: Callable[[Array], Array],
    restore_descriptors: Callable[[Array], Array | None],
) -> bool:
    """Return whether enough keypoints of `transformed_image` match those of `image` at the same position.

    The two callbacks undo the transformation. Positions are complex numbers, x + iy, in pixels. The check
    passes if `restore_descriptors` returns None, which means that the part does not support it.
    """
    before, after = (
        unpack_keypoints(features.extract_packed(pixels.copy())) for pixels in (image, transformed_image)
    )
    if (vectors := restore_descriptors(after.descriptors)) is None:
        return True
    if not len(before) or not len(after):
        return False
    matched_positions = (
        before.positions[cdist(vectors, before.descriptors).argmin(axis=1)] * _REPEATABILITY_SIDE
    )
    position_errors = abs(
        restore_positions(after.positions * max(transformed_image.shape)) - matched_positions
    )
    return bool((position_errors <= _MAX_POSITION_ERROR).mean() >= _MIN_REPEATABILITY)


def _make_transform_harness(transform: Transform) -> PartHarness:
    typical, edge_cases = _make_test_vectors()
    sample = Features(typical.copy(), ("left", "right"), _GROUPS)
    state = transform.fit(sample)

    def run(values: Array) -> Array:
        return transform.apply(replace(sample, values=values), state).values

    def run_edge_cases(values: Array) -> Array:
        single_state = transform.fit(replace(sample, values=values[:1]))
        if not np.isfinite(transform.apply(replace(sample, values=values), single_state).values).all():
            raise ValueError("NaN or infinity after a fit on one flat image")
        return run(values)

    return PartHarness(transform, run, typical, edge_cases, run_edge_cases)


def _make_matcher_harness(matcher: Matcher) -> PartHarness:
    typical, edge_cases = _make_test_vectors()
    space = FeatureSpace(_GROUPS, np.ones((2, 2)), typical.copy)

    def fit(examples: Array, grades: list[float]) -> Scorer:
        return matcher.fit_scorer(TrainingExamples(space, examples.copy(), np.array(grades, float)))

    def run(features: Array, examples: Array = typical[-4:]) -> Array:
        query_scorer, feedback_scorer = fit(examples[:1], [1]), fit(examples, [1, -1, 0.5, 1])
        distances = np.stack([query_scorer(features), feedback_scorer(features)], axis=1)
        if distances.shape != (len(features), 2):
            raise ValueError("a scorer must return one distance for each image")
        return distances

    return PartHarness(
        matcher, run, typical[:-4], edge_cases, lambda features: run(features, edge_cases[::-1])
    )


def _make_reranker_harness(reranker: Reranker) -> PartHarness:
    """Return a harness whose inputs are images, with the features of the re-ranker's own view."""
    typical, edge_cases = _make_test_images(_MAX_IMAGE_SIDE)
    extract_features = _fit_feature_extractor(get_reranker_view(reranker), typical)

    def make_batch(pixels: Array, box: Array) -> ImageBatch:
        def resize_selection(side: int, indices: Sequence[int] | None = None) -> Array:
            selected = pixels if indices is None else pixels[list(indices)]
            return np.array([resize_to_square(image, side) for image in selected])

        return ImageBatch(np.tile(box, (len(pixels), 1)), resize_selection, lambda: extract_features(pixels))

    def run(results: Array, examples: Array = typical[:3], box: Array = _BOXES[1]) -> Array:
        columns = []
        for grades in [1], [1, -1, 0.5]:
            example_batch = make_batch(examples[: len(grades)], box)
            distances = results.mean(axis=(1, 2, 3))
            verifications = [VerificationResult(score, score) for score in distances % 16]
            shortlist = Shortlist(
                make_batch(results, box), distances, example_batch, np.array(grades), 1, verifications
            )
            columns += [reranker.compute_distances(shortlist), *reranker.compute_boxes(shortlist).T]
        return np.stack(columns, axis=1)

    def run_edge_cases(results: Array) -> list[Array]:
        return [*run(results, edge_cases), *run(typical[:1], box=_TINY_BOXES[0])]

    if not (reranker.can_reorder or reranker.can_localise):
        raise ValueError("it must define distances(shortlist) or boxes(shortlist)")
    return PartHarness(reranker, run, typical, edge_cases, run_edge_cases)


def _fit_feature_extractor(view: View | None, sample: Array) -> Callable[[Array], Array]:
    """Fit `view`, or a default one, on `sample`. Return a function from images to (n, regions, dims)."""
    view = view or View(layout=Five(), descriptors=(Moments(),))

    def extract_raw(pixels: Array) -> Features:
        squares = [
            resize_for_extractors(
                "a test image",
                partial(resize_to_square, image),
                partial(resize_to_square, image),
                view.extractors,
            )
            for image in pixels
        ]
        values = run_extractors(squares, view.extractors)
        pairs = zip(view.extractors, values, strict=True)
        groups = [extractor.get_feature_groups(vectors.shape[-1]) for extractor, vectors in pairs]
        return view.concatenate_features(values, groups)

    fitted = view.fit(extract_raw(sample))
    return lambda pixels: view.transform(extract_raw(pixels), fitted).values


HARNESS_FACTORIES: dict[str, Callable[..., PartHarness]] = {
    "layout": _make_layout_harness,
    "descriptor": _make_descriptor_harness,
    "local features": _make_local_features_harness,
    "transform": _make_transform_harness,
    "matcher": _make_matcher_harness,
    "reranker": _make_reranker_harness,
}


def _is_deterministic(harness: PartHarness) -> bool:
    pairs = zip(harness.compute_outputs(), harness.compute_outputs(), strict=True)
    return all(np.array_equal(a, b, equal_nan=True) for a, b in pairs)


def _is_finite(harness: PartHarness) -> bool:
    return all(np.isfinite(output).all() for output in harness.compute_outputs())


def _has_fixed_length(harness: PartHarness) -> bool:
    return len({output.shape for output in _compute_unbatched_outputs(harness)}) == 1


def _is_batch_independent(harness: PartHarness) -> bool:
    pairs = zip(harness.compute_outputs(), _compute_unbatched_outputs(harness), strict=True)
    return all(are_arrays_close(np.nan_to_num(a), np.nan_to_num(b), harness.tolerance) for a, b in pairs)


def _handles_edge_cases(harness: PartHarness) -> bool:
    shape = harness.compute_outputs()[0].shape
    outputs = harness.run_edge_cases(harness.edge_case_inputs.copy())
    return all(np.shape(output) == shape and np.isfinite(output).all() for output in outputs)


def _preserves_input(harness: PartHarness) -> bool:
    harness.run(batch := harness.typical_inputs.copy())
    return np.array_equal(batch, harness.typical_inputs)


def _has_reversible_text_form(harness: PartHarness) -> bool:
    parts = harness.part.get_members() if isinstance(harness.part, Layout) else (harness.part,)
    parsed_parts = parse_parts_of_kind(str(harness.part), harness.part.kind)
    return [part.model_dump() for part in parsed_parts] == [part.model_dump() for part in parts]


def _calls_overridden_hooks(harness: PartHarness) -> bool:
    """Return False if the class overrides a hook that its inherited caller never calls."""
    part_class = type(harness.part)
    hook, caller = _HOOKS_AND_CALLERS.get(part_class.kind, ("", ""))
    if not hook or not part_class.overrides_without(hook, caller):
        return True
    calls = []

    def record_call(part: Part, *arguments: Array) -> object:
        calls.append(arguments)
        return getattr(super(spy_class, part), hook)(*arguments)

    spy_class: Any = type("_Spy", (part_class,), {hook: record_call, "__module__": part_class.__module__})
    HARNESS_FACTORIES[part_class.kind](spy_class.model_construct(**dict(harness.part))).compute_outputs()
    return bool(calls)


def _compute_unbatched_outputs(harness: PartHarness) -> list[Array]:
    return [harness.compute_outputs(slice(i, i + 1))[0] for i in range(len(harness.typical_inputs))]


_CHECKS: dict[str, tuple[Callable[[PartHarness], bool], str]] = {
    "deterministic": (_is_deterministic, "one input gave different outputs; seed the RNG in each call"),
    "finite": (_is_finite, "an output is NaN or infinite; guard divisions, logarithms and roots"),
    "fixed length": (_has_fixed_length, "the output's length depends on the image; pad or pool it"),
    "batch equals single": (_is_batch_independent, "an output depends on its batch; use no batch statistics"),
    "tiny and flat": (_handles_edge_cases, "handle a flat image, a one-pixel box and a zero vector"),
    "inputs untouched": (_preserves_input, "it modified its input in place; use a copy"),
    "round trip": (
        _has_reversible_text_form,
        "its text form parses to other parameters; accept only numbers, strings and tuples",
    ),
    "hooks called": (
        _calls_overridden_hooks,
        "it overrides vector or distances, but inherits a describe or fit that never calls it; override that",
    ),
}
