"""Present whatever the user gave as an env to SB3 as a ``VecEnv``."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv
from stable_baselines3.common.base_class import maybe_make_env
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.preprocessing import check_for_nested_spaces
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from safepg_gym.facts.drivers import VectorEnvDriver
from safepg_gym.facts.spaces import require_supported


class SingleEnv(DummyVecEnv):
    """Wraps one env as SB3 does, and keeps what was given, so that a fast path can see past the Monitor."""

    def __init__(self, env: gym.Env, made_from: str | None) -> None:
        require_supported(env.observation_space)
        check_for_nested_spaces(env.observation_space)
        super().__init__([lambda: env if is_wrapped(env, Monitor) else Monitor(env)])
        self.given, self.made_from = env, made_from


class VectorEnvAdapter(VecEnv):
    """A Gymnasium vector env as ``get_env()`` shows it. Next-step resets appear as steps with no reward."""

    def __init__(self, env: VectorEnv) -> None:
        self.vector_env, self.driver = env, VectorEnvDriver(env)
        self.uses = 0  # steps and resets through this adapter
        super().__init__(env.num_envs, env.single_observation_space, env.single_action_space)

    def reset(self) -> Any:
        seeds: Any = self._seeds
        self._reset_seeds()
        self.uses += 1
        return self.driver.reset(seeds if seeds[0] is not None and seeds[0] == seeds[-1] else seeds[0])

    def step_async(self, actions: np.ndarray) -> None:
        self._actions, self.uses = actions, self.uses + 1

    def step_wait(self) -> Any:
        observations, rewards, dones, infos = self.driver.step(self._actions)
        return observations, rewards, dones, split_infos(infos, self.num_envs)

    def close(self) -> None:
        self.vector_env.close()

    def has_attr(self, attr_name: str) -> bool:
        base: Any = self.vector_env.unwrapped
        # Asking an async env for a missing attribute would end its workers.
        return (
            all(base.call("has_wrapper_attr", attr_name))
            if hasattr(base, "call")
            else hasattr(base, attr_name)
        )

    def get_attr(self, attr_name: str, indices: Any = None) -> list[Any]:
        base: Any = self.vector_env.unwrapped
        if not self.has_attr(attr_name):
            raise AttributeError(attr_name)
        if not hasattr(base, "call"):
            return self._pick([getattr(base, attr_name)] * self.num_envs, indices)
        return self._pick(base.call("get_wrapper_attr", attr_name), indices)

    def env_method(self, method_name: str, *args: Any, indices: Any = None, **kwargs: Any) -> list[Any]:
        base: Any = self.vector_env.unwrapped
        return self._pick(base.call(method_name, *args, **kwargs), indices)

    def set_attr(self, attr_name: str, value: Any, indices: Any = None) -> None:
        raise NotImplementedError(
            "Set attributes on the Gymnasium vector env itself: model.get_env().vector_env."
        )

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: Any = None) -> list[bool]:
        return self._pick([False] * self.num_envs, indices)

    def _pick(self, values: Any, indices: Any) -> list[Any]:
        return [values[index] for index in self._get_indices(indices)]


def split_infos(infos: dict[str, Any], count: int) -> list[dict[str, Any]]:
    """Gymnasium's one dict of masked arrays as SB3's one dict an env."""
    split: list[dict[str, Any]] = [{} for _ in range(count)]
    for key, values in infos.items():
        if not key.startswith("_") and f"_{key}" in infos:
            values = split_infos(values, count) if isinstance(values, dict) else values
            for index in np.flatnonzero(infos[f"_{key}"]):
                split[index][key] = values[index]
    return split


def as_vec_env(env: Any) -> VecEnv:
    if isinstance(env, VecEnv):
        return env
    if isinstance(env, VectorEnv):
        return VectorEnvAdapter(env)
    if isinstance(env, str):
        return SingleEnv(cast(gym.Env, maybe_make_env(env, verbose=0)), env)
    if isinstance(env, gym.Env):
        return SingleEnv(env, None)
    if env is None:
        raise ValueError('SafeAdaptivePG needs an env, as in SafeAdaptivePG("MlpPolicy", "CartPole-v1").')
    raise TypeError(f"env must be a Gymnasium env or vector env, an SB3 VecEnv or an env id, got {env!r}.")


@contextmanager
def five_values() -> Iterator[None]:
    """Explain the error that a ``step`` with six values causes, in whichever wrapper unpacks them first."""
    try:
        yield
    except (ValueError, gym.error.Error) as error:
        if not any(sign in str(error) for sign in ("too many values to unpack (expected 5", "returned: 6")):
            raise
        raise ValueError(
            "The env's step must return five values. Safety-Gymnasium's adds a cost: wrap it in "
            "safety_gymnasium.wrappers.SafetyGymnasium2Gymnasium, which moves that into info."
        ) from error
