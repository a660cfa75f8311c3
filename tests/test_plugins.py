"""Loading plug-ins, pickling them for workers, and fitted descriptors."""

import json
import pickle
import subprocess
import sys

import cloudpickle
import numpy as np
import pytest
from PIL import Image

from cbirfw import Descriptor, Index, InputError, Layout, Method, evaluate, load_plugin
from cbirfw.cli import main
from cbirfw.core.parts import REGISTRY
from cbirfw.core.plugins import get_parts_of_kind, load_entry_points
from cbirfw.descriptors import Moments
from cbirfw.layouts import Whole
from cbirfw.matchers import SSD
from cbirfw.testing import check
from tests.scenes import get_paths, make_patch_image, write_patch_images

PLUGIN_SOURCE = """\
import numpy as np
from cbirfw import Descriptor, Layout, Matcher

class Bands(Layout):
    n: int = 3

    def boxes(self, image):
        return [(0, i / self.n, 1, (i + 1) / self.n) for i in range(self.n)]

class MeanColour(Descriptor):
    def vector(self, pixels):
        return pixels.mean(axis=(0, 1))

class Manhattan(Matcher):
    def distances(self, query, features):
        return np.abs(features - query).sum(axis=1)
"""
METHOD = "bands(n=2) | mean_colour | manhattan"


@pytest.fixture
def plugin(tmp_path):
    (file := tmp_path / "my_parts.py").write_text(PLUGIN_SOURCE)
    return file


@pytest.fixture
def images(image_directory):
    return write_patch_images(image_directory, range(8))


def unregister_plugin_parts():
    for key in ("bands", "layout"), ("mean_colour", "descriptor"), ("manhattan", "matcher"):
        del REGISTRY[key]


def test_subclasses_are_usable_without_registration(images):
    exec(PLUGIN_SOURCE, namespace := {"__name__": "notebook"})
    method = Method.of(namespace["Bands"](2), namespace["MeanColour"](), namespace["Manhattan"]())
    assert str(method) == METHOD
    index = Index.build(images, method=method)
    vectors = index.features().values
    assert vectors.shape == (8, 2, 3)
    expected = np.sort(np.abs(vectors - vectors[3]).sum(axis=(1, 2)))
    assert [hit.distance for hit in index.search("3.png").top(8)] == pytest.approx(expected, rel=1e-5)


def test_matcher_with_only_distances_applies_relevance_feedback(plugin, images):
    load_plugin(plugin)
    search = Index.build(images, method=METHOD).search("3.png")
    farthest = search.top(8)[-1]
    search.mark(relevant=[farthest])
    distances = {hit.path: hit.distance for hit in search.top(8)}
    assert distances[farthest.path] == pytest.approx(farthest.distance / 2, rel=1e-4)


def test_commands_accept_plugin_file(plugin, images, demo_directory, capsys):
    def run_command(*arguments):
        capsys.readouterr()
        assert main([*map(str, arguments), "--plugin", str(plugin), "--json"]) == 0
        unregister_plugin_parts()
        return json.loads(capsys.readouterr().out)

    assert run_command("index", images, "--method", METHOD)["indexed"] == 8
    assert run_command("search", images, "--image", images / "5.png")[0]["path"] == "5.png"
    assert run_command("evaluate", demo_directory, "--method", METHOD, "--queries", 5)["baseline"] == METHOD


def test_entry_points_are_loaded_and_failure_is_logged(plugin, tmp_path, monkeypatch, caplog):
    (package := tmp_path / "my_parts-1.0.dist-info").mkdir()
    (package / "METADATA").write_text("Metadata-Version: 2.1\nName: my-parts\nVersion: 1.0\n")
    (package / "entry_points.txt").write_text("[cbirfw.plugins]\nmine = my_parts\nlost = my_parts.lost\n")
    monkeypatch.syspath_prepend(tmp_path)
    load_entry_points.cache_clear()
    try:
        assert str(Method.parse(METHOD)) == METHOD
    finally:
        sys.modules.pop("my_parts", None)
    assert "manhattan" in get_parts_of_kind("matcher")
    assert "the installed plug-in lost failed" in caplog.text


