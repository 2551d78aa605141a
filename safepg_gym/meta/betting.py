"""The default meta-optimizer: plan a step, then bet on it with fresh episodes until it is certified."""

import math
from functools import partial
from typing import Any

import numpy as np

from safepg_gym import checks
from safepg_gym.meta import planner, steps, wealth
from safepg_gym.meta.certificate import Schedule, gain_samples
from safepg_gym.meta.guarantee import OBSERVED_RANGE, Guarantee
from safepg_gym.meta.protocol import Chunk, MetaOptimizer, Parameters, Problem, Request, Update
from safepg_gym.meta.ratios import ratios


def score(schedule: Schedule, current: Parameters, candidate: Any, chunk: Chunk) -> Any:
    flat = steps.flatten(chunk)
    if candidate is None:
        return flat, None
    moved = ratios(current, candidate.parameters, flat.features, flat.choices)
    return flat, gain_samples(
        moved, schedule.payments(flat, candidate.value(flat)), flat.lengths, candidate.floor
    )


class Betting(MetaOptimizer):
    stops_by_itself = True

    def __init__(self, problem: Problem, tolerance: float = 0.0, max_batch_size: int = 20_000) -> None:
        super().__init__(problem)
        self._tolerance = checks.number("tolerance", tolerance)
        self._most = checks.count("max_batch_size", max_batch_size)
        self._schedule = Schedule(problem)
        self._pool: list[steps.Steps] = []
        self._seen = 0
        self._candidate: Any = None

    def request(self, parameters: Parameters) -> Request:
        threshold = -math.log(wealth.level(self.problem.delta, self.abandoned))
        if self._candidate and self._test.count > 3 * self._planned:
            self.interrupt()
        size, exhausted = max(self._seen // 2, 30), None
        if self._candidate is None and self._seen:
            pool = steps.concatenate(self._pool).last(self._most)
            self._pool = [pool]
            best = planner.plan(self.problem, self._schedule, parameters, pool, self._tolerance)
            self._planned = threshold / max(best.growth.max(), 1e-12)
            if self._planned <= self._most and self._seen >= 0.35 * self._planned:
                self._candidate, self._test = best, wealth.Wealth(best.growth * 30)
            elif self._seen >= self._most:
                exhausted = "no further gain can be certified"
        if self._candidate:
            size = math.ceil(max(self._planned / 8, 10))
        return Request(size, partial(score, self._schedule, parameters, self._candidate), exhausted)

    def observe(self, summary: Any) -> None:
        self._pool.append(summary[0])
        self._seen += len(summary[0].lengths)
        if self._candidate:
            self._test.bet(summary[1] + self._tolerance, self._candidate.floor)

    def decide(self, parameters: Parameters) -> Update | None:
        best = self._candidate
        if not (best and self._test.rejects_at(wealth.level(self.problem.delta, self.abandoned))):
            return None
        self._candidate, self._pool, self._seen = None, [], 0
        size = float(np.linalg.norm(best.parameters.theta - parameters.theta))
        return Update(best.parameters, self._test.count, size, self._test.mean, best.coordinate)

    def interrupt(self) -> None:
        self.abandoned += self._candidate is not None
        self._candidate = None

    def guarantee(self) -> Guarantee:
        problem = self.problem
        caveats = (OBSERVED_RANGE,) * problem.range_is_observed
        return Guarantee(
            problem.gamma, problem.horizon, "run", problem.delta, not caveats, self._tolerance, caveats
        )
