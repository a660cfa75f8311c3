"""Pages of the collection itself."""

import math
from itertools import count
from typing import Any

from cbirfw import Hit, Index, SearchState

BROWSE_SIZE = 42


def filters_of(state: SearchState) -> dict[str, Any]:
    """As `Index.count` and `Index.images` take them."""
    return state.conditions._asdict() | {"within": state.within or None}


def browsed(index: Index, state: SearchState, page: int, shuffled: bool) -> list[Hit]:
    filters = filters_of(state)
    total, first = index.count(**filters), page * BROWSE_SIZE
    stop = min(first + BROWSE_SIZE, total)
    if not shuffled or not total:
        return index.images(first, stop, **filters)
    # A stride near the golden ratio visits every image once and spreads each page over them all.
    stride = next(step for step in count(round(0.618 * total)) if math.gcd(step, total) == 1)
    places = (number * stride % total for number in range(first, stop))
    return [index.images(place, place + 1, **filters)[0] for place in places]
