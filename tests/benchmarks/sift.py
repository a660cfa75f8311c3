"""Compare `sift` with OpenCV's SIFT in `detail`: mAP on logos and stamps, and CPU time for an image.

python -m tests.benchmarks.sift LOGOS WORK

LOGOS has images/ and boxes.csv, whose columns are image, class, xmin, ymin, xmax and ymax.
"""

import argparse
import csv
import json
import time
from collections import defaultdict
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from cbirfw import Index
from cbirfw.local import Sift
from cbirfw.local.sift_stages import rank_keypoints
from cbirfw.testing import check
from tests.benchmarks import stamps

PAGE_COUNT, QUERIES_PER_CLASS = 64, 5


class OpenCvSift(Sift):
    """OpenCV's keypoints and descriptors, with the image size, keypoint count and encoding of `sift`."""

    def select_keypoints(self, pixels, keypoints):
        return sorted(keypoints, key=lambda keypoint: -keypoint.response)[: self.keypoints]

    def detect(self, pixels):
        sift, grey = cv2.SIFT_create(), cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)
        if not (keypoints := sift.detect(grey)):
            return np.zeros((0, 4)), np.zeros((0, 128))
        keypoints, vectors = sift.compute(grey, self.select_keypoints(pixels, keypoints))
        # OpenCV's doubling of the image shifts keypoints by a quarter of a pixel.
        points = [(k.pt[0] + 0.25, k.pt[1] + 0.25, k.size / 2, np.radians(k.angle)) for k in keypoints]
        roots = np.sqrt(vectors / (vectors.sum(axis=1, keepdims=True) + 1e-9))
        return np.array(points), (roots * 5.5 - 0.1).clip(0, 1)


class HybridSift(OpenCvSift):
    """OpenCV's keypoints and descriptors, with the keypoint selection of `sift`."""

    def select_keypoints(self, pixels, keypoints):
        x, y, size, response = np.array([(*k.pt, k.size, k.response) for k in keypoints]).T
        order = rank_keypoints(pixels, (x + 1j * y) / max(pixels.shape[:2]), size / 2, response)
        return [keypoints[index] for index in order[: self.keypoints]]


def measure_cpu_milliseconds(detectors, directory):
    """Return each detector's mean CPU time on 12 images. The detectors take turns on each image."""
    times = []
    for path in sorted(directory.iterdir())[:12]:
        image = Image.open(path).convert("RGB")
        image.thumbnail((Sift().side,) * 2)
        for detector in detectors:
            start = time.process_time()
            detector.extract_packed(np.asarray(image))
            times.append(time.process_time() - start)
    return 1000 * np.reshape(times, (-1, len(detectors))).mean(axis=0)


def measure_logo_map(index, annotations):
    """Return the mAP of box queries from the first `QUERIES_PER_CLASS` images of each class."""
    boxes_by_class, average_precisions = defaultdict(dict), []
    for row in csv.DictReader(annotations.read_text().splitlines()):
        box = [float(row[column]) for column in ("xmin", "ymin", "xmax", "ymax")]
        boxes_by_class[row["class"]].setdefault(row["image"], box)
    for boxes in boxes_by_class.values():
        for name, box in list(boxes.items())[:QUERIES_PER_CLASS]:
            relative_box = np.divide(box, Image.open(index.folder / name).size * 2).clip(0, 1)
            hits = index.search(name, box=tuple(relative_box)).top(len(index))
            ranks = np.flatnonzero([hit.path in boxes for hit in hits if hit.path != name]) + 1
            average_precisions.append(np.mean(np.arange(1, len(ranks) + 1) / ranks))
    return np.mean(average_precisions)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("logos", type=Path)
    parser.add_argument("work", type=Path)
    options = parser.parse_args()
    cv2.setNumThreads(1)
    detectors = [Sift(), OpenCvSift(), HybridSift()]
    pages, truth = options.work / "pages", options.work / "pages.json"
    if not truth.exists():
        truth.write_text(json.dumps(stamps.write_pages(pages, PAGE_COUNT, 0.05, over_text=False)))
    stamp_boxes = json.loads(truth.read_text())
    for directory in (options.logos / "images", pages):
        print(directory.name, "ms of CPU:", measure_cpu_milliseconds(detectors, directory).round())
    for detector in detectors:
        check(detector)
        method = f"detail | {detector}"
        index = Index.build(pages, options.work / f"pages-{detector}", method)
        queries = [(name[0], index.search(name, box=box), name) for name, box in stamp_boxes.items()]
        print(
            detector,
            "stamps:",
            stamps.evaluate_queries(index, stamp_boxes, queries[: 2 * stamps.STAMP_COUNT]),
        )
        index = Index.build(options.logos / "images", options.work / f"logos-{detector}", method)
        print(detector, f"logos: mAP {measure_logo_map(index, options.logos / 'boxes.csv'):.3f}")


if __name__ == "__main__":
    main()
