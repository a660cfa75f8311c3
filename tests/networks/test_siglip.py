"""tokenizer.json, which SigLIP 2 uses, under the installed version of the tokenizers library."""

from types import SimpleNamespace

import pytest

from cbirfw.networks.checkpoint import Checkpoint
from cbirfw.networks.siglip import TextTokenizer
from tests.models import TEXT_TOKENS, save_tokenizer

# This needs no torch. The marker also runs it beside transformers, which installs tokenizers 0.x.
pytestmark = pytest.mark.torch


@pytest.mark.parametrize(
    ("text", "expected_ids", "is_truncated"),
    [
        ("A red Bus", [2, 3, 7], False),
        ("a zebra", [2, 1], False),
        ("", [], False),
        ("bus " * (TEXT_TOKENS - 1), [7] * (TEXT_TOKENS - 1), False),
        ("bus " * TEXT_TOKENS, [7] * (TEXT_TOKENS - 1), True),
    ],
)
def test_tokenizer_pads_and_truncates_to_model_length(tmp_path, text, expected_ids, is_truncated):
    save_tokenizer(tmp_path)
    config = SimpleNamespace(max_position_embeddings=TEXT_TOKENS)
    tokenizer = TextTokenizer(Checkpoint("model", tmp_path, "", ""), config)
    assert tokenizer(text) == (expected_ids + [0] * (TEXT_TOKENS - len(expected_ids)), is_truncated)
