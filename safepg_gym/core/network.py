"""The hidden layers between a policy's inputs and its last layer."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np


class Network(NamedTuple):
    """Features are the inputs, then the last hidden layer, then 1 if there is a bias."""

    n_inputs: int
    activation: Callable[[np.ndarray], np.ndarray]
    activation_fn: Any = None  # its class in PyTorch
    device: Any = "cpu"  # on which PyTorch finds directions

    def features(self, hidden: Sequence[np.ndarray], features: np.ndarray) -> np.ndarray:
        """``features``, (steps, features), as other hidden weights give them, in the same precision."""
        values = features[:, : self.n_inputs].T
        for weights, offsets in zip(hidden[::2], hidden[1::2], strict=True):
            values = self.activation(weights.astype(features.dtype) @ values + offsets.astype(features.dtype))
        result = features.copy()
        result[:, self.n_inputs : self.n_inputs + len(values)] = values.T
        return result
