"""Whole episodes from envs that run side by side, handed over in the order in which they began.

Taking episodes as they finish would favour short ones. Here each gets its place in a queue before its
first step, and leaves only after all that are ahead of it, so what comes out is an i.i.d. sequence.
"""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from safepg_gym.facts.drivers import Driver, env_seed
from safepg_gym.facts.spaces import select
from safepg_gym.kernels import kernel
from safepg_gym.meta.protocol import Chunk, Parameters
from safepg_gym.policies.head import Head, Memory
from safepg_gym.rollouts.collector import Meter

# Noise is drawn for this many steps at a time.
_NOISE_STEPS = 64


class Shown(NamedTuple):
    """One step of the batch, as callbacks see it."""

    last_obs: Any
    actions: np.ndarray  # as they were sent
    log_probs: np.ndarray | None  # of the actions before clipping, if asked for
    new_obs: Any
    rewards: np.ndarray
    dones: np.ndarray
    infos: Any


def copied(step: Shown) -> Shown:
    """For showing later: an env may reuse its arrays."""
    arrays = ("last_obs", "actions", "new_obs", "rewards", "dones")
    return step._replace(**{name: select(getattr(step, name), ...) for name in arrays})


class Hooks(NamedTuple):
    #: After each step. If it returns true, no more episodes begin before `on_idle` has been called.
    on_step: Callable[[Shown], bool | None] | None = None
    #: After each step that ended an episode: the infos and dones.
    on_end: Callable[[Any, np.ndarray], None] | None = None
    #: Before each reset of the batch. No episode is under way, so it may use the env.
    on_idle: Callable[[], None] | None = None
    wants_log_probs: bool = False


@dataclass(slots=True)
class _Episode:
    lane: int
    start: int
    length: int = 0  # until it ends


