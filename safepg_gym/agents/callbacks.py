"""SB3 callbacks with SB3's timing, and the guard that keeps them off the training env."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback

from safepg_gym.agents.env_view import EnvView
from safepg_gym.agents.wrapping import split_infos

_SHARED_ENV = (
    "A callback uses the training env, which would disturb the episodes under way. "
    "Give it an env of its own, or use the env between learn() calls."
)
_DISTURBING = ("reset", "step", "step_async", "set_attr", "set_wrapper_attr")
_RELAYS = ("env_method", "call")  # they call the method that their first argument names


class StoppedByCallback(Exception):
    """Unwinds the loop when ``on_step`` returns a false value."""


class CallbackBridge:
    def __init__(self, callback: BaseCallback, view: EnvView, tb_log_name: str) -> None:
        self.callback, self._targets, self._tb_log_name = callback, view.objects(), tb_log_name
        self.is_in_callback = False
        own = set(map(id, self._targets))
        for each in _family(callback):
            if hasattr(each, "eval_env") and own & set(map(id, EnvView(each.eval_env).objects())):
                raise ValueError(_SHARED_ENV)

    def start(self) -> None:
        model = self.callback.model
        names = {"self": model, "env": model.env, "total_timesteps": model._total_timesteps}
        self.callback.on_training_start(names | {"tb_log_name": self._tb_log_name}, globals())

    def call(self, event: str) -> Any:
        self.is_in_callback = True
        try:
            return getattr(self.callback, event)()
        finally:
            self.is_in_callback = False

    def on_step(
        self, actions: np.ndarray, observations: Any, rewards: np.ndarray, dones: np.ndarray, infos: Any
    ) -> None:
        infos = split_infos(infos, len(dones)) if isinstance(infos, dict) else infos
        self.callback.update_locals(
            {
                "actions": actions,
                "clipped_actions": actions,
                "new_obs": observations,
                "rewards": rewards,
                "dones": dones,
                "infos": infos,
            }
        )
        if not self.call("on_step"):
            raise StoppedByCallback

    @contextmanager
    def guarding(self) -> Iterator[None]:
        """Refuse any use of the training env from within a callback, before it does harm."""
        guarded = [
            (target, name, vars(target).get(name))
            for target, name in itertools.product(self._targets, _DISTURBING + _RELAYS)
            if callable(getattr(target, name, None))
        ]
        for target, name, _ in guarded:
            setattr(target, name, _Guard(getattr(target, name), name in _RELAYS, self))
        try:
            yield
        finally:
            for target, name, own in guarded:
                if own:
                    setattr(target, name, own)
                else:
                    delattr(target, name)


class _Guard:
    __slots__ = ("_bridge", "_is_relay", "_method")

    def __init__(self, method: Any, is_relay: bool, bridge: CallbackBridge) -> None:
        self._method, self._is_relay, self._bridge = method, is_relay, bridge

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._bridge.is_in_callback and (not self._is_relay or (args and args[0] in _DISTURBING)):
            raise ValueError(_SHARED_ENV)
        return self._method(*args, **kwargs)

    def __reduce__(self) -> Any:
        # A copy of the env is the callback's own, and goes unguarded.
        return partial, (self._method,)


def _family(callback: Any) -> Iterator[BaseCallback]:
    if isinstance(callback, BaseCallback):
        yield callback
        children = [getattr(callback, name, None) for name in ("callback", "callback_on_new_best")]
        for child in [*children, *getattr(callback, "callbacks", ())]:
            yield from _family(child)
