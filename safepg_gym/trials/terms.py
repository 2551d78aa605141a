"""What a run of trials is to certify: one frozen record, checked once."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from safepg_gym import checks
from safepg_gym.certify.guarantee import OBSERVED_RANGE, Guarantee
from safepg_gym.certify.ranges import Range, Ranges
from safepg_gym.facts.describe import Facts
from safepg_gym.facts.task import UNOBSERVED, Task, range_assumptions, read_task
from safepg_gym.trials.limits import Limit

MAX_LIMITS = 100
INDEPENDENT = "episodes are independent of each other"


@dataclass(frozen=True)
class TrialGuarantee(Guarantee):
    limits: tuple[str, ...] = ()
    max_loss: float | None = None

    def __str__(self) -> str:
        limits = f" After each update, {'; and '.join(self.limits)}." * bool(self.limits)
        if self.max_loss is None:
            return super().__str__() + limits
        return (
            f"{super().__str__()}{limits} Separately, with probability at least 1 - {self.delta:.4g}, the "
            f"episodes of other parameters never fall more than {self.max_loss:g} in total behind the "
            "expected return of the original ones."
        )


@dataclass(frozen=True)
class Terms:
    delta: float
    tolerance: float
    limits: tuple[Limit, ...]
    gamma: float
    horizon: int  # 0 without an env, where it is not known
    reward_range: Range | None  # with no return_range either, the range is observed
    return_range: Range | None
    assumptions: tuple[str, ...]
    assume_independent: bool

    @classmethod
    def read(
        cls,
        facts: Sequence[Facts] | None,
        *,
        delta: float = 0.05,
        tolerance: float = 0.0,
        limits: Any = (),
        gamma: float | None = None,
        horizon: int | None = None,
        reward_range: Any = None,
        return_range: Any = None,
        assume_independent: bool = False,
    ) -> "Terms":
        """``facts`` describes each copy of the env; None stands for a rig that is not a Python object."""
        limits = tuple(limits) if isinstance(limits, Iterable) else () if limits is None else (limits,)
        if not all(isinstance(each, Limit) for each in limits) or len(limits) > MAX_LIMITS:
            raise ValueError(f"limits must be a list of at most {MAX_LIMITS} Limit objects, got {limits!r}.")
        if (tolerance := checks.number("tolerance", tolerance)) < 0:
            raise ValueError(f"tolerance must be 0 or more, got {tolerance:g}. It is the loss that may pass.")
        is_trusted = checks.flag("assume_independent", assume_independent) or facts is None
        task = _task(
            facts,
            None if gamma is None else checks.discount("gamma", gamma),
            None if horizon is None else checks.count("horizon", horizon),
            reward_range,
            return_range,
        )
        task = task._replace(assumptions=task.assumptions + (INDEPENDENT,) * is_trusted)
        terms = cls(checks.probability("delta", delta), tolerance, limits, *task, is_trusted)
        if not (terms.is_observed or terms.ranges.span > 0):
            raise ValueError(
                "The ranges leave no room for two returns to differ. Put low below high in each."
            )
        return terms

    @property
    def is_observed(self) -> bool:
        return not (self.reward_range or self.return_range)

    @property
    def ranges(self) -> Ranges:
        return Ranges(self.gamma, self.horizon or 1, self.reward_range, self.return_range)

    def with_range(self, bounds: Range | None, was_used: bool) -> "Terms":
        """With these bounds on the return, or observed ones. Earlier releases rest on the old range."""
        kept = [each for each in self.assumptions if was_used or not each.startswith("every ")]
        assumptions = (*range_assumptions(None, bounds, "as you stated"), *kept)
        return replace(self, reward_range=None, return_range=bounds, assumptions=assumptions)

    def promise(self, baseline: str, subject: str) -> TrialGuarantee:
        return TrialGuarantee(
            self.gamma,
            self.horizon,
            "run",
            self.delta,
            proved=not self.is_observed,
            tolerance=self.tolerance,
            caveats=(OBSERVED_RANGE,) * self.is_observed,
            assumptions=self.assumptions,
            baseline=baseline,
            subject=subject,
            limits=tuple(map(str, self.limits)),
        )


def _task(
    facts: Sequence[Facts] | None, gamma: float | None, horizon: int | None, rewards: Any, returns: Any
) -> Task:
    if words := [each for each in (rewards, returns) if isinstance(each, str)]:
        checks.choice("range (not a pair of numbers):", words[0], ["observed"])
        if rewards is not None and returns is not None:
            raise ValueError('An "observed" range takes no other range beside it. Pass only one.')
        task = read_task(facts, gamma, horizon, (UNOBSERVED, None), 1) if facts else Task(1, 0, None, None)
        return task._replace(reward_range=None)
    rewards = None if rewards is None else checks.interval("reward_range", rewards)
    returns = None if returns is None else checks.interval("return_range", returns)
    if facts:
        return read_task(facts, gamma, horizon, (rewards, returns) if rewards or returns else None, 1)
    if not returns or rewards or gamma is not None or horizon:
        raise ValueError(
            "Without an env only whole returns are seen. Pass return_range=(low, high), and leave out "
            "reward_range, gamma and horizon."
        )
    return Task(1, 0, None, returns, range_assumptions(None, returns, "as you stated"))
