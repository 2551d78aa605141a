"""Bad input gets an error that names its cause, early, and leaves the last accepted policy intact."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.wrappers import ClipAction, TimeLimit, TransformReward
from toy_envs import Sabotaged, Tagged, recorder, recording, seen, spaced, tagged

from safepg_gym import SafeAdaptivePG

BAD_SETTINGS = [
    ({"delta": 0}, "delta must lie strictly between 0 and 1"),
    ({"delta": 7}, "delta must lie strictly between 0 and 1"),
    ({"delta": np.nan}, "delta must be a finite number"),
    ({"delta": "small"}, "delta must be a finite number"),
    ({"gamma": 1.5}, "gamma must lie between 0 and 1"),
    ({"horizon": 0}, "horizon must be a whole number"),
    ({"horizon": 2.5}, "horizon must be a whole number"),
    ({"horizon": 10**7}, "horizon must be a whole number from 1 to 1,000,000"),
    ({"reward_range": (1, -1)}, "low below high"),
    ({"reward_range": (-np.inf, 0)}, "reward_range must be a finite number"),
    ({"reward_range": 5}, "reward_range must be a pair"),
    ({"reward_range": "observe"}, "Did you mean 'observed'"),
    ({"return_range": (-1, -1)}, "return_range needs"),
    ({"update": "newton"}, "Unknown update 'newton'"),
    ({"meta_optimizer": "beting"}, "Did you mean 'betting'"),
    ({"meta_optimizer_kwargs": {"tolerence": 1}}, "Did you mean 'tolerance'"),
    ({"meta_optimizer_kwargs": [1]}, "meta_optimizer_kwargs must be a dict"),
    ({"n_jobs": 0}, "n_jobs cannot be 0"),
]
BAD_KEYWORDS = [
    ({"detla": 0.1}, "Did you mean 'delta'"),
    ({"learn_std": True}, "Pass policy_kwargs={'learn_std'"),
    ({"tolerance": 1}, "Pass meta_optimizer_kwargs={'tolerance'"),
    ({"seed": -1}, "seed must be a whole number"),
    ({"stats_window_size": 0}, "stats_window_size must be a whole number"),
]


@pytest.mark.parametrize(("keywords", "message"), BAD_SETTINGS + BAD_KEYWORDS)
def test_the_constructor_and_load_refuse_alike(keywords, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        SafeAdaptivePG("LQG1D-v0", **keywords)
    SafeAdaptivePG("LQG1D-v0").save(tmp_path / "model")
    with pytest.raises(ValueError, match=message):
        SafeAdaptivePG.load(tmp_path / "model", **keywords)


@pytest.mark.parametrize(("keywords", "message"), [each for each in BAD_SETTINGS if len(each[0]) == 1])
def test_a_refused_assignment_changes_nothing(keywords, message):
    model, ((name, value),) = SafeAdaptivePG("LQG1D-v0"), keywords.items()
    before = getattr(model, name)
    with pytest.raises(ValueError, match=message):
        setattr(model, name, value)
    assert getattr(model, name) == before
    assert model.learn(20).num_episodes == 1


def test_numbers_that_yaml_left_as_text_are_read():
    model = SafeAdaptivePG("LQG1D-v0", delta="1e-2", reward_range=["-1e1", 0], policy_kwargs={"std": "5e-1"})
    assert (model.delta, model.reward_range, model.std.tolist()) == (0.01, (-10, 0), [0.5])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"std": 0}, "must be one positive number"),
        ({"std": [1, 1]}, "one for each of the 1 action"),
        ({"std": np.nan}, "std must hold finite numbers"),
        ({"std": 1, "log_std_init": 0}, "Give one of them"),
        ({"theta": [1, 2, 3]}, r"theta must have shape \(1, 2\)"),
        ({"theta": [np.inf, 0]}, "theta must hold finite numbers"),
        ({"sdt": 1}, "Did you mean 'std'"),
        ({"bias": "no"}, "bias must be True or False"),
        ({"net_arch": [8]}, "LinearPolicy has no hidden layers"),
        ({"activation_fn": "tanh"}, "activation_fn must be a class"),
        ({"features": 3}, "features must be a function"),
        ({"features": lambda batch: batch[0]}, "It takes a batch"),
        ({"features": lambda batch: np.zeros((len(batch), 5_000))}, "the limit is 4,096"),
    ],
)
def test_bad_policy_options(options, message):
    with pytest.raises(ValueError, match=message):
        SafeAdaptivePG("LQG1D-v0", policy_kwargs=options)


def rangeless():
    env = tagged()
    env.unwrapped.reward_range = (-np.inf, np.inf)
    return env


@pytest.mark.parametrize(
    ("make", "keywords", "message"),
    [
        (lambda: None, {}, "needs an env"),
        (rangeless, {}, "Pass reward_range="),
        (lambda: TransformReward(gym.make("CartPole-v1"), abs), {}, "the wrapper TransformReward"),
        (lambda: "CliffWalking", {}, "no time limit.*Pass horizon="),
        (lambda: gym.make("LQG1D-v0", max_episode_steps=-1), {}, "no time limit"),
        (lambda: spaced(action_space=spaces.Text(2)), {}, "action space .* is not supported"),
        (lambda: ClipAction(gym.make("LQG1D-v0")), {}, "finite bounds"),
        (lambda: spaced(spaces.Text(3)), {}, "observation space .* is not supported"),
        (lambda: spaced(spaces.Sequence(spaces.Discrete(2))), {}, "observation space .* is not supported"),
        (lambda: "CartPole-v1", {"policy_kwargs": {"std": 1}}, "need Box actions"),
        (lambda: "CartPole-v1", {"policy": "CnnPolicy"}, "SB3 cannot build ActorCriticCnnPolicy"),
        (lambda: "CartPole-v1", {"policy": "MplPolicy"}, "Did you mean 'MlpPolicy'"),
        (lambda: "LQG1D-v0", {"meta_optimizer": "bernstein", "gamma": 1}, "gamma below 1"),
        (lambda: "FrozenLake-v1", {"meta_optimizer": "hoeffding"}, "continuous actions"),
        (
            lambda: spaced(spaces.Box(-np.inf, np.inf, (1,))),
            {"meta_optimizer": "chebyshev"},
            "bounded features",
        ),
        (
            lambda: "LQG1D-v0",
            {"meta_optimizer": "fixed", "update": "natural"},
            'needs meta_optimizer="betting"',
        ),
        (lambda: "Pendulum-v1", {"meta_optimizer": "exact"}, "true_gradient"),
        (lambda: "LQG1D-v0", {"meta_optimizer": "exact", "policy": "MlpPolicy"}, "needs a linear policy"),
        (lambda: spaced(spaces.Box(0, 255, (84, 84, 3), np.uint8)), {}, "21,169 features.*limit is 4,096"),
        (lambda: spaced(spaces.Discrete(10**12)), {}, "limit is 4,096"),
        (lambda: spaced(action_space=spaces.Discrete(2_000)), {}, "from 1 to 1,024"),
        (lambda: TimeLimit(Tagged(), 10**7), {}, "horizon=... shortens it"),
        (
            Tagged,
            {"horizon": 10**6, "policy": "MlpPolicy", "policy_kwargs": {"net_arch": [200]}},
            "shorter horizon",
        ),
    ],
)
def test_a_problem_that_cannot_be_posed_is_refused_at_construction(make, keywords, message):
    with pytest.raises(ValueError, match=message):
        SafeAdaptivePG(env=make(), **keywords)


def paying(value):
    return lambda observation, _, *rest: (observation, value, *rest)


def showing(value):
    return lambda observation, *rest: (observation * value, *rest)


@pytest.mark.parametrize(
    ("fault", "keywords", "message"),
    [
        (paying(3.1), {}, r"reward of 3.09.* lies outside reward_range \(0, 3\)"),
        (paying(-1e-3), {}, "lies outside reward_range"),
        (paying(np.nan), {}, "reward that is NaN or infinite"),
        (paying(np.inf), {"reward_range": "observed"}, "reward that is NaN or infinite"),
        (paying(3.0), {"return_range": (0, 6)}, "lies outside return_range"),
        (showing(np.nan), {}, "observation or feature is NaN"),
        (showing(np.inf), {"policy": "MlpPolicy"}, "observation or feature is NaN"),
    ],
)
@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_bad_number_from_the_env_leaves_the_last_update_and_drops_the_evidence(fault, keywords, message):
    model = recording(Sabotaged(tagged(), fault, at=73), step=0.25, **{"reward_range": (0, 3)} | keywords)
    model.learn(66)
    with pytest.raises(ValueError, match=message):
        model.learn(100)
    assert [record.theta[0, -1] for record in model.history] == [0.25, 0.5]
    assert np.array_equal(model.theta, model.history[-1].theta)
    assert (len(model.abandoned), recorder(model).pending) == (1, [])
    assert all(episode.rewards.tolist() == [1, 2, 3] for episode in seen(model))


def test_a_stock_range_is_checked_against_every_reward():
    env = gym.make("CartPole-v1")
    step = env.unwrapped.step
    env.unwrapped.step = lambda action: paying(2.0)(*step(action))
    with pytest.raises(ValueError, match="reward of 2 lies outside"):
        SafeAdaptivePG(env).learn(100)


def test_an_observed_range_grows_to_hold_the_rewards_and_weakens_the_guarantee():
    model = recording(Sabotaged(tagged(), paying(-50.0), at=200), reward_range="observed")
    assert 3 <= model.learn(150).reward_range[1] < 50
    assert model.learn(150).reward_range[0] <= -50


def test_a_step_that_overflows_is_not_applied():
    model = recording(tagged(), step=np.inf)
    with pytest.raises(ValueError, match="was not applied"):
        model.learn(30)
    assert (model.history, model.theta.tolist()) == ([], [[0, 0, 0]])


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("theta", torch.ones(2, 2), "theta must have shape"),
        ("theta", torch.full((1, 2), torch.nan), "must be finite"),
        ("std", torch.zeros(1), "std positive"),
    ],
)
def test_bad_weights_are_refused_whole(name, value, message):
    model = SafeAdaptivePG("LQG1D-v0")
    with pytest.raises(ValueError, match=message):
        model.set_parameters(
            {"policy": {"theta": torch.ones(1, 2), "std": torch.full((1,), 2)} | {name: value}}
        )
    assert (model.theta.tolist(), model.std.tolist()) == ([[0, 0]], [1])


@pytest.mark.parametrize(
    ("make", "message"), [(lambda: "CartPole-v1", "spaces do not match"), (Tagged, "no time limit")]
)
def test_a_refused_env_leaves_the_old_one_and_its_evidence(make, message):
    model = recording(tagged()).learn(6)
    env = model.get_env()
    with pytest.raises(ValueError, match=message):
        model.set_env(make())
    assert (model.get_env(), len(recorder(model).pending)) == (env, 2)


@pytest.mark.parametrize(
    "keywords",
    [{"total_timesteps": -1}, {"total_episodes": 0.5}, {"total_timesteps": np.nan}, {"log_interval": -1}],
)
def test_bad_arguments_of_learn(keywords):
    with pytest.raises(ValueError, match=f"{next(iter(keywords))} must be a"):
        SafeAdaptivePG("LQG1D-v0").learn(**keywords)


@pytest.mark.parametrize(
    ("observation", "message"),
    [
        (np.zeros(3), r"Give one of shape \(2,\)"),
        ((np.zeros(2), {}), "pair that reset returns"),
        ([np.nan, 0], "NaN"),
    ],
)
def test_bad_observations_in_predict(observation, message):
    with pytest.raises(ValueError, match=message):
        SafeAdaptivePG(tagged()).predict(observation)
