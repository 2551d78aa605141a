"""Check a policy's spaces and ``policy_kwargs``, and turn them into sizes and arrays."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces

from safepg_gym import checks
from safepg_gym.facts.spaces import discrete_parts, leaves, sample_observations
from safepg_gym.policies.features import custom_features

MAX_OUTPUTS = 1_024
USUAL_EPSILON = 0.1


def count_outputs(space: spaces.Space) -> int:
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        size = int(discrete_parts(space)[0].sum())
    elif isinstance(space, spaces.Box) and space.is_bounded():
        size = space.low.size
    else:
        raise ValueError(
            f"The action space {space} is not supported. Wrap the env (env_wrapper, in YAML) so that it "
            "takes a Discrete, MultiDiscrete or MultiBinary action, or a Box with finite bounds."
        )
    return checks.count("The number of actions or action dimensions", size, most=MAX_OUTPUTS)


def count_inputs(space: spaces.Space, features: Callable[[Any], Any] | None) -> int:
    if features is None:
        return sum(spaces.flatdim(leaf) for leaf, _ in leaves(space))
    if not callable(features):
        raise ValueError(f"features must be a function of a batch of observations, got {features!r}.")
    with np.errstate(all="ignore"):
        return custom_features(features, sample_observations(space, 7), 7).shape[1]


def _finite_array(name: str, value: Any) -> np.ndarray:
    try:
        array = np.array(value, dtype=float)
    except (TypeError, ValueError):
        array = np.array(np.nan)
    if not np.isfinite(array).all():
        raise ValueError(f"{name} must hold finite numbers, got {value!r}.")
    return array


def checked_theta(theta: Any, n_outputs: int, n_features: int) -> np.ndarray:
    if theta is None:
        return np.zeros((n_outputs, n_features))
    weights = np.atleast_2d(_finite_array("theta", theta))
    if weights.shape != (n_outputs, n_features):
        raise ValueError(
            f"theta must have shape ({n_outputs}, {n_features}), got {np.shape(theta)}. It has a row for "
            "each output and a column for each feature, the intercept last unless bias=False."
        )
    return weights


def checked_std(space: spaces.Box, std: Any, log_std: float | None) -> np.ndarray:
    if log_std is not None:
        if std is not None:
            raise ValueError("std and log_std_init set the same thing. Give one of them.")
        std = np.exp(_finite_array("log_std_init", log_std))
    values = (space.high.astype(float) - space.low) / 4 if std is None else _finite_array("std", std)
    if values.size not in (1, space.low.size) or (values <= 0).any():
        raise ValueError(
            f"std (sigma) must be one positive number, or one for each of the {space.low.size} action "
            f"dimensions, got {values.tolist()}. Learning needs some exploration noise."
        )
    return np.resize(values, space.low.size)


def checked_epsilon(epsilon: Any, needs_one: bool) -> float:
    if epsilon is not None and not needs_one:
        raise ValueError("epsilon is for a controller with discrete actions. Leave it out.")
    chance = USUAL_EPSILON if epsilon is None else checks.number("epsilon", epsilon)
    if not 0 < chance < 1:
        raise ValueError(
            f"epsilon is the chance of a random action: give one strictly between 0 and 1, not {epsilon!r}."
        )
    return chance
