"""What a meta-optimizer or a proposer may know of the task and of the policy's form."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from safepg_gym.core.distributions import Distribution, Gaussian, Parameters
from safepg_gym.core.network import Network


@dataclass(frozen=True)
class Problem:
    gamma: float
    horizon: int
    delta: float
    reward_range: tuple[float, float] | None  # widened to contain 0
    return_range: tuple[float, float] | None  # of the discounted return
    range_is_observed: bool = False
    update: str = "coordinate"
    learn_std: bool = False
    n_inputs: int = 1  # the leading features, from which the others are computed
    feature_bound: float = np.inf
    action_widths: tuple[float, ...] | None = None  # None for discrete actions
    true_gradient: Callable[..., np.ndarray] | None = field(default=None, compare=False)  # of theta, std
    max_std: tuple[float, ...] | None = None  # above which a learnt std may not rise
    network: Network | None = field(default=None, compare=False)  # if its hidden layers are trained
    distribution: Distribution = field(default_factory=Gaussian, compare=False)

    def features(self, policy: Parameters, other: Parameters, features: np.ndarray) -> np.ndarray | None:
        """What ``features``, which ``policy`` gave, are under ``other``; None if they are the same."""
        if self.network is None or policy.shares_network(other):
            return None
        return self.network.features(other.hidden, features)
