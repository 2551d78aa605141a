"""Which way to step: along one coordinate, the natural gradient, or the plain one."""

import math
from typing import NamedTuple

import numpy as np

from safepg_gym.core.distributions import Parameters
from safepg_gym.core.network import Network
from safepg_gym.propose.fisher import Fisher, inverse_roots
from safepg_gym.propose.gradient import Gradient
from safepg_gym.propose.relaxation import best_overshoot
from safepg_gym.propose.tuning import Tuning


class NetworkChange(NamedTuple):
    form: Network
    hidden: tuple[np.ndarray, ...]  # of each array of `Parameters.hidden`
    outputs: np.ndarray  # (recent steps, outputs): what the whole direction does to them, to first order


class Direction(NamedTuple):
    vector: np.ndarray  # of weights, laid out like the gradient
    slope: float  # of the return along it, less the bias from choosing it on the same data
    error: float  # the slope's standard error
    noise_share: float  # the share of the squared gradient along it that is noise
    lambda_index: int  # of the GAE λ behind it
    coordinate: int | None = None
    overshoot: float = 1.0  # the factor by which it pays to go past the best point on the line
    network: NetworkChange | None = None  # if the hidden layers move too

    def divided(self, norm: float) -> "Direction":
        network = self.network and NetworkChange(
            self.network.form, tuple(each / norm for each in self.network.hidden), self.network.outputs / norm
        )
        return self._replace(
            vector=self.vector / norm, slope=self.slope / norm, error=self.error / norm, network=network
        )


def steepest(
    update: str, current: Parameters, gradient: Gradient, fisher: Fisher, tuning: Tuning
) -> Direction:
    if update == "natural":
        return _natural(gradient, fisher, tuning)
    if update == "coordinate" and (centre := fisher.centre(tuning.far_from_zero)).any():
        return _centred_coordinate(centre, current, gradient, fisher, tuning)
    units = inverse_roots(_with_log_std(fisher.diagonal(), gradient))  # each weight's step of norm 1
    chosen = gradient.best_lambda(units, tuning)
    if update == "gradient":
        scales = np.ones_like(units)
        scales[: current.theta.size] = np.repeat(current.units**-2.0, current.theta.shape[1])
        return _scaled(gradient, chosen, scales)
    # The largest of many estimates is likely to be one that noise has helped.
    inflation = 1 + tuning.selection_noise * math.log(len(units))
    squared_slopes = (gradient.means[chosen] ** 2 - inflation * gradient.variances(chosen)) * units**2
    index = int(squared_slopes.argmax())
    slopes = (gradient.means[chosen] * units)[: current.theta.size].reshape(current.theta.shape)
    overshoot = best_overshoot(fisher, slopes, tuning) if index < slopes.size else 1.0
    direction = _scaled(gradient, chosen, np.arange(len(units)) == index, inflation)
    return direction._replace(coordinate=index, overshoot=overshoot)


def _centred_coordinate(
    centre: np.ndarray, current: Parameters, gradient: Gradient, fisher: Fisher, tuning: Tuning
) -> Direction:
    """A weight on an input far from zero acts much like the intercept, so plain steps would zigzag."""
    axes, size = np.eye(len(centre)), current.theta.size
    axes[-1] -= centre
    centred = Gradient(*(_transformed(each, axes, size) for each in gradient))
    best = steepest(
        "coordinate", current, centred, fisher._replace(features=fisher.features - centre), tuning
    )
    vector = _transformed(best.vector, axes.T, size)
    return best if np.array_equal(vector, best.vector) else best._replace(vector=vector, coordinate=None)


def _with_log_std(information: np.ndarray, gradient: Gradient) -> np.ndarray:
    """Theta's information, (outputs, features), as a vector of weights. That of each log std is 2."""
    return np.append(information, np.full(gradient.means.shape[1] - information.size, 2.0))


def _scaled(gradient: Gradient, lambda_index: int, scales: np.ndarray, inflation: float = 1.0) -> Direction:
    """The gradient times ``scales``, weight by weight. ``inflation`` is a factor on its noise."""
    vector = scales * gradient.means[lambda_index]
    slope, noise = (
        gradient.means[lambda_index] @ vector,
        inflation * gradient.variances(lambda_index) @ scales,
    )
    error = float(np.linalg.norm(gradient.errors[:, lambda_index] @ vector))
    return Direction(vector, slope - noise, error, noise / slope if slope else 1.0, lambda_index)


def _natural(gradient: Gradient, fisher: Fisher, tuning: Tuning) -> Direction:
    """(F + damping)⁻¹·gradient, with the damping that gives the most true slope for a step of norm 1."""
    eigenvalues, axes = fisher.eigenbasis(tuning)
    eigenvalues = np.tile(eigenvalues, fisher.information.shape[1])
    size = len(eigenvalues)
    gradient = Gradient(*(_transformed(each, axes, size) for each in gradient))
    eigenvalues = _with_log_std(eigenvalues, gradient)
    chosen = gradient.best_lambda((eigenvalues + tuning.lambda_damping) ** -0.5, tuning)
    squares, scales = gradient.means[chosen] ** 2, 1 / np.add.outer(tuning.dampings, eigenvalues)
    norms = np.sqrt(scales**2 @ (eigenvalues * squares) + 1e-300)
    slopes = scales @ (squares - gradient.variances(chosen)) / norms
    best = _scaled(gradient, chosen, scales[slopes.argmax()])
    return best._replace(vector=_transformed(best.vector, axes.T, size))


def _transformed(vectors: np.ndarray, matrix: np.ndarray, size: int) -> np.ndarray:
    """Each output's row, within the first ``size`` weights, times ``matrix``."""
    theta = (vectors[..., :size].reshape(-1, len(matrix)) @ matrix).reshape(*vectors.shape[:-1], size)
    return np.concatenate([theta, vectors[..., size:]], axis=-1)
