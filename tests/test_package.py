import ast
import os
import subprocess
import sys
import tomllib
import zipfile
from importlib.metadata import packages_distributions
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.scenes import write_patch_images

ROOT = Path(__file__).parents[1]


def run_python(*arguments, **options):
    return subprocess.run(
        [sys.executable, *arguments], check=True, stdout=subprocess.PIPE, text=True, **options
    ).stdout


def test_search_command_imports_no_heavy_library(index):
    code = "import sys, cbirfw.cli; cbirfw.cli.main(sys.argv[1:]); print(*sys.modules)"
    modules = run_python("-c", code, "search", index.folder, "--image", "bus/bus-01.jpg").split()
    assert not {"streamlit", "torch", "dask", "numba", "faiss", "scipy", "rich"} & set(modules)


def test_import_alone_disables_library_telemetry():
    environment = {name: value for name, value in os.environ.items() if "TELEMETRY" not in name}
    code = "import cbirfw, os; print(*sorted(name for name in os.environ if 'TELEMETRY' in name))"
    assert run_python("-c", code, env=environment).split() == [
        "HF_HUB_DISABLE_TELEMETRY",
        "ORT_DISABLE_TELEMETRY",
    ]


def test_wheel_contains_all_sources_and_runs_outside_checkout(tmp_path, image_directory):
    run_python("-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path, cwd=ROOT)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site := tmp_path / "site")
    sources = [file for file in (ROOT / "cbirfw").rglob("*.*") if "__pycache__" not in file.parts]
    assert [file for file in sources if not (site / file.relative_to(ROOT)).exists()] == []

    process_options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    assert run_python("-c", "import cbirfw; print(cbirfw.__file__)", **process_options).startswith(str(site))
    run_python("-m", "cbirfw", "index", write_patch_images(image_directory, range(3)), **process_options)
    stdout = run_python(
        "-m", "cbirfw", "search", image_directory, "--image", "2.png", "-k", "1", **process_options
    )
    assert stdout.split()[-1] == "2.png"


def test_every_non_optional_import_is_declared_dependency():
    """A missing declaration is otherwise masked by an extra or a transitive dependency."""
    imported = set()
    for file in (ROOT / "cbirfw").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            if isinstance(node, ast.Import):
                imported |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                imported.add(node.module.partition(".")[0])
    required = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["dependencies"]
    declared = {canonicalize_name(Requirement(line).name) for line in required}
    installed = {
        module
        for module, distributions in packages_distributions().items()
        if declared & {*map(canonicalize_name, distributions)}
    }
    assert imported - installed - sys.stdlib_module_names == {
        "cbirfw",
        "distributed",
        "pandas",
        "torch",
        "transformers",
    }
