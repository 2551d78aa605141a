"""Running normalisers change the task while it is being measured, so they must be frozen."""

from typing import Any, TypeVar

import numpy as np
from stable_baselines3.common.vec_env import VecNormalize

from safepg_gym import checks
from safepg_gym.agents.env_view import EnvView, layers
from safepg_gym.agents.wrapping import as_vec_env
from safepg_gym.rollouts.features import Normalizer

Env = TypeVar("Env")


def observation_scaling(env: VecNormalize | None) -> dict[str | None, Normalizer]:
    """A copy of how ``env`` scales each part of a Dict observation, or under None the whole of a Box."""
    if env is None or not env.norm_obs:
        return {}
    parts: Any = env.obs_rms if isinstance(env.obs_rms, dict) else {None: env.obs_rms}
    return {
        key: Normalizer(each.mean.copy(), np.sqrt(each.var + env.epsilon), np.array(env.clip_obs))
        for key, each in parts.items()
    }


def _normalizers(view: EnvView) -> list[Any]:
    candidates = [*view.outer, *(layer for env in view.local for layer in layers(env))]
    return [
        each
        for each in candidates
        if isinstance(each, VecNormalize) or hasattr(type(each), "update_running_mean")
    ]


def require_frozen(view: EnvView) -> None:
    running = [
        type(each).__name__
        for each in _normalizers(view)
        if (
            each.training and (each.norm_obs or each.norm_reward)
            if isinstance(each, VecNormalize)
            else each.update_running_mean
        )
    ]
    if not view.local and (flags := view.values("update_running_mean")):
        in_workers = [name for name, kind in view.wrappers if hasattr(kind, "update_running_mean")]
        if len(set(in_workers)) > 1:
            raise ValueError(
                f"Cannot see whether both {' and '.join(in_workers)} are frozen inside the workers. "
                "Use VecNormalize around the workers instead, with freeze_normalizer."
            )
        if any(flags):
            running += in_workers or ["A normaliser"]
    if running:
        raise ValueError(
            f"{running[0]} is still updating its statistics, so episodes would not be i.i.d. "
            "Warm it up and freeze it first: env = safepg_gym.freeze_normalizer(env)."
        )


def freeze_normalizer(env: Env, steps: int = 10_000, model: Any = None, seed: int | None = None) -> Env:
    """Warm up every running normaliser in ``env`` for about ``steps`` steps, freeze it, and return ``env``.

    Actions come from ``model.predict`` if given. Otherwise they are random, which a real plant may not bear.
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
    for each in _normalizers(view):
        setattr(each, "training" if isinstance(each, VecNormalize) else "update_running_mean", False)
    if not view.local and view.values("update_running_mean"):
        view.vec_env.env_method("set_wrapper_attr", "update_running_mean", False)
    return env
