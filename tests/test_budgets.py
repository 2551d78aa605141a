"""What ``learn`` spends, and what carries from one call to the next."""

from functools import partial

import gymnasium as gym
import pytest
from gymnasium.wrappers import TransformReward
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from toy_envs import BATCHES, recorder, recording, seen, tagged

from safepg_gym import SafeAdaptivePG


@pytest.mark.parametrize("n_envs", [1, 4])
def test_a_budget_too_small_for_any_update_is_kept_and_explained(n_envs):
    env = BATCHES["dummy"](partial(tagged, (7, 19)), n_envs)
    options = {"batch_size": 1_000_000}
    model = SafeAdaptivePG(env, meta_optimizer="bernstein", meta_optimizer_kwargs=options, seed=0).learn(
        1_000
    )
    assert model.num_timesteps == sum(each.unwrapped.steps for each in env.envs)
    assert 1_000 <= model.num_timesteps < 1_000 + n_envs * 19
    assert (model.history, model.theta.tolist()) == ([], [[0, 0]])
    assert "no update: the budget is spent. One needs about" in model.stop_reason


def test_the_default_method_says_why_it_made_no_update():
    assert "no update: the budget is spent" in SafeAdaptivePG("LQG1D-v0", seed=0).learn(40).stop_reason


@pytest.mark.parametrize(
    ("budget", "episodes"),
    [
        ({"total_timesteps": 0}, 0),
        ({"total_timesteps": 41}, 3),
        ({"total_timesteps": 1e3}, 50),
        ({"total_episodes": 13}, 13),
        ({"total_timesteps": 100, "total_episodes": 3}, 3),
    ],
)
@pytest.mark.parametrize("wrap", [lambda env: env, Monitor], ids=["compiled", "stepping"])
def test_the_first_budget_to_run_out_ends_the_call(budget, episodes, wrap):
    model = recording(wrap(gym.make("LQG1D-v0"))).learn(**budget)
    assert (model.num_episodes, model.num_timesteps, len(seen(model))) == (episodes, 20 * episodes, episodes)


def test_counters_restart_as_in_sb3_while_history_counts_the_whole_run():
    model = recording(tagged(), step=0.1).learn(30).learn(30)
    assert (model.num_timesteps, model.num_episodes) == (30, 10)
    model.learn(30, reset_num_timesteps=False)
    assert (model.num_timesteps, model.num_episodes) == (60, 20)
    assert [(each.episodes, each.timesteps) for each in model.history] == [(10, 30), (20, 60), (30, 90)]


@pytest.mark.parametrize("n_envs", [1, 3])
def test_short_calls_fill_one_batch(n_envs):
    model = recording(BATCHES["dummy"](partial(tagged, (1, 9)), n_envs), batch=40, step=0.1)
    while len(seen(model)) < 40:
        evaluate_policy(model.learn(1), model.get_env(), n_envs)
    assert (len(model.history), model.abandoned) == (1, [])


def test_many_short_calls_learn_the_default_method_to_the_optimum():
    env = gym.make("LQG1D-v0")
    model = SafeAdaptivePG(env, seed=0)
    for _ in range(400):
        model.learn(total_episodes=10)
    start, best = (env.unwrapped.true_return([[gain]]) for gain in (0.0, -0.6))
    assert env.unwrapped.true_return(model.theta) > start + 0.8 * (best - start)


def test_learning_that_might_never_end_needs_a_budget():
    with pytest.raises(ValueError, match="Pass total_timesteps or total_episodes"):
        SafeAdaptivePG("LQG1D-v0", meta_optimizer="fixed").learn()


def scaled(scale=1.0):
    return TransformReward(tagged(), lambda reward: scale * reward)


def set_weights(model, _):
    model.set_parameters({"policy": {"theta": model.policy.theta + 1}}, exact_match=False)


CHANGES = {
    "set_env": lambda model, _: model.set_env(scaled()),
    "gamma": lambda model, _: setattr(model, "gamma", 0.5),
    "horizon": lambda model, _: setattr(model, "horizon", 2),
    "range": lambda model, _: setattr(model, "reward_range", (0, 9)),
    "weights": set_weights,
    "std": lambda model, _: model.policy.std.fill_(0.1),
    "hidden weights": lambda model, _: model.policy.hidden[0].fill_(0.1),
}
HARMLESS = {
    "nothing": lambda *_: None,
    "evaluation": lambda model, _: evaluate_policy(model, model.get_env(), 1),
    "delta": lambda model, _: setattr(model, "delta", 0.01),
    "a twin env": lambda model, _: model.set_env(scaled(), force_reset=False),
    "the same weights": lambda model, _: model.set_parameters(model.get_parameters()),
}


@pytest.mark.parametrize("name", CHANGES | HARMLESS)
def test_evidence_is_abandoned_exactly_when_its_task_or_policy_changed(name):
    env = scaled()
    model = recording(env, policy="MlpPolicy", reward_range=(0, 3)).learn(total_episodes=4)
    (CHANGES | HARMLESS)[name](model, env.unwrapped)
    model.learn(total_episodes=1)
    assert (len(recorder(model).pending), model.abandoned) == ((1, [4]) if name in CHANGES else (5, []))


@pytest.mark.parametrize("during", [False, True], ids=["between calls", "in the last on_update"])
def test_an_edited_plant_abandons_the_evidence(during):
    env = gym.make("LQG1D-v0")

    def edit(*_):
        env.unwrapped.A[:] = 0.9

    model = recording(env, step=0.1).learn(total_episodes=14, on_update=edit if during else None)
    edit()
    assert model.learn(total_episodes=1).abandoned == [14]
