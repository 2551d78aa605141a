"""The policy's Fisher information: how much a change of the weights changes what it does."""

from typing import NamedTuple

import numpy as np

from safepg_gym.core.distributions import Gaussian
from safepg_gym.propose import draws
from safepg_gym.propose.slopes import Scored

_ROWS = 2**13 - 1  # a prime, so that the draws do not fall in step with the horizon
# Where a softmax has made up its mind its information vanishes, yet a large step would still flip it.
_LEAST_INFORMATION = 0.02
_MAX_BLOCK_NUMBERS = 2**22
# The planner's features are float32, and their rounding must not be scaled up until it looks like a slope.
_LEAST_SPREAD = 1e-4  # of a feature, as a share of its mean
_LEAST_STRENGTH = 1e-6  # the mean square of a combination of standardised features


class Fisher(NamedTuple):
    """Some of a sample's states, which stand for them all."""

    features: np.ndarray  # (states, features)
    information: np.ndarray  # (states, outputs), in each output, times the state's share
    blocks: np.ndarray  # (1 or outputs, states), the states' weights in a block-diagonal likeness of it

    @classmethod
    def of(cls, scored: Scored, weights: np.ndarray) -> "Fisher":
        """``weights`` has one number for each step of the sample."""
        counts = draws.counts(weights, _ROWS)
        rows = np.flatnonzero(counts)
        features, outputs = scored.sample.steps.features[rows].astype(float), scored.scores.shape[1]
        shares = counts[rows] / _ROWS
        if isinstance(scored.distribution, Gaussian):
            return cls(features, np.outer(shares, np.ones(outputs)), shares[None])
        chances, least = np.exp(scored.outputs[rows]), _LEAST_INFORMATION / outputs
        information = shares[:, None] * (scored.distribution.information(scored.outputs[rows]) + least)
        # One block is exact for two actions. For more, a block each is exact where features are one-hot.
        if outputs > 2 and outputs * features.shape[1] ** 2 <= _MAX_BLOCK_NUMBERS:
            return cls(features, information, shares * (chances.T + least))
        return cls(features, information, information.mean(axis=1)[None])

    def diagonal(self) -> np.ndarray:
        """(outputs, features)"""
        return self.information.T @ self.features**2

    def principal_axes(self) -> tuple[np.ndarray, np.ndarray]:
        """For each block, uncorrelated combinations (columns) of the features, and their information."""
        axes, strengths = zip(*(_principal_axes(self.features, each) for each in self.blocks), strict=True)
        return np.array(axes), np.array(strengths)


def inverse_roots(squares: np.ndarray) -> np.ndarray:
    return np.divide(1, np.sqrt(squares), out=np.zeros_like(squares), where=squares > 0)


def _principal_axes(features: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    centre = np.zeros(features.shape[1])
    if np.all(features[:, -1] == 1):  # an intercept can absorb the others' means
        centre[:-1] = weights @ features[:, :-1] / weights.sum()
    rooted = (features - centre) * np.sqrt(weights)[:, None]
    gram = rooted.T @ rooted
    units = inverse_roots(np.diag(gram) / weights.sum() + (_LEAST_SPREAD * centre) ** 2)
    strengths, axes = np.linalg.eigh(gram * units * units[:, None])
    axes *= np.outer(units, strengths > _LEAST_STRENGTH * weights.sum())
    axes[-1] -= centre @ axes
    return axes, np.maximum(strengths, 0)
