"""The default meta-optimizer: plan a step, then bet on it with fresh episodes until it is certified."""

import math
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np

from safepg_gym import blas, checks
from safepg_gym.meta.certificate import Schedule, gain_samples
from safepg_gym.meta.guarantee import OBSERVED_RANGE, Guarantee
from safepg_gym.meta.planning.planner import Candidate, Planner
from safepg_gym.meta.protocol import Chunk, MetaOptimizer, Parameters, Problem, Request, Status, Update
from safepg_gym.meta.ratios import ratios
from safepg_gym.meta.steps import Steps, flatten
from safepg_gym.meta.wealth import Wealth, level

# A test is abandoned once it looks to need this many times its planned episodes, from here on.
_PATIENCE = 4.0
_LEAST_REQUEST = 4
# Wealth tends to sink until a rare, large sample lifts it, so no test is judged on fewer episodes than this.
_GRACE = 100
# After this many times max_batch_size with no update, hopeful plans are no longer believed.
_LONG_DROUGHT = 4

Summary = tuple[Steps, Parameters, np.ndarray | None]


def summarize(schedule: Schedule, current: Parameters, candidate: Candidate | None, chunk: Chunk) -> Summary:
    """The steps for the planner, the policy that took them, and their gain samples if a test is on."""
    steps, samples = flatten(chunk), None
    if candidate:
        with blas.one_thread():
            moved = ratios(current, candidate.parameters, steps.features, steps.choices)
            payments = schedule.payments(steps, candidate.value(steps))
        samples = gain_samples(moved, payments, steps.lengths, candidate.floor)
    return steps._replace(features=steps.features.astype(np.float32)), current, samples


def count_only(chunk: Chunk) -> int:
    return len(chunk.lengths)


