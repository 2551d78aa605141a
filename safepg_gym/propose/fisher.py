"""The policy's Fisher information: how much a change of the weights changes what it does.

It gives two metrics. In the plain one, the steepest direction gains most. With states weighted by their
risk, a step's squared norm is about the variance of its gain samples, so the steepest is cheapest to certify.
"""

from typing import NamedTuple

import numpy as np

from safepg_gym.propose.gradient import Scored
from safepg_gym.propose.tuning import Tuning


class Fisher(NamedTuple):
    """The mean of information·φφᵀ over visited states, for each output. Outputs are taken as independent."""

    features: np.ndarray  # (states, features), φ
    information: np.ndarray  # (states, outputs), times the state's share of the visits

    @classmethod
    def of(cls, scored: Scored, risk_share: float, tuning: Tuning) -> "Fisher":
        emphasis = risk_emphasis(scored.risks, scored.visitation, risk_share)
        counts = resample(scored.visitation * emphasis, tuning.fisher_steps)
        rows = np.flatnonzero(counts)
        information = scored.distribution.information(scored.outputs[rows])
        features = scored.sample.episodes.features[rows].astype(float)
        return cls(features, information * counts[rows, None] / tuning.fisher_steps)

    def diagonal(self) -> np.ndarray:
        """(outputs, features)"""
        return self.information.T @ self.features**2

    def centre(self, deviations: float) -> np.ndarray:
        """The means that an intercept can absorb, of the features so many standard deviations from zero."""
        weights = self.information.mean(axis=1) + 1e-30
        means = np.average(self.features, axis=0, weights=weights)
        spreads = np.sqrt(np.average((self.features - means) ** 2, axis=0, weights=weights))
        is_far = (np.abs(means) > deviations * spreads) & (spreads > 1e-6 * np.abs(means))
        return means * is_far * np.all(self.features[:, -1] == 1)

    def eigenbasis(self, tuning: Tuning) -> tuple[np.ndarray, np.ndarray]:
        """Eigenvalues and axes (columns) of the mean output's matrix F, so that axesᵀ·F·axes is diagonal.

        The features are standardised first, so that their units and offsets make no difference.
        """
        features, weights = self.features, self.information.mean(axis=1) + 1e-30
        centre, total = np.zeros(features.shape[1]), weights.sum()
        if np.all(features[:, -1] == 1):  # an intercept can absorb the others' means
            centre[:-1] = weights @ features[:, :-1] / total
        weighted = (features - centre) * np.sqrt(weights)[:, None]
        gram = weighted.T @ weighted
        units = inverse_roots(np.diag(gram) / total + (tuning.min_spread * centre) ** 2)
        eigenvalues, axes = np.linalg.eigh(gram * units * units[:, None])
        axes *= np.outer(units, eigenvalues > tuning.min_eigenvalue * total)
        axes[-1] -= centre @ axes
        return np.maximum(eigenvalues, 0), axes


def inverse_roots(squares: np.ndarray) -> np.ndarray:
    return np.divide(1, np.sqrt(squares), out=np.zeros_like(squares), where=squares > 0)


def risk_emphasis(risks: np.ndarray, weights: np.ndarray, share: float) -> np.ndarray:
    """Factors with a weighted mean of 1, of which ``share`` is in proportion to ``risks``."""
    mean = np.average(risks, weights=weights)
    return 1 + share * (risks / mean - 1) if mean > 0 else np.ones_like(risks)


def resample(weights: np.ndarray, total: int) -> np.ndarray:
    """Systematic resampling: how often each row comes up in ``total`` evenly spaced draws."""
    reached = np.cumsum(weights)
    return np.diff(np.rint(reached * (total / reached[-1])), prepend=0).astype(int)
