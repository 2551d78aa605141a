"""The tables and pictures of league.py."""

from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
from judge import Change
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from measuring import header, row

OURS = "SafeAdaptivePG"
COLOURS = {OURS: "#009e73", "PPO": "#0072b2", "TRPO": "#cc79a7"}


class Run(NamedTuple):
    steps: int
    seconds: float  # of CPU, in training
    checkpoints: list  # of steps, seconds and evaluation returns
    worse: list[bool]  # for each update that was judged

    @property
    def curve(self) -> np.ndarray:
        """Three rows: steps, seconds and score."""
        return np.transpose(
            [(steps, seconds, np.mean(returns)) for steps, seconds, returns in self.checkpoints]
        )

    def cost_of(self, score: float) -> np.ndarray:
        """The steps and seconds to the first checkpoint with that score; infinite if there is none."""
        reached = self.curve[:2, self.curve[2] >= score]
        return reached[:, 0] if reached.size else np.full(2, np.inf)

    def at(self, steps: np.ndarray) -> np.ndarray:
        return self.curve[2, np.searchsorted(self.curve[0], steps, "right") - 1]

    def drops(self) -> list[int]:
        """The checkpoints whose score is measurably below that of the one before."""
        pairs = pairwise(np.array(returns) for *_, returns in self.checkpoints)
        return [index for index, pair in enumerate(pairs, 1) if Change.between(*pair).is_bad]


Results = dict[str, dict[str, list[Run]]]  # by env, then by algorithm


def number(value: float) -> str:
    return "never" if value == np.inf else f"{value:,.{int(abs(value) < 20)}f}"


def print_tables(results: Results, targets: dict[str, float | None]) -> None:
    columns = (
        "Task",
        "Algorithm",
        "Steps",
        "Score",
        "Lowest",
        "CPU seconds",
        "Steps to target",
        "Seconds to target",
    )
    header("Medians over seeds", *columns)
    for env_id, by_name in results.items():
        for name, runs in by_name.items():
            ends, target = [run.curve[2, -1] for run in runs], targets[env_id]
            figures = runs[0].steps, np.median(ends), min(ends), np.median([run.seconds for run in runs])
            costs = np.median([run.cost_of(target) for run in runs], axis=0) if target else ()
            row(env_id, name, *map(number, (*figures, *costs)), *[""] * (2 - len(costs)))
    if not all({OURS, "PPO"} <= set(by_name) for by_name in results.values()):
        return
    header("Updates", "Task", "Ours: judged", "Ours: worse", "PPO: judged", "PPO: worse")
    for env_id, by_name in results.items():
        verdicts = ([each for run in by_name[name] for each in run.worse] for name in (OURS, "PPO"))
        row(env_id, *(count(each) for each in verdicts for count in (len, sum)))
    columns = "Task", "PPO's score", "PPO: seconds", "Ours: seconds", "Ratio", "PPO: steps", "Ours: steps"
    header("To the best score of PPO's median curve, less 2% of its size", *columns)
    for env_id, by_name in results.items():
        grid = np.linspace(0, 1.1 * by_name["PPO"][0].steps, 100)
        best = np.median([run.at(grid) for run in by_name["PPO"]], axis=0).max()
        score = best - 0.02 * abs(best)
        theirs, ours = (
            np.median([run.cost_of(score) for run in by_name[name]], axis=0) for name in ("PPO", OURS)
        )
        cells = *map(number, (score, theirs[1], ours[1])), f"{ours[1] / theirs[1]:.2f}".replace("inf", "")
        row(env_id, *cells, number(theirs[0]), number(ours[0]))


def draw_medians(axes: Axes, env_id: str, by_name: dict[str, list[Run]]) -> None:
    for name, runs in by_name.items():
        grid = np.linspace(0, runs[0].steps, 16)
        curves = [[*run.at(grid[:-1]), run.curve[2, -1]] for run in runs]
        axes.plot(grid / 1e6, np.median(curves, axis=0), color=COLOURS[name], label=name)
        axes.fill_between(
            grid / 1e6, np.min(curves, 0), np.max(curves, 0), color=COLOURS[name], alpha=0.15, lw=0
        )
    axes.set(title=env_id, xlabel="Millions of steps")


def draw_drops(axes: Axes, env_id: str, by_name: dict[str, list[Run]]) -> None:
    for name in ("PPO", OURS):
        for seed, run in enumerate(by_name[name]):
            steps, _, scores = run.curve
            ends = np.append(steps, max(run.steps, steps[-1])) / 1e3, np.append(scores, scores[-1])
            axes.plot(*ends, color=COLOURS[name], lw=1.3, alpha=0.8, label=None if seed else name)
            drops, label = run.drops(), None if seed else "Its drops of over 3 standard errors"
            axes.scatter(
                steps[drops] / 1e3,
                scores[drops],
                40,
                COLOURS[name],
                "v",
                edgecolors="black",
                zorder=3,
                label=label,
            )
    axes.set(title=env_id, xlabel="Thousands of steps")


def draw(results: Results, panel, path: Path) -> None:
    columns = min(len(results), 3)
    rows = -(-len(results) // columns)
    figure = Figure((max(4 * columns, 10), 3.2 * rows + 0.6), layout="constrained")
    for index, (env_id, by_name) in enumerate(results.items(), 1):
        panel(axes := figure.add_subplot(rows, columns, index), env_id, by_name)
        axes.spines[["top", "right"]].set_visible(False)
    figure.supylabel("Return, by evaluate_policy", size="medium")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path, dpi=110)


def report(results: Results, targets: dict[str, float | None], folder: Path) -> None:
    print_tables(results, targets)
    draw(results, draw_medians, folder / "league.png")
    if shown := {env_id: each for env_id, each in list(results.items())[:3] if {OURS, "PPO"} <= set(each)}:
        draw(shown, draw_drops, folder / "drops.png")
