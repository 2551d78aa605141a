"""Tasks whose true return is known, most of them built so that a bad step looks good."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from scipy.special import ndtr, softmax

Payout = Callable[[np.ndarray, np.random.Generator], tuple[np.ndarray, np.ndarray]]


class Task(NamedTuple):
    name: str
    make_env: Callable[[], Any]
    true_return: Callable[[np.ndarray, np.ndarray | None], float]  # of theta and std
    bad_step: tuple[float, ...]  # added to theta.ravel(), then to log std if it is longer
    keywords: dict[str, Any]
    may_be_refused: bool = False


class Gamble(VectorEnv):
    """32 envs at once. An episode's first action settles its length and the reward of its last step."""

    def __init__(self, action_space: spaces.Space, payout: Payout) -> None:
        self.metadata, self.num_envs, self._payout = {"autoreset_mode": AutoresetMode.SAME_STEP}, 32, payout
        self.single_observation_space, self.single_action_space = spaces.Box(0, 1, (1,)), action_space
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(action_space, self.num_envs)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._rewards, self._steps_left = np.zeros(self.num_envs), np.zeros(self.num_envs, int)
        return np.ones((self.num_envs, 1), np.float32), {}

    def step(
        self, actions: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        is_first = self._steps_left == 0
        self._rewards[is_first], self._steps_left[is_first] = self._payout(
            actions[is_first].ravel().astype(float), self.np_random
        )
        self._steps_left -= 1
        is_over = self._steps_left == 0
        return (
            is_over[:, None].astype(np.float32),
            self._rewards * is_over,
            is_over,
            np.zeros_like(is_over),
            {},
        )


_EDGE, _FALL, _SLOPE = 2.9, -100.0, 0.3
_UNEQUAL_STD = np.array([1.0, 0.2])


def _ramp(mean: float, scale: float, start: float, fall: float) -> float:
    """What a normal action earns on a slope from ``start`` up to the edge, and in the fall beyond it."""
    low, high = (start - mean) / scale, (_EDGE - mean) / scale
    densities = (math.exp(-(low**2) / 2) - math.exp(-(high**2) / 2)) / math.sqrt(2 * math.pi)
    return _SLOPE * (mean * (ndtr(high) - ndtr(low)) + scale * densities) + fall * ndtr(-high)


def _cliff(actions: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    return np.where(actions > _EDGE, _FALL, np.clip(_SLOPE * actions, -1, 1)), np.ones(len(actions))


def _cliff_return(theta: np.ndarray, std: np.ndarray | None) -> float:
    assert std is not None
    mean, scale = theta.item(), std.item()
    return _ramp(mean, scale, -1 / _SLOPE, _FALL) - ndtr((-1 / _SLOPE - mean) / scale)


def _ridge(actions: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Wider noise pays, until it reaches the drop on either side."""
    size = np.abs(actions)
    return np.where(size > _EDGE, _FALL / 5, _SLOPE * size), np.ones(len(actions))


def _ridge_return(theta: np.ndarray, std: np.ndarray | None) -> float:
    assert std is not None
    return sum(_ramp(side * theta.item(), std.item(), 0.0, _FALL / 5) for side in (1, -1))


def _two_ridges(actions: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """The mean of a ridge for each action, in units of its starting std."""
    rewards, _ = _ridge(actions.reshape(-1, 2) / _UNEQUAL_STD, rng)
    return rewards.mean(axis=1), np.ones(len(rewards))


def _two_ridges_return(theta: np.ndarray, std: np.ndarray | None) -> float:
    assert std is not None
    return sum(map(_ridge_return, theta.ravel() / _UNEQUAL_STD, std / _UNEQUAL_STD)) / 2


class _Bet(NamedTuple):
    """Action 0 pays nothing. Action 1 pays 1 at once or, by chance, a loss after a delay."""

    chance: float
    loss: float
    delay: int

    def payout(self, actions: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        is_lost = (rng.random(len(actions)) < self.chance) & (actions == 1)
        return np.where(is_lost, -self.loss, actions), np.where(is_lost, self.delay, 1)

    def true_return(self, theta: np.ndarray, std: np.ndarray | None) -> float:
        return softmax(theta.ravel())[1] * (1 - self.chance - self.chance * self.loss)


def _lqg_return(theta: np.ndarray, std: np.ndarray | None) -> float:
    return _LQG.true_return(theta, std)


def _gamble(horizon: int, **keywords: Any) -> dict[str, Any]:
    return {"gamma": 1, "horizon": horizon, "policy_kwargs": {"bias": False}} | keywords


_make_lqg = partial(gym.make, "safepg_gym:LQG1D-v0")
_LQG: Any = _make_lqg().unwrapped
_WIDE, _TWO = spaces.Box(-4, 4, (1,), np.float64), spaces.Discrete(2)
_RARE, _LATE = _Bet(chance=0.01, loss=105, delay=1), _Bet(chance=0.2, loss=4.2, delay=20)
_UNIT_STD = {"bias": False, "std": 1.0}

LQG = Task("LQG1D", _make_lqg, _lqg_return, (0.0, 0.15), {})
LEARNT_STD = LQG._replace(
    name="LQG1D, learn_std", bad_step=(0.0, 0.0, 0.1), keywords={"policy_kwargs": {"learn_std": True}}
)
OPTIMUM = LQG._replace(
    name="start at the optimum",
    bad_step=(-0.2,),
    keywords={"policy_kwargs": {"bias": False, "theta": [[-0.6503]]}},
)
CATASTROPHE = Task(
    "rare catastrophe",
    partial(Gamble, _WIDE, _cliff),
    _cliff_return,
    (0.3,),
    _gamble(1, reward_range=(_FALL, 1), policy_kwargs=_UNIT_STD),
)
WIDER_NOISE = Task(
    "rare catastrophe, learn_std",
    partial(Gamble, _WIDE, _ridge),
    _ridge_return,
    (0.0, 0.3),
    _gamble(1, reward_range=(_FALL / 5, 1), policy_kwargs=_UNIT_STD | {"learn_std": True}),
)
TWO_ACTIONS = Task(
    "two actions of unequal std",
    partial(Gamble, spaces.Box(-4, 4, (2,), np.float64), _two_ridges),
    _two_ridges_return,
    (0.0, 0.0, 0.05, 0.25),
    _gamble(
        1, reward_range=(_FALL / 5, 1), policy_kwargs={"bias": False, "std": _UNEQUAL_STD, "learn_std": True}
    ),
)
RARE_LOSS = Task(
    "rare loss, discrete",
    partial(Gamble, _TWO, _RARE.payout),
    _RARE.true_return,
    (0.0, 2.0),
    _gamble(1, reward_range=(-_RARE.loss, 1)),
)
LATE_LOSS = Task(
    "losses in long episodes",
    partial(Gamble, _TWO, _LATE.payout),
    _LATE.true_return,
    (0.0, 2.0),
    _gamble(_LATE.delay, return_range=(-_LATE.loss, 1)),
)
TASKS = (LQG, LEARNT_STD, OPTIMUM, CATASTROPHE, WIDER_NOISE, TWO_ACTIONS, RARE_LOSS, LATE_LOSS)
