"""Parts of the same name: plug-ins and built-ins, different kinds, and presets."""

import json
import sqlite3
import subprocess
import sys
import zipfile
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

import cloudpickle
import numpy as np
import pytest

from cbirfw import (
    Dataset,
    Descriptor,
    Index,
    InputError,
    Layout,
    Matcher,
    Method,
    Reranker,
    Transform,
    descriptors,
    evaluate,
    load_plugin,
)
from cbirfw.cli import main
from cbirfw.core.parts import REGISTRY
from cbirfw.core.plugins import get_parts_of_kind
from cbirfw.layouts import Whole
from cbirfw.matchers import SSD, Rocchio
from cbirfw.methods import resolve_method
from cbirfw.methods.method import _get_preset
from cbirfw.methods.presets import PRESETS
from cbirfw.methods.syntax import qualify_format_1_names
from cbirfw.testing import check
from tests.scenes import write_patch_images

HOOKS = {
    Layout: {"boxes": lambda self, image: [(0, 0, 1, 0.5)]},
    Descriptor: {"vector": lambda self, pixels: pixels.mean(axis=(0, 1))},
    Transform: {"apply": lambda self, features, fitted: replace(features, values=2 * features.values)},
    Matcher: {"distances": lambda self, query, features: np.abs(features - query).sum(axis=1)},
    Reranker: {"distances": lambda self, shortlist: shortlist.distances + 1},
}
TEMPLATES = {
    Layout: "{} | dct | ssd",
    Descriptor: "whole | {} | ssd",
    Transform: "whole | dct | {} | ssd",
    Matcher: "whole | dct | {}",
    Reranker: "whole | dct | ssd | {}",
}


def define_part(base, name, module=__name__):
    return type("Custom", (base,), {"__module__": module, "name": name, **HOOKS[base]})


def unregister_part(part_class):
    del REGISTRY[part_class.get_stored_name(), part_class.kind]


def get_part_classes(method):
    return [type(part) for part in (*method.view.parts, *method.ranking_parts)]


def assert_round_trip(method):
    assert Method.parse(str(method)) == method
    assert Method.parse(method.spelled_out()) == Method.parse_stored(method.spelled_out()) == method
    assert Method.parse_stored(method.get_stored_text()) == method


@pytest.fixture
def images(image_directory):
    return write_patch_images(image_directory, range(6))


@pytest.mark.parametrize("base", HOOKS, ids=lambda base: base.kind)
@pytest.mark.parametrize(
    "name", ["blend", "colour_layout", "kernel", "originals", "classic", "smart", "five"]
)
def test_plugin_takes_any_name_without_changing_presets(base, name):
    presets = {preset: Method.parse(preset) for preset in PRESETS}
    plugin = define_part(base, name)
    _get_preset.cache_clear()
    method = Method.parse(text := TEMPLATES[base].format(name))
    assert plugin in get_part_classes(method)
    assert str(method) == text
    assert_round_trip(method)
    for preset, expected in presets.items():
        assert Method.parse(preset) == Method.parse(f" {preset.upper()} ") == expected
        assert str(expected) == preset
        assert_round_trip(expected)


def test_parts_of_different_kinds_can_share_name(images):
    classes = [define_part(base, "mine") for base in HOOKS]
    method = Method.parse("mine | mine | mine | ssd | mine")
    assert get_part_classes(method) == [*classes[:3], SSD, classes[4]]
    assert_round_trip(method)
    assert_round_trip(Method.parse("whole + mine | dct + mine; mine | mine | unit | mine"))
    assert type(Method.parse("hsiao | mine").matcher) is classes[3]
    assert_round_trip(Method.parse("hsiao").model_copy(update={"rerankers": (classes[4](),)}))
    for part_class in classes:
        check(part_class())
    Index.build(images, method=method)
    assert Index.open(images).search("2.png").top(1)[0].path == "2.png"


def test_operator_selects_between_plugin_and_built_in(tmp_path):
    plugin = define_part(Descriptor, "unit")
    view = Method.parse("whole | dct + unit | unit").view
    assert type(view.descriptors[1]) is plugin and view.transforms[0].is_built_in()
    (file := tmp_path / "method.toml").write_text(
        'layout = "whole"\ndescriptors = ["dct", "unit"]\ntransforms = "unit"'
    )
    assert resolve_method(file).view == view


def test_ambiguous_method_text_is_rejected():
    _, matcher = (define_part(base, "first") for base in (Transform, Matcher))
    _, reranker = (define_part(base, "second") for base in (Matcher, Reranker))
    with pytest.raises(InputError, match=r"ambiguous.*first, second"):
        Method.parse("whole | dct | first | second")
    with pytest.raises(InputError, match="ambiguous"):  # An index could not read it back.
        Method.of(Whole(), descriptors.DCT(), matcher(), reranker())


