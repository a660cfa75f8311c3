"""A model directory in the format of transformers' `save_pretrained`: its files, hash and tensors."""

import fnmatch
import json
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from cbirfw.core.arrays import Array, Pixels
from cbirfw.core.output import write_atomically
from cbirfw.core.paths import get_data_directory
from cbirfw.errors import CbirError, InputError

CONFIG_FILE, WEIGHTS_PATTERN = "config.json", "model*.safetensors"
TOKENIZER_FILE, TOKENIZER_CONFIG_FILE = "tokenizer.json", "tokenizer_config.json"
SENTENCEPIECE_FILE = "spiece.model"
PREPROCESSOR_CONFIG_FILE = "preprocessor_config.json"
PROCESSOR_CONFIG_FILE = "processor_config.json"  # transformers 5 nests the former under "image_processor"
LinearWeights = tuple[Array, Array]
"""A matrix of shape (inputs, outputs), and a bias of shape (outputs,)."""


@dataclass(frozen=True)
class Checkpoint:
    model_name: str
    """The hub name or directory that the user gave."""
    directory: Path
    fingerprint: str
    identity: str
    """The value stored in an index: the pinned commit if the weights match it, else `fingerprint`."""

    @cached_property
    def config(self) -> dict[str, Any]:
        return self.read_json(CONFIG_FILE)

    def read_json(self, name: str) -> dict[str, Any]:
        return dict(json.loads((self.directory / name).read_bytes()))

    def normalize_pixels(self, pixels: Pixels) -> Array:
        """Return (..., 3) `pixels` as float32, standardised by the model's mean and standard deviation."""
        mean, std = self._pixel_statistics
        return np.asarray((pixels - mean) / std)

    @cached_property
    def _pixel_statistics(self) -> list[Array]:
        with wrap_load_errors(self.model_name):
            settings = self.read_json(_get_processor_config_path(self.directory).name)
            settings = settings.get("image_processor", settings)
            return [255 * np.array(settings.get(key, 0.5), np.float32) for key in ("image_mean", "image_std")]


def find_missing_file(names: Collection[str]) -> str | None:
    """Return the first file that an image model requires and `names` lacks, or None."""
    for alternatives in ([CONFIG_FILE], [PREPROCESSOR_CONFIG_FILE, PROCESSOR_CONFIG_FILE], [WEIGHTS_PATTERN]):
        if not any(fnmatch.filter(names, pattern) for pattern in alternatives):
            return alternatives[0]
    return None


def check_image_model_files(model_name: str, names: Collection[str]) -> None:
    if name := find_missing_file(names):
        raise InputError(f"{model_name} has no {name}: it must be an image model with safetensors weights")


def list_file_names(directory: Path) -> list[str]:
    return [file.name for file in directory.glob("*") if file.is_file()]


def compute_checkpoint_hash(directory: Path) -> str:
    """Return a hash of the weights and configuration files. It is cached on disk until one changes."""
    paths = sorted(
        [directory / CONFIG_FILE, _get_processor_config_path(directory), *directory.glob(WEIGHTS_PATTERN)]
    )
    file_stats = [(path, (stat := path.stat()).st_size, stat.st_mtime_ns, stat.st_ctime_ns) for path in paths]
    cache_path = get_model_cache_path("fingerprints", xxhash.xxh3_128_hexdigest(ascii(file_stats).encode()))
    with suppress(OSError, ValueError):
        return str(json.loads(cache_path.read_bytes()))
    digest = xxhash.xxh3_128()
    for path in paths:
        with path.open("rb") as stream:
            while block := stream.read(2**20):
                digest.update(block)
    write_json_cache(cache_path, digest.hexdigest())
    return digest.hexdigest()


def get_model_cache_path(kind: str, name: str) -> Path:
    """Return the path of the cache entry `name` in the data directory's `models/{kind}`."""
    return get_data_directory() / "models" / kind / name


def write_json_cache(path: Path, value: object) -> None:
    """Write `value` to `path` as JSON. A failed write is ignored, since the value can be recomputed."""
    with suppress(OSError, InputError):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, json.dumps(value).encode())


@contextmanager
def wrap_load_errors(model_name: str) -> Iterator[None]:
    """Convert any library's exception into an InputError that names `model_name`."""
    try:
        yield
    except CbirError:
        raise
    except Exception as error:
        raise InputError(f"cannot load {model_name}: {summarise_error(error)}") from error


def summarise_error(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _get_processor_config_path(directory: Path) -> Path:
    path = directory / PREPROCESSOR_CONFIG_FILE
    return path if path.exists() else directory / PROCESSOR_CONFIG_FILE


class TensorReader:
    """Reads safetensors tensors lazily, as float32, by their names relative to `prefix`."""

    def __init__(self, checkpoint: Checkpoint, prefix: str) -> None:
        import ml_dtypes  # noqa: F401  (registers the bfloat16 dtype with NumPy)
        from safetensors import safe_open

        self._model_name, self._prefix = checkpoint.model_name, prefix
        classifier_prefix = f"{checkpoint.config['model_type']}."  # on the encoder's tensor names
        shards: list[Any] = [
            safe_open(file, "numpy") for file in sorted(checkpoint.directory.glob(WEIGHTS_PATTERN))
        ]
        self._locations = {
            key.removeprefix(classifier_prefix): (shard, key)
            for shard in shards
            for key in shard.offset_keys()
        }

    def __getitem__(self, name: str) -> Array:
        shard, key = self._locate_tensor(name)
        return np.asarray(shard.get_tensor(key), np.float32)

    def read_rows(self, name: str, indices: Sequence[int]) -> Array:
        """Return the rows `indices` of tensor `name`, without reading the others."""
        shard, key = self._locate_tensor(name)
        table = shard.get_slice(key)
        return np.concatenate([table[index : index + 1] for index in indices]).astype(np.float32)

    def read_linear(self, name: str) -> LinearWeights:
        return self[f"{name}.weight"].T, self[f"{name}.bias"]

    def read_layer_norm(self, name: str) -> tuple[Array, Array]:
        """Return the weight and bias of the layer norm `name`."""
        return self[f"{name}.weight"], self[f"{name}.bias"]

    def _locate_tensor(self, name: str) -> tuple[Any, str]:
        if self._prefix + name not in self._locations:
            raise InputError(
                f"the weights of {self._model_name} are incomplete: {self._prefix + name} is missing"
            )
        return self._locations[self._prefix + name]
