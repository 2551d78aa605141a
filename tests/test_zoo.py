"""RL Zoo trains, resumes and shows our algorithm through the launcher, and takes PPO's entries."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import optuna
import pandas as pd
import pytest
import zoo_entries
from zoo import launch, sample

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


@pytest.fixture
def own_argv(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["zoo.py"])


@pytest.mark.usefixtures("own_argv")
@pytest.mark.parametrize("env_id", ["Pendulum-v1", "MountainCarContinuous-v0"])  # gSDE; a live normaliser
def test_an_entry_for_ppo_runs_as_it_stands(env_id, tmp_path):
    with pytest.warns(UserWarning, match="ignores .*use_sde"):
        model = zoo_entries.train(env_id, 2_000, tmp_path)
    assert model.num_timesteps >= 2_000
    assert model.gamma == {"Pendulum-v1": 0.9, "MountainCarContinuous-v0": 0.9999}[env_id]


@pytest.mark.usefixtures("own_argv")
def test_optimize_searches_and_a_trial_trains(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shared = "--env CartPole-v1 -n 400 --seed 0 --storage study.log --study-name small"
    launch("train", f"{shared} -optimize --n-trials 2 --n-evaluations 1 --no-optim-plots".split())
    trials = pd.read_csv(next(tmp_path.glob("logs/safepg/report_*.csv")))
    assert trials.state.tolist() == ["COMPLETE"] * 2
    assert (trials.value >= 8).all()  # no pole falls sooner

    launch("train", f"{shared} --trial-id 1 --eval-freq -1".split())
    model = SafeAdaptivePG.load(next(tmp_path.glob("logs/safepg/*/CartPole-v1.zip")))
    assert model.gamma == trials.params_gamma[1]
    assert model.policy_kwargs["net_arch"] == [trials.params_width[1]] * trials.params_depth[1]


@pytest.mark.parametrize(("entry", "tried"), [("LinearPolicy", "MlpPolicy"), ("CnnPolicy", "CnnPolicy")])
def test_optimize_keeps_an_entrys_policy_if_it_has_a_size(entry, tried):
    study = optuna.create_study()
    study.set_user_attr("policy", entry)
    assert ({"policy": entry} | sample(study.ask(), 1, 1, {}))["policy"] == tried
