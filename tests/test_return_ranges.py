"""The ranges of stock envs' undiscounted returns."""

import gymnasium as gym
import numpy as np
import pytest
from scipy.ndimage import maximum_filter

from safepg_gym.facts.describe import describe
from safepg_gym.facts.task import read_task

ASSUMED = [
    *("LunarLander-v3", "LunarLanderContinuous-v3", "BipedalWalker-v3", "BipedalWalkerHardcore-v3"),
    *("Ant-v5", "HalfCheetah-v5", "Hopper-v5", "Walker2d-v5", "Humanoid-v5", "Swimmer-v5"),
    *("HumanoidStandup-v5", "InvertedDoublePendulum-v5"),
]


def task(env, **keywords):
    return read_task([describe(env)], usual_gamma=1, **keywords)


def worst_pendulum_cost(angles=128, speeds=160):
    """A bound over all torques and starts, by dynamic programming on cells that cover every successor."""
    d_angle, d_speed, dt = 2 * np.pi / angles, 16 / speeds, 0.05
    angle = (-np.pi + d_angle * (np.arange(angles) + 0.5))[:, None]
    speed = -8 + d_speed * (np.arange(speeds) + 0.5)
    cost = (np.abs(angle) + d_angle / 2) ** 2 + 0.1 * (np.abs(speed) + d_speed / 2) ** 2 + 0.001 * 2**2

    # The speed changes first, and the angle then moves at the new speed.
    turn = (d_angle + dt * d_speed) / 2
    turned = [np.floor((angle + dt * speed + side * turn + np.pi) / d_angle).astype(int) for side in (-1, 1)]
    push = d_speed / 2 + dt * (15 * d_angle / 2 + 3 * 2)
    slowest = np.floor((speed + dt * 15 * np.sin(angle) - push + 8) / d_speed).astype(int)
    reach = int(np.ceil(2 * push / d_speed)) + 1
    middle, to_come = np.clip(slowest + reach // 2, 0, speeds - 1), np.zeros((angles, speeds))
    for _ in range(200):
        cells = (turned[0], (turned[0] + turned[1]) // 2, turned[1])
        after = np.max([np.take_along_axis(to_come, cell % angles, 0) for cell in cells], axis=0)
        to_come = cost + np.take_along_axis(maximum_filter(after, (1, reach), mode="nearest"), middle, 1)
    return to_come[:, np.abs(speed) < 1 + d_speed].max()


def test_no_pendulum_episode_can_leave_its_range():
    found = task(gym.make("Pendulum-v1"))
    assert 200 * np.pi**2 < worst_pendulum_cost() <= -found.return_range[0]
    assert not found.assumptions


@pytest.mark.parametrize("env_id", ASSUMED)
def test_an_assumed_range_is_named_and_holds_under_extreme_actions(env_id):
    env = gym.make(env_id)
    found, space = task(env), env.action_space
    assert "return" in found.assumptions[-1]
    space.seed(0)
    is_box = isinstance(space, gym.spaces.Box)
    for action in [None, *((space.low, space.high) if is_box else range(space.n))]:
        env.reset(seed=0)
        total, is_over = 0.0, False
        while not is_over:
            _, reward, terminated, truncated, _ = env.step(space.sample() if action is None else action)
            total, is_over = total + reward, terminated or truncated
        assert found.return_range[0] <= total <= found.return_range[1]
    assert task(env).return_range == found.return_range


def test_a_range_is_not_applied_to_another_task():
    edited = gym.make("Pendulum-v1")
    edited.unwrapped.max_torque = 5.0
    others = [
        task(gym.make("Pendulum-v1"), gamma=0.99),
        task(gym.make("Pendulum-v1"), horizon=100),
        task(gym.make("Pendulum-v1", max_episode_steps=400)),
        task(gym.make("Pendulum-v1", g=3.0)),
        task(gym.make("Hopper-v5", healthy_reward=9.0)),
        task(gym.make("Pendulum-v1"), ranges=((-20, 0), None)),
        task(edited),
    ]
    assert [each.return_range for each in others] == [None] * len(others)
