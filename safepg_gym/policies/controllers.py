"""A user's controller may have a memory, so each episode gets a copy of its own."""

import inspect
import io
import pickle
from collections.abc import Callable
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import numpy as np

from safepg_gym.facts.spaces import select

# Envs, spaces, trained models and compiled functions are referred to, never copied.
_SHARED_LIBRARIES = ("gymnasium.", "stable_baselines3.", "numba.")


class Template:
    """Makes fresh copies of a controller as it is now: a function of one observation, or SB3's ``predict``.

    The copies share classes, modules and handles; ``probes.require_repeatable`` looks for memory there.
    """

    def __init__(self, controller: Any) -> None:
        if isinstance(controller, FunctionType):
            controller = _with_own_globals(controller)
        elif hasattr(controller, "predict") and is_sb3_style(controller):
            controller = _Predicting(controller)
        self._packed, self._shared = _pack(controller, (*_SHARED_LIBRARIES, "torch.nn.parameter"))

    def fresh(self) -> Callable[..., Any]:
        return _unpack(self._packed, self._shared)


def snapshot(controller: Any) -> Any:
    """A copy that later use of the original does not change."""
    return _unpack(*_pack(controller, _SHARED_LIBRARIES))


class _Predicting:
    """Calls ``predict`` on one observation at a time, and carries its state."""

    def __init__(self, model: Any) -> None:
        self._model, self._state, self._is_first = model, None, True
        self._takes_state = "state" in inspect.signature(model.predict).parameters

    def __call__(self, observation: Any, **keywords: Any) -> Any:
        if self._takes_state:
            keywords |= {"state": self._state, "episode_start": np.array([self._is_first])}
        keywords.setdefault("deterministic", True)
        actions, self._state = self._model.predict(select(observation, None), **keywords)
        self._is_first = False
        return actions[0]


def is_sb3_style(controller: Any) -> bool:
    """An MPC may be callable, and have a ``predict`` of its own kind."""
    return not callable(controller) or "deterministic" in inspect.signature(controller.predict).parameters


def _is_handle(item: Any) -> bool:
    """A file, lock or socket, which cannot be copied."""
    if type(item).__module__ in ("builtins", "numpy", "pickle"):  # the pickler has its own ways with these
        return False
    try:
        item.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
    except TypeError:
        return True
    return False


def _with_own_globals(function: FunctionType) -> FunctionType:
    """Under a name that cannot be imported, a function is pickled with the globals that it uses."""
    twin = FunctionType(
        function.__code__, function.__globals__, None, function.__defaults__, function.__closure__
    )
    twin.__kwdefaults__, twin.__qualname__ = function.__kwdefaults__, f"<copy of {function.__qualname__}>"
    vars(twin).update(vars(function))
    return twin


def _pack(controller: Any, libraries: tuple[str, ...]) -> tuple[bytes | None, list[Any]]:
    shared: list[Any] = []

    class Packer(cloudpickle.Pickler):
        def persistent_id(self, item: Any) -> int | None:
            is_fixed = isinstance(item, type | ModuleType | CodeType)
            if (
                is_fixed
                or _is_handle(item)
                or any(kind.__module__.startswith(libraries) for kind in type(item).__mro__)
            ):
                shared.append(item)
                return len(shared) - 1
            return None

    file = io.BytesIO()
    try:
        Packer(file).dump(controller)
    except (pickle.PicklingError, TypeError, ValueError):
        return None, [controller]
    return file.getvalue(), shared


def _unpack(packed: bytes | None, shared: list[Any]) -> Any:
    return shared[0] if packed is None else _Unpacker(packed, shared).load()


class _Unpacker(pickle.Unpickler):
    def __init__(self, packed: bytes, shared: list[Any]) -> None:
        super().__init__(io.BytesIO(packed))
        self._shared = shared

    def persistent_load(self, index: int) -> Any:
        return self._shared[index]
