"""Draw the pictures of the concepts and of speed, and those that the manual's own examples save."""

import re
import shutil
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from matplotlib.figure import Figure

from safepg_gym import SafeAdaptivePG

DOCS = Path(__file__).parent.parent / "docs"
GREY, BLUE, GREEN, RED = "#555555", "#0072b2", "#009e73", "#d55e00"


def draw_flow(axes) -> None:
    def box(x, y, title, text, colour):
        axes.text(x, y + 0.2, title, ha="center", va="center", weight="bold", color=colour, size=11)
        axes.text(x, y - 0.1, text, ha="center", va="center", size=9.5)
        axes.fill([x - 1, x + 1, x + 1, x - 1], [y - 0.4] * 2 + [y + 0.4] * 2, fill=False, ec=colour, lw=1.5)

    def arrow(*points, text="", at=(0, 0)):
        axes.plot(*zip(*points[:-1], strict=True), color=GREY, lw=1)
        axes.annotate(
            "", points[-1], points[-2], arrowprops={"arrowstyle": "-|>", "color": GREY, "shrinkA": 0}
        )
        axes.text(*at, text, ha="center", va="center", size=9, color=GREY)

    box(0, 0, "Propose", "A planner, a search\nor another learner", GREY)
    box(3.1, 0, "Test", "Fresh episodes, within\nthe range, add evidence", BLUE)
    box(6.6, 0.55, "Update", "The candidate becomes\nthe current policy", GREEN)
    box(6.6, -0.55, "Abandon", "The policy stays; later\ntests need more", RED)
    arrow((1, 0), (2.1, 0), text="candidate", at=(1.55, 0.12))
    arrow((4.1, 0.2), (4.3, 0.2), (4.3, 0.55), (5.6, 0.55), text="evidence is 1", at=(4.9, 0.67))
    arrow((4.1, -0.2), (4.3, -0.2), (4.3, -0.55), (5.6, -0.55), text="it looks hopeless", at=(4.9, -0.67))
    for side in (1, -1):
        arrow((6.6, 0.95 * side), (6.6, 1.15 * side), (0, 1.15 * side), (0, 0.4 * side))
    axes.set(xlim=(-1.1, 7.7), ylim=(-1.25, 1.25))
    axes.set_axis_off()


def draw_evidence(axes) -> None:
    model, points = SafeAdaptivePG("LQG1D-v0", seed=0), [(0, 0.0)]
    while len(model.history) < 3:
        updates = len(model.history)
        model.learn(total_episodes=4, reset_num_timesteps=False)
        points += [(model.num_episodes, 1.0)] * (len(model.history) > updates)
        points.append((model.num_episodes, model.status.evidence))
    axes.plot(*zip(*points, strict=True), color=BLUE)
    axes.scatter([each.episodes for each in model.history], [1] * 3, color=GREEN, zorder=3, label="Update")
    axes.set(xlabel="Episodes of a run on LQG1D", ylabel="Evidence", yticks=[0, 1], ylim=(-0.05, 1.1))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="upper center", frameon=False)


def draw_speed(axes) -> None:
    """From the table beside it, so that the two agree."""
    table = re.search(r"^\| Env \| Bare.*?\n\n", (DOCS / "benchmarks.md").read_text("utf-8"), re.M | re.S)[0]
    heads, _, *rows = (
        [cell.strip(" `") for cell in line.split("|")[1:]] for line in table.strip().splitlines()
    )
    for column, colour in ((2, GREEN), (3, BLUE), (4, GREY)):
        places, shares = np.arange(len(rows)) + 0.27 * (column - 3), [float(row[column] or 0) for row in rows]
        axes.barh(places, shares, 0.27, color=colour, label=heads[column])
    axes.set_yticks(range(len(rows)), [row[0] for row in rows])
    axes.set(xlabel="Share of bare stepping", xlim=(0, 1), ylim=(len(rows) - 0.4, -0.6))
    axes.spines[["top", "right"]].set_visible(False)
    axes.figure.legend(loc="outside lower center", ncols=3, frameon=False)


def run_examples(page: str, picture: str) -> None:
    blocks = re.findall(r"^```python\n(.*?)^```", (DOCS / page).read_text("utf-8"), re.M | re.S)
    with TemporaryDirectory() as folder, chdir(folder):
        exec("\n".join(blocks), {"__name__": "__main__"})
        shutil.copy(picture, DOCS / "images")


if __name__ == "__main__":
    figure = Figure((9, 4.8), layout="constrained")
    flow, evidence = figure.subplots(2, height_ratios=(2, 1))
    draw_flow(flow)
    draw_evidence(evidence)
    figure.savefig(DOCS / "images" / "concepts.png", dpi=110)
    figure = Figure((9, 5), layout="constrained")
    draw_speed(figure.subplots())
    figure.savefig(DOCS / "images" / "speed.png", dpi=110)
    run_examples("controller.md", "tuning.png")
    run_examples("trials.md", "verdict.png")
