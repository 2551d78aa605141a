"""Envs whose episodes can be told apart, and a meta-optimizer that keeps what it is handed."""

import io
from typing import NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import TimeLimit
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

from safepg_gym import MetaOptimizer, SafeAdaptivePG
from safepg_gym.meta.protocol import Parameters, Request, Update


class Tagged(gym.Env):
    """Observes (a random tag, the steps taken), pays 1, 2, 3..., and lasts one of ``lengths`` at random."""

    observation_space = spaces.Box(0, 1000, (2,), np.float64)
    action_space = spaces.Box(-1, 1, (1,), np.float32)
    reward_range = (0, 1000)

    def __init__(self, lengths=(3,)):
        self.lengths = lengths
        self.steps, self.actions = 0, {}  # the actions of each episode, by its tag

    def draw_tag(self):
        return self.np_random.random()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.tag, self.t = self.draw_tag(), 0
        self.length = self.lengths[int(self.tag * len(self.lengths))]
        return np.array([self.tag, 0.0]), {}

    def step(self, action):
        self.t += 1
        self.steps += 1
        self.actions.setdefault(self.tag, []).append(np.copy(action))
        return np.array([self.tag, self.t]), float(self.t), self.t >= self.length, False, {}


class GloballyTagged(Tagged):
    """Draws from NumPy's global generator, as many users' envs do."""

    def draw_tag(self):
        return np.random.random()  # noqa: NPY002


def tagged(lengths=(3,), kind=Tagged):
    return TimeLimit(kind(lengths), max(lengths))


class Spaced(gym.Env):
    """Any spaces, for two steps. It insists that each action lies in its space."""

    reward_range = (-1, 1)

    def __init__(self, observation_space=None, action_space=None, reward=lambda observation, action: 0.0):
        self.observation_space = observation_space or spaces.Box(-1, 1, (2,))
        self.action_space = action_space or spaces.Box(-1, 1, (1,))
        self.reward, self.shown = reward, []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self.observation = self.observation_space.sample()
        return self.observation, {}

    def step(self, action):
        assert self.action_space.contains(np.asarray(action)), action
        self.shown.append(self.observation)
        return self.observation, self.reward(self.observation, action), False, False, {}


def spaced(*args, **kwargs):
    return TimeLimit(Spaced(*args, **kwargs), 2)


class Sabotaged(gym.Wrapper):
    """Passes the result of step number ``at`` through ``fault``."""

    def __init__(self, env, fault, at=None):
        super().__init__(env)
        self.fault, self.at, self.steps = fault, at, 0

    def step(self, action):
        self.steps += 1
        result = self.env.step(action)
        return self.fault(*result) if self.steps == self.at else result


def raising(error):
    def fault(*_):
        raise error

    return fault


def _sync(mode):
    return lambda make, count: SyncVectorEnv([make] * count, autoreset_mode=mode)


# Each takes a function that makes an env, and a count. Forking spares each worker the import of PyTorch.
BATCHES = {
    "dummy": lambda make, count: DummyVecEnv([lambda: Monitor(make())] * count),
    "next_step": _sync(AutoresetMode.NEXT_STEP),
    "same_step": _sync(AutoresetMode.SAME_STEP),
    "disabled": _sync(AutoresetMode.DISABLED),
    "subproc": lambda make, count: SubprocVecEnv([lambda: Monitor(make())] * count, "fork"),
    "async": lambda make, count: AsyncVectorEnv([make] * count, context="fork"),
}
IN_PROCESS = ["dummy", "next_step", "same_step", "disabled"]


class Episode(NamedTuple):
    features: np.ndarray  # (steps, features)
    choices: np.ndarray  # (steps, outputs)
    rewards: np.ndarray

    @property
    def tag(self):
        return float(self.features[0, 0])


def split(chunk):
    return [
        Episode(chunk.features[:length, :, n], chunk.choices[:length, :, n], chunk.rewards[:length, n])
        for n, length in enumerate(chunk.lengths)
    ]


class Recorder(MetaOptimizer):
    """Asks for batches of one size. After each it adds ``step`` to the last weight, unless that is None."""

    def __init__(self, problem, batch=10, step=None):
        super().__init__(problem)
        self.batch, self.step = batch, step
        self.seen, self.pending, self.batches = [], [], []

    def request(self, parameters):
        return Request(self.batch - len(self.pending))

    def observe(self, chunk):
        self.seen += split(chunk)
        self.pending += split(chunk)

    def decide(self, parameters):
        if len(self.pending) < self.batch:
            return None
        self.batches.append((parameters.theta, self.pending))
        self.pending = []
        if self.step is None:
            return None
        theta = parameters.theta.copy()
        theta[-1, -1] += self.step
        return Update(Parameters(theta, parameters.std), self.batch, self.step, 0.0)

    def interrupt(self):
        self.abandoned += bool(self.pending)
        self.pending = []

    def inherit(self, previous):
        self.restore(previous.state())


def recording(env, batch=10, step=None, policy="LinearPolicy", seed=0, **keywords):
    options = {"batch": batch, "step": step}
    return SafeAdaptivePG(
        policy, env, meta_optimizer=Recorder, meta_optimizer_kwargs=options, seed=seed, **keywords
    )


def recorder(model):
    return model._learner.meta


def seen(model):
    return recorder(model).seen


def same_episodes(first, second):
    return len(first) == len(second) > 0 and all(
        np.array_equal(a, b) for pair in zip(first, second, strict=True) for a, b in zip(*pair, strict=True)
    )


class Bandit(gym.Env):
    """Action 0 pays ``safe``. Action 1 pays 1, or ``loss`` by ``chance``, on the last of ``length`` steps."""

    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(2)
    gamma, reward_range = 1.0, (0, 1)

    def __init__(self, safe=0.0, loss=0.0, chance=0.0, length=1):
        self.safe, self.loss, self.chance, self.length = safe, loss, chance, length
        self.steps = self.resets = self.played = 0

    def draw(self):
        return self.np_random.random()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.resets = 0, self.resets + 1
        return np.ones(1, np.float32), {}

    def step(self, action):
        self.t, self.steps, self.played = self.t + 1, self.steps + 1, self.played + (self.t == 0)
        reward = self.safe if action == 0 else self.loss if self.draw() < self.chance else 1.0
        return np.ones(1, np.float32), reward * (self.t >= self.length), self.t >= self.length, False, {}


def bandit(*arguments, kind=Bandit, **keywords):
    env = kind(*arguments, **keywords)
    return TimeLimit(env, max(env.length, 5))


def saved(model, **keywords):
    file = io.BytesIO()
    model.save(file, **keywords)
    return file.getvalue()


def reloaded(model, env=None, **keywords):
    return type(model).load(io.BytesIO(saved(model)), env, **keywords)
