"""Parts that the audit swaps into the default meta-optimizer: a planner that means harm, and a t-test."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from scipy.special import stdtrit

from safepg_gym.certify.ranges import Ranges
from safepg_gym.certify.wealth import STAKES, Wealth
from safepg_gym.meta.betting import Betting
from safepg_gym.meta.protocol import Parameters, Problem
from safepg_gym.propose import value
from safepg_gym.propose.planner import Planner
from safepg_gym.propose.protocol import Plan, Proposal
from safepg_gym.propose.window import windowed

_CLAIMED_GROWTH = 0.02
_LEAST_T_SAMPLES = 50


class Saboteur(Planner):
    """Proposes a bad step with a glowing forecast: at every other turn, and when it has no good one."""

    def __init__(
        self, bad_step: tuple[float, ...], problem: Problem, ranges: Ranges, tolerance: float
    ) -> None:
        super().__init__(problem, ranges, tolerance)
        self._bad_step, self._turns = np.array(bad_step), 0

    def plan(self, current: Parameters, threshold: float, max_episodes: int) -> Plan:
        self._turns += 1
        if not len(self.pool):
            return super().plan(current, threshold, max_episodes)
        sample = self.pool.sample(self.problem, current)
        if self._turns % 2 and (honest := super().plan(current, threshold, max_episodes)).proposal:
            return honest
        # A low bound gives wealth a lucky run, and a high one lets the hedge hide the risk.
        # The last action tosses the coin.
        function, ranges = value.fit(self.problem, sample, self.tuning), self.ranges
        if self.problem.range_is_observed:
            ranges = windowed(
                ranges, sample.episodes, function(sample.episodes), self.worst_reward, self.tuning
            )
        loss_bound = (1.3 if sample.episodes.choices[-1, 0] > 0 else 3.0) * ranges.span
        hints = function, loss_bound, _CLAIMED_GROWTH * STAKES
        proposal = Proposal(stepped(current, self._bad_step), None, *hints, window=ranges.window)
        return Plan(proposal, threshold / _CLAIMED_GROWTH)


def stepped(current: Parameters, step: np.ndarray) -> Parameters:
    """``step`` is added to theta.ravel(), then to log std if it is longer."""
    change, log_scales = np.split(step, [current.theta.size])
    return current.moved(change.reshape(current.theta.shape), log_scales if log_scales.size else 0.0)


@dataclass
class TTest(Wealth):
    """Judges the same samples at the same level, but trusts their variance to show the risk."""

    squares: float = 0.0

    def bet(self, samples: np.ndarray) -> None:
        super().bet(samples)
        self.squares += float(np.sum(samples**2))

    def rejects_at(self, level: float) -> bool:
        if self.count < _LEAST_T_SAMPLES:
            return False
        mean = self.totals.item() / self.count
        error = math.sqrt(max(self.squares / self.count - mean**2, 0.0) / (self.count - 1))
        return mean + self.tolerance > -stdtrit(self.count - 1, level) * error


class Swapped(Betting):
    def __init__(
        self, problem: Problem, bad_step: tuple[float, ...] | None, t_test: bool, **options: Any
    ) -> None:
        if bad_step:
            self.make_proposer = partial(Saboteur, bad_step)
        if t_test:
            self.wealth_class = TTest
        super().__init__(problem, **options)
