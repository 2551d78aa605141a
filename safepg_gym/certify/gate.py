"""The gate through which every change of policy passes: one candidate at a time, and its evidence."""

from typing import Generic, NamedTuple, TypeVar

import numpy as np

from safepg_gym.certify.ledger import Ledger
from safepg_gym.certify.ranges import Extremes, Ranges
from safepg_gym.certify.wealth import Wealth

GAIN = "gain"  # the claim that the candidate's return is no lower
Candidate = TypeVar("Candidate")


class Evidence(NamedTuple):
    """What some episodes say of a candidate."""

    extremes: Extremes
    samples: dict[str, np.ndarray]  # for each claim, (samples, bettors), in the order in which they began
    clipped: np.ndarray = np.zeros(0)  # (episodes,), the part of each return that a window left out


class Gate(Generic[Candidate]):
    """Accepts a candidate once each of its claims has reached the ledger's level (part 3 of the proof).

    A bad candidate has at least one false claim, so δ need not be split among them. The caller must fix the
    candidate before any of its evidence is seen, and hand over all of that evidence, in order.
    """

    def __init__(self, ledger: Ledger, ranges: Ranges, delta: float) -> None:
        self.ledger, self.ranges, self.delta = ledger, ranges, delta
        self.candidate: Candidate | None = None
        self.claims: dict[str, Wealth] = {}

    def open(self, candidate: Candidate, claims: dict[str, Wealth]) -> None:
        self.abandon("another candidate took its place")
        self.claims, self.candidate = claims, candidate

    def observe(self, evidence: Evidence) -> None:
        """Bet on the samples. If that fails, as for a value out of range, the test is abandoned."""
        try:
            self.ledger.check(self.ranges, evidence.extremes)
            for name, wealth in self.claims.items():
                wealth.bet(evidence.samples[name])
        except BaseException:
            self.abandon("its evidence could not be used")
            raise

    @property
    def level(self) -> float:
        return self.ledger.level(self.delta)

    @property
    def progress(self) -> float:
        """How far the weakest claim has come, from 0 to 1."""
        peak = min((wealth.peak for wealth in self.claims.values()), default=0.0)
        return min(peak / -float(np.log(self.level)), 1.0)

    @property
    def is_certified(self) -> bool:
        return bool(self.claims) and all(wealth.rejects_at(self.level) for wealth in self.claims.values())

    def accept(self) -> Candidate | None:
        """The candidate, if it is certified. That ends its test, at no cost to later ones."""
        if not self.is_certified:
            return None
        candidate, self.candidate, self.claims = self.candidate, None, {}
        return candidate

    def abandon(self, reason: str) -> None:
        if self.claims:
            try:
                self.ledger.record("abandoned", reason=reason)
            finally:
                self.candidate, self.claims = None, {}
