"""Methods: pipelines of parts, and their text form.

A *part* is one step with its parameters, like a scikit-learn estimator. In pipeline order, the kinds are:

- layout: divides an image into regions (boxes).
- descriptor: computes a feature vector for each region.
- transform: maps the vectors with a state that is fitted to the collection, as PCA does.
- matcher: fits a distance function to a query and its relevance judgements.
- re-ranker: reorders the top results, or refines their boxes.

The first three form a `View`, and run in an update. The last two run in each search.
"""

from cbirfw.methods.method import Method, MethodLike, StoredMethodText, resolve_method, to_method_list
from cbirfw.methods.view import View

__all__ = ["Method", "MethodLike", "StoredMethodText", "View", "resolve_method", "to_method_list"]
