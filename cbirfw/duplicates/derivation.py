"""Whether one file's pixels are what rescaling and re-encoding another file gives.

The source is resized to the copy's resolution, and the two are compared in tiles of 8 x 8 samples per
channel. A JPEG encoder moves each DCT coefficient of a tile by at most half a quantisation step, and the
steps are stored in the file. A tile's error is the norm of the part of its difference that exceeds this.
Two more tests find edits that are too faint for any one tile: a gain in that excess over the whole image,
and a few differing tiles in a copy that libjpeg otherwise reproduces exactly.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from io import BytesIO
from typing import Any, NamedTuple, cast

import cv2
import imagecodecs
import numpy as np
import scipy.fft
from PIL import ExifTags, Image, ImageOps, JpegImagePlugin

from cbirfw.core.arrays import LUMA_WEIGHTS, Array
from cbirfw.duplicates.metadata import Metadata, open_image
from cbirfw.errors import ImageError
from cbirfw.images import ImageDocument
from cbirfw.images.files import wrap_decode_errors
from cbirfw.images.isolation import to_public_image
from cbirfw.images.limits import DECODE_BUDGET_BYTES, MemoryBudget

_BAND_HEIGHT = 128  # rows that are processed at once; a multiple of every JPEG macroblock height
_ROUNDING_ERROR = 1.0  # per coefficient, from 8-bit samples and integer DCTs
# Tolerances of a tile's error. A uniform shift of one level gives an error of 8.
_MIN_TOLERANCE, _MAX_FLAT_TOLERANCE, _CONTRAST_TOLERANCE = 6.0, 18.0, 0.08
_OUTLIER_FACTOR = 4  # times the 98th percentile of the errors
# Regression slopes of the excess on the prediction. Plain copies measure under half of these.
_MAX_DETAIL_GAIN, _MAX_SATURATION_GAIN = 0.001, 0.004
_GAIN_REGULARISER = 2000  # added to the prediction's energy, so that a flat or grey image has no gain
_MAX_EDITED_FRACTION = 0.03  # of the non-uniform tiles; another encoder or resampler changes more
_MIN_ERROR_RATIO, _EXACT_ERROR = 4, 0.01  # of the mean errors in the two directions
_MIN_SPECTRUM_RATIO = 0.075  # Enlargements measure up to 0.06, and photos from 0.09.
# In quantisation steps. Rounding to a new lattice gives a mean of 0.25, or from 0.19 after clipping.
_MAX_LATTICE_RESIDUAL, _MAX_DECODED_RESIDUAL = 0.18, 0.13
_MIN_LATTICE_STEPS = (4, 10)  # The coarser lattice survives added noise and sharpening.
_MAX_TRANSCODING_ERROR = 0.1  # mean tile error of a JPEG that was encoded from the source's exact pixels

_DCT_1D = scipy.fft.dct(np.eye(8), norm="ortho", axis=0)
_DCT = np.kron(_DCT_1D, _DCT_1D).T.astype(np.float32)
_FREQUENCIES = np.add.outer(range(8), range(8)).ravel()
_RGB_TO_YCBCR = np.array(
    [[*LUMA_WEIGHTS, 0], [-0.168736, -0.331264, 0.5, 128], [0.5, -0.418688, -0.081312, 128]]
)
_T = Image.Transpose
_TO_STORED_ORIENTATION = {2: _T.FLIP_LEFT_RIGHT, 3: _T.ROTATE_180, 4: _T.FLIP_TOP_BOTTOM, 5: _T.TRANSPOSE}
_TO_STORED_ORIENTATION |= {6: _T.ROTATE_90, 7: _T.TRANSVERSE, 8: _T.ROTATE_270}
_memory = MemoryBudget(DECODE_BUDGET_BYTES)

type _Size = tuple[int, int]
type _Resampler = Callable[[Image.Image, _Size, range], Array]


class Derivation(NamedTuple):
    original: int | None = None
    """Which file of the pair, 0 or 1, the other was made from. None if that is unknown."""
    is_verified: bool = False
    """Whether `original` reproduces the other file's pixels. If `original` is None, the pixels are equal."""

    def reverse(self) -> Derivation:
        return self if self.original is None else self._replace(original=1 - self.original)


