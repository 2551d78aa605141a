"""The default meta-optimizer, end to end, judged by true returns."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from scipy import stats

from safepg_gym import SafeAdaptivePG
from safepg_gym.audit.rivals import Swapped
from safepg_gym.propose.protocol import Proposer
from safepg_gym.propose.tuning import Tuning

FALSE_ALARM = 1e-4
START, BEST = -12.1444, -9.5572  # LQG1D's true returns, from an independent computation


def returns_along(model):
    truth = model.get_env().envs[0].unwrapped.true_return
    return np.array([START, *(truth(record.theta, record.std) for record in model.history)])


def lqg(seed=0, **keywords):
    return SafeAdaptivePG(gym.make("LQG1D-v0"), seed=seed, n_jobs=1, **keywords)


def test_learn_stops_by_itself_near_the_optimum_in_few_episodes():
    spent, bad_runs = [], 0
    for seed in range(20):
        model = lqg(seed).learn()
        closed = (returns_along(model) - START) / (BEST - START)
        assert closed[-1] > 0.99
        assert "no further gain" in model.stop_reason
        bad_runs += np.diff(closed).min() < 0
        spent.append([model.history[np.argmax(closed[1:] >= share)].episodes for share in (0.9, 0.99)])
    assert np.all(np.median(spent, axis=0) <= [1_500, 10_000])
    assert bad_runs <= stats.binom.isf(FALSE_ALARM, 20, 0.05)


def test_a_coordinate_update_moves_the_one_weight_that_it_names():
    model = SafeAdaptivePG(gym.make("LQG-v0"), seed=0)
    thetas = [model.theta, *(record.theta for record in model.learn(total_episodes=20_000).history)]
    assert len(model.history) > 1
    for record, change in zip(model.history, np.diff(thetas, axis=0), strict=True):
        assert np.flatnonzero(change).tolist() == [record.coordinate]
        assert record.step_size == pytest.approx(np.abs(change).sum())


@pytest.mark.parametrize("update", ["natural", "gradient"])
def test_other_directions_move_all_weights_and_gain(update):
    model = lqg(update=update).learn(total_episodes=3_000)
    assert returns_along(model)[-1] > START + 0.9 * (BEST - START)
    assert model.theta.all()
    assert model.history[0].coordinate is None


@pytest.mark.parametrize("update", ["coordinate", "natural", "gradient"])
def test_learn_std_shrinks_the_noise(update):
    model = lqg(update=update, policy_kwargs={"learn_std": True}).learn(total_episodes=20_000)
    returns = returns_along(model)
    assert returns[-1] > (-2.5 if update == "gradient" else -1.5)
    assert np.diff(returns).min() > 0


def test_a_tolerance_makes_tests_shorter_and_is_part_of_the_promise():
    strict, lenient = (
        lqg(meta_optimizer_kwargs={"tolerance": tolerance}).learn(total_episodes=3_000)
        for tolerance in (0, 1)
    )
    assert lenient.history[2].episodes < strict.history[2].episodes / 2
    assert np.diff(returns_along(lenient)).min() > -1
    assert "by more than 1" in str(lenient.guarantee)
    with pytest.raises(ValueError, match="total_timesteps or total_episodes"):
        lenient.learn()


def test_no_test_outlasts_max_batch_size():
    model = lqg(meta_optimizer_kwargs={"max_batch_size": 400}).learn()
    assert model.history
    assert max(record.batch_size for record in model.history) <= 400
    assert "400 episodes" in model.stop_reason


def test_return_range_makes_a_sparse_reward_learnable():
    def updates(**ranges):
        model = SafeAdaptivePG(gym.make("FrozenLake-v1"), update="natural", seed=0, **ranges)
        return len(model.learn(total_episodes=12_000).history)

    assert updates(return_range=(0, 1)) > updates(reward_range=(0, 1))


def test_a_slope_too_faint_for_one_pool_is_found_over_several(monkeypatch):
    def last_return(banking):
        monkeypatch.setattr(Proposer, "tuning", Tuning(pool_steps=400, banking=banking))
        return returns_along(lqg(policy_kwargs={"theta": [[-0.53, 0.0]]}).learn())[-1]

    assert last_return(banking=True) > START + 0.99 * (BEST - START) > last_return(banking=False)


class Shifted(gym.ObservationWrapper):
    """The state in other units, beside a constant, a zero and a copy."""

    def __init__(self, env, offset, unit):
        super().__init__(env)
        self.observation_space, self.offset, self.unit = (
            spaces.Box(-np.inf, np.inf, (4,), float),
            offset,
            unit,
        )

    def observation(self, state):
        shown = self.offset + self.unit * float(state[0])
        return np.array([shown, 7.0, 0.0, shown])


@pytest.mark.parametrize(("offset", "unit"), [(0, 1e-6), (0, 1e6), (300, 1)])
def test_natural_steps_do_not_mind_the_units_of_an_observation(offset, unit):
    env = Shifted(gym.make("LQG1D-v0"), offset, unit)
    theta = SafeAdaptivePG(env, update="natural", seed=0).learn(total_episodes=1_500).theta[0]
    gain = theta[0] + theta[3]
    equivalent = [[gain * unit, gain * offset + 7 * theta[1] + theta[4]]]
    assert env.unwrapped.true_return(equivalent) > START + 0.8 * (BEST - START)


@pytest.mark.parametrize("gamma", [0, 1])
@pytest.mark.parametrize("update", ["coordinate", "natural"])
def test_with_nothing_to_gain_nothing_moves(gamma, update):
    env = gym.wrappers.TransformReward(gym.make("LQG1D-v0"), lambda reward: 1.0)
    options = {"meta_optimizer_kwargs": {"max_batch_size": 200}, "reward_range": (0, 1)}
    model = SafeAdaptivePG(env, gamma=gamma, update=update, seed=0, **options).learn()
    assert not model.history
    assert "no update" in model.stop_reason


def test_a_planner_that_never_stops_hoping_does_not_keep_learn_going():
    options = {"bad_step": (0.0, 0.5), "t_test": False, "max_batch_size": 300}
    start = {"theta": [[-0.65, 0.0]]}
    model = lqg(meta_optimizer=Swapped, meta_optimizer_kwargs=options, policy_kwargs=start).learn()
    assert len(model.abandoned) > 3
    assert model.num_episodes < 6 * 300


def test_a_range_far_from_zero_is_checked_as_closely_as_any():
    env = gym.wrappers.TransformReward(gym.make("LQG1D-v0"), lambda reward: 1e6 - 0.5)
    with pytest.raises(ValueError, match="outside return_range"):
        SafeAdaptivePG(env, horizon=1, return_range=(1e6, 1e6 + 1)).learn(10)
