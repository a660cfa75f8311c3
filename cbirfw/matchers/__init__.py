"""Matchers, which compute distances from the query and learn from relevance feedback."""

from cbirfw.matchers.base import Matcher
from cbirfw.matchers.examples import FeatureSpace, TrainingExamples
from cbirfw.matchers.kernel import Kernel, Swing
from cbirfw.matchers.quadratic import SSD, BestRegion, Mahalanobis, Rocchio, RoiOverlap
from cbirfw.matchers.scorer import Quadratic, Scorer

__all__ = [
    "SSD",
    "BestRegion",
    "FeatureSpace",
    "Kernel",
    "Mahalanobis",
    "Matcher",
    "Quadratic",
    "Rocchio",
    "RoiOverlap",
    "Scorer",
    "Swing",
    "TrainingExamples",
]
