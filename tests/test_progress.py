"""Progress on a terminal and in a pipe."""

import gymnasium as gym
import pytest

from safepg_gym import SafeAdaptivePG, progress
from safepg_gym.progress import ProgressBar


@pytest.fixture
def _piped(monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "0")


@pytest.mark.usefixtures("_piped")
def test_a_pipe_gets_a_plain_line_now_and_then(monkeypatch, capsys):
    second = 0
    monkeypatch.setattr(progress, "monotonic", lambda: second)
    with ProgressBar("[red]Work", 40) as bar:
        for second in range(25):
            if bar.is_due:
                bar.show(second, ":smile: [/]")
    assert capsys.readouterr() == ("", "[red]Work 25%: :smile: [/]\n[red]Work 50%: :smile: [/]\n")


def test_a_terminal_gets_a_bar_whose_text_stays_text(monkeypatch, capsys):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    with ProgressBar("{title} [/]", 40) as bar:
        bar.show(10, "{text} [/]")
    shown = capsys.readouterr().err
    assert all(part in shown for part in ("{title} [/]", "━", "{text} [/]"))


@pytest.mark.usefixtures("_piped")
def test_learning_shows_the_evidence_for_the_next_update(capsys):
    model = SafeAdaptivePG(gym.make("LQG1D-v0"), meta_optimizer="fixed")
    model.learn(total_episodes=240, progress_bar=True)
    assert "240 episodes, 2 updates, evidence 40%" in capsys.readouterr().err
