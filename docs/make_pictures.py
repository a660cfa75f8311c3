"""Draw the figures of methods.md from the demo collection: python docs/make_pictures.py [DESCRIPTOR ...]"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from cbirfw import Index, Method
from cbirfw.core.plugins import get_parts_of_kind
from cbirfw.demo import make_demo
from cbirfw.images import ImageDocument

OUTPUT_DIRECTORY = Path(__file__).parent / "images"
QUERY = "bus/bus-01.jpg"
LAYOUTS = ["whole", "five", "grid(3)", "grid(4, overlap=0.4)", "scene"]
DESCRIPTORS = [
    name for name, descriptor in get_parts_of_kind("descriptor").items() if descriptor.is_computed_from_pixels
]
NEIGHBOUR_COUNT = 4


def draw_layouts(index):
    figure = Figure((11, 2), layout="constrained")
    for axes, text in zip(figure.subplots(1, len(LAYOUTS)), LAYOUTS, strict=True):
        layout, image = Method.parse(f"{text} | dct").view.layout, index.preview(QUERY)
        axes.imshow(image, extent=(0, 1, 1, 0), aspect=image.height / image.width)
        boxes = layout.compute_boxes()
        central_index = np.argmin(np.abs(boxes[:, :2] + boxes[:, 2:] - 1).sum(axis=1))
        for number, (x0, y0, x1, y1) in enumerate(boxes):
            fill_colour = "#ffd40066" if number == central_index and len(boxes) > 1 else "none"
            axes.add_patch(
                Rectangle((x0, y0), x1 - x0, y1 - y0, fc=fill_colour, ec="#ffd400", lw=1.5, clip_on=False)
            )
        axes.set_title(text, family="monospace", size=11)
        axes.axis("off")
    return figure


def draw_descriptors(index, names):
    figure = Figure((11, 0.3 + 1.15 * len(names)), layout="constrained")
    rows = figure.subplots(
        len(names), 2 + NEIGHBOUR_COUNT, width_ratios=[0.7, 2.4, *[1] * NEIGHBOUR_COUNT], squeeze=False
    )
    for (input_axes, vector_axes, *neighbour_axes), name in zip(rows, names, strict=True):
        method = Method.parse(f"whole | {name} | ssd")
        side = method.view.descriptors[0].input_size
        input_axes.imshow(
            ImageDocument((index.folder / QUERY).read_bytes()).decode_square(side), interpolation="nearest"
        )
        input_axes.set(xticks=[], yticks=[])
        input_axes.set_ylabel(name, family="monospace", size=9)
        features, start = index.features(method), 0
        values = features.values[index.get_rows(QUERY)[0], 0]
        for group in features.groups:
            vector_axes.stairs(
                values[start : start + group.size], np.arange(group.size + 1) + start, fill=True
            )
            start += group.size
        for axes, hit in zip(
            neighbour_axes, index.search(QUERY, method=method).top(1 + NEIGHBOUR_COUNT)[1:], strict=True
        ):
            axes.imshow(index.preview(hit))
        for axes in vector_axes, *neighbour_axes:
            axes.axis("off")
    for axes, title in zip(rows[0], ["input", "vector, coloured by feature", "nearest images"], strict=False):
        axes.set_title(title, size=11)
    return figure


def main():
    with tempfile.TemporaryDirectory() as temporary_directory:
        index = Index.build(
            make_demo(Path(temporary_directory, "demo"), per_class=10),
            Path(temporary_directory, "index"),
            "hsiao",
        )
        figures = {
            "layouts": draw_layouts(index),
            "descriptors": draw_descriptors(index, sys.argv[1:] or DESCRIPTORS),
        }
        for name, figure in figures.items():
            figure.savefig(
                OUTPUT_DIRECTORY / f"{name}.jpg", dpi=100, pil_kwargs={"quality": 90, "subsampling": 0}
            )


if __name__ == "__main__":
    main()
