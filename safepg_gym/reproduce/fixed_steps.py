"""How often plain policy gradient, with a fixed step and batch, lowers the true return."""

from itertools import product
from typing import NamedTuple

import numpy as np

from safepg_gym.plots import Figure, panels
from safepg_gym.reproduce import task
from safepg_gym.reproduce.study import Row, Study, column

_STEP_SIZES = (0.001, 0.003, 0.01, 0.03, 0.1)
_BATCH_SIZES = (1, 10, 100, 1_000)
_UPDATES = 30
# The true return is computed to about a tenth of this.
_LEAST_DROP = 1e-4


class Tuning(NamedTuple):
    step_size: float
    batch_size: int

    def __str__(self) -> str:
        return f"step {self.step_size:g}, batch {self.batch_size}"


class FixedSteps(Study):
    title = f"Plain policy gradient on LQG1D-v0: the first {_UPDATES} updates, judged by the true return."
    figures = ("fixed",)
    cases = tuple(Tuning(*pair) for pair in product(_STEP_SIZES, _BATCH_SIZES))

    def runs_per_seed(self, case: Tuning) -> int:
        return 1 if self.quick else 10

    def measure(self, case: Tuning, seed: int) -> list[Row]:
        model = task.make_model(
            seed, meta_optimizer="fixed", meta_optimizer_kwargs=case._asdict(), policy_kwargs={"bias": False}
        )
        model.learn(total_episodes=_UPDATES * case.batch_size)
        gains = np.diff([task.true_return(theta) for theta in task.thetas(model)])
        return [{"share_worse": np.mean(gains < -_LEAST_DROP), "gap_closed": task.gap_closed(model.theta)}]

    def summary(self, case: Tuning, rows: list[Row]) -> dict[str, str]:
        return {
            "Setting": str(case),
            "Updates that lower it": f"{column(rows, case, 'share_worse').mean():.0%}",
            "Gap closed": f"{column(rows, case, 'gap_closed').mean():.0%}",
        }

    def draw(self, rows: list[Row]) -> list[Figure]:
        figure, (pair,) = panels(1, 2)
        maps = (
            ("share_worse", "Updates that lower the true return", "Reds", 0.6),
            ("gap_closed", f"Gap closed after {_UPDATES} updates", "Blues", 1.0),
        )
        for axes, (name, title, colours, darkest) in zip(pair, maps, strict=True):
            means = [column(rows, case, name).mean() for case in self.cases]
            shares = np.reshape(means, (len(_STEP_SIZES), len(_BATCH_SIZES)))
            axes.imshow(shares, cmap=colours, vmin=0, vmax=darkest, origin="lower", aspect="auto")
            for (y, x), share in np.ndenumerate(shares):
                ink = "white" if share > 0.6 * darkest else "black"
                axes.text(x, y, f"{share:.0%}", ha="center", va="center", color=ink)
            axes.set_xticks(range(len(_BATCH_SIZES)), [f"{size:,}" for size in _BATCH_SIZES])
            axes.set_yticks(range(len(_STEP_SIZES)), [f"{size:g}" for size in _STEP_SIZES])
            axes.set(title=title, xlabel="Batch size (episodes)", ylabel="Step size")
            axes.grid(False)
        return [figure]
