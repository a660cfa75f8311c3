"""The memory budget and size limits. An allocation failure is never reported as a corrupt file."""

import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from io import BytesIO

import numpy as np
import pytest
import tifffile
from PIL import Image

from cbirfw import Index
from cbirfw.errors import ImageError
from cbirfw.images import MAX_PAGES, ImageDocument, colour, limits, resampling
from cbirfw.images.readers.png import PngReader
from cbirfw.index.update import extraction
from tests.images.helpers import encode_image, encode_tiff
from tests.scenes import get_paths, make_patch_image, write_patch_images

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


def run_in_subprocess(code, *arguments):
    prelude = (
        "import re, resource, sys; from cbirfw import Index; from cbirfw.images import ImageDocument\n"
        "def get_memory_bytes(field):\n"
        "    return 1024 * int(re.search(field + r':\\s+(\\d+)', open('/proc/self/status').read())[1])\n"
    )
    result = subprocess.run(
        [sys.executable, "-c", prelude + code, *arguments], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_memory_budget_is_never_exceeded_and_serves_oversized_requests():
    budget, reserved, snapshots, lock = limits.MemoryBudget(10), [], [], threading.Lock()

    def hold_reservation(byte_count):
        with budget.reserve(byte_count):
            with lock:
                reserved.append(byte_count)
                snapshots.append(list(reserved))
            time.sleep(0.001)
            with lock:
                reserved.remove(byte_count)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(hold_reservation, [3, 6, 25, 1, 10] * 10))
    assert len(snapshots) == 50 and all(sum(snapshot) <= 10 or snapshot == [25] for snapshot in snapshots)


@pytest.mark.parametrize("mode", ["RGBA", "P", "I;16", "CMYK"])
def test_reduction_in_strips_equals_whole_image_reduction(monkeypatch, mode):
    image = make_patch_image(0, (301, 203))
    image.putalpha(make_patch_image(1, image.size).convert("L"))
    data = encode_image(
        image.convert("L").convert(mode) if mode == "I;16" else image.convert(mode),
        "TIFF" if mode == "CMYK" else "PNG",
    )
    expected = [ImageDocument(data).decode_square(side) for side in (16, 64, 200)]
    monkeypatch.setattr(colour, "_STRIP_PIXELS", 3000)
    assert all(np.array_equal(ImageDocument(data).decode_square(len(pixels)), pixels) for pixels in expected)


def test_reduction_limits_long_side(monkeypatch):
    monkeypatch.setattr(resampling, "_MAX_REDUCED_SIDE", 100)
    assert resampling.DecodedImage(make_patch_image(0, (1000, 10))).reduce(1).image.size == (100, 10)


@linux_only
def test_concurrent_decodes_peak_at_memory_of_one_large_image(tmp_path):
    Image.new("RGBA", (8000, 5000), (200, 0, 0, 128)).save(file := tmp_path / "large.png", compress_level=1)
    code = """
from concurrent.futures import ThreadPoolExecutor
from cbirfw.images import limits
limits.decode_budget, before = limits.MemoryBudget(200_000_000), get_memory_bytes("VmRSS")
decode = lambda _: ImageDocument(open(sys.argv[1], "rb")).decode_square(224)
list(ThreadPoolExecutor(4).map(decode, range(4)))
print(get_memory_bytes("VmHWM") - before)
"""
    assert int(run_in_subprocess(code, file)) < 2 * 4 * 8000 * 5000, "a copy, or two images at once"


def test_update_defers_large_images(image_directory, monkeypatch):
    monkeypatch.setattr(limits, "LARGE_PAGE_BYTES", 50000)
    tasks, run_task = [], extraction.run_extraction_task
    monkeypatch.setattr(extraction, "run_extraction_task", lambda task: tasks.append(task) or run_task(task))
    index = Index.build(
        write_patch_images(write_patch_images(image_directory, range(6)), [6, 7], size=(192, 128))
    )
    assert sorted(task.files[0][0] for task in tasks if not task.defers_large_images) == [b"6.png", b"7.png"]
    assert index.report.extracted_count == 8 and get_paths(index.search(make_patch_image(7)).top(1)) == [
        "7.png"
    ]


@linux_only
def test_failed_allocation_in_decoder_raises_memory_error(image_directory):
    image = make_patch_image(0, (4000, 3000))
    image.save(image_directory / "a.jpg", progressive=True)
    image.save(image_directory / "b.webp", method=0)
    image.save(image_directory / "c.tif", compression="jpeg", strip_size=2**30)
    code = """
files = [open(name, "rb").read() for name in sys.argv[1:]]
for headroom_mib in (8, 25, 55, 80):
    for data in files:
        ImageDocument(data)
        limit = get_memory_bytes("VmSize") + headroom_mib * 2**20
        resource.setrlimit(resource.RLIMIT_AS, (limit, resource.RLIM_INFINITY))
        try:
            ImageDocument(data).decode_square(64)
        except MemoryError:
            print("MemoryError")
        resource.setrlimit(resource.RLIMIT_AS, (resource.RLIM_INFINITY,) * 2)
"""
    assert run_in_subprocess(code, *image_directory.iterdir()).count("MemoryError") >= 3


def test_update_retries_file_after_memory_error(image_directory, monkeypatch):
    def raise_decode_error(*arguments):
        raise OSError("broken data stream")

    Index.build(write_patch_images(image_directory, [0], "jpg"))
    with monkeypatch.context() as patch:
        patch.setattr(PngReader, "decode", raise_decode_error)
        patch.setattr(limits, "DECODE_BUDGET_BYTES", 2**60)
        assert "memory" in dict(Index.build(write_patch_images(image_directory, [1])).skipped)["1.png"]
    assert Index.build(image_directory).paths == ("0.jpg", "1.png")


def test_partially_decoded_file_leaves_no_rows(image_directory, monkeypatch):
    pages = np.array([make_patch_image(seed, (24, 16)) for seed in range(10, 50)])
    (write_patch_images(image_directory, range(8)) / "3.tif").write_bytes(encode_tiff(pages))
    decode_square = ImageDocument.decode_square

    def fail_at_page_37(document, side, page):
        if page == 37:
            raise MemoryError
        return decode_square(document, side, page)

    with monkeypatch.context() as patch:
        patch.setattr(ImageDocument, "decode_square", fail_at_page_37)
        index = Index.build(image_directory, method="hsiao")
    assert (len(index), index.report.extracted_count) == (8, 8)
    assert all(get_paths(index.search(make_patch_image(seed)).top(1)) == [f"{seed}.png"] for seed in range(8))
    assert len(Index.build(image_directory)) == 48


def test_page_count_over_limit_is_rejected():
    assert (
        ImageDocument(encode_tiff(np.zeros((MAX_PAGES, 2, 2), np.uint8), photometric="minisblack")).page_count
        == MAX_PAGES
    )
    with pytest.raises(ImageError, match="limit of 2,000 pages"):
        ImageDocument(encode_tiff(np.zeros((MAX_PAGES + 1, 2, 2), np.uint8), photometric="minisblack"))


def test_page_over_byte_limit_is_rejected_before_decoding():
    with tifffile.TiffFile(file := BytesIO(encode_tiff(np.zeros((8, 8, 3)), photometric="rgb"))) as small:
        for tag in ("ImageWidth", "ImageLength"):
            small.pages.first.tags[tag].overwrite(20000)
    with pytest.raises(ImageError, match="4 GiB a page"):
        ImageDocument(file.getvalue()).decode_square(8)
