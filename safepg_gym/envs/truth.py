"""True returns and gradients of linear Gaussian policies on an LQG plant.

The policy is ``a ~ N(centre of the action box + theta @ φ(s), diag(std²))``. ``theta`` has shape (m, n), or
(m, n + 1) with the intercept last. The return is the expected discounted sum of ``horizon`` rewards, and
``horizon=None`` means for ever.
"""

import math
from collections.abc import Iterable
from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike
from scipy.linalg import solve_discrete_are

from safepg_gym import checks
from safepg_gym.envs.arrays import checked_numbers, checked_vector, refusal
from safepg_gym.envs.dynamics import Plant
from safepg_gym.envs.truth_linear import clipping_error, return_and_gradient
from safepg_gym.envs.truth_scalar import refined_returns

_TOLERANCE = 1e-6  # between two meshes, relative to the return
_NEGLIGIBLE = 1e-9


def true_return(plant: Plant, theta: ArrayLike, std: ArrayLike, gamma: float, horizon: int | None) -> float:
    """The return with clipping, as the env has it. Raises ``ValueError`` where that cannot be known.

    A bounded scalar plant is solved by dynamic programming; any other by the closed form, provided that
    clipping provably moves the return by under a billionth.
    """
    weights, stds = _policy(plant, theta, std)
    steps = _steps(plant, gamma, horizon)
    if not _is_bounded_scalar(plant):
        return _unless_clipped(plant, weights, stds, gamma, steps)[0]
    returns = refined_returns(plant, weights.tolist(), stds.item(), gamma, steps)
    return _settled((value, abs(value)) for (value,) in returns)


def true_gradient(
    plant: Plant, theta: ArrayLike, std: ArrayLike, gamma: float, horizon: int | None
) -> np.ndarray:
    """The gradient of :func:`true_return`, shaped as ``theta``."""
    weights, stds = _policy(plant, theta, std)
    steps = _steps(plant, gamma, horizon)
    if not _is_bounded_scalar(plant):
        return _shaped_as(theta, _unless_clipped(plant, weights, stds, gamma, steps)[1])
    # Changes in the gain and the intercept that matter about equally, whatever the units.
    span = (plant.start_high - plant.start_low).item() or (plant.state_high - plant.state_low).item()
    action = min((plant.action_high - plant.action_low).item(), span / (abs(plant.B.item()) or 1e-300))
    units = (action / span, action)

    def slope(index: int) -> float:
        nudge = 1e-5 * units[index]
        nudged = weights + np.outer([nudge, -nudge], np.eye(2)[index])
        return _settled(
            ((above - below) / (2 * nudge), 10 * abs(above) / units[index] + abs(above - below) / nudge)
            for above, below in refined_returns(plant, nudged.tolist(), stds.item(), gamma, steps)
        )

    return np.reshape([slope(index) for index in range(np.size(theta))], np.shape(theta))


def unclipped_return(
    plant: Plant, theta: ArrayLike, std: ArrayLike, gamma: float, horizon: int | None
) -> float:
    """The return if neither states nor actions were clipped. With no horizon, the 2017 paper plots this."""
    return _closed_form(plant, *_policy(plant, theta, std), gamma, horizon)[0]


def unclipped_gradient(
    plant: Plant, theta: ArrayLike, std: ArrayLike, gamma: float, horizon: int | None
) -> np.ndarray:
    """The gradient of :func:`unclipped_return`, shaped as ``theta``."""
    return _shaped_as(theta, _closed_form(plant, *_policy(plant, theta, std), gamma, horizon)[1])


def optimal_gain(plant: Plant, gamma: float) -> np.ndarray:
    """The (m, n) gain on the state of the best policy with no clipping and no horizon.

    That policy also has an intercept, unless the set point and the action box are centred on 0.
    """
    root = math.sqrt(checks.discount("gamma", gamma))
    A, B, Q, R = root * plant.A, root * plant.B, (plant.Q + plant.Q.T) / 2, (plant.R + plant.R.T) / 2
    try:
        cost_to_go = solve_discrete_are(A, B, Q, R)
        return -np.linalg.solve(R + B.T @ cost_to_go @ B, B.T @ cost_to_go @ A)
    except ValueError as error:  # LinAlgError is one
        raise ValueError(
            f"This plant has no single optimal gain at gamma={gamma} ({error}). "
            "B must reach every unstable mode of A, and R should be positive definite."
        ) from error


