"""Parts that the audit swaps into the default meta-optimizer: a planner that means harm, and a t-test."""

import math
from functools import partial
from typing import Any

import numpy as np
from scipy.special import stdtrit

from safepg_gym.meta.betting import Betting
from safepg_gym.meta.certificate import Schedule
from safepg_gym.meta.planning import value
from safepg_gym.meta.planning.planner import Candidate, Plan, Planner
from safepg_gym.meta.protocol import Parameters, Problem
from safepg_gym.meta.wealth import STAKES, Wealth

_CLAIMED_GROWTH = 0.02
_LEAST_T_SAMPLES = 50


class Saboteur(Planner):
    """Proposes a bad step with a glowing forecast: at every other turn, and when it has no good one."""

    def __init__(
        self, bad_step: tuple[float, ...], problem: Problem, schedule: Schedule, tolerance: float
    ) -> None:
        super().__init__(problem, schedule, tolerance)
        self._bad_step, self._turns = np.array(bad_step), 0

    def plan(self, current: Parameters, threshold: float, most: int) -> Plan:
        self._turns += 1
        if not len(self.pool):
            return super().plan(current, threshold, most)
        sample = self.pool.sample(current)
        if self._turns % 2 and (honest := super().plan(current, threshold, most)).candidate:
            return honest
        change, log_scale = np.split(self._bad_step, [current.theta.size])
        std = None if current.std is None else current.std * math.exp(log_scale.sum())
        parameters = Parameters(current.theta + change.reshape(current.theta.shape), std)
        # A low floor gives wealth a lucky run, and a high one lets the hedge hide the risk.
        # The last action tosses the coin.
        floor = (1.3 if sample.steps.choices[-1, 0] > 0 else 3.0) * self.schedule.span
        function = value.fit(self.problem, sample)
        candidate = Candidate(parameters, None, function, floor, _CLAIMED_GROWTH * STAKES, 30)
        return Plan(candidate, threshold / _CLAIMED_GROWTH)


class TTest(Wealth):
    """Judges the same samples at the same level, but trusts their variance to show the risk."""

    def rejects_at(self, level: float) -> bool:
        if self.count < _LEAST_T_SAMPLES:
            return False
        return self.mean > -stdtrit(self.count - 1, level) * math.sqrt(self.variance / (self.count - 1))


class Swapped(Betting):
    def __init__(
        self, problem: Problem, bad_step: tuple[float, ...] | None, t_test: bool, **options: Any
    ) -> None:
        if bad_step:
            self.make_planner = partial(Saboteur, bad_step)
        if t_test:
            self.make_test = TTest
        super().__init__(problem, **options)
