"""Importance ratios of a candidate to the current policy, and zero-mean terms that follow them."""

import math
from typing import NamedTuple

import numpy as np
from numba import njit

from safepg_gym.meta.protocol import Parameters

# The hedge for a change of std follows the ratio up to this many standard deviations.
_SCALE_CUT = 3.0


class Ratios(NamedTuple):
    """One number a step in each field. ``ratio - 1`` is close to ``shift_ratio - 1 + bounded``."""

    ratio: np.ndarray  # at the sampled action
    shift: np.ndarray  # how far a Gaussian's mean moves, in standard deviations
    shift_ratio: np.ndarray  # the ratio of that move alone; it has no upper bound
    bounded: np.ndarray  # has mean 0 given the state
    ceiling: np.ndarray  # the most that `bounded` could have been


def log_softmax(logits: np.ndarray) -> np.ndarray:
    # Reductions over a short last axis are slow, so work on the transpose.
    columns = np.ascontiguousarray(logits.T)
    columns = columns - columns.max(axis=0)
    return (columns - np.log(np.exp(columns).sum(axis=0))).T


@njit(cache=True, nogil=True)
def row_dots(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    dots = np.zeros(len(left))
    for row in range(len(left)):
        for i in range(left.shape[1]):
            dots[row] += left[row, i] * right[row, i]
    return dots


def softmax_ratios(logits: np.ndarray, change: np.ndarray, choices: np.ndarray) -> Ratios:
    """Ratios for adding ``change`` to the logits; all three are (steps, actions)."""
    log_ratios = log_softmax(logits + change) - log_softmax(logits)
    bounded = np.expm1(row_dots(log_ratios, choices))
    # An infinite ceiling is still true: it switches that step's hedge off.
    with np.errstate(over="ignore"):
        ceiling = np.expm1(log_ratios.max(axis=1))
    return Ratios(bounded + 1, np.zeros_like(bounded), np.ones_like(bounded), bounded, ceiling)


def gaussian_ratios(shifts: np.ndarray, scales: np.ndarray, choices: np.ndarray) -> Ratios:
    """Ratios of N(shifts, scales²) to N(0, 1) at ``choices``; ``scales`` is (outputs,)."""
    squared_shift = row_dots(shifts, shifts)
    ratio = shift_ratio = np.exp(row_dots(shifts, choices) - squared_shift / 2)
    bounded, ceiling = np.zeros_like(ratio), np.zeros_like(ratio)
    for output in np.flatnonzero(scales != 1):
        hedge, most = scale_hedge(scales[output], choices[:, output])
        bounded += hedge
        ceiling += most
    if (scales != 1).any():
        rescaled = (choices - shifts) / scales
        ratio = np.exp((row_dots(choices, choices) - row_dots(rescaled, rescaled)) / 2 - np.log(scales).sum())
    return Ratios(ratio, np.sqrt(squared_shift), shift_ratio, bounded, ceiling)


def scale_hedge(scale: float, choices: np.ndarray) -> tuple[np.ndarray, float]:
    """The ratio of N(0, scale²) to N(0, 1), held constant beyond the cut and centred; and its maximum."""
    growth = (1 - scale**-2) / 2
    at_cut = math.exp(growth * _SCALE_CUT**2) / scale
    mean = math.erf(_SCALE_CUT / scale / math.sqrt(2)) + at_cut * math.erfc(_SCALE_CUT / math.sqrt(2))
    held = np.exp(growth * np.minimum(choices**2, _SCALE_CUT**2)) / scale
    return held - mean, max(1 / scale, at_cut) - mean


class Move(NamedTuple):
    """How a candidate differs from the current policy, at each step."""

    change: np.ndarray  # (steps, outputs): of the logits, or of the mean in standard deviations
    log_scales: np.ndarray  # (outputs,), the change of log std
    logits: np.ndarray | None  # (steps, outputs), the current policy's; None for a Gaussian

    def at(self, rows: np.ndarray) -> "Move":
        return Move(self.change[rows], self.log_scales, None if self.logits is None else self.logits[rows])

    def times(self, length: float) -> "Move":
        return Move(length * self.change, length * self.log_scales, self.logits)

    def ratios(self, choices: np.ndarray) -> Ratios:
        if self.logits is None:
            return gaussian_ratios(self.change, np.exp(self.log_scales), choices)
        return softmax_ratios(self.logits, self.change, choices)

    def draw(self, noise: np.ndarray, is_moved: np.ndarray) -> np.ndarray:
        """Choices from normal or Gumbel noise: the candidate's where ``is_moved``, else the policy's."""
        if self.logits is None:
            return noise + is_moved[:, None] * (self.change + np.expm1(self.log_scales) * noise)
        scores = np.ascontiguousarray((self.logits + is_moved[:, None] * self.change + noise).T)
        return (scores == scores.max(axis=0)).T.astype(float)


def ratios(current: Parameters, candidate: Parameters, features: np.ndarray, choices: np.ndarray) -> Ratios:
    """As precise as ``features`` are: the test gives float64, the planner float32."""

    def outputs(theta: np.ndarray) -> np.ndarray:
        return (features @ theta.T.astype(features.dtype, copy=False)).astype(float, copy=False)

    change = outputs(candidate.theta - current.theta)
    if current.std is None or candidate.std is None:
        return softmax_ratios(outputs(current.theta), change, choices)
    return gaussian_ratios(change / current.std, candidate.std / current.std, choices)
