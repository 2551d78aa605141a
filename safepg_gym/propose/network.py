"""The natural gradient in all of a network's layers, by conjugate gradients, in PyTorch."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch

from safepg_gym.core.distributions import Parameters
from safepg_gym.core.network import Network, moments, substituted
from safepg_gym.propose.directions import Direction, NetworkChange
from safepg_gym.propose.fisher import resample, risk_emphasis
from safepg_gym.propose.gradient import Scored, mean_advantages
from safepg_gym.propose.tuning import Tuning

# Each hidden layer's with its offsets last, then theta. Changes have a leading axis for the two halves.
Weights = list[torch.Tensor]
_BLOCK = 2_000  # states at a time, which fit the cache


class _Linearised:
    """The outputs at some states, to first order in the weights. Inputs are standardised, outputs in stds."""

    def __init__(self, network: Network, layers: Weights, theta: torch.Tensor, inputs: torch.Tensor) -> None:
        self._layers, self._sources, self._slopes = layers, [], []
        activation = network.activation_fn().requires_grad_(False).eval().to(network.device)
        values, ones = inputs, torch.ones_like(inputs[:, :1])
        for weights in layers:
            self._sources.append(torch.cat([values, ones], dim=1))
            before = (self._sources[-1] @ weights.T).requires_grad_()
            with torch.enable_grad():
                values = activation(before * 1)
            self._slopes.append(torch.autograd.grad(values.sum(), before)[0])
            values = values.detach()
        self._features = torch.cat([inputs, values, ones], dim=1)[:, : theta.shape[1]]
        self._readout = theta[:, network.n_inputs : network.n_inputs + values.shape[1]]

    def forward(self, change: Weights) -> torch.Tensor:
        """The Jacobian times ``change``: (halves, states, outputs)."""
        moved = self._sources[0] @ change[0].mT * self._slopes[0]
        for i in range(1, len(self._layers)):
            moved = (self._sources[i] @ change[i].mT + moved @ self._layers[i][:, :-1].T) * self._slopes[i]
        return self._features @ change[-1].mT + moved @ self._readout.T

    def backward(self, pulls: torch.Tensor) -> Weights:
        """Its transpose times ``pulls``, (halves, states, outputs)."""
        result, back = [pulls.mT @ self._features], pulls @ self._readout
        for i in reversed(range(len(self._layers))):
            back = back * self._slopes[i]
            result.insert(0, back.mT @ self._sources[i])
            back = back @ self._layers[i][:, :-1] if i else back
        return result


@contextmanager
def _one_thread() -> Iterator[None]:
    """These products are so small that threads mostly wait for each other, above all on a busy machine."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@_one_thread()
def steepest(
    network: Network, current: Parameters, scored: Scored, lambda_index: int, learn_std: bool, tuning: Tuning
) -> Direction:
    """Each half of the episodes finds a direction, and the other half measures its slope without bias."""
    sample = scored.sample.recent(tuning)
    episodes, recent = sample.episodes, slice(-len(sample.state_weights), None)
    visitation, information = (
        scored.visitation[recent],
        scored.distribution.information(scored.outputs[recent]),
    )
    chosen = resample(
        visitation * risk_emphasis(scored.risks[recent], visitation, tuning.network_risk_share),
        tuning.network_steps,
    )
    rows, device = np.flatnonzero(chosen), network.device

    def tensor(values: np.ndarray) -> torch.Tensor:
        return torch.as_tensor(values, dtype=torch.float32, device=device)

    inputs = episodes.features[:, : network.n_inputs]
    has_bias = current.theta.shape[1] > network.n_inputs + len(current.hidden[-1])
    centre, scale = moments(inputs[rows], chosen[rows])
    centre *= has_bias
    layers = [np.hstack(pair) for pair in zip(current.hidden[::2], current.hidden[1::2], strict=True)]
    layers[0] = substituted(layers[0], centre, scale)
    weights, theta = list(map(tensor, layers)), tensor(current.theta / current.units[:, None])
    states = tensor((inputs - centre) / scale)
    blocks = [_Linearised(network, weights, theta, each) for each in states.split(_BLOCK)]
    sampled = _Linearised(network, weights, theta, states[rows])

    halves = np.arange(len(episodes.lengths)) % 2 == np.arange(2)[:, None]
    shares = np.repeat(halves / (halves @ sample.episode_weights)[:, None], episodes.lengths, axis=1)
    pulls = mean_advantages(scored, tuning)[lambda_index, recent, None] * scored.scores[recent]
    curvature = tensor(information[rows] * chosen[rows, None] / tuning.network_steps)
    parts = map(_Linearised.backward, blocks, tensor(shares[..., None] * pulls).split(_BLOCK, dim=1))
    gradient = [torch.stack(each).sum(dim=0) for each in zip(*parts, strict=True)]
    found = _solve(lambda change: sampled.backward(curvature * sampled.forward(change)), gradient, tuning)
    moves = torch.cat([block.forward(found) for block in blocks], dim=1).cpu().numpy().astype(float)
    slopes = np.einsum("hso,so->hs", moves, pulls)
    log_scales = np.zeros((2, 0))
    if learn_std:
        std_pulls = scored.advantages[lambda_index, recent, None] * scored.distribution.scale_scores(
            episodes.choices
        )
        log_scales = shares @ std_pulls / (2 + tuning.network_damping)  # its information is 2
        slopes += log_scales @ std_pulls.T
    crossed, own = (
        episodes.episode_sums((shares * slopes[::-1]).sum(axis=0)) / 2,
        np.sum(shares * slopes.mean(axis=0)) / 2,
    )
    slope, expected = crossed.sum(), sample.episode_weights / sample.episode_weights.sum()
    error = float(np.linalg.norm(crossed - expected * slope))

    *changes, theta_change = (each.mean(dim=0).cpu().numpy().astype(float) for each in found)
    changes[0], theta_change = (
        substituted(each, -centre / scale, 1 / scale) for each in (changes[0], theta_change)
    )
    hidden = tuple(part for each in changes for part in (each[:, :-1], each[:, -1:]))
    vector, change = (
        np.append(theta_change, log_scales.mean(axis=0)),
        NetworkChange(network, hidden, moves.mean(axis=0)),
    )
    return Direction(vector, slope, error, 1 - slope / own if own else 1.0, lambda_index, network=change)


def _solve(product: Callable[[Weights], Weights], target: Weights, tuning: Tuning) -> Weights:
    """(F + damping)·x = target for both halves, by conjugate gradients. ``product`` multiplies by F."""
    shapes: Sequence[torch.Size] = [each.shape for each in target]

    def joined(parts: Weights) -> torch.Tensor:
        return torch.cat([each.flatten(1) for each in parts], dim=1)

    def parted(flat: torch.Tensor) -> Weights:
        pieces = flat.split([shape[1:].numel() for shape in shapes], dim=1)
        return [piece.reshape(shape) for piece, shape in zip(pieces, shapes, strict=True)]

    residual = search = joined(target)
    solution, square = torch.zeros_like(residual), residual.square().sum(1, keepdim=True)
    for _ in range(tuning.network_iterations):
        bent = joined(product(parted(search))) + tuning.network_damping * search
        step = square / ((search * bent).sum(1, keepdim=True) + 1e-30)
        solution, residual = solution + step * search, residual - step * bent
        square, last = residual.square().sum(1, keepdim=True), square
        search = residual + square / (last + 1e-30) * search
    return parted(solution)
