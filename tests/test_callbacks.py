"""SB3's callbacks fire when they would under PPO, and cannot disturb the training env."""

import copy
import csv
import re
from functools import partial

import numpy as np
import pytest
import torch
from stable_baselines3 import PPO
from stable_baselines3.common import callbacks as stock
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.logger import configure
from stable_baselines3.common.monitor import Monitor
from toy_envs import BATCHES, recorder, recording, seen, tagged

from safepg_gym import SafeAdaptivePG

twenty_steps = partial(tagged, (20,))


class Diary(stock.BaseCallback):
    """Writes a letter for each event, and answers ``verdict`` at step ``stop_at``."""

    def __init__(self, stop_at=None, verdict=False):
        super().__init__()
        self.stop_at, self.verdict, self.events, self.timesteps = stop_at, verdict, "", []

    def _on_training_start(self):
        self.events += "["

    def _on_rollout_start(self):
        self.events += "("

    def _on_step(self):
        self.events += "s"
        self.timesteps.append(self.num_timesteps)
        return self.verdict if self.n_calls == self.stop_at else True

    def _on_rollout_end(self):
        self.events += ")"

    def _on_training_end(self):
        self.events += "]"


def ours_and_ppo(n_envs=2):
    """Both gather 60 steps an env for each update."""
    make = partial(BATCHES["dummy"], twenty_steps, n_envs)
    ppo = PPO("MlpPolicy", make(), n_steps=60, batch_size=60, n_epochs=1, policy_kwargs={"net_arch": []})
    return recording(make(), batch=3 * n_envs, step=0.01), ppo


@pytest.mark.parametrize("n_envs", [1, 2])
@pytest.mark.parametrize("stop_at", [None, 70])
def test_events_and_step_counts_are_those_of_ppo(n_envs, stop_at):
    ours, theirs = diaries = Diary(stop_at), Diary(stop_at)
    for model, diary in zip(ours_and_ppo(n_envs), diaries, strict=True):
        model.learn(120 * n_envs, diary)
        model.learn(60 * n_envs, diary, reset_num_timesteps=False)
    assert ours.events == theirs.events
    assert ours.timesteps == theirs.timesteps


@pytest.mark.parametrize("kind", ["dummy", "next_step"])
def test_no_rollout_is_announced_after_the_last_update(kind):
    diary = Diary()
    recording(BATCHES[kind](partial(tagged, (1, 30)), 4), batch=1, step=0.1).learn(1, diary)
    assert re.fullmatch(r"\[\(s+\)\]", diary.events)


@pytest.mark.parametrize("verdict", [False, None, np.False_])
def test_any_false_result_stops_at_once_without_an_update(verdict):
    env = tagged()
    model = recording(env, step=0.1).learn(1_000, Diary(30, verdict))
    assert (model.num_timesteps, env.unwrapped.steps, model.history) == (30, 30, [])
    assert "a callback asked" in model.stop_reason


def test_stopping_in_mid_batch_abandons_the_evidence():
    model = recording(tagged()).learn(12).learn(1_000, Diary(2))
    assert recorder(model).pending == []
    assert len(model.abandoned) == 1


@pytest.mark.parametrize("kind", ["dummy", "same_step"])
def test_locals_describe_the_step(kind):
    model, diary = recording(BATCHES[kind](tagged, 2)), Diary()
    names = model.learn(6, diary, tb_log_name="name") and diary.locals
    assert (names["self"], names["env"]) == (model, model.get_env())
    assert (names["total_timesteps"], names["tb_log_name"]) == (6, "name")
    assert (names["rewards"].tolist(), names["dones"].tolist()) == ([3, 3], [True, True])
    assert (names["clipped_actions"].shape, names["new_obs"].shape) == ((2, 1), (2, 2))
    assert [type(info) for info in names["infos"]] == [dict, dict]


