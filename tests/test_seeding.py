"""One seed gives one result, and no randomness is ever used twice."""

import copy
import random
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv
from toy_envs import BATCHES, GloballyTagged, recording, same_episodes, seen, tagged

from safepg_gym import SafeAdaptivePG

ENVS = {
    "compiled": lambda: gym.make("LQG1D-v0"),
    "vectorised": lambda: "CartPole-v1",
    "one env": tagged,
    "many envs": lambda: BATCHES["dummy"](tagged, 3),
    "global generator": partial(tagged, kind=GloballyTagged),
}


def draws(episodes):
    """Every start state, and every number of Gaussian noise."""
    starts = [episode.features[0, 0] for episode in episodes]
    noise = np.concatenate([episode.choices.ravel() for episode in episodes])
    return [*starts, *noise[(noise != 0) & (noise != 1)]]


def assert_no_repeats(episodes):
    numbers = draws(episodes)
    assert len(set(numbers)) == len(numbers) > 0


@pytest.mark.parametrize("name", ENVS)
def test_one_seed_gives_one_run_and_the_next_seed_shares_nothing_with_it(name):
    first, again, other = (seen(recording(ENVS[name](), seed=seed).learn(300)) for seed in (0, 0, 1))
    assert same_episodes(first, again)
    assert_no_repeats(first + other)


@pytest.mark.parametrize(("policy", "env_id"), [("LinearPolicy", "LQG1D-v0"), ("MlpPolicy", "CartPole-v1")])
def test_one_seed_gives_the_same_weights(policy, env_id):
    first, again = (SafeAdaptivePG(policy, env_id, seed=3).learn(20_000) for _ in range(2))
    assert first.history
    assert np.array_equal(first.theta, again.theta)


def test_unseeded_models_differ():
    assert_no_repeats([each for _ in range(2) for each in seen(recording(tagged(), seed=None).learn(30))])


@pytest.mark.parametrize("name", ENVS)
@pytest.mark.parametrize("keywords", [{}, {"seed": 0}])
def test_a_reloaded_model_meets_only_new_episodes(name, keywords, tmp_path):
    model = recording(ENVS[name]()).learn(300)
    model.save(tmp_path / "model")
    first, again = (
        SafeAdaptivePG.load(tmp_path / "model", ENVS[name](), **keywords).learn(300) for _ in range(2)
    )
    assert len(seen(first)) > len(seen(model))
    assert_no_repeats(seen(first))
    assert same_episodes(seen(first), seen(again))


@pytest.mark.parametrize("n_envs", [1, 3])
def test_a_checkpoint_from_mid_batch_replays_nothing_that_had_begun(n_envs, tmp_path):
    env = BATCHES["dummy"](tagged, n_envs)
    recording(env).learn(150, CheckpointCallback(40, tmp_path))
    resumed = SafeAdaptivePG.load(
        tmp_path / f"rl_model_{40 * n_envs}_steps", BATCHES["dummy"](tagged, n_envs)
    )
    kept = len(seen(resumed))
    new = {episode.tag for episode in seen(resumed.learn(150))[kept:]}
    assert len(new) >= 50
    assert new.isdisjoint(tag for lane in env.envs for tag in lane.unwrapped.actions)
    assert_no_repeats(seen(resumed))


def test_seeding_again_replays_nothing():
    model = recording(tagged()).learn(30)
    model.set_random_seed(0)
    model.get_env().seed(0)
    assert_no_repeats(seen(model.learn(30)))


def test_noise_is_not_the_stream_of_the_env():
    class Gaussian(GloballyTagged):
        def draw_tag(self):
            self.normals += self.np_random.standard_normal(200).tolist()
            return 0.5

    env = tagged(kind=Gaussian)
    env.unwrapped.normals = []
    noise = np.concatenate([episode.choices.ravel() for episode in seen(recording(env).learn(60))])
    assert set(noise).isdisjoint(env.unwrapped.normals)


def test_copies_of_a_seeded_env_do_not_repeat_each_other():
    env = tagged()
    env.reset(seed=5)
    assert_no_repeats(seen(recording(DummyVecEnv([lambda: copy.deepcopy(env)] * 4)).learn(120)))


def test_the_seed_of_the_model_overrides_that_of_make_vec_env():
    first, second = (seen(recording(make_vec_env(tagged, 2, seed=seed)).learn(60)) for seed in (1, 2))
    assert same_episodes(first, second)


@pytest.mark.parametrize("kind", ["subproc", "async"])
def test_forked_workers_do_not_share_the_global_generator(kind, closed):
    first, again = (
        seen(recording(closed(BATCHES[kind](ENVS["global generator"], 2))).learn(60)) for _ in range(2)
    )
    assert_no_repeats(first)
    assert same_episodes(first, again)


def test_predicting_in_a_callback_leaves_the_run_alone():
    def predicting(names, _):
        names["self"].predict(np.zeros(2))
        return True

    assert same_episodes(seen(recording(tagged()).learn(90, predicting)), seen(recording(tagged()).learn(90)))


def test_the_global_generators_are_left_as_they_were(tmp_path):
    def states():
        return np.random.get_state()[1].tolist(), random.getstate(), torch.get_rng_state().tolist()  # noqa: NPY002

    before = states()
    model = recording(ENVS["global generator"](), policy="MlpPolicy").learn(30)
    model.save(tmp_path / "model")
    SafeAdaptivePG.load(tmp_path / "model", seed=1).predict(np.zeros(2))
    assert states() == before


def test_set_random_seed_makes_predictions_repeatable():
    model, samples = recording(tagged()), []
    for seed in (1, 1, 2):
        model.set_random_seed(seed)
        samples.append(model.predict(np.zeros((5, 2)))[0].tolist())
    assert samples[0] == samples[1] != samples[2]
