"""Descriptors, which compute a feature vector for each region of an image."""

from cbirfw.descriptors.base import Descriptor, Imported
from cbirfw.descriptors.classic import Classic
from cbirfw.descriptors.colour import ColourLayout, Histogram, Moments
from cbirfw.descriptors.dct import DCT
from cbirfw.descriptors.miniature import Fingerprint, Miniature
from cbirfw.descriptors.pretrained import Meaning, Siglip, Vit
from cbirfw.descriptors.wavelet import Wavelet

__all__ = [
    "DCT",
    "Classic",
    "ColourLayout",
    "Descriptor",
    "Fingerprint",
    "Histogram",
    "Imported",
    "Meaning",
    "Miniature",
    "Moments",
    "Siglip",
    "Vit",
    "Wavelet",
]
