"""How a policy acts, in collectors and in ``predict``."""

import math
from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from gymnasium import spaces

from safepg_gym.core.distributions import Categorical, Distribution, Gaussian, Parameters, Product
from safepg_gym.envs.dynamics import add_product
from safepg_gym.facts.spaces import discrete_parts, select
from safepg_gym.kernels import kernel
from safepg_gym.policies.controllers import Template
from safepg_gym.policies.features import FeatureMap
from safepg_gym.seeding import refers_to_env

_KEPT_OBSERVATIONS = 16
#: For each env, the copy of the controller that serves its episode; None until that is first needed.
Memory = list[Any]


class Head(ABC):
    """Turns observations into actions. The weights come with each call; arrays have a column for each env."""

    distribution: Distribution
    n_outputs: int
    action_widths: tuple[float, ...] | None = None
    has_masks = False  # whether the env's `action_masks` rules out actions
    has_offsets = False  # whether chunks must hold offsets to the outputs

    def __init__(self, features: FeatureMap, space: spaces.Space, controller: Any) -> None:
        self.features, self.space, self.controller = features, space, controller
        self._shape = (-1, *(space.shape or ()))
        is_batched = controller is None or getattr(controller, "is_memoryless", False)
        self._template = None if is_batched else Template(controller)
        self.reads_env = not is_batched and refers_to_env(controller)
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
        offsets: np.ndarray,
    ) -> np.ndarray:
        """New actions for the env. Fills ``features``, and turns ``noise`` into a chunk's choices."""
        self.features.fill(observations, features)
        actions = self._actions(parameters, features, noise, offsets)
        if actions is None:
            source = "The controller's action" if np.isfinite(features).all() else "An observation or feature"
            raise ValueError(f"{source} is NaN or infinite, so no action was taken. Make it finite.")
        if len(self.first_observations) < _KEPT_OBSERVATIONS:
            self.first_observations.append(select(observations, slice(1)))
        return actions.reshape(self._shape).astype(self.space.dtype, copy=False)

    @abstractmethod
    def offsets(self, observations: Any, memory: Memory, masks: Any = None) -> np.ndarray:
        """The outputs at zero weights: (outputs, 1), or (outputs, envs). It advances the controllers."""

    @abstractmethod
    def log_probs(
        self, parameters: Parameters, features: np.ndarray, choices: np.ndarray, offsets: np.ndarray
    ) -> np.ndarray:
        """(envs,): the log density of what ``act`` drew, before any clipping."""

    @abstractmethod
    def _actions(
        self, parameters: Parameters, features: np.ndarray, noise: np.ndarray, offsets: np.ndarray
    ) -> np.ndarray | None:
        """(envs, numbers); None if an output is not finite."""

    def _controller_actions(self, observations: Any, memory: Memory) -> np.ndarray:
        if self._template is None:
            actions = np.asarray(self.controller.predict(observations, deterministic=True)[0], dtype=float)
        else:
            if None in memory:
                memory[:] = [self._template.fresh() if each is None else each for each in memory]
            actions = np.array([each(select(observations, i)) for i, each in enumerate(memory)], dtype=float)
        if actions.size != len(memory) * math.prod(self._shape[1:]):
            raise ValueError(
                f"The controller returned {actions.size // len(memory)} numbers for one observation. "
                f"It must return one action, of shape {self.space.shape}."
            )
        return np.ascontiguousarray(actions.reshape(len(memory), -1).T)


class BoxHead(Head):
    """A Gaussian about the box's centre, or about a controller's action; clipped, and rounded if need be."""

    distribution = Gaussian()

    def __init__(self, features: FeatureMap, space: spaces.Box, controller: Any = None) -> None:
        super().__init__(features, space, controller)
        self.low, self.high = space.low.astype(float).ravel(), space.high.astype(float).ravel()
        self.n_outputs, self.is_integer = len(self.low), not np.issubdtype(space.dtype, np.floating)
        self.centre = ((self.low + self.high) / 2)[:, None]
        self.action_widths = tuple((self.high - self.low).tolist())

    def offsets(self, observations: Any, memory: Memory, masks: Any = None) -> np.ndarray:
        if masks is not None:
            raise ValueError("action_masks needs discrete actions, and these are a Box. Leave it out.")
        return self.centre if self.controller is None else self._controller_actions(observations, memory)

    def log_probs(
        self, parameters: Parameters, features: np.ndarray, choices: np.ndarray, offsets: np.ndarray
    ) -> np.ndarray:
        return -(choices**2).sum(axis=0) / 2 - np.log(math.sqrt(2 * math.pi) * parameters.units).sum()

    def _actions(
        self, parameters: Parameters, features: np.ndarray, noise: np.ndarray, offsets: np.ndarray
    ) -> np.ndarray | None:
        actions, theta, std = np.empty(noise.shape[::-1]), parameters.theta, parameters.std
        if not _box_actions(theta, std, features, offsets, noise, self.low, self.high, actions):
            return None
        return np.rint(actions) if self.is_integer else actions


