"""RL Zoo trains, resumes and shows our algorithm through the launcher, each in a process of its own."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np

from safepg_gym import SafeAdaptivePG

LAUNCHER = Path(__file__).parents[1] / "scripts" / "zoo.py"


def zoo(command, folder):
    arguments = [sys.executable, LAUNCHER, *command.split(), "--env", "LQG1D-v0"]
    result = subprocess.run(arguments, cwd=folder, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_train_resume_and_enjoy(tmp_path):
    zoo("train -n 20000 --seed 0 --eval-freq 10000 --save-freq 10000", tmp_path)
    first_run = tmp_path / "logs" / "safepg" / "LQG1D-v0_1"
    first = SafeAdaptivePG.load(first_run / "LQG1D-v0.zip")
    assert first.history
    assert np.load(first_run / "evaluations.npz")["timesteps"].tolist() == [10_000, 20_000]
    assert SafeAdaptivePG.load(first_run / "rl_model_10000_steps.zip").num_timesteps == 10_000

    (tmp_path / "own.yml").write_text(
        "LQG1D-v0: {policy: LinearPolicy, n_timesteps: 4000, n_envs: 2, delta: 1e-2}"
    )
    zoo("train --conf-file own.yml --seed 0 -P -i logs/safepg/LQG1D-v0_1/LQG1D-v0.zip", tmp_path)
    second = SafeAdaptivePG.load(tmp_path / "logs" / "safepg" / "LQG1D-v0_2" / "LQG1D-v0.zip")
    assert (second.delta, second.guarantee.delta, second.num_timesteps) == (0.01, 0.05, 4_000)
    assert np.array_equal(second.history[len(first.history) - 1].theta, first.theta)

    shown = zoo("enjoy --no-render -n 2000", tmp_path)
    # With no control the state stays at its start, uniform on [-2, 2], and costs 20 * (4 / 3) / 2 = 13.3.
    assert float(re.search(r"Mean reward: (\S+)", shown)[1]) > -5
