"""What all collectors share: the interface, the meter, and the reduction of a chunk where it is made."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numba import njit

from safepg_gym.meta.protocol import Chunk, Parameters, Problem
from safepg_gym.rollouts.head import Head

# A chunk of this many numbers fits a core's cache.
_CHUNK_NUMBERS = 2**17


@dataclass
class Meter:
    """Everything collected so far, whether used or not, and the totals at which to stop."""

    episodes: int = 0
    timesteps: int = 0
    episode_limit: float = math.inf
    timestep_limit: float = math.inf

    def allow(self, episodes: float, timesteps: float) -> None:
        self.episode_limit, self.timestep_limit = self.episodes + episodes, self.timesteps + timesteps

    @property
    def is_spent(self) -> bool:
        return self.episodes >= self.episode_limit or self.timesteps >= self.timestep_limit

    def affordable(self, episodes: int, horizon: int) -> int:
        """How many of ``episodes`` would all begin within the budget, however long they last."""
        steps_left = min(self.timestep_limit - self.timesteps, episodes * horizon)
        return max(int(min(math.ceil(steps_left / horizon), self.episode_limit - self.episodes)), 0)


class Tally(NamedTuple):
    """What the loop checks and logs of a chunk, whatever the meta-optimizer makes of it."""

    returns: np.ndarray  # undiscounted
    lengths: np.ndarray
    timesteps: int
    discounted_total: float
    lowest_reward: float
    highest_reward: float
    lowest_return: float  # discounted
    highest_return: float
    largest_feature: float  # 0 unless it was measured


class Reducer(NamedTuple):
    summarize: Callable[[Chunk], Any]
    gamma: float
    measures_features: bool

    def __call__(self, chunk: Chunk) -> tuple[Tally, Any]:
        returns = np.zeros(len(chunk.lengths))
        figures = _tally(chunk.rewards, chunk.lengths, self.gamma, returns)
        if not math.isfinite(figures[1]):
            raise ValueError("The env gave a reward that is NaN or infinite. Make its rewards finite.")
        largest = float(np.abs(chunk.features).max()) if self.measures_features else 0.0
        return Tally(returns, chunk.lengths, *figures, largest), self.summarize(chunk)


class Collector(ABC):
    """Gathers whole episodes during one ``learn`` call, and counts them on the meter.

    Which episodes it hands over, and in what order, must never depend on how they turned out.
    """

    def __init__(self, head: Head, problem: Problem, meter: Meter, seed: np.random.SeedSequence) -> None:
        self.head, self.horizon, self.meter, self.seed = head, problem.horizon, meter, seed
        self.chunk_size = max(_CHUNK_NUMBERS // (self.horizon * (head.features.size + head.n_outputs + 1)), 1)

    @abstractmethod
    def collect(self, parameters: Parameters, episodes: int, reduce: Reducer) -> Iterator[tuple[Tally, Any]]:
        """Yield that many episodes, or fewer near the budget's end, reduced chunk by chunk."""

    @property
    def has_episodes_under_way(self) -> bool:
        """Whether it holds episodes for the next request."""
        return False

    @property
    def is_done(self) -> bool:
        return self.meter.is_spent and not self.has_episodes_under_way

    #: Whether features are within their bound by construction.
    keeps_feature_bound = False

    def close(self) -> None:  # noqa: B027
        """Release threads and workers."""

    def _counted(self, results: Iterator[tuple[Tally, Any]]) -> Iterator[tuple[Tally, Any]]:
        for tally, summary in results:
            self.meter.episodes += len(tally.lengths)
            self.meter.timesteps += tally.timesteps
            yield tally, summary


@njit(cache=True, nogil=True, fastmath={"contract"})
def _tally(
    rewards: np.ndarray, lengths: np.ndarray, gamma: float, returns: np.ndarray
) -> tuple[int, float, float, float, float, float]:
    episodes = len(lengths)
    discounted, lowest, highest = np.zeros(episodes), np.zeros(episodes), np.zeros(episodes)
    discount = 1.0
    for t in range(len(rewards)):
        for n in range(episodes):
            reward = rewards[t, n]
            returns[n] += reward
            discounted[n] += discount * reward
            lowest[n], highest[n] = min(lowest[n], reward), max(highest[n], reward)
        discount *= gamma
    timesteps, total = 0, 0.0
    low, high, worst, best = 0.0, 0.0, discounted[0], discounted[0]
    for n in range(episodes):
        timesteps += lengths[n]
        total += discounted[n]
        low, high = min(low, lowest[n]), max(high, highest[n])
        worst, best = min(worst, discounted[n]), max(best, discounted[n])
    return timesteps, total, low, high, worst, best
