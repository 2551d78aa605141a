"""Try a test out before paying for it: past states and rewards, with the actions drawn anew.

Gain samples scatter mostly through the weights and the hedge, whatever the env makes of the actions. Their
rare, large values decide how fast wealth grows, so half the trials follow the candidate and are reweighted.
"""

from typing import NamedTuple

import numpy as np

from safepg_gym.meta import wealth
from safepg_gym.meta.certificate import Payments, Schedule, gain_samples
from safepg_gym.meta.planning.slopes import Scored
from safepg_gym.meta.ratios import Move, Ratios
from safepg_gym.meta.steps import sums_before

_LEAST_TRIALS, _MOST_TRIALS = 64, 512
_ROWS = 2**14
# Steps that are discounted further matter little, and following the candidate there only spreads the weights.
_LEAST_DISCOUNT = 0.15


class Trials(NamedTuple):
    ratios: Ratios
    weights: np.ndarray  # (episodes,), summing to 1
    gain_shares: np.ndarray  # (episodes,), with mean 1: a long step shows its gain in few episodes


class Rehearsal:
    def __init__(self, schedule: Schedule, scored: Scored, tolerance: float) -> None:
        self.span, self._tolerance = schedule.span, tolerance
        steps = scored.sample.steps
        wanted = int(np.clip(_ROWS * len(steps.lengths) / len(steps.times), _LEAST_TRIALS, _MOST_TRIALS))
        recent = steps.last(min(wanted, len(steps.lengths)))
        rows, copies = np.arange(-len(recent.times), 0), round(wanted / len(recent.lengths))
        paid, settlement, predicted, most = schedule.payments(recent, scored.values[rows])
        self.rows = np.tile(rows, copies)  # of the sample, counted from its end
        self._payments = Payments(
            np.tile(paid, copies), np.tile(settlement, copies), np.tile(predicted, copies), most
        )
        self._times, self._lengths = steps.times[self.rows], np.tile(recent.lengths, copies)
        self._starts = np.cumsum(self._lengths) - self._lengths
        self._discounts = schedule.discounts[self._times]
        self._is_early = self._discounts >= _LEAST_DISCOUNT
        self._follows = self._is_early & np.repeat(np.arange(len(self._lengths)) % 2 == 1, self._lengths)
        rng = np.random.default_rng(len(steps.times))
        draw = rng.standard_normal if scored.logits is None else rng.gumbel
        self._noise = draw(size=(len(self.rows), steps.choices.shape[1]))

    def run(self, move: Move) -> Trials:
        """``move`` is that of ``self.rows``."""
        ratios = move.ratios(move.draw(self._noise, self._follows))
        logs = np.log(ratios.ratio + 1e-30)
        weights = 1 / (1 + np.exp(np.add.reduceat(logs * self._is_early, self._starts)))
        weights /= weights.sum()
        products = np.exp(np.minimum(sums_before(logs, self._times, 1.0) + logs, 30))
        shown = np.add.reduceat(self._discounts * (products - 1) * (ratios.ratio - 1), self._starts)
        return Trials(ratios, weights, shown / (weights @ shown))

    def outcome(self, trials: Trials, floor: float, gain: float) -> tuple[float, np.ndarray]:
        """The gain samples' variance, and the growth of log wealth an episode at each stake."""
        samples = gain_samples(trials.ratios, self._payments, self._lengths, floor)
        samples = np.maximum(samples + gain * trials.gain_shares, -floor) + self._tolerance
        mean, known = trials.weights @ samples, gain + self._tolerance
        # The trials show the samples' scatter well, but their mean is known far better.
        growth = trials.weights @ wealth.log_growth(samples, floor)
        growth += wealth.STAKES * (known - mean) / (floor + wealth.STAKES * known)
        return float(trials.weights @ (samples - mean) ** 2), growth
