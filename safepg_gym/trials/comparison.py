"""A sequential, paired verdict on two fixed policies."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from safepg_gym import checks
from safepg_gym.certify.paired import PRIOR, Mixture
from safepg_gym.progress import ProgressBar
from safepg_gym.trials import advice, storage
from safepg_gym.trials.limits import Limit
from safepg_gym.trials.playing import Actor, as_env, facts_of
from safepg_gym.trials.referee import Outcome, Referee, Trial
from safepg_gym.trials.running import Runner
from safepg_gym.trials.terms import Terms
from safepg_gym.trials.tickets import Desk, Order, Ticket, restored_trial
from safepg_gym.trials.verdict import Decision, Verdict

MAX_EPISODES = 10**7
_PILOT_EPISODES = 20  # that give an observed range its first guess


class Comparison(Desk):
    """``compare`` for a rig that is not a Python object: ``ask`` what to run, and ``tell`` the return."""

    def __init__(
        self,
        return_range: tuple[float, float] | str,
        *,
        delta: float = 0.05,
        tolerance: float = 0.0,
        limits: Sequence[Limit] = (),
        seed: int | None = None,
    ) -> None:
        terms = Terms.read(None, delta=delta, tolerance=tolerance, limits=limits, return_range=return_range)
        self._begin(terms, seed)

    def ask(self) -> Ticket | None:
        """The next episode to run, or None once the comparison is over."""
        return (order := self._ask()) and self._ticket(order)

    @property
    def verdict(self) -> Verdict:
        """What is known so far. Looking costs nothing."""
        trial, note = self._trial, ""
        if self._is_over and self._outcome == "undecided":
            note = f"The trial was abandoned: {self._ledger.of('abandoned')[-1].details['reason']}."
        elif self._outcome == "undecided" and self._referee.trial:
            remedy = "A tolerance would let it show that the new policy is not much worse."
            note = advice.more_episodes(self._referee, None, remedy)
        pairs = len(trial.pairs) if trial else 0
        gain = float(trial.gains.mean()) if trial and pairs else math.nan
        interval = trial.interval() if trial else (-math.inf, math.inf)
        trial = trial and trial._replace(pairs=trial.pairs[:])
        return Verdict(self._outcome, gain, interval, self.num_episodes, pairs, self._terms, trial, note)

    def save(self, path: str | Path) -> None:
        fields = {"outcome": self._outcome, "terms": storage.terms_fields(self._terms), "desk": self._state()}
        ended = self._trial and not self._referee.trial and self._trial._asdict()
        storage.write(path, "Comparison", fields | {"ended": ended})

    @classmethod
    def load(cls, path: str | Path) -> Self:
        fields, self = storage.read(path, "Comparison"), cls.__new__(cls)
        self._begin(storage.restored_terms(fields["terms"], None, has_env=False), None)
        self._restore(fields["desk"])
        self._outcome, self._trial = fields["outcome"], fields["ended"] and restored_trial(fields["ended"])
        if self._referee.trial:
            self._follow(self._referee.trial)
        return self

    def _begin(self, terms: Terms, seed: int | None) -> None:
        # One trial spends δ/2 on each direction. An observed range may need several, which halves each level.
        Desk.__init__(self, replace(terms, delta=terms.delta / 2) if terms.is_observed else terms, seed)
        self._terms = terms
        self._outcome: Decision = "undecided"
        self._trial: Trial | None = None  # the latest
        self._runner: Runner | None = None

    @property
    def _is_over(self) -> bool:
        abandoned = self._ledger.of("abandoned")
        may_restart = self._terms.is_observed and len(abandoned) == len(self._ledger.of("refuted"))
        return self._outcome != "undecided" or bool(abandoned and not may_restart)

    def _ask(self, remaining: float = math.inf) -> Order | None:
        return None if self._is_over else super()._ask(remaining)

    def _next(self, remaining: float) -> Order:
        if self._terms.is_observed and self.num_episodes < _PILOT_EPISODES:
            return self._order(("old", "new")[self._issued % 2], self._new_seed())
        if not self._referee.trial:
            self._open("new")
            self._follow(self._referee.trial)
        return self._order_pair()

    def _follow(self, trial: Any) -> None:
        """Bet on a loss of more than the tolerance, beside the gate's bets on a gain."""
        self._trial, tolerance = trial, self._terms.tolerance
        self._worse = Mixture.split(np.array([trial.span + tolerance]), PRIOR[None])
        if trial.pairs:
            self._worse.bet(-trial.gains[:, None] - tolerance)

    def _after_pair(self) -> None:
        trial = self._referee.trial
        assert trial
        (low, high), (old, new) = trial.bounds, trial.pairs[-1]
        loss = min(max(old[0], low), high) - min(max(new[0], low), high)
        self._worse.bet(np.array([[loss - self._terms.tolerance]]))
        if not (self._referee.is_certified or self._worse.rejects_at(trial.level)):
            return
        if self._runner and self._runner.has_changed():
            self._referee.gate.abandon("the env changed while it ran")
        elif self._referee.gate.accept():
            self._outcome = "better"
        else:
            self._outcome = "worse"
            self._referee.gate.abandon("the new policy is worse")

    def _take(self, order: Order, outcome: Outcome | None) -> None:
        try:
            super()._take(order, outcome)
        except ValueError:
            self._outcome = "undecided"  # a late episode may refute the range of a verdict already given
            if not self._ledger.of("abandoned"):
                self._ledger.record("abandoned", reason="a return was out of range")
            raise


