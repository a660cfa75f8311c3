"""The generator of the API reference, docs/make_reference.py."""

import inspect
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

import pytest

import cbirfw
from cbirfw.core.parts import get_registered_parts

COMPLETE_DOCSTRING = """Delete an index.

Args:
    index: its image directory,
        or its own directory.

>>> delete_index("photos")
"""


@pytest.fixture(scope="module")
def generator():
    spec = spec_from_file_location("make_reference", Path(__file__).parents[1] / "docs/make_reference.py")
    spec.loader.exec_module(module := module_from_spec(spec))
    return module


def test_reference_lists_every_exported_name_and_part_parameter(generator):
    pages = generator.Reference(generator.find_public_objects()).render_pages()
    sections = dict(section.split("\n", 1) for page in pages.values() for section in page.split("\n## ")[1:])
    assert sections.keys() >= set(cbirfw.__all__)
    for part in get_registered_parts():
        if part.is_built_in() and not inspect.isabstract(part):
            assert all(f"- `{name}: " in sections[part.__name__] for name in part.model_fields)


def test_render_docstring_formats_arguments_and_examples(generator):
    assert generator.render_docstring(COMPLETE_DOCSTRING) == (
        "Delete an index.\n\n**Args**\n\n- `index`: its image directory, or its own directory.\n\n"
        '```pycon\n>>> delete_index("photos")\n```'
    )


@pytest.mark.parametrize(
    ("docstring", "expected"),
    [
        (COMPLETE_DOCSTRING, []),
        (COMPLETE_DOCSTRING.replace(">>>", ""), ["delete_index lacks: example"]),
        (COMPLETE_DOCSTRING.replace("index:", "path:"), ["delete_index lacks: Args (index)"]),
        (None, ["delete_index lacks: docstring, Args (index), example"]),
    ],
    ids=["complete", "no example", "no argument", "no docstring"],
)
def test_reference_reports_gaps_in_function_docstring(generator, monkeypatch, docstring, expected):
    monkeypatch.setattr(cbirfw.delete_index, "__doc__", docstring)
    gaps = generator.Reference({"cbirfw.delete_index": cbirfw.delete_index}).gaps
    assert [message for *_, message in gaps if message.startswith("delete_index")] == expected


def test_reference_omits_private_member(generator, monkeypatch):
    monkeypatch.setattr(cbirfw.Index.drop, "__doc__", ":meta private:")
    page = generator.Reference({"cbirfw.Index": cbirfw.Index}).render_pages()["index.md"]
    assert "### Index.add\n" in page
    assert "### Index.drop\n" not in page


def test_check_reports_edited_page_without_rewriting_it(generator, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(generator, "OUTPUT_DIRECTORY", tmp_path)
    assert generator.main([]) == 0
    (tmp_path / "search.md").write_text("edited")
    assert generator.main(["--check"]) == 1
    output = capsys.readouterr().out
    assert "search.md: stale" in output
    assert output.endswith(" 1 stale pages\n")
    assert (tmp_path / "search.md").read_text() == "edited"


def test_search_signature_shows_aliases_by_name():
    signature = str(inspect.signature(cbirfw.Index.search))
    assert "mask: ImageLike | None" in signature
    assert "os.PathLike[str] | bytes" not in signature
