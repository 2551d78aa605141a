import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from safepg_gym.certify.wealth import STAKES, Wealth, level

FALSE_ALARM = 1e-4


def test_levels_sum_to_delta():
    assert sum(level(0.05, abandoned) for abandoned in range(100_000)) == pytest.approx(0.05, rel=2e-5)
    assert level(0.05, 0) == 0.025


@pytest.mark.parametrize("chance_of_floor", [0.01, 0.5, 0.9])
def test_a_fair_game_is_seldom_won_however_often_one_looks(chance_of_floor):
    rng, trials, alpha = np.random.default_rng(0), 1_500, 0.2
    wins = 0
    for _ in range(trials):
        wealth = Wealth(STAKES.copy())
        wealth.bet(
            np.where(rng.random(400) < chance_of_floor, -1, chance_of_floor / (1 - chance_of_floor)), 1.0
        )
        wins += wealth.rejects_at(alpha)
    assert 0 < wins <= stats.binom.isf(FALSE_ALARM, trials, alpha)


def test_mean_wealth_is_one_over_all_outcomes_of_a_fair_game():
    total = 0.0
    for outcome in np.ndindex(*[2] * 8):
        wealth = Wealth(np.zeros(len(STAKES)))
        wealth.bet(np.where(outcome, 6.0, -2.0), 2.0)
        total += np.prod(np.where(outcome, 0.25, 0.75)) * np.exp(wealth.log_wealth)
    assert total == pytest.approx(1)


@given(samples=st.lists(st.floats(-1, 50), min_size=2, max_size=30), cut=st.integers(1, 29))
def test_chunks_make_no_difference(samples, cut):
    whole, parts, cut = Wealth(STAKES.copy()), Wealth(STAKES.copy()), min(cut, len(samples) - 1)
    whole.bet(np.array(samples), 1.0)
    for part in np.split(np.array(samples), [cut]):
        parts.bet(part, 1.0)
    assert (parts.log_wealth, parts.peak) == pytest.approx((whole.log_wealth, whole.peak))
