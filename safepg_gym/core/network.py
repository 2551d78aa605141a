"""The hidden layers between a policy's inputs and its last layer."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

_BLOCK = 1_000  # steps at a time, which fit the cache


class Network(NamedTuple):
    """Features are the inputs, then the last hidden layer, then 1 if there is a bias."""

    n_inputs: int
    activation: Callable[[np.ndarray], np.ndarray]
    activation_fn: Any = None  # its class in PyTorch
    device: Any = "cpu"  # on which PyTorch finds directions

    def features(self, hidden: Sequence[np.ndarray], features: np.ndarray) -> np.ndarray:
        """``features``, (steps, features), as other hidden weights give them, in the same precision."""
        result, layers = features.copy(), [each.astype(features.dtype) for each in hidden]
        for start in range(0, len(result), _BLOCK):
            block = result[start : start + _BLOCK]
            values = block[:, : self.n_inputs]
            for weights, offsets in zip(layers[::2], layers[1::2], strict=True):
                values = self.activation(values @ weights.T + offsets.T)
            block[:, self.n_inputs : self.n_inputs + values.shape[1]] = values
        return result


def moments(inputs: np.ndarray, weights: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Each column's mean and standard deviation; that of a nearly constant one is taken as 1."""
    centre = np.average(inputs.astype(float), axis=0, weights=weights)
    spread = np.sqrt(np.average((inputs - centre) ** 2, axis=0, weights=weights))
    return centre, np.where(spread > 1e-4 * np.abs(centre) + 1e-30, spread, 1.0)


def substituted(weights: np.ndarray, centre: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """The same function of (inputs - centre) / scale. The inputs' columns come first, the offset last."""
    result = weights.copy()
    result[:, -1] += weights[:, : len(centre)] @ centre
    result[:, : len(centre)] *= scale
    return result
