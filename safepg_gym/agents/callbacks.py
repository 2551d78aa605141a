"""SB3 callbacks with SB3's timing, and the checks that they leave the episodes under way alone."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.callbacks import BaseCallback, ConvertCallback

from safepg_gym.facts.spaces import map_arrays
from safepg_gym.facts.view import EnvView
from safepg_gym.facts.wrapping import split_infos
from safepg_gym.rollouts.stream import Shown

_SHARED_ENV = (
    "A callback uses the training env, which would disturb the episodes under way. "
    "Give it an env of its own, use EvalCallback, or use the env between learn() calls."
)
_READ_ONLY = (
    "The arrays in a callback's locals are read-only, since the guarantee is about what the env gives. "
    "To change observations, actions or rewards, wrap the env."
)
_ARRAYS = ("actions", "new_obs", "rewards", "dones")


class StoppedByCallback(Exception):
    """Unwinds the loop when ``on_step`` returns a false value."""


class CallbackBridge:
    def __init__(self, callback: BaseCallback, view: EnvView, tb_log_name: str) -> None:
        self.callback, self._view, self._tb_log_name = callback, view, tb_log_name
        family, own = list(_family(callback)), view.object_ids()
        evaluators = [each for each in family if hasattr(each, "eval_env")]
        self._sharing: list[Any] = [each for each in evaluators if own & EnvView(each.eval_env).object_ids()]
        # SB3's own callbacks read few locals, and use no other env than their eval_env.
        self.is_custom = any(
            isinstance(each, ConvertCallback) or not type(each).__module__.startswith("stable_baselines3.")
            for each in family
        )

    @property
    def needs_env_next(self) -> bool:
        """Whether the next step sets off an evaluation on the training env."""
        return any(each.eval_freq > 0 and (each.n_calls + 1) % each.eval_freq == 0 for each in self._sharing)

    def start(self) -> None:
        model = self.callback.model
        names = {"self": model, "env": model.env, "total_timesteps": model._total_timesteps}
        self.callback.on_training_start(names | {"tb_log_name": self._tb_log_name}, globals())

    def call(self, event: str, is_idle: bool = False) -> Any:
        """Unless the env ``is_idle``, the callback must leave it where it is."""
        before = (self.is_custom or self._sharing) and not is_idle and self._view.position()
        try:
            result = getattr(self.callback, event)()
        except ValueError as error:
            if "read-only" in str(error):
                raise ValueError(f"{error}. {_READ_ONLY}") from error
            raise
        if before and before != self._view.position():
            raise ValueError(_SHARED_ENV)
        return result

    def on_step(self, step: Shown, is_idle: bool) -> None:
        names = map_arrays(_read_only, {name: getattr(step, name) for name in _ARRAYS})
        infos, count = step.infos, len(step.dones)
        names["infos"] = split_infos(infos, count) if isinstance(infos, dict) else infos
        if self.is_custom:
            self.callback.model._last_obs = map_arrays(_read_only, step.last_obs)
            names["obs_tensor"] = map_arrays(torch.tensor, step.last_obs)
            names["log_probs"] = torch.tensor([np.nan] * count if step.log_probs is None else step.log_probs)
        self.callback.update_locals(names | {"clipped_actions": names["actions"]})
        if not self.call("on_step", is_idle):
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
