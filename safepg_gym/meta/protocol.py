"""What a meta-optimizer is, and the records that it exchanges with the learning loop."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from safepg_gym.certify.guarantee import Guarantee
from safepg_gym.certify.ledger import Ledger
from safepg_gym.core.distributions import Parameters
from safepg_gym.core.episodes import Chunk
from safepg_gym.core.problem import Problem


def whole_chunk(chunk: Chunk) -> Chunk:
    return chunk


class Request(NamedTuple):
    episodes: int
    # Runs where the chunk was produced, maybe in another thread or process: it must be pure.
    summarize: Callable[[Chunk], Any] = whole_chunk
    # Why no further update is in reach, if so. It ends a `learn` that has no budget.
    exhausted: str | None = None


class Update(NamedTuple):
    parameters: Parameters
    batch_size: int
    step_size: float
    estimated_gain: float
    coordinate: int | None = None  # into theta.ravel(), then log std; None if several moved
    guaranteed_gain: float | None = None
    error_radius: float | None = None


class Status(NamedTuple):
    evidence: float = 0.0  # how far the next update has come, from 0 to 1
    level: float | None = None  # the failure probability that it must meet
    episodes_needed: float | None = None  # for it, in all
    clipped: float | None = None  # the share of its episodes so far that lay outside the observed window


class MetaOptimizer(ABC):
    """Chooses batch and step. The loop repeats ``request``, ``observe`` for each chunk, and ``decide``.

    A budget may cut a request short, so ``decide`` can follow fewer episodes than were asked for.
    ``meta_optimizer_kwargs`` arrive as keywords after ``problem``.
    """

    #: Whether ``learn()`` may go without a budget, because a request will in the end be ``exhausted``.
    stops_by_itself = False
    #: Whether the loop should check every feature against ``problem.feature_bound``.
    needs_bounded_features = False
    #: The compiled simulator works in this. Other collectors give float64.
    precision: type[np.floating] = np.float64

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.ledger = Ledger()  # the loop puts the run's own in its place

    @property
    def abandoned(self) -> int:
        """How many tests the run has dropped. Adding to it enters more in the ledger."""
        return len(self.ledger.of("abandoned"))

    @abandoned.setter
    def abandoned(self, total: int) -> None:
        for _ in range(total - self.abandoned):
            self.ledger.record("abandoned", reason="the meta-optimizer dropped it")

    @abstractmethod
    def request(self, parameters: Parameters) -> Request:
        """Say how many episodes to gather with the current policy."""

    @abstractmethod
    def observe(self, summary: Any) -> None:
        """Take in the next chunk's summary."""

    @abstractmethod
    def decide(self, parameters: Parameters) -> Update | None:
        """The update to apply now, if any."""

    @abstractmethod
    def interrupt(self) -> None:
        """Drop the evidence for the next update: an episode was thrown away, or the weights were set."""

    def abandon(self, reason: str) -> None:
        """How the loop calls ``interrupt``. Override it to give the ledger the reason."""
        self.interrupt()

    def forget(self) -> None:
        """Drop all that was learnt of the task, which has changed."""
        self.interrupt()

    def guarantee(self) -> Guarantee:
        return Guarantee(self.problem.gamma, self.problem.horizon)

    def status(self) -> Status:
        return Status()

    def state(self) -> dict[str, Any]:
        """What ``save`` keeps. Plain values and arrays stay readable when classes change."""
        return {name: value for name, value in vars(self).items() if name not in ("problem", "ledger")}

    def restore(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def inherit(self, previous: "MetaOptimizer") -> None:
        """Take over from one that was built for other settings. By default nothing carries over."""
        previous.abandon("a setting changed")
