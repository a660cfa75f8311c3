"""Content-based image retrieval: search by an image, a region or a text, with relevance feedback."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cbirfw.api import Index
    from cbirfw.core.plugins import load_plugin
    from cbirfw.descriptors import Descriptor
    from cbirfw.duplicates.copies import Copy
    from cbirfw.errors import CbirError, ImageError, InputError, PartError, StoreError, WorkerError
    from cbirfw.evaluation import Dataset, Report, System, User, evaluate, evaluate_duplicates
    from cbirfw.index.registry import (
        IndexSummary,
        delete_index,
        find_image_files,
        find_moved_index,
        indexed_folder,
        list_indexes,
        relink_index,
    )
    from cbirfw.index.storage.metadata import Info
    from cbirfw.index.update.run import UpdateReport
    from cbirfw.layouts import Layout
    from cbirfw.local import LocalFeatures
    from cbirfw.matchers import Matcher
    from cbirfw.methods import Method, View
    from cbirfw.rerankers import Reranker
    from cbirfw.search import (
        IRRELEVANT,
        PAGE_SIZE,
        Breakdown,
        Hit,
        ImageLike,
        Mark,
        Match,
        QueryImage,
        Ranking,
        Search,
        SearchState,
    )
    from cbirfw.transforms import Transform

# Both libraries send telemetry unless these variables are set before they are imported.
os.environ.update(ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1")

__version__ = "0.3.0.dev0"
__all__ = [
    "IRRELEVANT",
    "PAGE_SIZE",
    "Breakdown",
    "CbirError",
    "Copy",
    "Dataset",
    "Descriptor",
    "Hit",
    "ImageError",
    "ImageLike",
    "Index",
    "IndexSummary",
    "Info",
    "InputError",
    "Layout",
    "LocalFeatures",
    "Mark",
    "Match",
    "Matcher",
    "Method",
    "PartError",
    "QueryImage",
    "Ranking",
    "Report",
    "Reranker",
    "Search",
    "SearchState",
    "StoreError",
    "System",
    "Transform",
    "UpdateReport",
    "User",
    "View",
    "WorkerError",
    "delete_index",
    "evaluate",
    "evaluate_duplicates",
    "find_image_files",
    "find_moved_index",
    "indexed_folder",
    "list_indexes",
    "load_plugin",
    "relink_index",
]
# Searched in order: `api` registers every built-in part, and `evaluation` is slow to import.
_EXPORTING_MODULES = (
    "api",
    "core.plugins",
    "descriptors",
    "duplicates.copies",
    "errors",
    "index.registry",
    "index.storage.metadata",
    "index.update.run",
    "layouts",
    "local",
    "matchers",
    "methods",
    "rerankers",
    "search",
    "transforms",
    "evaluation",
)


def __getattr__(name: str) -> Any:
    """Import `name` lazily, so that the command installs its SIGINT handler before the slow imports."""
    if name in __all__:
        modules = (import_module(f"cbirfw.{module}") for module in _EXPORTING_MODULES)
        globals()[name] = next(getattr(module, name) for module in modules if hasattr(module, name))
    elif not name.startswith("_"):
        import_module("cbirfw.api")  # This binds the subpackages, such as `cbirfw.layouts`.
    if name not in globals():
        raise AttributeError(f"module 'cbirfw' has no attribute {name!r}")
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
