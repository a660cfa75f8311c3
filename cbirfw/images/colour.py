"""Conversion to 8-bit sRGB: bit depth, H.273 colour spaces (wide gamut, HDR), ICC profiles and alpha."""

from collections.abc import Callable, Iterator
from functools import cached_property, lru_cache
from io import BytesIO
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageCms

from cbirfw.core.arrays import Array, Pixels

MAX_14_BIT_VALUE = 16383
_WHITE_LEVELS = (255, 1023, 4095, MAX_14_BIT_VALUE, 65535)
_STRIP_PIXELS = 2**19
_PQ, _HLG = 16, 18  # H.273 transfer characteristics
# HDR reference white (ITU-R BT.2408). It maps to sRGB white, and brighter values are clipped.
_REFERENCE_WHITE_NITS = 203
_HLG_PEAK_NITS, _HLG_GAMMA = 1000, 1.2
_BT2020_LUMINANCE = np.array([0.2627, 0.678, 0.0593], np.float32)
_P3_TO_SRGB = [[1.2249, -0.2249, 0], [-0.0421, 1.0421, 0], [-0.0196, -0.0786, 1.0982]]
_TO_SRGB_PRIMARIES = {
    9: [[1.6605, -0.5876, -0.0729], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1188]],  # BT.2020
    11: _P3_TO_SRGB,
    12: _P3_TO_SRGB,
}
WHITE_BACKGROUND, DARK_BACKGROUND = "white", "#404040"
_MIN_LIGHT_LEVEL = 215  # of 255


