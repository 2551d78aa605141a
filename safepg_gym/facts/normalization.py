"""How an env scales its observations. A running normaliser changes the task, so it must be frozen."""

import copy
from typing import Any, TypeVar

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import VecEnvWrapper, VecNormalize

from safepg_gym import checks
from safepg_gym.facts.spaces import observed_numbers
from safepg_gym.facts.view import EnvView
from safepg_gym.facts.wrappers import layers
from safepg_gym.facts.wrapping import as_vec_env
from safepg_gym.seeding import borrowed_globals, refers_to_env

Env = TypeVar("Env")
# For each wrapper that transforms observations, from the outside in: its "name" and, for a normaliser, the
# "mean", "std" and "clip" of each "key" of the observation; for a function, its "results" on a probe.
Scaling = list[dict[str, Any]]
WARM_UP_STEPS = 2_000
_TRANSFORMERS = (gym.ObservationWrapper, gym.vector.VectorObservationWrapper)


def read_scaling(view: EnvView) -> Scaling:
    return _scaling(view.outer) + view.each(_scaling_within)[0]


def outer_scaling(env: Any) -> Scaling:
    return _scaling([env]) + outer_scaling(env.venv) if isinstance(env, VecEnvWrapper) else []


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
            found.append({"name": name, "results": _results(each)})
    return found


def _results(wrapper: Any) -> list[float] | None:
    """What Gymnasium's function-based wrappers make of a fixed observation, if that is always the same."""
    function = vars(wrapper).get("func")
    if not (isinstance(wrapper, gym.ObservationWrapper) and function) or refers_to_env(function):
        return None
    space = copy.deepcopy(wrapper.env.observation_space)
    space.seed(0)
    given = space.sample()
    with borrowed_globals(), np.errstate(all="ignore"):
        first, second = (observed_numbers(function(copy.deepcopy(given))).tolist() for _ in range(2))
    return first if first == second else None


def _is_normalizer(wrapper: Any) -> bool:
    return isinstance(wrapper, VecNormalize) or hasattr(type(wrapper), "update_running_mean")


def _running(wrappers: list[Any]) -> list[tuple[str, float]]:
    """Each normaliser that is updating, and how many observations it has seen; infinite if it scales rewards.

    ``VecNormalize`` may go on scaling rewards, since the learner reads the env's own.
    """
    found = []
    for each in filter(_is_normalizer, wrappers):
        if each.training and each.norm_obs if isinstance(each, VecNormalize) else each.update_running_mean:
            statistics = vars(each).get("obs_rms")
            parts = statistics.values() if isinstance(statistics, dict) else [statistics]
            found.append((type(each).__name__, min(part.count if part else np.inf for part in parts)))
    return found


def _running_within(env: Any) -> list[tuple[str, float]]:
    return _running(layers(env))


def running(view: EnvView) -> list[tuple[str, float]]:
    return _running(view.outer) + [each for found in view.each(_running_within) for each in found]


def needs_warming(view: EnvView) -> bool:
    """Whether a normaliser has seen too few observations. One of rewards cannot wait: it must be frozen."""
    counts = [count for _, count in running(view)]
    return bool(counts) and min(counts) < WARM_UP_STEPS and max(counts) < np.inf


def require_frozen(view: EnvView) -> None:
    for name, _ in running(view):
        raise ValueError(
            f"{name} is still updating its statistics, so episodes would not be i.i.d. "
            "Leave it frozen while learn runs."
        )


def freeze(view: EnvView) -> None:
    """Copies with a normaliser each are all given the first one's statistics, so that they stay one task."""
    for each in filter(_is_normalizer, view.outer):
        setattr(each, "training" if isinstance(each, VecNormalize) else "update_running_mean", False)
    view.each(_freeze_within, view.each(_statistics_within)[0])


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
    freeze(EnvView(vec_env))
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
