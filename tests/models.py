"""Tiny models with random weights in transformers' format, and synthetic images for them."""

import json

import numpy as np
import pytest
from PIL import Image, ImageDraw

TINY = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
TINY_VISION = TINY | {"image_size": 64, "patch_size": 8}
WORDS = ["</s>", "<unk>", "a", "red", "blue", "circle", "square", "bus"]
TEXT_TOKENS = 16
UPPER_LEFT, LOWER_RIGHT = (0.0, 0.0, 0.5, 0.5), (0.5, 0.5, 1.0, 1.0)


def save_model(directory, kind="dinov2", dtype="float32", seed=0, **settings):
    """Save a model and return its directory. By default it has 8-pixel patches and 32 dimensions."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    text_config = TINY | {"vocab_size": len(WORDS), "max_position_embeddings": TEXT_TOKENS}
    defaults = (
        {"vision_config": TINY_VISION, "text_config": text_config}
        if kind in ("siglip", "clip")
        else TINY_VISION
    )
    torch.manual_seed(seed)
    model = transformers.AutoModel.from_config(
        transformers.AutoConfig.for_model(kind, **settings or defaults)
    )
    for parameter in model.parameters():  # The initial biases of 0 and gains of 1 would hide errors.
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.to(getattr(torch, dtype)).save_pretrained(directory)
    (directory / "preprocessor_config.json").write_text("{}")
    if kind == "siglip":
        save_tokenizer(directory)
    return str(directory)


def save_tokenizer(directory):
    """Write a tokenizer.json for WORDS that pads to 64 tokens, as SigLIP 2's does, and truncates to 8.

    It is written as JSON because tokenizers 0.x and 1 build tokenizers through different APIs.
    """
    sequence, end = {"Sequence": {"id": "A", "type_id": 0}}, {"SpecialToken": {"id": "</s>", "type_id": 0}}
    definition = {
        "version": "1.0",
        "truncation": {"direction": "Right", "max_length": 8, "strategy": "LongestFirst", "stride": 0},
        "padding": {
            "strategy": {"Fixed": 64},
            "direction": "Right",
            "pad_id": 0,
            "pad_type_id": 0,
            "pad_token": "</s>",
        },
        "added_tokens": [],
        "pre_tokenizer": {"type": "Whitespace"},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [sequence, end],
            "pair": [sequence, end, {"Sequence": {"id": "B", "type_id": 0}}, end],
            "special_tokens": {"</s>": {"id": "</s>", "ids": [0], "tokens": ["</s>"]}},
        },
        "model": {
            "type": "WordLevel",
            "vocab": {word: token_id for token_id, word in enumerate(WORDS)},
            "unk_token": "<unk>",
        },
    }
    (directory / "tokenizer.json").write_text(json.dumps(definition))
    (directory / "tokenizer_config.json").write_text(json.dumps({"pad_token": "</s>"}))


def draw_shapes(side, *shapes):
    """Return a (side, side, 3) image of `shapes`, each (ImageDraw method, colour, box), on white."""
    image = Image.new("RGB", (side, side), "white")
    for shape, colour, box in shapes:
        corners = np.array(box) * side + np.array([1, 1, -1, -1]) * side / 12
        getattr(ImageDraw.Draw(image), shape)(corners.tolist(), fill=colour)
    return np.asarray(image)
