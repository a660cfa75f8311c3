"""SIFT, the local features of the `detail` method. Its stages are in `sift_stages`."""

from typing import ClassVar

import numpy as np
from pydantic import Field

from cbirfw.core.arrays import Array, Pixels
from cbirfw.local.keypoints import MAX_KEYPOINTS, LocalFeatures

_MAX_UPSCALE = 1.25
_GAIN, _OFFSET = 5.5, 0.1  # These spread RootSIFT components over the four levels of two bits.
_HISTOGRAM_SHAPE = (-1, 4, 4, 8)  # keypoints, rows, columns, orientations


class Sift(LocalFeatures):
    """SIFT keypoints (Lowe 2004) with RootSIFT descriptors (Arandjelovic and Zisserman 2012).

    It departs from Lowe's for speed. The image is not doubled, but the base sigma is smaller. Keypoints are
    selected before they are described, and each is described from a small resampled patch. Low-contrast
    keypoints are kept where there are no others, so that a crop of a smooth region can be matched.

    >>> index = Index.build("photos", method="detail | sift(keypoints=2000, side=1800)")
    """

    bits: ClassVar[int] = 2

    keypoints: int = Field(default=900, ge=1, le=MAX_KEYPOINTS)
    """The maximum number of keypoints per image. Each takes 50 bytes in the index."""
    side: int = Field(default=1152, ge=64, le=4096)
    """A larger image is downscaled to this longer side. An object needs about 40 pixels at that size."""

    @property
    def input_size(self) -> int:  # type: ignore[override]
        return self.side

    def detect(self, pixels: Pixels) -> tuple[Array, Array]:
        import cv2

        from cbirfw.local.sift_stages import (
            BASE_SIGMA,
            LAYERS_PER_OCTAVE,
            assign_orientations,
            compute_gradient_histograms,
            find_dog_extrema,
            iter_octaves,
            rank_keypoints,
        )

        grey = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY).astype(np.float32)
        upscale = float(np.clip(self.side / max(grey.shape), 1, _MAX_UPSCALE))
        grey = np.asarray(cv2.resize(grey, None, fx=upscale, fy=upscale, interpolation=cv2.INTER_CUBIC))
        pyramid, extrema = [], [np.zeros((0, 5))]
        for octave_index, layers in enumerate(iter_octaves(grey, 0.5 * upscale)):
            pyramid += layers[:LAYERS_PER_OCTAVE]
            extrema.append(np.insert(find_dog_extrema(layers), 4, octave_index, axis=1))
        x, y, layer, contrast, octave = np.concatenate(extrema).T
        if not len(x):
            return np.zeros((0, 4)), np.zeros((0, 128))
        positions, radii = (x + 1j * y) * 2**octave, BASE_SIGMA * 2 ** (octave + layer / LAYERS_PER_OCTAVE)
        # A keypoint is described in the pyramid level just below its scale, in that level's pixels.
        levels = (octave * LAYERS_PER_OCTAVE + np.rint(layer) - 1).clip(0, len(pyramid) - 1).astype(np.intp)
        level_scales = 0.5 ** (levels // LAYERS_PER_OCTAVE)
        level_positions, level_radii = positions * level_scales, radii * level_scales
        best = rank_keypoints(pixels, positions / max(grey.shape), radii, contrast)[: self.keypoints]
        indices, angles = assign_orientations(pyramid, levels[best], level_positions[best], level_radii[best])
        best, angles = best[indices[: self.keypoints]], angles[: self.keypoints]
        frames = level_radii[best] * np.exp(1j * angles)
        histograms = compute_gradient_histograms(pyramid, levels[best], level_positions[best], frames)
        geometry = np.column_stack([positions.real + 0.5, positions.imag + 0.5, radii])[best] / upscale
        return np.column_stack([geometry, angles]), (np.sqrt(histograms) * _GAIN - _OFFSET).clip(0, 1)

    def mirrored(self, vectors: Array) -> Array:
        return np.roll(vectors.reshape(_HISTOGRAM_SHAPE)[:, ::-1, :, ::-1], 1, axis=3).reshape(vectors.shape)

    def inverted(self, vectors: Array) -> Array:
        return vectors.reshape(_HISTOGRAM_SHAPE)[:, ::-1, ::-1].reshape(vectors.shape)
