"""``EvalCallback``, with a best model that changes only on a certified gain."""

import math
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback
from stable_baselines3.common.vec_env import unwrap_vec_normalize

from safepg_gym import checks
from safepg_gym.certify.guarantee import Guarantee
from safepg_gym.certify.ledger import Ledger
from safepg_gym.trials import advice
from safepg_gym.trials.batches import BatchPlayer, OutOfSteps, Script, batch_facts, frozen
from safepg_gym.trials.limits import Limit
from safepg_gym.trials.playing import borrowed_generators
from safepg_gym.trials.referee import Outcome, Pair, Referee
from safepg_gym.trials.snapshots import Snapshot
from safepg_gym.trials.terms import Terms

_FINALISTS = 3  # the best snapshots that are kept for a last, longer screening
_MOST_SCREENING = 100  # episodes for each of them
_MARGIN = 1.5  # on a trial's forecast length
_FEWEST_PAIRS, _RESERVED_PAIRS = 6, 12  # the shortest trial at the default δ, and a gain of half the span's
_LARGEST_RESERVE = 0.7  # of the budget
_SMALL_GAIN = 0.05  # of the gain so far. An early release must leave enough to certify this much more.


class ModelRelease(NamedTuple):
    timesteps: int  # the learner's, when the released model was copied
    episodes: int  # the callback's, when it was certified
    gain: float  # the mean over the trial's pairs, which runs high
    interval: tuple[float, float]
    pairs: int


