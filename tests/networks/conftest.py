from types import SimpleNamespace

import pytest

from cbirfw.networks import model
from tests.networks.hub import Hub


@pytest.fixture
def clear_model_cache(monkeypatch):
    """A function that unloads all models, to simulate a new process."""
    monkeypatch.setattr(model, "_loaded_models", {})
    return model._loaded_models.clear


@pytest.fixture
def isolated_home(tmp_path, monkeypatch, clear_model_cache):
    monkeypatch.setenv("CBIRFW_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture
def backoff_delays(monkeypatch):
    """The seconds that the hub client and the downloader would have slept. They do not sleep."""
    delays = []
    for module in "huggingface_hub.utils._http", "cbirfw.networks.download":
        monkeypatch.setattr(f"{module}.time", SimpleNamespace(sleep=delays.append))
    return delays


@pytest.fixture
def hub(tmp_path, monkeypatch, isolated_home, backoff_delays):
    """A mock hub on loopback, with an empty cache and data directory."""
    with Hub(tmp_path / "cache") as hub:
        settings = {
            "ENDPOINT": hub.address,
            "HUGGINGFACE_CO_URL_TEMPLATE": hub.address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(hub.cache),
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_OFFLINE": False,
        }
        for name, value in settings.items():
            monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
        yield hub