def _policy(plant: Plant, theta: ArrayLike, std: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """The (m, n + 1) weights of the mean action, with the box's centre in the intercept, and each std."""
    n, m = plant.B.shape
    given, stds = np.atleast_2d(checked_numbers("theta", theta)), checked_vector("std", std, m)
    if given.shape not in ((m, n), (m, n + 1)):
        problem = f"must have shape ({m}, {n}) or ({m}, {n + 1})"
        raise refusal("theta", problem, theta, "Give a row for each action, with any intercept last.")
    if stds.min() < 0:
        raise refusal("std", "must not be negative", std, "Use 0 for a deterministic policy.")
    weights = np.zeros((m, n + 1))
    weights[:, : given.shape[1]] = given
    weights[:, n] += (plant.action_low + plant.action_high) / 2
    return weights, stds


def _shaped_as(theta: ArrayLike, gradient: np.ndarray) -> np.ndarray:
    return gradient[:, : np.size(theta) // len(gradient)].reshape(np.shape(theta))


def _is_bounded_scalar(plant: Plant) -> bool:
    return plant.B.size == 1 and math.isfinite(plant.state_high[0] - plant.state_low[0])


def _steps(plant: Plant, gamma: float, horizon: int | None) -> int:
    """The horizon, or for an endless episode, the step after which all rewards together are negligible."""
    gamma = checks.discount("gamma", gamma)
    if horizon is not None:
        return checks.count("horizon", horizon)
    state = np.maximum(plant.set_point - plant.state_low, plant.state_high - plant.set_point)
    action = np.maximum(-plant.action_low, plant.action_high)
    if gamma > 0.9999 or np.isinf(state).any():
        raise ValueError(
            f"With no horizon, the true return needs finite state_bounds and gamma ≤ 0.9999 (got {gamma}). "
            "Give a horizon."
        )
    worst = state @ np.abs(plant.Q) @ state + action @ np.abs(plant.R) @ action
    return math.ceil(math.log(_NEGLIGIBLE * (1 - gamma) / max(worst, 1), gamma)) if gamma else 1


def _settled(estimates: Iterable[tuple[float, float]]) -> float:
    """From pairs (estimate, its scale) on ever finer meshes, the first that agrees with the one before."""
    for (coarse, _), (fine, scale) in pairwise(estimates):
        if abs(fine - coarse) <= _TOLERANCE * scale + 1e-14:
            return fine
    raise ValueError(
        "Dynamic programming did not settle on its finest mesh: this closed loop is too sensitive to its "
        "state. Use a larger std or a shorter horizon, or average rollouts."
    )


def _closed_form(
    plant: Plant, weights: np.ndarray, std: np.ndarray, gamma: float, horizon: int | None
) -> tuple[float, np.ndarray]:
    horizon = None if horizon is None else checks.count("horizon", horizon)
    return return_and_gradient(plant, weights, std, checks.discount("gamma", gamma), horizon)


def _unless_clipped(
    plant: Plant, weights: np.ndarray, std: np.ndarray, gamma: float, steps: int
) -> tuple[float, np.ndarray]:
    with np.errstate(all="ignore"):  # an overflow fails the comparison below
        value, gradient = return_and_gradient(plant, weights, std, gamma, steps)
        error = clipping_error(plant, weights, std, gamma, steps)
    if not error <= _NEGLIGIBLE * abs(value) < math.inf:
        raise ValueError(
            "The true return is unknown: this policy may reach the state or action bounds, and clipping is "
            "solved only for one bounded state and one action. Widen the bounds, average rollouts, or call "
            "safepg_gym.envs.truth.unclipped_return to ignore clipping."
        )
    return value, gradient
