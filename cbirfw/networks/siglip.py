"""SigLIP's tokenizer, and its attention-pooling head (Zhai et al. 2023) extended with region masks."""

import string
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from cbirfw.core.arrays import Array
from cbirfw.errors import InputError
from cbirfw.networks.architectures import EncoderConfig
from cbirfw.networks.checkpoint import (
    SENTENCEPIECE_FILE,
    TOKENIZER_CONFIG_FILE,
    TOKENIZER_FILE,
    Checkpoint,
    TensorReader,
)

_TokenizerBackend = tuple[Callable[[str], list[int]], int]
"""A function from text to token IDs that end with EOS, and the padding token's ID."""
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


class TokenizedText(NamedTuple):
    ids: list[int]
    """Padded to the sequence length, as in training: the encoder pools the last token."""
    is_truncated: bool


class TextTokenizer:
    def __init__(self, checkpoint: Checkpoint, config: EncoderConfig) -> None:
        self._sequence_length = config.max_position_embeddings
        # transformers 5 saves only SENTENCEPIECE_FILE for SigLIP. SigLIP 2 has TOKENIZER_FILE.
        if (checkpoint.directory / SENTENCEPIECE_FILE).exists():
            self._encode, self._pad_id = _load_sentencepiece(checkpoint)
        elif (checkpoint.directory / TOKENIZER_FILE).exists():
            self._encode, self._pad_id = _load_tokenizer_json(checkpoint)
        else:
            raise InputError(
                f"{checkpoint.model_name} cannot read text: "
                f"it has neither {SENTENCEPIECE_FILE} nor {TOKENIZER_FILE}"
            )

    def __call__(self, text: str) -> TokenizedText:
        # SigLIP was trained on lower case. Bytes of a command line that are not UTF-8 become "?".
        *text_ids, eos_id = self._encode(text.lower().encode(errors="replace").decode())
        ids = [*text_ids[: self._sequence_length - 1], eos_id]
        return TokenizedText(
            ids + [self._pad_id] * (self._sequence_length - len(ids)), len(text_ids) >= self._sequence_length
        )


def _load_sentencepiece(checkpoint: Checkpoint) -> _TokenizerBackend:
    from sentencepiece import SentencePieceProcessor

    processor = SentencePieceProcessor(model_proto=(checkpoint.directory / SENTENCEPIECE_FILE).read_bytes())

    def encode(text: str) -> list[int]:
        return [*processor.encode(" ".join(text.translate(_NO_PUNCTUATION).split())), processor.eos_id()]

    return encode, processor.eos_id()


def _load_tokenizer_json(checkpoint: Checkpoint) -> _TokenizerBackend:
    from tokenizers import Tokenizer

    tokenizer: Any = Tokenizer.from_file(str(checkpoint.directory / TOKENIZER_FILE))
    if hasattr(tokenizer, "compile"):  # tokenizers 1
        tokenizer.padding = tokenizer.truncation = None
        tokenizer = tokenizer.compile()
    else:  # tokenizers 0.x, which transformers requires
        tokenizer.no_padding()
        tokenizer.no_truncation()
    pad_token = checkpoint.read_json(TOKENIZER_CONFIG_FILE)["pad_token"]
    pad_id = tokenizer.token_to_id(pad_token if isinstance(pad_token, str) else pad_token["content"])
    return lambda text: tokenizer.encode(text).ids, pad_id


class AttentionPoolingHead:
    """Runs in float32 NumPy with either backend. GELU always uses the tanh approximation."""

    def __init__(self, checkpoint: Checkpoint, config: EncoderConfig) -> None:
        weights, head_count = TensorReader(checkpoint, f"{config.prefix}head."), config.num_attention_heads
        query, key, value = np.split(weights["attention.in_proj_weight"], 3)
        query_bias, _, value_bias = np.split(weights["attention.in_proj_bias"], 3)
        dims = len(query)
        # The query is constant, so it is folded into the key weights. The key bias cancels in the softmax.
        head_queries = (query @ weights["probe"].ravel() + query_bias).reshape(head_count, 1, -1)
        self._logit_weights = (head_queries @ key.reshape(head_count, -1, dims))[:, 0] / (
            dims / head_count
        ) ** 0.5
        self._value_weights = value.reshape(head_count, -1, dims).swapaxes(1, 2)
        self._output_weights, out_bias = weights.read_linear("attention.out_proj")
        self._output_bias = value_bias @ self._output_weights + out_bias
        self._norm, self._epsilon = weights.read_layer_norm("layernorm"), config.layer_norm_eps
        self._mlp = weights.read_linear("mlp.fc1"), weights.read_linear("mlp.fc2")

    def __call__(self, tokens: Array, masks: Array) -> Array:
        """Return (regions, dims) from one image's (tokens, dims) `tokens` and (regions, tokens) `masks`."""
        # In float64, since a mask may select only tokens whose attention weights underflow in float32.
        logits = (self._logit_weights @ tokens.T).astype(np.float64)
        attention = np.exp(logits - logits.max(axis=1, keepdims=True))[:, None] * masks
        attention = (attention / attention.sum(axis=-1, keepdims=True)).astype(np.float32)
        attended = attention @ tokens @ self._value_weights
        pooled = attended.swapaxes(0, 1).reshape(len(masks), -1) @ self._output_weights + self._output_bias
        return np.asarray(pooled + self._apply_mlp(pooled))

    def _apply_mlp(self, pooled: Array) -> Array:
        (gain, shift), ((first, first_bias), (second, second_bias)) = self._norm, self._mlp
        centred = pooled - pooled.mean(axis=1, keepdims=True)
        x = (centred / np.sqrt(centred.var(axis=1, keepdims=True) + self._epsilon) * gain + shift) @ first
        x += first_bias
        hidden = 0.5 * x * (1 + np.tanh((2 / np.pi) ** 0.5 * x * (1 + 0.044715 * x * x)))
        return np.asarray(hidden @ second + second_bias)
