"""ONNX Runtime in 8 bits, against transformers in float32."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from cbirfw.core.arrays import make_probe_image
from cbirfw.descriptors import Siglip, Vit
from cbirfw.errors import InputError
from cbirfw.networks import load_model, onnx_backend
from cbirfw.networks import model as model_module
from cbirfw.networks.siglip import TextTokenizer
from cbirfw.transforms.scaling import l2_normalize
from tests.models import TEXT_TOKENS, TINY_VISION, save_model

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
pytestmark = [pytest.mark.torch, pytest.mark.usefixtures("clear_model_cache")]


def make_images(height, width, count=2):
    return np.array([make_probe_image(number, 256)[:height, :width] for number in range(count)])


def compute_cosines(actual, expected):
    return (l2_normalize(actual) * l2_normalize(np.asarray(expected))).sum(axis=-1)


def encode_tokens(model, pixels):
    prefix_tokens, patches = load_model(model).encode_images(pixels)
    return np.concatenate([prefix_tokens, patches.reshape(len(pixels), -1, patches.shape[-1])], axis=1)


def load_reference_model(model):
    model_directory = load_model(model).checkpoint.directory
    return transformers.AutoModel.from_pretrained(model_directory, dtype=torch.float32).requires_grad_(False)


def run_reference_model(model, pixels):
    module = load_reference_model(model)
    options = {} if "dinov2" in load_model(model).model_type else {"interpolate_pos_encoding": True}
    batch = torch.tensor(load_model(model).checkpoint.normalize_pixels(pixels)).permute(0, 3, 1, 2)
    return getattr(module, "vision_model", module)(batch, **options)


@pytest.mark.parametrize("size", [(64, 64), (24, 40), (96, 80), (68, 68)], ids=str)
@pytest.mark.parametrize("kind", ["dinov2", "dinov2_with_registers", "vit", "siglip"])
def test_onnx_tokens_match_transformers_at_any_size(tmp_path, kind, size):
    model = save_model(tmp_path, kind)
    expected = run_reference_model(model, make_images(*size)).last_hidden_state
    assert load_model(model).vision_config
    assert compute_cosines(encode_tokens(model, make_images(*size)), expected).min() > 0.995


def test_pretrained_dinov2_matches_transformers():
    model, pixels = Vit().model, make_images(168, 168)
    similarities = compute_cosines(
        encode_tokens(model, pixels), run_reference_model(model, pixels).last_hidden_state
    )
    assert similarities.mean() > 0.985 and similarities[:, 0].min() > 0.98


def test_pretrained_siglip_matches_transformers():
    siglip, pixels, text = Siglip().network, make_images(224, 224), "two red buses, in the snow!"
    pooled = siglip.pool_regions(siglip.encode_images(pixels).patch_tokens, np.ones((2, 1, 14, 14)))[:, 0]
    assert compute_cosines(pooled, run_reference_model(Siglip().model, pixels).pooler_output).min() > 0.99
    tokenizer = transformers.AutoTokenizer.from_pretrained(siglip.checkpoint.directory)
    ids = tokenizer(text, padding="max_length", return_tensors="pt").input_ids
    assert (
        compute_cosines(
            siglip.encode_text(text), load_reference_model(Siglip().model).text_model(ids).pooler_output[0]
        )
        > 0.995
    )


def test_masked_pooling_equals_pooling_of_selected_patches(tmp_path):
    model = save_model(tmp_path, "siglip")
    patches, head = (
        load_model(model).encode_images(make_images(32, 32)).patch_tokens,
        load_reference_model(model).vision_model.head,
    )
    masks = np.zeros((2, 2, 4, 4))
    masks[:, 0, 1:3, :3] = 0.3
    masks[:, 1, 0, :2] = 1, 0.5  # The same as the first patch twice and the second once.
    selected = patches[:, 1:3, :3].reshape(2, 6, -1), patches[:, 0, [0, 0, 1]]
    expected = np.stack([head(torch.tensor(tokens)) for tokens in selected], axis=1)
    np.testing.assert_allclose(load_model(model).pool_regions(patches, masks), expected, atol=1e-4)


def test_long_text_is_truncated_with_warning(tmp_path):
    model = save_model(tmp_path, "siglip")
    siglip, longest_text = Siglip(model), "Bus " * (TEXT_TOKENS - 1)
    expected = (
        load_reference_model(model).text_model(torch.tensor([[7] * (TEXT_TOKENS - 1) + [0]])).pooler_output[0]
    )
    assert compute_cosines(siglip.embed_text(longest_text), expected) > 0.995
    assert siglip.get_text_warning(longest_text) is None
    assert np.array_equal(siglip.embed_text(longest_text + "red"), siglip.embed_text(longest_text))
    assert siglip.get_text_warning(longest_text + "red").endswith(
        f"reads only its first {TEXT_TOKENS} tokens"
    )
    assert np.isfinite([siglip.embed_text(text) for text in ("", "\udcff", "\0")]).all()


def test_tokens_are_independent_of_batch_and_thread(tmp_path):
    model, pixels = save_model(tmp_path), make_images(32, 32, count=9)
    with ThreadPoolExecutor(4) as threads:
        expected = list(threads.map(lambda image: encode_tokens(model, image[None])[0], pixels))
    assert np.array_equal(encode_tokens(model, pixels[:7]), expected[:7])


def test_gpu_is_used_for_batches_and_not_probed_for_queries(tmp_path, monkeypatch):
    model, gpu_checks = save_model(tmp_path), []
    monkeypatch.setattr(model_module, "has_gpu", lambda: not gpu_checks.append(True))
    monkeypatch.setattr("cbirfw.networks.torch_backend.select_device", lambda: ("cpu", torch.float32))
    pixels = make_images(32, 32, count=model_module.MIN_GPU_BATCH_SIZE)
    query = encode_tokens(model, pixels[:1])
    assert not gpu_checks
    batch = encode_tokens(model, pixels)
    np.testing.assert_allclose(batch, run_reference_model(model, pixels).last_hidden_state, atol=1e-4)
    assert compute_cosines(query, batch[:1]).min() > 0.995


@pytest.mark.parametrize(
    ("kind", "settings"),
    [("clip", {}), ("dinov2", TINY_VISION | {"use_swiglu_ffn": True})],
    ids=["clip", "swiglu"],
)
def test_torch_backend_runs_other_architectures_without_output(tmp_path, capfd, kind, settings):
    model, pixels = save_model(tmp_path, kind, **settings), make_images(32, 32)
    capfd.readouterr()
    actual = encode_tokens(model, pixels)
    assert capfd.readouterr() == ("", "")
    assert not load_model(model).vision_config and Vit(model, patches=4).input_size == 32
    assert compute_cosines(actual, run_reference_model(model, pixels).last_hidden_state).min() > 0.995


def test_transformers_5_directory_loads(tmp_path):
    """It has bfloat16 shards, and its image settings in processor_config.json."""
    model = save_model(tmp_path / "first", dtype="bfloat16")
    load_reference_model(model).bfloat16().save_pretrained(
        model_directory := tmp_path / "second", max_shard_size="50KB"
    )
    settings = {"image_mean": [0.1, 0.2, 0.3], "image_std": [0.5, 0.25, 0.125]}
    (model_directory / "processor_config.json").write_text(json.dumps({"image_processor": settings}))
    pixels = make_images(32, 32)
    assert len(list(model_directory.glob("*.safetensors"))) > 1
    expected = (pixels / 255 - settings["image_mean"]) / settings["image_std"]
    np.testing.assert_allclose(
        load_model(str(model_directory)).checkpoint.normalize_pixels(pixels), expected, atol=1e-5
    )
    assert (
        compute_cosines(
            encode_tokens(str(model_directory), pixels), run_reference_model(str(model_directory), pixels)[0]
        ).min()
        > 0.995
    )


@pytest.mark.parametrize("suffix", [".onnx", ".data"])
@pytest.mark.parametrize("corrupt", [Path.unlink, lambda file: file.write_bytes(file.read_bytes()[:500])])
def test_graph_is_exported_once_and_again_if_corrupt(
    tmp_path, isolated_home, clear_model_cache, suffix, corrupt
):
    model, stages = save_model(tmp_path / "model"), []
    for _ in range(2):
        clear_model_cache()
        Vit(model).prepare(lambda *step: stages.append(step))
    assert stages == [(f"Preparing {model}", done, 1) for done in (0, 1)]
    graph = onnx_backend.get_graph_path(load_model(model).checkpoint, load_model(model).vision_config)
    export_time = graph.stat().st_mtime_ns
    before = encode_tokens(model, make_images(32, 32))
    assert graph.stat().st_mtime_ns == export_time
    clear_model_cache()
    corrupt(graph.with_suffix(suffix))
    assert np.array_equal(encode_tokens(model, make_images(32, 32)), before)


def test_unwritable_data_directory_is_named_in_error(tmp_path, isolated_home):
    isolated_home.touch()
    with pytest.raises(InputError, match=f"cannot write to {isolated_home}.*set CBIRFW_HOME"):
        Vit(save_model(tmp_path / "model")).prepare(None)


@pytest.mark.parametrize("antialias", [False, True])
@pytest.mark.parametrize("output_size", [1, 5, 14, 33])
def test_bicubic_matrix_matches_torch_interpolate(output_size, antialias):
    grid, matrix = (
        np.random.default_rng(0).normal(size=(14, 14)),
        onnx_backend._make_bicubic_matrix(14, output_size, antialias),
    )
    options = {"size": (output_size, output_size), "mode": "bicubic", "antialias": antialias}
    expected = torch.nn.functional.interpolate(torch.tensor(grid)[None, None], **options)[0, 0]
    np.testing.assert_allclose(matrix @ grid @ matrix.T, expected, atol=1e-5)


def test_quantized_weights_cannot_overflow_int16(tmp_path):
    """A processor with AVX2 but no VNNI would saturate, which one with VNNI cannot show."""
    import onnx

    (model := load_model(save_model(tmp_path))).export_graphs()
    graph = onnx.load(onnx_backend.get_graph_path(model.checkpoint, model.vision_config)).graph
    matrices = [onnx.numpy_helper.to_array(t) for t in graph.initializer if t.data_type == t.INT8]
    assert 2 * 255 * max(np.abs(matrix.astype(int)).max() for matrix in matrices) < 2**15


def test_tokenizer_matches_transformers_in_both_file_formats(tmp_path):
    siglip = Siglip().network
    reference_tokenizer = transformers.AutoTokenizer.from_pretrained(siglip.checkpoint.directory)
    reference_tokenizer.save_pretrained(tmp_path)
    for checkpoint in (siglip.checkpoint, replace(siglip.checkpoint, directory=tmp_path)):
        tokenizer = TextTokenizer(checkpoint, siglip.text_config)
        for text in ("A red bus.", " black/white\tcats ", "Müller's café, 東京", "2 <3", "bus " * 99):
            assert (
                tokenizer(text).ids
                == reference_tokenizer(text, padding="max_length", truncation=True).input_ids
            )
