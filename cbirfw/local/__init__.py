"""Local features: keypoint extraction, an inverted index of visual words, and spatial verification."""

from cbirfw.local.keypoints import LocalFeatures
from cbirfw.local.sift import Sift

__all__ = ["LocalFeatures", "Sift"]
