"""``CnnPolicy``, custom extractors and subclasses of ``ActorCriticPolicy``: SB3 builds them, as features."""

from typing import Any

import torch
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.preprocessing import is_image_space, is_image_space_channels_first
from stable_baselines3.common.vec_env import VecTransposeImage

from safepg_gym.facts.spaces import leaves
from safepg_gym.policies.actors import FrozenActor
from safepg_gym.policies.modules import POLICY_KEYWORDS

_SMALLEST_IMAGE = 36  # the side that SB3's CNN needs


def sb3_class(policy: Any, space: spaces.Space, options: dict[str, Any]) -> type[ActorCriticPolicy] | None:
    """SB3's class for a policy that ours cannot stand in for; else None."""
    kind = PPO.policy_aliases.get(policy) if isinstance(policy, str) else policy
    if not (isinstance(kind, type) and issubclass(kind, ActorCriticPolicy)) or "features" in options:
        return None
    has_image = isinstance(space, spaces.Dict) and any(
        is_image_space(leaf) and sorted(leaf.shape or ())[1] >= _SMALLEST_IMAGE for leaf, _ in leaves(space)
    )
    is_plain = kind in (PPO.policy_aliases["MlpPolicy"], PPO.policy_aliases["MultiInputPolicy"])
    return kind if has_image or not is_plain or "features_extractor_class" in options else None


def as_features(
    kind: type[ActorCriticPolicy],
    space: spaces.Space,
    actions: spaces.Space,
    options: dict[str, Any],
    seed: int,
) -> dict[str, Any]:
    """Our ``policy_kwargs``: the new network's last hidden layer as the features, and the rest as given."""
    ours = {*POLICY_KEYWORDS} - {"net_arch", "activation_fn"}
    theirs = {name: value for name, value in options.items() if name not in ours}
    try:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            network = kind(_channels_first(space), actions, lambda _: 0.0, **theirs)
    except (AssertionError, RuntimeError, TypeError) as error:
        raise ValueError(
            f"SB3 cannot build {kind.__name__} for {space} with policy_kwargs {list(theirs)}: {error}"
        ) from error
    kept = {name: value for name, value in options.items() if name in ours}
    return kept | {"features": FrozenActor(network, {}), "net_arch": []}


def _channels_first(space: Any) -> spaces.Space:
    if isinstance(space, spaces.Dict):
        return spaces.Dict({key: _channels_first(part) for key, part in space.items()})
    is_last = is_image_space(space) and not is_image_space_channels_first(space)
    return VecTransposeImage.transpose_space(space) if is_last else space
