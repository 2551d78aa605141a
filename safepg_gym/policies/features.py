"""Fixed features of a batch of observations, in NumPy."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from safepg_gym import blas
from safepg_gym.facts.spaces import flat_bounds, flatten


def relu(values: np.ndarray) -> np.ndarray:
    return np.maximum(values, 0.0)


class Normalizer(NamedTuple):
    mean: np.ndarray
    std: np.ndarray
    limit: np.ndarray

    def __call__(self, values: np.ndarray) -> np.ndarray:
        return np.clip((values - self.mean) / self.std, -self.limit, self.limit)


@dataclass(frozen=True)
class FeatureMap:
    """φ: the inputs, then a frozen network's last layer if there is one, then 1 if there is a bias."""

    space: spaces.Space
    n_inputs: int
    bias: bool
    custom: Callable[[Any], Any] | None = None  # gives the inputs, in place of the flat observation
    normalizer: Normalizer | None = None  # of columns, (inputs, 1)
    layers: tuple[tuple[np.ndarray, np.ndarray], ...] = ()  # weights (units, inputs), offsets (units, 1)
    activation: Callable[[np.ndarray], np.ndarray] = np.tanh
    custom_bound: float = math.inf

    @cached_property
    def size(self) -> int:
        return self.n_inputs + (len(self.layers[-1][0]) if self.layers else 0) + self.bias

    @cached_property
    def _is_box(self) -> bool:
        return self.custom is None and isinstance(self.space, spaces.Box)

    @property
    def is_linear(self) -> bool:
        return self._is_box and self.normalizer is None and not self.layers

    @property
    def bound(self) -> float:
        """The largest that any feature can be in size."""
        inputs = np.full((self.n_inputs, 1), self.custom_bound)
        if self.custom is None:
            inputs = np.abs(flat_bounds(self.space)).max(axis=0)[:, None]
        if self.normalizer:
            inputs = np.minimum(
                (inputs + np.abs(self.normalizer.mean)) / self.normalizer.std, self.normalizer.limit
            )
        hidden = inputs
        for weights, offsets in self.layers:
            reach = np.abs(weights) @ hidden + np.abs(offsets)
            # Usual activations are largest in size at an end of their input's range, or below 1.
            hidden = np.maximum(np.abs([self.activation(reach), self.activation(-reach)]).max(axis=0), 1.0)
        return float(np.nan_to_num(max(inputs.max(), hidden.max(), self.bias), nan=np.inf, posinf=np.inf))

    def fill(self, observations: Any, out: np.ndarray) -> None:
        """Write φ into ``out``, (size, observations), whose bias row the caller has set to 1."""
        inputs = out[: self.n_inputs]
        if self._is_box:
            inputs[...] = observations.reshape(-1, self.n_inputs).T
        elif self.custom is None:
            inputs[...] = flatten(self.space, observations).T
        else:
            inputs[...] = custom_features(self.custom, observations, out.shape[1], self.n_inputs).T
        if self.normalizer:
            inputs[...] = self.normalizer(inputs)
        if self.layers:
            for weights, offsets in self.layers:
                inputs = self.activation(blas.product(weights, inputs) + offsets)
            out[self.n_inputs : self.n_inputs + len(inputs)] = inputs


def custom_features(
    function: Callable[[Any], Any], observations: Any, count: int, width: int | None = None
) -> np.ndarray:
    rows = np.asarray(function(observations), dtype=float)
    if rows.shape == (count,):
        rows = rows[:, None]
    if rows.ndim != 2 or len(rows) != count or rows.shape[1] != (width or rows.shape[1]):
        raise ValueError(
            f"features returned shape {rows.shape} for {count} observations. "
            f"It takes a batch, and must return one row of {width or 'several'} numbers for each."
        )
    return rows
