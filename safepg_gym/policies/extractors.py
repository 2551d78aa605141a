"""``CnnPolicy``, custom extractors and subclasses of ``ActorCriticPolicy``: SB3 builds them, as features."""

import math
from typing import Any

import torch
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.preprocessing import is_image_space

from safepg_gym.facts.spaces import leaves
from safepg_gym.policies.actors import FrozenActor
from safepg_gym.policies.images import channels_first
from safepg_gym.policies.modules import MAX_FEATURES, POLICY_KEYWORDS

_SMALLEST_IMAGE = 36  # the side that SB3's CNN needs
_MOST_PIXELS = MAX_FEATURES - 65  # beside MlpPolicy's usual 64 units and the intercept


def sb3_class(policy: Any, space: spaces.Space, options: dict[str, Any]) -> type[ActorCriticPolicy] | None:
    """SB3's class for a policy that ours cannot stand in for; else None."""
    kind = PPO.policy_aliases.get(policy) if isinstance(policy, str) else policy
    if not (isinstance(kind, type) and issubclass(kind, ActorCriticPolicy)) or "features" in options:
        return None
    is_plain = kind in (PPO.policy_aliases["MlpPolicy"], PPO.policy_aliases["MultiInputPolicy"])
    is_custom = not is_plain or "features_extractor_class" in options
    return kind if is_custom or _has_large_image(space, options) else None


def _has_large_image(space: spaces.Space, options: dict[str, Any]) -> bool:
    """In a ``Dict``, one that SB3 gives to its CNN; alone, one with too many pixels to be features."""
    is_scaled = not options.get("normalize_images", True)
    shapes = [leaf.shape or () for leaf, _ in leaves(space) if is_image_space(leaf, False, is_scaled)]
    if isinstance(space, spaces.Dict):
        return any(sorted(shape)[1] >= _SMALLEST_IMAGE for shape in shapes)
    return isinstance(space, spaces.Box) and any(math.prod(shape) > _MOST_PIXELS for shape in shapes)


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
            network = kind(channels_first(space), actions, lambda _: 0.0, **theirs)
    except (AssertionError, RuntimeError, TypeError) as error:
        raise ValueError(
            f"SB3 cannot build {kind.__name__} for {space} with policy_kwargs {list(theirs)}: {error}"
        ) from error
    kept = {name: value for name, value in options.items() if name in ours}
    return kept | {"features": FrozenActor(network, {}), "net_arch": []}
