"""Which way to step: along one coordinate, the natural gradient, or the plain one.

There are two metrics. The steepest direction in the Fisher information has most gain in sight. Weighting its
states by their risk gives about a gain sample's variance, so the steepest in that is cheapest to certify.
"""

import math
from typing import NamedTuple

import numpy as np

from safepg_gym.core.distributions import Parameters
from safepg_gym.core.problem import Problem
from safepg_gym.propose import draws
from safepg_gym.propose.fisher import Fisher, inverse_roots
from safepg_gym.propose.relaxation import best_overshoot
from safepg_gym.propose.slopes import Estimates, Scored

_DAMPINGS = np.geomspace(1e-4, 10, 11)
_LOG_STD_INFORMATION = 2.0
# A slope is held within this many standard errors of those that trust the value function less.
_DISSENT = 1.5


class Direction(NamedTuple):
    vector: np.ndarray
    slope: float  # less the part that comes of choosing the direction on the same data
    error: float  # the slope's standard error
    noise_share: float  # of the squared gradient along it
    trace: int
    coordinate: int | None = None
    overshoot: float = 1.0  # how far past the best point on the line it pays to go

    def over(self, norm: float) -> "Direction":
        return self._replace(vector=self.vector / norm, slope=self.slope / norm, error=self.error / norm)


def directions(problem: Problem, current: Parameters, scored: Scored, gradient: Estimates) -> list[Direction]:
    """The directions worth a line search."""
    fisher = Fisher.of(scored, scored.visits)
    if problem.update == "natural":
        return [_natural(gradient, fisher), _natural(gradient, _by_risk(scored))]
    units = _units(fisher, gradient)
    trace = gradient.best_trace(units)
    if problem.update == "gradient":
        scales = np.ones_like(units)
        scales[: current.theta.size] = np.repeat(current.units**-2.0, current.theta.shape[1])
        return [_scaled(gradient, trace, scales)]
    slopes = (gradient.means[trace] * units)[: current.theta.size].reshape(current.theta.shape)
    overshoot = best_overshoot(fisher.features, fisher.information.mean(axis=1), slopes)
    # The largest of many estimates is likely to be one that noise has helped.
    luck = 1 + math.log(len(units))
    squares = gradient.means[trace] ** 2 - luck * gradient.variances(trace)
    risky_units = _units(_by_risk(scored), gradient)
    return [
        _scaled(gradient, trace, np.arange(len(units)) == index, luck)._replace(
            coordinate=index, overshoot=overshoot if index < slopes.size else 1.0
        )
        for index in sorted({int(np.argmax(squares * each**2)) for each in (units, risky_units)})
    ]


def _by_risk(scored: Scored) -> Fisher:
    return Fisher.of(scored, scored.visits * draws.emphasis(scored.risks, scored.visits))


def _units(fisher: Fisher, gradient: Estimates) -> np.ndarray:
    """How far each weight moves in a step of length 1."""
    return inverse_roots(_with_log_std(fisher.diagonal(), gradient))


def _with_log_std(information: np.ndarray, gradient: Estimates) -> np.ndarray:
    """Theta's information, (outputs, features), laid out as a vector of weights."""
    rest = gradient.means.shape[1] - information.size
    return np.append(information, np.full(rest, _LOG_STD_INFORMATION))


def _scaled(gradient: Estimates, trace: int, scales: np.ndarray, luck: float = 1.0) -> Direction:
    """The gradient times ``scales``. Choosing them on the same data multiplies the noise by ``luck``."""
    vector = scales * gradient.means[trace]
    slopes, errors = gradient.means @ vector, np.linalg.norm(gradient.errors @ vector, axis=0)
    noise = luck * gradient.variances(trace) @ scales
    slope = min([slopes[trace], *(slopes + _DISSENT * errors)[trace + 1 :]]) - noise
    return Direction(vector, slope, errors[trace], noise / slopes[trace] if slopes[trace] else 1.0, trace)


def _natural(gradient: Estimates, fisher: Fisher) -> Direction:
    """The natural gradient, damped so as to get the most true slope from a step of a given size."""
    axes, strengths = fisher.principal_axes()
    shape = fisher.information.shape[1], axes.shape[1]
    size = math.prod(shape)

    def turned(vectors: np.ndarray, matrices: np.ndarray) -> np.ndarray:
        rows = (vectors[..., :size].reshape(-1, *shape).swapaxes(0, 1) @ matrices).swapaxes(0, 1)
        return np.concatenate([rows.reshape(*vectors.shape[:-1], size), vectors[..., size:]], axis=-1)

    gradient = Estimates(turned(gradient.means, axes), turned(gradient.errors, axes))
    strengths = _with_log_std(np.broadcast_to(strengths, shape), gradient)
    trace = gradient.best_trace((strengths + 0.01) ** -0.5)
    squares, scales = gradient.means[trace] ** 2, 1 / np.add.outer(_DAMPINGS, strengths)
    lengths = np.sqrt(scales**2 @ (strengths * squares) + 1e-300)
    merits = scales @ (squares - gradient.variances(trace)) / lengths
    best = _scaled(gradient, trace, scales[merits.argmax()])
    return best._replace(vector=turned(best.vector, axes.mT))
