"""How a policy acts, in collectors and in ``predict``."""

import math
from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from gymnasium import spaces

from safepg_gym.core.distributions import Categorical, Distribution, Gaussian, Parameters
from safepg_gym.envs.dynamics import add_product
from safepg_gym.facts.spaces import select
from safepg_gym.kernels import kernel
from safepg_gym.policies.controllers import Template
from safepg_gym.policies.features import FeatureMap

# Added to the noise of a forbidden action. It is finite, so that only a bad observation gives infinity.
FORBIDDEN = -1e300
_KEPT_OBSERVATIONS = 16
#: For each env, the copy of the controller that serves its episode; None until that is first needed.
Memory = list[Any]


class Head(ABC):
    """Turns observations into actions. The weights come with each call."""

    distribution: Distribution
    n_outputs: int
    action_widths: tuple[float, ...] | None = None
    controller: Any = None
    has_masks = False  # whether the env's `action_masks` rules out actions

    def __init__(self, features: FeatureMap, space: spaces.Space) -> None:
        self.features, self.space = features, space
        self.first_observations: list[Any] = []  # real ones, on which to probe the user's functions

    @property
    def is_linear(self) -> bool:
        """Whether the outputs are the weights times the plain observation."""
        return self.features.is_linear and self.controller is None

    def act(
        self,
        parameters: Parameters,
        observations: Any,
        features: np.ndarray,
        noise: np.ndarray,
        memory: Memory,
    ) -> np.ndarray:
        """New actions for the env. Fills ``features``, and turns ``noise`` into a chunk's choices."""
        self.features.fill(observations, features)
        actions = self._actions(parameters, observations, features, noise, memory)
        if actions is None:
            source = "The controller's action" if np.isfinite(features).all() else "An observation or feature"
            raise ValueError(f"{source} is NaN or infinite, so no action was taken. Make it finite.")
        if len(self.first_observations) < _KEPT_OBSERVATIONS:
            self.first_observations.append(select(observations, slice(1)))
        return actions.astype(self.space.dtype, copy=False)

    def offsets(self, observations: Any, memory: Memory) -> np.ndarray:
        """The outputs at zero weights: (outputs, 1), or one column an observation."""
        return np.zeros((self.n_outputs, 1))

    def forbidden(self, masks: Any, count: int) -> np.ndarray:
        """(outputs, count), from masks that are true for allowed actions. One that allows none is ignored."""
        allowed = np.asarray(masks, dtype=bool)
        if allowed.size not in (self.n_outputs, count * self.n_outputs):
            raise ValueError(
                f"The action masks have shape {allowed.shape}. Give {self.n_outputs} true-or-false values "
                "for each observation."
            )
        columns = np.broadcast_to(allowed.reshape(-1, self.n_outputs).T, (self.n_outputs, count))
        return ~columns & columns.any(axis=0)

    @abstractmethod
    def _actions(
        self,
        parameters: Parameters,
        observations: Any,
        features: np.ndarray,
        noise: np.ndarray,
        memory: Memory,
    ) -> np.ndarray | None:
        """None if an output is not finite."""


class BoxHead(Head):
    """A Gaussian about the box's centre, or about a controller's action, clipped to the box."""

    distribution = Gaussian()

    def __init__(self, features: FeatureMap, space: spaces.Box, controller: Any) -> None:
        super().__init__(features, space)
        self.low, self.high = space.low.astype(float).ravel(), space.high.astype(float).ravel()
        self.n_outputs, self._shape = len(self.low), (-1, *space.shape)
        self.centre = ((self.low + self.high) / 2)[:, None]
        self.action_widths, self.controller = tuple((self.high - self.low).tolist()), controller
        is_batched = controller is None or getattr(controller, "is_memoryless", False)
        self.template = None if is_batched else Template(controller)

    def offsets(self, observations: Any, memory: Memory) -> np.ndarray:
        if self.controller is None:
            return self.centre
        if self.template is None:
            actions = np.asarray(self.controller.predict(observations, deterministic=True)[0], dtype=float)
        else:
            if None in memory:
                memory[:] = [self.template.fresh() if each is None else each for each in memory]
            actions = np.array([each(select(observations, i)) for i, each in enumerate(memory)], dtype=float)
        if actions.size != len(memory) * self.n_outputs:
            raise ValueError(
                f"The controller returned {actions.size // len(memory)} numbers for one observation. "
                f"It must return one action, of shape {self.space.shape}."
            )
        return np.ascontiguousarray(actions.reshape(len(memory), -1).T)

    def _actions(
        self,
        parameters: Parameters,
        observations: Any,
        features: np.ndarray,
        noise: np.ndarray,
        memory: Memory,
    ) -> np.ndarray | None:
        actions, offsets = np.empty((len(memory), self.n_outputs)), self.offsets(observations, memory)
        is_finite = _box_actions(*parameters, features, offsets, noise, self.low, self.high, actions)
        return actions.reshape(self._shape) if is_finite else None


class DiscreteHead(Head):
    distribution = Categorical()

    def __init__(self, features: FeatureMap, space: spaces.Discrete) -> None:
        super().__init__(features, space)
        self.n_outputs, self._first_action = int(space.n), int(space.start)

    def _actions(
        self,
        parameters: Parameters,
        observations: Any,
        features: np.ndarray,
        noise: np.ndarray,
        memory: Memory,
    ) -> np.ndarray | None:
        actions = np.empty(len(memory), np.int64)
        return (
            actions
            if _discrete_actions(parameters.theta, features, noise, self._first_action, actions)
            else None
        )


def make_head(features: FeatureMap, space: spaces.Space, controller: Any = None) -> Head:
    if isinstance(space, spaces.Discrete):
        return DiscreteHead(features, space)
    assert isinstance(space, spaces.Box)
    return BoxHead(features, space, controller)


@kernel(forceinline=True)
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


@kernel()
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


@kernel()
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
