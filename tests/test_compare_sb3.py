"""The comparison with SB3's algorithms measures what it says."""

import csv
import sys

import compare_sb3
import gymnasium as gym
import pytest
from judge import Change, Judge
from scipy import stats
from stable_baselines3 import PPO
from toy_envs import recording, tagged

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


def test_snapshots_count_every_update_and_keep_evenly_spaced_ones():
    snapshots = compare_sb3.Snapshots(most=4)
    recording(tagged(), batch=1, step=1.0).learn(30, snapshots)
    kept = [(steps, before["theta"][0, -1], after["theta"][0, -1]) for steps, before, after in snapshots.kept]
    assert (snapshots.updates, kept) == (10, [(3, 0, 1), (15, 4, 5), (27, 8, 9)])


def test_a_small_run_writes_a_row_for_each_algorithm(tmp_path, monkeypatch):
    command = "compare_sb3.py --envs LQG1D-v0 --steps 200 --seeds 1 --n-envs 1 --episodes 20 --judged 2"
    monkeypatch.setattr(sys, "argv", [*command.split(), "--out", str(tmp_path)])
    compare_sb3.main()
    rows = list(csv.DictReader((tmp_path / "comparison.csv").read_text().splitlines()))
    updates = [(row["algorithm"], int(row["updates"])) for row in rows]
    assert updates == [("PPO", 1), ("A2C", 40), ("TRPO", 1), ("SafeAdaptivePG", 0)]
    assert (tmp_path / "comparison.png").read_bytes().startswith(b"\x89PNG")
