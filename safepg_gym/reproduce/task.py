"""The paper's task, ``LQG1D-v0``, and the ways to judge a gain on it."""

from functools import cache
from typing import Any

import gymnasium as gym
import numpy as np
from scipy.optimize import minimize_scalar

from safepg_gym.agents.algorithm import SafeAdaptivePG
from safepg_gym.envs.truth import unclipped_return

_ENV_ID = "LQG1D-v0"
_STD = 1.0


def make_model(seed: int, **settings: Any) -> SafeAdaptivePG:
    return SafeAdaptivePG(gym.make(_ENV_ID), seed=seed, **settings)


def thetas(model: SafeAdaptivePG) -> list[np.ndarray]:
    """The weights at the start, then after each update."""
    return [np.zeros_like(model.theta), *(record.theta for record in model.history)]


def updates_by(model: SafeAdaptivePG, episodes: np.ndarray) -> np.ndarray:
    """How many updates had been applied after so many episodes."""
    return np.searchsorted([record.episodes for record in model.history], episodes, side="right")


def true_return(theta: Any) -> float:
    return _env().true_return(theta, _STD)


def plotted_return(theta: Any) -> float:
    """What the paper's figures show: the return with no clipping and no horizon."""
    return unclipped_return(_env().plant, theta, _STD, _env().gamma, None)


def gap_closed(theta: Any) -> float:
    """The share of the way from the first policy's true return to the best."""
    first, best = _ends()
    return (true_return(theta) - first) / (best - first)


@cache
def _ends() -> tuple[float, float]:
    return true_return(0.0), -minimize_scalar(lambda gain: -true_return(gain), bounds=(-1, 0)).fun


@cache
def _env() -> Any:
    return gym.make(_ENV_ID).unwrapped
