"""Re-ranker plug-ins in search, batch ranking, evaluation and explanations."""

import numpy as np
import pytest

from cbirfw import Index, Method, PartError, Reranker, SearchState, evaluate
from cbirfw.descriptors import Moments
from cbirfw.layouts import Five
from cbirfw.testing import ContractError, check
from tests.scenes import get_paths, write_patch_images

QUERY, METHOD = "bus/bus-01.jpg", "hsiao | reverse(depth=5)"


@pytest.fixture(autouse=True)
def reverse_reranker():
    class Reverse(Reranker):
        def distances(self, shortlist):
            return -shortlist.distances

    return Reverse


def test_reranker_reorders_top_depth_results(index):
    baseline, search = (
        get_paths(index.search(QUERY, method="hsiao").top(9)),
        index.search(QUERY, method=METHOD),
    )
    hits = search.top(9)
    assert get_paths(hits) == baseline[4::-1] + baseline[5:] and search.top(2) == hits[:2]
    assert (np.diff([hit.distance for hit in hits]) >= 0).all()
    assert get_paths(index.get_hits(index.rank([*index.get_rows(QUERY), 0], 9, METHOD).rows[0])) == get_paths(
        hits
    )
    assert index.resume(SearchState.from_json(search.state.to_json())).top(9) == hits


def test_reranker_runs_after_filter(index):
    searches = [index.search(QUERY, method=method, within="tree") for method in ("hsiao", METHOD)]
    for search in searches:
        search.mark(irrelevant="tree/tree-01.jpg")
    baseline, reranked = (get_paths(search.top(5, unmarked=True)) for search in searches)
    assert reranked == baseline[::-1]


def test_evaluate_applies_reranker(index):
    report = evaluate(index.folder, ["hsiao", reranked := "hsiao | reverse"], path=index.path)
    assert report[reranked]["mAP"] < report["hsiao"]["mAP"] / 1.5


def test_explain_reports_reranker_contribution(index):
    search = index.search(QUERY, method=METHOD)
    hit = search.top(1)[0]
    assert search.explain(hit)["rest"] == {"re-ranking": pytest.approx(2 * hit.distance)}


def test_method_text_round_trips_reranker(reverse_reranker):
    method = Method.parse(METHOD)
    assert method.rerankers == (reverse_reranker(depth=5),) and str(method) == METHOD
    assert Method.parse(method.spelled_out()) == method


def test_reranker_boxes_are_computed_only_for_returned_hits_and_persist_in_marks(index):
    batch_sizes = []

    class Corner(Reranker):
        def boxes(self, shortlist):
            batch_sizes.append(len(shortlist.results))
            return np.tile([0, 0, 0.3, 0.3], (len(shortlist.results), 1))

    search = index.search(QUERY, region="center", method="hsiao | corner")
    search.ranking(100)
    hits = search.top(3)
    search.mark([hits[1], hits[2].path])
    assert (hits[0].path, hits[0].box) == (QUERY, (0.25, 0.25, 0.75, 0.75))  # The query keeps its own region.
    assert batch_sizes == [3] and {hit.box for hit in [*hits[1:], *search.state.marks]} == {(0, 0, 0.3, 0.3)}


def test_shortlist_has_grades_pixels_and_features_of_reranker_view(image_directory):
    shortlists = []

    class Recording(Reranker):
        def view_parts(self):
            return Five(), Moments()

        def distances(self, shortlist):
            shortlists.append(shortlist)
            return shortlist.distances

    index = Index.build(write_patch_images(image_directory, range(6)), method="hsiao | recording(depth=4)")
    search = index.search("0.png")
    search.mark("1.png", "2.png")
    rows, (shortlist,) = search.ranking(4).rows, shortlists
    stored = index.features("five | moments").values
    assert (shortlist.grades.tolist(), shortlist.own) == ([1, 1, -1], 1)
    assert (shortlist.results.features == stored[rows]).all()
    assert (shortlist.examples.features == stored[:3]).all()
    assert (shortlist.results.pixels(8)[rows == 0] == shortlist.examples.pixels(8)[0]).all()


def test_invalid_distances_raise_error_naming_the_reranker(index):
    class WrongLength(Reranker):
        def distances(self, shortlist):
            return [0]

    with pytest.raises(
        PartError, match="reranker wrong_length failed: distances must return one finite number"
    ):
        index.search(QUERY, method="hsiao | wrong_length").top(1)


def test_contract_check_rejects_batch_dependent_reranker(reverse_reranker):
    class BatchDependent(Reranker):
        def distances(self, shortlist):
            return shortlist.distances / shortlist.distances.sum()

    check(reverse_reranker())
    with pytest.raises(ContractError, match="batch equals single"):
        check(BatchDependent())
