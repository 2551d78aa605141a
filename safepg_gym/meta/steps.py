"""Episodes laid end to end, one row a step: the form in which they are scored and planned on."""

from collections.abc import Sequence
from itertools import pairwise, starmap
from typing import NamedTuple

import numpy as np
from numba import njit

from safepg_gym.meta.protocol import Chunk


class Steps(NamedTuple):
    features: np.ndarray  # (steps, features)
    choices: np.ndarray  # (steps, outputs)
    rewards: np.ndarray  # (steps,)
    times: np.ndarray  # (steps,), counted from each episode's start
    lengths: np.ndarray  # (episodes,)

    @property
    def starts(self) -> np.ndarray:
        return np.cumsum(self.lengths) - self.lengths

    def episode_sums(self, values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(values, self.starts, axis=0)

    def rows(self, first: int, end: int) -> slice:
        """Those of the episodes from ``first`` up to ``end``."""
        return slice(self.lengths[:first].sum(), self.lengths[:end].sum())

    def split(self, parts: int) -> list[tuple[slice, slice]]:
        """The episodes and the rows of at most so many parts, with equally many episodes in each."""
        parts = min(parts, len(self.lengths))
        cuts = np.arange(parts + 1) * len(self.lengths) // parts
        rows = np.append(0, np.cumsum(self.lengths))[cuts]
        return list(zip(*(starmap(slice, pairwise(each.tolist())) for each in (cuts, rows)), strict=True))

    def thinned(self, rows: int) -> slice:
        """About so many rows, evenly spread. The stride is odd, so as to miss no time of an even horizon."""
        return slice(None, None, len(self.times) // rows | 1)

    def last(self, episodes: int) -> "Steps":
        lengths = self.lengths[-episodes:]
        first = len(self.rewards) - lengths.sum()
        return Steps(
            self.features[first:], self.choices[first:], self.rewards[first:], self.times[first:], lengths
        )


def flatten(chunk: Chunk) -> Steps:
    return Steps(*_flatten(*chunk), chunk.lengths)


def concatenate(parts: Sequence[Steps]) -> Steps:
    return Steps(*map(np.concatenate, zip(*parts, strict=True)))


@njit(cache=True, nogil=True)
def _flatten(
    features: np.ndarray, choices: np.ndarray, rewards: np.ndarray, lengths: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    total = 0
    for length in lengths:
        total += length
    flat_features = np.empty((total, features.shape[1]))
    flat_choices = np.empty((total, choices.shape[1]))
    flat_rewards = np.empty(total)
    times = np.empty(total, np.int64)
    row = 0
    for episode in range(len(lengths)):
        for t in range(lengths[episode]):
            for i in range(features.shape[1]):
                flat_features[row, i] = features[t, i, episode]
            for i in range(choices.shape[1]):
                flat_choices[row, i] = choices[t, i, episode]
            flat_rewards[row] = rewards[t, episode]
            times[row] = t
            row += 1
    return flat_features, flat_choices, flat_rewards, times


@njit(cache=True, nogil=True)
def sums_before(values: np.ndarray, times: np.ndarray, decay: float) -> np.ndarray:
    """For each step, the sum of ``values`` over the earlier steps of its episode, each decayed by its age."""
    sums = np.empty(len(values))
    for row in range(len(values)):
        sums[row] = decay * sums[row - 1] + values[row - 1] if times[row] else 0.0
    return sums


@njit(cache=True, nogil=True)
def sums_onward(values: np.ndarray, times: np.ndarray, decay: float) -> np.ndarray:
    """For each step, the sum of ``values`` from there to its episode's end, each decayed by its distance."""
    sums = values.copy()
    for row in range(len(values) - 1, 0, -1):
        if times[row]:
            sums[row - 1] += decay * sums[row]
    return sums
