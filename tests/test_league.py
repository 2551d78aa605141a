"""The comparison with SB3's algorithms measures what it says."""

import sys

import gymnasium as gym
import league
import numpy as np
import pytest
from judge import Change, Judge
from league_report import Run
from scipy import stats
from stable_baselines3 import PPO
from toy_envs import recording, tagged
from training import Snapshots

from safepg_gym import SafeAdaptivePG

FALSE_ALARM = 1e-5


def returns_of_gain(algorithm, gain):
    policy = algorithm("MlpPolicy", "LQG1D-v0", policy_kwargs={"net_arch": []}).policy
    policy.state_dict()["action_net.weight" if algorithm is PPO else "theta"][0, 0] = gain
    return Judge(gym.make_vec("LQG1D-v0", 2_000), gamma=0.9).returns(policy)


@pytest.mark.parametrize("algorithm", [PPO, SafeAdaptivePG])
def test_policies_are_measured_by_their_true_return(algorithm):
    poor, good = (returns_of_gain(algorithm, gain) for gain in (-0.1, -0.5))
    truth = gym.make("LQG1D-v0").unwrapped.true_return([[-0.5]])
    assert stats.ttest_1samp(good, truth).pvalue > FALSE_ALARM
    assert [Change.between(*pair).is_bad for pair in [(good, poor), (poor, good), (good, good)]] == [
        True,
        False,
        False,
    ]


def test_snapshots_keep_the_weights_of_every_update():
    snapshots = Snapshots(model := recording(tagged(), batch=1, step=1.0))
    model.learn(9, snapshots)
    assert [(steps, weights["theta"][0, -1]) for steps, _, weights in snapshots.kept] == [
        (0, 0),
        (3, 1),
        (6, 2),
        (9, 3),
    ]


def test_a_run_is_read_at_its_checkpoints():
    run = Run(300, 9.0, [(0, 0.0, [0, 1]), (100, 2.0, [8, 9.1]), (200, 5.0, [3, 4])], [])
    assert run.at(np.array([0, 99, 100, 300])).tolist() == [0.5, 0.5, 8.55, 3.5]
    assert [run.cost_of(score).tolist() for score in (3, 9)] == [[100, 2], [np.inf, np.inf]]
    assert run.drops() == [2]


def test_a_small_run_gives_a_row_for_each_algorithm(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(league.TASKS, "LQG1D-v0", league.Task(-40, 1))
    monkeypatch.setitem(league.PRESETS, "LQG1D-v0", {"n_timesteps": 200})
    monkeypatch.setattr(sys, "argv", ["league.py", "LQG1D-v0", "--jobs", "1", "--out", str(tmp_path)])
    league.main()
    printed = capsys.readouterr().out
    assert all(f"| LQG1D-v0 | {name} | 200 |" in printed for name in ("SafeAdaptivePG", "PPO", "TRPO"))
    assert "| LQG1D-v0 | 0 | 0 | 1 | 0 |" in printed  # the updates that were judged
    assert (tmp_path / "league.png").read_bytes().startswith(b"\x89PNG")
