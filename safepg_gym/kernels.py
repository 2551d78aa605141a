"""Compile inner loops with Numba, and make its cache and its errors safe to rely on."""

import hashlib
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from numba import njit
from numba.extending import is_jitted


def kernel(**options: Any) -> Callable[[Any], Any]:
    """``njit`` without the GIL, cached on disk. Import other modules' kernels by name to call them."""

    def compile_lazily(function: Any) -> Any:
        # Numba renews a cache only when the kernel's own file changes. The cache is named after the
        # function, so the name must change with the files of the kernels that it may call.
        others = [each.py_func for each in function.__globals__.values() if is_jitted(each)]
        sources = [
            Path(inspect.getfile(each)).read_bytes() + each.__qualname__.encode()
            for each in others
            if each.__module__ != function.__module__
        ]
        if sources:
            function.__qualname__ += f"_{hashlib.sha256(b''.join(sources)).hexdigest()[:8]}"
        compiled = njit(nogil=True, **options)(function)
        with suppress(RuntimeError):  # no folder is writable, so each process compiles for itself
            compiled.enable_caching()
        return compiled

    return compile_lazily


@contextmanager
def plain_interrupts() -> Iterator[None]:
    """Ctrl-C during a kernel surfaces as the cause of a ``SystemError``. Raise it as itself."""
    try:
        yield
    except SystemError as error:
        cause: BaseException | None = error
        while isinstance(cause, SystemError):
            cause = cause.__cause__ or cause.__context__
        if isinstance(cause, KeyboardInterrupt):
            raise cause from None
        raise
