"""Pictures of runs show the runs' own numbers."""

from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest

from safepg_gym import SafeAdaptivePG
from safepg_gym.plots import plot_runs, save_figure


@pytest.fixture(scope="module")
def model():
    return SafeAdaptivePG(gym.make("LQG1D-v0"), meta_optimizer="fixed", seed=0).learn(total_episodes=500)


def marked(axes, marker):
    return [line for line in axes.lines if line.get_marker() == marker]


def test_each_panel_marks_accepted_and_abandoned_tests(model):
    figure = plot_runs(SimpleNamespace(history=model.history, abandoned=[150, 720]))
    for axes, field in zip(figure.axes, ("mean_return", "batch_size", "step_size"), strict=True):
        (accepted,), (abandoned,) = marked(axes, "o"), marked(axes, "x")
        expected = [(record.episodes, getattr(record, field)) for record in model.history]
        np.testing.assert_array_equal(accepted.get_xydata(), expected)
        assert list(abandoned.get_xdata()) == [150, 720]
        assert axes.get_xlim()[1] > 720
    (estimate,), last = marked(figure.axes[0], "^"), model.history[-1]
    assert estimate.get_ydata()[-1] == last.mean_return + last.estimated_gain


@pytest.mark.parametrize(("separate", "lines"), [(False, [2] * 3), (True, [1] * 6)])
def test_several_runs_keep_their_names_as_text(model, tmp_path, separate, lines):
    names = ["_hidden", r"cost $\notacommand$"]
    figure = plot_runs(dict.fromkeys(names, model), separate=separate)
    assert [len(marked(axes, "o")) for axes in figure.axes] == lines
    assert [text.get_text() for text in figure.legends[0].get_texts()][:2] == names
    save_figure(figure, tmp_path / "runs.png")
    assert (tmp_path / "runs.png").read_bytes().startswith(b"\x89PNG")


def test_a_run_with_no_update_says_so():
    figure = plot_runs(SafeAdaptivePG(gym.make("LQG1D-v0")))
    assert [text.get_text() for axes in figure.axes for text in axes.texts] == ["No update yet"] * 3


def test_the_exact_setting_is_drawn_against_updates():
    model = SafeAdaptivePG(gym.make("LQG1D-v0"), meta_optimizer="exact", gamma=0.2).learn()
    steps = plot_runs(model).axes[2]
    assert steps.get_xlabel() == "Updates"
    assert list(steps.lines[0].get_xdata()) == list(range(len(model.history) + 1))
