"""Families of action distributions: sampling, importance ratios, and the hedges that follow those ratios.

The guarantee rests on ``outputs``, ``move`` and ``ratios``: see part 2 of docs/guarantee.md.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from safepg_gym.core.episodes import Chunk, Episodes, flatten
from safepg_gym.kernels import kernel

# The hedge for a change of std follows the ratio up to this many standard deviations.
_SCALE_CUT = 3.0


class Parameters(NamedTuple):
    """All that learning may change in a policy."""

    theta: np.ndarray  # (outputs, features)
    std: np.ndarray | None  # (outputs,), for a distribution that has one
    hidden: tuple[np.ndarray, ...] = ()  # of a trained network: each layer's weights, then its offsets

    @property
    def units(self) -> np.ndarray:
        """(outputs,): the size of a change of 1 in each output, which is its std if it has one."""
        return np.ones(len(self.theta)) if self.std is None else self.std

    @property
    def is_finite(self) -> bool:
        return math.isfinite(np.vdot(self.theta, self.theta) + sum(each.sum() for each in self.hidden))

    def same_as(self, other: "Parameters") -> bool:
        if self.theta.tobytes() != other.theta.tobytes() or (self.hidden and not self.shares_network(other)):
            return False
        return self.std is None or other.std is None or self.std.tobytes() == other.std.tobytes()

    def shares_network(self, other: "Parameters") -> bool:
        return all(map(np.array_equal, self.hidden, other.hidden))

    def moved(self, change: np.ndarray | float, log_scales: np.ndarray | float) -> "Parameters":
        """A copy with ``change`` added to theta, and ``log_scales`` to log std."""
        std = None if self.std is None else self.std * np.exp(log_scales)
        return Parameters(self.theta + change, std, tuple(each.copy() for each in self.hidden))


class Move(NamedTuple):
    """How a candidate differs from the current policy, at each step."""

    outputs: np.ndarray  # (steps, outputs), the current policy's
    change: np.ndarray  # (steps, outputs), in `Parameters.units`
    log_scales: np.ndarray  # (outputs,), the change of log std

    def at(self, rows: np.ndarray) -> "Move":
        return Move(self.outputs[rows], self.change[rows], self.log_scales)

    def times(self, length: float) -> "Move":
        return Move(self.outputs, length * self.change, length * self.log_scales)


class Ratios(NamedTuple):
    """Each field is (steps,). ``ratio - 1`` is close to ``shift_ratio - 1 + bounded``, the hedge."""

    ratio: np.ndarray  # ρ: the candidate's density over the current policy's, at the action drawn
    shift: np.ndarray  # m: how far a Gaussian's mean moves, in standard deviations
    shift_ratio: np.ndarray  # ρᵘ: the ratio of that move alone, which has no upper bound
    bounded: np.ndarray  # b: has mean 0 given the state
    ceiling: np.ndarray  # b̄: the most that b could have been


class Distribution(ABC):
    """A family of distributions over choices (see ``Chunk``). Arrays are (steps, outputs) unless noted."""

    def outputs(self, parameters: Parameters, episodes: Episodes) -> np.ndarray:
        """What picks one distribution of the family at each step."""
        return linear(episodes.features, parameters.theta)

    def move(
        self,
        current: Parameters,
        candidate: Parameters,
        episodes: Episodes,
        features: np.ndarray | None = None,
    ) -> Move:
        """``features`` are the candidate's, if its network is another. The test gives them in float64."""
        change = linear(episodes.features, (candidate.theta - current.theta) / current.units[:, None])
        if features is not None:
            change += linear(features - episodes.features, candidate.theta / current.units[:, None])
        return Move(self.outputs(current, episodes), change, np.log(candidate.units / current.units))

    def chunk_scores(self, parameters: Parameters, chunk: Chunk) -> np.ndarray:
        """``scores``, laid out like the chunk's choices."""
        episodes, scores = flatten(chunk), np.zeros_like(chunk.choices)
        columns = np.repeat(np.arange(len(chunk.lengths)), chunk.lengths)
        scores[episodes.times, :, columns] = self.scores(self.outputs(parameters, episodes), episodes.choices)
        return scores

    @abstractmethod
    def ratios(self, move: Move, choices: np.ndarray) -> Ratios: ...

    @abstractmethod
    def noise(self, rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        """The randomness from which choices are made."""

    @abstractmethod
    def draw(self, move: Move, noise: np.ndarray, is_moved: np.ndarray) -> np.ndarray:
        """Choices: the candidate's at the steps where ``is_moved``, and the current policy's elsewhere."""

    @abstractmethod
    def restated(self, move: Move, choices: np.ndarray) -> np.ndarray:
        """The same actions, as choices of the candidate."""

    @abstractmethod
    def scores(self, outputs: np.ndarray, choices: np.ndarray) -> np.ndarray:
        """The gradient of the log density in each output."""

    @abstractmethod
    def scale_scores(self, choices: np.ndarray) -> np.ndarray:
        """Its gradient in log std; no columns if there is no std."""

    @abstractmethod
    def information(self, outputs: np.ndarray) -> np.ndarray:
        """The diagonal of the Fisher information in the outputs."""


class Gaussian(Distribution):
    """Independent normal actions. The outputs are their means, and a choice is the standardised noise ε."""

    def ratios(self, move: Move, choices: np.ndarray) -> Ratios:
        """For a change d and scales s: ρ = Π φ((ε − d)/s) / (s φ(ε)), ρᵘ = exp(d·ε − m²/2) and m = |d|."""
        squared_shift = row_dots(move.change, move.change)
        ratio = shift_ratio = np.exp(row_dots(move.change, choices) - squared_shift / 2)
        bounded, ceiling = np.zeros_like(ratio), np.zeros_like(ratio)
        for output in np.flatnonzero(move.log_scales):
            hedge, highest = scale_hedge(math.exp(move.log_scales[output]), choices[:, output])
            bounded += hedge
            ceiling += highest
        if move.log_scales.any():
            moved = self.restated(move, choices)
            ratio = np.exp((row_dots(choices, choices) - row_dots(moved, moved)) / 2 - move.log_scales.sum())
        return Ratios(ratio, np.sqrt(squared_shift), shift_ratio, bounded, ceiling)

    def noise(self, rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        return rng.standard_normal(shape)

    def draw(self, move: Move, noise: np.ndarray, is_moved: np.ndarray) -> np.ndarray:
        return noise + is_moved[:, None] * (move.change + np.expm1(move.log_scales) * noise)

    def restated(self, move: Move, choices: np.ndarray) -> np.ndarray:
        return (choices - move.change) / np.exp(move.log_scales)

    def scores(self, outputs: np.ndarray, choices: np.ndarray) -> np.ndarray:
        return choices

    def chunk_scores(self, parameters: Parameters, chunk: Chunk) -> np.ndarray:
        return chunk.choices

    def scale_scores(self, choices: np.ndarray) -> np.ndarray:
        return choices**2 - 1

    def information(self, outputs: np.ndarray) -> np.ndarray:
        return np.ones_like(outputs)


class Categorical(Distribution):
    """A softmax over the allowed actions. The outputs are log probabilities, and a choice is one-hot."""

    def outputs(self, parameters: Parameters, episodes: Episodes) -> np.ndarray:
        logits = super().outputs(parameters, episodes)
        return self.normalized(logits if episodes.offsets is None else logits + episodes.offsets)

    def normalized(self, logits: np.ndarray) -> np.ndarray:
        return logits - log_sum_exp(logits)[:, None]

    def ratios(self, move: Move, choices: np.ndarray) -> Ratios:
        """For a change d of the logits: ρ = exp(dₐ) / Σ π exp(d), b = ρ − 1, and b̄ is the largest b."""
        log_total = log_sum_exp(move.outputs + move.change)
        bounded = np.expm1(row_dots(move.change, choices) - log_total)
        largest = np.ascontiguousarray(np.where(move.outputs > -np.inf, move.change, -np.inf).T).max(axis=0)
        with np.errstate(over="ignore"):  # an infinite ceiling is still true: it switches the hedge off
            ceiling = np.expm1(largest - log_total)
        return Ratios(bounded + 1, np.zeros_like(bounded), np.ones_like(bounded), bounded, ceiling)

    def noise(self, rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        # Gumbel noise: the largest of the logits plus this is a draw from their softmax.
        return -np.log(rng.standard_exponential(shape))

    def draw(self, move: Move, noise: np.ndarray, is_moved: np.ndarray) -> np.ndarray:
        noisy = np.ascontiguousarray((move.outputs + is_moved[:, None] * move.change + noise).T)
        return (noisy == noisy.max(axis=0)).T.astype(float)

    def restated(self, move: Move, choices: np.ndarray) -> np.ndarray:
        return choices

    def scores(self, outputs: np.ndarray, choices: np.ndarray) -> np.ndarray:
        return choices - np.exp(outputs)

    def scale_scores(self, choices: np.ndarray) -> np.ndarray:
        return choices[:, :0]

    def information(self, outputs: np.ndarray) -> np.ndarray:
        return np.exp(outputs) * -np.expm1(outputs)


class Product(Categorical):
    """Independent categoricals of these sizes, side by side. Their ratios multiply, and their hedges add."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self._columns = [slice(*ends) for ends in pairwise(np.cumsum([0, *sizes]).tolist())]

    def normalized(self, logits: np.ndarray) -> np.ndarray:
        return np.hstack([_PART.normalized(logits[:, part]) for part in self._columns])

    def ratios(self, move: Move, choices: np.ndarray) -> Ratios:
        parts = [_PART.ratios(self._of(move, part), choices[:, part].copy()) for part in self._columns]
        ratio, shift, shift_ratio, bounded, ceiling = np.array(parts).swapaxes(0, 1)
        return Ratios(ratio.prod(axis=0), shift[0], shift_ratio[0], bounded.sum(axis=0), ceiling.sum(axis=0))

    def draw(self, move: Move, noise: np.ndarray, is_moved: np.ndarray) -> np.ndarray:
        return np.hstack(
            [_PART.draw(self._of(move, part), noise[:, part], is_moved) for part in self._columns]
        )

    @staticmethod
    def _of(move: Move, part: slice) -> Move:
        return Move(move.outputs[:, part], move.change[:, part].copy(), move.log_scales[part])


_PART = Categorical()


def scale_hedge(scale: float, choices: np.ndarray) -> tuple[np.ndarray, float]:
    """b and b̄ for one action whose std is multiplied by s = ``scale``; ``choices`` is ε, (steps,).

    b = exp(g·min(ε², 9))/s − M, with g = (1 − s⁻²)/2 and M such that E b = 0.
    """
    growth = (1 - scale**-2) / 2
    at_cut = math.exp(growth * _SCALE_CUT**2) / scale
    mean = math.erf(_SCALE_CUT / scale / math.sqrt(2)) + at_cut * math.erfc(_SCALE_CUT / math.sqrt(2))
    held = np.exp(growth * np.minimum(choices**2, _SCALE_CUT**2)) / scale
    return held - mean, max(1 / scale, at_cut) - mean


def linear(features: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """``features @ weights.T``, computed in the features' precision and given in float64."""
    return (features @ weights.T.astype(features.dtype, copy=False)).astype(float, copy=False)


def log_sum_exp(rows: np.ndarray) -> np.ndarray:
    # Reductions over a short last axis are slow, so work on the transpose.
    columns = np.ascontiguousarray(rows.T)
    largest = columns.max(axis=0)
    return largest + np.log(np.exp(columns - largest).sum(axis=0))


@kernel()
def row_dots(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    dots = np.zeros(len(left))
    for row in range(len(left)):
        for i in range(left.shape[1]):
            dots[row] += left[row, i] * right[row, i]
    return dots
