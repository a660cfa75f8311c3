"""Top-20 overlap of an updated index with a rebuilt one, after growth just below the refit threshold.

python tests/benchmarks/drift.py DIRECTORY [--method M]
"""

import argparse
import shutil
import tempfile
from pathlib import Path

import numpy as np
from timing import list_jpegs

from cbirfw import Index
from cbirfw.index.update.views import compute_refit_fraction

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("directory", type=Path)
parser.add_argument("--method", default="classic")
args = parser.parse_args()

files = np.random.default_rng(0).permutation(list_jpegs(args.directory))
with tempfile.TemporaryDirectory() as temporary_directory:
    (image_directory := Path(temporary_directory, "images")).mkdir()
    for batch in np.split(
        np.arange(len(files)), [round(len(files) * (1 - 0.85 * compute_refit_fraction(len(files))))]
    ):
        for number in batch:
            shutil.copy(files[number], image_directory / f"{number}.jpg")
        updated = Index.build(image_directory, Path(temporary_directory, "updated"), args.method)
    fresh = Index.build(image_directory, Path(temporary_directory, "fresh"), args.method)
    for box in None, (0.2, 0.3, 0.7, 0.8):
        ranking_pairs = [
            [index.search(hit, box=box).ranking(20).rows for index in (updated, fresh)]
            for hit in fresh.images(0, 300)
        ]
        print(f"box {box}: top-20 overlap {np.mean([np.isin(*pair) for pair in ranking_pairs]):.3f}")
