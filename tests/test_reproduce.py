"""``safepg reproduce``, and the values that the paper's settings reach."""

import csv

import numpy as np
import pytest

from safepg_gym.cli import main
from safepg_gym.meta.paper import Bernstein
from safepg_gym.reproduce import task
from safepg_gym.reproduce.poster import BEST, PUBLISHED

# Theta after a million episodes, from an independent implementation, in the order of PUBLISHED.
# Seeds move it by under 0.002.
AFTER_A_MILLION = (
    -0.011,
    -0.009,
    -0.006,
    -0.045,
    -0.037,
    -0.026,
    -0.013,
    -0.003,
    -0.002,
    -0.243,
    -0.068,
    -0.326,
)


@pytest.mark.parametrize(("setting", "expected"), list(zip(PUBLISHED, AFTER_A_MILLION, strict=True)), ids=str)
def test_each_setting_reaches_the_expected_gain(setting, expected):
    model = task.make_model(0, **setting.keywords).learn(total_episodes=1_000_000)
    assert model.theta.item() == pytest.approx(expected, abs=min(0.005, 0.001 + abs(expected) / 20))


class ScoresTheClippedAction(Bernstein):
    """As the authors' code does."""

    def request(self, parameters):
        request = super().request(parameters)

        def summarize(chunk):
            means = parameters.theta.item() * chunk.features
            return request.summarize(chunk._replace(choices=np.clip(means + chunk.choices, -2, 2) - means))

        return request._replace(summarize=summarize)


def test_a_clipped_score_explains_the_published_value():
    # The true score ends 0.006 from it.
    keywords = BEST.keywords | {"meta_optimizer": ScoresTheClippedAction, "policy_kwargs": {"bias": False}}
    model = task.make_model(0, **keywords).learn(total_episodes=30_000_000)
    assert model.theta.item() == pytest.approx(PUBLISHED[BEST], abs=0.002)


def test_the_measures_of_a_gain():
    assert [task.gap_closed(gain) for gain in (0, -0.1616, -0.4098, -0.5697)] == pytest.approx(
        [0, 0.5, 0.9, 0.99], abs=5e-4
    )
    cost_to_go = 0.5 * (1 + 0.3**2) / (1 - 0.9 * 0.7**2)
    assert task.plotted_return(-0.3) == pytest.approx(-4 * cost_to_go / 3 - (0.5 + 0.9 * cost_to_go) / 0.1)


def read_rows(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def test_a_quick_run_writes_every_table_and_figure(tmp_path, capsys):
    assert main(["reproduce", "--quick", "--out", str(tmp_path)]) == 0
    pictures = {path.stem for path in tmp_path.glob("*.png")}
    assert pictures == {"estimators", "bounds", "fixed", "directions", "default"}
    out = capsys.readouterr().out
    assert [path.read_text() in out for path in tmp_path.glob("*.md")] == [True] * 4

    finals = {row["case"]: row for row in read_rows(tmp_path / "paper.csv")}
    for setting in PUBLISHED:
        (line,) = [line for line in out.splitlines() if line.startswith(f"| {setting} ")]
        assert f"{float(finals[str(setting)]['theta']):.4f}" in line
    worse = {row["case"]: float(row["share_worse"]) for row in read_rows(tmp_path / "fixed.csv")}
    assert worse["step 0.001, batch 1000"] == 0 < worse["step 0.1, batch 1"]
    returns = {row["case"]: float(row["return"]) for row in read_rows(tmp_path / "directions.csv")}
    assert returns["Coordinate step"] > returns["Scalar step"]


def test_one_study_runs_alone_with_several_seeds_and_overwrites_only_if_asked(tmp_path, capsys):
    command = ["reproduce", "--quick", "--only", "directions", "--out", str(tmp_path)]
    assert main(command) == 0
    assert main([*command, "--seeds", "2"]) == 1
    assert "--overwrite" in capsys.readouterr().err
    first = read_rows(tmp_path / "directions.csv")
    assert main([*command, "--seeds", "2", "--overwrite"]) == 0
    both = read_rows(tmp_path / "directions.csv")
    assert [row for row in both if row["seed"] == "0"] == first
    assert len(both) == 2 * len(first)
    assert {path.stem for path in tmp_path.iterdir()} == {"directions"}
