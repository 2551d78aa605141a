"""The one learning loop: ask how many episodes, gather them, hand them over, apply what comes back."""

import math
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

import numpy as np

from safepg_gym.meta import registry
from safepg_gym.meta.guarantee import Guarantee
from safepg_gym.meta.protocol import MetaOptimizer, Parameters, Problem, Update
from safepg_gym.rollouts.collector import Collector, Meter, Reducer, Tally

# Rounding to float32 may take a value past its bound by this share of the bound, up to that of the range.
_ROUNDING, _LARGEST_SLACK = 1e-6, 1e-3
# An observed range grows to this many times what was seen, so that it seldom has to grow again.
_OBSERVED_MARGIN = 1.25


class Record(NamedTuple):
    """One applied update. The totals count the whole run, across ``learn`` calls and files."""

    episodes: int
    timesteps: int
    batch_size: int
    step_size: float
    coordinate: int | None
    theta: np.ndarray
    std: np.ndarray | None
    estimated_gain: float
    guaranteed_gain: float | None
    error_radius: float | None
    mean_return: float | None  # discounted, of the policy before this update


class Weights(Protocol):
    def view(self) -> Parameters: ...

    def assign(self, parameters: Parameters) -> None: ...


class Observer(Protocol):
    window: int  # it wants the returns of so many recent episodes

    def on_request(self) -> None: ...

    def on_chunk(self, tally: Tally) -> None: ...

    def on_gathered(self) -> None: ...

    def on_decided(self, record: Record | None) -> None: ...


