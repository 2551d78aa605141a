"""Start from what already works: a trained actor, or any controller."""

import warnings
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.distributions import BernoulliDistribution
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import VecEnv
from torch import nn

from safepg_gym.facts.normalization import Scaling, normalizers, outer_scaling, read_scaling
from safepg_gym.facts.spaces import leaves, sample_observations
from safepg_gym.facts.view import EnvView
from safepg_gym.policies.actors import FrozenActor
from safepg_gym.policies.controllers import snapshot
from safepg_gym.policies.features import Normalizer
from safepg_gym.policies.modules import LinearPolicy
from safepg_gym.policies.probes import is_same_scaling, require_same_scaling

_FAMILIES = [
    f"{name}Distribution" for name in ("DiagGaussian", "Categorical", "MultiCategorical", "Bernoulli")
]
_UNKNOWN = " as it acts on this env's observations (how they were scaled in its training is not known)"


class Start(NamedTuple):
    options: dict[str, Any]  # for policy_kwargs
    name: str  # of the baseline
    hidden: list[torch.Tensor]


def _was_normalized(model: BaseAlgorithm, space: spaces.Space) -> bool | None:
    """What the model's attributes show of ``VecNormalize`` in its training; None if they leave it open."""
    shown, original = model._last_obs, model._last_original_obs
    if isinstance(model, OnPolicyAlgorithm) and original is None:
        return False if model.num_timesteps else None  # it sets that only under VecNormalize
    if shown is None or original is None:
        return None
    boxes = [(leaf, part) for leaf, part in leaves(space, shown) if isinstance(leaf, spaces.Box)]
    if any(
        np.shape(part)[1:] == box.shape and ((part < box.low) | (part > box.high)).any()
        for box, part in boxes
    ):
        return True
    return None


def _scaling_in_training(model: BaseAlgorithm) -> Scaling | None:
    """None if it cannot be known."""
    if isinstance(model.policy, LinearPolicy):
        return model.policy.scaling
    if model.env is None:
        return None
    # A model that was loaded with an env may have been given another than it was trained on.
    shows_wrapper = isinstance(model, OnPolicyAlgorithm) and model.num_timesteps
    if shows_wrapper and (model.get_vec_normalize_env() is None) != (model._last_original_obs is None):
        return None
    if getattr(model.env.unwrapped, "closed", False):  # its workers are gone
        return outer_scaling(model.env) or None
    return read_scaling(EnvView(model.env))


def _missing_scaling(model: BaseAlgorithm, env: VecEnv) -> tuple[Scaling, bool]:
    """The normalisation of the model's training, unless ``env`` applies it; and whether that is known."""
    here, there = read_scaling(EnvView(env)), _scaling_in_training(model)
    applied, was_normalized = normalizers(here), _was_normalized(model, env.observation_space)
    if there is not None:
        require_same_scaling(*([each for each in scaling if "mean" not in each] for scaling in (there, here)))
    expected = None if there is None else normalizers(there)
    if (
        expected is None
        and was_normalized is False
        and any(each["name"] == "VecNormalize" for each in applied)
    ):
        expected = []
    if expected is None:
        if was_normalized and not applied:
            raise ValueError(
                "The model was trained under VecNormalize, whose statistics are not in its file. "
                "Pass env=VecNormalize.load(path, venv), with env.training = False."
            )
        if isinstance(model, OnPolicyAlgorithm) and model._last_original_obs is not None and not applied:
            warnings.warn(
                "The model was trained under VecNormalize. Unless that had norm_obs=False, pass "
                "env=VecNormalize.load(path, venv), with env.training = False.",
                stacklevel=5,
            )
        return [], False
    if applied and not is_same_scaling(expected, applied):
        how = "otherwise than the model's" if expected else "although the model was trained on raw ones"
        raise ValueError(
            f"{applied[0]['name']} normalises observations {how}. Pass the env without it instead."
        )
    return [] if applied else expected, True


