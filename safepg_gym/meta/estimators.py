"""REINFORCE and G(PO)MDP with variance-minimising baselines, streamed chunk by chunk.

The baseline always comes from earlier episodes, so the samples of a batch are i.i.d. and unbiased.
REINFORCE is G(PO)MDP with the whole return paid at the last step.
"""

from typing import NamedTuple

import numpy as np

from safepg_gym.core.distributions import Distribution, Parameters
from safepg_gym.core.episodes import Chunk
from safepg_gym.kernels import kernel

ESTIMATORS = ("gpomdp", "reinforce")
MEAN, SQUARES, LOWEST, HIGHEST = range(4)


class GradientSums(NamedTuple):
    episodes: int
    moments: np.ndarray  # (4, outputs, features): MEAN, SQUARES about it, LOWEST and HIGHEST sample
    baseline_sums: np.ndarray  # (2, horizon, outputs, features): Σ score² · payment, and Σ score²


def gradient_sums(
    distribution: Distribution,
    parameters: Parameters,
    discounts: np.ndarray,
    baseline: np.ndarray,
    stepwise: bool,
    chunk: Chunk,
) -> GradientSums:
    """Reduce a chunk. ``baseline`` is (horizon, outputs, features); ``stepwise`` selects G(PO)MDP."""
    features, rewards, lengths = chunk.features, chunk.rewards, chunk.lengths
    choices, std = distribution.chunk_scores(parameters, chunk), parameters.units
    if not stepwise:
        returns = discounts[: len(rewards)] @ rewards
        rewards, discounts = np.zeros_like(rewards), np.ones_like(discounts)
        rewards[-1] = returns
    moments, baseline_sums = np.empty((4, *baseline.shape[1:])), np.empty((2, *baseline.shape))
    _reduce(features, choices, rewards, std, discounts, baseline, moments, baseline_sums)
    return GradientSums(len(lengths), moments, baseline_sums)


def merge(first: GradientSums, second: GradientSums) -> GradientSums:
    """The sums of both, in ``second``'s arrays."""
    _merge_into(*second, *first)
    return GradientSums(first.episodes + second.episodes, second.moments, second.baseline_sums)


@kernel()
def best_baseline(
    sums: np.ndarray, discounts: np.ndarray, low: float, high: float, stepwise: bool
) -> np.ndarray:
    """The variance-minimising baseline, kept within the range of what it is subtracted from."""
    baseline = np.zeros(sums.shape[1:])
    for output in range(sums.shape[2]):
        for feature in range(sums.shape[3]):
            weighted = reach = 0.0
            for t in range(len(discounts)):
                weighted += sums[0, t, output, feature]
                reach += discounts[t]
                if stepwise or t == len(discounts) - 1:
                    if sums[1, t, output, feature] > 0:
                        best = weighted / sums[1, t, output, feature]
                        baseline[t, output, feature] = min(max(best, low * reach), high * reach)
                    weighted = reach = 0.0
    return baseline


@kernel(fastmath=True)
def _reduce(
    features: np.ndarray,
    choices: np.ndarray,
    rewards: np.ndarray,
    std: np.ndarray,
    discounts: np.ndarray,
    baseline: np.ndarray,
    moments: np.ndarray,
    baseline_sums: np.ndarray,
) -> None:
    (steps, episodes), real = rewards.shape, rewards.dtype.type  # sums over the batch are in float64
    for output in range(choices.shape[1]):
        precision = real(1 / std[output])
        for feature in range(features.shape[1]):
            scores, samples = np.zeros(episodes, real), np.zeros(episodes, real)
            weight = real(0)
            for t in range(steps):
                discount, offset = real(discounts[t]), real(baseline[t, output, feature])
                weighted = weight = real(0)
                for n in range(episodes):
                    score = scores[n] + precision * features[t, feature, n] * choices[t, output, n]
                    payment = discount * rewards[t, n]
                    scores[n] = score
                    samples[n] += score * (payment - offset)
                    weighted += score * score * payment
                    weight += score * score
                baseline_sums[0, t, output, feature] = weighted
                baseline_sums[1, t, output, feature] = weight
            # Ended episodes still owe their baselines: when they end depends on their actions.
            owed = 0.0
            for t in range(steps, len(baseline)):
                owed += baseline[t, output, feature]
                baseline_sums[0, t, output, feature] = 0.0
                baseline_sums[1, t, output, feature] = weight
            mean = 0.0
            for n in range(episodes):
                samples[n] -= scores[n] * owed
                mean += samples[n] / episodes
            squares, lowest, highest = 0.0, samples[0], samples[0]
            for n in range(episodes):
                squares += (samples[n] - mean) ** 2
                lowest, highest = min(lowest, samples[n]), max(highest, samples[n])
            moments[MEAN, output, feature] = mean
            moments[SQUARES, output, feature] = squares
            moments[LOWEST, output, feature] = lowest
            moments[HIGHEST, output, feature] = highest


@kernel()
def _merge_into(
    count: int,
    moments: np.ndarray,
    sums: np.ndarray,
    other_count: int,
    other: np.ndarray,
    other_sums: np.ndarray,
) -> None:
    """Pairwise update of mean and squares, which stays accurate where raw sums of squares would cancel."""
    share = other_count / (count + other_count)
    for i in range(moments.shape[1]):
        for j in range(moments.shape[2]):
            gap = other[MEAN, i, j] - moments[MEAN, i, j]
            moments[MEAN, i, j] += share * gap
            moments[SQUARES, i, j] += other[SQUARES, i, j] + count * share * gap**2
            moments[LOWEST, i, j] = min(moments[LOWEST, i, j], other[LOWEST, i, j])
            moments[HIGHEST, i, j] = max(moments[HIGHEST, i, j], other[HIGHEST, i, j])
            for t in range(sums.shape[1]):
                sums[0, t, i, j] += other_sums[0, t, i, j]
                sums[1, t, i, j] += other_sums[1, t, i, j]
