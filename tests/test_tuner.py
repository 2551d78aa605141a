"""SafeTuner, on an env and by ask and tell."""

import json
import random
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rigs import dial, setting
from scipy import stats

from safepg_gym import Limit, SafeTuner
from safepg_gym.audit.trials import TRIAL_SCENARIOS
from safepg_gym.plots import plot_tuning
from safepg_gym.trials.exposure import Exposure

HOT = Limit("hot", at_most=0.1)
FALSE_ALARM = 1e-4


def tuned(make=setting, env=None, **keywords):
    return SafeTuner(make, {"x": 0.3}, env or dial(), seed=0, **keywords)


def rig(**keywords):
    return SafeTuner(None, {"x": 0.3}, return_range=(0, 1), seed=0, **keywords)


def measure(ticket):
    return max(0.0, 1 - abs(ticket.parameters["x"] - 0.8) - 0.1 * random.Random(ticket.seed).random())


def into_a_trial(tuner):
    while not (tuner._referee.trial and len(tuner._referee.trial.pairs) > 1):
        tuner.tell(ticket := tuner.ask(), measure(ticket))
    return tuner


def test_it_releases_a_true_gain_and_counts_every_episode():
    env, seen = dial(), []
    tuner = tuned(env=env)
    assert str(tuner.guarantee).startswith("No update yet")
    tuner.learn(300, seen.append, progress_bar=True)
    assert seen == tuner.history
    assert tuner.parameters["x"] == pytest.approx(0.8, abs=0.1)
    (release,) = tuner.history
    assert 0 < release.interval[0] < 3 * (0.5 - abs(release.parameters["x"] - 0.8)) < release.interval[1]
    assert 299 <= tuner.num_episodes == len(env.unwrapped.seeds) - 24 <= 300
    assert str(tuner.guarantee).startswith("Proved under")
    assert len(plot_tuning(tuner).axes) == 3


def test_a_trial_runs_only_seeds_that_nothing_else_has_seen():
    tuner, seeds = rig(), {True: [], False: []}
    while not tuner.history:
        ticket = tuner.ask()
        seeds[ticket.id in tuner._rows].append(ticket.seed)
        tuner.tell(ticket, measure(ticket))
    assert len(seeds[True]) == 2 * len(set(seeds[True])) == 2 * tuner.history[0].pairs
    assert not set(seeds[True]) & set(seeds[False])


def test_the_search_steers_by_a_limit():
    tuner = tuned(limits=[HOT]).learn(500)
    assert 0.45 < tuner.parameters["x"] <= 0.6
    assert "at most 10%" in str(tuner.guarantee)


def test_max_violations_stops_the_run():
    tuner = tuned(limits=[HOT], max_violations=3).learn(500)
    assert tuner.num_violations == 3
    assert "max_violations" in tuner.stop_reason
    assert tuner.ask() is None


def test_arrays_and_bounds():
    tried = []

    def make(gains, offset):
        tried.append(gains.copy())
        x = gains.sum() + offset
        gains[:] = 99  # its own copy
        return setting(x)

    start, bounds = {"gains": np.full((2, 2), 0.05), "offset": 0}, {"gains": (0, 0.1), "offset": (None, 0.1)}
    tuner = SafeTuner(make, start, dial(), scale={"offset": 0.1}, bounds=bounds, seed=0).learn(400)
    assert tuner.history
    assert tuner.parameters["gains"].shape == (2, 2)
    assert 0 <= np.min(tried) < np.max(tried) <= 0.1


def test_max_loss_stops_a_run_that_only_loses():
    tuner = SafeTuner(setting, {"x": 0.8}, dial(), scale={"x": 0.5}, max_loss=10, seed=0).learn(5_000)
    lost = np.cumsum([2.85 - each.value for each in tuner.exposure.log if not each.is_original])
    assert 5 < lost.max() <= 10
    assert tuner.shortfall == pytest.approx(lost.max(), abs=0.5)
    assert "max_loss=10" in tuner.stop_reason
    assert tuner.num_episodes < 5_000


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 9)), min_size=20, max_size=40))
def test_no_order_of_asking_telling_and_losing_breaks_max_loss(moves):
    tuner, shortfall = rig(max_loss=3), 0.0
    for asks, pick in moves:
        for ticket in filter(None, [tuner.ask() for _ in range(asks)]):
            shortfall += 0.5 * (ticket.parameters != {"x": 0.3})
        for ticket in tuner.outstanding[::-1][:pick]:
            tuner.tell(ticket, 0.5 * (ticket.parameters == {"x": 0.3})) if pick > 1 else tuner.lose(ticket)
    assert shortfall <= 3


