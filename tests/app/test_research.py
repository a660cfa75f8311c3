import pytest

from cbirfw import Hit, Index, Method, load_plugin
from cbirfw.app.drawing.query import heat
from cbirfw.core.parts import REGISTRY
from tests.app.page import Page
from tests.scenes import get_paths

BOX = [0.2, 0.2, 0.7, 0.8]
PLUGIN = """
from typing import Literal
from pydantic import Field
from cbirfw import Descriptor

class Tint(Descriptor):
    gain: float = Field(gt=0)
    mode: Literal["mean", "max"] = "mean"
    channels: tuple[int, ...] = (0, 1, 2)

    def vector(self, pixels):
        return self.gain * getattr(pixels, self.mode)(axis=(0, 1))[list(self.channels)]
"""


@pytest.fixture
def panel(page):
    page.use("Researcher's panel", True)
    return page


@pytest.fixture
def tint(tmp_path):
    (plugin := tmp_path / "tint.py").write_text(PLUGIN)
    load_plugin(plugin)


def sliders(page):
    return [node.attributes for node in page.root.all("input") if node.attributes.get("type") == "range"]


def test_weights_are_set_before_a_query_and_outlast_similar_a_box_and_another_method(index):
    page = Page(index.folder)
    page.use("Researcher's panel", True)
    page.use("Weight of colour", 0.2)
    page.search("bus/bus-01.jpg")
    page.use("Similar", within=page.tile(0))
    page.post(page.drawing(BOX))
    assert page.desk.search().state.weights == {"colour": 0.2}
    page.use("Hsiao 2010")
    page.use("Weight of dc", 0.5)
    page.use("Classic")
    assert (page.value("Weight of colour"), page.desk.state.weights) == ("0.2", {"colour": 0.2})
    page.use("Hsiao 2010")
    assert page.desk.state.weights == {"dc": 0.5}


def test_hsiao_has_four_sliders_that_show_what_was_learnt_and_cannot_all_be_zero(panel):
    panel.use("Hsiao 2010")
    before = panel.says("weights")
    panel.mark(0)
    panel.mark(1)
    panel.use("Refine")
    shares = panel.desk.search().weights["whole"]
    assert f"{shares['dc']:.0%} with the marks" in panel.says("weights") != before
    refusals = [panel.use(slider["aria-label"], 0) for slider in sliders(panel)]
    assert refusals == [None, None, None, "At least one weight must be above zero."]
    assert list(panel.desk.search().weights["whole"].values()) == [0, 0, 0, 1]


def test_a_rival_gets_the_same_question_and_outlasts_a_reload(panel, index):
    panel.use("Tian 2000")
    panel.post(panel.drawing(BOX))
    panel.use("Compare with", panel.options("Compare with")["Hsiao 2010"])
    expected = index.search(Hit("bus/bus-01.jpg"), box=BOX, match="same", method="hsiao").top(21)
    theirs = get_paths(panel.reloaded().desk.rival_search().page())
    assert theirs == [path for path in get_paths(expected) if path != "bus/bus-01.jpg"][:20]
    panel.use("Refine")
    assert not set(theirs) & set(get_paths(panel.hits))


def test_a_plugin_with_a_required_field_is_picked_tuned_and_built_on_request(small, tint):
    page = Page(small).search("0.png")
    page.use("Researcher's panel", True)
    page.use("Add a descriptor", "tint")
    assert "greater than 0" in page.use("tint: gain", "0")
    assert "write a number" in page.use("tint: gain", "two")
    page.use("tint: gain", "2")
    page.use("tint: mode", "max")
    page.use("tint: channels", "[0, 2]")
    page.use("Remove dct")
    page.use("Remove tint")
    assert "needs a descriptor" in page.says("error")
    assert str(page.desk.chosen.view) == "whole | tint(gain=2.0, mode='max', channels=[0, 2])"
    assert (str(page.desk.method()), len(page.hits), page.session.running) == ("hsiao", 7, [])
    page.use("Prepare it now")
    assert page.after_jobs().desk.method() == page.desk.chosen != Method.parse("hsiao")
    assert len(page.hits) == 7


def test_a_restart_without_the_plugin_keeps_the_marks(small, tint):
    Index.open(small).add(method := "whole | dct + tint(2)")
    page = Page(small).search("0.png")
    page.use("Researcher's panel", True)
    page.use("Text form", method)
    page.use("Weight of tint", 0.5)
    page.mark(0)
    del REGISTRY["tint", "descriptor"]
    restarted = page.reloaded()
    assert "--plugin" in restarted.says("notice")
    assert (len(restarted.desk.state.marks), len(restarted.hits)) == (1, 7)
    for _ in range(3):
        restarted.use("Undo")
        assert not restarted.says("error")


def test_rerankers_and_local_features_survive_editing(panel):
    panel.use("Detail")
    detail = Method.parse("detail")
    name = next(name for name, value in dict(detail.local_features).items() if type(value) is int)
    panel.use(f"sift: {name}".replace("_", " "), str(value := getattr(detail.local_features, name) // 2))
    panel.use("Matcher", "ssd")
    edited = panel.desk.chosen
    assert (edited.rerankers, getattr(edited.local_features, name)) == (detail.rerankers, value)
    panel.use("Remove verify")
    assert (panel.desk.chosen.verifier, panel.desk.chosen.matcher.name) == (None, "ssd")


def test_own_methods_are_named_by_how_they_differ(panel):
    for dims in (200, 201):
        panel.use("Text form", Method.parse("classic").spelled_out().replace("dims=384", f"dims={dims}"))
    titles = [title for title in panel.options("Compare with") if title[0].isdigit()]
    assert titles == ["1. Classic with pca(dims=200)", "2. Classic with pca(dims=201)"]


def test_an_own_method_in_the_index_is_offered(small):
    Index.open(small).add("whole | histogram | ssd")
    (page := Page(small)).use("1. whole | histogram | ssd")
    assert str(page.desk.method()) == "whole | histogram | ssd"


def test_the_heat_map_comes_on_with_the_first_lesson_and_once_off_stays_off(page):
    page.use("Tian 2000")
    assert not page.root.all("heat")
    page.mark(0)
    page.use("Refine")
    assert len(page.root.all("heat")) == 9
    page.use("Heat map", False)
    page = page.reloaded()
    page.mark(0)
    page.use("Refine")
    assert not page.root.all("heat")


def test_regions_with_the_same_box_add_up_in_the_heat_map():
    boxes = {"upper_left": (0, 0, 0.5, 0.5), "r1c1/2": (0, 0, 0.5, 0.5), "r1c2/2": (0.5, 0, 1, 0.5)}
    shares = heat(boxes, {"upper_left": 0.25, "r1c1/2": 0.5, "r1c2/2": 0.25})
    assert shares == {(0, 0, 0.5, 0.5): 0.75, (0.5, 0, 1, 0.5): 0.25}
