"""What a proposer of policies is, and what it proposes."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np

from safepg_gym.certify.ranges import Ranges
from safepg_gym.core.distributions import Parameters
from safepg_gym.core.episodes import Episodes
from safepg_gym.core.problem import Problem
from safepg_gym.propose.tuning import Tuning
from safepg_gym.propose.value import NeuralValue, ValueFunction, restored


class Proposal(NamedTuple):
    """A candidate policy. All else is a hint: a good one shortens the test, and a bad one cannot void it."""

    parameters: Parameters
    coordinate: int | None = None  # the one weight that moved, if only one did
    value: ValueFunction | NeuralValue | None = None  # the guess that the hedge follows
    loss_bound: float | None = None  # B, at least the span of returns
    growth: np.ndarray | None = None  # of log wealth an episode, forecast for each stake
    confidence: float = 30.0  # how many of the test's own episodes that forecast is worth
    window: tuple[float, float] | None = None  # no hint: with an observed range, its margins about `value`

    def state(self) -> dict[str, Any]:
        parts = {"parameters": self.parameters._asdict(), "value": self.value and self.value._asdict()}
        return self._asdict() | parts

    @classmethod
    def restored(cls, state: dict[str, Any]) -> "Proposal":
        value = state["value"] and restored(state["value"])
        return cls(**state)._replace(parameters=Parameters(**state["parameters"]), value=value)


class Plan(NamedTuple):
    proposal: Proposal | None  # if one is ready to be tested
    test_episodes: float  # the forecast for the best step in sight; infinite if there is none
    more_episodes: int = 0  # to gather before planning again, if there is no proposal


class Proposer(ABC):
    """Chooses what ``"betting"`` tests next. It may use past episodes in any way."""

    tuning = Tuning()  # a script may replace this, to switch a heuristic off
    worst_reward = np.inf  # of the whole run, which an observed window must cover

    def __init__(self, problem: Problem, ranges: Ranges, tolerance: float) -> None:
        self.pose(problem, ranges, tolerance)

    def pose(self, problem: Problem, ranges: Ranges, tolerance: float) -> None:
        """Go on under other settings."""
        self.problem, self.ranges, self.tolerance = problem, ranges, tolerance

    @abstractmethod
    def add(self, episodes: Episodes, policy: Parameters) -> None:
        """Take in episodes that ``policy`` ran."""

    @abstractmethod
    def plan(self, current: Parameters, threshold: float, max_episodes: int) -> Plan:
        """``threshold`` is the log wealth that a test must reach, within ``max_episodes``."""

    def on_new_policy(self) -> None:  # noqa: B027
        """The current policy has changed."""

    def on_futile_test(self) -> None:  # noqa: B027
        """The last proposal was given up, as its test made too little headway."""

    def state(self) -> dict[str, Any]:
        """What ``save`` keeps, as plain values and arrays."""
        return {}

    def restore(self, state: dict[str, Any]) -> None:  # noqa: B027
        """The reverse of ``state``."""
