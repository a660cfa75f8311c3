"""Resolution of a model name to a local directory or a snapshot in the Hugging Face cache.

A hub model is pinned to one commit, so that later commits do not invalidate stored features.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from cbirfw.core.output import ProgressCallback
from cbirfw.errors import InputError
from cbirfw.networks.checkpoint import (
    CONFIG_FILE,
    SENTENCEPIECE_FILE,
    TOKENIZER_CONFIG_FILE,
    TOKENIZER_FILE,
    Checkpoint,
    check_image_model_files,
    compute_checkpoint_hash,
    find_missing_file,
    get_model_cache_path,
    list_file_names,
    wrap_load_errors,
    write_json_cache,
)

_HUB_NAME = re.compile(r"((?:\w[\w.-]*/)?\w[\w.-]*)(?:@([0-9a-f]{40}))?", re.ASCII)
_SHARD_INDEX_FILE = "model.safetensors.index.json"


class PinnedRevision(NamedTuple):
    commit: str
    fingerprint: str
    download_bytes: int | None = None
    """The download size, if it is known without a request to the hub."""


BUILT_IN_REVISIONS = {
    "facebook/dinov2-small": PinnedRevision(
        "ed25f3a31f01632728cabb09d1542f84ab7b0056", "eced9f5b10130efd99f7bad406b0644f", 88_250_943
    ),
    "facebook/dinov2-with-registers-small": PinnedRevision(
        "0d9846e56b43a21fa46d7f3f5070f0506a5795a9", "f337718da35686d423ab3b6aca663b4b", 88_257_637
    ),
    "google/siglip-base-patch16-224": PinnedRevision(
        "7fd15f0689c79d79e38b1c2e2e2370a7bf2761ed", "9d33a749b5ef96867fde517a8de916e2", 815_871_927
    ),
    "google/siglip2-base-patch16-224": PinnedRevision(
        "75de2d55ec2d0b4efc50b3e9ad70dba96a7b2fa2", "faddd68520020af2b9c5b571de48fda8", 1_539_453_393
    ),
}


def get_pinned_revision(model: str) -> PinnedRevision | None:
    """Return the revision of `model`; None if it is not built in and has not been used yet."""
    if model in BUILT_IN_REVISIONS:
        return BUILT_IN_REVISIONS[model]
    with suppress(OSError, ValueError, TypeError):
        return PinnedRevision(*json.loads(_get_pin_path(model).read_bytes()))
    return None


def save_pinned_revision(model: str, pin: PinnedRevision) -> None:
    write_json_cache(_get_pin_path(model), pin)


def _get_pin_path(model: str) -> Path:
    return get_model_cache_path("pins", f"{model.replace('/', '--')}.json")


class _HubModel(NamedTuple):
    repository: str
    commit: str | None
    pin: PinnedRevision | None

    @classmethod
    def from_name(cls, model: str) -> _HubModel:
        if not (match := _HUB_NAME.fullmatch(model)):
            raise InputError(
                f"{model} is neither a directory nor a model name, "
                "such as 'owner/name' or 'owner/name@COMMIT'"
            )
        pin = get_pinned_revision(model)
        return cls(match[1], pin.commit if pin else match[2], pin)

    @property
    def cache_directory(self) -> Path:
        from huggingface_hub import constants

        return Path(constants.HF_HUB_CACHE, f"models--{self.repository.replace('/', '--')}")

    def find_cached_snapshot(self) -> Path | None:
        return next(filter(_is_complete, self._iter_snapshots()), None)

    def _iter_snapshots(self) -> Iterator[Path]:
        """Yield the pinned commit's snapshot, and then any other that has the same fingerprint."""
        with suppress(OSError):
            commit = self.commit or (self.cache_directory / "refs/main").read_text().strip()
            yield self.cache_directory / "snapshots" / commit
        for directory in sorted(self.cache_directory.glob("snapshots/*")):
            if (
                self.pin
                and _is_complete(directory)
                and compute_checkpoint_hash(directory) == self.pin.fingerprint
            ):
                yield directory


def resolve_checkpoint(model: str, progress: ProgressCallback | None = None) -> Checkpoint:
    """Return the checkpoint of a directory, 'owner/name' or 'owner/name@commit'; download it if needed."""
    if Path(model).is_dir():
        check_image_model_files(model, list_file_names(Path(model)))
        with wrap_load_errors(model):
            fingerprint = compute_checkpoint_hash(Path(model))
        return Checkpoint(model, Path(model), fingerprint, fingerprint)
    hub_model = _HubModel.from_name(model)
    if not (directory := hub_model.find_cached_snapshot()):
        from cbirfw.networks.download import SnapshotDownload

        download = SnapshotDownload(hub_model.repository, hub_model.commit, hub_model.cache_directory)
        directory = download.run(progress)
    with wrap_load_errors(model):
        fingerprint = compute_checkpoint_hash(directory)
    if not (pin := hub_model.pin):
        save_pinned_revision(model, pin := PinnedRevision(directory.name, fingerprint))
    identity = pin.commit if fingerprint == pin.fingerprint else fingerprint
    return Checkpoint(model, directory, fingerprint, identity)


def get_model_download_size(model: str) -> int:
    """Return the download size of `model` in bytes; 0 if it is available locally.

    The hub is queried only for a model that is neither local nor built in.
    """
    if Path(model).is_dir() or (hub_model := _HubModel.from_name(model)).find_cached_snapshot():
        return 0
    if hub_model.pin and hub_model.pin.download_bytes:
        return hub_model.pin.download_bytes
    from cbirfw.networks.download import SnapshotDownload

    return SnapshotDownload(hub_model.repository, hub_model.commit, hub_model.cache_directory).total_bytes


def _is_complete(snapshot: Path) -> bool:
    """Return whether `snapshot` has all required files. Other programs cache only those that they use."""
    if find_missing_file(names := list_file_names(snapshot)):
        return False
    with suppress(OSError, ValueError, KeyError):  # A corrupt file is reported when the model is loaded.
        if _SHARD_INDEX_FILE in names:
            shards = json.loads((snapshot / _SHARD_INDEX_FILE).read_bytes())["weight_map"].values()
            if not set(shards) <= set(names):
                return False
        if json.loads((snapshot / CONFIG_FILE).read_bytes())["model_type"] == "siglip":
            return SENTENCEPIECE_FILE in names or {TOKENIZER_FILE, TOKENIZER_CONFIG_FILE} <= {*names}
    return True
