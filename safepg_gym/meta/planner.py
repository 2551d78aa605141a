"""The planner: which step to test. It decides cost, never safety."""

import math
from typing import NamedTuple

import numpy as np

from safepg_gym.meta import wealth
from safepg_gym.meta.certificate import Schedule, gain_samples
from safepg_gym.meta.protocol import Parameters, Problem
from safepg_gym.meta.ratios import log_softmax, ratios
from safepg_gym.meta.steps import Steps, sums_before


class ValueFunction(NamedTuple):
    centre: np.ndarray
    scale: np.ndarray
    horizon: int
    weights: np.ndarray

    def basis(self, steps: Steps) -> np.ndarray:
        x = (steps.features[:, : len(self.centre)] - self.centre) / self.scale
        x = np.column_stack([x, steps.times / self.horizon, np.ones(len(x))])
        i, j = np.triu_indices(x.shape[1])
        return x[:, i] * x[:, j]

    def __call__(self, steps: Steps) -> np.ndarray:
        return self.basis(steps) @ self.weights


class Candidate(NamedTuple):
    parameters: Parameters
    coordinate: int | None
    value: ValueFunction
    floor: float
    gain: float
    growth: np.ndarray


def plan(
    problem: Problem, schedule: Schedule, current: Parameters, steps: Steps, tolerance: float
) -> Candidate:
    discounts = schedule.discounts[steps.times]
    earned = discounts * steps.rewards
    to_go = (
        np.repeat(steps.episode_sums(earned), steps.lengths) - sums_before(earned, steps.times)
    ) / discounts
    inputs = steps.features[:, : problem.n_inputs]
    value = ValueFunction(inputs.mean(0), inputs.std(0) + 1e-9, problem.horizon, np.empty(0))
    basis = value.basis(steps)
    gram = basis.T @ (basis * discounts[:, None])
    gram += 1e-4 * discounts.sum() * np.eye(len(gram))
    value = value._replace(weights=np.linalg.solve(gram, basis.T @ (discounts * to_go)))
    values = value(steps)
    if current.std is None:
        scores = steps.choices - np.exp(log_softmax(steps.features @ current.theta.T))
    else:
        scores = steps.choices / current.std
    n = len(steps.lengths)
    gradient = (scores * (discounts * (to_go - values))[:, None]).T @ steps.features / n
    coordinate = None
    if problem.update == "coordinate":
        fisher = (scores**2 * discounts[:, None]).T @ steps.features**2 / n
        coordinate = int(np.argmax(np.abs(gradient) / np.sqrt(fisher + 1e-12)))
        direction = np.zeros_like(gradient)
        direction.flat[coordinate] = np.sign(gradient.flat[coordinate])
    else:
        fisher = steps.features.T @ (steps.features * discounts[:, None]) / n
        direction = np.linalg.solve(fisher + 1e-3 * np.diag(np.diag(fisher) + 1e-9), gradient.T).T
    direction /= math.sqrt(discounts @ ((steps.features @ direction.T) * scores).sum(1) ** 2 / n) + 1e-12
    payments, best = schedule.payments(steps, values), None
    for length in np.geomspace(0.1, 1.6, 9):
        parameters = Parameters(current.theta + length * direction, current.std)
        moved = ratios(current, parameters, steps.features, steps.choices)
        for kappa in (1.25, 1.75, 2.5, 3.5):
            floor = kappa * schedule.span
            samples = gain_samples(moved, payments, steps.lengths, floor)
            growth = wealth.log_growth(samples + tolerance, floor).mean(0)
            merit = samples.mean() * max(growth.max(), 1e-12)
            if best is None or merit > best[0]:
                best = merit, Candidate(parameters, coordinate, value, floor, samples.mean(), growth)
    assert best is not None
    return best[1]
