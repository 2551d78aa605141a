"""What exploring has cost, and whether one more episode keeps it within ``max_loss``."""

from collections import deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from safepg_gym.certify.paired import upper_bound
from safepg_gym.certify.ranges import Range

_PATIENCE = 30  # the original's episodes, before the run may conclude that more of them will not help


class Played(NamedTuple):
    episodes: int  # the run's count, with this one
    is_original: bool
    value: float | None  # None if it was lost
    is_violation: bool


@dataclass
class Exposure:
    """Part 4 of docs/trials-proof.md."""

    log: list[Played] = field(default_factory=list)
    violations: int = 0
    others: int = 0  # k: the episodes of other parameters, those under way included
    earned: float = 0.0  # S, of those that have a result
    unknown: int = 0  # those without one, which count at the lowest return
    # The original's episodes count in the order of issue, since the order of telling may follow the results.
    queue: deque[str] = field(default_factory=deque)
    results: dict[str, Any] = field(default_factory=dict)  # for each of the queue: [], or [its return]
    returns: list[float | None] = field(default_factory=list)
    bound: float | None = None  # Ū
    bounded: int = 0  # the returns that it rests on

    def issue(self, name: str, is_original: bool) -> None:
        if is_original:
            self.queue.append(name)
            self.results[name] = []
        else:
            self.others, self.unknown = self.others + 1, self.unknown + 1

    def tell(self, name: str, episodes: int, value: float | None, is_violation: bool) -> None:
        self.log.append(Played(episodes, name in self.results, value, is_violation))
        self.violations += is_violation
        if name in self.results:
            self.results[name] = [value]
            self._count_in_order()
        elif value is not None:
            self.earned += value
            self.unknown -= 1

    def give_up(self, waiting: list[str]) -> None:
        """Count as lost each of the original's episodes that has no result, and is not still to be run."""
        self.results = {name: self.results.get(name) or [None] * (name not in waiting) for name in self.queue}
        self._count_in_order()

    def allows(self, max_loss: float, bounds: Range, delta: float, episodes: int = 1) -> bool:
        """Whether (k + 1)·Ū − S − low ≤ max_loss. An older Ū still holds, so it is renewed at need."""
        low, high = bounds
        if self._worst(high if self.bound is None else self.bound, low, episodes) <= max_loss:
            return True
        if len(self.returns) > 1.03 * self.bounded:
            self.bound, self.bounded = upper_bound(self._returns(bounds), high, delta), len(self.returns)
        return self.bound is not None and self._worst(self.bound, low, episodes) <= max_loss

    def is_spent(self, max_loss: float, bounds: Range, episodes: int = 1) -> bool:
        """Whether even a Ū four times as tight would allow no further episode."""
        if self.bound is None or len(self.returns) < _PATIENCE:
            return False
        mean = float(self._returns(bounds).mean())
        return self._worst(mean + (self.bound - mean) / 4, bounds[0], episodes) > max_loss

    def shortfall(self) -> tuple[np.ndarray, np.ndarray]:
        """The run's count of episodes, and how far other parameters then trailed the original's mean."""
        known = [each for each in self.log if each.value is not None]
        originals = [each.value for each in known if each.is_original and each.value is not None]
        mean = float(np.mean(originals)) if originals else np.nan
        gaps = [0.0 if each.is_original else mean - (each.value or 0.0) for each in known]
        return np.array([each.episodes for each in known]), np.cumsum(gaps)

    @property
    def fields(self) -> dict[str, Any]:
        return vars(self) | {"queue": list(self.queue)}

    @classmethod
    def restored(cls, fields: dict[str, Any]) -> "Exposure":
        self = cls(**fields)
        self.log, self.queue = list(map(Played._make, self.log)), deque(self.queue)
        return self

    def _count_in_order(self) -> None:
        while self.queue and self.results[self.queue[0]]:
            self.returns += self.results.pop(self.queue.popleft())

    def _worst(self, bound: float, low: float, episodes: int) -> float:
        return (self.others + episodes) * bound - self.earned - (self.unknown + episodes) * low

    def _returns(self, bounds: Range) -> np.ndarray:
        """A lost episode counts at the highest return, which can only raise Ū."""
        return np.clip([bounds[1] if each is None else each for each in self.returns], *bounds)
