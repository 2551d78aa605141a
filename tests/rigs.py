"""Small plants and controllers for the tests of trials."""

import gymnasium as gym
import numpy as np


class Dial(gym.Env):
    """Three steps that each pay more, the nearer the action is to 0.8. Past 0.6 it runs hot."""

    reward_range = (0.0, 1.0)

    def __init__(self):
        self.observation_space, self.action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Box(-1, 1, (1,))
        self.seeds, self.best = [], 0.8

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seeds.append(seed)
        return self.np_random.random(1, np.float32), {}

    def step(self, action):
        reward = max(0.0, 1 - abs(action[0] - self.best) - 0.1 * self.np_random.random())
        return self.np_random.random(1, np.float32), reward, False, False, {"hot": action[0] > 0.6}


def dial(kind=Dial):
    return gym.wrappers.TimeLimit(kind(), 3)


def setting(x):
    return lambda observation: [x]


def lean(observation):
    """Balances CartPole."""
    return int(observation[2] + 0.5 * observation[3] > 0)


def left(observation):
    return 0
