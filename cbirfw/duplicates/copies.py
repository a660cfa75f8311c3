"""The result type of `Index.duplicates`."""

from dataclasses import dataclass
from datetime import datetime

from cbirfw.search import Hit


@dataclass(frozen=True, slots=True, kw_only=True)
class Copy(Hit):
    """A member of a group of duplicates. Its `box` is the part of it that the group's first shows too.

    >>> for best, *others in index.duplicates():
    ...     redundant_paths = [copy.path for copy in others if copy.is_redundant]
    """

    differences: tuple[str, ...] = ()
    """How it differs from the group's first, in words such as "identical", "smaller" and "cropped"."""
    width: int
    """The image's width in pixels."""
    height: int
    """The image's height in pixels."""
    bytes: int
    """The file's size."""
    taken: datetime | None = None
    """By the camera's clock, if the file says."""
    modified: datetime
    """When the file was last written, in local time."""
    replacement: str | None = None
    """The path of the member that makes this one redundant. That member is never redundant itself."""
    keep_reason: str | None = None
    """Why the file should be kept. None if it is redundant."""

    @property
    def is_redundant(self) -> bool:
        """Whether deleting the file loses nothing, provided that `replacement` stays."""
        return self.replacement is not None

    @property
    def status(self) -> str:
        """The text "redundant", or "keep: " followed by the reason."""
        return "redundant" if self.is_redundant else f"keep: {self.keep_reason}"

    @property
    def caption(self) -> list[str]:
        """The lines under its thumbnail in a contact sheet: size, differences and status."""
        size = f"{self.width} x {self.height}, {self.bytes / 1000:,.0f} kB"
        return [size, ", ".join(self.differences) or "best", self.status]
