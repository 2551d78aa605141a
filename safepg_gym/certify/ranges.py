"""The stated ranges of rewards and returns, and the nested intervals in which they hold a return."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from safepg_gym.core.episodes import Episodes
from safepg_gym.core.problem import Problem
from safepg_gym.kernels import kernel

Range = tuple[float, float]
# Rounding to float32 may take a value past its bound by this share of the bound, up to that of the range.
_ROUNDING, _LARGEST_SLACK = 1e-6, 1e-3


class Extremes(NamedTuple):
    """The lowest and highest values in some episodes, before any clipping."""

    rewards: Range
    returns: Range  # discounted

    @classmethod
    def of(cls, *values: np.ndarray) -> "Extremes":
        """Of the rewards and the returns. Either may be empty."""
        return cls._make((each.min(initial=np.inf), each.max(initial=-np.inf)) for each in values)

    def covers(self, other: "Extremes") -> bool:
        ((low, high), (worst, best)), (rewards, returns) = self, other
        return low <= rewards[0] and rewards[1] <= high and worst <= returns[0] and returns[1] <= best

    def joined(self, other: "Extremes") -> "Extremes":
        pairs = zip(self, other, strict=True)
        return Extremes._make((float(min(a[0], b[0])), float(max(a[1], b[1]))) for a, b in pairs)


NOTHING = Extremes((np.inf, -np.inf), (np.inf, -np.inf))


class Violation(NamedTuple):
    what: str  # "reward" or "return"
    value: float
    bounds: Range


class Intervals(NamedTuple):
    """[Lₜ, Hₜ] holds the return. It is known before step t, and lies inside the interval before it."""

    lows: np.ndarray  # (steps,)
    highs: np.ndarray  # (steps,)
    earned: np.ndarray  # (steps,), the discounted rewards before step t
    returns: np.ndarray  # (episodes,), u: the number on which an episode's intervals close


@dataclass(frozen=True)
class Ranges:
    gamma: float
    horizon: int
    rewards: Range | None
    returns: Range | None  # discounted
    window: Range | None = None  # a and b: how far below and above its running forecast a return counts

    @classmethod
    def of(cls, problem: Problem) -> "Ranges":
        return cls(problem.gamma, problem.horizon, problem.reward_range, problem.return_range)

    @cached_property
    def discounts(self) -> np.ndarray:
        return self.gamma ** np.arange(self.horizon, dtype=float)

    @cached_property
    def bounds(self) -> Range:
        """[L₀, H₀]: where both ranges allow a return to lie."""
        low, high = np.clip(self._to_come[0], *(self.returns or (-np.inf, np.inf))).tolist()
        return low, high

    @property
    def span(self) -> float:
        """The most that U₀ = H₀ − L₀ can be."""
        return min(self.bounds[1] - self.bounds[0], sum(self.window or [np.inf]))

    def violation(self, seen: Extremes) -> Violation | None:
        for what, values, bounds in zip(
            ("reward", "return"), seen, (self.rewards, self.returns), strict=True
        ):
            if bounds:
                low, high = bounds
                slack = min(_ROUNDING * max(high, -low), _LARGEST_SLACK * (high - low))
                if not values[0] >= low - slack:  # also true of NaN
                    return Violation(what, float(values[0]), bounds)
                if not values[1] <= high + slack:
                    return Violation(what, float(values[1]), bounds)
        return None

    def intervals(self, episodes: Episodes, values: np.ndarray | None = None) -> Intervals:
        """Lₜ is what was earned plus the least still to come, clipped into the last interval; Hₜ likewise.

        Part 1 of docs/guarantee.md. Within the ranges, and with no window, u is the return itself.
        A window is about ``values``, (steps,), which forecast the return from each step on.
        """
        discounts, to_come = self.discounts[episodes.times], self._to_come.take(episodes.times, axis=0)
        if self.window and values is not None:
            about = np.add.outer(np.nan_to_num(values, posinf=0, neginf=0), [-self.window[0], self.window[1]])
            to_come = np.clip(discounts[:, None] * about, to_come[:, :1], to_come[:, 1:])
        return Intervals(*_nested(discounts * episodes.rewards, episodes.lengths, to_come, *self.bounds))

    @cached_property
    def _to_come(self) -> np.ndarray:
        """(horizon, 2): the least and most to be earned from step t on. An episode may end at any step."""
        if self.rewards is None:
            return np.tile([-np.inf, np.inf], (self.horizon, 1))
        remaining = np.cumsum(self.discounts[::-1])[::-1]
        return np.outer(remaining, [min(self.rewards[0], 0.0), max(self.rewards[1], 0.0)])


@kernel()
def _nested(
    discounted: np.ndarray, lengths: np.ndarray, to_come: np.ndarray, first_low: float, first_high: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    lows, highs, earned = np.empty((3, len(discounted)))
    returns, row = np.empty(len(lengths)), 0
    for episode in range(len(lengths)):
        total, low, high = 0.0, first_low, first_high
        for _ in range(lengths[episode]):
            least, most = total + to_come[row, 0], total + to_come[row, 1]
            low, high = min(max(least, low), high), min(max(most, low), high)
            lows[row], highs[row], earned[row] = low, high, total
            total += discounted[row]
            row += 1
        returns[episode] = min(max(total, low), high)
    return lows, highs, earned, returns