def test_index_and_saved_search_report_missing_plugin_without_importing_it(plugin, images, monkeypatch):
    load_plugin(plugin)
    Index.build(images, method=METHOD).search("3.png").save(saved := plugin.with_name("search.json"))
    unregister_plugin_parts()
    marker_file = plugin.with_name("marker_file")
    for module in plugin, plugin.with_name("bands.py"):
        module.write_text(f"open({str(marker_file)!r}, 'w').close()\n{PLUGIN_SOURCE}")
    monkeypatch.syspath_prepend(plugin.parent)
    monkeypatch.chdir(plugin.parent)

    index = Index.open(images)
    for action in lambda: index.search("3.png"), lambda: index.resume(saved):
        with pytest.raises(InputError, match=r"'bands'.*--plugin"):
            action()
    assert index.search("3.png", method="hsiao").top(1)[0].path == "3.png"
    assert not marker_file.exists()


def test_plugin_is_pickled_by_value(plugin):
    load_plugin(plugin)
    method = Method.parse(METHOD)
    with pytest.raises(pickle.PicklingError):  # Dask tries this first, and would send only the names.
        pickle.dumps(method)
    script = "import pickle, sys; print(pickle.load(sys.stdin.buffer).view.layout.compute_boxes().shape)"
    output = subprocess.check_output([sys.executable, "-c", script], input=cloudpickle.dumps(method))
    assert output.strip() == b"(2, 4)"
    assert pickle.loads(cloudpickle.dumps(method)) == Method.parse(METHOD)  # as a local scheduler does


@pytest.mark.parametrize("header", ["", "from __future__ import annotations"])
def test_plugin_with_deferred_annotations_loads_and_reaches_worker(plugin, header):
    plugin.write_text(
        f"{header}\n"
        "from typing import ClassVar, Literal\n"
        "from cbirfw.descriptors import Moments\n"
        "def halve(values: OnlyForTypeCheckers):\n"
        "    return values / 2\n"
        "class Tuned(Moments):\n"
        "    helper: ClassVar[OnlyForTypeCheckers | None] = None\n"
        "    mode: Literal['low', 'high'] = 'low'\n"
        "    def vector(self, pixels: OnlyForTypeCheckers) -> OnlyForTypeCheckers:\n"
        "        return halve(super().vector(pixels))\n"
    )
    load_plugin(plugin)
    pickled = cloudpickle.dumps(Method.parse("whole | tuned('high')"))
    script = "import pickle, sys; print(pickle.load(sys.stdin.buffer))"
    output = subprocess.check_output([sys.executable, "-c", script], input=pickled)
    assert output.strip() == b"whole | tuned(mode='high') | kernel"


def test_script_class_with_undefined_annotation_can_be_pickled():
    class Annotated(Moments):
        def vector(self, pixels: OnlyForTypeCheckers):  # noqa: F821
            return super().vector(pixels)

    assert pickle.loads(cloudpickle.dumps(Annotated())) == Annotated()


def test_plugin_edit_invalidates_stored_features(plugin, images):
    load_plugin(plugin)
    before = Index.build(images, method=METHOD).features().values
    plugin.write_text(PLUGIN_SOURCE.replace("pixels.mean(", "2 * pixels.mean("))
    load_plugin(plugin)
    assert Index.open(images).features().values == pytest.approx(2 * before)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("\n\n1 / 0", "line 3 failed: ZeroDivisionError"),
        ("def (", "SyntaxError"),
        ("import cbirfw\nclass Global(cbirfw.Layout): ...", "rename Global"),
    ],
)
def test_load_plugin_reports_error_in_one_line(plugin, code, message):
    plugin.write_text(code)
    with pytest.raises(InputError, match=message) as caught:
        load_plugin(plugin)
    assert "\n" not in str(caught.value)


def test_abstract_part_error_names_missing_hook():
    class Unfinished(Layout):
        n: int = 2

    with pytest.raises(InputError, match="unfinished must define boxes"):
        Method.parse("unfinished | dct")


