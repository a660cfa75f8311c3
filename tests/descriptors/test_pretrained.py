"""The pretrained descriptors with their real models, on synthetic images. The first run downloads them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from cbirfw import Index
from cbirfw.core.arrays import are_arrays_close, make_probe_image
from cbirfw.core.boxes import FULL_BOX
from cbirfw.descriptors import Siglip, Vit
from cbirfw.errors import InputError
from cbirfw.networks import checkpoint
from cbirfw.networks import model as model_module
from cbirfw.transforms.scaling import l2_normalize
from tests.models import LOWER_RIGHT, TINY, UPPER_LEFT, draw_shapes, save_model

CELL_SIDE = 1 / 7  # The cell side of the grid that `outline` uses.


def extract_probe_features(descriptor, indices=range(2), boxes=(FULL_BOX, UPPER_LEFT)):
    images = np.array([make_probe_image(index, descriptor.input_size) for index in indices])
    return descriptor.extract_features(images, np.array([boxes] * len(indices)))


@pytest.mark.parametrize("vit", [Vit(), Vit(model="google/vit-base-patch16-224")], ids=str)
def test_vit_box_matches_same_object_at_other_position(vit):
    disc, square = ("ellipse", "red"), ("rectangle", "blue")
    images = np.array(
        [
            draw_shapes(vit.input_size, (*disc, UPPER_LEFT), (*square, LOWER_RIGHT)),
            draw_shapes(vit.input_size, (*square, UPPER_LEFT), (*disc, LOWER_RIGHT)),
        ]
    )
    first, second = l2_normalize(vit.describe(images, np.array([[UPPER_LEFT, LOWER_RIGHT]] * 2)))
    assert (first @ second.T).argmax(axis=1).tolist() == [1, 0]


def test_siglip_text_matches_its_image_and_box():
    siglip = Siglip()
    texts = np.array([siglip.embed_text(text) for text in ("A red circle", "a blue square")])
    disc, square = ("ellipse", "red"), ("rectangle", "blue")
    separate = np.array([draw_shapes(siglip.input_size, (*shape, FULL_BOX)) for shape in (disc, square)])
    combined = draw_shapes(siglip.input_size, (*disc, UPPER_LEFT), (*square, LOWER_RIGHT))
    images = siglip.describe(separate, np.array([[FULL_BOX]] * 2))[:, 0]
    boxes = siglip.describe(combined[None], np.array([[UPPER_LEFT, LOWER_RIGHT]]))[0]
    assert (texts @ images.T).argmax(axis=1).tolist() == [0, 1]
    assert (texts @ boxes.T).argmax(axis=1).tolist() == [0, 1]


@pytest.mark.parametrize("image_count", [1, 2])
def test_pretrained_presets_search_one_or_two_images(tmp_path, image_count):
    shapes = {"disc.png": ("ellipse", "red"), "square.png": ("rectangle", "blue")}
    (image_directory := tmp_path / "images").mkdir()
    for name, shape in list(shapes.items())[:image_count]:
        Image.fromarray(draw_shapes(200, (*shape, LOWER_RIGHT))).save(image_directory / name)
    query = draw_shapes(200, (*shapes["disc.png"], UPPER_LEFT))
    deep = Index.build(image_directory, path=tmp_path / "deep", method="deep")
    text = Index.build(image_directory, path=tmp_path / "text", method="text")
    smart = Index.build(image_directory, path=tmp_path / "smart", method="smart")
    whole_image_searches = [deep.search(query), smart.search(query), text.search(text="a red circle")]
    outlined_searches = [index.search(query, box=UPPER_LEFT) for index in (deep, smart)]
    outlined_searches.append(smart.search(text="a red circle"))
    top_hits = [search.top(1)[0] for search in whole_image_searches + outlined_searches]
    assert {str(hit.path) for hit in top_hits} == {"disc.png"}
    np.testing.assert_allclose(
        [hit.box for hit in top_hits], [FULL_BOX] * 3 + [LOWER_RIGHT] * 3, atol=CELL_SIDE
    )


@pytest.mark.parametrize("descriptor", [Vit(), Siglip()], ids=str)
def test_pretrained_features_are_independent_of_batch_and_other_boxes(descriptor):
    batched = extract_probe_features(descriptor, range(5))[-1, -1]
    separate = extract_probe_features(descriptor, range(4, 5), [UPPER_LEFT])[0, 0]
    assert are_arrays_close(batched, separate, 0.01)


@pytest.mark.torch
@pytest.mark.parametrize("descriptor", [Vit(), Siglip()], ids=str)
def test_torch_features_match_onnx_within_tolerance(descriptor, monkeypatch):
    pytest.importorskip("torch")
    onnx_features = extract_probe_features(descriptor)
    monkeypatch.setattr(model_module, "MIN_GPU_BATCH_SIZE", 1)
    monkeypatch.setattr(model_module, "has_gpu", lambda: True)
    torch_features = extract_probe_features(descriptor)
    assert are_arrays_close(onnx_features, torch_features, 0.15) and not np.array_equal(
        onnx_features, torch_features
    )
    assert not are_arrays_close(onnx_features, onnx_features[::-1], descriptor.tolerance)


@pytest.mark.torch
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("resnet", {"hidden_sizes": [8], "depths": [1]}),
        ("swin", {"embed_dim": 8, "depths": [1], "num_heads": [1]}),
        ("vit_mae", TINY),
    ],
)
def test_pretrained_descriptors_reject_other_architectures(tmp_path, kind, settings):
    model = save_model(tmp_path, kind, **settings)
    with pytest.raises(InputError, match=f"is a {kind} model, but vit needs a vision transformer"):
        extract_probe_features(Vit(model=model))
    with pytest.raises(InputError, match="needs a SigLIP"):
        extract_probe_features(Siglip(model=model))


@pytest.mark.torch
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("pickled", "safetensors weights"),
        ("truncated", "cannot load"),
        ("incomplete", "is missing"),
        ("remote code", "cannot load"),
        ("gone", "neither a directory nor"),
    ],
)
def test_vit_rejects_invalid_model_directory(tmp_path, fault, message):
    model_directory = Path(save_model(tmp_path / "model"))
    weights, config = model_directory / "model.safetensors", model_directory / checkpoint.CONFIG_FILE
    settings = json.loads(config.read_text())
    match fault:
        case "pickled":
            weights.rename(model_directory / "pytorch_model.bin")
        case "truncated":
            weights.write_bytes(weights.read_bytes()[:100])
        case "incomplete":
            config.write_text(json.dumps(settings | {"num_hidden_layers": 3}))
        case "remote code":
            config.write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}))
        case "gone":
            shutil.rmtree(model_directory)
    with pytest.raises(InputError, match=message):
        extract_probe_features(Vit(model=str(model_directory)))
