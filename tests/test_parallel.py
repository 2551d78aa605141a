"""``n_jobs``: workers run whole episodes, and make no difference to the result."""

import os
import threading
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.wrappers import TimeLimit, TransformReward
from joblib.externals.loky import get_reusable_executor
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack
from toy_envs import GloballyTagged, recorder, recording, same_episodes, seen, tagged
from worker_envs import Failing, OwnGenerator, ProcessReporting

from safepg_gym import SafeAdaptivePG


@pytest.fixture(scope="module", autouse=True)
def _workers_end():
    yield
    get_reusable_executor(reuse=True).shutdown()


@pytest.mark.parametrize(
    ("policy", "make", "n_jobs"),
    [
        pytest.param("MlpPolicy", partial(gym.make, "CartPole-v1"), (None, 1, 2), id="processes"),
        pytest.param("LinearPolicy", partial(gym.make, "LQG1D-v0"), (None, 1, 3), id="threads"),
    ],
)
def test_one_seed_gives_the_same_weights_for_any_n_jobs(policy, make, n_jobs):
    first, *others = (SafeAdaptivePG(policy, make(), n_jobs=each, seed=0).learn(20_000) for each in n_jobs)
    assert first.history
    for other in others:
        assert np.array_equal(other.theta, first.theta)
        assert (other.num_timesteps, other.num_episodes) == (first.num_timesteps, first.num_episodes)


@pytest.mark.parametrize(
    ("make", "keywords"),
    [
        (partial(tagged, (1, 30)), {}),
        (partial(tagged, (1, 30)), {"horizon": 7}),
        (partial(tagged, kind=GloballyTagged), {}),
        (lambda: TransformReward(tagged(), lambda reward: reward / 7), {"reward_range": (0, 1)}),
        (partial(gym.make, "Pendulum-v1"), {"policy_kwargs": {"features": lambda batch: batch**2}}),
        (partial(gym.make, "Blackjack-v1"), {"horizon": 20}),
    ],
)
def test_workers_hand_over_the_very_episodes_that_stepping_would(make, keywords):
    stepped, shared = (
        recording(make(), 25, 0.01, n_jobs=n_jobs, **keywords).learn(2_000) for n_jobs in (None, 2)
    )
    assert same_episodes(seen(shared), seen(stepped))


def test_episodes_run_in_other_processes():
    model = recording(TimeLimit(ProcessReporting(), 1), n_jobs=2).learn(total_episodes=10)
    assert len(seen(model)) == 10
    assert os.getpid() not in {episode.tag for episode in seen(model)}


def test_copies_of_an_env_with_a_generator_of_its_own_do_not_repeat_each_other():
    one, two = (seen(recording(TimeLimit(OwnGenerator(), 1), n_jobs=each).learn(40)) for each in (1, 2))
    assert len({episode.tag for episode in two}) == 40
    assert same_episodes(one, two)


@pytest.mark.parametrize(
    ("env_id", "edit"),
    [
        ("Pendulum-v1", lambda env: setattr(env, "g", 3.0)),
        ("InvertedPendulum-v5", lambda env: env.model.opt.gravity.fill(1.0)),
        ("LunarLander-v3", lambda env: setattr(env, "gravity", -3.0)),
    ],
)
@pytest.mark.parametrize("used", [False, True], ids=["fresh", "used"])
def test_copies_carry_the_users_edits(env_id, edit, used):
    def episodes(n_jobs, edit):
        env = gym.make(env_id)
        edit(env.unwrapped)
        if used:
            env.reset(seed=0)
        return seen(recording(env, horizon=5, n_jobs=n_jobs).learn(total_episodes=2))

    assert same_episodes(episodes(1, edit), episodes(None, edit))
    assert not same_episodes(episodes(1, edit), episodes(1, lambda _: None))


@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [("raise", ZeroDivisionError, "the pump has stalled"), ("overpay", ValueError, "outside reward_range")],
)
def test_a_fault_in_a_worker_gives_its_own_error_and_leaves_the_model_intact(fault, error, message, tmp_path):
    env = TimeLimit(Failing(tmp_path / "broken", fault), 300)
    model = recording(env, batch=20, step=0.25, n_jobs=2).learn(total_episodes=24)
    (tmp_path / "broken").touch()
    with pytest.raises(error, match=message):
        model.learn(total_episodes=100)
    assert (model.theta[0, -1], len(model.history), len(model.abandoned)) == (0.25, 1, 1)
    assert recorder(model).pending == []
    (tmp_path / "broken").unlink()
    model.reward_range = (-4, 10)
    assert model.learn(total_episodes=20).theta[0, -1] == 0.5


class Clipping(DummyVecEnv):
    def step_wait(self):
        observations, rewards, *rest = super().step_wait()
        return observations, rewards.clip(0, 1), *rest


@pytest.mark.parametrize(
    "make",
    [
        lambda _: VecFrameStack(DummyVecEnv([tagged]), 2),
        lambda _: DummyVecEnv([tagged, tagged]),
        lambda _: Clipping([tagged]),
        lambda _: gym.make_vec("CartPole-v1", 2),
        lambda folder: Monitor(tagged(), str(folder)),
    ],
)
def test_n_jobs_is_refused_where_copies_would_bypass_something(make, tmp_path, closed):
    with pytest.raises(ValueError, match="Pass a single env"):
        recording(closed(make(tmp_path)), n_jobs=2)


def test_an_env_that_cannot_be_copied_is_refused():
    env = tagged()
    env.unwrapped.lock = threading.Lock()
    with pytest.raises(ValueError, match="cannot be pickled"):
        recording(env, n_jobs=2).learn(10)


def test_a_callback_keeps_the_episodes_here_and_says_so():
    env = tagged()
    with pytest.warns(UserWarning, match="n_jobs is not used") as caught:
        recording(env, n_jobs=2).learn(9, lambda *_: True)
    assert (env.unwrapped.steps, caught[0].filename) == (9, __file__)
