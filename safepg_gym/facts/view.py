"""Look inside a ``VecEnv``: its wrappers and its copies of the env, in this process or in workers."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv, VectorWrapper
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper

from safepg_gym.facts import workers
from safepg_gym.facts.describe import Facts, describe
from safepg_gym.facts.wrappers import keeps_rewards, layers, only_watches
from safepg_gym.facts.wrapping import VectorEnvAdapter


class EnvView:
    def __init__(self, env: VecEnv) -> None:
        self.env = env
        self.outer: list[Any] = []  # wrappers around the whole batch, from the outside in
        while isinstance(env, VecEnvWrapper):
            self.outer.append(env)
            env = env.venv
        self.vec_env = env
        base: Any = env.vector_env if isinstance(env, VectorEnvAdapter) else env
        while isinstance(base, VectorWrapper):
            self.outer.append(base)
            base = base.env
        self.base = base
        self.local: list[gym.Env] = getattr(base, "envs", [])  # the copies that live in this process
        self.has_workers = hasattr(base, "processes")
        if self.has_workers:
            workers.require_in_step(base)
            workers.prepare(base)

    def each(self, function: Callable[..., Any], *arguments: Any) -> list[Any]:
        """``function(copy, *arguments)`` where each copy lives. A batch with no separate copies is one."""
        if self.has_workers:
            return workers.visit(self.base, function, *arguments)
        whole: Any = self.base if isinstance(self.base, VectorEnv) else _Attributes(self.base)
        copies = self.local or [whole]
        return [function(copy, *arguments) for copy in copies]

    @cached_property
    def facts(self) -> list[Facts]:
        return self.each(describe)

    @property
    def has_copies(self) -> bool:
        """Whether each env of the batch is an object of its own, with a seed of its own."""
        return bool(self.local or self.has_workers)

    @property
    def unknown_wrappers(self) -> list[str]:
        """Those around the whole batch that may change actions or rewards."""
        return [type(each).__name__ for each in self.outer if not keeps_rewards(type(each))]

    @property
    def is_unaltered(self) -> bool:
        """Whether every wrapper only watches."""
        return all(only_watches(type(each)) for each in self.outer) and not any(
            f.wrappers for f in self.facts
        )

    @property
    def is_stock(self) -> bool:
        """Whether the copies are known, with no replay, to give independent episodes of one task."""
        return all(each.is_stock for each in self.facts) and not self.unknown_wrappers

    def object_ids(self) -> set[int]:
        """Of what would be stepped in this process, were anyone to use the env."""
        return {id(self.base), *(id(env.unwrapped) for env in self.local)}

    def position(self) -> list[Any]:
        """Changes when the env is stepped or reset, whether through the batch or directly."""
        uses = getattr(self.vec_env, "uses", None)
        return [uses, *(self.each(_position) if self.local or self.has_workers else [])]


def _position(env: gym.Env) -> list[Any]:
    """The counters of TimeLimit and Monitor, and the state of the env's generator."""
    stack = layers(env)
    counts = [vars(each).get(name) for each in stack for name in ("_elapsed_steps", "total_steps")]
    generator = vars(stack[-1]).get("_np_random")
    return [
        *counts,
        isinstance(generator, np.random.Generator) and str(generator.bit_generator.state["state"]),
    ]


class _Attributes:
    """Another library's ``VecEnv``, which shows its envs only through ``get_attr``."""

    def __init__(self, env: VecEnv) -> None:
        self._env = env

    def __getattr__(self, name: str) -> Any:
        if not self._env.has_attr(name):
            raise AttributeError(name)
        return self._env.get_attr(name)[0]