def test_checkpoints_and_evaluations_fall_on_the_steps_that_they_do_under_ppo(tmp_path):
    results = []
    for model in ours_and_ppo():
        folder = tmp_path / type(model).__name__
        evaluation = stock.EvalCallback(
            Monitor(twenty_steps()), eval_freq=50, best_model_save_path=folder, log_path=folder, verbose=0
        )
        every = Diary()
        model.learn(240, [evaluation, stock.CheckpointCallback(45, folder), stock.EveryNTimesteps(70, every)])
        files = sorted(path.name for path in folder.iterdir())
        results.append(
            (files, evaluation.evaluations_timesteps, evaluation.last_mean_reward, every.timesteps)
        )
    assert results[0] == results[1]
    assert results[0][1:] == ([100, 200], 210, [70, 140, 210])
    assert SafeAdaptivePG.load(tmp_path / "SafeAdaptivePG" / "rl_model_180_steps").num_timesteps == 180


def evaluating(**keywords):
    return stock.EvalCallback(Monitor(twenty_steps()), eval_freq=25, n_eval_episodes=1, verbose=0, **keywords)


@pytest.mark.parametrize(
    "make",
    [
        lambda: stock.StopTrainingOnMaxEpisodes(4),
        lambda: evaluating(callback_on_new_best=stock.StopTrainingOnRewardThreshold(200)),
        lambda: evaluating(callback_after_eval=stock.StopTrainingOnNoModelImprovement(2)),
    ],
    ids=["max episodes", "reward threshold", "no improvement"],
)
def test_stopping_callbacks_stop_where_they_do_under_ppo(make):
    ours, theirs = (model.learn(10_000, make()).num_timesteps for model in ours_and_ppo())
    assert ours == theirs < 300


def test_log_every_n_timesteps(tmp_path):
    model = ours_and_ppo()[0]
    model.set_logger(configure(str(tmp_path), ["csv"]))
    model.learn(240, stock.LogEveryNTimesteps(100), log_interval=None)
    rows = csv.DictReader((tmp_path / "progress.csv").read_text().splitlines())
    assert [row["time/total_timesteps"] for row in rows] == ["100", "200"]


def test_the_stock_progress_bar_counts_every_step():
    bar = stock.ProgressBarCallback()
    ours_and_ppo()[0].learn(240, bar)
    assert bar.pbar.n == bar.pbar.total == 240


@pytest.mark.parametrize("kind", ["raw", "single", "dummy", "subproc"])
@pytest.mark.parametrize("is_replayed", [False, True])
def test_an_evaluation_on_the_training_env_waits_for_the_episodes_under_way(
    kind, is_replayed, tmp_path, closed
):
    make = partial(tagged, (7, 20))
    env = make() if kind in ("raw", "single") else closed(BATCHES[kind](make, 3))
    model = SafeAdaptivePG(env, seed=0) if is_replayed else recording(env, step=0.01)
    evaluation = stock.EvalCallback(
        env if kind == "raw" else model.get_env(), eval_freq=30, log_path=tmp_path, verbose=0, warn=False
    )
    diary, n_envs = Diary(), model.n_envs
    model.learn(300 * n_envs, [evaluation, diary])
    assert diary.timesteps[-1] == model.num_timesteps
    assert evaluation.evaluations_timesteps == diary.timesteps[29::30]
    assert set(np.ravel(evaluation.evaluations_length)) == {7, 20}
    assert not model.abandoned
    if not is_replayed:
        assert len(seen(model)) >= 15
        for episode in seen(model):
            assert episode.rewards.tolist() == list(range(1, 1 + (7, 20)[episode.tag >= 0.5]))


@pytest.mark.parametrize("env_id", ["LQG1D-v0", "CartPole-v1"])
def test_a_callback_can_read_the_observation_and_the_log_density_of_each_action(env_id):
    found = []

    def reading(names, _):
        model, observations = names["self"], names["obs_tensor"]
        assert np.array_equal(model._last_obs, observations)
        expected = model.policy.get_distribution(observations).log_prob(torch.tensor(names["actions"]))
        found.extend(zip(names["log_probs"].tolist(), expected.tolist(), strict=True))
        return True

    theta = [[-0.3, 0.1]] if env_id == "LQG1D-v0" else np.arange(10).reshape(2, 5) / 5
    options = {"theta": theta} | ({"std": 0.2} if env_id == "LQG1D-v0" else {})
    recording(make_vec_env(env_id, 2), policy_kwargs=options).learn(40, reading)
    ours, expected = np.transpose(found)
    assert ours == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("kind", ["dummy", "subproc", "next_step"])
