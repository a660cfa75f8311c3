"""P@20 of searching by the name of each subdirectory, before and after marking the first page.

python tests/benchmarks/text.py DIRECTORY
"""

import argparse
import tempfile
from pathlib import Path
from statistics import mean

from cbirfw import Hit, Index

PAGE_SIZE = 20


def filter_relevant(hits: list[Hit], name: str) -> list[Hit]:
    return [hit for hit in hits if Path(hit.path).parts[0] == name]


def measure_precisions(index: Index, name: str) -> tuple[float, float, float]:
    """Return the precision of page 1, of page 2, and of page 2 after marking page 1."""
    search = index.search(text=name)
    hits = search.top(2 * PAGE_SIZE)
    first_page, second_page = hits[:PAGE_SIZE], hits[PAGE_SIZE:]
    relevant_hits = filter_relevant(first_page, name)
    search.mark(relevant=relevant_hits, irrelevant=[hit for hit in first_page if hit not in relevant_hits])
    refined = search.top(PAGE_SIZE, unmarked=True)
    return (
        len(relevant_hits) / PAGE_SIZE,
        len(filter_relevant(second_page, name)) / PAGE_SIZE,
        len(filter_relevant(refined, name)) / PAGE_SIZE,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--index", type=Path, help="the index directory; default: a temporary one")
    args = parser.parse_args()
    names = sorted(path.name for path in args.directory.iterdir() if path.is_dir())
    with tempfile.TemporaryDirectory() as temporary_directory:
        index = Index.build(
            args.directory, path=args.index or Path(temporary_directory, "index"), method="text"
        )
        rows = [measure_precisions(index, name) for name in names]
    print(f"{'':16}{'page 1':>8}{'page 2':>8}{'marked':>8}")
    for name, row in [*zip(names, rows, strict=True), ("mean", map(mean, zip(*rows, strict=True)))]:
        print(f"{name:16}" + "".join(f"{precision:8.3f}" for precision in row))


if __name__ == "__main__":
    main()
