"""Write release.zip: synthetic images, and the index that version 0.1 built of them with torch.

PYTHONPATH=CHECKOUT_OF_THE_RELEASE python tests/networks/make_release.py
"""

import os
import runpy
import shutil
import tempfile
from pathlib import Path

from PIL import Image

from cbirfw import Index

HERE = Path(__file__).resolve().parent

if __name__ == "__main__":
    drawing = runpy.run_path(HERE.parent / "models.py")["drawing"]
    os.chdir(tempfile.mkdtemp())
    os.mkdir("images")
    for name, shape in {"disc": ("ellipse", "red"), "square": ("rectangle", "blue")}.items():
        Image.fromarray(drawing(200, (*shape, (0.5, 0.5, 1, 1)))).save(f"images/{name}.png")
    Index.build("images", "index", "deep").add("text")
    os.unlink("index/writer.txt")
    shutil.make_archive(str(HERE / "release"), "zip")
