"""Keypoints, their geometry and binary encoding, and the base class of local feature extractors.

A point is the complex number x + iy, in units of the image's longer side. A translation is then a sum, and a
rotation with scaling is a product. An image's `extent` is its width + i height in those units.
"""

from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import numpy as np

from cbirfw.core.arrays import Array, Pixels
from cbirfw.core.boxes import FULL_BOX, Box
from cbirfw.core.parts import Part
from cbirfw.errors import InputError

MAX_KEYPOINTS = 4096
"""Per image, so that a posting holds a keypoint's index in 12 bits."""
_HEADER = np.dtype([("extent", "<f4", 2), ("dims", "<u2"), ("bits", "<u2")])
_GEOMETRY = np.dtype([("x", "<u2"), ("y", "<u2"), ("size", "u1"), ("angle", "u1")])
_STEPS_PER_OCTAVE = 16

# Lookup tables from a stored byte to a radius, a unit direction, and descriptor components.
_BYTES = np.arange(256)
_RADII, _DIRECTIONS = 2 ** (-_BYTES / _STEPS_PER_OCTAVE), np.exp(1j * _BYTES * np.pi / 128)
_COMPONENTS_BY_BITS = {
    bits: ((_BYTES[:, None] >> np.arange(0, 8, bits)) % 2**bits / (2**bits - 1)).astype(np.float32)
    for bits in (1, 2, 4, 8)
}


class AffineTransform(NamedTuple):
    """Maps z to a z + b conj(z) + c. It includes a reflection if |b| > |a|."""

    a: complex = 1
    b: complex = 0
    c: complex = 0

    def __call__(self, points: Array) -> Array:
        return np.asarray(self.a * points + self.b * np.conj(points) + self.c)

    def compose(self, first: AffineTransform) -> AffineTransform:
        """Return the transform that applies `first`, and then this one."""
        a, b, c = first
        return AffineTransform(
            self.a * a + self.b * b.conjugate(),
            self.a * b + self.b * a.conjugate(),
            self.a * c + self.b * c.conjugate() + self.c,
        )

    def invert(self) -> AffineTransform:
        determinant = abs(self.a) ** 2 - abs(self.b) ** 2
        a, b = self.a.conjugate() / determinant, -self.b / determinant
        return AffineTransform(a, b, -a * self.c - b * self.c.conjugate())

    @property
    def scale(self) -> float:
        """The square root of the absolute determinant."""
        return float(abs(abs(self.a) ** 2 - abs(self.b) ** 2) ** 0.5)

    @property
    def matrix(self) -> Array:
        """The (2, 3) matrix that acts on the column vector (x, y, 1)."""
        columns = np.array([self.a + self.b, 1j * (self.a - self.b), self.c])
        return np.array([columns.real, columns.imag])

    @classmethod
    def from_matrix(cls, matrix: Array) -> AffineTransform:
        x_axis, y_axis, translation = (matrix[0] + 1j * matrix[1]).tolist()
        return cls((x_axis - 1j * y_axis) / 2, (x_axis + 1j * y_axis) / 2, translation)


REFLECTION = AffineTransform(0, 1)


def box_to_polygon(box: Box, extent: complex) -> Array:
    """Return the (4,) complex corners of `box` in an image of size `extent`."""
    x0, y0, x1, y1 = box
    corners = (x0, y0), (x1, y0), (x1, y1), (x0, y1)
    return np.array([complex(x * extent.real, y * extent.imag) for x, y in corners])


def polygon_to_box(polygon: Array, extent: complex) -> Box:
    """Return the bounding box of `polygon`, clipped to the image, or `FULL_BOX` if that has no area."""
    x, y = (polygon.real / extent.real).clip(0, 1).round(4), (polygon.imag / extent.imag).clip(0, 1).round(4)
    box = float(x.min()), float(y.min()), float(x.max()), float(y.max())
    return box if np.ptp(x) * np.ptp(y) else FULL_BOX


