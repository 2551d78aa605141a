"""The betting test, the gate and the ledger."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from safepg_gym import SafeAdaptivePG
from safepg_gym.certify.gate import GAIN, Evidence, Gate
from safepg_gym.certify.ledger import Ledger
from safepg_gym.certify.ranges import Extremes, Ranges
from safepg_gym.certify.wealth import STAKES, Wealth

FALSE_ALARM = 1e-4
RANGES, INSIDE = Ranges(1.0, 1, (0.0, 1.0), None), Extremes((0.0, 1.0), (0.0, 1.0))


def ledger_after(abandoned):
    ledger = Ledger()
    for _ in range(abandoned):
        ledger.record("abandoned", reason="")
    return ledger


def test_levels_sum_to_delta():
    ledger, levels = Ledger(), []
    for _ in range(2_000):
        levels.append(ledger.level(0.05))
        ledger.record("abandoned", reason="")
        ledger.record("accepted")
    assert levels[:3] == pytest.approx([0.05 / 2, 0.05 / 6, 0.05 / 12])
    assert sum(levels) == pytest.approx(0.05 * 2_000 / 2_001)


@pytest.mark.parametrize(("abandoned", "needed"), [(0, 40), (1, 120), (4, 600)])
@pytest.mark.parametrize("share", [1 - 1e-9, 1 + 1e-9])
def test_the_gate_opens_exactly_when_wealth_reaches_one_over_the_level(abandoned, needed, share):
    gate = Gate(ledger_after(abandoned), RANGES, 0.05)
    gate.open("candidate", {GAIN: Wealth.start(2.0, hint=STAKES == 0.5)})
    gate.observe(Evidence(INSIDE, {GAIN: np.array([[4 * (share * needed - 1)]])}))  # 1 + 0.5 X / 2
    assert gate.accept() == ("candidate" if share > 1 else None)
    assert len(gate.ledger.of("abandoned")) == abandoned


@pytest.mark.parametrize("delta", [0.05, 0.3])
def test_each_test_of_a_run_stops_at_the_first_look_past_its_own_level(delta, monkeypatch):
    looks, bet = [], Wealth.bet
    model = SafeAdaptivePG("LQG1D-v0", delta=delta, seed=0)

    def spying(wealth, samples):
        bet(wealth, samples)
        looks.append((wealth.count, wealth.peak, len(model.abandoned)))

    monkeypatch.setattr(Wealth, "bet", spying)
    for _ in range(3):
        model.learn(total_episodes=450).set_env("LQG1D-v0")
    passed = [count for count, peak, a in looks if peak >= math.log((a + 1) * (a + 2) / delta)]
    assert passed == [record.batch_size for record in model.history]
    assert len(passed) > 1 < len(model.abandoned)


def test_every_claim_must_reach_the_level():
    gate = Gate(Ledger(), RANGES, 0.05)
    gate.open("candidate", {GAIN: Wealth.start(1.0), "limit": Wealth.start(1.0)})
    for limit, expected in ((0.0, None), (1.0, "candidate")):
        gate.observe(Evidence(INSIDE, {GAIN: np.ones((30, 1)), "limit": np.full((30, 1), limit)}))
        assert gate.accept() == expected


@pytest.mark.parametrize(
    ("extremes", "sample", "message"),
    [
        (Extremes((-1.0, 1.0), (-1.0, 1.0)), 1.0, "outside reward_range"),
        (INSIDE, -1.001, "no bet is valid"),
        (INSIDE, np.nan, "no bet is valid"),
        (INSIDE, np.inf, "no bet is valid"),
    ],
)
def test_evidence_that_breaks_an_assumption_abandons_the_test(extremes, sample, message):
    gate = Gate(Ledger(), RANGES, 0.05)
    gate.open("candidate", {GAIN: Wealth.start(1.0)})
    with pytest.raises(ValueError, match=message):
        gate.observe(Evidence(extremes, {GAIN: np.array([[1.0]] * 50 + [[sample]])}))
    assert (gate.accept(), len(gate.ledger.of("abandoned"))) == (None, 1)


def test_a_candidate_that_is_replaced_is_paid_for():
    gate = Gate(Ledger(), RANGES, 0.06)
    for candidate in "ab":
        gate.open(candidate, {GAIN: Wealth.start(1.0)})
    assert gate.level == pytest.approx(0.01)


@pytest.mark.parametrize("chance_of_loss", [0.01, 0.5, 0.9])
def test_a_fair_game_is_seldom_won_however_often_one_looks(chance_of_loss):
    rng, trials, alpha = np.random.default_rng(0), 1_500, 0.2
    wins = 0
    for _ in range(trials):
        wealth = Wealth.start(1.0, hint=STAKES)
        wealth.bet(np.where(rng.random((400, 1)) < chance_of_loss, -1, chance_of_loss / (1 - chance_of_loss)))
        wins += wealth.rejects_at(alpha)
    assert 0 < wins <= stats.binom.isf(FALSE_ALARM, trials, alpha)


@pytest.mark.parametrize("tolerance", [0.0, 0.5])
def test_mean_wealth_is_one_over_all_outcomes_of_a_game_that_is_just_fair(tolerance):
    total = np.zeros(2)
    for outcome in np.ndindex(*[2] * 8):
        wealth = Wealth.start(2.0 + tolerance, 4.0, tolerance=tolerance)
        wealth.bet(np.where(np.c_[outcome, outcome], [6.0, -3.0], [-2.0, 1.0]) - tolerance)
        total += np.prod(np.where(outcome, 0.25, 0.75)) * np.exp(wealth.log_wealths)
    assert total == pytest.approx([1, 1])


def test_the_wealth_of_several_bettors_is_their_average():
    wealth = Wealth.start(1.0, 1.0, hint=STAKES == 0.5)
    wealth.bet(np.array([[6.0, -1.0]]))
    assert wealth.peak == pytest.approx(math.log((4 + 0.5) / 2))


@given(samples=st.lists(st.floats(-1, 50), min_size=2, max_size=30), cut=st.integers(1, 29))
def test_chunks_make_no_difference(samples, cut):
    whole, parts = Wealth.start(1.0, hint=STAKES), Wealth.start(1.0, hint=STAKES)
    whole.bet(np.array(samples)[:, None])
    for part in np.split(np.array(samples)[:, None], [min(cut, len(samples) - 1)]):
        parts.bet(part)
    assert (parts.log_wealths.item(), parts.peak) == pytest.approx((whole.log_wealths.item(), whole.peak))