def _freeze(model: BaseAlgorithm, env: VecEnv) -> tuple[FrozenActor, str]:
    if model.action_space != env.action_space:
        raise ValueError(
            f"The model acts in {model.action_space}, the env in {env.action_space}. Use the model's own env."
        )
    # A copy, so that training the source further does not move our policy.
    actor = FrozenActor(cloudpickle.loads(cloudpickle.dumps(model.policy)), {})
    try:
        actor.predict(sample_observations(env.observation_space, 2))
    except (ValueError, KeyError, AssertionError) as error:
        raise ValueError(
            f"The model observes {model.observation_space}, the env gives {env.observation_space}. "
            "Wrap the env as it was in training."
        ) from error
    scaling, is_known = _missing_scaling(model, env)
    for each in scaling:
        actor.scaling[each["key"]] = Normalizer(*(np.array(each[part]) for part in ("mean", "std", "clip")))
    if len(actor.scaling) < len(scaling):
        raise ValueError("The model was trained under two normalisers. Pass an env that has both, frozen.")
    return actor, f"your {type(model).__name__} model{'' if is_known else _UNKNOWN}"


def from_actor(model: BaseAlgorithm, env: VecEnv) -> Start:
    """What reproduces a trained actor."""
    policy: Any = getattr(model, "policy", None)
    # By name, so as to take sb3-contrib's maskable ones without importing it.
    family = type(getattr(policy, "action_dist", None)).__name__.removeprefix("Maskable")
    if family not in _FAMILIES or not hasattr(policy, "mlp_extractor") or hasattr(policy, "lstm_actor"):
        how = "std=..." if isinstance(env.action_space, spaces.Box) else "epsilon=..."
        raise ValueError(
            "from_model needs a plain Gaussian or softmax actor (PPO, MaskablePPO, A2C or TRPO without "
            f"gSDE), got {type(model).__name__}. Use from_controller(model, env, {how}) instead."
        )
    actor, name = _freeze(model, env)
    head, space = actor.policy.action_net, env.observation_space
    weights, intercept = head.weight.detach().double().numpy(), head.bias.detach().double().numpy()
    if type(policy.action_dist) is BernoulliDistribution:  # one logit for each bit, where we have two
        weights, intercept = np.kron(weights, [[0], [1]]), np.kron(intercept, [0, 1])
    options: dict[str, Any] = {"bias": True}
    if isinstance(env.action_space, spaces.Box):
        intercept = intercept - (env.action_space.low.astype(float) + env.action_space.high).ravel() / 2
        options["std"] = actor.policy.log_std.detach().double().exp().numpy()
    layers = [each for each in actor.policy.mlp_extractor.policy_net if isinstance(each, nn.Linear)]
    is_flat = type(actor.policy.pi_features_extractor) is FlattenExtractor and not is_image_space(space)
    is_stock = type(policy).__name__ in ("ActorCriticPolicy", "MaskableActorCriticPolicy")
    if not (is_flat and is_stock and policy.activation_fn in (nn.Tanh, nn.ReLU)):
        options |= {"features": actor, "net_arch": [], "theta": np.column_stack([weights, intercept])}
        return Start(options, name, [])
    # A plain network runs several times faster in NumPy.
    if actor.scaling:
        options["normalizer"] = tuple(actor.scaling[None])
    direct = np.zeros((len(weights), layers[0].in_features if layers else 0))
    options["theta"] = np.column_stack([direct, weights, intercept])
    options |= {"net_arch": [each.out_features for each in layers], "activation_fn": policy.activation_fn}
    return Start(
        options, name, [part.detach() for each in layers for part in (each.weight, each.bias[:, None])]
    )


def from_controller(controller: Any, env: VecEnv, std: Any, epsilon: Any) -> Start:
    """What centres the policy on a controller."""
    if std is None and isinstance(env.action_space, spaces.Box):
        raise ValueError(
            "from_controller needs std, the exploration noise. Give as much as the loop can bear."
        )
    noise = {name: value for name, value in (("std", std), ("epsilon", epsilon)) if value is not None}
    source = getattr(controller, "__self__", controller)  # `model.predict` means the model
    if type(source).__name__ == "MaskablePPO":
        raise ValueError("A maskable model needs the env's masks, which a controller lacks. Use from_model.")
    if isinstance(source, BaseAlgorithm):
        controller, name = _freeze(source, env)
    elif callable(controller) or hasattr(controller, "predict"):
        controller, name = snapshot(controller), "your controller"
    else:
        raise ValueError(
            f"The controller must be a function of one observation, or an SB3 model, got {controller!r}. "
            "For a gain K, pass lambda s: -K @ s."
        )
    return Start({"controller": controller} | noise, name, [])
