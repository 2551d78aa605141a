"""The gradient of the return, estimated from the pool, with the noise in that estimate.

A vector of weights is ``theta.ravel()``, each row in units of its std, then log std if that is learnt.
"""

from typing import NamedTuple

import numpy as np

from safepg_gym.core.distributions import Distribution, Parameters
from safepg_gym.core.episodes import sums_onward
from safepg_gym.core.problem import Problem
from safepg_gym.kernels import kernel
from safepg_gym.propose.pool import Sample

# The λ of generalised advantage estimation. The last trusts the value function least, and is noisiest.
TRACES = (0.0, 0.6, 0.9, 1.0)
_MAX_GROUPS = 32
_MAX_NUMBERS = 2**22
_TOLERATED_BIAS = 0.03


class Scored(NamedTuple):
    """What each step of a sample says of the current policy."""

    sample: Sample
    values: np.ndarray  # (steps,)
    distribution: Distribution
    outputs: np.ndarray  # (steps, outputs), the current policy's
    scores: np.ndarray  # (steps, outputs), the log density's slope in each output
    visits: np.ndarray  # (steps,), each state's discounted weight
    credits: np.ndarray  # (traces, steps), each action's weighted advantage
    risks: np.ndarray  # (steps,), the squared TD errors still to come: on average, the return's variance


class Estimates(NamedTuple):
    """One estimate of the gradient for each trace."""

    means: np.ndarray  # (traces, weights)
    errors: np.ndarray  # (groups, traces, weights); their squares sum to a mean's variance

    def variances(self, trace: int) -> np.ndarray:
        return np.sum(self.errors[:, trace] ** 2, axis=0)

    def best_trace(self, units: np.ndarray) -> int:
        """The least noisy that no more trustworthy one contradicts (Lepski's method), in these units."""
        means, errors = self.means * units, self.errors * units

        def agree(low: int, high: int) -> bool:
            variances = np.sum((errors[:, low] - errors[:, high]) ** 2, axis=0)
            chance = variances.sum() + 3 * np.sqrt(2 * variances @ variances)
            return (
                np.sum((means[low] - means[high]) ** 2) <= chance + _TOLERATED_BIAS * means[low] @ means[low]
            )

        by_noise = np.argsort(np.sum(errors**2, axis=(0, 2))).tolist()
        return next(low for low in by_noise if all(agree(low, high) for high in range(low + 1, len(means))))


class Gradients(NamedTuple):
    """Sums over disjoint groups of episodes, whose scatter shows the noise."""

    sums: np.ndarray  # (groups, traces, weights)
    sizes: np.ndarray  # (groups,), in effective episodes

    def joined(self, other: "Gradients | None") -> "Gradients":
        return self if other is None else Gradients(self.sums + other.sums, self.sizes + other.sizes)

    def estimates(self) -> Estimates:
        total, groups = self.sizes.sum(), max(int(np.count_nonzero(self.sizes)), 2)
        means = self.sums.sum(axis=0) / total
        return Estimates(
            means, (self.sums - self.sizes[:, None, None] * means) / total / (1 - 1 / groups) ** 0.5
        )


def score(problem: Problem, current: Parameters, sample: Sample, values: np.ndarray) -> Scored:
    steps, distribution = sample.steps, problem.distribution
    outputs = distribution.outputs(current, steps)
    scores = distribution.scores(outputs, steps.choices)
    visits = sample.state_weights * (problem.gamma ** np.arange(problem.horizon))[steps.times]
    credits = _advantages(steps.rewards, values, sample.action_weights, steps.times, problem.gamma, TRACES)
    risks = sums_onward(credits[TRACES.index(0)] ** 2, steps.times, problem.gamma**2)
    credits *= visits * sample.action_weights
    return Scored(sample, values, distribution, outputs, scores, visits, credits, risks)


def gradients(scored: Scored, learn_std: bool) -> Gradients:
    sample, scores, credits = scored.sample, scored.scores, scored.credits
    steps, outputs = sample.steps, scores.shape[1]
    size = outputs * steps.features.shape[1]
    groups = int(np.clip(_MAX_NUMBERS // (len(TRACES) * size), 4, _MAX_GROUPS))
    sums, sizes = np.zeros((groups, len(TRACES), size + outputs * learn_std)), np.zeros(groups)
    for_theta, spreads = credits, scored.distribution.scale_scores(steps.choices)
    if spreads.size:
        # Much of an advantage is the cost of the noise itself, which is even in it and so adds no slope.
        weighted = np.multiply(spreads.T, scored.visits * sample.action_weights, order="C")
        for_theta = (
            credits - (credits @ spreads / (np.einsum("ij,ji->i", weighted, spreads) + 1e-30)) @ weighted
        )
    for group, (episodes, rows) in enumerate(steps.split(groups)):
        pulls = for_theta[:, None, rows].astype(np.float32) * scores[rows].T.astype(np.float32, order="C")
        sums[group, :, :size] = (pulls.reshape(-1, pulls.shape[2]) @ steps.features[rows]).reshape(-1, size)
        if learn_std:
            sums[group, :, size:] = credits[:, rows] @ spreads[rows]
        sizes[group] = sample.episode_weights[episodes].sum()
    return Gradients(sums, sizes)


@kernel()
def _advantages(
    rewards: np.ndarray,
    values: np.ndarray,
    ratios: np.ndarray,
    times: np.ndarray,
    gamma: float,
    traces: tuple[float, ...],
) -> np.ndarray:
    advantages = np.empty((len(traces), len(rewards)))
    for row in range(len(rewards) - 1, -1, -1):
        goes_on = row + 1 < len(rewards) and times[row + 1] > 0
        for i in range(len(traces)):
            later = values[row + 1] + traces[i] * ratios[row + 1] * advantages[i, row + 1] if goes_on else 0.0
            advantages[i, row] = rewards[row] + gamma * later - values[row]
    return advantages
