"""The planner: which step to test. It may use past data in any way, for it decides cost, never safety."""

import math
from typing import Any

from safepg_gym.certify.ranges import Ranges
from safepg_gym.core.distributions import Parameters
from safepg_gym.core.episodes import Episodes
from safepg_gym.core.problem import Problem
from safepg_gym.propose import slopes, value
from safepg_gym.propose.directions import directions
from safepg_gym.propose.line_search import Forecast, Line
from safepg_gym.propose.pool import Pool
from safepg_gym.propose.protocol import Plan, Proposal, Proposer
from safepg_gym.propose.rehearsal import Rehearsal
from safepg_gym.propose.slopes import Gradients

_FIRST_EPISODES = 20
# A slope must stand this many standard errors above zero, since a futile test makes all later ones dearer.
_SIGNIFICANCE = 2.0
# Plan until the episodes reach this many times those that the plan's noise would add to the test.
_PLANNING_WORTH = 2.0
# Noise in a direction that moves every weight counts this much more, as later and dearer steps must undo it.
_LASTING_NOISE = 2.0
# A test is begun only if it should end within this share of its limit.
_LEEWAY = 0.8
# The share by which a gain's forecast may err, beyond its sampling error.
_MODEL_ERROR = 0.3
# The range of the longest step allowed, in Fisher units.
_REACH = (0.5, 3.0)


class Planner(Proposer):
    def __init__(self, problem: Problem, ranges: Ranges, tolerance: float) -> None:
        super().__init__(problem, ranges, tolerance)
        self.pool = Pool()
        self._fresh = 0  # episodes of the current policy in the pool
        self._banked: Gradients | None = None  # what earlier ones showed before they left it
        self._reach = self._last_length = _REACH[1]

    def add(self, steps: Episodes, policy: Parameters) -> None:
        self.pool.add(steps, policy)
        self._fresh = min(self._fresh + len(steps.lengths), len(self.pool))

    def on_new_policy(self) -> None:
        self._banked, self._fresh = None, 0
        self._reach = min(1.25 * self._reach, _REACH[1])

    def on_futile_test(self) -> None:
        """Forecasts err most for long steps, so keep the next ones shorter."""
        self._reach = max(0.6 * self._last_length, _REACH[0])

    def plan(self, current: Parameters, threshold: float, most: int) -> Plan:
        """``threshold`` is the log wealth that a test must reach, in at most ``most`` episodes."""
        if len(self.pool) < _FIRST_EPISODES // 2:
            return Plan(None, math.inf, _FIRST_EPISODES)
        problem, sample = self.problem, self.pool.sample(self.problem.distribution, current)
        function = value.fit(problem, sample)
        scored = slopes.score(problem, current, sample, function(sample.steps))
        gradients = slopes.gradients(scored, problem.learn_std).joined(self._banked)
        known = float(gradients.sizes.sum())
        forecast = self._best_forecast(current, scored, gradients)
        if forecast is None:
            return Plan(None, math.inf, self._make_room(known / 2, gradients))
        episodes = threshold / forecast.growth.max()
        if episodes > _LEEWAY * most:
            return Plan(None, episodes, self._make_room(known, gradients))
        lasting = _LASTING_NOISE if forecast.direction.coordinate is None else 1.0
        noise_share = max(lasting * forecast.direction.noise_share, (forecast.error / forecast.gain) ** 2)
        if (shortfall := _PLANNING_WORTH * noise_share * episodes / known) > 1:
            # The noise's share falls as the episodes grow.
            more = known * min(max(math.sqrt(shortfall) - 1, 1 / 3), 1)
            return Plan(None, episodes, self._make_room(more, gradients))
        self._last_length = forecast.length
        doubt = forecast.error**2 + (_MODEL_ERROR * forecast.gain) ** 2
        confidence = min(max(forecast.variance / doubt, 30.0), episodes)
        step = forecast.parameters(current), forecast.direction.coordinate
        return Plan(Proposal(*step, function, forecast.floor, forecast.growth, confidence), episodes)

    def state(self) -> dict[str, Any]:
        return {
            "pool": self.pool.state(),
            "fresh": self._fresh,
            "banked": self._banked and self._banked._asdict(),
            "longest_step": self._reach,
            "last_step": self._last_length,
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.pool = Pool.restored(state["pool"])
        self._fresh = min(state["fresh"], len(self.pool))
        self._banked = state["banked"] and Gradients(**state["banked"])
        self._reach, self._last_length = state["longest_step"], state["last_step"]

    def _best_forecast(
        self, current: Parameters, scored: slopes.Scored, gradients: Gradients
    ) -> Forecast | None:
        found = directions(self.problem, current, scored, gradients.estimates())
        if not (found := [each for each in found if each.slope > _SIGNIFICANCE * each.error]):
            return None
        rehearsal = Rehearsal(self.ranges, scored, self.tolerance)
        forecasts = (Line(current, scored, rehearsal, each).best(self._reach) for each in found)
        best = max(forecasts, key=lambda forecast: forecast.merit)
        return best if best.merit > 0 else None

    def _make_room(self, wanted: float, gradients: Gradients) -> int:
        """How many episodes to ask for. A pool that is full of this policy's is banked and emptied."""
        room = self.pool.room
        if self._fresh > 0.75 * room:
            self._banked, self.pool, self._fresh = gradients, Pool(), 0
        return math.ceil(min(max(wanted, _FIRST_EPISODES), room - self._fresh))