def test_plugin_reranker_is_added_to_preset_with_built_in_of_same_name():
    plugin = define_part(Reranker, "originals")
    built_ins = Method.parse("classic").rerankers
    method = Method.parse("classic | originals")
    assert method.rerankers == (*built_ins, plugin())
    assert_round_trip(method)
    assert str(Method.parse("classic | cbirfw.originals(depth=0)")) == "classic | cbirfw.originals(depth=0)"


def test_plugin_and_built_in_of_same_name_have_separate_features(images):
    class ColourLayout(descriptors.ColourLayout):
        is_probed: ClassVar[bool] = False  # The identity alone must separate the two tables.

        def describe(self, images, boxes):
            return -super().describe(images, boxes)

    index = Index.build(images, method="whole | cbirfw.colour_layout")
    built_in = index.features().values
    assert built_in.any() and np.array_equal(index.features("whole | colour_layout").values, -built_in)
    both = index.features("whole | colour_layout + cbirfw.colour_layout").values
    assert np.array_equal(both, np.concatenate([-built_in, built_in], axis=-1))
    assert get_parts_of_kind("descriptor")["colour_layout"] is ColourLayout
    assert get_parts_of_kind("descriptor")["cbirfw.colour_layout"] is descriptors.ColourLayout


def test_index_and_saved_search_keep_built_ins_when_plugins_take_their_names(images, tmp_path, capsys):
    index = Index.build(images, method="whole | colour_layout | unit | kernel")
    (search := index.search("2.png")).save(saved := tmp_path / "search.json")
    expected = search.top(6)
    for base, name in (Descriptor, "colour_layout"), (Transform, "unit"), (Matcher, "kernel"):
        define_part(base, name)
    for reopened in Index.open(images), Index.build(images):
        assert reopened.method == index.method
        assert list(map(Method.parse, reopened.methods)) == [index.method]
        assert reopened.search("2.png").top(6) == reopened.resume(saved).top(6) == expected
    assert main(["info", str(images)]) == 0
    assert capsys.readouterr().out.count("whole | cbirfw.colour_layout | cbirfw.unit | cbirfw.kernel") == 2


def test_index_and_saved_search_never_substitute_built_in_for_missing_plugin(images, tmp_path):
    plugin = define_part(Descriptor, "colour_layout")
    Index.build(images, method="whole | colour_layout").search("2.png").save(
        saved := tmp_path / "search.json"
    )
    assert Index.open(images).features().values.shape == (6, 1, 3)
    unregister_part(plugin)
    index = Index.open(images)
    for action in lambda: index.search("2.png"), lambda: index.resume(saved), lambda: Index.build(images):
        with pytest.raises(InputError, match=r"'plugin\.colour_layout'.*--plugin"):
            action()


@pytest.mark.parametrize("open_index", [Index.open, Index.build])
def test_format_1_index_keeps_plugins_whose_names_became_built_in(tmp_path, open_index):
    """The fixture of release 0.1 is rewritten as if its plug-ins had had the names that 0.2 took."""
    releases = Path(__file__).with_name("releases")
    with zipfile.ZipFile(releases / "ee88b49.zip") as archive:
        archive.extractall(tmp_path)
    renames = {"brightest": "outline", "offset": "colour_layout", "cubed": "blend"}
    saved, default_method = tmp_path / "search-3.json", "whole + brightest | offset | ssd"
    source = (releases / "parts.py").read_text()
    with closing(sqlite3.connect(tmp_path / "index/catalogue.sqlite")) as database, database:
        database.execute("REPLACE INTO notes VALUES ('method', json_quote(?))", [default_method])
        database.execute(
            "UPDATE notes SET json = json_set(json, '$.method', ?) WHERE name = 'manifest'", [default_method]
        )
        for old, new in renames.items():
            for table in "notes", "tables":
                database.execute(f"UPDATE {table} SET json = replace(json, ?, ?)", [old, new])
            saved.write_text(saved.read_text().replace(old, new))
            source = source.replace(old.title(), new.title().replace("_", ""))
    (tmp_path / "parts.py").write_text(source)
    load_plugin(tmp_path / "parts.py")

    index = open_index(tmp_path / "images", tmp_path / "index")
    assert index.method == Method.parse("whole + plugin.outline | plugin.colour_layout | ssd")
    assert index.has_method(index.method) and index.has_method("whole | moments | plugin.blend | ssd")
    assert Method.parse_stored(index.resume(saved).state.method) == index.method
    assert not index.report or not index.report.extracted_count


def test_evaluate_compares_plugin_with_built_in_of_same_name(demo_directory, tmp_path):
    define_part(Matcher, "ssd")
    names = ["whole | moments | cbirfw.ssd", "whole | moments | ssd"]
    report = evaluate(demo_directory, names, queries=5, path=tmp_path / "index")
    assert list(json.loads(report.to_json())["methods"]) == names


