"""How a policy acts, in collectors and in ``predict``."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces
from numba import njit

from safepg_gym.envs.dynamics import add_product
from safepg_gym.meta.protocol import Parameters
from safepg_gym.rollouts.features import FeatureMap, select


class Head:
    """Turns observations into actions: a Gaussian for a Box, a softmax for Discrete.

    The weights come with each call. A ``controller`` takes one observation, or has SB3's ``predict``.
    """

    def __init__(self, features: FeatureMap, space: spaces.Space, controller: Any = None) -> None:
        self.features, self.space, self.controller = features, space, controller
        self.is_discrete = isinstance(space, spaces.Discrete)
        if isinstance(space, spaces.Discrete):
            self.n_outputs, self._first_action = int(space.n), int(space.start)
        elif isinstance(space, spaces.Box):
            self.low, self.high = space.low.astype(float).ravel(), space.high.astype(float).ravel()
            self.n_outputs, self._shape = len(self.low), (-1, *space.shape)
            self.centre = ((self.low + self.high) / 2)[:, None]

    @property
    def is_linear(self) -> bool:
        """Whether the outputs are the weights times the plain observation."""
        return self.features.is_linear and self.controller is None

    def noise(self, rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        # The largest of the logits plus Gumbel noise is a draw from their softmax.
        return -np.log(rng.standard_exponential(shape)) if self.is_discrete else rng.standard_normal(shape)

    def offsets(self, observations: Any, count: int) -> np.ndarray:
        """What a Gaussian's mean is at zero weights: (outputs, 1), or one column an observation."""
        if self.controller is None:
            return self.centre
        if hasattr(self.controller, "predict"):
            actions = np.asarray(self.controller.predict(observations, deterministic=True)[0], dtype=float)
        else:
            actions = np.array([self.controller(select(observations, i)) for i in range(count)], dtype=float)
        if actions.size != count * self.n_outputs:
            raise ValueError(
                f"The controller returned {actions.size // count} numbers for one observation. "
                f"It must return one action, of shape {self.space.shape}."
            )
        return np.ascontiguousarray(actions.reshape(count, -1).T)

    def act(
        self, parameters: Parameters, observations: Any, features: np.ndarray, noise: np.ndarray
    ) -> np.ndarray:
        """New actions for the env. Fills ``features``, and turns ``noise`` into a chunk's choices."""
        self.features.fill(observations, features)
        count = noise.shape[1]
        theta, std = parameters
        actions: np.ndarray
        if std is None:
            actions = np.empty(count, np.int64)
            finite = _discrete_actions(theta, features, noise, self._first_action, actions)
        else:
            actions = np.empty((count, self.n_outputs))
            offsets = self.offsets(observations, count)
            finite = _box_actions(theta, std, features, offsets, noise, self.low, self.high, actions)
            actions = actions.reshape(self._shape)
        if not finite:
            source = "The controller's action" if np.isfinite(features).all() else "An observation or feature"
            raise ValueError(f"{source} is NaN or infinite, so no action was taken. Make it finite.")
        return actions.astype(self.space.dtype, copy=False)


@njit(cache=True, nogil=True, forceinline=True)
def sample_gaussian(
    theta: np.ndarray,
    std: np.ndarray,
    features: np.ndarray,
    offsets: np.ndarray,
    noise: np.ndarray,
    out: np.ndarray,
) -> None:
    """Unclipped actions, one column an episode."""
    for i in range(len(out)):
        scale, offset = std[i], offsets[i, 0]
        for n in range(out.shape[1]):
            out[i, n] = offset + scale * noise[i, n]
        for n in range(1, offsets.shape[1]):
            out[i, n] += offsets[i, n] - offset
    add_product(out, theta, features)


@njit(cache=True)
def _box_actions(
    theta: np.ndarray,
    std: np.ndarray,
    features: np.ndarray,
    offsets: np.ndarray,
    noise: np.ndarray,
    low: np.ndarray,
    high: np.ndarray,
    actions: np.ndarray,
) -> bool:
    sampled = np.empty(noise.shape)
    sample_gaussian(theta, std, features, offsets, noise, sampled)
    for i in range(len(sampled)):
        for n in range(len(actions)):
            if not math.isfinite(sampled[i, n]):
                return False
            actions[n, i] = min(max(sampled[i, n], low[i]), high[i])
    return True


@njit(cache=True)
def _discrete_actions(
    theta: np.ndarray, features: np.ndarray, noise: np.ndarray, first: int, actions: np.ndarray
) -> bool:
    add_product(noise, theta, features)
    for n in range(len(actions)):
        best, highest = 0, -math.inf
        for i in range(len(noise)):
            if not math.isfinite(noise[i, n]):
                return False
            if noise[i, n] > highest:
                best, highest = i, noise[i, n]
            noise[i, n] = 0.0
        noise[best, n] = 1.0
        actions[n] = first + best
    return True
