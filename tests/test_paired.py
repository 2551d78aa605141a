"""The bets and bounds behind trials."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from safepg_gym.certify.paired import PRIOR, Mixture, lower_bound, paired_samples, upper_bound
from safepg_gym.certify.wealth import STAKES

FALSE_ALARM = 1e-4
gains = st.lists(st.floats(-2, 2), min_size=1, max_size=40).map(np.array)
quick = settings(max_examples=60, derandomize=True, deadline=None)


def test_wealth_is_the_prior_mean_of_each_stakes_product():
    samples, prior = np.array([[0.5, -0.1], [1.0, 0.25], [0.5, 1.0]]), np.array([0.2 * PRIOR, 0.8 * PRIOR])
    wealth = Mixture.split(np.array([2.0, 1.0]), prior)
    wealth.bet(samples[:1])
    wealth.bet(samples[1:])
    paths = np.cumprod(1 + (samples / [2, 1])[..., None] * STAKES, axis=0)
    assert np.exp(wealth.peak) == pytest.approx((paths * prior).sum(axis=(1, 2)).max())


@pytest.mark.parametrize("sample", [-1.01, np.nan, np.inf])
def test_a_sample_past_the_bound_is_refused(sample):
    with pytest.raises(ValueError, match="no bet is valid"):
        Mixture.split(np.ones(1), PRIOR[None]).bet(np.array([[sample]]))


def test_samples_by_hand():
    gain, limit = paired_samples(
        np.array([[[3.0, 1.0], [5.0, 0.0]], [[4.0, 0.0], [1.0, 1.0]]]), np.array([0.25])
    )
    assert gain.tolist() == [[2], [-3]]
    assert limit.tolist() == [[0.25, 1], [-0.75, -1]]


@quick
@given(gains, st.floats(0, 1), st.floats(0.05, 0.9))
def test_the_bound_clears_the_tolerance_just_when_the_gate_accepts(samples, tolerance, level):
    wealth = Mixture.split(np.array([2.0]), PRIOR[None], tolerance)
    wealth.bet(samples[:, None])
    gap = lower_bound(samples, 2.0, level) + tolerance
    assert abs(gap) < 1e-6 or wealth.rejects_at(level) == (gap > 0)


@quick
@given(gains)
def test_more_samples_never_loosen_the_bound(samples):
    assert lower_bound(samples, 2.0, 0.3) >= lower_bound(samples[:-1], 2.0, 0.3) - 1e-6


@pytest.mark.parametrize("chance", [0.1, 0.5, 0.9])
def test_bounds_miss_at_most_their_level_and_are_not_idle(chance):
    runs, level = 300, 0.2
    draws = (np.random.default_rng(0).random((runs, 60)) < chance).astype(float)
    lows = np.array([lower_bound(each, 1.0, level) for each in draws])
    highs = np.array([upper_bound(each, 1.0, level) for each in draws])
    assert max(np.sum(lows > chance), np.sum(highs < chance)) <= stats.binom.isf(FALSE_ALARM, runs, level)
    assert np.median(highs - lows) < 0.4
