"""How far to step, and with what floor: the pair that promises most gain per episode of testing."""

import math
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize_scalar

from safepg_gym.meta import wealth
from safepg_gym.meta.certificate import Payments, Schedule, gain_samples
from safepg_gym.meta.directions import Direction
from safepg_gym.meta.protocol import Parameters
from safepg_gym.meta.ratios import Ratios, gaussian_ratios, row_dots, softmax_ratios
from safepg_gym.meta.slopes import Scored
from safepg_gym.meta.steps import sums_before

# In Fisher units: the root of the discounted sum, over an episode, of the squared moves of the mean.
_SHORTEST, _LONGEST = 0.03, 2.5
# Floors, in units of the return's span.
_FLOORS = (1.05, 1.15, 1.3, 1.6, 2.0, 2.6, 3.5, 5.0)
_GAIN_ROWS = 2**16
_TRIAL_EPISODES, _TRIAL_ROWS = (64, 1_024), 2**14
_PESSIMISM = 1.0
_GREED = 2.0
_KEPT = 0.6
_CAUTION = 0.5
_MEM = 1.0


class Forecast(NamedTuple):
    """What to expect of testing one step."""

    length: float  # times the direction's vector
    floor: float
    gain: float
    variance: float  # of a gain sample
    growth: np.ndarray  # of log wealth an episode, at each stake
    merit: float
    error: float = 0.0  # the standard error of the gain


def moved(current: Parameters, vector: np.ndarray) -> Parameters:
    change, log_scales = _parts(current, vector)
    if current.std is None:
        return Parameters(current.theta + change, None)
    return Parameters(current.theta + current.std[:, None] * change, current.std * np.exp(log_scales))


