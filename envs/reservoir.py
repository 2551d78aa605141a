"""A water reservoir and its operator's rule of thumb. Run this file to improve on the rule."""

import math

import gymnasium as gym
import numpy as np

from safepg_gym import SafeTuner

PERIODS = 36  # of ten days: one year
DEMAND = 1.0  # the unit of volume is one period's demand
CAPACITY = 10.0
MAX_RELEASE = 3.0
FLOOD_COST = 10.0
STD = 0.5  # of the exploration noise for from_controller, in the action's units


class Reservoir(gym.Env):
    """Supply a town through a wet and a dry season, without letting the dam overflow.

    Observation: how full the reservoir is, and the sine and cosine of the time of year.
    Action: the volume to release, from 0 to ``MAX_RELEASE``.
    Reward: 1 for a period whose demand is met, less the squared share that is not. A flood costs
    ``FLOOD_COST`` and ends the episode.
    Info: whether it ``flooded``.
    """

    gamma = 1.0
    reward_range = (-FLOOD_COST, 1.0)
    # There is at most one flood, so this is far tighter than PERIODS times the reward range.
    return_range = (-FLOOD_COST, float(PERIODS))

    def __init__(self):
        self.observation_space = gym.spaces.Box(np.float32([0, -1, -1]), np.float32([1, 1, 1]))
        self.action_space = gym.spaces.Box(0.0, MAX_RELEASE, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.period = 0
        self.storage = CAPACITY * self.np_random.uniform(0.1, 0.4)
        return self._observe(), {}

    def step(self, action):
        usual_inflow = 0.8 + 0.7 * math.sin(self._season())
        self.storage += usual_inflow * self.np_random.lognormal(-0.125, 0.5)  # the factor's mean is 1
        release = min(max(float(action[0]), 0.0), MAX_RELEASE, self.storage)
        self.storage -= release
        self.period += 1
        flooded = self.storage > CAPACITY
        self.storage = min(self.storage, CAPACITY)
        shortfall = max(1 - release / DEMAND, 0.0)
        reward = -FLOOD_COST if flooded else 1 - shortfall**2
        return self._observe(), reward, flooded, False, {"flooded": flooded}

    def _season(self):
        return 2 * math.pi * self.period / PERIODS

    def _observe(self):
        season = self._season()
        return np.array([self.storage / CAPACITY, math.sin(season), math.cos(season)], np.float32)


def make_env():
    return gym.wrappers.TimeLimit(Reservoir(), PERIODS)


def rule_of_thumb(observation):
    """Release the demand, and half of whatever lies above the flood-control mark at 60% full."""
    excess = max(float(observation[0]) - 0.6, 0.0) * CAPACITY
    return [min(DEMAND + excess / 2, MAX_RELEASE)]


def make_rule(weights):
    """The rule of thumb, plus a weighted sum of the fullness, the sine, the cosine and 1."""
    on_fullness, on_sine, on_cosine, offset = weights.tolist()

    def rule(observation):
        fullness, sine, cosine = observation.tolist()
        added = on_fullness * fullness + on_sine * sine + on_cosine * cosine + offset
        return [rule_of_thumb(observation)[0] + added]

    return rule


START, SCALE = {"weights": np.zeros(4)}, {"weights": 0.1}

if __name__ == "__main__":
    tuner = SafeTuner(make_rule, START, make_env(), scale=SCALE, seed=0).learn(total_episodes=500)
    for release in tuner.history:
        print("After {:,} episodes: a gain of {:.2f} to {:.2f}".format(release.episodes, *release.interval))
    print(tuner.parameters)
    print(tuner.guarantee)
