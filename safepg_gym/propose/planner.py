"""The default proposer, which follows the policy gradient. See docs/planner.md."""

import math
from typing import Any

from safepg_gym.certify.ranges import Ranges
from safepg_gym.core.distributions import Parameters
from safepg_gym.core.episodes import Episodes
from safepg_gym.core.problem import Problem
from safepg_gym.propose import value
from safepg_gym.propose.directions import Direction, steepest
from safepg_gym.propose.fisher import Fisher
from safepg_gym.propose.gradient import Gradient, GradientSums, Scored, gradient_sums, score
from safepg_gym.propose.line_search import Forecast, LineSearch
from safepg_gym.propose.pool import Pool
from safepg_gym.propose.protocol import Plan, Proposal, Proposer
from safepg_gym.propose.rehearsal import Rehearsal


class Planner(Proposer):
    def __init__(self, problem: Problem, ranges: Ranges, tolerance: float) -> None:
        super().__init__(problem, ranges, tolerance)
        self.pool = Pool(self.tuning)
        self._fresh = 0  # the current policy's episodes in the pool
        self._banked: GradientSums | None = None  # from its episodes that have left the pool
        self._longest_step = self._last_step = self.tuning.trust_region[1]

    def add(self, episodes: Episodes, policy: Parameters) -> None:
        self.pool.add(episodes, policy)
        self._fresh = min(self._fresh + len(episodes.lengths), len(self.pool))

    def on_new_policy(self) -> None:
        self._banked, self._fresh = None, 0
        self._longest_step = min(self.tuning.trust_growth * self._longest_step, self.tuning.trust_region[1])

    def on_futile_test(self) -> None:
        """Forecasts err most for long steps, so keep the next ones shorter."""
        self._longest_step = max(self.tuning.trust_shrink * self._last_step, self.tuning.trust_region[0])

    def plan(self, current: Parameters, threshold: float, max_episodes: int) -> Plan:
        problem, tuning = self.problem, self.tuning
        if len(self.pool) < tuning.min_planning_episodes // 2:
            return Plan(None, math.inf, tuning.min_planning_episodes)
        sample = self.pool.sample(problem.distribution, current)
        value_function = value.fit(problem, sample, tuning)
        scored = score(problem, current, sample, value_function(sample.episodes), tuning)
        sums = gradient_sums(scored, problem.learn_std, tuning).plus(self._banked)
        in_hand, forecast = float(sums.sizes.sum()), self._best_step(current, scored, sums.estimate())
        if forecast is None:
            return Plan(None, math.inf, self._request(in_hand / 2, sums))
        test_episodes = threshold / forecast.growth.max()
        if test_episodes > tuning.leeway * max_episodes:
            return Plan(None, test_episodes, self._request(in_hand, sums))
        # A noisy plan makes its test longer by about this share, which falls as 1 / episodes in hand.
        direction = forecast.direction
        lasting = tuning.lasting_noise if direction.coordinate is None else 1.0
        noise_share = max(lasting * direction.noise_share, (forecast.error / forecast.gain) ** 2)
        if (shortfall := tuning.planning_worth * noise_share * test_episodes / in_hand) > 1:
            more = in_hand * min(max(math.sqrt(shortfall) - 1, tuning.min_planning_growth), 1)
            return Plan(None, test_episodes, self._request(more, sums))
        self._last_step = forecast.length
        gain_variance = forecast.error**2 + (tuning.model_error * forecast.gain) ** 2
        confidence = min(max(forecast.variance / gain_variance, tuning.min_confidence), test_episodes)
        hints = value_function, forecast.loss_bound, forecast.growth, confidence
        return Plan(Proposal(forecast.candidate(current), direction.coordinate, *hints), test_episodes)

    def state(self) -> dict[str, Any]:
        return {
            "pool": self.pool.state(),
            "fresh": self._fresh,
            "banked": self._banked and self._banked._asdict(),
            "longest_step": self._longest_step,
            "last_step": self._last_step,
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.pool = Pool(self.tuning)
        for part in state["pool"]:
            self.pool.add(Episodes(**part["episodes"]), Parameters(**part["policy"]))
        self._fresh = min(state["fresh"], len(self.pool))
        self._banked = state["banked"] and GradientSums(**state["banked"])
        self._longest_step, self._last_step = state["longest_step"], state["last_step"]

    def _best_step(self, current: Parameters, scored: Scored, gradient: Gradient) -> Forecast | None:
        """Search along the steepest direction of each metric, if its slope is clearly positive."""
        tuning, directions = self.tuning, dict[bytes, Direction]()
        for risk_share in tuning.fisher_risk_shares:
            fisher = Fisher.of(scored, risk_share, tuning)
            direction = steepest(self.problem.update, current, gradient, fisher, tuning)
            if direction.slope > tuning.significance * direction.error:
                directions.setdefault(direction.vector.tobytes(), direction)  # the metrics may agree
        if not directions:
            return None
        rehearsal = Rehearsal(self.ranges, scored, self.tolerance, tuning)
        searches = (LineSearch(current, scored, each, rehearsal, tuning) for each in directions.values())
        forecasts = filter(None, (search.best(self._longest_step) for search in searches))
        return max(forecasts, key=lambda forecast: forecast.merit, default=None)

    def _request(self, wanted: float, sums: GradientSums) -> int:
        """How many episodes to ask for. If the pool has no room for them, bank its sums and empty it."""
        capacity, tuning = self.pool.capacity, self.tuning
        if self._fresh > tuning.full_share * capacity:
            self._banked, self.pool, self._fresh = sums if tuning.banking else None, Pool(tuning), 0
        return math.ceil(min(max(wanted, tuning.min_planning_episodes), capacity - self._fresh))