def _parts(current: Parameters, vector: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    change, log_scales = np.split(vector, [current.theta.size])
    return change.reshape(current.theta.shape), log_scales if log_scales.size else np.zeros(len(current.theta))


class Rehearsal:
    """Past episodes with their actions drawn anew, on which a test can be tried out.

    Gain samples scatter mostly through the hedge, whatever the env makes of the actions. Redrawing them
    gives as many trials as are wanted, all on the current policy.
    """

    def __init__(self, schedule: Schedule, scored: Scored, values: np.ndarray) -> None:
        steps = scored.sample.steps
        mean_length = len(steps.times) / len(steps.lengths)
        wanted = int(np.clip(_TRIAL_ROWS / mean_length, *_TRIAL_EPISODES))
        recent = steps.last(min(wanted, len(steps.lengths)))
        rows, copies = np.arange(-len(recent.times), 0), round(wanted / len(recent.lengths))
        *parts, most = schedule.payments(recent, values[rows])
        self.rows, self._lengths = np.tile(rows, copies), np.tile(recent.lengths, copies)
        self._payments = Payments(*(np.tile(part, copies) for part in parts), most)
        rng, shape = np.random.default_rng(len(steps.times)), (len(self.rows), steps.choices.shape[1])
        if scored.logits is None:
            self.choices = rng.standard_normal(shape)
        else:
            self.choices = np.eye(shape[1])[np.argmax(scored.logits[self.rows] + rng.gumbel(size=shape), axis=1)]

    def scatter(self, ratios: Ratios, floor: float) -> tuple[float, np.ndarray]:
        """The samples' variance, and the growth that it costs at each stake."""
        samples = gain_samples(ratios, self._payments, self._lengths, floor)
        cost = wealth.STAKES * samples.mean() / floor - wealth.log_growth(samples, floor).mean(axis=0)
        return float(samples.var()), cost


class Line:
    """Forecasts for steps of any length in one direction."""

    def __init__(
        self,
        span: float,
        current: Parameters,
        scored: Scored,
        rehearsal: Rehearsal,
        direction: Direction,
        tolerance: float,
    ) -> None:
        sample, steps = scored.sample, scored.sample.steps
        self._span, self._slope, self._tolerance, self._rehearsal = span, direction.slope, tolerance, rehearsal
        episodes = min(max(_GAIN_ROWS * len(steps.lengths) // len(steps.times), 4*_TRIAL_EPISODES[0]), len(steps.lengths))
        recent = steps.last(episodes)
        rows = slice(-len(recent.times), None)
        self._choices, self._times, self._weights = recent.choices, recent.times, sample.action_weights[rows]
        size = sample.episode_weights[-episodes:].sum()
        self._credits = scored.credits[direction.trace, rows] / size
        change, self._log_scales = _parts(current, direction.vector)
        unit = np.abs(change).max() or 1.0
        self._change = (recent.features @ (change.T / unit).astype(np.float32)).astype(float) * unit
        self._logits = None if scored.logits is None else scored.logits[rows].astype(float)
        scores = row_dots(self._change, scored.scores[rows])
        if self._log_scales.any():
            scores += (self._choices**2 - 1) @ self._log_scales
        self._scores, self._slope_error = scores, direction.error
        self._starts, self._shares = recent.starts, sample.episode_weights[-episodes:] / size
        self.fisher_norm = math.sqrt(scored.visits[rows] * self._weights @ scores**2 / size)
        self._floor_index = 3

    def best(self, overshoot: float) -> Forecast:
        forecasts = []

        def loss(log_length: float) -> float:
            forecasts.append(self.forecast(math.exp(log_length) / self.fisher_norm))
            merit = forecasts[-1].merit
            # Where nothing is promised, the way back to a promise is a shorter step.
            return -math.log(merit) if merit > 0 else 2_000 + log_length

        minimize_scalar(loss, bounds=np.log([_SHORTEST, _LONGEST]), options={"xatol": 0.06})
        best = max(forecasts, key=lambda each: each.merit)
        # Going past the top of a parabola keeps this share of the gain. If more is lost, the test is the limit.
        for factor in (overshoot, (1 + overshoot) / 2) if overshoot > 1 and best.merit > 0 else ():
            longer = self.forecast(factor * best.length)
            if longer.growth.max() > _KEPT * factor * (2 - factor) * best.growth.max():
                return longer._replace(merit=best.merit)
        return best

    def forecast(self, length: float) -> Forecast:
        with np.errstate(all="ignore"):  # a step that overflows comes out with no merit
            gain, error = self.gain(length)
            if not gain > 0:
                return Forecast(length, self._span, 0.0, 0.0, np.zeros(len(wealth.STAKES)), 0.0)
            ratios = self._ratios(length, self._rehearsal.rows, self._rehearsal.choices)
            best = self._trial(length, gain, ratios, self._floor_index)
            # The best floor changes little from one length to the next, so climb from the last.
            for way in (-1, 1):
                start = self._floor_index
                while 0 <= self._floor_index + way < len(_FLOORS):
                    other = self._trial(length, gain, ratios, self._floor_index + way)
                    if not other.merit > best.merit:
                        break
                    best, self._floor_index = other, self._floor_index + way
                if self._floor_index != start:
                    break
        return best._replace(error=error)

    def gain(self, length: float) -> tuple[float, float]:
        """The slope's share, and what importance sampling adds to it.

        Earlier actions' ratios are summed, not multiplied, so that a few huge weights cannot decide.
        """
        excess = np.minimum(self._ratios(length, slice(None), self._choices).ratio, 20) - 1
        bend = excess * (1 + sums_before(self._weights * excess, self._times, _MEM)) - length * self._scores
        bends = np.add.reduceat(self._credits * bend, self._starts)
        error = math.hypot(np.linalg.norm(bends - self._shares * bends.sum()), length * self._slope_error)
        return length * self._slope + float(bends.sum()) - _CAUTION * error, error

    def _ratios(self, length: float, rows: slice | np.ndarray, choices: np.ndarray) -> Ratios:
        if self._logits is None:
            return gaussian_ratios(length * self._change[rows], np.exp(length * self._log_scales), choices)
        return softmax_ratios(self._logits[rows], length * self._change[rows], choices)

    def _trial(self, length: float, gain: float, ratios: Ratios, floor_index: int) -> Forecast:
        floor = _FLOORS[floor_index] * self._span
        variance, cost = self._rehearsal.scatter(ratios, floor)
        growth = np.log1p(wealth.STAKES * (gain + self._tolerance) / floor) - _PESSIMISM * cost
        growth = np.nan_to_num(growth, nan=0.0)
        return Forecast(length, floor, gain, variance, growth, (gain / self._span) ** _GREED * max(growth.max(), 0))
