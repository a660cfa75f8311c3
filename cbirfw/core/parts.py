"""`Part`, the base class of layouts, descriptors, transforms, matchers and re-rankers, and its registry.

Built-ins and plug-ins have separate namespaces, `cbirfw.` and `plugin.`, and so has each kind of part.
An unqualified name has one of two meanings. In text that a user types, it prefers a loaded plug-in
(`Part.get_display_name`). In an index or a saved search, it never depends on which plug-ins are loaded or
which built-ins exist (`Part.get_stored_name`).

`hash_repr` and `cache_by_identity` support caching on frozen objects, such as parts and methods.
"""

import annotationlib
import inspect
import keyword
import logging
import os
import re
import traceback
import weakref
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any, ClassVar, cast
from weakref import WeakKeyDictionary

import xxhash
from pydantic import BaseModel, ConfigDict, ValidationError

from cbirfw.core.output import escape_unprintable
from cbirfw.errors import CbirError, InputError, PartError

BUILT_IN_NAMESPACE, PLUGIN_NAMESPACE = "cbirfw", "plugin"
BUILT_IN_NAMES_ADDED_IN_0_2 = frozenset(
    {"blend", "colour_layout", "fingerprint", "meaning", "miniature", "originals", "outline", "rename"}
    | {"sift", "smooth_features", "swing", "verify"}
)
UNQUALIFIED_BUILT_IN_NAMES = BUILT_IN_NAMES_ADDED_IN_0_2.union(
    {"five", "grid", "scene", "whole"},
    {"classic", "dct", "histogram", "imported", "moments", "siglip", "vit", "wavelet"},
    {"balance", "favour", "join", "pca", "quantise", "smooth", "standardise", "unit", "whiten"},
    {"best_region", "kernel", "mahalanobis", "rocchio", "roi_overlap", "ssd"},
)
"""The unqualified names that mean a built-in in stored text; all others mean a plug-in.

This set is part of the stored formats. Do not extend it: a newer built-in is stored as `cbirfw.NAME`.
"""

RENAMED_PARAMETERS = {
    "kernel": {"sharpness": "gamma", "adaptation": "learning_rate", "loyalty": "query_weight"}
}
"""By built-in part: the current name of each parameter that released versions stored under another name."""
REGISTRY: dict[tuple[str, str], type[Part]] = {}
"""By stored name and kind. Read it through `get_registered_parts`."""
_skeleton_classes: WeakKeyDictionary[type[Part], None] = WeakKeyDictionary()  # a weak set, in order


