"""Simulate a test before paying for it: past states and rewards, with the actions drawn anew.

Gain samples vary mostly through the importance weights and the hedge, and little through the env's answer
to the actions. Their rare, large values decide how fast wealth grows. So risky episodes are sampled more
often, the candidate acts in half of them, and importance weights undo both.
"""

from typing import NamedTuple

import numpy as np

from safepg_gym.certify.ranges import Ranges
from safepg_gym.certify.samples import gain_samples
from safepg_gym.certify.wealth import STAKES, log_growth
from safepg_gym.core.distributions import Move, Ratios
from safepg_gym.core.episodes import sums_before
from safepg_gym.propose.fisher import resample, risk_emphasis
from safepg_gym.propose.gradient import Scored
from safepg_gym.propose.tuning import Tuning


class Simulated(NamedTuple):
    """The rehearsal's episodes, for one candidate."""

    ratios: Ratios
    weights: np.ndarray  # (episodes,), summing to 1
    gain_shares: np.ndarray  # (episodes,), with mean 1: a long step shows its gain in few episodes


class Rehearsal:
    def __init__(self, ranges: Ranges, scored: Scored, tolerance: float, tuning: Tuning) -> None:
        self.span, self._tolerance, self._tuning = ranges.span, tolerance, tuning
        self._distribution, sample = scored.distribution, scored.sample.recent(tuning)
        past = sample.episodes
        starts = past.starts - len(past.times)  # counted from the sample's end, like self.rows
        ends = starts + past.lengths - 1
        weights = sample.state_weights[ends] * sample.action_weights[ends]
        returns, risks = past.episode_sums(ranges.discounts[past.times] * past.rewards), scored.risks[starts]
        # Where the better episodes are the riskier, as with a rare prize, a gain makes large samples more
        # frequent and not larger. This is the share of the gain that is taken to come in that way.
        correlation = _correlation(returns - scored.values[starts], risks, weights)
        self._frequency_share = max(correlation, 0.0) ** 0.5 * tuning.rare_prizes

        emphasis = risk_emphasis(risks, weights, tuning.rehearsal_risk_share)
        length = np.average(past.lengths, weights=weights * emphasis)
        count = int(np.clip(tuning.rehearsal_steps / length, *tuning.rehearsal_episodes))
        chosen = np.repeat(np.arange(len(starts)), resample(weights * emphasis, count))
        self._emphasis, lengths = emphasis[chosen], past.lengths[chosen]
        self.rows = np.arange(lengths.sum()) + np.repeat(starts[chosen] + lengths - lengths.cumsum(), lengths)
        times = past.times[self.rows]
        self._episodes = past._replace(rewards=past.rewards[self.rows], times=times, lengths=lengths)

        discounts, self._intervals = (
            ranges.discounts[times],
            ranges.intervals(self._episodes, scored.values[self.rows]),
        )
        self._return_guesses = self._intervals.earned + discounts * scored.values[self.rows]
        self._risks = discounts * scored.risks[self.rows]
        # Later steps matter little, and the candidate's actions there would only spread the weights.
        self._may_follow = (discounts >= tuning.min_discount) & tuning.follow_candidate
        self._follows = self._may_follow & np.repeat(np.arange(len(lengths)) % 2 == 1, lengths)
        rng = np.random.default_rng(len(past.times))
        self._noise = self._distribution.noise(rng, (len(times), past.choices.shape[1]))

    def simulate(self, move: Move) -> Simulated:
        """``move`` is the candidate's at ``self.rows``."""
        ratios = self._distribution.ratios(move, self._distribution.draw(move, self._noise, self._follows))
        episodes, log_ratios = self._episodes, np.log(ratios.ratio + 1e-30)
        weights = 1 / self._emphasis / (1 + np.exp(episodes.episode_sums(log_ratios * self._may_follow)))
        weights /= weights.sum()
        products = np.exp(np.minimum(sums_before(log_ratios, episodes.times, 1.0) + log_ratios, 30))
        shares = episodes.episode_sums(self._risks * (products - 1) * (ratios.ratio - 1))
        shares = shares if self._tuning.uneven_gain else np.ones_like(shares)
        return Simulated(ratios, weights, shares / (weights @ shares))

    def outcome(self, simulated: Simulated, loss_bound: float, gain: float) -> tuple[float, np.ndarray]:
        """The gain samples' variance, and the growth of log wealth an episode at each stake."""
        ratios, weights, gain_shares = simulated
        lengths = self._episodes.lengths
        samples, _ = gain_samples(ratios, self._intervals, self._return_guesses, lengths, loss_bound)
        by_frequency = self._frequency_share * gain
        samples = np.maximum(samples + (gain - by_frequency) * gain_shares, -loss_bound) + self._tolerance
        weights = _tilted(weights, samples, by_frequency)
        # The simulation shows the samples' spread well, but their mean is known far better: correct to it.
        mean = gain + self._tolerance
        correction = STAKES * (mean - weights @ samples) / (loss_bound + STAKES * mean)
        return float(weights @ (samples - weights @ samples) ** 2), weights @ log_growth(
            samples, loss_bound
        ) + correction


def _tilted(weights: np.ndarray, samples: np.ndarray, rise: float) -> np.ndarray:
    """The nearest weights under which the samples' mean is about ``rise`` higher."""
    centred = samples - weights @ samples
    tilted = weights * np.maximum(1 + rise * centred / (weights @ centred**2 + 1e-300), 0)
    return tilted / tilted.sum()


def _correlation(left: np.ndarray, right: np.ndarray, weights: np.ndarray) -> float:
    """0 if either is constant."""
    covariance = np.cov(left, right, aweights=weights, bias=True)
    spreads = np.sqrt(np.diag(covariance)).prod()
    return min(covariance[0, 1] / spreads, 1.0) if spreads > 0 else 0.0
