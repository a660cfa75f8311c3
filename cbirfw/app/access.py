"""What someone may reach. The owner: anything. A visitor: the folders that are shared, or else the demo."""

import re
import secrets
from dataclasses import dataclass
from pathlib import Path

from cbirfw import Index, InputError, Method
from cbirfw.app.keeping import private_directory, recent_folders
from cbirfw.app.settings import Settings
from cbirfw.core.output import write_atomically
from cbirfw.core.paths import get_data_directory
from cbirfw.demo import get_demo_path
from cbirfw.methods.presets import PRESETS

MAX_UPLOAD_MB, MAX_VISITOR_UPLOAD_MB = 500, 50
_ABSOLUTE_PATH = re.compile(r"""(?<![^\s'"(=])(?:[A-Za-z]:\\|/)[^\s'"]+""")


@dataclass(frozen=True)
class Access:
    settings: Settings
    is_owner: bool

    @property
    def is_welcome(self) -> bool:
        """False for a visitor to a server that is not shared, who may only try the demo as it is."""
        return self.is_owner or self.settings.is_shared

    @property
    def folders(self) -> list[Path]:
        """Those that are offered; the first opens at the start."""
        if self.is_owner:
            return list(dict.fromkeys([*self.settings.folders, get_demo_path(), *recent_folders()]))
        return list(self.settings.folders if self.is_welcome else ()) or [get_demo_path()]

    @property
    def upload_limit(self) -> int:
        """In bytes."""
        return 1_000_000 * (MAX_UPLOAD_MB if self.is_owner else MAX_VISITOR_UPLOAD_MB)

    def may_open(self, folder: Path) -> bool:
        return self.is_owner or folder in self.folders

    def require(self, is_allowed: bool) -> None:
        if not is_allowed:
            raise InputError("only the owner of this server can do that")

    def permit(self, index: Index, method: Method) -> None:
        """A descriptor's parameters can name other folders, so visitors get only views that are known."""
        if not self.is_owner:
            known = {*index.views, *(str(view) for name in PRESETS for view in Method.parse(name).views)}
            if not known.issuperset(map(str, method.views)):
                raise InputError("visitors can use only the presets and the methods already indexed")

    def shown(self, folder: Path) -> Path:
        """A folder as this person may know it."""
        return folder if self.is_owner else Path(folder.name)

    def censored(self, text: str) -> str:
        """For a visitor, without the server's paths."""
        if self.is_owner or not _ABSOLUTE_PATH.search(text):
            return text
        for place in filter(None, (*self.folders, self.settings.index, get_data_directory(), Path.home())):
            text = text.replace(str(place), place.name if place in self.folders else "/…")
        return _ABSOLUTE_PATH.sub("…", text)


def owners_key() -> str:
    """It outlasts a restart, so that a browser which has given it stays in."""
    file = private_directory("keys") / "app"
    if not file.exists():
        write_atomically(file, secrets.token_hex(12).encode())
    return file.read_text().strip()


def is_key(given: str) -> bool:
    return bool(given) and secrets.compare_digest(
        given.strip().encode(errors="replace"), owners_key().encode()
    )
