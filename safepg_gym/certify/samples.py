"""The gain sample X of one episode: its mean is J(candidate) − J(current), and it is at least −B.

It is per-decision importance sampling, with a hedge that is cut back wherever it could take X below −B.
Parts 1 and 2 of docs/guarantee.md have the proof and the notation.
"""

import math

import numpy as np

from safepg_gym.certify.gate import GAIN, Evidence
from safepg_gym.certify.ranges import Extremes, Intervals, Ranges
from safepg_gym.core.distributions import Ratios
from safepg_gym.core.episodes import Episodes
from safepg_gym.kernels import kernel


def reweighted(
    ranges: Ranges, episodes: Episodes, ratios: Ratios, loss_bound: float, values: np.ndarray | None = None
) -> Evidence:
    """Evidence from the current policy's episodes. ``values``, (steps,), guesses the return from each on."""
    if ranges.window and values is None:
        raise ValueError("A window lies about a forecast of the return, so the proposal needs a value.")
    if not loss_bound >= ranges.span:
        raise ValueError(f"loss_bound must be at least the span of returns, {ranges.span}, got {loss_bound}.")
    intervals, discounts = ranges.intervals(episodes, values), ranges.discounts[episodes.times]
    middles = values is None
    forecasts = (intervals.lows + intervals.highs) / 2 if middles else intervals.earned + discounts * values
    samples, _ = gain_samples(ratios, intervals, forecasts, episodes.lengths, loss_bound)
    returns = episodes.episode_sums(discounts * episodes.rewards)
    return Evidence(
        Extremes.of(episodes.rewards, returns), {GAIN: samples[:, None]}, returns - intervals.returns
    )


@kernel()
def excess(shift: float, cap: float) -> float:
    """T(k) = E(ρᵘ − k)₊ = Φ(d) − kΦ(d − m), with d = m/2 − ln(k)/m, for m = ``shift`` > 0 and k ≥ 1."""
    # 2(cap - 1)/(cap + 1) <= log(cap). Nine deviations out, the result is below float64 rounding.
    if 2 - 4 / (cap + 1) > shift * (9 + shift / 2) or cap == math.inf:
        return 0.0
    d = shift / 2 - math.log(cap) / shift
    if d < -9:
        return 0.0
    return (math.erfc(-d / math.sqrt(2)) - cap * math.erfc((shift - d) / math.sqrt(2))) / 2


@kernel()
def gain_samples(
    ratios: Ratios, intervals: Intervals, forecasts: np.ndarray, lengths: np.ndarray, loss_bound: float
) -> tuple[np.ndarray, float]:
    """X = Σ (wₜ − 1)cₜ − Σ hₜzₜ for each episode, (episodes,); and the lowest slack S on the way.

    The payment is cₜ = Lₜ₊₁ − Lₜ, and B = ``loss_bound`` ≥ U₀. ``forecasts``, (steps,), are any guesses at
    the return that were made before each action. The slack is negative only by rounding.
    """
    lows, highs = intervals.lows, intervals.highs
    samples, lowest_slack, row = np.empty(len(lengths)), math.inf, 0
    for episode in range(len(lengths)):
        weight, slack = 1.0, loss_bound - (highs[row] - lows[row])
        for t in range(lengths[episode]):
            width, shift, guess = highs[row] - lows[row], ratios.shift[row], forecasts[row] - lows[row]
            exposure = shift / math.sqrt(2 * math.pi) + ratios.ceiling[row]  # e: the most z can be if k = 1
            if guess > 0 and exposure > 0:  # false for NaN
                hedge_size = min(weight * min(guess, width), slack / exposure)
                if hedge_size > 0:
                    hedge = ratios.bounded[row]
                    if shift > 0:
                        cap = 1 + max(slack / hedge_size - exposure, 0.0)
                        hedge += min(ratios.shift_ratio[row], cap) - 1 + excess(shift, cap)
                    slack -= hedge_size * hedge
            lowest_slack = min(lowest_slack, slack)
            weight *= ratios.ratio[row]
            is_last = t + 1 == lengths[episode]
            next_low = intervals.returns[episode] if is_last else lows[row + 1]
            next_width = 0.0 if is_last else highs[row + 1] - next_low
            slack += (weight - 1) * (next_low - lows[row]) + (width - next_width)
            lowest_slack, slack = min(lowest_slack, slack), max(slack, 0.0)
            row += 1
        samples[episode] = slack - loss_bound
    return samples, lowest_slack
