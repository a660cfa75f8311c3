"""The preset `smart`, with tiny randomly initialised models instead of the pretrained ones."""

import threading

import numpy as np
import pytest

from cbirfw import Index, InputError, Method, SearchState
from cbirfw.core.boxes import FULL_BOX
from cbirfw.descriptors import ColourLayout, Meaning, Siglip
from cbirfw.methods.presets import PRESETS
from cbirfw.networks import PretrainedModel
from cbirfw.parallel.workers import get_thread_pool
from cbirfw.rerankers import Outline
from cbirfw.testing import check
from cbirfw.transforms.scaling import l2_normalize
from tests.models import LOWER_RIGHT, UPPER_LEFT, draw_shapes, save_model
from tests.scenes import get_paths, make_patch_image, write_patch_images

pytestmark = pytest.mark.torch

BOX = (0.1, 0.2, 0.6, 0.7)
QUERIES = {
    "image": {"image": "3.png"},
    "box": {"image": "3.png", "box": BOX},
    "text": {"text": "a red bus"},
    "image and text": {"image": "3.png", "text": "blue"},
    "box and text": {"image": "3.png", "box": BOX, "text": "blue"},
    "text in any region": {"text": "blue", "match": "any"},
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {kind: save_model(tmp_path_factory.mktemp(kind), kind) for kind in ("siglip", "dinov2")}


@pytest.fixture(scope="module")
def smart_index(tmp_path_factory, models):
    text = PRESETS["smart"].replace("meaning + vit", "meaning({siglip!r}) + vit({dinov2!r})".format(**models))
    text = text.replace("outline(7)", f"outline(7, {models['dinov2']!r})")
    return Index.build(write_patch_images(tmp_path_factory.mktemp("images"), range(60)), method=text)


@pytest.fixture
def encoded_model_types(monkeypatch):
    """The model type of each forward pass on an image."""
    model_types, encode_images = [], PretrainedModel.encode_images
    monkeypatch.setattr(
        PretrainedModel,
        "encode_images",
        lambda model, images: (
            model_types.extend([model.model_type] * len(images)) or encode_images(model, images)
        ),
    )
    return model_types


def test_smart_parts_pass_check(models):
    for part in (Meaning(models["siglip"]), ColourLayout(), Outline(model=models["dinov2"])):
        check(part)


def test_smart_supports_text_and_prints_as_preset_name():
    assert Method.parse("smart").supports_text and str(Method.parse(PRESETS["smart"])) == "smart"


@pytest.mark.parametrize("kind", QUERIES)
def test_smart_serves_each_query_type_and_marks_refine_it(smart_index, kind):
    views, search = smart_index.views, smart_index.search(**QUERIES[kind])
    hits = search.top(10)
    assert smart_index.views == views and all(hit.box == FULL_BOX for hit in hits) == (kind == "image")
    relevant_hit, *_, irrelevant_hit = (hit for hit in reversed(hits[2:]) if hit.path != "3.png")
    search.mark(relevant=relevant_hit, irrelevant=irrelevant_hit.path)
    refined_hits = search.top(60)
    assert get_paths(refined_hits).index(relevant_hit.path) < 3 and get_paths(refined_hits).index(
        irrelevant_hit.path
    ) > hits.index(irrelevant_hit)
    assert not any(mark.drawn for mark in search.state.marks)
    assert smart_index.resume(SearchState.from_json(search.state.to_json())).top(60) == refined_hits


def test_smart_weights_image_and_text_equally(smart_index):
    searches = (
        smart_index.search("3.png"),
        smart_index.search(text="blue"),
        smart_index.search("3.png", text="blue"),
    )
    distances = [ranking.distances[ranking.rows.argsort()] for ranking in (s.ranking(60) for s in searches)]
    image_correlation, text_correlation = np.corrcoef(distances)[2, :2]
    assert image_correlation == pytest.approx(text_correlation, abs=0.02) and text_correlation > 0.6


def test_text_query_weights_only_meaning_until_image_is_marked(smart_index):
    search = smart_index.search(text="a red bus")
    assert search.weights == {"whole": {"meaning": 1, "shape": 0, "colour": 0, "texture": 0, "layout": 0}}
    search.mark("3.png")
    assert all(search.weights["whole"].values()) and search.weights["whole"]["meaning"] > 0.7


def test_smart_text_ranking_correlates_with_siglip(smart_index, models):
    siglip = Siglip(models["siglip"])
    similarities = smart_index.features(f"whole | siglip({siglip.model!r})").values[:, 0] @ siglip.embed_text(
        "a red bus"
    )
    ranking = smart_index.search(text="a red bus").ranking(60)
    assert np.corrcoef(similarities[ranking.rows], ranking.distances)[0, 1] < -0.7


def test_truncated_text_gives_one_notice(smart_index, caplog):
    assert smart_index.search(text="a red bus").notices == []
    (notice,) = smart_index.search(text="bus " * 99).notices
    assert "the text is cut" in notice and caplog.messages == [notice]


def test_box_view_without_text_support_rejects_text_with_box(smart_index, models):
    method = f"whole | meaning({models['siglip']!r}); five | moments"
    with pytest.raises(InputError, match="cannot search by text and a box at once"):
        smart_index.search(**QUERIES["box and text"], method=method)


def test_smart_encodes_indexed_image_once_box_twice_and_no_image_for_text(
    smart_index, image_directory, encoded_model_types
):
    smart_index.search(text="a red bus").top(20)
    assert encoded_model_types == []
    smart_index.search("3.png", box=BOX).top(20)
    assert sorted(encoded_model_types) == ["dinov2"] * 2 + ["siglip"] * 2
    index = Index.build(write_patch_images(image_directory, range(3)), method=smart_index.method)
    write_patch_images(image_directory, range(3, 8))
    encoded_model_types.clear()
    Index.build(index.folder)
    assert sorted(encoded_model_types) == ["dinov2"] * 5 + ["siglip"] * 5


@pytest.mark.parametrize("box", [(0, 0, 1e-9, 1e-9), (0.999, 0, 1, 1), (0, 0, 1, 0.999)])
def test_smart_accepts_extreme_boxes(smart_index, box):
    assert len(smart_index.search(make_patch_image(1, (3, 2)), box=box).top(5)) == 5


def test_meaning_of_whole_image_equals_siglip_embedding(models):
    images, boxes = draw_shapes(64, ("ellipse", "red", UPPER_LEFT))[None], np.array([[FULL_BOX, LOWER_RIGHT]])
    meaning_vectors, siglip_vectors = (
        l2_normalize(kind(models["siglip"]).describe(images, boxes))[0] for kind in (Meaning, Siglip)
    )
    assert (
        meaning_vectors[0] @ siglip_vectors[0] == pytest.approx(1, abs=1e-5)
        and meaning_vectors[1] @ meaning_vectors[0] < 0.999
    )


def test_colour_layout_of_box_equals_crop_and_depends_on_position():
    left, right = (draw_shapes(64, ("rectangle", "red", box)) for box in (UPPER_LEFT, LOWER_RIGHT))
    layout = ColourLayout()
    boxed = layout.describe(left[None], np.array([[UPPER_LEFT]]))[0, 0]
    assert boxed == pytest.approx(layout.vector(left[:32, :32]), abs=0.05)
    difference = np.abs(layout.vector(left) - layout.vector(right))
    assert difference[:3].max() < 0.01 and difference.max() > 0.5


def test_box_searches_on_all_pool_threads_do_not_deadlock(smart_index):
    """As in an evaluation. A search that submitted work to the same pool would deadlock."""
    workers = get_thread_pool()
    barrier = threading.Barrier(workers.worker_count)

    def search(_):
        barrier.wait()
        return smart_index.search("3.png", box=(0.1, 0.2, 0.6, 0.9)).top(3)

    expected = smart_index.search("3.png", box=(0.1, 0.2, 0.6, 0.9)).top(3)
    assert list(workers.map(search, range(workers.worker_count))) == [expected] * workers.worker_count