class _Channel(NamedTuple):
    samples: Array
    """(height, width) uint8, at the stored resolution."""
    steps: Array
    """The 64 quantisation steps. They are zero for a lossless format."""
    subsampling: _Size = (1, 1)


class _Raster:
    """A file's pixels at full resolution, without colour management."""

    def __init__(self, data: bytes, metadata: Metadata) -> None:
        self.data, self.metadata = data, metadata
        self.profile, self.transpose, self.jpeg_channels = None, None, None
        if not metadata.is_8_bit_rgb:
            self.upright = self.render_srgb()
            return
        image = open_image(data)
        self.profile = image.info.get("icc_profile") or image.info.get("nclx_profile")
        if image.format in ("JPEG", "MPO"):
            self.transpose = _TO_STORED_ORIENTATION.get(image.getexif().get(ExifTags.Base.Orientation, 1))
            self.jpeg_channels = _decode_jpeg_channels(data, cast(JpegImagePlugin.JpegImageFile, image))
        ImageOps.exif_transpose(image, in_place=True)
        is_opaque = not image.has_transparency_data or np.asarray(image.convert("RGBA"))[..., 3].min() == 255
        self.upright = image.convert("RGB" if is_opaque else "RGBA")

    def render_srgb(self) -> Image.Image:
        return ImageDocument(self.data).decode_preview(max(self.metadata.width, self.metadata.height))

    @property
    def mean_step(self) -> float:
        return float(self.jpeg_channels[0].steps.mean()) if self.jpeg_channels else 0.0


