"""Relevance feedback: the quality of `matches`, and adaptation to a user who judges by colour alone.

python tests/benchmarks/learning.py DIRECTORY [--method M] [--index DIR]

DIRECTORY has a subdirectory for each class. The simulated user marks every image on pages of 20 unseen ones.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from cbirfw import Index

PAGE_SIZE, NEIGHBOUR_COUNT = 20, 100


def mark_page(index, search, is_relevant):
    """Mark the next page, and return its number of relevant images."""
    rows = search.ranking(PAGE_SIZE, unmarked=True).rows
    search.mark(index.get_hits(rows[is_relevant[rows]]), index.get_hits(rows[~is_relevant[rows]]))
    return is_relevant[rows].sum()


def start_search(index, query):
    search = index.search(index.get_hits([query])[0])
    search.mark(index.get_hits([query]))
    return search


def evaluate_matches(index, query, is_relevant):
    """Return the precision and recall of `matches`, marked images included, after one and three pages."""
    search, scores = start_search(index, query), []
    for pages in (1, 2):
        for _ in range(pages):
            mark_page(index, search, is_relevant)
        is_correct = is_relevant[[index.get_rows(hit)[0] for hit in search.matches()]]
        scores += [is_correct.mean(), is_correct.sum() / is_relevant.sum()]
    return scores


def count_found(index, query, is_relevant):
    search = start_search(index, query)
    return sum(mark_page(index, search, is_relevant) for _ in range(5))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--method", default="smart")
    parser.add_argument("--index", type=Path, help="the index directory; default: a temporary one")
    parser.add_argument("--queries", type=int, default=50)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        index = Index.build(args.directory, args.index or Path(temporary_directory, "index"), args.method)
        queries = np.random.default_rng(0).permutation(len(index))[: args.queries]
        classes = np.array([Path(path).parts[0] for path in index.paths])
        scores = np.mean(
            [evaluate_matches(index, query, classes == classes[query]) for query in queries], axis=0
        )
        print(
            "matches after 20 marks: precision {:.2f}, recall {:.2f}; after 60: {:.2f}, {:.2f}".format(
                *scores
            )
        )

        miniatures = [index.preview(hit, 48).resize((3, 3), Image.Resampling.BOX) for hit in index.images()]
        colours = np.array(miniatures, float).reshape(len(index), -1)
        ranks = [np.square(colours - colours[query]).sum(axis=1).argsort().argsort() for query in queries]
        counts = [
            count_found(index, query, query_ranks <= NEIGHBOUR_COUNT)
            for query, query_ranks in zip(queries, ranks, strict=True)
        ]
        print(f"found in 100 seen, of the {NEIGHBOUR_COUNT} nearest 3 x 3 miniatures: {np.mean(counts):.1f}")


if __name__ == "__main__":
    main()
