"""The one learning loop: ask how many episodes, gather them, hand them over, apply what comes back."""

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from typing import Any, NamedTuple, Protocol

import numpy as np

from safepg_gym.certify.guarantee import Guarantee
from safepg_gym.certify.ledger import SET_BY_HAND, Event, Ledger
from safepg_gym.certify.ranges import Extremes, Ranges
from safepg_gym.loop.watch import Watch
from safepg_gym.meta import registry
from safepg_gym.meta.betting import Betting
from safepg_gym.meta.protocol import MetaOptimizer, Parameters, Problem, Update
from safepg_gym.rollouts.collector import Collector, Meter, Reducer, Tally
from safepg_gym.rollouts.replay import NotIndependent, Replayer
from safepg_gym.rollouts.stream import Shown

# Rounding to float32 may take a feature past its bound by this share of it.
_ROUNDING = 1e-6
# An observed range grows to this many times what was seen, so that it seldom has to grow again.
_OBSERVED_MARGIN = 1.25
OUTDATED = "the env was edited"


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
    hidden: tuple[np.ndarray, ...] = ()  # the layers of a trained network, after it


class Weights(Protocol):
    def view(self) -> Parameters: ...

    def assign(self, parameters: Parameters) -> None: ...


class Observer(Protocol):
    has_on_update: bool
    window: int  # it wants the returns of so many recent episodes

    def on_request(self) -> None: ...

    def on_step(self, step: Shown) -> bool: ...

    def on_chunk(self, tally: Tally) -> None: ...

    def on_gathered(self) -> None: ...

    def on_decided(self, record: Record | None) -> None: ...


class Checkup(NamedTuple):
    """Each says whether the user's own code has edited the env."""

    before_update: Callable[[], bool]
    after_update: Callable[[], bool]


