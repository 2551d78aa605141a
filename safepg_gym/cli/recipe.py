"""From an env id and a preset's options to an env and a model."""

import os
import pkgutil
import sys
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack
from torch import nn

from safepg_gym import checks
from safepg_gym.agents.algorithm import SafeAdaptivePG
from safepg_gym.cli.presets import BUDGETS, Options
from safepg_gym.loop.settings import SETTINGS

_MODEL_KEYS = (*SETTINGS, "policy", "policy_kwargs", "seed", "tensorboard_log")
_ENV_KEYS = ("n_envs", "env_kwargs", "env_wrapper", "frame_stack")
_ZOO_ONLY_KEYS = ("normalize", "callback", "vec_env_wrapper", "monitor_kwargs")
_MOST_COPIES = 4_096


@dataclass(frozen=True)
class Recipe:
    env_id: str
    options: Options

    def __post_init__(self) -> None:
        checks.keywords("preset", self.options, (*_MODEL_KEYS, *_ENV_KEYS, *BUDGETS, *_ZOO_ONLY_KEYS))
        if unsupported := [key for key in _ZOO_ONLY_KEYS if self.options.get(key)]:
            raise ValueError(
                f"This command does not apply {unsupported[0]}. Remove it, or train from Python."
            )

    @property
    def budget(self) -> dict[str, int]:
        """The limits that are set on the whole run, by their keys."""
        limits = {key: self.options.get(key) for key in BUDGETS}
        return {key: checks.count(key, limit, least=0) for key, limit in limits.items() if limit is not None}

    def remaining(self, model: SafeAdaptivePG) -> dict[str, int]:
        return {key: max(limit - spent(model)[key], 0) for key, limit in self.budget.items()}

    def make_model(self) -> SafeAdaptivePG:
        keywords = {key: value for key, value in self.options.items() if key in _MODEL_KEYS}
        if name := keywords.get("policy_kwargs", {}).get("activation_fn"):
            known = nn.modules.activation.__all__
            activation = getattr(nn, checks.choice("activation_fn", str(name).rpartition(".")[2], known))
            keywords["policy_kwargs"] = keywords["policy_kwargs"] | {"activation_fn": activation}
        return SafeAdaptivePG(env=self.make_env(), **keywords)

    def make_env(self, copies: int | None = None) -> Any:
        """The plainest form that serves, since the fast collectors take only plain envs."""
        copies = copies or checks.count("n_envs", self.options.get("n_envs", 1), most=_MOST_COPIES)
        if frames := self.options.get("frame_stack"):
            return VecFrameStack(make_vec_env(self._make_one, copies), checks.count("frame_stack", frames))
        if copies > 1:
            return make_vec_env(self._make_one, copies)
        env = self._make_one()
        is_stock = not (self.options.get("env_kwargs") or self.options.get("env_wrapper"))
        return env.spec.id if is_stock and env.spec and env.spec.vector_entry_point else env

    def _make_one(self) -> gym.Env:
        wrappers = self.options.get("env_wrapper") or []
        if (wrappers or ":" in self.env_id) and os.getcwd() not in sys.path:
            # Last, so that a stray file cannot shadow an installed module.
            sys.path.append(os.getcwd())
        try:
            env = gym.make(self.env_id, **self.options.get("env_kwargs", {}))
        except gym.error.NameNotFound as error:
            raise ValueError(f"{error} For your own env, write module:Id.") from error
        for wrapper in wrappers if isinstance(wrappers, list) else [wrappers]:
            env = _wrap(env, wrapper)
        return env


def spent(model: SafeAdaptivePG) -> dict[str, int]:
    return {"n_timesteps": model.num_timesteps, "n_episodes": model.num_episodes}


def _wrap(env: gym.Env, wrapper: Any) -> gym.Env:
    """``wrapper`` is a class's dotted name, or ``{name: keywords}``."""
    is_pair = isinstance(wrapper, dict) and len(wrapper) == 1
    name, keywords = next(iter(wrapper.items())) if is_pair else (wrapper, None)
    try:
        kind = pkgutil.resolve_name(str(name))
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(f"Cannot import the env_wrapper {name!r} ({error}). Write module.Class.") from error
    if not (isinstance(kind, type) and issubclass(kind, gym.Wrapper)):
        raise ValueError(
            f"The env_wrapper {name!r} is not a Gymnasium wrapper. Name a subclass of gym.Wrapper."
        )
    return kind(env, **checks.mapping(f"The keywords of {name}", keywords))