def test_stored_text_of_plugin_is_unaffected_by_new_built_in():
    plugin = define_part(Descriptor, "novel")
    method = Method.parse("whole | novel")
    stored_text, identity = method.get_stored_text(), plugin().get_identity()
    built_in = define_part(Descriptor, "novel", module="cbirfw.descriptors.novel")
    try:
        assert Method.parse_stored(stored_text) == Method.parse("whole | novel") == method
        assert plugin().get_identity() == identity != built_in().get_identity()
        assert_round_trip(Method.of(Whole(), built_in()))
        unregister_part(plugin)
        with pytest.raises(InputError, match=r"'novel'.*--plugin"):
            Method.parse_stored(stored_text)
    finally:
        unregister_part(built_in)


def test_format_1_migration_qualifies_only_part_names():
    text = "whole | blend(outline='blend') + dct | blended | swing"
    assert (
        qualify_format_1_names(text) == "whole | plugin.blend(outline='blend') + dct | blended | plugin.swing"
    )


def test_two_plugins_of_one_kind_and_name_are_reported(caplog):
    first, second = (define_part(Descriptor, "mine", module) for module in ("first", "second"))
    assert "two plug-in modules define the descriptor 'mine'" in caplog.text
    with pytest.raises(InputError, match="two different descriptor classes are named 'mine'"):
        Method.of(Whole(), first(), second())


def test_check_command_reports_each_part_of_one_name(tmp_path, capsys):
    (file := tmp_path / "parts.py").write_text(
        "import cbirfw\n"
        "class Mine(cbirfw.Descriptor):\n    def vector(self, pixels): return [float('nan')]\n"
        "class Mine(cbirfw.Layout):\n    def boxes(self, image): return [(0, 0, 1, 1)]\n"
    )
    assert main(["check", str(file)]) != 0
    output = capsys.readouterr()
    assert (
        "mine (layout): ok" in output.out and "the contract checks failed for mine (descriptor)" in output.err
    )


def test_redefinition_with_empty_body_replaces_class():
    for base in SSD, Rocchio:

        class Mine(base):
            pass

        assert type(Method.parse("hsiao | mine").matcher) is Mine
        dynamic_class = type("Dynamic", (base,), {})
        assert type(Method.parse("hsiao | dynamic").matcher) is dynamic_class


def test_class_statement_with_forward_reference_is_registered():
    class Mine(Descriptor):
        _helper: DefinedLater | None = None

    class DefinedLater:
        pass

    assert get_parts_of_kind("descriptor")["mine"] is Mine


def test_unpickling_in_defining_process_keeps_latest_class():
    pickled = cloudpickle.dumps(stale := define_part(Descriptor, "mine")())
    latest = define_part(Descriptor, "mine")
    assert cloudpickle.loads(pickled) == stale
    assert get_parts_of_kind("descriptor")["mine"] is latest


def test_worker_process_resolves_names_of_unpickled_classes():
    class Global(Descriptor):  # Its skeleton class has a name that is a keyword.
        name = "colour_layout"

    methods = [
        Method.of(define_part(Layout, "five")(), Global(), descriptors.ColourLayout()),
        Method.of(define_part(Layout, "five")(), Global(), define_part(Matcher, "kernel")()),
    ]
    script = (
        "import pickle, sys; from cbirfw import Method\n"
        "for _ in range(2):\n"
        "    method, text = pickle.load(sys.stdin.buffer)\n"
        "    assert Method.parse_stored(text) == method and method.get_stored_text() == text\n"
        "    assert Method.parse('hsiao').box_view.layout.is_built_in()\n"
    )
    pickled = b"".join(cloudpickle.dumps((method, method.get_stored_text())) for method in methods)
    subprocess.run([sys.executable, "-c", script], input=pickled, check=True)


def test_parse_stored_asks_for_unloaded_plugin_that_has_a_preset_name():
    with pytest.raises(InputError, match=r"'tian'.*load it with --plugin"):
        Method.parse_stored("whole | tian | ssd")


def test_evaluation_cache_stays_a_cache_when_a_plugin_shadows_its_method(image_directory, tmp_path):
    write_patch_images(image_directory / "a", [0, 1])
    write_patch_images(image_directory / "b", [2, 3])
    (file := tmp_path / "labels.csv").write_text("image,class\na/0.png,a\na/1.png,a\nb/2.png,b\n")
    evaluate(Dataset.load(file, images=image_directory), "hsiao", path=tmp_path / "cache")

    class Whole(Layout):
        boxes = HOOKS[Layout]["boxes"]

    assert evaluate(image_directory, "hsiao", path=tmp_path / "cache").index.path == tmp_path / "cache"
