"""The LQG dynamics: the one step function behind the env, the vector env and the compiled collector.

Arrays hold one episode a column, so that every inner loop runs over episodes and vectorises.
"""

from typing import NamedTuple

import numpy as np

from safepg_gym.kernels import kernel


class Plant(NamedTuple):
    """Contiguous arrays, for ``n`` states and ``m`` actions. Q weighs the state, R the action."""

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


@kernel(forceinline=True)
def add_product(total: np.ndarray, matrix: np.ndarray, columns: np.ndarray) -> None:
    """``total += matrix @ columns``. A BLAS call here, even if never taken, would slow small plants."""
    singles = matrix.shape[1] % 4
    for i in range(len(matrix)):
        for j in range(singles):
            weight = matrix[i, j]
            for n in range(total.shape[1]):
                total[i, n] += weight * columns[j, n]
        for j in range(singles, matrix.shape[1], 4):  # four terms for each trip to memory
            a, b, c, d = matrix[i, j], matrix[i, j + 1], matrix[i, j + 2], matrix[i, j + 3]
            for n in range(total.shape[1]):
                first_two = a * columns[j, n] + b * columns[j + 1, n]
                total[i, n] += first_two + (c * columns[j + 2, n] + d * columns[j + 3, n])


@kernel(forceinline=True)
def _charge(rewards: np.ndarray, weights: np.ndarray, columns: np.ndarray, centre: np.ndarray | None) -> None:
    """Subtract the quadratic form of ``columns - centre`` from each reward."""
    for i in range(weights.shape[0]):
        for j in range(i + 1):
            weight = weights[i, i] if i == j else weights[i, j] + weights[j, i]
            if weight != 0.0:
                zero = columns.dtype.type(0)
                centre_i, centre_j = (zero, zero) if centre is None else (centre[i], centre[j])
                for episode in range(len(rewards)):
                    rewards[episode] -= (
                        weight * (columns[i, episode] - centre_i) * (columns[j, episode] - centre_j)
                    )


@kernel(forceinline=True)
def _clip(columns: np.ndarray, lows: np.ndarray, highs: np.ndarray) -> None:
    for i in range(columns.shape[0]):
        low, high = lows[i], highs[i]
        for episode in range(columns.shape[1]):
            columns[i, episode] = min(max(columns[i, episode], low), high)


@kernel(forceinline=True)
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
    _charge(rewards, plant.R, actions, None)
    for i in range(len(states)):
        std = plant.noise_std[i]
        if std:
            for episode in range(len(rewards)):
                next_states[i, episode] = std * noise[i, episode]
        else:
            next_states[i] = 0.0
    add_product(next_states, plant.A, states)
    add_product(next_states, plant.B, actions)
    _clip(next_states, plant.state_low, plant.state_high)
