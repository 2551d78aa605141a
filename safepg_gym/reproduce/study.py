"""What the studies share: their form, and the way from runs to rows to curves."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from safepg_gym.plots import Axes, Figure

Row = dict[str, Any]


class Study(ABC):
    """Measures each case under several seeds. Rows gain a ``case`` and a ``seed``, and become one CSV."""

    title: str
    figures: tuple[str, ...]
    cases: Sequence[Any]

    def __init__(self, quick: bool) -> None:
        self.quick = quick

    def runs_per_seed(self, case: Any) -> int:
        """Cases that are cheap and noisy run several times for each seed asked for."""
        return 1

    @abstractmethod
    def measure(self, case: Any, seed: int) -> list[Row]:
        """Run once. Every run of a case gives the same number of rows."""

    @abstractmethod
    def summary(self, case: Any, rows: list[Row]) -> dict[str, str]:
        """The case's line in the table."""

    @abstractmethod
    def draw(self, rows: list[Row]) -> list[Figure]:
        """The pictures that ``figures`` names."""


def column(rows: list[Row], case: Any, name: str) -> np.ndarray:
    """One figure of a case, as (runs, rows of a run)."""
    own = [row for row in rows if row["case"] == str(case)]
    return np.reshape([row[name] for row in own], (len({row["seed"] for row in own}), -1))


def draw_curve(axes: Axes, episodes: np.ndarray, values: np.ndarray, **style: Any) -> None:
    """The median of the runs, in a band from the lowest to the highest."""
    (line,) = axes.plot(episodes, np.median(values, axis=0), **style)
    axes.fill_between(
        episodes, values.min(axis=0), values.max(axis=0), color=line.get_color(), alpha=0.15, lw=0
    )
