"""SB3's logger, Monitor and ``evaluate_policy``."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.logger import configure
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from toy_envs import BATCHES, Tagged, recording, seen, tagged

from safepg_gym import SafeAdaptivePG

USUAL = {"rollout/ep_rew_mean", "rollout/ep_len_mean", "time/fps"}
NOT_FOR_TENSORBOARD = {"time/iterations", "time/time_elapsed", "time/total_timesteps"}
OURS = {"train/batch_size", "train/step_size", "train/evidence", "train/level"}


def logged(model, folder, *args, **keywords):
    model.set_logger(configure(str(folder), ["csv"]))
    model.learn(*args, **keywords)
    return np.genfromtxt(folder / "progress.csv", delimiter=",", names=True, deletechars="", ndmin=1)


def test_csv_has_the_usual_keys_and_ours(tmp_path):
    model = SafeAdaptivePG("LQG1D-v0", seed=0)
    table = logged(model, tmp_path, 20_000)
    assert set(table.dtype.names) >= USUAL | NOT_FOR_TENSORBOARD | OURS
    last = table[-1]
    assert (last["time/total_timesteps"], last["rollout/ep_len_mean"]) == (20_000, 20)
    assert (last["train/n_updates"], last["train/batch_size"]) == (
        len(model.history),
        model.history[-1].batch_size,
    )
    assert 0 <= table["train/evidence"].min() < table["train/evidence"].max() <= 1
    assert 0 < last["train/level"] < model.delta


def test_tensorboard_reuses_its_folder_only_when_the_count_goes_on(tmp_path):
    model = recording(tagged(), step=0.1, tensorboard_log=str(tmp_path))
    model.learn(30, tb_log_name="run").learn(30, tb_log_name="run", reset_num_timesteps=False)
    model.learn(30, tb_log_name="run")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["run_1", "run_2"]
    events = EventAccumulator(str(tmp_path / "run_1")).Reload()
    tags = set(events.Tags()["scalars"])
    assert tags >= USUAL | {"train/batch_size", "train/step_size"}
    assert tags.isdisjoint(NOT_FOR_TENSORBOARD)
    assert [(each.step, each.value) for each in events.Scalars("rollout/ep_rew_mean")] == [(30, 6), (60, 6)]


@pytest.mark.parametrize("verbose", [0, 1])
def test_verbose_decides_whether_anything_is_printed(verbose, capsys):
    recording(tagged(), verbose=verbose).learn(30)
    printed = capsys.readouterr().out
    assert "ep_rew_mean" in printed if verbose else printed == ""


def test_short_silent_calls_share_one_log_folder(capsys):
    model = recording(tagged())
    assert len({model.learn(3).logger.dir for _ in range(3)}) == 1
    model.verbose = 1
    model.learn(30)
    assert "ep_rew_mean" in capsys.readouterr().out


def test_log_interval_counts_batches(tmp_path):
    table = logged(recording(tagged()), tmp_path, 150, log_interval=2)
    assert table["time/total_timesteps"].tolist() == [60, 120]


class Succeeding(Tagged):
    def step(self, action):
        *result, _ = super().step(action)
        return *result, {"is_success": self.length == 5}


@pytest.mark.parametrize("kind", [*BATCHES, "bare", "VecMonitor"])
def test_episode_statistics_are_right_with_or_without_a_monitor(kind, tmp_path, closed):
    kinds = BATCHES | {
        "bare": lambda make, count: DummyVecEnv([make] * count),
        "VecMonitor": lambda make, count: VecMonitor(DummyVecEnv([make] * count)),
    }
    model = recording(closed(kinds[kind](partial(tagged, (2, 5), Succeeding), 1)), stats_window_size=15)
    last = logged(model, tmp_path, total_episodes=20)[-1]
    recent = seen(model)[-15:]
    assert last["rollout/ep_rew_mean"] == pytest.approx(np.mean([each.rewards.sum() for each in recent]))
    assert last["rollout/ep_len_mean"] == pytest.approx(np.mean([len(each.rewards) for each in recent]))
    assert last["rollout/success_rate"] == pytest.approx(np.mean([len(each.rewards) == 5 for each in recent]))


def test_statistics_include_the_episodes_that_the_horizon_cut(tmp_path):
    model = recording(tagged((2, 30)), horizon=10)
    last = logged(model, tmp_path, total_episodes=20)[-1]
    assert last["rollout/ep_len_mean"] == pytest.approx(model.num_timesteps / 20)


def test_monitor_is_logged_but_never_learnt_from(tmp_path):
    env = gym.wrappers.TransformReward(Monitor(tagged()), lambda reward: -reward)
    model = recording(env, step=0.1, gamma=1, reward_range=(-3, 0))
    last = logged(model, tmp_path, 30)[-1]
    assert (last["rollout/ep_rew_mean"], last["train/mean_return"]) == (6, -6)


def test_a_monitor_file_gets_every_episode(tmp_path):
    model = recording(Monitor(gym.make("LQG1D-v0"), str(tmp_path))).learn(total_episodes=25)
    expected = [episode.rewards.sum() for episode in seen(model)]
    assert np.loadtxt(tmp_path / "monitor.csv", delimiter=",", skiprows=2)[:, 0] == pytest.approx(
        expected, abs=1e-4
    )


def test_evaluate_policy_runs_the_noise_free_controller():
    env = Monitor(gym.make("LQG1D-v0", start_bounds=(1, 1)))
    model = SafeAdaptivePG(env, policy_kwargs={"theta": [[-0.5, 0.0]]})
    # The state halves at each step, and costs (1 + 1/4) s² / 2.
    assert evaluate_policy(model, env, 2) == pytest.approx((-0.625 / 0.75, 0), abs=1e-5)
    assert evaluate_policy(model, env, 2, deterministic=False)[1] > 0


@pytest.mark.parametrize("budget", [{"total_timesteps": 60}, {"total_episodes": 20}])
def test_a_piped_progress_bar_ends_with_one_plain_line(budget, capsys):
    recording(tagged(), step=0.1).learn(progress_bar=True, **budget)
    assert capsys.readouterr().err == "Learning 100%: 20 episodes, 2 updates, evidence 0%\n"
