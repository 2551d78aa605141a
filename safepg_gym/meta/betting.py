"""The default meta-optimizer. It joins a proposer to a gate, and paces the two."""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from safepg_gym import blas, checks
from safepg_gym.certify.gate import GAIN, Evidence, Gate
from safepg_gym.certify.guarantee import OBSERVED_WINDOW, Guarantee
from safepg_gym.certify.ranges import Ranges
from safepg_gym.certify.samples import reweighted
from safepg_gym.certify.wealth import Wealth
from safepg_gym.core.distributions import Parameters
from safepg_gym.core.episodes import Chunk, Episodes, flatten
from safepg_gym.core.network import Network
from safepg_gym.meta.protocol import MetaOptimizer, Problem, Request, Status, Update
from safepg_gym.propose.planner import Planner
from safepg_gym.propose.protocol import Proposal, Proposer

# A return that the observed window clips by more than this share of its width abandons the test.
FAR_OUTSIDE = 0.5


@dataclass
class Planning:
    episodes: int = 0  # to gather for the proposer before it plans again


@dataclass
class Testing:
    episodes: int = 0  # to gather before the next look at whether the test is futile
    clipped: int = 0  # of the test's episodes so far, by the observed window


@dataclass
class Idle:
    episodes: int  # to let pass, only counted
    then: int  # those of the planning that follows


PHASES = {kind.__name__: kind for kind in (Planning, Testing, Idle)}


class Summary(NamedTuple):
    size: int
    for_proposer: tuple[Episodes, Parameters] | None = None  # the episodes, and the policy that ran them
    evidence: Evidence | None = None


def summarize(
    problem: Problem, ranges: Ranges, current: Parameters, proposal: Proposal | None, chunk: Chunk
) -> Summary:
    episodes, evidence = flatten(chunk), None
    if proposal and proposal.loss_bound:
        distribution = problem.distribution
        ranges = replace(ranges, window=proposal.window) if proposal.window else ranges
        with blas.one_thread():
            features = problem.features(current, proposal.parameters, episodes.features)
            move = distribution.move(current, proposal.parameters, episodes, features)
            values = proposal.value(episodes) if proposal.value else None
        ratios = distribution.ratios(move, episodes.choices)
        evidence = reweighted(ranges, episodes, ratios, proposal.loss_bound, values)
    compact = episodes._replace(features=episodes.features.astype(np.float32))
    return Summary(len(chunk.lengths), (compact, current), evidence)


def count_only(chunk: Chunk) -> Summary:
    return Summary(len(chunk.lengths))


