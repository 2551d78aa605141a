"""A policy as PyTorch operations alone, so that it can be traced for ONNX or TorchScript.

It works in float32, as runtimes expect, and so agrees with ``predict`` to that precision.
"""

import math
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.distributions import (
    CategoricalDistribution,
    DiagGaussianDistribution,
    Distribution,
    MultiCategoricalDistribution,
)
from torch.nn.functional import linear, one_hot

from safepg_gym.facts.spaces import discrete_parts, leaves
from safepg_gym.policies.actors import FrozenActor
from safepg_gym.policies.head import BoxHead, DiscreteHead, Head
from safepg_gym.policies.images import in_layout


def outputs(policy: Any, observations: Any) -> torch.Tensor:
    """The means or logits, (batch, outputs)."""
    head, observations = policy.head, in_layout(policy.observation_space, observations)
    if head.features.custom is None:
        inputs = _flatten(head.features.space, observations)
    else:
        inputs = _actor(head.features.custom, "feature function").latent(observations)
    if head.features.normalizer:
        mean, std, limit = (_constant(part).flatten() for part in head.features.normalizer)
        inputs = ((inputs - mean) / std).clamp(-limit, limit)
    hidden, parts, layers = inputs, [inputs], list(policy.hidden)
    for weights, offsets in zip(layers[::2], layers[1::2], strict=True):
        hidden = policy.activation(linear(hidden, weights.float(), offsets.float().flatten()))
    parts += [hidden] * bool(layers) + [torch.ones_like(inputs[:, :1])] * policy.has_bias
    return linear(torch.cat(parts, dim=1), policy.theta.float()) + _offsets(head, observations)


def distribution(head: Head, values: torch.Tensor, std: torch.Tensor | None) -> Distribution:
    """SB3's distribution of the unclipped actions, given the means or logits."""
    if not isinstance(head, DiscreteHead):
        assert std is not None
        return DiagGaussianDistribution(head.n_outputs).proba_distribution(values, std.log().to(values.dtype))
    if isinstance(head.space, spaces.Discrete):
        return CategoricalDistribution(head.n_outputs).proba_distribution(values)
    return MultiCategoricalDistribution(head.sizes.tolist()).proba_distribution(values)


def act(
    head: Head, values: torch.Tensor, std: torch.Tensor | None, is_deterministic: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """The env's actions and their log densities. ``torch.distributions`` cannot be exported."""
    if isinstance(head, DiscreteHead):
        logs = [part.log_softmax(1) for part in values.split(head.sizes.tolist(), dim=1)]
        noisy = logs if is_deterministic else [each - (-torch.rand_like(each).log()).log() for each in logs]
        drawn = [each.argmax(1, keepdim=True) for each in noisy]
        log_probs = torch.cat([each.gather(1, index) for each, index in zip(logs, drawn, strict=True)], dim=1)
        actions = torch.cat(drawn, dim=1) + torch.as_tensor(head.starts)
    else:
        assert isinstance(head, BoxHead)
        assert std is not None
        noise = torch.zeros_like(values) if is_deterministic else torch.randn_like(values)
        log_probs = -(noise**2) / 2 - (math.sqrt(2 * math.pi) * std.float()).log()
        actions = (values + std.float() * noise).clamp(_constant(head.low), _constant(head.high))
        actions = actions.round().long() if head.is_integer else actions
    return actions.reshape(-1, *(head.space.shape or ())), log_probs.sum(dim=1)


def _offsets(head: Head, observations: Any) -> torch.Tensor:
    if head.controller is None:
        return _constant(head.offsets(None, [None])).T
    actions = _actor(head.controller, "controller").actions(observations).flatten(1)
    if not isinstance(head, DiscreteHead):
        return actions
    chosen = (actions - torch.as_tensor(head.starts)).long()
    ones = torch.cat([one_hot(chosen[:, i], size) for i, size in enumerate(head.sizes.tolist())], dim=1)
    return ones * _constant(head.preferences)


def _actor(function: Any, role: str) -> FrozenActor:
    if not (isinstance(function, FrozenActor) and function.is_memoryless):
        raise ValueError(
            f"This policy's {role} is Python code or has a memory, so it cannot be run or exported as a "
            "PyTorch module. Call predict; or deploy the function itself, and add theta @ features to it."
        )
    return function


def _flatten(space: spaces.Space, observations: Any) -> torch.Tensor:
    parts = []
    for leaf, values in leaves(space, observations):
        rows = values.reshape(-1, int(np.prod(leaf.shape or ())))
        if isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete):
            sizes, starts = discrete_parts(leaf)
            indices = rows.long() - torch.as_tensor(starts)
            parts += [indices[:, i, None] == torch.arange(size) for i, size in enumerate(sizes.tolist())]
        else:
            parts.append(rows)
    return torch.cat([part.float() for part in parts], dim=1)


def _constant(values: Any) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.float32)
