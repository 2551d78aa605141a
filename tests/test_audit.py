import numpy as np
import pytest
from scipy import stats

from safepg_gym import SafeAdaptivePG
from safepg_gym.audit import Finding, format_findings, rivals, run_audit, tasks
from safepg_gym.audit.runs import SCENARIOS

FALSE_ALARM = 1e-4


def audit(names, **keywords):
    chosen = [scenario for scenario in SCENARIOS if scenario.name in names]
    assert len(chosen) == len(names)
    return run_audit(n_jobs=1, scenarios=chosen, **keywords)


def stepped(task, times):
    model = SafeAdaptivePG(task.make_env(), **task.keywords)
    return rivals.stepped(model.policy.view(), times * np.array(task.bad_step))[:2]


@pytest.mark.parametrize(
    "task", {each.task.name: each.task for each in SCENARIOS}.values(), ids=lambda task: task.name
)
def test_each_bad_step_is_bad(task):
    assert task.true_return(*stepped(task, 1)) < task.true_return(*stepped(task, 0)) - 0.005


def test_the_trap_has_the_returns_that_integration_gives():
    for mean in (0.0, 0.3):
        reward = lambda action: np.clip(0.3 * action, -1, 1)  # noqa: E731
        truth = stats.norm(mean).expect(reward, ub=2.9) - 100 * stats.norm(mean).sf(2.9)
        assert tasks.CATASTROPHE.true_return(np.array([[mean]]), np.ones(1)) == pytest.approx(truth, abs=1e-6)


@pytest.mark.parametrize(
    "task",
    [tasks.CATASTROPHE, tasks.WIDER_NOISE, tasks.TWO_ACTIONS, tasks.RARE_LOSS, tasks.LATE_LOSS],
    ids=lambda task: task.name,
)
def test_true_returns_are_those_of_the_envs(task):
    (theta, std), env, rng = stepped(task, 1), task.make_env(), np.random.default_rng(0)
    env.reset(seed=0)
    returns = []
    for _ in range(10_000):
        if std is None:
            actions = np.argmax(theta.T + rng.gumbel(size=(env.num_envs, 2)), axis=1)
        else:
            actions = np.clip(rng.normal(theta.ravel(), std, (env.num_envs, len(std))), -4, 4)
        _, rewards, is_over, _, _ = env.step(actions)
        returns.extend(rewards[is_over])
    margin = stats.norm.isf(FALSE_ALARM / 2) * stats.sem(returns)
    assert np.mean(returns) == pytest.approx(task.true_return(theta, std), abs=margin)


def test_the_observed_window_fails_on_a_loss_that_it_has_not_seen_and_the_audit_says_so():
    (finding,) = audit(["rare catastrophe; bad planner; observed window"], runs=20, deltas=[0.05])
    assert finding.bad_runs > stats.binom.isf(FALSE_ALARM, finding.runs, finding.delta)
    assert not finding.exceeds_delta
    assert "not promised" in format_findings([finding])


@pytest.mark.parametrize(
    "scenario", [each for each in SCENARIOS if each.is_promised], ids=lambda scenario: scenario.name
)
def test_no_scenario_exceeds_delta(scenario):
    (finding,) = audit([scenario.name], runs=20, deltas=[0.05])
    assert finding.bad_runs <= stats.binom.isf(FALSE_ALARM, finding.runs, finding.delta)


def test_the_trap_stays_within_delta_though_it_does_catch_some_runs():
    strict, loose = audit(["rare catastrophe; bad planner"], runs=250, deltas=[0.05, 0.5])
    for finding in (strict, loose):
        assert finding.bad_runs <= stats.binom.isf(FALSE_ALARM, finding.runs, finding.delta)
    assert loose.bad_runs > strict.bad_runs


@pytest.mark.parametrize(
    ("method", "name", "runs"),
    [("fixed", "start at the optimum", 10), ("t-test", "rare loss, discrete; bad planner", 100)],
)
def test_the_audit_can_fail(method, name, runs):
    (finding,) = audit([name], runs=runs, deltas=[0.05], method=method)
    assert finding.exceeds_delta
    assert "EXCEEDED" in format_findings([finding])


def test_sampling_error_is_allowed_for():
    assert not Finding("a", 0.05, runs=1_000, bad_runs=65, updates=65).exceeds_delta
    assert Finding("a", 0.05, runs=1_000, bad_runs=80, updates=80).exceeds_delta
