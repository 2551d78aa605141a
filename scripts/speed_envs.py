"""Envs of any size for the speed benchmarks."""

import time

import gymnasium as gym
import numpy as np
from gymnasium import spaces

# Each action space, and the push that its actions give.
ACTIONS = {
    "Box": (lambda: spaces.Box(-1, 1, (1,)), None),
    "Discrete": (lambda: spaces.Discrete(3), lambda action: int(action) - 1),
    "MultiDiscrete": (lambda: spaces.MultiDiscrete([3, 5]), lambda action: sum(action.tolist()) / 3 - 1),
    "MultiBinary": (lambda: spaces.MultiBinary(4), lambda action: sum(action.tolist()) / 2 - 1),
    "integer Box": (lambda: spaces.Box(-4, 4, (1,), np.int64), lambda action: action.item() / 4),
}


class Cart(gym.Env):
    """A user's cheap env: push a cart to the origin. Further states only pad the observation."""

    reward_range = (-5.0, 0.0)

    def __init__(self, states: int = 2, step_seconds: float = 0.0, actions: str = "Box") -> None:
        self.observation_space = spaces.Box(-2, 2, (states,))
        self.action_space, self.push = ACTIONS[actions][0](), ACTIONS[actions][1]
        self.step_seconds = step_seconds

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.np_random.uniform(-2, 2, self.observation_space.shape).astype(np.float32)
        return self.state.copy(), {}

    def step(self, action):
        if self.step_seconds:
            done_at = time.thread_time() + self.step_seconds
            while time.thread_time() < done_at:  # work, since a sleep would need no core
                pass
        push = self.push(action) if self.push else float(action[0])
        self.state[0] = position = min(max(float(self.state[0]) + 0.3 * push, -2), 2)
        return self.state.copy(), -(position**2) - 0.1 * push**2, False, False, {}


def cart(horizon: int, **options) -> gym.Env:
    return gym.wrappers.TimeLimit(Cart(**options), horizon)


def lqg(states: int, horizon: int) -> gym.Env:
    """A stable, dense plant, with an action for every four states and no process noise."""
    rng, actions = np.random.default_rng(states), -(-states // 4)
    turn, _ = np.linalg.qr(rng.normal(size=(states, states)))
    return gym.make(
        "safepg_gym:LQG-v0",
        A=0.9 * turn,
        B=rng.normal(size=(states, actions)) / np.sqrt(states),
        Q=1 / states,
        R=0.1 / actions,
        state_bounds=2.0,
        action_bounds=2.0,
        noise_std=0.0,
        horizon=horizon,
        gamma=1 - 2 / horizon,
    )
