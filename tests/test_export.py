"""SB3's recipes for ONNX and TorchScript give ``predict``'s actions."""

import io

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
from toy_envs import reloaded, spaced

from safepg_gym import SafeAdaptivePG
from safepg_gym.facts.spaces import map_arrays, sample_observations, select

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
IMAGE = spaces.Box(0, 255, (36, 36, 3), np.uint8)


class Deterministic(torch.nn.Module):
    def __init__(self, policy):
        super().__init__()
        self.policy = policy

    def forward(self, observation):
        return self.policy(observation, deterministic=True)


def normalized_ppo(**options):
    env = VecNormalize(make_vec_env("Pendulum-v1"), clip_obs=1.5)
    return PPO("MlpPolicy", env, n_steps=32, batch_size=32, policy_kwargs=options, seed=0).learn(32)


MODELS = {
    "Gaussian": lambda: SafeAdaptivePG("MlpPolicy", "Pendulum-v1", seed=0),
    "softmax": lambda: SafeAdaptivePG("FrozenLake-v1"),
    "MultiDiscrete": lambda: SafeAdaptivePG(spaced(action_space=spaces.MultiDiscrete([3, 2], start=[1, 0]))),
    "integer Box": lambda: SafeAdaptivePG(spaced(action_space=spaces.Box(0, 5, (2, 2), np.int64))),
    "Dict": lambda: SafeAdaptivePG(
        spaced(spaces.Dict(a=spaces.Discrete(3, start=2), b=spaces.Box(0, 1, (2, 2))))
    ),
    "CnnPolicy": lambda: SafeAdaptivePG("CnnPolicy", spaced(IMAGE), seed=0),
    "from_model": lambda: SafeAdaptivePG.from_model(normalized_ppo(), "Pendulum-v1"),
    "an actor": lambda: SafeAdaptivePG.from_model(normalized_ppo(activation_fn=torch.nn.ELU), "Pendulum-v1"),
    "SAC": lambda: SafeAdaptivePG.from_controller(
        SAC("MlpPolicy", "Pendulum-v1", buffer_size=1), "Pendulum-v1", 0.1
    ),
    "DQN": lambda: SafeAdaptivePG.from_controller(
        DQN("MlpPolicy", "FrozenLake-v1", buffer_size=1), "FrozenLake-v1"
    ),
}


def example(name):
    """The model with random weights, some observations, and its actions."""
    model = MODELS[name]()
    model.policy.theta += torch.tensor(np.random.default_rng(0).normal(0, 0.5, model.theta.shape))
    model, observations = reloaded(model), sample_observations(model.observation_space, 12)
    return model, observations, model.predict(observations, deterministic=True)[0]


@pytest.mark.parametrize("name", MODELS)
def test_calling_the_policy_and_torchscript(name):
    model, observations, expected = example(name)
    module, tensors = Deterministic(model.policy).eval(), map_arrays(torch.tensor, observations)
    file = io.BytesIO()
    traced = torch.jit.trace(module, (map_arrays(torch.tensor, select(observations, slice(1))),))
    torch.jit.save(torch.jit.freeze(traced), file)
    for each in (module, torch.jit.load(io.BytesIO(file.getvalue()))):
        actions, values, log_probs = each(tensors)
        assert actions.numpy() == pytest.approx(expected, abs=1e-4)
        assert (values.shape, log_probs.shape) == ((12, 1), (12,))


@pytest.mark.parametrize("name", ["Gaussian", "softmax", "MultiDiscrete", "CnnPolicy", "SAC"])
def test_onnx(name, tmp_path):
    model, observations, expected = example(name)
    path, dummy = tmp_path / "model.onnx", torch.tensor(observations[:1])
    torch.onnx.export(Deterministic(model.policy), dummy, path, opset_version=17, input_names=["input"])
    session = onnxruntime.InferenceSession(path)
    actions = [session.run(None, {"input": each[None]})[0][0] for each in observations]
    assert np.array(actions) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("make", "role"),
    [
        (lambda: SafeAdaptivePG.from_controller(np.negative, "LQG1D-v0", std=1), "controller"),
        (lambda: SafeAdaptivePG("LQG1D-v0", policy_kwargs={"features": np.sin}), "feature function"),
    ],
)
def test_python_code_says_why_it_cannot_be_exported(make, role):
    with pytest.raises(ValueError, match=f"{role} is Python code"):
        make().policy(torch.zeros(1, 1))
