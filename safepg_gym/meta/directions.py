"""Which way to step: along one coordinate, the natural gradient, or the plain one."""

import math
from typing import NamedTuple

import numpy as np
from numba import njit

from safepg_gym.meta.protocol import Parameters, Problem
from safepg_gym.meta.ratios import row_dots
from safepg_gym.meta.slopes import Gradients, Scored, best_trace

_DAMPINGS = np.geomspace(1e-4, 10, 11)
_FISHER_ROWS = 2**13
# Where a softmax has made up its mind its Fisher information vanishes, yet a large step would still flip it.
_LEAST_INFORMATION = 0.02
_COORDINATES_TRIED = 2
_OVERSHOOTS = (1.0, 1.15, 1.3, 1.45, 1.6, 1.7)
_RIDGE = 0.005


class Direction(NamedTuple):
    vector: np.ndarray
    slope: float  # less the part that comes of choosing the direction on the same data
    error: float  # the slope's standard error
    noise_share: float  # of the squared gradient along it
    trace: int
    coordinate: int | None = None
    overshoot: float = 1.0  # how far past the best point on the line it pays to go


def directions(problem: Problem, current: Parameters, scored: Scored, gradients: Gradients) -> list[Direction]:
    """The directions worth a line search."""
    rows = slice(None, None, max(len(scored.visits) // _FISHER_ROWS, 1) | 1)
    features, visits = scored.sample.steps.features[rows].astype(float), scored.visits[rows]
    information = np.ones((len(visits), scored.scores.shape[1]))
    if scored.logits is not None:
        chances = np.exp(scored.logits[rows])
        information = chances * (1 - chances) + _LEAST_INFORMATION / chances.shape[1]
    information *= (visits / visits.sum())[:, None]
    mean, errors = gradients.mean_and_errors()
    if problem.update == "natural":
        return [_natural(features, information.mean(axis=1), information.shape[1], mean, errors)]
    fisher = np.full(mean.shape[1], 2.0)
    fisher[: current.theta.size] = (information.T @ features**2).ravel()
    units = np.divide(1, np.sqrt(fisher), out=np.zeros_like(fisher), where=fisher > 0)
    trace = best_trace(mean * units, errors * units)
    if problem.update == "coordinate":
        found = _coordinates(mean[trace], errors[:, trace], units, trace)
        slopes = (mean[trace] * units)[: current.theta.size].reshape(current.theta.shape)
        overshoot = _over_relaxation(features, information.mean(axis=1), slopes)
        return [each._replace(overshoot=overshoot) if each.coordinate < slopes.size else each for each in found]
    scales = np.ones_like(fisher)
    if current.std is not None:
        scales[: current.theta.size] = np.repeat(current.std**-2.0, current.theta.shape[1])
    return [_scaled(mean[trace], errors[:, trace], scales, trace)]


def _scaled(gradient: np.ndarray, errors: np.ndarray, scales: np.ndarray, trace: int) -> Direction:
    vector = scales * gradient
    apparent, noise = vector @ gradient, np.sum(errors**2, axis=0) @ scales
    error = float(np.linalg.norm(errors @ vector))
    return Direction(vector, apparent - noise, error, noise / apparent if apparent else 1.0, trace)


def _coordinates(gradient: np.ndarray, errors: np.ndarray, units: np.ndarray, trace: int) -> list[Direction]:
    # The largest of many estimates is likely to be one that noise has helped.
    noise = np.sum(errors**2, axis=0) * (1 + math.log(len(gradient)))
    promise = (gradient**2 - noise) * units**2
    found = []
    for index in np.argsort(-promise)[:_COORDINATES_TRIED].tolist():
        if not found or promise[index] > promise.max() / 2:
            scales = np.zeros_like(gradient)
            scales[index] = 1 + math.log(len(gradient))
            only = _scaled(gradient, errors, scales, trace)
            share = min(noise[index] / (gradient[index] ** 2 + 1e-300), 1.0)
            slope = only.vector @ gradient * (1 - share)
            found.append(only._replace(slope=slope, noise_share=share, coordinate=index))
    return found


def _over_relaxation(features: np.ndarray, weights: np.ndarray, slopes: np.ndarray) -> float:
    """Coordinate steps zigzag where features are correlated, and stepping past each top cuts that short.

    Tries each factor on a quadratic return whose curvature has the features' correlations.
    """
    rooted = features * np.sqrt(weights)[:, None]
    rooted /= np.linalg.norm(rooted, axis=0) + 1e-300
    curvature = (rooted.T @ rooted + _RIDGE * np.eye(rooted.shape[1])) / (1 + _RIDGE)
    available = float(np.sum(slopes.T * np.linalg.solve(curvature, slopes.T)))
    return min(_OVERSHOOTS, key=lambda factor: _ascent_cost(curvature, slopes.copy(), available, factor))


@njit(cache=True, nogil=True)
def _ascent_cost(curvature: np.ndarray, slopes: np.ndarray, available: float, factor: float) -> float:
    """A test's cost is inverse to its gain. This averages the log cost of getting each share of the way."""
    shares, cost, gained, total = [0.9, 0.8, 0.7, 0.5], 0.0, 0.0, 0.0
    for _ in range(200):
        output, feature = divmod(np.abs(slopes).argmax(), slopes.shape[1])
        slope = slopes[output, feature]
        gain = factor * (2 - factor) * slope**2
        if not (shares and gain > 0):
            break
        for i in range(len(curvature)):
            slopes[output, i] -= factor * slope * curvature[feature, i]
        cost, gained = cost + 1 / gain, gained + gain
        while shares and gained >= shares[-1] * available:
            shares.pop()
            total += math.log(cost)
    return total + 1e3 * len(shares)


def _natural(
    features: np.ndarray, weights: np.ndarray, outputs: int, mean: np.ndarray, errors: np.ndarray
) -> Direction:
    """The natural gradient, damped so as to get the most true slope from a step of a given size."""
    axes, strengths = _principal_axes(features, weights)
    size = outputs * len(axes)

    def turned(vectors: np.ndarray, matrix: np.ndarray) -> np.ndarray:
        result = vectors.copy()
        result[..., :size] = (vectors[..., :size].reshape(-1, len(axes)) @ matrix).reshape(*vectors.shape[:-1], -1)
        return result

    mean, errors = turned(mean, axes), turned(errors, axes)
    fisher = np.full(mean.shape[1], 2.0)
    fisher[:size] = np.tile(strengths, outputs)
    units = (fisher + 0.01) ** -0.5
    trace = best_trace(mean * units, errors * units)
    squares, noise = mean[trace] ** 2, np.sum(errors[:, trace] ** 2, axis=0)
    scales = 1 / np.add.outer(_DAMPINGS, fisher)
    merits = scales @ (squares - noise) / np.sqrt(scales**2 @ (fisher * squares) + 1e-300)
    best = _scaled(mean[trace], errors[:, trace], scales[merits.argmax()], trace)
    return best._replace(vector=turned(best.vector, axes.T))


def _principal_axes(features: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Combinations (columns) of the standardised features that are uncorrelated, and their mean squares."""
    change = np.eye(features.shape[1])
    if np.all(features[:, -1] == 1):  # an intercept can absorb the others' means
        change[-1, :-1] = -(weights @ features[:, :-1]) / weights.sum()
        features = features + np.append(change[-1, :-1], 0)
    rooted = features * np.sqrt(weights)[:, None]
    gram = rooted.T @ rooted
    squares = np.diag(gram) / weights.sum()
    is_varied = squares > 1e-12 * row_dots(change.T, change.T) - 0.99999999e-12
    units = np.divide(1, np.sqrt(squares), out=np.zeros_like(squares), where=is_varied)
    strengths, axes = np.linalg.eigh(gram * units * units[:, None])
    return change * units @ axes, np.maximum(strengths, 0)