class DiscreteHead(Head):
    """A softmax for each part of the action. At zero weights it follows any rule, ε-greedily."""

    distribution: Categorical

    def __init__(
        self, features: FeatureMap, space: Any, controller: Any = None, epsilon: float = 1.0
    ) -> None:
        super().__init__(features, space, controller)
        self.sizes, self.starts = discrete_parts(space)
        self.distribution = Product(self.sizes.tolist()) if len(self.sizes) > 1 else Categorical()
        self.n_outputs, self._firsts = int(self.sizes.sum()), np.cumsum(self.sizes) - self.sizes
        # The logit of the rule's action, over those of the others.
        self.preferences = np.repeat(np.log1p(self.sizes * (1 - epsilon) / epsilon), self.sizes)
        self._zeros = np.zeros((self.n_outputs, 1))

    @property
    def has_offsets(self) -> bool:  # type: ignore[override]
        return self.has_masks or self.controller is not None

    def offsets(self, observations: Any, memory: Memory, masks: Any = None) -> np.ndarray:
        if self.controller is None and masks is None:
            return self._zeros
        offsets = np.zeros((self.n_outputs, len(memory)))
        if self.controller is not None:
            chosen = self._controller_actions(observations, memory) - self.starts[:, None]
            if not ((chosen == np.rint(chosen)) & (chosen >= 0) & (chosen < self.sizes[:, None])).all():
                found = (chosen[:, 0] + self.starts).tolist()
                raise ValueError(f"The controller's action must lie in {self.space}; the first is {found}.")
            rows = chosen.astype(int) + self._firsts[:, None]
            offsets[rows, np.arange(len(memory))] = self.preferences[rows]
        if masks is not None:
            offsets[self._forbidden(masks, len(memory))] = -np.inf
        return offsets

    def log_probs(
        self, parameters: Parameters, features: np.ndarray, choices: np.ndarray, offsets: np.ndarray
    ) -> np.ndarray:
        logs = self.distribution.normalized((parameters.theta @ features + offsets).T)
        return logs.sum(axis=1, where=choices.T > 0)

    def _forbidden(self, masks: Any, count: int) -> np.ndarray:
        """From masks that are true for allowed actions. One that allows none, as at the end, is ignored."""
        allowed = np.asarray(masks, dtype=bool)
        if allowed.size not in (self.n_outputs, count * self.n_outputs):
            raise ValueError(
                f"The action masks have shape {allowed.shape}. Give {self.n_outputs} true-or-false values "
                "for each observation."
            )
        columns = np.broadcast_to(allowed.reshape(-1, self.n_outputs).T, (self.n_outputs, count))
        return ~columns & np.repeat(np.logical_or.reduceat(columns, self._firsts), self.sizes, axis=0)

    def _actions(
        self, parameters: Parameters, features: np.ndarray, noise: np.ndarray, offsets: np.ndarray
    ) -> np.ndarray | None:
        actions = np.empty((noise.shape[1], len(self.sizes)), np.int64)
        is_finite = _discrete_actions(
            parameters.theta, features, offsets, noise, self.sizes, self.starts, actions
        )
        return actions if is_finite else None


def make_head(
    features: FeatureMap, space: spaces.Space, controller: Any = None, epsilon: float = 1.0
) -> Head:
    if isinstance(space, spaces.Box):
        return BoxHead(features, space, controller)
    return DiscreteHead(features, space, controller, epsilon)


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
    theta: np.ndarray,
    features: np.ndarray,
    offsets: np.ndarray,
    noise: np.ndarray,
    sizes: np.ndarray,
    starts: np.ndarray,
    actions: np.ndarray,
) -> bool:
    add_product(noise, theta, features)
    for n in range(len(actions)):
        first, column = 0, min(n, offsets.shape[1] - 1)
        for part in range(len(sizes)):
            best, highest = first, -math.inf
            for i in range(first, first + sizes[part]):
                if not math.isfinite(noise[i, n]):
                    return False
                if noise[i, n] + offsets[i, column] > highest:
                    best, highest = i, noise[i, n] + offsets[i, column]
                noise[i, n] = 0.0
            noise[best, n] = 1.0
            actions[n, part] = starts[part] + best - first
            first += sizes[part]
    return True
