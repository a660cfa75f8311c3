"""Writes the fixture of a release: images, their index, saved searches, an app tab, and the expected results.

Run it with the release installed, under the oldest Python that the release supports:

    python tests/releases/make.py tests/releases/COMMIT.zip
"""

import json
import os
import shutil
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path

import numpy as np
from PIL import Image

from cbirfw import Index, load_plugin
from cbirfw.app.keeping import Keeper, Tab
from cbirfw.app.work import Work
from cbirfw.index.update import segments, views

METHODS = [
    "hsiao",
    "tian",
    "whole + scene | classic | join | pca(28) | unit | quantise; five | moments | standardise | kernel",
    "whole + brightest | offset | ssd",
    "whole | moments | cubed | ssd",
    "whole | imported(label='line') | kernel",
]
ALBUM_METHODS = ["classic", "detail"]


def make_image(seed):
    patches = np.random.default_rng(seed).integers(0, 256, (4, 6, 3), np.uint8)
    return Image.fromarray(patches).resize((24, 16), Image.Resampling.BICUBIC)


def write_images():
    Path("images/sub").mkdir(parents=True)
    for seed in range(6):
        make_image(seed).save(f"images/{seed}.png")
    shutil.copy("images/1.png", "images/sub/copy.png")
    make_image(6).save("images/pages.tif", save_all=True, append_images=[make_image(7)])
    Path("images/broken.jpg").write_text("not an image")
    (exif := Image.Exif())[0x013B] = "An Author"
    make_image(8).save("outside.png", exif=exif)


def iter_searches(index):
    for method in METHODS:
        yield index.search("0.png", method=method)
    for method in METHODS[:4]:
        yield index.search("0.png", box=(0, 0, 0.5, 0.5), match="any", method=method)
    yield index.search("outside.png", weights={"dc": 0.5}, within=["sub", "*.tif"])
    yield index.search("0.png", mask=np.eye(3), method="tian")


def write_album():
    """Write three result pages of dated photos, with an edited copy and an excluded file."""
    Path("album").mkdir()
    for seed in range(46):
        exif = Image.Exif()
        exif[0x0110] = f"Camera {seed % 2}"
        exif.get_ifd(0x8769)[0x9003] = f"{2019 + seed % 3}:06:21 10:11:12"
        make_image(100 + seed).resize((48, 32)).save(f"album/{seed:02}.jpg", exif=exif)
    make_image(100).resize((48, 32)).save("album/copy.png")
    make_image(99).save("album/private.png")


def list_paths(hits):
    return [hit.path for hit in hits]


def write_session():
    """Save a search on its second page, as a file and as an app tab; return its expected state."""
    views.MIN_IVFPQ_VECTORS, segments.MIN_SKETCH_ROWS = 500, 8  # A small index then has codes and sketches.
    write_album()
    index = Index.build("album", "album-index", "classic", exclude="private.png")
    index.duplicates()
    index.thumbnail("01.jpg")
    earlier = index.search("02.jpg").state
    search = index.search("outside.png", box=(0.1, 0.1, 0.7, 0.9), taken="2019..2021")
    search.state = earlier.start_query(search.state).change_filters(taken="2019..2021")
    search.mark([search.page()[1], ("03.jpg", (0.2, 0.2, 0.8, 0.8))], "04.jpg")
    search.refine()
    search.turn()
    page = list_paths(search.page())
    search.mark("05.jpg", learn=False)
    search.save("session.json")
    search.save("portable.json", portable=True)
    keeper = Keeper()
    keeper.save(Tab(folder="album", works={"album": Work(folder="album", state=search.state, name="vans")}))
    return {
        "token": keeper.token,
        "page": page,
        "marks": [[mark.path, mark.grade, mark.drawn] for mark in search.state.marks],
        "seen": list_paths(search.state.seen),
        "undo steps": len(search.state.earlier),
        "top": {name: list_paths(index.search("01.jpg", method=name).top(10)) for name in ALBUM_METHODS},
    }


def main(archive):
    load_plugin(Path(__file__).with_name("parts.py"))
    os.chdir(tempfile.mkdtemp())
    os.environ["CBIRFW_HOME"] = os.path.abspath("home")
    write_images()
    index = Index.build("images", "index", METHODS[0])
    index.add_features("line", index.paths, np.arange(len(index))[:, None] ** 2)
    index.add(*METHODS)
    expected = {}
    for number, search in enumerate(iter_searches(index)):
        unmarked = [asdict(hit) for hit in search.top(len(index))]
        search.mark({"2.png": 1, "sub/copy.png": 0.5}, "3.png")
        search.save(name := f"search-{number}.json")
        expected[name] = unmarked
    record = {"methods": METHODS, "before marks": expected, "session": write_session()}
    Path("expected.json").write_text(json.dumps(record))
    for file in Path().glob("*/writer.txt"):
        file.unlink()
    shutil.make_archive(str(archive.with_suffix("")), "zip")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
