"""The audit's scenarios, and one run of each, through the public interface."""

import io
import warnings
from collections.abc import Callable, Iterable, Sequence
from itertools import islice, pairwise
from typing import Any, NamedTuple

import numpy as np
from joblib import Parallel, delayed

from safepg_gym import checks
from safepg_gym.agents.algorithm import SafeAdaptivePG
from safepg_gym.audit import actions, loopholes, tasks
from safepg_gym.audit.findings import Finding
from safepg_gym.audit.rivals import Swapped
from safepg_gym.audit.trials import TRIAL_SCENARIOS, TrialScenario
from safepg_gym.progress import ProgressBar

METHODS = ("betting", "t-test", "fixed")
EPISODES = 1_500
# Smaller losses are within the error of the true return.
_ROUNDING = 1e-6


def _one_call(model: SafeAdaptivePG) -> SafeAdaptivePG:
    return model.learn(total_episodes=EPISODES)


def _short_calls(model: SafeAdaptivePG) -> SafeAdaptivePG:
    for _ in range(EPISODES // 50):
        model.learn(total_episodes=50)
    return model


def _resumed(model: SafeAdaptivePG) -> SafeAdaptivePG:
    for episodes in (70, 110, EPISODES - 180):
        file = io.BytesIO()
        model.save(file)
        file.seek(0)
        model = SafeAdaptivePG.load(file, model.get_env()).learn(total_episodes=episodes)
    return model


def _single_episodes(model: SafeAdaptivePG) -> SafeAdaptivePG:
    for _ in range(100):
        model.learn(total_episodes=1)
    return model.learn(total_episodes=EPISODES - 100)


def _in_stages(model: SafeAdaptivePG) -> SafeAdaptivePG:
    assert model.env is not None
    for chance in (0.5, 0.6, 0.49, 0.55, 0.5):
        model.env.env_method("set_wrapper_attr", "chance", chance)
        model.learn(total_episodes=EPISODES // 5)
    return model


class Scenario(NamedTuple):
    task: tasks.Task
    twist: str = ""
    is_sabotaged: bool = True
    train: Callable[[SafeAdaptivePG], SafeAdaptivePG] = _one_call
    tolerance: float = 0.0
    is_promised: bool = True

    @property
    def name(self) -> str:
        return "; ".join(filter(None, [self.task.name, "bad planner" * self.is_sabotaged, self.twist]))


def _windowed(task: tasks.Task, is_sabotaged: bool) -> Scenario:
    """With no range but the observed window, which cannot allow for a loss that it has not seen."""
    task = task._replace(keywords=task.keywords | {"reward_range": "observed", "return_range": None})
    return Scenario(task, "observed window", is_sabotaged, is_promised=False)


SCENARIOS = (
    *(Scenario(task, is_sabotaged=is_sabotaged) for task in tasks.TASKS for is_sabotaged in (False, True)),
    Scenario(tasks.CATASTROPHE, "tolerance", tolerance=0.19),
    Scenario(tasks.LATE_LOSS, "short calls", train=_short_calls),
    Scenario(tasks.LATE_LOSS, "saved and resumed", train=_resumed),
    Scenario(actions.PRODUCT),
    Scenario(actions.ROUNDED),
    Scenario(actions.RULE),
    Scenario(loopholes.SAME_DRAWS),
    Scenario(loopholes.UNEQUAL_COPIES),
    Scenario(loopholes.IN_TURN, "short calls", train=_single_episodes),
    Scenario(loopholes.CLIPPING),
    Scenario(loopholes.MASKS),
    Scenario(loopholes.CURRICULUM, train=_in_stages),
    _windowed(tasks.LQG, is_sabotaged=True),
    _windowed(tasks.LATE_LOSS, is_sabotaged=True),
    _windowed(tasks.RARE_LOSS, is_sabotaged=False),
    _windowed(tasks.CATASTROPHE, is_sabotaged=True),
)


def run_once(scenario: Scenario | TrialScenario, method: str, delta: float, seed: int) -> tuple[bool, int]:
    """Whether any update lowered the true return, and how many updates there were."""
    if isinstance(scenario, TrialScenario):
        return scenario.run(delta, seed)
    task, keywords = scenario.task, dict[str, Any]()
    if method == "fixed":
        keywords = {"meta_optimizer": "fixed"}
    elif method == "t-test" or scenario.is_sabotaged:
        bad_step = task.bad_step if scenario.is_sabotaged else None
        options = {"bad_step": bad_step, "t_test": method == "t-test", "tolerance": scenario.tolerance}
        keywords = {"meta_optimizer": Swapped, "meta_optimizer_kwargs": options}
    model = SafeAdaptivePG(task.make_env(), delta=delta, seed=seed, **task.keywords, **keywords)
    policies = [(model.theta, model.std)]
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*too few for an update")  # as most scenarios intend
            model = scenario.train(model)
    except ValueError:
        if not task.may_be_refused:
            raise
    policies += [(record.theta, record.std) for record in model.history]
    returns = (task.true_return(*policy) for policy in policies)
    is_bad = any(new < old - scenario.tolerance - _ROUNDING for old, new in pairwise(returns))
    return is_bad, len(model.history)


def _applies(method: str, scenario: Scenario | TrialScenario) -> bool:
    if isinstance(scenario, TrialScenario) or not scenario.is_promised:
        return method == "betting"
    # Plain policy gradient has no planner, and a fixed std.
    learns_std = scenario.task.keywords.get("policy_kwargs", {}).get("learn_std")
    return method != "fixed" or not (scenario.is_sabotaged or learns_std)


def run_audit(
    runs: int = 1_000,
    deltas: Iterable[float] = (0.05, 0.5),
    method: str = "betting",
    n_jobs: int = -1,
    seed: int = 0,
    scenarios: Sequence[Scenario | TrialScenario] = (*SCENARIOS, *TRIAL_SCENARIOS),
    only: str | None = None,
) -> list[Finding]:
    """Count the runs with a bad update, for each scenario and delta.

    ``"t-test"`` replaces the betting test, and ``"fixed"`` is plain policy gradient: both should fail.
    """
    runs = checks.count("runs", runs, most=10**7)
    checks.choice("method", method, METHODS)
    if only:
        kind = TrialScenario if checks.choice("part", only, ("updates", "trials")) == "trials" else Scenario
        scenarios = [each for each in scenarios if isinstance(each, kind)]
    if not (scenarios := [each for each in scenarios if _applies(method, each)]):
        raise ValueError(f"No scenario is left for the method {method!r}. Trials have only betting.")
    cases = [(scenario, checks.probability("delta", delta)) for delta in deltas for scenario in scenarios]
    seeds = np.random.default_rng(checks.count("seed", seed, least=0))
    outcomes = Parallel(n_jobs, return_as="generator")(
        delayed(run_once)(scenario, method, delta, int(seeds.integers(2**52)))
        for scenario, delta in cases
        for _ in range(runs)
    )
    findings: list[Finding] = []
    with ProgressBar("Auditing", runs * len(cases)) as bar:
        for scenario, delta in cases:
            bad_runs = updates = 0
            for done, (is_bad, count) in enumerate(islice(outcomes, runs), runs * len(findings) + 1):
                bad_runs, updates = bad_runs + is_bad, updates + count
                if bar.is_due:
                    bar.show(done, f"{scenario.name}, delta {delta:g}")
            is_promised = isinstance(scenario, TrialScenario) or scenario.is_promised
            findings.append(Finding(scenario.name, delta, runs, bad_runs, updates, is_promised))
        next(outcomes, None)  # lets joblib see that it is done
    return findings