class Part(BaseModel):
    """Frozen configuration. Defining a subclass registers it under its class name in snake case."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)

    name: ClassVar[str]
    """The part's name in a method's text. By default, the class name in snake case."""
    kind: ClassVar[str]
    version: ClassVar[int] = 1
    """Increment it when the same parameters give different output, so that stored features are recomputed."""

    def __init__(self, /, *values: Any, **parameters: Any) -> None:
        """Accept parameters by keyword, or positionally in the order of `get_parameter_names`."""
        names = self.get_parameter_names()
        if len(values) > len(names) or parameters.keys() & names[: len(values)]:
            raise InputError(f"{self.name} got too many values; it takes: {', '.join(names) or 'none'}")
        arguments = dict(zip(names, values, strict=False)) | parameters
        self._reject_old_parameter_names(arguments)
        paths = {
            name: os.fspath(value) for name, value in arguments.items() if isinstance(value, os.PathLike)
        }
        try:
            super().__init__(**arguments | paths)
        except ValidationError as error:
            raise InputError(f"{self.name}: {format_validation_error(error)}") from None

    @classmethod
    def __pydantic_init_subclass__(cls, **options: Any) -> None:
        if _is_unpickling_class():
            _skeleton_classes[cls] = None
            return
        if cls.__pydantic_complete__:  # Do not pickle the enclosing function's locals with the class.
            cls.__pydantic_parent_namespace__ = None
        if not cls.is_built_in():
            _stringify_undefined_annotations(cls)
        if "name" not in vars(cls):
            cls.name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", cls.__name__).lower()
        cls._reject_old_parameter_names(cls.model_fields)
        _register_unpickled_classes()
        _register_class(cls)

    @classmethod
    def get_parameter_names(cls) -> list[str]:
        """Return the parameter names, with those that the kind's base class defines last."""
        base = next(parent for parent in cls.__mro__ if "kind" in vars(parent))
        return sorted(cls.model_fields, key=lambda name: name in getattr(base, "model_fields", ()))

    @classmethod
    def get_renamed_parameters(cls) -> dict[str, str]:
        """Return the entries of `RENAMED_PARAMETERS` for this class and the built-ins that it extends."""
        names = (vars(base).get("name", "") for base in cls.__mro__ if _is_built_in_class(base))
        return {old: new for name in names for old, new in RENAMED_PARAMETERS.get(name, {}).items()}

    @classmethod
    def _reject_old_parameter_names(cls, names: Collection[str]) -> None:
        for old_name, new_name in cls.get_renamed_parameters().items() if names else ():
            if old_name in names:
                raise InputError(f"{cls.name}: the parameter {old_name!r} has been renamed to {new_name!r}")

    @classmethod
    def is_built_in(cls) -> bool:
        return _is_built_in_class(cls)

    @classmethod
    def get_qualified_name(cls) -> str:
        return f"{BUILT_IN_NAMESPACE if cls.is_built_in() else PLUGIN_NAMESPACE}.{cls.name}"

    @classmethod
    def get_stored_name(cls) -> str:
        """Return the name for indexes and saved searches, which is the same in every process and release."""
        is_implied = cls.is_built_in() == (cls.name in UNQUALIFIED_BUILT_IN_NAMES)
        return cls.name if is_implied else cls.get_qualified_name()

    @classmethod
    def get_display_name(cls) -> str:
        """Return the name for a user to type: `name`, qualified if a loaded plug-in shadows this built-in."""
        return cls.get_qualified_name() if cls.is_built_in() and cls.name in get_plugin_names() else cls.name

    @classmethod
    def get_defining_class(cls, attribute: str) -> type:
        """Return the first class in the method resolution order that defines `attribute`."""
        return next(base for base in cls.__mro__ if attribute in vars(base))

    @classmethod
    def inherits_from_built_in(cls, attribute: str) -> bool:
        """Return whether a class of cbirfw defines the `attribute` that this class uses."""
        return _is_built_in_class(cls.get_defining_class(attribute))

    @classmethod
    def overrides_without(cls, hook: str, dependent: str) -> bool:
        """Return whether `hook` is overridden by a subclass of the class that defines `dependent`."""
        order = cls.__mro__.index
        return order(cls.get_defining_class(hook)) < order(cls.get_defining_class(dependent))

    @contextmanager
    def wrap_errors(self, image: str | None = None) -> Iterator[None]:
        """Convert an exception from this part's code into a PartError that names the part and `image`."""
        try:
            yield
        except PartError as error:
            if image is None:
                raise
            raise PartError(f"{error}, on {image}") from error.__cause__
        except Exception as error:
            if isinstance(error, MemoryError | CbirError) and not isinstance(error, InputError):
                raise
            suffix = f" on {image}" if image else ""
            raise PartError(
                f"the {self.kind} {self.name} failed{suffix}: {_format_exception(error)}"
            ) from error

    def __str__(self) -> str:
        """Return the text form under the stored name."""
        return self.get_stored_name() + self._format_arguments(())

    def format_text(self, included_names: Collection[str] = ()) -> str:
        """Return the text form under the display name, with non-default parameters and `included_names`."""
        return self.get_display_name() + self._format_arguments(included_names)

    def _format_arguments(self, included_names: Collection[str]) -> str:
        changed = self.model_dump(mode="json", exclude_defaults=True)
        changed |= self.model_dump(mode="json", include=set(included_names)) if included_names else {}
        arguments = ", ".join(
            f"{key}={changed[key]!r}" for key in self.get_parameter_names() if key in changed
        )
        return f"({arguments})" if arguments else ""

    def get_identity(self) -> str:
        """Return a string that determines this part's output: its name, version and all parameters."""
        return f"{self.get_stored_name()}/{self.version}{self.model_dump_json()}"


def get_registered_parts() -> list[type[Part]]:
    """Return the classes that a method's text can name."""
    _register_unpickled_classes()
    return list(REGISTRY.values())


