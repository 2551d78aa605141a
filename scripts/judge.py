"""Measure policies on episodes that no learner sees, and count the updates that made one worse.

Every policy meets the same starts, disturbances and action noise, so a change in return has a paired
standard error.
"""

import argparse
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from scipy import stats

from safepg_gym import SafeAdaptivePG
from safepg_gym.meta.protocol import Parameters

# An update is bad when its gain lies this far below zero: one that changes nothing, 0.13% of the time.
STANDARD_ERRORS = 3
ENV_SEED, NOISE_SEED = 1_000_000, 2_000_000


class Change(NamedTuple):
    before: float
    after: float
    error: float  # the paired standard error of the gain

    @classmethod
    def between(cls, before: np.ndarray, after: np.ndarray) -> "Change":
        return cls(float(before.mean()), float(after.mean()), float(stats.sem(after - before)))

    @property
    def gain(self) -> float:
        return self.after - self.before

    @property
    def is_bad(self) -> bool:
        return self.gain < -STANDARD_ERRORS * self.error

    @property
    def is_good(self) -> bool:
        return self.gain > STANDARD_ERRORS * self.error


class Copies:
    """Plain envs stepped side by side, without the bookkeeping that doubles ``SyncVectorEnv``'s cost."""

    def __init__(self, make_env: Callable[[], gym.Env], num_envs: int) -> None:
        self.envs = [make_env() for _ in range(num_envs)]
        self.num_envs, self.single_action_space = num_envs, self.envs[0].action_space

    def reset(self, *, seed: int) -> tuple[np.ndarray, dict]:
        self._results: list[tuple] = [()] * self.num_envs
        return np.array([env.reset(seed=seed + i)[0] for i, env in enumerate(self.envs)]), {}

    def step(self, actions: np.ndarray) -> tuple[Any, ...]:
        """An env whose episode is over repeats its last step's results, which the judge ignores."""
        for i, (env, last) in enumerate(zip(self.envs, self._results, strict=True)):
            if not any(last[2:]):
                self._results[i] = env.step(actions[i])[:4]
        return *map(np.array, zip(*self._results, strict=True)), {}


class Judge:
    """Runs one episode in each env of a Gymnasium vector env, or of ``Copies``."""

    def __init__(self, envs: Any, gamma: float, least_discount: float = 0.0) -> None:
        self.envs, self.gamma, self.least_discount = envs, gamma, least_discount

    def returns(self, policy: Any, noisy: bool = True) -> np.ndarray:
        """The discounted returns of an SB3 policy, or of one of ours."""
        space, count = self.envs.single_action_space, self.envs.num_envs
        rng, (observations, _) = np.random.default_rng(NOISE_SEED), self.envs.reset(seed=ENV_SEED)
        actions = np.zeros((count, *space.shape), space.dtype)
        totals, discount, live = np.zeros(count), 1.0, np.ones(count, bool)
        while live.any() and discount > self.least_discount:
            with torch.no_grad():
                choice = policy.get_distribution(torch.as_tensor(observations[live])).distribution
            if isinstance(space, gym.spaces.Box):
                noise = noisy * rng.standard_normal(actions.shape)[live]
                actions[live] = np.clip(
                    choice.mean.numpy() + choice.stddev.numpy() * noise, space.low, space.high
                )
            else:
                noise = noisy * rng.gumbel(size=(count, space.n))[live]
                actions[live] = (choice.logits.numpy() + noise).argmax(axis=1)
            observations, rewards, terminated, truncated, _ = self.envs.step(actions)
            totals[live] += discount * rewards[live]
            discount *= self.gamma
            live &= ~(terminated | truncated)
        return totals

    def replay(self, start: SafeAdaptivePG, history: Sequence[Any]) -> list[np.ndarray]:
        """Take ``start`` through the updates of its twin: its returns at first, then after each."""
        returns = [self.returns(start.policy)]
        for record in history:
            start.policy.assign(Parameters(record.theta, record.std, record.hidden))
            returns.append(self.returns(start.policy))
        return returns


def changes(returns: Iterable[np.ndarray]) -> list[Change]:
    return [Change.between(before, after) for before, after in pairwise(returns)]


def spread(values: Iterable[float], form: str = ".2f") -> str:
    """A table cell: the median over seeds, then the range."""
    if not (values := list(values)):
        return "none"
    low, median, high = np.percentile(values, [0, 50, 100])
    return f"{median:{form}}" + f" ({low:{form}} to {high:{form}})" * bool(low < high)


def update_cells(runs: list[list[Change]]) -> dict[str, str]:
    updates = [update for run in runs for update in run]
    bad, good = sum(each.is_bad for each in updates), sum(each.is_good for each in updates)
    worst = min(updates, key=lambda each: each.gain, default=None)
    return {
        "Updates: bad / unclear / good": f"{bad} / {len(updates) - bad - good} / {good}",
        "Runs with a bad update": f"{sum(any(each.is_bad for each in run) for run in runs)} of {len(runs)}",
        "Worst update ± standard error": f"{worst.gain:+.2f} ± {worst.error:.2f}" if worst else "none",
    }


def return_cells(label: str, runs: list[Change], form: str = ".2f") -> dict[str, str]:
    return {
        f"{label} before": spread((run.before for run in runs), form),
        f"{label} after": spread((run.after for run in runs), form),
        f"{label}: gain": spread((run.gain for run in runs), form),
        f"{label}: runs that improved": f"{sum(run.is_good for run in runs)} of {len(runs)}",
    }


def print_table(columns: dict[str, dict[str, str]]) -> None:
    """Markdown, from a dict of cells for each column."""
    print(f"| | {' | '.join(columns)} |\n|---{'|---' * len(columns)}|")
    for label in next(iter(columns.values())):
        print(f"| {label} | {' | '.join(cells[label] for cells in columns.values())} |")


def option_parser(description: str, sample: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--seeds", type=int, default=10, help="runs of each task (default %(default)s)")
    parser.add_argument("--jobs", type=int, default=1, help="processes (default %(default)s)")
    parser.add_argument(
        "--sample", type=int, default=sample, help="episodes that measure a policy (default %(default)s)"
    )
    return parser
