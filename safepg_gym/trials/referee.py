"""Runs one trial at a time through the gate. It knows returns and costs, and nothing of envs or policies."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from safepg_gym.certify.gate import GAIN, Evidence, Gate
from safepg_gym.certify.ledger import Ledger
from safepg_gym.certify.paired import PRIOR, Mixture, lower_bound, paired_samples
from safepg_gym.certify.ranges import Extremes, Range
from safepg_gym.certify.wealth import STAKES
from safepg_gym.trials import forecast
from safepg_gym.trials.terms import Terms

Row = Sequence[float]  # an episode's return, then its costs
Pair = tuple[Row, Row]  # the old policy's, then the new one's
_WIDENING = 0.25  # of an observed range, on each side
# The share of wealth that follows the screening. A limit's few violations are a poorer guide than returns.
_TRUST_IN_GAIN, _TRUST_IN_LIMIT = 0.8, 0.6


class Outcome(NamedTuple):
    """What counts of one episode."""

    value: float  # the discounted return
    costs: tuple[float, ...] = ()
    rewards: Range = (0.0, 0.0)  # the lowest and the highest
    steps: int = 0
    total: float = 0.0  # the undiscounted return
    success: bool | None = None

    @property
    def row(self) -> list[float]:
        return [self.value, *self.costs]


class Trial(NamedTuple):
    candidate: Any
    bounds: Range  # of a return
    level: float
    priors: list[np.ndarray]  # for each claim, the gain's first
    pairs: list[Pair]

    @property
    def span(self) -> float:
        return self.bounds[1] - self.bounds[0]

    @property
    def gains(self) -> np.ndarray:
        returns = np.reshape([(old[0], new[0]) for old, new in self.pairs], (-1, 2)).clip(*self.bounds)
        return returns[:, 1] - returns[:, 0]

    def interval(self, pairs: int | None = None) -> Range:
        """For the gain, after so many pairs. Each end errs with probability at most ``level``."""
        gains = self.gains[:pairs]
        low = lower_bound(gains, self.span, self.level, self.priors[0][0])
        high = -lower_bound(-gains, self.span, self.level)
        return min(low, high), max(low, high)


class Referee:
    def __init__(self, terms: Terms, ledger: Ledger) -> None:
        self.terms, self.ledger = terms, ledger
        self._ranges = terms.ranges
        self._at_most = np.array([limit.at_most for limit in terms.limits])
        self._names = [GAIN, *(f"limit {number}" for number in range(len(terms.limits)))]
        self.gate: Gate[Trial] = Gate(ledger, self._ranges, terms.delta)

    @property
    def trial(self) -> Trial | None:
        return self.gate.candidate

    @property
    def bounds(self) -> Range:
        """Where a trial that began now would take returns to lie."""
        if not self.terms.is_observed:
            return self._ranges.bounds
        low, high = self.ledger.extremes(self._ranges).returns
        margin = _WIDENING * (high - low or abs(high) or 1)
        return (low - margin, high + margin) if low <= high else (-1, 1)

    def note(self, outcome: Outcome) -> None:
        """An episode outside the ranges ends the trial, and is an error if they were stated."""
        try:
            self.ledger.check(self.gate.ranges if self.trial else self._ranges, _extremes(outcome))
        except ValueError:
            self.gate.abandon("a return was out of range")
            if not self.terms.is_observed:
                raise

    def open(self, candidate: Any, screening: Sequence[Pair] = ()) -> None:
        """Begin a trial. ``screening`` only guides the stakes."""
        self.gate.abandon("another candidate took its place")
        self.resume(Trial(candidate, self.bounds, self.gate.level, self._priors(screening), []))

    def resume(self, trial: Trial) -> None:
        self.gate.ranges = (
            replace(self._ranges, returns=trial.bounds) if self.terms.is_observed else self._ranges
        )
        self.gate.open(trial, self._claims(trial.span, trial.priors))
        if trial.pairs:
            self._observe(trial, trial.pairs)

    def add(self, old: Row, new: Row) -> None:
        """The next pair in the order of issue. Both of its episodes must have been noted."""
        if trial := self.trial:
            self._observe(trial, [(old, new)])
            trial.pairs.append((old, new))

    @property
    def is_certified(self) -> bool:
        return self.gate.is_certified

    def release(self, **details: Any) -> None:
        """Record the certified candidate, before its trial ends, so that Ctrl-C in between loses nothing."""
        trial = self.trial
        assert trial and self.is_certified  # noqa: PT018
        summary = {"gain": float(trial.gains.mean()), "interval": trial.interval(), "pairs": len(trial.pairs)}
        self.ledger.record("accepted", **summary, **details)
        self.gate.accept()

    def forecast(self, pairs: Sequence[Pair], errors: float = 0.0) -> list[float]:
        """For each claim, the pairs that a new trial would need if these were typical of it.

        ``errors`` raises each mean by so many standard errors.
        """
        low, high = self.bounds
        return self._needs(self._claims(high - low, self._priors(pairs)), pairs, (low, high), errors)

    def remaining(self, errors: float = 0.0) -> list[float]:
        """Likewise for the rest of the running trial, judged by its own pairs."""
        assert self.trial
        return self._needs(self.gate.claims, self.trial.pairs, self.trial.bounds, errors)

    def is_futile(self, most: float) -> bool:
        """Whether even a hopeful reading needs over ``most`` more pairs. It looks ever more rarely."""
        count = len(self.trial.pairs) if self.trial else 0
        is_due = count >= 8 and count % (1 << (count.bit_length() - 3)) == 0
        return is_due and max(self.remaining(errors=3 if count < 32 else 2)) > most

    def _needs(
        self, claims: dict[str, Any], pairs: Sequence[Pair], bounds: Range, errors: float
    ) -> list[float]:
        if not len(pairs):
            return [math.inf] * len(claims)
        needs = []
        for wealth, samples in zip(claims.values(), self._samples(pairs, bounds), strict=True):
            rates = forecast.growth(samples + wealth.tolerance, wealth.loss_bounds, errors)
            is_done = wealth.rejects_at(self.gate.level)
            needs.append(0 if is_done else forecast.pairs_needed(wealth.scores, rates, self.gate.level))
        return needs

    def _observe(self, trial: Trial, pairs: Sequence[Pair]) -> None:
        returns = [row[0] for pair in pairs for row in pair]
        seen = self.ledger.extremes(self._ranges).rewards, (min(returns), max(returns))
        samples = self._samples(pairs, trial.bounds)
        self.gate.observe(Evidence(Extremes(*seen), dict(zip(self._names, samples, strict=True))))

    def _samples(self, pairs: Sequence[Pair], bounds: Range) -> list[np.ndarray]:
        table = np.array(pairs, float)
        table[..., 0] = table[..., 0].clip(*bounds)  # rounding may take a return just outside
        return paired_samples(table, self._at_most)

    def _claims(self, span: float, priors: list[np.ndarray]) -> dict[str, Any]:
        claims = [Mixture.split(np.array([span]), priors[0], self.terms.tolerance)]
        for limit, prior in zip(self.terms.limits, priors[1:], strict=True):
            claims.append(Mixture.split(np.array([limit.cap - limit.at_most, limit.cap]), prior))
        return dict(zip(self._names, claims, strict=True))

    def _priors(self, screening: Sequence[Pair]) -> list[np.ndarray]:
        low, high = self.bounds
        plain = [forecast.BLIND[None], *[np.ones((2, len(STAKES))) * PRIOR / 2] * len(self._at_most)]
        if not len(screening):
            return plain
        claims, samples = self._claims(high - low, plain).values(), self._samples(screening, (low, high))
        trusts = [_TRUST_IN_GAIN, *[_TRUST_IN_LIMIT] * len(self._at_most)]
        return [
            forecast.prior(forecast.growth(each + wealth.tolerance, wealth.loss_bounds), trust)
            for wealth, each, trust in zip(claims, samples, trusts, strict=True)
        ]


def _extremes(outcome: Outcome) -> Extremes:
    return Extremes(outcome.rewards, (outcome.value, outcome.value))
