"""Search a controller's parameters with CMA-ES, steering clear of limits. Nothing here is trusted."""

from typing import NamedTuple

import numpy as np
from cmaes import CMA

INCUMBENT, CANDIDATE, MEMBERS = 0, 1, 2  # the columns of a round


class Tuning(NamedTuple):
    smoothing: float = 0.3  # the newest mean's weight in the candidate
    least_spread: float = 1e-3  # of the members, below which the search starts again from the candidate
    most_rounds: int = 64
    penalty_step: float = 1.3
    penalties: tuple[float, float] = (0.5, 30.0)  # in standard deviations of the members' returns
    # Aim below a limit, since a cost right at it could never be certified.
    limit_share: float = 0.5
    incumbent_share: float = 0.8
    # No point is played beyond some radius about the start.
    radius_rate: float = 1.0  # its log falls by this much for a generation at the largest cost seen


TUNING = Tuning()


class Search:
    """Points are measured from the start, in units of each parameter's scale.

    A generation is played in rounds. Each round runs the incumbent, the candidate and every member from one
    seed; the first two give a screening pair.
    """

    def __init__(self, bounds: np.ndarray, at_most: np.ndarray, worst: np.ndarray, seed: int) -> None:
        """``bounds`` is (parameters, 2); ``at_most`` and ``worst`` are (limits,)."""
        self._bounds, self._at_most, self._worst, self._seed = bounds, at_most, worst, seed
        self.candidate, self.rounds, self.generation = np.zeros(len(bounds)), 1, 0
        self._penalties = np.ones(len(at_most))
        self._steps: list[np.ndarray] = []  # of the mean, since the rounds were last judged
        self._costs: list[np.ndarray] = []  # each generation's means: the incumbent's, and the candidate's
        self._radius, self._largest_costs = np.inf, at_most + 1e-300
        self._restart()
        self._sample()

    def tell(self, table: np.ndarray) -> None:
        """``table`` is (rounds, columns, return then costs), with NaN for an episode that was lost."""
        means, before = table.mean(axis=0), self._cma.mean.copy()
        returns, costs = means[MEMBERS:, 0], means[MEMBERS:, 1:] / self._worst
        is_whole = np.isfinite(returns)
        spread = returns[is_whole].std() if is_whole.any() else 0.0
        merits = np.where(is_whole, returns - (spread or 1.0) * (costs @ self._penalties), -np.inf)
        # A tie goes to the member nearest the start, or the search would wander off where actions saturate.
        ranks = np.argsort(np.lexsort([np.linalg.norm(self._drawn, axis=1), -merits]))
        # The offset keeps the library from taking equal ranks for a flat objective.
        self._cma.tell(list(zip(self._drawn, ranks + self.generation / 2**20, strict=True)))
        if np.isfinite(means).all() and len(self._at_most):
            self._adapt_to_costs(means[INCUMBENT, 1:], means[CANDIDATE:, 1:])
        self.candidate = self._within(self.candidate + TUNING.smoothing * (self._cma.mean - self.candidate))
        self._adapt_rounds(self._cma.mean - before)
        self.generation += 1
        if self._drawn.std(axis=0).max() < TUNING.least_spread or self._cma.should_stop():
            self._restart()
        self._sample()

    def _restart(self) -> None:
        self._cma = CMA(self.candidate.clip(*self._bounds.T), 1.0, self._bounds, n_max_resampling=10)

    def _sample(self) -> None:
        self._cma.reseed_rng((self._seed + self.generation) % 2**32)
        size = self._cma.population_size
        drawn = np.array([self._cma.ask() for _ in range(-(-size // 2))])
        # Mirrored members cancel much of the sampling noise in the mean's step.
        self._drawn = np.concatenate([drawn, (2 * self._cma.mean - drawn).clip(*self._bounds.T)])[:size]
        self.members = self._within(self._drawn)

    def _within(self, points: np.ndarray) -> np.ndarray:
        return points / np.maximum(np.linalg.norm(points, axis=-1, keepdims=True) / self._radius, 1)

    def _adapt_to_costs(self, incumbent: np.ndarray, tried: np.ndarray) -> None:
        """Raise a limit's penalty while the points that are tried cost too much, and lower it otherwise.

        Where the seed decides the cost, all members pay alike and no penalty can steer them. So a candidate
        (the first of ``tried``) that costs more than the incumbent also draws the search towards the start.
        """
        self._costs = [*self._costs[-4:], np.array([incumbent, tried.mean(axis=0)])]
        usual, lately = np.mean(self._costs, axis=0)
        is_missed = lately > np.maximum(TUNING.limit_share * self._at_most, TUNING.incumbent_share * usual)
        factors = np.where(is_missed, TUNING.penalty_step, 1 / TUNING.penalty_step)
        self._penalties = (self._penalties * factors).clip(*TUNING.penalties)

        self._largest_costs = np.max([self._largest_costs, incumbent, *tried], axis=0)
        # The rarer a cost must be, the fewer seeds show it, and the further below its limit to aim.
        shares = np.minimum(2 * self._at_most / self._largest_costs, TUNING.limit_share)
        allowed = np.max([shares * self._at_most, incumbent, usual], axis=0)
        excess = np.max((tried[0] - allowed) / self._largest_costs)
        reach = np.linalg.norm(self.members, axis=1).max() if excess > 0 else self._radius
        self._radius = max(reach * np.exp(-TUNING.radius_rate * excess), 1.0)

    def _adapt_rounds(self, step: np.ndarray) -> None:
        """If the mean has gone no further than a random walk would, noise dominates: double the rounds."""
        self._steps.append(step)
        if len(self._steps) >= 30 + 2 * len(step):
            if np.sum(np.sum(self._steps, axis=0) ** 2) < np.sum(np.square(self._steps)):
                self.rounds = min(2 * self.rounds, TUNING.most_rounds)
            self._steps = []
