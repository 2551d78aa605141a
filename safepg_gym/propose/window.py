"""The margins of the observed window: how far returns have lately strayed from their running forecast."""

from dataclasses import replace

import numpy as np

from safepg_gym.certify.ranges import Ranges
from safepg_gym.core.episodes import Episodes, sums_onward
from safepg_gym.propose.tuning import Tuning


def windowed(
    ranges: Ranges, episodes: Episodes, values: np.ndarray, worst_reward: float, tuning: Tuning
) -> Ranges:
    """``values``, (steps,), forecasts the return from each step on. ``worst_reward`` is of the whole run."""
    count = len(episodes.lengths)
    recent = episodes.between(max(count - tuning.window_episodes, 0), count)
    surprises = sums_onward(recent.rewards, recent.times, ranges.gamma) - values[-len(recent.times) :]
    surprises = surprises[ranges.discounts[recent.times] >= tuning.window_discount]
    below = max(-surprises.min(), recent.rewards.mean() - worst_reward)
    least = 1e-9 * (1 + np.abs(recent.rewards).max())  # so that the span is never 0
    margins = (float(tuning.window_margin * max(each, least)) for each in (below, surprises.max()))
    return replace(ranges, window=(next(margins), next(margins)))
