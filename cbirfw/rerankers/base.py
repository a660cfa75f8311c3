"""The base class of re-rankers, and the shortlist that is their input."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Protocol

import numpy as np
from pydantic import Field

from cbirfw.core.arrays import Array, Pixels
from cbirfw.core.boxes import Box, are_valid_boxes
from cbirfw.core.parts import Part
from cbirfw.errors import InputError
from cbirfw.local.verification import VerificationResult


class PixelReader(Protocol):
    def __call__(self, side: int, indices: Sequence[int] | None = None, /) -> Pixels: ...


@dataclass(frozen=True)
class ImageBatch:
    """n images, each with a box. Pixels and features are read on demand.

    >>> batch = shortlist.results
    >>> mean_colours = batch.pixels(8).mean(axis=(1, 2))
    """

    boxes: Array
    """(n, 4): each image's region of interest."""
    pixels: PixelReader
    """`pixels(side)` returns (n, side, side, 3): each whole image, resized. A missing file is grey.

    `pixels(side, indices)` decodes and returns only the images at `indices`.
    """
    read_features: Callable[[], Array]
    """Reads the array that `features` caches."""

    @cached_property
    def features(self) -> Array:
        """(n, regions, dims), in the view of `Reranker.view_parts`, or else in the searched view."""
        return self.read_features()

    def __len__(self) -> int:
        return len(self.boxes)


@dataclass(frozen=True)
class Shortlist:
    """The top results of one search, with its query and relevance feedback.

    >>> relevant_features = shortlist.examples.features[shortlist.grades > 0]
    """

    results: ImageBatch
    """The images to re-rank or to localise the query in."""
    distances: Array
    """(results,) distances from the previous stage."""
    examples: ImageBatch
    """The query images, followed by the marked images."""
    grades: Array
    """(examples,) relevance grades: in (0, 1] if relevant, and -1 if irrelevant."""
    own: int
    """The number of query images at the start of `examples`."""
    verification_results: Sequence[VerificationResult] = ()
    """Each result's spatial verification, for a re-ranker that uses local features."""
    anywhere: bool = False
    """Whether the query region may match at any position in a result, as with `match="any"`."""
    best_for_words: ImageBatch | None = None
    """For a query with a text and no box, its top few results in the whole collection, the best first."""


class Reranker(Part):
    """Base class of second-stage rankers. A subclass implements `distances`, `boxes` or both.

    Its output for one result must not depend on the other results.

    >>> class Bright(Reranker):
    ...     def distances(self, shortlist):
    ...         return shortlist.distances - shortlist.results.pixels(8).mean(axis=(1, 2, 3)) / 255
    """

    kind: ClassVar[str] = "reranker"
    """The name of this kind of part, as messages show it."""

    depth: int = Field(default=100, ge=0, le=10_000)
    """The number of top results that `distances` reorders. 0 removes the re-ranker from a preset."""

    def distances(self, shortlist: Shortlist) -> Array:
        """Return (n,) new distances, where lower is nearer.

        Args:
            shortlist: The top `depth` results and any further candidates, n in all.

        >>> def distances(self, shortlist):
        ...     return abs(shortlist.results.features - shortlist.examples.features[0]).sum(axis=(1, 2))
        """
        return shortlist.distances

    def boxes(self, shortlist: Shortlist) -> Array:
        """Return (n, 4) new boxes of (x0, y0, x1, y1) in [0, 1].

        Args:
            shortlist: Only the n results that are returned as hits.

        >>> def boxes(self, shortlist):
        ...     return np.tile([0.25, 0.25, 0.75, 0.75], (len(shortlist.results), 1))
        """
        return shortlist.results.boxes

    def acts_on(self, boxes: Sequence[Box], own: int) -> bool:
        """Return whether to call `distances` for a search.

        Args:
            boxes: The boxes of the query images, followed by those of the marked images.
            own: The number of query images.

        >>> def acts_on(self, boxes, own):
        ...     return len(boxes) == own  # until there is relevance feedback
        """
        return True

    def view_parts(self) -> Sequence[Part]:
        """Return the layouts, descriptors and transforms of a view to index for `ImageBatch.features`.

        >>> def view_parts(self):
        ...     return Five(), Moments()
        """
        return ()

    def lead_parts(self) -> Sequence[Part]:
        """Return the parts of a second view, in which `leads` retrieves candidates that the matcher missed.

        >>> def lead_parts(self):
        ...     return Whole(), Fingerprint()
        """
        return ()

    def leads(self, examples: ImageBatch) -> Array:
        """Return (n, regions, dims) queries in the view of `lead_parts`. Their neighbours join the shortlist.

        Args:
            examples: The search's `Shortlist.examples`.

        >>> def leads(self, examples):  # if `lead_parts` equals `view_parts`
        ...     return examples.features
        """
        return np.zeros((0, 0, 0))

    @property
    def can_reorder(self) -> bool:
        """Whether the subclass implements `distances`."""
        return type(self).distances is not Reranker.distances

    @property
    def can_localise(self) -> bool:
        """Whether the subclass implements `boxes`."""
        return type(self).boxes is not Reranker.boxes

    def compute_distances(self, shortlist: Shortlist) -> Array:
        """Call `distances`, and validate its output.

        :meta private:
        """
        with self.wrap_errors():
            distances = np.asarray(self.distances(shortlist), np.float32)
            if distances.shape != (len(shortlist.results),) or not np.isfinite(distances).all():
                raise InputError("distances must return one finite number for each result")
        return distances

    def compute_boxes(self, shortlist: Shortlist) -> Array:
        """Call `boxes`, and validate its output.

        :meta private:
        """
        with self.wrap_errors():
            boxes = np.asarray(self.boxes(shortlist), np.float64)
            if boxes.shape != (len(shortlist.results), 4) or not are_valid_boxes(boxes):
                raise InputError("boxes must return (x0, y0, x1, y1) from 0 to 1 for each result")
        return boxes
