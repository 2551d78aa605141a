"""The fast collectors agree with plain stepping, and never bypass what the user did to the env."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.wrappers import TransformReward
from hypothesis import given, settings
from hypothesis.extra.numpy import array_shapes, arrays
from hypothesis.strategies import floats
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv
from toy_envs import recording, seen, split

from safepg_gym.core.episodes import Chunk
from safepg_gym.envs.lqg import LQGEnv
from safepg_gym.facts.drivers import CopiesDriver, VecEnvDriver
from safepg_gym.loop import run
from safepg_gym.rollouts import dispatch
from safepg_gym.rollouts.collector import Reducer
from safepg_gym.rollouts.compiled import CompiledCollector, simulate
from safepg_gym.rollouts.parallel import ParallelCollector
from safepg_gym.rollouts.stepping import ManyEnvCollector, SingleEnvCollector, VectorisedCollector

lqg = partial(gym.make, "LQG1D-v0")


@pytest.fixture
def chosen(monkeypatch):
    """The classes of the collectors made so far."""
    kinds = []

    def spying(*arguments, **keywords):
        collector = dispatch.make_collector(*arguments, **keywords)
        kinds.append(type(collector))
        return collector

    monkeypatch.setattr(run, "make_collector", spying)
    return kinds


@pytest.mark.parametrize(
    ("make", "keywords", "learn_keywords", "expected"),
    [
        (lambda: "LQG1D-v0", {}, {}, CompiledCollector),
        (lqg, {"n_jobs": 2}, {"progress_bar": True, "on_update": print}, CompiledCollector),
        (lqg, {}, {"callback": []}, CompiledCollector),
        (lqg, {}, {"callback": lambda *_: True}, SingleEnvCollector),
        (lqg, {"policy": "MlpPolicy"}, {}, SingleEnvCollector),
        (lqg, {"policy_kwargs": {"features": np.tanh}}, {}, SingleEnvCollector),
        (lambda: Monitor(lqg()), {}, {}, SingleEnvCollector),
        (lambda: DummyVecEnv([lqg]), {}, {}, SingleEnvCollector),
        (lambda: "CartPole-v1", {}, {}, VectorisedCollector),
        (lambda: gym.make_vec("CartPole-v1", 2), {}, {}, ManyEnvCollector),
        (lambda: "CartPole-v1", {}, {"callback": lambda *_: True}, SingleEnvCollector),
        (lambda: gym.make("CartPole-v1"), {}, {}, SingleEnvCollector),
        (lambda: gym.make("CartPole-v1"), {"n_jobs": 1}, {}, ParallelCollector),
        (lambda: DummyVecEnv([lqg, lqg]), {"n_jobs": 1}, {}, ManyEnvCollector),
    ],
)
def test_the_fastest_faithful_collector_is_chosen(make, keywords, learn_keywords, expected, chosen):
    recording(make(), **keywords).learn(20, **learn_keywords)
    assert chosen == [expected]


@pytest.mark.parametrize(
    "make",
    [
        pytest.param(gym.make, id="compiled"),
        pytest.param(lambda *args, **settings: Monitor(gym.make(*args, **settings)), id="stepping"),
        pytest.param(partial(gym.make_vec, num_envs=3), id="vectorised"),
    ],
)
def test_collectors_agree_on_the_same_noise(make):
    settings = {"B": [[0.1, 0.0], [0.2, 0.3]], "action_bounds": (-0.5, 1.0), "set_point": 0.2, "horizon": 15}
    weights = {"theta": [[-0.4, 0.3, 0.1], [0.2, -0.9, 0.0]], "std": [0.3, 0.8]}
    model = recording(make("LQG-v0", **settings), policy_kwargs=weights).learn(total_episodes=12)
    features, noise, rewards = (np.stack(part, axis=-1) for part in zip(*seen(model), strict=True))
    plant, starts = gym.make("LQG-v0", **settings).unwrapped.plant, (features[0, :2] + 2) / 4
    chunk = simulate(plant, model.policy.head, model.policy.view(), starts, noise)
    assert len(split(chunk)) == 12
    # Envs show their states and take their actions in float32.
    assert chunk.features == pytest.approx(features, abs=1e-5)
    assert chunk.rewards == pytest.approx(rewards, abs=1e-4)


class FreeLQG(LQGEnv):
    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, 0.0, *rest


def without_costs(env):
    env.unwrapped.Q[:] = env.unwrapped.R[:] = 0


def assigning_no_costs(env):
    env.unwrapped.Q = env.unwrapped.R = 0.0


def patching_step(target):
    step = target.step
    target.step = lambda action: (lambda seen, _, *rest: (seen, 0.0, *rest))(*step(action))


@pytest.mark.parametrize(
    "edit", [without_costs, assigning_no_costs, patching_step, lambda env: patching_step(env.unwrapped)]
)
@pytest.mark.parametrize("given", [lqg, lambda: "LQG1D-v0"], ids=["object", "id"])
def test_an_edit_between_calls_is_obeyed(edit, given):
    model = recording(given(), reward_range=(-4, 0)).learn(total_episodes=5)
    edit(model.get_env().envs[0].env)
    rewards = [episode.rewards.sum() for episode in seen(model.learn(total_episodes=5))]
    assert max(rewards[:5]) < 0
    assert rewards[5:] == [0] * 5


@pytest.mark.parametrize("make", [lambda: TransformReward(lqg(), lambda _: 0.0), lambda: FreeLQG(horizon=5)])
def test_wrappers_and_subclasses_are_obeyed(make):
    model = recording(make(), reward_range=(-4, 0)).learn(total_episodes=5)
    assert [episode.rewards.sum() for episode in seen(model)] == [0] * 5


def test_a_wrapper_added_inside_the_vec_env_is_obeyed():
    model = recording(lqg(), reward_range=(-4, 0))
    model.get_env().envs[0] = TransformReward(model.get_env().envs[0], lambda _: 0.0)
    assert [episode.rewards.sum() for episode in seen(model.learn(total_episodes=5))] == [0] * 5


def test_a_shorter_time_limit_reaches_the_compiled_simulator(chosen):
    model = recording(lqg(max_episode_steps=7)).learn(total_episodes=3)
    assert ([len(episode.rewards) for episode in seen(model)], chosen) == ([7] * 3, [CompiledCollector])


@pytest.mark.parametrize(("name", "value"), [("x_threshold", 0.0), ("_max_episode_steps", 1)])
def test_an_edited_env_is_not_swapped_for_its_vector_entry_point(name, value):
    model = recording("CartPole-v1")
    model.get_env().envs[0].set_wrapper_attr(name, value)
    assert [len(episode.rewards) for episode in seen(model.learn(total_episodes=5))] == [1] * 5


@pytest.mark.parametrize("env_id", ["CartPole-v1", "Pendulum-v1"])
def test_stepping_the_copies_gives_what_their_vec_env_gives(env_id):
    drivers = [kind(make_vec_env(partial(gym.make, env_id, 9), 3)) for kind in (CopiesDriver, VecEnvDriver)]
    (space := drivers[0].env.action_space).seed(0)
    np.testing.assert_equal(*(each.reset(5) for each in drivers))
    for _ in range(30):
        actions = np.array([space.sample() for _ in range(3)])
        ours, theirs = (each.step(actions) for each in drivers)
        np.testing.assert_equal(ours[:3], theirs[:3])
        assert ["episode" in info for info in ours[3]] == theirs[2].tolist()


@settings(derandomize=True, deadline=None, max_examples=60)
@given(arrays(float, array_shapes(min_dims=2, max_dims=2, max_side=11), elements=floats(-9, 9)), floats(0, 1))
def test_a_tally_has_the_extremes_of_every_step_and_return(rewards, gamma):
    chunk = Chunk(None, None, rewards, np.full(rewards.shape[1], len(rewards)))
    tally, _ = Reducer(len, gamma, 2, measures_features=False)(chunk)
    returns = gamma ** np.arange(len(rewards)) @ rewards
    assert tally.extremes.rewards == (rewards.min(initial=0), rewards.max(initial=0))
    assert tally.extremes.returns == pytest.approx((returns.min(), returns.max()), abs=1e-9)
    assert tally.returns == pytest.approx(rewards.sum(axis=0)[-2:], abs=1e-9)
