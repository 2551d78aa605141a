"""Model files, resuming with other settings, and runs that are cut off."""

import io
import itertools
import json
import os
import sys
import zipfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.env_util import make_vec_env
from toy_envs import (
    BATCHES,
    Sabotaged,
    raising,
    recorder,
    recording,
    reloaded,
    same_episodes,
    saved,
    seen,
    tagged,
)

from safepg_gym import SafeAdaptivePG
from safepg_gym.agents import storage
from safepg_gym.loop import learner


def as_lists(history):
    return [[np.asarray(field).tolist() for field in (*record[:-1], *record.hidden)] for record in history]


@pytest.mark.parametrize(
    ("policy", "env_id", "keywords"),
    [
        ("LinearPolicy", "LQG1D-v0", {"horizon": 100}),
        (
            "LinearPolicy",
            "LQG1D-v0",
            {"policy_kwargs": {"features": lambda batch: np.sin(batch), "std": 0.7}},
        ),
        ("LinearPolicy", "LQG1D-v0", {"meta_optimizer": "fixed", "update": "gradient"}),
        ("LinearPolicy", "LQG1D-v0", {"meta_optimizer": "exact"}),
        ("MlpPolicy", "CartPole-v1", {"policy_kwargs": {"net_arch": (8, 8)}, "reward_range": "observed"}),
    ],
)
def test_a_file_keeps_the_policy_the_history_and_the_guarantee(policy, env_id, keywords):
    model = SafeAdaptivePG(policy, env_id, delta=0.1, seed=0, **keywords)
    if model.meta_optimizer == "exact":
        model.policy.theta[:] = -0.58  # a short way from the optimum
    model.learn(20_000)
    observations = np.array([model.observation_space.sample() for _ in range(20)])
    assert model.history
    for loaded in (reloaded(model), reloaded(model, env_id), reloaded(reloaded(model), gym.make(env_id))):
        assert as_lists(loaded.history) == as_lists(model.history)
        for name in (
            "guarantee",
            "abandoned",
            "num_timesteps",
            "num_episodes",
            "stop_reason",
            "reward_range",
        ):
            assert getattr(loaded, name) == getattr(model, name)
        assert np.array_equal(
            *(each.predict(observations, deterministic=True)[0] for each in (model, loaded))
        )


@pytest.mark.parametrize("n_envs", [1, 3])
def test_saving_between_calls_changes_nothing_that_follows(n_envs):
    model = recording(BATCHES["dummy"](tagged, n_envs), step=0.1).learn(total_episodes=15)
    loaded = reloaded(model, BATCHES["dummy"](tagged, n_envs))
    for each in (model, loaded):
        each.learn(total_episodes=15, reset_num_timesteps=False)
    assert same_episodes(seen(loaded), seen(model))
    assert (as_lists(loaded.history), loaded.abandoned) == (as_lists(model.history), [])
    assert loaded.num_timesteps == model.num_timesteps == 90


def test_a_checkpoint_from_mid_episode_abandons_its_evidence_but_the_live_model_does_not(tmp_path):
    model = recording(tagged()).learn(12).learn(6, CheckpointCallback(2, tmp_path))
    loaded = SafeAdaptivePG.load(tmp_path / "rl_model_2_steps", tagged())
    assert (len(loaded.abandoned), recorder(loaded).pending) == (1, [])
    assert (model.abandoned, len(recorder(model).pending)) == ([], 6)


def test_loading_with_another_task_abandons_the_evidence():
    model = recording(gym.make("Pendulum-v1"), horizon=3).learn(12)
    assert reloaded(model, gym.make("Pendulum-v1", g=5)).abandoned == [4]


def status(model):
    return model.status


def in_mid_test(env, **keywords):
    """The default method, after an update, with part of the evidence for the next."""
    model = SafeAdaptivePG(env=env, seed=0, **keywords)
    while not (model.history and 0.2 < status(model).evidence < 1):
        assert model.learn(total_episodes=3, reset_num_timesteps=False).num_episodes < 5_000
    return model


@pytest.mark.parametrize(
    ("make", "keywords"),
    [
        (lambda: "LQG1D-v0", {}),
        (
            lambda: "LQG1D-v0",
            {"policy_kwargs": {"learn_std": True}, "meta_optimizer_kwargs": {"tolerance": 0.01}},
        ),
        (lambda: make_vec_env("CartPole-v1", 3), {"policy": "MlpPolicy"}),
    ],
    ids=["compiled", "learn_std", "stepping"],
)
def test_a_running_test_goes_on_from_a_file_as_if_never_saved(make, keywords):
    model = in_mid_test(make(), **keywords)
    updates, loaded = len(model.history), reloaded(model, make())
    assert (status(loaded), loaded.abandoned) == (status(model), model.abandoned)
    for each in (model, loaded):
        while len(each.history) == updates:
            assert each.learn(total_episodes=50, reset_num_timesteps=False).num_episodes < 10_000
    assert (as_lists(loaded.history), loaded.abandoned) == (as_lists(model.history), model.abandoned)


