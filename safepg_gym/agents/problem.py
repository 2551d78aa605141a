"""Join the settings, the policy's form and the env's facts into what a meta-optimizer is told."""

from safepg_gym.agents.env_view import EnvView
from safepg_gym.agents.policies import LinearPolicy
from safepg_gym.agents.settings import Settings
from safepg_gym.agents.task import Task, read_task, true_gradient
from safepg_gym.meta import registry
from safepg_gym.meta.betting import Betting
from safepg_gym.meta.paper import Exact
from safepg_gym.meta.protocol import Problem

# Features times horizon (one episode in memory), and weights times horizon (the paper's baselines).
MAX_EPISODE_NUMBERS = 2**27


def pose_problem(
    settings: Settings, policy: LinearPolicy, view: EnvView | None, before: Problem | None
) -> Problem:
    """With no env, what is not set stays as it was ``before``."""
    head, kind = policy.head, registry.lookup(settings.meta_optimizer)
    if view:
        task = read_task(view, settings)
    else:
        assert before is not None
        gamma = before.gamma if settings.gamma is None else settings.gamma
        ranges = settings.ranges or (before.reward_range, before.return_range)
        task = Task(gamma, settings.horizon or before.horizon, *ranges)
    is_betting = issubclass(kind, Betting)
    width = head.features.size + head.n_outputs if is_betting else head.features.size * head.n_outputs
    if task.horizon * width > MAX_EPISODE_NUMBERS:
        raise ValueError(
            f"An episode would take {task.horizon * width:,} numbers, and the limit is {MAX_EPISODE_NUMBERS:,}. "
            "Use a shorter horizon or fewer features."
        )
    gradient = None
    if view and issubclass(kind, Exact):
        gradient = true_gradient(view, task) if head.features.is_linear and head.controller is None else None
        if gradient is None:
            raise ValueError(
                'meta_optimizer="exact" needs a linear policy, and an env that has a true_gradient method and no '
                "wrapper that alters it. Choose another meta_optimizer."
            )
    rewards = task.reward_range
    return Problem(
        gamma=task.gamma,
        horizon=task.horizon,
        delta=settings.delta,
        reward_range=rewards and (min(rewards[0], 0.0), max(rewards[1], 0.0)),
        return_range=task.return_range,
        range_is_observed=settings.observes_range,
        update=settings.update or ("natural" if head.features.layers and is_betting else "coordinate"),
        learn_std=policy.learn_std,
        n_inputs=head.features.n_inputs,
        feature_bound=head.features.bound,
        action_widths=None if head.is_discrete else tuple((head.high - head.low).tolist()),
        true_gradient=gradient,
    )
