"""PDF and SVG are rendered in a subprocess, under limits."""

import multiprocessing
import signal
import subprocess
import sys
import threading
from concurrent.futures import CancelledError

import psutil
import pytest

from cbirfw import Index
from cbirfw.errors import ImageError
from cbirfw.images import ImageDocument, renderer
from tests.images.helpers import encode_image
from tests.scenes import make_patch_image, write_patch_images

ORDINARY_PDF = encode_image(make_patch_image(0), "PDF")
SLOW_SVG = b"""<svg xmlns="http://www.w3.org/2000/svg" width="900" height="900">
<filter id="f"><feTurbulence baseFrequency="0.1" numOctaves="9"/></filter>%s</svg>""" % (
    b'<rect width="900" height="900" filter="url(#f)"/>' * 2000
)
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="it needs POSIX signals or fork")


def make_pdf(content, resources, *objects, page_count=1):
    """`objects` are numbered from 5. PDFium rebuilds the missing cross-reference table."""
    bodies = [
        "<</Type/Catalog/Pages 2 0 R>>",
        f"<</Type/Pages/Count {page_count}/Kids[{'3 0 R ' * page_count}]>>",
        f"<</Type/Page/Parent 2 0 R/MediaBox[0 0 595 842]/Contents 4 0 R/Resources<<{resources}>>>>",
        make_stream("", content),
        *objects,
    ]
    numbered = "".join(f"{number} 0 obj\n{body}\nendobj\n" for number, body in enumerate(bodies, 1))
    return f"%PDF-1.4\n{numbered}trailer<</Root 1 0 R>>\n%%EOF".encode()


def make_stream(entries, content):
    return f"<<{entries}/Length {len(content)}>>stream\n{content}\nendstream"


def make_slow_pdf(page_count=1):
    pattern = "/PatternType 1/PaintType 1/TilingType 1/BBox[0 0 1 1]/XStep 0.004/YStep 0.004/Resources<<>>"
    stream = make_stream(pattern, "0 0 1 1 re f")
    return make_pdf(
        "/Pattern cs /P scn 0 0 595 842 re f", "/Pattern<</P 5 0 R>>", stream, page_count=page_count
    )


def make_memory_exhausting_pdf():
    """Each of 12 forms draws the next one 10 times."""
    entries = "/Subtype/Form/BBox[0 0 595 842]/Resources<</XObject<</X {} 0 R>>>>"
    forms = [make_stream(entries.format(number + 1), "/X Do " * 10) for number in range(5, 17)]
    return make_pdf("/X Do", "/XObject<</X 5 0 R>>", *forms, make_stream(entries.format(0), "0 0 9 9 re f"))


def get_renderers(parent):
    return [child for child in parent.children() if "renderer_main" in " ".join(child.cmdline())]


def wait_for_busy_renderer(parent):
    while True:
        assert parent.status() != psutil.STATUS_ZOMBIE
        for process in get_renderers(parent):
            if process.cpu_times().user > 1:
                return process
        threading.Event().wait(0.05)


def wait_for_exit(process):
    for _ in range(600):
        try:
            if process.status() == psutil.STATUS_ZOMBIE:
                return
        except psutil.NoSuchProcess:
            return
        threading.Event().wait(0.05)
    process.kill()
    pytest.fail("the renderer outlived its parent")


@pytest.fixture
def low_cpu_limit(monkeypatch):
    monkeypatch.setattr(renderer, "CPU_LIMIT_SECONDS", 0.7)


def test_update_skips_files_over_cpu_limit_once(image_directory, low_cpu_limit, monkeypatch):
    (write_patch_images(image_directory, [1]) / "slow.pdf").write_bytes(make_slow_pdf(page_count=1000))
    (image_directory / "slow.svg").write_bytes(SLOW_SVG)
    (image_directory / "valid.pdf").write_bytes(ORDINARY_PDF)
    index = Index.build(image_directory)
    reason = "rendering exceeds the limit of 0.7 seconds a page"
    assert (index.paths, index.skipped) == (
        ("1.png", "valid.pdf"),
        [("slow.pdf", reason), ("slow.svg", reason)],
    )
    monkeypatch.setattr(renderer.RemoteDocument, "call", lambda *arguments: pytest.fail("rendered again"))
    assert Index.build(image_directory).skipped == index.skipped


