"""CPU inference: NumPy computes the input embeddings, and ONNX Runtime runs the transformer layers.

Each encoder's graph is exported once, and cached in the data directory.
"""

import os
from collections.abc import Sequence
from functools import lru_cache, partial
from math import isqrt
from pathlib import Path

import numpy as np
from filelock import FileLock

from cbirfw.core.arrays import Array, Pixels
from cbirfw.core.output import write_atomically
from cbirfw.errors import InputError
from cbirfw.networks.architectures import EncoderConfig
from cbirfw.networks.checkpoint import Checkpoint, TensorReader, get_model_cache_path, wrap_load_errors
from cbirfw.parallel.runtime import limit_blas_threads
from cbirfw.parallel.workers import get_thread_pool

_GRAPH_VERSION = 1  # Increment it when the same weights would export to a different graph.


def get_graph_path(checkpoint: Checkpoint, config: EncoderConfig) -> Path:
    """Return the graph's path, which exists only after a complete export. Its weights are in `.data`."""
    return get_model_cache_path("graphs", f"{checkpoint.fingerprint}-{config.name}-{_GRAPH_VERSION}.onnx")


def export_graph(checkpoint: Checkpoint, config: EncoderConfig) -> None:
    """Export the encoder's graph, unless another process already has."""
    from cbirfw.networks.onnx_export import EncoderBuilder

    graph_path = get_graph_path(checkpoint, config)
    data_path = graph_path.with_suffix(".data")
    try:
        with FileLock(graph_path.with_suffix(".lock")):
            if graph_path.exists():
                return
            data_path.unlink(missing_ok=True)  # A running process may have the old file mapped.
            with data_path.open("wb") as data_file, wrap_load_errors(checkpoint.model_name):
                model = EncoderBuilder(config, TensorReader(checkpoint, config.prefix), data_file).build()
                data_file.flush()
                os.fsync(data_file.fileno())
            write_atomically(graph_path, model)
    except OSError as error:
        raise InputError(f"cannot write to {graph_path.parent}: {error.strerror}; set CBIRFW_HOME") from None


class OnnxSession:
    """A thread-safe inference session. Each call runs only on the calling thread."""

    def __init__(self, checkpoint: Checkpoint, config: EncoderConfig) -> None:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.log_severity_level = 4  # Errors are raised; they need not be printed too.
        graph_path = get_graph_path(checkpoint, config)
        create_session = partial(onnxruntime.InferenceSession, graph_path, options, ["CPUExecutionProvider"])
        if not graph_path.exists():
            export_graph(checkpoint, config)
        try:
            self._session = create_session()
        except Exception:  # The cached graph is corrupt.
            graph_path.unlink(missing_ok=True)
            export_graph(checkpoint, config)
            self._session = create_session()
        self._input_name = self._session.get_inputs()[0].name

    def __call__(self, tokens: Array) -> Array:
        """Encode one (tokens, dims) sequence. A batch would share one activation quantization scale."""
        return np.asarray(self._session.run(None, {self._input_name: tokens[None]})[0][0])


class OnnxImageEncoder:
    def __init__(self, checkpoint: Checkpoint, config: EncoderConfig) -> None:
        self._checkpoint, self._config = checkpoint, config
        weights = TensorReader(checkpoint, config.prefix)
        kernel, self._bias = weights[f"{config.embedding}.weight"], weights[f"{config.embedding}.bias"]
        dims = len(kernel)
        self._projection = kernel.transpose(2, 3, 1, 0).reshape(-1, dims)
        positions = weights[config.position_embedding].reshape(-1, dims)
        class_position, self._position_embeddings = np.split(positions, [1 if config.prefix_tokens else 0])
        self._prefix_tokens = np.concatenate(
            [class_position[:0], *(weights[name][0] for name in config.prefix_tokens)]
        )
        self._prefix_tokens[:1] += class_position
        self._get_offsets = lru_cache(maxsize=16)(self._compute_offsets)
        self._encode = OnnxSession(checkpoint, config)

    def encode_images(self, images: Pixels) -> Array:
        """Return the (n, tokens, dims) outputs for (n, height, width, 3) `images`, one thread each."""
        with limit_blas_threads():
            return np.stack(list(get_thread_pool().map(self._encode_image, images)))

    def _encode_image(self, image: Pixels) -> Array:
        side = self._config.patch_size
        rows, columns = image.shape[0] // side, image.shape[1] // side
        # Some models' image size is not a multiple of the patch size.
        cropped = image[: rows * side, : columns * side]
        patches = self._checkpoint.normalize_pixels(cropped).reshape(rows, side, columns, -1).swapaxes(1, 2)
        embedded = patches.reshape(rows * columns, -1) @ self._projection + self._get_offsets(rows, columns)
        return self._encode(np.concatenate([self._prefix_tokens, embedded]))

    def _compute_offsets(self, rows: int, columns: int) -> Array:
        """Return (rows * columns, dims): the interpolated position embeddings plus the projection bias."""
        side = isqrt(len(self._position_embeddings))
        row_weights, column_weights = (
            _make_bicubic_matrix(side, count, self._config.antialias) for count in (rows, columns)
        )
        grid = column_weights @ (row_weights @ self._position_embeddings.reshape(side, -1)).reshape(
            rows, side, -1
        )
        return np.asarray(grid.reshape(rows * columns, -1) + self._bias)


class OnnxTextEncoder:
    def __init__(self, checkpoint: Checkpoint, config: EncoderConfig) -> None:
        self._config, self._weights = config, TensorReader(checkpoint, config.prefix)
        self._position_embeddings = self._weights[config.position_embedding]
        self._head = self._weights.read_linear("head")
        self._encode = OnnxSession(checkpoint, config)

    def encode_tokens(self, ids: Sequence[int]) -> Array:
        """Return the (dims,) embedding of padded token `ids`: the linear head on the last token."""
        last_token = self._encode(
            self._weights.read_rows(self._config.embedding, ids) + self._position_embeddings
        )[-1]
        return np.asarray(last_token @ self._head[0] + self._head[1])


def _make_bicubic_matrix(input_size: int, output_size: int, antialias: bool) -> Array:
    """Return the (output_size, input_size) matrix of torch's bicubic `interpolate` (Keys 1981)."""
    scale = input_size / output_size
    # Without antialiasing, the edges are replicated.
    sources = np.arange(input_size) if antialias else np.arange(-2, input_size + 2)
    distances = np.abs((np.arange(output_size)[:, None] + 0.5) * scale - 0.5 - sources)
    x, a = (distances / max(scale, 1), -0.5) if antialias else (distances, -0.75)
    taps = np.select([x < 1, x < 2], [((a + 2) * x - a - 3) * x**2 + 1, a * (((x - 5) * x + 8) * x - 4)])
    matrix = taps @ np.eye(input_size)[sources.clip(0, input_size - 1)]
    return np.asarray(matrix / matrix.sum(axis=1, keepdims=True), np.float32)
