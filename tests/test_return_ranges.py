"""The ranges of stock envs' undiscounted returns."""

from itertools import islice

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


def worst_pendulum_costs(angles=128, speeds=160):
    """Bounds over all torques, by dynamic programming on cells that cover every successor.

    For 1, 2, ... steps, it yields each cell's bound, and the bound over the starts.
    """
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
    while True:
        cells = (turned[0], (turned[0] + turned[1]) // 2, turned[1])
        after = np.max([np.take_along_axis(to_come, cell % angles, 0) for cell in cells], axis=0)
        to_come = cost + np.take_along_axis(maximum_filter(after, (1, reach), mode="nearest"), middle, 1)
        yield to_come, to_come[:, np.abs(speed) < 1 + d_speed].max()


def test_no_pendulum_episode_can_leave_its_range():
    found = task(gym.make("Pendulum-v1"))
    *_, (_, worst) = islice(worst_pendulum_costs(), 200)
    assert 200 * np.pi**2 < worst <= -found.return_range[0]
    assert not found.assumptions


def test_no_pendulum_can_keep_up_its_worst_reward():
    """Once some n steps cost no more than the ongoing rate from every state, so does each multiple of n."""
    rewards = describe(gym.make("Pendulum-v1")).once
    for steps, (costs, _) in enumerate(worst_pendulum_costs(512, 320), 1):
        excess = costs.max() + steps * rewards.ongoing[0]
        assert excess <= -rewards.once[0]
        assert steps < 1_000
        if excess <= 0:
            break
    low, high = task(gym.make("Pendulum-v1"), gamma=0.99).return_range
    hanging = np.pi**2 * np.sum(0.99 ** np.arange(200))
    assert -1.04 * hanging < low < -hanging < high == 0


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
        task(gym.make("Hopper-v5"), gamma=0.99),
        task(gym.make("Hopper-v5"), horizon=100),
        task(gym.make("Hopper-v5", max_episode_steps=400)),
        task(gym.make("Pendulum-v1", g=3.0)),
        task(gym.make("Hopper-v5", healthy_reward=9.0)),
        task(gym.make("Pendulum-v1"), ranges=((-20, 0), None)),
        task(edited),
    ]
    assert [each.return_range for each in others] == [None] * len(others)