@pytest.mark.parametrize("use", ["evaluate", "step"])
def test_a_users_own_callback_cannot_use_the_training_env_either(kind, use, closed):
    def meddling(names, _):
        model, env = names["self"], names["env"]
        if model.num_timesteps == 60:
            evaluate_policy(model, env, warn=False) if use == "evaluate" else env.step(np.zeros((2, 1)))
        return True

    model = recording(closed(BATCHES[kind](twenty_steps, 2)), batch=2)
    with pytest.raises(ValueError, match="an env of its own"):
        model.learn(200, meddling)
    assert evaluate_policy(model, model.get_env(), 2, warn=False)[0] == 210
    assert {len(episode.rewards) for episode in seen(model.learn(80))} == {20}


def test_a_callback_may_read_the_training_env_but_not_reset_it_through_a_worker(closed):
    model, steps = recording(closed(BATCHES["subproc"](tagged, 1))), []
    model.learn(
        3, lambda names, _: steps.extend(names["env"].env_method("get_wrapper_attr", "steps")) or True
    )
    assert steps == [1, 2, 3]
    with pytest.raises(ValueError, match="an env of its own"):
        model.learn(3, lambda names, _: names["env"].env_method("reset"))


def test_a_callback_may_evaluate_on_a_copy_of_the_training_env():
    env, scores = Monitor(tagged()), []

    def on_a_copy(names, _):
        scores.append(evaluate_policy(names["self"], copy.deepcopy(env), 1)[0])
        return True

    model = recording(env).learn(6, on_a_copy)
    assert scores == [6] * 6
    assert env.unwrapped.steps == model.num_timesteps == 6


@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model, "horizon", 2),
        lambda model: model.set_env(tagged()),
        lambda model: model.learn(10),
    ],
    ids=["setting", "set_env", "learn"],
)
def test_the_settings_cannot_change_under_a_running_call(change):
    model = recording(tagged())
    with pytest.raises(ValueError, match=r"between learn\(\) calls"):
        model.learn(30, lambda names, _: change(names["self"]))
    assert model.learn(30).horizon == 3


@pytest.mark.parametrize("name", ["rewards", "new_obs", "actions", "clipped_actions", "dones"])
def test_what_a_callback_cannot_change_is_read_only(name):
    def writing(names, _):
        names[name][0] = 1

    with pytest.raises(ValueError, match=r"read-only.*wrap the env"):
        recording(tagged()).learn(6, writing)


def test_a_callback_that_uses_the_raw_env_between_two_episodes_is_noticed():
    env = tagged()

    def evaluating(names, _):
        return not names["dones"][0] or evaluate_policy(names["self"], env, 1, warn=False)

    with pytest.raises(ValueError, match="an env of its own"):
        recording(env).learn(6, evaluating)


def test_the_env_is_not_patched_while_a_callback_runs():
    env, names = tagged(), []
    recording(env).learn(3, lambda *_: names.extend([*vars(env), *vars(env.unwrapped)]) or True)
    assert "t" in names
    assert not {"step", "reset"} & set(names)


@pytest.mark.parametrize("n_envs", [1, 3])
def test_replayed_steps_are_shown_and_counted_like_any_others(n_envs):
    env, diary = BATCHES["dummy"](twenty_steps, n_envs), Diary()
    model = SafeAdaptivePG(env, seed=0).learn(600, diary)
    assert diary.timesteps == list(range(n_envs, 601, n_envs))
    assert model.num_timesteps == sum(each.unwrapped.steps for each in env.envs) == 600
    assert re.fullmatch(r"\[(\(s+\))+\]", diary.events)


def test_weights_set_by_a_callback_void_the_batch():
    def setting(names, _):
        if names["self"].num_timesteps == 15:
            names["self"].policy.theta[0, 0] = 0.5
        return True

    model = recording(tagged(), step=0.1).learn(60, setting)
    assert [theta[0, 0] for theta, _ in recorder(model).batches] == [0.5]
    assert (len(model.abandoned), model.history[0].timesteps) == (1, 60)


def test_on_update_sees_each_record_once_it_is_in_force():
    calls = []
    model = recording(tagged(), step=0.25)
    model.learn(
        60, on_update=lambda record: calls.append((record.timesteps, model.num_timesteps, model.theta[0, -1]))
    )
    assert calls == [(30, 30, 0.25), (60, 60, 0.5)]
