"""What a meta-optimizer is, and the records that it exchanges with the learning loop."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from safepg_gym.meta.guarantee import Guarantee


class Parameters(NamedTuple):
    """All that learning may change in a policy."""

    theta: np.ndarray  # (outputs, features)
    std: np.ndarray | None  # (outputs,) for a Gaussian, None for a softmax

    def same_as(self, other: "Parameters") -> bool:
        if self.theta.tobytes() != other.theta.tobytes():
            return False
        return self.std is None or other.std is None or self.std.tobytes() == other.std.tobytes()

    @property
    def is_finite(self) -> bool:
        return math.isfinite(np.vdot(self.theta, self.theta))


class Chunk(NamedTuple):
    """Whole episodes of one policy, in the order in which they began; zeros follow an episode's end.

    A choice is what the policy drew: for a Gaussian the unclipped action's distance from the mean,
    in standard deviations; for a softmax the action, one-hot.
    """

    features: np.ndarray  # (steps, features, episodes)
    choices: np.ndarray  # (steps, outputs, episodes)
    rewards: np.ndarray  # (steps, episodes)
    lengths: np.ndarray  # (episodes,)


@dataclass(frozen=True)
class Problem:
    """What a meta-optimizer may know of the task and of the policy's form."""

    gamma: float
    horizon: int
    delta: float
    reward_range: tuple[float, float] | None  # widened to contain 0
    return_range: tuple[float, float] | None  # of the discounted return
    range_is_observed: bool = False
    update: str = "coordinate"
    learn_std: bool = False
    n_inputs: int = 1  # the leading features, from which the others are computed
    feature_bound: float = np.inf
    action_widths: tuple[float, ...] | None = None  # None for discrete actions
    true_gradient: Callable[..., np.ndarray] | None = field(default=None, compare=False)  # of theta, std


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
    #: How many tests it has dropped, over the whole run.
    abandoned = 0

    def __init__(self, problem: Problem) -> None:
        self.problem = problem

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

    def forget(self) -> None:
        """Drop all that was learnt of the task, which has changed."""
        self.interrupt()

    def guarantee(self) -> Guarantee:
        return Guarantee(self.problem.gamma, self.problem.horizon)

    def status(self) -> Status:
        return Status()

    def state(self) -> dict[str, Any]:
        """What ``save`` keeps. Plain values and arrays stay readable when classes change."""
        return {name: value for name, value in vars(self).items() if name != "problem"}

    def restore(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def inherit(self, previous: "MetaOptimizer") -> None:
        """Take over from one that was built for other settings. By default only its abandoned tests carry."""
        previous.interrupt()
        self.abandoned = previous.abandoned
