"""What scripts do because PPO allows it: images in either layout, and its policy's options and methods."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv, VecTransposeImage
from toy_envs import reloaded, spaced

from safepg_gym import SafeAdaptivePG
from safepg_gym.facts.spaces import map_arrays, sample_observations, select

IMAGE, SMALL = (spaces.Box(0, 255, shape, np.uint8) for shape in [(36, 40, 3), (4, 5, 3)])
KINDS = {
    "CnnPolicy": IMAGE,
    "MultiInputPolicy": spaces.Dict(image=IMAGE, speed=spaces.Box(-1, 1, (1,))),
    "LinearPolicy": SMALL,
}


@pytest.mark.parametrize("trained_on", ["last", "first"])
@pytest.mark.parametrize("policy", KINDS)
def test_an_image_may_have_its_channels_first_or_last(policy, trained_on):
    envs = {"last": DummyVecEnv([lambda: spaced(KINDS[policy])])}
    envs["first"] = VecTransposeImage(envs["last"])
    batches = {"last": sample_observations(KINDS[policy], 3)}
    batches["first"] = envs["first"].transpose_observations(batches["last"])
    model, other = SafeAdaptivePG(policy, envs[trained_on], seed=0), ({*envs} - {trained_on}).pop()
    model.policy.theta += torch.tensor(np.random.default_rng(0).normal(0, 1e-4, model.theta.shape))
    expected = model.predict(batches[trained_on], deterministic=True)[0]
    assert len(np.unique(expected)) == 3

    model = reloaded(model, envs[other]).learn(4)
    exact = pytest.approx(expected, rel=1e-3, abs=1e-8)
    assert model.predict(batches[other], deterministic=True)[0] == exact
    assert model.policy(map_arrays(torch.tensor, batches[other]), deterministic=True)[0].numpy() == exact
    assert model.predict(select(batches[other], 0))[0].shape == (1,)


def test_an_image_of_another_size_is_still_refused():
    model = SafeAdaptivePG(spaced(SMALL))
    with pytest.raises(ValueError, match="An observation has shape"):
        model.predict(np.zeros((3, 5, 4), np.uint8))
    with pytest.raises(ValueError, match="spaces do not match"):
        model.set_env(spaced(IMAGE))


@pytest.mark.parametrize(
    ("policy", "space", "options"),
    [
        ("MlpPolicy", IMAGE, {}),
        ("MultiInputPolicy", spaces.Dict(image=spaces.Box(0, 1, (3, 40, 40))), {"normalize_images": False}),
    ],
)
def test_an_image_with_too_many_pixels_goes_through_sb3s_network(policy, space, options):
    model = SafeAdaptivePG(policy, spaced(space), policy_kwargs=options).learn(10)
    assert model.theta.shape == (1, 64 + 1)


@pytest.mark.parametrize("seed", range(3))
def test_the_rounding_of_a_wide_layer_is_not_taken_for_another_function(seed):
    env = spaced(spaces.Box(0, 255, (96, 96, 3), np.uint8))
    model = SafeAdaptivePG("MlpPolicy", env, seed=seed).learn(4)
    model.policy.head.features.custom.policy.mlp_extractor.policy_net[-2].bias += 0.01
    with pytest.raises(ValueError, match="feature function is not the one"):
        model.learn(4)


@pytest.mark.parametrize("name", ["use_beta", "squash_mean_actions"])
def test_ppos_options_for_its_noise_are_ignored_with_a_warning(name):
    with pytest.warns(UserWarning, match=f"ignores use_sde, {name}"):
        model = SafeAdaptivePG("MlpPolicy", spaced(), use_sde=True, policy_kwargs={name: True})
    model.policy.reset_noise(1)
    assert model.predict([0, 0])[0] != model.predict([0, 0])[0]


def test_weights_picked_by_ppos_names_warn_that_none_was_loaded():
    with pytest.warns(UserWarning, match="Nothing was loaded.*theta"):
        SafeAdaptivePG(spaced()).policy.load_state_dict({"action_net.bias": torch.ones(1)}, strict=False)


def test_a_compiled_policy_learns_and_reloads():
    model = SafeAdaptivePG("LQG1D-v0", seed=0)
    model.policy = torch.compile(model.policy)
    assert model.learn(total_episodes=500).history
    assert np.array_equal(reloaded(model).theta, model.history[-1].theta)
