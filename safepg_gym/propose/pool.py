"""The planner's memory: recent episodes of this and earlier policies, up to a fixed size."""

from collections import deque
from typing import Any, NamedTuple

import numpy as np

from safepg_gym.core.distributions import Distribution, Parameters
from safepg_gym.core.episodes import Episodes, concatenate, sums_before

MAX_STEPS = 2**18
MAX_NUMBERS = 2**24
_SAVED_NUMBERS = 2**19
# However long they are, planning needs a few episodes.
_LEAST_EPISODES = 16
_MAX_POLICIES = 5
# Each older policy counts for this much of the one after it.
_AGE_DECAY = 0.7
# A state is reweighted for the actions that led to it; each step further back counts for this much.
_STATE_MEMORY = 0.95
_MAX_WEIGHT = 5.0


class Sample(NamedTuple):
    """Past steps, oldest first, restated as if the current policy had taken them."""

    steps: Episodes
    action_weights: np.ndarray  # (steps,), the current policy's density over that of the one that acted
    state_weights: np.ndarray  # (steps,)
    episode_weights: np.ndarray  # (episodes,)

    def recent(self, steps: int) -> "Sample":
        """The newest episodes: about so many steps, or more if that would be too few episodes."""
        total, episodes = len(self.steps.times), len(self.steps.lengths)
        kept = self.steps.between(
            max(episodes - max(steps * episodes // total, 8 * _LEAST_EPISODES), 0), episodes
        )
        rows, weights = slice(-len(kept.times), None), self.episode_weights[-len(kept.lengths) :]
        return Sample(kept, self.action_weights[rows], self.state_weights[rows], weights)


class Pool:
    def __init__(self) -> None:
        self._parts: deque[tuple[Episodes, Parameters]] = deque()
        self._steps = self._episodes = 0

    def add(self, steps: Episodes, policy: Parameters) -> None:
        self._parts.append((steps, policy))
        self._steps += len(steps.rewards)
        self._episodes += len(steps.lengths)
        while self._steps > _capacity(steps) and self._episodes - self._oldest_size >= _LEAST_EPISODES:
            self._drop_oldest()

    @property
    def room(self) -> int:
        """About how many episodes like these it can hold."""
        return max(_capacity(self._parts[-1][0]) * self._episodes // self._steps, _LEAST_EPISODES)

    def sample(self, distribution: Distribution, current: Parameters) -> Sample:
        policies = self._policies()
        for _, episodes in policies[:-_MAX_POLICIES]:
            while episodes:
                episodes -= self._drop_oldest()
        steps = concatenate([part for part, _ in self._parts])
        sample = Sample(
            steps, np.ones(len(steps.times)), np.ones(len(steps.times)), np.ones(len(steps.lengths))
        )
        end, age = len(steps.lengths), 0
        for policy, episodes in reversed(policies[-_MAX_POLICIES:]):
            if not policy.same_as(current):
                age += 1
                _restate(distribution, sample, end - episodes, end, policy, current, _AGE_DECAY**age)
            end -= episodes
        return sample

    def state(self) -> list[dict[str, Any]]:
        """The newest episodes, up to a few megabytes."""
        kept, numbers = [], 0
        for steps, policy in reversed(self._parts):
            numbers += len(steps.rewards) * _width(steps)
            if numbers > _SAVED_NUMBERS:
                break
            kept.append({"steps": steps._asdict(), "policy": policy._asdict()})
        return kept[::-1]

    @classmethod
    def restored(cls, state: list[dict[str, Any]]) -> "Pool":
        pool = cls()
        for part in state:
            pool.add(Episodes(**part["steps"]), Parameters(**part["policy"]))
        return pool

    def __len__(self) -> int:
        return self._episodes

    def _policies(self) -> list[tuple[Parameters, int]]:
        """Each policy, oldest first, with the number of its episodes."""
        found: list[tuple[Parameters, int]] = []
        for steps, policy in self._parts:
            is_same = found and (policy is found[-1][0] or policy.same_as(found[-1][0]))
            found.append((policy, len(steps.lengths) + (found.pop()[1] if is_same else 0)))
        return found

    @property
    def _oldest_size(self) -> int:
        return len(self._parts[0][0].lengths)

    def _drop_oldest(self) -> int:
        steps, _ = self._parts.popleft()
        self._steps -= len(steps.rewards)
        self._episodes -= len(steps.lengths)
        return len(steps.lengths)


def _width(steps: Episodes) -> int:
    return steps.features.shape[1] + steps.choices.shape[1] + 2


def _capacity(steps: Episodes) -> int:
    return min(MAX_STEPS, MAX_NUMBERS // _width(steps))


def state_weights(ratios: np.ndarray, times: np.ndarray) -> np.ndarray:
    """How much likelier each state would be, given the ratios of the actions that led to it.

    Decayed, capped and normalised at each time, so that a few huge products cannot decide.
    """
    weights = np.minimum(np.exp(sums_before(np.log(ratios), times, _STATE_MEMORY)), _MAX_WEIGHT) + 1e-30
    alive = np.bincount(times)
    if alive[-1] < alive[0]:  # other actions would end episodes sooner or later
        acted = weights * ratios
        going_on = np.bincount(times[1:], acted[:-1])[1:] / np.bincount(times, acted)[:-1]
        alive = np.minimum(alive[0] * np.cumprod(np.append(1, going_on)), _MAX_WEIGHT * alive) + 1e-30
    return weights * (alive / np.bincount(times, weights))[times]


def _restate(
    distribution: Distribution,
    sample: Sample,
    first: int,
    end: int,
    policy: Parameters,
    current: Parameters,
    trust: float,
) -> None:
    """Weight, in place, the episodes from ``first`` to ``end``, which ``policy`` ran."""
    rows = sample.steps.rows(first, end)
    steps = sample.steps.between(first, end)
    move = distribution.move(policy, current, steps)
    with np.errstate(all="ignore"):  # weights that were set by hand may be far from the old ones
        actions = np.clip(np.nan_to_num(distribution.ratios(move, steps.choices).ratio), 1e-9, _MAX_WEIGHT)
    states = state_weights(actions, steps.times)
    both = actions * states
    trust *= both.mean() ** 2 / np.mean(both**2)
    sample.action_weights[rows] = actions
    sample.state_weights[rows] = trust * states
    sample.episode_weights[first:end] = trust * np.average(actions, weights=states)
    steps.choices[...] = np.clip(distribution.restated(move, steps.choices), -10, 10)
