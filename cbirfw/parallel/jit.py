"""JIT compilation of inner loops. Importing this module loads numba, which takes half a second."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, cast

import numba


def jit_compile[Function: Callable[..., Any]](function: Function) -> Function:
    """Decorator that compiles `function` on its first call. Floating-point sums may be reordered.

    The result releases the GIL, and the caller provides the threads: numba's own parallel mode can abort
    under concurrent calls.
    """
    dispatcher = numba.njit(nogil=True, fastmath={"reassoc", "contract", "nsz"})(function)
    with suppress(RuntimeError):  # No cache directory is writable, so each process recompiles.
        dispatcher.enable_caching()
    return cast(Function, dispatcher)
