"""Testing by betting: unless the samples' mean is positive, wealth is unlikely ever to grow large.

Part 3 of docs/guarantee.md. It rests on Ville's inequality (1939).
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

# The shares of wealth that a sample of −B would cost. All are below 1, so wealth stays positive.
STAKES = np.concatenate([np.geomspace(0.002, 0.4, 14), [0.5, 0.6, 0.7, 0.8, 0.9, 0.99]])


def log_growth(samples: np.ndarray, loss_bound: float | np.ndarray) -> np.ndarray:
    """ln(1 + stake·X/B): what each sample adds to log wealth, with a last axis for ``STAKES``."""
    return np.log1p(np.multiply.outer(samples / loss_bound, STAKES))


@dataclass
class Wealth:
    """The evidence for one claim: that at least one of some streams of samples has mean above −tolerance.

    Each stream has a bettor, and the wealth is their average. A bet uses the stake that did best before it,
    so it never depends on its own sample.
    """

    loss_bounds: np.ndarray  # (bettors,), B: no sample is below −B
    scores: np.ndarray  # (bettors, stakes): the log growth so far at each stake, plus the proposer's hint
    log_wealths: np.ndarray  # (bettors,)
    totals: np.ndarray  # (bettors,), of the samples
    tolerance: float = 0.0
    peak: float = 0.0  # of the log of the average wealth
    count: int = 0

    @classmethod
    def start(cls, *loss_bounds: float, tolerance: float = 0.0, hint: np.ndarray | None = None) -> Self:
        """A wealth of 1. ``hint`` gives each stake a head start, in log growth."""
        size = len(loss_bounds)
        scores = np.zeros((size, len(STAKES))) + (0.0 if hint is None else hint)
        return cls(np.array(loss_bounds, float), scores, np.zeros(size), np.zeros(size), tolerance)

    def bet(self, samples: np.ndarray) -> None:
        """Multiply each wealth by 1 + stake·(X + tolerance)/B for each row of (samples, bettors)."""
        growth = self._growth(samples)
        scores = np.cumsum(np.concatenate([self.scores[None], growth]), axis=0)
        won = np.take_along_axis(growth, scores[:-1].argmax(axis=2, keepdims=True), axis=2)[..., 0]
        paths = self.log_wealths + np.cumsum(won, axis=0)
        average = np.logaddexp.reduce(paths, axis=1) - np.log(paths.shape[1])
        self.scores, self.log_wealths = scores[-1].copy(), paths[-1].copy()
        self.totals, self.count = self.totals + samples.sum(axis=0), self.count + len(samples)
        self.peak = max(self.peak, float(average.max()))

    def rejects_at(self, level: float) -> bool:
        """Whether wealth has ever reached 1/α, which for a false claim has probability at most α."""
        return self.peak >= -np.log(level)

    def _growth(self, samples: np.ndarray) -> np.ndarray:
        if not (np.isfinite(samples) & (samples >= -self.loss_bounds)).all():
            raise ValueError(f"A sample is not finite, or is below {-self.loss_bounds}, so no bet is valid.")
        return log_growth(samples + self.tolerance, self.loss_bounds)
