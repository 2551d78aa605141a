"""One way to reset and step every kind of vector env."""

from typing import Any, Protocol

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv


class Driver(Protocol):
    num_envs: int
    #: Whether the step after an episode's last only resets that env, and ignores its action.
    resets_next_step: bool

    def reset(self, seed: np.random.SeedSequence | None) -> Any: ...

    def step(self, actions: np.ndarray) -> tuple[Any, np.ndarray, np.ndarray, Any]:
        """Observations, rewards, dones and infos."""


def _env_seed(seed: np.random.SeedSequence) -> int:
    # 31 bits, so that adding an env's index still suits simulators that take 32.
    return int(seed.generate_state(1)[0]) >> 1


class VecEnvDriver:
    """Drives a Stable-Baselines3 ``VecEnv``."""

    resets_next_step = False

    def __init__(self, env: Any) -> None:
        self.env, self.num_envs, self.step = env, env.num_envs, env.step

    def reset(self, seed: np.random.SeedSequence | None) -> Any:
        if seed is not None:
            self.env.seed(_env_seed(seed))
        return self.env.reset()


class VectorEnvDriver:
    """Drives a Gymnasium ``VectorEnv``, in any auto-reset mode."""

    def __init__(self, env: VectorEnv) -> None:
        self.env, self.num_envs = env, env.num_envs
        mode = env.metadata.get("autoreset_mode")
        if mode is None:
            raise ValueError(f'{env} does not say how it resets. Set its metadata["autoreset_mode"].')
        self.resets_next_step = AutoresetMode(mode) is AutoresetMode.NEXT_STEP
        self._resets_by_hand = AutoresetMode(mode) is AutoresetMode.DISABLED

    def reset(self, seed: np.random.SeedSequence | None) -> Any:
        return self.env.reset(seed=None if seed is None else _env_seed(seed))[0]

    def step(self, actions: np.ndarray) -> tuple[Any, np.ndarray, np.ndarray, Any]:
        observations, rewards, terminated, truncated, infos = self.env.step(actions)
        dones = np.logical_or(terminated, truncated)
        if self._resets_by_hand and dones.any():
            rewards = rewards.copy()
            observations, _ = self.env.reset(options={"reset_mask": dones.copy()})
        return observations, rewards, dones, infos
