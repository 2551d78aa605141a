"""Envs for worker processes. This module spares them the import of PyTorch."""

import os
import time

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Drawing(gym.Env):
    """Shows one random number, and pays for actions close to it."""

    observation_space = spaces.Box(0, 2**32, (1,), np.float64)
    action_space = spaces.Box(-1, 1, (1,))
    reward_range = (-4, 0)

    def draw(self):
        return self.np_random.random()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.shown = np.array([self.draw()], float)
        return self.shown.copy(), {}

    def step(self, action):
        return self.shown.copy(), -((action[0] - self.shown[0] % 1) ** 2), False, False, {}


class ProcessReporting(Drawing):
    def draw(self):
        return os.getpid()


class OwnGenerator(Drawing):
    def __init__(self):
        self.generator = np.random.default_rng(0)

    def draw(self):
        return self.generator.random()


class Failing(Drawing):
    """Raises, or pays too much, while the file ``switch`` exists."""

    def __init__(self, switch, fault):
        self.switch, self.fault = switch, fault

    def step(self, action):
        observation, reward, *rest = super().step(action)
        is_broken = self.switch.exists()
        if is_broken and self.fault == "raise":
            raise ZeroDivisionError("the pump has stalled")
        return observation, reward + 10 * is_broken, *rest


class Hanging(Drawing):
    """The first copy to find the file ``trap`` moves it to a name with its process id, and hangs."""

    def __init__(self, trap):
        self.trap = trap

    def draw(self):
        try:
            self.trap.rename(self.trap.with_suffix(f".{os.getpid()}"))
        except FileNotFoundError:
            return super().draw()
        time.sleep(600)
        raise TimeoutError("Nobody ended this worker.")
