"""The paper's twelve settings, and its two figures."""

from typing import Any, NamedTuple

import numpy as np

from safepg_gym.plots import Figure, panels
from safepg_gym.reproduce import task
from safepg_gym.reproduce.study import Row, Study, column, draw_curve

_EPISODES, _QUICK_EPISODES = 30_000_000, 300_000
_POINTS = 300


class Setting(NamedTuple):
    estimator: str
    bound: str
    delta: float
    empirical_range: bool = False

    @property
    def keywords(self) -> dict[str, Any]:
        options = {"estimator": self.estimator, "empirical_range": self.empirical_range}
        return {"meta_optimizer": self.bound, "meta_optimizer_kwargs": options, "delta": self.delta}

    @property
    def estimator_name(self) -> str:
        return "G(PO)MDP" if self.estimator == "gpomdp" else "REINFORCE"

    @property
    def bound_name(self) -> str:
        return self.bound.title() + ", empirical range" * self.empirical_range

    def __str__(self) -> str:
        return f"{self.estimator_name}, {self.bound_name}, delta {self.delta:g}"


BEST = Setting("gpomdp", "bernstein", 0.95, empirical_range=True)

# Theta after 30 million episodes, from the authors' results in github.com/T3p/adaptive-batch-size.
PUBLISHED = {
    Setting("reinforce", "chebyshev", 0.95): -0.158,
    Setting("reinforce", "chebyshev", 0.75): -0.139,
    Setting("reinforce", "chebyshev", 0.5): -0.108,
    Setting("gpomdp", "chebyshev", 0.95): -0.296,
    Setting("gpomdp", "chebyshev", 0.75): -0.274,
    Setting("gpomdp", "chebyshev", 0.5): -0.238,
    Setting("gpomdp", "chebyshev", 0.25): -0.175,
    Setting("gpomdp", "chebyshev", 0.05): -0.061,
    Setting("gpomdp", "hoeffding", 0.95): -0.046,
    Setting("gpomdp", "hoeffding", 0.95, empirical_range=True): -0.462,
    Setting("gpomdp", "bernstein", 0.95): -0.415,
    BEST: -0.578,
}


def paper_budget(quick: bool) -> int:
    return _QUICK_EPISODES if quick else _EPISODES


class Poster(Study):
    title = "The paper's settings on LQG1D-v0: theta after so many episodes, mean over seeds."
    figures = ("estimators", "bounds")
    cases = tuple(PUBLISHED)

    @property
    def _episodes(self) -> np.ndarray:
        return np.arange(_POINTS + 1) * (paper_budget(self.quick) // _POINTS)

    def measure(self, case: Setting, seed: int) -> list[Row]:
        model = task.make_model(seed, **case.keywords).learn(total_episodes=paper_budget(self.quick))
        thetas = task.thetas(model)
        return [
            {
                "episodes": episodes,
                "updates": updates,
                "theta": thetas[updates].item(),
                "true_return": task.true_return(thetas[updates]),
                "unclipped_return": task.plotted_return(thetas[updates]),
            }
            for episodes, updates in zip(self._episodes, task.updates_by(model, self._episodes), strict=True)
        ]

    def summary(self, case: Setting, rows: list[Row]) -> dict[str, str]:
        thetas = column(rows, case, "theta").mean(axis=0)
        points = (_POINTS // 30, _POINTS // 3, _POINTS)
        return {
            "Setting": str(case),
            **{f"{self._episodes[point]:,}": f"{thetas[point]:.4f}" for point in points},
            f"Published, {_EPISODES:,}": f"{PUBLISHED[case]:.3f}",
            "Updates": f"{column(rows, case, 'updates')[:, -1].mean():,.0f}",
        }

    def draw(self, rows: list[Row]) -> list[Figure]:
        deltas = sorted({case.delta for case in self.cases}, reverse=True)
        estimators = {
            case: {
                "label": f"{case.estimator_name}, δ = {case.delta:g}",
                "color": f"C{deltas.index(case.delta)}",
                "linestyle": "-" if case.estimator == "gpomdp" else "--",
            }
            for case in self.cases
            if case.bound == "chebyshev"
        }
        bounds = {
            case: {"label": case.bound_name}
            for case in self.cases
            if (case.estimator, case.delta) == (BEST.estimator, BEST.delta)
        }
        return [
            self._curves(rows, estimators, "Estimators and δ, under Chebyshev's bound"),
            self._curves(rows, bounds, "Bounds, with G(PO)MDP and δ = 0.95"),
        ]

    def _curves(self, rows: list[Row], styles: dict[Setting, Any], title: str) -> Figure:
        figure, ((axes,),) = panels()
        returns = {case: column(rows, case, "unclipped_return") for case in styles}
        for case in sorted(styles, key=lambda case: -returns[case][:, -1].mean()):
            draw_curve(axes, self._episodes / 1e6, returns[case], **styles[case])
        axes.set(title=title, xlabel="Episodes (millions)", ylabel="Return without clipping or horizon")
        figure.legend(loc="outside right center", frameon=False, fontsize="small")
        return figure
