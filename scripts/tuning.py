"""Tune five controllers with SafeTuner and with plain CMA-ES, and measure the results on other episodes."""

import argparse
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from cmaes import CMA
from joblib import Parallel, delayed

from envs import heater, reservoir
from safepg_gym import Limit, SafeTuner
from safepg_gym.trials.parameters import Space

JUDGE_SEED = 2**31  # past every seed that a tuner draws


class Problem(NamedTuple):
    make_env: Callable[[], gym.Env]
    make_controller: Callable[..., Callable]
    start: dict[str, Any]
    budget: int
    sample: int  # the episodes that measure a set of parameters
    keywords: dict[str, Any]


class Trips(gym.Wrapper):
    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        return observation, reward, terminated, truncated, info | {"tripped": terminated}


def make_motor() -> gym.Env:
    import gym_electric_motor

    return gym.wrappers.TimeLimit(Trips(gym_electric_motor.make("Cont-CC-PermExDc-v0", visualization=())), 50)


class CurrentLoop:
    """PI on the current's error, with the speed fed forward."""

    def __init__(self, kp: float, ki: float, forward: float) -> None:
        self.kp, self.ki, self.forward, self.integral = kp, ki, forward, 0.0

    def __call__(self, observation: tuple[np.ndarray, np.ndarray]) -> list[float]:
        (speed, _, current, *_), (reference,) = observation
        self.integral += (error := reference - current)
        return [self.kp * error + self.ki * self.integral + self.forward * speed]


def make_chain() -> gym.Env:
    return gym.make("gym_invmgmt:GymInvMgmt/Serial-v0", max_episode_steps=30)


def make_base_stock(levels: np.ndarray) -> Callable:
    """Order each echelon's stock, on hand and on the way, up to its level."""

    def order(observation: np.ndarray) -> np.ndarray:
        backlog, on_hand, pipeline = observation[1], observation[2:5], observation[5:13]
        positions = np.cumsum(on_hand + np.array([pipeline[:4].sum(), pipeline[4:].sum(), 0])) - backlog
        return (levels - positions).clip(0, 100)

    return order


def backlog(info: dict[str, Any]) -> bool:
    return info["total_backlog"] > 20


def make_seasonal_rule(extra: np.ndarray) -> Callable:
    """The reservoir's rule of thumb, plus an offset and a weight on the fullness for each month."""

    def rule(observation: np.ndarray) -> list[float]:
        fullness, sine, cosine = observation.tolist()
        offset, weight = extra[int((np.arctan2(sine, cosine) / (2 * np.pi) + 0.001) % 1 * 12)]
        return [reservoir.rule_of_thumb(observation)[0] + offset + weight * fullness]

    return rule


class Overheats(gym.Wrapper):
    """The heater's element must stay within 15 K of its usual temperature."""

    def step(self, action):
        *results, info = self.env.step(action)
        return *results, info | {"overheated": abs(self.unwrapped.element) > 15}


PROBLEMS = {
    "Heater": Problem(heater.make_env, heater.make_pid, heater.GAINS, 500, 1_000, {}),
    "Heater with a limit": Problem(
        lambda: Overheats(heater.make_env()),
        heater.make_pid,
        heater.GAINS,
        2_000,
        1_000,
        {"reward_range": (-1, 0), "limits": [Limit("overheated", at_most=0.1)]},
    ),
    "Reservoir": Problem(
        reservoir.make_env, reservoir.make_rule, reservoir.START, 500, 10_000, {"scale": reservoir.SCALE}
    ),
    "Motor": Problem(
        *(make_motor, CurrentLoop, {"kp": 0.17, "ki": 0.014, "forward": 1.1}, 1_000, 200),
        {"return_range": (-59, 0), "limits": [Limit("tripped", at_most=0.02)]},
    ),
    "Inventory": Problem(
        *(make_chain, make_base_stock, {"levels": np.array([110.0, 195, 220])}, 2_000, 500),
        {"return_range": (-1_000, 1_500), "limits": [Limit(backlog, at_most=0)]},
    ),
    "Reservoir, 24 parameters": Problem(
        *(reservoir.make_env, make_seasonal_rule, {"extra": np.zeros((12, 2))}, 2_000, 4_000),
        {"scale": {"extra": 0.1}},
    ),
}


