"""The example notebook, and the HTML representations that Jupyter displays."""

import ast
import copy
import json
import pickle
import tempfile
from pathlib import Path

from cbirfw import Index
from cbirfw.core import output as output_module
from tests.scenes import write_patch_images

NOTEBOOK = Path(__file__).parents[1] / "docs" / "example.ipynb"


def run_cell(cell, namespace):
    """Execute `cell` and, like Jupyter, return the HTML of its last expression."""
    *statements, last_statement = ast.parse("".join(cell["source"])).body
    exec(compile(ast.Module(statements, []), NOTEBOOK, "exec"), namespace)
    value = eval(compile(ast.Expression(last_statement.value), NOTEBOOK, "eval"), namespace)
    return value and value._repr_html_()


def test_example_notebook_runs_and_renders_thumbnails(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    namespace, cells = {}, json.loads(NOTEBOOK.read_text("utf-8"))["cells"]
    outputs = [run_cell(cell, namespace) for cell in cells if cell["cell_type"] == "code"]
    _, search, marked, _, duplicates, report, _ = outputs
    assert [output.count('<img src="data:image/') for output in outputs[:-1]] == [8, 21, 21, 5, 4, 2]
    assert search.count("<i ") > 1
    assert marked.count(output_module.RELEVANT_COLOUR) == len(namespace["buses"])
    assert "smaller.jpg" in duplicates and duplicates.count(">best<") == 2
    assert "<th>found/seen</th>" in report


def test_repr_html_escapes_paths_and_tolerates_deleted_file(image_directory):
    index = Index.build(write_patch_images(image_directory / '"><script>', range(2)).parent, method="hsiao")
    search = index.search(index.paths[0])
    (image_directory / index.paths[1]).unlink()
    for markup in search._repr_html_(), search.top(2)._repr_html_():
        assert "<script>" not in markup
        assert "&quot;&gt;&lt;script&gt;/1.png" in markup


def test_gallery_slices_copies_and_pickles_like_list(index):
    hits = index.search("bus/bus-01.jpg").top(120)
    assert hits[2:4] == [hits[2], hits[3]]
    assert hits[2:4]._repr_html_().count("<img") == 2
    assert "and 20 more" in hits._repr_html_()
    for duplicate in copy.deepcopy(hits), pickle.loads(pickle.dumps(hits)):
        assert (type(duplicate), duplicate) == (list, hits)
