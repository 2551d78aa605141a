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
    from safepg_gym.trials.tuner import SafeTuner
    from safepg_gym.trials.verdict import Verdict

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


def plot_verdict(verdict: "Verdict") -> Figure:
    """The interval for the gain as the pairs arrived, with their running mean."""
    trial = verdict.trial
    if not (trial and trial.pairs):
        raise ValueError("The comparison has no pair to plot. Give it more episodes.")
    counts = np.unique(np.geomspace(1, verdict.pairs, 80).round().astype(int))
    lows, highs = np.transpose([trial.interval(count) for count in counts])
    figure, ((axes,),) = panels()
    label = f"{100 * (1 - verdict.terms.delta):g}% interval"
    axes.fill_between(counts, lows, highs, color="C0", alpha=0.25, linewidth=0, label=label)
    pairs = np.arange(1, verdict.pairs + 1)
    axes.plot(pairs, trial.gains.cumsum() / pairs, color="C0", label="mean so far")
    axes.axhline(-verdict.terms.tolerance, color="0.3", linewidth=1, label="what it must clear")
    low, high = min(lows[-1], -verdict.terms.tolerance), max(highs[-1], 0)
    axes.set(xlabel="Pairs", ylabel="Gain, new less old", title=f"Verdict: {verdict.outcome}", xmargin=0)
    axes.set_ylim(max(low - 2 * (high - low), -trial.span), min(high + 2 * (high - low), trial.span))
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    return figure


def plot_tuning(tuner: "SafeTuner") -> Figure:
    """Returns with the releases, the total shortfall and the violations, against episodes."""
    log = [each for each in tuner.exposure.log if each.value is not None]
    if not log:
        raise ValueError("The tuner has no episode to plot. Call learn or tell first.")
    episodes, is_original, returns, is_violation = np.array(log, float).T
    figure, ((earned, behind, broken),) = panels(1, 3)
    for chosen, colour, label in ((0, "C0", "other parameters"), (1, "0.55", "original parameters")):
        shown = is_original == chosen
        earned.plot(episodes[shown], returns[shown], ".", color=colour, markersize=3, alpha=0.6, label=label)
    behind.plot(*tuner.exposure.shortfall(), color="C0")
    behind.axhline(0, color="0.3", linewidth=0.8)
    if tuner.guarantee.max_loss is not None:
        behind.axhline(tuner.guarantee.max_loss, color="C3", linestyle="--", label="max_loss")
    broken.step(episodes, is_violation.cumsum(), where="post", color="C0")
    broken.set_ylim(-0.03 * (top := max(1.1 * is_violation.sum(), 1)), top)
    broken.yaxis.get_major_locator().set_params(integer=True)
    titles = "Return", "Total shortfall, estimated", "Episodes with a violation"
    for axes, title in zip((earned, behind, broken), titles, strict=True):
        axes.set(xlabel="Episodes", title=title, xlim=(0, 1.02 * tuner.num_episodes))
        for number, release in enumerate(tuner.history):
            label = "release" if axes is earned and not number else ""
            axes.axvline(release.episodes, color="C2", label=label)
    figure.legend(loc="outside lower center", ncols=4, frameon=False, markerscale=3)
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