def test_memory_limit_kills_renderer(monkeypatch):
    monkeypatch.setattr(renderer, "MEMORY_LIMIT_BYTES", 150 * 10**6)
    with pytest.raises(ImageError, match=r"limit of 0\.15 GB of memory"):
        ImageDocument(make_memory_exhausting_pdf()).decode_square(64)
    assert all(process.memory_info().rss < 150 * 10**6 for process in get_renderers(psutil.Process()))
    assert ImageDocument(ORDINARY_PDF).decode_square(64).shape == (64, 64, 3)


def test_query_preview_and_thumbnail_obey_cpu_limit(image_directory, low_cpu_limit):
    (write_patch_images(image_directory, [1]) / "a.pdf").write_bytes(ORDINARY_PDF)
    index = Index.build(image_directory)
    (image_directory / "a.pdf").write_bytes(make_slow_pdf())
    for operation in index.search, index.preview, index.thumbnail:
        with pytest.raises(ImageError, match=r"a\.pdf.*exceeds the limit"):
            operation(image_directory / "a.pdf")


def test_renderer_is_reused_and_replaced_after_it_dies():
    ImageDocument(ORDINARY_PDF).decode_square(8)
    processes = get_renderers(psutil.Process())
    expected = (document := ImageDocument(ORDINARY_PDF)).decode_square(16)
    assert get_renderers(psutil.Process()) == processes
    for process in processes:
        process.kill()
        wait_for_exit(process)
    assert (
        document.decode_preview(999).size == (999, 666)
        and (ImageDocument(ORDINARY_PDF).decode_square(16) == expected).all()
    )


@posix_only
@pytest.mark.parametrize(("number", "expected"), [(signal.SIGSEGV, ImageError), (signal.SIGTERM, OSError)])
def test_crash_is_permanent_and_external_kill_is_transient(number, expected):
    threading.Thread(target=lambda: wait_for_busy_renderer(psutil.Process()).send_signal(number)).start()
    with pytest.raises(expected, match="exit code"):
        ImageDocument(make_slow_pdf()).decode_square(64)


def test_cancel_event_stops_rendering():
    document, event = ImageDocument(make_slow_pdf()), threading.Event()
    threading.Timer(0.1, event.set).start()
    with renderer.cancel_event.set(event), pytest.raises(CancelledError):
        document.decode_square(64)


@posix_only
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_daemonic_process_starts_own_renderer():
    expected = ImageDocument(ORDINARY_PDF).decode_square(16)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert (pool.apply(read_pixels, [ORDINARY_PDF]) == expected).all()
    assert (ImageDocument(ORDINARY_PDF).decode_square(16) == expected).all()


def read_pixels(data):
    return ImageDocument(data).decode_square(16)


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a busy resvg ends at the wall timeout")
@pytest.mark.parametrize(
    ("data", "signal_name"),
    [(make_slow_pdf(), "SIGINT"), (SLOW_SVG, "SIGKILL")],
    ids=["interrupt", "kill"],
)
def test_signal_to_unguarded_script_ends_script_and_renderer(image_directory, tmp_path, data, signal_name):
    for number in range(8):
        (image_directory / f"{number}.pdf").write_bytes(data + b" " * number)
    (script := tmp_path / "script.py").write_text(
        "import signal, sys, cbirfw.images.renderer\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "cbirfw.images.renderer.CPU_LIMIT_SECONDS = 1000\n"
        "cbirfw.Index.build(sys.argv[1])"
    )
    with psutil.Popen([sys.executable, script, image_directory], stderr=subprocess.DEVNULL) as parent:
        try:
            process = wait_for_busy_renderer(parent)
            parent.send_signal(number := signal.Signals[signal_name])
            assert parent.wait(60) == -number
        finally:
            if parent.is_running():
                parent.kill()
    wait_for_exit(process)
