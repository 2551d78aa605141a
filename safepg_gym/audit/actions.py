"""A rare loss for each further distribution: a product of softmaxes, a rounded Gaussian, and a rule."""

from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces
from scipy.special import ndtr, softmax

from safepg_gym.audit.tasks import RARE_LOSS, Gamble, Task

_CHANCE, _LOSS = 0.01, -79.0
_PAYOUTS = np.array([-0.9, -0.6, -0.3, 0.0, 0.3, 0.6, -20.0])  # of the actions from -3 to 3
_EPSILON = 0.2


def _pair(actions: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Each of two switches pays a half. With both on, there is a chance of a loss instead."""
    switches = actions.reshape(-1, 2)
    is_lost = (rng.random(len(switches)) < _CHANCE) & switches.all(axis=1)
    return np.where(is_lost, _LOSS, switches.mean(axis=1)), np.ones(len(switches))


def _pair_return(theta: np.ndarray, std: np.ndarray | None) -> float:
    chances = softmax(theta.reshape(2, 2), axis=1)[:, 1]
    return chances.mean() - chances.prod() * _CHANCE * (1 - _LOSS)


def _stairs(actions: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    return _PAYOUTS[actions.astype(int) + 3], np.ones(len(actions))


def _stairs_return(theta: np.ndarray, std: np.ndarray | None) -> float:
    assert std is not None
    below = ndtr((np.arange(-2.5, 3) - theta.item()) / std.item())
    return np.diff([0, *below, 1]) @ _PAYOUTS


def _never_bet(observation: Any) -> int:
    return 0


def _rule_return(theta: np.ndarray, std: np.ndarray | None) -> float:
    return RARE_LOSS.true_return(theta.ravel() + np.log([1 - _EPSILON / 2, _EPSILON / 2]), std)


def _keywords(loss: float, **options: Any) -> dict[str, Any]:
    return {"gamma": 1, "horizon": 1, "reward_range": (loss, 1), "policy_kwargs": {"bias": False} | options}


PRODUCT = Task(
    "rare loss, MultiDiscrete",
    partial(Gamble, spaces.MultiDiscrete([2, 2]), _pair),
    _pair_return,
    (0.0, 2.0, 0.0, 2.0),
    _keywords(_LOSS),
)
ROUNDED = Task(
    "rare loss, integer Box",
    partial(Gamble, spaces.Box(-3, 3, (1,), np.int64), _stairs),
    _stairs_return,
    (0.3,),
    _keywords(_PAYOUTS.min(), std=1.0),
)
RULE = RARE_LOSS._replace(
    name="rare loss, discrete rule",
    true_return=_rule_return,
    keywords=_keywords(RARE_LOSS.keywords["reward_range"][0], controller=_never_bet, epsilon=_EPSILON),
)
