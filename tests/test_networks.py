"""Trained hidden layers, and the defaults that come with them."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.wrappers import TimeLimit, TransformObservation
from judge import Copies, Judge
from toy_envs import reloaded

from safepg_gym import SafeAdaptivePG, blas
from safepg_gym.core.network import Network
from safepg_gym.propose import network
from safepg_gym.propose.critic import Adam
from safepg_gym.propose.planner import Planner
from safepg_gym.propose.value import tanh_network


class Bump(gym.Env):
    """The best action is a bump in the observation, which is far from zero. The best return is 0."""

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (1,)), spaces.Box(-1, 1, (1,))
    gamma, reward_range = 1.0, (-1, 0)

    @staticmethod
    def reward(observations, actions):
        return -np.minimum((actions - np.cos(observations - 50) / 2) ** 2, 1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.shown = np.float32([self.np_random.uniform(47, 53)])
        return self.shown, {}

    def step(self, action):
        return self.shown, self.reward(self.shown, action).item(), True, False, {}


def true_return(model, record=None):
    if record:
        model.policy.assign(
            model.policy.view()._replace(theta=record.theta, std=record.std, hidden=record.hidden)
        )
    observations = np.linspace(47, 53, 301)[:, None]
    noise, weights = np.polynomial.hermite_e.hermegauss(61)
    means = model.policy.get_distribution(observations).distribution.mean.numpy()
    return (
        Bump.reward(observations, (means + model.std * noise).clip(-1, 1)).mean(axis=0)
        @ weights
        / weights.sum()
    )


def bump_model(**options):
    return SafeAdaptivePG(
        "MlpPolicy", TimeLimit(Bump(), 1), policy_kwargs={"net_arch": [4, 4]} | options, seed=0
    )


def test_all_layers_move_and_every_update_gains(monkeypatch):
    directions = Planner._directions  # the last is the network's, where there is one
    monkeypatch.setattr(Planner, "_directions", lambda *arguments: directions(*arguments)[-1:])
    model = bump_model()
    model.return_range = "observed"
    returns = [true_return(model)]
    loaded = reloaded(model.learn(total_episodes=3_000))
    assert np.array_equal(*(each.predict([49.0], deterministic=True)[0] for each in (model, loaded)))
    assert not model.ledger.of("weights set") + model.ledger.of("env changed")
    first, last = model.history[0], model.history[-1]
    assert not any(map(np.array_equal, first.hidden, last.hidden))
    returns += [true_return(loaded, record) for record in model.history]
    assert np.diff(returns).min() > 0
    assert returns[-1] > returns[0] / 4


def test_pytorch_plans_on_one_thread_and_gets_its_threads_back(monkeypatch, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(3)
    seen, solve = set(), network._solve
    monkeypatch.setattr(network, "_solve", lambda *given: seen.add(torch.get_num_threads()) or solve(*given))
    model = bump_model()
    model.return_range = "observed"
    model.learn(total_episodes=1_000)
    assert (seen, torch.get_num_threads()) == ({1}, 3)


def test_the_benchmarks_judge_replays_the_hidden_layers_too():
    trained, twin = bump_model().learn(total_episodes=400), bump_model()
    assert not twin.policy.view().shares_network(trained.policy.view())
    Judge(Copies(Bump, 2), gamma=1).replay(twin, trained.history)
    assert twin.policy.view().same_as(trained.policy.view())


def test_a_network_can_stay_frozen():
    model = bump_model(learn_network=False)
    before = [each.clone() for each in model.policy.hidden]
    assert model.learn(total_episodes=400).history
    assert all(map(torch.equal, before, model.policy.hidden))


@pytest.mark.parametrize("activation", [torch.nn.Tanh, torch.nn.ELU])
def test_the_jacobian_and_its_transpose_are_those_of_the_network(activation):
    generator = torch.Generator().manual_seed(0)

    def random(*shape):
        return torch.randn(shape, generator=generator, dtype=torch.float64)

    weights, inputs = [random(4, 3), random(5, 5), random(2, 8)], random(7, 2)
    change, pulls = [random(1, *each.shape) for each in weights], random(1, 7, 2)

    def outputs(first, second, theta):
        hidden = activation()(
            activation()(inputs @ first[:, :-1].T + first[:, -1]) @ second[:, :-1].T + second[:, -1]
        )
        return torch.cat([inputs, hidden, torch.ones(7, 1)], dim=1) @ theta.T

    linearised = network._Linearised(Network(2, np.tanh, activation), weights[:2], weights[2], inputs)
    _, expected = torch.autograd.functional.jvp(outputs, tuple(weights), tuple(each[0] for each in change))
    assert linearised.forward(change)[0].numpy() == pytest.approx(expected.numpy())
    _, expected = torch.autograd.functional.vjp(outputs, tuple(weights), pulls[0])
    for ours, theirs in zip(linearised.backward(pulls), expected, strict=True):
        assert ours[0].numpy() == pytest.approx(theirs.numpy())


@pytest.mark.parametrize(
    ("make", "update", "learns_std"),
    [
        (lambda: SafeAdaptivePG("LQG1D-v0"), "coordinate", False),
        (lambda: SafeAdaptivePG("Pendulum-v1"), "coordinate", False),
        (lambda: SafeAdaptivePG("CartPole-v1"), "natural", False),
        (lambda: SafeAdaptivePG("MlpPolicy", "LQG1D-v0"), "natural", True),
        (lambda: SafeAdaptivePG("MlpPolicy", "LQG1D-v0", meta_optimizer="fixed"), "coordinate", False),
        (
            lambda: SafeAdaptivePG("MlpPolicy", "LQG1D-v0", policy_kwargs={"learn_std": False}),
            "natural",
            False,
        ),
        (lambda: SafeAdaptivePG.from_controller(np.negative, "LQG1D-v0", 0.1), "coordinate", True),
    ],
)
def test_defaults(make, update, learns_std):
    model = reloaded(make())
    assert (model.update, model.policy.learn_std) == (update, learns_std)


def test_a_controllers_noise_never_rises():
    def wider_is_better():
        env = Bump()
        env.reward = lambda _, actions: -1 + np.minimum(4 * actions**2, 1)
        return TimeLimit(env, 1)

    free = SafeAdaptivePG(wider_is_better(), policy_kwargs={"std": 0.2, "learn_std": True}, seed=0)
    capped = SafeAdaptivePG.from_controller(lambda _: 0.0, wider_is_better(), 0.2, seed=0)
    for model, rises in ((free, True), (capped, False)):
        assert any(record.std > 0.2 for record in model.learn(total_episodes=1_500).history) == rises


def test_an_input_far_from_zero_learns_as_the_centred_one_does():
    env = TransformObservation(gym.make("LQG1D-v0"), lambda state: state / 2 + 20, spaces.Box(19, 21, (1,)))
    model = SafeAdaptivePG(env, seed=0).learn(total_episodes=1_000)
    ((gain, intercept),) = model.theta
    assert model.update == "coordinate"
    assert env.unwrapped.true_return([[gain / 2, 20 * gain + intercept]]) > -12.14 + 0.8 * (12.14 - 9.56)


def test_a_budget_that_is_too_small_is_named_early_and_once(recwarn):
    model = SafeAdaptivePG("LQG1D-v0", reward_range=(-400, 0), seed=0)
    steps = []
    model.learn(20_000, lambda *_: steps.append(len(recwarn)) or True).learn(2_000)
    (warning,) = (each for each in recwarn if "too few for an update" in str(each.message))
    assert "a tighter return_range" in str(warning.message)
    assert steps[4_000] == steps[-1]
    assert "more episodes (most likely" in model.stop_reason


def test_a_network_too_large_to_train_is_refused():
    with pytest.raises(ValueError, match=r"5,000 units.*'learn_network': False"):
        bump_model(net_arch=[1_000] * 5)


def test_the_critics_gradient_and_steps_are_those_of_pytorch():
    rng = np.random.default_rng(0)
    layers = [rng.normal(size=shape) for shape in ((4, 3), (5, 5), (1, 6))]
    inputs, targets = rng.normal(size=(9, 2)).astype(np.float32), rng.normal(size=9).astype(np.float32)
    ours, weights = Adam(layers, 0.01), [torch.tensor(each, requires_grad=True) for each in layers]
    theirs = torch.optim.Adam(weights, 0.01)
    for _ in range(5):
        values = torch.tensor(inputs).double()
        for depth, each in enumerate(weights):
            values = (values.tanh() if depth else values) @ each[:, :-1].T + each[:, -1]
        assert tanh_network(ours.layers, inputs) == pytest.approx(values.detach().numpy()[:, 0], abs=1e-4)
        theirs.zero_grad()
        (values[:, 0] - torch.tensor(targets)).square().mean().backward()
        theirs.step()
        ours.step(inputs, targets)
        for found, each in zip(ours.gradients, weights, strict=True):
            assert found == pytest.approx(each.grad.numpy(), abs=1e-4)


def test_features_are_those_of_the_policy_at_every_step():
    policy, observations = bump_model().policy, np.linspace(47, 53, 2_500)[:, None]
    expected = np.ones((policy.head.features.size, len(observations)))
    policy.head.features.fill(observations, expected)
    stale = expected.T.copy()
    stale[:, 1:-1] = 0
    assert policy.network().features(policy.view().hidden, stale) == pytest.approx(expected.T)


def test_a_hidden_weight_that_is_set_by_hand_becomes_the_baseline():
    model = bump_model().learn(total_episodes=400)
    assert model.guarantee.updates
    model.policy.hidden[0][0, 0] += 0.1
    assert (model.guarantee.baseline, model.guarantee.updates) == ("the weights that were set by hand", 0)


@pytest.mark.parametrize("envs", [1, 256])
def test_only_a_large_product_limits_blas(envs, monkeypatch):
    calls, one_thread = [], blas.one_thread
    monkeypatch.setattr(blas, "one_thread", lambda: calls.append(1) or one_thread())
    model = SafeAdaptivePG("MlpPolicy", "Pendulum-v1", seed=0)
    observations = np.random.default_rng(0).uniform(-1, 1, (envs, 3))
    model.policy.view().theta[...] = 0.01
    calls.clear()
    actions = model.predict(observations, deterministic=True)[0]
    assert len(calls) == (envs > 1)
    assert actions[-1] == pytest.approx(model.predict(observations[-1], deterministic=True)[0])
