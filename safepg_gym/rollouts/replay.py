"""Check by replay that an env's episodes are independent, and that it has not changed.

If an episode is a function of its seed and its actions, then episodes from fresh seeds are independent.
"""

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np

from safepg_gym.certify.ranges import NOTHING, Extremes
from safepg_gym.core.distributions import Parameters
from safepg_gym.facts.batch import ONE_TASK
from safepg_gym.facts.drivers import Driver, DriverWrapper, Seeds, Step, env_seed
from safepg_gym.facts.task import Task
from safepg_gym.facts.view import EnvView
from safepg_gym.policies.head import Head
from safepg_gym.rollouts import generators, traces
from safepg_gym.rollouts.collector import Meter, require_finite
from safepg_gym.rollouts.stream import EpisodeStream, Hooks, Shown, copied

_MAX_STEPS = 10_000  # of an episode
_MAX_LANES = 8  # that are recorded, of a batch with no separate copies
# Between a play and its replay come so many resets: first none, then half a year's worth of days, and so on.
_RESETS_BETWEEN = (0, 181, 1, 2, 4)


class Recording(NamedTuple):
    """The first episode of the first env; or of the first few, if the batch has no separate copies."""

    seed: int
    actions: list[np.ndarray]  # for each step, a row for each lane
    outcomes: list[list[np.ndarray]]  # for each lane
    uses_globals: bool = False  # whether generators that copies in one process share were drawn from


class Played(NamedTuple):
    """A step of the batch, which has yet to be counted and shown to callbacks."""

    episodes: int  # that it began
    timesteps: int
    shown: Shown | None


class NotIndependent(ValueError):
    """A replay has shown that the guarantee would not hold on this env."""


class _Departed(Exception):
    """Ends a replay at its first difference."""


class _Recorder(DriverWrapper):
    """Notes each lane's first episode. Given a script, it takes those actions for as long as they agree."""

    def __init__(self, driver: Driver, seeds: Seeds, lanes: int, script: Recording | None) -> None:
        super().__init__(driver)
        self._seeds, self._lanes, self._script = seeds, lanes, script
        self.actions: list[np.ndarray] = []

    def reset(self, seed: Seeds) -> Any:
        observations = self._driver.reset(self._seeds)
        self.outcomes = [[each] for each in traces.outcomes(observations, *np.zeros((2, self._lanes)))]
        return observations

    def step(self, actions: np.ndarray) -> Step:
        if script := self._script:
            for found, expected in zip(self.outcomes, cycle(script.outcomes)):
                if len(found) > len(expected) or not traces.is_same(found[-1], expected[len(found) - 1]):
                    raise _Departed
            if len(self.actions) == len(script.actions):
                raise _Departed
            actions[...] = script.actions[len(self.actions)]
        self.actions.append(actions.copy())
        observations, rewards, dones, _ = result = self._driver.step(actions)
        latest = traces.outcomes(observations, rewards[: self._lanes], dones)
        for found, outcome in zip(self.outcomes, latest, strict=True):
            if not found[-1][1]:
                found.append(outcome)
        return result


