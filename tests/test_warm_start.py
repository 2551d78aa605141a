"""``from_model`` and ``from_controller`` begin as exactly what they were given."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from sb3_contrib import TRPO, RecurrentPPO
from stable_baselines3 import A2C, DQN, PPO, SAC, TD3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize
from toy_envs import Recorder, reloaded, seen, spaced, tagged

from safepg_gym import SafeAdaptivePG, freeze_normalizer
from safepg_gym.facts.spaces import sample_observations

RECORDING = {"meta_optimizer": Recorder, "seed": 0}


def trained(algorithm, env, policy="MlpPolicy", **policy_kwargs):
    options = {"n_steps": 32} if algorithm is A2C else {"n_steps": 32, "batch_size": 32}
    model = algorithm(policy, env, seed=0, policy_kwargs=policy_kwargs, **options).learn(64)
    # A short run leaves the last layer near 0, where any two policies agree.
    with torch.no_grad():
        for name, weights in model.policy.named_parameters():
            if name.startswith(("action_net", "log_std")):
                weights.normal_(0, 0.3)
    return model


def distribution(model, observations):
    if not isinstance(model, SafeAdaptivePG):
        observations = model.policy.obs_to_tensor(observations)[0]
    with torch.no_grad():
        found = model.policy.get_distribution(observations).distribution
    return (found.probs if hasattr(found, "probs") else torch.cat([found.mean, found.stddev])).numpy()


def assert_starts_as(source, improver, env, normalize=lambda observations: observations):
    observations = sample_observations(improver.observation_space, 50)
    expected = distribution(source, normalize(observations))
    for each in (improver, reloaded(improver, env)):
        assert distribution(each, observations) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("algorithm", [PPO, A2C, TRPO])
@pytest.mark.parametrize("env_id", ["Pendulum-v1", "CartPole-v1"])
@pytest.mark.parametrize("normalized", [False, True])
def test_from_model_has_the_sources_action_distribution(algorithm, env_id, normalized):
    env = VecNormalize(make_vec_env(env_id), clip_obs=2.0) if normalized else make_vec_env(env_id)
    source = trained(algorithm, env)
    improver = SafeAdaptivePG.from_model(source, env_id)
    assert_starts_as(source, improver, env_id, env.normalize_obs if normalized else np.asarray)


DICT = spaces.Dict({"b": spaces.Discrete(3), "a": spaces.Box(-1, 1, (2,))})


@pytest.mark.parametrize(
    ("make", "keywords"),
    [
        (partial(spaced, action_space=spaces.Box(np.float32([0, -3]), np.float32([5, 1]))), {}),
        (partial(spaced, spaces.Box(-1, 1, (2, 3)), spaces.Box(0, 1, (2, 2))), {"net_arch": []}),
        (spaced, {"activation_fn": torch.nn.ReLU, "net_arch": {"pi": [7, 6, 5], "vf": [4]}}),
        (spaced, {"activation_fn": torch.nn.ELU, "share_features_extractor": False}),
        (partial(spaced, spaces.Discrete(5), spaces.Discrete(3)), {}),
        (partial(spaced, DICT), {"policy": "MultiInputPolicy"}),
        (partial(spaced, spaces.Box(0, 255, (36, 36, 3), np.uint8)), {"policy": "CnnPolicy"}),
        (lambda: VecFrameStack(make_vec_env(spaced), 3), {}),
    ],
    ids=["asymmetric box", "linear", "ReLU", "ELU", "Discrete", "Dict", "image", "frame stack"],
)
def test_from_model_takes_any_plain_actor(make, keywords):
    source = trained(PPO, make(), **keywords)
    improver = SafeAdaptivePG.from_model(source, make(), **RECORDING)
    assert_starts_as(source, improver, make())
    assert len(seen(improver.learn(total_episodes=3))) == 3


@pytest.mark.parametrize(
    ("space", "keywords", "keys"),
    [(None, {"activation_fn": torch.nn.ELU}, None), (DICT, {"policy": "MultiInputPolicy"}, ["a"])],
)
def test_an_actor_that_runs_in_pytorch_keeps_its_normalisation(space, keywords, keys):
    env = VecNormalize(make_vec_env(partial(spaced, space)), norm_obs_keys=keys)
    source = trained(PPO, env, **keywords)
    assert_starts_as(
        source, SafeAdaptivePG.from_model(source, spaced(space)), spaced(space), env.normalize_obs
    )


def test_from_model_uses_the_envs_own_frozen_normaliser_once():
    env = VecNormalize(make_vec_env("Pendulum-v1"))
    source = trained(PPO, env)
    with pytest.warns(UserWarning, match="now frozen"):
        SafeAdaptivePG.from_model(source, env)
    for each in (source, reloaded(source)):
        assert_starts_as(source, SafeAdaptivePG.from_model(each, env), env)


def test_from_model_refuses_missing_or_different_normalisation():
    source = trained(PPO, VecNormalize(make_vec_env("Pendulum-v1")))
    with pytest.raises(ValueError, match="statistics are not in its file"):
        SafeAdaptivePG.from_model(reloaded(source), "Pendulum-v1")
    with pytest.raises(ValueError, match="normalises observations otherwise"):
        SafeAdaptivePG.from_model(source, VecNormalize(make_vec_env("Pendulum-v1"), training=False))


@pytest.mark.parametrize("activation", [torch.nn.Tanh, torch.nn.ELU])
def test_the_source_and_the_improver_do_not_move_each_other(activation):
    source = trained(PPO, VecNormalize(make_vec_env("LQG1D-v0")), activation_fn=activation)
    improver = SafeAdaptivePG.from_model(source, "LQG1D-v0", meta_optimizer_kwargs={"step": 0.1}, **RECORDING)
    observations = sample_observations(improver.observation_space, 5)
    ours = distribution(improver, observations)
    theirs = distribution(source.learn(64), observations)
    assert np.array_equal(distribution(improver, observations), ours)
    assert improver.learn(total_episodes=10).history
    assert np.array_equal(distribution(source, observations), theirs)


@pytest.mark.parametrize(("env_id", "gamma"), [("CartPole-v1", 0.95), ("LQG1D-v0", 0.9)])
def test_from_model_keeps_the_sources_discount_unless_the_env_has_one(env_id, gamma):
    assert SafeAdaptivePG.from_model(PPO("MlpPolicy", env_id, gamma=0.95), env_id).gamma == gamma


def test_from_model_improves_a_linear_actor_by_its_true_return():
    env = gym.make("LQG1D-v0")
    improver = SafeAdaptivePG.from_model(
        PPO("MlpPolicy", env, policy_kwargs={"net_arch": []}, seed=0), env, seed=0
    )
    start = improver.theta
    weights = [start, *(record.theta for record in improver.learn(total_episodes=2_000).history)]
    assert len(weights) > 1
    assert (np.diff([env.unwrapped.true_return(theta, improver.std) for theta in weights]) > 0).all()


@pytest.mark.parametrize(
    ("make", "env_id", "message"),
    [
        (lambda: SAC("MlpPolicy", "Pendulum-v1", buffer_size=1), "Pendulum-v1", "Use from_controller"),
        (lambda: PPO("MlpPolicy", "Pendulum-v1", use_sde=True), "Pendulum-v1", "Use from_controller"),
        (lambda: DQN("MlpPolicy", "CartPole-v1", buffer_size=1), "CartPole-v1", "plain Gaussian or softmax"),
        (lambda: RecurrentPPO("MlpLstmPolicy", "CartPole-v1"), "CartPole-v1", "plain Gaussian or softmax"),
        (lambda: PPO("MlpPolicy", "CartPole-v1"), "Pendulum-v1", "The model acts in"),
        (lambda: PPO("MlpPolicy", "LQG1D-v0"), "Pendulum-v1", "The model observes"),
    ],
)
def test_from_model_refuses_what_it_cannot_reproduce(make, env_id, message):
    with pytest.raises(ValueError, match=message):
        SafeAdaptivePG.from_model(make(), env_id)


def damper(observation):
    return -0.2 * observation[2]


class Proportional:
    def __init__(self, gain):
        self.gain = gain

    def __call__(self, observation):
        return [self.gain * observation[1]]


def off_policy(algorithm, env="Pendulum-v1"):
    return algorithm("MlpPolicy", env, buffer_size=1, policy_kwargs={"net_arch": [8]}, seed=0)


@pytest.mark.parametrize(
    "make",
    [
        lambda: damper,
        lambda: lambda observation: np.array([[0.3, -1.0, 0.1]]) @ observation,
        lambda: Proportional(0.5),
        lambda: off_policy(SAC),
        lambda: off_policy(TD3),
        lambda: off_policy(SAC).predict,
        lambda: PPO("MlpPolicy", "Pendulum-v1", use_sde=True),
        lambda: SafeAdaptivePG("Pendulum-v1", policy_kwargs={"theta": [[0.1, 0.2, 0, 0.3]]}),
    ],
    ids=["function", "lambda", "object", "SAC", "TD3", "predict", "gSDE", "ours"],
)
def test_the_mean_is_the_controller_plus_a_correction_before_and_after_a_file(make):
    controller = make()
    model = SafeAdaptivePG.from_controller(
        controller, "Pendulum-v1", std=0.1, horizon=5, meta_optimizer_kwargs={"step": 0.125}, **RECORDING
    )
    observations = sample_observations(model.observation_space, 20)
    source = getattr(controller, "__self__", controller)
    if hasattr(source, "predict"):
        expected = source.predict(observations, deterministic=True)[0]
    else:
        expected = np.reshape([controller(each) for each in observations], (-1, 1))
    assert model.predict(observations, deterministic=True)[0] == pytest.approx(expected, abs=1e-6)
    loaded = reloaded(model.learn(total_episodes=12), "Pendulum-v1")
    corrected = (expected + 0.125).clip(-2, 2)
    assert loaded.predict(observations, deterministic=True)[0] == pytest.approx(corrected, abs=1e-6)
    assert (len(loaded.learn(total_episodes=8).history), loaded.abandoned) == (2, [])


def test_the_env_gets_the_controllers_action_plus_the_recorded_noise():
    env = tagged()
    model = SafeAdaptivePG.from_controller(Proportional(0.25), env, std=0.01, **RECORDING).learn(9)
    assert len(seen(model)) == 3
    for episode in seen(model):
        expected = np.array([[0], [0.25], [0.5]]) + 0.01 * episode.choices
        assert np.array(env.unwrapped.actions[episode.tag]) == pytest.approx(expected, abs=1e-6)


def test_a_controller_keeps_the_normalisation_of_its_training():
    env = freeze_normalizer(VecNormalize(make_vec_env("Pendulum-v1")), 200, seed=0)
    source, observations = off_policy(SAC, env), sample_observations(env.observation_space, 9)
    model = reloaded(SafeAdaptivePG.from_controller(source, "Pendulum-v1", std=0.1))
    expected = source.predict(env.normalize_obs(observations), deterministic=True)[0]
    assert model.predict(observations, deterministic=True)[0] == pytest.approx(expected, abs=1e-6)


def test_from_controller_improves_a_weak_gain_by_its_true_return():
    env = gym.make("LQG1D-v0")
    model = SafeAdaptivePG.from_controller(lambda state: -0.1 * state, env, std=0.5, seed=0)
    policies = [(0, 0.5), *((each.theta, each.std) for each in model.learn(total_episodes=1_500).history)]
    returns = [env.unwrapped.true_return(np.add([[-0.1, 0]], theta), std) for theta, std in policies]
    assert np.diff(returns).min() > 0


@pytest.mark.parametrize(
    ("controller", "env_id", "std", "message"),
    [
        (np.ones((1, 3)), "Pendulum-v1", 0.1, "For a gain K"),
        (lambda observation: observation, "Pendulum-v1", 0.1, "returned 3 numbers"),
        (damper, "Pendulum-v1", None, "needs std"),
        (damper, "Pendulum-v1", 0, "positive"),
        (damper, "CartPole-v1", 0.1, "need Box actions"),
        (damper, "CartPole-v1", None, r"must lie in Discrete\(2\)"),
    ],
)
def test_from_controller_refuses(controller, env_id, std, message):
    with pytest.raises(ValueError, match=message):
        SafeAdaptivePG.from_controller(controller, env_id, std)


def test_a_controller_that_gives_nan_moves_nothing():
    env = tagged()
    with pytest.raises(ValueError, match="controller's action is NaN"):
        SafeAdaptivePG.from_controller(lambda _: np.nan, env, std=0.1).learn(10)
    assert env.unwrapped.steps == 0
