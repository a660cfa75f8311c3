"""Transforms: the steps between extracted and searched features, fitted to the collection."""

from cbirfw.transforms.base import Transform
from cbirfw.transforms.decomposition import Pca, Whiten
from cbirfw.transforms.fusion import Blend, Favour, Join, Rename
from cbirfw.transforms.scaling import Balance, Quantise, Standardise, Unit
from cbirfw.transforms.smoothing import Smooth, SmoothFeatures

__all__ = [
    "Balance",
    "Blend",
    "Favour",
    "Join",
    "Pca",
    "Quantise",
    "Rename",
    "Smooth",
    "SmoothFeatures",
    "Standardise",
    "Transform",
    "Unit",
    "Whiten",
]
