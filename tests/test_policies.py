"""Spaces, features, ``predict``, and scripts written for other algorithms."""

import copy

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from sb3_contrib import TRPO
from scipy import special, stats
from stable_baselines3 import A2C, PPO, SAC
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.env_util import make_vec_env
from toy_envs import recording, seen, spaced

from safepg_gym import SafeAdaptivePG
from safepg_gym.policies.modules import MlpPolicy, MultiInputPolicy

FALSE_ALARM = 1e-5
OBSERVATIONS = {
    "Box": spaces.Box(-1, 1, (3,)),
    "matrix": spaces.Box(-1, 1, (2, 2), np.float64),
    "scalar": spaces.Box(-1, 1, ()),
    "integers": spaces.Box(0, 9, (2,), np.int64),
    "Discrete": spaces.Discrete(4, start=2),
    "MultiDiscrete": spaces.MultiDiscrete([2, 3]),
    "MultiBinary": spaces.MultiBinary(3),
    "Dict": spaces.Dict({"b": spaces.Discrete(3), "a": spaces.Box(-1, 1, (2,))}),
    "Tuple": spaces.Tuple((spaces.Discrete(3), spaces.Box(-1, 1, (2,)))),
}


@pytest.mark.parametrize("name", OBSERVATIONS)
@pytest.mark.parametrize("policy", ["LinearPolicy", "MultiInputPolicy"])
def test_features_begin_with_the_flat_observation_and_end_with_one(name, policy):
    space = OBSERVATIONS[name]
    env = spaced(space)
    model = recording(env, step=0.25, policy=policy).learn(20)
    features = np.concatenate([episode.features for episode in seen(model)])
    flat = np.array([spaces.flatten(space, each) for each in env.unwrapped.shown])
    assert np.array_equal(features[:, : flat.shape[1]], flat)
    assert (features[:, -1] == 1).all()
    assert model.predict(space.sample(), deterministic=True)[0].tolist() == [0.25]
    assert model.predict(model.get_env().reset(), deterministic=True)[0].tolist() == [[0.25]]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("shape", [(), (1,), (2, 2)])
def test_box_actions_have_their_declared_dtype_and_shape(dtype, shape):
    space = spaces.Box(0.1, 0.7, shape, dtype)
    model = recording(spaced(action_space=space), step=0.3).learn(60)
    assert len(model.history) == 3
    one, many = model.predict(np.zeros(2))[0], model.predict(np.zeros((5, 2)))[0]
    assert (one.dtype, one.shape, many.dtype, many.shape) == (dtype, shape, dtype, (5, *shape))
    assert all(space.contains(np.asarray(action)) for action in many)


@settings(max_examples=25)
@given(low=st.integers(-50, 50), width=st.integers(1, 50), seed=st.integers(0, 2**32))
def test_the_mean_is_the_centre_of_the_box_plus_the_weighted_features(low, width, seed):
    rng = np.random.default_rng(seed)
    theta, observations = rng.normal(size=(2, 3)), rng.uniform(-1, 1, (6, 2))
    env = spaced(action_space=spaces.Box(low, low + width, (2,), np.float64))
    model = SafeAdaptivePG(env, policy_kwargs={"theta": theta})
    means = low + width / 2 + observations @ theta[:, :2].T + theta[:, 2]
    assert model.predict(observations, deterministic=True)[0] == pytest.approx(means.clip(low, low + width))
    assert model.std.tolist() == [width / 4] * 2


def test_gaussian_actions_follow_their_distribution():
    env = spaced(action_space=spaces.Box(-100, 100, (1,)))
    model = recording(env, policy_kwargs={"theta": [[0, 0, 3]], "log_std_init": np.log(2)}).learn(2_000)
    predicted = model.predict(np.zeros((2_000, 2)))[0].ravel()
    collected = np.concatenate([episode.choices for episode in seen(model)]).ravel()
    assert stats.kstest(predicted, stats.norm(3, 2).cdf).pvalue > FALSE_ALARM
    assert stats.kstest(collected, stats.norm.cdf).pvalue > FALSE_ALARM


def test_discrete_actions_follow_the_softmax_and_are_recorded_as_taken():
    logits = np.array([1.0, 0.0, -1.0])
    env = spaced(action_space=spaces.Discrete(3, start=-1), reward=lambda _, action: float(action))
    model = recording(env, policy_kwargs={"theta": np.outer(logits, [0, 0, 1])}).learn(2_000)
    choices = np.concatenate([episode.choices for episode in seen(model)])
    assert np.array_equal(choices @ [-1, 0, 1], np.concatenate([episode.rewards for episode in seen(model)]))
    for counts in (choices.sum(axis=0), np.bincount(model.predict(np.zeros((2_000, 2)))[0] + 1)):
        assert stats.chisquare(counts, 2_000 * special.softmax(logits)).pvalue > FALSE_ALARM
    assert model.predict(np.zeros(2), deterministic=True)[0] == -1


def test_custom_features_replace_the_observation():
    env = spaced(OBSERVATIONS["Dict"])
    model = recording(env, policy_kwargs={"features": lambda batch: batch["a"] ** 2, "bias": False}).learn(10)
    features = np.concatenate([episode.features for episode in seen(model)])
    assert np.array_equal(features, [each["a"] ** 2 for each in env.unwrapped.shown])
    assert model.theta.shape == (1, 2)


