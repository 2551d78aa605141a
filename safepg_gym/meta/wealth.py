"""Testing by betting: wealth grows only if the samples' mean is positive (Ville's inequality)."""

from dataclasses import dataclass

import numpy as np

# The shares of wealth that a sample at the floor would cost. All are below 1, so wealth stays positive.
STAKES = np.concatenate([np.geomspace(0.002, 0.4, 14), [0.5, 0.6, 0.7, 0.8, 0.9, 0.99]])


def level(delta: float, abandoned: int) -> float:
    """The failure probability allowed until the next abandonment. Over a run these sum to delta."""
    return delta / ((abandoned + 1) * (abandoned + 2))


def log_growth(samples: np.ndarray, floor: float) -> np.ndarray:
    """What each sample (row) adds to log wealth at each stake (column)."""
    return np.log1p(np.multiply.outer(samples / floor, STAKES))


@dataclass
class Wealth:
    """One test. Each bet uses the stake that did best before it, so it never depends on its own sample."""

    scores: np.ndarray  # log growth so far at each stake, starting from the planner's forecast
    log_wealth: float = 0.0
    peak: float = 0.0
    count: int = 0
    total: float = 0.0
    total_of_squares: float = 0.0

    def bet(self, samples: np.ndarray, floor: float) -> None:
        growth = log_growth(samples, floor)
        scores = np.cumsum(np.vstack([self.scores, growth]), axis=0)
        path = self.log_wealth + np.cumsum(growth[np.arange(len(samples)), scores[:-1].argmax(axis=1)])
        self.scores = scores[-1].copy()
        self.log_wealth = float(path[-1])
        self.peak = max(self.peak, float(path.max()))
        self.count += len(samples)
        self.total += float(samples.sum())
        self.total_of_squares += float(samples @ samples)

    def rejects_at(self, level: float) -> bool:
        return self.peak >= -np.log(level)

    @property
    def mean(self) -> float:
        return self.total / self.count

    @property
    def variance(self) -> float:
        return max(self.total_of_squares / self.count - self.mean**2, 0.0)
