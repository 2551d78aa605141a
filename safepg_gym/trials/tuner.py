"""Tune a controller's own parameters, and change them only on a certified gain."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from copy import copy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self, cast

import numpy as np

from safepg_gym import checks
from safepg_gym.progress import ProgressBar
from safepg_gym.propose.search import Search
from safepg_gym.rollouts.traces import is_same
from safepg_gym.trials import advice, storage
from safepg_gym.trials.comparison import MAX_EPISODES
from safepg_gym.trials.exposure import Exposure
from safepg_gym.trials.generations import Generations
from safepg_gym.trials.limits import Limit
from safepg_gym.trials.parameters import Space
from safepg_gym.trials.playing import Actor, as_env, facts_of
from safepg_gym.trials.referee import Outcome, Referee
from safepg_gym.trials.running import Runner
from safepg_gym.trials.terms import Terms, TrialGuarantee
from safepg_gym.trials.tickets import Desk, Order, Ticket


class Pacing(NamedTuple):
    """When a trial begins. One large release is far cheaper than several small ones, so it begins late."""

    search_ratio: float = 4.0  # once the search has cost so many times what the trial would
    margin: float = 2.1  # or once the budget holds no more than so many times the trial,
    least_search: float = 0.25  # if the search has had this share of it,
    generations: int = 10  # or so many generations for each parameter, and for one more
    patience: float = 3.0  # it is abandoned if its rest looks so many times as long as was planned


PACING = Pacing()


class Release(NamedTuple):
    parameters: dict[str, Any]
    episodes: int  # the run's count when it was certified
    gain: float  # the mean over the trial's pairs, which runs high
    interval: tuple[float, float]  # for the gain over the parameters before it
    pairs: int


class SafeTuner(Desk):
    """Searches the parameters of ``make_controller(**parameters)``, with no noise on its actions.

    With probability 1 − ``delta``, no change of ``parameters`` lowers the expected return or breaks a limit.
    Without an env, drive it by ``ask`` and ``tell``. docs/reference.md describes the keywords.
    """

    def __init__(
        self,
        make_controller: Callable[..., Any] | None,
        start: Mapping[str, Any],
        env: Any = None,
        *,
        scale: Mapping[str, Any] | None = None,
        bounds: Mapping[str, Any] | None = None,
        limits: Sequence[Limit] = (),
        max_loss: float | None = None,
        max_violations: int | None = None,
        delta: float = 0.05,
        tolerance: float = 0.0,
        gamma: float | None = None,
        horizon: int | None = None,
        reward_range: tuple[float, float] | str | None = None,
        return_range: tuple[float, float] | str | None = None,
        assume_independent: bool = False,
        n_jobs: int | None = None,
        seed: int | None = None,
    ) -> None:
        env = None if env is None else as_env(env)
        terms = Terms.read(
            None if env is None else facts_of(env),
            delta=delta,
            tolerance=tolerance,
            limits=limits,
            gamma=gamma,
            horizon=horizon,
            reward_range=reward_range,
            return_range=return_range,
            assume_independent=assume_independent,
        )
        self._begin(terms, Space(start, scale, bounds), max_loss, max_violations, seed)
        self._attach(make_controller, env, n_jobs)

    @property
    def parameters(self) -> dict[str, Any]:
        """The last certified set, or else the start."""
        return self._space.named(self._incumbent)

    @property
    def history(self) -> list[Release]:
        return [
            Release(
                self._space.named(each["point"]),
                episodes,
                each["gain"],
                tuple(each["interval"]),
                each["pairs"],
            )
            for _, episodes, each in self._ledger.of("accepted")
        ]

    @property
    def guarantee(self) -> TrialGuarantee:
        terms = self._referee.terms
        promise = terms.promise("your controller as you gave it", "the controller's expected return")
        is_void = self._ledger.of("refuted") or self._ledger.of("env changed")
        if self._max_loss is not None and is_void:
            caveat = "max_loss is not proved, since the range was exceeded or the env changed"
            promise = replace(promise, caveats=(*promise.caveats, caveat))
        return cast(
            TrialGuarantee,
            self._ledger.guarantee(replace(promise, max_loss=None if is_void else self._max_loss)),
        )

    @property
    def num_violations(self) -> int:
        """The episodes, of any parameters, that cost more than some limit's ``at_most``."""
        return self.exposure.violations

    @property
    def shortfall(self) -> float:
        """An estimate of the furthest that exploring has ever fallen, in total, behind the original."""
        return float(self.exposure.shortfall()[1].max(initial=0.0))

    def learn(
        self,
        total_episodes: int,
        on_release: Callable[[Release], Any] | None = None,
        progress_bar: bool = False,
    ) -> Self:
        """Run at most so many more episodes. A trial that they do not finish goes on in the next call."""
        budget, runner = checks.count("total_episodes", total_episodes, 0, MAX_EPISODES), self._runner
        if not runner:
            raise ValueError("This tuner has no env. Drive it by ask and tell, or give it one.")
        if self._out:
            raise ValueError("Some tickets are outstanding. Tell or lose each of them before calling learn.")
        self._ledger.require_unrefuted(self._referee.terms.ranges)
        first, self.stop_reason = self.num_episodes, "It was interrupted, or an episode failed."
        end, shown = first + budget - runner.player.needs_replay, len(self._ledger.of("accepted"))
        with runner.running(), ProgressBar("Tuning", budget) if progress_bar else nullcontext() as bar:
            while (left := end - self.num_episodes) > 0:
                if not self._is_checked:
                    if left < 2:
                        break
                    self._check(runner)
                elif not runner.run(min(self._batch_size(runner.workers), left), left, self._actor):
                    return self
                if on_release and len(self._ledger.of("accepted")) > shown:
                    shown += 1
                    on_release(self.history[-1])
                if bar and bar.is_due:
                    bar.show(self.num_episodes - first, self._status())
        self.stop_reason = f"The budget is spent. {self.outlook}"
        return self

    def ask(self, remaining: int | None = None) -> Ticket | None:
        """The next episode to run, or None if ``max_loss`` or ``max_violations`` has stopped the run.

        ``remaining`` is how many more episodes you mean to run. It lets the last trial begin in time.
        """
        self._ledger.require_unrefuted(self._referee.terms.ranges)
        order = self._ask(math.inf if remaining is None else checks.count("remaining", remaining))
        return order and self._ticket(order)

    @property
    def outlook(self) -> str:
        """What has been certified, and what the next release is expected to take."""
        referee, releases = self._referee, len(self._ledger.of("accepted"))
        done = f"Releases so far: {releases}." if releases else "Nothing is certified yet."
        pairs = self._generations.recent
        is_in_trial = referee.trial and len(referee.trial.pairs) >= len(pairs)
        if not (is_in_trial or pairs):
            rounds = self._generations.width * (4 - len(self._generations.screening))
            return f"{done} A forecast needs about {rounds:,} more episodes of search."
        remedy = "A longer search or another scale may help."
        return f"{done} {advice.more_episodes(referee, None if is_in_trial else pairs, remedy)}"

    def save(self, path: str | Path) -> None:
        """Write a JSON file that holds the whole run, outstanding tickets included."""
        fields = {
            "parameters": self.parameters,
            "guarantee": str(self.guarantee),
            "history": [release._asdict() for release in self.history],
            "space": self._space.fields,
            "terms": storage.terms_fields(self._referee.terms),
            "tuner": {name: getattr(self, f"_{name}") for name in _SAVED},
            "desk": self._state(),
            "generations": self._generations.fields,
            "exposure": self.exposure.fields,
        }
        storage.write(path, "SafeTuner", fields)

    @classmethod
    def load(
        cls,
        path: str | Path,
        make_controller: Callable[..., Any] | None = None,
        env: Any = None,
        *,
        limits: Sequence[Limit] | None = None,
        return_range: tuple[float, float] | None = None,
        max_violations: int | None = None,
        n_jobs: int | None = None,
    ) -> Self:
        """Go on where ``save`` left off. ``return_range`` replaces ranges that proved too narrow."""
        fields, self = storage.read(path, "SafeTuner"), cls.__new__(cls)
        terms, saved = storage.restored_terms(fields["terms"], limits, env is not None), fields["tuner"]
        if env is not None and not terms.horizon:
            raise ValueError(
                "This run had no env, so its returns may not be this env's. Go on by ask and tell."
            )
        self._begin(terms, Space(**fields["space"]), saved["max_loss"], max_violations, None)
        vars(self).update(
            {f"_{name}": saved[name] for name in _SAVED if name != "max_violations" or not max_violations}
        )
        self._restore(fields["desk"])
        self._generations = Generations.restored(
            self._new_search(), fields["generations"], 1 + len(terms.limits)
        )
        self.exposure = Exposure.restored(fields["exposure"])
        if return_range is not None:
            self._replace_range(checks.interval("return_range", return_range))
        self._attach(make_controller, None if env is None else as_env(env), n_jobs)
        return self

    # Setting up.

    def _begin(
        self, terms: Terms, space: Space, max_loss: Any, max_violations: Any, seed: int | None
    ) -> None:
        Desk.__init__(self, terms, seed)
        self._space, self._max_loss = space, None if max_loss is None else checks.number("max_loss", max_loss)
        self._max_violations = (
            None if max_violations is None else checks.count("max_violations", max_violations)
        )
        if self._max_loss is not None and terms.is_observed:
            raise ValueError('max_loss rests on the lowest possible return. State a range, not "observed".')
        if self._max_loss is not None and self._max_loss < terms.ranges.span:
            raise ValueError(
                f"max_loss={self._max_loss:g} is too small for one episode, which may lose up to "
                f"{terms.ranges.span:g}. Raise it to at least that, or state a tighter return_range."
            )
        if self._max_violations and not terms.limits:
            raise ValueError("max_violations counts the episodes that break a limit. Pass limits=[...] too.")
        self._search_seed, self._probe_seed = self._new_seed(), self._new_seed()
        self._probe: list[float] | None = None  # the original's result on that seed
        self._planned = 0.0  # the running trial's forecast, in pairs
        self._searched_from = 0  # the count of episodes when the last trial ended
        self._generations, self.exposure = Generations(self._new_search()), Exposure()
        self.stop_reason = ""

    def _new_search(self) -> Search:
        at_most, worst = np.reshape(
            [(each.at_most, each.cap) for each in self._referee.terms.limits], (-1, 2)
        ).T
        return Search(self._space.scaled_bounds, at_most, worst, self._search_seed)

    def _attach(self, make_controller: Any, env: Any, n_jobs: int | None) -> None:
        terms = self._referee.terms
        self._make, self._runner, self._is_checked = make_controller, None, terms.assume_independent
        if env is not None:
            if not callable(make_controller):
                raise ValueError(
                    "make_controller must be a function or class that takes the parameters by name."
                )
            self._runner = Runner(self, env, terms, n_jobs)
            self._example = Actor.of(_made(make_controller, self._space.named(self._space.start)))

    def _replace_range(self, bounds: tuple[float, float]) -> None:
        with self._abandoning():
            self._referee.gate.abandon("the range was replaced")
        terms = self._referee.terms.with_range(bounds, bool(self.history))
        self._referee, self.exposure.bound, self.exposure.bounded = Referee(terms, self._ledger), None, 0

    def _check(self, runner: Runner) -> None:
        """Check the controller and the env by replay, and that they are the ones that this run began with."""
        original = Order("", self._probe_seed, "old", self._space.start.tolist())
        row = runner.check(self._actor(original), self._probe_seed).row
        if self._probe and not is_same(np.array(row), np.array(self._probe)):
            raise ValueError(
                f"The starting parameters now give the return and costs {row} on a seed where they gave "
                f"{self._probe}, so the env or make_controller is not as it was. Restore it, "
                "or start a new tuner from this one's parameters."
            )
        self._probe, self._is_checked = row, True

    # Deciding what to run.

    @property
    def _incumbent(self) -> list[float]:
        accepted = self._ledger.of("accepted")
        return accepted[-1].details["point"] if accepted else self._space.start.tolist()

    def _ask(self, remaining: float = math.inf) -> Order | None:
        if self._max_violations and self.num_violations >= self._max_violations:
            self.stop_reason = f"{self.num_violations:,} episodes broke a limit, which is max_violations."
            return None
        return super()._ask(remaining)

    def _next(self, remaining: float) -> Order | None:
        generations, original, incumbent = self._generations, self._space.start.tolist(), self._incumbent
        if not self._referee.trial and not generations.seeds:
            self._consider_trial(remaining)
        if trial := self._referee.trial:
            points = [incumbent, trial.candidate]
        else:
            if generations.issued == len(generations.seeds) * generations.width:
                generations.begin_round(self._new_seed())
            scaled = generations.next_point
            points = [incumbent if scaled is None else self._space.point(scaled)]
        # A new point counts as another even if it equals the original, since its seed is not fresh.
        others = len(points) - (points[0] is incumbent and incumbent == original)
        if others and (cap := self._max_loss) is not None:
            bounds = self._referee.bounds
            if not self.exposure.allows(cap, bounds, self._referee.terms.delta, others):
                if not self._out and self.exposure.is_spent(cap, bounds, others):
                    self.stop_reason = f"One more episode might exceed max_loss={cap:g}. {self.outlook}"
                    return None
                return self._order("old", self._new_seed(), original)
        if trial:
            return self._order_pair(*points)
        order = self._order("old" if points[0] is incumbent else "new", generations.seeds[-1], points[0])
        generations.issue(order.id)
        return order

    def _consider_trial(self, remaining: float) -> None:
        pairs, searched = self._generations.recent, self.num_episodes - self._searched_from
        # A few pairs say little of rare events, so the worst is set aside, and limits are read hopefully.
        usual = sorted(pairs, key=lambda pair: pair[1][0] - pair[0][0])[len(pairs) >= 8 :]
        if sum(new[0] - old[0] for old, new in usual) <= 0:
            return
        hopeful = self._referee.forecast(usual, errors=2)
        cost = 2 * max([self._referee.forecast(usual)[0], *hopeful[1:]])
        # The forecast is rough, and a trial that does not fit goes on in the next call.
        if cost == math.inf or max(hopeful) > remaining:
            return
        is_due = remaining <= PACING.margin * cost + self._generations.wanted
        enough = PACING.generations * (len(self._space.start) + 1) * self._generations.width
        is_ripe = searched >= min(PACING.least_search * (searched + remaining), enough)
        is_cheap = searched >= PACING.search_ratio * max(cost, 2 * self._referee.forecast(pairs)[0])
        if (is_due and is_ripe) or is_cheap:
            self._open(self._space.point(self._generations.search.candidate), usual)
            self._planned = cost / 2

    def _after_pair(self) -> None:
        referee = self._referee
        assert referee.trial
        if not referee.is_certified:
            if not referee.is_futile(PACING.patience * self._planned):
                return
            self._generations.screening = referee.trial.pairs[:]
            referee.gate.abandon("it looked futile")
        elif self._runner and self._runner.has_changed():
            referee.gate.abandon("the env changed")
            self._ledger.record("env changed")
            self._probe, self._is_checked, self._generations.screening = None, False, []
        else:
            referee.release(point=referee.trial.candidate)
            self._generations.screening = []
        self._searched_from = self.num_episodes

    # Running it.

    def _order(self, policy: str, seed: int, point: list[float] | None = None) -> Order:
        order = super()._order(policy, seed, point)
        self.exposure.issue(order.id, policy == "old" and point == self._space.start.tolist())
        return order

    def _ticket(self, order: Order) -> Ticket:
        return Ticket(*order[:3], self._space.named(order.point))

    def _told(self, order: Order, outcome: Outcome | None) -> None:
        limits = self._referee.terms.limits
        costs = zip(outcome.costs if outcome else (), limits, strict=False)
        is_violation = any(cost > limit.at_most for cost, limit in costs)
        self.exposure.tell(order.id, self.num_episodes, outcome and outcome.value, is_violation)
        self._generations.tell(order.id, outcome and outcome.row, 1 + len(limits))

    def _recover(self, is_interrupted: bool) -> None:
        if is_interrupted:  # at any line, so the books may be half written
            self._generations.start_over()
        super()._recover(is_interrupted)
        self.exposure.give_up(waiting=[order.id for order in self._waiting])

    def _actor(self, order: Order) -> Actor:
        return self._example._replace(fresh=partial(_fresh, self._make, self._space.named(order.point)))

    def _batch_size(self, workers: int) -> int:
        if workers == 1:
            return 1
        size = (
            max(2 * workers, int(self._planned) // 8 * 2) if self._referee.trial else self._generations.wanted
        )
        # Even if every episode of a batch breaks a limit, they are not more than max_violations.
        return max(min(size, (self._max_violations or MAX_EPISODES) - self.num_violations), 1)

    def _status(self) -> str:
        phase = f"trial {self._referee.gate.progress:.0%}" if self._referee.trial else "searching"
        return f"{self.num_episodes:,} episodes, {len(self._ledger.of('accepted'))} releases, {phase}"


_SAVED = ("max_loss", "max_violations", "search_seed", "probe_seed", "probe", "planned", "searched_from")


def _made(make_controller: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    try:
        return make_controller(**{name: copy(value) for name, value in parameters.items()})
    except Exception as error:
        raise ValueError(
            f"make_controller raised {error!r} for {parameters}. It must take every parameter by name, "
            "and return a controller: pass your class, such as PID, and not an instance of it. If some "
            "values are not allowed, pass bounds."
        ) from error


def _fresh(make_controller: Callable[..., Any], parameters: dict[str, Any]) -> Callable[..., Any]:
    controller = _made(make_controller, parameters)
    return Actor.of(controller).fresh() if hasattr(controller, "predict") else controller
