"""Background loading of the numba kernels."""

import subprocess
import sys

PROGRAM = """
import sys, threading
from cbirfw import Index
from cbirfw.scan import exact, planner

assert planner.MIN_COMPILED_SCAN_VALUES and exact._KERNEL_LOAD_THRESHOLD_SECONDS
planner.MIN_COMPILED_SCAN_VALUES, exact._KERNEL_LOAD_THRESHOLD_SECONDS = 0, 1e-9
index = Index.open(sys.argv[1])
def get_top_hits():
    return index.search("bus/bus-01.jpg", method="hsiao").top(3)

expected = get_top_hits()
assert "numba" not in sys.modules
load_kernels, may_load = exact.load_kernels, threading.Event()
exact.load_kernels = lambda: (may_load.wait(60), load_kernels())
assert get_top_hits() == expected and not exact.are_kernels_loaded()
may_load.set()
assert exact._kernels_loaded.wait(60)
from cbirfw.scan.kernels import compute_bounded_distances
signatures = compute_bounded_distances.signatures
assert get_top_hits() == expected and compute_bounded_distances.signatures == signatures
"""


def test_first_search_does_not_import_numba_and_later_ones_do_not_wait_for_it(index):
    subprocess.run([sys.executable, "-c", PROGRAM, index.folder], check=True)