class CertifiedEvalCallback(EvalCallback):
    """Evaluates as ``EvalCallback`` does, but replaces ``best_model.zip`` only after a paired trial.

    With probability 1 − ``delta``, no replacement lowers the expected return or breaks a limit. Evaluations
    and trials together take at most ``share`` of the training budget in steps, so some evaluations may be
    skipped. docs/reference.md describes the keywords.
    """

    def __init__(
        self,
        eval_env: Any,
        callback_on_new_best: BaseCallback | None = None,
        callback_after_eval: BaseCallback | None = None,
        n_eval_episodes: int = 5,
        eval_freq: int = 10_000,
        log_path: str | None = None,
        best_model_save_path: str | None = None,
        deterministic: bool = True,
        render: bool = False,
        verbose: int = 1,
        warn: bool = True,
        *,
        share: float = 0.25,
        delta: float = 0.05,
        tolerance: float = 0.0,
        limits: Sequence[Limit] = (),
        gamma: float | None = None,
        horizon: int | None = None,
        reward_range: tuple[float, float] | str | None = None,
        return_range: tuple[float, float] | str | None = None,
        assume_independent: bool = False,
        seed: int | None = None,
    ) -> None:
        n_eval_episodes = checks.count("n_eval_episodes", n_eval_episodes)
        super().__init__(
            *(eval_env, callback_on_new_best, callback_after_eval, n_eval_episodes, eval_freq, log_path),
            *(best_model_save_path, deterministic, render, verbose, warn),
        )
        self.share, self.stop_reason = checks.number("share", share), ""
        if self.share <= 0:
            raise ValueError(f"share must be above 0, got {share!r}. 0.25 allows a quarter more steps.")
        with frozen(self.eval_env):
            facts = batch_facts(self.eval_env)
        terms = Terms.read(
            facts,
            delta=delta,
            tolerance=tolerance,
            limits=limits,
            gamma=gamma,
            horizon=horizon,
            reward_range=reward_range,
            return_range=return_range,
            assume_independent=assume_independent,
        )
        total = facts[0].total
        self._may_widen = bool(total and total.is_assumed) and reward_range is None and return_range is None
        self._player = BatchPlayer(self.eval_env, facts, terms, deterministic, render)
        self._referee = Referee(terms, Ledger(lambda: self.num_episodes))
        self._seed = None if seed is None else checks.count("seed", seed, 0, 2**64)
        self._snapshots: list[Snapshot] = []  # the first model, and the one released last
        self._finalists: list[Snapshot] = []
        self._screening_seeds: list[int] = []
        self._script: Script | None = None
        self._advice = ""

    @property
    def history(self) -> list[ModelRelease]:
        return [ModelRelease(episodes=each.episodes, **each.details) for each in self._ledger.of("accepted")]

    @property
    def guarantee(self) -> Guarantee:
        subject = (
            f"the {'deterministic' if self.deterministic else 'stochastic'} best model's expected return"
        )
        return self._ledger.guarantee(self._referee.terms.promise("the model that learn was given", subject))

    @property
    def num_episodes(self) -> int:
        return self._player.episodes

    @property
    def num_steps(self) -> int:
        """Those taken in ``eval_env``."""
        return self._player.steps

    def conclude(self) -> None:
        """Try the best snapshot with the steps that are left. ``learn`` calls this, unless interrupted."""
        self.num_timesteps, releases = self.model.num_timesteps, len(self.history)
        with borrowed_generators():
            self._write(latest := Snapshot(self.model), "last_model")
            try:
                if candidate := self._last_candidate(latest):
                    self._try(candidate, is_last=True)
            except OutOfSteps:
                self._referee.gate.abandon("the steps ran out")
                self._advice = self._advice or "The steps ran out before the last model was judged."
        if self.history:
            self.stop_reason = f"best_model is the model of timestep {self.history[-1].timesteps:,}."
        else:
            steps = _RESERVED_PAIRS * self._pair_steps(latest)
            self.stop_reason = (
                f"Nothing was certified in {self.num_episodes:,} episodes, so best_model is still the "
                f"model that learn was given. {self._advice} Even a short trial takes about {steps:,.0f} "
                f"steps, and share={self.share:g} allowed {self._budget:,.0f} in all."
            )
            warnings.warn(self.stop_reason, stacklevel=2)
        if self.verbose >= 1:
            print(self.guarantee)
        if len(self.history) > releases and self.callback_on_new_best:
            self.callback_on_new_best.on_step()

    @property
    def _ledger(self) -> Ledger:
        return self._referee.ledger

    @property
    def _incumbent(self) -> Snapshot:
        return self._snapshots[-1]

    @property
    def _left(self) -> float:
        return self._player.most_steps - self._player.steps

    def _on_training_start(self) -> None:
        super()._on_training_start()
        normalizers = self.model.get_vec_normalize_env(), unwrap_vec_normalize(self.eval_env)
        if normalizers[0] and normalizers[0].norm_obs and not normalizers[1]:
            raise ValueError("The model trains under VecNormalize, so wrap eval_env in VecNormalize too.")
        self._start = self.num_timesteps
        self._length = self.locals["total_timesteps"] - self._start
        self._budget, self._advice = self.share * self._length, ""
        self._player.most_steps = self._player.steps + self._budget
        if not self._snapshots:
            seed = self.model.seed if self._seed is None else self._seed
            self._rng = np.random.default_rng(None if seed is None else [seed, self._start, *b"callback"])
            self._snapshots.append(Snapshot(self.model))
        self._write(self._incumbent, "best_model")

    def _on_step(self) -> bool:
        if self.eval_freq <= 0 or self.n_calls % self.eval_freq or not self._can_evaluate():
            return True
        releases = len(self.history)
        with borrowed_generators():
            try:
                self._evaluate(Snapshot(self.model))
                if self._is_worth_trying(self._finalists[0]):
                    self._try(self._finalists[0], is_last=False)
            except OutOfSteps:
                self._referee.gate.abandon("the steps ran out")
                return True
        goes_on = True
        if len(self.history) > releases and self.callback_on_new_best:
            goes_on = self.callback_on_new_best.on_step()
        return goes_on and self._on_event()

    def _on_training_end(self) -> None:
        self.conclude()

    # Spending the steps. None of this can make a release wrong; it decides only what is tried, and when.

    def _episode_steps(self, snapshot: Snapshot | None = None) -> float:
        """The mean steps of an episode, where a batch runs until its longest has ended."""
        steps, lanes = [each.steps for each in snapshot.screening] if snapshot else [], self.eval_env.num_envs
        if steps:
            return float(np.reshape(steps, (-1, lanes)).max(axis=1).mean())
        return max(map(self._episode_steps, self._finalists), default=self._referee.terms.horizon)

    def _pair_steps(self, candidate: Snapshot | None) -> float:
        return self._episode_steps(self._incumbent) + self._episode_steps(candidate)

    def _trial_steps(self, candidate: Snapshot) -> float:
        pairs = max(self._referee.forecast(candidate.pairs_with(self._incumbent)))
        return _MARGIN * pairs * self._pair_steps(candidate)

    def _reserve(self) -> float:
        """The steps to keep for the last trial."""
        best = self._finalists[0] if self._finalists else None
        if self._budget < _FEWEST_PAIRS * self._pair_steps(best):
            return 0  # no trial could finish, so evaluations may as well have the steps
        wanted = min(self._trial_steps(best), _LARGEST_RESERVE * self._budget) if best else 0
        return max(wanted, _RESERVED_PAIRS * self._pair_steps(best))

    def _evaluation_steps(self) -> float:
        episodes = -(-self.n_eval_episodes // self.eval_env.num_envs) * self.eval_env.num_envs
        return episodes * self._episode_steps() * (1 if self._incumbent.screening else 2)

    def _can_evaluate(self) -> bool:
        """Evaluations get what the last trial and the last evaluation leave, spread evenly over training."""
        spare, cost = self._left - self._reserve(), self._evaluation_steps()
        if not self._finalists:  # episodes are taken to be as long as they can be, until some are seen
            return spare >= cost or self._budget < _FEWEST_PAIRS * self._pair_steps(None)
        to_come = 1 - (self.num_timesteps - self._start) / self._length
        return self._budget == math.inf or spare - 2 * cost >= max(
            0, 0.7 * to_come * (self._budget - self._reserve())
        )

    def _is_worth_trying(self, candidate: Snapshot) -> bool:
        """A release makes the next gain smaller, and so dearer to certify. Wait, unless that cannot hurt."""
        cost, mean = self._trial_steps(candidate), _mean_return(candidate)
        if cost > self._left or mean <= _mean_return(self._incumbent) or not self._snapshots[0].screening:
            return False
        small_gain, (low, high) = (
            _SMALL_GAIN * (mean - _mean_return(self._snapshots[0])),
            self._referee.bounds,
        )
        if small_gain <= 0:
            return False
        later = (
            -math.log(self._referee.gate.level)
            * (high - low)
            / small_gain
            * 2
            * self._episode_steps(candidate)
        )
        goal = getattr(self.callback_on_new_best, "reward_threshold", math.inf)
        return cost + _MARGIN * later <= self._left or high - mean <= small_gain or mean >= goal

    def _last_candidate(self, latest: Snapshot) -> Snapshot | None:
        if self._left - self._reserve() < self._evaluation_steps() and not self._finalists:
            return latest if self._left > 0 else None
        if self._left - self._reserve() >= self._evaluation_steps():
            self._evaluate(latest, is_kept=True)
        # The best of many short evaluations is partly lucky, so spare steps go to telling the best apart.
        while len(self._finalists) > 1 and len(self._finalists[0].screening) < _MOST_SCREENING:
            count = min(len(each.screening) for each in self._finalists) + self.n_eval_episodes
            cost = self._evaluation_steps() * (len(self._finalists) + 1)
            if self._left - cost < min(self._reserve(), self._trial_steps(self._finalists[0])):
                break
            for each in (self._incumbent, *self._finalists):
                self._screen(each, count)
            self._rank()
        best = self._finalists[0]
        pairs = best.pairs_with(self._incumbent)
        is_hopeful = (
            max(self._referee.forecast(pairs, errors=1)) * self._pair_steps(best) <= _MARGIN * self._left
        )
        if not (is_hopeful or latest.screening):  # an old snapshot says nothing of the last model
            self._advice = ""
            return latest
        self._advise(pairs)
        return best if is_hopeful else None

    def _advise(self, screening: Sequence[Pair] | None = None) -> None:
        self._advice = advice.more_episodes(self._referee, screening, "Longer training may bring one.")

    def _rank(self, kept: Snapshot | None = None) -> None:
        """Best first: those that seem to meet the limits, by return on the seeds that all have played."""
        count = min(len(each.screening) for each in self._finalists)

        def merit(snapshot: Snapshot) -> tuple[bool, float]:
            old, new = np.mean(snapshot.pairs_with(self._incumbent)[:count], axis=0)
            limits = enumerate(self._referee.terms.limits, 1)
            return all(new[i] <= max(limit.at_most, old[i]) for i, limit in limits), new[0]

        ranked = sorted(self._finalists, key=lambda each: (merit(each), each.timesteps), reverse=True)
        self._finalists = [
            each for i, each in enumerate(ranked) if i < _FINALISTS + bool(kept) or each is kept
        ]

    # Playing.

    def _evaluate(self, snapshot: Snapshot, is_kept: bool = False) -> None:
        """Every snapshot meets the same screening seeds, which no trial uses."""
        self._screen(snapshot, self.n_eval_episodes)
        self._log(snapshot.screening[: self.n_eval_episodes])
        self._screen(self._incumbent, self.n_eval_episodes)
        self._finalists.append(snapshot)
        self._rank(snapshot if is_kept else None)
        if self._finalists[0] is snapshot:
            self._write(snapshot, "uncertified_model")

    def _screen(self, snapshot: Snapshot, episodes: int) -> None:
        while len(snapshot.screening) < episodes:
            batch = len(snapshot.screening) // self.eval_env.num_envs
            if batch == len(self._screening_seeds):
                self._screening_seeds.append(self._new_seed())
            snapshot.screening += self._play(snapshot, self._screening_seeds[batch])

    def _try(self, candidate: Snapshot, is_last: bool) -> None:
        if self._player.needs_replay and not self._script:
            self._play(self._incumbent, seed := self._new_seed(), script := Script(seed, [], []))
            with frozen(self.eval_env, self._incumbent.statistics):
                self._player.require_repeatable(script)
            self._script, self._scripted = script, self._incumbent
        referee, played, first = self._referee, list[Outcome](), self.num_steps
        referee.open(candidate, candidate.pairs_with(self._incumbent) or self._smallest_gain())
        try:
            while referee.trial and not referee.is_certified:
                played += self._play_pairs(candidate)
                most = self._left * len(played) / (self.num_steps - first)  # pairs that can be paid for
                if (
                    referee.trial
                    and not referee.is_certified
                    and referee.is_futile(most * (1.5 if is_last else 0.5))
                ):
                    self._advise()
                    referee.gate.abandon("it looked futile")
            if referee.trial and self._script and self._has_changed(self._script):
                referee.gate.abandon("the env changed")
                self._ledger.record("env changed")
            if referee.trial:
                self._release(candidate)
        finally:
            if referee.trial:
                self._advise()
                referee.gate.abandon("the steps ran out, or an episode failed")
            self._finalists = [each for each in self._finalists if each is not candidate]
            if not candidate.screening and len(played) >= self.n_eval_episodes:
                self._log(played[: self.n_eval_episodes])

    def _smallest_gain(self) -> list[Pair]:
        """With no steps for screening only a large, steady gain can be certified, so bet on one."""
        costs = [0.0] * len(self._referee.terms.limits)
        low, high = self._referee.bounds
        return [([low, *costs], [high, *costs])]

    def _play_pairs(self, candidate: Snapshot) -> list[Outcome]:
        seed, sides = self._new_seed(), [self._incumbent, candidate]
        order = sides[::-1] if self._rng.random() < 0.5 else sides
        outcomes = {snapshot: self._play(snapshot, seed) for snapshot in order}
        for old, new in zip(*(outcomes[snapshot] for snapshot in sides), strict=True):
            self._referee.add(old.row, new.row)
        return outcomes[candidate]

    def _play(self, snapshot: Snapshot, seed: int, script: Script | None = None) -> list[Outcome]:
        with frozen(self.eval_env, snapshot.statistics):
            outcomes = self._player.play(snapshot.model, seed, script)
        for outcome in outcomes:
            try:
                self._referee.note(outcome)
            except ValueError as error:
                if not self._may_widen:
                    raise
                # The range was our guess, not the user's, so their training must not end on it.
                warnings.warn(f"{error} Going on with an observed range, which is approximate.", stacklevel=2)
                terms = self._referee.terms.with_range(None, bool(self.history))
                self._referee = Referee(terms, self._ledger)
        return outcomes

    def _has_changed(self, script: Script) -> bool:
        with frozen(self.eval_env, self._scripted.statistics):
            if self._player.difference(script):
                self._script = None
        return not self._script

    def _new_seed(self) -> int:
        return int(self._rng.integers(2**31))

    # Reporting.

    def _release(self, candidate: Snapshot) -> None:
        self._write(candidate, "best_model")
        self._snapshots[1:] = [candidate]
        self._referee.release(timesteps=candidate.timesteps)
        low, _ = self.history[-1].interval
        self.logger.record("eval/certified_gain", low)
        self.logger.record("eval/releases", len(self.history))
        self.logger.dump(self.num_timesteps)
        if self.verbose >= 1:
            print(f"New best model, from timestep {candidate.timesteps}: a gain of at least {low:.4g}")

    def _write(self, snapshot: Snapshot, stem: str) -> None:
        if self.best_model_save_path is not None:
            snapshot.write(self.best_model_save_path, stem)

    def _log(self, outcomes: list[Outcome]) -> None:
        """The files, keys and attributes of ``EvalCallback``."""
        returns, lengths = [each.total for each in outcomes], [each.steps for each in outcomes]
        successes = [each.success for each in outcomes if each.success is not None]
        self.last_mean_reward = float(np.mean(returns))
        self.best_mean_reward = max(self.best_mean_reward, self.last_mean_reward)
        if self.log_path is not None:
            self.evaluations_timesteps.append(self.num_timesteps)
            self.evaluations_results.append(returns)
            self.evaluations_length.append(lengths)
            self.evaluations_successes += [successes] * bool(successes)
            arrays: dict[str, Any] = {"successes": self.evaluations_successes} if successes else {}
            arrays |= {"results": self.evaluations_results, "ep_lengths": self.evaluations_length}
            np.savez(self.log_path, timesteps=self.evaluations_timesteps, **arrays)
        if self.verbose >= 1:
            spread = f"{self.last_mean_reward:.2f} +/- {np.std(returns):.2f}"
            print(f"Eval num_timesteps={self.num_timesteps}, episode_reward={spread}")
            print(f"Episode length: {np.mean(lengths):.2f} +/- {np.std(lengths):.2f}")
        self.logger.record("eval/mean_reward", self.last_mean_reward)
        self.logger.record("eval/mean_ep_length", np.mean(lengths))
        if successes:
            self.logger.record("eval/success_rate", np.mean(successes))
        self.logger.record("time/total_timesteps", self.num_timesteps, exclude="tensorboard")
        self.logger.dump(self.num_timesteps)


def _mean_return(snapshot: Snapshot) -> float:
    return float(np.mean([each.value for each in snapshot.screening]))
