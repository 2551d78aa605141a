"""Pictures of learning runs. They need matplotlib, which the ``plot`` extra installs."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from safepg_gym.files import replacing

try:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("Pictures need matplotlib: pip install 'safepg_gym[plot]'.") from error

if TYPE_CHECKING:
    from safepg_gym.loop.learner import Record

_PANELS = {
    "mean_return": "Discounted return, sampled",
    "batch_size": "Batch size (episodes)",
    "step_size": "Step size",
}
_ACCEPTED: dict[str, Any] = {"marker": "o", "markersize": 4, "linestyle": ""}
_ESTIMATED: dict[str, Any] = {"marker": "^", "markerfacecolor": "white", "linestyle": ":"}
_ABANDONED: dict[str, Any] = {"marker": "x", "markersize": 6, "linestyle": ""}
_MARKS = {"accepted update": _ACCEPTED, "abandoned test": _ABANDONED, "last policy, estimated": _ESTIMATED}
# Beyond this many updates, their marks would merge into a band.
_MOST_MARKS = 200


class Run(Protocol):
    """A ``SafeAdaptivePG``, or a history read from a run folder."""

    @property
    def history(self) -> Sequence["Record"]: ...

    @property
    def abandoned(self) -> Sequence[int]: ...


def plot_runs(runs: Run | Mapping[str, Run], *, separate: bool = False) -> Figure:
    """Return, batch size and step size against episodes, for one run or for several by name.

    Runs share their panels, unless ``separate`` gives each a row of its own.
    """
    named = dict(runs) if isinstance(runs, Mapping) else {"": runs}
    if not named:
        raise ValueError("There is no run to plot. Pass a model, or a dict of names and models.")
    lines = [(name, run, f"C{number}") for number, (name, run) in enumerate(named.items())]
    groups = [[line] for line in lines] if separate else [lines]
    figure, grid = panels(len(groups), len(_PANELS))
    for row, group in zip(grid, groups, strict=True):
        _draw_row(row, group)
    keys = [(name, Line2D([], [], color=colour)) for name, _, colour in lines if name]
    keys += [(meaning, Line2D([], [], color="0.3", **style)) for meaning, style in _MARKS.items()]
    labels, handles = zip(*keys, strict=True)
    legend = figure.legend(handles, labels, loc="outside lower center", ncols=6, frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)  # a name with $ in it is not a formula
    return figure


def panels(rows: int = 1, columns: int = 1) -> tuple[Figure, np.ndarray]:
    """A figure in the project's style, with its (rows, columns) array of axes."""
    figure = Figure(figsize=(max(4.0 * columns, 7.0), 0.9 + 3.1 * rows), dpi=110, layout="constrained")
    grid = figure.subplots(rows, columns, squeeze=False)
    for axes in grid.flat:
        axes.grid(color="0.92")
        axes.set_axisbelow(True)
        axes.spines[["top", "right"]].set_visible(False)
    return figure, grid


def save_figure(figure: Figure, path: Path) -> None:
    """Write the figure atomically, in the format that the path's suffix names."""
    with replacing(path) as draft:
        figure.savefig(draft, format=path.suffix.removeprefix(".") or "png")


def _draw_row(row: Sequence[Axes], lines: list[tuple[str, Run, str]]) -> None:
    records = [record for _, run, _ in lines for record in run.history]
    # The exact setting collects nothing.
    by_update = bool(records) and not any(record.episodes for record in records)
    for axes, (field, title) in zip(row, _PANELS.items(), strict=True):
        axes.set(xlabel="Updates" if by_update else "Episodes", title=title, ymargin=0.12)
        if axes is not row[0]:
            axes.sharex(row[0])
        for place, (_, run, colour) in enumerate(lines):
            _draw_updates(axes, run.history, field, by_update, colour)
            heights = np.full(len(run.abandoned), 0.03 + 0.04 * (place % 5))
            axes.plot(
                run.abandoned, heights, color=colour, transform=axes.get_xaxis_transform(), **_ABANDONED
            )
        values = [getattr(record, field) for record in records]
        if not any(values):
            note = "No episodes collected" if by_update else "No update yet"
            axes.text(0.5, 0.5, note, ha="center", color="0.4", transform=axes.transAxes)
            axes.set_yticks([])
        elif field != "mean_return" and _needs_log_axis(values):
            axes.set_yscale("log")
    abandoned = [episodes for _, run, _ in lines for episodes in run.abandoned]
    if _needs_log_axis([record.episodes for record in records] + abandoned):
        row[0].set_xscale("log")


def _draw_updates(axes: Axes, history: Sequence["Record"], field: str, by_update: bool, colour: str) -> None:
    shown = [
        (number if by_update else record.episodes, getattr(record, field))
        for number, record in enumerate(history, 1)
        if record.batch_size or field == "step_size"
    ]
    if not shown:
        return
    x, y = np.array(shown, float).T
    # A record describes the episodes that came before it.
    axes.plot([0, *x], [y[0], *y], color=colour, drawstyle="steps-pre", linewidth=1.2)
    if len(shown) <= _MOST_MARKS:
        axes.plot(x, y, color=colour, **_ACCEPTED)
        if field == "mean_return":
            # No record holds a measurement of the last policy.
            reached = y[-1] + history[-1].estimated_gain
            axes.plot([x[-1], x[-1]], [y[-1], reached], color=colour, markevery=[1], **_ESTIMATED)


def _needs_log_axis(values: Sequence[float]) -> bool:
    positive = [value for value in values if value > 0]
    return bool(positive) and max(positive) > 30 * min(positive)
