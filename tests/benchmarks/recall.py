"""The default search's recall of the exact top 20, for each kind of search.

python tests/benchmarks/recall.py DIRECTORY [--index DIR] [--method M] [--queries N] [--text WORDS...]

The directory has been indexed. Rare queries are the images, of 1,000, that are furthest from their tenth hit.
"""

import argparse
from pathlib import Path

import numpy as np
from make_crops import sample_boxes

from cbirfw import Index


def simulate_feedback(index, image, pages, **options):
    """Return a search after `pages` marked pages. The 200 neighbours of its tenth hit are relevant."""
    search = index.search(image, **options)
    expected = {hit.path for hit in index.search(search.top(10)[-1], **options).top(200)}
    for _ in range(pages):
        page = search.top(20, unmarked=True)
        search.mark(
            [hit for hit in page if hit.path in expected], [hit for hit in page if hit.path not in expected]
        )
    return search


def mark_clusters(index, seed_images, **options):
    """Return a search by the first of `seed_images`, whose user expects the 200 nearest images of each.

    The first 10 of each are marked, and then one page of results.
    """
    neighbour_lists = [index.search(image, **options).top(200) for image in seed_images]
    expected = {hit.path for hits in neighbour_lists for hit in hits}
    search = index.search(seed_images[0], **options)
    search.mark(
        [(hit, hit.box) if "box" in options else hit for hits in neighbour_lists for hit in hits[:10]]
    )
    page = search.top(20, unmarked=True)
    search.mark(
        [hit for hit in page if hit.path in expected], [hit for hit in page if hit.path not in expected]
    )
    return search


def compute_recall(search):
    return np.isin(*(search.ranking(20, unmarked=True, exact=exact).rows for exact in (True, False))).mean()


def generate_searches(index, method, count, texts):
    rng = np.random.default_rng(1)
    sample = index.get_hits(rng.choice(len(index), min(len(index), max(1000, count)), replace=False))
    images, boxes = sample[:count], sample_boxes(rng, count)
    outliers = sorted(sample, key=lambda hit: -index.search(hit, method=method).top(10)[-1].distance)[:count]
    directories = sorted({path.rpartition("/")[0] for path in index.paths[::50]} - {""})
    features = list(next(iter(index.search(images[0], method=method).weights.values())))

    def start_searches(queries, **options):
        return (index.search(query, method=method, **options) for query in queries)

    yield "whole image", start_searches(images)
    yield "rare image", start_searches(outliers)
    yield "one feature alone", start_searches(images, weights=dict.fromkeys(features[1:], 0))
    yield "box", (index.search(i, box=box, method=method) for i, box in zip(images, boxes, strict=True))
    if len(directories) >= 30:
        yield "a thirtieth of the directories", start_searches(images, within=directories[::30])
        yield "the same with a box", start_searches(images, within=directories[::30], box=boxes[0])
    for pages in 1, 5:
        yield (
            f"{20 * pages} marks",
            (simulate_feedback(index, i, pages, method=method) for i in images[: count // 2]),
        )
    yield (
        "box, 20 marks",
        (simulate_feedback(index, i, 1, method=method, box=boxes[0]) for i in images[: count // 10]),
    )
    for cluster_count in 2, 4, 8:
        groups = [
            index.get_hits(rng.choice(len(index), cluster_count, replace=False)) for _ in images[: count // 2]
        ]
        yield f"{cluster_count} query images", start_searches(list(group) for group in groups)
        yield (
            f"marks in {cluster_count} clusters",
            (mark_clusters(index, group, method=method) for group in groups),
        )
        yield (
            "the same with a box",
            (mark_clusters(index, group, method=method, box=boxes[0]) for group in groups[: count // 4]),
        )
    if texts:
        yield "text", (index.search(text=text, method=method) for text in texts)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--index", type=Path)
    parser.add_argument("--method")
    parser.add_argument("--queries", type=int, default=40)
    parser.add_argument("--text", nargs="+", default=())
    args = parser.parse_args()
    index = Index.open(args.directory, args.index)
    for name, searches in generate_searches(index, args.method, args.queries, args.text):
        overlaps, plans = zip(*((compute_recall(search), search.plan()) for search in searches), strict=True)
        print(
            f"{name:28}{np.mean(overlaps):6.3f} of {len(overlaps):3} by {', '.join(set(plans))}", flush=True
        )
