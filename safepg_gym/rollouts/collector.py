"""What all collectors share: the interface, the meter, and the reduction of a chunk where it is made."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from safepg_gym.certify.ranges import Extremes
from safepg_gym.facts.drivers import Driver
from safepg_gym.kernels import kernel
from safepg_gym.meta.protocol import Chunk, Parameters, Problem
from safepg_gym.policies.head import Head

# A chunk of this many numbers fits a core's cache.
_CHUNK_NUMBERS = 2**18
# Fewer episodes than this leave the vector units idle, so a chunk may outgrow the cache to hold them.
_WIDE_CHUNK, _MAX_CHUNK_NUMBERS = 64, 2**22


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

    lengths: np.ndarray
    timesteps: int
    discounted_total: float
    extremes: Extremes
    returns: np.ndarray  # undiscounted, of the last few episodes
    largest_feature: float  # 0 unless it was measured


class Reducer(NamedTuple):
    summarize: Callable[[Chunk], Any]
    gamma: float
    returns_wanted: int
    measures_features: bool

    def __call__(self, chunk: Chunk) -> tuple[Tally, Any]:
        timesteps, total, rewards, discounted, returns = _tally(
            chunk.rewards, chunk.lengths, self.gamma, self.returns_wanted
        )
        require_finite(total)
        largest = float(np.abs(chunk.features).max()) if self.measures_features else 0.0
        tally = Tally(chunk.lengths, timesteps, total, Extremes(rewards, discounted), returns, largest)
        return tally, self.summarize(chunk)


def require_finite(total: float) -> None:
    if not math.isfinite(total):
        raise ValueError("The env gave a reward that is NaN or infinite. Make its rewards finite.")


class Collector(ABC):
    """Gathers whole episodes during one ``learn`` call, and counts them on the meter.

    Which episodes it hands over, and in what order, must never depend on how they turned out.
    """

    #: Steps the same env, for replays; None for the built-in simulator.
    driver: Driver | None = None

    def __init__(self, head: Head, problem: Problem, meter: Meter, seed: np.random.SeedSequence) -> None:
        self.head, self.horizon, self.meter, self.seed = head, problem.horizon, meter, seed
        self.chunk_size = self._chunk_size(_WIDE_CHUNK)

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

    #: Whether it runs something in place of the env, and so would not see an edit to it.
    runs_a_copy = False
    #: Whether features are within their bound by construction.
    keeps_feature_bound = False

    def queued_rewards(self) -> np.ndarray:
        """Those so far of the episodes under way."""
        return np.zeros(0)

    def drop_episodes(self) -> None:  # noqa: B027
        """Let go of those under way: someone else has stepped the env."""

    def close(self) -> None:  # noqa: B027
        """Release threads and workers."""

    def _chunk_size(self, lanes: int) -> int:
        numbers = self.horizon * (self.head.features.size + self.head.n_outputs + 1)
        return max(_CHUNK_NUMBERS // numbers, min(lanes, _WIDE_CHUNK, _MAX_CHUNK_NUMBERS // numbers), 1)

    def _counted(self, results: Iterator[tuple[Tally, Any]]) -> Iterator[tuple[Tally, Any]]:
        for tally, summary in results:
            self.meter.episodes += len(tally.lengths)
            self.meter.timesteps += tally.timesteps
            yield tally, summary


@kernel(fastmath={"reassoc", "contract"})
def _tally(
    rewards: np.ndarray, lengths: np.ndarray, gamma: float, returns_wanted: int
) -> tuple[int, float, tuple[float, float], tuple[float, float], np.ndarray]:
    first = max(len(lengths) - returns_wanted, 0)
    returns, discounted = np.zeros(len(lengths) - first), np.zeros(len(lengths))
    # A column's extremes vectorise, where those of the whole array would not.
    lows, highs = np.zeros_like(rewards[0]), np.zeros_like(rewards[0])
    last = len(rewards) - 1
    for t in range(0, len(rewards), 4):  # four steps for each trip to memory; past the end they count for 0
        a, b, c, d = (
            rewards[t],
            rewards[min(t + 1, last)],
            rewards[min(t + 2, last)],
            rewards[min(t + 3, last)],
        )
        w, x, y, z = gamma**t, gamma * (t < last), gamma**2 * (t + 1 < last), gamma**3 * (t + 2 < last)
        for n in range(len(lengths)):
            lows[n], highs[n] = min(lows[n], a[n], b[n], c[n], d[n]), max(highs[n], a[n], b[n], c[n], d[n])
            discounted[n] += w * (a[n] + x * b[n] + y * c[n] + z * d[n])
    for t in range(len(rewards)):
        for n in range(len(returns)):
            returns[n] += rewards[t, first + n]
    timesteps, total, lowest, highest, worst, best = 0, 0.0, lows[0], highs[0], discounted[0], discounted[0]
    for n in range(len(lengths)):
        timesteps, total = timesteps + lengths[n], total + discounted[n]
        lowest, highest = min(lowest, lows[n]), max(highest, highs[n])
        worst, best = min(worst, discounted[n]), max(best, discounted[n])
    return timesteps, total, (lowest, highest), (worst, best), returns