class Betting(MetaOptimizer):
    """With probability 1 - delta, no update of the whole run lowers the return by more than ``tolerance``.

    docs/guarantee.md has the proof. It rests on three things here: a candidate is fixed before any of its
    samples is seen; every sample that arrives is bet on, in order; and a dropped test counts as abandoned.
    """

    # The audit swaps these.
    make_planner: Callable[[Problem, Schedule, float], Planner] = Planner
    make_test: Callable[..., Wealth] = Wealth

    def __init__(self, problem: Problem, tolerance: float = 0.0, max_batch_size: int = 20_000) -> None:
        super().__init__(problem)
        self._tolerance = checks.number("tolerance", tolerance)
        if self._tolerance < 0:
            raise ValueError(
                f"tolerance is the loss allowed to one update: give 0 or more, not {tolerance!r}."
            )
        self._most = checks.count("max_batch_size", max_batch_size)
        self.stops_by_itself = self._tolerance == 0
        self._schedule = Schedule(problem)
        self._candidate: Candidate | None = None
        self._current: Parameters | None = None
        self.forget()

    def request(self, parameters: Parameters) -> Request:
        if self._current is None or not parameters.same_as(self._current):
            self.interrupt()
            self._planner.on_new_policy()
            self._current, self._fruitless, self._owed, self._idle = parameters, 0, 0, 0
        if self._candidate and not self._owed and self._is_futile():
            self._planner.on_futile_test()
            self.interrupt()
        if not (self._candidate or self._owed):
            self._plan(parameters)
        if self._candidate:
            self._owed = self._owed or self._next_look()
        exhausted = None
        if self._is_exhausted():
            exhausted = f"no further gain can be certified within {self._most:,} episodes"
        if self._idle > 0:
            return Request(self._idle, count_only, exhausted)
        return Request(self._owed, partial(summarize, self._schedule, parameters, self._candidate), exhausted)

    def observe(self, summary: Summary | int) -> None:
        if isinstance(summary, int):
            self._idle -= summary
            self._fruitless += summary
            return
        steps, policy, samples = summary
        if self._candidate:
            assert samples is not None
            self._test.bet(samples + self._tolerance, self._candidate.floor)
        self._planner.add(steps, policy)
        self._fruitless += len(steps.lengths)
        self._owed = max(self._owed - len(steps.lengths), 0)

    def decide(self, parameters: Parameters) -> Update | None:
        candidate = self._candidate
        if not (candidate and self._test.rejects_at(self._level)):
            return None
        self._candidate, self._owed, self._fruitless = None, 0, 0
        change = (candidate.parameters.theta - parameters.theta).ravel()
        if parameters.std is not None:
            change = np.append(change, np.log(candidate.parameters.std / parameters.std))
        size, gain = float(np.linalg.norm(change)), self._test.mean - self._tolerance
        return Update(candidate.parameters, self._test.count, size, gain, candidate.coordinate)

    def interrupt(self) -> None:
        if self._candidate:
            self.abandoned += 1
            self._candidate, self._owed = None, 0

    def forget(self) -> None:
        self.interrupt()
        self._planner = self.make_planner(self.problem, self._schedule, self._tolerance)
        self._planned = math.inf  # the episodes that the next update should take
        self._fruitless = 0  # episodes since the last update
        self._owed = 0  # episodes still to come before the next look at the test or the plan
        self._idle = 0  # episodes to let pass before those

    def guarantee(self) -> Guarantee:
        problem = self.problem
        caveats = (OBSERVED_RANGE,) * problem.range_is_observed
        return Guarantee(
            problem.gamma, problem.horizon, "run", problem.delta, not caveats, self._tolerance, caveats
        )

    def status(self) -> Status:
        evidence = min(self._test.peak / self._threshold, 1.0) if self._candidate else 0.0
        return Status(evidence, self._level, self._planned)

    def state(self) -> dict[str, Any]:
        return {
            "abandoned": self.abandoned,
            "current": self._current and self._current._asdict(),
            "candidate": self._candidate and self._candidate.state(),
            "test": self._candidate and asdict(self._test),
            "planner": self._planner.state(),
            "counts": (self._planned, self._fruitless, self._owed, self._idle),
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.abandoned = state["abandoned"]
        self._current = state["current"] and Parameters(**state["current"])
        self._candidate = state["candidate"] and Candidate.restored(state["candidate"])
        if self._candidate:
            self._test = self.make_test(**state["test"])
        self._planner.restore(state["planner"])
        self._planned, self._fruitless, self._owed, self._idle = state["counts"]

    def inherit(self, previous: MetaOptimizer) -> None:
        self.restore(previous.state())
        self._idle = 0  # the new settings may put a step within reach

    @property
    def _level(self) -> float:
        return level(self.problem.delta, self.abandoned)

    @property
    def _threshold(self) -> float:
        return -math.log(self._level)

    def _plan(self, parameters: Parameters) -> None:
        with blas.one_thread():
            candidate, self._planned, self._owed = self._planner.plan(parameters, self._threshold, self._most)
        if candidate:
            self._test = self.make_test(candidate.growth * candidate.confidence)
        elif self._fruitless >= _LONG_DROUGHT * self._most:
            # Only a budget keeps the run going, and there is little left to learn: look ever more seldom.
            self._idle = self._fruitless // 2
        self._candidate = candidate

    def _episodes_left(self) -> float:
        assert self._candidate
        growth = self._test.scores.max() / (self._candidate.confidence + self._test.count)
        return (self._threshold - self._test.log_wealth) / growth if growth > 0 else math.inf

    def _is_exhausted(self) -> bool:
        if self._candidate and self._test.count:
            return False
        is_in_sight = self._candidate or self._planned < self._most / 2
        return self._fruitless >= self._most * (_LONG_DROUGHT if is_in_sight else 1)

    def _is_futile(self) -> bool:
        count = self._test.count
        is_behind = (
            count >= max(self._planned / 4, _GRACE) and self._episodes_left() > _PATIENCE * self._planned
        )
        return is_behind or count >= self._most

    def _next_look(self) -> int:
        """Requests shrink as the evidence nears its threshold, so that few episodes overshoot it."""
        wanted = max(min(self._episodes_left(), self._planned) / 3, self._planned / 30, _LEAST_REQUEST)
        return max(min(math.ceil(wanted), self._most - self._test.count), 1)
