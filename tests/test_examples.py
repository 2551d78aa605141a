"""The worked examples in envs/, and the judge that the scripts measure them with."""

import runpy

import gymnasium as gym
import numpy as np
import pytest
from controllers import EXAMPLES, RECOMMENDED
from gymnasium.utils.env_checker import check_env as gymnasium_check_env
from judge import ENV_SEED, Change, Copies, Judge
from scipy import stats
from stable_baselines3.common.env_checker import check_env as sb3_check_env
from tuning import PROBLEMS, measure
from warm_start import Pendulums

from envs import heater, reservoir
from safepg_gym import SafeAdaptivePG

FALSE_ALARM = 1e-4

each_example = pytest.mark.parametrize("example", EXAMPLES.values(), ids=EXAMPLES)


def episode(env, controller, seed):
    observation, _ = env.reset(seed=seed)
    rewards, is_over = [], False
    while not is_over:
        observation, reward, terminated, truncated, _ = env.step(controller(observation))
        assert observation in env.observation_space
        rewards.append(reward)
        is_over = terminated or truncated
    return np.array(rewards)


# Both checkers advise a symmetric action box, which the reservoir lacks on purpose.
@pytest.mark.filterwarnings("ignore:.*symmetric and normalized")
@each_example
def test_env_checkers_pass(example):
    gymnasium_check_env(example.make_env().unwrapped, skip_render_check=True)
    sb3_check_env(example.make_env())


@each_example
def test_declared_ranges_hold_under_extreme_actions(example):
    env = example.make_env()
    space, task = env.action_space, env.unwrapped
    space.seed(0)
    controllers = [example.controller, lambda _: space.low, lambda _: space.high, lambda _: space.sample()]
    episodes = [episode(env, controller, seed) for controller in controllers for seed in range(20)]
    rewards, (low, high) = np.concatenate(episodes), task.reward_range
    assert low == rewards.min() <= rewards.max() <= high
    if hasattr(task, "return_range"):
        returns = [each @ task.gamma ** np.arange(len(each)) for each in episodes]
        assert task.return_range[0] <= min(returns) <= max(returns) <= task.return_range[1]


@pytest.mark.parametrize(("name", "module"), [("Heater", heater), ("Reservoir", reservoir)])
def test_each_example_script_releases_a_true_gain(name, module, capsys):
    tuner, problem = runpy.run_path(module.__file__, run_name="__main__")["tuner"], PROBLEMS[name]
    assert "Proved" in capsys.readouterr().out
    before, after = (
        measure(problem._replace(sample=300), each)[0] for each in (problem.start, tuner.parameters)
    )
    assert after > before + 1


def test_floods_are_rare_under_the_rule_of_thumb():
    env = reservoir.make_env()
    floods = sum(episode(env, reservoir.rule_of_thumb, seed)[-1] < 0 for seed in range(2_500))
    assert floods > 0
    assert stats.binomtest(floods, 2_500, 0.05, alternative="less").pvalue < FALSE_ALARM


@each_example
def test_a_short_run_improves_on_the_controller(example):
    model, start = example.start(0, RECOMMENDED), example.start(0, RECOMMENDED)
    while len(model.history) < 2 and model.num_episodes < 20_000:
        model.learn(total_episodes=500, reset_num_timesteps=False)
    judge = Judge(Copies(example.make_env, 1_000), model.gamma)
    for noisy in (True, False):
        change = Change.between(*(judge.returns(each.policy, noisy) for each in (start, model)))
        assert change.gain > stats.norm.isf(FALSE_ALARM) * change.error


@each_example
def test_the_judge_agrees_with_a_plain_loop(example):
    judge, env = Judge(Copies(example.make_env, 50), gamma=0.9), example.make_env()
    episodes = [episode(env, example.controller, ENV_SEED + i) for i in range(50)]
    expected = [each @ 0.9 ** np.arange(len(each)) for each in episodes]
    assert judge.returns(example.start(0, {}).policy, noisy=False) == pytest.approx(expected, abs=1e-4)


def test_the_judge_finds_the_true_loss_of_a_bad_update():
    thetas, judge = ([[-0.5, 0.0]], [[-0.4, 0.0]]), Judge(gym.make_vec("LQG1D-v0", 5_000), gamma=0.9)
    models = [SafeAdaptivePG("LQG1D-v0", policy_kwargs={"theta": theta}) for theta in thetas]
    change = Change.between(*(judge.returns(model.policy) for model in models))
    before, after = (gym.make("LQG1D-v0").unwrapped.true_return([theta[0][:1]]) for theta in thetas)
    assert abs(change.gain - (after - before)) < stats.norm.isf(FALSE_ALARM / 2) * change.error
    assert change.is_bad


def test_batched_pendulums_step_as_gymnasium_does():
    batch, envs = Pendulums(3), [gym.make("Pendulum-v1") for _ in range(3)]
    batch.reset(seed=0)
    for env, state in zip(envs, batch.pendulum.state.T, strict=True):
        env.reset(seed=0)
        env.unwrapped.state = state.copy()
    for actions in np.random.default_rng(0).uniform(-2, 2, (200, 3, 1)).astype(np.float32):
        _, rewards, _, truncated, _ = batch.step(actions)
        steps = [env.step(action) for env, action in zip(envs, actions, strict=True)]
        assert rewards == pytest.approx([step[1] for step in steps])
        assert truncated.tolist() == [step[3] for step in steps]
