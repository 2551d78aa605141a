"""PPO, A2C, TRPO and SafeAdaptivePG in one loop, each at its defaults: who learns faster, who gets worse.

A policy's worth is the expected discounted return of its sampled actions, which all four maximise. An update
counts as worse when it lowers that by more than three standard errors, on the same noise before and after.
"""

import argparse
import copy
import csv
import time
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from judge import Change, Judge
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from sb3_contrib import TRPO
from stable_baselines3 import A2C, PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env

from safepg_gym import SafeAdaptivePG

ALGORITHMS = {PPO: "#0072b2", A2C: "#e69f00", TRPO: "#cc79a7", SafeAdaptivePG: "#009e73"}

Weights = dict[str, torch.Tensor]


class Snapshots(BaseCallback):
    """Counts updates, and keeps the weights around at most ``most`` evenly spaced ones."""

    def __init__(self, most: int) -> None:
        super().__init__()
        self.most, self.stride, self.updates = most, 1, 0
        self.kept: list[tuple[int, Weights, Weights]] = []

    def _on_training_start(self) -> None:
        self.first = self.last = copy.deepcopy(self.model.policy.state_dict())

    def _on_step(self) -> bool:
        return True

    def _on_rollout_start(self) -> None:
        weights = self.model.policy.state_dict()
        if all(torch.equal(weights[name], self.last[name]) for name in weights):
            return
        before, self.last = self.last, {name: values.clone() for name, values in weights.items()}
        if self.updates % self.stride == 0:
            self.kept.append((self.model.num_timesteps, before, self.last))
        if len(self.kept) > self.most:
            self.kept, self.stride = self.kept[::2], 2 * self.stride
        self.updates += 1

    _on_training_end = _on_rollout_start


class Run(NamedTuple):
    seconds: float
    updates: int
    curve: list[tuple[int, float]]  # steps and return, from the start to the end
    verdicts: list[bool]  # whether each judged update was worse; they are the curve's inner points

    def at(self, steps: np.ndarray) -> np.ndarray:
        when, values = np.transpose(self.curve)
        return values[np.searchsorted(when, steps, side="right") - 1]


def train_and_judge(algorithm: Any, env_id: str, seed: int, options: argparse.Namespace) -> Run:
    envs = gym.make_vec(env_id, options.episodes)
    gamma = getattr(envs.unwrapped, "gamma", 0.99)
    snapshots, start = Snapshots(options.judged), time.perf_counter()
    model = algorithm("MlpPolicy", make_vec_env(env_id, options.n_envs), gamma=gamma, seed=seed, device="cpu")
    model.learn(options.steps, callback=snapshots)
    seconds = time.perf_counter() - start

    scores: dict[int, np.ndarray] = {}

    def score(weights: Weights) -> np.ndarray:
        if id(weights) not in scores:
            model.policy.load_state_dict(weights)
            scores[id(weights)] = Judge(envs, gamma).returns(model.policy)
        return scores[id(weights)]

    points = [(steps, after) for steps, _, after in snapshots.kept]
    points = [(0, snapshots.first), *points, (model.num_timesteps, snapshots.last)]
    curve = [(steps, float(score(weights).mean())) for steps, weights in points]
    verdicts = [Change.between(score(before), score(after)).is_bad for _, before, after in snapshots.kept]
    return Run(seconds, snapshots.updates, curve, verdicts)


def median_return(runs: list[Run], steps: np.ndarray) -> np.ndarray:
    return np.median([run.at(steps) for run in runs], axis=0)


def summary(runs: list[Run], steps: int) -> dict[str, Any]:
    shares = np.array([0, 0.1, 0.3, 1])
    values = median_return(runs, shares * steps)
    return {
        **{f"return at {share:.0%}": round(value, 2) for share, value in zip(shares, values, strict=True)},
        "seconds": round(np.median([run.seconds for run in runs]), 1),
        "updates": sum(run.updates for run in runs),
        "judged": sum(len(run.verdicts) for run in runs),
        "worse": sum(sum(run.verdicts) for run in runs),
    }


def draw_curves(axes: Axes, results: dict[type, list[Run]], steps: int) -> None:
    grid = np.linspace(0, steps, 1_000)
    for algorithm, runs in results.items():
        colour, curves = ALGORITHMS[algorithm], [run.at(grid) for run in runs]
        axes.plot(grid, median_return(runs, grid), color=colour, label=algorithm.__name__)
        axes.fill_between(
            grid, np.min(curves, axis=0), np.max(curves, axis=0), color=colour, alpha=0.15, lw=0
        )
    ahead = median_return(results[PPO], grid) > median_return(results[SafeAdaptivePG], grid)
    ahead &= grid >= min(run.curve[1][0] for run in results[PPO])  # not by the luck of its first weights
    strip = {"transform": axes.get_xaxis_transform(), "color": ALGORITHMS[PPO], "lw": 0}
    axes.fill_between(grid, 0, 0.025, where=ahead, label="PPO is ahead of SafeAdaptivePG", **strip)
    axes.margins(x=0, y=0.08)
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.set(xlabel="Episodes", ylabel="Discounted return: median, range")


def draw_worse_updates(axes: Axes, rows: list[dict[str, Any]]) -> None:
    shares = [row["worse"] / max(row["judged"], 1) for row in rows]
    bars = axes.barh([row["algorithm"] for row in rows], shares, color=list(ALGORITHMS.values()))
    axes.bar_label(bars, [f"{row['worse']} of {row['judged']}" for row in rows], padding=3)
    axes.xaxis.set_major_formatter("{x:.0%}")
    axes.set(xlim=(0, 1), xlabel="Share of the updates judged", title="Updates that made it worse")
    axes.invert_yaxis()


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    for flag, default, meaning in [
        ("--steps", 100_000, "of each run"),
        ("--seeds", 3, "runs of each algorithm"),
        ("--n-envs", 4, "envs to train on"),
        ("--episodes", 1_000, "to measure a policy"),
        ("--judged", 40, "the most updates to judge in a run"),
        ("--out", Path("results/compare_sb3"), "folder for the table and the figure"),
    ]:
        parser.add_argument(flag, type=type(default), default=default, help=f"{meaning} (default {default})")
    parser.add_argument("--envs", nargs="+", default=["LQG1D-v0", "CartPole-v1"], help="Gymnasium ids")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    options.out.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)  # the fastest for networks this small
    figure, table = Figure((12, 4.2 * len(options.envs)), layout="constrained"), []
    panels = figure.subplots(len(options.envs), 2, squeeze=False, width_ratios=(2, 1))
    for env_id, (left, right) in zip(options.envs, panels, strict=True):
        results, rows = {}, []
        for algorithm in ALGORITHMS:
            runs = [train_and_judge(algorithm, env_id, seed, options) for seed in range(options.seeds)]
            results[algorithm] = runs
            rows.append({"env": env_id, "algorithm": algorithm.__name__} | summary(runs, options.steps))
            print(", ".join(f"{name}: {value}" for name, value in rows[-1].items()), flush=True)
        draw_curves(left, results, options.steps)
        draw_worse_updates(right, rows)
        left.set_title(env_id)
        table += rows
    figure.legend(
        *panels[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=5, frameon=False
    )
    figure.savefig(options.out / "comparison.png", dpi=130)
    with (options.out / "comparison.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, list(table[0]))
        writer.writeheader()
        writer.writerows(table)
    print(f"Wrote comparison.png and comparison.csv in {options.out}")


if __name__ == "__main__":
    main()
