"""Run a desk's tickets on an env, here or in workers."""

import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from joblib import Parallel, delayed, effective_n_jobs

from safepg_gym import checks, seeding
from safepg_gym.trials.playing import Actor, Player, Recording, borrowed_generators, play_packed
from safepg_gym.trials.referee import Outcome
from safepg_gym.trials.terms import Terms
from safepg_gym.trials.tickets import Desk, Order


class Runner:
    def __init__(self, desk: Desk, env: Any, terms: Terms, n_jobs: int | None) -> None:
        self._desk, self.player = desk, Player(env, terms)
        self.workers = 1 if n_jobs is None else effective_n_jobs(checks.count("n_jobs", n_jobs, -1, 4_096))
        if self.workers > 1 and terms.assume_independent:
            raise ValueError(
                "n_jobs runs copies of the env, which would each restart its state. Leave out either n_jobs "
                "or assume_independent."
            )
        self.recording: Recording | None = None  # to replay before each decision
        self._parallel: Parallel | None = None

    @contextmanager
    def running(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(borrowed_generators())
            if self.workers > 1:
                self._parallel = stack.enter_context(Parallel(self.workers, batch_size=1))
            yield

    def check(self, actor: Actor, seed: int) -> Outcome:
        """Play an episode outside any trial, and check that the controller and the env repeat it."""
        self._desk.num_episodes += 1
        outcome, recording = self.player.record(actor, seed)
        self._desk._referee.note(outcome)
        if self.player.needs_replay and not self.recording:
            self._desk.num_episodes += 1
            self.player.require_repeatable(recording)
            self.recording = recording
        return outcome

    def has_changed(self) -> bool:
        """Whether the env no longer repeats the recorded episode. If so, it must be checked anew."""
        if not self.recording:
            return False
        self._desk.num_episodes += 1
        if self.player.difference(self.recording):
            self.recording = None
        return not self.recording

    def run(self, count: int, remaining: float, actor_of: Callable[[Order], Actor]) -> int:
        """Ask for up to ``count`` tickets, play them and tell them. None stays outstanding."""
        desk, orders = self._desk, list[Order]()
        try:
            while len(orders) < count and (order := desk._ask(remaining - len(orders))):
                orders.append(order)
            for order, outcome in zip(orders, self._play(orders, actor_of), strict=True):
                desk._take(order, outcome)
        except BaseException as error:
            desk._recover(is_interrupted=not isinstance(error, Exception))
            raise
        return len(orders)

    def _play(self, orders: Sequence[Order], actor_of: Callable[[Order], Actor]) -> list[Outcome]:
        if not self._parallel or len(orders) < 2:
            return [self.player.play(actor_of(order), order.seed) for order in orders]
        size = -(-len(orders) // self.workers)
        chunks = [orders[start : start + size] for start in range(0, len(orders), size)]
        try:
            jobs = [seeding.pack((self.player, list(map(actor_of, chunk)))) for chunk in chunks]
        except (pickle.PicklingError, TypeError) as error:
            raise ValueError(
                f"n_jobs sends the env and the controller to workers, but they cannot be pickled ({error}). "
                "Make them picklable, or leave out n_jobs."
            ) from error
        seeds = [[order.seed for order in chunk] for chunk in chunks]
        return [each for part in self._parallel(map(delayed(play_packed), jobs, seeds)) for each in part]
