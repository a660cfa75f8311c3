"""`PretrainedModel`: one interface over the ONNX Runtime backend and the optional torch backend."""

from collections.abc import Callable
from functools import cache
from importlib import metadata
from threading import Lock
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np

from cbirfw.core.arrays import Array, Pixels
from cbirfw.core.output import ProgressCallback
from cbirfw.errors import InputError
from cbirfw.networks.architectures import EncoderConfig, get_text_config, get_vision_config
from cbirfw.networks.checkpoint import Checkpoint, wrap_load_errors
from cbirfw.networks.hub import resolve_checkpoint
from cbirfw.networks.onnx_backend import OnnxImageEncoder, OnnxTextEncoder, export_graph, get_graph_path
from cbirfw.networks.siglip import AttentionPoolingHead, TextTokenizer
from cbirfw.parallel.runtime import limit_blas_threads
from cbirfw.parallel.workers import get_thread_pool

if TYPE_CHECKING:
    from cbirfw.networks.torch_backend import TorchImageEncoder

MIN_GPU_BATCH_SIZE = 8
"""Smaller batches are queries, which the CPU encodes in less time than importing torch takes."""
_loaded_models: dict[str, PretrainedModel] = {}


def load_torch_encoder(checkpoint: Checkpoint) -> TorchImageEncoder:
    """Import torch, which takes seconds, and load `checkpoint`. Raise InputError if it is not installed."""
    try:
        from cbirfw.networks.torch_backend import TorchImageEncoder
    except ImportError:
        raise InputError(
            f"{checkpoint.model_name} is a {checkpoint.config['model_type']} model, "
            "so it needs the extra 'deep': "
            'in a clone of cbirfw, run pip install ".[deep]"'
        ) from None
    return TorchImageEncoder(checkpoint)


@cache
def has_gpu() -> bool:
    """Return whether torch is installed and has a GPU. This imports torch, unless it is a CPU-only build."""
    try:
        if metadata.version("torch").endswith("+cpu"):
            return False
        from cbirfw.networks.torch_backend import select_device
    except ImportError:
        return False
    return select_device()[0] != "cpu"


class ImageTokens(NamedTuple):
    """A vision transformer's output after its final layer norm, as float32."""

    prefix_tokens: Array
    """(n, count, dims): the class token, followed by any register tokens."""
    patch_tokens: Array
    """(n, rows, columns, dims)."""


class PretrainedModel:
    """A thread-safe model whose components (encoders, tokenizer, pooling head) are loaded lazily."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        with wrap_load_errors(checkpoint.model_name):
            self.model_type = str(checkpoint.config["model_type"])
            self.vision_config = get_vision_config(checkpoint.config)
            self.text_config = get_text_config(checkpoint.config)
        self._components: dict[object, Any] = {}
        self._lock = Lock()

    def export_graphs(self, progress: ProgressCallback | None = None) -> None:
        """Export the ONNX graphs that are not cached yet, so that no search has to."""
        stage, report = f"Preparing {self.checkpoint.model_name}", progress or (lambda *_: None)
        encoders = filter(None, (self.vision_config, self.text_config))
        missing = [encoder for encoder in encoders if not get_graph_path(self.checkpoint, encoder).exists()]
        for position, encoder in enumerate(missing):
            report(stage, position, len(missing))
            export_graph(self.checkpoint, encoder)
            report(stage, position + 1, len(missing))

    @property
    def patch_size(self) -> int | None:
        """The side of a patch in pixels; None unless the model outputs one token for each patch."""
        return (self.vision_config or self._get_component(load_torch_encoder)).patch_size

    def encode_images(self, images: Pixels) -> ImageTokens:
        """Return the tokens of (n, height, width, 3) `images`, whose sides are multiples of `patch_size`."""
        if self.vision_config and not (len(images) >= MIN_GPU_BATCH_SIZE and has_gpu()):
            tokens = self._get_component(OnnxImageEncoder, self.vision_config).encode_images(images)
        else:
            tokens = self._get_component(load_torch_encoder).encode_images(images)
        rows, columns = (side // cast(int, self.patch_size) for side in images.shape[1:3])
        prefix_tokens, patches = np.split(tokens, [-rows * columns], axis=1)
        return ImageTokens(prefix_tokens, patches.reshape(len(images), rows, columns, -1))

    def pool_regions(self, patches: Array, masks: Array) -> Array:
        """Return SigLIP's (n, regions, dims) region embeddings, in the space of `encode_text`.

        `patches` are the patch tokens from `encode_images`. `masks`, of shape (n, regions, rows, columns),
        multiply the attention weights; no mask may be all zero. A mask of ones gives the model's standard
        image embedding.
        """
        head = self._get_component(AttentionPoolingHead, self.get_siglip_configs()[0])

        def pool_image(image_index: int) -> Array:
            return head(
                patches[image_index].reshape(-1, patches.shape[-1]),
                masks[image_index].reshape(masks.shape[1], -1),
            )

        with limit_blas_threads():
            return np.stack(list(get_thread_pool().map(pool_image, range(len(patches)))))

    def encode_text(self, text: str) -> Array:
        """Return SigLIP's (dims,) embedding of `text`, without loading the image encoder."""
        encoder = self.get_siglip_configs()[1]
        return self._get_component(OnnxTextEncoder, encoder).encode_tokens(
            self._get_component(TextTokenizer, encoder)(text).ids
        )

    def get_truncation_warning(self, text: str) -> str | None:
        """Return a warning if `text` exceeds the model's sequence length, else None."""
        ids, is_truncated = self._get_component(TextTokenizer, self.get_siglip_configs()[1])(text)
        return (
            f"the text is cut: {self.checkpoint.model_name} reads only its first {len(ids)} tokens"
            if is_truncated
            else None
        )

    def get_siglip_configs(self) -> tuple[EncoderConfig, EncoderConfig]:
        """Return the image and text encoder configurations. Raise InputError unless this is a SigLIP."""
        if not (self.vision_config and self.text_config):
            raise InputError(
                f"{self.checkpoint.model_name} is a {self.model_type} model, "
                "but this needs a SigLIP of fixed resolution"
            )
        return self.vision_config, self.text_config

    def _get_component[Component](self, factory: Callable[..., Component], *arguments: object) -> Component:
        with self._lock, wrap_load_errors(self.checkpoint.model_name):
            if factory not in self._components:
                self._components[factory] = factory(self.checkpoint, *arguments)
        return cast(Component, self._components[factory])


def load_model(model: str, progress: ProgressCallback | None = None) -> PretrainedModel:
    """Return the process-wide instance of `model`, a directory or a name on the Hugging Face hub.

    `progress` is called during a download, and may raise to cancel it.
    """
    return _loaded_models.get(model) or _loaded_models.setdefault(
        model, PretrainedModel(resolve_checkpoint(model, progress))
    )
