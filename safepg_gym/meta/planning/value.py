"""The value function: linear in random features of the state and in time, fitted by off-policy LSTD(λ).

It serves only the planner and the hedge, so a poor fit costs episodes and nothing else.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
from numba import njit

from safepg_gym.meta.planning.pool import Sample
from safepg_gym.meta.protocol import Problem
from safepg_gym.meta.steps import Steps

_MAX_LINES, _MAX_SQUARES, _MAX_WAVES, _MAX_TIMED = 512, 64, 96, 16
_WAVES_PER_INPUT = 8
_FREQUENCIES = (0.5, 2.0)  # per standard deviation of the inputs
_TRACE = 0.8
_RIDGE, _WAVE_RIDGE = 0.1, 1.0  # in steps' worth of evidence that a weight is zero
_FIT_ROWS = 2**16
_ROWS_AT_ONCE = 720  # fits the cache; a power of 2 would put each term in the same cache set


class ValueFunction(NamedTuple):
    centre: np.ndarray  # of the inputs
    scale: np.ndarray
    clock: np.ndarray  # (horizon,), rises from near 0 to 1 as the end comes into view
    weights: np.ndarray

    def __call__(self, steps: Steps) -> np.ndarray:
        """The return from each step on, discounted from there."""
        values = np.empty(len(steps.times))
        for first in range(0, len(values), _ROWS_AT_ONCE):
            rows = slice(first, first + _ROWS_AT_ONCE)
            values[rows] = self.weights @ self.basis(steps.features[rows], steps.times[rows])
        return values

    def basis(self, features: np.ndarray, times: np.ndarray) -> np.ndarray:
        """(terms, steps), in float32 for speed: 1, lines, squares, terms in time, waves."""
        inputs = _standardized(features, self.centre, self.scale)
        directions, n_lines, n_low = _directions(len(self.centre))
        terms = directions @ inputs
        n_timed = min(n_low, _MAX_TIMED)
        clock, timed, waves = terms[n_low + n_timed], terms[n_low:], terms[n_low + n_timed + 2 :]
        np.square(terms[n_lines:n_low], out=terms[n_lines:n_low])
        np.cos(waves, out=waves)
        self.clock.take(times, out=clock)
        np.multiply(terms[:n_timed], clock, out=timed[:n_timed])
        np.square(clock, out=clock)
        np.square(np.square(clock), out=timed[n_timed + 1])
        return terms


@cache
def _directions(inputs: int) -> tuple[np.ndarray, int, int]:
    """A row for each term of the basis, acting on (1, inputs); where lines end; and where squares end.

    Saved weights rely on these.
    """
    rng = np.random.RandomState(inputs)  # its stream never changes between NumPy releases

    def random(count: int) -> np.ndarray:
        return rng.standard_normal((count, inputs)) / np.sqrt(inputs)

    lines = np.eye(inputs) if inputs <= _MAX_LINES else random(_MAX_LINES)
    # The squares of these span every quadratic form; in many dimensions, the diagonal and some more.
    axes = lines[:_MAX_SQUARES]
    first, second = np.triu_indices(len(axes), 1)
    pairs = rng.permutation(len(first))[: _MAX_SQUARES - len(axes)]
    low = np.vstack([np.zeros(inputs), lines, axes, (axes[first[pairs]] + axes[second[pairs]]) / 2])
    count = min(_WAVES_PER_INPUT * inputs**2, _MAX_WAVES)
    waves = random(count) * np.geomspace(*_FREQUENCIES, count)[:, None]
    rows = np.vstack([low, np.zeros((min(len(low), _MAX_TIMED) + 2, inputs)), waves])
    offsets = np.zeros(len(rows))
    offsets[0], offsets[-count:] = 1.0, rng.uniform(0, 2 * np.pi, count)
    return np.column_stack([offsets, rows]).astype(np.float32), 1 + len(lines), len(low)


def fit(problem: Problem, sample: Sample) -> ValueFunction:
    """The value function of the policy for which ``sample`` is restated."""
    sample = sample.recent(_FIT_ROWS)
    steps, gamma = sample.steps, problem.gamma
    inputs = steps.features[steps.thinned(4_096), : problem.n_inputs].astype(float)
    centre, spread = inputs.mean(axis=0), inputs.std(axis=0)
    scale = np.divide(1, spread, out=np.zeros_like(spread), where=spread > 1e-6 * np.abs(centre) + 1e-30)
    times = np.arange(problem.horizon)
    clock = np.maximum(min(gamma, 1 - 1 / problem.horizon) ** times[::-1], 1e-4).astype(np.float32)
    value = ValueFunction(centre, scale, clock, np.empty(0))
    # Late steps matter less, but early ones bootstrap from them: hence the root of the discount.
    weights = sample.state_weights * np.maximum(gamma ** (times / 2), 1e-6)[steps.times]
    directions, _, n_low = _directions(len(centre))
    ridge = np.full(len(directions), _WAVE_RIDGE)
    ridge[: n_low + min(n_low, _MAX_TIMED) + 2], ridge[0] = _RIDGE, 1e-6
    matrix, target = np.diag(ridge + 1e-6 * weights.sum()), np.zeros(len(ridge))
    for _, rows in steps.split(len(weights) // _ROWS_AT_ONCE + 1):
        basis = value.basis(steps.features[rows], steps.times[rows])
        traces = _traces(basis, steps.times[rows], weights[rows], sample.action_weights[rows], gamma, _TRACE)
        matrix += traces @ basis.T
        target += traces @ steps.rewards[rows].astype(np.float32)
    return value._replace(weights=np.linalg.solve(matrix, target).astype(np.float32))


@njit(cache=True, nogil=True)
def _standardized(features: np.ndarray, centre: np.ndarray, scale: np.ndarray) -> np.ndarray:
    inputs = np.empty((1 + len(centre), len(features)), np.float32)
    for row in range(len(features)):
        inputs[0, row] = 1.0
        for i in range(len(centre)):
            inputs[1 + i, row] = min(max((features[row, i] - centre[i]) * scale[i], -8.0), 8.0)
    return inputs


@njit(cache=True, nogil=True, fastmath=True)
def _traces(
    basis: np.ndarray, times: np.ndarray, weights: np.ndarray, ratios: np.ndarray, gamma: float, trace: float
) -> np.ndarray:
    """The eligibility traces. ``basis`` becomes its own temporal differences."""
    steps = len(times)
    carried, entering, ahead = np.zeros((3, steps), np.float32)
    for row in range(steps):
        entering[row] = weights[row] * ratios[row]
        if times[row]:
            carried[row], ahead[row - 1] = gamma * trace * ratios[row], gamma
    traces = np.empty_like(basis)
    for term in range(len(basis)):
        total = np.float32(0)
        for row in range(steps):
            total = carried[row] * total + entering[row] * basis[term, row]
            traces[term, row] = total
        for row in range(steps - 1):
            basis[term, row] -= ahead[row] * basis[term, row + 1]
    return traces
