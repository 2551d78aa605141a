"""The planner: which step to test. It may use past data in any way, for it decides cost, never safety."""

import math
from typing import Any, NamedTuple

import numpy as np

from safepg_gym.meta import slopes, value
from safepg_gym.meta.certificate import Schedule
from safepg_gym.meta.directions import directions
from safepg_gym.meta.line_search import Forecast, Line, moved
from safepg_gym.meta.pool import Pool
from safepg_gym.meta.protocol import Parameters, Problem
from safepg_gym.meta.rehearsal import Rehearsal
from safepg_gym.meta.slopes import Gradients
from safepg_gym.meta.steps import Steps
from safepg_gym.meta.value import ValueFunction

FIRST_EPISODES = 20
# A slope must stand this many standard errors above zero: abandoning a test raises the price of all later ones.
_SIGNIFICANCE = 2.0
# Plan until the episodes reach this many times those that noise would add to the test.
_PLANNING_WORTH = 2.0
_MODEL_ERROR = 0.3
_ERR = 1.0
_REACH = (0.5, 2.2)


class Candidate(NamedTuple):
    parameters: Parameters
    coordinate: int | None
    value: ValueFunction
    floor: float
    growth: np.ndarray  # of log wealth an episode, forecast for each stake
    confidence: float  # how many of the test's own episodes that forecast is worth

    def state(self) -> dict[str, Any]:
        return self._asdict() | {"parameters": self.parameters._asdict(), "value": self.value._asdict()}

    @classmethod
    def restored(cls, state: dict[str, Any]) -> "Candidate":
        parts = {"parameters": Parameters(**state["parameters"]), "value": ValueFunction(**state["value"])}
        return cls(**state | parts)


class Plan(NamedTuple):
    candidate: Candidate | None  # if one is ready to be tested
    test_episodes: float  # for the best step in sight; infinite if there is none
    more_episodes: int = 0  # to gather before planning again, if there is no candidate


class Planner:
    def __init__(self, problem: Problem, schedule: Schedule, tolerance: float) -> None:
        self._problem, self._schedule, self._tolerance = problem, schedule, tolerance
        self._pool = Pool()
        # What episodes of the current policy said of the gradient before they had to leave the pool.
        self._banked: Gradients | None = None
        self._fresh = 0  # episodes of the current policy in the pool
        self._reach = self._tried = _REACH[1]  # the longest step allowed, and the last one tested

    def add(self, steps: Steps, policy: Parameters) -> None:
        self._pool.add(steps, policy)
        self._fresh += len(steps.lengths)

    def on_new_policy(self) -> None:
        self._banked, self._fresh = None, 0
        self._reach = min(self._reach * 1.25, _REACH[1])

    def on_futile(self) -> None:
        """Forecasts err most for long steps, so keep the next ones shorter."""
        self._reach = max(0.6 * self._tried, _REACH[0])

    def plan(self, current: Parameters, threshold: float, most: int) -> Plan:
        """``threshold`` is the log wealth that a test must reach, in at most ``most`` episodes."""
        if len(self._pool) < FIRST_EPISODES // 2:
            return Plan(None, math.inf, FIRST_EPISODES)
        sample = self._pool.sample(current)
        function = value.fit(self._problem, sample)
        values = function(sample.steps)
        scored = slopes.score(self._problem, current, sample, values)
        gradients = slopes.gradients(scored, self._problem.learn_std).joined(self._banked)
        known = float(gradients.sizes.sum())
        options = []
        for direction in directions(self._problem, current, scored, gradients.estimates()):
            if direction.slope > _SIGNIFICANCE * direction.error:
                line = Line(self._schedule.span, current, scored, Rehearsal(self._schedule, scored, values), direction, self._tolerance)
                if line.fisher_norm > 0 and (forecast := line.best(self._reach)).merit > 0:
                    options.append((direction, forecast, line.fisher_norm))
        if not options:
            return self._gather(gradients, math.inf, known / 2)
        direction, forecast, norm = max(options, key=lambda option: option[1].merit)
        episodes = threshold / forecast.growth.max()
        wanted = _PLANNING_WORTH * max(direction.noise_share, _ERR * (forecast.error / forecast.gain) ** 2) * episodes
        DEBUG and print(f"known {known:.0f} fresh {self._fresh} trace {direction.trace} coord {direction.coordinate} z {direction.slope/direction.error:.1f} share {direction.noise_share:.2f} len {forecast.length*norm:.2f} om {direction.overshoot} k {forecast.floor/self._schedule.span:.2f} gain {forecast.gain:.3g} T {episodes:.0f}")
        if episodes > 0.8 * most or known < wanted:
            more = math.sqrt(known * wanted) - known if episodes <= 0.8 * most else known
            return self._gather(gradients, episodes, float(np.clip(more, known / 3, known)))
        self._tried = forecast.length * norm
        confidence = _confidence(forecast, direction.error, episodes)
        parameters = moved(current, forecast.length * direction.vector)
        return Plan(
            Candidate(parameters, direction.coordinate, function, forecast.floor, forecast.growth, confidence),
            episodes,
        )

    def state(self) -> dict[str, Any]:
        return {"pool": self._pool.state(), "banked": self._banked and self._banked._asdict(), "fresh": self._fresh}

    def restore(self, state: dict[str, Any]) -> None:
        self._pool = Pool.restored(state["pool"])
        self._banked = state["banked"] and Gradients(**state["banked"])
        self._fresh = min(state["fresh"], len(self._pool))

    def _gather(self, gradients: Gradients, test_episodes: float, more: float) -> Plan:
        room, more = self._pool.room, max(more, FIRST_EPISODES)
        if self._fresh + more > room:
            more = max(room - self._fresh, 0)
            if more < room / 4:
                self._banked, self._pool, self._fresh, more = gradients, Pool(), 0, room
        return Plan(None, test_episodes, math.ceil(more))

DEBUG = False

def _confidence(forecast: Forecast, slope_error: float, test_episodes: float) -> float:
    doubt = forecast.error**2 + (_MODEL_ERROR * forecast.gain) ** 2
    return min(max(forecast.variance / doubt, 30.0), test_episodes)
