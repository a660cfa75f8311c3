"""`Search.matches`: the images within the distance threshold that is estimated from the marks."""

import json
import shutil

import pytest

from cbirfw import Index, InputError
from cbirfw.cli import main
from cbirfw.demo import make_demo
from cbirfw.search import threshold
from tests.scenes import get_paths

QUERY = "bus/bus-01.jpg"
BUSES = {f"bus/bus-{number:02}.jpg" for number in range(1, 13)}


def create_marked_search(index, **options):
    """Return a search with half of the buses marked relevant, and the ten nearest other images irrelevant."""
    search = index.search(QUERY, **options)
    irrelevant_paths = [path for path in get_paths(search.top(40)) if path not in BUSES]
    search.mark(sorted(BUSES)[1:7], irrelevant_paths[:10])
    return search


@pytest.fixture(scope="module")
def separable_index(tmp_path_factory, demo_directory):
    """An index with noisy one-hot class features, so that errors can come only from the threshold."""
    index = Index.build(demo_directory, tmp_path_factory.mktemp("index"), "hsiao")
    classes = sorted({path.split("/")[0] for path in index.paths})
    vectors = [
        [
            (path.startswith(f"{name}/") + (row * 7 + column * 3) % 11 / 40)
            for column, name in enumerate(classes)
        ]
        for row, path in enumerate(index.paths)
    ]
    index.add_features("classes", index.paths, vectors)
    return index


@pytest.mark.parametrize("matcher", ["kernel", "swing", "ssd", "rocchio"])
def test_matches_returns_exactly_the_relevant_class(separable_index, matcher, monkeypatch):
    monkeypatch.setattr(threshold, "_INITIAL_DEPTH", 2)
    search = create_marked_search(separable_index, method=f"whole | imported('classes') | {matcher}")
    assert set(get_paths(hits := search.matches())) == BUSES and hits == search.top(12)
    assert set(get_paths(search.matches(unmarked=True))) == BUSES - set(sorted(BUSES)[1:7])


def test_matches_respects_pending_marks(separable_index, monkeypatch):
    monkeypatch.setattr(threshold, "_INITIAL_DEPTH", 2)
    search = create_marked_search(separable_index, method="whole | imported('classes') | rocchio")
    search.refine()
    search.mark("tree/tree-01.jpg", "bus/bus-12.jpg", learn=False)
    assert set(get_paths(search.matches())) == BUSES - {"bus/bus-12.jpg"} | {"tree/tree-01.jpg"}


def test_filtered_matches_are_subset_of_unfiltered_matches(index):
    search = create_marked_search(index, box=(0.1, 0.2, 0.6, 0.9))
    all_matches = search.matches()
    assert 7 <= len(all_matches) < 40
    for name in ("bus", "tree"):
        expected = [hit for hit in all_matches if hit.path.startswith(f"{name}/")]
        assert index.resume(search.state, within=name).matches() == expected


def test_matches_requires_relevant_mark(index):
    (search := index.search(QUERY)).mark(irrelevant="tree/tree-01.jpg")
    with pytest.raises(InputError, match="mark at least one image as relevant"):
        search.matches()


def test_portable_search_finds_matches_in_another_collection(index, tmp_path, capsys):
    other_directory, saved_file = make_demo(tmp_path / "other", per_class=6, seed=1), tmp_path / "buses.json"
    shutil.copy(index.folder / "bus/bus-02.jpg", other_directory / "known.jpg")
    Index.build(other_directory)
    create_marked_search(index).save(saved_file)
    resume_command = ["search", str(index.folder), "--resume", str(saved_file)]
    assert main([*resume_command, "--save", str(saved_file), "--portable"]) == 0
    capsys.readouterr()
    assert main(["search", str(other_directory), "--resume", str(saved_file), "--matches", "--json"]) == 0
    matched_paths = [hit["path"] for hit in json.loads(capsys.readouterr().out)]
    assert "known.jpg" in matched_paths and len(matched_paths) / 2 < sum(
        path.startswith("bus/") for path in matched_paths
    )
    assert main([*resume_command, "--matches", "-k", "5"]) == main([*resume_command, "--portable"]) == 1