def test_the_originals_returns_count_in_the_order_of_issue():
    exposure = Exposure()
    for name in "abc":
        exposure.issue(name, is_original=True)
    exposure.tell("c", 1, 0.0, False)
    assert exposure.returns == []
    exposure.tell("a", 2, 1.0, False)
    exposure.tell("b", 3, None, False)
    assert exposure._returns((0, 5)).tolist() == [1, 5, 0]


def test_a_run_that_certifies_nothing_says_what_it_needs():
    tuner = tuned(return_range=(-100, 3)).learn(200)
    assert "Nothing is certified yet" in tuner.stop_reason
    assert "return_range narrower than" in tuner.stop_reason
    forecast = int(tuner.stop_reason.split("about ")[1].split()[0].replace(",", ""))
    assert 0.7 * forecast < tuner.learn(2 * forecast).history[0].episodes - 200 < 2 * forecast


@pytest.mark.parametrize("fault", [KeyboardInterrupt, RuntimeError, np.nan])
def test_a_failure_in_a_trial_abandons_it_and_keeps_the_release(fault):
    faults = []

    def make(x):
        def act(observation):
            if faults and tuner._referee.trial:
                if isinstance(found := faults.pop(), float):
                    return [found]
                raise found
            return [x]

        return act

    tuner = SafeTuner(make, {"x": 0.1}, env := dial(), scale={"x": 0.1}, assume_independent=True, seed=0)
    kept = tuner.learn(200).parameters
    assert kept != {"x": 0.1}
    env.unwrapped.best, level = 0.2, tuner._referee.gate.level
    faults.append(fault)
    with pytest.raises(KeyboardInterrupt if fault is KeyboardInterrupt else ValueError):
        tuner.learn(1_500)
    assert (tuner.parameters, tuner.outstanding, tuner._referee.trial) == (kept, [], None)
    assert tuner._referee.gate.level < level
    assert len(tuner.learn(1_000).history) > 1


def test_ctrl_c_at_any_line_loses_no_release_and_the_run_goes_on(tmp_path):
    rng, tuner = random.Random(0), tuned(max_loss=100, assume_independent=True)
    learn, kept = tuner._runner.run.__code__, []

    def trace(frame, event, _):
        nonlocal lines
        if "/safepg_gym/" not in frame.f_code.co_filename.replace("\\", "/"):
            return None
        is_running = frame.f_code is not learn and tuner._out
        if event == "line" and is_running and (lines := lines - 1) == 0:
            raise KeyboardInterrupt
        return trace

    for _ in range(40):
        lines = rng.randrange(1, 6_000)
        sys.settrace(trace)
        try:
            with pytest.raises(KeyboardInterrupt):
                tuner.learn(10_000)
        finally:
            sys.settrace(None)
        assert tuner.history[: len(kept)] == kept
        assert not tuner.outstanding
        kept = tuner.history
    tuner.save(tmp_path / "tuner.json")
    tuner = SafeTuner.load(tmp_path / "tuner.json", setting, dial()).learn(600)
    assert tuner.parameters["x"] == pytest.approx(0.8, abs=0.15)
    assert len(tuner.exposure.queue) <= 1


def test_a_refuted_range_stays_refuted(tmp_path):
    tuner, file = tuned(return_range=(0, 2)), tmp_path / "tuner.json"
    with pytest.raises(ValueError, match="outside return_range"):
        tuner.learn(300)
    tuner.save(file)
    for each in (tuner, SafeTuner.load(file, setting, dial())):
        with pytest.raises(ValueError, match="seen earlier"):
            each.learn(300)
    assert SafeTuner.load(file, setting, dial(), return_range=(0, 3)).learn(300).history


def test_saving_at_any_time_changes_nothing(tmp_path):
    runs, file = [], tmp_path / "tuner.json"
    for saves in (False, True):
        tuner, tickets = rig(max_loss=5, limits=[Limit(lambda info: False, 0.3)]), []
        for step in range(150):
            tickets += [tuner.ask(), tuner.ask()]
            if saves and step % 7 == 0:
                tuner.save(file)
                tuner = SafeTuner.load(file)
            for ticket in tuner.outstanding[:0:-1] if step % 3 else tuner.outstanding:
                tuner.tell(ticket.id, measure(ticket), [False])
        runs.append((tickets, tuner.history, tuner.guarantee, tuner.shortfall))
    assert runs[0] == runs[1]
    assert json.loads(file.read_text())["parameters"] == tuner.parameters != {"x": 0.3}