class Learner:
    """A run's state, less the policy: the meta-optimizer, the history and the counts."""

    def __init__(self, kind: str | type[MetaOptimizer], options: dict[str, Any], problem: Problem) -> None:
        self._kind, self._options = kind, options
        self.meta = registry.build(kind, problem, options)
        self.meter = Meter()
        self.history: list[Record] = []
        self.abandoned: list[int] = []  # the episode count at each abandoned test
        self._parameters: Parameters | None = None  # those under which the evidence was gathered
        self._is_gathering = False
        self._earlier_promises: list[Guarantee] = []
        self._is_used = False  # whether the present promise has governed any decision
        self._return_total, self._return_count = 0.0, 0

    def configure(self, options: dict[str, Any], problem: Problem) -> None:
        """Go on under new settings, keeping only the evidence that still holds."""
        old, old_options = self.meta.problem, self._options
        if problem.range_is_observed and old.range_is_observed:
            problem = replace(problem, reward_range=old.reward_range)
        if (problem, options) == (old, old_options):
            self.meta.problem = problem
            return
        promise = self.meta.guarantee()
        self._rebuild(options, problem)
        if self._is_used and promise != self.meta.guarantee():
            self._earlier_promises.append(promise)
            self._is_used = False
        if (problem.gamma, problem.horizon) != (old.gamma, old.horizon):
            self.forget()
        elif (replace(problem, delta=old.delta), options) != (old, old_options):
            self.interrupt()

    def guarantee(self) -> Guarantee:
        """The meta-optimizer's promise, weakened to what the updates under earlier settings were given."""
        promise = self.meta.guarantee()
        for earlier in self._earlier_promises:
            promise = promise.after(earlier)
        return promise

    def interrupt(self) -> None:
        self.meta.interrupt()
        self._note_abandoned()

    def forget(self) -> None:
        self.meta.forget()
        self._note_abandoned()
        self._return_total, self._return_count = 0.0, 0

    def run(self, policy: Weights, collector: Collector, observer: Observer) -> str | None:
        """Learn until the budget is spent (None), or the meta-optimizer sees no way on (its reason)."""
        has_budget = min(self.meter.episode_limit, self.meter.timestep_limit) < math.inf
        checks_features = self.meta.needs_bounded_features and not collector.keeps_feature_bound
        gamma = self.meta.problem.gamma
        returns_wanted = collector.chunk_size if self.meta.problem.return_range else observer.window
        try:
            while not collector.is_done:
                parameters = self._current(policy)
                request = self.meta.request(parameters)
                self._note_abandoned()
                if request.exhausted and not (has_budget and request.episodes):
                    return request.exhausted
                observer.on_request()
                self._is_gathering = self._is_used = True
                reduce = Reducer(request.summarize, gamma, returns_wanted, checks_features)
                for tally, summary in collector.collect(parameters, request.episodes, reduce):
                    self._check(tally)
                    self.meta.observe(summary)
                    self._return_total += tally.discounted_total
                    self._return_count += len(tally.lengths)
                    observer.on_chunk(tally)
                self._is_gathering = collector.has_episodes_under_way
                observer.on_gathered()
                update = self.meta.decide(parameters) if self._current(policy) is parameters else None
                observer.on_decided(update and self._apply(policy, update))
                if update and self.meter.is_spent:
                    break  # any episodes still under way are the old policy's
        except BaseException:
            # Episodes under way are lost, and long ones are the likeliest to be under way.
            self.interrupt()
            raise
        finally:
            self._is_gathering = False
        return None

    def state(self) -> dict[str, Any]:
        return {
            "meta": self.meta.state(),
            "counts": (self.meter.episodes, self.meter.timesteps),
            "history": [record._asdict() for record in self.history],
            "abandoned": self.abandoned,
            "parameters": self._parameters and tuple(self._parameters),
            "is_gathering": self._is_gathering,
            "earlier_promises": [vars(promise) for promise in self._earlier_promises],
            "is_used": self._is_used,
            "returns": (self._return_total, self._return_count),
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.meta.restore(state["meta"])
        self.meter = Meter(*state["counts"])
        self.history = [Record(**record) for record in state["history"]]
        self.abandoned = state["abandoned"]
        self._parameters = state["parameters"] and Parameters(*state["parameters"])
        self._return_total, self._return_count = state["returns"]
        self._earlier_promises = [Guarantee(**promise) for promise in state["earlier_promises"]]
        self._is_used = state["is_used"]
        if state["is_gathering"]:
            self.interrupt()

    def _rebuild(self, options: dict[str, Any], problem: Problem) -> None:
        meta = registry.build(self._kind, problem, options)
        meta.inherit(self.meta)
        self.meta, self._options = meta, options

    def _current(self, policy: Weights) -> Parameters:
        """The policy's weights; the same object as before, unless someone else has set them."""
        live = policy.view()
        if self._parameters is None or not live.same_as(self._parameters):
            self.interrupt()
            self._parameters = Parameters(live.theta.copy(), None if live.std is None else live.std.copy())
            self._return_total, self._return_count = 0.0, 0
        return self._parameters

    def _apply(self, policy: Weights, update: Update) -> Record:
        if not update.parameters.is_finite:
            raise ValueError(
                "The step overflowed to NaN or infinity, and was not applied. Use a smaller step_size."
            )
        record = Record(
            self.meter.episodes,
            self.meter.timesteps,
            update.batch_size,
            update.step_size,
            update.coordinate,
            *update.parameters,
            update.estimated_gain,
            update.guaranteed_gain,
            update.error_radius,
            self._return_total / self._return_count if self._return_count else None,
        )
        try:
            self.history.append(record)
            policy.assign(update.parameters)
        except KeyboardInterrupt:
            # Ctrl-C must not part the weights from their record.
            if self.history and self.history[-1] is record:
                policy.assign(update.parameters)
            raise
        self._parameters = update.parameters
        self._is_gathering = False
        self._return_total, self._return_count = 0.0, 0
        return record

    def _note_abandoned(self) -> None:
        self.abandoned += [self.meter.episodes] * (self.meta.abandoned - len(self.abandoned))

    def _check(self, tally: Tally) -> None:
        problem = self.meta.problem
        lowest, highest, bounds = tally.lowest_reward, tally.highest_reward, problem.reward_range
        if bounds and (stray := _stray(lowest, highest, bounds)) is not None:
            if not problem.range_is_observed:
                raise self._refuted("reward", stray, bounds)
            wider = min(bounds[0], _OBSERVED_MARGIN * lowest), max(bounds[1], _OBSERVED_MARGIN * highest)
            self._rebuild(self._options, replace(problem, reward_range=wider))
            self.interrupt()
        returns, bounds = tally.discounted_returns, problem.return_range
        if bounds and (stray := _stray(returns.min(), returns.max(), bounds)) is not None:
            raise self._refuted("return", stray, bounds)
        if tally.largest_feature > problem.feature_bound * (1 + _ROUNDING):
            raise ValueError(
                f"A feature of size {tally.largest_feature:g} exceeds the bound {problem.feature_bound:g} "
                "that the paper's methods rest on. Widen the observation space or feature_bound."
            )

    def _refuted(self, what: str, value: float, bounds: tuple[float, float]) -> ValueError:
        """The error for a value out of range. Updates that rested on that range lose their proof."""
        if self.history:
            caveat = f"earlier updates rested on a {what}_range that was then exceeded"
            self._earlier_promises.append(replace(self.meta.guarantee(), proved=False, caveats=(caveat,)))
        return ValueError(
            f"A {'discounted ' * (what == 'return')}{what} of {value:.8g} lies outside {what}_range "
            f"({bounds[0]:.8g}, {bounds[1]:.8g}), on which the guarantee rests. "
            f"Pass a {what}_range that always holds."
        )


def _stray(lowest: float, highest: float, bounds: tuple[float, float]) -> float | None:
    low, high = bounds
    slack = min(_ROUNDING * max(high, -low), _LARGEST_SLACK * (high - low))
    return lowest if lowest < low - slack else highest if highest > high + slack else None
