"""Resolve a command's directory to an index, and its file names and patterns to indexed paths."""

import glob
import os
from argparse import Namespace
from dataclasses import dataclass
from pathlib import Path

from cbirfw import Index, InputError, indexed_folder
from cbirfw.cli.indexes import offer_relinking
from cbirfw.core.paths import has_wildcard, iter_relative_paths, resolve_path
from cbirfw.core.validation import check_unambiguous


@dataclass(frozen=True)
class DirectoryScope:
    """An open index, and the directory within it to which a command is restricted."""

    index: Index
    directory: Path
    """The directory on the command line: `index.folder` or a subdirectory of it."""

    @classmethod
    def from_options(cls, options: Namespace) -> DirectoryScope:
        """Open the index that covers `options.directory`, first offering to relink one if there is none."""
        if not Index.exists(indexed_folder(options.directory, options.index), options.index):
            offer_relinking(options)
        image_directory = indexed_folder(options.directory, options.index)
        index = Index.open(image_directory, options.index, scheduler=getattr(options, "scheduler", None))
        return cls(index, resolve_path(options.directory))

    def resolve_file(self, name: str) -> str:
        """Return the absolute path of `name` in the working directory, `directory` or `index.folder`.

        A name that exists in none of them is returned unchanged, since it may still be indexed.
        """
        directories = [path for path in (self.directory, self.index.folder) if os.path.exists(path / name)]
        if directories:
            check_unambiguous(name, directories[0])
        if os.path.exists(name):
            return os.path.join(os.getcwd(), name)
        return str(directories[0] / name) if directories else name

    def resolve_patterns(self, patterns: list[str] | None) -> list[str] | None:
        """Return the `within` filter for the --within `patterns`, restricted to `directory`."""
        if self.directory == self.index.folder:
            return patterns and [self._resolve_existing_path(pattern) or pattern for pattern in patterns]
        return [
            self._resolve_existing_path(pattern) or self._prefix_glob(pattern)
            for pattern in patterns or [str(self.directory)]
        ]

    def _resolve_existing_path(self, pattern: str) -> str | None:
        """Return the absolute path if `pattern` names an existing path within `directory`."""
        for path in (Path(pattern), self.directory / pattern) if pattern else ():
            if os.path.lexists(path) and (
                relative_path := next(iter_relative_paths(self.directory, path), None)
            ):
                return str(self.directory / relative_path)
        return None

    def _prefix_glob(self, pattern: str) -> str:
        """Return a glob that matches `pattern` at any depth below `directory`."""
        if not has_wildcard(pattern):
            raise InputError(f"there is no {pattern!r} in {self.directory}")
        return f"{glob.escape(self.directory.relative_to(self.index.folder).as_posix())}/**/{pattern}"