def assert_one_more_abandoned(model, before):
    assert (len(model.abandoned), status(model).evidence) == (before + 1, 0)
    assert status(model).level == pytest.approx(model.delta / ((before + 2) * (before + 3)))


@pytest.mark.parametrize(
    "keywords",
    [
        {"gamma": 0.8},
        {"horizon": 10},
        {"reward_range": (-5, 0)},
        {"meta_optimizer_kwargs": {"tolerance": 0.1}},
        {"env": gym.make("LQG1D-v0", A=0.9)},
    ],
    ids=lambda keywords: next(iter(keywords)),
)
def test_a_test_dropped_at_load_is_paid_for_once_and_for_good(keywords):
    model = in_mid_test("LQG1D-v0")
    loaded = reloaded(model, **{"env": "LQG1D-v0"} | keywords)
    for each in (loaded, reloaded(loaded)):
        assert_one_more_abandoned(each, len(model.abandoned))
    assert loaded.learn(total_episodes=200).num_episodes == 200


def test_a_test_cut_in_mid_episode_is_paid_for():
    model, files = in_mid_test("LQG1D-v0"), []
    before = len(model.abandoned)
    model.learn(20, lambda *_: files.append(saved(model)))  # None stops it
    for each in (model, reloaded(model), SafeAdaptivePG.load(io.BytesIO(files[0]))):
        assert_one_more_abandoned(each, before)


def test_a_smaller_delta_governs_from_then_on_and_the_larger_holds_for_the_run():
    model = SafeAdaptivePG("LQG1D-v0", delta=0.2, seed=0).learn(20_000)
    loaded = reloaded(model, "LQG1D-v0", delta=0.01)
    assert (loaded.delta, loaded.guarantee.delta) == (0.01, 0.2)
    assert status(loaded).level == pytest.approx(status(model).level / 20)
    assert "new updates are held to delta=0.01" in str(reloaded(loaded).guarantee)
    assert reloaded(model, delta=0.5).guarantee.delta == 0.5
    assert reloaded(SafeAdaptivePG("LQG1D-v0", delta=0.2), delta=0.01).guarantee.delta == 0.01


def test_a_new_discount_in_mid_batch_drops_the_old_statistics():
    options = {"batch_size": 10, "step_size": 1e-6}
    model = SafeAdaptivePG(tagged(), meta_optimizer="fixed", meta_optimizer_kwargs=options, gamma=1, seed=0)
    loaded = reloaded(model.learn(total_episodes=17), tagged(), gamma=0.5)
    assert len(loaded.learn(total_episodes=9).history) == 1
    assert loaded.learn(total_episodes=1).history[1].mean_return == 2.75
    assert "earlier updates were judged with gamma=1" in str(loaded.guarantee)


def test_what_cannot_change_is_refused():
    model = SafeAdaptivePG("LQG1D-v0", policy_kwargs={"std": 0.5})
    assert reloaded(model, policy_kwargs={"std": 0.5}).std.tolist() == [0.5]
    with pytest.raises(ValueError, match=r"policy_kwargs \(std\) differ"):
        reloaded(model, policy_kwargs={"std": 0.6})
    with pytest.raises(ValueError, match="cannot change its meta_optimizer"):
        reloaded(model, meta_optimizer="fixed")
    with pytest.raises(ValueError, match="spaces do not match"):
        reloaded(model, "Pendulum-v1")
    with pytest.raises(ValueError, match="no env to learn from"):
        reloaded(model).learn(10)


def test_exclude_cannot_remove_what_prevents_a_replay():
    model = recording(tagged()).learn(30)
    loaded = SafeAdaptivePG.load(io.BytesIO(saved(model, exclude=list(vars(model)))), tagged())
    assert len({episode.tag for episode in seen(loaded.learn(30))}) == 20


def test_an_included_env_comes_back():
    loaded = SafeAdaptivePG.load(io.BytesIO(saved(recording(tagged()).learn(30), include=["env"])))
    assert len(seen(loaded.learn(30))) == 20


@pytest.mark.parametrize(
    ("name", "written"),
    [("model", "model.zip"), ("new folder/a.zip", "new folder/a.zip"), ("ppo_0.05", "ppo_0.05")],
)
@pytest.mark.parametrize("kind", [str, Path])
def test_paths_are_completed_as_in_sb3(name, written, kind, tmp_path):
    model = recording(tagged(), step=0.5).learn(30)
    model.save(kind(tmp_path / name))
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == [tmp_path / written]
    assert SafeAdaptivePG.load(kind(tmp_path / name)).theta[0, -1] == 0.5
    fresh = recording(tagged())
    fresh.set_parameters(kind(tmp_path / name))
    assert fresh.theta[0, -1] == 0.5


