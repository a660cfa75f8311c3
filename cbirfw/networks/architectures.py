"""The architectures that run on ONNX Runtime: pre-norm transformer encoders.

They differ in a few hyperparameters and in their tensor names.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

GELU_APPROXIMATIONS = {"gelu": "none", "gelu_pytorch_tanh": "tanh"}
"""Maps `hidden_act` to the `approximate` attribute of ONNX's Gelu."""


class LayerNames(NamedTuple):
    attention_norm: str
    query: str
    key: str
    value: str
    attention_out: str
    mlp_norm: str
    mlp_in: str
    mlp_out: str


@dataclass(frozen=True)
class EncoderConfig:
    """An encoder's tensor names, relative to `prefix`, and hyperparameters, with transformers' defaults."""

    name: str
    prefix: str
    layer_prefix: str
    layer_names: LayerNames
    final_norm: str
    embedding: str
    position_embedding: str
    antialias: bool = False
    """Whether position embeddings are interpolated with antialiasing."""
    layer_scales: tuple[str | None, str | None] = (None, None)
    """The names of the LayerScale factors on the outputs of attention and of the MLP."""
    prefix_tokens: tuple[str, ...] = ()
    """The tokens before the patches. Only the first, the class token, has a position embedding."""

    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    hidden_act: str = "gelu"
    layer_norm_eps: float = 1e-6
    image_size: int = 224
    patch_size: int = 16
    max_position_embeddings: int = 64


_CONFIG_KEYS = (
    *("num_hidden_layers", "num_attention_heads", "hidden_act", "layer_norm_eps"),
    *("image_size", "patch_size", "max_position_embeddings"),
)
_QUERY, _KEY, _VALUE = (f"attention.attention.{name}" for name in ("query", "key", "value"))
_ATTENTION = (_QUERY, _KEY, _VALUE, "attention.output.dense")
_VIT = EncoderConfig(
    name="vision",
    prefix="",
    layer_prefix="encoder.layer",
    layer_names=LayerNames(
        "layernorm_before", *_ATTENTION, "layernorm_after", "intermediate.dense", "output.dense"
    ),
    final_norm="layernorm",
    embedding="embeddings.patch_embeddings.projection",
    position_embedding="embeddings.position_embeddings",
    prefix_tokens=("embeddings.cls_token",),
    layer_norm_eps=1e-12,
)
_DINOV2 = replace(
    _VIT,
    layer_names=LayerNames("norm1", *_ATTENTION, "norm2", "mlp.fc1", "mlp.fc2"),
    layer_scales=("layer_scale1.lambda1", "layer_scale2.lambda1"),
    layer_norm_eps=1e-6,
    patch_size=14,
)
_DINOV2_WITH_REGISTERS = replace(
    _DINOV2,
    prefix_tokens=(*_DINOV2.prefix_tokens, "embeddings.register_tokens"),
    antialias=True,
    patch_size=16,
)
_SIGLIP = EncoderConfig(
    name="vision",
    prefix="vision_model.",
    layer_prefix="encoder.layers",
    layer_names=LayerNames(
        "layer_norm1",
        *("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "self_attn.out_proj"),
        *("layer_norm2", "mlp.fc1", "mlp.fc2"),
    ),
    final_norm="post_layernorm",
    embedding="embeddings.patch_embedding",
    position_embedding="embeddings.position_embedding.weight",
    hidden_act="gelu_pytorch_tanh",
)
_SIGLIP_TEXT = replace(
    _SIGLIP,
    name="text",
    prefix="text_model.",
    final_norm="final_layer_norm",
    embedding="embeddings.token_embedding.weight",
)
_VISION_DEFAULTS = {
    "vit": _VIT,
    "dinov2": _DINOV2,
    "dinov2_with_registers": _DINOV2_WITH_REGISTERS,
    "siglip": _SIGLIP,
}


def get_vision_config(config: dict[str, Any]) -> EncoderConfig | None:
    """Return the image encoder that config.json describes; None if it needs the torch backend."""
    return _apply_config(_VISION_DEFAULTS.get(config["model_type"]), config.get("vision_config", config))


def get_text_config(config: dict[str, Any]) -> EncoderConfig | None:
    """Return the text encoder that config.json describes; None unless it is a supported SigLIP."""
    defaults = _SIGLIP_TEXT if config["model_type"] == "siglip" else None
    return defaults and _apply_config(defaults, config.get("text_config", {}))


def _apply_config(encoder: EncoderConfig | None, settings: dict[str, Any]) -> EncoderConfig | None:
    if not encoder or settings.get("use_swiglu_ffn") or not settings.get("qkv_bias", True):
        return None
    encoder = replace(encoder, **{name: settings[name] for name in _CONFIG_KEYS if name in settings})
    is_square = isinstance(encoder.patch_size, int) and isinstance(encoder.image_size, int)
    return encoder if is_square and encoder.hidden_act in GELU_APPROXIMATIONS else None
