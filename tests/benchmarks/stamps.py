"""How well `detail` finds a small stamp on scanned pages of text.

python -m tests.benchmarks.stamps WORK [--share 0.05] [--pages 80] [--over-text]
"""

import argparse
import json
from pathlib import Path

import numpy as np
from PIL import ImageOps

from cbirfw import Index
from cbirfw.core.boxes import compute_iou
from tests import pages

STAMP_COUNT = 8


def draw_stamp(number):
    """Return stamp `number`. The first half are in colour, and the rest are black."""
    motif = pages.make_logo(100 + number)
    return motif if number < STAMP_COUNT // 2 else ImageOps.autocontrast(motif.convert("L")).convert("RGB")


def write_pages(directory, count, size_fraction, over_text):
    """Write pages with one stamp each, at a random position and angle. Return the boxes by file name."""
    boxes = {}
    directory.mkdir(parents=True)
    for seed in range(count):
        rng, name, page = (
            np.random.default_rng(seed),
            f"{seed % STAMP_COUNT}-{seed}.jpg",
            pages.make_letter(seed),
        )
        boxes[name] = pages.add_stamp(page, draw_stamp(seed % STAMP_COUNT), rng, size_fraction, over_text)
        pages.simulate_scan(page, rng).save(directory / name)
    return boxes


def evaluate_queries(index, boxes, queries):
    """Return a summary line for `queries`: tuples of (stamp number, search, source page or None)."""
    precisions, outlined, verified = [], [], []
    for motif, search, source in queries:
        hits = [hit for hit in search.top(len(index)) if hit.path != source]
        is_relevant = np.array([hit.path.startswith(f"{motif}-") for hit in hits])
        precisions.append((is_relevant.cumsum() / np.arange(1, len(hits) + 1))[is_relevant].mean())
        relevant_hits = [
            hit for hit, is_hit_relevant in zip(hits, is_relevant, strict=True) if is_hit_relevant
        ]
        outlined += [
            compute_iou(np.array(hit.box), np.array(boxes[hit.path])) >= 0.5 for hit in relevant_hits
        ]
        verified += [
            is_hit_relevant for hit, is_hit_relevant in zip(hits, is_relevant, strict=True) if hit.verified
        ]
    return (
        f"mAP {np.mean(precisions):.3f}, outlined {np.mean(outlined):.3f}, "
        f"verified {sum(verified)} of {len(outlined)} and {len(verified) - sum(verified)} wrongly"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("--share", type=float, default=0.05, help="stamp size / the page's shorter side")
    parser.add_argument("--pages", type=int, default=80)
    parser.add_argument("--over-text", action="store_true", help="let the text run through the stamps")
    parser.add_argument("--method", default="detail")
    options = parser.parse_args()
    directory = options.work / f"pages-{options.pages}-{options.share}-{options.over_text}"
    if not (ground_truth_path := directory.with_name(f"{directory.name}.json")).exists():
        ground_truth_path.write_text(
            json.dumps(write_pages(directory, options.pages, options.share, options.over_text))
        )
    boxes = json.loads(ground_truth_path.read_text())
    index = Index.build(directory, options.work / f"index-{directory.name}", options.method)
    design_queries = [(motif, index.search(draw_stamp(motif)), None) for motif in range(STAMP_COUNT)]
    print("by the stamp's design:", evaluate_queries(index, boxes, design_queries))
    box_queries = [
        (name[0], index.search(name, box=box), name) for name, box in list(boxes.items())[: 2 * STAMP_COUNT]
    ]
    print("by a box on a page:   ", evaluate_queries(index, boxes, box_queries))


if __name__ == "__main__":
    main()
