"""The formulas of Papini, Pirotta and Restelli (2017): step sizes, error radii and batch sizes.

Their symbols: R is ``reward_span``, M ``feature_bound``, |A| ``action_width``, c ``penalty``,
ε ``radius``, and d and f are the fields of ``Radius``.
"""

import math
from typing import NamedTuple

import numpy as np

# E|Z² - 1|/2. With a smaller bracket (a narrow action box and a small gamma) the paper's bound is false.
_LEAST_BRACKET = 0.484
# Relative to one episode's error. No batch could resolve it, and the search would overflow.
_NEGLIGIBLE_SLOPE = 1e-50


def penalty(reward_span: float, feature_bound: float, action_width: float, std: float, gamma: float) -> float:
    """c in J(θ + Δ) - J(θ) >= ∇J·Δ - c‖Δ‖₁², for a Gaussian policy and gamma < 1."""
    bracket = action_width / (math.sqrt(2 * math.pi) * std) + gamma / (2 * (1 - gamma))
    return reward_span * (feature_bound / ((1 - gamma) * std)) ** 2 * max(bracket, _LEAST_BRACKET)


def coordinate_step(slope: float, radius: float, penalty: float) -> tuple[float, float]:
    """Step size and guaranteed gain, for a component of size ``slope`` known to within ``radius``."""
    if radius >= slope:
        return 0.0, 0.0
    step_size = ((slope - radius) / (slope + radius)) ** 2 / (2 * penalty)
    return step_size, step_size * (slope - radius) ** 2 / 2


def scalar_step(gradient: np.ndarray, radii: np.ndarray, penalty: float) -> tuple[float, np.ndarray, float]:
    """Step size, direction and guaranteed gain of Pirotta, Restelli and Bascetta (2013)."""
    least = np.maximum(np.abs(gradient) - radii, 0)
    assured = float(np.sum(least**2))
    step_size = assured and assured / (2 * penalty * float(np.sum(np.abs(gradient) + radii)) ** 2)
    return step_size, np.sign(gradient) * least, step_size * assured / 2


class Radius(NamedTuple):
    """An error radius of ``root / √N + linear / N`` after N episodes."""

    root: float
    linear: float = 0.0

    def at(self, episodes: float) -> float:
        return self.root / math.sqrt(episodes) + self.linear / episodes


def chebyshev(variance: float, delta: float) -> Radius:
    return Radius(math.sqrt(variance / delta))


def hoeffding(sample_range: float, delta: float) -> Radius:
    return Radius(sample_range * math.sqrt(math.log(2 / delta) / 2))


def bernstein(sample_variance: float, sample_range: float, delta: float) -> Radius:
    """The empirical Bernstein bound, in the form that the paper takes from Mnih et al. (2008)."""
    log_term = math.log(3 / delta)
    return Radius(math.sqrt(2 * sample_variance * log_term), 3 * sample_range * log_term)


def best_batch_size(slope: float, radius: Radius) -> float:
    """The N, not rounded, that maximises guaranteed gain per episode; infinite for a vanishing slope."""
    if slope <= _NEGLIGIBLE_SLOPE * radius.at(1):
        return math.inf
    d, f = radius.root / slope, radius.linear / slope
    if f == 0:
        return (13 + 3 * math.sqrt(17)) * d**2 / 2
    # In x = 1/√N, with e = dx + fx², the objective x²(1 - e)⁴/(1 + e)² has one peak, where
    # (dx + 2fx²)(3 + e) = 1 - e². The difference is convex and rising, so Newton's method
    # descends to it from e = 0.3, where it is already positive.
    x = 0.6 / (d + math.sqrt(d**2 + 1.2 * f))
    while True:
        error, rate = (d + f * x) * x, d + 2 * f * x
        change = (rate * x * (3 + error) + error**2 - 1) / (
            (rate + 2 * f * x) * (3 + error) + rate * (rate * x + 2 * error)
        )
        x -= change
        if not change > 1e-9 * x:
            return x**-2


def reinforce_variance(gamma: float, horizon: int) -> float:
    """The bound on a gradient sample's variance, in units of (R M / σ)²."""
    return horizon * ((1 - gamma**horizon) / (1 - gamma)) ** 2


def gpomdp_variance(gamma: float, horizon: int) -> float:
    """The paper's figure, in units of (R M / σ)². It drops cross terms, so it can be exceeded."""
    # Its closed form cancels to noise as gamma nears 1; this sum is the same number.
    still_to_come = np.cumsum(gamma ** np.arange(horizon)[::-1])
    return float(still_to_come @ still_to_come)


def gpomdp_proved_variance(gamma: float, horizon: int) -> float:
    """A true bound, by Minkowski's inequality, in units of (R M / σ)²."""
    times = np.arange(horizon)
    return float(gamma**times @ np.sqrt(times + 1)) ** 2


def sample_range(
    reward_span: float, feature_bound: float, action_width: float, std: float, gamma: float
) -> float:
    """The paper's a-priori range of a gradient sample. A Gaussian score can exceed it."""
    return feature_bound * action_width**2 * reward_span / ((1 - gamma) * std**2)
