"""What a run knows of its env from one call to the next, and when that must be checked by replay."""

from collections.abc import Mapping
from typing import Any

from safepg_gym.core.distributions import Parameters
from safepg_gym.rollouts.replay import Recording, Replayer

# An env is checked until this many episodes, and this many steps with draws of their own, have been played.
_EPISODES, _STEPS = 12, 24
# A call begins with a replay if that is under about 1% of the episodes around it.
_EPISODES_PER_REPLAY = 100


class Watch:
    def __init__(
        self, identity: Mapping[str, Any] | None = None, recording: dict[str, Any] | None = None
    ) -> None:
        self.identity = dict(identity or {})
        self._recording = Recording(**recording) if recording else None
        self._env: object = None  # the one that is being checked
        self._episodes = self._steps = 0  # of that check
        self._replayed_at = 0
        self.is_stale = False  # whether the recording should be replayed before anything else

    def differences(self, identity: Mapping[str, Any]) -> set[str]:
        """Adopt ``identity``, and name what is not as it was."""
        before, self.identity = self.identity, dict(identity)
        return {name for name in before.keys() & identity.keys() if before[name] != identity[name]}

    def forget(self) -> None:
        self._recording, self._episodes, self._steps, self.is_stale = None, 0, 0, False

    def begin_call(self, env: object, lanes: int, last_episode: float) -> None:
        """``env`` says what will be stepped; ``last_episode`` is the run's count at the budget's end."""
        if is_new := env != self._env:
            self._env, self._episodes, self._steps = env, 0, 0
        if self._recording and (is_new or last_episode - self._replayed_at >= _EPISODES_PER_REPLAY * lanes):
            self.is_stale = True

    @property
    def is_due(self) -> bool:
        return self.is_stale or self._episodes < _EPISODES or self._steps < _STEPS

    def advance(self, replayer: Replayer, parameters: Parameters, now: int) -> bool:
        """Make the next replay that is due, or else that of the recording. False if the env has changed."""
        if self._recording and (self.is_stale or not self.is_due):
            self._replayed_at, is_same = now, replayer.repeats(parameters, self._recording)
            self.is_stale = False
            return is_same
        try:
            recording = replayer.check(parameters, is_first=not self._steps)
        except ValueError:
            self._episodes = self._steps = 0
            raise
        # The longest shows most.
        self._recording = max(filter(None, (self._recording, recording)), key=lambda each: len(each.actions))
        self._episodes += sum(each.episodes for each in replayer.played)
        self._steps += replayer.draws
        return True

    def state(self) -> dict[str, Any]:
        return {"identity": self.identity, "recording": self._recording and self._recording._asdict()}
