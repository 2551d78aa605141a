"""Envs in worker processes, and normalisers."""

import subprocess
import sys
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.wrappers import NormalizeObservation, NormalizeReward, TransformReward
from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize
from toy_envs import BATCHES, raising, recording, same_episodes, seen, tagged

from safepg_gym import SafeAdaptivePG, freeze_normalizer

lqg = partial(gym.make, "LQG1D-v0")


@pytest.mark.parametrize("kind", ["subproc", "same_step", "async"])
def test_every_kind_of_batch_gives_the_same_episodes(kind, closed):
    dummy, other = (
        recording(closed(BATCHES[each](tagged, 2)), step=0.1).learn(90) for each in ("dummy", kind)
    )
    if kind == "async":  # it resets a step later, so only the first episodes share their noise
        assert [each.tag for each in seen(other)] == [each.tag for each in seen(dummy)]
    else:
        assert same_episodes(seen(dummy), seen(other))


@pytest.mark.parametrize("kind", BATCHES)
def test_the_task_is_found_through_any_batch(kind, closed):
    ours = SafeAdaptivePG(closed(BATCHES[kind](lqg, 2)))
    stock = SafeAdaptivePG(closed(BATCHES[kind](partial(gym.make, "CartPole-v1", max_episode_steps=70), 2)))
    assert (ours.gamma, ours.horizon, ours.reward_range) == (0.9, 20, (-4, 0))
    assert (stock.gamma, stock.horizon, stock.reward_range) == (0.99, 70, (0, 1))


@pytest.mark.parametrize("kind", BATCHES)
@pytest.mark.parametrize("env_id", ["LQG1D-v0", "CartPole-v1"])
def test_a_reward_wrapper_voids_the_known_range_in_any_batch(kind, env_id, closed):
    env = closed(BATCHES[kind](lambda: TransformReward(gym.make(env_id), lambda reward: 9 * reward), 1))
    with pytest.raises(ValueError, match="the wrapper TransformReward may change them"):
        SafeAdaptivePG(env)


@pytest.mark.parametrize("kind", ["subproc", "async"])
def test_workers_whose_wrappers_hold_a_lambda_train(kind, closed):
    env = closed(BATCHES[kind](lambda: TransformReward(lqg(), lambda _: 0.5), 2))
    model = recording(env, reward_range=(0, 1)).learn(total_episodes=2)
    assert [episode.rewards.sum() for episode in seen(model)] == [10, 10]


def test_workers_left_in_mid_step_by_ctrl_c_must_be_replaced(closed, monkeypatch):
    env = closed(BATCHES["subproc"](tagged, 2))
    model = recording(env)
    monkeypatch.setattr(env, "step_wait", raising(KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        model.learn(30)
    with pytest.raises(ValueError, match="Make a new one"):
        model.learn(30)
    model.set_env(closed(BATCHES["subproc"](tagged, 2)))
    assert len(seen(model.learn(30))) == 10


def test_workers_find_the_env_without_an_import_of_the_package():
    script = """
import sys
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import SubprocVecEnv

env = make_vec_env("safepg_gym:LQG1D-v0", 2, vec_env_cls=SubprocVecEnv)
from safepg_gym import SafeAdaptivePG

model = SafeAdaptivePG(env, meta_optimizer="fixed", meta_optimizer_kwargs={"batch_size": 10}).learn(400)
env.close()
print(model.gamma, model.horizon, model.reward_range, len(model.history))
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=300)
    assert result.stdout == "0.9 20 (-4.0, 0.0) 2\n", result.stderr


NORMALIZED = {
    "VecNormalize": lambda: VecNormalize(make_vec_env("LQG1D-v0", 2)),
    "under a frame stack": lambda: VecFrameStack(VecNormalize(make_vec_env("LQG1D-v0", 2)), 2),
    "NormalizeObservation": lambda: NormalizeObservation(lqg()),
    "NormalizeReward": lambda: NormalizeReward(lqg()),
    "in subprocesses": lambda: BATCHES["subproc"](lambda: NormalizeReward(lqg()), 2),
    "in async workers": lambda: BATCHES["async"](lambda: NormalizeObservation(lqg()), 2),
    "vector wrapper": lambda: gym.wrappers.vector.NormalizeObservation(gym.make_vec("LQG1D-v0", 2)),
}


@pytest.mark.parametrize("name", NORMALIZED)
@pytest.mark.parametrize("by_hand", [False, True])
def test_a_running_normaliser_is_frozen_before_any_episode_is_used(name, by_hand, closed, recwarn):
    env = closed(NORMALIZED[name]())
    if by_hand:
        assert freeze_normalizer(env, 200, seed=0) is env
    model = recording(env, reward_range=(-100, 0)).learn(total_episodes=220)
    warming = model.num_episodes - len(seen(model))
    assert warming == 0 if by_hand or "Reward" in name or "subproc" in name else 95 <= warming <= 202
    assert len([each for each in recwarn if "is now frozen" in str(each.message)]) == (not by_hand)
    scaling = model.policy.scaling
    assert model.learn(total_episodes=10).policy.scaling == scaling
    assert not model.abandoned


@pytest.mark.filterwarnings("ignore:VecNormalize is now frozen")
def test_warming_up_is_counted_goes_on_across_calls_and_finds_the_scale():
    env = NORMALIZED["VecNormalize"]()
    model = SafeAdaptivePG(env, seed=0).learn(1_000)
    assert (env.training, model.num_timesteps, model.status.evidence) == (True, 1_000, 0)
    assert model.learn(8_000).history
    assert not env.training
    assert 2_000 <= env.obs_rms.count < 2_200
    assert 1 < env.obs_rms.var.item() < 4  # from 4/3 at the start, it spreads


def test_statistics_that_a_policy_depends_on_are_frozen_as_they_are():
    env = NORMALIZED["VecNormalize"]()
    with pytest.warns(UserWarning, match="VecNormalize is now frozen"):
        model = recording(env, policy_kwargs={"theta": [[-0.3, 0]]})
    env.training = True
    with pytest.warns(UserWarning, match="VecNormalize is now frozen"):
        assert len(seen(model.learn(total_episodes=4))) == 4
    assert env.obs_rms.count < 1


def test_a_frozen_normaliser_trains_and_reloads_to_the_same_actions(tmp_path):
    env = freeze_normalizer(NORMALIZED["VecNormalize"](), 1_000, seed=0)
    mean = env.obs_rms.mean.copy()
    model = recording(env, step=0.1, policy_kwargs={"theta": [[-0.3, 0]]})
    model.learn(480, CheckpointCallback(240, tmp_path, save_vecnormalize=True))
    assert np.array_equal(env.obs_rms.mean, mean)
    assert model.reward_range == (-4, 0)

    again = VecNormalize.load(tmp_path / "rl_model_vecnormalize_480_steps.pkl", make_vec_env("LQG1D-v0", 2))
    loaded = SafeAdaptivePG.load(tmp_path / "rl_model_480_steps", again)
    states = np.linspace(-2, 2, 5)[:, None]
    ours, theirs = (
        each.predict(each.get_vec_normalize_env().normalize_obs(states), deterministic=True)[0]
        for each in (model, loaded)
    )
    assert len(loaded.history) == 2
    assert np.array_equal(ours, theirs)


def test_envs_of_different_tasks_are_refused():
    with pytest.raises(ValueError, match="different tasks"):
        SafeAdaptivePG(
            DummyVecEnv([partial(gym.make, name) for name in ("FrozenLake-v1", "FrozenLake8x8-v1")])
        )
