"""Time the presets that run a network: indexing beside plain transformers, and a search as a whole process.

python tests/benchmarks/deep_speed.py DIRECTORY
"""

import argparse
import shutil
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from timing import list_jpegs, run_python, time_interleaved
from transformers import AutoModel

from cbirfw import Index
from cbirfw.descriptors import Siglip, Vit

BATCH_SIZE = 8  # the fastest for plain transformers on a CPU
BASELINES = {"deep": Vit(), "smart": Siglip(), "text": Siglip()}
"""For each preset, the model that it is timed against."""


def time_transformers(network, paths):
    """Return the seconds that the unmodified image encoder takes: float32, 224 px, all cores."""
    model = AutoModel.from_pretrained(network.checkpoint.directory)
    encoder = getattr(model, "vision_model", model)
    start = time.perf_counter()
    with torch.inference_mode():
        for offset in range(0, len(paths), BATCH_SIZE):
            images = [
                Image.open(path).convert("RGB").resize((224, 224)) for path in paths[offset:][:BATCH_SIZE]
            ]
            encoder(torch.tensor(network.checkpoint.normalize_pixels(np.array(images))).permute(0, 3, 1, 2))
    return time.perf_counter() - start


def copy_images(paths, directory):
    directory.mkdir()
    for number, path in enumerate(paths):
        shutil.copyfile(path, directory / f"{number}.jpg")
    return directory


def compare_indexing(preset, directory, plain_images):
    paths, baseline = list_jpegs(directory), BASELINES[preset]
    baseline_rate = len(paths[:plain_images]) / time_transformers(baseline.network, paths[:plain_images])
    start = time.perf_counter()
    Index.build(directory, directory.with_name(preset), preset)
    rate = len(paths) / (time.perf_counter() - start)
    ratio = rate / baseline_rate
    print(f"{preset}: {rate:.1f} images/s, plain {baseline.model} {baseline_rate:.1f}: {ratio:.1f}x")


def compare_search_time(preset, directory):
    def make_search_command(method, *query):
        return lambda: run_python(
            "-m", "cbirfw", "search", directory, "--index", directory.with_name(method), *query
        )

    Index.build(directory, directory.with_name("classic"), "classic")
    classic_seconds, text_seconds = time_interleaved(
        make_search_command("classic", "--image", "0.jpg"), make_search_command(preset, "--text", "a red bus")
    )
    ratio = text_seconds / classic_seconds
    print(f"{preset}: search --text {text_seconds:.2f} s, classic {classic_seconds:.2f} s: {ratio:.1f}x")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--images", type=int, default=500, help="the number of JPEGs to index")
    parser.add_argument("--plain-images", type=int, default=96, help="the number that transformers encodes")
    parser.add_argument("--presets", nargs="+", choices=BASELINES, default=["deep", "smart"])
    args = parser.parse_args()
    for descriptor in BASELINES.values():
        descriptor.prepare(None)
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = copy_images(
            list_jpegs(args.directory)[: args.images], Path(temporary_directory, "images")
        )
        print(f"{len(list_jpegs(directory))} images, {torch.get_num_threads()} cores")
        for preset in args.presets:
            compare_indexing(preset, directory, args.plain_images)
            if BASELINES[preset].supports_text:
                compare_search_time(preset, directory)


if __name__ == "__main__":
    main()
