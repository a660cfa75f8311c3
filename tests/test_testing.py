from dataclasses import replace
from itertools import count

import numpy as np
import pytest

from cbirfw import Descriptor, InputError, Layout, Matcher, Transform
from cbirfw.cli import main
from cbirfw.core.parts import REGISTRY
from cbirfw.descriptors import DCT, Imported
from cbirfw.layouts import Five, Grid, Whole
from cbirfw.testing import ContractError, check, find_violations

# The pretrained descriptors need a model, and have their own tests. `Imported` computes nothing.
BUILT_IN_PARTS = [
    part
    for part in REGISTRY.values()
    if part.__module__.startswith("cbirfw.") and ".pretrained" not in part.__module__ and part is not Imported
]


@pytest.mark.parametrize("part", BUILT_IN_PARTS, ids=lambda part: part.name)
def test_built_in_part_with_defaults_has_no_violations(part):
    assert find_violations(part()) == {}


@pytest.mark.parametrize("part", [Whole() + Five(), Grid(4, overlap=0.4), DCT("yuv")], ids=str)
def test_built_in_part_with_custom_parameters_has_no_violations(part):
    assert find_violations(part) == {}


def make_part(base, **functions):
    methods = {name: staticmethod(function) for name, function in functions.items()}
    return type("Broken", (base,), {"__module__": __name__, **methods})()


def make_descriptor(vector):
    return make_part(Descriptor, vector=vector)


def make_layout(boxes):
    return make_part(Layout, boxes=boxes)


def make_matcher(distances):
    return make_part(Matcher, distances=distances)


def test_varying_output_fails_deterministic_check():
    calls = count(1)
    assert "deterministic" in find_violations(make_descriptor(lambda pixels: [next(calls)]))
    assert "deterministic" in find_violations(make_layout(lambda image: [(0, 0, 1 / next(calls), 1)]))
    assert "deterministic" in find_violations(
        make_matcher(lambda query, features: features[:, 0] + next(calls))
    )


def test_infinity_or_nan_fails_finite_check():
    assert "finite" in find_violations(make_descriptor(lambda pixels: np.log([0, 1 + pixels.mean()])))
    assert "finite" in find_violations(make_matcher(lambda query, features: np.sqrt(-features[:, 0])))


def test_varying_box_count_fails_fixed_length_check():
    assert "fixed length" in find_violations(
        make_layout(lambda image: [(0, 0, 1, 1)] * (1 + int(image.sum()) % 5))
    )


def test_region_dependent_vector_length_fails_runs_check():
    assert "same length for every region" in find_violations(make_descriptor(np.ravel))["runs"]


def test_batch_statistics_fail_batch_independence_check():
    class Centred(Descriptor):
        def describe(self, images, boxes):
            means = images.mean(axis=(1, 2))
            return np.repeat((means - means.mean(axis=0))[:, None], boxes.shape[1], axis=1)

    class Scaled(Transform):
        def apply(self, features, state):
            return replace(features, values=features.values / (1 + features.values.max()))

    assert set(find_violations(Centred())) == set(find_violations(Scaled())) == {"batch equals single"}


def test_edge_case_check_covers_flat_images_tiny_boxes_and_zero_vectors():
    def compute_cosine_distances(query, features):
        return 1 - features @ query / np.linalg.norm(features, axis=1)

    assert set(find_violations(make_descriptor(lambda pixels: [1 / pixels.std()]))) == {"tiny and flat"}
    assert set(find_violations(make_descriptor(lambda pixels: pixels[1, 1]))) == {"tiny and flat"}
    assert set(find_violations(make_matcher(compute_cosine_distances))) == {"tiny and flat"}


def test_in_place_modification_fails_input_check():
    def subtract_in_place(query, features):
        features -= query
        return np.abs(features).sum(axis=1)

    assert "inputs untouched" in find_violations(make_matcher(subtract_in_place))
    assert "inputs untouched" in find_violations(
        make_descriptor(lambda pixels: [np.invert(pixels, out=pixels).mean()])
    )


def test_unserialisable_parameter_fails_round_trip_check():
    class UntypedParameter(Descriptor):
        channels: object = None

        def vector(self, pixels):
            return pixels.mean(axis=(0, 1))

    assert set(find_violations(UntypedParameter(channels={0, 2}))) == {"round trip"}


def test_image_dependent_fixed_layout_fails_runs_check():
    class FalselyFixed(Layout):
        fixed = True

        def boxes(self, image):
            return [(0, 0, 1, (1 + image.mean()) / 256)]

    assert "fixed is True" in find_violations(FalselyFixed())["runs"]


def test_fit_returning_non_scorer_fails_runs_check():
    class ReturnsFunction(Matcher):
        def fit(self, examples):
            return lambda features: features.sum(axis=(1, 2))

    assert "must return a Scorer" in find_violations(ReturnsFunction())["runs"]


def test_check_raises_with_advice_and_rejects_class():
    with pytest.raises(ContractError, match="broken breaks the contract:\ntiny and flat: handle a flat"):
        check(make_descriptor(lambda pixels: [1 / pixels.std()]))
    with pytest.raises(InputError, match="expected a part instance"):
        check(Grid)


def test_check_command_reports_every_part_in_file(tmp_path, capsys):
    (file := tmp_path / "mine.py").write_text(
        "from cbirfw import Descriptor\n"
        "class Good(Descriptor):\n"
        "    def vector(self, pixels): return pixels.mean(axis=(0, 1))\n"
        "class Bad(Descriptor):\n"
        "    def vector(self, pixels): return [1 / pixels.std()]\n"
        "class NoDefault(Good):\n"
        "    bins: int\n"
    )
    assert main(["check", str(file)]) == 1
    out, err = capsys.readouterr()
    assert out.startswith("good: ok\nbad:\n  tiny and flat")
    assert "a default for each parameter" in out
    assert err == "cbirfw: the contract checks failed for bad, no_default\n"
