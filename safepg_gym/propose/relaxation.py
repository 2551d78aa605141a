"""Coordinate steps zigzag where features are correlated, and going past each top cuts that short."""

import math

import numpy as np

from safepg_gym.kernels import kernel

_FACTORS = (1.0, 1.15, 1.3, 1.45, 1.6, 1.7)
_RIDGE = 0.005
_MILESTONES = (0.5, 0.7, 0.8, 0.9)  # shares of the gain in sight
_MAX_STEPS = 200


def best_overshoot(features: np.ndarray, weights: np.ndarray, slopes: np.ndarray) -> float:
    """The cheapest factor on a quadratic return whose curvature has the features' correlations.

    ``slopes`` is the gradient in Fisher units, (outputs, features).
    """
    rooted = features * np.sqrt(weights)[:, None]
    rooted /= np.linalg.norm(rooted, axis=0) + 1e-300
    curvature = (rooted.T @ rooted + _RIDGE * np.eye(rooted.shape[1])) / (1 + _RIDGE)
    in_sight = float(np.sum(slopes.T * np.linalg.solve(curvature, slopes.T)))
    return min(_FACTORS, key=lambda factor: _ascent_cost(curvature, slopes.copy(), in_sight, factor))


@kernel()
def _ascent_cost(curvature: np.ndarray, slopes: np.ndarray, in_sight: float, factor: float) -> float:
    """The sum of the log costs of reaching each milestone, if a test's cost is inverse to its gain."""
    reached, cost, gained, total = 0, 0.0, 0.0, 0.0
    for _ in range(_MAX_STEPS):
        output, slope, feature = 0, 0.0, 0
        for i in range(slopes.shape[0]):
            for j in range(slopes.shape[1]):
                if abs(slopes[i, j]) > abs(slope):
                    output, slope, feature = i, slopes[i, j], j
        gain = factor * (2 - factor) * slope**2
        if reached == len(_MILESTONES) or not gain > 0:
            break
        for j in range(len(curvature)):
            slopes[output, j] -= factor * slope * curvature[feature, j]
        cost, gained = cost + 1 / gain, gained + gain
        while reached < len(_MILESTONES) and gained >= _MILESTONES[reached] * in_sight:
            reached, total = reached + 1, total + math.log(cost)
    return total + 1e3 * (len(_MILESTONES) - reached)
