"""The experiments of Papini, Pirotta and Restelli (2017), and three more. ``safepg reproduce`` runs them."""

import csv
from collections.abc import Collection
from pathlib import Path

from safepg_gym import checks
from safepg_gym.files import replacing
from safepg_gym.plots import save_figure
from safepg_gym.progress import ProgressBar
from safepg_gym.reproduce.default_method import DefaultMethod
from safepg_gym.reproduce.directions import Directions
from safepg_gym.reproduce.fixed_steps import FixedSteps
from safepg_gym.reproduce.poster import Poster
from safepg_gym.reproduce.study import Row, Study

STUDIES: dict[str, type[Study]] = {
    "paper": Poster,
    "fixed": FixedSteps,
    "directions": Directions,
    "default": DefaultMethod,
}


def reproduce(
    folder: Path, seeds: int = 1, quick: bool = False, only: Collection[str] = (), overwrite: bool = False
) -> str:
    """Run the studies (all, or ``only`` some), write their CSV, tables and figures, and return the tables."""
    seeds = checks.count("seeds", seeds)
    studies = {name: STUDIES[checks.choice("study", name, STUDIES)](quick) for name in only or STUDIES}
    for name, study in studies.items():
        outputs = [f"{name}.csv", f"{name}.md", *(f"{figure}.png" for figure in study.figures)]
        if not overwrite and (taken := [each for each in outputs if (folder / each).exists()]):
            raise FileExistsError(f"{folder / taken[0]} exists. Choose another --out, or pass --overwrite.")
    folder.mkdir(parents=True, exist_ok=True)
    return "\n".join(
        _publish(folder, name, study, _run(name, study, seeds)) for name, study in studies.items()
    )


def _run(name: str, study: Study, seeds: int) -> list[Row]:
    jobs = [(case, seed) for case in study.cases for seed in range(seeds * study.runs_per_seed(case))]
    rows: list[Row] = []
    with ProgressBar(f"Study {name!r}", len(jobs)) as bar:
        for done, (case, seed) in enumerate(jobs):
            if bar.is_due or not done:
                bar.show(done, f"{case}, seed {seed}")
            rows += [{"case": str(case), "seed": seed, **row} for row in study.measure(case, seed)]
        bar.show(len(jobs), "done")
    return rows


def _publish(folder: Path, name: str, study: Study, rows: list[Row]) -> str:
    with replacing(folder / f"{name}.csv") as draft, draft.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    table = f"{study.title}\n\n{_markdown([study.summary(case, rows) for case in study.cases])}"
    with replacing(folder / f"{name}.md") as draft:
        draft.write_text(table, encoding="utf-8")
    for figure_name, figure in zip(study.figures, study.draw(rows), strict=True):
        save_figure(figure, folder / f"{figure_name}.png")
    return table


def _markdown(lines: list[dict[str, str]]) -> str:
    widths = {name: max(len(name), *(len(line[name]) for line in lines)) for name in lines[0]}
    heading, rule = {name: name for name in widths}, {name: "-" * width for name, width in widths.items()}
    return "".join(
        f"| {' | '.join(line[name].ljust(width) for name, width in widths.items())} |\n"
        for line in (heading, rule, *lines)
    )
