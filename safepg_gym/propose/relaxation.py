"""Over-relaxation: with correlated features, coordinate steps zigzag less if each goes past the top."""

import math

import numpy as np

from safepg_gym.kernels import kernel
from safepg_gym.propose.fisher import Fisher
from safepg_gym.propose.tuning import Tuning


def best_overshoot(fisher: Fisher, slopes: np.ndarray, tuning: Tuning) -> float:
    """The cheapest factor on the step, for a quadratic return whose curvature has the features' correlations.

    ``slopes`` is the gradient for steps of Fisher norm 1, (outputs, features).
    """
    weighted = fisher.features * np.sqrt(fisher.information.mean(axis=1))[:, None]
    weighted /= np.linalg.norm(weighted, axis=0) + 1e-300
    ridge, limit = tuning.overshoot_ridge, tuning.overshoot_steps
    curvature = (weighted.T @ weighted + ridge * np.eye(weighted.shape[1])) / (1 + ridge)
    targets = np.sum(slopes.T * np.linalg.solve(curvature, slopes.T)) * np.array(tuning.overshoot_targets)
    return min(
        tuning.overshoots, key=lambda each: _ascent_cost(curvature, slopes.copy(), targets, each, limit)
    )


@kernel()
def _ascent_cost(
    curvature: np.ndarray, slopes: np.ndarray, targets: np.ndarray, factor: float, limit: int
) -> float:
    """The sum of the log costs of reaching each target gain, if a test's cost is inverse to its gain."""
    reached, cost, gained, total = 0, 0.0, 0.0, 0.0
    for _ in range(limit):
        output, slope, feature = 0, 0.0, 0
        for i in range(slopes.shape[0]):
            for j in range(slopes.shape[1]):
                if abs(slopes[i, j]) > abs(slope):
                    output, slope, feature = i, slopes[i, j], j
        gain = factor * (2 - factor) * slope**2
        if reached == len(targets) or not gain > 0:
            break
        for j in range(len(curvature)):
            slopes[output, j] -= factor * slope * curvature[feature, j]
        cost, gained = cost + 1 / gain, gained + gain
        while reached < len(targets) and gained >= targets[reached]:
            reached, total = reached + 1, total + math.log(cost)
    return total + 1e3 * (len(targets) - reached)
