"""Which pages may open a session, and whether the browser is the owner's."""

from collections.abc import Sequence
from contextlib import suppress
from fnmatch import fnmatch

import psutil
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.websockets import WebSocketClose

from cbirfw.app.access import owners_key
from cbirfw.app.settings import host_name

KEY_HEADER = "x-cbirfw-key"
_PROXY_HEADERS = ("forwarded", "x-forwarded-for", "x-real-ip")


class Gate:
    """Stands before Streamlit's WebSocket, and gives the key on behalf of the owner's own browser.

    `shared_names` are the names that visitors may type, or None if the server is not shared.
    """

    def __init__(self, app: ASGIApp, shared_names: Sequence[str] | None) -> None:
        self._app, self._shared_names = app, shared_names

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "websocket":
            headers, names = MutableHeaders(scope=scope), self._shared_names
            if not _is_own_page(headers, names or ()):
                return await WebSocketClose(1008)(scope, receive, send)
            # Streamlit would check it again, by asking an outside service for this machine's address.
            del headers["origin"]
            is_direct = names is None and not any(name in headers for name in _PROXY_HEADERS)
            if is_direct and await run_in_threadpool(is_own_account, scope["client"], scope["server"]):
                headers[KEY_HEADER] = owners_key()
        return await self._app(scope, receive, send)


def _is_own_page(headers: Headers, shared_names: Sequence[str]) -> bool:
    """The port counts too, since another account can serve pages from this machine. A proxy changes both."""
    origin = headers.get("origin")
    if origin is None or origin.partition("://")[2] == headers.get("host"):
        return True
    return any(fnmatch(host_name(origin), name) for name in shared_names)


def is_own_account(client: Sequence[object], server: Sequence[object]) -> bool:
    """Whether a process of the server's account holds the client's end of this connection."""
    account, ends = psutil.Process().username(), (tuple(client), tuple(server))
    for process in psutil.process_iter(["username"]):
        with suppress(psutil.Error):  # It has ended, or is hidden.
            held = process.net_connections("tcp") if process.info["username"] == account else []
            if any((connection.laddr, connection.raddr) == ends for connection in held):
                return True
    return False
