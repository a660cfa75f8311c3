"""Search results, as `Hit` objects and as the arrays of a `Ranking`."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from cbirfw.core.arrays import Array
from cbirfw.core.boxes import FULL_BOX, Box
from cbirfw.core.validation import validate_integer
from cbirfw.errors import InputError
from cbirfw.index.storage.listing import Listing
from cbirfw.index.storage.snapshot import Snapshot


@dataclass(frozen=True, slots=True)
class Hit:
    """A search result. `Hit(path)` refers to an indexed image without a search.

    >>> hit = index.search("photos/bus/bus-01.jpg").top(1)[0]
    >>> hit.path, hit.page
    ('bus/bus-01.jpg', 1)
    """

    path: str
    """The path relative to the image directory, with forward slashes."""
    distance: float = 0.0
    """Lower is nearer. Distances of different methods or feedback rounds are not comparable."""
    box: Box = FULL_BOX
    """The matched part, as (x0, y0, x1, y1) in fractions of the upright image."""
    page: int = 1
    """The page number within the file, from 1."""
    verified: bool | None = None
    """Whether geometric verification found the query in the image; None if the method does not verify."""

    @property
    def caption(self) -> list[str]:
        """The lines of text to display below the file name."""
        text = f"{self.distance:.4g}" + ", verified" * bool(self.verified)
        return [text] if self.distance or self.verified else []


@dataclass(frozen=True, eq=False)
class Ranking:
    """Results as arrays, nearest first. For a batch of queries, each array has a leading query axis.

    >>> ranking = search.ranking(10)
    >>> [index.paths[row] for row in ranking.rows]
    """

    rows: Array
    """(k,) indices into `Index.paths`."""
    distances: Array
    """(k,) distances."""
    find_boxes: Callable[[Array], Array] = field(repr=False)
    """Computes the matched boxes of the given rows. :meta private:"""
    verified: Array | None = None
    """(k,) results of geometric verification, as booleans; None if the method does not verify."""

    @cached_property
    def boxes(self) -> Array:
        """(k, 4) matched boxes, computed on first access."""
        return self.find_boxes(self.rows)

    def take(self, indices: list[int]) -> Ranking:
        """Return a subset of a single query's results.

        Args:
            indices: indices into `rows`.

        >>> search.ranking(10).take([0, 2]).rows.shape
        (2,)
        """
        verified = None if self.verified is None else self.verified[indices]
        return replace(self, rows=self.rows[indices], distances=self.distances[indices], verified=verified)

    def override_boxes(self, boxes_by_row: Mapping[int, Box]) -> Ranking:
        """Return this ranking of a single query with `boxes_by_row` instead of the computed boxes.

        :meta private:
        """

        def find_boxes(rows: Array) -> Array:
            boxes = np.array(self.find_boxes(rows))
            for index in np.flatnonzero(np.isin(rows, list(boxes_by_row))):
                boxes[index] = boxes_by_row[rows[index]]
            return boxes

        return replace(self, find_boxes=find_boxes) if boxes_by_row else self

    def to_hits(self, listing: Listing) -> list[Hit]:
        """Return the hits of a single query.

        :meta private:
        """
        if not (rows := self.rows).size:
            return []
        distances, boxes = self.distances.tolist(), map(tuple, self.find_boxes(rows).tolist())
        verified = [None] * len(rows) if self.verified is None else self.verified.tolist()
        paths, pages = listing.get_paths(rows), listing.page_numbers[rows].tolist()
        return list(map(Hit, paths, distances, boxes, pages, verified, strict=True))


type HitOrPath = Hit | str | os.PathLike[str]
"""An indexed image: a hit, which is one page, or a path, which is all pages of the file."""


def resolve_image_rows(snapshot: Snapshot, image: HitOrPath) -> range:
    """Return the row of a hit, or the rows of all pages of a path."""
    if not isinstance(image, Hit):
        return snapshot.resolve_rows(image)
    rows = snapshot.get_rows(image.path)
    if validate_integer(image.page, "page") > len(rows):
        raise InputError(f"{image.path!r} has no page {image.page}")
    return rows[image.page - 1 : image.page]


def make_hits(listing: Listing, rows: ArrayLike) -> list[Hit]:
    """Return a hit with distance 0 for each of `rows`."""
    rows = listing.validate_rows(rows)
    pairs = zip(listing.get_paths(rows), listing.page_numbers[rows].tolist(), strict=True)
    return [Hit(path, page=page) for path, page in pairs]
