"""The default meta-optimizer beside the paper's best setting."""

from functools import cache

import numpy as np

from safepg_gym.plots import Figure, panels
from safepg_gym.reproduce import task
from safepg_gym.reproduce.poster import BEST, paper_budget
from safepg_gym.reproduce.study import Row, Study, column, draw_curve

_DEFAULT, _PAPER = "Default (betting), delta 0.05 for the run", "The paper's best, delta 0.95 for each update"
_TARGETS = (0.9, 0.99)
_POINTS = 600


class DefaultMethod(Study):
    title = "Episodes to close the gap to the best true return on LQG1D-v0: median over runs, to within 3%."
    figures = ("default",)
    cases = (_DEFAULT, _PAPER)

    @property
    def _episodes(self) -> np.ndarray:
        return np.geomspace(10, paper_budget(self.quick), _POINTS).round().astype(int)

    def runs_per_seed(self, case: str) -> int:
        return 11 if case == _DEFAULT and not self.quick else 1

    def measure(self, case: str, seed: int) -> list[Row]:
        if case == _DEFAULT:
            model = task.make_model(seed).learn()
        else:
            model = task.make_model(seed, **BEST.keywords).learn(total_episodes=paper_budget(self.quick))
        thetas = task.thetas(model)
        gap_closed = cache(lambda updates: task.gap_closed(thetas[updates]))
        return [
            {"episodes": episodes, "gap_closed": gap_closed(updates), "run_length": model.num_episodes}
            for episodes, updates in zip(self._episodes, task.updates_by(model, self._episodes), strict=True)
        ]

    def summary(self, case: str, rows: list[Row]) -> dict[str, str]:
        gaps = column(rows, case, "gap_closed")
        line = {"Method": case, "Runs": str(len(gaps))}
        for target in _TARGETS:
            needed = np.median(np.where(gaps >= target, self._episodes, np.inf).min(axis=1))
            line[f"{target:.0%}"] = f"{needed:,.0f}" if needed < np.inf else "not reached"
        return line

    def draw(self, rows: list[Row]) -> list[Figure]:
        figure, ((axes,),) = panels()
        for case in self.cases:
            # A curve ends where its longest run stopped.
            shown = self._episodes <= column(rows, case, "run_length").max()
            percents = 100 * column(rows, case, "gap_closed")[:, shown]
            draw_curve(axes, self._episodes[shown], percents, label=case.replace("delta", "δ ="))
        axes.set(
            title="The default method and the paper's best, on LQG1D-v0",
            xlabel="Episodes",
            ylabel="Gap to the best true return closed (%)",
            xscale="log",
        )
        figure.legend(loc="outside lower center", ncols=2, frameon=False, fontsize="small")
        return [figure]
