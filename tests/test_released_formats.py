"""Files that a release saved must open, whole, in every later one. Never regenerate a fixture."""

from pathlib import Path

import gymnasium as gym
import pytest

from safepg_gym import SafeAdaptivePG

FIXTURES = Path(__file__).parent / "fixtures"


def test_format_1_opens_whole_and_finishes_its_test():
    """Saved in mid-test, after ``SafeAdaptivePG(gym.make("LQG1D-v0"), seed=0).learn(total_episodes=350)``."""
    env = gym.make("LQG1D-v0")
    model = SafeAdaptivePG.load(FIXTURES / "format_1" / "mid_test.zip", env)
    (record,) = model.history
    assert (record.episodes, record.batch_size, record.coordinate) == (138, 118, 0)
    assert model.predict([1.0], deterministic=True)[0] == pytest.approx([-0.21842649])
    assert (model.num_episodes, model.num_timesteps, model.abandoned) == (350, 7_000, [])
    assert (model.guarantee.scope, model.guarantee.delta, model.guarantee.proved) == ("run", 0.05, True)
    assert model.status.evidence == pytest.approx(0.7735, abs=1e-4)

    second = model.learn(total_episodes=1_000).history[1]
    assert second.batch_size == second.episodes - record.episodes  # it began before the save
    assert env.unwrapped.true_return(second.theta) > env.unwrapped.true_return(record.theta)
