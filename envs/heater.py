"""A heated tank under PID control. Run this file to retune the loop."""

import math

import gymnasium as gym
import numpy as np

from safepg_gym import SafeTuner

STEPS = 40  # of one minute
GAIN = 40.0  # kelvins above the inlet, at full power
TANK_LAG, ELEMENT_LAG, DELAY = 10.0, 3.0, 1.0  # minutes
BAND = 5.0  # kelvins: the unit of the error, and the error at which the product is worthless
WINDUP_LIMIT = 20.0
TANK_RATE, ELEMENT_RATE = 1 - math.exp(-1 / TANK_LAG), 1 - math.exp(-1 / ELEMENT_LAG)
STD = 0.3  # of the exploration noise for from_controller, in the action's units


class Heater(gym.Env):
    """Bring a tank to a new set point, and hold it there while the inlet's temperature drifts.

    Observation: the measured error, its integral and its last change, in units of ``BAND``. The env keeps
    the integrator, so that the controller is a function of the observation alone.
    Action: the power, from -1 (off) to 1 (full). It reaches the element one step later.
    Reward: minus the absolute error in units of ``BAND``, and no less than -1.
    """

    gamma = 1.0
    reward_range = (-1.0, 0.0)

    def __init__(self):
        limits = np.float32([20, WINDUP_LIMIT, 20])
        self.observation_space = gym.spaces.Box(-limits, limits)
        self.action_space = gym.spaces.Box(-1.0, 1.0, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        # Temperatures are in kelvins from the steady state at half power.
        self.tank = self.element = self.power = self.inlet = self.integral = 0.0
        self.set_point = self.np_random.uniform(-BAND, BAND)
        self.error = self.set_point / BAND
        return np.array([self.error, 0, 0], np.float32), {}

    def step(self, action):
        self.inlet = 0.95 * self.inlet + self.np_random.normal(0, 1.5)
        self.element += ELEMENT_RATE * (GAIN / 2 * self.power - self.element)
        self.tank += TANK_RATE * (self.element + self.inlet - self.tank)
        self.power = min(max(float(action[0]), -1.0), 1.0)

        error = (self.set_point - self.tank + self.np_random.normal(0, 0.05)) / BAND
        change, self.error = error - self.error, error
        self.integral = min(max(self.integral + error, -WINDUP_LIMIT), WINDUP_LIMIT)
        reward = -min(abs(self.set_point - self.tank) / BAND, 1.0)
        return np.array([error, self.integral, change], np.float32), reward, False, False, {}


def make_env():
    return gym.wrappers.TimeLimit(Heater(), STEPS)


def make_pid(kp, ki, kd):
    def pid(observation):
        error, integral, change = observation.tolist()
        return [kp * error + ki * integral + kd * change]

    return pid


# By the SIMC rule, for a closed loop twice as slow as the effective delay of 1.5 minutes.
GAINS = {"kp": 0.72, "ki": 0.056, "kd": 1.67}
pid = make_pid(**GAINS)

if __name__ == "__main__":
    tuner = SafeTuner(make_pid, GAINS, make_env(), max_loss=100, seed=0).learn(total_episodes=500)
    for release in tuner.history:
        print("After {:,} episodes: a gain of {:.2f} to {:.2f}".format(release.episodes, *release.interval))
    print(tuner.parameters)
    print(tuner.guarantee)
