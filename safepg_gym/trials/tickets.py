"""Ask and tell: each episode is a ticket, and pairs count in the order in which they were issued."""

import hashlib
import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from safepg_gym import checks
from safepg_gym.certify.ledger import Event, Ledger
from safepg_gym.trials.limits import told_costs
from safepg_gym.trials.referee import Outcome, Pair, Referee, Row, Trial
from safepg_gym.trials.terms import Terms


class Ticket(NamedTuple):
    """One episode to run. ``tell`` takes the ticket, or just its ``id``."""

    id: str
    seed: int  # give episodes with one seed the same conditions, as far as the rig allows
    policy: str  # "old" for the policy in use, else "new"
    parameters: dict[str, Any] | None = None  # a tuner's


class Order(NamedTuple):
    """What is kept of a ticket until it is told."""

    id: str
    seed: int
    policy: str
    point: list[float] | None  # a tuner's parameters, flat


class Desk(ABC):
    """Hands out tickets and takes their results. ``Comparison`` and ``SafeTuner`` decide what to run."""

    def __init__(self, terms: Terms, seed: int | None) -> None:
        self.num_episodes = 0
        self._ledger = Ledger(lambda: self.num_episodes)
        self._referee = Referee(terms, self._ledger)
        entropy = None if seed is None else [checks.count("seed", seed, 0, 2**64), *b"trials"]
        self._rng, self._issued = np.random.default_rng(entropy), 0
        self._out: dict[str, Order] = {}
        self._waiting: list[Order] = []  # the second of a pair, until it is asked for
        self._pairs: deque[Sequence[str]] = deque()  # the running trial's: (old id, new id), oldest first
        self._rows: dict[str, Row | None] = {}  # for each ticket of those pairs, its result so far

    @property
    def outstanding(self) -> list[Ticket]:
        """The tickets that were asked for, and are neither told nor lost."""
        return [self._ticket(order) for order in self._out.values()]

    def tell(self, ticket: Ticket | str, episode_return: float, costs: Any = None) -> None:
        """Report an episode. ``costs`` has the episode's cost for each limit, by name or in order."""
        order, costs = self._find(ticket), told_costs(self._referee.terms.limits, costs)
        self._take(order, Outcome(checks.number("episode_return", episode_return), costs))

    def lose(self, ticket: Ticket | str) -> None:
        """Report that an episode has no result. Its trial is abandoned, since the result may be the cause."""
        self._take(self._find(ticket), None)

    @abstractmethod
    def _next(self, remaining: float) -> Order | None:
        """Decide on an episode; or on a pair, through ``_order_pair``."""

    @abstractmethod
    def _after_pair(self) -> None: ...

    def _told(self, order: Order, outcome: Outcome | None) -> None:  # noqa: B027
        """Called for every ticket, before its result is checked."""

    def _ask(self, remaining: float = math.inf) -> Order | None:
        if order := self._waiting.pop() if self._waiting else self._next(remaining):
            self._out[order.id] = order
        return order

    def _ticket(self, order: Order) -> Ticket:
        return Ticket(*order[:3])

    def _new_seed(self) -> int:
        return int(self._rng.integers(2**31))

    def _order(self, policy: str, seed: int, point: list[float] | None = None) -> Order:
        self._issued += 1
        mark = hashlib.sha256(repr((seed, policy, point)).encode()).hexdigest()[:6]
        return Order(f"{self._issued}-{mark}", seed, policy, point)

    def _open(self, candidate: Any, screening: Sequence[Pair] = ()) -> None:
        """Begin a trial, in which no earlier ticket counts."""
        self._pairs.clear()
        self._rows.clear()
        self._referee.open(candidate, screening)

    def _order_pair(self, old: list[float] | None = None, new: list[float] | None = None) -> Order:
        """Both policies on a fresh seed, in random order, so that a drifting plant favours neither."""
        seed, sides = self._new_seed(), [("old", old), ("new", new)]
        if self._rng.random() < 0.5:
            sides.reverse()
        first, second = (self._order(policy, seed, point) for policy, point in sides)
        self._pairs.append((first.id, second.id) if first.policy == "old" else (second.id, first.id))
        self._rows |= {first.id: None, second.id: None}
        self._waiting.append(second)
        return first

    def _find(self, ticket: Ticket | str) -> Order:
        name = ticket.id if isinstance(ticket, Ticket) else str(ticket).strip()
        if name not in self._out:
            raise ValueError(
                f"Ticket {name!r} is not outstanding: it was told before, belongs to another run, or was "
                "issued after the save that was loaded. Nothing has changed; see the attribute outstanding."
            )
        return self._out[name]

    def _take(self, order: Order, outcome: Outcome | None) -> None:
        with self._abandoning():
            del self._out[order.id]
            self.num_episodes += 1
            self._told(order, outcome)
            if outcome:
                self._referee.note(outcome)
            if order.id in self._rows and outcome:
                self._rows[order.id] = outcome.row
            elif order.id in self._rows:
                self._referee.gate.abandon("an episode was lost")
            while self._referee.trial and self._pairs and all(map(self._rows.get, self._pairs[0])):
                self._referee.add(*(self._rows.pop(name) for name in self._pairs.popleft()))  # type: ignore[arg-type]
                self._after_pair()

    def _recover(self, is_interrupted: bool) -> None:
        """After an error in the tickets' runner, none of them will be told."""
        self._referee.gate.abandon("an episode failed or was interrupted")
        for order in list(self._out.values()):
            self._take(order, None)

    @contextmanager
    def _abandoning(self) -> Iterator[None]:
        """A trial does not outlive an error, and its pairs do not outlive the trial."""
        try:
            yield
        except BaseException:
            self._referee.gate.abandon("an episode failed or was interrupted")
            raise
        finally:
            if not self._referee.trial:
                self._pairs.clear()
                self._rows.clear()

    def _state(self) -> dict[str, Any]:
        return {
            "episodes": self.num_episodes,
            "issued": self._issued,
            "generator": self._rng.bit_generator.state,
            "events": self._ledger.events,
            "out": list(self._out.values()),
            "waiting": self._waiting,
            "pairs": list(self._pairs),
            "rows": self._rows,
            "trial": self._referee.trial and self._referee.trial._asdict(),
        }

    def _restore(self, state: dict[str, Any]) -> None:
        self.num_episodes, self._issued = state["episodes"], state["issued"]
        self._rng.bit_generator.state = state["generator"]
        self._ledger = Ledger(self._ledger.clock, map(Event._make, state["events"]))
        self._referee = Referee(self._referee.terms, self._ledger)
        self._out = {order.id: order for order in map(Order._make, state["out"])}
        self._waiting = list(map(Order._make, state["waiting"]))
        self._pairs, self._rows = deque(state["pairs"]), state["rows"]
        if state["trial"]:
            self._referee.resume(restored_trial(state["trial"]))


def restored_trial(fields: dict[str, Any]) -> Trial:
    trial = Trial(**fields)
    return trial._replace(bounds=(trial.bounds[0], trial.bounds[1]), priors=list(map(np.array, trial.priors)))
