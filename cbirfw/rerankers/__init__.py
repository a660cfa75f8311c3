"""Re-rankers: second-stage scoring and localisation of a search's top results."""

from cbirfw.rerankers.base import ImageBatch, Reranker, Shortlist
from cbirfw.rerankers.originals import Originals
from cbirfw.rerankers.outline import Outline
from cbirfw.rerankers.verify import Verify

__all__ = ["ImageBatch", "Originals", "Outline", "Reranker", "Shortlist", "Verify"]
