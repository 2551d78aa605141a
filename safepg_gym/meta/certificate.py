"""The gain sample X: one number an episode, with mean J(candidate) - J(current) and a known floor.

It is per-decision importance sampling with a hedge that is cut back wherever it could break the floor.
docs/guarantee.md has the proof and the notation.
"""

import math
from typing import NamedTuple

import numpy as np
from numba import njit

from safepg_gym.meta.protocol import Problem
from safepg_gym.meta.ratios import Ratios
from safepg_gym.meta.steps import Steps, sums_before


class Payments(NamedTuple):
    """Returns, less a constant, split into parts that are never negative."""

    paid: np.ndarray  # (steps,)
    settlement: np.ndarray  # (episodes,), paid once the episode is over
    predicted: np.ndarray  # (steps,), a guess at all that is still to be paid, made before the action
    most: np.ndarray  # (horizon + 1,), U: the most that can still be paid


class Schedule:
    """How a problem's returns are paid out: step by step, or at the end if that has the smaller span."""

    def __init__(self, problem: Problem) -> None:
        self.discounts = problem.gamma ** np.arange(problem.horizon, dtype=float)
        self._remaining = np.append(np.cumsum(self.discounts[::-1])[::-1], 0.0)
        self._low, high = problem.reward_range or (-math.inf, math.inf)
        self.span = (high - self._low) * self._remaining[0]
        self._pays_at_end = False
        if problem.return_range and problem.return_range[1] - problem.return_range[0] < self.span:
            self._low, high = problem.return_range
            self.span = high - self._low
            self._pays_at_end = True
        self._high = high
        self._most = (
            np.full_like(self._remaining, self.span)
            if self._pays_at_end
            else (high - self._low) * self._remaining
        )

    def payments(self, steps: Steps, values: np.ndarray) -> Payments:
        """``values`` guesses each step's return from there on, discounted from there."""
        discounts = self.discounts[steps.times]
        # The clips only undo float32 rounding: the loop refuses anything further out.
        if self._pays_at_end:
            earned = discounts * steps.rewards
            settlement = np.clip(steps.episode_sums(earned), self._low, self._high) - self._low
            predicted = sums_before(earned, steps.times, 1.0) + discounts * values - self._low
            return Payments(np.zeros_like(earned), settlement, predicted, self._most)
        paid = discounts * (np.clip(steps.rewards, self._low, self._high) - self._low)
        predicted = discounts * values - self._low * self._remaining[steps.times]
        return Payments(paid, -self._low * self._remaining[steps.lengths], predicted, self._most)


def gain_samples(ratios: Ratios, payments: Payments, lengths: np.ndarray, floor: float) -> np.ndarray:
    """X for each episode. It is never below ``-floor``, which must be at least the schedule's span."""
    return _gain_samples(*ratios, *payments, lengths, floor)


@njit(cache=True, nogil=True)
def excess(shift: float, cap: float) -> float:
    """E(ratio - cap)₊ for a unit Gaussian whose mean moves by ``shift > 0``, and ``cap >= 1``."""
    # 2(cap - 1)/(cap + 1) <= log(cap). Nine deviations out, the result is below float64 rounding.
    if 2 - 4 / (cap + 1) > shift * (9 + shift / 2) or cap == math.inf:
        return 0.0
    d = shift / 2 - math.log(cap) / shift
    if d < -9:
        return 0.0
    return (math.erfc(-d / math.sqrt(2)) - cap * math.erfc((shift - d) / math.sqrt(2))) / 2


@njit(cache=True, nogil=True)
def _gain_samples(
    ratio: np.ndarray,
    shift: np.ndarray,
    shift_ratio: np.ndarray,
    bounded: np.ndarray,
    ceiling: np.ndarray,
    paid: np.ndarray,
    settlement: np.ndarray,
    predicted: np.ndarray,
    most: np.ndarray,
    lengths: np.ndarray,
    floor: float,
) -> np.ndarray:
    samples = np.empty(len(lengths))
    row = 0
    for episode in range(len(lengths)):
        weight, slack = 1.0, floor - most[0]
        for t in range(lengths[episode]):
            # With its cap at 1, a unit of hedge costs at most this: excess(shift, 1) <= shift/√(2π).
            exposure = shift[row] / math.sqrt(2 * math.pi) + ceiling[row]
            if predicted[row] > 0 and exposure > 0:  # false for NaN
                stake = min(weight * min(predicted[row], most[t]), slack / exposure)
                if stake > 0:
                    hedge = bounded[row]
                    if shift[row] > 0:
                        cap = 1 + max(slack / stake - exposure, 0.0)
                        hedge += min(shift_ratio[row], cap) - 1 + excess(shift[row], cap)
                    slack -= stake * hedge
            weight *= ratio[row]
            slack = max(slack + (weight - 1) * paid[row] + (most[t] - most[t + 1]), 0.0)
            row += 1
        slack += (weight - 1) * settlement[episode] + most[lengths[episode]]
        samples[episode] = max(slack, 0.0) - floor
    return samples
