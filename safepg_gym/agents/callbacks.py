"""SB3 callbacks with SB3's timing, and the checks that they leave the episodes under way alone."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback, ConvertCallback

from safepg_gym.facts.spaces import map_arrays
from safepg_gym.facts.view import EnvView
from safepg_gym.facts.wrapping import split_infos

_SHARED_ENV = (
    "A callback uses the training env, which would disturb the episodes under way. "
    "Give it an env of its own, or use the env between learn() calls."
)
_READ_ONLY = (
    "The arrays in a callback's locals are read-only, since the guarantee is about what the env gives. "
    "To change observations, actions or rewards, wrap the env."
)


class StoppedByCallback(Exception):
    """Unwinds the loop when ``on_step`` returns a false value."""


class CallbackBridge:
    def __init__(self, callback: BaseCallback, view: EnvView, tb_log_name: str) -> None:
        self.callback, self._view, self._tb_log_name = callback, view, tb_log_name
        family, own = list(_family(callback)), view.object_ids()
        if any(own & EnvView(each.eval_env).object_ids() for each in family if hasattr(each, "eval_env")):
            raise ValueError(_SHARED_ENV)
        # SB3's own callbacks use no other env than their eval_env.
        self._is_watched = any(
            isinstance(each, ConvertCallback) or not type(each).__module__.startswith("stable_baselines3.")
            for each in family
        )

    def start(self) -> None:
        model = self.callback.model
        names = {"self": model, "env": model.env, "total_timesteps": model._total_timesteps}
        self.callback.on_training_start(names | {"tb_log_name": self._tb_log_name}, globals())

    def call(self, event: str) -> Any:
        before = self._is_watched and self._view.position()
        try:
            result = getattr(self.callback, event)()
        except ValueError as error:
            if "read-only" in str(error):
                raise ValueError(f"{error}. {_READ_ONLY}") from error
            raise
        if before and before != self._view.position():
            raise ValueError(_SHARED_ENV)
        return result

    def on_step(
        self, actions: np.ndarray, observations: Any, rewards: np.ndarray, dones: np.ndarray, infos: Any
    ) -> None:
        arrays = {"actions": actions, "new_obs": observations, "rewards": rewards, "dones": dones}
        names = map_arrays(_read_only, arrays)
        names["infos"] = split_infos(infos, len(dones)) if isinstance(infos, dict) else infos
        self.callback.update_locals(names | {"clipped_actions": names["actions"]})
        if not self.call("on_step"):
            raise StoppedByCallback


def _read_only(values: Any) -> np.ndarray:
    view = np.asarray(values).view()
    view.flags.writeable = False
    return view


def _family(callback: Any) -> Iterator[BaseCallback]:
    if isinstance(callback, BaseCallback):
        yield callback
        children = [getattr(callback, name, None) for name in ("callback", "callback_on_new_best")]
        for child in [*children, *getattr(callback, "callbacks", ())]:
            yield from _family(child)
