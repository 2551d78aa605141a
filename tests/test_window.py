"""The observed window: what it needs, what it saves, and its guards."""

import gymnasium as gym
import numpy as np
import pytest
from toy_envs import Bandit, Sabotaged, bandit, reloaded

from safepg_gym import SafeAdaptivePG
from safepg_gym.meta.betting import Betting


@pytest.fixture
def windows(monkeypatch):
    """Those of the tests that are opened."""
    found, opening = [], Betting._open
    monkeypatch.setattr(Betting, "_open", lambda meta, each: found.append(each.window) or opening(meta, each))
    return found


@pytest.mark.parametrize("keyword", ["reward_range", "return_range"])
def test_it_needs_no_range_and_proves_nothing(keyword):
    env = gym.wrappers.TransformReward(gym.make("LQG1D-v0"), lambda reward: 100 * reward + 7)
    model = reloaded(SafeAdaptivePG(env, seed=0, **{keyword: "observed"}).learn(total_episodes=600), env)
    returns = [env.unwrapped.true_return(each) for each in (0, *(record.theta for record in model.history))]
    assert len(returns) > 2
    assert np.diff(returns).min() > 0
    assert not model.guarantee.proved
    assert str(model.guarantee).startswith("Approximate")
    assert "an unseen disaster is not allowed for" in str(model.guarantee)


def test_it_is_far_cheaper_than_a_loose_range_and_a_given_range_is_still_checked():
    def first_update(**ranges):
        model = SafeAdaptivePG("LQG1D-v0", reward_range=(-40, 0), seed=0, **ranges).learn(
            total_episodes=20_000
        )
        return model.history[0].episodes

    assert first_update(return_range="observed") < first_update() / 3
    with pytest.raises(ValueError, match="outside reward_range"):
        SafeAdaptivePG("LQG1D-v0", reward_range=(-1, 0), return_range="observed").learn(1_000)


def test_the_worst_reward_of_the_run_is_never_forgotten(windows):
    def paying(observation, _, *rest):
        return observation, -3.0, *rest

    env = Sabotaged(bandit(safe=0.5), paying, at=5)
    model = SafeAdaptivePG(env, horizon=1, return_range="observed", assume_independent=True, seed=0)
    model = reloaded(model.learn(total_episodes=10), env, gamma=0.5)  # which empties the planner's pool
    assert model.learn(total_episodes=2_000).history
    assert min(below for below, _ in windows) > 3.5


def test_a_return_far_outside_abandons_the_test_and_the_clipped_share_is_reported():
    class Spiking(Bandit):
        spike = 0.0

        def step(self, action):
            observation, reward, *rest = super().step(action)
            reward, self.spike = reward + self.spike, 0.0
            return observation, reward, *rest

    env = bandit(safe=0.5, chance=0.3, kind=Spiking)
    model = SafeAdaptivePG(env, horizon=1, return_range="observed", assume_independent=True, seed=0)
    while not 0 < model.status.evidence < 0.5:
        assert model.learn(total_episodes=1, reset_num_timesteps=False).num_episodes < 1_000
    assert model.status.clipped == 0
    while not model.status.clipped:
        env.unwrapped.spike = 0.3
        model.learn(total_episodes=1)
    assert not model.abandoned
    env.unwrapped.spike = -9.0
    model.learn(total_episodes=1)
    assert [event.details for event in model.ledger.of("abandoned")] == [
        {"reason": "a return lay far outside the observed window"}
    ]
