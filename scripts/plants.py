"""A family of random LQG plants, and a judge of policies on them that no learner sees."""

import gymnasium as gym
import numpy as np
from scipy.optimize import minimize

from safepg_gym.envs.truth import optimal_gain
from safepg_gym.meta.protocol import Parameters
from safepg_gym.policies.features import FeatureMap
from safepg_gym.policies.head import make_head
from safepg_gym.rollouts.compiled import simulate


def random_plant(index: int) -> gym.Env:
    """Plant ``index`` has 1 to 8 states, 1 or 2 actions, process noise and a set point that needs holding.

    In every second group of eight the state stays far from zero, so that coordinate steps zigzag.
    """
    rng = np.random.default_rng([2017, index])
    states = 1 + index % 8
    actions = min(states, int(rng.integers(1, 3)))
    A = rng.normal(size=(states, states))
    A = np.eye(states) + 0.5 * A / np.linalg.norm(A, 2)
    A *= rng.uniform(0.8, 0.95) / np.abs(np.linalg.eigvals(A)).max()
    B = rng.normal(size=(states, actions))
    B *= rng.uniform(0.5, 1.0) / np.linalg.norm(B, axis=0)
    held = np.linalg.solve(np.eye(states) - A, B @ rng.normal(size=actions))
    set_point = held / np.abs(held).max() * (2.5 if index // 8 % 2 else 0.5)
    return gym.make(
        "safepg_gym:LQG-v0",
        A=A,
        B=B,
        Q=1 / states,
        R=rng.uniform(0.05, 0.3) / actions,
        set_point=set_point,
        noise_std=rng.uniform(0.02, 0.2),
        state_bounds=(set_point - 2, set_point + 2),
        action_bounds=2.0,
        horizon=20,
        gamma=0.9,
    )


class Judge:
    """The return of linear policies with an intercept, over one fixed, large sample of the noise."""

    def __init__(self, env: gym.Env, std: float = 1.0, episodes: int = 4_000) -> None:
        self._env = env.unwrapped
        self._plant = self._env.plant
        states, actions = self._plant.B.shape
        self._head = make_head(FeatureMap(env.observation_space, states, bias=True), env.action_space)
        self._std = np.full(actions, std)
        rng = np.random.default_rng(0)
        self._starts = rng.random((states, episodes))
        self._noise = rng.standard_normal((self._env.horizon, actions + states, episodes))

    def __call__(self, theta: np.ndarray) -> float:
        parameters = Parameters(np.array(theta, order="C").reshape(len(self._std), -1), self._std)
        rewards = simulate(self._plant, self._head, parameters, self._starts, self._noise).rewards
        return float(self._env.gamma ** np.arange(len(rewards)) @ rewards.mean(axis=1))

    def best(self) -> float:
        gain = optimal_gain(self._plant, self._env.gamma)
        start = np.column_stack([gain, -gain @ self._plant.set_point]).ravel()
        return -minimize(lambda theta: -self(theta), start, options={"eps": 1e-4, "gtol": 1e-3}).fun