def _decode_jpeg_channels(data: bytes, image: JpegImagePlugin.JpegImageFile) -> list[_Channel]:
    """Return Y, Cb and Cr. A greyscale file has neutral chroma."""
    tables = [np.array(image.quantization[layer[3]], np.float32) for layer in image.layer]
    if image.mode == "L":
        luma = np.asarray(image)
        neutral = _Channel(np.broadcast_to(np.uint8(128), luma.shape), np.zeros(64, np.float32))
        return [_Channel(luma, tables[0]), neutral, neutral]
    samples = imagecodecs.jpeg8_decode(data, outcolorspace="YCbCr", fancyupsampling=False)
    factors = np.array([layer[1:3] for layer in image.layer])
    return [
        _Channel(samples[::y, ::x, index], tables[index], (x, y))
        for index, (x, y) in enumerate((factors.max(axis=0) // factors).tolist())
    ]


def _resize_with_pillow(
    resample: Image.Resampling, reducing_gap: float | None, image: Image.Image, size: _Size, rows: range
) -> Array:
    if resample == Image.Resampling.NEAREST:  # A fractional `box` would round ties differently.
        return np.asarray(image.resize(size, resample))[rows.start : rows.stop]
    box = 0, rows.start * image.height / size[1], image.width, rows.stop * image.height / size[1]
    return np.asarray(image.resize((size[0], len(rows)), resample, box, reducing_gap))


def _resize_with_opencv(interpolation: int, image: Image.Image, size: _Size, rows: range) -> Array:
    return cv2.resize(np.asarray(image), size, interpolation=interpolation)[rows.start : rows.stop]


_RESAMPLERS: list[_Resampler] = [
    *(partial(_resize_with_pillow, resample, None) for resample in Image.Resampling),
    *(partial(_resize_with_pillow, Image.Resampling[name], 2.0) for name in ("BICUBIC", "LANCZOS")),
    *(partial(_resize_with_opencv, kind) for kind in (cv2.INTER_AREA, cv2.INTER_LINEAR, cv2.INTER_CUBIC)),
]


class _Model:
    """The hypothesis that `copy` was made from `source`, with the resampler that fits a sample band best."""

    def __init__(self, copy: _Raster, source: _Raster) -> None:
        self.copy, self.source = copy, source
        if copy.jpeg_channels:
            self._channels = copy.jpeg_channels
        else:
            steps = np.zeros(64, np.float32)
            self._channels = [_Channel(np.asarray(band), steps) for band in copy.upright.split()]
        height, width = self._channels[0].samples.shape
        self._size = width, height
        self._bands = [range(top, min(top + _BAND_HEIGHT, height)) for top in range(0, height, _BAND_HEIGHT)]
        self._sample_band = max(self._bands, key=self._measure_detail)
        images = [source.upright]
        if source.profile and source.profile != copy.profile and source.upright.mode == "RGB":
            images.append(source.render_srgb())
        if copy.transpose is not None:
            images = [image.transpose(copy.transpose) for image in images]
        resamplers = _RESAMPLERS[:1] if images[0].size == self._size else _RESAMPLERS
        fits = [
            (self._measure_sample_error(resize(image, self._size, self._sample_band)), image, resize)
            for image in images
            for resize in resamplers
        ]
        self.sample_error, self._image, self._resize = min(fits, key=lambda fit: fit[0])

    def is_within_tolerance(self) -> bool:
        """Return whether every tile of every channel is reproduced, with no systematic residual."""
        prediction = self._resize(self._image, self._size, range(self._size[1]))
        is_resized, is_from_jpeg = self._image.size != self._size, bool(self.source.jpeg_channels)
        flat_tolerance = _MAX_FLAT_TOLERANCE if is_resized or is_from_jpeg else _MIN_TOLERANCE
        errors: list[list[Array]] = [[] for _ in self._channels]
        moments = np.zeros((len(self._channels), 2, 64))
        for band in self._bands:
            for index, tiles in enumerate(self._iterate_tiles(prediction[band.start : band.stop], band)):
                error = np.linalg.norm(excess := _compute_excess(*tiles), axis=1)
                # Resamplers differ at edges, but preserve a tile's mean. A JPEG decoder resamples the chroma.
                is_resampled = is_resized or (is_from_jpeg and index > 0)
                contrast = 8 * tiles[1].std(axis=1) if is_resampled else 0
                tolerance = flat_tolerance + _CONTRAST_TOLERANCE * contrast
                # A tile's mean and gradients, where a faint watermark shows, get the least tolerance.
                low_error = np.linalg.norm(excess[:, _FREQUENCIES <= 1], axis=1)
                low_tolerance = _MIN_TOLERANCE + (0 if is_resized else _CONTRAST_TOLERANCE * contrast)
                is_shifted = (low_error > low_tolerance) | (abs(excess[:, 0]) > flat_tolerance)
                if (error > tolerance).any() or is_shifted.any():
                    return False
                errors[index].append(error)
                moments[index] += _compute_gain_moments(excess, *tiles[1:])
        has_outlier = any(
            error.max() > _MIN_TOLERANCE + _OUTLIER_FACTOR * np.percentile(error, 98, method="lower")
            for error in map(np.concatenate, errors)
        )
        return not (
            has_outlier
            or _estimate_gain(moments[:1, :, _FREQUENCIES >= 4]) > _MAX_DETAIL_GAIN
            or _estimate_gain(moments[1:, :, :1]) > _MAX_SATURATION_GAIN
            or self._has_local_edit(prediction)
        )

    def _has_local_edit(self, prediction: Array) -> bool:
        """Return whether encoding `prediction` with the copy's tables gives all but a few of its tiles."""
        if not self.copy.jpeg_channels:
            return False
        tables = [channel.steps.astype(int).tolist() for channel in self._channels if channel.steps.any()]
        subsampling = {(1, 1): "4:4:4", (2, 1): "4:2:2"}.get(self._channels[1].subsampling, "4:2:0")
        image = Image.fromarray(prediction).convert("L" if len(tables) == 1 else "RGB")
        image.save(file := BytesIO(), "JPEG", qtables=tables, subsampling=subsampling)
        data, differing_count, non_uniform_count = file.getvalue(), 0, 0
        encoded = _decode_jpeg_channels(data, cast(JpegImagePlugin.JpegImageFile, open_image(data)))
        for pair in zip(self._channels[: len(tables)], encoded, strict=False):
            if pair[0].samples.shape != pair[1].samples.shape:
                return False
            actual, predicted = (_split_tiles(_pad(channel.samples, 8, 8, mode="edge")) for channel in pair)
            differing_count += (actual != predicted).any(axis=1).sum()
            non_uniform_count += int(np.count_nonzero(np.ptp(actual, axis=1)))
        return bool(0 < differing_count <= _MAX_EDITED_FRACTION * non_uniform_count)

    def is_reversed(self) -> bool:
        """Return whether the source shows signs of having been made from the copy."""
        return self._is_source_on_lattice() or self._is_source_enlarged() or self._is_source_replicated()

    def _is_source_replicated(self) -> bool:
        """Return whether the source only repeats the copy's columns, as a nearest-neighbour resize does."""
        if self.source.upright.width <= self.copy.upright.width or self.sample_error > _EXACT_ERROR:
            return False
        source_count, copy_count = (
            np.diff(np.asarray(raster.upright), axis=1).any(axis=(0, 2)).sum()
            for raster in (self.source, self.copy)
        )
        return bool(source_count == copy_count)

    def _is_source_enlarged(self) -> bool:
        """Return whether the source's power spectrum drops at the copy's Nyquist frequency."""
        width = self._size[0]
        if not (1.15 < self._image.width / width < 5 and _EXACT_ERROR < self.sample_error < _MIN_TOLERANCE):
            return False
        rows = np.asarray(self._image.convert("L"))[:: math.ceil(self._image.height / 256)]
        power = np.square(scipy.fft.dct(rows.astype(np.float32), axis=1)).mean(axis=0)
        above, below = (
            power[int(start * width) : int(stop * width) + 1] for start, stop in [(1, 1.3), (0.5, 0.7)]
        )
        return bool(np.median(above) < _MIN_SPECTRUM_RATIO * np.median(below))

    def _is_source_on_lattice(self) -> bool:
        """Return whether the source's DCT coefficients lie near multiples of the copy's steps."""
        is_same_size = self.copy.upright.size == self.source.upright.size
        # Similar steps give similar lattices, whichever file is the original.
        has_similar_steps = is_same_size and self.source.mean_step > 0.7 * self.copy.mean_step
        if has_similar_steps or not self.copy.jpeg_channels:
            return False
        prediction = self._resize(self._image, self._size, self._sample_band)
        actual, predicted, steps = next(self._iterate_tiles(prediction, self._sample_band))
        is_complete = ~np.isnan(actual).any(axis=1)
        decoded, predicted = (tiles[is_complete] @ _DCT / steps for tiles in (actual, predicted))
        levels = np.rint(decoded)
        masks = [(levels != 0) & (steps >= min_step) for min_step in _MIN_LATTICE_STEPS]
        # Clipping at 0 and 255 moves a document's decoded coefficients off the lattice.
        return _measure_residual(decoded, predicted, masks[0]) < _MAX_DECODED_RESIDUAL or any(
            _measure_residual(levels, predicted, mask) < _MAX_LATTICE_RESIDUAL for mask in masks
        )

    def _measure_detail(self, band: range) -> float:
        rows = self._channels[0].samples[band.start : band.stop : 4]
        return float(abs(np.diff(rows.astype(np.int16))).sum())

    def _measure_sample_error(self, prediction: Array) -> float:
        excess = [_compute_excess(*tiles) for tiles in self._iterate_tiles(prediction, self._sample_band)]
        return float(np.linalg.norm(np.concatenate(excess), axis=1).mean())

    def _iterate_tiles(self, prediction: Array, band: range) -> Iterator[tuple[Array, Array, Array]]:
        """Yield each channel's actual and predicted (n, 64) tiles and its steps. Actual padding is NaN."""
        prediction = prediction.astype(np.float32)
        if self.copy.jpeg_channels:
            prediction = cv2.transform(prediction, _RGB_TO_YCBCR)
        for (samples, steps, (x, y)), predicted in zip(self._channels, cv2.split(prediction), strict=True):
            actual = samples[band.start // y : math.ceil(band.stop / y)].astype(np.float32)
            predicted = _pad(predicted, 8 * x, 8 * y, mode="edge")
            predicted = cv2.resize(predicted, None, fx=1 / x, fy=1 / y, interpolation=cv2.INTER_AREA)
            yield _split_tiles(_pad(actual, 8, 8, constant_values=np.nan)), _split_tiles(predicted), steps


def _compute_gain_moments(excess: Array, predicted: Array, steps: Array) -> Array:
    """Return the (2, 64) sums of excess x coefficient and of coefficient squared, over (n, 64) tiles."""
    coefficients = (predicted - 128) @ _DCT
    coefficients *= abs(coefficients) > steps + 2 * _ROUNDING_ERROR  # Smaller ones are mostly noise.
    return np.array([(excess * coefficients).sum(axis=0), np.square(coefficients).sum(axis=0)])


def _estimate_gain(moments: Array) -> float:
    """Return the absolute least-squares slope from (channels, 2, coefficients) moments."""
    product, energy = moments.sum(axis=(0, 2))
    return float(abs(product) / (energy + _GAIN_REGULARISER))


def _measure_residual(levels: Array, predicted: Array, mask: Array) -> float:
    """Return the mean absolute difference of two (n, 64) arrays in `mask`, or inf for too few values."""
    residuals = [np.zeros(0)]
    for frequency in range(1, 15):  # not the DC coefficient, which flat areas repeat
        selected = mask & (frequency == _FREQUENCIES)
        level, value = levels[selected], predicted[selected]
        if (abs(level) > 1.5).sum() >= 16:  # enough to estimate the gain of any sharpening or blur
            gain = value @ level / (level @ level)
            residuals.append(np.unique(abs(value / max(gain, 0.5) - level)))
    pooled = np.concatenate(residuals)
    return float(pooled.mean()) if len(pooled) >= 64 else math.inf


def _pad(samples: Array, x_multiple: int, y_multiple: int, **options: Any) -> Array:
    height, width = samples.shape
    return np.asarray(np.pad(samples, ((0, -height % y_multiple), (0, -width % x_multiple)), **options))


def _split_tiles(samples: Array) -> Array:
    return samples.reshape(len(samples) // 8, 8, -1, 8).swapaxes(1, 2).reshape(-1, 64)


def _compute_excess(actual: Array, predicted: Array, steps: Array) -> Array:
    """Return the part of each tile's difference, as 64 DCT coefficients, that quantisation cannot explain."""
    bounds = steps / 2 + _ROUNDING_ERROR

    def subtract_bounds(difference: Array) -> Array:
        coefficients = difference @ _DCT
        return np.asarray(coefficients - coefficients.clip(-bounds, bounds))

    is_padding = np.isnan(actual)
    difference = np.where(is_padding, np.float32(0), actual - predicted)
    excess = subtract_bounds(difference)
    if not steps.any():
        return excess
    # The decoder discards the padding and clips at 0 and 255. Accelerated projected gradient descent finds
    # the values of those samples that minimise the error.
    may_be_lower, may_be_higher = is_padding | (actual == 0), is_padding | (actual == 255)
    selected = np.flatnonzero(excess.any(axis=1) & (may_be_lower | may_be_higher).any(axis=1))
    current = extrapolated = difference[selected]
    lower = np.where(may_be_lower[selected], -np.inf, current)
    upper = np.where(may_be_higher[selected], np.inf, current)
    for iteration in range(16 if len(selected) else 0):
        updated = (extrapolated - subtract_bounds(extrapolated) @ _DCT.T).clip(lower, upper)
        current, extrapolated = updated, updated + iteration / (iteration + 3) * (updated - current)
    excess[selected] = subtract_bounds(current)
    return excess


def _is_webp_encoding(copy: _Raster, source: _Raster) -> bool:
    """Return whether libwebp reproduces the copy exactly, at the quality that gives its compressed size."""
    if copy.metadata.format != "WEBP" or copy.metadata.is_lossless:
        return False

    @cache
    def encode(quality: int) -> bytes:
        to_public_image(source.upright).save(file := BytesIO(), "WEBP", quality=quality)
        return file.getvalue()

    def read_chunk_size(data: bytes) -> int:
        return int.from_bytes(data[data.find(b"VP8 ") + 4 :][:4], "little")

    size = read_chunk_size(copy.data)
    quality = bisect_left(range(100), size, key=lambda quality: read_chunk_size(encode(quality)))
    return any(  # The size is not strictly monotonic in the quality.
        open_image(encode(nearby)).tobytes() == copy.upright.tobytes()
        for nearby in (quality, max(quality - 1, 0), min(quality + 1, 100))
    )


def has_same_aspect_ratio(first: Metadata, second: Metadata) -> bool:
    """Return whether one size is a multiple of the other, allowing one pixel for rounding."""
    difference = abs(first.width * second.height - second.width * first.height)
    return difference <= max(first.width + first.height, second.width + second.height)


def find_derivation(data: tuple[bytes, bytes], metadata: tuple[Metadata, Metadata]) -> Derivation:
    """Determine which of two files was made from the other by rescaling and re-encoding, if either was."""
    if has_same_aspect_ratio(*metadata):
        pixel_count = sum(item.width * item.height for item in metadata)
        with suppress(ImageError), _memory.reserve(24 * pixel_count), wrap_decode_errors():
            return _compare_rasters(*map(_Raster, data, metadata, strict=True))
    return Derivation()


def _compare_rasters(first: _Raster, second: _Raster) -> Derivation:
    if first.upright.mode != second.upright.mode:
        return Derivation()
    if first.profile and second.profile and first.profile != second.profile and first.upright.mode == "RGB":
        # Equal samples are different colours under different profiles.
        first.upright, second.upright = first.render_srgb(), second.render_srgb()
    is_same_size = first.upright.size == second.upright.size
    if is_same_size and first.upright.tobytes() == second.upright.tobytes():
        # If only one file is lossless, it was decoded from the other.
        is_lossless = [first.metadata.is_lossless, second.metadata.is_lossless]
        return Derivation(is_lossless.index(False) if sum(is_lossless) == 1 else None, is_verified=True)
    for index, (source, copy) in enumerate([(first, second), (second, first)]):
        if is_same_size and _is_webp_encoding(copy, source):
            return Derivation(index, is_verified=True)
    models = _Model(second, first), _Model(first, second)  # indexed by the supposed original
    is_reversed = [model.is_reversed() for model in models]
    if any(is_reversed):
        return Derivation() if all(is_reversed) else Derivation(1 - is_reversed.index(True))
    original = int(models[1].sample_error < models[0].sample_error)
    model, reverse = models[original], models[1 - original]
    is_enlargement = math.prod(model.copy.upright.size) > math.prod(model.source.upright.size)
    # Only JPEG's quantisation is modelled, so `reverse` fails for another lossy format even if it is true.
    is_reverse_modelled = model.source.metadata.is_lossless or model.source.jpeg_channels
    if is_same_size and not is_reverse_modelled and model.sample_error > _MAX_TRANSCODING_ERROR:
        return Derivation()
    if reverse.sample_error > _MIN_ERROR_RATIO * model.sample_error + _EXACT_ERROR:
        if model.is_within_tolerance():
            return Derivation(original, is_verified=not is_enlargement)
    elif reverse.sample_error <= _EXACT_ERROR and (is_same_size or not first.mean_step + second.mean_step):
        # Each reproduces the other, so the larger or more finely quantised file adds nothing.
        costs = [(raster.upright.width, -raster.mean_step) for raster in (first, second)]
        return Derivation(None if costs[0] == costs[1] else costs.index(min(costs)))
    has_no_more_detail = is_enlargement and _EXACT_ERROR < model.sample_error < _MIN_TOLERANCE / 2
    return Derivation(original if has_no_more_detail else None)