@pytest.mark.parametrize("update", ["coordinate", "natural", "gradient"])
def test_a_softmax_policy_learns_a_different_action_for_each_observation(update):
    env = spaced(
        spaces.Discrete(2), spaces.Discrete(2), lambda observation, action: float(observation == action)
    )
    model = SafeAdaptivePG(env, update=update, reward_range=(0, 1), seed=0).learn(total_episodes=3_000)
    assert model.predict(np.array([0, 1]), deterministic=True)[0].tolist() == [0, 1]


@pytest.mark.parametrize(
    ("policy", "keywords", "update"),
    [
        ("LinearPolicy", {}, "coordinate"),
        ("MlpPolicy", {}, "natural"),
        ("MlpPolicy", {"meta_optimizer": "fixed"}, "coordinate"),
    ],
)
def test_the_default_update_depends_on_the_policy(policy, keywords, update):
    assert SafeAdaptivePG(policy, "LQG1D-v0", **keywords).update == update


@pytest.mark.parametrize("algorithm", [PPO, A2C, SAC, TRPO])
@pytest.mark.parametrize("ours", [MlpPolicy, MultiInputPolicy])
def test_sb3s_policy_classes_stand_for_ours(algorithm, ours):
    model = SafeAdaptivePG(algorithm.policy_aliases[ours.__name__], "LQG1D-v0")
    assert isinstance(model, BaseAlgorithm)
    assert type(model.policy) is ours


@pytest.mark.parametrize(
    "keywords",
    [
        {
            "learning_rate": lambda _: 1e-3,
            "n_steps": 64,
            "batch_size": 32,
            "ent_coef": 0.0,
            "clip_range": 0.2,
        },
        {"rms_prop_eps": 1e-5, "use_rms_prop": True, "normalize_advantage": False, "gae_lambda": 1.0},
        {"buffer_size": 1000, "tau": 0.1, "ent_coef": "auto", "train_freq": 4, "use_sde": True},
        {"cg_max_steps": 5, "target_kl": 0.01, "policy_delay": 2},
    ],
    ids=["PPO", "A2C", "SAC", "TRPO and TD3"],
)
def test_other_algorithms_keywords_get_one_warning(keywords, tmp_path):
    network = {"net_arch": {"pi": [8, 5], "vf": [9]}, "activation_fn": torch.nn.ELU, "ortho_init": False}
    with pytest.warns(UserWarning, match="chooses the step size") as caught:
        model = SafeAdaptivePG(
            "MlpPolicy", "LQG1D-v0", gamma=0.8, policy_kwargs=network, device="cuda", **keywords
        )
    assert len(caught) == 1
    assert all(name in str(caught[0].message) for name in [*keywords, "ortho_init"])
    assert (model.gamma, model.theta.shape, "ortho_init" in network) == (0.8, (1, 7), True)
    model.save(tmp_path / "model")
    with pytest.warns(UserWarning, match="chooses the step size"):
        SafeAdaptivePG.load(tmp_path / "model", **keywords)


@pytest.mark.parametrize("activation", [torch.nn.Tanh, torch.nn.ReLU, torch.nn.GELU])
def test_hidden_features_are_the_frozen_networks_last_layer(activation):
    network = {"net_arch": [6, 4], "activation_fn": activation}
    model = recording(spaced(), step=0.1, policy="MlpPolicy", policy_kwargs=network)
    first, first_offsets, second, second_offsets = copy.deepcopy(list(model.policy.hidden))
    features = np.concatenate([episode.features for episode in seen(model.learn(60))])
    hidden = activation()(first @ torch.tensor(features[:, :2].T) + first_offsets)
    assert features[:, 2:6] == pytest.approx(activation()(second @ hidden + second_offsets).numpy().T)


def test_theta_is_a_copy():
    model = SafeAdaptivePG("LQG1D-v0")
    model.theta[:] = 1
    assert model.theta.tolist() == [[0, 0]]


def test_the_policy_saves_and_copies_by_itself(tmp_path):
    policy = recording(spaced(), step=0.1, policy="MlpPolicy").learn(40).policy
    policy.theta[0, 5] = 0.3
    policy.save(tmp_path / "policy.pth")
    observations = np.random.default_rng(0).uniform(-1, 1, (5, 2))
    expected = policy.predict(observations, deterministic=True)[0]
    for twin in (MlpPolicy.load(tmp_path / "policy.pth"), copy.deepcopy(policy)):
        assert np.array_equal(twin.predict(observations, deterministic=True)[0], expected)


@pytest.mark.parametrize(
    "env_id", ["Pendulum-v1", "Acrobot-v1", "InvertedPendulum-v5", "FrozenLake-v1", "LunarLander-v3"]
)
def test_stock_envs_need_no_keyword(env_id):
    model = SafeAdaptivePG("MlpPolicy", make_vec_env(env_id, 2), seed=0).learn(1_000)
    assert model.horizon == gym.spec(env_id).max_episode_steps
    assert model.num_timesteps >= 1_000
    assert model.guarantee.proved