class Betting(MetaOptimizer):
    """With probability 1 - delta, no update of the whole run lowers the return by more than ``tolerance``."""

    # The audit swaps these.
    make_proposer: Callable[[Problem, Ranges, float], Proposer] = Planner
    wealth_class: type[Wealth] = Wealth
    _proposer: Proposer
    _phase: Planning | Testing | Idle

    def __init__(self, problem: Problem, tolerance: float = 0.0, max_batch_size: int = 20_000) -> None:
        super().__init__(problem)
        self._tolerance = checks.number("tolerance", tolerance)
        if self._tolerance < 0:
            raise ValueError(
                f"tolerance is the loss allowed to one update: give 0 or more, not {tolerance!r}."
            )
        self._max_batch_size = checks.count("max_batch_size", max_batch_size)
        self.stops_by_itself = self._tolerance == 0
        self._ranges = Ranges.of(problem)
        self._current: Parameters | None = None
        self._start_afresh()

    def request(self, parameters: Parameters) -> Request:
        if self._current is None or not parameters.same_as(self._current):
            self.abandon("the weights were set")
            self._proposer.on_new_policy()
            self._current, self._since_update, self._phase = parameters, 0, Planning()
        if self._phase.episodes <= 0:
            self._phase = self._next_phase(parameters)
        exhausted = None
        if self._is_exhausted():
            exhausted = f"no further gain can be certified within {self._max_batch_size:,} episodes"
        reduce = partial(summarize, self._light_problem, self._ranges, parameters, self._gate.candidate)
        return Request(self._phase.episodes, count_only if type(self._phase) is Idle else reduce, exhausted)

    def observe(self, summary: Summary) -> None:
        if summary.evidence and self._gate.candidate:  # an earlier chunk may have ended the test
            self._gate.observe(summary.evidence)
            if self._gate.candidate.window:
                self._check_window(sum(self._gate.candidate.window), np.abs(summary.evidence.clipped))
        if summary.for_proposer:
            self._proposer.add(*summary.for_proposer)
        self._since_update += summary.size
        self._phase.episodes -= summary.size

    def decide(self, parameters: Parameters) -> Update | None:
        wealth, proposal = self._gate.claims.get(GAIN), self._gate.accept()
        if not (wealth and proposal):
            return None
        self._phase, self._since_update = Planning(), 0
        new = proposal.parameters
        change = np.append(new.theta - parameters.theta, np.log(new.units / parameters.units))
        change = np.concatenate([change, *map(np.ravel, map(np.subtract, new.hidden, parameters.hidden))])
        gain = wealth.totals.item() / wealth.count
        return Update(new, wealth.count, float(np.linalg.norm(change)), gain, proposal.coordinate)

    def abandon(self, reason: str) -> None:
        if type(self._phase) is Testing:
            self._phase = Planning()
        self._gate.abandon(reason)

    def interrupt(self) -> None:
        self.abandon("it was interrupted")

    def forget(self) -> None:
        self.abandon("the task changed")
        self._start_afresh()

    def guarantee(self) -> Guarantee:
        problem = self.problem
        caveats = (OBSERVED_WINDOW,) * problem.range_is_observed
        return Guarantee(
            problem.gamma, problem.horizon, "run", problem.delta, not caveats, self._tolerance, caveats
        )

    def status(self) -> Status:
        clipped = None
        if self.problem.range_is_observed and isinstance(self._phase, Testing) and self._gate.claims:
            clipped = self._phase.clipped / max(self._gate.claims[GAIN].count, 1)
        return Status(self._gate.progress, self._gate.level, self._forecast, clipped)

    def state(self) -> dict[str, Any]:
        proposal = self._gate.candidate
        return {
            "current": self._current and self._current._asdict(),
            "test": proposal and {"proposal": proposal.state(), "wealth": asdict(self._gate.claims[GAIN])},
            "proposer": self._proposer.state(),
            "phase": {"name": type(self._phase).__name__, "fields": asdict(self._phase)},
            "forecast": self._forecast,
            "since_update": self._since_update,
        }

    def restore(self, state: dict[str, Any]) -> None:
        self._current = state["current"] and Parameters(**state["current"])
        if test := state["test"]:
            self._gate.open(Proposal.restored(test["proposal"]), {GAIN: self.wealth_class(**test["wealth"])})
        self._proposer.restore(state["proposer"])
        self._phase = PHASES[state["phase"]["name"]](**state["phase"]["fields"])
        self._forecast, self._since_update = state["forecast"], state["since_update"]

    def inherit(self, previous: MetaOptimizer) -> None:
        assert isinstance(previous, Betting)
        self._current, self._proposer = previous._current, previous._proposer
        self._proposer.pose(self.problem, self._ranges, self._tolerance)
        self._forecast, self._since_update = previous._forecast, previous._since_update
        # The new settings may put a step within reach, so an idle spell ends.
        self._phase = Planning() if type(previous._phase) is Idle else previous._phase
        if previous._gate.candidate:
            self._gate.open(previous._gate.candidate, previous._gate.claims)

    @property
    def _light_problem(self) -> Problem:
        """Without what would make workers load PyTorch."""
        network = self.problem.network
        return replace(self.problem, network=Network(*network[:2])) if network else self.problem

    @cached_property
    def _gate(self) -> Gate[Proposal]:
        return Gate(self.ledger, self._ranges, self.problem.delta)

    def _start_afresh(self) -> None:
        self._proposer = self.make_proposer(self.problem, self._ranges, self._tolerance)
        self._phase = Planning()
        self._forecast = math.inf  # the episodes that the next update should take
        self._since_update = 0  # episodes

    def _next_phase(self, parameters: Parameters) -> Planning | Testing | Idle:
        tuning = self._proposer.tuning
        if isinstance(self._phase, Idle):
            return Planning(self._phase.then)
        if self._gate.candidate and self._is_futile():
            self._proposer.on_futile_test()
            self._gate.abandon("it looked futile")
        clipped = self._phase.clipped if isinstance(self._phase, Testing) and self._gate.candidate else 0
        if not self._gate.candidate:
            self._proposer.worst_reward = self.ledger.extremes(self._ranges).rewards[0]
            with blas.one_thread():
                plan = self._proposer.plan(parameters, -math.log(self._gate.level), self._max_batch_size)
            self._forecast = plan.test_episodes
            if not plan.proposal:
                # In a long drought only a budget keeps the run going, so plan ever more seldom.
                is_drought = self._since_update >= tuning.drought * self._max_batch_size
                more, skipped = plan.more_episodes, int(tuning.idle_share * self._since_update)
                return Idle(skipped, more) if is_drought else Planning(more)
            self._open(plan.proposal)
        # Requests shrink as the evidence nears its threshold, so that few episodes overshoot it.
        left = min(self._episodes_left(), self._forecast)
        wanted = max(
            tuning.request_share * left, tuning.min_request_share * self._forecast, tuning.min_request
        )
        room = self._max_batch_size - self._gate.claims[GAIN].count
        return Testing(max(math.ceil(min(wanted, room)), 1), clipped)

    def _check_window(self, width: float, clipped: np.ndarray) -> None:
        assert isinstance(self._phase, Testing)
        self._phase.clipped += int(np.count_nonzero(clipped > 1e-9 * width))
        if clipped.max() > FAR_OUTSIDE * width:
            self.abandon("a return lay far outside the observed window")

    def _open(self, proposal: Proposal) -> None:
        if bool(proposal.window) != self.problem.range_is_observed:
            raise ValueError('A proposal needs a window if, and only if, a range is "observed".')
        span = replace(self._ranges, window=proposal.window).span
        loss_bound = proposal.loss_bound or self._proposer.tuning.default_loss_bound * span
        if self.problem.max_std:
            std = np.minimum(proposal.parameters.units, self.problem.max_std)
            proposal = proposal._replace(parameters=proposal.parameters._replace(std=std))
        hint = None if proposal.growth is None else proposal.growth * proposal.confidence
        wealth = self.wealth_class.start(loss_bound, tolerance=self._tolerance, hint=hint)
        self._gate.open(proposal._replace(loss_bound=loss_bound), {GAIN: wealth})

    def _episodes_left(self) -> float:
        assert self._gate.candidate
        wealth = self._gate.claims[GAIN]
        growth = wealth.scores.max() / (self._gate.candidate.confidence + wealth.count)
        return (-math.log(self._gate.level) - wealth.log_wealths.item()) / growth if growth > 0 else math.inf

    def _is_exhausted(self) -> bool:
        if self._gate.candidate and self._gate.claims[GAIN].count:
            return False
        tuning = self._proposer.tuning
        is_in_sight = self._gate.candidate or self._forecast < tuning.in_sight * self._max_batch_size
        return self._since_update >= self._max_batch_size * (tuning.drought if is_in_sight else 1)

    def _is_futile(self) -> bool:
        count, forecast, tuning = self._gate.claims[GAIN].count, self._forecast, self._proposer.tuning
        grace = tuning.window_grace_episodes if self.problem.range_is_observed else tuning.grace_episodes
        is_judged = count >= max(tuning.grace_share * forecast, grace)
        return (
            is_judged and self._episodes_left() > tuning.patience * forecast
        ) or count >= self._max_batch_size
