"""Fit a small network as the value function, by Adam on λ-returns. It serves policies with trained layers.

It is in NumPy, since PyTorch's cost for each operation would triple the time of so small a fit.
"""

import itertools
import math

import numpy as np

from safepg_gym.core.episodes import sums_onward
from safepg_gym.core.network import moments, substituted
from safepg_gym.core.problem import Problem
from safepg_gym.kernels import kernel
from safepg_gym.propose.gradient import gae
from safepg_gym.propose.pool import Sample
from safepg_gym.propose.tuning import Tuning
from safepg_gym.propose.value import NeuralValue, clock, tanh_network


def fit(problem: Problem, sample: Sample, last: NeuralValue | None, tuning: Tuning) -> NeuralValue:
    """Go on from the ``last`` fit, which was for a policy much like this one."""
    sample, rng = sample.recent(tuning), np.random.default_rng(len(sample.state_weights))
    episodes, gamma, ticks = sample.episodes, problem.gamma, clock(problem)
    inputs = np.column_stack([episodes.features[:, : problem.n_inputs], ticks[episodes.times]])
    centre, scale = moments(inputs[episodes.thinned(tuning.scaling_steps)])
    returns = sums_onward(episodes.rewards, episodes.times, gamma)
    mean, spread = returns.mean(), returns.std() or 1.0
    if last is None:
        sizes = itertools.pairwise([len(centre), *tuning.critic_widths, 1])
        layers = [rng.normal(0, 1 / np.sqrt(fan_in), (width, fan_in + 1)) for fan_in, width in sizes]
        layers[-1][:] = 0
    else:
        layers = [substituted(last.layers[0], centre, scale), *last.layers[1:-1], last.layers[-1] / spread]
        layers[-1][0, -1] -= mean / spread

    adam, states = Adam(layers, tuning.critic_rate), ((inputs - centre) / scale).astype(np.float32)
    # Late steps matter less, but early ones bootstrap from them: hence the root of the discount.
    discounts = np.maximum(gamma ** (np.arange(problem.horizon) / 2), 1e-6)[episodes.times]
    chances, ratios = sample.state_weights * sample.action_weights * discounts, sample.action_weights
    for refit in range(tuning.critic_refits):
        values = mean + spread * tanh_network(adam.layers, states)
        lambdas = (tuning.critic_lambda if last or refit else 1.0,)
        values += gae(episodes.rewards, values, np.minimum(ratios, 1.0), episodes.times, gamma, lambdas)[0]
        targets = ((values - mean) / spread).astype(np.float32)
        drawn = np.repeat(
            np.arange(len(chances)), rng.multinomial(tuning.critic_draws, chances / chances.sum())
        )
        for rows in rng.permutation(drawn).reshape(-1, tuning.critic_batch):
            adam.step(states[rows], targets[rows])
    layers = [each.astype(float) for each in adam.layers]
    layers[0], layers[-1] = substituted(layers[0], -centre / scale, 1 / scale), spread * layers[-1]
    layers[-1][0, -1] += mean
    return NeuralValue(ticks, tuple(layers), (float(returns.min()), float(returns.max())))


class Adam:
    """Lowers the mean squared error of a ``tanh_network``."""

    def __init__(self, layers: list[np.ndarray], rate: float) -> None:
        self._state = np.zeros((4, sum(each.size for each in layers)), np.float32)
        self._state[0] = np.concatenate([each.ravel() for each in layers])
        cuts = np.cumsum([each.size for each in layers])[:-1]
        self.layers, self.gradients = (
            [part.reshape(each.shape) for part, each in zip(np.split(row, cuts), layers, strict=True)]
            for row in self._state[:2]
        )
        self._rate, self._steps = rate, 0

    def step(self, inputs: np.ndarray, targets: np.ndarray) -> None:
        sources = [inputs.T]
        for weights in self.layers:
            values = weights[:, :-1] @ sources[-1]
            values += weights[:, -1:]
            sources.append(values if weights is self.layers[-1] else np.tanh(values, out=values))
        errors = (sources.pop() - targets) * (2 / len(targets))
        for weights, gradient in zip(self.layers[::-1], self.gradients[::-1], strict=True):
            source = sources.pop()
            gradient[:, :-1], gradient[:, -1] = errors @ source.T, errors.sum(axis=1)
            if sources:
                errors = weights[:, :-1].T.dot(errors)
                _through_tanh(errors, source)
        self._steps += 1
        _descend(*self._state, self._rate * math.sqrt(1 - 0.999**self._steps) / (1 - 0.9**self._steps))


@kernel()
def _through_tanh(errors: np.ndarray, values: np.ndarray) -> None:
    for i in range(len(errors)):
        for n in range(errors.shape[1]):
            errors[i, n] *= np.float32(1) - values[i, n] * values[i, n]


@kernel(error_model="numpy")
def _descend(
    weights: np.ndarray, gradient: np.ndarray, mean: np.ndarray, square: np.ndarray, rate: float
) -> None:
    for i in range(len(weights)):
        mean[i] += np.float32(0.1) * (gradient[i] - mean[i])
        square[i] += np.float32(0.001) * (gradient[i] * gradient[i] - square[i])
        weights[i] -= np.float32(rate) * mean[i] / (np.sqrt(square[i]) + np.float32(1e-9))
