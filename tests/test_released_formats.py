"""Files that a release saved must open, whole, in every later one. Never regenerate a fixture."""

import base64
import io
import json
import zipfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
from toy_envs import reloaded, saved

from safepg_gym import SafeAdaptivePG

FORMAT_1 = Path(__file__).parent / "fixtures" / "format_1"
# What the release that saved each file said of it.
EXPECTED = json.loads((FORMAT_1 / "expected.json").read_text())


def env_of(expected):
    if "normalizer" not in expected:
        return expected["env"]
    env, statistics = VecNormalize(make_vec_env(expected["env"]), training=False), expected["normalizer"]
    env.obs_rms.mean, env.obs_rms.var = np.array(statistics["mean"]), np.array(statistics["var"])
    return env


@pytest.mark.parametrize("name", EXPECTED)
@pytest.mark.parametrize("through_format_2", [False, True])
def test_format_1_opens_whole_and_goes_on_learning(name, through_format_2):
    expected = EXPECTED[name]
    model = SafeAdaptivePG.load(FORMAT_1 / name, None if through_format_2 else env_of(expected))
    if through_format_2:
        model = reloaded(model, env_of(expected))
    actions = model.predict(np.float32(expected["observations"]), deterministic=True)[0]
    assert actions == pytest.approx(np.array(expected["actions"]), abs=1e-6)
    assert [record.episodes for record in model.history] == expected["updates"]
    assert (model.num_episodes, model.num_timesteps) == (expected["episodes"], expected["timesteps"])
    assert (model.abandoned, model.status.evidence) == (
        expected["abandoned"],
        pytest.approx(expected["evidence"]),
    )
    assert model.std is None or model.std.tolist() == expected["std"]
    assert (model.guarantee.delta, model.guarantee.proved) == (expected["delta"], name != "bernstein")
    assert "format 1 file were independent" in str(model.guarantee)
    while len(model.history) == len(expected["updates"]):
        assert model.learn(total_episodes=200, reset_num_timesteps=False).num_episodes < 40_000
    assert not model.ledger.of("env changed") + model.ledger.of("weights set")


def test_a_format_1_model_keeps_its_coordinate_steps():
    model = SafeAdaptivePG.load(FORMAT_1 / "softmax.zip")
    assert model.theta.size > 4  # so a new model would take natural steps
    assert model.update == reloaded(model).update == "coordinate"


def test_format_1_finishes_its_test():
    """Saved in mid-test, after ``SafeAdaptivePG(gym.make("LQG1D-v0"), seed=0).learn(total_episodes=350)``."""
    env = gym.make("LQG1D-v0")
    model = SafeAdaptivePG.load(FORMAT_1 / "mid_test.zip", env)
    (record,) = model.history
    assert (record.episodes, record.batch_size, record.coordinate) == (138, 118, 0)
    assert model.predict([1.0], deterministic=True)[0] == pytest.approx([-0.21842649])
    assert (model.num_episodes, model.num_timesteps, model.abandoned) == (350, 7_000, [])
    assert (model.guarantee.scope, model.guarantee.delta, model.guarantee.proved) == ("run", 0.05, True)
    assert model.status.evidence == pytest.approx(0.7735, abs=1e-4)

    second = model.learn(total_episodes=1_000).history[1]
    assert second.batch_size == second.episodes - record.episodes  # it began before the save
    assert env.unwrapped.true_return(second.theta) > env.unwrapped.true_return(record.theta)


def test_a_format_1_test_does_not_go_on_in_another_task():
    assert SafeAdaptivePG.load(FORMAT_1 / "mid_test.zip", gym.make("LQG1D-v0", A=0.9)).abandoned == [350]


def test_a_format_1_model_that_was_trained_under_vecnormalize_needs_it_and_says_what_it_rests_on():
    with pytest.raises(ValueError, match="pass through VecNormalize"):
        SafeAdaptivePG.load(FORMAT_1 / "normalized", "LQG1D-v0")
    assert "VecNormalize clipped none" in str(SafeAdaptivePG.load(FORMAT_1 / "normalized").guarantee)


@pytest.mark.parametrize("name", EXPECTED)
def test_format_2_pickles_none_of_our_classes(name):
    model = SafeAdaptivePG.load(FORMAT_1 / name, env_of(EXPECTED[name])).learn(total_episodes=30)
    archive = zipfile.ZipFile(io.BytesIO(saved(model)))
    entries = [each for each in json.loads(archive.read("data")).values() if isinstance(each, dict)]
    pickles = [base64.b64decode(each.get(":serialized:", "")) for each in entries]
    assert not any(
        b"safepg_gym" in each for each in (*pickles, *map(archive.read, ("run.pkl", "policy.pth")))
    )
