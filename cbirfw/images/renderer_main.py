"""The subprocess that renders PDF and SVG for `renderer.py`. It is run by path and does not import cbirfw.

Messages are marshalled tuples. The parent sends `(operation, document_id, file_size, arguments)`. The
subprocess sends any number of `("read", offset, count)`, each answered with those bytes of the file, and then
`("result", value)`, `("error", reason)` or `("out of memory",)`.
"""

import contextlib
import ctypes
import faulthandler
import gzip
import io
import marshal
import os
import queue
import re
import signal
import sys
import threading
from typing import Any, BinaryIO
from xml.etree import ElementTree

WALL_TIMEOUT_SECONDS = 120
"""For one operation. It also ends a subprocess that is blocked, or that its parent no longer supervises."""
_READ_BYTES = 2**16
_PR_SET_PDEATHSIG = 1
# XML forbids whitespace before the declaration. A UTF-16 byte order mark is captured, to be kept.
_LEADING_WHITESPACE = re.compile(rb"\A(?:(\xff\xfe)(?:\s\0)*|(\xfe\xff)(?:\0\s)*|(?:\xef\xbb\xbf)?\s*)")
_DATA_URL = re.compile(r"\s*data:[^,#]*,")


class UnsupportedDocumentError(Exception):
    """Its message is the complete reason for skipping the file."""


class Connection:
    """The pipes to the parent. The process exits when the parent closes its end."""

    def __init__(self) -> None:
        self._output = os.fdopen(os.dup(1), "wb")
        os.dup2(2, 1)  # A library's prints must not enter the protocol.
        self._messages: queue.SimpleQueue[Any] = queue.SimpleQueue()
        threading.Thread(target=self._read_messages, daemon=True).start()

    def send(self, *message: Any) -> None:
        marshal.dump(message, self._output)
        self._output.flush()

    def receive(self) -> Any:
        return self._messages.get()

    def _read_messages(self) -> None:
        try:
            while True:
                self._messages.put(marshal.load(sys.stdin.buffer))
        finally:
            os._exit(0)


class RemoteFile(io.RawIOBase):
    """The parent's open file, read on demand so that a large document is never copied whole."""

    def __init__(self, connection: Connection, size: int) -> None:
        self._connection, self._size, self._position = connection, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        self._connection.send("read", self._position, len(buffer))
        data = self._connection.receive()
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


class Document:
    """A file and the operations on it. A PDF stays open between operations."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._pdf: Any = None

    def close(self) -> None:
        if self._pdf is not None:
            self._pdf.close()

    def get_pdf_page_sizes(self, max_count: int) -> list[tuple[float, float] | None]:
        """Return the sizes in points of the first `max_count` pages; None for a page that cannot be read."""
        import pypdfium2

        pdf = self._open_pdf()
        sizes: list[tuple[float, float] | None] = [None] * min(len(pdf), max_count)
        for page in range(len(sizes)):
            with contextlib.suppress(pypdfium2.PdfiumError):
                sizes[page] = pdf.get_page_size(page)
        return sizes

    def render_pdf_page(self, page: int, long_side: float, reduction: int) -> tuple[tuple[int, int], bytes]:
        """Return the size and RGB bytes of the page, drawn at `long_side` and then reduced by `reduction`."""
        with contextlib.closing(self._open_pdf()[page]) as pdf_page:
            zoom = long_side / max(pdf_page.get_size())
            bitmap = pdf_page.render(zoom, rev_byteorder=True, limit_image_cache=True)
            with contextlib.closing(bitmap):
                image = bitmap.to_pil().reduce(reduction)
        return image.size, image.tobytes("raw", "RGB")

    def render_svg(self, long_side: int) -> bytes:
        """Return a PNG file."""
        import resvg_py

        is_compressed = self._file.read(2) == b"\x1f\x8b"
        self._file.seek(0)
        data = gzip.decompress(self._file.read()) if is_compressed else self._file.read()
        with contextlib.suppress(ElementTree.ParseError):
            root = ElementTree.fromstring(_LEADING_WHITESPACE.sub(rb"\1\2", data))
            if root.tag.rpartition("}")[2] == "svg":
                remove_external_references(root)
                markup = ElementTree.tostring(root, "unicode")
                return resvg_py.svg_to_bytes(
                    markup, width=long_side, height=long_side, dpi=96, resources_dir=os.devnull
                )
        raise UnsupportedDocumentError(
            "not an image in a supported format: it is not a well-formed SVG document"
        )

    def _open_pdf(self) -> Any:
        import pypdfium2

        if self._pdf is None:
            try:
                self._pdf = pypdfium2.PdfDocument(self._file)
            except pypdfium2.PdfiumError as error:
                if error.err_code in (pypdfium2.raw.FPDF_ERR_PASSWORD, pypdfium2.raw.FPDF_ERR_SECURITY):
                    raise UnsupportedDocumentError("the PDF is protected by a password") from None
                raise
            self._pdf.init_forms()  # Without it, the values of form fields are not drawn.
        return self._pdf


def remove_external_references(root: ElementTree.Element) -> None:
    """Keep only `href` attributes that hold a data URL or a fragment. resvg opens any other as a path."""
    for element in root.iter():
        for name, value in list(element.attrib.items()):
            is_local = _DATA_URL.match(value) or re.fullmatch(r"\s*#[^/\\]*", value)
            if name.rpartition("}")[2] == "href" and not is_local:
                del element.attrib[name]


def serve_requests() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.
    if sys.platform == "linux":  # resvg holds the GIL, which would delay `Connection`'s exit.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    connection = Connection()
    connection.send("result", os.getpid())
    open_id, document = None, Document(io.BytesIO())
    while True:
        operation, document_id, file_size, arguments = connection.receive()
        faulthandler.dump_traceback_later(WALL_TIMEOUT_SECONDS, exit=True)
        if document_id != open_id:
            document.close()
            file = io.BufferedReader(RemoteFile(connection, file_size), _READ_BYTES)
            open_id, document = document_id, Document(file)
        try:
            connection.send("result", getattr(document, operation)(*arguments))
        except MemoryError:
            connection.send("out of memory")
        except UnsupportedDocumentError as error:
            connection.send("error", str(error))
        except BaseException as error:  # A panic in resvg is not an `Exception`.
            connection.send("error", f"cannot be decoded: {' '.join(str(error).split())}")
        faulthandler.cancel_dump_traceback_later()


if __name__ == "__main__":
    serve_requests()
