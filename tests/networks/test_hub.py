"""A model's identity validates stored features, so it must depend only on its weights and configuration."""

import shutil
from pathlib import Path

import pytest
import xxhash

from cbirfw.descriptors import Siglip, Vit
from cbirfw.networks import hub as hub_module
from cbirfw.networks import load_model
from cbirfw.networks.checkpoint import list_file_names
from tests.networks.hub import FIRST_COMMIT, MODEL, SECOND_COMMIT, WEIGHTS, make_model_files


def write_files(model_directory, files):
    model_directory.mkdir(parents=True, exist_ok=True)
    for name, data in files.items():
        if "/" not in name:
            (model_directory / name).write_bytes(data)
    return model_directory


def add_cached_snapshot(hub, commit, files):
    hub.commits[commit] = files
    repository = hub.cache / "models--owner--model"
    write_files(repository / "refs", {"main": commit.encode()})
    return write_files(repository / "snapshots" / commit, files)


@pytest.mark.parametrize("files", [make_model_files(), make_model_files(1), {"README.md": b""}])
def test_new_cached_commit_does_not_change_checkpoint(hub, clear_model_cache, files):
    add_cached_snapshot(hub, FIRST_COMMIT, make_model_files())
    before = load_model(MODEL).checkpoint
    assert Vit(MODEL).get_identity().endswith(f"@{FIRST_COMMIT}")
    clear_model_cache()
    add_cached_snapshot(hub, SECOND_COMMIT, files)
    assert load_model(MODEL).checkpoint == before
    assert not hub.requests


@pytest.mark.parametrize(("seed", "download_count"), [(0, 0), (1, 1)])
def test_pruned_snapshot_is_replaced_only_by_identical_weights(hub, clear_model_cache, seed, download_count):
    first = add_cached_snapshot(hub, FIRST_COMMIT, make_model_files())
    before = load_model(MODEL).checkpoint
    clear_model_cache()
    shutil.rmtree(first)
    add_cached_snapshot(hub, SECOND_COMMIT, make_model_files(seed))
    after = load_model(MODEL).checkpoint
    assert (after.identity, after.fingerprint) == (FIRST_COMMIT, before.fingerprint)
    assert len(hub.get_weights_request_offsets()) == download_count


def test_built_in_model_downloads_pinned_commit(hub, monkeypatch):
    monkeypatch.setitem(hub_module.BUILT_IN_REVISIONS, MODEL, hub_module.PinnedRevision(FIRST_COMMIT, ""))
    add_cached_snapshot(hub, SECOND_COMMIT, make_model_files(1))
    assert load_model(MODEL).checkpoint.directory.name == FIRST_COMMIT


def test_model_name_selects_commit(hub):
    hub.commits[SECOND_COMMIT] = make_model_files(1)
    assert [load_model(model).checkpoint.identity for model in (MODEL, f"{MODEL}@{FIRST_COMMIT}")] == [
        SECOND_COMMIT,
        FIRST_COMMIT,
    ]


def test_modified_weights_change_identity(hub, clear_model_cache):
    (load_model(MODEL).checkpoint.directory / WEIGHTS).write_bytes(make_model_files(1)[WEIGHTS])
    clear_model_cache()
    assert load_model(MODEL).checkpoint.identity != FIRST_COMMIT


def test_incomplete_snapshot_downloads_only_missing_files(hub):
    files = make_model_files() | {"config.json": b'{"model_type": "siglip"}'}
    add_cached_snapshot(hub, FIRST_COMMIT, files)
    files["spiece.model"] = b"pieces"
    assert "spiece.model" in list_file_names(load_model(MODEL).checkpoint.directory)
    assert not hub.get_weights_request_offsets()


@pytest.mark.parametrize("descriptor", [Vit(), Siglip()], ids=str)
def test_built_in_revisions_match_downloaded_files(descriptor):
    files, pin = descriptor.network.checkpoint, hub_module.BUILT_IN_REVISIONS[descriptor.model]
    assert (files.identity, files.fingerprint) == (pin.commit, pin.fingerprint)
    model_files = [
        file for file in files.directory.iterdir() if file.suffix in (".json", ".model", ".safetensors")
    ]
    assert sum(file.stat().st_size for file in model_files) == pin.download_bytes


def test_directory_identity_is_cached_hash_of_weights(
    tmp_path, isolated_home, clear_model_cache, monkeypatch
):
    model_directory = write_files(tmp_path / "model", files := make_model_files())
    monkeypatch.chdir(tmp_path)
    identity = Vit("model").get_identity()
    joined = files["config.json"] + files[WEIGHTS] + files["preprocessor_config.json"]
    assert identity.endswith(f"@{xxhash.xxh3_128_hexdigest(joined)}")  # as version 0.1 stored it

    clear_model_cache()
    write_files(model_directory, {"README.md": b"new"})
    with monkeypatch.context() as patch:
        patch.setattr(xxhash, "xxh3_128", lambda: pytest.fail("hashed again"))
        assert Vit(Path(model_directory)).get_identity() == identity

    clear_model_cache()
    write_files(model_directory, make_model_files(1))
    assert Vit("model").get_identity() != identity
