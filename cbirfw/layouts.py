"""Layouts, which divide an image into the regions that descriptors are computed on."""

from abc import abstractmethod
from collections.abc import Sequence
from itertools import product
from typing import Any, ClassVar

import numpy as np
from pydantic import Field

from cbirfw.core.arrays import Array, Pixels
from cbirfw.core.boxes import FULL_BOX, Box, are_valid_boxes
from cbirfw.core.parts import Part
from cbirfw.errors import InputError

__all__ = ["Five", "Grid", "Layout", "Scene", "Whole"]

FIVE_REGIONS: dict[str, Box] = {
    "upper_left": (0.0, 0.0, 0.5, 0.5),
    "upper_right": (0.5, 0.0, 1.0, 0.5),
    "lower_left": (0.0, 0.5, 0.5, 1.0),
    "lower_right": (0.5, 0.5, 1.0, 1.0),
    "center": (0.25, 0.25, 0.75, 0.75),
}
MAX_GRID_SIZE = 32
SCENE_REGIONS: dict[str, Box] = {
    "top": (0.0, 0.0, 1.0, 0.375),
    "middle": (0.25, 0.25, 0.75, 0.75),
    "bottom": (0.0, 0.625, 1.0, 1.0),
}


class Layout(Part):
    """The base class of layouts. A subclass implements `boxes`. `a + b` has the regions of both, in order.

    >>> class Halves(Layout):
    ...     fixed = True
    ...     def boxes(self, image):
    ...         return [(0, 0, 1, 0.5), (0, 0.5, 1, 1)]
    >>> (Whole() + Halves()).region_names()
    ['whole', 'halves1', 'halves2']
    """

    kind: ClassVar[str] = "layout"
    """The kind under which subclasses are registered."""
    input_size: ClassVar[int] = 128
    """The side, in pixels, of the square that images are resized to for `boxes`."""
    fixed: ClassVar[bool] = False
    """True declares that `boxes` ignores the pixels, so the index stores no per-image boxes."""

    @classmethod
    def __pydantic_init_subclass__(cls, **options: Any) -> None:
        # A built-in's `fixed` describes its own `boxes`, not that of a subclass.
        if cls.overrides_without("boxes", "fixed") and cls.inherits_from_built_in("fixed"):
            cls.fixed = False
        super().__pydantic_init_subclass__(**options)

    @abstractmethod
    def boxes(self, image: Pixels) -> Sequence[Box] | Array:
        """Return (regions, 4) boxes (x0, y0, x1, y1), as fractions of the image's width and height.

        The number of boxes must be the same for every image.

        Args:
            image: (input_size, input_size, 3) uint8 pixels.

        >>> Whole().boxes(np.zeros((128, 128, 3), np.uint8))
        [(0.0, 0.0, 1.0, 1.0)]
        """

    def region_names(self) -> Sequence[str]:
        """Return a name for each box. The default is the layout's name with a number from 1.

        >>> Scene().region_names()
        ['top', 'middle', 'bottom']
        """
        return [f"{self.name}{index + 1}" for index in range(len(self.compute_boxes()))]

    def get_members(self) -> tuple[Layout, ...]:
        """Return the operands of a union, or this layout alone.

        :meta private:
        """
        return (self,)

    def compute_boxes(self, image: Pixels | None = None) -> Array:
        """Return the validated result of `boxes` as a (regions, 4) array.

        Args:
            image: (input_size, input_size, 3) uint8 pixels; by default, a uniform grey image.

        >>> Grid(2).compute_boxes().shape
        (4, 4)
        """
        if image is None:
            image = np.full((self.input_size, self.input_size, 3), 128, np.uint8)
        with self.wrap_errors():
            boxes = np.asarray(self.boxes(image), dtype=np.float64)
        if boxes.ndim != 2 or boxes.shape[1] != 4 or not len(boxes):
            raise InputError(f"{self.name}.boxes must return a list of (x0, y0, x1, y1), not {boxes.shape}")
        if not are_valid_boxes(boxes):
            raise InputError(f"{self.name}.boxes must return fractions from 0 to 1, with x0 < x1 and y0 < y1")
        return boxes

    def __add__(self, other: Layout) -> Layout:
        return _Union(layouts=self.get_members() + other.get_members())


class _Union(Layout):
    """The regions of several layouts, in order; written `a + b`."""

    layouts: tuple[Layout, ...]

    def boxes(self, image: Pixels) -> Array:
        return np.concatenate([layout.compute_boxes(image) for layout in self.layouts])

    def region_names(self) -> list[str]:
        names: dict[str, None] = {}
        for layout in self.layouts:
            for name in layout.region_names():
                names[f"{layout}:{name}" if name in names else name] = None
        return list(names)

    def get_members(self) -> tuple[Layout, ...]:
        return self.layouts

    def __str__(self) -> str:
        return " + ".join(map(str, self.layouts))


class Whole(Layout):
    """The whole image as one region.

    >>> Whole().region_names()
    ['whole']
    """

    fixed: ClassVar[bool] = True

    def boxes(self, image: Pixels) -> list[Box]:
        return [FULL_BOX]

    def region_names(self) -> list[str]:
        return ["whole"]


class Five(Layout):
    """Four quadrants and a central region of the same size (Hsiao et al. 2010, Fig. 2).

    >>> Five().compute_boxes()[4].tolist()
    [0.25, 0.25, 0.75, 0.75]
    """

    fixed: ClassVar[bool] = True

    def boxes(self, image: Pixels) -> list[Box]:
        return list(FIVE_REGIONS.values())

    def region_names(self) -> list[str]:
        return list(FIVE_REGIONS)


class Grid(Layout):
    """n x n blocks of equal size, in row-major order (Tian et al. 2000, sections 2 and 5).

    >>> Grid(2).region_names()
    ['r1c1/2', 'r1c2/2', 'r2c1/2', 'r2c2/2']
    """

    fixed: ClassVar[bool] = True

    n: int = Field(default=3, ge=1, le=MAX_GRID_SIZE)
    """The number of blocks along each side."""
    overlap: float = Field(default=0.0, ge=0, le=0.9)
    """The fraction of a block's side that overlaps the adjacent block."""

    def boxes(self, image: Pixels) -> list[Box]:
        stride = 1 - self.overlap
        length = 1 + stride * (self.n - 1)  # The image's side, in block sides.
        spans = [(i * stride / length, (1 + i * stride) / length) for i in range(self.n)]
        return [(x0, y0, x1, y1) for (y0, y1), (x0, x1) in product(spans, spans)]

    def region_names(self) -> list[str]:
        return [f"r{row}c{column}/{self.n}" for row, column in product(range(1, self.n + 1), repeat=2)]


class Scene(Layout):
    """The top, centre and bottom of a photograph: sky, subject and ground. All are horizontally symmetric.

    >>> Scene().compute_boxes()[0].tolist()
    [0.0, 0.0, 1.0, 0.375]
    """

    fixed: ClassVar[bool] = True

    def boxes(self, image: Pixels) -> list[Box]:
        return list(SCENE_REGIONS.values())

    def region_names(self) -> list[str]:
        return list(SCENE_REGIONS)
