"""Each kind of action, starting point and network learns a small task whose optimum is known."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.wrappers import TimeLimit
from sb3_contrib import MaskablePPO
from scipy import stats
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from test_inputs import doors
from toy_envs import BATCHES, Recorder, Tagged, recording, reloaded, seen, spaced, tagged

from safepg_gym import SafeAdaptivePG

FALSE_ALARM = 1e-5
IMAGE = spaces.Box(0, 255, (36, 36, 3), np.uint8)


class Matching(gym.Env):
    """Shows which of two targets is wanted, and pays for the share of the action that matches it."""

    gamma, reward_range = 1.0, (0, 1)

    def __init__(self, action_space, targets, observation_space=None):
        self.action_space, self.targets = action_space, np.array(targets)
        self.observation_space = observation_space or spaces.Box(-1, 1, (1,))

    def shown(self, index, space=None):
        space = space or self.observation_space
        if isinstance(space, spaces.Dict):
            return {key: self.shown(index * (key == "image"), part) for key, part in space.items()}
        if space.dtype != np.uint8:
            return np.full(space.shape, 2 * index - 1, np.float32)
        image = np.zeros(space.shape, np.uint8)
        image[:, 18 * index : 18 * index + 18] = 255
        return image

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.index = self.np_random.integers(2)
        return self.shown(self.index), {}

    def step(self, action):
        assert self.action_space.contains(np.asarray(action)), action
        return self.shown(0), float(np.mean(action == self.targets[self.index])), True, False, {}


def matching(*arguments):
    return TimeLimit(Matching(*arguments), 1)


def assert_learns(model, env, episodes=3_000):
    task = env.unwrapped
    loaded = reloaded(model.learn(total_episodes=episodes))
    for index, target in enumerate(task.targets):
        assert np.array_equal(loaded.predict(task.shown(index), deterministic=True)[0], target)


ACTIONS = {
    "MultiDiscrete": (spaces.MultiDiscrete([3, 2], start=[-1, 5]), [[1, 5], [-1, 6]]),
    "a grid of them": (spaces.MultiDiscrete([[2], [3]]), [[[1], [0]], [[0], [2]]]),
    "MultiBinary": (spaces.MultiBinary(3), [[1, 0, 1], [0, 0, 0]]),
    "integer Box": (spaces.Box(-1, 3, (2,), np.int32), [[0, 1], [2, 1]]),
}


@pytest.mark.parametrize("name", ACTIONS)
def test_each_action_space_learns_its_optimum(name):
    env = matching(*ACTIONS[name])
    assert_learns(SafeAdaptivePG(env, update="natural", seed=0), env)


def test_parts_are_drawn_independently_from_their_softmaxes():
    logits = np.array([0.5, -1, 0, 1, 0.2])
    env, options = (
        spaced(action_space=spaces.MultiDiscrete([3, 2])),
        {"theta": np.c_[np.zeros((5, 2)), logits]},
    )
    actions = SafeAdaptivePG(env, policy_kwargs=options, seed=0).predict(np.zeros((6_000, 2)))[0]
    odds = np.outer(np.exp(logits[:3]), np.exp(logits[3:])).ravel()
    assert stats.chisquare(np.bincount(actions @ [2, 1]), 6_000 * odds / odds.sum()).pvalue > FALSE_ALARM


@pytest.mark.parametrize("name", ["MultiDiscrete", "MultiBinary"])
@pytest.mark.parametrize("algorithm", [PPO, MaskablePPO])
def test_from_model_reproduces_an_actor_with_several_parts(name, algorithm):
    space = spaces.MultiDiscrete([3, 2]) if name == "MultiDiscrete" else spaces.MultiBinary(3)
    source = algorithm("MlpPolicy", spaced(action_space=space), policy_kwargs={"net_arch": [4]}, seed=0)
    source.policy.action_net.weight.data *= 100
    model, observations = SafeAdaptivePG.from_model(source, spaced(action_space=space)), torch.randn(30, 2)
    actions = torch.tensor(model.predict(observations.numpy())[0]).float()
    ours, theirs = (each.policy.get_distribution(observations).log_prob(actions) for each in (model, source))
    assert ours.numpy() == pytest.approx(theirs.detach().numpy(), abs=1e-5)


def test_a_maskable_model_is_a_starting_point():
    source = MaskablePPO("MlpPolicy", doors(), policy_kwargs={"net_arch": [4]}, seed=0)
    model = SafeAdaptivePG.from_model(source, doors(), seed=0).learn(1_500)
    assert model.predict([1.0], deterministic=True, action_masks=[False, True, True])[0] == 2
    assert model.history
    with pytest.raises(ValueError, match="Use from_model"):
        SafeAdaptivePG.from_controller(source, doors())


def test_a_rule_is_followed_but_for_epsilon_and_then_improved():
    env = matching(spaces.Discrete(3, start=1), [1, 3])
    model = SafeAdaptivePG.from_controller(lambda _: 1, env, epsilon=0.3, update="natural", seed=0)
    assert model.policy.get_distribution([1.0]).distribution.probs[0] == pytest.approx([0.8, 0.1, 0.1])
    assert "your controller plus random actions with chance 0.3" in str(model.guarantee)
    assert_learns(model, env)


def test_a_rule_keeps_to_the_masks():
    model = SafeAdaptivePG.from_controller(lambda _: 1, doors(), meta_optimizer=Recorder, seed=0)
    first = np.mean([episode.choices[:, 0] for episode in seen(model.learn(total_episodes=500))])
    assert stats.binomtest(round(1_000 * first), 1_000, 2 / 3 * 28 / 29).pvalue > FALSE_ALARM


def test_a_q_network_is_a_rule():
    source, observations = DQN("MlpPolicy", "CartPole-v1", buffer_size=1, seed=1), torch.randn(40, 4).numpy()
    model = reloaded(SafeAdaptivePG.from_controller(source, "CartPole-v1").learn(100))
    assert np.array_equal(*(each.predict(observations, deterministic=True)[0] for each in (model, source)))


@pytest.mark.parametrize("epsilon", [0, 1, "often"])
def test_epsilon_is_a_chance(epsilon):
    with pytest.raises(ValueError, match="epsilon"):
        SafeAdaptivePG.from_controller(lambda _: 0, "CartPole-v1", epsilon=epsilon)


class Squares(BaseFeaturesExtractor):
    def __init__(self, observation_space, features_dim):
        super().__init__(observation_space, features_dim)
        self.layers = torch.nn.Sequential(torch.nn.Linear(1, features_dim), torch.nn.Dropout())

    def forward(self, observations):
        return self.layers(observations) ** 2


class Narrow(ActorCriticPolicy):
    def __init__(self, *arguments, **keywords):
        super().__init__(*arguments, net_arch=[3], **keywords)


SMALL = {"features_extractor_kwargs": {"features_dim": 8}}
NETWORKS = {
    "CnnPolicy": ("CnnPolicy", IMAGE, {}),
    "an image in a Dict": (
        "MultiInputPolicy",
        spaces.Dict(image=IMAGE, speed=spaces.Box(-1, 1, (1,))),
        {"features_extractor_kwargs": {"cnn_output_dim": 8}, "net_arch": []},
    ),
    "an extractor": ("MlpPolicy", None, SMALL | {"features_extractor_class": Squares, "ortho_init": False}),
    "a subclass": (Narrow, None, {}),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_each_of_sb3s_networks_learns_its_optimum(name):
    policy, space, options = NETWORKS[name]
    env, before = matching(spaces.Discrete(3), [2, 0], space), torch.get_rng_state()
    model = SafeAdaptivePG(policy, env, policy_kwargs=options, seed=0)
    assert torch.equal(torch.get_rng_state(), before)
    assert_learns(model, env, 400)
    assert reloaded(model, env, policy_kwargs=options).learn(1).history


@pytest.mark.parametrize("kind", ["single", "callback", "dummy", "subproc"])
@pytest.mark.parametrize("horizon", [None, 2])
def test_a_monitor_that_forbids_early_resets_works(kind, horizon, closed):
    def make():
        return Monitor(tagged((1, 5)), allow_early_resets=False)

    env = closed(BATCHES[kind](make, 2)) if kind in BATCHES else make()
    model = SafeAdaptivePG(env, horizon=horizon, seed=0)
    for _ in range(2):
        assert model.learn(200, (lambda *_: True) if kind == "callback" else None).num_timesteps >= 200


class WithCost(Tagged):
    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward, 0.0, *rest


@pytest.mark.parametrize(
    "make", [WithCost, partial(gym.make, gym.envs.registration.EnvSpec("Cost-v0", WithCost))]
)
def test_a_step_with_six_values_names_the_wrapper(make):
    with pytest.raises(ValueError, match="SafetyGymnasium2Gymnasium"):
        recording(make(), horizon=3).learn(10)


@pytest.mark.parametrize("observed", [spaces.Box(0, 1), spaces.Text(3)])
def test_one_error_lists_all_that_is_missing(observed):
    env = Tagged()
    env.reward_range, env.action_space, env.observation_space = None, spaces.Text(2), observed
    with pytest.raises(ValueError, match="Several things") as caught:
        SafeAdaptivePG(env)
    items = str(caught.value).split("\n- ")[1:]
    wanted = ["observation space"] * isinstance(observed, spaces.Text) + [
        "action space",
        "--horizon",
        "--reward-range",
    ]
    assert [word in item for word, item in zip(wanted, items, strict=True)] == [True] * len(wanted)


def test_a_reward_range_far_from_zero_costs_no_more_with_one_step():
    def first_update(offset):
        env = gym.wrappers.TransformReward(
            matching(spaces.Discrete(2), [1, 1]), lambda reward: reward + offset
        )
        model = SafeAdaptivePG(env, reward_range=(offset, offset + 1), seed=0).learn(total_episodes=200)
        return model.history[0].episodes

    assert first_update(99) <= 1.5 * first_update(0)


def test_frame_skipping_multiplies_a_stock_range():
    from rl_zoo3.wrappers import FrameSkip

    assert SafeAdaptivePG(
        make_vec_env("Acrobot-v1", wrapper_class=partial(FrameSkip, skip=3))
    ).reward_range == (-3, 0)
