"""Whole episodes of one policy, in two layouts: side by side as collected, and end to end as scored."""

from collections.abc import Sequence
from itertools import pairwise, starmap
from typing import NamedTuple

import numpy as np

from safepg_gym.kernels import kernel


class Chunk(NamedTuple):
    """Episodes side by side, in the order in which they began; zeros follow an episode's end.

    A choice is what the policy drew: for a Gaussian the unclipped action's distance from the mean,
    in standard deviations; for a softmax the action, one-hot.
    """

    features: np.ndarray  # (steps, features, episodes); the flat observation comes first
    choices: np.ndarray  # (steps, outputs, episodes)
    rewards: np.ndarray  # (steps, episodes)
    lengths: np.ndarray  # (episodes,)
    offsets: np.ndarray | None = None  # like choices, added to logits: a rule's preference; -inf if masked


class Episodes(NamedTuple):
    """The same end to end, one row a step."""

    features: np.ndarray  # (steps, features)
    choices: np.ndarray  # (steps, outputs)
    rewards: np.ndarray  # (steps,)
    times: np.ndarray  # (steps,), counted from each episode's start
    lengths: np.ndarray  # (episodes,)
    offsets: np.ndarray | None = None  # (steps, outputs)

    @property
    def starts(self) -> np.ndarray:
        return np.cumsum(self.lengths) - self.lengths

    def episode_sums(self, values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(values, self.starts, axis=0)

    def rows(self, first: int, end: int) -> slice:
        """Those of the episodes from ``first`` up to ``end``."""
        return slice(self.lengths[:first].sum(), self.lengths[:end].sum())

    def between(self, first: int, end: int) -> "Episodes":
        """A view of the episodes from ``first`` up to ``end``."""
        rows = self.rows(first, end)
        steps = (each[rows] for each in (self.features, self.choices, self.rewards, self.times))
        offsets = None if self.offsets is None else self.offsets[rows]
        return Episodes(*steps, self.lengths[first:end], offsets)  # type: ignore[call-arg]

    def split(self, parts: int) -> list[tuple[slice, slice]]:
        """The episodes and the rows of at most so many parts, with equally many episodes in each."""
        parts = min(parts, len(self.lengths))
        cuts = np.arange(parts + 1) * len(self.lengths) // parts
        rows = np.append(0, np.cumsum(self.lengths))[cuts]
        return list(zip(*(starmap(slice, pairwise(each.tolist())) for each in (cuts, rows)), strict=True))

    def thinned(self, rows: int) -> slice:
        """About so many rows, evenly spread. The stride is odd, so as to miss no time of an even horizon."""
        return slice(None, None, len(self.times) // rows | 1)


def flatten(chunk: Chunk) -> Episodes:
    lengths = chunk.lengths
    times = np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)
    features, choices, rewards = (
        _end_to_end(each, lengths) for each in (chunk.features, chunk.choices, chunk.rewards[:, None])
    )
    offsets = None if chunk.offsets is None else _end_to_end(chunk.offsets, lengths)
    return Episodes(features, choices, rewards[:, 0], times, lengths, offsets)


def concatenate(parts: Sequence[Episodes]) -> Episodes:
    fields = zip(*parts, strict=True)
    return Episodes._make(None if each[0] is None else np.concatenate(each) for each in fields)


@kernel()
def _end_to_end(values: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    rows, row = np.empty((lengths.sum(), values.shape[1])), 0
    for episode in range(len(lengths)):
        for t in range(lengths[episode]):
            for i in range(values.shape[1]):
                rows[row, i] = values[t, i, episode]
            row += 1
    return rows


@kernel()
def sums_before(values: np.ndarray, times: np.ndarray, decay: float) -> np.ndarray:
    """For each step, the sum of ``values`` over the earlier steps of its episode, each decayed by its age."""
    sums = np.empty(len(values))
    for row in range(len(values)):
        sums[row] = decay * sums[row - 1] + values[row - 1] if times[row] else 0.0
    return sums


@kernel()
def sums_onward(values: np.ndarray, times: np.ndarray, decay: float) -> np.ndarray:
    """For each step, the sum of ``values`` from there to its episode's end, each decayed by its distance."""
    sums = values.copy()
    for row in range(len(values) - 1, 0, -1):
        if times[row]:
            sums[row - 1] += decay * sums[row]
    return sums