def compare(
    old: Any,
    new: Any,
    env: Any,
    max_episodes: int = 2_000,
    *,
    delta: float = 0.05,
    tolerance: float = 0.0,
    limits: Sequence[Limit] = (),
    gamma: float | None = None,
    horizon: int | None = None,
    reward_range: tuple[float, float] | str | None = None,
    return_range: tuple[float, float] | str | None = None,
    deterministic: bool = True,
    assume_independent: bool = False,
    n_jobs: int | None = None,
    seed: int | None = None,
    progress_bar: bool = False,
) -> Verdict:
    """Run two policies in pairs until one is certified to be the better, or ``max_episodes`` are used.

    A policy is a function from one observation to one action, or anything with SB3's ``predict``. The chance
    of a false verdict is at most ``delta``. docs/reference.md describes the keywords.
    """
    budget, env = checks.count("max_episodes", max_episodes, 6, MAX_EPISODES), as_env(env)
    terms = Terms.read(
        facts_of(env),
        delta=delta,
        tolerance=tolerance,
        limits=limits,
        gamma=gamma,
        horizon=horizon,
        reward_range=reward_range,
        return_range=return_range,
        assume_independent=assume_independent,
    )
    deterministic = checks.flag("deterministic", deterministic)
    if any(isinstance(each, type) for each in (old, new)):
        raise ValueError("compare takes policies, not their classes. Pass an instance, as in PID(**gains).")
    actors = {"old": Actor.of(old, deterministic, env), "new": Actor.of(new, deterministic, env)}
    desk = Comparison.__new__(Comparison)
    desk._begin(terms, seed)
    runner = desk._runner = Runner(desk, env, terms, n_jobs)
    with runner.running(), ProgressBar("Comparing", budget) if progress_bar else nullcontext() as bar:
        for actor in () if terms.assume_independent else actors.values():
            runner.check(actor, desk._new_seed())
        budget -= runner.player.needs_replay  # for the replay before a verdict
        while not desk._is_over and (left := budget - desk.num_episodes) >= 2 - len(desk._waiting):
            count = 1 if runner.workers == 1 else max(2 * runner.workers, desk.num_episodes // 8 * 2)
            runner.run(min(count, left), left, lambda order: actors[order.policy])
            if bar and bar.is_due:
                bar.show(desk.num_episodes, _status(desk._referee))
    return desk.verdict


def _status(referee: Referee) -> str:
    return f"{referee.ledger.clock():,} episodes, {referee.gate.progress:.0%} of the evidence for a gain"