def test_load_plugin_names_missing_file(tmp_path):
    with pytest.raises(InputError, match=r"absent\.py is not a Python file"):
        load_plugin(tmp_path / "absent.py")


@pytest.fixture
def codebook():
    """Return a descriptor class that needs fitting, and the list of samples that it is fitted on."""
    samples = []

    class Codebook(Descriptor):
        input_size = 16

        def fit(self, sample):
            samples.append(sample)
            return {"words": np.random.default_rng(0).choice(sample.reshape(-1, 3), 8).astype(float)}

        def vector(self, pixels):
            words = self.state["words"]
            nearest = np.square(pixels.reshape(-1, 1, 3) - words).sum(axis=2).argmin(axis=1)
            return np.bincount(nearest, minlength=len(words)) / len(nearest)

    return Codebook, samples


def test_descriptor_is_fitted_once_and_state_is_stored(codebook, images):
    descriptor_class, samples = codebook
    method = Method.of(Whole(), descriptor_class(), SSD())
    Index.build(images, method=method)
    write_patch_images(images, [8])
    Index.build(images)
    (hit,) = Index.open(images).search(make_patch_image(8, (48, 32))).top(1)
    assert (hit.path, hit.distance) == ("8.png", 0)
    assert [sample.shape for sample in samples] == [(8, 16, 16, 3)]
    check(descriptor_class())


def test_descriptor_is_refitted_when_collection_doubles(codebook, images):
    descriptor_class, samples = codebook
    Index.build(images, method=Method.of(Whole(), descriptor_class()))
    Index.build(write_patch_images(images, range(8, 16)))
    assert list(map(len, samples)) == [8, 16]


def test_evaluation_report_names_training_directory_of_descriptor(codebook, demo_directory, images, tmp_path):
    descriptor_class, samples = codebook
    methods = {
        "own": Method.of(Whole(), descriptor_class()),
        "other": Method.of(Whole(), descriptor_class(fit_on=images)),
    }
    report = evaluate(demo_directory, methods, queries=5, path=tmp_path / "index")
    assert list(map(len, samples)) == [120, 8]
    assert "In own, codebook was fitted on this collection." in str(report)
    assert json.loads(report.to_json())["methods"]["other"]["fitted_on"] == {"codebook": str(images)}


def test_fit_on_requires_directory_and_fittable_descriptor(codebook, images):
    with pytest.raises(InputError, match="not a directory"):
        Index.build(images, method=Method.of(Whole(), codebook[0](fit_on=images / "absent")))
    with pytest.raises(InputError, match="nothing to fit"):
        Method.of(Whole(), Moments(fit_on=images))


@pytest.mark.parametrize("matcher", ["ssd", "kernel"])
def test_saliency_layout_matches_object_at_any_position(image_directory, matcher):
    class Salient(Layout):
        def boxes(self, image):
            rows, columns = np.nonzero(image.any(axis=2) | ~image.any())
            corners = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
            return [np.divide(corners, len(image))]

    squares = {
        "query": ("red", 0, 0),
        "red": ("red", 96, 64),
        "blue": ("blue", 0, 0),
        "lime": ("lime", 32, 64),
    }
    for name, (colour, x, y) in squares.items():
        image = Image.new("RGB", (128, 128))
        image.paste(colour, (x, y, x + 32, y + 32))
        image.save(image_directory / f"{name}.png")
    check(Salient())

    index = Index.build(image_directory, method=f"whole + salient | moments | {matcher}")
    search = index.search("query.png", box=(0, 0, 0.25, 0.25))
    hits = search.top(2)
    assert get_paths(hits) == ["query.png", "red.png"]
    assert hits[1].box == (0.75, 0.5, 1, 0.75)
    search.mark(relevant=[hits[1]], irrelevant=["blue.png"])
    assert {mark.path: mark.box for mark in search.state.marks}["red.png"] == hits[1].box
    assert set(get_paths(search.top(2))) == {"query.png", "red.png"}
    assert set(get_paths(index.search("red.png", region="salient1").top(2))) == {"query.png", "red.png"}