def test_an_abandoned_trial_is_remembered_after_load(tmp_path):
    tuner = into_a_trial(rig())
    tuner.lose(tuner.ask())
    tuner.save(tmp_path / "tuner.json")
    assert SafeTuner.load(tmp_path / "tuner.json")._referee.gate.level == pytest.approx(0.05 / 6)


def test_load_refuses_another_controller_or_other_limits(tmp_path):
    limits, file = [Limit(lambda info: info["hot"], 0.1)], tmp_path / "tuner.json"
    tuned(limits=limits).learn(20).save(file)
    with pytest.raises(ValueError, match="not as it was"):
        SafeTuner.load(file, lambda x: setting(-x), dial(), limits=limits).learn(20)
    with pytest.raises(ValueError, match="Pass limits"):
        SafeTuner.load(file, setting, dial())
    assert SafeTuner.load(file, setting, dial(), limits=limits).learn(20).num_episodes > 30


def test_stale_tickets_and_bad_reports_change_nothing():
    tuner = into_a_trial(rig())
    told, ticket = tuner.ask(), tuner.ask()
    tuner.tell(told, 0.5)
    before = json.dumps(tuner._state(), default=str)
    for stale in (told, rig().ask(), "7"):
        with pytest.raises(ValueError, match="not outstanding"):
            tuner.tell(stale, 0.5)
    for report in [(np.nan,), ("high",), (0.5, [1])]:
        with pytest.raises(ValueError, match=r"episode_return|costs"):
            tuner.tell(ticket, *report)
    assert json.dumps(tuner._state(), default=str) == before


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda text: text[:200], "damaged"),
        (lambda text: "", "damaged"),
        (lambda text: "[1]", "not a SafeTuner"),
        (lambda text: text.replace("0.3", "0.4"), "edited or damaged"),
        (lambda text: text.replace('"format": 1', '"format": 2'), "Upgrade"),
        (lambda text: "\ufeff" + text.replace("\n", "\r\n"), None),
        (lambda text: json.dumps(json.loads(text), indent=4, sort_keys=True), None),
    ],
)
def test_a_file_is_whole_or_refused(tmp_path, edit, message):
    into_a_trial(rig()).save(file := tmp_path / "tuner.json")
    expected = SafeTuner.load(file).ask()
    file.write_bytes(edit(file.read_text()).encode())
    if message:
        with pytest.raises(ValueError, match=message):
            SafeTuner.load(file)
    else:
        assert SafeTuner.load(file).ask() == expected


@pytest.mark.parametrize(
    ("start", "keywords", "message"),
    [
        ({"x": 0}, {}, "needs a scale"),
        ({"x": "high"}, {}, "finite number"),
        ({"x": np.ones(1_001)}, {}, "1 to 1,000"),
        ([0.3], {}, "dict of parameters"),
        ({"y": 1}, {}, "take every parameter by name"),
        ({"x": 1}, {"scale": {"y": 1}}, "Unknown scale"),
        ({"x": 1}, {"bounds": {"x": (2, 3)}}, "hold the start"),
        ({"x": 1}, {"max_loss": 2}, "too small for one episode"),
        ({"x": 1}, {"max_loss": 9, "reward_range": "observed"}, "State a range"),
        ({"x": 1}, {"max_violations": 2}, "Pass limits"),
    ],
)
def test_bad_settings(start, keywords, message):
    with pytest.raises(ValueError, match=message):
        SafeTuner(setting, start, dial(), **keywords)


def test_an_observed_range_is_called_approximate():
    tuner = tuned(reward_range="observed").learn(300)
    assert tuner.history
    assert str(tuner.guarantee).startswith("Approximate")


@pytest.mark.parametrize("scenario", TRIAL_SCENARIOS, ids=lambda each: each.name)
def test_the_audit_of_trials(scenario):
    runs, delta = 40, 0.1
    assert sum(scenario.run(delta, seed)[0] for seed in range(runs)) <= stats.binom.isf(
        FALSE_ALARM, runs, delta
    )


@pytest.mark.parametrize("seed", range(3))
def test_a_limit_that_the_seed_decides_still_steers_the_search(seed):
    """More is always better, and a share x / 10 of the seeds breaks the limit, for all members alike."""
    tuner = SafeTuner(None, {"x": 0.2}, return_range=(0, 1), limits=[Limit("hot", 0.2)], seed=seed)
    for remaining in range(1_500, 0, -1):
        ticket = tuner.ask(remaining)
        x, draw = max(ticket.parameters["x"], 0), np.random.default_rng(ticket.seed).random()
        tuner.tell(ticket, x / (1 + x), costs=draw < x / 10 - 0.05)
    assert 0.4 < tuner.parameters["x"] <= 2.5
