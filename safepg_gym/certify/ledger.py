"""A run's record. It alone counts abandoned tests and gives out levels (part 4 of docs/guarantee.md)."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from safepg_gym.certify.guarantee import Guarantee
from safepg_gym.certify.ranges import NOTHING, Extremes, Ranges, Violation

SET_BY_HAND = "the weights that were set by hand"
_CAVEATS = {
    "refuted": "earlier updates rested on a {what}_range that was then exceeded",
    "env refused": "earlier updates rested on independent episodes, which a later replay refuted",
    "env changed": "the env has changed, and each update holds only for the env as it was during its test",
}


class Event(NamedTuple):
    """One of these kinds, with these details:

    - ``promised``: the fields of the ``Guarantee`` that governs tests from here on
    - ``accepted``: the fields of the update's record
    - ``abandoned``: ``reason``
    - ``seen``: the extremes of ``rewards`` and ``returns`` so far, and the returns' ``gamma`` and ``horizon``
    - ``refuted``: the fields of a ``Violation``
    - ``env changed``, ``env refused``: none; the second when a replay showed dependent episodes
    - ``weights set``: none; the policy was changed without a test
    """

    kind: str
    episodes: int  # the run's count when it happened
    details: dict[str, Any]  # plain values and arrays


class Ledger:
    """An append-only list of events. ``clock`` gives the run's count of episodes."""

    def __init__(self, clock: Callable[[], int] = int, events: Iterable[Event] = ()) -> None:
        self.clock, self.events = clock, list(events)
        self.listeners: list[Callable[[Event], None]] = []  # each is told of every new event
        self._by_kind: dict[str, list[Event]] = defaultdict(list)
        self._passed: tuple[Ranges, Extremes] | None = None  # the last check, which most others repeat

    def record(self, kind: str, /, **details: Any) -> None:
        if kind == "env changed":
            self._passed = None
        self.events.append(event := Event(kind, self.clock(), details))
        for listener in self.listeners:
            listener(event)

    def of(self, kind: str) -> list[Event]:
        # The index catches up here, so that Ctrl-C in `record` cannot part it from the list.
        for event in self.events[sum(map(len, self._by_kind.values())) :]:
            self._by_kind[event.kind].append(event)
        return self._by_kind[kind]

    def level(self, delta: float) -> float:
        """α = δ/((a + 1)(a + 2)) after a abandoned tests. Over a run these levels sum to δ."""
        abandoned = len(self.of("abandoned"))
        return delta / ((abandoned + 1) * (abandoned + 2))

    def check(self, ranges: Ranges, seen: Extremes) -> None:
        """Remember new extremes. One outside the ranges refutes them, and raises ``ValueError``."""
        if self._passed and self._passed[0] is ranges and self._passed[1].covers(seen):
            return
        known = self.extremes(ranges)
        violation, both = ranges.violation(seen), known.joined(seen)
        try:
            if violation:
                self.record("refuted", **violation._asdict())
        finally:  # not even Ctrl-C may keep the value from being remembered
            if both != known:
                self.record("seen", gamma=ranges.gamma, horizon=ranges.horizon, **both._asdict())
        if violation:
            raise _out_of_range(violation, "lies")
        self.require_unrefuted(ranges)
        self._passed = ranges, both

    def require_unrefuted(self, ranges: Ranges) -> None:
        if violation := ranges.violation(self.extremes(ranges)):
            raise _out_of_range(violation, "was seen earlier in this run,")

    def extremes(self, ranges: Ranges) -> Extremes:
        """Those seen so far; of returns, only under this discount and horizon.

        An env that changes is another task, and starts afresh, unless a range has ever been refuted.
        """
        found, is_forgetful = NOTHING, not self.of("refuted")
        for event in reversed(self.events):
            if event.kind == "env changed" and is_forgetful:
                break
            if event.kind != "seen":
                continue
            seen = event.details
            is_alike = (seen["gamma"], seen["horizon"]) == (ranges.gamma, ranges.horizon)
            found = found.joined(Extremes(seen["rewards"], seen["returns"] if is_alike else NOTHING.returns))
            if is_alike:
                break
        return found

    def guarantee(self, promise: Guarantee) -> Guarantee:
        """What holds for the whole run, if ``promise`` governs it from here on."""
        held, in_force, updates = promise, promise, 0
        for event in self.events:
            if event.kind == "promised":
                in_force = Guarantee(**event.details)
                # A test that was given a larger δ has had its chance to err, whatever came of it.
                held = replace(held, delta=max(held.delta, in_force.delta)) if in_force.scope else held
            elif event.kind == "accepted":
                held, updates = held.after(in_force), updates + 1
            elif event.kind in _CAVEATS and updates:
                caveat = _CAVEATS[event.kind].format(**event.details)
                held = held.after(replace(held, proved=event.kind == "env changed", caveats=(caveat,)))
            elif event.kind == "weights set":
                held, updates = replace(held, baseline=SET_BY_HAND), 0
        notes = (f"new updates are held to delta={promise.delta:.4g}",) * (held.delta > promise.delta)
        return replace(held, caveats=held.caveats + notes, updates=updates)


def _out_of_range(violation: Violation, verb: str) -> ValueError:
    what, value, (low, high) = violation
    return ValueError(
        f"A {'discounted ' * (what == 'return')}{what} of {value:.8g} {verb} outside {what}_range "
        f"({low:.8g}, {high:.8g}), on which the guarantee rests. Pass a {what}_range that always holds; "
        "or, if the env was at fault, mend it and start a new run."
    )