def iter_row_strips(width: int, height: int, multiple: int = 1) -> Iterator[slice]:
    """Yield slices of a multiple of `multiple` rows, which bound the size of a conversion's temporaries."""
    step = max(1, _STRIP_PIXELS // (width * multiple)) * multiple
    return (slice(top, min(top + step, height)) for top in range(0, height, step))


class SampleRange(NamedTuple):
    """The sample values that map to 0 and 255."""

    black_level: float
    white_level: float

    @classmethod
    def from_values(cls, values: Array) -> SampleRange:
        """Infer the range of `values`, of shape (height, width, channels).

        The dtype does not determine it: 12-bit sensors write 16-bit files, and floats have no fixed range.
        Values that fit no standard white level, or would be nearly black, get min-max scaling.
        """
        low, high = _compute_min_max(values)
        sample = _to_finite_float32(values.flat[:: 1 + values.size // 2**20])
        quantiles = np.quantile(sample, [0.001, 0.999]).tolist()
        if high - low > 8 * (quantiles[1] - quantiles[0]) > 0:  # outliers: hot pixels, or a no-data sentinel
            low, high = quantiles
        white = _find_white_level(values, high)
        if white == MAX_14_BIT_VALUE and not (sample % 257).any():  # dark 8-bit data scaled to 16 bits
            white = 65535
        is_too_dark = white == 255 and high < 64
        return cls(0, white) if low >= 0 and white and not is_too_dark else cls(low, high)

    def to_8_bits(self, values: Array) -> Pixels:
        scaled = _to_finite_float32(values)
        scaled -= self.black_level
        scaled *= 255 / ((self.white_level - self.black_level) or 1)
        return np.asarray(np.rint(scaled, out=scaled).clip(0, 255), np.uint8)


class SampleArray:
    """A (height, width, channels) array of any dtype, converted to 8 bits in strips of rows.

    `mode` is the Pillow mode of the channels. `sample_range` is inferred by default. `negative` inverts the
    colour channels.
    """

    def __init__(
        self, values: Array, mode: str, sample_range: SampleRange | None = None, negative: bool = False
    ) -> None:
        self.mode, self.size = mode, (values.shape[1], values.shape[0])
        self.has_transparency_data = mode in ("LA", "La", "RGBA", "RGBa")
        colour_count = Image.getmodebands(mode) - self.has_transparency_data
        self._colour, self._alpha = (
            values[..., :colour_count],
            values[..., colour_count : Image.getmodebands(mode)],
        )
        self._negative = negative
        self.sample_range = sample_range or (
            SampleRange(0, 255) if values.dtype == np.uint8 else SampleRange.from_values(self._colour)
        )

    @classmethod
    def from_array(cls, values: Array) -> SampleArray:
        """Wrap `values` as grey or RGB, with or without alpha, according to its channel count."""
        values = np.atleast_3d(values)
        return cls(values, ("L", "LA", "RGB", "RGBA")[values.shape[2] - 1])

    def convert_rows(self, rows: slice) -> Image.Image:
        values = self._colour[rows]
        if values.dtype != np.uint8 or self.sample_range != (0, 255):
            values = self.sample_range.to_8_bits(values)
        if self._negative:
            values = 255 - values
        if self.has_transparency_data:
            values = np.dstack([values, self._alpha_range.to_8_bits(self._alpha[rows])])
        return Image.frombytes(self.mode, values.shape[1::-1], values.tobytes())

    @cached_property
    def _alpha_range(self) -> SampleRange:
        """Inferred separately from `sample_range`, since 12-bit colour often has 16-bit alpha."""
        high = _compute_min_max(self._alpha)[1]
        return SampleRange(0, _find_white_level(self._alpha, high) or high)


def _find_white_level(values: Array, high: float) -> int | None:
    white_levels = (1, *_WHITE_LEVELS) if values.dtype.kind in "fb" else _WHITE_LEVELS
    return next((white for white in white_levels if high <= white), None)


def _compute_min_max(values: Array) -> tuple[float, float]:
    strips = (values[rows] for rows in iter_row_strips(values.shape[1], values.shape[0]))
    extrema = [
        (strip.min(), strip.max())
        for strip in (map(_to_finite_float32, strips) if values.dtype.kind == "f" else strips)
    ]
    return float(np.min(extrema)), float(np.max(extrema))


def _to_finite_float32(values: Array) -> Array:
    with np.errstate(over="ignore"):
        return np.asarray(np.nan_to_num(values.astype(np.float32), copy=False, posinf=0, neginf=0))


def _linearize_srgb(signal: Array) -> Array:
    return np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)


def _linearize_pq(signal: Array) -> Array:
    root = signal ** (32 / 2523)
    peak_fraction = (np.maximum(root - 107 / 128, 0) / (2413 / 128 - 2392 / 128 * root)) ** (8192 / 1305)
    return np.asarray(peak_fraction * 10000 / _REFERENCE_WHITE_NITS)


def _linearize_hlg(signal: Array) -> Array:
    return np.where(
        signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
    )


# Browsers treat the SDR video transfer functions as sRGB, so those are omitted.
_LINEARIZERS: dict[int, Callable[[Array], Array]] = {
    8: lambda signal: signal,
    _PQ: _linearize_pq,
    _HLG: _linearize_hlg,
}


class Nclx(NamedTuple):
    """A colour space given by ITU-T H.273 code points instead of an ICC profile."""

    primaries: int
    transfer: int

    @classmethod
    def from_code_points(cls, primaries: int, transfer: int) -> Nclx | None:
        """Return None if the colour space needs no conversion, or is unsupported."""
        return (
            cls(primaries, transfer) if primaries in _TO_SRGB_PRIMARIES or transfer in _LINEARIZERS else None
        )

    def to_srgb(self, image: Image.Image) -> Image.Image:
        """Return `image` converted to sRGB, with its alpha channel unchanged."""
        pixels = np.array(image.convert("RGBA" if image.has_transparency_data else "RGB"))
        lookup_table = _LINEARIZERS.get(self.transfer, _linearize_srgb)(np.linspace(0, 1, 256)).astype(
            np.float32
        )
        matrix = np.array(_TO_SRGB_PRIMARIES.get(self.primaries, np.eye(3)), np.float32)
        for rows in iter_row_strips(*image.size):
            linear = lookup_table[pixels[rows, :, :3]]
            if self.transfer == _HLG:  # HLG is scene-referred: apply the display's OOTF.
                luminance = (linear @ _BT2020_LUMINANCE)[..., None]
                linear *= luminance ** (_HLG_GAMMA - 1) * (_HLG_PEAK_NITS / _REFERENCE_WHITE_NITS)
            linear = (linear @ matrix.T).clip(0, 1)
            signal = np.where(linear <= 0.0031308, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055)
            pixels[rows, :, :3] = np.rint(255 * signal)
        return Image.fromarray(pixels)


def convert_to_resizable_mode(image: Image.Image) -> Image.Image:
    """Return the 8-bit `image` in a mode that can be interpolated: L, LA, RGB, RGBA or CMYK."""
    if image.has_transparency_data:
        mode = "LA" if image.mode in ("1", "L", "LA", "La") else "RGBA"
    elif image.mode in ("L", "RGB", "CMYK"):
        mode = image.mode
    else:
        mode = "L" if image.mode == "1" else "RGB"
    return image if image.mode == mode else image.convert(mode)


def choose_background(rows: Image.Image) -> str:
    """Return the background for sampled `rows` of an LA or RGBA image: dark if it is light, else white."""
    grey, alpha = np.moveaxis(np.asarray(rows.convert("LA")), 2, 0)
    opaque = alpha > alpha.max() // 2
    if not 0 < opaque.mean() < 0.95:
        return WHITE_BACKGROUND
    is_light = grey >= _MIN_LIGHT_LEVEL
    outline = opaque & ~(np.roll(opaque, 1, axis=1) & np.roll(opaque, -1, axis=1))
    is_light_drawing = (
        is_light[opaque].sum() >= 0.6 * opaque.sum() and is_light[outline].sum() >= 0.6 * outline.sum()
    )
    return DARK_BACKGROUND if is_light_drawing else WHITE_BACKGROUND


def to_srgb(image: Image.Image, profile: bytes | None, background: str = WHITE_BACKGROUND) -> Image.Image:
    """Convert an L, LA, RGB, RGBA or CMYK `image` from its ICC `profile` to sRGB, over `background`."""
    if image.mode in ("LA", "RGBA"):
        flattened = Image.new("RGB", image.size, background)
        flattened.paste(to_srgb(image.convert(image.mode[:-1]), profile), mask=image.getchannel("A"))
        return flattened
    if profile and (transform := _build_icc_transform(profile, image.mode)):
        return transform.apply(image)
    return image if image.mode == "RGB" else image.convert("RGB")


@lru_cache(maxsize=32)
def _build_icc_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    try:
        # LittleCMS's one-pixel cache is not safe to share between threads.
        return ImageCms.buildTransform(
            ImageCms.getOpenProfile(BytesIO(profile)),
            ImageCms.createProfile("sRGB"),
            mode,
            "RGB",
            flags=ImageCms.Flags.NOCACHE,
        )
    except ImageCms.PyCMSError:
        return None  # As browsers do, ignore a profile that is corrupt or for another mode.
