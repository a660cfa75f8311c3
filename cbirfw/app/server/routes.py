"""The addresses of uploads and downloads."""

import os
import threading
from collections.abc import Iterator
from contextlib import suppress
from urllib.parse import quote

from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from cbirfw.app.transfers import DOWNLOADS, INBOXES, ROUTE, Attachment

_CHUNK = 1 << 18


async def _upload(request: Request) -> Response:
    if not (inbox := INBOXES.get(request.path_params["token"])):
        return Response(status_code=404)
    data = bytearray()
    async for chunk in request.stream():
        data += chunk
        if len(data) > inbox.limit:
            return Response(status_code=413)
    inbox.data = bytes(data)
    return Response(status_code=204)


async def _download(request: Request) -> Response:
    if not (download := DOWNLOADS.pop(request.path_params["token"], None)):
        return Response(status_code=404)
    headers = {"Content-Disposition": f"attachment; filename*=UTF-8''{quote(download.name)}"}
    return StreamingResponse(_chunks(download), headers=headers, media_type="application/octet-stream")


def _chunks(download: Attachment) -> Iterator[bytes]:
    """Through a pipe, so that a zip of any size starts at once and is never held in memory."""

    def write() -> None:
        with suppress(BrokenPipeError), open(writing, "wb") as file:  # The user may cancel it.
            download.write(file)

    reading, writing = os.pipe()
    with open(reading, "rb") as file:
        threading.Thread(target=write, daemon=True).start()
        yield from iter(lambda: file.read(_CHUNK), b"")


_PATH = f"/{{base:path}}{ROUTE}/{{token}}"
ROUTES = [Route(_PATH, _upload, methods=["PUT"]), Route(_PATH, _download, methods=["GET"])]
