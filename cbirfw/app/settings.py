"""What the app was started with."""

from argparse import ArgumentParser, Namespace
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from cbirfw.core.paths import resolve_path
from cbirfw.errors import InputError

LOCAL_HOSTS = ("localhost", "127.0.0.1", "::1")


@dataclass(frozen=True)
class Settings:
    folders: tuple[Path, ...] = ()
    index: Path | None = None
    plugins: tuple[Path, ...] = ()
    is_shared: bool = False
    """Whether the owner serves the folders to others on purpose."""

    @classmethod
    def of(cls, options: Namespace, is_shared: bool) -> Settings:
        """Checked."""
        folders, index = tuple(map(resolve_path, options.folder)), options.index
        if index and len(folders) != 1:
            raise InputError("--index goes with exactly one folder")
        for folder in folders:
            if not folder.is_dir():
                raise InputError(f"{folder} is not a folder")
        plugins = tuple(map(resolve_path, options.plugin))
        return cls(folders, resolve_path(index) if index else None, plugins, is_shared)

    def index_of(self, folder: Path) -> Path | None:
        return self.index if folder in self.folders else None

    def arguments(self) -> list[str]:
        """For the script that Streamlit runs."""
        index = [f"--index={self.index}"] if self.index else []
        shared = ["--shared"] if self.is_shared else []
        return [*map(str, self.folders), *index, *(f"--plugin={file}" for file in self.plugins), *shared]


def declare(parser: ArgumentParser) -> None:
    parser.add_argument("folder", nargs="*", help="folders of images; default: the synthetic demo")
    parser.add_argument("--index", metavar="DIR", help="where the folder's index is kept")
    parser.add_argument(
        "--plugin", metavar="FILE", action="append", default=[], help="a file of your own parts"
    )


def host_name(address: str) -> str:
    """The name in 'photos.example', 'photos.example:8501' or 'https://photos.example/'; "" if it has none."""
    if address.count(":") > 1 and "[" not in address and "/" not in address:  # a bare IPv6 address
        return address.lower()
    try:
        return urlsplit(address if "//" in address else f"//{address}").hostname or ""
    except ValueError:
        return ""
