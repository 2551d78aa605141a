"""How an env scales its observations. A running normaliser changes the task, so it must be frozen."""

from typing import Any, TypeVar

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import VecNormalize

from safepg_gym import checks
from safepg_gym.facts.view import EnvView
from safepg_gym.facts.wrappers import layers
from safepg_gym.facts.wrapping import as_vec_env

Env = TypeVar("Env")
# For each wrapper that transforms observations, from the outside in: its "name" and, for a normaliser, the
# "mean", "std" and "clip" of each "key" of the observation. Plain values, since model files hold them.
Scaling = list[dict[str, Any]]
_TRANSFORMERS = (gym.ObservationWrapper, gym.vector.VectorObservationWrapper)


def read_scaling(view: EnvView) -> Scaling:
    return _scaling(view.outer) + view.each(_scaling_within)[0]


def normalizers(scaling: Scaling) -> Scaling:
    return [each for each in scaling if "mean" in each]


def _scaling_within(env: Any) -> Scaling:
    return _scaling(layers(env)[:-1])


def _scaling(wrappers: list[Any]) -> Scaling:
    found: Scaling = []
    for each in wrappers:
        name = type(each).__name__
        if hasattr(each, "obs_rms") and getattr(each, "norm_obs", True) and _is_normalizer(each):
            parts = each.obs_rms if isinstance(each.obs_rms, dict) else {None: each.obs_rms}
            for key, part in parts.items():
                mean, std = part.mean.tolist(), np.sqrt(part.var + each.epsilon).tolist()
                clip = float(vars(each).get("clip_obs", np.inf))
                found.append({"name": name, "key": key, "mean": mean, "std": std, "clip": clip})
        elif isinstance(each, _TRANSFORMERS):
            found.append({"name": name})
    return found


def _is_normalizer(wrapper: Any) -> bool:
    return isinstance(wrapper, VecNormalize) or hasattr(type(wrapper), "update_running_mean")


def _running(wrappers: list[Any]) -> list[str]:
    """``VecNormalize`` may go on scaling rewards, since the learner reads the env's own."""
    return [
        type(each).__name__
        for each in filter(_is_normalizer, wrappers)
        if (each.training and each.norm_obs if isinstance(each, VecNormalize) else each.update_running_mean)
    ]


def _running_within(env: Any) -> list[str]:
    return _running(layers(env))


def require_frozen(view: EnvView) -> None:
    for running in (_running(view.outer), *view.each(_running_within)):
        if running:
            raise ValueError(
                f"{running[0]} is still updating its statistics, so episodes would not be i.i.d. "
                "Warm it up and freeze it first: env = safepg_gym.freeze_normalizer(env)."
            )


def freeze_normalizer(env: Env, steps: int = 10_000, model: Any = None, seed: int | None = None) -> Env:
    """Warm up every running normaliser in ``env`` for about ``steps`` steps, freeze it, and return ``env``.

    Actions come from ``model.predict`` if given. Otherwise they are random, which a real plant may not bear.
    Copies with a normaliser each are all given the first one's statistics, so that they stay one task.
    """
    vec_env = as_vec_env(env)
    if steps := checks.count("steps", steps, least=0):
        vec_env.seed(seed)
        vec_env.action_space.seed(seed)
        observations = vec_env.reset()
        for _ in range(0, steps, vec_env.num_envs):
            if model is None:
                actions = np.array([vec_env.action_space.sample() for _ in range(vec_env.num_envs)])
            else:
                actions = model.predict(observations)[0]
            observations = vec_env.step(actions)[0]
    view = EnvView(vec_env)
    for each in filter(_is_normalizer, view.outer):
        setattr(each, "training" if isinstance(each, VecNormalize) else "update_running_mean", False)
    view.each(_freeze_within, view.each(_statistics_within)[0])
    return env


def _statistics_within(env: Any) -> list[dict[str, Any]]:
    names = ("obs_rms", "return_rms")
    return [
        {name: value for name, value in vars(each).items() if name in names}
        for each in filter(_is_normalizer, layers(env))
    ]


def _freeze_within(env: Any, statistics: list[dict[str, Any]]) -> None:
    for each, shared in zip(filter(_is_normalizer, layers(env)), statistics, strict=False):
        vars(each).update(shared)
        each.update_running_mean = False
