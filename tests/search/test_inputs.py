"""Invalid input raises a `CbirError` whose one-line message names the cause."""

import numpy as np
import pytest

from cbirfw import CbirError, Index, InputError, SearchState
from tests.scenes import write_patch_images

QUERY = "bus/bus-01.jpg"


def expect_error(cause):
    return pytest.raises(CbirError, match=rf"\A[^\n]*{cause}[^\n]*\Z")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"image": "nowhere.jpg"}, "cannot read 'nowhere.jpg': No such file"),
        ({"image": __file__}, "test_inputs.py': not an image"),
        ({"image": "/"}, "not a regular file"),
        ({"image": "a\0b"}, "cannot read"),
        ({"image": b""}, "empty"),
        ({"image": 3}, "not int"),
        ({"image": np.zeros((4, 4, 7))}, r"not \(4, 4, 7\)"),
        ({"image": np.zeros((0, 4))}, r"not \(0, 4\)"),
        ({"image": None}, "needs an image or a text"),
        ({"image": []}, "needs an image or a text"),
        ({"box": (0.5, 0.2, 0.5, 0.9)}, "is empty"),
        ({"box": (0.9, 0.2, 0.1, 0.9)}, "is empty"),
        ({"box": (10, 20, 100, 200)}, "out of range"),
        ({"box": (0, 0, float("nan"), 1)}, "out of range"),
        ({"box": (0, 0, 1)}, "four numbers"),
        ({"box": (0, 0, 1, 1), "region": "center"}, "only one of"),
        ({"region": "nose"}, "no region 'nose'"),
        ({"mask": np.zeros((8, 8))}, "mask is empty"),
        ({"match": "near"}, "'same' or 'any'"),
        ({"weights": (1, -1, 1, 1)}, "not negative"),
        ({"weights": (1, float("inf"), 1, 1)}, "finite"),
        ({"weights": (0, 0, 0, 0)}, "all weights are zero"),
        ({"weights": (1, 1)}, "expected 4 weights"),
        ({"weights": {"smell": 1}}, "unknown name 'smell'"),
        ({"weights": "heavy"}, "weights are numbers"),
        ({"within": "attic"}, "no indexed image is within 'attic'"),
        ({"method": "hsio"}, "did you mean 'hsiao'"),
        ({"text": "a bus"}, "cannot search by text"),
        ({"text": " "}, "query text is empty"),
    ],
)
def test_search_rejects_invalid_query(index, options, cause):
    with expect_error(cause):
        index.search(**{"image": QUERY, "method": "hsiao"} | options).top(3)


@pytest.mark.parametrize(
    ("marks", "cause"),
    [
        ({"irrelevant": ["nowhere.jpg"]}, "'nowhere.jpg' is not in the index"),
        ({"irrelevant": [7]}, "a hit or a path, not 7"),
        ({"irrelevant": "bus/bus-02.jpg"}, "both relevant and irrelevant"),
        ({"relevant": {"bus/bus-02.jpg": 1, QUERY: 0}}, "above 0"),
        ({"relevant": {QUERY: float("nan")}}, "above 0"),
        ({"relevant": {QUERY: "good"}}, "above 0"),
    ],
)
def test_mark_rejects_invalid_argument_without_changing_state(index, marks, cause):
    search = index.search(QUERY)
    with expect_error(cause):
        search.mark(**{"relevant": ["bus/bus-02.jpg"]} | marks)
    assert not search.state.marks


@pytest.mark.parametrize("k", [0, -1, 2.5, "3"])
def test_top_rejects_invalid_k(index, k):
    with expect_error("whole number"):
        index.search(QUERY).top(k)


def test_build_and_open_reject_directory_without_images(image_directory):
    with expect_error("there are no images"):
        Index.build(image_directory)
    with expect_error("has no index"):
        Index.open(image_directory)
    with expect_error("does not exist"):
        Index.build(image_directory / "missing")


def test_search_rejects_index_of_only_undecodable_files(image_directory):
    (image_directory / "a.jpg").write_text("no")
    index = Index.build(image_directory)
    assert [file.path for file in index.skipped] == ["a.jpg"]
    with expect_error("holds no images"):
        index.search(np.zeros((8, 8)))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "not valid saved-search JSON"),
        ("[]", "not valid saved-search JSON"),
        ('{"format": 99}', "newer release"),
        ('{"format": 1}', "method"),
    ],
)
def test_from_json_rejects_invalid_saved_search(text, cause):
    with pytest.raises(InputError, match=cause):
        SearchState.from_json(text)


def test_save_and_build_reject_output_inside_image_directory(index):
    with expect_error("inside the image directory"):
        index.search(QUERY).save(index.folder / "bus" / "search.json")
    with expect_error("inside the image directory"):
        Index.build(index.folder, index.folder / "index")
    assert not (index.folder / "index").exists()


INVALID_VALUES = [2.5, -1, 2019, "x", b"x", [None], [2.5], {"a": None}, object(), float("nan"), True]
PARAMETERS_BY_METHOD = {
    "search": ["image", "text", "box", "region", "mask", "match", "weights", "within", "method"],
    "rank": ["rows", "k", "method", "weights"],
    "images": ["start", "stop", "within"],
    "resume": ["saved", "within"],
    **{name: ["image"] for name in ("get_rows", "thumbnail")},
    **{name: ["method"] for name in ("has_method", "features")},
    "preview": ["image", "longest"],
    "count": ["within"],
    "get_hits": ["rows"],
}


def find_unexpected_errors(call):
    """Yield (value, error) for each invalid value on which `call` raises anything but InputError."""
    for value in INVALID_VALUES:
        try:
            call(value)
        except InputError:
            continue
        except Exception as error:
            yield value, error


@pytest.mark.parametrize(
    ("name", "parameter"), [(name, a) for name in PARAMETERS_BY_METHOD for a in PARAMETERS_BY_METHOD[name]]
)
def test_index_method_raises_only_input_error_for_wrong_type(index, name, parameter):
    defaults = {"image": QUERY, "rows": [0], "method": "hsiao", "saved": index.search(QUERY).state}
    arguments = {key: value for key, value in defaults.items() if key in PARAMETERS_BY_METHOD[name]}
    assert not list(
        find_unexpected_errors(lambda value: getattr(index, name)(**arguments | {parameter: value}))
    )


@pytest.mark.parametrize(
    "name", ["top", "ranking", "plan", "mark", "unmark", "turn", "refine", "explain", "get_query_previews"]
)
def test_search_method_raises_only_input_error_for_wrong_type(index, name):
    assert not list(find_unexpected_errors(lambda value: getattr(index.search(QUERY), name)(value)))


@pytest.mark.parametrize("parameter", ["folder", "path", "method", "exclude", "drop"])
def test_build_raises_only_input_error_for_wrong_type(image_directory, tmp_path, monkeypatch, parameter):
    monkeypatch.chdir(tmp_path)
    arguments = {"folder": write_patch_images(image_directory, [0]), "method": "hsiao"}
    assert not list(find_unexpected_errors(lambda value: Index.build(**arguments | {parameter: value})))


@pytest.mark.parametrize("rows", [[-1], [120], [0.5]])
def test_get_hits_rejects_invalid_row(index, rows):
    with expect_error("row"):
        index.get_hits(rows)


def test_search_rejects_empty_within_list(index):
    with expect_error("within"):
        index.search(QUERY, within=[])
