"""Tasks with a known gradient, for the tests of the paper's methods."""

import gymnasium as gym
import numpy as np
from scipy import special
from stable_baselines3.common.env_util import make_vec_env

import safepg_gym  # noqa: F401

_DYNAMICS = {"A": [[0.9, 0.2], [-0.1, 0.7]], "B": [[1.0, 0.3], [0.0, 0.8]], "Q": 1.0, "R": 0.1, "horizon": 3}
# Never clipped, so its true return is known.
WIDE_PLANT = _DYNAMICS | {"state_bounds": 200, "action_bounds": 100, "start_bounds": 2, "gamma": 0.8}
# Small enough for the a-priori bounds to allow a step.
TIGHT_PLANT = _DYNAMICS | {"state_bounds": 2, "action_bounds": ([-1, -2], [1, 2]), "gamma": 0.5}


class Untouched(gym.Wrapper):
    """Changes nothing, but keeps the env off the compiled path."""

    @property
    def reward_range(self):
        return self.unwrapped.reward_range


# From a plant to an env and n_jobs that select each collector.
COLLECTORS = {
    "compiled": lambda plant: (gym.make("LQG-v0", **plant), None),
    "one env": lambda plant: (Untouched(gym.make("LQG-v0", **plant)), None),
    "VecEnv": lambda plant: (make_vec_env("LQG-v0", 4, env_kwargs=plant), None),
    "VectorEnv": lambda plant: (gym.make_vec("LQG-v0", 8, **plant), None),
    "workers": lambda plant: (Untouched(gym.make("LQG-v0", **plant)), 2),
}


class Stopping(gym.Env):
    """Each step pays 1, until a positive action ends the episode and pays nothing."""

    gamma, reward_range, steps = 0.9, (0.0, 1.0), 5
    observation_space = gym.spaces.Box(0.0, 1.0, (1,), np.float64)

    def __init__(self, discrete):
        self.discrete = discrete
        self.action_space = gym.spaces.Discrete(2) if discrete else gym.spaces.Box(-2.0, 2.0)  # std is 1
        self.spec = gym.envs.registration.EnvSpec("Stopping-v0", max_episode_steps=self.steps)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.zeros(1), {}

    def step(self, action):
        self.time += 1
        stops = bool(np.sum(action) > 0)
        return np.array([self.time / self.steps]), float(not stops), stops, self.time == self.steps, {}

    def exact_return(self, theta):
        times = np.arange(self.steps)
        outputs = theta @ [times / self.steps, np.ones(self.steps)]
        goes_on = special.softmax(outputs, axis=0)[0] if self.discrete else special.ndtr(-outputs[0])
        return self.gamma**times @ np.cumprod(goes_on)

    def exact_gradient(self, theta):
        nudges = 1e-6 * np.eye(theta.size).reshape(-1, *theta.shape)
        rises = [self.exact_return(theta + each) - self.exact_return(theta - each) for each in nudges]
        return np.reshape(rises, theta.shape) / 2e-6