def compute_polygon_area(polygon: Array) -> float:
    return float(abs((polygon.conj() * np.roll(polygon, -1)).imag.sum()) / 2)


@dataclass(frozen=True)
class Keypoints:
    """The keypoints and descriptors of one image."""

    positions: Array
    """(n,) complex."""
    frames: Array
    """(n,) complex: radius x exp(i orientation)."""
    descriptors: Array
    """(n, dims) float32 in [0, 1]."""
    extent: complex
    """The image's width + i height."""

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, index: Array | slice) -> Keypoints:
        return Keypoints(self.positions[index], self.frames[index], self.descriptors[index], self.extent)

    def transform(self, factor: complex, shift: complex, extent: complex) -> Keypoints:
        """Return the keypoints mapped by z -> factor * z + shift into an image of size `extent`."""
        return replace(
            self, positions=self.positions * factor + shift, frames=self.frames * factor, extent=extent
        )

    def select_in_polygon(self, polygon: Array) -> Keypoints:
        """Return the keypoints inside a convex `polygon` of either winding order."""
        cross_products = ((np.roll(polygon, -1) - polygon).conj() * (self.positions[:, None] - polygon)).imag
        return self[(cross_products >= 0).all(axis=1) | (cross_products <= 0).all(axis=1)]


def pack_keypoints(keypoints: Keypoints, bits: int) -> Array:
    """Return a uint8 array: a header, 6 bytes of geometry per keypoint, and `bits` per descriptor value."""
    count, dims = keypoints.descriptors.shape
    header = np.array([((keypoints.extent.real, keypoints.extent.imag), dims, bits)], _HEADER)
    geometry = np.empty(count, _GEOMETRY)
    geometry["x"] = np.rint(keypoints.positions.real.clip(0, 1) * 65535)
    geometry["y"] = np.rint(keypoints.positions.imag.clip(0, 1) * 65535)
    geometry["size"] = np.rint(-np.log2(abs(keypoints.frames)) * _STEPS_PER_OCTAVE).clip(0, 255)
    geometry["angle"] = np.rint(np.angle(keypoints.frames) * 128 / np.pi) % 256
    levels = np.rint(keypoints.descriptors.clip(0, 1) * (2**bits - 1)).astype(np.uint8)
    levels = np.pad(levels, ((0, 0), (0, -dims % (8 // bits))))
    codes = sum(levels[:, i :: 8 // bits] << i * bits for i in range(8 // bits))
    return np.concatenate([header.view(np.uint8), geometry.view(np.uint8), np.ravel(codes)])


def count_packed_keypoints(data: Array) -> int:
    """Return the number of keypoints in the output of `pack_keypoints`."""
    _, dims, bits = data[: _HEADER.itemsize].view(_HEADER)[0].item()
    return int((len(data) - _HEADER.itemsize) // (_GEOMETRY.itemsize + -(-dims * bits // 8)))


def unpack_keypoints(data: Array, indices: Array | slice = slice(None)) -> Keypoints:
    """Decode the keypoints at `indices` from the output of `pack_keypoints`."""
    (width, height), dims, bits = data[: _HEADER.itemsize].view(_HEADER)[0].item()
    code_size, body = -(-dims * bits // 8), data[_HEADER.itemsize :]
    split = count_packed_keypoints(data) * _GEOMETRY.itemsize
    geometry, codes = body[:split].view(_GEOMETRY)[indices], body[split:].reshape(-1, code_size)[indices]
    components = _COMPONENTS_BY_BITS[bits].take(codes, axis=0).reshape(-1, code_size * 8 // bits)
    return Keypoints(
        (geometry["x"] + 1j * geometry["y"]) / 65535,
        _RADII[geometry["size"]] * _DIRECTIONS[geometry["angle"]],
        np.ascontiguousarray(components[:, :dims]),
        complex(width, height),
    )


class LocalFeatures(Part):
    """Base class of keypoint detectors with descriptors. A subclass implements `detect`.

    >>> class BrightestPixel(LocalFeatures):
    ...     def detect(self, pixels):
    ...         y, x = np.unravel_index(pixels.sum(axis=2).argmax(), pixels.shape[:2])
    ...         return [(x + 0.5, y + 0.5, 4, 0)], [pixels[y, x] / 255]
    """

    kind: ClassVar[str] = "local features"
    """The name of this kind of part, as messages show it."""
    input_size: ClassVar[int] = 640
    """A larger image is downscaled to this longer side, keeping its aspect ratio. It may be a property."""
    bits: ClassVar[int] = 8
    """Stored bits per descriptor component: 1, 2, 4 or 8."""
    tolerance: ClassVar[float] = 2e-3
    """The relative change in a probe image's keypoint statistics beyond which images are extracted again."""

    def detect(self, pixels: Pixels) -> tuple[Array, Array]:
        """Detect and describe any number of keypoints, in order of decreasing usefulness.

        Args:
            pixels: A (height, width, 3) uint8 RGB image.

        Returns:
            points: (n, 4) of x, y, radius and angle. The first three are in pixels from the top left corner,
                and the angle is in radians from the x axis towards the y axis.
            vectors: (n, dims) descriptors in [0, 1], which are compared by Euclidean distance.

        >>> points, vectors = Sift().detect(pixels)
        """
        raise InputError(f"{self.name} must define detect(pixels)")

    def mirrored(self, vectors: Array) -> Array | None:
        """Return the (n, dims) descriptors of the mirror image, or None not to match mirror images.

        Args:
            vectors: (n, dims) descriptors from `detect`.

        >>> Sift().mirrored(np.zeros((5, 128))).shape
        (5, 128)
        """
        return None

    def inverted(self, vectors: Array) -> Array | None:
        """Return the (n, dims) descriptors of the negative image, or None not to match negatives.

        In the negative, each keypoint's orientation is reversed.

        Args:
            vectors: (n, dims) descriptors from `detect`.

        >>> Sift().inverted(np.zeros((5, 128))).shape
        (5, 128)
        """
        return None

    def compute_summary(self, pixels: Pixels) -> Array:
        """Return (dims + 4,) keypoint statistics, which are sensitive to code changes but not to rounding.

        :meta private:
        """
        keypoints = unpack_keypoints(self.extract_packed(pixels))
        positions, count = keypoints.positions, len(keypoints)
        table = np.column_stack(
            [keypoints.descriptors, positions.real, positions.imag, abs(keypoints.frames)]
        )
        return np.append(table.sum(axis=0) / max(count, 1), np.log1p(count)).astype(np.float32)

    def extract_packed(self, pixels: Pixels) -> Array:
        """Call `detect`, validate its output, and return it as `pack_keypoints` encodes it.

        :meta private:
        """
        points, vectors = (np.asarray(values, np.float32) for values in self.detect(pixels))
        if vectors.ndim != 2 or vectors.shape[1] < 2 or points.shape != (len(vectors), 4):
            raise InputError(
                f"{self.name}.detect must return (n, 4) points and (n, dims) vectors, "
                f"not {points.shape} and {vectors.shape}"
            )
        if not (np.isfinite(points).all() and (points[:, 2] > 0).all()):
            raise InputError(f"{self.name}.detect must return finite points, each with a radius above 0")
        if not ((vectors >= 0) & (vectors <= 1)).all():
            raise InputError(f"{self.name}.detect must return vectors of values from 0 to 1")
        (height, width), longer_side = pixels.shape[:2], max(pixels.shape[:2])
        x, y, radius, angle = points.T
        frames, extent = radius * np.exp(1j * angle) / longer_side, complex(width, height) / longer_side
        keypoints = Keypoints((x + 1j * y) / longer_side, frames, vectors, extent)
        return pack_keypoints(keypoints[:MAX_KEYPOINTS], self.bits)
