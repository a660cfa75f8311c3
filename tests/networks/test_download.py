from concurrent.futures import ThreadPoolExecutor
from itertools import repeat

import pytest

from cbirfw.descriptors import Siglip, Vit
from cbirfw.errors import InputError
from cbirfw.networks import get_model_download_size, load_model
from cbirfw.networks.hub import resolve_checkpoint
from tests.networks.hub import FIRST_COMMIT, MODEL, RETRY_AFTER_SECONDS, SECOND_COMMIT, WEIGHTS

EXPECTED_FILES = {"config.json", "preprocessor_config.json", WEIGHTS}
REQUEST_PATHS = ["/api/", "/tree/", "/config.json", WEIGHTS]


def is_complete(hub, checkpoint):
    contents = {file.name: file.read_bytes() for file in checkpoint.directory.iterdir()}
    return contents == {name: hub.commits[FIRST_COMMIT][name] for name in EXPECTED_FILES}


def cancel_download(error):
    def progress(stage, done, total):
        if done == 3:
            raise error("stop")

    with pytest.raises(error, match=r"^stop$"):
        Vit(MODEL).prepare(progress)


def test_download_logs_size_before_reporting_progress(hub, caplog):
    progress_calls = []

    def progress(*step):
        if not progress_calls:
            assert caplog.messages == [f"Downloading {MODEL} (4.5 MB) from Hugging Face; this happens once"]
            assert not hub.get_weights_request_offsets()
        progress_calls.append(step)

    assert is_complete(hub, load_model(MODEL, progress).checkpoint)
    assert progress_calls == [(f"Downloading {MODEL} (MB)", done, 5) for done in range(6)]


def test_download_size_needs_no_download(hub):
    assert (Vit().get_download_size() // 10**6, Siglip().get_download_size() // 10**6) == (88, 815)
    assert not hub.requests
    assert get_model_download_size(MODEL) == sum(
        len(hub.commits[FIRST_COMMIT][name]) for name in EXPECTED_FILES
    )
    assert not hub.get_weights_request_offsets()
    assert (
        get_model_download_size(str(load_model(MODEL).checkpoint.directory))
        == get_model_download_size(MODEL)
        == 0
    )


@pytest.mark.parametrize("error", [KeyboardInterrupt, RuntimeError, OSError])
def test_cancelled_download_resumes(hub, error):
    cancel_download(error)
    assert not list(hub.cache.rglob(WEIGHTS))
    assert is_complete(hub, load_model(MODEL).checkpoint)
    first, second = hub.get_weights_request_offsets()
    assert first == 0 and 1_900_000 < second < 3_000_000
    assert not list(hub.cache.rglob("*.incomplete"))


def test_download_restarts_without_range_support(hub):
    cancel_download(KeyboardInterrupt)
    hub.fault = "no ranges"
    assert is_complete(hub, load_model(MODEL).checkpoint)


def test_download_resumes_after_dropped_connection(hub):
    hub.fault = "drops"
    assert is_complete(hub, load_model(MODEL).checkpoint)
    assert hub.get_weights_request_offsets() == [0, 2_000_000, 4_000_000]


@pytest.mark.parametrize("path", REQUEST_PATHS)
@pytest.mark.parametrize("fault", [429, 503, "close before headers", "close before body"])
def test_download_retries_transient_fault_with_backoff(hub, backoff_delays, path, fault):
    hub.scripted_faults[path] = repeat(fault, 3)
    assert is_complete(hub, load_model(MODEL).checkpoint)
    assert backoff_delays == ([RETRY_AFTER_SECONDS + 1] * 3 if fault == 429 else [1, 2, 4])


def test_download_resets_retry_count_after_progress(hub):
    hub.fault = "drops"
    hub.scripted_faults[WEIGHTS] = iter([*["close before headers"] * 4, None] * 3)
    assert is_complete(hub, load_model(MODEL).checkpoint)
    assert hub.get_weights_request_offsets() == [0] * 5 + [2_000_000] * 5 + [4_000_000] * 5


@pytest.mark.parametrize("path", REQUEST_PATHS)
def test_stalled_request_times_out(hub, monkeypatch, path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DOWNLOAD_TIMEOUT", 0.1)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT", 10**12)
    hub.scripted_faults[path] = repeat("stall")
    with pytest.raises(InputError, match=f"^cannot download {MODEL}: .*timed out"):
        load_model(MODEL)


@pytest.mark.parametrize(
    ("path", "fault", "message"),
    [
        *((path, 403, "refused the request .HTTP 403.; a firewall or proxy") for path in REQUEST_PATHS),
        ("/tree/", 429, "rate limit"),
        ("/tree/", b"<html>Log in to this network</html>", "did not answer with JSON"),
        ("/config.json", b'{"model_type": "dinov3"}', "config.json does not match its size or checksum"),
    ],
)
def test_persistent_fault_is_reported_and_leaves_cache_usable(hub, path, fault, message):
    hub.scripted_faults[path] = repeat(fault)
    with pytest.raises(InputError, match=message) as caught:
        load_model(MODEL)
    assert "spelling" not in str(caught.value) and "\n" not in str(caught.value)
    hub.scripted_faults.clear()
    assert is_complete(hub, load_model(MODEL).checkpoint)


def test_concurrent_loads_download_once(hub):
    with ThreadPoolExecutor(2) as threads:
        assert all(
            is_complete(hub, checkpoint) for checkpoint in threads.map(resolve_checkpoint, [MODEL] * 2)
        )
    assert hub.get_weights_request_offsets() == [0]


@pytest.mark.parametrize(
    ("model", "fault", "message"),
    [
        (MODEL, "gated", f"it is gated; accept its terms at http://.*/{MODEL}, then run `hf auth login`"),
        ("owner/mdoel", None, "no such directory or public model; check the spelling"),
        (f"{MODEL}@{SECOND_COMMIT}", None, "no such commit"),
        (MODEL, "corrupts", "model.safetensors does not match its size or checksum"),
        (MODEL, "always drops", "cannot download"),
        ("/no/such/directory", None, "neither a directory nor a model name"),
    ],
)
def test_download_error_names_cause_and_leaves_cache_usable(hub, model, fault, message):
    hub.fault = fault
    with pytest.raises(InputError, match=message) as caught:
        load_model(model)
    assert "\n" not in str(caught.value)
    hub.fault = None
    assert is_complete(hub, load_model(MODEL).checkpoint)


@pytest.mark.parametrize("missing_file", ["preprocessor_config.json", WEIGHTS])
def test_model_without_required_file_is_not_downloaded(hub, missing_file):
    del hub.commits[FIRST_COMMIT][missing_file]
    with pytest.raises(InputError, match="must be an image model with safetensors weights"):
        load_model(MODEL)
    assert not hub.cache.exists()


def test_offline_mode_sends_no_request(hub, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match=f"^cannot download {MODEL}: .*offline"):
        load_model(MODEL)
    assert not hub.requests


def test_cached_model_loads_offline_and_is_visible_to_hub_client(hub, clear_model_cache, caplog):
    from huggingface_hub import hf_hub_download

    model_directory = load_model(MODEL).checkpoint.directory
    clear_model_cache()
    hub.requests.clear()
    caplog.clear()
    assert load_model(MODEL).checkpoint.directory == model_directory
    assert hf_hub_download(MODEL, WEIGHTS, local_files_only=True) == str(model_directory / WEIGHTS)
    assert not hub.requests and not caplog.records
