"""Compile inner loops with Numba, and make its cache and its errors safe to rely on."""

import hashlib
import re
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, get_origin

from numba import njit
from numba.core.registry import CPUDispatcher

_ROOT = Path(__file__).parent.parent
_IMPORT = re.compile(r"^from (safepg_gym[\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)


def kernel(**options: Any) -> Callable[[Any], Any]:
    """``njit`` without the GIL, cached on disk. Annotate a kernel that returns a tuple as ``tuple[...]``."""

    def compile_lazily(function: Any) -> Any:
        # Numba renews a cache only when the kernel's own file changes, yet it builds in the kernels,
        # constants and records of other files. The cache is named after the function, so rename that.
        function.__qualname__ += f"_{_digest(function.__module__)}"
        compiled: Any = njit(nogil=True, **options)(function)
        if isinstance(compiled, CPUDispatcher):  # it is not under NUMBA_DISABLE_JIT
            with suppress(RuntimeError):  # no folder is writable, so each process compiles for itself
                compiled.enable_caching()
            returns_tuple = get_origin(function.__annotations__.get("return")) is tuple
            compiled.__class__ = _TupleKernel if returns_tuple else _Kernel
        return compiled

    return compile_lazily


class _Kernel(CPUDispatcher):
    def compile(self, sig: Any) -> Any:
        """Ctrl-C waits for the end, since Python would ignore it in LLVM's callbacks and finalizers."""
        handler, held = signal.getsignal(signal.SIGINT), []
        if not callable(handler) or threading.current_thread() is not threading.main_thread():
            return super().compile(sig)
        signal.signal(signal.SIGINT, lambda *arguments: held.append(arguments))
        try:
            return super().compile(sig)
        finally:
            signal.signal(signal.SIGINT, handler)
            if held:
                handler(*held[0])


class _TupleKernel(_Kernel):
    """If Ctrl-C comes while Numba returns a tuple of arrays, it is only the cause of a ``SystemError``."""

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        try:
            return super().__call__(*arguments, **keywords)
        except SystemError as error:
            cause: BaseException = error
            while isinstance(cause, SystemError) and cause.__cause__:
                cause = cause.__cause__
            raise cause from None


@cache
def _digest(module: str) -> str:
    """Of the module's source, and that of every module of the package that it imports, however indirectly."""
    modules = [module]
    for each in modules:
        for parent, names in _IMPORT.findall(_source(each)):
            found = (parent, *(f"{parent}.{name}" for name in re.findall(r"\w+", names)))
            modules += [name for name in found if name not in modules and _source(name)]
    return hashlib.sha256("".join(map(_source, modules)).encode()).hexdigest()[:8]


@cache
def _source(module: str) -> str:
    path = _ROOT.joinpath(*module.split(".")).with_suffix(".py")
    return path.read_text(encoding="utf-8") if path.is_file() else ""
