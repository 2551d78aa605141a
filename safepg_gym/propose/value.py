"""The value function: linear in random features of the state and in time, fitted by off-policy LSTD(λ).

It serves only the planner and the hedge, so a poor fit costs episodes and nothing else.
"""

from functools import cache
from typing import NamedTuple

import numpy as np

from safepg_gym.core.episodes import Episodes
from safepg_gym.core.problem import Problem
from safepg_gym.kernels import kernel
from safepg_gym.propose.pool import Sample

_MAX_LINES, _MAX_SQUARES, _MAX_WAVES, _MAX_TIMED = 512, 64, 96, 16
_WAVES_PER_INPUT = 8
_FREQUENCIES = (0.5, 2.0)  # in radians per standard deviation of the inputs
_TRACE = 0.8
_RIDGE, _WAVE_RIDGE = 0.1, 1.0  # in steps' worth of evidence that a weight is zero
_FIT_ROWS = 2**16
_ROWS_AT_ONCE = 720  # fits the cache; a power of 2 would put each term in the same cache set


class ValueFunction(NamedTuple):
    centre: np.ndarray  # of the inputs
    scale: np.ndarray
    clock: np.ndarray  # (horizon,), rises from near 0 to 1 as the end comes into view
    weights: np.ndarray

    def __call__(self, steps: Episodes) -> np.ndarray:
        """The return from each step on, discounted from there."""
        return _values(steps.features, steps.times, *self, *_directions(len(self.centre)))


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
    waves = random(count) * np.geomspace(*_FREQUENCIES, count)[:, None] / (2 * np.pi)
    rows = np.vstack([low, np.zeros((min(len(low), _MAX_TIMED) + 2, inputs)), waves])
    offsets = np.zeros(len(rows))
    offsets[0], offsets[-count:] = 1.0, rng.random(count)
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
    # Late steps matter less, but early ones bootstrap from them: hence the root of the discount.
    weights = sample.state_weights * np.maximum(gamma ** (times / 2), 1e-6)[steps.times]
    directions, n_lines, n_low = _directions(len(centre))
    ridge = np.full(len(directions), _WAVE_RIDGE)
    ridge[: n_low + min(n_low, _MAX_TIMED) + 2], ridge[0] = _RIDGE, 1e-6
    matrix, target = np.diag(ridge + 1e-6 * weights.sum()), np.zeros(len(ridge))
    for _, rows in steps.split(len(weights) // _ROWS_AT_ONCE + 1):
        basis = _basis(
            steps.features[rows], steps.times[rows], centre, scale, clock, directions, n_lines, n_low
        )
        traces = _traces(basis, steps.times[rows], weights[rows], sample.action_weights[rows], gamma, _TRACE)
        matrix += traces @ basis.T
        target += traces @ steps.rewards[rows].astype(np.float32)
    return ValueFunction(centre, scale, clock, np.linalg.solve(matrix, target).astype(np.float32))


@kernel()
def _values(
    features: np.ndarray,
    times: np.ndarray,
    centre: np.ndarray,
    scale: np.ndarray,
    clock: np.ndarray,
    weights: np.ndarray,
    directions: np.ndarray,
    n_lines: int,
    n_low: int,
) -> np.ndarray:
    values = np.zeros(len(times))
    for first in range(0, len(times), _ROWS_AT_ONCE):
        end = first + _ROWS_AT_ONCE
        terms = _basis(
            features[first:end], times[first:end], centre, scale, clock, directions, n_lines, n_low
        )
        part = values[first:end]
        for term in range(len(terms)):
            for row in range(len(part)):
                part[row] += weights[term] * terms[term, row]
    return values


@kernel()
def _basis(
    features: np.ndarray,
    times: np.ndarray,
    centre: np.ndarray,
    scale: np.ndarray,
    clock: np.ndarray,
    directions: np.ndarray,
    n_lines: int,
    n_low: int,
) -> np.ndarray:
    """(terms, steps), in float32 for speed: 1 and lines, squares, terms in time, waves."""
    steps, timed = len(times), n_low + min(n_low, _MAX_TIMED)
    inputs, ticks = np.empty((1 + len(centre), steps), np.float32), np.empty(steps, np.float32)
    for row in range(steps):
        inputs[0, row], ticks[row] = 1.0, clock[times[row]]
        for i in range(len(centre)):
            inputs[1 + i, row] = min(max((features[row, i] - centre[i]) * scale[i], -8.0), 8.0)
    terms = np.dot(directions, inputs)
    for term in range(n_lines, n_low):
        for row in range(steps):
            terms[term, row] *= terms[term, row]
    for term in range(timed - n_low):
        for row in range(steps):
            terms[n_low + term, row] = terms[term, row] * ticks[row]
    for row in range(steps):
        terms[timed, row], terms[timed + 1, row] = ticks[row] ** 2, ticks[row] ** 8
    for term in range(timed + 2, len(terms)):
        for row in range(steps):
            # Two parabolas make a wave that is close to a sine, and that vectorises.
            phase = terms[term, row] - np.rint(terms[term, row])
            terms[term, row] = phase * (np.float32(8) - np.float32(16) * abs(phase))
    return terms


@kernel(fastmath=True)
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
