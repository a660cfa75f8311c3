"""Inference with torch and transformers, on the fastest available device."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Lock
from typing import Any

import numpy as np
import torch
import transformers

from cbirfw.core.arrays import Array, Pixels
from cbirfw.errors import InputError
from cbirfw.networks.checkpoint import Checkpoint

CPU_BATCH_SIZE = 8  # larger batches fall out of the processor's cache
GPU_BATCH_SIZE = 32
# Hierarchical models such as Swin merge patches, MAE shuffles them, and NaFlex takes patches as input.
_NON_GRID_CONFIG_KEYS = ("depths", "mask_ratio", "num_patches")

_device_lock = Lock()  # One batch saturates the device.


class TorchImageEncoder:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._device, self._dtype = select_device()
        with _suppress_transformers_output():
            module, loading_info = transformers.AutoModel.from_pretrained(
                checkpoint.directory,
                dtype=self._dtype,
                use_safetensors=True,
                trust_remote_code=False,
                output_loading_info=True,
            )
        # Missing weights would be random. A classifier's files lack only the pooler, which is not used.
        if missing := [key for key in loading_info["missing_keys"] if not key.startswith("pooler.")]:
            raise InputError(
                f"the weights of {checkpoint.model_name} are incomplete: {min(missing)} is missing"
            )
        self._module = getattr(module, "vision_model", module).to(self._device)

    @property
    def patch_size(self) -> int | None:
        config = self._module.config
        size = getattr(config, "patch_size", None)
        is_grid = isinstance(size, int) and not any(hasattr(config, key) for key in _NON_GRID_CONFIG_KEYS)
        return size if is_grid else None

    def encode_images(self, images: Pixels) -> Array:
        """Return the float32 (n, tokens, dims) outputs for (n, height, width, 3) `images`."""
        has_interpolation_option = (
            "interpolate_pos_encoding" in inspect.signature(self._module.forward).parameters
        )
        options = {"interpolate_pos_encoding": True} if has_interpolation_option else {}
        pixels = torch.from_numpy(self._checkpoint.normalize_pixels(images)).permute(0, 3, 1, 2)
        outputs = []
        with _device_lock, torch.inference_mode():
            for batch in torch.split(pixels, CPU_BATCH_SIZE if self._device == "cpu" else GPU_BATCH_SIZE):
                tokens = self._module(batch.to(self._device, self._dtype), **options).last_hidden_state
                outputs.append(tokens.float().cpu())
        return np.concatenate(outputs)


def select_device() -> tuple[str, torch.dtype]:
    """Return the fastest device and its dtype. Emulated bfloat16 is slower than float32, so it is avoided."""
    if torch.cuda.is_available():
        device, has_bfloat16 = "cuda", torch.cuda.is_bf16_supported(including_emulation=False)
    elif torch.backends.mps.is_available():
        device, has_bfloat16 = "mps", False
    else:
        device, has_bfloat16 = "cpu", torch.cpu._is_avx512_bf16_supported()
    return device, torch.bfloat16 if has_bfloat16 else torch.float32


@contextmanager
def _suppress_transformers_output() -> Iterator[None]:
    logs: Any = transformers.logging
    verbosity, had_progress_bars = logs.get_verbosity(), logs.is_progress_bar_enabled()
    logs.set_verbosity_error()
    logs.disable_progress_bar()
    try:
        yield
    finally:
        logs.set_verbosity(verbosity)
        if had_progress_bars:
            logs.enable_progress_bar()
