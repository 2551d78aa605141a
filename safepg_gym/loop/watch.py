"""What a run knows of its env from one call to the next, and when that must be checked by replay."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from safepg_gym.core.distributions import Parameters
from safepg_gym.rollouts.replay import Recording, Replayer

# An env is checked until 2 episodes and 24 steps have been compared, and 12 episodes played; or 400 played.
_CHECKS, _STEPS, _EPISODES, _MOST_EPISODES = 2, 24, 12, 400
# A call begins with a replay if that is under about 1% of the episodes around it.
_EPISODES_PER_REPLAY = 100


@dataclass
class Progress:
    """How far the check of one way of running the env has come."""

    way: str = ""
    checks: int = 0
    steps: int = 0
    episodes: int = 0


class Watch:
    def __init__(self, identity: Any = None, recording: Any = None, progress: Any = None) -> None:
        self.identity: dict[str, Any] = dict(identity or {})
        self._recording = Recording(**recording) if recording else None
        self._progress = Progress(**progress or {})
        self._env: object = None  # the one that was last replayed
        self._replayed_at, self._effort = 0, 1
        self.is_stale = False  # whether the recording should be replayed before anything else

    def differences(self, identity: Mapping[str, Any]) -> set[str]:
        """Adopt ``identity``, and name what is not as it was."""
        before, self.identity = self.identity, dict(identity)
        return {name for name in before.keys() & identity.keys() if before[name] != identity[name]}

    def forget(self) -> None:
        self._recording, self._progress, self.is_stale = None, Progress(self._progress.way), False

    def begin_call(self, env: object, way: str, lanes: int, last_episode: float, refusals: int) -> None:
        """``last_episode`` is the run's count at the budget's end. An env once refused must show more."""
        if way != self._progress.way:
            self._progress = Progress(way)
        is_long = last_episode - self._replayed_at >= _EPISODES_PER_REPLAY * lanes
        self.is_stale |= bool(self._recording) and (env is not self._env or is_long)
        self._env, self._effort = env, 1 + 3 * refusals

    @property
    def is_due(self) -> bool:
        done, effort = self._progress, self._effort
        is_short = done.steps < effort * _STEPS or done.episodes < effort * _EPISODES
        return (
            self.is_stale
            or done.checks < effort * _CHECKS
            or (is_short and done.episodes < effort * _MOST_EPISODES)
        )

    def advance(self, replayer: Replayer, parameters: Parameters, now: int) -> bool:
        """Make the next replay that is due, or else that of the recording. False if the env has changed."""
        if self._recording and (self.is_stale or not self.is_due):
            self._replayed_at, is_same = now, replayer.repeats(parameters, self._recording)
            self.is_stale = False
            return is_same
        done = self._progress
        recording = replayer.check(parameters, done.checks)
        # The longest shows most.
        self._recording = max(filter(None, (self._recording, recording)), key=lambda each: len(each.actions))
        done.checks, done.steps = (
            done.checks + 1,
            done.steps + sum(len(each) - 1 for each in recording.outcomes),
        )
        done.episodes += sum(each.episodes for each in replayer.played)
        return True

    def state(self) -> dict[str, Any]:
        recording = self._recording and self._recording._asdict()
        return {"identity": self.identity, "recording": recording, "progress": asdict(self._progress)}
