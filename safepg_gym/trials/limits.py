"""Limits on what an episode may cost, beside its return."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from safepg_gym import checks


@dataclass(frozen=True)
class Limit:
    """A new policy's expected cost must be at most ``at_most``, or no more than the old policy's.

    :param cost: A key of each step's ``info``, or a function of ``info``. An episode's cost is the sum over
        its steps, counted up to ``worst``.
    :param at_most: For a true-or-false cost, the chance that an episode has a violation.
    :param worst: 1 for a true-or-false cost. Any other cost needs it.
    """

    cost: str | Callable[[dict[str, Any]], Any]
    at_most: float
    worst: float | None = None

    def __post_init__(self) -> None:
        if not (isinstance(self.cost, str) or callable(self.cost)):
            raise ValueError(
                f"A limit's cost must be a key of info, or a function of info, got {self.cost!r}."
            )
        object.__setattr__(self, "at_most", checks.number("at_most", self.at_most))
        if self.worst is not None:
            object.__setattr__(self, "worst", checks.number("worst", self.worst))
        if not 0 <= self.at_most < self.cap:
            raise ValueError(
                f"at_most must be at least 0 and below worst ({self.cap:g}), got {self.at_most:g}. For a "
                "true-or-false cost it is a chance, such as 0.02. For any other cost, pass worst=... too."
            )

    @property
    def name(self) -> str:
        return self.cost if isinstance(self.cost, str) else getattr(self.cost, "__name__", "cost")

    @property
    def cap(self) -> float:
        return 1.0 if self.worst is None else self.worst

    def of_step(self, info: dict[str, Any]) -> float:
        try:
            value = info[self.cost] if isinstance(self.cost, str) else self.cost(info)
        except KeyError as error:
            raise ValueError(
                f"The limit {self.name!r} needs info[{error}] at every step, but this step's info has only "
                f"{list(info)}. Name one of those, or pass a function such as lambda info: info.get(key, 0)."
            ) from None
        return self.checked(value)

    def checked(self, value: Any) -> float:
        try:
            cost = float(value)
        except (TypeError, ValueError):
            cost = math.nan
        if not cost >= 0:
            raise ValueError(
                f"The cost {self.name!r} must be true, false or a number from 0 up, got {value!r}."
            )
        if self.worst is None and cost not in (0, 1):
            raise ValueError(
                f"The cost {self.name!r} was {cost:g}, which is neither true nor false. To limit how "
                "often it passes a threshold, give a function such as lambda info: info[key] > 2. To limit "
                "its sum over an episode, give worst=..., the most that one episode should count for."
            )
        return cost

    def __str__(self) -> str:
        if self.worst is None:
            what, most = f"the chance of an episode with {self.name!r}", f"{100 * self.at_most:g}%"
        else:
            what, most = f"the mean of {self.name!r} (up to {self.worst:g} an episode)", f"{self.at_most:g}"
        return f"{what} is {f'at most {most}, or ' * (self.at_most > 0)}no higher than before"


def told_costs(limits: Sequence[Limit], costs: Any) -> tuple[float, ...]:
    """An episode's costs, from a dict by name, a list in the limits' order, or the only limit's value."""
    names = [limit.name for limit in limits]
    if isinstance(costs, Mapping):
        checks.keywords("costs", costs, names)
        values = [costs[name] for name in names if name in costs] if len(set(names)) == len(names) else []
    else:
        values = [] if costs is None else list(costs) if isinstance(costs, list | tuple) else [costs]
    if len(values) != len(limits):
        raise ValueError(
            f"costs must hold one value for each of the limits {names}, got {costs!r}. "
            "Pass a list in that order, or a dict if their names differ."
        )
    return tuple(min(limit.checked(value), limit.cap) for limit, value in zip(limits, values, strict=True))
