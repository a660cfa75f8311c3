"""The overhead of a Dask cluster of two local worker processes, compared with no cluster.

python tests/benchmarks/scheduler.py CROPS

CROPS comes from make_crops.py, and million.py has indexed it.
"""

import argparse
import os
import tempfile
from pathlib import Path

from distributed import Client
from make_crops import list_collections
from million import BOX, make_search_function, warm_up
from timing import time_interleaved

from cbirfw import Index


def build_index(directory, scheduler):
    with tempfile.TemporaryDirectory() as temporary_directory:
        Index.build(directory, temporary_directory, scheduler=scheduler)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("crops", type=Path)
    crops = parser.parse_args().crops
    os.environ.update(MALLOC_TRIM_THRESHOLD_="134217728", MALLOC_MMAP_THRESHOLD_="33554432")  # as documented
    with Client(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"
    ) as client:
        indexes = [Index.open(crops, scheduler=scheduler) for scheduler in (None, client)]
        benchmarks = {
            "search": [warm_up(make_search_function(index, method="classic")) for index in indexes],
            "search with a box": [
                warm_up(make_search_function(index, method="classic", box=BOX)) for index in indexes
            ],
            "index 10,000": [lambda s=s: build_index(list_collections(crops)[1], s) for s in (None, client)],
        }
        for name, pair in benchmarks.items():
            local, remote = time_interleaved(*pair, repeats=3 if "index" in name else 15)
            print(f"{name:20}{1e3 * local:7.0f} ms here{1e3 * remote:7.0f} ms on the cluster")
