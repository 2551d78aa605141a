"""The planner's memory: recent episodes of this and earlier policies, up to a fixed size."""

from collections import deque
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from safepg_gym.core.distributions import Parameters
from safepg_gym.core.episodes import Episodes, concatenate, sums_before
from safepg_gym.core.problem import Problem
from safepg_gym.propose.tuning import Tuning


class Sample(NamedTuple):
    """Past episodes, oldest first, with the importance weights that make them the current policy's."""

    episodes: Episodes
    action_weights: np.ndarray  # (steps,), the current policy's density over that of the one that acted
    state_weights: np.ndarray  # (steps,)
    episode_weights: np.ndarray  # (episodes,), what each is worth, in episodes of the current policy

    def recent(self, tuning: Tuning) -> "Sample":
        """The newest episodes, for work that would be too slow on all of them."""
        steps, count = len(self.state_weights), len(self.episode_weights)
        wanted = max(tuning.recent_steps * count // steps, tuning.min_recent_episodes)
        kept = self.episodes.between(max(count - wanted, 0), count)
        rows, weights = slice(-len(kept.times), None), self.episode_weights[-wanted:]
        return Sample(kept, self.action_weights[rows], self.state_weights[rows], weights)


class Part(NamedTuple):
    episodes: Episodes
    policy: Parameters  # the one that ran them


class Pool:
    def __init__(self, tuning: Tuning) -> None:
        self._tuning = tuning
        self._parts: deque[Part] = deque()
        self._n_steps = self._n_episodes = 0

    def __len__(self) -> int:
        return self._n_episodes

    @property
    def capacity(self) -> int:
        """About how many episodes like these it can hold."""
        return max(self._max_steps() * len(self) // self._n_steps, self._tuning.min_pool_episodes)

    def add(self, episodes: Episodes, policy: Parameters) -> None:
        if self._parts and policy.same_as(self._parts[-1].policy):
            policy = self._parts[-1].policy  # one object for each policy, so that `sample` can group by it
        self._parts.append(Part(episodes, policy))
        self._n_steps += len(episodes.rewards)
        self._n_episodes += len(episodes.lengths)
        while self._n_steps > self._max_steps():
            if len(self) - len(self._parts[0].episodes.lengths) < self._tuning.min_pool_episodes:
                break
            self._drop_oldest()

    def sample(self, problem: Problem, current: Parameters) -> Sample:
        by_policy = [list(parts) for _, parts in groupby(self._parts, lambda part: id(part.policy))]
        while len(by_policy) > self._tuning.max_policies:
            for _ in by_policy.pop(0):
                self._drop_oldest()
        episodes, end, trust = concatenate([part.episodes for part in self._parts]), len(self), 1.0
        sample = Sample(episodes, np.ones(self._n_steps), np.ones(self._n_steps), np.ones(len(self)))
        for parts in reversed(by_policy):
            first = end - sum(len(part.episodes.lengths) for part in parts)
            if not parts[0].policy.same_as(current):
                trust *= self._tuning.age_decay
                old, rows = episodes.between(first, end), episodes.rows(first, end)
                actions, states, worth = _reweight(problem, old, parts[0].policy, current, self._tuning)
                sample.action_weights[rows], sample.state_weights[rows] = actions, trust * states
                sample.episode_weights[first:end] = trust * worth
            end = first
        return sample

    def first_features(self) -> np.ndarray:
        return self._parts[0].episodes.features

    def state(self) -> list[dict[str, Any]]:
        """The newest episodes, up to a few megabytes."""
        kept, numbers = [], 0
        for episodes, policy in reversed(self._parts):
            numbers += len(episodes.rewards) * _numbers_per_step(episodes)
            if numbers > self._tuning.saved_numbers:
                break
            kept.append({"episodes": episodes._asdict(), "policy": policy._asdict()})
        return kept[::-1]

    def _max_steps(self) -> int:
        width = _numbers_per_step(self._parts[-1].episodes)
        return min(self._tuning.pool_steps, self._tuning.pool_numbers // width)

    def _drop_oldest(self) -> None:
        episodes = self._parts.popleft().episodes
        self._n_steps -= len(episodes.rewards)
        self._n_episodes -= len(episodes.lengths)


def state_weights(ratios: np.ndarray, times: np.ndarray, tuning: Tuning) -> np.ndarray:
    """How much likelier each state is under another policy, given the ratios of the actions before it.

    The products of ratios are decayed, capped and normalised at each time, so that no few can dominate.
    """
    cap, alive = tuning.max_weight, np.bincount(times)
    weights = np.minimum(np.exp(sums_before(np.log(ratios), times, tuning.state_memory)), cap) + 1e-30
    if tuning.survival and alive[-1] < alive[0]:
        # Normalise to the number of episodes that the other policy would have kept going.
        acted = weights * ratios
        survival = np.bincount(times[1:], acted[:-1])[1:] / np.bincount(times, acted)[:-1]
        alive = np.minimum(alive[0] * np.cumprod(np.append(1, survival)), cap * alive) + 1e-30
    return weights * (alive / np.bincount(times, weights))[times]


def _numbers_per_step(episodes: Episodes) -> int:
    return episodes.features.shape[1] + episodes.choices.shape[1] + 2


def _reweight(
    problem: Problem, episodes: Episodes, old: Parameters, current: Parameters, tuning: Tuning
) -> tuple[np.ndarray, np.ndarray, float]:
    """``Sample``'s weights for episodes of ``old``. They are restated for ``current``, in place."""
    distribution, features = problem.distribution, problem.features(old, current, episodes.features)
    move, choices = distribution.move(old, current, episodes, features), episodes.choices
    if features is not None:
        episodes.features[...] = features
    with np.errstate(all="ignore"):  # weights that were set by hand may be far from the old ones
        actions = np.clip(np.nan_to_num(distribution.ratios(move, choices).ratio), 1e-9, tuning.max_weight)
    states = state_weights(
        actions if tuning.reweight_states else np.ones_like(actions), episodes.times, tuning
    )
    both = actions * states
    trust = both.mean() ** 2 / np.mean(both**2) if tuning.effective_size else 1.0
    choices[...] = np.clip(distribution.restated(move, choices), -tuning.max_choice, tuning.max_choice)
    return actions, trust * states, trust * np.average(actions, weights=states)
