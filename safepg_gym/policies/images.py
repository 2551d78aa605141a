"""SB3 turns images channel-first by itself, so scripts mix the two layouts. Ours keeps the training env's."""

from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space, is_image_space_channels_first
from stable_baselines3.common.vec_env import VecEnv, VecTransposeImage


def channels_first(space: Any) -> spaces.Space:
    if isinstance(space, spaces.Dict):
        return spaces.Dict({key: channels_first(part) for key, part in space.items()})
    is_last = is_image_space(space) and not is_image_space_channels_first(space)
    return VecTransposeImage.transpose_space(space) if is_last else space


def in_layout(space: Any, observations: Any) -> Any:
    """Arrays or tensors, one or a batch, with the channels of each image where ``space`` has them."""
    if isinstance(space, spaces.Dict):
        return {key: in_layout(part, observations[key]) for key, part in space.items()}
    if len(space.shape or ()) != 3 or not is_image_space(space):
        return observations
    shape = tuple(np.shape(observations)[-3:])
    if shape == space.shape:
        return observations
    if is_image_space_channels_first(space):
        is_other = shape[-1:] + shape[:-1] == space.shape
        return observations.swapaxes(-1, -2).swapaxes(-2, -3) if is_other else observations
    is_other = shape[1:] + shape[:1] == space.shape
    return observations.swapaxes(-3, -2).swapaxes(-2, -1) if is_other else observations


def env_in_layout(space: spaces.Space, env: VecEnv) -> VecEnv:
    """With ``VecTransposeImage`` added or taken off, if that makes it observe ``space``."""
    if env.observation_space == space:
        return env
    if isinstance(env, VecTransposeImage) and env.venv.observation_space == space:
        return env.venv
    return VecTransposeImage(env) if channels_first(env.observation_space) == space else env
