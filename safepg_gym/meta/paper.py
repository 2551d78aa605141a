"""The meta-optimizers of "Adaptive Batch Size for Safe Policy Gradients" (Papini et al., 2017)."""

import math
from abc import abstractmethod
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from safepg_gym import checks
from safepg_gym.certify.guarantee import OBSERVED_RANGE, Guarantee
from safepg_gym.meta import bounds
from safepg_gym.meta.batches import BatchMethod, moved, require_plain_steps
from safepg_gym.meta.bounds import Radius
from safepg_gym.meta.estimators import HIGHEST, LOWEST, MEAN, SQUARES, GradientSums
from safepg_gym.meta.protocol import MetaOptimizer, Parameters, Problem, Request, Status, Update

# The exact setting stops once a step promises less than this share of the return's range.
_NEGLIGIBLE_GAIN = 1e-8


class SafeStep:
    """The paper's constants for one problem, one for each action dimension, and the step they allow."""

    def __init__(self, problem: Problem) -> None:
        require_plain_steps(problem)
        needs = 'The paper\'s methods need {}; or use meta_optimizer="betting".'
        if problem.action_widths is None:
            raise ValueError(needs.format("continuous actions, and these are discrete"))
        if not problem.gamma < 1:
            raise ValueError(needs.format("gamma below 1. Pass a smaller gamma"))
        if not 0 < problem.feature_bound < math.inf:
            raise ValueError(
                needs.format(
                    "bounded features. Bound the observation space, or pass "
                    "policy_kwargs={'features': ..., 'feature_bound': ...}"
                )
            )
        if problem.reward_range is None:
            raise ValueError(needs.format("the range of a single reward. Pass reward_range=(low, high)"))
        self._problem, self._widths = problem, problem.action_widths
        self.reward_span = problem.reward_range[1] - problem.reward_range[0]
        self._std: np.ndarray | None = None

    def adopt(self, parameters: Parameters) -> None:
        """Compute the constants for this policy's std."""
        if parameters.units is self._std:
            return
        self._std, bound = parameters.units, self._problem.feature_bound
        arguments = [
            (self.reward_span, bound, width, std, self._problem.gamma)
            for width, std in zip(self._widths, self._std.tolist(), strict=True)
        ]
        self.penalties = [bounds.penalty(*each) for each in arguments]
        self.ranges = [bounds.sample_range(*each) for each in arguments]
        self.variance_units = ((self.reward_span * bound / self._std) ** 2).tolist()
        self._roots = np.sqrt(self.penalties)[:, None]

    def leader(self, gradient: np.ndarray) -> int:
        """The component that promises most: the largest, where action dimensions are alike."""
        return int(np.abs(gradient / self._roots).argmax()) if gradient.size > 1 else 0

    def along_coordinate(
        self, parameters: Parameters, coordinate: int, slope: float, radius: float, episodes: int
    ) -> Update | None:
        penalty = self.penalties[coordinate // parameters.theta.shape[1]]
        size, gain = bounds.coordinate_step(abs(slope), radius, penalty)
        if not size:
            return None
        candidate = moved(parameters, coordinate, size * slope)
        return Update(candidate, episodes, size, size * slope**2, coordinate, gain, radius)

    def along_gradient(
        self, parameters: Parameters, gradient: np.ndarray, radii: np.ndarray, episodes: int
    ) -> Update | None:
        size, direction, gain = bounds.scalar_step(gradient, radii, max(self.penalties))
        if not size:
            return None
        candidate = Parameters(parameters.theta + size * direction, parameters.std)
        estimate = size * float(np.sum(direction * gradient))
        return Update(candidate, episodes, size, estimate, None, gain, float(radii.max()))


class Exact(MetaOptimizer):
    """The exact setting, for an env that knows its true gradient. It collects nothing."""

    stops_by_itself = True

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        if problem.range_is_observed:
            raise ValueError(
                'meta_optimizer="exact" sees no rewards, so it cannot observe their range. '
                "Pass reward_range=(low, high)."
            )
        self._safe = SafeStep(problem)
        self._next: Update | None = None

    def request(self, parameters: Parameters) -> Request:
        assert self.problem.true_gradient is not None
        gradient = self.problem.true_gradient(parameters.theta, parameters.std)
        self._safe.adopt(parameters)
        if self.problem.update == "gradient":
            self._next = self._safe.along_gradient(parameters, gradient, np.zeros_like(gradient), 0)
        else:
            leader = self._safe.leader(gradient)
            self._next = self._safe.along_coordinate(parameters, leader, gradient.item(leader), 0.0, 0)
        negligible = _NEGLIGIBLE_GAIN * self._safe.reward_span / (1 - self.problem.gamma)
        if self._next is None or (self._next.guaranteed_gain or 0) < negligible:
            return Request(0, exhausted="the guaranteed gain has become negligible")
        return Request(0)

    def observe(self, summary: Any) -> None:
        raise RuntimeError("The exact setting asks for no episodes.")

    def decide(self, parameters: Parameters) -> Update | None:
        return self._next

    def interrupt(self) -> None:
        self._next = None

    def guarantee(self) -> Guarantee:
        return _guarantee(self.problem, 0.0)

    def state(self) -> dict[str, Any]:
        return {}


class AdaptiveBatch(BatchMethod):
    """Joint step and batch size under a concentration bound; ``batch_size`` fixes the batch."""

    stops_by_itself = needs_bounded_features = True
    _uses_range = True

    def __init__(
        self,
        problem: Problem,
        estimator: str = "gpomdp",
        empirical_range: bool = False,
        min_batch_size: int = 100,
        max_batch_size: int = 500_000,
        batch_size: int | None = None,
    ) -> None:
        if batch_size is None:
            least = checks.count("min_batch_size", min_batch_size, least=2)
            self._most = checks.count("max_batch_size", max_batch_size, least=least)
        else:
            least = self._most = checks.count("batch_size", batch_size, least=2)
        super().__init__(problem, estimator, least)
        self._safe = SafeStep(problem)
        self._empirical_range = checks.flag("empirical_range", empirical_range)
        if self._empirical_range and not self._uses_range:
            raise ValueError('empirical_range needs "hoeffding" or "bernstein": this bound uses no range.')
        self._needed = 0.0

    @abstractmethod
    def _bound(self, output: int, variance: float, sample_range: float, delta: float) -> Radius: ...

    def _radius(self, sums: GradientSums, coordinate: int) -> Radius:
        output, feature = divmod(coordinate, sums.moments.shape[2])
        moments = sums.moments[:, output, feature].tolist()
        spread = moments[HIGHEST] - moments[LOWEST] if self._empirical_range else self._safe.ranges[output]
        # Which component moves depends on all the estimates, so all must hold.
        delta = self.problem.delta / sums.moments[MEAN].size
        return self._bound(output, moments[SQUARES] / (sums.episodes - 1), spread, delta)

    def _step(self, parameters: Parameters, sums: GradientSums) -> Update | None:
        gradient, episodes = sums.moments[MEAN], sums.episodes
        self._safe.adopt(parameters)
        leader = self._safe.leader(gradient)
        slope, radius = gradient.item(leader), self._radius(sums, leader)
        if self.problem.update == "gradient":
            radii = np.reshape(
                [self._radius(sums, i).at(episodes) for i in range(gradient.size)], gradient.shape
            )
            update = self._safe.along_gradient(parameters, gradient, radii, episodes)
        else:
            update = self._safe.along_coordinate(parameters, leader, slope, radius.at(episodes), episodes)
        self._exhausted = None
        if update is None and episodes >= self._most:
            self._exhausted = f"no gain could be certified on a batch of {episodes:,} episodes"
        self._needed = bounds.best_batch_size(abs(slope), radius)
        self._size = max(math.ceil(min(self._needed, self._most)), self._first_size)
        return update

    def status(self) -> Status:
        return (
            super().status()._replace(level=self.problem.delta, episodes_needed=max(self._needed, self._size))
        )

    def state(self) -> dict[str, Any]:
        return super().state() | {"baseline_for": self._baseline_for}

    @property
    def _baseline_for(self) -> dict[str, Any]:
        return {"stepwise": self._stepwise, "reward_range": self.problem.reward_range}

    def restore(self, state: dict[str, Any]) -> None:
        """The state may come from other settings."""
        super().restore(state)
        self._size = min(max(self._size, self._first_size), self._most)
        # The variance bounds hold only for a baseline of this estimator, within this range.
        if state["baseline_for"] != self._baseline_for:
            self._baseline = self._sums = None

    def guarantee(self) -> Guarantee:
        unbounded = "a Gaussian score is unbounded, so the range that this bound assumes is not a true one"
        promise = _guarantee(self.problem, self.problem.delta)
        return replace(promise, proved=False, caveats=(*promise.caveats, unbounded))


class Chebyshev(AdaptiveBatch):
    _uses_range = False

    @cached_property
    def _variance(self) -> float:
        formula = bounds.gpomdp_variance if self._stepwise else bounds.reinforce_variance
        return formula(self.problem.gamma, self.problem.horizon)

    def _bound(self, output: int, variance: float, sample_range: float, delta: float) -> Radius:
        return bounds.chebyshev(self._variance * self._safe.variance_units[output], delta)

    def guarantee(self) -> Guarantee:
        problem = self.problem
        shortfall = bounds.gpomdp_proved_variance(problem.gamma, problem.horizon) / self._variance
        if not self._stepwise or shortfall <= 1:
            return _guarantee(problem, problem.delta)
        caveat = f"the paper's G(PO)MDP variance is too small, so delta={problem.delta:g} proves only {{}}"
        if problem.delta * shortfall >= 1:
            return Guarantee(problem.gamma, problem.horizon, caveats=(caveat.format("a level above 1"),))
        return _guarantee(problem, problem.delta * shortfall, caveat.format("this level"))


class Hoeffding(AdaptiveBatch):
    def _bound(self, output: int, variance: float, sample_range: float, delta: float) -> Radius:
        return bounds.hoeffding(sample_range, delta)


class Bernstein(AdaptiveBatch):
    def _bound(self, output: int, variance: float, sample_range: float, delta: float) -> Radius:
        return bounds.bernstein(variance, sample_range, delta)


def _guarantee(problem: Problem, delta: float, *caveats: str) -> Guarantee:
    if problem.range_is_observed:
        caveats += (OBSERVED_RANGE,)
    return Guarantee(
        problem.gamma, problem.horizon, "update", delta, not problem.range_is_observed, caveats=caveats
    )
