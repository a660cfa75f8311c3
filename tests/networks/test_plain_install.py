"""Subprocesses that use the real models, and in which torch and transformers cannot be imported."""

import os
import subprocess
import sys

import pytest
from PIL import Image

from cbirfw.descriptors import Siglip, Vit
from tests.models import LOWER_RIGHT, UPPER_LEFT, draw_shapes
from tests.networks.hub import MODEL

MONITOR_PRELUDE = """
import os, sys

class ImportMonitor:
    def find_spec(self, name, *_):
        if name in "torch transformers onnx onnxruntime huggingface_hub huggingface_hub.hf_api".split():
            switches = [os.getenv(f"{library}_DISABLE_TELEMETRY") for library in ("ORT", "HF_HUB")]
            print("import", name, *switches, file=sys.stderr)
        if name in ("torch", "transformers"):
            raise ModuleNotFoundError(name)

sys.meta_path.insert(0, ImportMonitor())
sys.addaudithook(lambda event, _: event == "socket.connect" and print("connect", file=sys.stderr))
"""
COMMAND = "import cbirfw.cli; sys.exit(cbirfw.cli.main(sys.argv[1:]))"


def run_monitored(*arguments, code=COMMAND, exit_code=0, **variables):
    inherited = {name: value for name, value in os.environ.items() if "TELEMETRY" not in name}
    command = [sys.executable, "-c", MONITOR_PRELUDE + code, *map(str, arguments)]
    result = subprocess.run(command, env=inherited | variables, capture_output=True, text=True)
    assert result.returncode == exit_code, result.stderr
    return result


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    for descriptor in (Vit(), Siglip()):
        descriptor.prepare(None)
    photos = tmp_path_factory.mktemp("photos")
    for name, shape in {"disc": ("ellipse", "red"), "square": ("rectangle", "blue")}.items():
        Image.fromarray(draw_shapes(200, (*shape, LOWER_RIGHT))).save(photos / f"{name}.png")
    for method in ("deep", "text"):
        run_monitored("index", photos, "--method", method)
    return photos


def test_descriptor_construction_imports_no_runtime():
    assert run_monitored(code="import cbirfw.descriptors as d; d.Vit(), d.Siglip()").stderr == ""


def test_image_search_opens_no_connection_and_writes_no_device_id(photos, tmp_path):
    from huggingface_hub import constants

    Image.fromarray(draw_shapes(200, ("ellipse", "red", UPPER_LEFT))).save(query := tmp_path / "query.png")
    (home := tmp_path / "home").mkdir()
    environment = {"HOME": str(home), "XDG_CACHE_HOME": str(home), "HF_HUB_CACHE": constants.HF_HUB_CACHE}
    result = run_monitored("search", photos, "--image", query, "--method", "deep", "-k", 1, **environment)
    assert "disc.png" in result.stdout
    assert result.stderr.splitlines() == ["import huggingface_hub 1 1", "import onnxruntime 1 1"]
    assert not list(home.iterdir())


def test_text_search_loads_only_text_encoder(photos):
    code = "import cbirfw.networks.onnx_backend as o; o.OnnxImageEncoder.__init__ = None;" + COMMAND
    result = run_monitored("search", photos, "--text", "a blue square", "-k", 1, code=code)
    assert "square.png" in result.stdout
    assert result.stderr.splitlines() == ["import huggingface_hub 1 1", "import onnxruntime 1 1"]


def test_download_user_agent_has_no_telemetry(hub):
    code = f"import cbirfw.networks as n; n.load_model({MODEL!r})"
    run_monitored(code=code, HF_ENDPOINT=hub.address, HF_HOME=str(hub.cache), HF_HUB_CACHE=str(hub.cache))
    agent_fields = {part.partition("/")[0] for *_, agent in hub.requests for part in agent.split("; ")}
    assert agent_fields == {"unknown", "hf_hub", "python"}


def test_torch_only_architecture_error_names_install_command(photos, tmp_path):
    files = {
        "config.json": '{"model_type": "clip"}',
        "preprocessor_config.json": "{}",
        "model.safetensors": "",
    }
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    code = "import cbirfw.descriptors as d; d.Vit(sys.argv[1]).input_size"
    last_line = run_monitored(tmp_path, code=code, exit_code=1).stderr.splitlines()[-1]
    assert "is a clip model, so it needs the extra 'deep'" in last_line and last_line.endswith(
        'pip install ".[deep]"'
    )
