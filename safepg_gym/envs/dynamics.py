"""The LQG dynamics: the one step function behind the env, the vector env and the compiled collector.

Arrays hold one episode a column, so that every inner loop runs over episodes and vectorises.
"""

from typing import NamedTuple

import numpy as np
from numba import njit

# From this many entries on, a BLAS call beats plain loops.
_BLAS_SIZE = 32


class Plant(NamedTuple):
    """Contiguous float64 arrays, for ``n`` states and ``m`` actions. Q weighs the state, R the action."""

    A: np.ndarray  # (n, n)
    B: np.ndarray  # (n, m)
    Q: np.ndarray  # (n, n)
    R: np.ndarray  # (m, m)
    set_point: np.ndarray  # (n,)
    noise_std: np.ndarray  # (n,)
    state_low: np.ndarray  # (n,)
    state_high: np.ndarray
    action_low: np.ndarray  # (m,)
    action_high: np.ndarray
    start_low: np.ndarray  # (n,)
    start_high: np.ndarray


@njit(cache=True, nogil=True)
def add_product(total: np.ndarray, matrix: np.ndarray, columns: np.ndarray) -> None:
    """``total += matrix @ columns``."""
    if matrix.size >= _BLAS_SIZE:
        product = np.dot(matrix, columns)
        for i in range(total.shape[0]):
            for episode in range(total.shape[1]):
                total[i, episode] += product[i, episode]
        return
    for i in range(matrix.shape[0]):
        for j in range(matrix.shape[1]):
            weight = matrix[i, j]
            for episode in range(total.shape[1]):
                total[i, episode] += weight * columns[j, episode]


@njit(cache=True, nogil=True)
def _charge(rewards: np.ndarray, weights: np.ndarray, columns: np.ndarray, centre: np.ndarray) -> None:
    """Subtract the quadratic form of ``columns - centre`` from each reward."""
    for i in range(weights.shape[0]):
        for j in range(i + 1):
            weight = weights[i, i] if i == j else weights[i, j] + weights[j, i]
            if weight != 0.0:
                centre_i, centre_j = centre[i], centre[j]
                for episode in range(len(rewards)):
                    rewards[episode] -= (
                        weight * (columns[i, episode] - centre_i) * (columns[j, episode] - centre_j)
                    )


@njit(cache=True, nogil=True)
def _clip(columns: np.ndarray, lows: np.ndarray, highs: np.ndarray) -> None:
    for i in range(columns.shape[0]):
        low, high = lows[i], highs[i]
        for episode in range(columns.shape[1]):
            columns[i, episode] = min(max(columns[i, episode], low), high)


@njit(cache=True, nogil=True)
def advance(
    plant: Plant,
    states: np.ndarray,
    actions: np.ndarray,
    noise: np.ndarray,
    next_states: np.ndarray,
    rewards: np.ndarray,
) -> None:
    """Take one step in every column: clip ``actions`` in place, fill ``next_states`` and ``rewards``.

    ``noise`` is standard normal and shaped as ``states``; rows with no process noise are never read.
    """
    _clip(actions, plant.action_low, plant.action_high)
    rewards[:] = 0.0
    _charge(rewards, plant.Q, states, plant.set_point)
    _charge(rewards, plant.R, actions, np.zeros(len(actions)))
    for i in range(len(states)):
        std = plant.noise_std[i]
        for episode in range(len(rewards)):
            next_states[i, episode] = std * noise[i, episode] if std else 0.0
    add_product(next_states, plant.A, states)
    add_product(next_states, plant.B, actions)
    _clip(next_states, plant.state_low, plant.state_high)
