"""Run each page's ```python blocks in order, in a temporary directory where `photos` is a demo collection.

A block that a test cannot run, because it needs a model or a cluster, is fenced ```py instead.
"""

import re
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

import pytest

from cbirfw.demo import make_demo

ROOT = Path(__file__).parents[1]
CODE_BLOCK = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES_WITH_CODE = [
    pytest.param(page, marks=[pytest.mark.torch] if "import torch" in text else [])
    for page in PAGES
    if "```python" in (text := page.read_text("utf-8"))
]


@pytest.fixture(scope="module")
def photo_directory(tmp_path_factory):
    return make_demo(tmp_path_factory.mktemp("docs") / "photos", per_class=6)


@pytest.mark.parametrize("page", PAGES_WITH_CODE, ids=lambda page: page.name)
def test_manual_page_code_blocks_run(page, photo_directory, tmp_path, monkeypatch):
    shutil.copytree(photo_directory, tmp_path / "photos")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "page", module := ModuleType("page"))
    text, block_count = page.read_text("utf-8"), 0
    for block in CODE_BLOCK.finditer(text):
        padding = "\n" * text.count("\n", 0, block.start(1))  # Keeps the page's line numbers in tracebacks.
        if "import torch" not in block[1] or find_spec("torch"):  # torch is optional; CI installs it.
            exec(compile(padding + block[1], page, "exec"), vars(module))
        block_count += 1
    assert block_count == text.count("```python"), "a block is indented, or its fence is not closed"
