"""The default proposer, which follows the policy gradient. See docs/planner.md."""

import math
from typing import Any

import numpy as np

from safepg_gym.certify.ranges import Ranges
from safepg_gym.core.distributions import Parameters
from safepg_gym.core.episodes import Episodes
from safepg_gym.core.network import Network, moments
from safepg_gym.core.problem import Problem
from safepg_gym.propose import critic, value
from safepg_gym.propose.directions import Direction, steepest
from safepg_gym.propose.fisher import Fisher
from safepg_gym.propose.gradient import Gradient, GradientSums, Scored, gradient_sums, score
from safepg_gym.propose.line_search import Forecast, LineSearch, stepped
from safepg_gym.propose.pool import Pool, Sample
from safepg_gym.propose.protocol import Plan, Proposal, Proposer
from safepg_gym.propose.rehearsal import Rehearsal
from safepg_gym.propose.window import windowed


class Planner(Proposer):
    def __init__(self, problem: Problem, ranges: Ranges, tolerance: float) -> None:
        super().__init__(problem, ranges, tolerance)
        self.pool = Pool(self.tuning)
        self._fresh = 0  # the current policy's episodes in the pool
        self._banked: GradientSums | None = None  # from its episodes that have left the pool
        self._longest_step = self._last_step = self.tuning.trust_region[1]
        self._critic: value.NeuralValue | None = None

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
        current = self._rescaled(current)
        sample = self.pool.sample(problem, current)
        value_function = self._fit_value(sample)
        scored = score(problem, current, sample, value_function(sample.episodes), tuning)
        sums = gradient_sums(scored, problem.learn_std, tuning).plus(self._banked)
        in_hand, ranges = float(sums.sizes.sum()), self.ranges
        if problem.range_is_observed:
            ranges = windowed(ranges, sample.episodes, scored.values, self.worst_reward, tuning)
        if (forecast := self._best_step(current, scored, sums.estimate(), ranges)) is None:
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
        candidate = stepped(current, direction, forecast.length)
        return Plan(Proposal(candidate, direction.coordinate, *hints, ranges.window), test_episodes)

    def state(self) -> dict[str, Any]:
        return {
            "pool": self.pool.state(),
            "fresh": self._fresh,
            "critic": self._critic and self._critic._asdict(),
            "banked": self._banked and self._banked._asdict(),
            "longest_step": self._longest_step,
            "last_step": self._last_step,
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.pool = Pool(self.tuning)
        for part in state["pool"]:
            self.pool.add(Episodes(**part["episodes"]), Parameters(**part["policy"]))
        self._fresh = min(state["fresh"], len(self.pool))
        self._critic = value.NeuralValue(**state["critic"]) if state.get("critic") else None
        self._banked = state["banked"] and GradientSums(**state["banked"])
        self._longest_step, self._last_step = state["longest_step"], state["last_step"]

    def _best_step(
        self, current: Parameters, scored: Scored, gradient: Gradient, ranges: Ranges
    ) -> Forecast | None:
        """Search along each direction whose slope is clearly positive."""
        tuning, found = self.tuning, self._directions(current, scored, gradient)
        if not (directions := [each for each in found if each.slope > tuning.significance * each.error]):
            return None
        longest = min(self._longest_step, tuning.window_step_length if ranges.window else math.inf)
        rehearsal = Rehearsal(ranges, scored, self.tolerance, tuning)
        searches = [LineSearch(current, scored, each, rehearsal, tuning) for each in directions]
        start = min(self._last_step, longest)
        least = tuning.contender_share * max(search.merit(start) for search in searches)
        contenders = [search for search in searches if search.merit(start) >= least]
        forecasts = filter(None, (search.best(start, longest) for search in contenders))
        return max(forecasts, key=lambda forecast: forecast.merit, default=None)

    def _fit_value(self, sample: Sample) -> value.ValueFunction | value.NeuralValue:
        """A window's width is the forecast's largest error, which repays the dearer fit."""
        if not (self.problem.network and self.problem.range_is_observed):
            return value.fit(self.problem, sample, self.tuning)
        self._critic = critic.fit(self.problem, sample, self._critic, self.tuning)
        return self._critic

    def _directions(self, current: Parameters, scored: Scored, gradient: Gradient) -> list[Direction]:
        """The steepest in the last layer by each metric, and the steepest in all layers."""
        problem, tuning = self.problem, self.tuning
        if problem.max_std and problem.learn_std:  # a std at its limit has no slope upwards
            is_free = (current.units < problem.max_std) | (gradient.means[:, -len(current.units) :] < 0)
            for each in gradient:
                each[..., -len(current.units) :] *= is_free
        directions: list[Direction] = []
        for risk_share in tuning.fisher_risk_shares:
            found = steepest(problem.update, current, gradient, Fisher.of(scored, risk_share, tuning), tuning)
            if not any(np.array_equal(found.vector, each.vector) for each in directions):
                directions.append(found)
        if (form := problem.network) and problem.update == "natural" and _uses_network(form, current):
            from safepg_gym.propose import network  # which loads PyTorch, and workers need not

            chosen = directions[0].lambda_index
            directions.append(network.steepest(form, current, scored, chosen, problem.learn_std, tuning))
        return directions

    def _rescaled(self, current: Parameters) -> Parameters:
        """While nothing reads the hidden layers, fit the first to the inputs. The policy stays the same."""
        network = self.problem.network
        if not network or _uses_network(network, current):
            return current
        centre, scale = moments(self.pool.first_features()[:, : network.n_inputs])
        weights, offsets, *rest = current.hidden
        sizes = np.sqrt(np.mean(weights**2, axis=0) * network.n_inputs)
        factors = self.tuning.input_spread / (sizes * scale)
        # Under a proved range the steps are few and long, and do better on units that are nearly linear.
        fitted = weights * (factors if self.problem.range_is_observed else np.minimum(factors, 1))
        return current._replace(hidden=(fitted, offsets - fitted @ centre[:, None], *rest))

    def _request(self, wanted: float, sums: GradientSums) -> int:
        """How many episodes to ask for. If the pool has no room for them, bank its sums and empty it."""
        capacity, tuning = self.pool.capacity, self.tuning
        if self._fresh > tuning.full_share * capacity:
            self._banked, self.pool, self._fresh = sums if tuning.banking else None, Pool(tuning), 0
        return math.ceil(min(max(wanted, tuning.min_planning_episodes), capacity - self._fresh))


def _uses_network(network: Network, policy: Parameters) -> bool:
    return bool(policy.theta[:, network.n_inputs : network.n_inputs + len(policy.hidden[-1])].any())