def test_a_failed_save_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    model = recording(tagged(), step=0.5)
    model.save(tmp_path / "model")
    before = (tmp_path / "model.zip").read_bytes()
    monkeypatch.setattr(os, "fsync", raising(OSError("No space left on device")))
    with pytest.raises(OSError, match="No space"):
        model.learn(30).save(tmp_path / "model")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [before]


@pytest.fixture(scope="module")
def contents():
    return saved(recording(tagged(), step=0.5).learn(30))


@settings(max_examples=150)
@given(where=st.floats(0, 1, exclude_max=True), flip=st.none() | st.integers(1, 255))
def test_a_damaged_file_is_refused_unless_the_damage_is_harmless(contents, where, flip):
    index = int(where * len(contents))
    damaged = contents[:index] + (bytes([contents[index] ^ flip]) + contents[index + 1 :] if flip else b"")
    try:
        outcome = SafeAdaptivePG.load(io.BytesIO(damaged)).theta.tolist()
    except ValueError as error:
        outcome = str(error)
    assert outcome == [[0, 0, 0.5]] or "is damaged" in outcome


def test_a_newer_file_asks_for_an_upgrade(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(storage, "FORMAT_VERSION", storage.FORMAT_VERSION + 1)
        newer = io.BytesIO(saved(SafeAdaptivePG("LQG1D-v0")))
    assert json.loads(zipfile.ZipFile(newer).read("data"))["safepg_format"] == storage.FORMAT_VERSION + 1
    with pytest.raises(ValueError, match=r"newer than this release.*Upgrade"):
        SafeAdaptivePG.load(io.BytesIO(newer.getvalue()))


def test_another_algorithms_file_and_a_missing_file(tmp_path):
    with pytest.raises(ValueError, match="then use from_model"):
        SafeAdaptivePG.load(io.BytesIO(saved(PPO("MlpPolicy", "CartPole-v1"))))
    with pytest.raises(FileNotFoundError, match="absent"):
        SafeAdaptivePG.load(tmp_path / "absent")


def test_a_feature_function_that_is_gone_can_be_replaced(tmp_path, monkeypatch):
    (tmp_path / "users_module.py").write_text("def square(batch):\n    return batch**2\n")
    with monkeypatch.context() as patch:
        patch.syspath_prepend(tmp_path)
        options = {"features": __import__("users_module").square, "theta": [[0.5, 0]]}
        file = saved(SafeAdaptivePG("LQG1D-v0", policy_kwargs=options))
    del sys.modules["users_module"]
    with pytest.raises(ValueError, match="cannot be restored here"):
        SafeAdaptivePG.load(io.BytesIO(file))
    loaded = SafeAdaptivePG.load(io.BytesIO(file), custom_objects={"policy_kwargs": {"features": np.square}})
    assert loaded.predict(np.array([-1.0]), deterministic=True)[0] == 0.5


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
@pytest.mark.parametrize("n_envs", [1, 2])
def test_a_run_cut_off_by_the_env_saves_and_resumes(error, n_envs):
    env = BATCHES["dummy"](tagged, n_envs)
    env.envs[0] = Sabotaged(env.envs[0], raising(error), at=50 // n_envs)
    model = recording(env, step=0.25, reward_range=(0, 3)).learn(42)
    with pytest.raises(error):
        model.learn(100, reset_num_timesteps=False)
    assert "interrupted" in model.stop_reason
    assert model.num_timesteps == 50 - n_envs
    for each in (reloaded(model, tagged()), model):
        assert (each.theta[0, -1], len(each.history), len(each.abandoned)) == (0.25, 1, 1)
        assert len(each.learn(total_episodes=10).history) == 2
        assert all(episode.rewards.tolist() == [1, 2, 3] for episode in seen(each))


def test_ctrl_c_on_any_line_of_the_loop_leaves_the_weights_with_their_record():
    def interrupting(lines):
        def trace(frame, event, _):
            if frame.f_code.co_filename != learner.__file__ and frame.f_code.co_name != "assign":
                return None
            if event == "line" and next(lines) == 0:
                raise KeyboardInterrupt
            return trace

        return trace

    outcomes, previous = [], sys.gettrace()
    while "finished" not in outcomes:
        model = recording(tagged(), batch=1, step=0.25)
        sys.settrace(interrupting(itertools.count(len(outcomes), -1)))
        try:
            model.learn(3)
            outcomes.append("finished")
        except KeyboardInterrupt:
            outcomes.append(len(model.history))
        finally:
            sys.settrace(previous)
        assert model.theta[0, -1] == 0.25 * len(model.history)
        assert model.learn(3).theta[0, -1] == 0.25 * len(model.history) > 0
    assert set(outcomes) == {0, 1, "finished"}
