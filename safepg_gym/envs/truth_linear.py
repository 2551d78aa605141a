"""The LQG task without clipping, in closed form, and a bound on how much clipping changes it.

A policy is ``a ~ N(weights @ (s, 1), diag(std²))``. With that constant 1 as one more state, the closed loop
is linear and the cost is a quadratic form.
"""

import numpy as np
from scipy.linalg import solve_discrete_lyapunov
from scipy.special import ndtr

from safepg_gym.envs.dynamics import Plant


def return_and_gradient(
    plant: Plant, weights: np.ndarray, std: np.ndarray, gamma: float, horizon: int | None
) -> tuple[float, np.ndarray]:
    """The unclipped return and its gradient in ``weights``, from second moments and the cost to go."""
    n = len(plant.A)
    inputs = np.pad(plant.B, ((0, 1), (0, 0)))
    loop = np.pad(plant.A, (0, 1)) + inputs @ weights
    loop[n, n] = 1.0
    error = np.column_stack([np.eye(n), -plant.set_point])
    Q, R = (plant.Q + plant.Q.T) / 2, (plant.R + plant.R.T) / 2
    cost = error.T @ Q @ error + weights.T @ R @ weights
    cost[n, n] += np.diag(R) @ std**2
    noise = (inputs * std**2) @ inputs.T + np.diag(np.append(plant.noise_std**2, 0))
    start = np.append((plant.start_low + plant.start_high) / 2, 1)
    moment = np.outer(start, start) + np.diag(np.append((plant.start_high - plant.start_low) ** 2 / 12, 0))

    def slope(cost_to_go: np.ndarray, moment: np.ndarray) -> np.ndarray:
        return -2 * (R @ weights + gamma * inputs.T @ cost_to_go @ loop) @ moment

    if horizon is None:
        radius = np.abs(np.linalg.eigvals(loop)).max()
        if gamma * radius**2 >= 1:
            raise ValueError(
                f"With no horizon the unclipped return diverges: gamma is {gamma} and the closed loop grows "
                f"by {radius:.4g} a step. Give a horizon, a smaller gamma or a stabilising theta."
            )
        visits = solve_discrete_lyapunov(gamma**0.5 * loop, moment + gamma / (1 - gamma) * noise)
        return -float(np.vdot(cost, visits)), slope(
            solve_discrete_lyapunov(gamma**0.5 * loop.T, cost), visits
        )

    discounted_moments = []
    for step in range(horizon):
        discounted_moments.append(gamma**step * moment)
        moment = loop @ moment @ loop.T + noise
    total, gradient, cost_to_go = 0.0, np.zeros_like(weights), np.zeros_like(cost)
    for moment in reversed(discounted_moments):
        total -= float(np.vdot(cost, moment))
        gradient += slope(cost_to_go, moment)
        cost_to_go = cost + gamma * loop.T @ cost_to_go @ loop
    return total, gradient


def clipping_error(plant: Plant, weights: np.ndarray, std: np.ndarray, gamma: float, horizon: int) -> float:
    """An upper bound on the gap between the clipped return and the unclipped one.

    On the same noise the two episodes agree until the first clip. So by Cauchy-Schwarz a step's expected
    costs differ by at most √P(a clip so far) times the larger of their root mean squares.
    """
    n = len(plant.A)
    gain, offset = weights[:, :n], weights[:, n]
    loop, outputs = plant.A + plant.B @ gain, np.vstack([np.eye(n), gain])  # states, then actions
    low, high = np.append(plant.state_low, plant.action_low), np.append(plant.state_high, plant.action_high)
    largest, nearest = np.maximum(-low, high), np.abs(np.clip(0.0, low, high))
    noise = (plant.B * std**2) @ plant.B.T + np.diag(plant.noise_std**2)
    # The unclipped state is mean + starts @ U(-1, 1) + N(0, covariance).
    mean, starts = (plant.start_low + plant.start_high) / 2, np.diag(plant.start_high - plant.start_low) / 2
    covariance = np.zeros((n, n))
    # A "size" bounds a fourth-moment norm, which is under 1.32 for a standard normal.
    clipped_size = np.maximum(-plant.start_low, plant.start_high)
    push = np.abs(plant.B) @ largest[n:] + 1.32 * plant.noise_std + nearest[:n]
    chance = error = 0.0
    for step in range(horizon):
        centre, reach = np.append(mean, gain @ mean + offset), np.abs(outputs @ starts).sum(axis=1)
        spread = np.sqrt(np.abs(np.vecdot(outputs @ covariance, outputs)) + np.pad(std**2, (n, 0)))
        slack = np.array([centre - reach - low, high - centre - reach])
        chances = np.where(spread > 0, ndtr(-slack / np.where(spread > 0, spread, 1)), slack < 0)
        chance += chances[:, 0 if step else n :].sum()  # starts are within bounds, however slack rounds
        if chance:
            size = np.maximum(np.abs(centre) + reach + 1.32 * spread, np.append(clipped_size, largest[n:]))
            state, action = size[:n] + np.abs(plant.set_point), size[n:]
            cost = state @ np.abs(plant.Q) @ state + action @ np.abs(plant.R) @ action
            error += gamma**step * min(chance, 1.0) ** 0.5 * cost
        mean, starts = loop @ mean + plant.B @ offset, loop @ starts
        covariance = loop @ covariance @ loop.T + noise
        clipped_size = np.minimum(np.abs(plant.A) @ clipped_size + push, largest[:n])
    return error