class Replayer:
    """Plays and replays episodes during one ``learn`` call.

    A callback may change the env, so steps are held back in ``played`` until a comparison is complete.
    """

    def __init__(
        self,
        view: EnvView,
        driver: Driver,
        head: Head,
        task: Task,
        seed: np.random.SeedSequence,
        hooks: Hooks,
    ) -> None:
        self._view, self._driver, self._head, self._seed, self._hooks = view, driver, head, seed, hooks
        self._task, self._horizon, self.lanes = task, min(task.horizon, _MAX_STEPS), driver.num_envs
        self._has_copies = view.has_copies or self.lanes == 1
        self.played: deque[Played] = deque()
        self._extremes = NOTHING

    def check(self, parameters: Parameters, number: int) -> Recording:
        """Play an episode from a new seed, and replay it on each copy. ``number`` counts earlier checks."""
        try:
            recording = self._record(parameters)
            before = self._view.each(generators.states) if self._view.has_copies else []
            if self._is_one_at_a_time(recording):
                recording = recording._replace(outcomes=self._replay(parameters, recording, ())[:1])
            for _ in range(_RESETS_BETWEEN[number] if number < len(_RESETS_BETWEEN) else 0):
                self._driver.reset(None)
            self._compare(recording, self._replay(parameters, recording, recording.outcomes[0]))
            if self._view.has_copies:
                found = generators.shared(before, self._view.each(generators.states))
                if not (found or number):
                    found = next(
                        filter(None, self._view.each(generators.unseeded_fault, recording.seed)), None
                    )
                if found:
                    raise _refusal(found)
            return recording
        finally:
            self._seed_apart(self._new_seed())

    def repeats(self, parameters: Parameters, recording: Recording) -> bool:
        """Whether every copy still does what was recorded."""
        if len(recording.actions[0]) != (1 if self._has_copies else self.lanes):
            return False
        try:
            self._compare(recording, self._replay(parameters, recording, recording.outcomes[0]))
        except NotIndependent:
            return False
        finally:
            self._seed_apart(self._new_seed())
        return True

    def take_extremes(self) -> Extremes:
        """Those of the episodes since the last call."""
        extremes, self._extremes = self._extremes, NOTHING
        return extremes

    def count(self, meter: Meter, show: Callable[[Shown], object] | None) -> None:
        """Count the steps that were held back, and show them one by one."""
        while self.played:
            step = self.played.popleft()
            meter.episodes, meter.timesteps = meter.episodes + step.episodes, meter.timesteps + step.timesteps
            if show and step.shown:
                show(step.shown)

    def _record(self, parameters: Parameters) -> Recording:
        self._seed_apart(seed := self._new_seed())
        before = generators.global_states(self._view.local)
        run = self._run(parameters, _Recorder(self._driver, seed, self._recorded_lanes, None))
        actions = (
            [each[:1] for each in run.actions[: len(run.outcomes[0]) - 1]]
            if self._has_copies
            else run.actions
        )
        return Recording(seed, actions, run.outcomes, before != generators.global_states(self._view.local))

    def _replay(self, parameters: Parameters, recording: Recording, expected: Any) -> list[list[np.ndarray]]:
        """The outcomes of each copy, or of the recorded lanes."""
        if self._is_one_at_a_time(recording):
            actions = [each[0] for each in recording.actions[: self._horizon]]
            found = [
                each.outcomes for each in self._view.each(traces.replay, recording.seed, actions, expected)
            ]
            for outcomes in found:  # these are no steps of the batch, so callbacks cannot be shown them
                self.played.append(Played(len(outcomes) > 1, len(outcomes) - 1, None))
                self._note(np.array([each[:1] for each in outcomes[1:] or outcomes]), bool(outcomes[-1][1]))
            return found
        seed = recording.seed
        self._seed_apart(seed, spacing=0)
        seeds, lanes = ([seed] * self.lanes, self.lanes) if self._has_copies else (seed, self._recorded_lanes)
        return self._run(parameters, _Recorder(self._driver, seeds, lanes, recording)).outcomes

    def _compare(self, recording: Recording, found: list[list[np.ndarray]]) -> None:
        for lane, outcomes in enumerate(found):
            if difference := traces.difference(recording.outcomes[lane % len(recording.outcomes)], outcomes):
                if lane == 0 or not self._has_copies:
                    raise _refusal(
                        f"An episode did not repeat itself from its seed and actions: {difference}."
                    )
                raise NotIndependent(
                    f"Envs 0 and {lane} differ on the same seed and actions: {difference}. The guarantee "
                    f"holds only for copies of one task that share nothing. {ONE_TASK} "
                    "Or pass assume_independent=True."
                )

    def _run(self, parameters: Parameters, recorder: _Recorder) -> _Recorder:
        meter, counted = Meter(episode_limit=self.lanes), Meter()

        def hold_back(step: Shown) -> None:
            shown = copied(step._replace(log_probs=None)) if self._hooks.on_step else None
            began, taken = meter.episodes - counted.episodes, meter.timesteps - counted.timesteps
            self.played.append(Played(began, taken, shown))
            counted.episodes, counted.timesteps = meter.episodes, meter.timesteps

        stream = EpisodeStream(
            recorder, self._head, self._horizon, meter, Hooks(hold_back, self._hooks.on_end)
        )
        stream.restart(parameters, self._seed.spawn(1)[0])
        with suppress(_Departed):
            if chunk := stream.take(self.lanes):
                self._note(chunk.rewards, self._task.horizon <= _MAX_STEPS)
        self._note(stream.queued_rewards(), is_whole=False)
        return recorder

    def _note(self, rewards: np.ndarray, is_whole: bool) -> None:
        """If the episodes are whole, ``rewards`` is (steps, episodes)."""
        require_finite(float(rewards.sum()))
        returns = self._task.gamma ** np.arange(len(rewards)) @ rewards if is_whole else np.zeros(0)
        self._extremes = self._extremes.joined(Extremes.of(rewards, returns))

    @property
    def _recorded_lanes(self) -> int:
        return 1 if self._has_copies else min(self.lanes, _MAX_LANES)

    def _is_one_at_a_time(self, recording: Recording) -> bool:
        """Copies in one process would take turns to draw from the global generators."""
        return recording.uses_globals and len(self._view.local) > 1 and not self._view.unknown_wrappers

    def _new_seed(self) -> int:
        return env_seed(self._seed.spawn(1)[0])

    def _seed_apart(self, seed: int, spacing: int = 1) -> None:
        """Seed what ``reset`` does not: for the i-th copy, from ``seed + i * spacing``."""
        if self._view.has_copies:
            seeds = {facts.address: seed + spacing * i for i, facts in enumerate(self._view.facts)}
            self._view.each(generators.seed_copy, seeds)
        generators.seed_all(None, seed)


def _refusal(finding: str) -> NotIndependent:
    return NotIndependent(
        f"{finding} So episodes may not be independent, and the guarantee needs that. {traces.REMEDY}"
    )
