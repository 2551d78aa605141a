"""Start from what already works: a trained actor, or any controller."""

from dataclasses import dataclass
from typing import Any

import cloudpickle
import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.distributions import CategoricalDistribution, DiagGaussianDistribution
from stable_baselines3.common.policies import ActorCriticPolicy, BaseModel
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize
from torch import nn

from safepg_gym.agents.fingerprint import digest
from safepg_gym.agents.normalization import observation_scaling
from safepg_gym.rollouts.features import Normalizer, sample_observations
from safepg_gym.rollouts.head import Head


@dataclass
class FrozenActor:
    """A copy of an SB3 policy, with the normalisation of its training. Saved files name this class."""

    policy: Any
    scaling: dict[str | None, Normalizer]

    def predict(self, observations: Any, deterministic: bool) -> tuple[np.ndarray, Any]:
        return self.policy.predict(self._normalized(observations), deterministic=deterministic)

    def __call__(self, observations: Any) -> np.ndarray:
        """The actor's last hidden layer."""
        tensor, _ = self.policy.obs_to_tensor(self._normalized(observations))
        with torch.no_grad():
            extracted = BaseModel.extract_features(self.policy, tensor, self.policy.pi_features_extractor)
            return self.policy.mlp_extractor.forward_actor(extracted).numpy()

    def _normalized(self, observations: Any) -> Any:
        if isinstance(observations, dict):
            return observations | {key: scale(observations[key]) for key, scale in self.scaling.items()}
        return self.scaling[None](observations) if self.scaling else observations


def _missing_scaling(model: BaseAlgorithm, env: VecEnv) -> dict[str | None, Normalizer]:
    """The normalisation that the model was trained under, unless ``env`` applies it."""
    source, target = model.get_vec_normalize_env(), unwrap_vec_normalize(env)
    # SB3's on-policy algorithms set this only under VecNormalize, and save it.
    was_normalized = isinstance(model.policy, ActorCriticPolicy) and model._last_original_obs is not None
    if was_normalized and source is None and target is None:
        raise ValueError(
            "The model was trained under VecNormalize, whose statistics are not in its file. "
            "Pass env=VecNormalize.load(path, venv), with env.training = False."
        )
    expected, applied = observation_scaling(source), observation_scaling(target)
    if expected and applied and digest(expected) != digest(applied):
        raise ValueError(
            "The env normalises observations otherwise than the model's. Pass the raw env instead."
        )
    return {} if applied else expected


def _freeze(model: BaseAlgorithm, env: VecEnv) -> FrozenActor:
    if model.action_space != env.action_space:
        raise ValueError(
            f"The model acts in {model.action_space}, the env in {env.action_space}. Use the model's own env."
        )
    # A copy, so that training the source further does not move our policy.
    actor = FrozenActor(cloudpickle.loads(cloudpickle.dumps(model.policy)), _missing_scaling(model, env))
    actor.policy.cpu().set_training_mode(False)
    try:
        actor.predict(sample_observations(env.observation_space, 2), deterministic=True)
    except (ValueError, KeyError, AssertionError) as error:
        raise ValueError(
            f"The model observes {model.observation_space}, the env gives {env.observation_space}. "
            "Wrap the env as it was in training."
        ) from error
    return actor


def actor_options(model: BaseAlgorithm, env: VecEnv) -> tuple[dict[str, Any], list[torch.Tensor]]:
    """``policy_kwargs`` and hidden weights that reproduce a trained actor."""
    policy: Any = getattr(model, "policy", None)
    is_plain = isinstance(policy, ActorCriticPolicy) and not hasattr(policy, "lstm_actor")
    if not (is_plain and type(policy.action_dist) in (DiagGaussianDistribution, CategoricalDistribution)):
        raise ValueError(
            f"from_model needs a plain Gaussian or softmax actor (PPO, A2C or TRPO without gSDE), got "
            f"{type(model).__name__}. Use from_controller(model, env, std=...) instead."
        )
    actor = _freeze(model, env)
    head, space = actor.policy.action_net, env.observation_space
    weights, intercept = head.weight.detach().double().numpy(), head.bias.detach().double().numpy()
    options: dict[str, Any] = {"bias": True}
    if isinstance(env.action_space, spaces.Box):
        intercept = intercept - (env.action_space.low.astype(float) + env.action_space.high).ravel() / 2
        options["std"] = actor.policy.log_std.detach().double().exp().numpy()
    layers = [each for each in actor.policy.mlp_extractor.policy_net if isinstance(each, nn.Linear)]
    is_flat = type(actor.policy.pi_features_extractor) is FlattenExtractor and not is_image_space(space)
    if not (is_flat and type(policy) is ActorCriticPolicy and policy.activation_fn in (nn.Tanh, nn.ReLU)):
        return options | {
            "features": actor,
            "net_arch": [],
            "theta": np.column_stack([weights, intercept]),
        }, []
    # A plain network runs several times faster in NumPy.
    if actor.scaling:
        options["normalizer"] = tuple(actor.scaling[None])
    direct = np.zeros((len(weights), layers[0].in_features if layers else 0))
    options["theta"] = np.column_stack([direct, weights, intercept])
    options |= {"net_arch": [each.out_features for each in layers], "activation_fn": policy.activation_fn}
    return options, [part.detach() for each in layers for part in (each.weight, each.bias[:, None])]


def controller_options(controller: Any, env: VecEnv, std: Any) -> dict[str, Any]:
    """``policy_kwargs`` that centre the policy on a controller."""
    if std is None:
        raise ValueError(
            "from_controller needs std, the exploration noise. Give as much as the loop can bear."
        )
    source = getattr(controller, "__self__", controller)  # `model.predict` means the model
    if isinstance(source, BaseAlgorithm):
        if hasattr(source.policy, "lstm_actor"):
            raise ValueError(
                "A recurrent model has a memory, which a controller may not. Use a feed-forward one."
            )
        controller = _freeze(source, env)
    elif not (callable(controller) or hasattr(controller, "predict")):
        raise ValueError(
            f"The controller must be a function of one observation, or an SB3 model, got {controller!r}. "
            "For a gain K, pass lambda s: -K @ s."
        )
    return {"controller": controller, "std": std}


def require_memoryless(head: Head) -> None:
    observations = sample_observations(head.features.space, 3)
    with np.errstate(all="ignore"):
        first, second = head.offsets(observations, 3), head.offsets(observations, 3)
    if not np.array_equal(first, second, equal_nan=True):
        raise ValueError(
            "The controller gave two actions for one observation, so episodes would depend on each other. "
            "Move its memory (an integrator, say) into the observation, and leave the noise to std."
        )
