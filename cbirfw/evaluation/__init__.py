"""Offline evaluation: data sets, ranking metrics, simulated relevance feedback and reports."""

from cbirfw.evaluation.dataset import Dataset
from cbirfw.evaluation.duplicates import evaluate_duplicates
from cbirfw.evaluation.experiment import evaluate
from cbirfw.evaluation.report import Report
from cbirfw.evaluation.simulation import User
from cbirfw.evaluation.systems import System

__all__ = ["Dataset", "Report", "System", "User", "evaluate", "evaluate_duplicates"]
