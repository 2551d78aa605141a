"""Which way to step: along one coordinate, the natural gradient, or the plain one."""

import math
from typing import NamedTuple

import numpy as np

from safepg_gym.meta.planning.relaxation import best_overshoot
from safepg_gym.meta.planning.slopes import Estimates, Scored
from safepg_gym.meta.protocol import Parameters, Problem

_DAMPINGS = np.geomspace(1e-4, 10, 11)
_FISHER_ROWS = 2**13
# Where a softmax has made up its mind its Fisher information vanishes, yet a large step would still flip it.
_LEAST_INFORMATION = 0.02
_LOG_STD_INFORMATION = 2.0
_COORDINATES_TRIED = 2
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
    rows = scored.sample.steps.thinned(_FISHER_ROWS)
    features, visits = scored.sample.steps.features[rows].astype(float), scored.visits[rows]
    information = np.ones((len(visits), len(current.theta)))
    if scored.logits is not None:
        chances = np.exp(scored.logits[rows])
        information = chances * (1 - chances) + _LEAST_INFORMATION / chances.shape[1]
    information *= (visits / visits.sum())[:, None]
    if problem.update == "natural":
        return [_natural(gradient, *_principal_axes(features, information.mean(axis=1)), len(current.theta))]
    fisher = np.full(gradient.means.shape[1], _LOG_STD_INFORMATION)
    fisher[: current.theta.size] = (information.T @ features**2).ravel()
    units = _inverse_roots(fisher, fisher > 0)
    trace = gradient.best_trace(units)
    if problem.update == "gradient":
        scales = np.ones_like(fisher)
        if current.std is not None:
            scales[: current.theta.size] = np.repeat(current.std**-2.0, current.theta.shape[1])
        return [_scaled(gradient, trace, scales)]
    slopes = (gradient.means[trace] * units)[: current.theta.size].reshape(current.theta.shape)
    overshoot = best_overshoot(features, information.mean(axis=1), slopes)
    return [
        each._replace(coordinate=index, overshoot=overshoot if index < slopes.size else 1.0)
        for index, each in _coordinates(gradient, trace, units).items()
    ]


def _scaled(gradient: Estimates, trace: int, scales: np.ndarray, luck: float = 1.0) -> Direction:
    """The gradient times ``scales``. Choosing them on the same data multiplies the noise by ``luck``."""
    vector = scales * gradient.means[trace]
    slopes, errors = gradient.means @ vector, np.linalg.norm(gradient.errors @ vector, axis=0)
    noise = luck * gradient.variances(trace) @ scales
    slope = min([slopes[trace], *(slopes + _DISSENT * errors)[trace + 1 :]]) - noise
    return Direction(vector, slope, errors[trace], noise / slopes[trace] if slopes[trace] else 1.0, trace)


def _coordinates(gradient: Estimates, trace: int, units: np.ndarray) -> dict[int, Direction]:
    # The largest of many estimates is likely to be one that noise has helped.
    luck = 1 + math.log(len(units))
    promise = (gradient.means[trace] ** 2 - luck * gradient.variances(trace)) * units**2
    return {
        index: _scaled(gradient, trace, np.arange(len(units)) == index, luck)
        for index in np.argsort(-promise)[:_COORDINATES_TRIED].tolist()
        if promise[index] > promise.max() / 2
    }


def _natural(gradient: Estimates, axes: np.ndarray, strengths: np.ndarray, outputs: int) -> Direction:
    """The natural gradient, damped so as to get the most true slope from a step of a given size."""
    size = outputs * len(axes)

    def turned(vectors: np.ndarray, matrix: np.ndarray) -> np.ndarray:
        rows = vectors[..., :size].reshape(-1, len(axes)) @ matrix
        return np.concatenate([rows.reshape(*vectors.shape[:-1], size), vectors[..., size:]], axis=-1)

    gradient = Estimates(turned(gradient.means, axes), turned(gradient.errors, axes))
    fisher = np.full(gradient.means.shape[1], _LOG_STD_INFORMATION)
    fisher[:size] = np.tile(strengths, outputs)
    trace = gradient.best_trace((fisher + 0.01) ** -0.5)
    squares, scales = gradient.means[trace] ** 2, 1 / np.add.outer(_DAMPINGS, fisher)
    merits = scales @ (squares - gradient.variances(trace)) / np.sqrt(scales**2 @ (fisher * squares) + 1e-300)
    best = _scaled(gradient, trace, scales[merits.argmax()])
    return best._replace(vector=turned(best.vector, axes.T))


def _principal_axes(features: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Uncorrelated combinations (columns) of the standardised features, and their weighted squares."""
    centre = np.zeros(features.shape[1])
    if np.all(features[:, -1] == 1):  # an intercept can absorb the others' means
        centre[:-1] = weights @ features[:, :-1] / weights.sum()
    rooted = (features - centre) * np.sqrt(weights)[:, None]
    gram = rooted.T @ rooted
    squares = np.diag(gram) / weights.sum()
    units = _inverse_roots(squares, squares > 1e-12 * centre**2)
    strengths, axes = np.linalg.eigh(gram * units * units[:, None])
    axes *= units[:, None]
    axes[-1] -= centre @ axes
    return axes, np.maximum(strengths, 0)


def _inverse_roots(squares: np.ndarray, is_usable: np.ndarray) -> np.ndarray:
    return np.divide(1, np.sqrt(squares), out=np.zeros_like(squares), where=is_usable)
