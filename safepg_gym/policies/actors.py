"""An SB3 policy, frozen, as a controller or as the features of one of ours."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.policies import BaseModel
from torch.distributions import Distribution

from safepg_gym.policies.features import Normalizer


@contextmanager
def _unchecked_distributions() -> Iterator[None]:
    """Their checks of values cannot be exported."""
    before = Distribution._validate_args
    Distribution.set_default_validate_args(False)
    try:
        yield
    finally:
        Distribution.set_default_validate_args(before)


@dataclass
class FrozenActor:
    """A copy of an SB3 policy, with the normalisation of its training."""

    policy: Any
    scaling: dict[str | None, Normalizer]  # for each key of a Dict observation, or under None for a Box

    def __post_init__(self) -> None:
        self.policy.cpu().requires_grad_(False).set_training_mode(False)

    @property
    def is_memoryless(self) -> bool:
        if hasattr(self.policy, "head"):  # one of ours
            return self.policy.head.controller is None
        return not hasattr(self.policy, "lstm_actor")

    def predict(
        self, observations: Any, state: Any = None, episode_start: Any = None, deterministic: bool = True
    ) -> tuple[np.ndarray, Any]:
        return self.policy.predict(self._normalized(observations), state, episode_start, deterministic)

    def __call__(self, observations: Any) -> np.ndarray:
        """The actor's last hidden layer."""
        with torch.no_grad():
            return self._latent(self.policy.obs_to_tensor(self._normalized(observations))[0]).numpy()

    def latent(self, observations: Any) -> torch.Tensor:
        """The same for a batch of tensors, in PyTorch alone."""
        return self._latent(self._prepared(observations))

    def actions(self, observations: Any) -> torch.Tensor:
        """``predict`` for a batch of tensors, in PyTorch alone: (batch, numbers)."""
        policy, prepared = self.policy, self._prepared(observations)
        if hasattr(policy, "head"):
            actions = policy(prepared, deterministic=True)[0]
        else:
            with _unchecked_distributions():
                actions = policy._predict(prepared, deterministic=True)
        actions, space = actions.float(), policy.action_space
        actions = actions.reshape(-1, math.prod(space.shape))
        if not isinstance(space, spaces.Box):
            return actions
        low, high = (torch.tensor(end).float().flatten() for end in (space.low, space.high))
        return low + (actions + 1) / 2 * (high - low) if policy.squash_output else actions.clamp(low, high)

    def _latent(self, tensors: Any) -> torch.Tensor:
        extracted = BaseModel.extract_features(self.policy, tensors, self.policy.pi_features_extractor)
        return self.policy.mlp_extractor.forward_actor(extracted)

    def _normalized(self, observations: Any) -> Any:
        if isinstance(observations, dict):
            return observations | {key: scale(observations[key]) for key, scale in self.scaling.items()}
        return self.scaling[None](observations) if self.scaling else observations

    def _prepared(self, tensors: Any, key: str | None = None) -> Any:
        if isinstance(tensors, dict):
            return {name: self._prepared(part, name) for name, part in tensors.items()}
        if key in self.scaling:
            mean, std, limit = (torch.tensor(part).float() for part in self.scaling[key])
            tensors = ((tensors - mean) / std).clamp(-limit, limit)
        space = self.policy.observation_space if key is None else self.policy.observation_space[key]
        is_channel_last = len(space.shape) == 3 and tuple(tensors.shape[1:]) != space.shape
        return tensors.permute(0, 3, 1, 2) if is_channel_last else tensors
