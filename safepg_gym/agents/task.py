"""Find an env's discount, horizon and reward range, where the user did not give them."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from stable_baselines3.common.vec_env import VecNormalize

from safepg_gym import checks
from safepg_gym.agents.env_view import EnvView, keeps_rewards, layers
from safepg_gym.agents.fingerprint import digest, made_with
from safepg_gym.agents.normalization import require_frozen
from safepg_gym.agents.settings import MAX_HORIZON, Settings
from safepg_gym.envs.reward_ranges import stock_reward_range
from safepg_gym.meta import registry
from safepg_gym.meta.paper import Exact
from safepg_gym.meta.protocol import Problem

Range = tuple[float, float]


class Task(NamedTuple):
    gamma: float
    horizon: int
    reward_range: Range | None
    return_range: Range | None
    true_gradient: Callable[..., np.ndarray] | None = None  # of theta and std; only for the exact setting


def read_task(view: EnvView, settings: Settings) -> Task:
    require_frozen(view)
    _require_copies(view)
    gamma = settings.gamma
    if gamma is None:
        gamma = checks.discount("The env's gamma", (view.values("gamma") or [0.99])[0])
    ranges = settings.ranges or _declared_ranges(view)
    task = Task(gamma, _horizon(view, settings.horizon), *ranges)
    if issubclass(registry.lookup(settings.meta_optimizer), Exact):
        return task._replace(true_gradient=_true_gradient(view, task))
    return task


def task_without_env(before: Problem, settings: Settings) -> Task:
    """What is not set stays as it was. Only an env can tell whether a longer horizon is within its limit."""
    gamma = before.gamma if settings.gamma is None else settings.gamma
    ranges = settings.ranges or (before.reward_range, before.return_range)
    return Task(gamma, min(settings.horizon or before.horizon, before.horizon), *ranges)


def _require_copies(view: EnvView) -> None:
    specs = [spec for spec in view.specs if spec]
    if len(ids := {spec.id for spec in specs}) > 1:
        raise ValueError(
            f"The envs are of different tasks ({', '.join(sorted(ids))}). Use copies of one env."
        )
    # Only a warning: an argument may be a port or a rank, which changes nothing.
    if len({(digest(made_with(spec)), spec.max_episode_steps) for spec in specs}) > 1:
        warnings.warn(
            "The envs were made with different arguments, and the guarantee holds only for copies of one "
            "task. To vary the task, draw its parameters in reset.",
            stacklevel=2,
        )


def _horizon(view: EnvView, given: int | None) -> int:
    names = ["_max_episode_steps"]  # TimeLimit
    if not view.local:
        names.append("max_episode_steps")  # a native vector env
    if view.plant is not None:
        names.append("horizon")  # LQG truncates by itself
    limits = [max(values) for name in names if (values := view.values(name)) and all(values)]
    if not limits and all(spec and spec.max_episode_steps for spec in view.specs) and given is None:
        limits = [max(spec.max_episode_steps for spec in view.specs)]
    limits = [limit for limit in [*limits, given] if limit and limit > 0]
    if not limits:
        raise ValueError(
            "The env has no time limit, so an episode might never end. "
            "Pass horizon=..., or make the env with max_episode_steps=...."
        )
    return checks.count("The env's time limit (horizon=... shortens it)", min(limits), most=MAX_HORIZON)


def _declared_ranges(view: EnvView) -> tuple[Range | None, Range | None]:
    rewards, returns = _declared(view, "reward_range"), _declared(view, "return_range")
    culprits = [name for name, kind in view.wrappers if not keeps_rewards(kind)]
    if rewards is None and not culprits and all(view.specs):
        rewards = _union(
            [stock_reward_range(spec, partial(view.attribute, i)) for i, spec in enumerate(view.specs)]
        )
    for wrapper in reversed(view.outer):
        if isinstance(wrapper, VecNormalize):
            if wrapper.norm_reward:
                rewards, returns = rewards and _union([wrapper.normalize_reward(np.array(rewards))]), None
        elif not keeps_rewards(type(wrapper)):
            rewards = returns = None
            culprits.append(type(wrapper).__name__)
    if rewards is None and returns is None:
        cause = f", since the wrapper {culprits[0]} may change them" if culprits else ""
        raise ValueError(
            f"No finite range is known for this env's rewards{cause}, and the guarantee needs one. Pass "
            'reward_range=(low, high) or return_range=(low, high); or reward_range="observed" for an '
            "approximate guarantee."
        )
    return rewards, returns


def _declared(view: EnvView, name: str) -> Range | None:
    """An attribute's range, unless a wrapper outside its owner may change rewards."""
    if not view.local:
        return (
            _union(view.values(name) or [None])
            if all(keeps_rewards(kind) for _, kind in view.wrappers)
            else None
        )
    found = []
    for env in view.local:
        owner = next(each for each in layers(env) if hasattr(each, name) or not keeps_rewards(type(each)))
        found.append(getattr(owner, name, None))
    return _union(found)


def _union(ranges: list) -> Range | None:
    if any(each is None or np.isinf(np.asarray(each, dtype=float)).any() for each in ranges):
        return None
    lows, highs = zip(*(checks.interval("the env's range", each) for each in ranges), strict=True)
    return min(lows), max(highs)


def _true_gradient(view: EnvView, task: Task) -> Callable[..., np.ndarray]:
    if not (view.is_unaltered and (methods := view.values("true_gradient"))):
        raise ValueError(
            'meta_optimizer="exact" needs an env that has a true_gradient method, and no wrapper that '
            "alters it. Choose another meta_optimizer."
        )
    return partial(methods[0], gamma=task.gamma, horizon=task.horizon)
