"""Evidence from pairs of episodes, and bounds on a mean that hold at every time. See docs/trials-proof.md."""

from typing import Self

import numpy as np

from safepg_gym.certify.wealth import STAKES, Wealth, log_growth

# A bettor's first split of its wealth over STAKES. The top stake is best whenever noise is small beside B.
PRIOR = np.gradient(STAKES) / np.sqrt(STAKES)
PRIOR = 0.75 * PRIOR / PRIOR.sum() + 0.25 * np.eye(len(STAKES))[-1]


class Mixture(Wealth):
    """Splits its wealth once over streams and stakes; ``scores`` is the log of what each part has become."""

    @classmethod
    def split(cls, loss_bounds: np.ndarray, prior: np.ndarray, tolerance: float = 0.0) -> Self:
        """``prior``, (streams, stakes), must be fixed before the first sample."""
        unused = np.zeros(len(prior))
        return cls(loss_bounds, np.log(prior / prior.sum()), unused, unused, tolerance)

    def bet(self, samples: np.ndarray) -> None:
        paths = self.scores + self._growth(samples).cumsum(axis=0)
        self.scores, self.count = paths[-1], self.count + len(samples)
        self.peak = max(self.peak, float(np.logaddexp.reduce(paths.reshape(len(paths), -1), axis=1).max()))


def paired_samples(pairs: np.ndarray, at_most: np.ndarray) -> list[np.ndarray]:
    """For each claim, (pairs, streams). ``pairs`` is (pairs, incumbent or candidate, return then costs).

    The gain has one stream, u′ − u. A limit has two: at_most − c′, and c − c′.
    """
    old, new = pairs[:, 0], pairs[:, 1]
    limits = [np.column_stack([most - new[:, i], old[:, i] - new[:, i]]) for i, most in enumerate(at_most, 1)]
    return [new[:, :1] - old[:, :1], *limits]


def lower_bound(samples: np.ndarray, loss_bound: float, level: float, prior: np.ndarray = PRIOR) -> float:
    """With probability 1 − ``level``, it is at all times below the mean of samples that are at least −B.

    It is the largest m for which the mixture of Π(1 + stake·(X − m)/(B + m₊)) has ever reached 1/level.
    That falls as m grows, so bisection finds it. At m = −tolerance it is the gate's own wealth.
    """
    low, high = -loss_bound, float(samples.max(initial=-loss_bound))
    for _ in range(30 * (low < high)):
        mean = (low + high) / 2
        paths = np.log(prior) + log_growth(samples - mean, loss_bound + max(mean, 0)).cumsum(axis=0)
        is_rejected = np.exp(np.minimum(paths, 700)).sum(axis=1).max() >= prior.sum() / level
        low, high = (mean, high) if is_rejected else (low, mean)
    return low


def upper_bound(returns: np.ndarray, high: float, level: float) -> float:
    """Ū: with probability 1 − ``level``, it is at all times above the mean of returns of at most ``high``."""
    return high - lower_bound(high - returns, 0.0, level)
