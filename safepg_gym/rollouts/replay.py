"""Check by replay that an env's episodes are independent, and that it has not changed.

If an episode is a function of its seed and its actions, then episodes from fresh seeds are independent.
"""

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from safepg_gym.certify.ranges import NOTHING, Extremes
from safepg_gym.core.distributions import Parameters
from safepg_gym.facts.batch import ONE_TASK
from safepg_gym.facts.drivers import Driver, Step, env_seed
from safepg_gym.facts.spaces import sample_observations, select
from safepg_gym.facts.task import Task
from safepg_gym.facts.view import EnvView
from safepg_gym.policies.head import Head
from safepg_gym.rollouts import traces
from safepg_gym.rollouts.collector import Meter, require_finite
from safepg_gym.rollouts.stream import EpisodeStream, Hooks
from safepg_gym.seeding import seed_globals

_MAX_STEPS = 10_000  # of an episode
_MAX_LANES = 16  # that are compared, in a batch with no separate copies


class Recording(NamedTuple):
    seed: int
    actions: list[np.ndarray]  # for each step, a row for each lane
    outcomes: list[list[np.ndarray]]  # for each lane, those of its first episode


class Played(NamedTuple):
    """A step of the batch, which has yet to be counted and shown to callbacks."""

    episodes: int  # that it began
    timesteps: int
    shown: tuple[Any, ...] | None  # the arguments of `Hooks.on_step`


class _Departed(Exception):
    """Ends a replay at its first difference."""