def get_plugin_names() -> set[str]:
    """Return the unqualified names of the loaded plug-ins of all kinds."""
    return {part.name for part in get_registered_parts() if not part.is_built_in()}


def _is_built_in_class(class_object: type) -> bool:
    return class_object.__module__.startswith("cbirfw.")


def _register_class(part: type[Part], logs_warning: bool = True) -> None:
    """Add `part` to the registry, replacing a class of the same stored name and kind."""
    if "kind" in vars(part) or part.name.startswith("_"):
        return
    if keyword.iskeyword(part.name) or not part.name.isidentifier():
        raise InputError(f"{part.name!r} is not a valid name in a method's text: rename {part.__name__}")
    key = part.get_stored_name(), part.kind
    if logs_warning and key in REGISTRY and REGISTRY[key].__module__ != part.__module__:
        logging.getLogger("cbirfw").warning(
            "two plug-in modules define the %s %r; the name now means the one loaded last",
            part.kind,
            part.name,
        )
    REGISTRY[key] = part


def _stringify_undefined_annotations(part: type[Part]) -> None:
    """Replace the annotations of each method that names something imported only under `TYPE_CHECKING`.

    cloudpickle evaluates them when it sends `part` to a worker, which would raise NameError.
    """
    for function in filter(inspect.isfunction, vars(part).values()):
        try:
            annotationlib.get_annotations(function)
        except NameError:
            function.__annotations__ = annotationlib.get_annotations(
                function, format=annotationlib.Format.STRING
            )


def _is_unpickling_class() -> bool:
    """Return whether cloudpickle is creating the empty skeleton of a class, which it fills afterwards.

    Only the call stack tells that from a class with an empty body. Pickles name this function of
    cloudpickle, so its name is stable.
    """
    frames = traceback.walk_stack(inspect.currentframe())
    return any(frame.f_code.co_name == "_make_skeleton_class" for frame, _ in frames)


def _register_unpickled_classes() -> None:
    """Register the skeleton classes that cloudpickle has since filled, as it does in a worker process.

    A class that returns to the process that defined it is reused, so its skeleton stays empty.
    """
    for part in list(_skeleton_classes):
        if "name" in vars(part):
            _skeleton_classes.pop(part, None)
            _register_class(part, logs_warning=False)  # A spawned worker also has it in `__mp_main__`.


def _format_exception(error: Exception) -> str:
    """Return `error` as one line, with the first traceback frame outside cbirfw."""
    message = escape_unprintable(" ".join(str(error).split()))
    if isinstance(error, InputError):
        return message
    locations = [
        f" ({os.path.basename(frame.f_code.co_filename)}, line {line})"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if not frame.f_globals.get("__name__", "").startswith(("cbirfw.", "concurrent.", "contextlib"))
    ]
    return f"{type(error).__name__}: {message}{''.join(locations[:1])}"


def format_validation_error(error: ValidationError) -> str:
    """Return the first of pydantic's errors as one line."""
    first_error = error.errors()[0]
    location = ".".join(map(str, first_error["loc"]))
    message = first_error["msg"].removeprefix("Value error, ")
    return escape_unprintable(f"{location}: {message}" if location else message)


def hash_repr(value: object) -> str:
    """Return 16 hex digits that identify `value` by its `ascii` form. They are the same in every process."""
    return xxhash.xxh3_64_hexdigest(ascii(value).encode())


def cache_by_identity[Function: Callable[..., Any]](function: Function) -> Function:
    """Cache the results of `function` for as long as its first argument, a frozen object, is alive.

    That argument is compared by identity: hashing its fields would be slow, and some cannot be hashed.
    A result must not refer to it, or neither is ever freed.
    """
    results_by_id: dict[int, dict[object, Any]] = {}

    @wraps(function)
    def get_result(owner: object, *arguments: Any, **keywords: Any) -> Any:
        if (results := results_by_id.get(id(owner))) is None:
            results = results_by_id.setdefault(id(owner), {})
            weakref.finalize(owner, results_by_id.pop, id(owner), None)
        if (key := (arguments, *keywords.items())) not in results:
            results[key] = function(owner, *arguments, **keywords)
        return results[key]

    return cast(Function, get_result)
