"""The planner's parts. They decide only the cost, so each is held to what it claims to forecast."""

import gymnasium as gym
import lake
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from safepg_gym import SafeAdaptivePG
from safepg_gym.core.episodes import sums_onward
from safepg_gym.propose.fisher import resample, risk_emphasis
from safepg_gym.propose.pool import state_weights
from safepg_gym.propose.protocol import Proposer
from safepg_gym.propose.tuning import Tuning

FALSE_ALARM = 1e-4
LENGTHS = st.lists(st.integers(1, 6), min_size=1, max_size=8)
WEIGHTS = st.lists(st.floats(1e-6, 1e6), min_size=1, max_size=30).map(np.array)


def times_of(lengths):
    return np.concatenate([np.arange(length) for length in lengths])


@given(LENGTHS, st.floats(0, 1))
def test_sums_onward_stay_within_an_episode(lengths, decay):
    values = np.random.default_rng(0).random(sum(lengths))
    episodes = np.split(values, np.cumsum(lengths)[:-1])
    expected = [np.polyval(each[t:][::-1], decay) for each in episodes for t in range(len(each))]
    assert sums_onward(values, times_of(lengths), decay) == pytest.approx(expected)


@given(WEIGHTS, st.integers(1, 500))
def test_each_row_is_drawn_within_one_of_its_share(weights, total):
    counts = resample(weights, total)
    assert counts.sum() == total
    assert np.abs(counts - total * weights / weights.sum()).max() <= 1 + 1e-9


@given(WEIGHTS, st.sampled_from([0, 1e-30, 1, 1e30]))
def test_emphasis_leaves_no_row_out_and_keeps_the_total(weights, unit):
    risks = unit * (np.arange(len(weights)) % 3)
    emphasis = risk_emphasis(risks.astype(float), weights, Tuning().rehearsal_risk_share)
    assert emphasis.min() > 0
    assert np.average(emphasis, weights=weights) == pytest.approx(1)


@given(LENGTHS)
def test_states_keep_their_weight_under_the_policy_that_reached_them(lengths):
    assert state_weights(np.ones(sum(lengths)), times_of(lengths), Tuning()) == pytest.approx(1)


@pytest.mark.parametrize("goes_on", [0.3, 0.7])
def test_state_weights_show_that_other_actions_would_end_episodes_sooner_or_later(goes_on):
    """Of two equally likely actions, one ends the episode. These are all 8 outcomes of three steps."""
    lengths, stops = [1, 1, 1, 1, 2, 2, 3, 3], [0, 1, 2, 3, 5, 7, 10]
    times = times_of(lengths)
    ratios = np.where(np.isin(np.arange(len(times)), stops), 1 - goes_on, goes_on) / 0.5
    reached = np.bincount(times, state_weights(ratios, times, Tuning())) / len(lengths)
    assert reached == pytest.approx([1, goes_on, goes_on**2])


def lake_returns(model, features):
    thetas = [0 * model.theta, *(record.theta for record in model.history)]
    table = np.column_stack([features, np.ones(lake.STATES)])
    return np.array([lake.true_return(table @ theta.T) for theta in thetas])


def test_a_rare_prize_is_learnt_in_few_episodes_and_with_no_bad_update():
    """A random walk's return is 0.012."""
    ends, bad_runs = [], 0
    for seed in range(5):
        model = SafeAdaptivePG(gym.make("FrozenLake-v1"), update="natural", return_range=(0, 1), seed=seed)
        returns = lake_returns(model.learn(total_episodes=7_000), np.eye(lake.STATES))
        ends.append(returns[-1])
        bad_runs += np.any(np.diff(returns) < 0)
    assert np.median(ends) > 0.2
    assert bad_runs <= stats.binom.isf(FALSE_ALARM, 5, 0.05)


def test_the_rounding_of_a_saturated_unit_is_not_taken_for_a_slope():
    saturated = 1 - 3e-6 * np.random.default_rng(0).random((lake.STATES, 4))
    table = np.column_stack([np.eye(lake.STATES), saturated])
    model = SafeAdaptivePG(
        gym.make("FrozenLake-v1"),
        update="natural",
        return_range=(0, 1),
        policy_kwargs={"features": lambda states: table[states]},
        seed=0,
    )
    assert lake_returns(model.learn(total_episodes=7_000), table)[-1] > 0.04


class Doors(gym.Env):
    """Five rounds. Of four doors a random one is locked; the prize is behind the first that is not."""

    observation_space, action_space = gym.spaces.Discrete(4), gym.spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.rounds, self.locked = 0, int(self.np_random.integers(4))
        return self.locked, {}

    def action_masks(self):
        return np.arange(4) != self.locked

    def step(self, action):
        assert action != self.locked
        reward = float(action == (self.locked == 0))
        self.rounds, self.locked = self.rounds + 1, int(self.np_random.integers(4))
        return self.locked, reward, self.rounds == 5, False, {}


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("update", ["coordinate", "natural", "gradient"])
def test_a_task_with_action_masks_is_learnt(update):
    model = SafeAdaptivePG(Doors(), update=update, horizon=5, reward_range=(0, 1), seed=0)
    theta = model.learn(total_episodes=2_000).theta
    odds = np.exp(theta[:, :4] + theta[:, 4:]).T * (1 - np.eye(4))
    assert np.mean(odds[range(4), [1, 0, 0, 0]] / odds.sum(axis=1)) > 0.85  # it starts at a third


class Delayed(gym.Env):
    """The first action is paid for three steps later, and no observation shows which it was."""

    observation_space, action_space = gym.spaces.Discrete(2), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.actions = []
        return 0, {}

    def step(self, action):
        self.actions.append(action)
        is_over = len(self.actions) == 4
        return 1, float(is_over and self.actions[0]), is_over, False, {}


@pytest.mark.filterwarnings("ignore:.*too few for an update")
def test_the_choice_of_lambda_finds_a_slope_that_the_value_function_hides(monkeypatch):
    def chance_of_prize():
        model = SafeAdaptivePG(Delayed(), update="natural", horizon=4, return_range=(0, 1), seed=0)
        logits = model.learn(total_episodes=1_000).theta @ [1, 0, 1]
        return 1 / (1 + np.exp(logits[0] - logits[1]))

    assert chance_of_prize() > 0.9
    monkeypatch.setattr(Proposer, "tuning", Tuning(gae_lambdas=(0.0,)))
    assert chance_of_prize() < 0.6