def episode(problem: Problem, env: gym.Env, parameters: dict[str, Any], seed: int) -> tuple[float, bool]:
    """A plain loop that shares no code with the tuner: the return, and whether a limit was broken."""
    controller, (observation, _), space = (
        problem.make_controller(**parameters),
        env.reset(seed=seed),
        env.action_space,
    )
    total, is_broken, is_over = 0.0, False, False
    while not is_over:
        action = np.minimum(np.maximum(controller(observation), space.low), space.high)
        observation, reward, terminated, truncated, info = env.step(action)
        for limit in problem.keywords.get("limits", ()):
            is_broken |= bool(limit.cost(info) if callable(limit.cost) else info[limit.cost])
        total, is_over = total + reward, terminated or truncated
    return total, is_broken


def measure(problem: Problem, parameters: dict[str, Any]) -> np.ndarray:
    env = problem.make_env()
    return np.mean([episode(problem, env, parameters, JUDGE_SEED + i) for i in range(problem.sample)], axis=0)


def safe_run(problem: Problem, seed: int, before: np.ndarray) -> dict[str, float]:
    tuner = SafeTuner(
        problem.make_controller, problem.start, problem.make_env(), seed=seed, **problem.keywords
    )
    tuner.learn(problem.budget)
    steps = [before, *(measure(problem, release.parameters) for release in tuner.history)]
    others = [each.value for each in tuner.exposure.log if not each.is_original]
    return {
        "gain": steps[-1][0] - before[0],
        "released": bool(tuner.history),
        "harmful": bool((np.diff(steps, axis=0)[:, 0] < 0).any()),
        "shortfall": np.cumsum(before[0] - np.array(others)).max(initial=0),
        "broken": steps[-1][1],
    }


def plain_run(problem: Problem, seed: int, before: np.ndarray) -> dict[str, float]:
    """CMA-ES with the same scale and budget, one episode a member and a common seed for each generation."""
    space, env = Space(problem.start, problem.keywords.get("scale"), None), problem.make_env()
    search, rng, returns = CMA(np.zeros(len(space.start)), 1.0, seed=seed), np.random.default_rng(seed), []
    for _ in range(problem.budget // search.population_size):
        members, common = [search.ask() for _ in range(search.population_size)], int(rng.integers(2**31))
        earned = [episode(problem, env, space.named(space.point(each)), common)[0] for each in members]
        search.tell([(member, -value) for member, value in zip(members, earned, strict=True)])
        returns += earned
    after, shortfall = measure(problem, space.named(space.point(search.mean))), np.cumsum(before[0] - returns)
    return {"gain": after[0] - before[0], "shortfall": shortfall.max(initial=0), "broken": after[1]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problems", nargs="*", default=list(PROBLEMS))
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--first-seed", type=int, default=1_000, help="seeds below 1,000 are for tuning")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--no-plain", action="store_true", help="leave out plain CMA-ES")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", module="gymnasium")
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    for name in options.problems:
        problem = PROBLEMS[name]
        before = measure(problem, problem.start)
        print(f"{name}: {problem.budget:,} episodes; return {before[0]:.2f}, limit broken in {before[1]:.1%}")
        for method in (safe_run, plain_run)[: 2 - options.no_plain]:
            runs = Parallel(options.jobs)(delayed(method)(problem, seed, before) for seed in seeds)
            for key in runs[0]:
                values = [float(run[key]) for run in runs]
                is_count = key in ("released", "harmful")
                figures = [sum(values)] if is_count else np.percentile(values, [50, 0, 100])
                label = "runs" if is_count else "median, least, most"
                print(
                    f"  {method.__name__} {key} ({label}):", *(f"{each:.4g}" for each in figures), flush=True
                )


if __name__ == "__main__":
    main()