class _Recorder(Driver):
    """Notes each lane's first episode. Given a recording, it takes those actions, and compares."""

    def __init__(self, driver: Driver, seed: int, script: Recording | None) -> None:
        self._driver, self._script, self.recording = driver, script, Recording(seed, [], [])
        self.num_envs, self.resets_next_step = driver.num_envs, driver.resets_next_step
        self.waits_for_reset = driver.waits_for_reset

    def reset(self, seed: int | None) -> Any:
        seed_globals(np.random.SeedSequence(self.recording.seed))
        observations = self._driver.reset(self.recording.seed)
        lanes = range(min(self.num_envs, _MAX_LANES))
        self.recording.outcomes[:] = [[traces.outcome(select(observations, lane))] for lane in lanes]
        return observations

    def step(self, actions: np.ndarray) -> Step:
        now = len(self.recording.actions)
        if self._script:
            pairs = zip(self.recording.outcomes, self._script.outcomes, strict=False)
            is_alike = all(
                len(new) <= len(old) and traces.is_same(new[-1], old[len(new) - 1]) for new, old in pairs
            )
            if not is_alike or now == len(self._script.actions):
                raise _Departed
            actions[...] = self._script.actions[now]
        self.recording.actions.append(actions.copy())
        observations, rewards, dones, _ = result = self._driver.step(actions)
        for lane, outcomes in enumerate(self.recording.outcomes):
            if not outcomes[-1][1]:
                outcomes.append(traces.outcome(select(observations, lane), rewards[lane], dones[lane]))
        return result

    def masks(self) -> Any:
        return self._driver.masks()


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
        self._gamma, self._horizon = task.gamma, min(task.horizon, _MAX_STEPS)
        self._by_copies = driver.num_envs > 1 and view.has_copies
        self._is_whole = task.horizon <= _MAX_STEPS  # else a return is not known
        self.lanes = driver.num_envs
        self.played: deque[Played] = deque()
        self._extremes = NOTHING
        self._blank: Any = None  # observations to show for steps that the batch as a whole did not take

    def check(self, parameters: Parameters, is_first: bool) -> Recording:
        """Play an episode from a new seed, and replay it on each copy. Raise if anything differs."""
        recording = self._through_driver(parameters, env_seed(self._seed.spawn(1)[0]), None)
        before = self._generator_states()
        if self._by_copies:
            # Each copy in turn, since in a batch they would share the global generators.
            recording = recording._replace(actions=[each[:1] for each in recording.actions], outcomes=[[]])
            first = self._on_copies(recording)
            recording = recording._replace(outcomes=first[:1])
            again = self._on_copies(recording)
        else:
            first, again = (
                recording.outcomes,
                self._through_driver(parameters, recording.seed, recording).outcomes,
            )
        if found := next(filter(None, map(traces.difference, first, again)), None):
            raise _refusal(f"An episode did not repeat itself from the same seed and actions: {found}.")
        if self._by_copies:
            for index, other in enumerate(first):
                if found := traces.difference(first[0], other):
                    raise ValueError(
                        f"Envs 0 and {index} differ on the same seed and actions: {found}. The guarantee "
                        f"holds only for copies of one task. {ONE_TASK} Or pass assume_independent=True."
                    )
            self._require_own_generators(before)
        if (
            is_first
            and self._view.has_copies
            and any(self._view.each(traces.restarts_a_schedule, recording.seed))
        ):
            raise _refusal("The env's episodes follow a schedule, which each seed restarts.")
        return recording

    def repeats(self, parameters: Parameters, recording: Recording) -> bool:
        """Whether every copy still does what was recorded."""
        lanes = 1 if self._by_copies else self.lanes
        if any(len(each) != lanes for each in recording.actions[:1]):
            return False
        if self._by_copies:
            found, expected = self._on_copies(recording), recording.outcomes * self.lanes
        else:
            found, expected = (
                self._through_driver(parameters, recording.seed, recording).outcomes,
                recording.outcomes,
            )
        return not any(map(traces.difference, found, expected))

    @property
    def draws(self) -> int:
        """The steps in ``played`` that could each have shown a difference. Copies all take the same one."""
        return len(self.played) if self._by_copies else sum(each.timesteps for each in self.played)

    def take_extremes(self) -> Extremes:
        """Those of the episodes since the last call."""
        extremes, self._extremes = self._extremes, NOTHING
        return extremes

    def count(self, meter: Meter, show: Callable[..., None] | None) -> None:
        """Count the steps that were held back, and show them one by one."""
        while self.played:
            step = self.played.popleft()
            meter.episodes, meter.timesteps = meter.episodes + step.episodes, meter.timesteps + step.timesteps
            if show and step.shown:
                show(*step.shown)

    def _through_driver(self, parameters: Parameters, seed: int, script: Recording | None) -> Recording:
        recorder, meter, counted = (
            _Recorder(self._driver, seed, script),
            Meter(episode_limit=self.lanes),
            Meter(),
        )

        def hold_back(*step: Any) -> None:
            shown = (*(select(part, ...) for part in step[:4]), step[4]) if self._hooks.on_step else None
            self.played.append(
                Played(meter.episodes - counted.episodes, meter.timesteps - counted.timesteps, shown)
            )
            counted.episodes, counted.timesteps, self._blank = meter.episodes, meter.timesteps, step[1]
            self._note(step[2], None)

        stream = EpisodeStream(
            recorder, self._head, self._horizon, meter, Hooks(hold_back, self._hooks.on_end)
        )
        stream.restart(parameters, self._seed.spawn(1)[0])
        with suppress(_Departed):
            if chunk := stream.take(self.lanes):
                returns = self._gamma ** np.arange(len(chunk.rewards)) @ chunk.rewards
                self._note(chunk.rewards, returns if self._is_whole else None)
        return recorder.recording

    def _on_copies(self, recording: Recording) -> list[list[np.ndarray]]:
        actions = [each[0] for each in recording.actions[: self._horizon]]
        found: list[traces.Trace] = self._view.each(
            traces.replay, recording.seed, actions, recording.outcomes[0]
        )
        for step in range(max(len(each.infos) for each in found)):
            alive = [each for each in found if step < len(each.infos)]
            lanes = [each if step < len(each.infos) else alive[0] for each in found]
            rewards, dones = np.array([each.outcomes[step + 1][:2] for each in lanes]).T
            infos = [each.infos[step] for each in lanes]
            shown = np.array([actions[step]] * len(lanes)), self._observations(), rewards, dones > 0, infos
            self.played.append(Played(len(alive) * (step == 0), len(alive), shown))
            self._note(rewards, None)
        return [each.outcomes for each in found]

    def _observations(self) -> Any:
        if self._blank is None:
            self._blank = sample_observations(self._head.features.space, self.lanes)
        return self._blank

    def _note(self, rewards: np.ndarray, returns: np.ndarray | None) -> None:
        require_finite(float(np.sum(rewards, dtype=float)))
        spread = NOTHING.returns if returns is None else (returns.min(), returns.max())
        self._extremes = self._extremes.joined(Extremes((rewards.min(), rewards.max()), spread))

    def _generator_states(self) -> list[dict[str, str]]:
        return self._view.each(traces.generator_states) if self._by_copies else []

    def _require_own_generators(self, before: list[dict[str, str]]) -> None:
        """Copies that draw the same numbers pass a replay until a rare draw shows, so look at the source."""
        after = self._generator_states()
        for name, state in after[0].items():
            states = [each.get(name) for each in before]
            if states[0] not in (None, state) and states.count(states[0]) > 1:
                raise _refusal(f"The envs draw the same numbers from {name!r}, whatever their seeds.")


def _refusal(finding: str) -> ValueError:
    return ValueError(
        f"{finding} So episodes may not be independent, and the guarantee needs that. {traces.REMEDY}"
    )
