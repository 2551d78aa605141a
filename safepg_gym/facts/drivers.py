"""One way to reset and step every kind of env, as a batch."""

from abc import ABC, abstractmethod
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import concatenate, create_empty_array

from safepg_gym.facts.wrappers import allow_reset, strict_monitors

Seeds = int | list[int] | None  # one for each env; a number s stands for s, s + 1, ...
Step = tuple[Any, np.ndarray, np.ndarray, Any]  # observations, rewards, dones and infos


class Driver(ABC):
    num_envs = 1
    #: Whether the step after an episode's last only resets that env, and ignores its action.
    resets_next_step = False
    #: Whether an episode begins only with a call to ``reset``.
    waits_for_reset = False

    @abstractmethod
    def reset(self, seed: Seeds) -> Any:
        """Begin an episode in every env."""

    @abstractmethod
    def step(self, actions: np.ndarray) -> Step: ...

    @abstractmethod
    def masks(self) -> Any:
        """What each env's ``action_masks`` gives."""


class DriverWrapper(Driver):
    def __init__(self, driver: Driver) -> None:
        self._driver, self.num_envs = driver, driver.num_envs
        self.resets_next_step, self.waits_for_reset = driver.resets_next_step, driver.waits_for_reset

    def step(self, actions: np.ndarray) -> Step:
        return self._driver.step(actions)

    def masks(self) -> Any:
        return self._driver.masks()


def env_seed(seed: np.random.SeedSequence) -> int:
    # 31 bits, so that adding an env's index still suits simulators that take 32.
    return int(seed.generate_state(1)[0]) >> 1


class OneEnvDriver(Driver):
    """Drives one Gymnasium env, and never resets it without playing that episode."""

    waits_for_reset = True

    def __init__(self, env: gym.Env) -> None:
        self.env, self._space = env, env.observation_space
        self._is_box = isinstance(self._space, gym.spaces.Box)
        self._is_strict = bool(strict_monitors(env))
        self._dones = np.array([False]), np.array([True])

    def reset(self, seed: Seeds) -> Any:
        if self._is_strict:
            allow_reset(self.env)
        return self._batch(self.env.reset(seed=seed[0] if isinstance(seed, list) else seed)[0])

    def step(self, actions: np.ndarray) -> Step:
        observation, reward, terminated, truncated, info = self.env.step(actions[0])
        if is_done := bool(terminated or truncated):
            info = info | {"TimeLimit.truncated": not terminated, "terminal_observation": observation}
        # In float32 as from DummyVecEnv, so that a run is the same with either.
        return self._batch(observation), np.array(reward, np.float32).reshape(1), self._dones[is_done], [info]

    def masks(self) -> Any:
        return [self.env.get_wrapper_attr("action_masks")()]

    def _batch(self, observation: Any) -> Any:
        if self._is_box:
            return np.array([observation], self._space.dtype)
        empty: Any = create_empty_array(self._space, 1)
        return concatenate(self._space, [observation], empty)


class VecEnvDriver(Driver):
    """Drives a Stable-Baselines3 ``VecEnv``. Rewards are read from before ``normalizer`` scales them."""

    def __init__(self, env: Any, normalizer: Any = None, resets_next_step: bool = False) -> None:
        self.env, self.num_envs = env, env.num_envs
        self._normalizer, self.resets_next_step = normalizer, resets_next_step

    def reset(self, seed: Seeds) -> Any:
        if isinstance(seed, list):
            self.env.seed(seed[0])
            self.env.unwrapped._seeds = list(seed)  # SB3 has no public way to give each env its own
        elif seed is not None:
            self.env.seed(seed)
        return self.env.reset()

    def step(self, actions: np.ndarray) -> Step:
        observations, rewards, dones, infos = self.env.step(actions)
        return (
            observations,
            self._normalizer.get_original_reward() if self._normalizer else rewards,
            dones,
            infos,
        )

    def masks(self) -> Any:
        return self.env.env_method("action_masks")


class CopiesDriver(VecEnvDriver):
    """Steps the envs of a ``DummyVecEnv`` with Box observations, which would deep-copy every step's info."""

    def step(self, actions: np.ndarray) -> Step:
        observations, dones = np.empty_like(self.env.buf_obs[None]), np.zeros(self.num_envs, bool)
        rewards, infos = np.empty(self.num_envs, np.float32), []
        for lane, (env, action) in enumerate(zip(self.env.envs, actions, strict=True)):
            observation, rewards[lane], terminated, truncated, info = env.step(action)
            if terminated or truncated:
                dones[lane], (observation, self.env.reset_infos[lane]) = True, env.reset()
            observations[lane] = observation
            infos.append(info)
        return observations, rewards, dones, infos


class VectorEnvDriver(Driver):
    """Drives a Gymnasium ``VectorEnv``, in any auto-reset mode."""

    def __init__(self, env: VectorEnv) -> None:
        self.env, self.num_envs = env, env.num_envs
        # Before Gymnasium 1.2 the metadata is shared by all envs of a class, so the attribute comes first.
        mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
        if mode is None:
            raise ValueError(f'{env} does not say how it resets. Set its metadata["autoreset_mode"].')
        self.resets_next_step = AutoresetMode(mode) is AutoresetMode.NEXT_STEP
        self._resets_by_hand = AutoresetMode(mode) is AutoresetMode.DISABLED

    def reset(self, seed: Seeds) -> Any:
        given: Any = seed[0] if isinstance(seed, list) and len(seed) == 1 else seed
        return self.env.reset(seed=given)[0]

    def step(self, actions: np.ndarray) -> Step:
        observations, rewards, terminated, truncated, infos = self.env.step(actions)
        dones = np.logical_or(terminated, truncated)
        if self._resets_by_hand and dones.any():
            rewards = rewards.copy()
            observations, _ = self.env.reset(options={"reset_mask": dones.copy()})
        return observations, rewards, dones, infos

    def masks(self) -> Any:
        base: Any = self.env.unwrapped
        return base.call("action_masks") if hasattr(base, "call") else base.action_masks()
