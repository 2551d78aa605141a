"""The audit's true returns for the further distributions are what ``predict`` earns in their envs."""

import numpy as np
import pytest
from scipy import stats

from safepg_gym import SafeAdaptivePG
from safepg_gym.audit import actions, rivals

FALSE_ALARM = 1e-4


@pytest.mark.parametrize("task", [actions.PRODUCT, actions.ROUNDED, actions.RULE], ids=lambda task: task.name)
def test_true_returns_are_those_of_the_policy_in_the_env(task):
    model, env = SafeAdaptivePG(task.make_env(), seed=0, **task.keywords), task.make_env()
    model.policy.assign(rivals.stepped(model.policy.view(), np.array(task.bad_step)))
    observations, _ = env.reset(seed=0)
    drawn = np.concatenate([model.predict(observations)[0] for _ in range(500)])
    # The same actions meet fresh luck many times, and each round's mean is one independent sample.
    rounds = drawn.reshape(500, env.num_envs, *drawn.shape[1:])
    means = [np.mean([env.step(each)[1] for _ in range(20)]) for each in rounds]
    margin = stats.norm.isf(FALSE_ALARM / 2) * stats.sem(means)
    assert np.mean(means) == pytest.approx(task.true_return(model.theta, model.std), abs=margin)
