"""The value function: linear in fixed features of the state and the time, fitted by off-policy LSTD(λ).

It serves only the planner and the hedge, so a poor fit costs episodes and nothing else.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from safepg_gym.core.episodes import Episodes
from safepg_gym.core.problem import Problem
from safepg_gym.kernels import kernel
from safepg_gym.propose.pool import Sample
from safepg_gym.propose.tuning import Tuning

_BLOCK = 720  # steps at a time: they fit the cache, where a power of 2 would share one cache set


class Basis(NamedTuple):
    """The terms, in order: 1 and linear ones, quadratic ones, those in time, periodic ones."""

    projections: np.ndarray  # (terms, 1 + inputs), acting on 1 and the standardised inputs
    first_quadratic: int
    first_timed: int
    first_periodic: int


class ValueFunction(NamedTuple):
    centre: np.ndarray  # (inputs,), their mean
    scale: np.ndarray  # (inputs,), 1 over their standard deviation
    clock: np.ndarray  # (horizon,), the feature for time: it rises from near 0 to 1 at the last step
    weights: np.ndarray  # (terms,)

    def __call__(self, episodes: Episodes) -> np.ndarray:
        """The return from each step on, discounted from there."""
        return _values(self, _basis(len(self.centre)), episodes.features, episodes.times)


class NeuralValue(NamedTuple):
    """A tanh network on the inputs and the clock. ``critic.py`` fits it."""

    clock: np.ndarray
    layers: tuple[np.ndarray, ...]  # (units, inputs + 1) each, the offsets last
    bounds: tuple[float, float]  # of the returns that it was fitted on

    def __call__(self, episodes: Episodes) -> np.ndarray:
        inputs = episodes.features[:, : self.layers[0].shape[1] - 2]
        # Inputs may lie far from zero, so the first layer is taken in float64.
        inputs = np.column_stack([inputs, self.clock[episodes.times]]).astype(float)
        return np.clip(tanh_network(self.layers, inputs), *self.bounds)


def tanh_network(layers: Sequence[np.ndarray], inputs: np.ndarray) -> np.ndarray:
    """(steps,), from ``inputs``, (steps, inputs). Past the first layer it is in float32."""
    first, *others = layers[0], *(each.astype(np.float32) for each in layers[1:])
    outputs = np.empty(len(inputs))
    for start in range(0, len(inputs), _BLOCK):
        values = first[:, :-1] @ inputs[start : start + _BLOCK].T + first[:, -1:]
        for weights in others:
            values = weights[:, :-1] @ np.tanh(values, dtype=np.float32) + weights[:, -1:]
        outputs[start : start + _BLOCK] = values[0]
    return outputs


def restored(state: dict[str, Any]) -> ValueFunction | NeuralValue:
    return (NeuralValue if "layers" in state else ValueFunction)(**state)


def clock(problem: Problem) -> np.ndarray:
    rate = min(problem.gamma, 1 - 1 / problem.horizon)
    return np.maximum(rate ** np.arange(problem.horizon)[::-1], 1e-4).astype(np.float32)


@cache
def _basis(inputs: int) -> Basis:
    """Saved weights depend on all of this, so its numbers belong to the file format and not to ``Tuning``."""
    rng = np.random.RandomState(inputs)  # its stream never changes between NumPy releases
    max_linear, max_quadratic, max_timed, n_periodic = 512, 64, 16, min(8 * inputs**2, 96)

    def random(count: int) -> np.ndarray:
        return rng.standard_normal((count, inputs)) / np.sqrt(inputs)

    linear = np.eye(inputs) if inputs <= max_linear else random(max_linear)
    # The squares of axes and of pairs span every quadratic form; in many dimensions, only some are kept.
    axes = linear[:max_quadratic]
    first, second = np.triu_indices(len(axes), 1)
    pairs = rng.permutation(len(first))[: max_quadratic - len(axes)]
    polynomial = np.vstack([np.zeros(inputs), linear, axes, (axes[first[pairs]] + axes[second[pairs]]) / 2])
    frequencies = np.geomspace(0.5, 2.0, n_periodic)  # in radians per standard deviation of the inputs
    periodic = random(n_periodic) * frequencies[:, None] / (2 * np.pi)
    rows = np.vstack([polynomial, np.zeros((min(len(polynomial), max_timed) + 2, inputs)), periodic])
    offsets = np.zeros(len(rows))
    offsets[0], offsets[-n_periodic:] = 1.0, rng.random(n_periodic)
    projections = np.column_stack([offsets, rows]).astype(np.float32)
    return Basis(projections, 1 + len(linear), len(polynomial), len(rows) - n_periodic)


def fit(problem: Problem, sample: Sample, tuning: Tuning) -> ValueFunction:
    """Solve (Σ zₜ(φₜ − γφₜ₊₁)ᵀ + ridge)·weights = Σ zₜrₜ, for the terms φ and their eligibility traces z."""
    sample, gamma, times = sample.recent(tuning), problem.gamma, np.arange(problem.horizon)
    episodes, basis = sample.episodes, _basis(problem.n_inputs)
    inputs = episodes.features[episodes.thinned(tuning.scaling_steps), : problem.n_inputs].astype(float)
    centre, spread = inputs.mean(axis=0), inputs.std(axis=0)
    scale = np.divide(1, spread, out=np.zeros_like(spread), where=spread > 1e-6 * np.abs(centre) + 1e-30)
    function = ValueFunction(centre, scale, clock(problem), np.zeros(len(basis.projections), np.float32))
    # Late steps matter less, but early ones bootstrap from them: hence the root of the discount.
    weights = sample.state_weights * np.maximum(gamma ** (times / 2), 1e-6)[episodes.times]
    ridge = np.full(len(basis.projections), tuning.periodic_ridge)
    ridge[: basis.first_periodic], ridge[0] = tuning.ridge, 1e-6
    matrix, target = np.diag(ridge + 1e-6 * weights.sum()), np.zeros(len(ridge))
    for _, rows in episodes.split(len(weights) // _BLOCK + 1):
        terms, ratios = (
            _terms(function, basis, episodes.features[rows], episodes.times[rows]),
            sample.action_weights[rows],
        )
        traces = _traces(terms, episodes.times[rows], weights[rows], ratios, gamma, tuning.lstd_lambda)
        matrix += traces @ terms.T
        target += traces @ episodes.rewards[rows].astype(np.float32)
    return function._replace(weights=np.linalg.solve(matrix, target).astype(np.float32))


@kernel()
def _values(function: ValueFunction, basis: Basis, features: np.ndarray, times: np.ndarray) -> np.ndarray:
    values, weights = np.zeros(len(times)), function.weights
    for first in range(0, len(times), _BLOCK):
        end = first + _BLOCK
        terms, part = _terms(function, basis, features[first:end], times[first:end]), values[first:end]
        for term in range(len(terms)):
            for row in range(len(part)):
                part[row] += weights[term] * terms[term, row]
    return values


@kernel()
def _terms(function: ValueFunction, basis: Basis, features: np.ndarray, times: np.ndarray) -> np.ndarray:
    """(terms, steps), in float32 for speed."""
    steps, centre, scale, clock = len(times), function.centre, function.scale, function.clock
    projections, first_quadratic, first_timed, first_periodic = basis
    inputs, ticks = np.empty((1 + len(centre), steps), np.float32), np.empty(steps, np.float32)
    for row in range(steps):
        inputs[0, row], ticks[row] = 1.0, clock[times[row]]
        for i in range(len(centre)):
            inputs[1 + i, row] = min(max((features[row, i] - centre[i]) * scale[i], -8.0), 8.0)
    terms = np.dot(projections, inputs)
    for term in range(first_quadratic, first_timed):
        for row in range(steps):
            terms[term, row] *= terms[term, row]
    for term in range(first_periodic - 2 - first_timed):
        for row in range(steps):
            terms[first_timed + term, row] = terms[term, row] * ticks[row]
    for row in range(steps):
        terms[first_periodic - 2, row], terms[first_periodic - 1, row] = ticks[row] ** 2, ticks[row] ** 8
    for term in range(first_periodic, len(terms)):
        for row in range(steps):
            # Two parabolas come close to a sine, and they vectorise.
            phase = terms[term, row] - np.rint(terms[term, row])
            terms[term, row] = phase * (np.float32(8) - np.float32(16) * abs(phase))
    return terms


@kernel(fastmath=True)
def _traces(
    terms: np.ndarray, times: np.ndarray, weights: np.ndarray, ratios: np.ndarray, gamma: float, decay: float
) -> np.ndarray:
    """The eligibility traces zₜ = ρₜ(γλzₜ₋₁ + weightₜφₜ), for λ = ``decay``. ``terms`` becomes φₜ − γφₜ₊₁."""
    steps = len(times)
    carried, entering, ahead = np.zeros((3, steps), np.float32)
    for row in range(steps):
        entering[row] = weights[row] * ratios[row]
        if times[row]:
            carried[row], ahead[row - 1] = gamma * decay * ratios[row], gamma
    traces = np.empty_like(terms)
    for first in range(0, len(terms), 4):  # four at once, since each sum must wait for its last step
        last = len(terms) - 1
        i, j, k, m = first, min(first + 1, last), min(first + 2, last), min(first + 3, last)
        a = b = c = d = np.float32(0)
        for row in range(steps):
            kept, share = carried[row], entering[row]
            a, b = kept * a + share * terms[i, row], kept * b + share * terms[j, row]
            c, d = kept * c + share * terms[k, row], kept * d + share * terms[m, row]
            traces[i, row], traces[j, row], traces[k, row], traces[m, row] = a, b, c, d
    for term in range(len(terms)):
        for row in range(steps - 1):
            terms[term, row] -= ahead[row] * terms[term, row + 1]
    return traces
