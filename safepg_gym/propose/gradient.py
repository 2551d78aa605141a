"""The policy gradient, estimated from the pool, with the noise in that estimate.

A vector of weights is ``theta.ravel()``, each row in units of its std, then log std if that is learnt.
"""

from typing import NamedTuple

import numpy as np

from safepg_gym.core.distributions import Distribution, Parameters
from safepg_gym.core.episodes import sums_onward
from safepg_gym.core.problem import Problem
from safepg_gym.kernels import kernel
from safepg_gym.propose.pool import Sample
from safepg_gym.propose.tuning import Tuning


class Scored(NamedTuple):
    """A sample, and what each of its steps says of the current policy."""

    sample: Sample
    values: np.ndarray  # (steps,)
    distribution: Distribution
    outputs: np.ndarray  # (steps, outputs), the current policy's
    scores: np.ndarray  # (steps, outputs), the gradient of the log density in each output
    visitation: np.ndarray  # (steps,), the state's importance weight times the discount
    advantages: np.ndarray  # (lambdas, steps), times the visitation and the action's importance weight
    risks: np.ndarray  # (steps,), the squared TD errors still to come: on average, the return's variance


class Gradient(NamedTuple):
    """One estimate for each GAE λ."""

    means: np.ndarray  # (lambdas, weights)
    errors: np.ndarray  # (groups, lambdas, weights); their squares sum to a mean's variance

    def variances(self, lambda_index: int) -> np.ndarray:
        return np.sum(self.errors[:, lambda_index] ** 2, axis=0)

    def best_lambda(self, units: np.ndarray, tuning: Tuning) -> int:
        """The index of the least noisy λ that no larger one contradicts (Lepski's method), in ``units``."""
        means, errors = self.means * units, self.errors * units

        def agree(low: int, high: int) -> bool:
            variances = np.sum((errors[:, low] - errors[:, high]) ** 2, axis=0)
            noise = variances.sum() + tuning.disagreement * np.sqrt(2 * variances @ variances)
            bias = tuning.tolerated_bias * means[low] @ means[low]
            return np.sum((means[low] - means[high]) ** 2) <= noise + bias

        by_noise = np.argsort(np.sum(errors**2, axis=(0, 2))).tolist()
        return next(low for low in by_noise if all(agree(low, high) for high in range(low + 1, len(means))))


class GradientSums(NamedTuple):
    """Sums over disjoint groups of episodes, whose scatter shows the noise."""

    sums: np.ndarray  # (groups, lambdas, weights)
    sizes: np.ndarray  # (groups,), in effective episodes

    def plus(self, other: "GradientSums | None") -> "GradientSums":
        return self if other is None else GradientSums(self.sums + other.sums, self.sizes + other.sizes)

    def estimate(self) -> Gradient:
        total, groups = self.sizes.sum(), max(int(np.count_nonzero(self.sizes)), 2)
        means = self.sums.sum(axis=0) / total
        residuals = self.sums - self.sizes[:, None, None] * means
        return Gradient(means, residuals / total / (1 - 1 / groups) ** 0.5)


def score(
    problem: Problem, current: Parameters, sample: Sample, values: np.ndarray, tuning: Tuning
) -> Scored:
    episodes, distribution, gamma = sample.episodes, problem.distribution, problem.gamma
    outputs, times = distribution.outputs(current, episodes), episodes.times
    scores = distribution.scores(outputs, episodes.choices)
    visitation = sample.state_weights * (gamma ** np.arange(problem.horizon))[times]
    advantages = gae(episodes.rewards, values, sample.action_weights, times, gamma, tuning.gae_lambdas)
    td_errors = episodes.rewards + gamma * np.append(values[1:] * (times[1:] > 0), 0) - values
    risks = sums_onward(td_errors**2, times, gamma**2)
    advantages *= visitation * sample.action_weights
    return Scored(sample, values, distribution, outputs, scores, visitation, advantages, risks)


def mean_advantages(scored: Scored, tuning: Tuning) -> np.ndarray:
    """Less the part that follows ε², which says nothing of the way in which a Gaussian's mean should move."""
    sample, advantages = scored.sample, scored.advantages
    std_scores = scored.distribution.scale_scores(sample.episodes.choices)
    if not (tuning.noise_baseline and std_scores.size):
        return advantages
    weighted = np.multiply(std_scores.T, scored.visitation * sample.action_weights, order="C")
    return (
        advantages
        - advantages @ std_scores / (np.einsum("ij,ji->i", weighted, std_scores) + 1e-30) @ weighted
    )


def gradient_sums(scored: Scored, learn_std: bool, tuning: Tuning) -> GradientSums:
    """Σₜ γᵗ Aₜ ∇log π(aₜ | sₜ), summed over each group's episodes."""
    sample, scores, advantages = scored.sample, scored.scores, scored.advantages
    episodes, outputs = sample.episodes, scores.shape[1]
    size = outputs * episodes.features.shape[1]
    groups = int(np.clip(tuning.group_numbers // (len(advantages) * size), *tuning.groups))
    sums, sizes = np.zeros((groups, len(advantages), size + outputs * learn_std)), np.zeros(groups)
    for_theta, std_scores = (
        mean_advantages(scored, tuning),
        scored.distribution.scale_scores(episodes.choices),
    )
    for group, (members, rows) in enumerate(episodes.split(groups)):
        terms = for_theta[:, None, rows].astype(np.float32) * scores[rows].T.astype(np.float32, order="C")
        sums[group, :, :size] = (np.concatenate(terms) @ episodes.features[rows]).reshape(-1, size)
        if learn_std:
            sums[group, :, size:] = advantages[:, rows] @ std_scores[rows]
        sizes[group] = sample.episode_weights[members].sum()
    return GradientSums(sums, sizes)


@kernel()
def gae(
    rewards: np.ndarray,
    values: np.ndarray,
    ratios: np.ndarray,
    times: np.ndarray,
    gamma: float,
    lambdas: tuple[float, ...],
) -> np.ndarray:
    """Off-policy generalised advantage estimation, (lambdas, steps): Aₜ = δₜ + γλρₜ₊₁Aₜ₊₁."""
    advantages = np.empty((len(lambdas), len(rewards)))
    for row in range(len(rewards) - 1, -1, -1):
        is_last = row + 1 == len(rewards) or times[row + 1] == 0
        for i in range(len(lambdas)):
            later = (
                0.0 if is_last else values[row + 1] + lambdas[i] * ratios[row + 1] * advantages[i, row + 1]
            )
            advantages[i, row] = rewards[row] + gamma * later - values[row]
    return advantages
