"""Try a test out before paying for it: past states and rewards, with the actions drawn anew.

Gain samples scatter mostly through the weights and the hedge, whatever the env makes of the actions. Their
rare, large values decide how fast wealth grows, so risky episodes are tried more often, half the trials
follow the candidate, and all are reweighted.
"""

import math
from typing import NamedTuple

import numpy as np

from safepg_gym.certify import wealth
from safepg_gym.certify.ranges import Ranges
from safepg_gym.certify.samples import gain_samples
from safepg_gym.core.distributions import Move, Ratios
from safepg_gym.core.episodes import sums_before
from safepg_gym.propose import draws
from safepg_gym.propose.slopes import Scored

_LEAST_TRIALS, _MOST_TRIALS = 64, 512
_ROWS = 2**14
_SOURCE_ROWS = 2**16
# Steps that are discounted further matter little, and following the candidate there only spreads the weights.
_LEAST_DISCOUNT = 0.15


class Trials(NamedTuple):
    ratios: Ratios
    weights: np.ndarray  # (episodes,), summing to 1
    gain_shares: np.ndarray  # (episodes,), with mean 1: a long step shows its gain in few episodes


class Rehearsal:
    def __init__(self, ranges: Ranges, scored: Scored, tolerance: float) -> None:
        self.span, self._tolerance = ranges.span, tolerance
        self._distribution = scored.distribution
        sample = scored.sample.recent(_SOURCE_ROWS)
        steps = sample.steps
        starts = steps.starts - len(steps.times)  # counted from the sample's end, like self.rows
        ends = starts + steps.lengths - 1
        chances, risks = sample.state_weights[ends] * sample.action_weights[ends], scored.risks[starts]
        returns = steps.episode_sums(ranges.discounts[steps.times] * steps.rewards)
        # Where the better episodes are the riskier, as with a rare prize, a gain comes as more large samples
        # and not as larger ones. This is the share of it that is taken to come so.
        self._windfall = math.sqrt(max(_correlation(returns - scored.values[starts], risks, chances), 0.0))

        emphasis = draws.emphasis(risks, chances)
        length = np.average(steps.lengths, weights=chances * emphasis)
        wanted = int(np.clip(_ROWS / length, _LEAST_TRIALS, _MOST_TRIALS))
        tried = np.repeat(np.arange(len(starts)), draws.counts(chances * emphasis, wanted))
        self._odds, self._lengths = 1 / emphasis[tried], steps.lengths[tried]
        self._starts = np.cumsum(self._lengths) - self._lengths
        self.rows = np.arange(self._lengths.sum()) + np.repeat(starts[tried] - self._starts, self._lengths)
        self._times = steps.times[self.rows]
        replayed = steps._replace(rewards=steps.rewards[self.rows], times=self._times, lengths=self._lengths)
        discounts, self._intervals = ranges.discounts[self._times], ranges.intervals(replayed)
        self._forecasts = self._intervals.earned + discounts * scored.values[self.rows]

        self._leverage = discounts * scored.risks[self.rows]  # how much each action can matter
        self._is_early = discounts >= _LEAST_DISCOUNT
        self._follows = self._is_early & np.repeat(np.arange(len(self._lengths)) % 2 == 1, self._lengths)
        rng = np.random.default_rng(len(steps.times))
        self._noise = self._distribution.noise(rng, (len(self.rows), steps.choices.shape[1]))

    def run(self, move: Move) -> Trials:
        """``move`` is that of ``self.rows``."""
        ratios = self._distribution.ratios(move, self._distribution.draw(move, self._noise, self._follows))
        logs = np.log(ratios.ratio + 1e-30)
        weights = self._odds / (1 + np.exp(np.add.reduceat(logs * self._is_early, self._starts)))
        weights /= weights.sum()
        products = np.exp(np.minimum(sums_before(logs, self._times, 1.0) + logs, 30))
        shown = np.add.reduceat(self._leverage * (products - 1) * (ratios.ratio - 1), self._starts)
        return Trials(ratios, weights, shown / (weights @ shown))

    def outcome(self, trials: Trials, floor: float, gain: float) -> tuple[float, np.ndarray]:
        """The gain samples' variance, and the growth of log wealth an episode at each stake."""
        samples, _ = gain_samples(trials.ratios, self._intervals, self._forecasts, self._lengths, floor)
        samples = np.maximum(samples + (1 - self._windfall) * gain * trials.gain_shares, -floor)
        weights = _tilted(trials.weights, samples, self._windfall * gain)
        samples += self._tolerance
        mean, known = weights @ samples, gain + self._tolerance
        # The trials show the samples' scatter well, but their mean is known far better.
        growth = weights @ wealth.log_growth(samples, floor)
        growth += wealth.STAKES * (known - mean) / (floor + wealth.STAKES * known)
        return float(weights @ (samples - mean) ** 2), growth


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
