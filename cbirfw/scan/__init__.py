"""Retrieval: the k nearest rows of a view under any scorer. `planner` chooses the algorithm.

A scorer is a fitted distance function. A *form* is a `Quadratic` scorer: a weighted squared Euclidean or
Mahalanobis distance to one point. Only a form can be evaluated on PQ codes or by the compiled scan, so any
other scorer supplies surrogate forms, its `candidate_scorers`, which select the rows that it rescores.
"""

from cbirfw.scan.exact import compute_placement_distances, find_best_placements
from cbirfw.scan.planner import ScanPlan, choose_plan, search_neighbors
from cbirfw.scan.topk import Neighbors, ScanRequest, SearchMode, is_in

__all__ = [
    "Neighbors",
    "ScanPlan",
    "ScanRequest",
    "SearchMode",
    "choose_plan",
    "compute_placement_distances",
    "find_best_placements",
    "is_in",
    "search_neighbors",
]
