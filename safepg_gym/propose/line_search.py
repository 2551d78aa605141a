"""How far to step, and with what loss bound: the pair that promises most for the episodes of its test."""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from safepg_gym.core.distributions import Move, Parameters, linear, row_dots
from safepg_gym.propose.directions import Direction
from safepg_gym.propose.gradient import Scored
from safepg_gym.propose.pool import state_weights
from safepg_gym.propose.rehearsal import Rehearsal
from safepg_gym.propose.tuning import Tuning


class Forecast(NamedTuple):
    """What to expect of testing one step."""

    direction: Direction  # of length 1
    length: float  # in the Fisher norm: the root of an episode's discounted sum of squared scores
    gain: float
    error: float  # the gain's standard error
    loss_bound: float
    variance: float  # of a gain sample
    growth: np.ndarray  # of log wealth an episode, at each stake
    merit: float  # what the search maximises


def stepped(current: Parameters, direction: Direction, length: float) -> Parameters:
    change, log_scales = _split(current, length * direction.vector)
    moved = current.moved(current.units[:, None] * change, log_scales)
    if direction.network is None:
        return moved
    layers = zip(moved.hidden, direction.network.hidden, strict=True)
    return moved._replace(hidden=tuple(weights + length * change for weights, change in layers))


def _split(current: Parameters, vector: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The changes of theta and of log std."""
    change, log_scales = np.split(vector, [current.theta.size])
    log_scales = log_scales if log_scales.size else np.zeros(len(current.theta))
    return change.reshape(current.theta.shape), log_scales


def _climb(height: Callable[[int], float], index: int, count: int) -> int:
    """The top of the hill on which ``index`` stands, among the indices below ``count``."""
    for way in (1, -1):
        while 0 <= index + way < count and height(index + way) > height(index):
            index += way
    return index


class LineSearch:
    def __init__(
        self, current: Parameters, scored: Scored, direction: Direction, rehearsal: Rehearsal, tuning: Tuning
    ) -> None:
        self._distribution, self._tuning = scored.distribution, tuning
        self._sample = sample = scored.sample.recent(tuning)
        episodes, count = sample.episodes, sample.episode_weights.sum()
        rows = slice(-len(episodes.times), None)
        self._state_weights = state_weights(sample.action_weights, episodes.times, tuning)
        self._advantages = scored.advantages[direction.lambda_index, rows] / count
        direction = direction.divided(np.abs(direction.vector).max())  # within float32's range
        theta_change, log_scales = _split(current, direction.vector)
        change = direction.network.outputs if direction.network else linear(episodes.features, theta_change)
        scores = row_dots(change, scored.scores[rows])
        if log_scales.any():
            scores += scored.distribution.scale_scores(episodes.choices) @ log_scales
        norm = math.sqrt(scored.visitation[rows] * sample.action_weights @ scores**2 / count) or math.inf
        # From here on, all is for a step of length 1.
        self._direction, self._scores = direction.divided(norm), scores / norm
        self._move = Move(scored.outputs[rows], change, log_scales).times(1 / norm)
        self._current, self._rehearsal = current, rehearsal
        self._forecasts: dict[float, Forecast | None] = {}
        self._bound_index = max(len(tuning.loss_bounds) // 2 - 1, 0)

    def merit(self, length: float) -> float:
        if length not in self._forecasts:
            self._forecasts[length] = self._forecast(length)
        return found.merit if (found := self._forecasts[length]) else 0.0

    def best(self, start: float, longest: float) -> Forecast | None:
        """Climb from the length ``start``. None if no step is forecast to pass its test."""
        factor, shortest = self._tuning.length_factor, self._tuning.min_length
        while not self.merit(start) > 0:
            if (start := start / factor**2) < shortest:
                return None
        lengths = [start / factor**power for power in range(int(math.log(start / shortest, factor)), -1, -1)]
        index = len(lengths) - 1
        while lengths[-1] < longest:
            lengths.append(min(lengths[-1] * factor, longest))
        index = _climb(lambda each: self.merit(lengths[each]), index, len(lengths))
        around = lengths[max(index - 1, 0) : index + 2]
        if len(around) == 3 and min(merits := list(map(self.merit, around))) > 0:
            bend, slope, _ = np.polyfit(np.log(around), np.log(merits), 2)
            around.append(math.exp(-slope / (2 * bend)) if bend < 0 else start)
        best = self._forecasts[max(around, key=self.merit)]
        return best and self._overshot(best)

    def _overshot(self, best: Forecast) -> Forecast:
        """A longer step, if the direction calls for one and its test would not be much slower."""
        overshoot = self._direction.overshoot
        for factor in (overshoot, (1 + overshoot) / 2) if overshoot > 1 else ():
            longer, on_parabola = (
                self._forecast(factor * best.length),
                factor * (2 - factor) * best.growth.max(),
            )
            if longer and longer.growth.max() > self._tuning.overshoot_growth * on_parabola:
                return longer._replace(merit=best.merit)
        return best

    @np.errstate(all="ignore")  # a step that overflows comes out with no merit
    def _forecast(self, length: float) -> Forecast | None:
        move = self._move.times(length)
        if (network := self._direction.network) is not None:  # which is far from linear in its weights
            candidate, episodes = stepped(self._current, self._direction, length), self._sample.episodes
            features = network.form.features(candidate.hidden, episodes.features)
            move = self._distribution.move(self._current, candidate, episodes, features)
        gain, error = self._gain(length, move)
        if not gain > 0:
            return None
        rehearsal, bounds = self._rehearsal, self._tuning.loss_bounds
        simulated = rehearsal.simulate(move.at(rehearsal.rows))

        @cache
        def with_bound(index: int) -> Forecast:
            bound = bounds[index] * rehearsal.span
            variance, growth = rehearsal.outcome(simulated, bound, gain)
            merit = (gain / rehearsal.span) ** self._tuning.gain_exponent * growth.max()
            return Forecast(self._direction, length, gain, error, bound, variance, growth, np.fmax(merit, 0))

        # The best loss bound changes little from one length to the next, so climb from the last.
        self._bound_index = _climb(lambda each: with_bound(each).merit, self._bound_index, len(bounds))
        return with_bound(self._bound_index)

    def _gain(self, length: float, move: Move) -> tuple[float, float]:
        """Slope times length, plus the higher orders by importance sampling; and the standard error."""
        sample, direction, tuning = self._sample, self._direction, self._tuning
        episodes, shares = sample.episodes, sample.episode_weights / sample.episode_weights.sum()
        ratios = self._distribution.ratios(move, episodes.choices).ratio
        ratios = np.minimum(ratios, tuning.max_ratio)
        changes = ratios - 1
        if tuning.state_shift:
            shifted = state_weights(sample.action_weights * ratios + 1e-9, episodes.times, tuning)
            changes *= shifted / self._state_weights
        higher = episodes.episode_sums(self._advantages * (changes - length * self._scores))
        error = math.hypot(np.linalg.norm(higher - shares * higher.sum()), length * direction.error)
        return length * direction.slope + float(higher.sum()) - tuning.caution * error, error
