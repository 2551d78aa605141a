"""The paper's coordinate step against the scalar step of Pirotta et al. (2013), with six weights."""

from typing import Any

import gymnasium as gym
import numpy as np

from safepg_gym.agents.algorithm import SafeAdaptivePG
from safepg_gym.plots import Figure, panels
from safepg_gym.reproduce import task
from safepg_gym.reproduce.poster import BEST
from safepg_gym.reproduce.study import Row, Study, column, draw_curve

_PLANT: dict[str, Any] = {
    "A": [[0.9, 0.2, 0.0], [0.0, 0.9, 0.2], [0.1, 0.0, 0.8]],
    "B": [[1.0, 0.0], [0.3, 0.4], [0.0, 0.6]],
    "Q": 0.5,
    "R": 0.5,
    "state_bounds": 2.0,
    "action_bounds": 2.0,
    "gamma": 0.8,
    "horizon": 10,
}
_UPDATE_RULES = {"Coordinate step": "coordinate", "Scalar step": "gradient"}
_POINTS = 20


class Directions(Study):
    title = "The paper's best setting on an LQG with 3 states and 2 actions: the discounted return, sampled."
    figures = ("directions",)
    cases = tuple(_UPDATE_RULES)

    @property
    def _episodes(self) -> np.ndarray:
        return np.arange(_POINTS + 1) * (10_000 if self.quick else 500_000)

    def measure(self, case: str, seed: int) -> list[Row]:
        model = SafeAdaptivePG(
            gym.make("LQG-v0", **_PLANT), update=_UPDATE_RULES[case], seed=seed, **BEST.keywords
        )
        model.learn(total_episodes=self._episodes[-1])
        thetas = task.thetas(model)
        return [
            {"episodes": episodes, "updates": updates, "return": self._sampled_return(thetas[updates], model)}
            for episodes, updates in zip(self._episodes, task.updates_by(model, self._episodes), strict=True)
        ]

    def _sampled_return(self, theta: np.ndarray, model: SafeAdaptivePG) -> float:
        """Clipping hides the true return. All policies meet the same noise, so differences are sharp."""
        env = gym.make_vec("LQG-v0", 2_000 if self.quick else 50_000, **_PLANT)
        rng, total = np.random.default_rng(0), 0.0
        states, _ = env.reset(seed=1)
        for step in range(model.horizon):
            means = states @ theta.T
            states, rewards, *_ = env.step(rng.normal(means, model.std))  # type: ignore[arg-type]
            total += model.gamma**step * np.mean(rewards)
        return total

    def summary(self, case: str, rows: list[Row]) -> dict[str, str]:
        returns = column(rows, case, "return").mean(axis=0)
        return {
            "Step": case,
            **{f"{self._episodes[point]:,} episodes": f"{returns[point]:.3f}" for point in (0, 2, _POINTS)},
            "Updates": f"{column(rows, case, 'updates')[:, -1].mean():,.0f}",
        }

    def draw(self, rows: list[Row]) -> list[Figure]:
        figure, ((axes,),) = panels()
        for case in self.cases:
            draw_curve(axes, self._episodes / 1e6, column(rows, case, "return"), label=case)
        axes.set(
            title="Coordinate and scalar steps: 3 states, 2 actions",
            xlabel="Episodes (millions)",
            ylabel="Discounted return, sampled",
        )
        axes.legend(frameon=False)
        return [figure]
