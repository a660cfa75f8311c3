"""Writes a release's fixture whose methods set the parameters that have since been renamed.

Run it with that release installed:

    python tests/releases/renamed_parameters/make.py tests/releases/renamed_parameters/COMMIT.zip
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

import cbirfw
from cbirfw import Index, load_plugin

METHODS = [
    "whole | moments + wavelet | kernel(sharpness=5.0, adaptation=0.5, loyalty=0.3)",
    "whole | mean_colour(sharpness=2.0) | custom_kernel(loyalty=0.5, scale=2.0)",
]
SWING_METHOD = "whole | moments + wavelet | swing(sharpness=4.0, adaptation=1.0)"


def write_tab(state, methods):
    from cbirfw.app.keeping import Keeper, Tab
    from cbirfw.app.work import Work

    work = Work(folder="images", state=state, wanted=methods[0], rival=methods[1], own_methods=methods)
    keeper = Keeper()
    keeper.save(Tab(folder="images", works={"images": work}))
    return keeper.token


def main(archive):
    load_plugin(Path(__file__).with_name("parts.py"))
    os.chdir(tempfile.mkdtemp())
    os.environ["CBIRFW_HOME"] = os.path.abspath("home")
    is_first_release = cbirfw.__version__ == "0.1.0"  # It has neither `swing` nor app tabs.
    methods = METHODS if is_first_release else [*METHODS, SWING_METHOD]
    Path("images").mkdir()
    for seed in range(12):
        pixels = np.random.default_rng(seed).integers(0, 256, (4, 6, 3), np.uint8)
        Image.fromarray(pixels).save(f"images/{seed}.png")
    index = Index.build("images", "index", methods[0])
    index.add(*methods)
    expected = {"distances": []}
    for number, method in enumerate(methods):
        search = index.search("0.png", method=method)
        search.mark(["1.png", "2.png"], "3.png")
        search.save(f"search-{number}.json")
        expected["distances"].append({hit.path: hit.distance for hit in search.top(len(index))})
    if not is_first_release:
        expected["token"] = write_tab(search.state, methods)
    Path("expected.json").write_text(json.dumps(expected))
    Path("index/writer.txt").unlink(missing_ok=True)
    shutil.make_archive(str(archive.with_suffix("")), "zip")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
