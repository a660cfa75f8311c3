"""What a tab is doing with one folder."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict

from cbirfw import SearchState
from cbirfw.methods import StoredMethodText

Screen = Literal["collection", "results", "matches", "duplicates"]


def hiding(seen: bool) -> tuple[str, ...]:
    """What the results leave out: the query and deleted files, and what has been seen unless asked."""
    return ("query", "gone", "marked", "seen") if seen else ("query", "gone")


class Work(BaseModel):
    """A search, and how the page is arranged round it."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    folder: str
    state: SearchState
    name: str = ""
    """Under which the search was last saved or opened."""

    wanted: StoredMethodText | None = None
    """A method that takes over once it is prepared."""
    rival: StoredMethodText | None = None
    """A second method, shown beside the first."""
    own_methods: tuple[StoredMethodText, ...] = ()
    """Those that have been used and are no presets."""
    idle_words: str | None = None
    """Kept for a method that can read them."""
    idle_weights: dict[str, float] = {}
    """Set by hand, and kept for a method that has these features."""

    screen: Screen = "collection"
    page: int = 0
    """Of any screen but the results, whose page is in `state`."""
    adding: bool = False
    """Whether the next picture that is chosen joins the query."""
    shuffled: bool = False
    graded: bool = False
    drawing: bool = False
    """Whether a finger on a picture draws a box, and does not scroll."""
    heat_map: bool | None = None
    """None: once marks have been learnt from."""
    researching: bool = False
    similar_too: bool = False
    """Whether look-alikes count as duplicates."""
    wants_advice: bool = True

    @classmethod
    def new(cls, folder: Path, method: str, is_demo: bool = False) -> Work:
        state = SearchState.from_fields(method=method, hide=hiding(seen=True))
        return cls(folder=str(folder), state=state, shuffled=is_demo, wants_advice=not is_demo)
