"""Join the settings, the policy's form and the env's facts into what a meta-optimizer is told."""

from safepg_gym.agents.policies import LinearPolicy
from safepg_gym.agents.settings import Settings
from safepg_gym.agents.task import Task
from safepg_gym.meta import registry
from safepg_gym.meta.betting import Betting
from safepg_gym.meta.protocol import Problem

# Features times horizon (one episode in memory), and weights times horizon (the paper's baselines).
MAX_EPISODE_NUMBERS = 2**27


def pose_problem(settings: Settings, policy: LinearPolicy, task: Task) -> Problem:
    head, kind = policy.head, registry.lookup(settings.meta_optimizer)
    is_betting = issubclass(kind, Betting)
    width = head.features.size + head.n_outputs if is_betting else head.features.size * head.n_outputs
    if (numbers := task.horizon * width) > MAX_EPISODE_NUMBERS:
        raise ValueError(
            f"An episode would take {numbers:,} numbers, and the limit is {MAX_EPISODE_NUMBERS:,}. "
            "Use a shorter horizon or fewer features."
        )
    if task.true_gradient and not head.is_linear:
        raise ValueError(
            'meta_optimizer="exact" needs a linear policy on the plain observation. '
            'Use "LinearPolicy" without features or a controller, or another meta_optimizer.'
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
        true_gradient=task.true_gradient,
    )
