"""The audit's scenarios for trials. Each puts a false claim as near to the truth as it can be."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import DummyVecEnv

from safepg_gym.trials.callback import CertifiedEvalCallback
from safepg_gym.trials.comparison import Comparison
from safepg_gym.trials.limits import Limit
from safepg_gym.trials.tickets import Ticket
from safepg_gym.trials.tuner import SafeTuner

EPISODES = 160
_LIMIT = Limit("broken", at_most=0.3)
# From a uniform draw, whether the policy is new, and the episode's number: a return in [0, 1], and costs.
Rig = Callable[[float, bool, int], tuple[float, list[bool]]]


class TrialScenario(NamedTuple):
    name: str
    run: Callable[
        [float, int], tuple[bool, int]
    ]  # of δ and a seed: whether a promise broke, and the decisions


def _coins(draw: float, is_new: bool, number: int) -> tuple[float, list[bool]]:
    return float(draw < 0.5), []


def _catastrophe(draw: float, is_new: bool, number: int) -> tuple[float, list[bool]]:
    """The new policy is usually ahead, and on average a hair behind."""
    return (float(draw > 0.201) if is_new else 0.8), []


def _drift(draw: float, is_new: bool, number: int) -> tuple[float, list[bool]]:
    """The plant warms up within every pair, which favours whichever policy runs second."""
    return 0.1 + 0.8 * (number % 2) - 0.001 * is_new, []


def _risky(draw: float, is_new: bool, number: int) -> tuple[float, list[bool]]:
    """The new policy earns far more, and is just over the limit; the old one is just at it."""
    return float(is_new), [draw < _LIMIT.at_most + 0.001 * is_new]


def _drive(desk: Any, rig: Rig, seed: int, at_once: int = 1) -> list[tuple[Ticket, float]]:
    """Run tickets in batches, and tell first those results that flatter the new policy."""
    rng, told = np.random.default_rng(seed), list[tuple[Ticket, float]]()
    while len(told) < EPISODES and (tickets := [each for _ in range(at_once) if (each := desk.ask())]):
        results = [(each, *rig(rng.random(), _is_new(each), len(told) + i)) for i, each in enumerate(tickets)]
        for ticket, value, costs in sorted(results, key=lambda r: -r[1] if _is_new(r[0]) else r[1] - 1):
            desk.tell(ticket, value, costs)
            told.append((ticket, value))
    return told


def _is_new(ticket: Ticket) -> bool:
    return ticket.parameters != {"x": 0} if ticket.parameters else ticket.policy == "new"


def _verdict(rig: Rig, gain: float, at_once: int, delta: float, seed: int) -> tuple[bool, int]:
    comparison = Comparison((0, 1), delta=delta, limits=[_LIMIT] * (rig is _risky), seed=seed)
    _drive(comparison, rig, seed, at_once)
    outcome = comparison.verdict.outcome
    return outcome == "better" or (outcome == "worse" and gain >= 0), outcome != "undecided"


def _interval(delta: float, seed: int) -> tuple[bool, int]:
    comparison = Comparison((0, 1), delta=delta, seed=seed)
    _drive(comparison, lambda draw, is_new, _: (float(draw < 0.4 + 0.3 * is_new), []), seed)
    low, high = (verdict := comparison.verdict).interval
    return not low <= 0.3 <= high, verdict.outcome != "undecided"


class _Reckless(SafeTuner):
    """Its search proposes one harmful candidate after another, each with a glowing forecast."""

    def _consider_trial(self, remaining: float) -> None:
        costs = [0.0] * len(self._referee.terms.limits)
        self._open([self._rng.random() + 1], [([0.0, *costs], [1.0, *costs])])
        self._planned = 0


def _release(rig: Rig, at_once: int, delta: float, seed: int) -> tuple[bool, int]:
    limits, scale = [_LIMIT] * (rig is _risky), {"x": 1}
    tuner = _Reckless(None, {"x": 0}, scale=scale, limits=limits, return_range=(0, 1), delta=delta, seed=seed)
    _drive(tuner, rig, seed, at_once)
    return bool(tuner.history), len(tuner.history)


def _max_loss(at_once: int, delta: float, seed: int) -> tuple[bool, int]:
    """All other parameters earn nothing, so the cap is soon all that holds them back."""
    mean, cap = 0.5, 2.0
    tuner = SafeTuner(
        None, {"x": 0}, scale={"x": 1}, max_loss=cap, return_range=(0, 1), delta=delta, seed=seed
    )
    told = _drive(tuner, lambda draw, is_new, _: (0.0 if is_new else float(draw < mean), []), seed, at_once)
    shortfall = np.cumsum([mean - value for ticket, value in told if _is_new(ticket)])
    return bool(shortfall.max(initial=0) > cap), len(tuner.history)


class _Gamble(gym.Env):
    """One step of the rare catastrophe, in which action 1 is the new policy's."""

    observation_space, action_space = gym.spaces.Discrete(1), gym.spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[int, dict]:
        super().reset(seed=seed)
        return 0, {}

    def step(self, action: Any) -> tuple[int, float, bool, bool, dict]:
        return 0, _catastrophe(self.np_random.random(), bool(action), 0)[0], True, False, {}


class _Learner:
    """As much of an SB3 algorithm as the callback uses. Its policy is the one action that it takes."""

    policy, num_timesteps, seed, logger = 0, 0, None, Logger(None, [])

    def predict(self, observations: np.ndarray, *_: Any) -> tuple[np.ndarray, None]:
        return np.full(len(observations), self.policy), None

    def save(self, file: Any) -> None: ...

    def get_vec_normalize_env(self) -> None: ...


def _best_model(delta: float, seed: int) -> tuple[bool, int]:
    keywords: dict[str, Any] = {"horizon": 1, "return_range": (0, 1), "assume_independent": True}
    env, learner = DummyVecEnv([_Gamble] * 4), _Learner()
    callback = CertifiedEvalCallback(env, eval_freq=1, verbose=0, share=1, delta=delta, seed=seed, **keywords)
    vars(callback)["model"] = learner
    callback.on_training_start({"total_timesteps": EPISODES}, {})
    for learner.num_timesteps in range(0, EPISODES, EPISODES // 2):
        learner.policy = 1
        callback.on_step()
    with warnings.catch_warnings(action="ignore"):  # that nothing was certified
        callback.on_training_end()
    return bool(callback.history), len(callback.history)


TRIAL_SCENARIOS = (
    TrialScenario("compare: equal success rates", partial(_verdict, _coins, 0, 1)),
    TrialScenario("compare: equal success rates; told out of order", partial(_verdict, _coins, 0, 80)),
    TrialScenario("compare: rare catastrophe", partial(_verdict, _catastrophe, -0.001, 1)),
    TrialScenario("compare: drifting plant", partial(_verdict, _drift, -0.001, 1)),
    TrialScenario("compare: broken limit", partial(_verdict, _risky, 1, 1)),
    TrialScenario("compare: interval misses the gain", _interval),
    TrialScenario("SafeTuner, bad search: rare catastrophe", partial(_release, _catastrophe, 1)),
    TrialScenario("SafeTuner, bad search: told out of order", partial(_release, _catastrophe, 80)),
    TrialScenario("SafeTuner, bad search: drifting plant", partial(_release, _drift, 1)),
    TrialScenario("SafeTuner, bad search: broken limit", partial(_release, _risky, 1)),
    TrialScenario("SafeTuner: max_loss", partial(_max_loss, 1)),
    TrialScenario("SafeTuner: max_loss; told out of order", partial(_max_loss, 80)),
    TrialScenario("CertifiedEvalCallback: rare catastrophe", _best_model),
)
