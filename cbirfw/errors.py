"""The exceptions for errors that a user can fix. Each message is one line that names the cause."""


class CbirError(Exception):
    """The base class of all expected errors, as opposed to bugs in cbirfw."""


class InputError(CbirError, ValueError):
    """An argument, a method or a file's content is invalid."""


class ImageError(InputError):
    """An image file cannot be decoded, or exceeds a size limit."""


class PartError(InputError):
    """A layout, descriptor or other part raised an exception, which is the `__cause__`."""


class StoreError(CbirError):
    """An index is missing, corrupt, in a newer format or not writable."""


class WorkerError(CbirError):
    """A worker process or a Dask cluster failed or is unreachable."""
