"""The `Descriptor` base class: input preprocessing, model loading and locking."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from cbirfw import Descriptor, Index, InputError, Method, evaluate
from cbirfw.testing import check
from tests.scenes import write_patch_images


def make_shape_descriptor(has_proportions, has_crops):
    class Shape(Descriptor):
        input_size, keeps_proportions, crops_regions = 40, has_proportions, has_crops

        def vector(self, pixels):
            return np.array(pixels.shape[:2])

    return Shape()


@pytest.mark.parametrize(
    ("has_proportions", "has_crops", "whole_shape", "band_shape"),
    [
        (False, False, [40, 40], [10, 40]),
        (True, False, [20, 40], [5, 40]),
        (False, True, [40, 40], [40, 40]),
        (True, True, [20, 40], [5, 40]),
    ],
)
def test_region_shape_follows_keeps_proportions_and_crops_regions(
    image_directory, has_proportions, has_crops, whole_shape, band_shape
):
    check(make_shape_descriptor(has_proportions, has_crops))
    index = Index.build(
        write_patch_images(image_directory, [0], size=(200, 100)), method="whole + grid(2) | shape | ssd"
    )
    quadrant_shape = whole_shape if has_crops else [side // 2 for side in whole_shape]
    assert index.features().values[0].tolist() == [whole_shape, *[quadrant_shape] * 4]
    (hit,) = index.search("0.png", box=(0, 0, 1, 0.25), match="any").top(1)
    assert hit.distance == min(
        np.square(np.subtract(band_shape, other)).sum() for other in (whole_shape, quadrant_shape)
    )


def test_crops_regions_preserves_detail_lost_by_resizing(image_directory):
    class Contrast(Descriptor):
        input_size, crops_regions = 16, True

        def describe(self, images, boxes):
            assert len(images) <= 32
            return images.std(axis=(1, 2))[:, None]

    Image.fromarray(np.tile(np.array([0, 255], np.uint8), (64, 32))).save(image_directory / "stripes.png")
    whole, *blocks = (
        Index.build(image_directory, method="whole + grid(4) | contrast | ssd").features().values[0, :, 0]
    )
    assert whole < 10 and min(blocks) > 120


def test_fit_receives_letterboxed_images(image_directory):
    class Margin(Descriptor):
        input_size, keeps_proportions = 16, True

        def fit(self, sample):
            return {"top": sample[:, 0].mean(axis=(0, 1))}

        def vector(self, pixels):
            return self.state["top"]

    assert Index.build(
        write_patch_images(image_directory, [0]), method="whole | margin"
    ).features().values.tolist() == [[[128] * 3]]


def test_load_is_called_once_per_parameter_set():
    class Net(Descriptor):
        width: int = 1

        def load(self):
            return [self.width]

    assert Net().loaded is Net(1).loaded
    assert (Net().loaded, Net(2).loaded) == ([1], [2])


@pytest.mark.parametrize("needs_fit", [False, True])
def test_evaluate_loads_each_parameter_variant_once(demo_directory, tmp_path, needs_fit):
    loaded_scales = []

    class Net(Descriptor):
        input_size, in_process = 8, True

        scale: int = 1

        def load(self):
            loaded_scales.append(self.scale)
            return self.scale

        def describe(self, images, boxes):
            return self.loaded * images.mean(axis=(1, 2))[:, None]

    class FittedNet(Net):
        def fit(self, sample):
            return {"mean": sample.mean(axis=(0, 1, 2))}

    name = "fitted_net" if needs_fit else "net"
    methods = [f"whole | {name}({scale}) | ssd" for scale in range(1, 7)]
    evaluate(demo_directory, methods, queries=5, path=tmp_path / "index")
    gc.collect()
    # This creates new descriptors, as a worker's next job does.
    evaluate(demo_directory, methods, queries=5, path=tmp_path / "index")
    assert sorted(loaded_scales) == [1, 2, 3, 4, 5, 6]


def test_parameter_sweep_frees_unused_models():
    models = weakref.WeakSet()

    class Net(Descriptor):
        scale: int = 1

        def load(self):
            models.add(model := lambda pixels: self.scale * pixels)  # a reference cycle through `self`
            return model

    for scale in range(12):
        view = Method.parse(f"whole | net({scale})").get_search_views(False)[0]
        assert view.descriptors[0].loaded(1) == scale
        assert view.descriptors[0] == Net(scale)
    assert len(models) == 4


def test_setting_descriptor_attribute_raises_error_that_names_load():
    class Net(Descriptor):
        def __init__(self):
            super().__init__()
            self.model = object()

    with pytest.raises(InputError, match=r"self\.model cannot be set.* load\(\)"):
        Net()


def test_extract_features_serializes_in_process_descriptors():
    barrier = threading.Barrier(2, timeout=0.2)

    class Exclusive(Descriptor):
        in_process = True

        def vector(self, pixels):
            with pytest.raises(threading.BrokenBarrierError):  # Both threads pass only if they overlap.
                barrier.wait()
            return np.ones(1)

    images, boxes = np.zeros((1, 8, 8, 3), np.uint8), np.array([[(0, 0, 1, 1)]])
    with ThreadPoolExecutor(2) as pool:
        features = list(pool.map(Exclusive().extract_features, [images] * 2, [boxes] * 2))
    assert np.array_equal(features, np.ones((2, 1, 1, 1)))
