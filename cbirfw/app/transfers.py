"""Files on their way to or from the browser. Each goes by a secret address that only its session is told."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass, field
from io import BytesIO
from typing import IO
from weakref import WeakValueDictionary

from cbirfw import InputError

ROUTE = "cbirfw-files"


@dataclass
class Attachment:
    name: str
    write: Callable[[IO[bytes]], object]
    """Called when the browser asks for the file, which is sent as it is written."""
    token: str = field(default_factory=lambda: secrets.token_hex(16))

    def __post_init__(self) -> None:
        DOWNLOADS[self.token] = self


class Inbox:
    """Holds a session's latest upload until the message that uses it comes."""

    def __init__(self) -> None:
        self.token, self.limit = secrets.token_hex(16), 0
        self.data: bytes | None = None
        INBOXES[self.token] = self

    def take(self, name: str) -> IO[bytes]:
        data, self.data = self.data, None
        if data is None:
            raise InputError("the file did not arrive; choose it again")
        file = BytesIO(data)
        file.name = name
        return file


# Both forget a token when its session lets go of it.
DOWNLOADS: WeakValueDictionary[str, Attachment] = WeakValueDictionary()
INBOXES: WeakValueDictionary[str, Inbox] = WeakValueDictionary()