class Learner:
    """A run's state, less the policy: the meta-optimizer, the ledger, the counts and the watch on the env."""

    def __init__(
        self, kind: str | type[MetaOptimizer], options: dict[str, Any], problem: Problem, start: Parameters
    ) -> None:
        self._kind, self.meter, self.watch = kind, Meter(), Watch()
        self.ledger = Ledger(self._episodes)
        self._build(options, problem)
        self.assumptions: tuple[str, ...] = ()  # of the env and the settings now in force
        self.start_from(start)
        self._history: list[Record] = []
        self._is_gathering = False
        self._return_total, self._return_count = 0.0, 0

    @property
    def history(self) -> list[Record]:
        self._history += [
            Record(**event.details) for event in self.ledger.of("accepted")[len(self._history) :]
        ]
        return self._history

    def configure(self, options: dict[str, Any], problem: Problem) -> None:
        """Go on under new settings, keeping only the evidence that still holds."""
        old, old_options = self.meta.problem, self._options
        if self._widens(problem) and old.range_is_observed:
            problem = replace(problem, reward_range=old.reward_range)
        if (problem, options) == (old, old_options):
            self.meta.problem = problem
            return
        self._rebuild(options, problem)
        if (problem.gamma, problem.horizon) != (old.gamma, old.horizon):
            self.forget("the discount or the horizon changed")
        elif (replace(problem, delta=old.delta), options) != (old, old_options):
            self.meta.abandon("a setting changed")

    def start_from(self, parameters: Parameters) -> None:
        self._parameters = parameters.moved(0.0, 0.0)  # those under which the evidence was gathered

    def guarantee(self, policy: Weights, baseline: str) -> Guarantee:
        """The meta-optimizer's promise, weakened to what earlier updates were given."""
        held = self.ledger.guarantee(replace(self._promise(), baseline=baseline))
        is_as_left = policy.view().same_as(self._parameters)
        return held if is_as_left else replace(held, baseline=SET_BY_HAND, updates=0)

    def forget(self, reason: str) -> None:
        self.meta.abandon(reason)
        self.meta.forget()
        self._return_total, self._return_count = 0.0, 0

    def on_change(self, kind: str) -> None:
        """``kind`` is "env changed" or "weights set": nothing that was learnt of the task holds."""
        self.forget("the env changed" if kind == "env changed" else "the weights were set")
        self.watch.forget()
        self.ledger.record(kind)

    def run(
        self,
        policy: Weights,
        collector: Collector,
        observer: Observer,
        replayer: Replayer | None,
        checkup: Checkup,
    ) -> str | None:
        """Learn until the budget is spent (None), or the meta-optimizer sees no way on (its reason).

        It returns ``OUTDATED`` if the env has been edited, so that another collector may be needed.
        """
        has_budget = min(self.meter.episode_limit, self.meter.timestep_limit) < math.inf
        checks_features = self.meta.needs_bounded_features and not collector.keeps_feature_bound
        try:
            self._begin(policy, observer, replayer)
            while not collector.is_done:
                parameters = self._current(policy)
                if replayer and self.watch.is_due:
                    self._replay(replayer, parameters, observer)
                    collector.drop_episodes()
                    continue
                request = self.meta.request(parameters)
                if request.exhausted and not (has_budget and request.episodes):
                    return request.exhausted
                observer.on_request()
                self._is_gathering = True
                reduce = Reducer(request.summarize, self._ranges.gamma, observer.window, checks_features)
                for tally, summary in collector.collect(parameters, request.episodes, reduce):
                    self._take_in(tally, summary)
                    observer.on_chunk(tally)
                self._is_gathering = collector.has_episodes_under_way
                observer.on_gathered()
                update = self.meta.decide(parameters) if self._current(policy) is parameters else None
                if update and self._is_gathering:  # their rewards count, although they will be dropped
                    self._check(Extremes.of(collector.queued_rewards(), np.zeros(0)))
                is_edited = bool(update) and checkup.before_update()
                if update and (is_edited or (replayer and not self._confirm(policy, replayer, observer))):
                    update = None
                    self.ledger.record("abandoned", reason="the env or the weights changed during it")
                    collector.drop_episodes()
                observer.on_decided(update and self._apply(policy, update))
                if is_edited or (update and checkup.after_update()):
                    return OUTDATED
                if update and self.meter.is_spent:
                    break  # any episodes still under way are the old policy's
        except BaseException:
            # Episodes under way are lost, and long ones are the likeliest to be under way.
            self.meta.abandon("learning was cut off")
            raise
        finally:
            self._is_gathering = False
        return None

    def play(self, policy: Weights, collector: Collector, episodes: int, observer: Observer) -> None:
        """Run episodes that are counted and checked, but that no meta-optimizer sees."""
        observer.on_request()
        reduce = Reducer(len, self._ranges.gamma, observer.window, measures_features=False)
        for tally, _ in collector.collect(self._current(policy), episodes, reduce):
            self._check(tally.extremes)
            observer.on_chunk(tally)
        observer.on_gathered()

    def catch_up(self, policy: Weights, events: Sequence[Event]) -> None:
        """Take on what a killed process added to the ledger after this state was saved."""
        self.ledger.events += events
        if any(event.kind == "accepted" for event in events):
            last = self.history[-1]
            self._adopt(policy, Parameters(last.theta, last.std, tuple(last.hidden)))
            self.meter.timesteps = last.timesteps
        self.meter.episodes = max([self.meter.episodes, *(event.episodes for event in events)])
        abandoned = self.meta.abandoned
        self.meta.abandon("the process was killed")
        # The test under way had its chance to err, so it is paid for like any other that was dropped.
        if self.meta.guarantee().scope == "run" and self.meta.abandoned == abandoned:
            self.ledger.record("abandoned", reason="the process was killed")

    def state(self) -> dict[str, Any]:
        return {
            "meta": self.meta.state(),
            "episodes": self.meter.episodes,
            "timesteps": self.meter.timesteps,
            "events": [event._asdict() for event in self.ledger.events],
            "watch": self.watch.state(),
            "parameters": self._parameters._asdict(),
            "is_gathering": self._is_gathering,
            "return_total": self._return_total,
            "return_count": self._return_count,
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.meter, self.watch = Meter(state["episodes"], state["timesteps"]), Watch(**state["watch"])
        self.ledger.events += [Event(**event) for event in state["events"]]
        self.meta.restore(state["meta"])
        self._parameters = Parameters(**state["parameters"])
        self._return_total, self._return_count = state["return_total"], state["return_count"]
        if state["is_gathering"]:
            self.meta.abandon("it was saved in mid-episode")

    def _episodes(self) -> int:
        return self.meter.episodes

    def _build(self, options: dict[str, Any], problem: Problem) -> None:
        meta = registry.build(self._kind, problem, options)
        meta.ledger, self.meta, self._options = self.ledger, meta, options
        self._ranges = Ranges.of(problem)

    def _rebuild(self, options: dict[str, Any], problem: Problem) -> None:
        previous = self.meta
        self._build(options, problem)
        self.meta.inherit(previous)

    def _promise(self) -> Guarantee:
        promise = self.meta.guarantee()
        return replace(promise, assumptions=promise.assumptions + self.assumptions)

    def _begin(self, policy: Weights, observer: Observer, replayer: Replayer | None) -> None:
        """A range may exclude what was seen only if the env has since changed, so replay first."""
        if replayer and self.watch.is_stale and not self.meter.is_spent:
            self._replay(replayer, self._current(policy), observer)
        self._widen_observed(self.ledger.extremes(self._ranges))
        self.ledger.require_unrefuted(self._ranges)
        promise = asdict(self._promise())
        if [promise] != [event.details for event in self.ledger.of("promised")[-1:]]:
            self.ledger.record("promised", **promise)

    def _current(self, policy: Weights) -> Parameters:
        """The policy's weights; the same object as before, unless someone else has set them."""
        live = policy.view()
        if not live.same_as(self._parameters):
            self.meta.abandon("the weights were set")
            self.ledger.record("weights set")
            self._parameters = live.moved(0.0, 0.0)
            self._return_total, self._return_count = 0.0, 0
        return self._parameters

    def _confirm(self, policy: Weights, replayer: Replayer, observer: Observer) -> bool:
        parameters = self._parameters
        return self._replay(replayer, parameters, observer) and self._current(policy) is parameters

    def _replay(self, replayer: Replayer, parameters: Parameters, observer: Observer) -> bool:
        """Whether the env is as it was. Replays are counted, checked and shown like any other episodes."""
        try:
            is_same = self.watch.advance(replayer, parameters, self.meter.episodes)
        except BaseException as error:
            replayer.count(self.meter, None)
            if isinstance(error, NotIndependent):
                self.watch.forget()
                self.forget("a replay refused the env")
                self.ledger.record("env refused")
            raise
        if not is_same:
            self.on_change("env changed")
        try:
            self._check(replayer.take_extremes())
            observer.on_request()
            replayer.count(self.meter, observer.on_step)
        finally:
            replayer.count(self.meter, None)
        observer.on_gathered()
        return is_same

    def _take_in(self, tally: Tally, summary: Any) -> None:
        self._check(tally.extremes)
        if tally.largest_feature > (bound := self.meta.problem.feature_bound) * (1 + _ROUNDING):
            raise ValueError(
                f"A feature of size {tally.largest_feature:g} exceeds the bound {bound:g} "
                "that the paper's methods rest on. Widen the observation space or feature_bound."
            )
        self.meta.observe(summary)
        self._return_total += tally.discounted_total
        self._return_count += len(tally.lengths)

    def _check(self, seen: Extremes) -> None:
        self._widen_observed(seen)
        self.ledger.check(self._ranges, seen)

    def _widens(self, problem: Problem) -> bool:
        return problem.range_is_observed and not isinstance(self.meta, Betting)  # which has a window instead

    def _widen_observed(self, seen: Extremes) -> None:
        problem = self.meta.problem
        if self._widens(problem) and problem.reward_range and self._ranges.violation(seen):
            (low, high), (lowest, highest) = problem.reward_range, seen.rewards
            wider = min(low, _OBSERVED_MARGIN * lowest), max(high, _OBSERVED_MARGIN * highest)
            self._rebuild(self._options, replace(problem, reward_range=wider))
            self.meta.abandon("the observed range grew")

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
            update.parameters.theta,
            update.parameters.std,
            update.estimated_gain,
            update.guaranteed_gain,
            update.error_radius,
            self._return_total / self._return_count if self._return_count else None,
            update.parameters.hidden,
        )
        events = len(self.ledger.events)
        try:
            self.ledger.record("accepted", **record._asdict())
            self._adopt(policy, update.parameters)
        except BaseException:
            # Neither Ctrl-C nor a listener's error may part the weights from their record.
            if len(self.ledger.events) > events:
                self._adopt(policy, update.parameters)
            raise
        return record

    def _adopt(self, policy: Weights, parameters: Parameters) -> None:
        policy.assign(parameters)
        self._parameters, self._is_gathering = parameters, False
        self._return_total, self._return_count = 0.0, 0
