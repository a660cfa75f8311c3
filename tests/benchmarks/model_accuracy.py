"""Compare the 8-bit image encoders with transformers in float32: cosines, and CPU time on one core.

python tests/benchmarks/model_accuracy.py DIRECTORY
"""

import argparse
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from timing import list_jpegs
from transformers import AutoModel

from cbirfw.networks import load_model
from cbirfw.networks.hub import BUILT_IN_REVISIONS
from cbirfw.transforms.scaling import l2_normalize


def time_per_image(function, images):
    """Return the L2-normalised outputs for one image at a time, and the median CPU milliseconds."""
    outputs, times = [], []
    for image in images:
        start = time.process_time()
        outputs.append(function(image[None]))
        times.append(time.process_time() - start)
    return [
        l2_normalize(np.concatenate(batches)) for batches in zip(*outputs, strict=True)
    ], 1000 * np.median(times)


def compare_encoders(model, paths):
    network = load_model(model)
    module = AutoModel.from_pretrained(network.checkpoint.directory).requires_grad_(False)
    side = network.vision_config.image_size if network.text_config else 12 * network.patch_size
    images = [np.asarray(Image.open(path).convert("RGB").resize((side, side))) for path in paths]
    patch_count = (side // network.patch_size) ** 2

    def encode_with_onnx(image):
        prefix_tokens, patches = network.encode_images(image)
        whole = (
            network.pool_regions(patches, np.ones((1, 1, *patches.shape[1:3])))
            if network.text_config
            else prefix_tokens
        )
        return whole[:, 0], patches.reshape(patch_count, -1)

    def encode_with_torch(image):
        pixels = torch.tensor(network.checkpoint.normalize_pixels(image)).permute(0, 3, 1, 2)
        output = getattr(module, "vision_model", module)(pixels)
        return output.pooler_output, output.last_hidden_state[0, -patch_count:]

    (quantised, onnx_ms), (exact, torch_ms) = (
        time_per_image(encode_with_onnx, images),
        time_per_image(encode_with_torch, images),
    )
    whole, patch = ((a * b).sum(axis=1).mean() for a, b in zip(quantised, exact, strict=True))
    cosines = f"image {whole:.3f}, patch {patch:.3f}"
    print(f"{model} at {side} px: {cosines}; {onnx_ms:.0f} ms, torch {torch_ms:.0f} ms")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--images", type=int, default=20)
    parser.add_argument("--models", nargs="+", default=BUILT_IN_REVISIONS)
    args = parser.parse_args()
    torch.set_num_threads(1)
    paths = list_jpegs(args.directory)
    for model in args.models:
        compare_encoders(model, paths[:: max(1, len(paths) // args.images)][: args.images])


if __name__ == "__main__":
    main()