class EpisodeStream:
    """Records every step of every env (a lane) on one tape, and cuts episodes from it."""

    def __init__(self, driver: Driver, head: Head, horizon: int, meter: Meter, hooks: Hooks) -> None:
        self._driver, self._head, self._horizon = driver, head, horizon
        self._meter, self._hooks = meter, hooks
        widths = (head.features.size, head.n_outputs, 1, head.n_outputs * head.has_offsets)
        self._tape = [np.ones((_NOISE_STEPS, width, driver.num_envs)) for width in widths]
        self._running: deque[_Episode] = deque()  # from the oldest unfinished one on
        self._finished: deque[_Episode] = deque()

    def restart(self, parameters: Parameters, seed: np.random.SeedSequence) -> None:
        """Drop all episodes, and go on with another policy or seed."""
        self._parameters = parameters
        noise_seed, start_seed = seed.spawn(2)
        self._env_seed: int | None = env_seed(start_seed)
        self._rng = np.random.default_rng(noise_seed)
        self.clear()
        self._now = self._tape_start = 0
        self._needs_reset = True

    def clear(self) -> None:
        self._running.clear()
        self._finished.clear()

    @property
    def is_empty(self) -> bool:
        return not (self._running or self._finished)

    def queued_rewards(self) -> np.ndarray:
        """Those so far of the episodes that have begun, and have not been handed over."""
        paid, parts = self._tape[2], [np.zeros(0)]
        for each in (*self._finished, *self._running):
            first = each.start - self._tape_start
            parts.append(paid[first : first + (each.length or self._now - each.start), 0, each.lane])
        return np.concatenate(parts)

    def take(self, episodes: int) -> Chunk | None:
        """The next episodes; fewer, or None, once the budget is spent."""
        while len(self._finished) < episodes and (self._running or not self._meter.is_spent):
            if self._needs_reset and not self._running:
                self._reset()
            self._begin()
            self._advance()
        taken = [self._finished.popleft() for _ in range(min(episodes, len(self._finished)))]
        if not taken:
            return None
        lanes, rows, lengths = np.array(
            [(e.lane, e.start - self._tape_start, e.length) for e in taken]
        ).T.copy()
        features, choices, rewards, offsets = (_cut(track, lanes, rows, lengths) for track in self._tape)
        return Chunk(features, choices, rewards[:, 0], lengths, offsets if self._head.has_offsets else None)

    def _reset(self) -> None:
        if self._hooks.on_idle:
            self._hooks.on_idle()
        self._observations = self._driver.reset(self._env_seed)
        self._env_seed, self._needs_reset = None, False
        self._fresh = list(range(self._driver.num_envs))
        self._resetting: list[int] = []
        self._lanes: list[_Episode | None] = [None] * self._driver.num_envs
        self._memory: Memory = [None] * self._driver.num_envs

    def _begin(self) -> None:
        """Queue the episodes about to start. Lanes cannot pause, so unwanted ones run on unrecorded."""
        for lane in self._fresh:
            if not (self._needs_reset or self._meter.is_spent):
                self._lanes[lane] = episode = _Episode(lane, self._now)
                self._running.append(episode)
            self._meter.episodes += 1
            self._memory[lane] = None
        self._fresh = []

    def _advance(self) -> None:
        """Step until an episode ends or begins. This is the hot loop."""
        act, step, meter, on_step = self._head.act, self._driver.step, self._meter, self._hooks.on_step
        parameters, observations, now = self._parameters, self._observations, self._now
        head, memory = self._head, self._memory
        has_masks, has_offsets = head.has_masks, head.has_offsets
        varies = has_offsets or head.controller is not None
        offsets = np.empty(0) if varies else head.offsets(None, memory)
        stepping = self._driver.num_envs - len(self._resetting)
        cutoff = self._running[0].start + self._horizon if self._running else math.inf
        until = now + 1 if self._resetting else cutoff
        features, choices, paid, kept_offsets = self._tape
        while True:
            if now % _NOISE_STEPS == 0:
                self._extend_tape(now)
                features, choices, paid, kept_offsets = self._tape
            row = now - self._tape_start
            if varies:
                offsets = head.offsets(observations, memory, self._driver.masks() if has_masks else None)
                if has_offsets:
                    kept_offsets[row] = offsets
            last = observations
            actions = act(parameters, observations, features[row], choices[row], offsets)
            observations, rewards, dones, infos = step(actions)
            paid[row] = rewards
            self._now = now = now + 1
            meter.timesteps += stepping
            ended = dones.nonzero()[0]
            if on_step:
                drawn = parameters, features[row], choices[row], offsets
                log_probs = head.log_probs(*drawn) if self._hooks.wants_log_probs else None
                if on_step(Shown(last, actions, log_probs, observations, rewards, dones, infos)):
                    self._needs_reset = True
            if len(ended) or now >= until:
                break
        self._observations = observations
        self._end(ended.tolist())
        if len(ended) and self._hooks.on_end:
            self._hooks.on_end(infos, dones)

    def _end(self, ended: list[int]) -> None:
        self._fresh, self._resetting = (
            (self._resetting, ended) if self._driver.resets_next_step else (ended, [])
        )
        for lane in ended:
            self._needs_reset |= self._driver.waits_for_reset
            if episode := self._lanes[lane]:
                episode.length = self._now - episode.start
                self._lanes[lane] = None
        while self._running:
            oldest = self._running[0]
            if not oldest.length:
                if self._now - oldest.start < self._horizon:
                    break
                # One lane cannot be reset alone: let the others finish, then reset them all.
                oldest.length, self._lanes[oldest.lane], self._needs_reset = self._horizon, None, True
            self._finished.append(self._running.popleft())

    def _extend_tape(self, now: int) -> None:
        """Make room for the next steps, dropping rows that no queued episode needs, and draw their noise."""
        row, capacity = now - self._tape_start, len(self._tape[0])
        if row + _NOISE_STEPS > capacity:
            queue = self._finished or self._running
            kept = now - queue[0].start if queue else 0
            for index, track in enumerate(self._tape):
                if 2 * (kept + _NOISE_STEPS) > capacity:
                    self._tape[index] = np.ones((3 * (kept + _NOISE_STEPS), *track.shape[1:]))
                self._tape[index][:kept] = track[row - kept : row]
            self._tape_start, row = now - kept, kept
        noise = self._tape[1][row : row + _NOISE_STEPS]
        noise[...] = self._head.distribution.noise(self._rng, noise.shape)


@kernel()
def _cut(track: np.ndarray, lanes: np.ndarray, rows: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    longest = 0
    for length in lengths:
        longest = max(longest, length)
    out = np.zeros((longest, track.shape[1], len(lanes)))
    for t in range(longest):
        for episode in range(len(lanes)):
            if t < lengths[episode]:
                for i in range(track.shape[1]):
                    out[t, i, episode] = track[rows[episode] + t, i, lanes[episode]]
    return out
