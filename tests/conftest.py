import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from cbirfw import Index
from cbirfw.core.parts import REGISTRY
from cbirfw.demo import make_demo
from cbirfw.scan import exact

settings.register_profile(
    "quick", derandomize=True, max_examples=40, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.register_profile("long", settings.get_profile("quick"), derandomize=False, max_examples=1000)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--kills", type=int, default=4, help="the number of updates to kill with SIGKILL")


@pytest.fixture(scope="session", autouse=True)
def session_home(tmp_path_factory):
    """Redirect CBIRFW_HOME, so that no test accesses the user's data directory."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CBIRFW_HOME", str(home := tmp_path_factory.mktemp("home")))
        yield home


@pytest.fixture(autouse=True)
def restore_part_registry():
    """Unregister the plug-ins that a test defined."""
    registered = dict(REGISTRY)
    yield
    for name in REGISTRY.keys() - registered.keys():
        if not REGISTRY[name].__module__.startswith("cbirfw."):
            del REGISTRY[name]


@pytest.fixture(scope="session")
def demo_directory(tmp_path_factory):
    """120 synthetic images, `<class>/<class>-<nn>.jpg`, and boxes.csv. Tests must not modify them."""
    return make_demo(tmp_path_factory.mktemp("scenes") / "demo", per_class=12)


@pytest.fixture(scope="session")
def index(demo_directory):
    """The index of `demo_directory`, with the default method `classic`, and `hsiao` and `tian` added."""
    index = Index.build(demo_directory)
    index.add("hsiao", "tian")
    return index


@pytest.fixture
def image_directory(tmp_path):
    (directory := tmp_path / "images").mkdir()
    return directory


@pytest.fixture
def small_thresholds(monkeypatch):
    """Lower the value thresholds, so that a few dozen images exercise segments, sketches and every plan."""
    exact.load_kernels()
    for name, value in {
        "index.update.views._MAX_SEGMENT_ROWS": 8,
        "index.update.segments._TRANSFORM_BATCH_ROWS": 5,
        "index.update.segments.MIN_SKETCH_ROWS": 3,
        "index.update.views.MIN_IVFPQ_VECTORS": 20,
        "index.storage.ivfpq._MIN_MEAN_LIST_SIZE": 4,
        "index.storage.ivfpq._MIN_TRAINING_VECTORS_PER_LIST": 2,
        "scan.ivfpq.MIN_SEARCH_DEPTH": 4,
        "scan.ivfpq._MIN_VECTORS_PER_CANDIDATE": 1,
        "scan.ivfpq._CODES_PER_THREAD": 1,
        "scan.planner.MIN_COMPILED_SCAN_VALUES": 0,
        "scan.planner._MIN_ROWS_PER_RESULT": 1,
        "scan.planner.FIRST_STAGE_CANDIDATE_COUNT": 40,
        "scan.kernels._INITIAL_SCAN_ROWS": 3,
        "search.filters._MAX_EXCLUDED_ROW_COUNT": 2,
    }.items():
        monkeypatch.setattr(f"cbirfw.{name}", value)


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("CBIRFW_DATA"):
        pytest.skip("CBIRFW_DATA is not set to a directory of real data sets")
    return Path(os.environ["CBIRFW_DATA"])
