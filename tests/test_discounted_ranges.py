"""The ranges of the discounted return that stock envs get with no keyword."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.box2d.lunar_lander import heuristic

from safepg_gym import SafeAdaptivePG

ENVS = ["FrozenLake-v1", "Taxi", "MountainCarContinuous-v0", "LunarLander-v3", "BipedalWalker-v3"]


def discounted_return(env, act, seed, gamma):
    (observation, _), rewards, is_over = env.reset(seed=seed), [], False
    while not is_over:
        observation, reward, *ends, _ = env.step(act(observation))
        rewards.append(reward)
        is_over = any(ends)
    return gamma ** np.arange(len(rewards)) @ rewards


def policies(env):
    space = env.action_space
    extremes = [space.low, space.high] if isinstance(space, gym.spaces.Box) else range(space.n)
    yield from (lambda _, action=action: action for action in extremes)
    yield lambda _: space.sample()
    if "Lunar" in env.spec.id:
        yield lambda observation: heuristic(env, observation)
        yield lambda _: max(space.sample(), 2)  # spins as it climbs


@pytest.mark.filterwarnings("ignore:.*latest versioned")
@pytest.mark.parametrize("gamma", [0.99, 1])
@pytest.mark.parametrize("env_id", ENVS)
def test_they_are_tighter_than_the_reward_range_and_hold_under_extreme_actions(env_id, gamma):
    env = gym.make(env_id)
    model = SafeAdaptivePG(env, gamma=gamma)
    low, high = model.return_range
    assert high - low < np.ptp([0, *model.reward_range]) * np.sum(gamma ** np.arange(model.horizon))
    env.action_space.seed(0)
    returns = [discounted_return(env, act, seed, gamma) for act in policies(env) for seed in range(3)]
    assert low <= min(returns) <= max(returns) <= high


@pytest.mark.parametrize(
    ("env_id", "keywords", "expected"),
    [
        ("FrozenLake-v1", {}, (0, 1)),
        ("Blackjack-v1", {"horizon": 20}, (-1, 1)),
        ("MountainCarContinuous-v0", {"gamma": 1}, (-99.9, 100)),
        ("LunarLander-v3", {}, (-2_000, 400)),
        ("FrozenLake-v1", {"reward_range": (0, 1)}, None),
    ],
)
def test_stock_envs_have_a_range_of_returns_where_a_large_reward_comes_once(env_id, keywords, expected):
    assert SafeAdaptivePG(env_id, **keywords).return_range == pytest.approx(expected)


def test_they_follow_an_edit():
    env = gym.make("FrozenLake-v1")
    env.unwrapped.P[0][0] = [(1.0, 0, 1.0, False)]  # a prize that can be had again and again
    assert SafeAdaptivePG(env).return_range[1] > 60
