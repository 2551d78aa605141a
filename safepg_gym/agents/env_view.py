"""Look inside a ``VecEnv``: its wrappers, its envs and their attributes, in this process or in workers."""

import re
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import gymnasium as gym
from gymnasium.vector import VectorWrapper
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper

from safepg_gym.agents.workers import let_specs_travel, require_in_step
from safepg_gym.agents.wrapping import VectorEnvAdapter

# Wrappers go by the name of the library class that defines their stepping, since RL Zoo swaps in subclasses.
_LIBRARIES = ("gymnasium.", "stable_baselines3.", "sb3_contrib.", "rl_zoo3.")
_GYM_MAKE = {"TimeLimit", "PatchedTimeLimit", "OrderEnforcing", "PassiveEnvChecker"}
_ONLY_WATCH = _GYM_MAKE | {
    *("Wrapper", "Monitor", "RecordEpisodeStatistics", "RecordVideo", "RenderCollection", "HumanRendering"),
    *("VectorWrapper", "VecMonitor", "VecCheckNan", "VecVideoRecorder"),
}
_KEEP_REWARDS = _ONLY_WATCH | {
    *("ObservationWrapper", "FrameStackObservation", "TimeAwareObservation", "TimeFeatureWrapper"),
    *("VectorObservationWrapper", "VecFrameStack", "VecTransposeImage", "VecExtractDictObs"),
}
# These keep actions within the inner env's box; another action wrapper might not, and costs may follow.
_KEEP_ACTIONS_IN_BOX = {"RescaleAction", "DiscretizeAction"}


def _stepper(wrapper: type | None) -> str:
    for kind in wrapper.__mro__ if wrapper else ():
        if {"step", "step_wait"} & vars(kind).keys():
            return kind.__name__ if kind.__module__.startswith(_LIBRARIES) else ""
    return ""


def is_from_gym_make(wrapper: type) -> bool:
    return wrapper.__module__.startswith(_LIBRARIES) and wrapper.__name__ in _GYM_MAKE


def only_watches(wrapper: type | None) -> bool:
    return (
        wrapper is not None and wrapper.__module__.startswith(_LIBRARIES) and _stepper(wrapper) in _ONLY_WATCH
    )


def keeps_rewards(wrapper: type | None) -> bool:
    stepper = _stepper(wrapper)
    if wrapper and stepper == "ActionWrapper":
        return wrapper.__name__ in _KEEP_ACTIONS_IN_BOX
    return stepper in _KEEP_REWARDS


def layers(env: gym.Env) -> list[Any]:
    """The wrappers from the outside in, then the env itself."""
    return [env, *layers(env.env)] if isinstance(env, gym.Wrapper) else [env]


def _subclasses(kind: type) -> Iterator[type]:
    subclasses: list[type] = kind.__subclasses__()
    for subclass in subclasses:
        yield subclass
        yield from _subclasses(subclass)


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
        self.local: list[gym.Env] = getattr(base, "envs", [])  # the envs that live in this process
        self.has_workers = hasattr(base, "processes")
        if self.has_workers:
            require_in_step(base)
        self._values: dict[str, list[Any] | None] = {}

    def values(self, name: str) -> list[Any] | None:
        """An attribute of each env, or None if they lack it."""
        if name not in self._values:
            self._values[name] = self.vec_env.get_attr(name) if self.vec_env.has_attr(name) else None
        return self._values[name]

    def attribute(self, index: int, name: str) -> Any:
        values = self.values(name)
        if values is None:
            raise AttributeError(name)
        return values[index]

    @cached_property
    def specs(self) -> list[Any]:
        if self.has_workers:
            let_specs_travel(self.base)
        return self.values("spec") or [None] * self.vec_env.num_envs

    @cached_property
    def plant(self) -> Any:
        """The dynamics of an LQG env; None for any other."""
        plants = self.values("plant") if self.vec_env.has_attr("true_return") else None
        return plants[0] if plants else None

    @cached_property
    def wrappers(self) -> list[tuple[str, type | None]]:
        """Name and class of each wrapper around a single env; the class is None if only a worker knows it."""
        if self.local:
            kinds = dict.fromkeys(type(layer) for env in self.local for layer in layers(env)[:-1])
            return [(kind.__name__, kind) for kind in kinds]
        if not self.has_workers:
            return []
        names = []
        for text, spec in zip(self.vec_env.env_method("__str__"), self.specs, strict=True):
            names += (
                [each.name for each in spec.additional_wrappers] if spec else re.findall(r"<(\w+)(?=<)", text)
            )
        known = list(_subclasses(gym.Wrapper))
        found: list[tuple[str, type | None]] = []
        for name in dict.fromkeys(names):
            namesakes = [(name, kind) for kind in known if kind.__name__ == name]
            found.extend(namesakes if namesakes else [(name, None)])
        return found

    @property
    def is_unaltered(self) -> bool:
        """Whether every wrapper only watches."""
        return all(map(only_watches, [*map(type, self.outer), *(kind for _, kind in self.wrappers)]))

    def objects(self) -> list[Any]:
        """What would be stepped or reset in this process, were anyone to use the env."""
        return [self.base, *(env.unwrapped for env in self.local)]
