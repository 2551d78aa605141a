"""Stand a few rows in for many, without losing the rare ones that carry most of the risk."""

import numpy as np

# The rest is spread evenly, since a row's risk is only that of one outcome.
_RISK_SHARE = 0.9


def emphasis(risks: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Positive factors that grow with ``risks``, and whose weighted mean is 1."""
    mean = np.average(risks, weights=weights)
    return 1 + _RISK_SHARE * (risks / mean - 1) if mean > 0 else np.ones_like(risks)


def counts(weights: np.ndarray, total: int) -> np.ndarray:
    """How often each row comes up in ``total`` evenly spaced draws."""
    reached = np.cumsum(weights)
    return np.diff(np.rint(reached * (total / reached[-1])), prepend=0).astype(int)
