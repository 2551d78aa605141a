"""Fit a small network as the value function, by Adam on λ-returns. It serves policies with trained layers."""

import itertools

import numpy as np
import torch

from safepg_gym.core.problem import Problem
from safepg_gym.propose.gradient import gae
from safepg_gym.propose.network import moments, substituted
from safepg_gym.propose.pool import Sample
from safepg_gym.propose.tuning import Tuning
from safepg_gym.propose.value import NeuralValue, clock


def fit(problem: Problem, sample: Sample, last: NeuralValue | None, tuning: Tuning) -> NeuralValue:
    """Go on from the ``last`` fit, which was for a policy much like this one."""
    assert problem.network
    sample, rng = sample.recent(tuning), np.random.default_rng(len(sample.state_weights))
    episodes, gamma, ticks = sample.episodes, problem.gamma, clock(problem)
    inputs = np.column_stack([episodes.features[:, : problem.n_inputs], ticks[episodes.times]])
    centre, scale = moments(inputs[episodes.thinned(tuning.scaling_steps)])
    returns = gae(
        episodes.rewards, 0 * episodes.rewards, sample.action_weights**0, episodes.times, gamma, (1.0,)
    )[0]
    mean, spread = returns.mean(), returns.std() or 1.0
    if last is None:
        sizes = itertools.pairwise([len(centre), *tuning.critic_widths, 1])
        layers = [rng.normal(0, 1 / np.sqrt(fan_in), (width, fan_in + 1)) for fan_in, width in sizes]
        layers[-1][:] = 0
    else:
        layers = [substituted(last.layers[0], centre, scale), *last.layers[1:-1], last.layers[-1] / spread]
        layers[-1][0, -1] -= mean / spread

    def tensor(values: np.ndarray) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.float32, device=problem.network and problem.network.device)

    def forward(values: torch.Tensor) -> torch.Tensor:
        for depth, (matrix, offsets) in enumerate(zip(weights[::2], weights[1::2], strict=True)):
            values = torch.addmm(offsets, values.tanh() if depth else values, matrix.T)
        return values[:, 0]

    weights = [tensor(part).requires_grad_() for each in layers for part in (each[:, :-1], each[:, -1])]
    optimizer, states = (
        torch.optim.Adam(weights, tuning.critic_rate, fused=True),
        tensor((inputs - centre) / scale),
    )
    # Late steps matter less, but early ones bootstrap from them: hence the root of the discount.
    chances = sample.state_weights * sample.action_weights * np.maximum(gamma ** (episodes.times / 2), 1e-6)
    for refit in range(tuning.critic_refits):
        with torch.no_grad():
            values = mean + spread * forward(states).cpu().numpy().astype(float)
        gae_lambda = tuning.critic_lambda if last or refit else 1.0
        ratios = np.minimum(sample.action_weights, 1.0)
        targets = tensor(
            (values + gae(episodes.rewards, values, ratios, episodes.times, gamma, (gae_lambda,))[0] - mean)
            / spread
        )
        batches = rng.choice(
            len(chances), (tuning.critic_steps, tuning.critic_batch), p=chances / chances.sum()
        )
        with torch.enable_grad():
            for rows in torch.as_tensor(batches):
                optimizer.zero_grad()
                (forward(states[rows]) - targets[rows]).square().mean().backward()
                optimizer.step()
    arrays = [each.detach().cpu().numpy().astype(float) for each in weights]
    layers = [np.column_stack(pair) for pair in zip(arrays[::2], arrays[1::2], strict=True)]
    layers[0], layers[-1] = substituted(layers[0], -centre / scale, 1 / scale), spread * layers[-1]
    layers[-1][0, -1] += mean
    return NeuralValue(ticks, tuple(layers), (float(returns.min()), float(returns.max())))
