"""An edit to a plug-in transform is detected, and another version of Python is not mistaken for one."""

import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from cbirfw import Index, Transform, load_plugin
from cbirfw.index.storage import views
from tests.scenes import write_patch_images

METHOD = "whole | moments | standardise | centred | quantise | ssd"
RELEASES = Path(__file__).with_name("releases")


def compute_mean(self, sample):
    return {"centre": sample.values.mean(axis=(0, 1)) + 1}


def compute_median(self, sample):
    return {"centre": np.median(sample.values, axis=(0, 1)) + 1}


def draw_random_centre(self, sample):
    return {"centre": np.random.default_rng().random(sample.values.shape[-1], np.float32)}


def define_transform(fit, factor=1):
    def apply(self, features, fitted):
        return replace(features, values=factor * (features.values - fitted.get("centre", 0)))

    type("Centred", (Transform,), {"__module__": __name__, "apply": apply} | ({"fit": fit} if fit else {}))


@pytest.fixture
def images(image_directory):
    return write_patch_images(image_directory, range(8))


@pytest.fixture
def switch_interpreter(monkeypatch):
    """Call it to change the interpreter's tag and every bytecode checksum, as another Python would."""

    def switch():
        hash_code = views._hash_code
        monkeypatch.setattr(views, "_INTERPRETER_TAG", "cpython-399:")
        monkeypatch.setattr(views, "_hash_code", lambda code: hash_code(code)[::-1])

    return switch


@pytest.mark.parametrize("fit", [compute_mean, draw_random_centre, None])
def test_unedited_transform_is_current_under_other_interpreter(images, switch_interpreter, fit):
    define_transform(fit)
    expected = Index.build(images, method=METHOD).features().values
    switch_interpreter()
    index = Index.open(images)
    assert np.array_equal(index.features().values, expected) and index.report is None


@pytest.mark.parametrize("changes_interpreter", [False, True])
@pytest.mark.parametrize(("fit", "factor"), [(compute_median, 1), (None, 1), (compute_mean, 2)])
def test_transform_edit_is_detected(images, switch_interpreter, changes_interpreter, fit, factor):
    define_transform(compute_mean)
    Index.build(images, method=METHOD)
    if changes_interpreter:
        switch_interpreter()
    define_transform(fit, factor)
    assert not Index.open(images).has_method(METHOD)
    assert not Index.build(images).report.extracted_count and Index.open(images).has_method(METHOD)


def test_open_does_not_refit_after_update_under_other_interpreter(images, switch_interpreter):
    calls = []
    define_transform(lambda self, sample: calls.append(1) or compute_mean(self, sample))
    Index.build(images, method=METHOD)
    switch_interpreter()
    Index.build(images)
    calls.clear()
    assert Index.open(images).has_method(METHOD) and not calls


@pytest.mark.parametrize("archive", sorted(RELEASES.glob("*.zip")), ids=lambda archive: archive.stem)
def test_released_index_is_current_until_transform_is_edited(archive, tmp_path):
    with zipfile.ZipFile(archive) as files:
        files.extractall(tmp_path)
    source, method = (RELEASES / "parts.py").read_text(), "whole | moments | cubed | ssd"
    for exponent, is_current in ("**3", True), ("**2", False):
        (tmp_path / "parts.py").write_text(source.replace("**3", exponent))
        load_plugin(tmp_path / "parts.py")
        assert Index.open(tmp_path / "images", tmp_path / "index").has_method(method) == is_current
