"""How far to step, and with what floor: the pair that promises most for the episodes of its test."""

import math
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize_scalar

from safepg_gym.certify import wealth
from safepg_gym.core.distributions import Move, Parameters, row_dots
from safepg_gym.propose.directions import Direction
from safepg_gym.propose.pool import state_weights
from safepg_gym.propose.rehearsal import Rehearsal
from safepg_gym.propose.slopes import Scored

_SHORTEST = 0.03
# In units of the return's span.
_FLOORS = (1.03, 1.08, 1.15, 1.25, 1.4, 1.6, 2.0, 2.6, 3.5, 5.0, 8.0)
_ROWS = 2**16
# Merit is gain to this power, per episode. What a step leaves behind is smaller, and so dearer to certify.
_GREED = 1.8
# Standard errors taken off a gain, since the search seeks out lucky estimates.
_CAUTION = 0.25
_MAX_RATIO = 20.0
# An overshoot must keep this much of the growth that a parabola leaves it, or else the test is the limit.
_KEPT_GROWTH = 0.6


class Forecast(NamedTuple):
    """What to expect of testing one step."""

    direction: Direction  # scaled to one Fisher unit
    length: float  # in Fisher units: the root of an episode's discounted sum of squared scores
    gain: float = 0.0
    error: float = math.inf  # the gain's standard error
    merit: float = 0.0
    floor: float = math.nan
    variance: float = math.nan  # of a gain sample
    growth: np.ndarray = np.zeros_like(wealth.STAKES)  # of log wealth an episode, at each stake

    def parameters(self, current: Parameters) -> Parameters:
        change, log_scales = _parts(current, self.length * self.direction.vector)
        return current.moved(current.units[:, None] * change, log_scales)


def _parts(current: Parameters, vector: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    change, log_scales = np.split(vector, [current.theta.size])
    return change.reshape(current.theta.shape), log_scales if log_scales.size else np.zeros(
        len(current.theta)
    )


class Line:
    """Forecasts for steps of any length in one direction."""

    def __init__(
        self, current: Parameters, scored: Scored, rehearsal: Rehearsal, direction: Direction
    ) -> None:
        sample = scored.sample.recent(_ROWS)
        self._steps = steps = sample.steps
        rows, shares = slice(-len(steps.times), None), sample.episode_weights
        self._weights, self._shares = sample.action_weights, shares / shares.sum()
        self._current_arrivals = state_weights(self._weights, steps.times)
        self._credits = scored.credits[direction.trace, rows] / shares.sum()
        direction = direction.over(np.abs(direction.vector).max())  # within float32's range
        change, log_scales = _parts(current, direction.vector)
        outputs = (steps.features @ change.T.astype(np.float32)).astype(float)
        scores = row_dots(outputs, scored.scores[rows])
        if log_scales.any():
            scores += scored.distribution.scale_scores(steps.choices) @ log_scales
        norm = math.sqrt(scored.visits[rows] * self._weights @ scores**2 / shares.sum()) or math.inf
        self._direction, self._scores = direction.over(norm), scores / norm
        self._move = Move(scored.outputs[rows], outputs, log_scales).times(1 / norm)
        self._distribution = scored.distribution
        self._rehearsal, self._rehearsed = rehearsal, self._move.at(rehearsal.rows)
        self._floor_index = len(_FLOORS) // 2 - 1

    def best(self, longest: float) -> Forecast:
        forecasts = []

        def loss(log_length: float) -> float:
            forecasts.append(self._forecast(math.exp(log_length)))
            merit = forecasts[-1].merit
            # Where nothing is promised, the way back to a promise is a shorter step.
            return -math.log(merit) if merit > 0 else 2_000 + log_length

        minimize_scalar(loss, bounds=np.log([_SHORTEST, longest]), options={"xatol": 0.1})
        best, overshoot = max(forecasts, key=lambda each: each.merit), self._direction.overshoot
        for factor in (overshoot, (1 + overshoot) / 2) if overshoot > 1 and best.merit > 0 else ():
            longer = self._forecast(factor * best.length)
            if longer.growth.max() > _KEPT_GROWTH * factor * (2 - factor) * best.growth.max():
                return longer._replace(merit=best.merit)
        return best

    @np.errstate(all="ignore")  # a step that overflows comes out with no merit
    def _forecast(self, length: float) -> Forecast:
        gain, error = self._gain(length)
        if not gain > 0:
            return Forecast(self._direction, length)
        trials, span = self._rehearsal.run(self._rehearsed.times(length)), self._rehearsal.span

        def with_floor(index: int) -> Forecast:
            floor = _FLOORS[index] * span
            variance, growth = self._rehearsal.outcome(trials, floor, gain)
            merit = (gain / span) ** _GREED * growth.max()
            return Forecast(
                self._direction, length, gain, error, merit if merit > 0 else 0.0, floor, variance, growth
            )

        # The best floor changes little from one length to the next, so climb from the last.
        best, start = with_floor(self._floor_index), self._floor_index
        for way in (1, -1):
            while 0 <= self._floor_index + way < len(_FLOORS):
                other = with_floor(self._floor_index + way)
                if not other.merit > best.merit:
                    break
                best, self._floor_index = other, self._floor_index + way
            if self._floor_index != start:
                break
        return best

    def _gain(self, length: float) -> tuple[float, float]:
        """The slope's part, plus the bend that importance sampling finds; and its standard error."""
        steps, direction = self._steps, self._direction
        excess = (
            np.minimum(self._distribution.ratios(self._move.times(length), steps.choices).ratio, _MAX_RATIO)
            - 1
        )
        arrivals = state_weights(self._weights * (1 + excess) + 1e-9, steps.times) / self._current_arrivals
        bends = steps.episode_sums(self._credits * (excess * arrivals - length * self._scores))
        error = math.hypot(np.linalg.norm(bends - self._shares * bends.sum()), length * direction.error)
        return length * direction.slope + float(bends.sum()) - _CAUTION * error, error
