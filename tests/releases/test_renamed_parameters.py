"""Parameters that releases stored under other names. renamed_parameters/make.py writes the fixtures."""

import json
import zipfile
from pathlib import Path

import pytest

from cbirfw import Index, InputError, Method, SearchState, load_plugin
from cbirfw.app.keeping import Keeper
from cbirfw.matchers import Kernel, Swing

FIXTURE_DIRECTORY = Path(__file__).with_name("renamed_parameters")
METHODS = [
    "whole | moments + wavelet | kernel(gamma=5.0, learning_rate=0.5, query_weight=0.3)",
    "whole | mean_colour(sharpness=2.0) | custom_kernel(query_weight=0.5, scale=2.0)",
    "whole | moments + wavelet | swing(gamma=4.0, learning_rate=1.0)",
]
only_release_0_2 = pytest.mark.parametrize("expected", ["d97adbb"], indirect=True)


@pytest.fixture(params=["ee88b49", "d97adbb"])
def expected(request, tmp_path, monkeypatch):
    with zipfile.ZipFile(FIXTURE_DIRECTORY / f"{request.param}.zip") as archive:
        archive.extractall(tmp_path)
    monkeypatch.chdir(tmp_path)
    load_plugin(FIXTURE_DIRECTORY / "parts.py")
    return json.loads(Path("expected.json").read_text())


@pytest.mark.parametrize("open_index", [Index.open, Index.build])
def test_released_index_opens_without_extracting_features(expected, open_index):
    index = open_index("images", "index")
    assert str(index.method) == METHODS[0] and index.has_method(METHODS[1])
    assert not index.report or not index.report.extracted_count


def test_released_saved_search_keeps_its_distances(expected):
    index = Index.open("images", "index")
    for number, distances in enumerate(expected["distances"]):
        search = index.resume(f"search-{number}.json")
        assert {state.method for state in (search.state, *search.state.earlier)} == {METHODS[number]}
        assert {hit.path: hit.distance for hit in search.top(len(index))} == pytest.approx(
            distances, abs=1e-3
        )


@only_release_0_2
def test_released_method_is_listed_once_and_dropped_alone(expected):
    index = Index.build("images", "index")
    index.add(METHODS[1])
    assert index.methods == METHODS
    index.drop(METHODS[2])
    assert index.methods == METHODS[:2]


@only_release_0_2
def test_released_app_tab_has_current_parameter_names(expected, monkeypatch):
    monkeypatch.setenv("CBIRFW_HOME", str(Path("home").resolve()))
    work = Keeper().load(expected["token"]).works["images"]
    assert [work.wanted, work.rival, work.state.method] == list(work.own_methods) == METHODS


def test_stored_text_of_unloaded_plugin_is_unchanged():
    text = "whole | moments | absent_kernel(sharpness=3.0)"
    assert SearchState.from_fields(method=text).method == text


def test_typed_text_accepts_old_parameter_names():
    assert str(Method.parse("classic | kernel(loyalty=0.5)")) == "classic | kernel(query_weight=0.5)"
    with pytest.raises(InputError, match="given twice"):
        Method.parse("classic | kernel(sharpness=1, gamma=3)")


def test_constructor_error_names_the_new_parameter():
    with pytest.raises(InputError, match="'adaptation' has been renamed to 'learning_rate'"):
        Swing(adaptation=1)


def test_subclass_cannot_redefine_an_old_parameter():
    with pytest.raises(InputError, match="'sharpness' has been renamed to 'gamma'"):

        class NarrowKernel(Kernel):
            sharpness: float = 8
