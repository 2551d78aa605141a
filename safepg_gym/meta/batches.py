"""Meta-optimizers that estimate the gradient on a batch whose size is fixed beforehand."""

import math
from abc import abstractmethod
from functools import partial
from typing import Any

import numpy as np

from safepg_gym import checks
from safepg_gym.meta import estimators
from safepg_gym.meta.estimators import GradientSums
from safepg_gym.meta.protocol import MetaOptimizer, Parameters, Problem, Request, Status, Update


def require_plain_steps(problem: Problem) -> None:
    if problem.update == "natural" or problem.learn_std:
        asked = "learn_std=True" if problem.learn_std else 'update="natural"'
        raise ValueError(f'{asked} needs meta_optimizer="betting". Use that, or leave it out.')


def moved(parameters: Parameters, coordinate: int, change: float) -> Parameters:
    theta = parameters.theta.copy()
    theta.flat[coordinate] += change
    return Parameters(theta, parameters.std)


class BatchMethod(MetaOptimizer):
    """Streams each batch into sums, and carries the baseline from one batch to the next."""

    precision = np.float32  # twice as fast, and its rounding is far below any batch's sampling error

    def __init__(self, problem: Problem, estimator: str, batch_size: int) -> None:
        super().__init__(problem)
        require_plain_steps(problem)
        self._stepwise = checks.choice("estimator", estimator, estimators.ESTIMATORS) == "gpomdp"
        self._discounts = problem.gamma ** np.arange(problem.horizon, dtype=float)
        self._first_size = self._size = batch_size
        self._sums: GradientSums | None = None
        self._baseline: np.ndarray | None = None
        self._exhausted: str | None = None

    @abstractmethod
    def _step(self, parameters: Parameters, sums: GradientSums) -> Update | None:
        """Judge a full batch; this may also set the next batch's size."""

    def request(self, parameters: Parameters) -> Request:
        if self._baseline is None:
            self._baseline = np.zeros((self.problem.horizon, *parameters.theta.shape))
        policy = self.problem.distribution, parameters
        summarize = partial(
            estimators.gradient_sums, *policy, self._discounts, self._baseline, self._stepwise
        )
        return Request(self._size - self._gathered, summarize, self._exhausted)

    def observe(self, summary: GradientSums) -> None:
        self._sums = summary if self._sums is None else estimators.merge(self._sums, summary)

    def decide(self, parameters: Parameters) -> Update | None:
        sums = self._sums
        if sums is None or sums.episodes < self._size:
            return None
        self._sums = None
        low, high = self.problem.reward_range or (-math.inf, math.inf)
        self._baseline = estimators.best_baseline(
            sums.baseline_sums, self._discounts, low, high, self._stepwise
        )
        return self._step(parameters, sums)

    def interrupt(self) -> None:
        self._sums = self._exhausted = None

    def forget(self) -> None:
        self.interrupt()
        self._baseline, self._size = None, self._first_size

    def status(self) -> Status:
        return Status(self._gathered / self._size, episodes_needed=self._size)

    def state(self) -> dict[str, Any]:
        return {"size": self._size, "sums": self._sums and self._sums._asdict(), "baseline": self._baseline}

    def restore(self, state: dict[str, Any]) -> None:
        self._size, self._baseline = state["size"], state["baseline"]
        self._sums = state["sums"] and GradientSums(**state["sums"])

    def inherit(self, previous: MetaOptimizer) -> None:
        self.restore(previous.state())

    @property
    def _gathered(self) -> int:
        return self._sums.episodes if self._sums else 0


class Fixed(BatchMethod):
    """Plain policy gradient, with no guarantee: the baseline."""

    def __init__(
        self, problem: Problem, step_size: float = 0.01, batch_size: int = 100, estimator: str = "gpomdp"
    ) -> None:
        super().__init__(problem, estimator, checks.count("batch_size", batch_size))
        self._step_size = checks.number("step_size", step_size)
        if self._step_size <= 0:
            raise ValueError(f"step_size must be positive, got {step_size!r}. Try 0.01.")

    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state | {"size": self._first_size})

    def _step(self, parameters: Parameters, sums: GradientSums) -> Update:
        gradient, size = sums.moments[estimators.MEAN], self._step_size
        if self.problem.update == "gradient":
            candidate = Parameters(parameters.theta + size * gradient, parameters.std)
            return Update(candidate, sums.episodes, size, size * float(np.sum(gradient**2)))
        coordinate = int(np.abs(gradient).argmax())
        slope = gradient.item(coordinate)
        return Update(
            moved(parameters, coordinate, size * slope), sums.episodes, size, size * slope**2, coordinate
        )
