"""How long a trial would take, and how to bet in it. A wrong forecast costs episodes and nothing else."""

import math

import numpy as np

from safepg_gym.certify.paired import PRIOR
from safepg_gym.certify.wealth import STAKES, log_growth

# With no screening to follow, more goes to middling stakes, which suit noisy returns such as successes.
_SPREAD = np.gradient(STAKES) / np.sqrt(STAKES) * np.where(STAKES > 0.03, 1, 0.2)
BLIND = 0.84 * _SPREAD / _SPREAD.sum() + 0.16 * np.eye(len(STAKES))[-1]


def growth(samples: np.ndarray, loss_bounds: np.ndarray, errors: float = 0.0) -> np.ndarray:
    """(streams, stakes): the mean log growth a pair, were each mean higher by so many standard errors."""
    shift = errors * samples.std(axis=0) / math.sqrt(len(samples))
    return log_growth(np.maximum(samples + shift, -loss_bounds), loss_bounds).mean(axis=0)


def prior(rates: np.ndarray, trust: float) -> np.ndarray:
    """Put the share ``trust`` of the wealth on the fastest stream and stake, if that grows at all."""
    shares = np.tile(PRIOR / len(rates), (len(rates), 1))
    if rates.max() > 0:
        shares *= 1 - trust
        shares.flat[rates.argmax()] += trust
    return shares


def pairs_needed(log_wealths: np.ndarray, rates: np.ndarray, level: float) -> float:
    """Until parts of these sizes, growing at these rates, sum to 1/level. Infinite if none grows."""
    if rates.max() <= 0:
        return math.inf
    is_growing = rates > 0
    alone = ((-math.log(level) - log_wealths[is_growing]) / rates[is_growing]).min()
    lengths = max(alone, 0) * np.linspace(0, 1, 33)
    totals = np.logaddexp.reduce(log_wealths.ravel() + np.outer(lengths, rates), axis=1)
    return math.ceil(lengths[min(np.sum(totals < -math.log(level)), 32)])
