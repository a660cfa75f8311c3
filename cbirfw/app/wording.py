"""Numbers and names in words."""

import re


def duration(seconds: float) -> str:
    if seconds < 55:
        return f"about {max(5, 5 * round(seconds / 5))} seconds"
    if seconds < 5400:
        return f"about {counted(round(seconds / 60), 'minute')}"
    return f"about {round(seconds / 3600)} hours"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def spoken(name: str) -> str:
    """A region's or a feature's name."""
    return re.sub(r"^r(\d+)c(\d+)/(\d+)", r"row \1, column \2 of \3", name).replace("_", " ")
