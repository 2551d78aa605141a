"""Join the settings, the policy's form and the env's facts into what a meta-optimizer is told."""

from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from safepg_gym import checks
from safepg_gym.core.problem import Problem
from safepg_gym.facts import batch
from safepg_gym.facts.describe import Facts, describe
from safepg_gym.facts.task import Task, range_assumptions, read_task
from safepg_gym.facts.view import EnvView
from safepg_gym.facts.wrapping import as_vec_env
from safepg_gym.loop.settings import Settings
from safepg_gym.meta import registry
from safepg_gym.meta.paper import Exact
from safepg_gym.policies.keywords import count_outputs
from safepg_gym.policies.modules import LinearPolicy

# Features times horizon (one episode in memory), and weights times horizon (the paper's baselines).
MAX_EPISODE_NUMBERS = 2**27
# Up to this many weights, steps move one at a time, as in the paper.
_MOST_COORDINATES = 4
_INDEPENDENT = "episodes are independent and of one task, as assume_independent=True says"
_RESTARTED = "the env changes by no slow count of its episodes, which the copies for n_jobs would restart"


def usable_env(env: Any, settings: Settings) -> VecEnv:
    """``as_vec_env``. If SB3 cannot hold the env's observations, the error lists what else is missing."""
    try:
        return as_vec_env(env)
    except ValueError:
        if isinstance(env, gym.Env):
            task = partial(_read, [describe(env)], settings)
            checks.together(partial(as_vec_env, env), partial(count_outputs, env.action_space), task)
        raise


def task_of(view: EnvView, settings: Settings) -> Task:
    task = _read(batch.checked_facts(view), settings)
    restarts = (_RESTARTED,) * (settings.n_jobs is not None and not view.is_stock)
    return task._replace(
        assumptions=(*task.assumptions, *batch.unchecked(view), *restarts, *_independence(settings))
    )


def _read(facts: list[Facts], settings: Settings) -> Task:
    return read_task(
        facts, settings.gamma, settings.horizon, settings.ranges, has_window=settings.observes_range
    )


def task_without_env(before: Task, settings: Settings) -> Task:
    """What is not set stays as it was. Only an env can tell whether a longer horizon is within its limit."""
    gamma = before.gamma if settings.gamma is None else settings.gamma
    rewards, returns = settings.ranges or (before.reward_range, before.return_range)
    if not (rewards or returns or settings.observes_range):
        raise ValueError(
            "No range is known without the env. Pass env=..., or a reward_range or return_range."
        )
    is_same = (rewards, returns) == before[2:4]
    added = (
        *(() if is_same else range_assumptions(rewards, returns, "as you stated")),
        *_independence(settings),
    )
    horizon = min(settings.horizon or before.horizon, before.horizon)
    return Task(gamma, horizon, rewards, returns, tuple(dict.fromkeys(before.assumptions + added)))


def pose_problem(settings: Settings, policy: LinearPolicy, task: Task, view: EnvView | None) -> Problem:
    head, kind = policy.head, registry.lookup(settings.meta_optimizer)
    is_betting, weights = settings.is_betting, head.features.size * head.n_outputs
    is_natural = is_betting and (head.features.layers or weights > _MOST_COORDINATES)
    is_capped = policy.learn_std and head.controller is not None
    width = head.features.size + head.n_outputs if is_betting else weights
    if (numbers := task.horizon * width) > MAX_EPISODE_NUMBERS:
        raise ValueError(
            f"An episode would take {numbers:,} numbers, and the limit is {MAX_EPISODE_NUMBERS:,}. "
            "Use a shorter horizon or fewer features."
        )
    return Problem(
        gamma=task.gamma,
        horizon=task.horizon,
        delta=settings.delta,
        reward_range=_with_zero(task.reward_range),
        return_range=task.return_range or _of_one_step(task),
        range_is_observed=settings.observes_range,
        update=settings.update or ("natural" if is_natural else "coordinate"),
        learn_std=policy.learn_std,
        n_inputs=head.features.n_inputs,
        feature_bound=head.features.bound,
        action_widths=head.action_widths,
        true_gradient=_true_gradient(view, policy, task) if view and issubclass(kind, Exact) else None,
        max_std=policy.first_std if is_capped else None,
        network=policy.network(),
        distribution=head.distribution,
    )


def _with_zero(rewards: tuple[float, float] | None) -> tuple[float, float] | None:
    """An episode that has ended earns 0."""
    return rewards and (min(rewards[0], 0.0), max(rewards[1], 0.0))


def _of_one_step(task: Task) -> tuple[float, float] | None:
    """A single reward is the return, so its range need not be widened to hold 0."""
    rewards = task.reward_range
    if task.horizon != 1 or not rewards:
        return None
    return rewards if rewards[0] < rewards[1] and rewards != _with_zero(rewards) else None


def _independence(settings: Settings) -> tuple[str, ...]:
    return (_INDEPENDENT,) * settings.assume_independent


def _true_gradient(view: EnvView, policy: LinearPolicy, task: Task) -> Callable[..., np.ndarray]:
    if not (view.is_unaltered and view.vec_env.has_attr("true_gradient")):
        raise ValueError(
            'meta_optimizer="exact" needs an env that has a true_gradient method, and no wrapper that '
            "alters it. Choose another meta_optimizer."
        )
    if not policy.head.is_linear:
        raise ValueError(
            'meta_optimizer="exact" needs a linear policy on the plain observation. '
            'Use "LinearPolicy" without features or a controller, or another meta_optimizer.'
        )
    return partial(view.vec_env.get_attr("true_gradient")[0], gamma=task.gamma, horizon=task.horizon)
