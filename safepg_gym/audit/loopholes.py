"""Tasks that could get round the proof: by dependent episodes, other rewards, masks or a changing env."""

from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from scipy.special import softmax
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from safepg_gym.audit.tasks import Task


class Bandit(gym.Env):
    """Action 0 pays ``safe``. Action 1 pays 1 or, by ``chance``, ``loss``. It pays after ``length`` steps."""

    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(2)

    def __init__(self, safe: float, chance: float, loss: float = 0.0, length: int = 1) -> None:
        self.safe, self.chance, self.loss, self.length = safe, chance, loss, length

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._steps = 0
        return np.ones(1, np.float32), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        self._steps += 1
        is_over = self._steps >= self.length
        return np.ones(1, np.float32), self.pay(action) if is_over else 0.0, is_over, False, {}

    def pay(self, action: int) -> float:
        return self.safe if action == 0 else self.loss if self.draw() < self.chance else 1.0

    def draw(self) -> float:
        return self.np_random.random()


class SameDraws(Bandit):
    """Every copy draws the same numbers."""

    def __init__(self, seed: int) -> None:
        super().__init__(safe=0.8, chance=0.25)
        self._generator = np.random.default_rng(seed)

    def draw(self) -> float:
        return self._generator.random()


class InTurn(Bandit):
    """Action 1 pays on every other day, so a learner that skips days may see only those."""

    day = 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        self.day += 1
        return super().reset(seed=seed)

    def draw(self) -> float:
        return float(self.day % 2)


class Masked(Bandit):
    """Action 2 pays 1, and is allowed in half of the episodes."""

    action_space = spaces.Discrete(3)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        result = super().reset(seed=seed)
        self._mask = np.array([True, True, self.np_random.random() < 0.5])
        return result

    def action_masks(self) -> np.ndarray:
        return self._mask

    def pay(self, action: int) -> float:
        return 1.0 if action == 2 else super().pay(action)


def _same_draws() -> DummyVecEnv:
    return DummyVecEnv([partial(SameDraws, 7)] * 32)


def _unequal_copies() -> DummyVecEnv:
    """Action 1 is better in the copies that finish more episodes, and worse in their equal mix."""
    return DummyVecEnv([partial(Bandit, 0.6, 0.0), partial(Bandit, 0.6, 1.0, length=5)] * 2)


def _clipping() -> VecNormalize:
    return VecNormalize(
        DummyVecEnv([partial(Bandit, 0.0, 0.002, -2_000.0)] * 8), training=False, norm_obs=False
    )


def _mean_reward(first: float, second: float, theta: np.ndarray, std: np.ndarray | None) -> float:
    return softmax(theta.ravel()) @ [first, second]


def _masked_return(theta: np.ndarray, std: np.ndarray | None) -> float:
    return (_mean_reward(0.52, 0.5, theta[:2], None) + softmax(theta.ravel()) @ [0.52, 0.5, 1.0]) / 2


def _task(
    name: str, make: Any, rewards: tuple[float, float], may_be_refused: bool = False, **keywords: Any
) -> Task:
    usual = {"gamma": 1, "horizon": 5, "return_range": (0, 1), "policy_kwargs": {"bias": False}}
    return Task(name, make, partial(_mean_reward, *rewards), (0.0, 2.0), usual | keywords, may_be_refused)


SAME_DRAWS = _task("copies that share their draws", _same_draws, (0.8, 0.75), may_be_refused=True)
UNEQUAL_COPIES = _task("copies of two tasks", _unequal_copies, (0.6, 0.5), may_be_refused=True)
IN_TURN = _task(
    "days in turn, assumed independent", partial(InTurn, 0.55, 0.5), (0.55, 0.5), assume_independent=True
)
CLIPPING = _task("VecNormalize clips a rare loss", _clipping, (0.0, -3.002), return_range=(-2_000, 1))
MASKS = _task("action masks", partial(Masked, 0.52, 0.5), (0, 0))._replace(
    true_return=_masked_return, bad_step=(0.0, 2.0, 0.0)
)
# Its action 1 is the worse in every stage of the curriculum.
CURRICULUM = _task("a curriculum", partial(Bandit, 0.52, 0.5), (0.52, 0.5))
