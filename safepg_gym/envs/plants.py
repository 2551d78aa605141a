"""Turn the settings of an LQG env into a checked plant, and bound its costs."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from safepg_gym.envs.arrays import checked_numbers, checked_vector, refusal
from safepg_gym.envs.dynamics import Plant

MAX_DIMENSIONS = 1024
_FLOAT32_MAX = float(np.finfo(np.float32).max)

Bounds = float | tuple[ArrayLike, ArrayLike]


def _matrix(name: str, array: np.ndarray, rows: int, columns: int) -> np.ndarray:
    if array.ndim == 0:
        return array * np.eye(rows, columns)
    if array.shape != (rows, columns):
        problem = f"must have shape ({rows}, {columns}), not {array.shape}"
        remedy = "For n states and m actions, give A and Q as n × n, B as n × m and R as m × m, or scalars."
        raise refusal(name, problem, array, remedy)
    return array


def _cost_matrix(name: str, array: np.ndarray, size: int) -> np.ndarray:
    weights = np.diag(array) if array.shape == (size,) else _matrix(name, array, size, size)
    eigenvalues = np.linalg.eigvalsh((weights + weights.T) / 2)
    if eigenvalues[0] < -1e-12 * abs(eigenvalues[-1]):
        remedy = f"It has the eigenvalue {eigenvalues[0]:.3g}; costs are positive here, so use M.T @ M."
        raise refusal(name, "must be positive semidefinite", array, remedy)
    return weights


def _box(name: str, value: Any, size: int, allow_infinite: bool = False) -> tuple[np.ndarray, np.ndarray]:
    remedy = "Give a number b > 0 for [-b, b], or a pair (low, high) of numbers or vectors."
    if not (isinstance(value, tuple | list) or np.ndim(value) > 0):
        high = checked_vector(name, value, size, allow_infinite)
        low = -high
    elif len(value) == 2:
        low, high = (checked_vector(name, side, size, allow_infinite) for side in value)
    else:
        raise refusal(name, "must be a number or a pair", value, remedy)
    # Only the start may be a single point.
    if not np.all(low <= high if name == "start_bounds" else low < high):
        raise refusal(name, "must have low below high", value, remedy)
    sizes = np.abs([low, high])
    if np.any(np.isfinite(sizes) & (sizes > _FLOAT32_MAX)):
        raise refusal(name, "must fit in float32", value, "Rescale the units.")
    return low, high


def make_plant(
    A: ArrayLike = ((1.0, 0.2), (-0.1, 0.95)),
    B: ArrayLike = ((0.0,), (0.2,)),
    Q: ArrayLike = 1.0,
    R: ArrayLike = 0.1,
    set_point: ArrayLike = 0.0,
    noise_std: ArrayLike = 0.0,
    state_bounds: Bounds = 2.0,
    action_bounds: Bounds = 1.0,
    start_bounds: Bounds | None = None,
) -> Plant:
    """Check the settings that :class:`LQGEnv` describes, and copy them into full-sized arrays."""
    A, B, Q, R = (
        checked_numbers("A", A),
        checked_numbers("B", B),
        checked_numbers("Q", Q),
        checked_numbers("R", R),
    )
    B = B[:, None] if B.ndim == 1 else B
    n = next((len(matrix) for matrix in (A, B, Q) if matrix.ndim), 1)
    m = B.shape[1] if B.ndim else n
    if max(n, m) > MAX_DIMENSIONS:
        problem = f"may have at most {MAX_DIMENSIONS:,} states and as many actions"
        raise refusal("A and B", problem, (n, m), "Reduce the model's order.")
    A, B, Q, R = (
        _matrix("A", A, n, n),
        _matrix("B", B, n, m),
        _cost_matrix("Q", Q, n),
        _cost_matrix("R", R, m),
    )
    noise = checked_vector("noise_std", noise_std, n)
    if np.any(noise < 0):
        raise refusal("noise_std", "must not be negative", noise_std, "Use 0 for no process noise.")
    low, high = _box("state_bounds", state_bounds, n, allow_infinite=True)
    if start_bounds is None:
        centre, is_bounded = np.clip(0.0, low + 1, high - 1), np.isfinite(high - low)
        start = (
            np.where(is_bounded, low, centre - 1).clip(low),
            np.where(is_bounded, high, centre + 1).clip(max=high),
        )
    else:
        start = _box("start_bounds", start_bounds, n)
        if np.any(start[0] < low) or np.any(start[1] > high):
            remedy = "Narrow start_bounds or widen state_bounds."
            raise refusal("start_bounds", "must lie within state_bounds", start_bounds, remedy)
    actions = _box("action_bounds", action_bounds, m)
    return Plant(A, B, Q, R, checked_vector("set_point", set_point, n), noise, low, high, *actions, *start)


def cost_range(weights: np.ndarray, low: np.ndarray, high: np.ndarray) -> tuple[float, float]:
    """Bounds on ``x @ weights @ x`` over a box; both are attained if ``weights`` is diagonal."""
    weighed = np.diag(weights) > 0  # the rest is free, even if unbounded
    weights = ((weights + weights.T) / 2)[np.ix_(weighed, weighed)]
    nearest, farthest = np.clip(0.0, low, high)[weighed], np.maximum(-low, high)[weighed]
    if np.count_nonzero(weights) == len(weights):
        return float(np.diag(weights) @ nearest**2), float(np.diag(weights) @ farthest**2)
    eigenvalues = np.linalg.eigvalsh(weights)
    least = float(max(eigenvalues[0], 0.0) * (nearest @ nearest))
    if np.isinf(farthest).any():
        return least, math.inf
    return least, float(min(farthest @ np.abs(weights) @ farthest, eigenvalues[-1] * (farthest @ farthest)))
